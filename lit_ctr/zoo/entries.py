"""Read the recipes of zoo entries, list the entries, and publish them to the Hub, without torch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import polars as pl
import yaml

from lit_ctr.errors import ModelFolderError
from lit_ctr.hub import catalog, push_directory, read_manifest, serialize_json
from lit_ctr.hub.saved_model import RECIPE_FILE
from lit_ctr.utils.files import atomic_write
from lit_ctr.utils.locations import Location

type EntryNames = str | Sequence[str] | None

LISTED_METRICS = ("test_auc", "test_logloss", "test_hit_rate_at_10")
_NO_WEIGHTS = "none (recipe only)"


@dataclass(frozen=True)
class TrainingRecipe:
    """The training configuration in an entry's `recipe.yaml`. It can reference only lit_ctr classes."""

    description: str
    dataset: str
    data: str
    data_options: dict[str, Any] = field(default_factory=dict)
    model: str | None = None
    model_options: dict[str, Any] = field(default_factory=dict)
    shrink: str | None = None  # The entry to compress, instead of a `model` to train.
    shrink_options: dict[str, Any] = field(default_factory=dict)
    trainer_options: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    license: str | None = None
    credit: str | None = None

    @classmethod
    def from_file(cls, path: Path) -> Self:
        try:
            recipe = cls(**yaml.safe_load(path.read_bytes()))
        except (OSError, TypeError, yaml.YAMLError) as error:
            raise ModelFolderError(f"{path} is not a valid recipe: {error}") from error
        if (recipe.model is None) == (recipe.shrink is None):
            raise ModelFolderError(f"{path} is not a valid recipe: set exactly one of `model` and `shrink`.")
        return recipe


def listing() -> pl.DataFrame:
    """List the zoo's entries.

    Returns:
        One row per entry, those with weights first: `name`, the location of its `weights`, `test_auc` and
        `test_logloss` or a retriever's `test_hit_rate_at_10`, and `description`.
    """
    rows = []
    for name, entry in catalog.read_entries().items():
        if entry.is_bundled:
            weights, metrics = "bundled", _read_test_metrics(entry.directory)
        else:
            weights = f"{entry.repository}@{entry.commit[:8]}" if entry.commit else _NO_WEIGHTS
            metrics = entry.metrics
        description = TrainingRecipe.from_file(entry.directory / RECIPE_FILE).description
        rows.append((name, weights, *map(metrics.get, LISTED_METRICS), description))
    schema = {"name": str, "weights": str, **dict.fromkeys(LISTED_METRICS, float), "description": str}
    return pl.DataFrame(rows, schema, orient="row").sort(pl.col("weights") == _NO_WEIGHTS, "name")


def publish(
    namespace: str, names: EntryNames = None, private: bool | None = None, token: str | None = None
) -> pl.DataFrame:
    """Upload each entry to the Hub as `namespace/name`, and pin its commit in `published.json`.

    Args:
        namespace: A Hub user or organization.
        names: The entries; by default, all that have bundled weights.
        private: The repositories are private unless this is False.
        token: The Hub access token.

    Returns:
        One row per entry: `name`, `repository` and `commit`.
    """
    bundled_names = [name for name, entry in catalog.read_entries().items() if entry.is_bundled]
    directories = {
        name: catalog.get_entry(name).resolve_weights(token=token)
        for name in select_names(names, bundled_names)
    }
    return pl.DataFrame(
        [publish_entry(name, directory, namespace, private, token) for name, directory in directories.items()]
    )


def publish_entry(
    name: str, directory: Location, namespace: str, private: bool | None, token: str | None
) -> dict[str, str]:
    """Upload the model in `directory` as the entry `name`, and return its row of the result of `publish`."""
    repository, pins_path = f"{namespace}/{name}", catalog.get_zoo_directory() / catalog.PINS_FILE
    commit = push_directory(directory, repository, private=private, token=token).oid
    pin = {"repository": repository, "commit": commit}
    try:
        pins = json.loads(pins_path.read_bytes()) if pins_path.exists() else {}
        pins[name] = pin | {"metrics": _read_test_metrics(directory)}
        with atomic_write(pins_path) as temporary_path:
            temporary_path.write_bytes(serialize_json(pins))
    except OSError as error:
        raise ModelFolderError(
            f"{repository} was uploaded as commit {commit}, but not pinned in {pins_path}: {error}"
        ) from error
    return {"name": name, **pin}


def select_names(names: EntryNames, default_names: list[str]) -> list[str]:
    """Return `names` as a list, or `default_names` if it is None. An empty selection raises an error."""
    if names is None:
        names = default_names
    if not (selected_names := [names] if isinstance(names, str) else list(names)):
        raise ModelFolderError(
            "The selection `names` is empty, or there is no model with weights in "
            f"{catalog.get_zoo_directory()}. Pass an entry's name, or train one with `lit-ctr zoo train`."
        )
    return selected_names


def _read_test_metrics(directory: Location) -> dict[str, float]:
    metrics = read_manifest(directory).description.record.get("metrics", {})
    return {name: metrics[name] for name in LISTED_METRICS if name in metrics}
