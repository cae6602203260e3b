"""Group metrics with online features, on a simulation in which the true ranking of each request is known."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from lit_ctr import GDCN, CTRDataModule, compare, from_pretrained, report
from lit_ctr.data.compatibility import apply_settings
from lit_ctr.feature_store import group_features
from lit_ctr.feature_store.frozen_features import GROUPED_SUFFIX, split_feature_variants
from lit_ctr.metrics.functional import Predictions, compute_group_auc, sigmoid
from tests.helpers import make_trainer, train_model

DAY = 86_400
START_TIME = 1_700_000_000


def simulate_users(seed, first_day, day_count, user_count):
    """Simulate new users with 4 requests of 3 candidates. Only the item's effect ranks a request."""
    rng, request_count = np.random.default_rng(seed), 4 * user_count
    requests = np.arange(request_count).repeat(3)
    users, items = requests // 4, rng.integers(30, size=len(requests))
    user_starts = first_day * DAY + rng.integers(int((day_count - 0.2) * DAY), size=user_count)
    item_effects = np.linspace(-1, 1, 30)[items]
    logits = 2 * rng.normal(size=user_count)[users] + item_effects
    return pl.DataFrame(
        {
            "time": START_TIME + user_starts[users] + requests % 4 * 3600,
            "request_id": [f"r{seed}-{request}" for request in requests],
            "user_id": [f"u{seed}-{user}" for user in users],
            "item_id": [f"i{item}" for item in items],
            "item_effect": item_effects,
            "click": (rng.random(len(requests)) < sigmoid(logits)).astype(np.int8),
        }
    ).sort("time", maintain_order=True)


TRAIN_ROWS, TEST_ROWS = simulate_users(0, 0, 4, 800), simulate_users(1, 5, 1, 700)


def make_data(group="user_id", test=TEST_ROWS):
    options = {"features": ["user_id", "item_id"], "history": {"user_id": "item_id"}, "batch_size": 256}
    return CTRDataModule(TRAIN_ROWS, test=test, time="time", group=group, **options)


def compute_reference_auc(scores, column):
    groups = TEST_ROWS[column].rank("dense").to_numpy()
    return compute_group_auc(Predictions(scores, TEST_ROWS["click"].to_numpy().astype("f4"), group=groups))[
        0
    ][0]


@pytest.fixture(scope="module")
def datamodule():
    data = make_data()
    data.prepare()
    return data


@pytest.fixture(scope="module")
def model(datamodule):
    torch.manual_seed(0)
    model = train_model(GDCN(embedding_dim=4, hidden_units=[16], lr=0.02), datamodule, max_epochs=3)
    make_trainer().test(model, datamodule, verbose=False)
    return model


@pytest.mark.slow
def test_group_auc_by_user_measures_the_ranking_of_a_request(model, datamodule):
    online_scores = np.concatenate(
        [model.predict_step(batch).detach() for batch in datamodule.test_dataloader()]
    )
    true_auc = compute_reference_auc(TEST_ROWS["item_effect"].to_numpy(), "user_id")
    within_request_auc = compute_reference_auc(online_scores, "request_id")
    assert compute_reference_auc(online_scores, "user_id") < 0.55 < 0.62 < true_auc
    metrics = model.record["metrics"]
    assert metrics["test_gauc"] == pytest.approx(true_auc, abs=0.025)
    assert metrics["test_gauc"] == pytest.approx(within_request_auc, abs=0.025)
    assert metrics["val_gauc"] > 0.59
    assert metrics["test_auc"] > metrics["test_auc_unfed"] + 0.1


@pytest.mark.slow
def test_compare_report_and_card_show_the_same_group_auc(model):
    expected = model.record["metrics"]["test_gauc"]
    model.save_pretrained("model")
    assert f"| test_gauc | {expected:.4f} |" in Path("model/README.md").read_text()
    assert re.search(rf"Group AUC\D*{expected:.4f}", report(model, TEST_ROWS, "a.html", 10).read_text())
    by_request = from_pretrained("model")
    by_request.encoder = apply_settings(by_request.encoder, {"group": "request_id"})
    table = compare([by_request, model], CTRDataModule(test=TEST_ROWS), min_gain=-0.01)
    assert table["test_gauc"].to_list() == pytest.approx([expected, expected], abs=1e-3)
    assert (table["gauc_gain"][1], table["passes_gate"][1]) == (pytest.approx(0), True)


@pytest.mark.slow
def test_logged_scores_are_compared_only_within_groups_that_are_one_request(model):
    is_first_request = pl.col("time") == pl.col("time").min().over("user_id")
    rows = TEST_ROWS.filter(is_first_request | pl.col("user_id").str.ends_with("0"))
    single_request_rows = rows.filter(~pl.col("user_id").str.ends_with("0"))
    tables = [
        compare(model, CTRDataModule(test=test), baseline_column="item_effect")
        for test in (rows, single_request_rows)
    ]
    assert tables[0]["test_gauc"][0] == tables[1]["test_gauc"][0]
    assert tables[0]["gauc_gain"][1] == pytest.approx(tables[1]["gauc_gain"][1], abs=0.02)


@pytest.mark.slow
def test_training_rows_are_not_recorded_as_a_held_out_test_set(model):
    model.save_pretrained("model")
    loaded = from_pretrained("model")
    assert loaded.record["evaluation"]["test"]["is_held_out"]
    click_count = TEST_ROWS["click"].sum()
    assert loaded.record["evaluation"]["test"]["labels"] == {
        "click": [click_count, len(TEST_ROWS) - click_count]
    }
    make_trainer().test(loaded, make_data(test=TRAIN_ROWS), verbose=False)
    assert not loaded.record["evaluation"]["test"]["is_held_out"]


def test_groups_that_are_one_request_use_their_online_features():
    batch = next(iter(make_data("request_id").test_dataloader()))
    assert GROUPED_SUFFIX not in split_feature_variants(batch)


@pytest.mark.parametrize("block_rows", [7, 1 << 16])
def test_each_key_has_the_features_of_its_first_row_in_the_group(datamodule, monkeypatch, block_rows):
    monkeypatch.setattr(group_features, "BLOCK_ROWS", block_rows)
    config = datamodule.encoder.point_in_time_view.state.config
    rows = datamodule.test_dataloader().dataset.records.take(np.random.default_rng(0).permutation(600))
    keys, block_indices = (
        config.compute_keys(rows["hashes"]),
        np.repeat(*zip(*enumerate(config.column_counts), strict=True)),
    )
    visited = []
    for indices, features in group_features.iter_group_features(config, rows):
        visited += indices.tolist()
        for index, statistics, history in zip(
            indices, features["statistics"], features["history"], strict=True
        ):
            is_in_group = rows["group"] == rows["group"][index]
            for key_index, key in enumerate(keys):
                first = np.where(is_in_group & (key == key[index]), rows["time"], np.inf).argmin()
                columns = block_indices == key_index
                np.testing.assert_array_equal(statistics[columns], rows["statistics"][first, columns])
            first = np.where(is_in_group, rows["time"], np.inf).argmin()
            np.testing.assert_array_equal(history, rows["history"][first])
            assert statistics[-2] == 2 * (rows["hashes"][index, config.histories[0][1]] in history)
    assert sorted(visited) == list(range(600))
