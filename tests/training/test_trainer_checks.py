"""Tests that a reused or misconfigured Trainer either trains a valid model or raises a descriptive error."""

import warnings

import lightning as L
import numpy as np
import polars as pl
import pytest
import torch

from lit_ctr import GDCN, LR, CTRDataModule, SATrans, SettingsError, from_pretrained
from lit_ctr.errors import ModelFolderError
from lit_ctr.training.saving import to_saved_model
from tests.helpers import make_click_frame, make_trainer, train_model


def make_data(seed=0, **options):
    splits = {"train": make_click_frame(seed=seed), "test": make_click_frame(200, 9)}
    return CTRDataModule(**splits | {"label": "click", "scenario": "scenario"} | options)


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "epochs"), [(50, 5), (100, 9)])
def test_fit_without_validation_or_limit_stops_after_default_epochs(batch_size, epochs):
    trainer, data = make_trainer(max_epochs=None), make_data(val_fraction=0, batch_size=batch_size)
    for fit_count in (1, 2):
        trainer.fit(GDCN(embedding_dim=2, hidden_units=[4]), data)
        assert trainer.current_epoch == fit_count * epochs


@pytest.mark.slow
def test_explicit_max_epochs_1000_is_respected():
    class StopAfterSixEpochs(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.should_stop |= trainer.current_epoch == 5

    data = make_data(val_fraction=0, batch_size=50)
    assert (
        train_model(LR(), data, max_epochs=1000, callbacks=[StopAfterSixEpochs()]).record["training"][
            "epochs"
        ]
        == 6
    )


@pytest.mark.slow
def test_max_epochs_is_respected_without_validation():
    model = train_model(GDCN(embedding_dim=2), make_data(val_fraction=0, batch_size=50), max_epochs=6)
    assert model.record["training"]["epochs"] == 6


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"max_epochs": 1}, {"max_epochs": -1, "max_steps": 3}])
def test_trainer_at_epoch_limit_raises_and_leaves_model_unchanged(limit):
    trainer, model, data = make_trainer(**limit), GDCN(), make_data()
    trainer.fit(model, data)
    record = to_saved_model(model).record
    for rejected_model in (model, GDCN()):
        with pytest.raises(SettingsError, match="new Trainer"):
            trainer.fit(rejected_model, data)
    assert "val_auc" in record["metrics"]
    assert model.record == record


def test_validate_before_fit_initializes_bias_from_click_rate():
    model, data = GDCN(), make_data(negative_rate=0.5)
    make_trainer().validate(model, data, verbose=False)
    assert train_model(model, data).calibration.base_rate.sigmoid().item() == pytest.approx(data.click_rate)


@pytest.mark.slow
def test_lr_patience_needs_validation_but_not_in_every_epoch():
    with pytest.raises(SettingsError, match="lr_patience"):
        train_model(GDCN(lr_patience=1), make_data(val_fraction=0))
    model = train_model(GDCN(lr_patience=1), make_data(), max_epochs=2, check_val_every_n_epoch=2)
    assert model.trainer.lr_scheduler_configs[0].scheduler.last_epoch == 1


def test_true_half_precision_raises_before_casting_model():
    model = train_model(GDCN(), make_data())
    with pytest.raises(SettingsError, match="bf16-mixed"):
        make_trainer(precision="bf16-true").test(model, make_data())
    assert model.dtype == torch.float32


def test_model_fitted_in_double_precision_scores_and_saves():
    model, rows = train_model(GDCN(), make_data(), precision="64-true"), make_click_frame(50, 3)
    model.save_pretrained("double")
    np.testing.assert_allclose(from_pretrained("double").predict(rows), model.predict(rows), atol=1e-6)


@pytest.mark.slow
def test_dataloader_with_different_encoder_raises():
    data, other_data = make_data(), make_data(seed=1)
    model = train_model(GDCN(), data)
    (loader_metrics,) = make_trainer().test(model, data.test_dataloader(), verbose=False)
    assert loader_metrics["test_auc"] == make_trainer().test(model, data, verbose=False)[0]["test_auc"]
    for method_name in ("validate", "test", "predict"):
        with pytest.raises(SettingsError, match="Encoder mismatch"):
            getattr(make_trainer(), method_name)(model, other_data.test_dataloader())
    with pytest.raises(SettingsError, match="CTRDataModule"):
        make_trainer().predict(model, make_click_frame(5))


@pytest.mark.slow
def test_loading_weights_with_different_architecture_options_raises():
    model = train_model(SATrans(heads=4), make_data())
    model.save_pretrained("four_heads")
    model.trainer.save_checkpoint("four_heads.ckpt")
    assert (
        from_pretrained("four_heads", heads=4, lr=0.5, hidden_units=model.hparams["hidden_units"]).hparams[
            "lr"
        ]
        == 0.5
    )
    with pytest.raises(SettingsError, match="heads is 2, but the saved model has 4"):
        from_pretrained("four_heads", heads=2)
    with pytest.raises(SettingsError, match="heads is 2, but the saved model has 4"):
        make_trainer().test(SATrans(heads=2), make_data(), ckpt_path="four_heads.ckpt")
    with pytest.raises(ModelFolderError, match="contains a SATrans, not a GDCN"):
        make_trainer().test(GDCN(), make_data(), ckpt_path="four_heads.ckpt")


def test_checkpoint_at_a_url_is_read_as_weights_only(monkeypatch):
    train_model(GDCN(), make_data()).trainer.save_checkpoint("model.ckpt")
    weights_only_arguments = []

    def fake_load_from_url(url, map_location, weights_only):
        weights_only_arguments.append(weights_only)
        return torch.load("model.ckpt")

    monkeypatch.setattr(torch.hub, "load_state_dict_from_url", fake_load_from_url)
    GDCN.load_from_checkpoint("http://127.0.0.1/model.ckpt")
    assert weights_only_arguments == [True]


def test_single_class_scenario_warns_in_test_but_not_in_fit():
    rows = make_click_frame(200, 1).with_columns(click=pl.col("click") * (pl.col("scenario") != "feed"))
    data = make_data(val=rows, test=rows)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "AUC is NaN")
        model = train_model(GDCN(), data)
    with pytest.warns(UserWarning, match="one class only: 'feed'"):
        make_trainer().test(model, data, verbose=False)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", "1e-3"),
        ("weight_decay", None),
        ("embedding_dim", 8.0),
        ("embedding_dim", [4, 4]),
        ("embedding_init", "kaiming"),
        ("hidden_units", 64),
    ],
)
def test_option_type_error_names_option(name, value):
    with pytest.raises(SettingsError, match=f"{name} must be"):
        train_model(GDCN(**{name: value}))


@pytest.mark.slow
def test_resume_with_different_settings_raises():
    train_model(GDCN(), make_data()).trainer.save_checkpoint("run.ckpt")
    with pytest.raises(SettingsError, match=r"lr is 0\.5, but the resumed run had"):
        make_trainer(max_epochs=2).fit(GDCN(lr=0.5), make_data(), ckpt_path="run.ckpt")
    with pytest.raises(SettingsError, match=r"negative_rate is 0\.2, but the resumed run had 1"):
        make_trainer(max_epochs=2).fit(GDCN(), make_data(negative_rate=0.2), ckpt_path="run.ckpt")


def test_downsampling_is_corrected_with_explicit_dataloaders():
    model, data = GDCN(), make_data(negative_rate=0.2)
    model.build(data.prepare())
    make_trainer().fit(model, data.train_dataloader(), data.val_dataloader())
    assert model.calibration.negative_rate == pytest.approx(0.2)


def test_lr_patience_requires_epoch_based_validation():
    with pytest.raises(SettingsError, match="check_val_every_n_epoch"):
        train_model(GDCN(lr_patience=1), make_data(), check_val_every_n_epoch=None, val_check_interval=9)
