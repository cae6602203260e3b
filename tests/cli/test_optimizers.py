"""`--optimizer` and `--lr_scheduler`, in `lit-ctr fit` and in an unmodified `LightningCLI`."""

from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.cli import LightningCLI

from lit_ctr import GDCN, CTRDataModule, CTRModel
from lit_ctr.cli.lightning_cli import CTRLightningCLI
from lit_ctr.errors import SettingsError
from tests.cli.helpers import (
    DATA_OPTIONS,
    FINE_TUNE_COMMAND,
    FIT_COMMAND,
    MODEL_OPTIONS,
    predict_test_rows,
)

BASE_OPTIONS = f"{MODEL_OPTIONS} {DATA_OPTIONS} --trainer.precision 32 --trainer.enable_progress_bar false"
PLATEAU_OPTIONS = (
    "--lr_scheduler ReduceLROnPlateau --lr_scheduler.monitor val_auc --lr_scheduler.mode max "
    "--lr_scheduler.patience 0 --lr_scheduler.factor 0.5 --lr_scheduler.threshold 10"
)
"""No epoch exceeds this threshold, so each epoch after the first halves the learning rate."""


class SGDUpdateCheck(L.Callback):
    """Asserts that each step is exactly an SGD update of every parameter, with a learning rate of 0.5."""

    def on_train_batch_start(self, trainer, pl_module, *_):
        self.previous = {name: value.detach().clone() for name, value in pl_module.named_parameters()}

    def on_train_batch_end(self, trainer, pl_module, *_):
        for name, parameter in pl_module.named_parameters():
            assert parameter.grad.any(), name
            torch.testing.assert_close(parameter, self.previous[name] - 0.5 * parameter.grad, msg=name)


def run_plain_cli(args):
    return LightningCLI(
        CTRModel, CTRDataModule, subclass_mode_model=True, seed_everything_default=0, args=args
    )


@pytest.fixture(params=[CTRLightningCLI, run_plain_cli], ids=["lit-ctr", "LightningCLI"])
def run_fit(request, run_cli):
    return lambda options: request.param(f"fit {BASE_OPTIONS} {options}".split())


@pytest.mark.slow
def test_optimizer_updates_every_parameter_with_its_arguments(run_fit):
    callback = f"--trainer.callbacks+={__name__}.SGDUpdateCheck"
    cli = run_fit(f"--optimizer SGD --optimizer.lr 0.5 --trainer.max_epochs 1 {callback}")
    assert cli.trainer.global_step == 5
    assert any(name.startswith("embedding.tables") for name, _ in cli.model.named_parameters())
    assert "val_auc" in cli.model.record["metrics"]
    cli.model.save_pretrained("model")
    np.testing.assert_array_equal(predict_test_rows("model"), cli.model.predict("test.csv"))


@pytest.mark.slow
def test_resume_restores_the_optimizer_and_the_plateau_scheduler(run_fit):
    options = f"--optimizer AdamW --optimizer.lr 0.04 {PLATEAU_OPTIONS} --model.patience null"
    checkpoint = run_fit(f"{options} --trainer.max_epochs 2").trainer.checkpoint_callback.best_model_path
    resumed = run_fit(f"{options} --trainer.max_epochs 3 --ckpt_path {checkpoint}")
    uninterrupted = run_fit(f"{options} --trainer.max_epochs 3")
    for cli in (resumed, uninterrupted):
        assert cli.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.01)
    np.testing.assert_array_equal(resumed.model.predict("test.csv"), uninterrupted.model.predict("test.csv"))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["Adagrad", "LBFGS --optimizer.max_iter 2"])
def test_optimizer_with_eager_state_or_a_closure_trains_and_refits(run_fit, optimizer):
    cli = run_fit(f"--optimizer {optimizer} --optimizer.lr 0.1 --trainer.max_epochs 1 --data.refit true")
    assert set(cli.trainer.optimizers[0].param_groups[0]["params"]) == set(cli.model.parameters())
    assert set(cli.trainer.optimizers[0].state) <= set(cli.model.parameters())
    assert cli.model.record["training"]["refit_on"]


@pytest.mark.slow
def test_scheduler_alone_applies_to_the_default_optimizer(run_cli):
    options = "--model.lr 0.04 --lr_scheduler StepLR --lr_scheduler.step_size 1 --lr_scheduler.gamma 0.5"
    cli = CTRLightningCLI(f"{FIT_COMMAND} {options}".split())
    assert [group["lr"] for group in cli.trainer.optimizers[0].param_groups] == pytest.approx([0.02, 0.04])


@pytest.mark.slow
def test_optimizer_fine_tunes_a_pretrained_model_and_is_checked_on_resume(run_cli, saved_model):
    callback = f"--trainer.precision 32 --trainer.callbacks+={__name__}.SGDUpdateCheck"
    run_cli(f"{FINE_TUNE_COMMAND} --optimizer SGD --optimizer.lr 0.5 {callback}")
    (checkpoint,) = Path().rglob("*.ckpt")
    resume_command = f"fit --config lightning_logs/version_0/config.yaml --ckpt_path {checkpoint}"
    run_cli(f"{resume_command} --trainer.max_epochs 2")
    assert "the resumed run had" in run_cli(f"{resume_command} --optimizer.lr 0.1", exit_code=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--optimizer SparseAdam", "SparseAdam"),
        ("--optimizer Adam --optimizer.lr -1", "learning rate"),
        ("--lr_scheduler StepLR --lr_scheduler.step_size 1 --model.lr_patience 2", "lr_patience is 2"),
    ],
)
def test_invalid_optimizer_options_raise(run_cli, options, message):
    assert message in run_cli(f"{FIT_COMMAND} {options}", exit_code=1).stderr


def test_stepping_an_optimizer_of_an_unbuilt_model_raises():
    optimizer = torch.optim.SGD(GDCN().parameters())
    with pytest.raises(SettingsError, match="before the model was built"):
        optimizer.step()
