"""Tests that the validation refit runs in Lightning's training loop, and that evaluation preserves it."""

from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lit_ctr import GDCN, CTRDataModule, CTRModel
from tests.helpers import make_click_frame, make_trainer

TEST_ROWS = make_click_frame(100, 2)


def make_model(model_class=GDCN, **options):
    torch.manual_seed(0)
    return model_class(embedding_dim=2, hidden_units=[8], cross_layers=1, dropout=0.2, lr=0.01, **options)


def make_data(refit=True):
    """Return a DataModule with four training batches and three validation batches."""
    splits = {"val": make_click_frame(300, 1), "test": TEST_ROWS, "predict": TEST_ROWS}
    return CTRDataModule(make_click_frame(400), **splits, label="click", batch_size=100, refit=refit)


def assert_equal_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


class HookRecorder(L.Callback):
    def __init__(self):
        self.hooks, self.steps, self.learning_rates = [], [], []

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.hooks.append("batch")
        self.steps.append((trainer.current_epoch, trainer.global_step))

    def on_before_optimizer_step(self, trainer, model, optimizer):
        self.learning_rates.append(optimizer.param_groups[0]["lr"])

    def on_validation_end(self, trainer, model):
        self.hooks.append("validation")

    def on_train_end(self, trainer, model):
        self.hooks.append("end")


class CountingGDCN(GDCN):
    row_count = 0

    def training_step(self, batch, batch_idx=0):
        self.row_count += len(batch["label"])
        return super().training_step(batch, batch_idx)


class OneCycleGDCN(GDCN):
    """A GDCN whose scheduler raises if it is stepped more than the fit's total step count."""

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=4, cycle_momentum=False)
        return [optimizer], [{"scheduler": scheduler, "interval": "step", "name": "one_cycle"}]


class ManualGDCN(OneCycleGDCN):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx=0):
        self.optimizers().zero_grad()
        self.manual_backward(self.compute_batch_loss(batch))
        self.optimizers().step()
        self.lr_schedulers().step()


def test_refit_calls_training_step_and_batch_hooks_before_on_train_end():
    model, recorder = make_model(CountingGDCN), HookRecorder()
    trainer = make_trainer(callbacks=[recorder])
    trainer.fit(model, make_data())
    assert model.row_count == 400 + 300
    assert recorder.hooks == ["batch"] * 4 + ["validation"] + ["batch"] * 3 + ["end"]
    assert recorder.steps == [(0, step) for step in range(7)]
    assert recorder.learning_rates == pytest.approx([0.01] * 4 + [0.003, 0.002, 0.001])
    assert (trainer.current_epoch, trainer.global_step) == (1, 4)
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "refit_rates"),
    [
        ({"max_steps": 2}, [0.003, 0.0015]),
        ({"accumulate_grad_batches": 2, "gradient_clip_val": 0.01}, [0.003, 0.0015]),
        ({"val_check_interval": 4, "precision": "bf16-mixed"}, [0.003, 0.002, 0.001]),
    ],
)
def test_refit_step_count_follows_trainer_options(options, refit_rates):
    trainer = make_trainer(callbacks=[recorder := HookRecorder()], **options)
    trainer.fit(make_model(), make_data())
    assert recorder.learning_rates[trainer.global_step :] == pytest.approx(refit_rates)


@pytest.mark.slow
def test_refit_does_not_step_schedulers_in_automatic_or_manual_optimization():
    models = []
    for model_class in (OneCycleGDCN, ManualGDCN):
        models.append(model := make_model(model_class))
        trainer = make_trainer(
            callbacks=[LearningRateMonitor()], logger=CSVLogger("logs"), log_every_n_steps=1
        )
        trainer.fit(model, make_data())
        assert "refit_on" in model.record["training"]
        assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == 4
    assert_equal_weights(*models)


@pytest.mark.slow
def test_checkpoint_written_during_refit_resumes_from_end_of_fit():
    class SaveDuringRefit(L.Callback):
        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step == 6:
                trainer.save_checkpoint("refit.ckpt")

    data, every_step = make_data(), ModelCheckpoint("steps", "{step}", save_top_k=-1, every_n_train_steps=1)
    trainer = make_trainer(callbacks=[SaveDuringRefit(), every_step], enable_checkpointing=True)
    trainer.fit(one_epoch := make_model(), data)
    assert len(list(Path("steps").iterdir())) == 4
    make_trainer(max_epochs=2).fit(two_epochs := make_model(), data)
    for max_epochs, expected in ((1, one_epoch), (2, two_epochs)):
        make_trainer(max_epochs=max_epochs).fit(resumed := make_model(), data, ckpt_path="refit.ckpt")
        assert_equal_weights(resumed, expected)


@pytest.mark.slow
def test_exception_during_refit_restores_selected_weights_and_progress():
    class FailDuringRefit(L.Callback):
        def on_train_batch_start(self, trainer, *args):
            if trainer.global_step == 5:
                raise RuntimeError("refit failed")

    trainer = make_trainer(callbacks=[FailDuringRefit()])
    with pytest.raises(RuntimeError, match="refit failed"):
        trainer.fit(model := make_model(), make_data())
    make_trainer().fit(expected := make_model(), make_data(refit=False))
    assert_equal_weights(model, expected)
    assert (trainer.global_step, "refit_on" in model.record["training"]) == (4, False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*was called without a model", "ignore:The model was refit")
@pytest.mark.parametrize("options", [{}, {"monitor": "val_auc", "mode": "max"}, {"save_top_k": -1}])
def test_evaluating_best_or_last_checkpoint_keeps_refit(options):
    model, data, checkpoint = make_model(), make_data(), ModelCheckpoint("run", save_last=True, **options)
    trainer = make_trainer(max_epochs=2, callbacks=[checkpoint], enable_checkpointing=True)
    trainer.fit(model, data)
    expected, training_record = model.predict(TEST_ROWS), dict(model.record["training"])
    before_refit = CTRModel.load_from_checkpoint(checkpoint.best_model_path).predict(TEST_ROWS)
    assert np.abs(before_refit - expected).max() > 1e-4

    trainer.test(datamodule=data, verbose=False)
    trainer.validate(datamodule=data, ckpt_path="last", verbose=False)
    predictions = trainer.predict(model, data, ckpt_path="best")
    np.testing.assert_allclose(torch.cat(predictions), expected, atol=1e-6)
    np.testing.assert_array_equal(model.predict(TEST_ROWS), expected)
    assert model.record["training"] == training_record

    other_path = Path(checkpoint.best_model_path).copy("other.ckpt")
    trainer.test(datamodule=data, ckpt_path=other_path, verbose=False)
    np.testing.assert_array_equal(model.predict(TEST_ROWS), before_refit)


def test_checkpoint_callback_is_accessible_during_refit_and_enabled_after_refit():
    class CheckpointPathRecorder(L.Callback):
        def on_train_batch_start(self, trainer, *args):
            paths.append(Path(trainer.checkpoint_callback.best_model_path).stem)

    paths, every_step = [], ModelCheckpoint("steps", "{step}", save_top_k=-1, every_n_train_steps=1)
    trainer = make_trainer(callbacks=[CheckpointPathRecorder(), every_step], enable_checkpointing=True)
    trainer.fit(model := make_model(), data := make_data())
    assert paths[4:] == ["step=4"] * 3
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, data)
    assert Path(every_step.best_model_path).stem == "step=8"
