import copy
import gc
import json
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from lit_ctr.columns import EncoderSettings
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError
from lit_ctr.scoring import Predictor, drift
from lit_ctr.scoring.drift import DriftWarning, UnknownValuesWarning, compute_training_flag_rates
from lit_ctr.sources import open_source
from tests.sources.helpers import read_rows, write_file

pytestmark = pytest.mark.filterwarnings("error::lit_ctr.scoring.drift.DriftWarning")


def make_frame(row_count, seed):
    rng = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "user_id": [f"u{n}" for n in rng.integers(300, size=row_count)],
            "item_id": [f"i{n}" for n in rng.integers(500, size=row_count)],
            "member": [f"m{n}" if n < 80 else None for n in rng.integers(100, size=row_count)],
            "device": rng.choice(["ios", "android", "web"], row_count),
            "duration": rng.lognormal(10, 1, row_count),
            "click": rng.integers(2, size=row_count),
        }
    )


def forward(batch):
    """Return scores that depend on every column of `batch["ids"]` and `batch["dense"]`."""
    return np.sin(batch["ids"] @ np.arange(1, batch["ids"].shape[1] + 1) + batch["dense"].sum(1))


@pytest.fixture(scope="module")
def encoder():
    rows = make_frame(6000, seed=0)
    fitted_encoder = Encoder.fit(rows, EncoderSettings(label="click"))
    return replace(
        fitted_encoder,
        training_flag_rates=compute_training_flag_rates(
            fitted_encoder, next(fitted_encoder.preprocessor.transform(open_source(rows)))
        ),
    )


@pytest.fixture
def predictor(encoder):
    return Predictor(encoder, forward)


def predict_in_batches(predictor, rows, rows_per_call):
    for batch in rows.iter_slices(rows_per_call):
        predictor.predict(batch.to_dicts())


def test_predict_limits_batch_size_and_preserves_row_order(predictor):
    rows, batch_sizes = make_frame(10, seed=1), []
    small_batch_predictor = Predictor(
        predictor.encoder, lambda batch: batch_sizes.append(len(batch["ids"])) or forward(batch), 4
    )
    np.testing.assert_array_equal(small_batch_predictor.predict(rows), predictor.predict(rows))
    assert batch_sizes == [4, 4, 2]
    assert predictor.predict([]).shape == (0,)


@pytest.mark.parametrize("row", [{"user_id": "u1"}, {" USER_ID": "u1", "other": 1}])
def test_absent_key_is_a_missing_value_regardless_of_other_rows(predictor, row):
    (complete_row,) = make_frame(1, seed=1).to_dicts()
    (expected,) = predictor.predict([dict.fromkeys(complete_row) | {"user_id": "u1"}])
    for rows in ([row], [row, complete_row], write_file("rows.jsonl", json.dumps(row))):
        assert predictor.predict(rows)[0] == expected


@pytest.mark.parametrize("valid_row_count", [0, 1])
def test_row_without_any_model_column_raises(predictor, valid_row_count):
    with pytest.raises(DataError, match=f"row {valid_row_count + 1} has none of the model's columns"):
        predictor.predict([*make_frame(valid_row_count, seed=1).to_dicts(), {"rows": []}])


def test_table_with_a_missing_column_raises(predictor):
    with pytest.raises(DataError, match="no column 'device'"):
        predictor.predict(make_frame(3, seed=1).drop("device"))


def test_delimiter_only_line_is_scored_and_blank_line_is_skipped(predictor):
    header, first, second = make_frame(2, seed=1).write_csv().splitlines()
    path = write_file("rows.csv", "\n".join([header, first, ",,,,,", "", second, ",,,,,"]))
    first_score, second_score = predictor.predict(make_frame(2, seed=1))
    (null_score,) = predictor.predict([{"user_id": None}])
    np.testing.assert_allclose(
        predictor.predict(path), [first_score, null_score, second_score, null_score], atol=1e-4
    )
    predictor.predict_file(path, "scores.csv", keep=["user_id"])
    assert [user is None for user, _ in read_rows("scores.csv")] == [False, True, False, True]


DRIFT_CASES = {
    "all null": (lambda rows: rows.with_columns(user_id=None), "Missing values: 'user_id' in 100%"),
    "higher null rate": (
        lambda rows: rows.with_columns(member=None),
        r"'member' in 100% of rows \(2\d% in tr",
    ),
    "misspelled key": (lambda rows: rows.rename({"item_id": "itemid"}), "Missing values: 'item_id'"),
    "changed unit": (lambda rows: rows.with_columns(pl.col("duration") / 1000), "range: 'duration'"),
    "changed id format": (
        lambda rows: rows.with_columns(pl.col("user_id") + "x"),
        "Out-of-vocabulary values: 'user_id'",
    ),
    "renamed value": (
        lambda rows: rows.with_columns(pl.col("device").replace("ios", "iPhone")),
        "Out-of-vocabulary values: 'device'",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("rows_per_call", [1, 512])
@pytest.mark.parametrize("drift_case", DRIFT_CASES)
def test_drift_warning_names_the_column_for_large_and_single_row_calls(predictor, drift_case, rows_per_call):
    apply_drift, message = DRIFT_CASES[drift_case]
    with pytest.warns(DriftWarning, match=message):
        predict_in_batches(predictor, apply_drift(make_frame(512, seed=1)), rows_per_call)


@pytest.mark.slow
def test_in_distribution_rows_emit_no_drift_warning(predictor):
    for rows_per_call in (1, 25, 600):
        predict_in_batches(predictor, make_frame(600, seed=rows_per_call), rows_per_call)


@pytest.mark.parametrize(
    "outlier_values", [{"user_id": "new"}, {"member": None}, {"device": "tv"}, {"duration": 1e9}], ids=str
)
def test_single_outlier_request_with_many_candidates_emits_no_drift_warning(predictor, outlier_values):
    context = {"user_id": "u1", "member": "m1", "device": "ios"} | outlier_values
    predictor.predict([row | context for row in make_frame(500, seed=1).to_dicts()])


def test_missing_values_warn_when_shuffled_but_not_in_long_runs(predictor):
    rows = make_frame(500, seed=1).with_columns(
        member=pl.when(pl.int_range(500) % 250 > 200).then(pl.lit("m1"))
    )
    predictor.predict(rows)
    with pytest.warns(DriftWarning, match="Missing values: 'member'"):
        predictor.predict(rows.sample(fraction=1, shuffle=True, seed=0))


def test_oov_warning_counts_distinct_values(predictor):
    candidates = make_frame(30, seed=1)
    for _ in range(32):
        predictor.predict(candidates.with_columns(user_id=pl.lit("new")))
    rows = pl.concat(candidates.with_columns(user_id=pl.lit(f"new {user}")) for user in range(32))
    with pytest.warns(UnknownValuesWarning, match="'user_id' in 100%"):
        predict_in_batches(Predictor(predictor.encoder, forward), rows, 30)


def test_persistent_drift_warns_in_every_call_but_is_tested_once_per_window(predictor, monkeypatch):
    healthy_rows, tested_call_counts = make_frame(200, seed=1), []
    drifted_rows = healthy_rows.with_columns(pl.col("user_id") + "x")
    count_observations = drift._count_value_observations

    def record_test(encoder, calls, *arguments):
        tested_call_counts.append(len(calls))
        return count_observations(encoder, calls, *arguments)

    monkeypatch.setattr(drift, "_count_value_observations", record_test)
    for _ in range(drift.EARLY_TEST_CALLS + 2):
        with pytest.warns(UnknownValuesWarning, match="'user_id' in 100%"):
            predictor.predict(drifted_rows)
    assert tested_call_counts == [1, drift.EARLY_TEST_CALLS, 1]
    predictor.predict(healthy_rows)
    with pytest.warns(DriftWarning, match="Missing values: 'item_id'"):
        predictor.predict(healthy_rows.with_columns(item_id=None))


def test_drift_without_baseline_rates_warns_only_for_an_entirely_missing_column(encoder):
    predictor, rows = Predictor(replace(encoder, training_flag_rates={}), forward), make_frame(500, seed=1)
    predictor.predict(rows.with_columns(pl.col("duration") / 1000))
    with pytest.warns(DriftWarning, match=r"Missing values: 'user_id' in 100% of rows\."):
        predictor.predict(rows.with_columns(user_id=None))


def test_drift_window_is_shared_by_threads_and_reset_by_deepcopy(predictor):
    rows = make_frame(32, seed=1).with_columns(user_id=None).to_dicts()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(predictor.copy_with_forward(forward).predict, [[row] for row in rows[:31]]))
    copy.deepcopy(predictor).predict(rows[31:])
    with warnings.catch_warnings(record=True, action="always") as caught:
        predictor.predict(rows[31:])
    assert ["'user_id'" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("method", ["predict", "rank"])
def test_deletion_releases_the_raw_values_of_the_drift_window(predictor, method):
    user_id = "".join(["u", "1"])
    reference_count = sys.getrefcount(user_id)
    if method == "predict":
        predictor.predict([{"user_id": user_id}])
    else:
        predictor.rank({"user_id": user_id}, {"item_id": ["i1", "i2"]})
    assert sys.getrefcount(user_id) > reference_count
    predictor.delete_entity("user_id", "u1")
    gc.collect()
    assert sys.getrefcount(user_id) == reference_count
