"""The content of a Lightning checkpoint: a model's class, options, encoder and metadata, and no code."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.core.saving import load_hparams_from_tags_csv, load_hparams_from_yaml

from lit_ctr import lightning_internals as internals
from lit_ctr.data import CTRDataModule
from lit_ctr.distributed.sharding import UNSHARDED
from lit_ctr.encoder import Encoder
from lit_ctr.errors import ModelFolderError
from lit_ctr.hub import FORMAT_VERSION
from lit_ctr.training import registry
from lit_ctr.training.hyperparameters import (
    apply_inferred_options,
    check_options_unchanged,
    construct_model,
    drop_private_keys,
    to_json_value,
)
from lit_ctr.training.migration import FORMAT_KEY, migrate_checkpoint
from lit_ctr.training.saving import skip_initialization
from lit_ctr.training.sharded_checkpoints import load_shards
from lit_ctr.training.trainer_state import get_data_module
from lit_ctr.utils.locations import parse_location

if TYPE_CHECKING:
    from lit_ctr.training.base_model import BaseModel

HYPERPARAMETERS_KEY = "hyper_parameters"
TRAINING_WEIGHTS_KEY = "training_weights"
"""The weights that training resumes from. `state_dict` holds the weights for inference."""
_SPAWN_RESULT_KEY = "encoder_and_record"


class SupersededCheckpoints(NamedTuple):
    """The best and last checkpoints of a finished fit, written before its weight selection and refit."""

    paths: frozenset[str] = frozenset()
    global_step: int = 0


def get_best_and_last_paths(trainer: L.Trainer) -> frozenset[str]:
    """Return the paths that `ckpt_path="best"` and `ckpt_path="last"` can resolve to."""
    callbacks = [
        callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)
    ]
    best_paths = [callback.best_model_path for callback in callbacks[:1]]
    return frozenset(filter(None, [*best_paths, *(callback.last_model_path for callback in callbacks)]))


def write_model_state(model: BaseModel, checkpoint: dict[str, Any]) -> None:
    """Write the class name, hyperparameters, encoder and metadata of `model` to `checkpoint`."""
    files = model.require_encoder().to_files()
    model_class = type(model)
    registry.check_not_redefined(model_class)
    class_path = f"{model_class.__module__}.{model_class.__qualname__}"
    checkpoint[FORMAT_KEY] = FORMAT_VERSION
    checkpoint["architecture"] = registry.get_registry_name(model_class)
    checkpoint["encoder"] = {
        name: torch.tensor(np.frombuffer(data, np.uint8)) for name, data in files.items()
    }
    checkpoint["record"] = to_json_value(model.record)
    checkpoint[HYPERPARAMETERS_KEY] = model.hyperparameters | {internals.CLASS_PATH: class_path}


def restore_model_state(model: BaseModel, checkpoint: dict[str, Any]) -> None:
    """Restore the encoder, options and metadata, so that `checkpoint["state_dict"]` can be loaded."""
    if _resolve_model_class(checkpoint, type(model)) is not type(model):
        raise _make_class_mismatch_error(checkpoint, type(model))
    trainer = internals.get_attached_trainer(model)
    if trainer is not None and _is_superseded(checkpoint, model, trainer):
        checkpoint["state_dict"] = model.state_dict()
        return
    is_resized = apply_inferred_options(model, checkpoint[HYPERPARAMETERS_KEY])
    if trainer is not None:  # `ckpt_path` loads weights into a model that the caller has constructed.
        is_resuming = trainer.state.fn == "fit"
        check_options_unchanged(checkpoint[HYPERPARAMETERS_KEY], model.hyperparameters, is_resuming)
        if is_resuming:
            checkpoint["state_dict"] = checkpoint.get(TRAINING_WEIGHTS_KEY, checkpoint["state_dict"])
        data, data_state = get_data_module(trainer), checkpoint.get(CTRDataModule.__qualname__)
        if data_state and data is not None:  # Lightning looks the state up by the name of the subclass.
            checkpoint.setdefault(type(data).__qualname__, data_state)
    files = {name: content.cpu().numpy().tobytes() for name, content in checkpoint["encoder"].items()}
    encoder = Encoder.from_files(files)
    if model.encoder is None or is_resized or encoder.digest != model.encoder.digest:
        model.create_modules(encoder)
    model.record = copy.deepcopy(checkpoint["record"])
    model.superseded_checkpoints = SupersededCheckpoints()


def load_model[M: BaseModel](
    base_class: type[M],
    path: str | Path | IO[bytes],
    map_location: Any,
    hparams_file: str | Path | None,
    strict: bool | None,
    weights_only: bool,
    to_resume: bool,
    overrides: dict[str, Any],
) -> M:
    """Implement `BaseModel.load_from_checkpoint`.

    Lightning's implementation would unpickle the content of a URL, and import classes that the file names.
    """
    if isinstance(path, str | Path):
        path = parse_location(path)
    checkpoint = internals.read_checkpoint(path, map_location, weights_only)
    model_class = _resolve_model_class(checkpoint, base_class)
    options = checkpoint[HYPERPARAMETERS_KEY]
    if hparams_file is not None:
        is_csv = Path(hparams_file).suffix.lower() == ".csv"
        options = (load_hparams_from_tags_csv if is_csv else load_hparams_from_yaml)(hparams_file)
    model = construct_model(model_class, drop_private_keys(options), overrides)
    check_options_unchanged(checkpoint[HYPERPARAMETERS_KEY], to_json_value(overrides))
    if to_resume and "shards" in checkpoint:
        with skip_initialization(model):
            model.on_load_checkpoint(checkpoint)
        model.record = {"metrics": {}}
        return model
    model.on_load_checkpoint(checkpoint)
    inference_state = {name: checkpoint.get(name) for name in ("state_dict", "shards")}
    weights = load_shards(inference_state, path, UNSHARDED)["state_dict"]
    model.load_state_dict(weights, model.strict_loading if strict is None else strict)
    return model.to(next(iter(weights.values())).device)


def attach_spawn_result(model: BaseModel) -> None:
    """Add the encoder and metadata to the state dict, the only result that a spawned process returns."""
    result: dict[str, Any] = {"state_dict": {}}
    write_model_state(model, result)
    paths, global_step = model.superseded_checkpoints
    result["superseded_checkpoints"] = sorted(paths), global_step
    model.register_state_dict_post_hook(lambda _, state, *__: state.update({_SPAWN_RESULT_KEY: result}))


def restore_spawn_result(model: BaseModel, state_dict: Mapping[str, Any]) -> None:
    """Restore the encoder and metadata that `attach_spawn_result` added to `state_dict`, if present."""
    if (result := state_dict.get(_SPAWN_RESULT_KEY)) is not None:
        model.on_load_checkpoint(result)
        paths, global_step = result["superseded_checkpoints"]
        model.superseded_checkpoints = SupersededCheckpoints(frozenset(paths), global_step)


def _is_superseded(checkpoint: Mapping[str, Any], model: BaseModel, trainer: L.Trainer) -> bool:
    """Return whether an evaluation loads the best or last checkpoint of the fit that produced `model`."""
    paths, global_step = model.superseded_checkpoints
    return (
        trainer.state.fn != "fit"
        and str(trainer.ckpt_path) in paths & get_best_and_last_paths(trainer)
        and checkpoint["global_step"] <= global_step
    )


def _resolve_model_class[M: BaseModel](checkpoint: dict[str, Any], requested: type[M]) -> type[M]:
    """Migrate `checkpoint`, and return its class or `requested`, whichever derives from the other."""
    migrate_checkpoint(checkpoint)
    saved = registry.get_model_class(checkpoint["architecture"], requested)
    if registry.get_registry_name(saved) in map(registry.get_registry_name, requested.__mro__):
        return requested
    if not issubclass(saved, requested):
        raise _make_class_mismatch_error(checkpoint, requested)
    return saved


def _make_class_mismatch_error(checkpoint: Mapping[str, Any], requested: type) -> ModelFolderError:
    saved_name, requested_name = checkpoint["architecture"], registry.get_registry_name(requested)
    return ModelFolderError(
        f"This checkpoint contains a {saved_name}, not a {requested_name}. Load it with the saved class."
    )
