import math

import lightning as L
import numpy as np
import polars as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn.metrics import log_loss, roc_auc_score

from lit_ctr import GDCN, LR, CTRDataModule, CTRModel, SettingsError, from_pretrained
from tests.helpers import make_click_frame, make_trainer, train_model


class AUCRecorder(L.Callback):
    def __init__(self):
        self.auc = []

    def on_validation_end(self, trainer, model):
        self.auc.append(trainer.callback_metrics["val_auc"].item())


def make_overfitting_setup(**options):
    """Return a `GDCN` with `options`, a DataModule and its validation rows.

    The `id` column is unique per row and `embedding_l2` is 0, so the model overfits.
    """
    torch.manual_seed(0)
    train, val = (make_click_frame(2000, seed).with_row_index("id", 2000 * seed) for seed in (0, 1))
    data = CTRDataModule(train, val, label="click", categorical="id", min_count=1, batch_size=128)
    return GDCN(embedding_l2=0.0, lr=0.01, **options), data, val


@pytest.mark.slow
def test_model_and_checkpoint_contain_best_weights_after_fit(tmp_path):
    (model, data, val), recorder = make_overfitting_setup(patience=None), AUCRecorder()
    trainer = make_trainer(max_epochs=5, callbacks=[recorder], enable_checkpointing=True)
    trainer.fit(model, data)
    assert len(recorder.auc) == 5
    assert recorder.auc[-1] < max(recorder.auc) - 0.005
    restored = CTRModel.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    for best in (model, restored):
        assert roc_auc_score(val["click"], best.predict(val)) == pytest.approx(max(recorder.auc), abs=1e-5)
        assert best.record["metrics"]["val_auc"] == pytest.approx(max(recorder.auc))


@pytest.mark.slow
def test_checkpoint_series_stores_weights_of_each_epoch(tmp_path):
    (model, data, val), recorder = make_overfitting_setup(patience=None), AUCRecorder()
    series = ModelCheckpoint(tmp_path / "series", "{epoch}", save_top_k=-1)
    train_model(model, data, max_epochs=4, callbacks=[recorder, series], enable_checkpointing=True)
    last = GDCN.load_from_checkpoint(tmp_path / "series/epoch=3.ckpt")
    assert recorder.auc[-1] < max(recorder.auc)
    assert roc_auc_score(val["click"], last.predict(val)) == pytest.approx(recorder.auc[-1], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("callbacks", "expected_patience"), [([], 1), ([EarlyStopping("val_auc", patience=3, mode="max")], 3)]
)
def test_early_stopping_callback_overrides_patience(callbacks, expected_patience):
    (model, data, _), recorder = make_overfitting_setup(patience=1), AUCRecorder()
    train_model(model, data, max_epochs=30, callbacks=[recorder, *callbacks])
    assert len(recorder.auc) - 1 - np.argmax(recorder.auc) == expected_patience


@pytest.mark.slow
def test_validation_runs_within_epoch():
    (model, data, _), recorder = make_overfitting_setup(patience=None), AUCRecorder()
    train_model(model, data, val_check_interval=4, callbacks=[recorder])
    assert len(recorder.auc) == 4


@pytest.mark.slow
def test_logged_metrics_match_predictions_and_exclude_penalty():
    rows = make_click_frame(500, seed=2)
    data = CTRDataModule(make_click_frame(), test=rows, label="click", scenario="scenario", group="user_id")
    model = train_model(GDCN(embedding_l2=10.0), data)
    (logged,) = make_trainer().test(model, data, verbose=False)
    scores = model.predict(rows)
    assert logged["test_logloss"] == pytest.approx(log_loss(rows["click"], scores), abs=1e-6)
    assert "test_gauc" in logged
    for name in rows["scenario"].unique():
        in_scenario = (rows["scenario"] == name).to_numpy()
        expected = roc_auc_score(rows["click"].to_numpy()[in_scenario], scores[in_scenario])
        assert logged[f"test_auc/{name}"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_trainer_predict_matches_model_predict():
    rows = make_click_frame(50, seed=3).drop("click")
    model = train_model(GDCN())
    batches = make_trainer().predict(model, CTRDataModule(predict=rows))
    np.testing.assert_allclose(torch.cat(batches), model.predict(rows), atol=1e-6)


def test_weight_of_two_equals_a_duplicated_row():
    logits, label = torch.tensor([0.3, -1.0]), torch.tensor([1.0, 0.0])
    weighted = GDCN().loss(logits, label, torch.tensor([2.0, 1.0]))
    torch.testing.assert_close(weighted, GDCN().loss(logits[[0, 0, 1]], label[[0, 0, 1]], None))


@pytest.mark.slow
def test_embedding_l2_reduces_embedding_norm():
    def compute_embedding_norm(l2):
        torch.manual_seed(0)
        return (
            train_model(GDCN(embedding_l2=l2, lr=0.02, averaging=0), max_epochs=3)
            .embedding.get_embedding_weight(0)
            .norm()
        )

    assert compute_embedding_norm(1.0) < 0.8 * compute_embedding_norm(0.0)


@pytest.mark.slow
def test_downsampling_correction_persists_after_reload(tmp_path):
    data = CTRDataModule(make_click_frame(), label="click", negative_rate=0.1)
    model = train_model(LR(lr=0.0, calibrate=False), data)
    for parameter in model.parameters():
        parameter.data.zero_()  # a raw probability of 0.5
    model.save_pretrained(tmp_path / "model")
    assert from_pretrained(tmp_path / "model").predict(make_click_frame(3)) == pytest.approx([1 / 11] * 3)


def test_default_embedding_l2_uses_total_row_weight():
    data = CTRDataModule(make_click_frame().with_columns(n=100), weight="n", val_fraction=0)
    model = train_model(LR(), data, max_steps=1)
    assert model.trainer.optimizers[0].param_groups[1]["weight_decay"] == pytest.approx(50 / 60_000)


def test_new_ids_start_at_oov_score_and_are_trained(tmp_path):
    old = pl.DataFrame({"item": ["a", "b"] * 20, "click": [0, 1] * 20})
    new = pl.DataFrame({"item": ["b", "c"] * 20, "click": [1, 0] * 20})
    query_rows = [{"item": item} for item in "abcz"]
    model = train_model(GDCN(), CTRDataModule(old, label="click"), max_epochs=3)
    before = model.predict(query_rows)
    model.build(model.encoder.extend(new))
    np.testing.assert_array_equal(model.predict(query_rows), before)

    train_model(model, CTRDataModule(new, insist=True), max_epochs=10).save_pretrained(tmp_path / "next")
    *_, new_id_score, oov_score = from_pretrained(tmp_path / "next").predict(query_rows)
    assert new_id_score < oov_score


def test_different_vocabulary_of_same_size_raises():
    first, second = (
        CTRDataModule(
            [{"item": item, "click": index % 2} for index, item in enumerate(items)], label="click"
        ).prepare()
        for items in ("abab", "cdcd")
    )
    model = GDCN()
    model.build(first)
    with pytest.raises(SettingsError, match="different columns or a different vocabulary"):
        model.build(second)


@pytest.mark.parametrize("options", [{"lr": -1.0}, {"lr": math.nan}, {"patience": 0}, {"optimizer": "sgd"}])
def test_invalid_option_error_names_option(options):
    with pytest.raises(SettingsError, match=next(iter(options))):
        GDCN(**options)


def test_predict_before_fit_raises():
    with pytest.raises(SettingsError, match="no weights yet"):
        GDCN().predict(make_click_frame(3))


def test_predict_on_empty_input_returns_empty_array():
    assert train_model(LR()).predict([]).shape == (0,)
