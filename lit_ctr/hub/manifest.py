"""Read a model directory: `config.json`, and the files whose checksums it lists. See docs/folder-format.md.

Readers take no lock. They check `COMMIT_DIRECTORY` first, and retry if a concurrent save interferes.
"""

import hashlib
import json
import math
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lit_ctr.errors import ModelFolderError
from lit_ctr.hub import object_store
from lit_ctr.utils.files import StagingDirectory
from lit_ctr.utils.locations import Location, PathOrURL, join_location, parse_location

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
GRAPH_FILE = "model.onnx"
QUERY_GRAPH_FILE = "query.onnx"
"""The query tower of an exported retriever, whose `GRAPH_FILE` is the item tower."""
ENCODER_PREFIX = "encoder/"
CARD_FILE = "README.md"
"""The model card. It has no checksum, because users edit it."""
SAVE_ID_FILE = "checkpoint_origin.txt"
"""The encoder file that marks a checkpoint, which differs from its save only by stored updates."""
COMMIT_DIRECTORY = ".lit_ctr-saved"
"""Contains the files of a committed save until they are moved to their final paths."""

FORMAT_VERSION = 3
"""The version of model directories, exports and checkpoints."""
MODEL_FORMAT = "lit_ctr.model"
EXPORT_FORMAT = "lit_ctr.onnx"
SAFE_RELATIVE_PATH = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")
_FORMAT_DESCRIPTIONS = {
    MODEL_FORMAT: "a saved model, which from_pretrained loads",
    EXPORT_FORMAT: "an ONNX export, which Scorer loads",
}
_CONFIG_TYPES = {
    "format": str,
    "format_version": int,
    "library_version": str,
    "files": dict,
    "architecture": str,
    "hyperparameters": dict,
    "record": dict,
}


@dataclass
class ModelDescription:
    """The part of `config.json` that describes the model.

    Attributes:
        architecture: The name of the model's class in the registry.
        hyperparameters: The constructor's arguments.
        record: Metadata for the model card, under the optional keys `metrics`, `evaluation`, `data`,
            `training` and `terms`. It does not affect predictions.
    """

    architecture: str
    hyperparameters: dict[str, Any]
    record: dict[str, Any]

    def __post_init__(self) -> None:
        self.record = _drop_non_finite(self.record)


@dataclass(frozen=True)
class DirectoryManifest:
    """A parsed `config.json`. Its methods read the directory's files and verify their checksums.

    Attributes:
        directory: The local path or URL of the model.
        format: `MODEL_FORMAT` or `EXPORT_FORMAT`.
        description: The architecture, hyperparameters and metadata.
        checksums: The SHA-256 of each file, by relative path.
        config_bytes: The content of `config.json`, which identifies the save.
    """

    directory: Location
    format: str
    description: ModelDescription
    checksums: dict[str, str]
    config_bytes: bytes = field(repr=False)

    @property
    def network_checksums(self) -> dict[str, str]:
        """The checksums of the files outside `ENCODER_PREFIX`, which a checkpoint does not rewrite."""
        return {
            name: checksum for name, checksum in self.checksums.items() if not name.startswith(ENCODER_PREFIX)
        }

    @property
    def model_version(self) -> str:
        """A short hash of the weights and the description. Checkpoints and copies of a model share it."""
        content = json.dumps([self.network_checksums, vars(self.description)], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:12]

    def read_save_id(self, save_id_file: str = SAVE_ID_FILE) -> str:
        """Return the checksum of `config_bytes`, or for a checkpoint, the id of the save that it updates."""
        if (name := ENCODER_PREFIX + save_id_file) in self.checksums:
            return self.read_file(name).decode()
        return hashlib.sha256(self.config_bytes).hexdigest()

    def read_file(self, name: str) -> bytes:
        content = _read_bytes(self.directory, name)
        self._verify_checksum(name, None if content is None else hashlib.sha256(content).hexdigest())
        return content or b""

    def copy_file(self, name: str, destination_directory: Path) -> Path:
        """Copy a file into a local directory without holding it in memory, and verify the copy."""
        destination = destination_directory / name
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            if isinstance(self.directory, str):
                copy = object_store.download_file(self.directory, name, destination)
            else:
                copy = _access_file(self.directory, name, lambda path: shutil.copyfile(path, destination))
        except OSError as error:
            source = join_location(self.directory, name)
            raise ModelFolderError(f"Cannot copy {source} to {destination}: {error}") from error
        self._verify_checksum(name, compute_checksum(copy) if copy else None)
        return destination

    @contextmanager
    def open_local_path(self, name: str) -> Iterator[Path]:
        """Yield the verified local path of a file, for a library that opens it within `read_directory`."""
        if isinstance(self.directory, str):
            with StagingDirectory() as download_directory:
                yield self.copy_file(name, download_directory)
            return
        with _translate_read_errors(self.directory, name):
            result = _access_file(self.directory, name, lambda path: (path, compute_checksum(path)))
        path, checksum = result or (self.directory / name, None)
        self._verify_checksum(name, checksum)
        yield path

    def read_encoder_files(self) -> dict[str, bytes]:
        """Return the encoder's file contents by name, as required by `Encoder.from_files`."""
        if not (names := [name for name in self.checksums if name.startswith(ENCODER_PREFIX)]):
            raise ModelFolderError(
                f"{self.directory} is incomplete: {ENCODER_PREFIX} is missing. Copy or download the model "
                "again."
            )
        return {name.removeprefix(ENCODER_PREFIX): self.read_file(name) for name in names}

    def read_card(self) -> bytes:
        """Return the model card, which is empty if the directory has none."""
        return _read_bytes(self.directory, CARD_FILE) or b""

    def is_current(self) -> bool:
        """Return whether the directory still contains the save that this manifest describes."""
        return read_manifest(self.directory, None).config_bytes == self.config_bytes

    def _verify_checksum(self, name: str, actual_checksum: str | None) -> None:
        if actual_checksum is None or name not in self.checksums:
            raise ModelFolderError(
                f"{self.directory} is incomplete: {name} is missing. Copy or download the model again."
            )
        if actual_checksum != self.checksums[name]:
            raise ModelFolderError(
                f"{join_location(self.directory, name)} is corrupt: its SHA-256 checksum does not match "
                f"{CONFIG_FILE}. Copy or download the model again. In a git clone, run `git lfs pull`."
            )


def read_directory[T](
    directory: PathOrURL, expected_format: str | None, load: Callable[[DirectoryManifest], T]
) -> T:
    """Return `load(manifest)`, with all files from one save. It is retried after a concurrent save.

    Args:
        directory: A local path or an fsspec URL.
        expected_format: `MODEL_FORMAT`, `EXPORT_FORMAT`, or None to accept either.
        load: Reads the files through the manifest.
    """
    directory = parse_location(directory)
    while True:
        initial_state = _get_save_state(directory)
        try:
            result = load(read_manifest(directory, expected_format))
        except Exception:
            if _get_save_state(directory) == initial_state:
                raise
        else:
            if _get_save_state(directory) == initial_state:
                return result


def read_manifest(directory: PathOrURL, expected_format: str | None = MODEL_FORMAT) -> DirectoryManifest:
    """Parse and validate `config.json` at a local path or URL. `expected_format=None` accepts any format."""
    directory = parse_location(directory)
    config_path = join_location(directory, CONFIG_FILE)
    if isinstance(directory, Path) and not directory.is_dir():
        raise ModelFolderError(f"Cannot load the model: there is no directory {directory}. Check the path.")
    if (config_bytes := _read_bytes(directory, CONFIG_FILE)) is None:
        raise ModelFolderError(
            f"{directory} contains no lit_ctr model: {CONFIG_FILE} is missing. Pass a directory that was "
            "written by `save_pretrained` or `export`."
        )
    try:
        config = json.loads(config_bytes)
    except ValueError as error:
        raise ModelFolderError(f"{config_path} is corrupt: it is not valid JSON ({error}).") from error

    if not isinstance(config, dict) or config.get("format") not in (MODEL_FORMAT, EXPORT_FORMAT):
        raise ModelFolderError(
            f"{config_path} was not written by lit_ctr: its `format` key must be {MODEL_FORMAT!r} or "
            f"{EXPORT_FORMAT!r}."
        )
    if expected_format not in (None, config["format"]):
        raise ModelFolderError(f"{directory} contains {_FORMAT_DESCRIPTIONS[config['format']]}.")
    if isinstance(version := config.get("format_version"), int) and version > FORMAT_VERSION:
        raise ModelFolderError(
            f"{directory} has format version {version}, but this release reads versions up to "
            f"{FORMAT_VERSION}. Upgrade lit-ctr."
        )
    invalid_keys = [
        key for key in _CONFIG_TYPES | config if not isinstance(config.get(key), _CONFIG_TYPES.get(key, ()))
    ]
    if invalid_keys or config["format_version"] < 1:
        key = invalid_keys[0] if invalid_keys else "format_version"
        raise ModelFolderError(
            f"{config_path} is corrupt: the key {key!r} is missing, unknown or invalid. Copy or download the "
            "model again."
        )
    if unsafe_names := [name for name in config["files"] if not SAFE_RELATIVE_PATH.fullmatch(name)]:
        raise ModelFolderError(
            f"{config_path} is corrupt: {unsafe_names[0]!r} is not a file within the directory. Copy or "
            "download the model again."
        )
    record = migrate_v1_record(config["record"]) if version == 1 else config["record"]
    description = ModelDescription(config["architecture"], config["hyperparameters"], record)
    return DirectoryManifest(directory, config["format"], description, config["files"], config_bytes)


def migrate_v1_record(record: dict[str, Any]) -> dict[str, Any]:
    """Add the training row count, which format version 1 did not store."""
    with suppress(KeyError, TypeError):
        training = record["training"]
        sample_count = training["steps"] * record["data"]["batch_size"] * training["processes"]
        return record | {"training": training | {"rows": sample_count // max(training["epochs"], 1)}}
    return record


def serialize_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode()


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def list_files(directory: Path) -> set[str]:
    """Return the relative POSIX path of every file under `directory`."""
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}


def _read_bytes(directory: Location, name: str) -> bytes | None:
    with _translate_read_errors(directory, name):
        if isinstance(directory, str):
            return object_store.read_file(directory, name)
        return _access_file(directory, name, Path.read_bytes)


def _access_file[T](directory: Path, name: str, access: Callable[[Path], T]) -> T | None:
    """Call `access` on the file `name`, first in `COMMIT_DIRECTORY` and then at its final path.

    A save moves files only in that direction, so this lookup order finds a file that is moved concurrently.
    """
    for path in (directory / COMMIT_DIRECTORY / name, directory / name):
        with suppress(FileNotFoundError, NotADirectoryError):
            return access(path)
    return None


@contextmanager
def _translate_read_errors(directory: Location, name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"Cannot read {join_location(directory, name)}: {error.strerror or error}."
        if isinstance(directory, Path):
            message += " A saved model is readable by its owner only, until the owner changes its mode."
        raise ModelFolderError(message) from error


def _get_save_state(directory: Location) -> object:
    """Return a fingerprint of `directory` that changes with every step of a concurrent save."""
    with _translate_read_errors(directory, CONFIG_FILE):
        if isinstance(directory, str):
            return object_store.get_pending_upload(directory), object_store.read_file(directory, CONFIG_FILE)
        # The config is identified on both sides of the listing, because a save can commit in between.
        config_id = _get_config_id(directory)
        return config_id, list_files(directory / COMMIT_DIRECTORY), _get_config_id(directory)


def _get_config_id(directory: Path) -> tuple[int, int, int] | None:
    """Return the inode, modification time and size of the newest `CONFIG_FILE`, or None if it is missing."""
    config_stat = _access_file(directory, CONFIG_FILE, Path.stat)
    return config_stat and (config_stat.st_ino, config_stat.st_mtime_ns, config_stat.st_size)


def _drop_non_finite(record: Mapping[str, Any]) -> dict[str, Any]:
    """Remove undefined metrics, such as the AUC of a single class. JSON has no NaN."""
    return {
        key: _drop_non_finite(value) if isinstance(value, Mapping) else value
        for key, value in record.items()
        if not isinstance(value, float) or math.isfinite(value)
    }
