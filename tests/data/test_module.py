import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import roc_auc_score

from lit_ctr import DNN, CTRDataModule
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.preprocessor import Preprocessor
from lit_ctr.scoring.drift import UnknownValuesWarning
from tests.data.helpers import (
    concatenate_batches,
    get_row_indices,
    make_numbered_frame,
    prepare_numbered_data,
)
from tests.helpers import make_click_frame, make_trainer, train_model


def make_model(**options):
    return DNN(hidden_units=(4,), **options)


@pytest.fixture
def model():
    return train_model(make_model())


@pytest.mark.parametrize(
    "options",
    [{"val_fraction": 1}, {"val_fraction": -0.1}, {"batch_size": 0}, {"negative_rate": 0}, {"seed": -1}],
)
def test_out_of_range_argument_raises_with_its_name(options):
    with pytest.raises(SettingsError, match=next(iter(options))):
        CTRDataModule(make_click_frame(10), **options)


@pytest.mark.slow
@pytest.mark.parametrize("split", ["train", "val", "test"])
@pytest.mark.parametrize(
    ("corrupt_frame", "message"),
    [
        (lambda frame: frame.with_columns(frame["click"].scatter(150, 7)), r"bad\.csv, row 151.*'click'.*7"),
        (lambda frame: frame.drop("click"), r"bad\.csv has no column 'click'"),
        (lambda frame: frame.clear(), r"bad\.csv has no rows"),
    ],
)
def test_invalid_file_raises_before_the_model_is_built(split, corrupt_frame, message):
    corrupt_frame(make_click_frame(200)).write_csv("bad.csv")
    model = make_model()
    with pytest.raises(DataError, match=message):
        train_model(model, CTRDataModule(**{"train": make_click_frame(200), split: "bad.csv"}))
    assert model.encoder is None


def test_missing_split_raises(model):
    with pytest.raises(SettingsError, match="no `test` rows"):
        make_trainer().test(model, CTRDataModule(make_click_frame()))
    with pytest.raises(SettingsError, match="no `val` rows"):
        make_trainer().validate(model, CTRDataModule(make_click_frame(), val_fraction=0))
    with pytest.raises(SettingsError, match="no `train` rows"):
        make_trainer().test(make_model(), CTRDataModule(test=make_click_frame()))


@pytest.mark.parametrize("row_count", [3, 5])
def test_tiny_dataset_trains_with_batch_norm(row_count):
    frame = make_click_frame(row_count).with_columns(click=pl.int_range(row_count) % 2)
    data, model = CTRDataModule(frame, batch_size=4), make_model(batch_norm=True)
    model.build(data.prepare())
    initial_parameters = torch.nn.utils.parameters_to_vector(model.parameters()).clone()
    train_model(model, data, num_sanity_val_steps=2)
    assert not torch.equal(torch.nn.utils.parameters_to_vector(model.parameters()), initial_parameters)


def test_new_models_reuse_encoded_rows_and_get_equal_batches(monkeypatch):
    data = CTRDataModule(make_click_frame(), test=make_click_frame(50, seed=1))
    data.prepare()
    scores = []
    with monkeypatch.context() as patch:
        patch.setattr(Preprocessor, "transform_chunk", lambda *args: pytest.fail("encoded again"))
        for _ in range(2):
            torch.manual_seed(0)
            model = train_model(make_model(), data)
            scores.append(make_trainer().test(model, data, verbose=False))
        train_model(model, data)
    assert scores[0] == scores[1]


def test_shuffle_seed_changes_only_the_order():
    data = prepare_numbered_data(make_numbered_frame(200))
    first = get_row_indices(data.train_dataloader())
    data.shuffle_seed = 1
    second = get_row_indices(data.train_dataloader())
    assert first != second
    assert sorted(first) == sorted(second)


@pytest.mark.slow
def test_negative_rate_downsamples_only_training_negatives():
    frame = make_numbered_frame(4000).with_columns(user_id=pl.format("u{}", pl.col("number") % 900))
    full, downsampled = prepare_numbered_data(frame), prepare_numbered_data(frame, negative_rate=0.25)
    labels, downsampled_labels = (
        concatenate_batches(data.train_dataloader(), "label") for data in (full, downsampled)
    )
    assert downsampled_labels.sum() == labels.sum()
    assert (downsampled_labels == 0).sum() == pytest.approx((labels == 0).sum() / 4, abs=1)
    assert get_row_indices(downsampled.val_dataloader()) == get_row_indices(full.val_dataloader())
    assert downsampled.encoder.digest == full.encoder.digest
    batches = list(downsampled.train_dataloader())
    assert downsampled.click_rate == pytest.approx(
        np.average(concatenate_batches(batches, "label"), weights=concatenate_batches(batches, "weight")),
        rel=1e-5,
    )


def test_checkpoint_excludes_rows_and_paths():
    make_click_frame(50).write_csv("secret-name.csv")
    data = CTRDataModule(make_click_frame(), val="secret-name.csv", scenario="scenario")
    trainer = make_trainer()
    trainer.fit(make_model(), data)
    trainer.save_checkpoint("last.ckpt")
    assert "datamodule_hyper_parameters" not in torch.load("last.ckpt", weights_only=True)
    assert b"secret-name" not in Path("last.ckpt").read_bytes()


@pytest.mark.slow
def test_data_config_reproduces_the_encoder():
    data = CTRDataModule(make_click_frame(), scenario="Scenario", hashed={"user_id": 16}, seed=3)
    encoder = data.prepare()
    assert (
        CTRDataModule(make_click_frame(), **json.loads(json.dumps(data.data_config))).prepare().digest
        == encoder.digest
    )


@pytest.mark.slow
def test_evaluation_does_not_modify_the_encoder(model):
    digest, rows = (
        model.encoder.digest,
        make_click_frame(300, seed=1).with_columns(item_id="new" + pl.col("item_id")),
    )
    with pytest.warns(UnknownValuesWarning, match="item_id"):
        (metrics,) = make_trainer().test(model, CTRDataModule(rows, test=rows), verbose=False)
    assert model.encoder.digest == digest
    with pytest.warns(UnknownValuesWarning):
        assert metrics["test_auc"] == pytest.approx(roc_auc_score(rows["click"], model.predict(rows)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "train", [None, make_click_frame(seed=2)], ids=["no training rows", "other training rows"]
)
def test_trainer_test_uses_the_encoder_of_the_checkpoint(train):
    model, trainer, rows = make_model(), make_trainer(), make_click_frame(seed=1)
    trainer.fit(model, CTRDataModule(make_click_frame()))
    trainer.save_checkpoint("last.ckpt")
    data = CTRDataModule(train, test=rows)
    (metrics,) = make_trainer().test(make_model(), data, ckpt_path="last.ckpt", verbose=False)
    assert metrics["test_auc"] == pytest.approx(roc_auc_score(rows["click"], model.predict(rows)))


def test_new_data_module_reproduces_the_validation_split(model):
    (metrics,) = make_trainer().validate(model, CTRDataModule(make_click_frame()), verbose=False)
    assert metrics["val_auc"] == pytest.approx(model.record["metrics"]["val_auc"])


def test_row_of_missing_values_keeps_its_prediction_index(model):
    header, first, second = make_click_frame(2).write_csv().splitlines()
    Path("rows.csv").write_text("\n".join([header, first, "," * header.count(","), second]))
    scores = torch.cat(make_trainer().predict(model, CTRDataModule(predict="rows.csv")))
    assert scores[[0, 2]].tolist() == pytest.approx(model.predict(make_click_frame(2)))
