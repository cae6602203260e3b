"""Atomic writes of checkpoint files, with or without sharded tables."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lit_ctr.distributed.sharding import UNSHARDED, ShardSpec
from lit_ctr.errors import SettingsError, TrainingError
from lit_ctr.training.sharded_checkpoints import (
    choose_shard_directory,
    get_shard_root,
    load_shards,
    write_shards,
)
from lit_ctr.utils.files import atomic_write
from lit_ctr.utils.locations import Location, check_url_writable, parse_location, require_local_path


class AtomicCheckpointIO(TorchCheckpointIO):
    """Streams a checkpoint to a private temporary file, which replaces the previous one once it is on disk.

    Lightning's writer buffers the whole file and moves it from the system's temporary directory, which
    overwrites the previous checkpoint in place if that is on another file system. Shards are written first,
    to a sibling directory of the checkpoint file.
    """

    def __init__(self, shard_spec: ShardSpec = UNSHARDED) -> None:
        self.shard_spec = shard_spec

    def check_directory(self, directory: str | Path) -> None:
        """Raise before training if `directory` is a URL to which checkpoints cannot be written."""
        if isinstance(url := self._parse_location(directory), str):
            try:
                check_url_writable(f"{url.removesuffix('/')}/")
            except OSError as error:
                raise TrainingError(
                    f"Cannot write checkpoints to {url}: {error}. Set the checkpoint `dirpath` to a writable "
                    "location."
                ) from error

    def _parse_location(self, path: str | Path) -> Location:
        if self.shard_spec.world_size > 1:
            return require_local_path(path, "The checkpoint path", "shard_tables writes a file per rank")
        return parse_location(path)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        is_sharded, shard_directory = self.shard_spec.world_size > 1, None
        if storage_options is not None:
            raise SettingsError(
                f"storage_options is not supported, but was passed for the checkpoint {path}. Configure the "
                "fsspec backend instead."
            )
        location = self._parse_location(path)
        try:
            if is_sharded:
                shard_directory = choose_shard_directory(location)
                checkpoint = write_shards(checkpoint, shard_directory, self.shard_spec)
            with self.shard_spec.propagate_errors(TrainingError):
                if self.shard_spec.rank == 0:
                    with (
                        atomic_write(location, private=True) as temporary_path,
                        temporary_path.open("wb") as file,
                    ):
                        torch.save(checkpoint, file)
                    _remove_shards(location, keep=shard_directory)
        except (OSError, RuntimeError) as error:
            # After a failed write, torch raises a second error while it closes the archive.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise TrainingError(
                f"Cannot write the checkpoint {path}: {cause}. Earlier checkpoints are intact. Check the "
                "free space and permissions of the directory, then resume from the latest checkpoint."
            ) from error

    def load_checkpoint(
        self,
        path: str | Path,
        map_location: Callable[..., Any] | None = lambda storage, _: storage,
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        """Load with `weights_only`, even from a URL, unless the caller passes `weights_only=False`."""
        checkpoint = super().load_checkpoint(
            location := parse_location(path), map_location, weights_only is not False
        )
        return load_shards(checkpoint, location, self.shard_spec)

    def remove_checkpoint(self, path: str | Path) -> None:
        super().remove_checkpoint(location := parse_location(path))
        _remove_shards(location)  # After the file, so that a link cannot resolve to another checkpoint.


def _remove_shards(path: Location, keep: Path | None = None) -> None:
    if isinstance(path, str):  # Sharded checkpoints are never written to a URL.
        return
    root = get_shard_root(path)
    for directory in set(root.iterdir()) - {keep} if keep else [root]:
        shutil.rmtree(directory, ignore_errors=True)
