"""Training runs for analyses: model instantiation, seeded training, scoring and result caching."""

import copy
import io
import json
import os
import threading
from argparse import ArgumentError
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import lightning as L
import numpy as np
import polars as pl
import torch
from jsonargparse import ArgumentParser
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from xxhash import xxh3_128_hexdigest

from lit_ctr import hub
from lit_ctr.columns import EncodedArrays
from lit_ctr.data import CTRDataModule
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.feature_store.frozen_features import GROUPED_SUFFIX, ONLINE_SUFFIX, split_feature_variants
from lit_ctr.metrics.functional import Predictions
from lit_ctr.scoring import Predictor
from lit_ctr.training.base_model import BaseModel
from lit_ctr.training.fit import append_callbacks, fit_model, suppress_lightning_messages
from lit_ctr.training.module import CTRModel
from lit_ctr.training.registry import get_model_class, list_models, require_task
from lit_ctr.utils.files import atomic_write
from lit_ctr.utils.locations import Location, parse_location

type ModelSpec = str | type[CTRModel] | CTRModel | Mapping[str, Any]
"""An architecture name, a class, an instance, or `{"class_path": ..., "init_args": ...}`."""
type TrainerOptions = Mapping[str, Any]

_METRICS_KEY = "figures"
"""The safetensors metadata key under which run files store their metrics."""
_TRAINING_LOCK = threading.RLock()
"""Initialization and dropout draw from torch's process-wide generator, so seeded runs cannot overlap."""


class AnalysisResult(NamedTuple):
    """The final model of an analysis, and its table of metrics."""

    model: CTRModel
    table: pl.DataFrame


class RunResult(NamedTuple):
    """The outputs of training and evaluating one model with one seed."""

    metrics: dict[str, float]
    """Metrics such as `val_auc` and `test_auc/feed`, and the costs `parameters`, `epochs` and `seconds`."""
    logits: np.ndarray
    """Shape (rows,) or (rows, labels), for the split on which models are compared."""
    group_logits: np.ndarray | None = None
    """The logits by which the rows of a group are compared, or None if those are `logits`."""

    @classmethod
    def from_predictions(cls, metrics: dict[str, float], predictions: Predictions) -> Self:
        return cls(metrics, predictions.logits, predictions.group_logits)

    def to_predictions(self, targets: Predictions) -> Predictions:
        """Combine this run's logits with the labels, weights, groups and scenarios of `targets`."""
        return targets._replace(logits=self.logits, group_logits=self.group_logits)

    def save(self, path: Path) -> None:
        with atomic_write(path) as temporary_path:
            metadata = {_METRICS_KEY: json.dumps(self.metrics)}
            arrays = {name: value for name, value in self._asdict().items() if isinstance(value, np.ndarray)}
            temporary_path.write_bytes(save(arrays, metadata))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safe_open(path, "numpy") as file:
                arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
                return cls(json.loads(file.metadata()[_METRICS_KEY]), **arrays)
        except SafetensorError as error:
            raise DataError(f"{path} is corrupt ({error}). Delete it to repeat that run.") from error


def resolve_model(spec: ModelSpec) -> CTRModel:
    """Instantiate `spec`, which must be a ranking model. An instance is returned unchanged."""
    if isinstance(spec, BaseModel):
        model = spec
    elif isinstance(spec, str | type):
        model = get_model_class(spec)() if isinstance(spec, str) else spec()
    elif isinstance(spec, Mapping):
        model = _instantiate_config(spec)
    else:
        raise SettingsError(
            f"`model` is a {type(spec).__name__}, but must be a model's name, class, instance or config."
        )
    require_task(type(model), "ranking", "`model`")
    return model


@suppress_lightning_messages()
def _instantiate_config(config: Mapping[str, Any]) -> CTRModel:
    list_models()  # Imports every architecture, so that an unqualified class name resolves.
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(BaseModel, "model", required=True)
    try:
        return parser.instantiate_classes(parser.parse_object({"model": config})).model
    except ArgumentError as error:
        raise SettingsError(f"Cannot instantiate a model from {config}: {error}") from error


def create_untrained_model(spec: ModelSpec, **overrides: Any) -> CTRModel:
    """Return a new instance with the hyperparameters of `spec` and `overrides`. `spec` is not modified."""
    model = resolve_model(spec)
    if model.encoder is not None:
        raise SettingsError(
            f"`model` is trained ({type(model).__name__}). Pass an untrained instance, a class or a name."
        )
    return type(model)(**model.hyperparameters | overrides)


def get_model_config(model: BaseModel) -> dict[str, Any]:
    """Return the `class_path` and `init_args` that instantiate `model` in a LightningCLI config."""
    class_path = f"{type(model).__module__}.{type(model).__qualname__}"
    return {"class_path": class_path, "init_args": model.hyperparameters}


def require_single_device(trainer_options: TrainerOptions | None) -> TrainerOptions:
    """Return `trainer_options` with the default `devices=1`. Raise if they request multiple devices."""
    options = {"devices": 1, **(trainer_options or {})}
    devices, node_count = options["devices"], options.get("num_nodes", 1)
    device_count = len(devices) if isinstance(devices, list) else devices
    if device_count not in (1, "1") or node_count != 1:
        raise SettingsError(
            f"Each run trains on one device, but got devices={devices!r} and num_nodes={node_count!r}. "
            "To use multiple devices, start one process per device with the same `output` directory."
        )
    return options


def check_output_directory(output: str | os.PathLike[str], trainer_options: TrainerOptions) -> Location:
    """Check, before training starts, that a model can be saved to `output`. Return its location."""
    if trainer_options.get("fast_dev_run"):
        raise SettingsError(
            f"fast_dev_run={trainer_options['fast_dev_run']!r} is not supported, because the model is saved "
            "to `output`. Remove it from `trainer_options`."
        )
    hub.check_destination(output)
    return parse_location(output)


def prepare_for_models(data: CTRDataModule, models: Iterable[CTRModel]) -> Encoder:
    """Prepare `data` with the encoding that each of `models` gets, so that all runs have the same split."""
    constraints = (model.get_monotone_constraints() for model in models)
    data.constrained_columns = data.constrained_columns.union(*constraints)
    return data.prepare()


def compute_run_digest(
    model: CTRModel, data: CTRDataModule, trainer_options: TrainerOptions, *extra_inputs: Any
) -> str:
    """Hash all inputs that determine the result of a run. `data` must be prepared."""

    def hash_object(item: object) -> str:
        """Hash `item`, such as a callback. Unlike pickle, `torch.save` omits tensors' memory addresses."""
        torch.save(item, buffer := io.BytesIO())
        return xxh3_128_hexdigest(buffer.getvalue())

    fingerprints = [
        data.compute_fingerprint("train"),
        data.compute_fingerprint("val"),
        data.compute_fingerprint("test"),
    ]
    trainer_config = {**trainer_options, "enable_progress_bar": None}  # It does not affect the result.
    data_config = data.data_config, sorted(data.constrained_columns)
    inputs = [get_model_config(model), data_config, fingerprints, trainer_config, *extra_inputs]
    return xxh3_128_hexdigest(json.dumps(inputs, sort_keys=True, default=hash_object).encode())


def train_model(
    model: CTRModel, data: CTRDataModule, seed: int, trainer_options: TrainerOptions, *callbacks: L.Callback
) -> L.Trainer:
    """Fit `model` in place and return the Trainer. Calls from multiple threads are serialized."""
    options = append_callbacks(copy.deepcopy(trainer_options), *callbacks)  # User callbacks are stateful.
    with _TRAINING_LOCK:
        trainer = fit_model(model, data, seed=seed, log_epoch_summary=False, **options)
    model.trainer = None  # The Trainer references the dataset.
    return trainer


def get_encoded_split(data: CTRDataModule, split: str) -> EncodedArrays:
    """Return the encoded arrays of the "val" or "test" split. Raise if there is no validation set."""
    loader: Any = data.val_dataloader() if split == "val" else data.test_dataloader()
    if not loader:
        raise SettingsError(
            f"This analysis requires validation rows, but the `{split}` split is empty. Pass `val`, or set "
            "`val_fraction` > 0."
        )
    return loader.dataset.records.columns


def score_encoded_rows(model: CTRModel, encoded: EncodedArrays) -> dict[str, Predictions]:
    """Compute logits for labeled rows.

    Returns:
        Predictions by metric suffix: `ONLINE_SUFFIX`, and `FROZEN_SUFFIX` if the rows have point-in-time
        features.
    """
    predictor = Predictor(model.require_encoder(), model.predict_logits)
    by_suffix = {
        suffix: attach_targets(predictor.predict_encoded(rows), rows)
        for suffix, rows in split_feature_variants(encoded).items()
    }
    if (grouped := by_suffix.pop(GROUPED_SUFFIX, None)) is not None:
        by_suffix[ONLINE_SUFFIX] = by_suffix[ONLINE_SUFFIX]._replace(group_logits=grouped.logits)
    return by_suffix


def attach_targets(logits: np.ndarray, encoded: EncodedArrays) -> Predictions:
    """Combine `logits` with the labels, weights, groups and scenarios of the same rows."""
    targets = {name: encoded[name] for name in Predictions._fields if name in encoded}
    return Predictions(logits, **targets | {"label": encoded["label"].reshape(-1, *logits.shape[1:])})


def count_parameters(*modules: torch.nn.Module) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())
