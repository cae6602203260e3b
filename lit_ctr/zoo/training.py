"""Train an entry from its recipe, and verify that a saved entry reproduces its predictions."""

import hashlib
import json
import math
import platform
from pathlib import Path
from typing import Any

import lightning as L
import polars as pl
import torch
from lightning.pytorch.utilities.seed import isolate_rng

from lit_ctr import hub
from lit_ctr.analysis.shrink import shrink
from lit_ctr.data import CTRDataModule, RetrievalDataModule, datasets
from lit_ctr.errors import DataError, ModelFolderError
from lit_ctr.hub import CARD_FILE, catalog, model_card, read_manifest, serialize_json
from lit_ctr.hub.saved_model import RECIPE_FILE, REPLAY_FILE
from lit_ctr.sources import open_source
from lit_ctr.training.base_model import from_pretrained
from lit_ctr.training.fit import create_trainer, evaluate_model, fit_model
from lit_ctr.training.registry import get_model_class
from lit_ctr.training.saving import to_saved_model
from lit_ctr.utils.locations import Location, PathOrURL, is_same_file, require_local_path
from lit_ctr.zoo.entries import LISTED_METRICS, EntryNames, TrainingRecipe, publish_entry, select_names
from lit_ctr.zoo.replay import DataModule, Model, compute_replay_error, create_replay

SPLITS = ("train", "val", "test")
SCORE_TOLERANCE, METRIC_TOLERANCE = 1e-5, 1e-4
_GENERIC_DATA_MODULES: dict[str, type[DataModule]] = {
    data_class.__name__: data_class for data_class in (CTRDataModule, RetrievalDataModule)
}


def train(
    name: str,
    data: PathOrURL,
    output: PathOrURL | None = None,
    namespace: str | None = None,
    private: bool | None = None,
    token: str | None = None,
) -> Location:
    """Train and test an entry, and save it with its recipe and replay rows. A retriever has no histories.

    Args:
        name: An entry of the zoo.
        data: The directory of the dataset's original files.
        output: A local path or URL; by default `runs/<name>`. Saving to the entry's own directory bundles the
            weights with the zoo.
        namespace: If given, also publish the result as `namespace/name` and pin the commit.
        private: The repository is private unless this is False.
        token: The Hub access token.

    Returns:
        The output directory.
    """
    recipe_path = catalog.get_entry(name).directory / RECIPE_FILE
    recipe, recipe_text = TrainingRecipe.from_file(recipe_path), recipe_path.read_bytes()
    hub.check_destination(output := output or Path("runs", name))
    datamodule = _create_datamodule(recipe, data)
    if "test" not in (checksums := _compute_data_checksums(datamodule)):
        raise DataError(
            f"{recipe_path} defines no test split, which the model card's metrics require. Add one to the "
            "recipe."
        )

    model = _fit_recipe(recipe, datamodule, checksums, token)
    if view := (encoder := model.require_encoder()).retrieval_view:
        model.encoder = encoder.replace_feature_view(view.drop_label_statistics())
    evaluate_model(model, datamodule, "test")
    model.record["terms"] = {key: text for key in ("license", "credit") if (text := getattr(recipe, key))}
    model.record["training"] = model.record.get("training", {}) | {
        "command": f"lit-ctr zoo train {name} --data DIR",
        "dataset": recipe.dataset,
        "data_sha256": checksums,
        "seed": recipe.seed,
        "hardware": _describe_hardware(create_trainer(devices=1).strategy.root_device),
        "software": f"torch {torch.__version__}, lightning {L.__version__}",
    }
    replay = serialize_json(create_replay(model, datamodule, recipe.seed))
    directory = hub.save_model(to_saved_model(model), output, {RECIPE_FILE: recipe_text, REPLAY_FILE: replay})
    if is_same_file(directory, recipe_path.parent):  # A bundled entry loads by name.
        card_path = recipe_path.with_name(CARD_FILE)
        card_path.write_bytes(model_card.set_usage_source(card_path.read_bytes(), name))
    if namespace is not None:
        publish_entry(name, directory, namespace, private, token)
    return directory


def verify(names: EntryNames = None, data: PathOrURL | None = None, token: str | None = None) -> pl.DataFrame:
    """Check checksums and replay each model's stored rows. Any mismatch raises `ModelFolderError`.

    Args:
        names: Entries, or the locations of models saved by `train`. By default, all entries with weights.
        data: The directory of the dataset's original files. If given, the test metrics are recomputed too.
        token: The Hub access token.

    Returns:
        One row per model, with the results of the `replay` and `metrics` checks.
    """
    return pl.DataFrame(
        [_verify_model(name, data, token) for name in select_names(names, hub.list_pretrained())]
    )


def _verify_model(name: str, data: PathOrURL | None, token: str | None) -> dict[str, str | float]:
    entry = catalog.read_entries().get(name)
    manifest = read_manifest(
        entry.resolve_weights(token=token) if entry else hub.resolve_directory(name, token=token)
    )
    if REPLAY_FILE not in manifest.checksums:
        raise ModelFolderError(f"{name} has no {REPLAY_FILE} to verify: only `lit-ctr zoo train` writes one.")
    model = from_pretrained(manifest.directory)
    with manifest.open_local_path(RECIPE_FILE) as recipe_path:
        recipe = TrainingRecipe.from_file(recipe_path)
    max_error = compute_replay_error(model, json.loads(manifest.read_file(REPLAY_FILE)))
    if not max_error <= SCORE_TOLERANCE:
        raise ModelFolderError(
            f"{name} does not reproduce its stored predictions: the maximum error is {max_error:.1e}, and "
            f"the tolerance is {SCORE_TOLERANCE:.0e}."
        )
    result: dict[str, str | float] = {"name": str(name), "replay": f"matches to {max_error:.0e}"}
    if data is None:
        return result | {"metrics": "not recomputed (no data provided)"}

    expected_metrics = {
        key: value for key, value in model.record["metrics"].items() if key.startswith("test_")
    }
    _require_same_data(name, model, _compute_data_checksums(datamodule := _create_datamodule(recipe, data)))
    actual_metrics = evaluate_model(model, datamodule, "test")
    for key, value in expected_metrics.items():
        if not abs(actual_metrics.get(key, math.nan) - value) <= METRIC_TOLERANCE:
            raise ModelFolderError(
                f"{name} reports {key} {value:.5f}, but the recomputed value is {actual_metrics.get(key)}."
            )
    listed_metrics = {key: actual_metrics[key] for key in LISTED_METRICS if key in actual_metrics}
    return result | {"metrics": f"{len(expected_metrics)} match", **listed_metrics}


def _fit_recipe(recipe: TrainingRecipe, data: Any, checksums: dict[str, str], token: str | None) -> Any:
    options: dict[str, Any] = {"devices": 1, "precision": "32-true"} | recipe.trainer_options
    if recipe.model is not None:
        model = get_model_class(recipe.model)(**recipe.model_options)
        fit_model(model, data, seed=recipe.seed, **options)
        return model
    original = catalog.get_entry(name := str(recipe.shrink))
    if name in hub.list_pretrained():
        _require_same_data(name, model := from_pretrained(original.resolve_weights(token=token)), checksums)
    else:
        model = _fit_recipe(
            TrainingRecipe.from_file(original.directory / RECIPE_FILE), data, checksums, token
        )
    with isolate_rng():
        torch.manual_seed(recipe.seed)
        return shrink(model, data, **recipe.shrink_options, trainer_options=options).model


def _describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{device.type.upper()}, {processor}, threads: {torch.get_num_threads()}"


def _create_datamodule(recipe: TrainingRecipe, directory: PathOrURL) -> DataModule:
    directory = require_local_path(directory, "data", "the dataset's files are searched in it")
    options: dict[str, Any] = {"seed": recipe.seed, **recipe.data_options}
    if data_class := _GENERIC_DATA_MODULES.get(recipe.data):
        paths = {key: directory / options[key] for key in SPLITS if key in options}
        tables = {key: directory / name for key, name in options.pop("tables", {}).items()}
        return data_class(**options | paths, tables=tables)
    if recipe.data not in datasets.__all__:
        raise ModelFolderError(
            f"The recipe's `data` must be one of {[*_GENERIC_DATA_MODULES, *datasets.__all__]}, not "
            f"{recipe.data!r}."
        )
    return getattr(datasets, recipe.data)(directory, **options)


def _compute_data_checksums(data: DataModule) -> dict[str, str]:
    """Return the SHA-256 of each split and feature table, serialized as CSV to be format-independent."""
    datasets_by_name = {split: rows for split in SPLITS if (rows := getattr(data, split)) is not None}
    datasets_by_name |= {f"{key} table": rows for key, rows in (data.tables or {}).items()}
    digests = {split: hashlib.sha256() for split in datasets_by_name}
    for split, rows in datasets_by_name.items():
        for chunk_index, chunk in enumerate(open_source(rows, data.read_options).chunks()):
            digests[split].update(chunk.frame.write_csv(include_header=chunk_index == 0).encode())
    return {split: digest.hexdigest() for split, digest in digests.items()}


def _require_same_data(name: str, model: Model, checksums: dict[str, str]) -> None:
    expected = model.record.get("training", {}).get("data_sha256", {})
    for split, checksum in checksums.items():
        if checksum != expected.get(split):
            raise DataError(
                f"`data` differs from the dataset that {name} was trained on: the {split} rows have the "
                f"checksum {checksum}, but the model card records {expected.get(split)}. Pass the directory "
                "of the original files."
            )
