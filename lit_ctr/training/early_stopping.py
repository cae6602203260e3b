"""Early stopping, and the validation interval that it depends on."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import lightning as L

from lit_ctr import lightning_internals as internals
from lit_ctr.training.trainer_state import get_training_dataset
from lit_ctr.utils.logging import log_info

if TYPE_CHECKING:
    from lit_ctr.training.base_model import BaseModel

EPOCHS_WITHOUT_VALIDATION = 5
MIN_STEPS_WITHOUT_VALIDATION = 50

_trainers_without_max_epochs: WeakSet[L.Trainer] = WeakSet()


def record_epoch_limit(trainer: L.Trainer) -> None:
    """Record whether `max_epochs` is unset.

    Lightning later replaces None with 1000, which is indistinguishable from an explicit 1000.
    """
    if trainer.max_epochs is None:
        _trainers_without_max_epochs.add(trainer)


@dataclass
class EarlyStoppingPolicy:
    """Tracks the validation score of one fit, and sets `trainer.should_stop`.

    The score is the first of the model's `summary_metrics`, unless the user's `EarlyStopping` or
    `ModelCheckpoint` monitors another. The user's `EarlyStopping` also replaces the model's `patience`.
    """

    best_score: float = -math.inf
    stale_validation_count: int = 0
    """The number of validation runs since the last improvement of more than `min_gain`."""
    first_epoch: int = 0
    has_validation: bool = False
    validates_within_epoch: bool = False

    def start_fit(self, trainer: L.Trainer, model: BaseModel) -> None:
        self.first_epoch = trainer.current_epoch
        self.has_validation = bool(internals.get_validation_loader(trainer))
        self._stop_if_patience_exhausted(trainer, model)  # A resumed run may have stopped already.

    def set_validation_interval(self, trainer: L.Trainer, model: BaseModel) -> None:
        """Apply `validate_every`, unless the Trainer sets a validation interval or monitors per epoch."""
        # A monitor that reads its metric once per epoch would miss the peak, and stop the fit too early.
        has_plateau_scheduler = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
        if has_plateau_scheduler or _get_validation_monitors(trainer):
            return
        interval_rows = model.hparams.get("validate_every")
        if interval_rows and _uses_patience(trainer, model) and internals.validates_once_per_epoch(trainer):
            batch_count = int(trainer.num_training_batches)
            loader: Any = trainer.train_dataloader
            row_count = len(get_training_dataset(trainer)) * batch_count / len(loader)
            validation_count = min(max(int(row_count // interval_rows), 1), batch_count)
            trainer.val_check_batch = batch_count // validation_count
            self.validates_within_epoch = validation_count > 1

    def record_validation(self, trainer: L.Trainer, model: BaseModel) -> bool:
        """Process the validation run that has just ended, and return whether its score is the best."""
        score = _get_validation_score(trainer, model)
        has_improved = score > self.best_score + model.compute_min_gain(self.best_score)
        self.stale_validation_count = 0 if has_improved else self.stale_validation_count + 1
        if self.validates_within_epoch and trainer.current_epoch == 0:  # The first epoch always completes.
            self.stale_validation_count = min(self.stale_validation_count, model.hparams["patience"] - 1)
        if is_best := score > self.best_score:
            self.best_score = score
        self._stop_if_patience_exhausted(trainer, model)
        return is_best

    def stop_if_unbounded(self, trainer: L.Trainer, model: BaseModel, completed_epochs: int) -> None:
        """Stop a fit that has no validation score and none of `max_epochs`, `max_steps` and `max_time`.

        It stops after at least `EPOCHS_WITHOUT_VALIDATION` epochs and `MIN_STEPS_WITHOUT_VALIDATION` steps.
        """
        lacks_score = self.best_score == -math.inf and (
            self.stale_validation_count or not self.has_validation
        )
        lacks_limit = trainer in _trainers_without_max_epochs and trainer.max_epochs != -1
        if not (lacks_score and lacks_limit and _uses_patience(trainer, model)):
            return
        min_epochs = math.ceil(MIN_STEPS_WITHOUT_VALIDATION / trainer.num_training_batches)
        epoch_limit = max(EPOCHS_WITHOUT_VALIDATION, min_epochs)
        if completed_epochs - self.first_epoch >= epoch_limit:
            trainer.should_stop = True
            if trainer.is_global_zero:
                log_info(
                    f"With no validation score, the fit stops after {epoch_limit} epochs. Set `max_epochs` "
                    "to change this."
                )

    def _stop_if_patience_exhausted(self, trainer: L.Trainer, model: BaseModel) -> None:
        if _uses_patience(trainer, model) and self.best_score > -math.inf:
            trainer.should_stop |= self.stale_validation_count >= model.hparams["patience"]


def _uses_patience(trainer: L.Trainer, model: BaseModel) -> bool:
    is_overridden = trainer.early_stopping_callbacks or internals.is_overfitting(trainer)
    return model.hparams["patience"] is not None and not is_overridden


def _get_validation_monitors(trainer: L.Trainer) -> list[Any]:
    """Return the user's callbacks that monitor a validation metric."""
    callbacks = (*trainer.early_stopping_callbacks, *trainer.checkpoint_callbacks)
    return [callback for callback in callbacks if str(getattr(callback, "monitor", None)).startswith("val_")]


def _get_validation_score(trainer: L.Trainer, model: BaseModel) -> float:
    """Return the latest monitored metric, with the sign for which higher is better."""
    for callback in _get_validation_monitors(trainer):
        if callback.monitor in trainer.callback_metrics:
            return float(trainer.callback_metrics[callback.monitor]) * (1 if callback.mode == "max" else -1)
    return model.record["metrics"].get(model.summary_metrics[0], math.nan)
