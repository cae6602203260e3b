"""The callback that validates the EMA of a model's weights, stops early, and keeps the best weights."""

# The hooks narrow `pl_module` to BaseModel, the only module that installs this callback.
# mypy: disable-error-code="override"

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim import Optimizer

from lit_ctr import lightning_internals as internals
from lit_ctr.training import checkpoints
from lit_ctr.training.early_stopping import EarlyStoppingPolicy
from lit_ctr.training.ema import EmaSwap, has_ema, read_ema
from lit_ctr.training.sharding import shard_model
from lit_ctr.training.snapshots import ModelSnapshot, Weights, copy_weights

if TYPE_CHECKING:
    from lit_ctr.training.base_model import BaseModel


class TrainingPhase(Enum):
    """The progress of a fit, which determines the weights that are loaded in the model."""

    IDLE = auto()
    """No fit is running. After one, the model holds its result."""
    SETUP = auto()
    """The model may have been resized, but is not trained yet."""
    TRAINING = auto()
    """The model holds the training weights, or their EMA during validation."""
    SELECTING = auto()
    """The best weights are being compared with the baseline."""
    REVERTED = auto()
    """The fit has ended, and the model holds the weights that it started with."""


@dataclass
class BestWeights:
    """The EMA weights with the best validation score, their metrics, and their epoch, counted from 1."""

    weights: Weights
    metrics: dict[str, float]
    epoch: int


class EmaSelection(internals.TrainBoundaryCallback):
    """Selects the weights for validation, for checkpoints, and for the final model of a fit.

    A fit ends with the best EMA weights, or with the latest if there is no validation score, even if it
    raises. The initial model is restored if it raises before an optimizer step, and after a Tuner search.
    """

    def __init__(self) -> None:
        self._reset_state()

    def _reset_state(self) -> None:
        self._phase = TrainingPhase.IDLE
        self._stopping = EarlyStoppingPolicy()
        self._ema_swap = EmaSwap()
        self._best: BestWeights | None = None
        self._initial: ModelSnapshot | None = None
        self._final_training_weights: Weights | None = None
        """Retained so that a checkpoint written after the fit can be resumed."""
        self._first_step = 0
        self._is_post_processed = False
        """Whether a subclass has changed the best weights after loading them."""

    def state_dict(self) -> dict[str, Any]:
        return {
            "best_score": self._stopping.best_score,
            "stale_validation_count": self._stopping.stale_validation_count,
            "best": self._best and dict(vars(self._best)),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stopping.best_score = state_dict["best_score"]
        self._stopping.stale_validation_count = state_dict["stale_validation_count"]
        self._best = state_dict["best"] and BestWeights(**state_dict["best"])

    # Before training

    def setup(self, trainer: L.Trainer, pl_module: BaseModel, stage: str) -> None:
        self._reset_state()
        if stage != "fit":
            return
        internals.enable_train_boundary_hooks(trainer)
        shard_model(trainer, pl_module)  # A snapshot must not hold the rows of other ranks.
        # Lightning calls this before `configure_model`, which resizes the model for the new vocabulary.
        self._initial, self._rng_state = ModelSnapshot.from_model(pl_module), torch.get_rng_state()
        self._phase = TrainingPhase.SETUP

    def on_fit_start(self, trainer: L.Trainer, pl_module: BaseModel) -> None:
        self._phase, self._first_step = TrainingPhase.TRAINING, trainer.global_step
        self._stopping.start_fit(trainer, pl_module)

    def on_train_start(self, trainer: L.Trainer, pl_module: BaseModel) -> None:
        self._stopping.stop_if_unbounded(trainer, pl_module, trainer.current_epoch)
        # A run that resumes within an epoch skips `on_train_epoch_start`.
        self._stopping.set_validation_interval(trainer, pl_module)

    # During training

    def on_train_epoch_start(self, trainer: L.Trainer, pl_module: BaseModel) -> None:
        self._stopping.set_validation_interval(trainer, pl_module)

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: BaseModel) -> None:
        self._stopping.stop_if_unbounded(trainer, pl_module, trainer.current_epoch + 1)

    def on_validation_start(self, trainer: L.Trainer, pl_module: BaseModel) -> None:
        if self._phase is TrainingPhase.TRAINING and (optimizer := _find_ema_optimizer(trainer)) is not None:
            self._ema_swap.load_ema_weights(optimizer, pl_module.get_tables())

    def on_validation_end(self, trainer: L.Trainer, pl_module: BaseModel) -> None:
        self._ema_swap.restore_training_weights()
        if (
            self._phase is not TrainingPhase.TRAINING
            or trainer.sanity_checking
            or internals.is_overfitting(trainer)
        ):
            return
        if self._stopping.record_validation(trainer, pl_module):
            self._best = None  # Frees the previous copy before the next is allocated.
            weights = _copy_ema_weights(trainer, pl_module)
            self._best = BestWeights(weights, pl_module.record["metrics"], trainer.current_epoch + 1)

    def write_checkpoint_weights(
        self, trainer: L.Trainer, model: BaseModel, checkpoint: dict[str, Any]
    ) -> None:
        """Store the weights for inference as `state_dict`, and separately those for resuming."""
        if self._phase is TrainingPhase.REVERTED:
            checkpoint.pop("optimizer_states", None)  # They belong to weights that were discarded.
            return
        self._ema_swap.restore_training_weights()
        is_training = self._phase is TrainingPhase.TRAINING
        training_weights = model.state_dict() if is_training else self._final_training_weights
        if training_weights and "optimizer_states" in checkpoint:
            checkpoint[checkpoints.TRAINING_WEIGHTS_KEY] = training_weights
        if not is_training:
            return
        if self._best is None or _keeps_checkpoint_series(trainer):
            checkpoint["state_dict"] = _copy_ema_weights(trainer, model)
        else:
            checkpoint["state_dict"], checkpoint["record"]["metrics"] = self._best.weights, self._best.metrics

    # After training

    def on_before_train_end(self, trainer: L.Trainer, pl_module: BaseModel) -> None:
        if self._phase is TrainingPhase.TRAINING:
            self._load_best_weights(trainer, pl_module)
            self._phase = TrainingPhase.IDLE

    def on_fit_end(self, trainer: L.Trainer, pl_module: BaseModel) -> None:
        if self._phase is TrainingPhase.TRAINING:  # Lightning skipped the loop, as with `max_epochs=0`.
            self._load_best_weights(trainer, pl_module)
            self._phase = TrainingPhase.IDLE
        paths = checkpoints.get_best_and_last_paths(trainer)
        if _keeps_checkpoint_series(trainer) and not self._is_post_processed:
            paths = frozenset()  # Each checkpoint of a series is meant to load its own weights.
        pl_module.superseded_checkpoints = checkpoints.SupersededCheckpoints(paths, trainer.global_step)

    def on_exception(self, trainer: L.Trainer, pl_module: BaseModel, exception: BaseException) -> None:
        if self._phase is TrainingPhase.TRAINING:
            self._load_best_weights(trainer, pl_module)
        has_trained = trainer.global_step != self._first_step
        if self._phase is TrainingPhase.SELECTING and has_trained and self._should_keep_weights(pl_module):
            if self._best is not None:  # The selection may have loaded another candidate.
                pl_module.load_state_dict(self._best.weights)
            self._phase = TrainingPhase.IDLE
        if self._phase in (TrainingPhase.SETUP, TrainingPhase.SELECTING):
            self._restore_initial_model(pl_module)

    def teardown(self, trainer: L.Trainer, pl_module: BaseModel, stage: str) -> None:
        if self._phase is TrainingPhase.SETUP:  # Only a Tuner ends a fit before it starts.
            self._restore_initial_model(pl_module)
            torch.set_rng_state(self._rng_state)

    def _load_best_weights(self, trainer: L.Trainer, model: BaseModel) -> None:
        """Replace the training weights with the best weights, moving embedding tables to avoid a copy."""
        self._phase = TrainingPhase.SELECTING
        self._ema_swap.restore_training_weights()
        weights = self._best.weights if self._best else _copy_ema_weights(trainer, model)
        tables_by_name = model.get_tables()
        self._final_training_weights = {
            name: tensor.to("cpu", copy=name not in tables_by_name)
            for name, tensor in model.state_dict().items()
        }
        for name, tables in tables_by_name.items():
            tables.weight.data = weights[name].to(tables.weight.device)
        model.load_state_dict(weights)
        model.record["training"] = model.record.get("training", {}) | {
            "epochs": trainer.current_epoch,
            "steps": trainer.global_step,
            "precision": str(trainer.precision),
            "processes": trainer.world_size,
        }
        if self._best is not None:
            model.record["metrics"] = dict(self._best.metrics)
            model.record["training"]["best_epoch"] = self._best.epoch

    def _should_keep_weights(self, model: BaseModel) -> bool:
        """Return whether a fit that has raised keeps its best weights, instead of the initial model."""
        return True

    def _restore_initial_model(self, model: BaseModel) -> None:
        assert self._initial is not None
        self._initial.restore_model(model)
        self._phase = TrainingPhase.REVERTED


def _find_ema_optimizer(trainer: L.Trainer) -> Optimizer | None:
    return next(filter(has_ema, trainer.optimizers), None)


def _copy_ema_weights(trainer: L.Trainer, model: BaseModel) -> Weights:
    """Return a CPU state dict of the EMA weights, or of the training weights if there is no EMA."""
    if (optimizer := _find_ema_optimizer(trainer)) is None:
        return copy_weights(model)
    tensors = model.state_dict(keep_vars=True)
    return {name: read_ema(optimizer, tensor).cpu() for name, tensor in tensors.items()}


def _keeps_checkpoint_series(trainer: L.Trainer) -> bool:
    return any(
        isinstance(callback, ModelCheckpoint) and callback.save_top_k not in (0, 1)
        for callback in trainer.checkpoint_callbacks
    )
