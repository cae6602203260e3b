"""`Source`, which concatenates the rows of its `TableReader`s and yields them as `Chunk`s."""

import copy
import io
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
import xxhash

from lit_ctr.errors import DataError, SettingsError
from lit_ctr.sources.uuids import convert_uuids_to_hex
from lit_ctr.utils.files import StagingDirectory

CHUNK_ROWS = 2**16
MAX_CHUNK_BYTES = 2**27  # A chunk is yielded at this size, even with fewer rows than requested.
READ_BATCH_SIZE = 2**14  # The number of rows that a reader decodes at once.
MAX_COLUMN_COUNT = 10_000
MAX_VALUE_LENGTH = 2**17  # In characters. Equal to the field size limit of Python's `csv` module.


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one file or table."""

    frame: pl.DataFrame
    """The rows. Delimited text has String columns, with null for a missing value. Other dtypes are kept."""
    name: str
    """The name of the file or table in error messages."""
    row_numbers: np.ndarray
    """The 1-based number of each row among the data rows of its file, of shape (row_count,)."""
    comma_may_be_decimal: bool = True
    """Whether a comma may be a decimal separator.

    It is False in a comma-separated file, where a quoted "20,43" is a list of two items.
    """
    uuid_columns: Collection[str] = ()
    """The columns that are stored as Arrow UUIDs, or lists of them. `frame` has their canonical strings."""
    decimal_comma_overrides: Mapping[str, bool] = field(default_factory=dict)
    """The `comma_may_be_decimal` of each column that was joined from another delimited file."""

    def filter(self, mask: np.ndarray | pl.Series) -> Chunk:
        """Return the rows for which `mask`, of shape (row_count,), is true."""
        mask = np.asarray(mask, dtype=bool)
        return replace(self, frame=self.frame.filter(pl.Series(mask)), row_numbers=self.row_numbers[mask])

    def with_hex_uuids(self) -> Chunk:
        """Return the chunk with its `uuid_columns` and binary columns as hexadecimal, without hyphens."""
        frame = convert_uuids_to_hex(self.frame, self.uuid_columns)
        return self if frame is self.frame else replace(self, frame=frame)

    def format_location(self, row_index: int) -> str:
        """Return the file name and row number of `frame[row_index]`, for an error message."""
        return f"{self.name}, row {self.row_numbers[row_index]}"


class TableReader(ABC):
    """Reads one file or one in-memory table."""

    name: str
    paths: tuple[Path, ...] = ()
    partition: Mapping[str, str | None] = {}
    """Hive partition values, from directories such as `day=2024-03-01`. Stored columns override them."""
    model_columns: Sequence[str] = ()
    """The input columns of the model that scores the rows. Empty if the rows are read for training."""
    comma_may_be_decimal = True
    checks_value_length = False
    """Whether `iter_frames` enforces `MAX_VALUE_LENGTH`, so that `Source` can skip the check."""
    temporary_directory: StagingDirectory | None = None
    """The storage of the snapshot, if the reader reads a lazy query, a stream or a remote location."""

    @abstractmethod
    def read_header(self) -> Sequence[str]:
        """Return the unnormalized column names. A column with a blank name is ignored."""

    @abstractmethod
    def iter_frames(self, columns: dict[int, str], chunk_size: int) -> Iterator[pl.DataFrame]:
        """Yield all rows in order.

        Args:
            columns: The output name of each column to read, by index in the header, in output order.
            chunk_size: The maximum number of rows in a frame.
        """

    def get_nested_columns(self) -> Collection[str]:
        """Return the names of the structs and objects that were flattened: `user` for `user.id`."""
        return ()

    def get_categorical_columns(self) -> Collection[str]:
        """Return the names of the columns whose data type declares them categorical."""
        return ()

    def get_uuid_columns(self) -> Collection[str]:
        """Return the names of the columns that are stored as Arrow UUIDs, or lists of them."""
        return ()

    def compute_fingerprint(self) -> str:
        """Return a hash of the header and of all rows in order."""
        header = self.read_header()
        digest = xxhash.xxh3_128(repr(header).encode())
        digest.update(
            "".join(f"categorical {name!r}" for name in sorted(self.get_categorical_columns())).encode()
        )
        digest.update("".join(f"uuid {name!r}" for name in sorted(self.get_uuid_columns())).encode())
        names = header if len(set(header)) == len(header) else map(str, range(len(header)))
        for frame in self.iter_frames(dict(enumerate(names)), CHUNK_ROWS):
            # The oldest IPC format has no string views, whose buffers depend on how the frame was built.
            frame.rechunk().write_ipc_stream(buffer := io.BytesIO(), compat_level=pl.CompatLevel.oldest())
            digest.update(buffer.getbuffer())
        return digest.hexdigest()


class Source:
    """A dataset that can be iterated repeatedly, in a fixed order and with bounded memory.

    Args:
        readers: One reader for each file or table, in reading order.
        name: The name in error messages. By default it is derived from `readers`.
    """

    def __init__(self, readers: Sequence[TableReader], name: str | None = None) -> None:
        self.readers = tuple(readers)
        self.name = name or readers[0].name + (f" and {len(readers) - 1} more" if readers[1:] else "")
        self.paths = tuple(path for reader in readers for path in reader.paths)

    @cached_property
    def columns(self) -> list[str]:
        """The column names, stripped of whitespace, in the case of the first file that has them."""
        columns: list[str] = []
        for reader in self.readers:
            seen_names = set(map(normalize_column_name, columns))
            columns += [
                name
                for name in dict.fromkeys(_read_column_names(reader))
                if name and normalize_column_name(name) not in seen_names
            ]
        return columns

    def resolve_column(self, name: str) -> str | None:
        """Return the column that matches `name`, ignoring case and surrounding whitespace, or None."""
        return next((self.columns[index] for index in _find_matches(tuple(self.columns), name)), None)

    @property
    def is_snapshot(self) -> bool:
        """Whether the rows are a temporary copy, so that reopening the original may yield different rows."""
        return any(reader.temporary_directory for reader in self.readers)

    def get_categorical_columns(self) -> set[str]:
        """Return the columns typed as a pandas category, Arrow dictionary, polars Enum or Categorical."""
        names = {
            normalize_column_name(name)
            for reader in self.readers
            for name in reader.get_categorical_columns()
        }
        return {column for column in self.columns if normalize_column_name(column) in names}

    def reject_nested_values(self, columns: Iterable[str], allow_fields: bool = True) -> None:
        """Check that no input column of a model contains an object or a struct.

        Nested values are flattened into one column per field, so the parent column would be read as missing.
        That is intended only if `columns` includes one of those fields.

        Args:
            columns: The input columns of the model.
            allow_fields: Whether a nested column is accepted if `columns` has one of its fields. Pass False
                for columns that have scalars, whose values would be split between a column and its field.

        Raises:
            DataError: One of `columns` is nested.
        """
        nested = [(reader.name, name) for reader in self.readers for name in reader.get_nested_columns()]
        if not nested:
            return
        columns_by_key = {normalize_column_name(column): column for column in columns}
        for table_name, nested_name in nested:
            key = normalize_column_name(nested_name)
            if key not in columns_by_key:
                continue
            if not allow_fields:
                raise DataError(
                    f"{table_name}, column {columns_by_key[key]!r} is a nested object in some rows, and a "
                    "scalar or a list in others. Replace each object with its value."
                )
            if not any(name.startswith(f"{key}.") for name in columns_by_key):
                raise DataError(
                    f"{table_name}, column {columns_by_key[key]!r} is a nested object, but the model "
                    "expects a scalar or a list. Replace the object with its value."
                )

    def chunks(self, columns: Sequence[str] | None = None, rows: int = CHUNK_ROWS) -> Iterator[Chunk]:
        """Iterate over the rows in order.

        Args:
            columns: The columns to read, matched as in `resolve_column`. By default, all of them.
            rows: The maximum number of rows in a chunk.

        Yields:
            Non-empty chunks, whose column names match `columns` exactly.

        Raises:
            DataError: A file lacks one of `columns`, or cannot be parsed.
        """
        if rows < 1:
            raise SettingsError(f"`rows` must be at least 1, not {rows}.")
        requested = tuple(dict.fromkeys(self.columns if columns is None else columns))
        # The columns of every file are validated before the first row is read.
        indices_by_reader = [
            _find_column_indices(reader.name, _read_column_names(reader), requested)
            for reader in self.readers
        ]
        for reader, column_indices in zip(self.readers, indices_by_reader, strict=True):
            uuid_names = set(map(normalize_column_name, reader.get_uuid_columns()))
            uuid_columns = (
                [name for name in requested if normalize_column_name(name) in uuid_names]
                if uuid_names
                else ()
            )
            first_row_number = 1
            for frame in filter(len, _iter_requested_frames(reader, column_indices, rows)):
                row_numbers = first_row_number + np.arange(len(frame))
                chunk = Chunk(frame, reader.name, row_numbers, reader.comma_may_be_decimal, uuid_columns)
                first_row_number += len(frame)
                if not reader.checks_value_length and frame.estimated_size() > MAX_VALUE_LENGTH:
                    _check_value_lengths(chunk)
                yield chunk

    def prepare_for_scoring(self, columns: Sequence[str]) -> Self:
        """Return a copy that yields one row per input row, parsed independently of the other rows.

        A line that has only separators is then a row, and a key that every dict lacks is a column of nulls.

        Args:
            columns: The input columns of the model.
        """
        source = copy.copy(self)
        source.readers = tuple(map(copy.copy, self.readers))
        for reader in source.readers:
            reader.model_columns = columns
        return source

    def compute_fingerprint(self) -> str:
        """Return a hash of the content and the read options, independent of file names and timestamps.

        Saved models store it to recognize the rows that they were refit on.
        """
        return xxhash.xxh3_128_hexdigest(
            " ".join(reader.compute_fingerprint() for reader in self.readers).encode()
        )


class HexUUIDSource(Source):
    """Wraps `source`, and applies `Chunk.with_hex_uuids` to its chunks."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.readers, source.name)
        self._source, self.columns = source, source.columns

    def chunks(self, columns: Sequence[str] | None = None, rows: int = CHUNK_ROWS) -> Iterator[Chunk]:
        return map(Chunk.with_hex_uuids, self._source.chunks(columns, rows))

    def prepare_for_scoring(self, columns: Sequence[str]) -> Self:
        return type(self)(self._source.prepare_for_scoring(columns))


def rechunk_frames(frames: Iterable[pl.DataFrame], chunk_size: int) -> Iterator[pl.DataFrame]:
    """Split and concatenate `frames` to `chunk_size` rows, so that all formats have the same chunks."""
    buffered = pl.DataFrame()
    for frame in frames:
        buffered = buffered.vstack(frame) if buffered.height else frame
        while buffered.height >= chunk_size or buffered.estimated_size() > MAX_CHUNK_BYTES:
            yield buffered.head(chunk_size)
            buffered = buffered.slice(chunk_size) if buffered.height > chunk_size else pl.DataFrame()
    if buffered.height:
        yield buffered


def _iter_requested_frames(
    reader: TableReader, column_indices: Mapping[str, int], chunk_size: int
) -> Iterator[pl.DataFrame]:
    """Yield the frames of `reader`, adding partition columns and columns requested under several names."""
    partition_values = (
        dict(enumerate(reader.partition.values(), len(reader.read_header()))) if reader.partition else {}
    )
    stored_columns = {index: name for name, index in column_indices.items() if index not in partition_values}
    # If only partition columns are requested, the first stored column provides the row count.
    for frame in reader.iter_frames(stored_columns or {0: ""}, chunk_size):
        if len(stored_columns) < len(column_indices):
            columns_by_index = {
                index: pl.repeat(value, len(frame), dtype=pl.String, eager=True)
                for index, value in partition_values.items()
            }
            columns_by_index |= zip(stored_columns, frame, strict=False)
            frame = pl.DataFrame({name: columns_by_index[index] for name, index in column_indices.items()})
        yield frame


def _check_value_lengths(chunk: Chunk) -> None:
    # Byte lengths are stored, while character lengths need a scan, so bytes are checked first.
    for max_bytes in chunk.frame.select(pl.col(pl.String).str.len_bytes().max()):
        if (max_bytes.item() or 0) > MAX_VALUE_LENGTH:
            name = max_bytes.name
            column = chunk.frame.get_column(name).alias("")  # polars parses a name such as `^a$` as a regex.
            for row_index in (column.str.len_chars() > MAX_VALUE_LENGTH).arg_true():
                raise DataError(
                    f"{chunk.format_location(row_index)}, column {name!r}: {format_value(column[row_index])} "
                    f"exceeds the limit of {MAX_VALUE_LENGTH:,} characters. Truncate the value."
                )


def _read_column_names(reader: TableReader) -> tuple[str, ...]:
    """Return the stripped header, then the partition keys. A key that is also in the header is blank."""
    header = reader.read_header()
    if len(header) > MAX_COLUMN_COUNT:
        raise DataError(
            f"{reader.name} has {len(header):,} columns; the limit is {MAX_COLUMN_COUNT:,}. "
            "Remove the unused columns."
        )
    stored_names = set(map(normalize_column_name, header)) if reader.partition else ()
    return (
        *map(str.strip, header),
        *("" if normalize_column_name(key) in stored_names else key for key in reader.partition),
    )


@lru_cache(maxsize=1024)  # A server normalizes the same names in every request.
def normalize_column_name(name: str) -> str:
    """Return `name` stripped, NFC-normalized and case-folded, which is how column names are compared."""
    return unicodedata.normalize("NFC", name.strip()).casefold()


@lru_cache(maxsize=32)
def _group_by_normalized_name(names: tuple[str, ...]) -> dict[str, list[int]]:
    """Return the indices in `names` for each normalized name."""
    indices: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        if name:
            indices.setdefault(normalize_column_name(name), []).append(index)
    return indices


def _find_matches(names: tuple[str, ...], requested_name: str) -> list[int]:
    """Return the indices of the exact matches in `names`, or else those of the case-insensitive ones."""
    candidates = _group_by_normalized_name(names).get(normalize_column_name(requested_name), [])
    return [index for index in candidates if names[index] == requested_name.strip()] or candidates


@lru_cache(maxsize=32)
def _find_column_indices(
    table_name: str, names: tuple[str, ...], requested_names: tuple[str, ...]
) -> dict[str, int]:
    """Return the index in `names` of each of `requested_names`. Raise if one is missing or ambiguous."""
    matches = {name: _find_matches(names, name) for name in requested_names}
    if missing_names := [name for name, indices in matches.items() if not indices]:
        raise DataError(
            f"{table_name} has no column {format_names(missing_names)}. "
            f"Its columns are {format_names(names)}."
        )
    for name, indices in matches.items():
        if len(indices) > 1:
            column_numbers = " and ".join(str(index + 1) for index in indices[:5])
            raise DataError(
                f"{table_name}: columns {column_numbers} have the duplicate name {name!r}. Rename them."
            )
    return {name: indices[0] for name, indices in matches.items()}


def format_value(value: object, max_length: int = 80) -> str:
    """Return `repr(value)`, truncated to `max_length` characters, for an error message."""
    text = repr(value)
    return text if len(text) <= max_length else text[:max_length] + "..."


def format_names(names: Sequence[str], max_count: int = 40) -> str:
    """Return the first `max_count` of `names`, quoted and comma-separated, for an error message."""
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(format_value(name) for name in names[:max_count]) + suffix
