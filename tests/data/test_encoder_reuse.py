"""Tests of a DataModule that reuses or extends the encoder of a trained model."""

import copy
import warnings

import lightning as L
import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.nn import functional as F

from lit_ctr import DNN, CTRDataModule
from lit_ctr.data import compatibility, list_cache
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.schema import OOV_INDEX
from tests.data.helpers import concatenate_batches
from tests.helpers import make_click_frame, make_trainer, train_model

NEW_ROWS = make_click_frame(seed=1)


def make_model():
    return DNN(hidden_units=(4,))


@pytest.fixture(scope="module")
def trained_model():
    return train_model(make_model())


@pytest.fixture
def model(trained_model):
    return copy.deepcopy(trained_model)


@pytest.mark.slow
def test_trained_model_is_evaluated_with_a_different_label_and_group(model):
    rows = make_click_frame(seed=1).rename({"click": "tapped"})
    data = CTRDataModule(test=rows, label="tapped", group="user_id", ignore="extra", categorical="device")
    (metrics,) = make_trainer().test(model, data, verbose=False)
    assert 0 < metrics["test_gauc"] < 1
    assert model.encoder.settings.label == "click"


@pytest.mark.parametrize(
    "options",
    [
        {"ignore": "price"},
        {"scenario": "device"},
        {"numeric": "slot"},
        {"click_stats": False},
        {"label": "slot"},
    ],
)
def test_setting_that_conflicts_with_the_trained_model_raises(model, options):
    with pytest.raises(SettingsError, match=next(iter(options))):
        train_model(model, CTRDataModule(make_click_frame(seed=1), **options))


@pytest.mark.slow
def test_incremental_training_extends_the_model_encoder(model):
    base_encoder, new_rows = (
        model.encoder,
        make_click_frame(seed=1).with_columns(item_id="new" + pl.col("item_id")),
    )
    data = CTRDataModule(new_rows, insist=True)
    train_model(model, data)
    assert model.encoder.feature_spec.extends(base_encoder.feature_spec)
    assert model.encoder.schema.fields[1].size > base_encoder.schema.fields[1].size
    assert CTRDataModule(new_rows).prepare(model.encoder).digest == model.encoder.digest
    assert not train_model(make_model(), data).encoder.feature_spec.extends(base_encoder.feature_spec)


def test_previously_counted_labels_do_not_leak_into_features():
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(
        {"id": rng.integers(2000, size=4000), "x": np.arange(4000), "click": rng.integers(2, size=4000)}
    )
    columns = {"categorical": "id", "numeric": "x"}
    base_encoder = CTRDataModule(frame, val_fraction=0, **columns).prepare()
    data = CTRDataModule(frame, val_fraction=0.5, **columns)
    rate_index = data.prepare(base_encoder).schema.fields[0].dense_columns[0]
    for loader in (data.train_dataloader(), data.val_dataloader()):
        batches = list(loader)
        assert roc_auc_score(
            concatenate_batches(batches, "label"), concatenate_batches(batches, "dense")[:, rate_index]
        ) == pytest.approx(0.5, abs=0.05)


def test_label_check_gets_a_uniform_sample_before_caching(model, monkeypatch):
    monkeypatch.setattr(compatibility, "MAX_CHECKED_ROWS", 1000)
    make_click_frame(5000, seed=1).sort("click").write_csv("new.csv")
    base_encoder, checked_batches = model.encoder, []

    def reject_batches(batches):
        checked_batches.extend(batches)
        raise DataError("Label shift detected.")

    monkeypatch.setattr(model, "check_new_rows", reject_batches)
    with pytest.raises(DataError, match="Label shift detected"):
        train_model(model, CTRDataModule("new.csv", negative_rate=0.1))
    assert model.encoder is base_encoder
    assert list_cache().is_empty()
    assert {batch.encoding for batch in checked_batches} == {base_encoder.preprocessor.digest}
    labels = concatenate_batches(checked_batches, "label")
    assert 400 < len(labels) <= 1000
    assert labels.mean() == pytest.approx(pl.read_csv("new.csv")["click"].mean(), abs=0.05)
    train_model(model, CTRDataModule("new.csv", insist=True))


def test_validation_loader_supports_the_base_encoder(model):
    data = CTRDataModule(NEW_ROWS.with_columns(item_id="new" + pl.col("item_id")))
    data.prepare(model.encoder)
    base_batches, extended_batches = (
        list(data.create_validation_loader(model.encoder)),
        list(data.val_dataloader()),
    )
    assert concatenate_batches(base_batches, "label").equal(concatenate_batches(extended_batches, "label"))
    assert (concatenate_batches(base_batches, "ids")[:, 1] == OOV_INDEX).all()
    assert (concatenate_batches(extended_batches, "ids")[:, 1] != OOV_INDEX).any()


RARE_LABEL = (pl.col("click") * (pl.int_range(pl.len()) % 4 == 0)).alias("purchase")


@pytest.mark.parametrize(
    "rows",
    [NEW_ROWS.with_columns(purchase="click"), NEW_ROWS.with_columns(RARE_LABEL).drop("click")],
    ids=["both_columns", "lower_positive_rate"],
)
def test_different_label_raises_or_resets_statistics_with_insist(model, rows):
    with pytest.raises(SettingsError, match=r"'purchase'.*a different label.*insist"):
        CTRDataModule(rows, label="purchase").prepare(model.encoder)
    encoder = CTRDataModule(rows, label="purchase", val_fraction=0, insist=True).prepare(model.encoder)
    assert encoder.target_encoder.global_counts.sum(axis=0).tolist() == [
        len(rows) - rows["purchase"].sum(),
        rows["purchase"].sum(),
    ]


def test_renamed_label_keeps_its_statistics(model):
    renamed = CTRDataModule(NEW_ROWS.rename({"click": "tapped"}), label="tapped").prepare(model.encoder)
    original = CTRDataModule(NEW_ROWS).prepare(model.encoder)
    np.testing.assert_array_equal(renamed.target_encoder.global_counts, original.target_encoder.global_counts)


def test_unexpected_column_warns_unless_ignored(model):
    rows = NEW_ROWS.with_columns(weather=pl.lit("rain"))
    with pytest.warns(UserWarning, match="'weather'.*train a new model"):
        CTRDataModule(rows).prepare(model.encoder)
    with warnings.catch_warnings(action="error"):
        CTRDataModule(rows, ignore="weather").prepare(model.encoder)


class WrapperModule(L.LightningModule):
    def __init__(self, *models):
        super().__init__()
        self.encoder = torch.nn.Identity()
        self.inner = torch.nn.ModuleList(models)
        self.shift = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        return F.binary_cross_entropy_with_logits(self.inner[0](batch).detach() + self.shift, batch["label"])

    def predict_step(self, batch):
        return self.inner[0](batch).sigmoid()

    def configure_optimizers(self):
        return torch.optim.SGD([self.shift], 0.1)


def test_custom_module_gets_the_ids_of_its_submodule(model):
    rows = pl.concat([NEW_ROWS.reverse(), NEW_ROWS[:50].with_columns(item_id=pl.lit("new"))])
    expected, wrapper, data = model.predict(rows), WrapperModule(model), CTRDataModule(rows, predict=rows)
    make_trainer().fit(wrapper, data)
    assert wrapper.shift != 0
    assert data.encoder is model.encoder
    np.testing.assert_allclose(torch.cat(make_trainer().predict(wrapper, data)), expected, atol=1e-6)


def test_submodules_with_different_encoders_raise(model):
    other = make_model()
    other.build(CTRDataModule(NEW_ROWS).prepare())
    with pytest.raises(SettingsError, match="models with different encoders"):
        make_trainer().fit(WrapperModule(model, other), CTRDataModule(NEW_ROWS))
