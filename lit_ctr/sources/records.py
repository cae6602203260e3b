"""Readers of key-value records: dicts, JSON, libffm and libFM. An absent key is a missing value."""

import json
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import batched, chain, product
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from lit_ctr.errors import DataError
from lit_ctr.sources.columnar import PolarsTable, get_leaf_paths
from lit_ctr.sources.file import ReadOptions, TextFile
from lit_ctr.sources.python_values import (
    MAX_EXACT_FLOAT_INTEGER,
    build_frame,
    is_spark_vector,
    parse_spark_vector,
)
from lit_ctr.sources.source import (
    MAX_COLUMN_COUNT,
    READ_BATCH_SIZE,
    TableReader,
    format_names,
    format_value,
    normalize_column_name,
    rechunk_frames,
)

type Record = dict[Any, Any]

NULL_DTYPE_CASTS: dict = {pl.Null: pl.String, pl.List(pl.Null): pl.List(pl.String)}
ONE_HOT_LINE = r"^[^\s:]+(?:\s+[^\s:]+:1(?:\.0*)?)*$"


class RecordBatch(NamedTuple):
    """Consecutive flattened records, transposed to columns if they all have the same keys."""

    columns: Mapping[Any, Any]
    """The values of each key, or None if they must be collected from `records`."""
    row_count: int
    records: Iterable[Record]
    """The flattened records, or only the first one if all have the same keys."""
    nested_keys: Collection[str] = ()
    """The keys whose value was an object before flattening."""

    @classmethod
    def from_records(cls, records: Sequence[Record], table_name: str) -> RecordBatch:
        """Flatten and transpose `records`. `table_name` is used in error messages."""
        nested_keys: set[str] = set()
        if contains_dict(chain.from_iterable(map(dict.values, records))):
            records = [dict(_flatten_record(record, table_name, nested_keys)) for record in records]
        if len(set(map(len, records))) == 1:
            with suppress(KeyError):  # Fast path for records that all have the keys of the first one.
                columns = {key: list(map(itemgetter(key), records)) for key in records[0]}
                return cls(columns, len(records), records[:1], nested_keys)
        return cls(dict.fromkeys(chain.from_iterable(records)), len(records), records, nested_keys)

    def get_values(self, key: Any) -> Any:
        """Return the value of `key` in each record, or None for a record that lacks it."""
        if (values := self.columns.get(key)) is not None:
            return values
        if key in self.columns:
            return [record.get(key) for record in self.records]
        return [None] * self.row_count


class DictReader(TableReader):
    """Reads rows from dicts, with one column for each key.

    Args:
        name: The name in error messages.
        records: Dicts that can be iterated repeatedly.
        batches: In-memory batches, as an alternative to `records`.
    """

    categorical_columns: Collection[str] = ()
    """The categorical columns of the table from which the dicts were converted, if any."""

    def __init__(
        self, name: str, records: Iterable[Record] = (), batches: Sequence[RecordBatch] = ()
    ) -> None:
        self.name, self.records, self.batches = name, records, batches

    def iter_batches(self) -> Iterable[RecordBatch]:
        """Yield all records in batches."""
        return self.batches or (
            RecordBatch.from_records(records, self.name)
            for records in batched(self.records, 1024, strict=False)
        )

    def read_header(self) -> Sequence[str]:
        return tuple(dict.fromkeys((*self.model_columns, *self._keys)))

    def get_nested_columns(self) -> Collection[str]:
        return self._scanned_keys[1]

    def get_categorical_columns(self) -> Collection[str]:
        return self.categorical_columns

    def iter_frames(self, columns: dict[int, str], chunk_size: int) -> Iterator[pl.DataFrame]:
        header, keys, chunk_size = self.read_header(), self._keys, min(chunk_size, READ_BATCH_SIZE)
        model_column_count, row_offset = len(self.model_columns), 0
        model_keys = set(map(normalize_column_name, self.model_columns))
        aliases = [key for key in header[model_column_count:] if normalize_column_name(key) in model_keys]
        for batch in self.iter_batches():
            self._check_model_columns(model_keys, batch, row_offset)
            values_by_name = {
                name: batch.get_values(keys.get(header[index], header[index]))
                for index, name in columns.items()
            }
            # Keys may differ in case from a model column. Coalescing these variants makes the values of a
            # record independent of the other records.
            for alias, (index, name) in product(aliases, columns.items()):
                if index < model_column_count and normalize_column_name(alias) == normalize_column_name(name):
                    pairs = zip(values_by_name[name], batch.get_values(alias), strict=True)
                    values_by_name[name] = [fallback if value is None else value for value, fallback in pairs]
            for start in range(0, batch.row_count, chunk_size):
                yield build_frame(
                    {name: values[start : start + chunk_size] for name, values in values_by_name.items()},
                    self.name,
                )
            row_offset += batch.row_count

    @property
    def _keys(self) -> dict[str, Any]:
        return self._scanned_keys[0]

    @cached_property
    def _scanned_keys(self) -> tuple[dict[str, Any], set[str]]:
        """Every key by `str(key)`, in order of first occurrence, and the nested keys.

        The scan stops once it has found more than `MAX_COLUMN_COUNT` keys.
        """
        keys: dict[str, Any] = {}
        nested_keys: set[str] = set()
        for batch in self.iter_batches():
            keys |= {str(key): key for key in batch.columns}
            nested_keys.update(batch.nested_keys)
            if len(keys) > MAX_COLUMN_COUNT:
                break
        if not keys and self.paths:
            raise DataError(f"{self.name} has no rows. Pass a file with at least one record.")
        return keys, nested_keys

    def _check_model_columns(self, model_keys: set[str], batch: RecordBatch, row_offset: int) -> None:
        """Raise if a record of `batch` has none of `model_keys`, the normalized `model_columns`."""
        columns = map(batch.columns.get, self.model_columns)
        if not model_keys or any(type(column) is pl.Series and not column.has_nulls() for column in columns):
            return
        for row_number, record in enumerate(batch.records, row_offset + 1):
            if model_keys.isdisjoint(map(normalize_column_name, map(str, record))):
                raise DataError(
                    f"{self.name}, row {row_number} has none of the model's columns, "
                    f"{format_names(self.model_columns)}. Check the keys of {format_value(record)}."
                )


def contains_dict(values: Iterable[Any]) -> bool:
    """Return whether any of `values` is a dict."""
    return any(issubclass(value_type, dict) for value_type in set(map(type, values)))


def create_dict_reader(records: Sequence[Any], name: str) -> DictReader:
    """Create a reader of in-memory records.

    Args:
        records: One mapping for each row.
        name: The name in error messages.

    Raises:
        DataError: One of `records` is not a mapping.
    """
    if set(map(type, records)) != {dict}:
        for row_number, record in enumerate(records, 1):
            if not isinstance(record, Mapping):
                raise DataError(
                    f"{name}, row {row_number}: {format_value(record)} is not a dict. Pass one dict per row."
                )
        records = list(map(dict, records))
    groups = batched(records, READ_BATCH_SIZE, strict=False)
    return DictReader(name, batches=[RecordBatch.from_records(group, name) for group in groups])


def create_column_reader(columns: dict[Any, list], name: str) -> TableReader:
    """Create a reader of a dict of lists.

    Args:
        columns: The values of each column.
        name: The name in error messages.

    Raises:
        DataError: The lists of `columns` differ in length.
    """
    if len(row_counts := set(map(len, columns.values()))) > 1:
        lengths = {key: len(values) for key, values in columns.items()}
        raise DataError(
            f"The columns of {name} must have equal lengths, but their lengths are {lengths}. "
            "Pass one value per row in each column."
        )
    if contains_dict(chain.from_iterable(columns.values())):
        rows = zip(*columns.values(), strict=True)
        return create_dict_reader([dict(zip(columns, row, strict=True)) for row in rows], name)
    return DictReader(name, batches=[RecordBatch(columns, row_counts.pop(), [columns])])


class JSONArrayFile(TextFile, DictReader):
    """Loads a file that contains one JSON array of objects into memory."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        with self.open_text() as stream:
            try:
                records = json.load(stream)
            except (json.JSONDecodeError, RecursionError) as error:
                raise DataError(
                    f"{self.name} cannot be read as one JSON array: {error}. "
                    "Correct the JSON syntax, or write one object per line (JSON Lines)."
                ) from None
        self.records, self.batches = (), create_dict_reader(records, self.name).batches


class RecordFile(TextFile, DictReader):
    """Reads a text file that has one record per line."""

    @abstractmethod
    def parse_line(self, line: str) -> Record:
        """Parse a non-blank `line`. Raise ValueError if it is malformed."""

    def iter_batches(self) -> Iterator[RecordBatch]:
        row_offset = 0
        with self.open_text() as stream:
            for block in self.iter_blocks(stream):
                yield (batch := self.parse_block(block, row_offset))
                row_offset += batch.row_count

    def parse_block(self, block: str, row_offset: int) -> RecordBatch:
        """Parse the lines of `block`, which follows `row_offset` rows."""
        return RecordBatch.from_records(list(self._iter_records(block, row_offset)), self.name)

    def _iter_records(self, block: str, row_offset: int) -> Iterator[Record]:
        for row_number, line in enumerate(filter(str.strip, block.split("\n")), row_offset + 1):
            try:
                yield self.parse_line(line)
            except (ValueError, RecursionError) as error:
                raise DataError(
                    f"{self.name}, row {row_number}: cannot parse {format_value(line)}: {error}."
                ) from None


class JSONLinesFile(RecordFile):
    """Reads JSON Lines with polars, or with `json` if polars would reject or alter a value, such as NaN."""

    def starts_with_array(self) -> bool:
        """Return whether the file is a JSON array instead of JSON Lines."""
        with self.open_text() as stream:
            return stream.read(2**12).lstrip().startswith("[")

    def parse_line(self, line: str) -> Record:
        if not line.lstrip().startswith("{") or not line.rstrip().endswith("}"):
            raise ValueError("JSON Lines requires one complete {...} object per line")
        return json.loads(line)

    def parse_block(self, block: str, row_offset: int) -> RecordBatch:
        with suppress(pl.exceptions.PolarsError):
            schema = pl.scan_ndjson(content := block.encode(), infer_schema_length=None).collect_schema()
            names = [".".join(path) for field in schema.items() for path in get_leaf_paths(*field)]
            # Over 1,000 keys indicate sparse records, and polars parses a name such as `^a$` as a regex.
            if 0 < len(set(names)) == len(names) <= 1000 and "^" not in "".join(names):
                table = PolarsTable(pl.read_ndjson(content, schema=schema), self.name)
                frames = table.iter_frames(dict(enumerate(names)), len(block))
                frame = pl.concat(frames).cast(NULL_DTYPE_CASTS)
                if all(map(_is_lossless, frame)):
                    records = (
                        dict(_flatten_record(record, self.name, set()))
                        for record in self._iter_records(block, row_offset)
                    )
                    return RecordBatch(frame.to_dict(), len(frame), records, table.get_nested_columns())
        return super().parse_block(block, row_offset)


class LibFFMFile(RecordFile):
    """Reads `field:index:value` entries. Each field has two columns: its indices, and its summed values."""

    def parse_line(self, line: str) -> Record:
        features = line.split()
        record: dict = {} if ":" in features[0] else {"label": features.pop(0)}
        for field, index, value in (feature.split(":") for feature in features):
            name = f"field_{field}"
            record[name] = f"{record[name]}|{index}" if name in record else index
            record[f"{name}_value"] = record.get(f"{name}_value", 0) + float(value)
        return record


class LibFMFile(TextFile):
    """Reads lines of a label followed by one `index:1` entry per one-hot field."""

    def read_header(self) -> Sequence[str]:
        with self.open_text() as stream:
            rows = (line.partition("#")[0].split() for line in self.iter_lines(stream))
            column_count = len(next(filter(None, rows), []))
        return self.options.column_names or ["label", *(f"field_{index}" for index in range(1, column_count))]

    def iter_frames(self, columns: dict[int, str], chunk_size: int) -> Iterator[pl.DataFrame]:
        return rechunk_frames(self._parse_blocks(columns, len(self.read_header())), chunk_size)

    def _parse_blocks(self, columns: dict[int, str], column_count: int) -> Iterator[pl.DataFrame]:
        row_offset = 0
        with self.open_text() as stream:
            for block in self.iter_blocks(stream):
                lines = pl.Series(block.split("\n")).str.replace("#.*", "").str.strip_chars()
                lines = lines.filter(lines != "")
                rows = lines.str.replace_all(r":\S*", "").str.extract_all(r"\S+")
                is_invalid = (rows.list.len() != column_count) | ~lines.str.contains(ONE_HOT_LINE)
                for row_index in is_invalid.arg_true():
                    raise DataError(
                        f"{self.name}, row {row_offset + row_index + 1}: {format_value(lines[row_index])} is "
                        f"not a label followed by {column_count - 1} entries such as 12:1. "
                        "Only one-hot libFM files are supported."
                    )
                row_offset += len(lines)
                yield pl.DataFrame({name: rows.list.get(index) for index, name in columns.items()})


def _flatten_record(
    record: Record, table_name: str, nested_keys: set[str], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield each value with its dotted name, and add the name of each nested object to `nested_keys`."""
    for key, value in record.items():
        if not isinstance(value, dict):
            yield f"{prefix}{key}", value
        elif is_spark_vector(value) and value["type"] in (0, 1):
            yield f"{prefix}{key}", parse_spark_vector(value, table_name)
        else:
            nested_keys.add(f"{prefix}{key}")
            yield from _flatten_record(value, table_name, nested_keys, f"{prefix}{key}.")


def _is_lossless(column: pl.Series) -> bool:
    """Return whether polars' type coercion cannot have altered a JSON value of `column`.

    It serializes an object in a column of strings, and rounds a large integer in a column of floats.
    """
    values = column.explode() if isinstance(column.dtype, pl.List) else column
    if values.dtype == pl.String:
        return not values.str.contains(r"^[\[{]|\x00").any()
    if values.dtype == pl.Float64:
        return not (values.abs() >= MAX_EXACT_FLOAT_INTEGER).any()
    return values.dtype in (pl.Int64, pl.Boolean)
