"""Tests that aggregated or duplicated rows train like the equivalent raw events."""

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import roc_auc_score

from lit_ctr import GDCN, CTRDataModule
from lit_ctr.data import resampling, splits, synthetic_clicks
from tests.data.helpers import concatenate_batches
from tests.helpers import make_click_frame, train_model


def make_events(row_count, seed, ad_count=60):
    effects_rng, rng = np.random.default_rng(0), np.random.default_rng(seed)
    ad, slot = rng.integers(ad_count, size=row_count), rng.integers(4, size=row_count)
    logit = effects_rng.normal(-2.5, 1, ad_count)[ad] - 0.4 * slot
    click = rng.random(row_count) < 1 / (1 + np.exp(-logit))
    return pl.DataFrame({"ad": [f"a{i}" for i in ad], "slot": [f"s{i}" for i in slot], "click": click})


def aggregate_with_weights(events):
    return events.group_by(pl.all(), maintain_order=True).len("n")


def aggregate_with_counts(events):
    return events.group_by("ad", "slot", maintain_order=True).agg(pl.sum("click"), impression_count=pl.len())


def train_gdcn(data):
    torch.manual_seed(0)
    return train_model(GDCN(embedding_dim=4, hidden_units=[16]), data, max_epochs=8)


@pytest.mark.slow
def test_aggregated_rows_match_the_auc_of_raw_events():
    events, test_events = make_events(19_000, seed=1), make_events(50_000, seed=2)
    raw_scores = train_gdcn(CTRDataModule(events)).predict(test_events)
    assert roc_auc_score(test_events["click"], raw_scores) > 0.72
    for data in (
        CTRDataModule(aggregate_with_weights(events), weight="n"),
        CTRDataModule(aggregate_with_counts(events), impressions="impression_count"),
    ):
        aggregated_scores = train_gdcn(data).predict(test_events)
        assert roc_auc_score(test_events["click"], aggregated_scores) == pytest.approx(
            roc_auc_score(test_events["click"], raw_scores), abs=0.005
        )
        assert aggregated_scores.mean() == pytest.approx(test_events["click"].mean(), rel=0.2)


def test_split_divides_clicks_in_proportion_to_impressions():
    events = aggregate_with_counts(make_events(30_000, seed=1))
    data = CTRDataModule(events, impressions="impression_count", val_fraction=0.5)
    data.prepare()
    train, val = (rows.columns for rows in (data.prepared.split.train, data.prepared.split.val))
    clicks = [rows["label"][:, 0] * rows["weight"] for rows in (train, val)]
    np.testing.assert_allclose(train["weight"] + val["weight"], events["impression_count"], rtol=1e-5)
    np.testing.assert_allclose(sum(clicks), events["click"], atol=1e-3)
    np.testing.assert_allclose(clicks[1], clicks[1].round(), atol=1e-3)
    assert ((clicks[0] - clicks[1]) ** 2).sum() == pytest.approx(events["click"].sum(), rel=0.4)


@pytest.mark.slow
@pytest.mark.parametrize("ad_count", [3, 60])
def test_weighted_rows_are_split_and_batched_like_raw_events(ad_count):
    events = make_events(30_000, seed=1, ad_count=ad_count)
    aggregated_data, raw_data = (
        CTRDataModule(aggregate_with_weights(events), weight="n"),
        CTRDataModule(events),
    )
    train, val = aggregated_data.train_dataloader(), aggregated_data.val_dataloader()
    assert train.batch_size == raw_data.train_dataloader().batch_size
    assert len(train) == pytest.approx(len(raw_data.train_dataloader()), abs=1)
    assert val.dataset.total_weight == pytest.approx(3000, rel=0.05)
    assert train.row_count + val.dataset.total_weight == pytest.approx(30_000)
    assert val.dataset.click_rate == pytest.approx(events["click"].mean(), rel=0.2)


def test_temporal_val_fraction_counts_impressions():
    events = make_events(10_000, seed=1).with_columns(day=pl.int_range(10_000).clip(8999, 9002))
    data = CTRDataModule(aggregate_with_weights(events), weight="n", time="day", ignore="day")
    assert data.val_dataloader().dataset.total_weight == 1000


def test_disaggregation_is_limited_to_max_disaggregated_rows(monkeypatch):
    monkeypatch.setattr(resampling, "MAX_DISAGGREGATED_ROWS", 5000)
    events = aggregate_with_weights(make_events(10_000, seed=1)).with_columns(pl.col("n").cast(int) * 10**6)
    loader = CTRDataModule(events, weight="n", val_fraction=0).train_dataloader()
    assert loader.row_count == pytest.approx(5000, rel=0.1)
    assert concatenate_batches(loader, "weight").double().sum() == pytest.approx(10**10)


@pytest.mark.slow
def test_importance_weighted_rows_are_not_divided_or_repeated():
    data = CTRDataModule(make_click_frame(1000).with_columns(w=100 - 99 * pl.col("click")), weight="w")
    assert (data.train_dataloader().row_count, data.val_dataloader().row_count) == (900, 100)


def make_user_item_frame(row_count, seed):
    return synthetic_clicks(row_count, seed, users=2000, items=500).frame.select(
        "user_id", "item_id", "click"
    )


@pytest.mark.slow
def test_val_auc_with_duplicate_rows_matches_test_auc():
    model, test_events = (
        train_gdcn(CTRDataModule(pl.concat([make_user_item_frame(20_000, 0)] * 3))),
        make_user_item_frame(60_000, 1),
    )
    test_auc = roc_auc_score(test_events["click"], model.predict(test_events))
    assert model.record["metrics"]["val_auc"] == pytest.approx(test_auc, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repeat_count", "target_row_count", "val_fraction", "expected_fraction"),
    [
        (2, 10_000, None, 0.2),
        (5, 10_000, None, 0.3),
        (3, 300, None, 0.15),
        (3, 50, None, 0.1),
        (3, 10_000, 0.1, 0.1),
    ],
)
def test_default_val_fraction_increases_with_duplication_up_to_its_limits(
    monkeypatch, repeat_count, target_row_count, val_fraction, expected_fraction
):
    monkeypatch.setattr(splits, "TARGET_DISTINCT_VAL_ROWS", target_row_count)
    data = CTRDataModule(
        pl.concat([make_click_frame(2000).select("user_id", "price", "click")] * repeat_count),
        val_fraction=val_fraction,
    )
    assert data.val_dataloader().row_count / (2000 * repeat_count) == pytest.approx(
        expected_fraction, abs=0.01
    )
