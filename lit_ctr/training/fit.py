"""Trainer construction: default options, precision selection and console output."""

import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import lightning as L
import torch
from lightning.pytorch.utilities.seed import isolate_rng

from lit_ctr.utils.logging import log_info

_IGNORED_WARNING_PATTERNS = (
    r".*does not have many workers",  # Batches are slices of memory-mapped arrays, so workers add overhead.
    r".*`max_epochs` was not set",  # Models have built-in early stopping.
    r".*Total length of `list` across ranks is zero",  # The loader list is empty without a validation set.
    r"GPU available but not used",  # It occurs only if the CPU was requested.
    r".*is smaller than the logging interval",
    r".*`tensorboardX` has been removed",
    r".*isinstance\(treespec, LeafSpec\)",  # Lightning calls a deprecated torch API.
    r"(?s).*(Jsonargparse|was deprecated in v4)",  # Lightning requires jsonargparse 4.
    r".*is not supported by the model summary",
    r".*Checkpoint directory .* exists and is not empty",
)


@contextmanager
def suppress_lightning_messages() -> Iterator[None]:
    """Suppress Lightning's INFO messages and the warnings that do not apply to this library."""
    loggers = map(logging.getLogger, ("lightning.pytorch", "lightning.fabric"))
    previous_levels = {logger: logger.level for logger in loggers}
    try:
        for logger in previous_levels:
            logger.setLevel(logging.WARNING)
        with warnings.catch_warnings():
            for pattern in _IGNORED_WARNING_PATTERNS:
                warnings.filterwarnings("ignore", pattern)
            yield
    finally:
        for logger, level in previous_levels.items():
            logger.setLevel(level)


@suppress_lightning_messages()
def fit_model(
    model: L.LightningModule,
    datamodule: L.LightningDataModule,
    *,
    seed: int | None = None,
    ckpt_path: str | None = None,
    log_epoch_summary: bool = True,
    **trainer_options: Any,
) -> L.Trainer:
    """Train `model` with a new Trainer, by default in the fastest precision.

    Args:
        model: The model to train in place.
        datamodule: The training and validation data.
        seed: The seed for weight initialization and dropout. The caller's RNG state is restored afterward.
        ckpt_path: A checkpoint to resume from.
        log_epoch_summary: Whether to log one line per epoch if there is no progress bar.
        **trainer_options: Arguments for the Trainer.

    Returns:
        The Trainer that ran the fit.
    """
    trainer_options["precision"] = resolve_training_precision(trainer_options)
    if log_epoch_summary:
        trainer_options = append_callbacks(trainer_options, EpochSummary())
    trainer = create_trainer(**trainer_options)
    with nullcontext() if seed is None else isolate_rng():
        if seed is not None:
            torch.manual_seed(seed)
        trainer.fit(model, datamodule, ckpt_path=ckpt_path, weights_only=True)
    return trainer


@suppress_lightning_messages()
def evaluate_model(
    model: L.LightningModule,
    datamodule: L.LightningDataModule,
    split: Literal["val", "test"],
    **trainer_options: Any,
) -> dict[str, float]:
    """Evaluate `model` with a new Trainer, by default in fp32 and on one device.

    Args:
        model: A trained model.
        datamodule: The data that contains `split`.
        split: The split to evaluate on.
        **trainer_options: Arguments for the Trainer.

    Returns:
        The logged metrics, such as `test_auc` and `test_auc/feed`.
    """
    trainer = create_trainer(**{"devices": 1} | trainer_options)
    run_evaluation = trainer.validate if split == "val" else trainer.test
    results = run_evaluation(model, datamodule, verbose=False)
    return dict(results[0]) if results else {}


@suppress_lightning_messages()
def create_trainer(**trainer_options: Any) -> L.Trainer:
    """Create a Trainer from `get_trainer_defaults()`, overridden by `trainer_options`."""
    return L.Trainer(**get_trainer_defaults() | trainer_options)


def get_trainer_defaults() -> dict[str, Any]:
    """Return options for a Trainer that writes no files, and has a progress bar only if stdout is a TTY."""
    return {
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": sys.stdout.isatty(),
        "num_sanity_val_steps": 0,
    }


def append_callbacks(trainer_options: Mapping[str, Any], *extra_callbacks: L.Callback) -> dict[str, Any]:
    """Return a copy of `trainer_options` with `extra_callbacks` appended to its `callbacks`."""
    callbacks = trainer_options.get("callbacks") or []
    if isinstance(callbacks, L.Callback):
        callbacks = [callbacks]
    return {**trainer_options, "callbacks": [*callbacks, *extra_callbacks]}


def resolve_training_precision(trainer_options: Mapping[str, Any]) -> str | int | None:
    """Return the `precision` in `trainer_options`, or the fastest one if neither it nor `plugins` is set."""
    if trainer_options.get("precision") is not None or trainer_options.get("plugins"):
        return trainer_options.get("precision")
    return select_fastest_precision(trainer_options.get("accelerator", "auto"))


def select_fastest_precision(accelerator: object = "auto") -> Literal["bf16-mixed", "32-true"]:
    """Return `bf16-mixed` if the Trainer's `accelerator` supports bf16 natively, and `32-true` otherwise.

    Emulated bf16 is slower than fp32, and fp16 can overflow, so neither is selected.
    """
    if accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        has_native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    elif accelerator == "cpu" or (accelerator == "auto" and not torch.backends.mps.is_available()):
        has_native_bf16 = torch.cpu._is_avx512_bf16_supported()
    else:
        has_native_bf16 = False
    return "bf16-mixed" if has_native_bf16 else "32-true"


class EpochSummary(L.Callback):
    """Logs the validation metrics after each epoch, if the Trainer has no progress bar."""

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.is_global_zero and trainer.progress_bar_callback is None:
            candidates = getattr(pl_module, "summary_metrics", ("val_auc", "val_logloss"))
            names = [name for name in candidates if name in trainer.callback_metrics]
            summary = "".join(f", {name} {trainer.callback_metrics[name]:.4f}" for name in names)
            log_info(f"Epoch {trainer.current_epoch} done{summary}")
