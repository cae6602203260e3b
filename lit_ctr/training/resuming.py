"""Resuming a run from a checkpoint with the same result as an uninterrupted run."""

# The hooks narrow `pl_module` to BaseModel, the only module that installs this callback.
# mypy: disable-error-code="override"

from typing import TYPE_CHECKING, Any

import lightning as L
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lit_ctr import lightning_internals as internals
from lit_ctr.encoder import Encoder
from lit_ctr.errors import SettingsError
from lit_ctr.training import sharding
from lit_ctr.training.checkpoint_io import AtomicCheckpointIO
from lit_ctr.training.trainer_state import get_data_module

if TYPE_CHECKING:
    from lit_ctr.training.base_model import BaseModel


class ExactResume(internals.TrainBoundaryCallback):
    """Makes a resumed run identical to an uninterrupted one.

    Each step is seeded from its index, so it draws the same dropout masks. A validation that was due when
    the checkpoint was written still runs. An epoch that `max_steps` or `max_time` interrupted is completed.
    """

    seed = 0
    validation_due = False

    def setup(self, trainer: L.Trainer, pl_module: BaseModel, stage: str) -> None:
        internals.enable_train_boundary_hooks(trainer)
        sharding.shard_model(trainer, pl_module)
        if type(trainer.strategy.checkpoint_io) in (TorchCheckpointIO, AtomicCheckpointIO):
            trainer.strategy.checkpoint_io = AtomicCheckpointIO(pl_module.shard_spec)
        elif pl_module.is_sharded:
            raise SettingsError(
                "shard_tables writes its own checkpoint format. Remove the plugin "
                f"{type(trainer.strategy.checkpoint_io).__name__}, or set shard_tables=False."
            )
        internals.write_checkpoints_on_all_ranks(trainer, pl_module.is_sharded)
        self.validation_due = False
        if stage == "fit":
            self.seed = int(torch.randint(2**31, ()))

    def on_fit_start(self, trainer: L.Trainer, pl_module: BaseModel) -> None:
        if isinstance(checkpoint_io := trainer.strategy.checkpoint_io, AtomicCheckpointIO):
            for callback in trainer.checkpoint_callbacks:
                if directory := getattr(callback, "dirpath", None):
                    checkpoint_io.check_directory(directory)

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "validation_due": self.validation_due}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def on_save_checkpoint(
        self, trainer: L.Trainer, pl_module: BaseModel, checkpoint: dict[str, Any]
    ) -> None:
        if "optimizer_states" in checkpoint:
            internals.reopen_epoch(checkpoint)

    def on_after_train_start(self, trainer: L.Trainer, pl_module: BaseModel) -> None:
        if self.validation_due:
            internals.run_validation(trainer)

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: BaseModel, batch: Any, batch_idx: int
    ) -> None:
        self.seed_step(trainer, pl_module.device, trainer.global_step, batch_idx)

    def seed_step(self, trainer: L.Trainer, device: torch.device, global_step: int, batch_index: int) -> None:
        """Seed the random number generators of the CPU and of `device`."""
        # The hash of a tuple of integers is the same in every process.
        seed = hash((self.seed, global_step, batch_index, trainer.global_rank)) % 2**63
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)

    def on_train_batch_end(self, trainer: L.Trainer, *args: Any, **kwargs: Any) -> None:
        # A step-based checkpoint is written before that step's validation, which a resume would skip.
        self.validation_due = internals.is_validation_due(trainer)

    def on_validation_start(self, trainer: L.Trainer, pl_module: BaseModel) -> None:
        self.validation_due = self.validation_due and trainer.sanity_checking


def replay_training_set(trainer: L.Trainer, model: BaseModel, initial_encoder: Encoder | None) -> None:
    """Recompute the point-in-time features of a resumed run from the state that the run started with.

    The checkpoint's encoder has already observed the training set, so it would yield other features.

    Args:
        trainer: The Trainer that has loaded a checkpoint.
        model: The restored model.
        initial_encoder: The encoder before a warm start, or None if the run started from an empty state.
    """
    data, encoder = get_data_module(trainer), model.require_encoder()
    if data is None or data.prepared is None or not encoder.point_in_time_view:
        return
    if initial_encoder is not None:
        data.prepare(initial_encoder)
    elif data.prepared.base_encoder is not None or data.prepared.encoder.digest != encoder.digest:
        data.prepare(encoder.replace_feature_view(encoder.point_in_time_view.drop_label_statistics()))
