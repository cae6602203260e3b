"""Checks for Trainer configurations and training failures that would silently produce an invalid model."""

# The hooks narrow `pl_module` to BaseModel, the only module that installs this callback.
# mypy: disable-error-code="override"

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import lightning as L
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lit_ctr import lightning_internals as internals
from lit_ctr.errors import DataError, SettingsError, TrainingError
from lit_ctr.training.trainer_state import find_encoded_dataset, get_callbacks, get_data_module
from lit_ctr.utils.locations import parse_location

if TYPE_CHECKING:
    from lit_ctr.training.base_model import BaseModel
    from lit_ctr.training.module import CTRModel

_SCORING_REMEDIES = {"ranking": ", or call `model.predict(rows)`", "retrieval": ""}


class TrainerChecks(L.Callback):
    """Rejects unsupported configurations before training, and stops a run whose loss is NaN or infinite."""

    def setup(self, trainer: L.Trainer, pl_module: BaseModel, stage: str) -> None:
        if trainer.precision in ("16-true", "bf16-true"):
            raise SettingsError(
                f"precision={trainer.precision!r} would round the weights and scores to 16 bits. "
                "Use 'bf16-mixed', which keeps them in fp32."
            )
        for callback in get_callbacks(trainer):
            if stage == "fit" and isinstance(callback, StochasticWeightAveraging | WeightAveraging):
                raise SettingsError(
                    f"{type(callback).__name__} is not supported, because the model maintains its own EMA of "
                    "the weights. Remove the callback, and set the model's EMA span `averaging`, in epochs."
                )
        for loader in internals.get_passed_loaders(trainer):
            if isinstance(loader, str | os.PathLike) or hasattr(loader, "columns"):
                raise SettingsError(
                    f"The Trainer received a {type(loader).__name__} as a dataloader. Pass the rows in a "
                    f"{pl_module.data_module_name}{_SCORING_REMEDIES[pl_module.task]}."
                )

    def on_fit_start(self, trainer: L.Trainer, pl_module: BaseModel) -> None:
        has_reached_limit = (
            0 < (trainer.max_epochs or 0) <= trainer.current_epoch
            or 0 < trainer.max_steps <= trainer.global_step
        )
        if has_reached_limit and trainer.ckpt_path is None:
            raise SettingsError(
                f"This Trainer reached max_epochs={trainer.max_epochs} or max_steps={trainer.max_steps} in "
                "an earlier fit, so it would run 0 training steps. Create a new Trainer."
            )

    def on_train_start(self, trainer: L.Trainer, pl_module: BaseModel) -> None:
        self._check_loader_encoders(trainer, pl_module)
        encoder = getattr(get_data_module(trainer), "encoder", None)
        if encoder is not None and encoder.digest != pl_module.require_encoder().digest:
            raise DataError(
                f"The checkpoint {trainer.ckpt_path} was trained on a different training set, and resuming "
                "requires the same one. To fine-tune on new rows, load the model and fit it again "
                "(`lit-ctr fit --pretrained`)."
            )

    def _check_loader_encoders(self, trainer: L.Trainer, pl_module: BaseModel) -> None:
        """Raise if a dataloader's encoder differs from the model's. A DataModule always reuses it."""
        for dataset in map(find_encoded_dataset, internals.get_passed_loaders(trainer)):
            if dataset is not None and dataset.encoder.digest != pl_module.require_encoder().digest:
                raise SettingsError(
                    f"Encoder mismatch: the dataloader's encoder has digest {dataset.encoder.digest!r}, but "
                    f"the model's has {pl_module.require_encoder().digest!r}. Pass the CTRDataModule "
                    "instead, which reuses the model's encoder."
                )

    on_validation_start = on_test_start = on_predict_start = _check_loader_encoders  # type: ignore[assignment]

    def on_before_backward(self, trainer: L.Trainer, pl_module: BaseModel, loss: Tensor) -> None:
        # fp16 overflows occasionally, and its gradient scaler skips those steps.
        if getattr(trainer.precision_plugin, "scaler", None) is None:
            require_finite_loss(trainer, loss)

    def on_exception(self, trainer: L.Trainer, pl_module: BaseModel, exception: BaseException) -> None:
        """Remove the directories that a logger created before the data was read, if they are empty."""
        for logger in trainer.loggers:
            for directory in filter(None, (logger.log_dir, logger.root_dir)):
                with suppress(OSError):
                    Path(directory).rmdir()


def check_logger_directories(trainer: L.Trainer) -> None:
    """Raise if a logger would write to a local directory such as `s3:`, because its URL was a `Path`."""
    for logger in trainer.loggers:
        directory = os.fspath(logger.save_dir or "")
        if isinstance(url := parse_location(directory), str) and url != directory:
            raise SettingsError(
                f"The save_dir of {type(logger).__name__} is {directory!r}, which Lightning treats as a "
                f"local path. Pass save_dir or default_root_dir as the string {url!r}, not as a Path."
            )


def is_debug_run(trainer: L.Trainer) -> bool:
    """Return whether the Trainer has `fast_dev_run` or `overfit_batches`."""
    return bool(trainer.fast_dev_run) or internals.is_overfitting(trainer)  # type: ignore[attr-defined]


def warn_if_auc_is_insignificant(trainer: L.Trainer, model: CTRModel) -> None:
    """Warn if a fit ends with a validation AUC within two standard errors of 0.5."""
    auc, class_counts = model.record["metrics"].get("val_auc", math.inf), model.class_counts
    if (
        min(class_counts)
        and auc < 0.5 + 2 * class_counts.null_auc_standard_error
        and not is_debug_run(trainer)
    ):
        rank_zero_warn(
            f"The model is no better than chance: its validation AUC of {auc:.3f} is not significantly above "
            "0.5. Check that the labels are aligned with their rows, or train on more rows."
        )


def require_finite_loss(trainer: L.Trainer, loss: Tensor) -> None:
    """Raise if `loss` is NaN or infinite. Reading it synchronizes a GPU, so there only logged steps check."""
    interval = trainer.log_every_n_steps or 50  # type: ignore[attr-defined]
    if loss.is_cpu or (trainer.global_step + 1) % interval == 0:
        _require_finite(loss, "loss", trainer)


def require_finite_weights(model: BaseModel) -> None:
    """Raise on all ranks if any weight is NaN or infinite. Testing their sum avoids copying a table."""
    total = torch.stack([weight.detach().sum() for weight in model.parameters()]).sum()
    _require_finite(model.shard_spec.all_reduce_sum(total), "weights", model.trainer)


def _require_finite(value: Tensor, name: str, trainer: L.Trainer) -> None:
    if not math.isfinite(value.item()):
        raise TrainingError(
            f"The {name} became NaN or infinite in epoch {trainer.current_epoch + 1}, at step "
            f"{trainer.global_step}. Earlier checkpoints are intact. Lower `lr`, or set `gradient_clip_val`."
        )
