"""The position of a training loader within its epochs, which a checkpoint saves and restores."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import lightning as L

from lit_ctr.errors import SettingsError
from lit_ctr.lightning_internals import get_completed_epoch_count


class ResumableLoader[B](ABC):
    """Iterates over one epoch at a time, and resumes at the checkpointed batch."""

    trainer: L.Trainer | None

    def reset_position(self) -> None:
        """Move to the start of the Trainer's current epoch. A constructor must call this."""
        # Lightning does not call `load_state_dict` when it resumes at an epoch boundary.
        self.epoch = get_completed_epoch_count(self.trainer) if self.trainer else 0
        self.step = 0
        self._is_epoch_started = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def iter_epoch(self, epoch: int, first_step: int) -> Iterator[B]:
        """Yield the batches of `epoch` from `first_step` on. They must depend only on `shuffle_config`."""

    @property
    @abstractmethod
    def shuffle_config(self) -> dict[str, int]:
        """The values that determine the batches of an epoch. The keys are stored in checkpoints."""

    def __iter__(self) -> Iterator[B]:
        if self._is_epoch_started:
            self.epoch, self.step = self.epoch + 1, 0
        self._is_epoch_started = True
        epoch = 0 if getattr(self.trainer, "overfit_batches", 0) else self.epoch
        for batch in self.iter_epoch(epoch, self.step):
            self.step += 1
            yield batch

    def state_dict(self) -> dict[str, Any]:
        # `num_training_batches` reflects the Trainer's `limit_train_batches`.
        step_count = min((self.trainer and self.trainer.num_training_batches) or len(self), len(self))
        epoch, step = (self.epoch, self.step) if self.step < step_count else (self.epoch + 1, 0)
        return {"epoch": epoch, "step": step, "order": self.shuffle_config}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["step"] and state["order"] != self.shuffle_config:
            raise SettingsError(
                f"The checkpoint was written mid-epoch with {state['order']}, but this run has "
                f"{self.shuffle_config}, so rows would be skipped or repeated. Resume with the same "
                "`train`, `batch_size`, `seed` and number of devices."
            )
        self.epoch, self.step, self._is_epoch_started = state["epoch"], state["step"], False
