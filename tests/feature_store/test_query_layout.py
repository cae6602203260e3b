import numpy as np
import pytest

from lit_ctr.feature_store.aggregation_config import AggregationConfig
from lit_ctr.feature_store.online_store import OnlineFeatureStore
from lit_ctr.feature_store.query_layout import MIN_SHARED_ROWS, plan_queries

START, DAY = 1_700_000_000, 86_400
OPTIONS = [
    {},
    {"relative_counts": False, "histories": ()},
    {"keys": ()},
    {"amounts": (0.0, 0.0), "label_lags": (3600.0, 0.0), "history_ages": True},
]


def make_store(rng, options, event_count=2000):
    defaults = {"keys": ((0,), (1,), (0, 1), (2,)), "span": DAY, "delay": 60, "histories": ((0, 1), (2, 1))}
    store = OnlineFeatureStore(AggregationConfig(**defaults | options))
    store.observe(
        {
            "time": START + np.sort(rng.random(event_count)) * DAY,
            "hashes": rng.integers([9, 60, 4], size=(event_count, 3)).astype(np.uint64)
            * np.uint64(2**57 + 1),
            "label": (rng.random((event_count, len(store.config.amounts))) < 0.3).astype(np.float32),
            "key": rng.integers(2**63, size=event_count).astype(np.uint64),
        }
    )
    return store


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("varying_columns", [[1], [], [0, 1]])
@pytest.mark.parametrize("request_count", [1, 6])
def test_rows_of_requests_get_the_features_of_single_row_lookups(options, varying_columns, request_count):
    rng, row_count = np.random.default_rng(0), MIN_SHARED_ROWS + 8
    store, requests = make_store(rng, options), np.sort(rng.integers(request_count, size=row_count))
    times = START + DAY + 600.0 * (1 + requests // 2)
    values = np.stack([2 + requests % 5, requests, 2 - requests // 3], axis=1)
    values[:, varying_columns] = rng.integers(70, size=(row_count, len(varying_columns)))
    hashes = values.astype(np.uint64) * np.uint64(2**57 + 1)
    actual = store.lookup_features({"hashes": hashes, "time": times})
    rows = [
        store.lookup_features({"hashes": row[None], "time": time[None]})
        for row, time in zip(hashes, times, strict=True)
    ]
    np.testing.assert_equal(actual, {name: np.concatenate([row[name] for row in rows]) for name in rows[0]})


def test_each_request_reads_a_shared_key_once():
    times = np.repeat([1.0, 2.0], MIN_SHARED_ROWS)
    keys = np.stack([np.ones(len(times)), np.full(len(times), 7), 100 + np.arange(len(times))])
    layout, entry_keys = plan_queries(keys, [times])
    assert layout.query_rows.tolist() == [0, MIN_SHARED_ROWS]
    assert entry_keys.tolist() == [1, 1, 7, 7, *keys[2]]
