"""Typed access to the data and callbacks of a running Trainer."""

from typing import Any

import lightning as L
from lightning.pytorch.utilities import rank_zero_only

from lit_ctr import lightning_internals as internals
from lit_ctr.data import CTRDataModule
from lit_ctr.data.loader import EncodedRows
from lit_ctr.errors import SettingsError
from lit_ctr.utils.logging import log_info

log_on_rank_zero = rank_zero_only(log_info)


def get_data_module(trainer: L.Trainer) -> CTRDataModule | None:
    """Return the Trainer's `CTRDataModule`, or None if it was given dataloaders or another DataModule."""
    data = getattr(trainer, "datamodule", None)
    return data if isinstance(data, CTRDataModule) else None


def get_callbacks(trainer: L.Trainer) -> list[L.Callback]:
    """Return `trainer.callbacks`, which Lightning does not declare."""
    return trainer.callbacks  # type: ignore[attr-defined]


def find_callback[C: L.Callback](trainer: L.Trainer, callback_class: type[C]) -> C | None:
    """Return the first callback of `trainer` that is an instance of `callback_class`, or None."""
    return next(
        (callback for callback in get_callbacks(trainer) if isinstance(callback, callback_class)), None
    )


def get_training_dataset(trainer: L.Trainer) -> EncodedRows:
    """Return the encoded training set of the running fit."""
    loader = internals.get_training_loader(trainer)
    if (dataset := find_encoded_dataset(loader)) is None:
        raise SettingsError(
            f"The training dataloader ({type(loader).__name__}) has no encoded dataset. Call "
            "`trainer.fit(model, data)`, where data is a CTRDataModule, or pass a DataLoader of "
            "`data.train_dataloader().dataset`."
        )
    return dataset


def find_encoded_dataset(loader: Any) -> EncodedRows | None:
    """Unwrap any DataLoader and Subset around the dataset of a `CTRDataModule`."""
    while hasattr(loader, "dataset"):
        loader = loader.dataset
    return loader if hasattr(loader, "encoder") else None


def get_validation_fingerprint(trainer: L.Trainer) -> str | None:
    """Return the content hash of the validation set, or of the dataset that it is split from."""
    data = get_data_module(trainer)
    return None if data is None else data.compute_fingerprint("val") or data.compute_fingerprint("train")
