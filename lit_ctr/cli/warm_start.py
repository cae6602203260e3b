"""The initial model of `fit`, `validate`, `test` and `predict`, and its `--model.*` overrides."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from lit_ctr.cli.model_loading import load_pretrained
from lit_ctr.errors import ModelFolderError, SettingsError
from lit_ctr.training.base_model import BaseModel
from lit_ctr.training.hyperparameters import check_options_unchanged
from lit_ctr.training.saving import load_saved_model, to_saved_model
from lit_ctr.utils.locations import parse_location
from lit_ctr.utils.logging import log_info


def load_initial_model(options: Namespace, is_training: bool) -> BaseModel | None:
    """Load the model that `--pretrained` or `--ckpt_path` names.

    Args:
        options: The result of `preparse_model_options`.
        is_training: Whether the command is `fit`.

    Returns:
        The model, or None if neither option is set.
    """
    if not options.pretrained and (options.revision or options.subfolder):
        raise SettingsError(
            "--revision and --subfolder require --pretrained, which is not set (got "
            f"revision={options.revision!r}, subfolder={options.subfolder!r})."
        )
    if options.pretrained and options.ckpt_path:
        if not is_training:
            raise SettingsError(
                f"--pretrained is {options.pretrained} and --ckpt_path is {options.ckpt_path}. Pass one of "
                "them, not both."
            )
        log_info(f"Resuming from {options.ckpt_path}, which overrides --pretrained {options.pretrained}.")
    if options.ckpt_path:
        weights_only = str(options.weights_only).lower() != "false"
        model = _load_checkpoint(options.ckpt_path, is_training, weights_only)
    elif options.pretrained:
        model = load_pretrained(options)
    else:
        return None
    for name, value in model.hyperparameters.items():
        if _contains_class_path(value):  # They become parser defaults, and the parser imports `class_path`.
            raise ModelFolderError(
                f"The saved hyperparameter {name} is {value!r}, but the command line does not import classes "
                "that a saved model names. Load the model in Python."
            )
    return model


def apply_model_options(
    initial_model: BaseModel, requested_model: BaseModel, is_training: bool, is_resuming: bool
) -> BaseModel:
    """Combine saved weights with the `--model.*` options, and reject options that cannot take effect.

    Args:
        initial_model: The model from `load_initial_model`.
        requested_model: An unbuilt model with the parsed options.
        is_training: Whether the command is `fit`.
        is_resuming: Whether `--ckpt_path` is set.

    Returns:
        A model with the weights of `initial_model` and the hyperparameters of `requested_model`.
    """
    if type(requested_model) is not type(initial_model):
        raise SettingsError(
            f"The saved model is a {type(initial_model).__name__}, not a {type(requested_model).__name__}. "
            "Omit --model, or name the saved class."
        )
    saved = initial_model.hyperparameters
    if requested_model.hparams["embedding_dim"] is None:
        # The config of a run has null for the hyperparameters that it then derived from the dataset.
        derived_names = [name for name in requested_model.automatic if requested_model.hparams[name] is None]
        requested_model.hparams.update({name: saved[name] for name in derived_names})
    requested = requested_model.hyperparameters
    if requested == saved:
        return initial_model
    if not is_training:
        name = next(name for name in requested | saved if requested.get(name) != saved.get(name))
        raise SettingsError(
            f"--model.{name} is {requested.get(name)!r}, but the saved model has {saved.get(name)!r}. "
            "Only `fit --pretrained` can change the hyperparameters of a saved model."
        )
    check_options_unchanged(saved, requested, is_resuming, prefix="--model.")
    load_saved_model(requested_model, to_saved_model(initial_model))
    return requested_model


def _load_checkpoint(path: str, to_resume: bool, weights_only: bool) -> BaseModel:
    location = parse_location(path)
    if isinstance(location, Path) and not location.is_file():
        raise ModelFolderError(
            f"--ckpt_path {path} is not a file. Pass the path of a checkpoint, or pass a model "
            "directory as --pretrained."
        )
    if isinstance(location, Path) and not zipfile.is_zipfile(location):
        raise ModelFolderError(
            f"--ckpt_path {path} is not a valid checkpoint: it is not a zip archive. Pass a .ckpt file "
            "written by `fit`."
        )
    try:
        return BaseModel.load_from_checkpoint(
            path, map_location="cpu", weights_only=weights_only, to_resume=to_resume
        )
    except ModelFolderError as error:
        raise ModelFolderError(f"{path}: {error}") from error
    except (pickle.UnpicklingError, KeyError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise ModelFolderError(
            f"--ckpt_path {path} is not a valid lit_ctr checkpoint ({cause}). Pass a .ckpt file written by "
            "`fit`."
        ) from error


def _contains_class_path(value: Any) -> bool:
    if isinstance(value, dict):
        return isinstance(value.get("class_path"), str) or _contains_class_path(list(value.values()))
    return isinstance(value, list) and any(map(_contains_class_path, value))
