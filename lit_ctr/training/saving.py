"""Saving and loading model directories and Hub repositories. They contain the encoder, and no code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lit_ctr import hub
from lit_ctr.errors import ModelFolderError, SettingsError
from lit_ctr.nn.erasure import erase_deleted_rows
from lit_ctr.scoring.backlog import read_backlog
from lit_ctr.training import registry
from lit_ctr.training.hyperparameters import check_options_unchanged, construct_model, to_json_value
from lit_ctr.training.sharded_saving import ShardedModel
from lit_ctr.utils.locations import Location

if TYPE_CHECKING:
    from lit_ctr.training.base_model import BaseModel


def to_saved_model(model: BaseModel) -> hub.SavedModel:
    """Collect the weights, encoder, hyperparameters and metadata that a model directory stores."""
    encoder = model.require_encoder()
    erase_deleted_rows(model, encoder)  # `model.predictor()` deletes entities only from the encoder.
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    registry.check_not_redefined(type(model))
    fields: dict[str, Any] = vars(model.description) | {"encoder": encoder, "weights": weights}
    if model.is_sharded:
        return ShardedModel(**fields, tables=model.get_tables())
    return hub.SavedModel(**fields)


def write_model[T](model: BaseModel, write: Callable[[hub.SavedModel], T]) -> T | None:
    """Pass `model` to `write`. With sharded tables, every rank calls this and rank zero writes."""
    saved = to_saved_model(model)
    return (
        saved.stream_to_rank_zero(write, model.shard_spec)
        if isinstance(saved, ShardedModel)
        else write(saved)
    )


def read_saved_model(directory: Location, catch_up: bool) -> hub.SavedModel:
    """Read a model directory. With `catch_up`, its encoder includes every update of the event store."""
    manifest, saved = hub.read_directory(
        directory, hub.MODEL_FORMAT, lambda manifest: (manifest, hub.SavedModel.from_manifest(manifest))
    )
    if catch_up:
        saved.encoder = read_backlog(manifest, saved.encoder.log_position).apply(saved.encoder)
    return saved


def load_saved_model[M: BaseModel](model: M, saved: hub.SavedModel) -> M:
    """Load the weights, encoder and metadata of `saved` into a newly constructed `model`."""
    with skip_initialization(model):
        model.build(saved.encoder)
    if model.hparams.get("shard_tables"):  # The tables stay memory-mapped until each rank selects its shard.
        for name, tables in model.get_tables().items():
            tables.load_state_dict({"weight": saved.weights[name].float()}, assign=True)
    model.load_state_dict(saved.weights)
    model.record = {"metrics": {}, **saved.record}
    return model


def restore_pretrained[M: BaseModel](
    base_class: type[M], saved: hub.SavedModel, name: str | Path, overrides: dict[str, Any]
) -> M:
    """Construct the saved architecture and load its weights.

    Args:
        base_class: The class that the architecture must derive from.
        saved: The content of the model directory.
        name: The directory, zoo name or Hub id, for error messages.
        overrides: Replacements for training options.

    Returns:
        The model, in evaluation mode.
    """
    check_options_unchanged(saved.hyperparameters, to_json_value(overrides))
    error_class = SettingsError if overrides else ModelFolderError
    try:
        architecture = registry.get_model_class(saved.architecture, base_class)
        model = load_saved_model(construct_model(architecture, saved.hyperparameters, overrides), saved)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise error_class(f"Cannot load {name} as a {saved.architecture}: {error}") from error
    if not isinstance(model, base_class):
        registry.require_task(type(model), base_class.task, str(name), ModelFolderError)
        expected = registry.get_registry_name(base_class)
        raise ModelFolderError(
            f"{name} contains a {saved.architecture}, not a {expected}. Load it with the saved class."
        )
    return model.eval()


@contextmanager
def skip_initialization(model: BaseModel) -> Iterator[None]:
    """Leave embeddings that are built in this block uninitialized, and preserve the caller's RNG state."""
    model.skips_initialization = True
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        model.skips_initialization = False
