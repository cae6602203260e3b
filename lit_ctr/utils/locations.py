"""Distinguish local paths from fsspec URLs.

Every output path and model location is parsed by `parse_location` or `require_local_path`, so that a URL
never becomes a local directory such as `s3:`.
"""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lit_ctr.errors import LitCTRError, SettingsError

type PathOrURL = str | os.PathLike[str]
"""An unparsed local path or URL."""
type Location = Path | str
"""A parsed location: a `Path` is local, and a `str` is a URL."""

_SCHEME = r"[A-Za-z][\w+.-]+"  # At least two characters, since `C:` is a Windows drive.
_URL_PREFIX = re.compile(rf"({_SCHEME}::)*{_SCHEME}:(/|$)")
_COLLAPSED_SEPARATOR = re.compile(rf"((?:^|::){_SCHEME}:)(?:/(?!/)|$)")
_READ_ONLY_SCHEMES = ("http://", "https://")


def parse_location(location: PathOrURL) -> Location:
    """Return a local path as a `Path` with `~` expanded, and a URL as a `str`.

    `Path("s3://bucket/key")` collapses the double slash, which is restored here. A `file://` URL is local.

    Raises:
        SettingsError: If a component of a local path is a URL scheme, as after `Path(url).absolute()`.
    """
    text = location.as_posix() if isinstance(location, Path) else os.fspath(location)
    if text.startswith("file:/"):
        try:
            return Path.from_uri(text)
        except ValueError as error:
            raise SettingsError(
                f"{text} is not a valid file URL: {error}. Use the form file:///absolute/path."
            ) from error
    if _URL_PREFIX.match(text):
        return _COLLAPSED_SEPARATOR.sub(r"\1//", text)
    path = Path(text).expanduser()
    for ancestor in (path, *path.parents):
        if re.fullmatch(f"{_SCHEME}:", ancestor.name) and not os.path.lexists(ancestor):
            raise SettingsError(
                f"The local path {path} contains the URL scheme {ancestor.name!r}. Pass the URL as a "
                "string, without converting it to an absolute path or appending it to a directory."
            )
    return path


def require_local_path(location: PathOrURL, parameter: str, reason: str) -> Path:
    """Parse the value of `parameter`, and raise a `SettingsError` that states `reason` if it is a URL."""
    if isinstance(path := parse_location(location), str):
        raise SettingsError(
            f"{parameter} is the URL {path!r}, but it must be a local or mounted directory, because {reason}."
        )
    return path


def join_location(location: Location, name: str) -> Location:
    """Append the relative POSIX path `name`, which may be empty, to the local path or URL `location`."""
    if isinstance(location, Path):
        return location / name
    return f"{location.removesuffix('/')}/{name}" if name else location


def is_same_file(first: PathOrURL, second: PathOrURL) -> bool:
    """Return whether `first` and `second` are the same URL, or the same existing local file."""
    first, second = parse_location(first), parse_location(second)
    if isinstance(first, Path) and isinstance(second, Path):
        return first.exists() and second.exists() and first.samefile(second)
    return first == second


@contextmanager
def open_filesystem(url: str) -> Iterator[tuple[Any, str]]:
    """Yield the fsspec filesystem of `url` and the path within it.

    Raises:
        SettingsError: If the protocol is unknown, or its backend is not installed.
        OSError: For any failure in the block. Backends have no common exception class.
    """
    from fsspec import url_to_fs

    try:
        try:
            filesystem, path = url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise SettingsError(f"Cannot open the URL {url}: {error}") from error
        yield filesystem, path
    except LitCTRError, OSError:
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error


def check_url_writable(url: str) -> None:
    """Write and delete an empty object next to `url`, or within it if it ends with a slash.

    Object stores have no permission query, so this probe detects missing credentials before a long-running
    job starts.
    """
    if url.startswith(_READ_ONLY_SCHEMES):
        raise SettingsError(f"Cannot write to {url}: HTTP is read-only. Use a local path or an object store.")
    with open_filesystem(url) as (filesystem, path):
        directory = path.rstrip("/") if url.endswith("/") else path.rpartition("/")[0]
        probe_path = f"{directory}/.lit_ctr-probe-{secrets.token_hex(6)}"
        filesystem.makedirs(directory, exist_ok=True)
        filesystem.pipe_file(probe_path, b"")
        with suppress(PermissionError):  # A bucket can allow writes and deny deletes.
            filesystem.rm_file(probe_path)
