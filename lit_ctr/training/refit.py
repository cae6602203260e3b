"""Refitting the selected weights on the validation set, which has the newest rows in a temporal split."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING, Any

import lightning as L
import torch
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from torch import distributed

from lit_ctr import lightning_internals as internals
from lit_ctr.data.loader import TrainingLoader
from lit_ctr.training.recalibration import recalibrate_bias
from lit_ctr.training.resuming import ExactResume
from lit_ctr.training.sharding import discard_pending_gradients
from lit_ctr.training.trainer_checks import require_finite_weights
from lit_ctr.training.trainer_state import (
    find_callback,
    get_callbacks,
    get_data_module,
    get_validation_fingerprint,
    log_on_rank_zero,
)

if TYPE_CHECKING:
    from lit_ctr.training.module import CTRModel

LR_SCALE = 0.3
"""The initial learning rates of a refit, relative to the fit's. They decay linearly to zero."""

_SUSPENDED_CALLBACKS = (Checkpoint, ProgressBar, ExactResume)
"""These track the position in the training set, which a refit does not advance."""
_SUSPENDED_HOOKS = ("on_train_batch_start", "on_train_batch_end")


def get_refit_loader(trainer: L.Trainer) -> TrainingLoader | None:
    """Return the validation set as training batches, or None if the fit does not end with a refit."""
    data = get_data_module(trainer)
    return None if data is None else data.create_refit_loader()


class ValidationRefit:
    """At most one pass over `loader` in Lightning's training loop, with no more steps than the fit took.

    The steps call the model's and the callbacks' batch hooks, and use the Trainer's strategy, precision,
    accumulation and clipping. The Trainer's counters, optimizers and schedulers are restored afterward, so
    every checkpoint resumes as if there had been no refit, and the resumed run repeats the refit.
    """

    def __init__(self, trainer: L.Trainer, model: CTRModel, loader: TrainingLoader) -> None:
        self._trainer, self._model, self._loader = trainer, model, loader
        self._fit_step_count = trainer.global_step
        self._batches_per_step = trainer.accumulate_grad_batches
        self._step_count = min(math.ceil(len(loader) / self._batches_per_step), self._fit_step_count)
        self._learning_rates = [
            (group, group["lr"]) for optimizer in trainer.optimizers for group in optimizer.param_groups
        ]
        self._exact_resume = find_callback(trainer, ExactResume)
        self._progress = internals.dump_progress(trainer)
        self._scheduler_states = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
        self._precision_state = trainer.precision_plugin.state_dict()
        self._optimizer_file: IO[bytes]

    def refit_model(self) -> None:
        """Train the model in place, recalibrate its bias, and record the refit in its metadata."""
        trainer, model = self._trainer, self._model
        batch_count = min(len(self._loader), self._step_count * self._batches_per_step)
        discard_pending_gradients(model)
        with self._preserve_optimizer_state(), self._suspend_callbacks_and_schedulers():
            internals.run_extra_batches(trainer, self._loader, batch_count, self._prepare_batch)
        if trainer.world_size > 1:  # DDP broadcasts buffers before each step, but not after the last.
            for buffer in model.network.buffers():
                distributed.broadcast(buffer, src=0)
        require_finite_weights(model)
        # The shift compensated for a bias that the weights have now learned.
        recalibrate_bias(trainer, model)
        model.record["training"]["refit_on"] = get_validation_fingerprint(trainer)
        log_on_rank_zero(
            "Refit the model on the validation set. The validation metrics are from before the refit; "
            "`refit=False` disables it."
        )

    def rewind_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Make a checkpoint that is written during the refit resume from the end of the fit."""
        checkpoint.update(copy.deepcopy(self._progress))
        if "optimizer_states" not in checkpoint:
            return
        internals.reopen_epoch(checkpoint)
        checkpoint["optimizer_states"] = self._read_optimizer_states()
        checkpoint["lr_schedulers"] = self._scheduler_states
        if self._precision_state:
            checkpoint[type(self._trainer.precision_plugin).__qualname__] = self._precision_state

    def _prepare_batch(self, batch_index: int) -> None:
        step, accumulated_count = divmod(batch_index, self._batches_per_step)
        if accumulated_count == 0 and self._exact_resume is not None:
            self._exact_resume.seed_step(self._trainer, self._model.device, self._fit_step_count, step)
        for group, learning_rate in self._learning_rates:
            group["lr"] = LR_SCALE * learning_rate * (1 - step / self._step_count)

    @contextmanager
    def _preserve_optimizer_state(self) -> Iterator[None]:
        """Restore the optimizer state after the block, from disk, because it is 3x the model size."""
        optimizers = self._trainer.optimizers
        with TemporaryFile() as self._optimizer_file:
            torch.save([optimizer.state_dict() for optimizer in optimizers], self._optimizer_file)
            try:
                yield
            finally:
                for optimizer in optimizers:
                    optimizer.zero_grad()
                    optimizer.state.clear()
                for optimizer, state in zip(optimizers, self._read_optimizer_states(), strict=True):
                    optimizer.load_state_dict(state)
                self._trainer.precision_plugin.load_state_dict(self._precision_state)

    def _read_optimizer_states(self) -> list[dict[str, Any]]:
        self._optimizer_file.seek(0)
        return torch.load(self._optimizer_file)

    @contextmanager
    def _suspend_callbacks_and_schedulers(self) -> Iterator[None]:
        """Disable scheduler steps and the batch hooks of `_SUSPENDED_CALLBACKS` in the block.

        The callbacks stay registered, because a user's hook may read `trainer.checkpoint_callback`.
        """
        trainer = self._trainer
        with ExitStack() as stack:
            for callback in get_callbacks(trainer):
                for hook_name in _SUSPENDED_HOOKS if isinstance(callback, _SUSPENDED_CALLBACKS) else ():
                    stack.enter_context(_disable_method(callback, hook_name))
            for config in trainer.lr_scheduler_configs:  # In manual optimization, `training_step` steps them.
                stack.enter_context(_disable_method(config.scheduler, "step"))
            yield


@contextmanager
def _disable_method(instance: object, method_name: str) -> Iterator[None]:
    """Replace a method of `instance` with a no-op for the duration of the block."""
    attributes = vars(instance)
    instance_method = attributes.get(method_name)
    attributes[method_name] = lambda *args, **kwargs: None
    try:
        yield
    finally:
        del attributes[method_name]
        if instance_method is not None:
            attributes[method_name] = instance_method
