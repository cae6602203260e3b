"""Locating, reading and joining the original files of a benchmark dataset."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from lit_ctr.errors import DataError
from lit_ctr.sources import ReadOptions, Source, TableReader, open_source
from lit_ctr.sources.columnar import PolarsTable
from lit_ctr.sources.source import rechunk_frames


class DatasetFiles(NamedTuple):
    """The directory into which a dataset's archive was extracted, and the archive's download URL."""

    directory: str | Path
    download_url: str

    def find_file(self, *file_names: str) -> Path:
        """Return the first of `file_names` in `directory` or `directory/data`, with or without `.gz`."""
        for name in file_names:
            for relative_path in (name, f"{name}.gz", f"data/{name}", f"data/{name}.gz"):
                if (path := Path(self.directory, relative_path).expanduser()).is_file():
                    return path
        raise DataError(
            f"The dataset directory `folder={str(self.directory)!r}` contains neither {file_names[0]} nor "
            f"{file_names[0]}.gz. Download the dataset from {self.download_url}."
        )

    def open_file(self, *file_names: str, **read_options: Any) -> Source:
        return open_source(self.find_file(*file_names), ReadOptions(**read_options))


@dataclass
class DerivedReader(TableReader):
    """A reader whose rows are computed from other sources on each iteration.

    Args:
        name: The name for messages and for the fingerprint.
        columns: The names of the output columns.
        inputs: The sources that the rows are computed from.
        generate_frames: Maps the requested column names to frames that include those columns.
    """

    name: str
    columns: Sequence[str]
    inputs: Sequence[Source]
    generate_frames: Callable[[list[str]], Iterable[pl.DataFrame]]
    comma_may_be_decimal = False

    def __post_init__(self) -> None:
        self.paths = tuple(path for source in self.inputs for path in source.paths)

    def read_header(self) -> Sequence[str]:
        return self.columns

    def iter_frames(self, columns: dict[int, str], chunk_size: int) -> Iterator[pl.DataFrame]:
        aliases = {self.columns[index]: alias for index, alias in columns.items()}
        frames = self.generate_frames(list(aliases))
        return rechunk_frames((frame.select(list(aliases)).rename(aliases) for frame in frames), chunk_size)

    def compute_fingerprint(self) -> str:
        return " ".join([self.name, *self.columns, *(source.compute_fingerprint() for source in self.inputs)])


def create_text_source(name: str, frame: pl.DataFrame) -> Source:
    """Return an in-memory source of `frame` as strings, so that it is parsed like its CSV export."""
    table = PolarsTable(frame.cast(pl.String), name)
    table.comma_may_be_decimal = False
    return Source([table])


def stream_frames(
    source: Source, columns: Sequence[str], integer_columns: Sequence[str] = ()
) -> Iterator[pl.DataFrame]:
    """Yield `columns` of `source` in chunks, with `integer_columns` cast to Int64.

    Raises:
        DataError: If a value of `integer_columns` is missing or invalid. A filter would drop its row.
    """
    for chunk in source.chunks(columns):
        integers = [chunk.frame[column].cast(pl.Int64, strict=False) for column in integer_columns]
        for series in filter(pl.Series.has_nulls, integers):
            value = chunk.frame[series.name].filter(series.is_null())[0] or ""
            raise DataError(
                f"{source.name}, column {series.name!r}: {value!r} is not an integer. "
                "Download the file again."
            )
        yield chunk.frame.with_columns(integers)


def read_frame(source: Source, columns: Sequence[str], integer_columns: Sequence[str] = ()) -> pl.DataFrame:
    """Return the concatenated result of `stream_frames`."""
    if not (frames := list(stream_frames(source, columns, integer_columns))):
        raise DataError(f"{source.name} has no rows. Download the file again.")
    return pl.concat(frames)


def read_feature_table(
    source: Source, columns: Sequence[str], integer_columns: Sequence[str] = ()
) -> pl.DataFrame:
    """Read a feature table whose unique key is `columns[0]`."""
    table = read_frame(source, columns, integer_columns)
    keys = table.to_series()
    for key in keys.filter(keys.is_duplicated()):
        raise DataError(
            f"{source.name}, column {columns[0]!r}: {key!r} is a duplicate key. Download the file again."
        )
    return table


def join_feature_tables(events: pl.DataFrame, *tables: pl.DataFrame) -> pl.DataFrame:
    """Left-join each of `tables` to `events` on the table's first column, preserving the row order."""
    for table in tables:
        events = events.join(table, on=table.columns[0], how="left", maintain_order="left")
    return events
