"""Compares the training and evaluation batches with plain references."""

from collections import Counter, defaultdict

import numpy as np
import polars as pl
import pytest

from lit_ctr.data.retrieval.training_loader import NegativeSampler, SequenceLoader
from lit_ctr.feature_store.retrieval.events import Events
from lit_ctr.schema import OOV_INDEX
from tests.retrieval.sample_log import ITEM_COUNT, create_data, make_item_table, make_log, make_user_table


def make_random_log(seed, row_count=400):
    rng = np.random.default_rng(seed)
    users, items, times = (rng.integers(limit, size=row_count) for limit in (12, 60, 30))
    return pl.DataFrame({"user": users, "item": items, "time": times})


def decode_items(data, batch):
    """Return the raw id of each of the batch's distinct items."""
    vocabulary = data.encoder.feature_spec.vocabularies["item"]
    raw_ids = dict(zip(vocabulary.ids, map(int, vocabulary.tokens), strict=True))
    return np.array([raw_ids[index] for index in batch["item_ids"][:, 0].tolist()])


def list_sequences(log):
    return log.sort("time", maintain_order=True).group_by("user").agg("item")["item"].to_list()


@pytest.mark.parametrize("seed", range(3))
def test_epoch_visits_every_transition_and_equal_times_keep_the_row_order(seed):
    log = make_random_log(seed)
    data = create_data(log, val_fraction=0, history_length=10, batch_size=50)
    transitions = Counter()
    for batch in data.train_dataloader():
        items = np.append(decode_items(data, batch), -1)
        transitions.update(zip(items[batch["inputs"]].ravel(), items[batch["targets"]].ravel(), strict=True))
    expected = Counter(
        pair for items in list_sequences(log) for pair in zip([-1, *items], items, strict=False)
    )
    assert transitions == expected


@pytest.mark.parametrize("exclude_seen", [True, False])
def test_negatives_exclude_the_target_and_the_seen_items(exclude_seen):
    log = make_random_log(0)
    data = create_data(log, val_fraction=0, history_length=7, negative_count=25, exclude_seen=exclude_seen)
    loader = data.train_dataloader()
    sequences, steps = loader.dataset, np.arange(3, 3 + 5 * 7).reshape(5, 7) + 70 * np.arange(5)[:, None]
    batch = loader._build_batch(steps, np.random.default_rng(0))
    catalog = data.encoder.retrieval_view.catalog.ids.to_numpy()
    negatives = decode_items(data, batch)[batch["negatives"]]
    for step, is_excluded in zip(steps.ravel(), batch["is_excluded"], strict=True):
        start = sequences.user_bounds[sequences.user_bounds <= step].max() if exclude_seen else step
        assert (
            is_excluded.tolist() == np.isin(negatives, catalog[sequences.targets[start : step + 1]]).tolist()
        )
    users = sequences.user_bounds.searchsorted(steps, "right")
    assert ((np.diff(batch["segments"]) != 0) == (np.diff(users) != 0)).all()


def test_ranks_get_equal_batch_counts_and_cover_the_events():
    data = create_data(make_random_log(0), val_fraction=0, history_length=10)
    sequences, counts = data.train_dataloader().dataset, Counter()
    for rank in range(2):
        loader = SequenceLoader(sequences, 50, 8, True, rank=rank, world_size=2)
        assert len(loader) == 4
        for batch in loader:
            counts.update(decode_items(data, batch)[batch["targets"]].ravel())
    assert counts == Counter(make_random_log(0)["item"])


@pytest.mark.parametrize("sample_size", [2, 20, 39, 100])
def test_sampler_reports_its_inclusion_probabilities(sample_size):
    counts = np.random.default_rng(0).permutation(np.r_[0, 0, 10**6 // np.arange(1, 41) ** 3])
    sampler, rng = NegativeSampler(counts, sample_size), np.random.default_rng(1)
    estimates = np.zeros(len(counts))
    for _ in range(2000):
        items, log_probabilities = sampler.sample_items(rng)
        assert len(set(items)) == len(items) == min(sample_size, 40)
        estimates[items] += np.exp(-log_probabilities) / 2000
    assert not estimates[counts == 0].any()
    assert estimates.sum() == pytest.approx(40, rel=0.1)
    assert estimates[counts > 1000] == pytest.approx(1, abs=0.2)


def test_cold_item_keeps_shared_attributes_and_loses_unique_ones():
    items = make_item_table().with_columns(isbn="isbn" + pl.col("item").cast(pl.String))
    sequences = create_data(tables={"item": items}).train_dataloader().dataset
    assert (sequences.cold_item_ids[:, [0, 2]] == OOV_INDEX).all()
    assert (sequences.cold_item_ids[:, 1] == sequences.item_inputs["ids"][:, 1]).all()
    assert (sequences.item_inputs["ids"] != OOV_INDEX).all()


def read_queries(data, loader):
    """Return the history, the targets and the target count of each query, with raw ids."""
    ids, queries = data.encoder.retrieval_view.catalog.ids.to_numpy(), []
    for batch in loader:
        targets = defaultdict(set)
        for row, item in batch["targets"].T.tolist():
            targets[row].add(ids[item])
        for row, items in enumerate(batch["items"].numpy()):
            queries.append((ids[items[items >= 0]].tolist(), targets[row], int(batch["target_counts"][row])))
    return sorted(queries, key=lambda query: query[0])


@pytest.mark.parametrize("time", ["time", None])
def test_history_has_the_earlier_splits_and_never_its_own(time):
    def make_rows(*events):
        return pl.DataFrame(events, ["user", "item", "time"], orient="row")

    data = create_data(
        make_rows((1, 10, 1), (1, 11, 2), (2, 12, 1), (2, 13, 2)),
        val=make_rows((1, 12, 3)),
        test=make_rows((1, 13, 4), (1, 99, 5), (1, 10, 6), (3, 11, 1)),
        time=time,
    )
    assert read_queries(data, data.val_dataloader()) == [([10, 11], {12}, 1)]
    # Item 99 is not in the catalog, and counts as a miss. Item 10 is seen, and is not a target.
    assert read_queries(data, data.test_dataloader()) == [([], {11}, 1), ([10, 11, 12], {13}, 2)]
    expected = read_queries(data, data.test_dataloader())
    data.train = data.val = None  # The model's histories have the same events.
    assert read_queries(data, data.test_dataloader()) == expected


def test_history_stops_at_the_time_of_the_first_target():
    log = make_log(user_count=1)
    data = create_data(log[[0, 1, 5]], val=log[[2]].with_columns(item=pl.lit(5)))
    assert read_queries(data, data.val_dataloader()) == [([0, 1], {5}, 1)]


@pytest.mark.parametrize("seed", range(5))
def test_merge_and_subtract_are_multiset_operations(seed):
    rng = np.random.default_rng(seed)
    left, right = (
        Events(*rng.integers(1, 4, (2, 40), np.uint64), rng.choice([np.nan, 1.0], 40)).sort()
        for _ in range(2)
    )

    def count_events(events):
        return Counter(zip(events.users, events.items, np.nan_to_num(events.times), strict=True))

    assert count_events(left.merge(right)) == count_events(left) | count_events(right)
    assert count_events(left.subtract(right)) == count_events(left) - count_events(right)


def test_item_list_of_a_user_table_is_not_an_input():
    users = make_user_table().with_columns(read=pl.concat_list(pl.col("user") % ITEM_COUNT, 5))
    encoder = create_data(tables={"item": make_item_table(), "user": users}).prepare()
    assert encoder.feature_spec.item_tables == ("item",)
    assert [field.name for field in encoder.tower_fields.query_tower.schema.fields] == ["shelf"]
