"""Reading and validation of a feature table's source."""

import json
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from lit_ctr.columns import FeatureSpec, TimestampParser
from lit_ctr.columns.hashing import MISSING_TOKEN_HASH
from lit_ctr.columns.parsing import get_column, raise_on_invalid, read_column, to_id_text
from lit_ctr.errors import DataError
from lit_ctr.feature_store.table_keys import (
    KeyFormats,
    format_table_key,
    hash_key_column,
    hash_keys,
    infer_key_formats,
)
from lit_ctr.sources import Chunk, Source
from lit_ctr.sources.delimited import DelimitedFile
from lit_ctr.sources.source import format_names, normalize_column_name

_MIN_NAME_SIMILARITY = 0.75
"""The `difflib` ratio from which an unknown column is a misspelling of an absent one."""


class RawTable(NamedTuple):
    """A feature table in memory, before encoding."""

    key_formats: KeyFormats
    columns: Sequence[str]
    """The feature columns."""
    rows: Chunk
    """All rows of the source, after a row of nulls at index `NOT_FOUND`."""
    key_hashes: np.ndarray
    """The unsalted hash of the key of each of `rows`."""
    categorical_columns: Collection[str] = ()
    """The `columns` whose data type declares them categorical."""
    version_column: str | None = None
    """In a versioned table, the column of `valid_from`."""
    valid_from: np.ndarray | None = None
    """In a versioned table, the time in seconds from which each of `rows` applies."""
    comma_may_be_decimal: bool | None = None
    """That of the table's files, or None if they are not delimited text."""

    @property
    def key_columns(self) -> tuple[str, ...]:
        return tuple(self.key_formats)

    @property
    def key(self) -> str:
        """The string form of `key_columns`."""
        return format_table_key(self.key_columns)

    @classmethod
    def from_source(
        cls,
        source: Source,
        key_columns: tuple[str, ...],
        columns: Sequence[str],
        key_formats: KeyFormats | None = None,
        version_parser: TimestampParser | None = None,
    ) -> Self:
        """Read `key_columns` and `columns` from `source`.

        Args:
            source: The rows of the table.
            key_columns: The columns of the join key.
            columns: The feature columns.
            key_formats: For an update, those of the existing table. None infers them.
            version_parser: For a versioned table, its `table_time` column and the format of the rows' times.

        Returns:
            The validated table.

        Raises:
            DataError: If a key column is absent, a key or a version time is missing, or a row is duplicated.
        """
        if source.paths:
            _check_file_header(source, key_columns)
        version_column = version_parser and version_parser.column
        names = [*key_columns, *columns, *filter(None, [version_column])]
        source.reject_nested_values(names)
        chunks = _drop_empty_rows(list(source.prepare_for_scoring(names).chunks(names)))
        frames = [chunk.frame for chunk in chunks] or [pl.DataFrame(schema=dict.fromkeys(names, pl.String))]
        frame = pl.concat([frames[0].clear(1), *frames], how="vertical_relaxed", rechunk=True)
        source.reject_nested_values([values.name for values in frame if values.count()], allow_fields=False)
        rows = Chunk(frame, source.name, np.concatenate([[0], *(chunk.row_numbers for chunk in chunks)]))
        key_formats = key_formats or infer_key_formats(rows, key_columns)
        key_hashes = hash_keys([rows], key_formats)
        declared_names = set(map(normalize_column_name, source.get_categorical_columns()))
        categorical_columns = [name for name in columns if normalize_column_name(name) in declared_names]
        valid_from = _read_version_times(rows, version_parser) if version_parser else None
        table = cls(key_formats, columns, rows, key_hashes, categorical_columns, version_column, valid_from)
        _check_keys(table)
        if all(isinstance(reader, DelimitedFile) for reader in source.readers):
            return table._replace(comma_may_be_decimal=any(chunk.comma_may_be_decimal for chunk in chunks))
        return table

    def match_uuid_case(self, feature_spec: FeatureSpec) -> Self:
        """Return a table whose UUID keys have the letter case of their vocabularies, and so their hashes."""
        key_formats = dict(self.key_formats)
        for feature in feature_spec.features:
            key_format, uuid_case = key_formats.get(feature.column), feature.number_format.uuid_case
            if key_format and key_format.uuid_case and uuid_case:
                key_formats[feature.column] = replace(key_format, uuid_case=uuid_case)
        if key_formats == self.key_formats:
            return self
        return self._replace(key_formats=key_formats, key_hashes=hash_keys([self.rows], key_formats))


def check_update_columns(source: Source, update: RawTable, known_columns: Collection[str]) -> None:
    """Reject an update that would replace stored values with missing ones because of misspelled columns.

    Args:
        source: The rows of the update. Only a record, such as a dict, can omit a column.
        update: The result of reading `source`.
        known_columns: The columns of the first fit, including those that the model does not read.

    Raises:
        DataError: If a row has none of the table's columns, or has a name that resembles a missing one.
    """
    rows = update.rows.frame[1:]
    is_null = {normalize_column_name(name): rows.get_column(name).is_null() for name in update.columns}
    null_columns = [name for name, mask in is_null.items() if mask.any()]
    if not null_columns:
        return
    known_names = set(map(normalize_column_name, [*known_columns, *rows.columns]))
    for name in source.columns:
        normalized_name = normalize_column_name(name)
        similar_names = get_close_matches(normalized_name, null_columns, 1, _MIN_NAME_SIMILARITY)
        if similar_names and normalized_name not in known_names and not source.resolve_column(*similar_names):
            raise DataError(
                f"{source.name} has the unknown column {name!r}, and lacks the column {similar_names[0]!r} "
                f"of the table of {update.key!r}. Correct the name, or pass null for a missing value."
            )
    if len(null_columns) == len(is_null):  # The reader rejects a record that has none of these columns.
        deque(source.prepare_for_scoring(update.columns).chunks(update.columns[:1]), maxlen=0)


def _drop_empty_rows(chunks: list[Chunk]) -> list[Chunk]:
    """Drop the rows whose values are all null, as spreadsheets write them, unless there are no others."""
    has_value = pl.any_horizontal(pl.all().is_not_null())
    filtered = [chunk.filter(chunk.frame.select(has_value).to_series()) for chunk in chunks]
    return filtered if any(len(chunk.frame) for chunk in filtered) else chunks


def _read_version_times(rows: Chunk, parser: TimestampParser) -> np.ndarray:
    """Parse the `table_time` column of `rows`. The row of nulls at index 0 is valid at all times."""
    valid_from = np.r_[-np.inf, parser.parse(rows, parser.column)[1:]]
    with read_column(rows, parser.column) as values:
        problem = "is a missing time. Every row of a versioned table needs the time from which it applies"
        raise_on_invalid(np.isnan(valid_from), values, problem)
    return valid_from


def _check_file_header(source: Source, key_columns: Sequence[str]) -> None:
    """Raise `DataError` if a table file lacks a key column, as one without a header row does."""
    if missing_columns := [column for column in key_columns if source.resolve_column(column) is None]:
        options = json.dumps({format_table_key(key_columns): {"column_names": [*key_columns, "..."]}})
        raise DataError(
            f"{source.name} has no column {format_names(missing_columns)}, on which it is joined. "
            f"Its columns are {format_names(source.columns)}. If it has no header row, "
            f"name its columns: table_options={options}, "
            "or `options=ReadOptions(column_names=[...])` in `update_table`."
        )


def _check_keys(table: RawTable) -> None:
    """Raise `DataError` for a missing key, or for two rows with the same key and version time."""
    rows, key_columns = table.rows, table.key_columns
    if (table.key_hashes[1:] == MISSING_TOKEN_HASH).any():
        for column, key_format in table.key_formats.items():
            is_missing = np.r_[False, hash_key_column(rows, column, key_format)[1:] == MISSING_TOKEN_HASH]
            with read_column(rows, column) as values:
                problem = "is a missing key. Every row of a feature table needs a key"
                raise_on_invalid(is_missing, values, problem)
    identities = pl.Series(table.key_hashes)
    if table.valid_from is not None:
        identities = pl.DataFrame({"key": identities, "valid_from": table.valid_from}).to_struct()
    is_duplicate = ~identities.is_first_distinct().to_numpy()
    if not is_duplicate.any():
        return
    index = int(is_duplicate.argmax())
    other_values = "".join(
        f", with {column!r} = {to_id_text(get_column(rows, column))[index]!r}"
        for column in [*key_columns[1:], *filter(None, [table.version_column])]
    )
    remedy = (
        "Keep one row for each key and time in the feature table"
        if table.version_column
        else "Keep one row for each key in the feature table, or name its version column in `table_time`"
    )
    with read_column(rows, key_columns[0]) as values:
        raise_on_invalid(is_duplicate, values, f"is a duplicate key{other_values}. {remedy}")
