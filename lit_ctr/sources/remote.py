"""URLs such as `s3://bucket/logs/*.parquet`, downloaded through fsspec."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from lit_ctr.errors import DataError
from lit_ctr.sources.file import wrap_read_errors
from lit_ctr.utils.locations import open_filesystem


def download_location(url: str, directory: Path, table_markers: Sequence[str]) -> Path:
    """Download the file, directory or glob at `url` into `directory`, preserving the remote paths.

    Args:
        url: An fsspec URL. It must not be chained or use HTTP, which has no directory listings.
        directory: The local directory that mirrors the root of the remote file system.
        table_markers: Glob patterns that identify the root of a table whose files must not be read directly.

    Returns:
        The local path or glob that corresponds to `url`.

    Raises:
        DataError: `url` is not supported, matches no file, is inside a table or cannot be downloaded.
    """
    if "::" in url or url.lower().startswith(("http:", "https:")):
        raise DataError(f"{url}: HTTP and chained URLs are not supported. Download the file first.")
    with wrap_read_errors("a remote location", url), open_filesystem(url) as (filesystem, pattern):
        filesystem.invalidate_cache()  # fsspec reuses instances and their cached listings.
        matches = [pattern] if filesystem.exists(pattern) else filesystem.glob(pattern)
        remote_paths = sorted({path for match in matches for path in filesystem.find(match)})
        if not (remote_paths := [path for path in remote_paths if not path.endswith("/")]):
            raise DataError(f"{url}: no such file. Pass the URL of an existing file, directory or glob.")
        for parent in {parent for match in matches for parent in PurePosixPath(match).parents[:-1]}:
            if any(filesystem.glob(f"{parent}/{table_marker}") for table_marker in table_markers):
                raise DataError(
                    f"{url} is inside the table {parent}, whose files also contain its deleted rows. "
                    "Pass the root directory of a Delta table, or a polars scan of the table."
                )
        for remote_path in remote_paths:
            local_path = _get_local_path(remote_path, directory)
            local_path.parent.mkdir(parents=True, exist_ok=True)
            filesystem.get_file(remote_path, str(local_path))
    return _get_local_path(pattern, directory)


def _get_local_path(remote_path: str, directory: Path) -> Path:
    if ".." in (parts := remote_path.split("/")):
        raise DataError(f"The remote path {remote_path!r} contains '..'. Pass a normalized URL.")
    return directory.joinpath(*parts)
