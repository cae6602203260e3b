"""Expands the files of `configs/leaderboard/` into one `lit-ctr fit` config per row of the leaderboard."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
import yaml

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"
RECIPE_DIRECTORY = CONFIG_DIRECTORY / "leaderboard"

_PAPER_DATASET_OPTIONS = ("folder", "split", "val_fraction", "scenario")
"""The data options of `configs/paper/` that describe the paper's own files, which a task replaces."""


@dataclass(frozen=True)
class Entry:
    """One row of the leaderboard.

    Attributes:
        dataset: The name of the task directory.
        recipe: The name of the recipe in the dataset's file.
        model: The name of the model class.
        options: The arguments of the `model`, the `data` and the `trainer`, without any path.
    """

    dataset: str
    recipe: str
    model: str
    options: dict[str, dict[str, Any]]

    @property
    def name(self) -> str:
        return f"{self.dataset}/{self.recipe}/{self.model}"

    @property
    def options_hash(self) -> str:
        """A hash of `options`. A result that was stored with another hash is outdated."""
        return xxhash.xxh32_hexdigest(json.dumps(self.options, sort_keys=True).encode())


def load_entries(recipe_directory: Path = RECIPE_DIRECTORY) -> list[Entry]:
    """Return the entries of every `<dataset>.yaml` in `recipe_directory`, in the order of each file."""
    return [entry for path in sorted(recipe_directory.glob("*.yaml")) for entry in _expand_recipes(path)]


def _expand_recipes(path: Path) -> Iterator[Entry]:
    """Yield a dataset's entries. In rising precedence: a model's config, the file, a recipe, a model."""
    dataset_section = _read_yaml(path)
    for recipe, recipe_section in dataset_section["recipes"].items():
        for model, model_section in recipe_section["models"].items():
            options = _read_fit_config(
                CONFIG_DIRECTORY / model_section.get("config", f"{model.lower()}.yaml")
            )
            for section in (dataset_section, recipe_section, model_section):
                options = {name: values | section.get(name, {}) for name, values in options.items()}
            yield Entry(path.stem, recipe, model, options)


def _read_fit_config(path: Path) -> dict[str, dict[str, Any]]:
    """Return the `model`, `data` and `trainer` arguments of a config of `lit-ctr fit`."""
    config = _read_yaml(path)
    data_options = config.get("data", {}).get("init_args", {})
    return {
        "model": config["model"].get("init_args", {}),
        "data": {name: value for name, value in data_options.items() if name not in _PAPER_DATASET_OPTIONS},
        "trainer": config.get("trainer", {}),
    }


def _read_yaml(path: Path) -> dict[str, Any]:
    return yaml.safe_load(path.read_text(encoding="utf-8"))
