"""Read and atomically replace a model directory at an fsspec URL.

Object stores have no directory rename. A save uploads its files under a unique prefix, and commits by writing
that prefix to a pointer object. It then copies the files to their final paths and deletes the pointer and the
prefix. Readers look under the pointer's prefix first, so they always find one complete model.
"""

import re
import secrets
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lit_ctr.utils.locations import open_filesystem
from lit_ctr.utils.logging import emit_warning

POINTER_FILE = ".lit_ctr-upload"
_UPLOAD_PREFIX = re.compile(rf"{re.escape(POINTER_FILE)}-[0-9a-f]+")


def read_file(url: str, name: str) -> bytes | None:
    """Return the content of the model's file `name`, or None if it does not exist."""
    return _access_file(url, name, lambda filesystem, path: filesystem.cat_file(path))


def read_superseded_file(url: str, name: str) -> bytes | None:
    """Return the file at the final path of `name` if a pending upload has superseded it, or else None."""
    with open_filesystem(url) as (filesystem, root), suppress(FileNotFoundError):
        if _read_pointer(filesystem, root := root.rstrip("/")):
            return filesystem.cat_file(f"{root}/{name}")
    return None


def download_file(url: str, name: str, destination: Path) -> Path | None:
    """Stream the model's file `name` to `destination` and return that path, or None if it does not exist."""

    def download_to_destination(filesystem: Any, path: str) -> Path:
        filesystem.get_file(path, str(destination))
        return destination

    return _access_file(url, name, download_to_destination)


def file_exists(url: str, name: str) -> bool:
    return _access_file(url, name, lambda filesystem, path: filesystem.info(path)) is not None


def get_pending_upload(url: str) -> str | None:
    """Return the prefix of a committed upload that is not yet copied to its final paths, if there is one."""
    with open_filesystem(url) as (filesystem, root):
        return _read_pointer(filesystem, root.rstrip("/"))


def upload_directory(source: Path, names: Sequence[str], url: str, stale_names: Collection[str]) -> None:
    """Replace the model at `url`.

    Object stores have no locks. Concurrent saves of the same model, as by every DDP rank, are safe.

    Args:
        source: The local directory of the new model.
        names: The relative paths of its files, in the order in which they are copied to their final paths.
        url: The destination.
        stale_names: The files of the previous model to delete.
    """
    with open_filesystem(url) as (filesystem, root):
        root, prefix = root.rstrip("/"), f"{POINTER_FILE}-{secrets.token_hex(6)}"
        try:
            for name in names:
                _create_parent(filesystem, path := f"{root}/{prefix}/{name}")
                filesystem.put_file(str(source / name), path)
            previous_prefix = _read_pointer(filesystem, root)
        except BaseException:
            _remove_upload(filesystem, f"{root}/{prefix}")
            raise
        filesystem.pipe_file(f"{root}/{POINTER_FILE}", prefix.encode())
        try:
            _apply_upload(filesystem, root, prefix, names, stale_names)
        except Exception as error:
            if _read_pointer(filesystem, root) == prefix:  # Otherwise a later save has superseded this one.
                message = f"{url} is saved and loads, but some files remain under {prefix}: {error}"
                emit_warning(message)
                return
        finally:
            if previous_prefix:
                _remove_upload(filesystem, f"{root}/{previous_prefix}")
        _remove_upload(filesystem, f"{root}/{prefix}")


def _apply_upload(
    filesystem: Any, root: str, prefix: str, names: Sequence[str], stale_names: Collection[str]
) -> None:
    for name in stale_names:
        with suppress(FileNotFoundError):
            filesystem.rm_file(f"{root}/{name}")
    for name in names:
        _create_parent(filesystem, path := f"{root}/{name}")
        filesystem.cp_file(f"{root}/{prefix}/{name}", path)
    if _read_pointer(filesystem, root) == prefix:
        filesystem.rm_file(f"{root}/{POINTER_FILE}")


def _access_file[T](url: str, name: str, access: Callable[[Any, str], T]) -> T | None:
    with open_filesystem(url) as (filesystem, root):
        root = root.rstrip("/")
        filesystem.invalidate_cache()  # A cached listing would hide another process's save.
        prefix = _read_pointer(filesystem, root)
        for directory in (f"{root}/{prefix}", root) if prefix else (root,):
            with suppress(FileNotFoundError):
                return access(filesystem, f"{directory}/{name}")
    return None


def _read_pointer(filesystem: Any, root: str) -> str | None:
    try:
        prefix = filesystem.cat_file(f"{root}/{POINTER_FILE}").decode(errors="replace")
    except FileNotFoundError, PermissionError:  # Without list permission, S3 denies access to a missing key.
        return None
    return prefix if _UPLOAD_PREFIX.fullmatch(prefix) else None


def _create_parent(filesystem: Any, path: str) -> None:
    filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)


def _remove_upload(filesystem: Any, directory: str) -> None:
    """Delete an upload that the pointer does not reference. Errors are ignored, as readers never use it."""
    with suppress(Exception):
        for path in filesystem.find(directory):  # `rm` alone would treat `[` in the path as a glob pattern.
            filesystem.rm_file(path)
        filesystem.rm(directory, recursive=True)
