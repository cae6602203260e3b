"""Options, error handling and saving that are shared by all commands that run a Trainer."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jsonargparse import ArgumentParser, Namespace
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import SIGTERMException

import lit_ctr.data.datasets  # noqa: F401  (`--data NAME` resolves only classes that are imported)
from lit_ctr.data import CTRDataModule, RetrievalDataModule
from lit_ctr.errors import LitCTRError, SettingsError, TrainingError
from lit_ctr.training.base_model import BaseModel
from lit_ctr.training.fit import suppress_lightning_messages
from lit_ctr.training.module import CTRModel
from lit_ctr.training.registry import Task, list_models
from lit_ctr.training.retriever import Retriever
from lit_ctr.utils.logging import log_info

_OPTION_VALIDATING_PACKAGES = ("lightning.", "jsonargparse.", "torch.optim.")
_MODEL_CLASSES = {"ranking": CTRModel, "retrieval": Retriever}
_DATA_MODULE_CLASSES = {"ranking": CTRDataModule, "retrieval": RetrievalDataModule}
_ABSTRACT_MODEL_SUFFIXES = (".CTRModel", ".Retriever")


@contextmanager
def translate_lightning_errors() -> Iterator[None]:
    """Convert Lightning's errors for invalid options to `SettingsError`, and suppress its INFO messages."""
    try:
        with suppress_lightning_messages():
            yield
    except SIGTERMException as error:  # Its exit code is 0, as if a model had been saved.
        raise TrainingError("The run was terminated by SIGTERM.") from error
    except LitCTRError:
        raise
    except (MisconfigurationException, RuntimeError, ValueError) as error:
        *_, (innermost_frame, _) = traceback.walk_tb(error.__traceback__)
        # EarlyStopping raises RuntimeError for an unknown `monitor`. Any other may originate in torch.
        modules = EarlyStopping.__module__ if isinstance(error, RuntimeError) else _OPTION_VALIDATING_PACKAGES
        if not innermost_frame.f_globals.get("__name__", "").startswith(modules):
            raise
        raise SettingsError(str(error).strip()) from error


def add_model_options(parser: ArgumentParser, task: Task = "ranking") -> None:
    """Add `--model` and `--model.*`, for a model of `task`, to `parser`."""
    list_models()  # It imports the built-in models, so that `--model GDCN` resolves.
    parser.add_argument(
        "--model",
        type=_MODEL_CLASSES[task],  # It defines the `--model.*` options that may precede `--model`.
        help="A built-in model name, or the import path of a user-defined class. `--model.*` options, such "
        "as `--model.lr`, set its hyperparameters.",
    )


def add_data_options(parser: ArgumentParser, task: Task = "ranking") -> None:
    """Add `--data` and `--data.*`, for the DataModule of a model of `task`, to `parser`."""
    data_class = _DATA_MODULE_CLASSES[task]
    # With `add_subclass_arguments`, `--data.train log.csv` would parse the entire dataset as YAML.
    parser.add_argument(
        "--data",
        type=data_class,
        default={"class_path": f"lit_ctr.{data_class.__name__}"},
        help="The DataModule class. `--data.*` options, such as `--data.train`, set its arguments.",
    )


def check_model_selected(config: Namespace) -> None:
    """Raise `SettingsError` unless `config.model` names a concrete model class."""
    if config.get("model") is None or config.model.class_path.endswith(_ABSTRACT_MODEL_SUFFIXES):
        raise SettingsError(f"--model is required. The built-in models are {', '.join(list_models(None))}.")


def save_model(model: BaseModel, output_directory: str | Path) -> None:
    """Save `model` on rank zero. Every rank must call this, because sharded tables are gathered."""
    if model.is_sharded:
        model.save_pretrained(output_directory)
    else:
        rank_zero_only(model.save_pretrained)(output_directory)
    rank_zero_only(log_info)(f"Saved the model to {output_directory}")
