"""Resolve a model's name to a local directory, a URL, a zoo entry or a Hub repository.

A zoo entry is a directory with a recipe. Its weights are bundled with the recipe, pinned to a Hub commit in
`published.json`, or absent.
"""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lit_ctr.errors import ModelFolderError, SettingsError
from lit_ctr.hub.client import download_model
from lit_ctr.hub.manifest import CONFIG_FILE, MODEL_FORMAT, read_directory
from lit_ctr.hub.saved_model import RECIPE_FILE, SavedModel
from lit_ctr.hub.writer import HUB_SCHEME
from lit_ctr.utils.locations import Location, PathOrURL, join_location, parse_location, require_local_path

PINS_FILE = "published.json"
_NAME_PATTERN = r"\w[\w.-]*"


def load_model(name: PathOrURL, **options: Any) -> SavedModel:
    """Load the model `name` from a local directory, a URL, the zoo or the Hub.

    `options` are passed as keyword arguments to `resolve_directory`.
    """
    return read_directory(resolve_directory(name, **options), MODEL_FORMAT, SavedModel.from_manifest)


def resolve_directory(
    name: PathOrURL, *, revision: str | None = None, subfolder: str | None = None, **download_options: Any
) -> Location:
    """Return the location of a model's files. A Hub repository is downloaded into the client's cache.

    Args:
        name: A local path, an fsspec URL, a zoo name or a Hub id. A string `owner/name` is a Hub id only if
            no local directory `owner` exists, so that a mistyped path never loads a third party's model.
            `hf://owner/name` is always a Hub id.
        revision: A branch, tag or commit of a Hub repository.
        subfolder: The model's relative path within the repository or directory.
        download_options: `token`, `cache_dir` and `local_files_only`, as in `huggingface_hub`.
    """
    location = parse_location(name)
    if isinstance(location, Path):
        name_text = name if isinstance(name, str) else ""
        matches_hub_id = re.fullmatch(f"{_NAME_PATTERN}/{_NAME_PATTERN}", name_text)
        if matches_hub_id and not os.path.lexists(location.parent):
            return download_model(name_text, revision, subfolder, **download_options)
        if re.fullmatch(_NAME_PATTERN, name_text) and not location.exists():
            if name_text not in read_entries():
                raise ModelFolderError(
                    f"{name!r} is not a directory, a Hub id (owner/name) or a pretrained model. "
                    f"Pretrained: {', '.join(list_pretrained()) or 'none'}."
                )
            location = get_entry(name_text).resolve_weights(**download_options)
        if location.is_file():
            raise ModelFolderError(
                f"{location} is a file, not a directory. Pass a model directory, or load a checkpoint with "
                "`load_from_checkpoint`."
            )
        if not location.exists():
            hint = f" For the Hub repository, write {HUB_SCHEME}{name}." if matches_hub_id else ""
            raise ModelFolderError(f"Cannot load the model: there is no directory {location}.{hint}")
    elif location.startswith(HUB_SCHEME):
        return download_model(location.removeprefix(HUB_SCHEME), revision, subfolder, **download_options)
    if revision:
        raise SettingsError(
            f"revision={revision!r} requires a Hub id (owner/name), but `name` is {name}. Omit `revision`."
        )
    return join_location(location, subfolder or "")


@dataclass(frozen=True)
class ZooEntry:
    """One model of the zoo.

    Attributes:
        directory: Contains the recipe, and the weights if they are bundled.
        repository: The Hub repository to which the entry was published.
        commit: The pinned commit of that repository.
        metrics: The test metrics of that commit, so that listing the zoo downloads nothing.
    """

    directory: Path
    repository: str | None = None
    commit: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def is_bundled(self) -> bool:
        return (self.directory / CONFIG_FILE).is_file()

    def resolve_weights(self, **download_options: Any) -> Path:
        """Return the directory of the bundled model, or else download the pinned commit."""
        if self.is_bundled:
            return self.directory
        if self.repository is None:
            name = self.directory.name
            raise ModelFolderError(
                f"{name} is a recipe with no weights. Train it with `lit-ctr zoo train {name} --data DIR`."
            )
        return download_model(self.repository, self.commit, None, **download_options)


def get_zoo_directory() -> Path:
    """Return `LIT_CTR_ZOO` if it is set, or else the zoo of the installed wheel or of the checkout."""
    if custom_directory := os.environ.get("LIT_CTR_ZOO"):
        return require_local_path(custom_directory, "LIT_CTR_ZOO", "zoo entries are listed and edited in it")
    package_directory = Path(__file__).parents[1]
    installed_zoo = package_directory / "_zoo"
    return installed_zoo if installed_zoo.is_dir() else package_directory.parent / "zoo"


def read_entries() -> dict[str, ZooEntry]:
    """Return the zoo's entries by name."""
    pins_path = get_zoo_directory() / PINS_FILE
    directories = [path.parent for path in sorted(get_zoo_directory().glob(f"*/{RECIPE_FILE}"))]
    try:
        pins = json.loads(pins_path.read_bytes()) if pins_path.exists() else {}
        return {
            directory.name: ZooEntry(directory, **pins.get(directory.name, {})) for directory in directories
        }
    except (AttributeError, TypeError, ValueError) as error:
        raise ModelFolderError(
            f"{pins_path} is corrupt: {error}. Restore the file, or delete it and publish the entries again."
        ) from error


def get_entry(name: str) -> ZooEntry:
    if name not in (entries := read_entries()):
        raise ModelFolderError(f"The zoo has no entry {name!r}. Entries: {', '.join(entries) or 'none'}.")
    return entries[name]


def list_pretrained() -> list[str]:
    """Return the zoo names that `from_pretrained` can load."""
    return [name for name, entry in read_entries().items() if entry.is_bundled or entry.repository]
