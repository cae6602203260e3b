"""Tests of data preparation with multi-task, continuous and soft labels, positions and feature tables."""

import numpy as np
import polars as pl
import pytest

from lit_ctr import CTRDataModule
from lit_ctr.data import synthetic_clicks, synthetic_tables
from lit_ctr.errors import DataError, SettingsError
from tests.data.helpers import concatenate_batches

EVENTS, PROBABILITY = synthetic_clicks(4000, users=40, items=30, feed=True)
EVENTS = EVENTS.select("user_id", "item_id", "slot", "click", "like", "watch_seconds")
MULTI_TASK_OPTIONS = {"label": ["click", "like", "watch_seconds"], "amounts": "watch_seconds"}
TABLES = synthetic_tables(users=40, items=30)


def test_click_rate_of_each_label_excludes_missing_values():
    events = EVENTS.with_columns(pl.when(pl.int_range(pl.len()) % 3 > 0).then("like"))
    data = CTRDataModule(
        events, val_fraction=0, position="slot", given={"like": "click"}, **MULTI_TASK_OPTIONS
    )
    imputed_events = events.with_columns(pl.col("like").fill_null(pl.when(pl.col("click") == 0).then(0)))
    np.testing.assert_allclose(
        data.click_rate, imputed_events.select(MULTI_TASK_OPTIONS["label"]).mean().row(0), rtol=1e-5
    )
    assert concatenate_batches(data.train_dataloader(), "label").shape == (4000, 3)
    assert set(concatenate_batches(data.train_dataloader(), "position").tolist()) == {1, 2, 3, 4}
    assert CTRDataModule(events, **data.data_config).prepare().digest == data.encoder.digest


@pytest.mark.parametrize("options", [MULTI_TASK_OPTIONS, {"label": "soft"}], ids=["multi_task", "soft_label"])
def test_downsampling_reweights_negatives_of_multi_task_and_soft_labels(options):
    events = (
        EVENTS
        if options is MULTI_TASK_OPTIONS
        else EVENTS.select("user_id", "item_id", soft=0.7 * pl.col("click"))
    )
    full, sampled = (
        CTRDataModule(events, negative_rate=rate, **options).train_dataloader().dataset for rate in (1, 0.2)
    )
    assert len(sampled) < 0.6 * len(full)
    assert sampled.negative_rate == 1
    np.testing.assert_allclose(sampled.click_rate, full.click_rate, rtol=0.005)


def test_leakage_check_covers_all_labels_and_accepts_soft_labels():
    with pytest.raises(DataError, match="'click' leaks through column 'watch_seconds'"):
        CTRDataModule(EVENTS, label=["click", "like"]).prepare()
    like_copy = EVENTS.drop("watch_seconds", "like").with_columns(like=pl.int_range(len(EVENTS)) % 7 == 0)
    with pytest.raises(DataError, match="target leakage: the label 'like' leaks through column 'like_copy'"):
        CTRDataModule(like_copy.with_columns(like_copy="like"), label=["click", "like"]).prepare()
    soft = EVENTS.select(
        "user_id", "item_id", prior_score=PROBABILITY, soft=PROBABILITY * (PROBABILITY > 0.2)
    )
    CTRDataModule(soft, label="soft").prepare()


@pytest.mark.parametrize("label", ["click", ["like", "click", "watch_seconds"]])
def test_changed_label_count_or_order_raises(label):
    encoder = CTRDataModule(EVENTS, **MULTI_TASK_OPTIONS).prepare()
    with pytest.raises(SettingsError, match="`label="):
        CTRDataModule(test=EVENTS, label=label).prepare(encoder, fit=False)


def test_feature_tables_match_prejoined_rows_and_are_in_the_cache_key():
    events = EVENTS.select("user_id", "item_id", "click")
    events.write_csv("events.csv")
    for items in TABLES["item_id"], TABLES["item_id"].with_columns(pl.col("rating").reverse()):
        items.write_csv("items.csv")
        with_table = CTRDataModule("events.csv", tables={"item_id": "items.csv"}, categorical="format")
        prejoined = CTRDataModule(events.join(items, "item_id", maintain_order="left"), categorical="format")
        for name in "ids", "dense":
            assert concatenate_batches(with_table.val_dataloader(), name).equal(
                concatenate_batches(prejoined.val_dataloader(), name)
            )
    assert with_table.encoder.input_columns == ("user_id", "item_id")
    assert "tables" not in with_table.data_config


@pytest.mark.parametrize("fit", [False, True])
def test_trained_encoder_uses_updated_feature_tables(fit):
    events, items = EVENTS.select("user_id", "item_id", "click"), TABLES["item_id"]
    encoder = CTRDataModule(events, tables={"item_id": items}).prepare()
    renamed = "new" + pl.col("item_id")
    rows, column_index = (
        events.with_columns(item_id=renamed),
        encoder.feature_spec.index_columns["format"].start,
    )
    original_data = CTRDataModule(test=events)
    updated_data = CTRDataModule(
        rows if fit else None, test=rows, tables={"item_id": items.with_columns(item_id=renamed)}
    )
    original_data.prepare(encoder, fit=False)
    updated_data.prepare(encoder, fit)
    assert concatenate_batches(updated_data.test_dataloader(), "ids")[:, column_index].equal(
        concatenate_batches(original_data.test_dataloader(), "ids")[:, column_index]
    )
