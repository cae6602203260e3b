import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch

from lit_ctr import GDCN, CTRDataModule, from_pretrained
from lit_ctr.data import synthetic_clicks
from lit_ctr.errors import DataError, TrainingError
from tests.training.resumable_run import TrainingRun, make_data, make_last_checkpoint, make_series_checkpoint

LAST_CHECKPOINT = "checkpoints/last.ckpt"


@pytest.fixture(scope="module")
def datamodule():
    return make_data()


@pytest.fixture(scope="module")
def uninterrupted_run(datamodule):
    return TrainingRun(datamodule)


def assert_matches_uninterrupted(resumed, uninterrupted_run, completed_batch_count):
    assert resumed.recorder.batches == uninterrupted_run.recorder.batches[completed_batch_count:]
    torch.testing.assert_close(
        resumed.model.state_dict(), uninterrupted_run.model.state_dict(), rtol=0, atol=0
    )
    assert resumed.model.record["metrics"] == uninterrupted_run.model.record["metrics"]


@pytest.mark.slow
def test_run_killed_while_writing_a_checkpoint_resumes_to_the_same_weights(uninterrupted_run):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    killed = subprocess.run([sys.executable, "-m", "tests.training.resumable_run"], env=environment)
    assert killed.returncode == -signal.SIGKILL
    assert list(Path("checkpoints").glob("*.ckpt")) == [Path(LAST_CHECKPOINT)]
    assert_matches_uninterrupted(
        TrainingRun(make_data(), make_last_checkpoint(), ckpt_path=LAST_CHECKPOINT), uninterrupted_run, 6
    )
    assert list(Path("checkpoints").iterdir()) == [Path(LAST_CHECKPOINT)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("checkpoint_options", "options", "steps"),
    [
        ({"every_n_train_steps": 1}, {}, [1, 4, 7, 12]),
        ({"save_on_train_epoch_end": True}, {}, [4, 8]),
        ({"save_on_train_epoch_end": False}, {}, [8]),
        ({}, {"val_check_interval": 2}, [6]),
        ({"every_n_train_steps": 2}, {"val_check_interval": 2, "num_sanity_val_steps": 1}, [6]),
        ({"every_n_train_steps": 3}, {"limit_train_batches": 3}, [3]),
        ({"every_n_train_steps": 1}, {"accumulate_grad_batches": 2}, [3]),
    ],
)
def test_every_checkpoint_schedule_resumes_to_identical_weights(
    datamodule, checkpoint_options, options, steps
):
    uninterrupted_run = TrainingRun(datamodule, make_series_checkpoint(**checkpoint_options), **options)
    for step in steps:
        resumed = TrainingRun(datamodule, ckpt_path=f"checkpoints/step={step}.ckpt", **options)
        assert_matches_uninterrupted(
            resumed, uninterrupted_run, step * options.get("accumulate_grad_batches", 1)
        )
        assert set(resumed.recorder.validations) >= {
            index for index in uninterrupted_run.recorder.validations if index > step
        }


@pytest.mark.slow
def test_validate_every_applies_within_epoch_but_first_epoch_completes(datamodule):
    def run_fit(*callbacks, lr_patience=None, **options):
        torch.manual_seed(0)
        stopping = {"validate_every": 100, "patience": 1, "min_gain": 1, "lr_patience": lr_patience}
        return TrainingRun(
            datamodule, *callbacks, model=GDCN(embedding_dim=2, hidden_units=(8,), **stopping), **options
        )

    uninterrupted_run = run_fit(make_series_checkpoint(every_n_train_steps=1))
    assert uninterrupted_run.recorder.validations == [1, 2, 3, 4, 5]
    assert_matches_uninterrupted(
        resumed := run_fit(ckpt_path="checkpoints/step=3.ckpt"), uninterrupted_run, 3
    )
    assert resumed.recorder.validations == [3, 4, 5]
    assert run_fit(limit_train_batches=1).recorder.validations == [1, 2]
    assert run_fit(val_check_interval=2).recorder.validations == [2, 4]
    assert run_fit(lr_patience=1).recorder.validations == [4, 8]
    assert run_fit(make_series_checkpoint(monitor="val_auc", mode="max")).recorder.validations == [4, 8]


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_epochs": -1, "max_steps": 12}])
@pytest.mark.parametrize("steps", [4, 6])
def test_run_stopped_by_max_steps_resumes_mid_epoch(datamodule, uninterrupted_run, steps, limit):
    TrainingRun(datamodule, max_steps=steps).trainer.save_checkpoint("stopped.ckpt")
    assert_matches_uninterrupted(
        TrainingRun(datamodule, ckpt_path="stopped.ckpt", **limit), uninterrupted_run, steps
    )


@pytest.mark.slow
def test_warm_start_resumes_with_checkpoint_encoder():
    def make_new_data():
        return CTRDataModule(synthetic_clicks(400, seed=1, users=5000).frame)

    TrainingRun(CTRDataModule(synthetic_clicks(3000, users=5000).frame), max_steps=2).model.save_pretrained(
        "pretrained"
    )
    uninterrupted_run = TrainingRun(
        make_new_data(), make_series_checkpoint(every_n_train_steps=1), model=from_pretrained("pretrained")
    )
    assert uninterrupted_run.model.encoder.target_encoder.statistic_keys
    for model in (None, from_pretrained("pretrained")):
        resumed = TrainingRun(make_new_data(), ckpt_path="checkpoints/step=3.ckpt", model=model)
        assert_matches_uninterrupted(resumed, uninterrupted_run, 3)
        assert resumed.model.encoder.digest == uninterrupted_run.model.encoder.digest


def test_resuming_with_different_training_set_raises(datamodule):
    TrainingRun(datamodule, make_last_checkpoint(), max_steps=2)
    with pytest.raises(DataError, match="different training set"):
        TrainingRun(make_data(seed=5), ckpt_path=LAST_CHECKPOINT)


def test_full_disk_stops_the_run_and_leaves_resumable_checkpoint(datamodule, uninterrupted_run, monkeypatch):
    def save_and_raise_from_step_6(checkpoint, file, save=torch.save):
        save(checkpoint, file)
        if checkpoint["global_step"] >= 6:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save_and_raise_from_step_6)
        with pytest.raises(TrainingError, match=r"last\.ckpt.*No space left"):
            TrainingRun(datamodule, make_last_checkpoint())
    assert_matches_uninterrupted(TrainingRun(datamodule, ckpt_path=LAST_CHECKPOINT), uninterrupted_run, 5)


def test_nan_loss_stops_the_run_and_leaves_resumable_checkpoint(datamodule, uninterrupted_run):
    class InjectNan(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if trainer.global_step == 5:
                batch["dense"].fill_(torch.nan)

    with pytest.raises(TrainingError, match="NaN"):
        TrainingRun(datamodule, InjectNan(), make_last_checkpoint())
    assert_matches_uninterrupted(TrainingRun(datamodule, ckpt_path=LAST_CHECKPOINT), uninterrupted_run, 5)
