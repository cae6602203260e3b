"""Models with point-in-time features: evaluation, observed events, warm starts and the refit."""

import copy

import numpy as np
import polars as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.metrics import roc_auc_score

from lit_ctr import GDCN, CTRDataModule, CTRModel, from_pretrained
from lit_ctr.data import synthetic_clicks
from lit_ctr.errors import DataError
from lit_ctr.metrics.functional import compute_auc
from lit_ctr.training.evaluation import EvaluationResult
from tests.helpers import make_trainer, train_model

TRAIN_ROWS = synthetic_clicks(9000, days=range(3)).frame
DAY_3_ROWS, DAY_4_ROWS = (synthetic_clicks(3000, seed=day, days=range(day, day + 1)).frame for day in (3, 4))


def make_model():
    torch.manual_seed(0)
    return GDCN(embedding_dim=4, hidden_units=[16], cross_layers=1, lr=0.01)


def make_data(**options):
    return CTRDataModule(TRAIN_ROWS, time="time", group="request_id", **options)


@pytest.fixture(scope="module")
def datamodule():
    return make_data(test=DAY_3_ROWS)


@pytest.fixture(scope="module")
def trained_model(datamodule):
    return train_model(make_model(), datamodule, max_epochs=3)


@pytest.fixture
def model(trained_model, tmp_path):
    trained_model.save_pretrained(tmp_path / "pretrained")
    return from_pretrained(tmp_path / "pretrained")


@pytest.mark.slow
def test_trainer_test_reports_online_and_frozen_metrics_without_changing_model(model, datamodule):
    before = model.predict(DAY_3_ROWS)
    metrics = make_trainer().test(model, datamodule, verbose=False)[0]
    np.testing.assert_array_equal(model.predict(DAY_3_ROWS), before)
    assert metrics["test_auc"] > metrics["test_auc_unfed"]
    assert metrics["test_auc_unfed"] == pytest.approx(roc_auc_score(DAY_3_ROWS["click"], before), abs=2e-3)
    for name in ("test_predicted_over_observed", "test_predicted_over_observed_unfed"):
        assert metrics[name] == pytest.approx(1, abs=0.1)
    assert {"test_ndcg", "test_mrr_unfed", "val_gauc_unfed"} <= model.record["metrics"].keys()


@pytest.mark.slow
def test_observed_state_is_saved_and_isolated_between_models(trained_model, datamodule):
    before, other = trained_model.predict(DAY_4_ROWS), train_model(make_model(), datamodule, max_steps=2)
    predictor = other.predictor()
    frozen_scores = predictor.predict(DAY_4_ROWS)
    assert (other.observe(DAY_3_ROWS), other.observe(DAY_3_ROWS)) == (len(DAY_3_ROWS), 0)
    online_scores = predictor.predict(DAY_4_ROWS)
    assert not np.array_equal(online_scores, frozen_scores)
    other.save_pretrained("observed")
    other.trainer.save_checkpoint("observed.ckpt")
    for reloaded in (from_pretrained("observed"), CTRModel.load_from_checkpoint("observed.ckpt")):
        np.testing.assert_array_equal(reloaded.predict(DAY_4_ROWS), online_scores)
    np.testing.assert_array_equal(trained_model.predict(DAY_4_ROWS), before)


@pytest.mark.slow
def test_restored_baseline_has_observed_all_rows(model):
    model.observe(DAY_3_ROWS)
    weights, model.hparams["lr"] = copy.deepcopy(model.network.state_dict()), 3.0
    train_model(model, CTRDataModule(DAY_4_ROWS))
    torch.testing.assert_close(model.network.state_dict(), weights, rtol=0, atol=0)
    assert (model.observe(DAY_3_ROWS), model.observe(DAY_4_ROWS)) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("corrupted_label", "corrupted_fraction", "cause"),
    [(pl.col("click") * 0, 1 / 4, "rate"), (pl.col("click").shuffle(0), 1 / 2, "unrelated")],
)
def test_label_shift_in_final_window_raises(model, corrupted_label, corrupted_fraction, cause):
    first_corrupted_index = int((1 - corrupted_fraction) * len(DAY_3_ROWS))
    rows = pl.concat(
        [DAY_3_ROWS[:first_corrupted_index], DAY_3_ROWS[first_corrupted_index:].with_columns(corrupted_label)]
    ).sample(fraction=1, shuffle=True, seed=0)
    with pytest.raises(DataError, match=f"to 100% of them, .*{cause}"):
        train_model(model, CTRDataModule(rows))


@pytest.mark.slow
def test_atypical_last_hour_does_not_set_warm_start_bias(model):
    rng, is_late = np.random.default_rng(0), np.arange(len(DAY_3_ROWS)) > 0.9 * len(DAY_3_ROWS)
    rows = DAY_3_ROWS.with_columns(
        pl.col("click") | pl.Series(is_late * rng.binomial(1, 0.25, len(DAY_3_ROWS)))
    )
    train_model(model, CTRDataModule(rows))
    metrics = make_trainer().test(model, CTRDataModule(test=DAY_4_ROWS), verbose=False)[0]
    assert metrics["test_predicted_over_observed"] < 1.15


@pytest.mark.slow
def test_refit_improves_validation_fit_and_keeps_earlier_metrics(trained_model, datamodule):
    without_refit = train_model(make_model(), make_data(refit=False), max_epochs=3)
    recorded = {
        name: value for name, value in trained_model.record["metrics"].items() if name.startswith("val")
    }
    assert recorded == without_refit.record["metrics"]
    models = trained_model, without_refit
    after, before = (
        EvaluationResult.from_batches(
            model, datamodule.create_validation_loader(model.encoder)
        ).compute_predictions()
        for model in models
    )
    assert compute_auc(after) > compute_auc(before)
    with pytest.warns(UserWarning, match="refit on this validation set"):
        revalidated_metrics = make_trainer().validate(trained_model, datamodule, verbose=False)[0]
    assert revalidated_metrics["val_auc"] == pytest.approx(recorded["val_auc"])


@pytest.mark.slow
def test_explicit_validation_set_is_refit_only_on_request():
    without_refit, refit_model = (
        train_model(make_model(), make_data(val=DAY_3_ROWS, **options), max_steps=4)
        for options in ({}, {"refit": True})
    )
    assert ["refit_on" in model.record["training"] for model in (without_refit, refit_model)] == [False, True]


@pytest.mark.slow
def test_resumed_run_refit_matches_uninterrupted_run(trained_model, datamodule):
    every_epoch = ModelCheckpoint("epochs", "{epoch}", save_top_k=-1)
    two_epoch_model = train_model(
        make_model(), datamodule, max_epochs=2, callbacks=[every_epoch], enable_checkpointing=True
    )
    two_epoch_model.trainer.save_checkpoint("after.ckpt")
    for path, uninterrupted in (
        ("epochs/epoch=0.ckpt", trained_model),
        ("after.ckpt", trained_model),
        ("after.ckpt", two_epoch_model),
    ):
        epochs = uninterrupted.record["training"]["epochs"]
        make_trainer(max_epochs=epochs).fit(resumed := make_model(), datamodule, ckpt_path=path)
        torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("insist", [False, True])
def test_resumed_warm_start_replays_from_initial_state(model, insist):
    every_step = ModelCheckpoint("steps", "{step}", save_top_k=-1, every_n_train_steps=4)
    train_model(
        model, CTRDataModule(DAY_3_ROWS, insist=insist), callbacks=[every_step], enable_checkpointing=True
    )
    make_trainer().fit(
        resumed := make_model(), CTRDataModule(DAY_3_ROWS, insist=insist), ckpt_path="steps/step=4.ckpt"
    )
    torch.testing.assert_close(resumed.trainer.callback_metrics, model.trainer.callback_metrics)
    np.testing.assert_array_equal(resumed.predict(DAY_4_ROWS), model.predict(DAY_4_ROWS))


@pytest.mark.slow
def test_resuming_with_model_loaded_from_checkpoint_replays_from_empty_state(trained_model):
    every_step = ModelCheckpoint("steps", "{step}", save_top_k=-1, every_n_train_steps=8)
    train_model(make_model(), make_data(), max_steps=8, callbacks=[every_step], enable_checkpointing=True)
    resumed = CTRModel.load_from_checkpoint("steps/step=8.ckpt")
    make_trainer(max_epochs=3).fit(resumed, make_data(), ckpt_path="steps/step=8.ckpt")
    torch.testing.assert_close(resumed.state_dict(), trained_model.state_dict(), rtol=0, atol=0)
