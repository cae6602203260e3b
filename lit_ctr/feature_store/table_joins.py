"""Fitting a feature spec on a dataset and its feature tables, with the same result as on their left join."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import polars as pl

from lit_ctr.columns import (
    EncoderSettings,
    FeatureSpec,
    ParsedValueCache,
    TimestampParser,
    extend_feature_spec,
    fit_feature_spec,
    infer_timestamp_parser,
    is_class_weighted,
    read_row_weights,
    weights_to_row_counts,
)
from lit_ctr.columns.hashing import NOT_FOUND
from lit_ctr.columns.parsing import parse_lists, read_column, to_text
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.feature_store.feature_tables import FeatureTable, FeatureTables, is_not_missing, to_stored_hashes
from lit_ctr.feature_store.item_list_inference import infer_item_lists
from lit_ctr.feature_store.raw_table import RawTable
from lit_ctr.feature_store.table_ages import find_constrained_timestamps, fit_age_features
from lit_ctr.feature_store.table_index import TableIndex
from lit_ctr.feature_store.table_keys import (
    hash_exact_keys,
    hash_keys,
    normalize_table_key,
    resolve_key_columns,
)
from lit_ctr.sources import CHUNK_ROWS, Chunk, Source
from lit_ctr.sources.source import format_names, normalize_column_name


class JoinedSource(Source):
    """The left join of a source with a table. For a column that both have, the table fills missing values.

    Args:
        source: The left side of the join.
        key_columns: The columns of `source` that `find_rows` reads.
        table_columns: The right side, with a row of nulls at index `NOT_FOUND`.
        find_rows: Returns the index of the table row that matches each row of a chunk.
        categorical_columns: The `table_columns` whose data type declares them categorical.
        comma_may_be_decimal: That of the table's delimited file. By default, that of `source`.
    """

    def __init__(
        self,
        source: Source,
        key_columns: Sequence[str],
        table_columns: Mapping[str, pl.Series],
        find_rows: Callable[[Chunk], np.ndarray],
        categorical_columns: Collection[str] = (),
        comma_may_be_decimal: bool | None = None,
    ) -> None:
        super().__init__(source.readers, source.name)
        self._source = source
        self._key_columns = key_columns
        self._find_rows = find_rows
        self._categorical_columns = categorical_columns
        self._comma_may_be_decimal = comma_may_be_decimal
        self._table_columns = {normalize_column_name(name): values for name, values in table_columns.items()}
        self.columns = [
            *source.columns,
            *(name for name in table_columns if source.resolve_column(name) is None),
        ]
        self.unmatched_fraction = 0.0
        """The fraction of rows without a matching table row, in the last complete iteration."""

    def get_categorical_columns(self) -> set[str]:
        return {*self._source.get_categorical_columns(), *self._categorical_columns}

    def chunks(self, columns: Sequence[str] | None = None, rows: int = CHUNK_ROWS) -> Iterator[Chunk]:
        requested = list(dict.fromkeys(self.columns if columns is None else columns))
        from_table = [name for name in requested if normalize_column_name(name) in self._table_columns]
        if not from_table:
            yield from self._source.chunks(requested, rows)
            return
        from_source = [
            name
            for name in requested
            if name not in from_table or self._source.resolve_column(name) is not None
        ]
        row_count = unmatched_count = 0
        for chunk in self._source.chunks([*from_source, *self._key_columns], rows):
            values, overrides = chunk.frame.to_dict(), dict(chunk.decimal_comma_overrides)
            row_indices = pl.Series(self._find_rows(chunk), dtype=pl.UInt32)
            row_count += len(row_indices)
            unmatched_count += int((row_indices == NOT_FOUND).sum())
            for name in from_table:
                table_values = self._table_columns[normalize_column_name(name)].gather(row_indices)
                if name in from_source:
                    with read_column(chunk, name):
                        values[name] = _fill_missing_values(values[name], table_values)
                else:
                    values[name] = table_values
                    if self._comma_may_be_decimal is not None:
                        overrides[name] = self._comma_may_be_decimal
            frame = pl.DataFrame({name: values[name] for name in requested})
            yield replace(chunk, frame=frame, decimal_comma_overrides=overrides)
        self.unmatched_fraction = unmatched_count / (row_count or 1)


def fit_with_tables(
    source: Source,
    settings: EncoderSettings,
    value_cache: ParsedValueCache | None,
    raw_tables: Sequence[RawTable],
    parser: TimestampParser | None,
) -> tuple[FeatureSpec, list[str]]:
    """Fit a feature spec on the join of `source` with `raw_tables`.

    Args:
        source: The training rows.
        settings: The column options.
        value_cache: Records the parsed values. Its source is replaced by the joined one.
        raw_tables: The result of `read_tables`.
        parser: The result of `infer_join_time_parser`.

    Returns:
        The feature spec, and a message for each table that does not match every row.
    """
    joins, item_lists = {}, infer_item_lists(source, settings, raw_tables)
    for table in raw_tables:
        join_table = _create_join_function(table, parser)
        source = joins[table.key] = join_table(source)
        if value_cache:
            value_cache.source = joins[table.key] = join_table(value_cache.source)
    key_columns = [column for table in raw_tables for column in table.key_columns]
    frames = [table.rows.frame.select(table.columns) for table in raw_tables]
    age_columns = find_constrained_timestamps(settings, raw_tables) if settings.time else {}
    number_columns = [name for name in settings.monotone_constraints if name not in age_columns]
    settings = replace(settings, tables=key_columns, monotone_constraints=number_columns)
    feature_spec = fit_feature_spec(source, settings, value_cache, frames, item_lists)
    notes = _format_unmatched_notes({key: join.unmatched_fraction for key, join in joins.items()})
    return fit_age_features(feature_spec, source, raw_tables, age_columns.values()), notes


def extend_with_tables(
    feature_spec: FeatureSpec, source: Source, feature_tables: FeatureTables, updates: Sequence[RawTable]
) -> tuple[FeatureSpec, list[str]]:
    """Extend the vocabularies with the join of `source` with `feature_tables`.

    Args:
        feature_spec: The result of an earlier fit.
        source: The new training rows.
        feature_tables: The encoded tables, with `updates` applied. Their values are added as hashes.
        updates: The table rows that were read again. Only their values are added with text.

    Returns:
        The extended feature spec, and a message for each table that does not match every row.
    """
    joined, parser = source, feature_spec.timestamp_parser
    for update in updates:
        table = feature_tables.tables[update.key]
        if table.is_versioned:
            find_rows = _create_version_lookup(update, table, feature_spec)
            joined = _join_raw_table(update, _get_join_columns(update, parser), find_rows, joined)
        else:
            joined = _create_join_function(update, parser)(joined)
    for table in feature_tables.tables.values():
        find_rows = partial(table.find_rows, feature_spec=feature_spec)
        joined = JoinedSource(
            joined, _get_join_columns(table, parser), table.decode_scenario_columns(feature_spec), find_rows
        )
    settings = feature_spec.settings
    feature_spec = extend_feature_spec(feature_spec, joined)

    unmatched_fractions = {}
    for key, table in feature_tables.tables.items():
        match_counts = np.zeros(1 + len(table), np.int64)
        weight_columns = () if is_class_weighted(source, settings) else settings.weight_columns
        for chunk in source.chunks([*_get_join_columns(table, parser), *weight_columns]):
            row_counts = weights_to_row_counts(read_row_weights(chunk, settings)) if weight_columns else 1
            np.add.at(match_counts, table.find_rows(chunk, feature_spec), row_counts)
        unmatched_fractions[key] = float(match_counts[NOT_FOUND] / match_counts.sum())
        for name, hash_counts in table.count_tokens(feature_spec, match_counts):
            token_counts = hash_counts.with_columns(value=pl.lit(None, pl.String))
            feature_spec = feature_spec.extend_vocabularies({name: token_counts}, int(match_counts.sum()))
    return feature_spec, _format_unmatched_notes(unmatched_fractions)


def infer_join_time_parser(source: Source, settings: EncoderSettings) -> TimestampParser | None:
    """Return the parser of the `time` column of `source` if a table is versioned, and otherwise None.

    Raises:
        SettingsError: If `table_time` is set, and `time` does not name a column of timestamps.
    """
    if not settings.table_time:
        return None
    column = source.resolve_column(settings.time) if settings.time else None
    parser = (
        infer_timestamp_parser(source, column, settings.time_unit, settings.time_format) if column else None
    )
    if not parser:
        raise SettingsError(
            f"`table_time` needs `time` to name a column of timestamps in {source.name}, but `time` is "
            f"{settings.time!r}. For elapsed times, pass `time_unit`."
        )
    return parser


def read_tables(
    source: Source, settings: EncoderSettings, tables: Mapping[str, Source], parser: TimestampParser | None
) -> list[RawTable]:
    """Read the feature tables for a first fit.

    Args:
        source: The training rows. A column that is also in a table keeps its name in `source`.
        settings: The column options. Labels and other non-input columns are not read from tables.
        tables: The source of each table, by join key.
        parser: The result of `infer_join_time_parser`. It also parses the `table_time` columns.

    Returns:
        The tables, in the order of `tables`.

    Raises:
        DataError: If two tables have the same feature column.
    """
    non_inputs = [
        *settings.labels,
        *settings.weight_columns,
        settings.time,
        settings.group,
        settings.position,
    ]
    keys = [resolve_key_columns(key, source) for key in tables]
    excluded_names = {normalize_column_name(name) for name in chain(*keys, non_inputs) if name}
    ignored_names = set(map(normalize_column_name, settings.ignore))
    table_by_column: dict[str, Source] = {}
    raw_tables = []
    version_columns = _resolve_version_columns(settings.table_time, tables)
    for key_columns, (key, table) in zip(keys, tables.items(), strict=True):
        version_column = version_columns.get(key)
        columns = [
            source.resolve_column(name) or name
            for name in table.columns
            if normalize_column_name(name) not in excluded_names and name != version_column
        ]
        for column in columns:
            first_table = table_by_column.setdefault(normalize_column_name(column), table)
            is_input = (
                settings.is_allowed_feature(column) and normalize_column_name(column) not in ignored_names
            )
            if first_table is not table and is_input:
                raise DataError(
                    f"{first_table.name} and {table.name} both have a column {column!r}. "
                    "Rename the column in one table, or add it to `ignore`."
                )
        version_parser = parser._replace(column=version_column) if parser and version_column else None
        raw_tables.append(RawTable.from_source(table, key_columns, columns, version_parser=version_parser))
    return raw_tables


def _resolve_version_columns(table_time: Mapping[str, str], tables: Mapping[str, Source]) -> dict[str, str]:
    """Return `table_time` with the keys of `tables`, and with the column names of their sources."""
    keys, version_columns = {normalize_table_key(key): key for key in tables}, {}
    for declared_key, name in table_time.items():
        if (key := keys.get(normalize_table_key(declared_key))) is None:
            raise SettingsError(
                f"`table_time` has the key {declared_key!r}, but the keys of `tables` are {list(tables)}. "
                "Use a key of `tables`."
            )
        if (column := tables[key].resolve_column(name)) is None:
            raise DataError(
                f"{tables[key].name} has no column {name!r}, named in `table_time`. "
                f"Available columns: {format_names(tables[key].columns)}."
            )
        version_columns[key] = column
    return version_columns


def _get_join_columns(table: RawTable | FeatureTable, parser: TimestampParser | None) -> tuple[str, ...]:
    """Return the columns of a dataset that select a row of `table`: its key, and the time if versioned."""
    return (*table.key_columns, parser.column) if parser and table.version_column else table.key_columns


def _create_join_function(
    table: RawTable, parser: TimestampParser | None
) -> Callable[[Source], JoinedSource]:
    """Return a function that joins a source with `table`, as of the time that `parser` reads if versioned.

    Unversioned keys are first matched by exact text, since normalizing them is slower.
    """
    normalized_index = TableIndex(table.key_hashes, table.valid_from)
    if parser and table.version_column:

        def find_rows(chunk: Chunk) -> np.ndarray:
            key_hashes = hash_keys([chunk], table.key_formats)
            return normalized_index.find_rows(key_hashes, parser.parse(chunk, parser.column))

    else:
        exact_index = TableIndex(hash_exact_keys(table.rows, table.key_columns))

        def find_rows(chunk: Chunk) -> np.ndarray:
            row_indices = exact_index.find_rows(hash_exact_keys(chunk, table.key_columns))
            if (is_unmatched := row_indices == NOT_FOUND).any():
                key_hashes = hash_keys([chunk.filter(is_unmatched)], table.key_formats)
                row_indices[is_unmatched] = normalized_index.find_rows(key_hashes)
            return row_indices

    return partial(_join_raw_table, table, _get_join_columns(table, parser), find_rows)


def _create_version_lookup(
    update: RawTable, table: FeatureTable, feature_spec: FeatureSpec
) -> Callable[[Chunk], np.ndarray]:
    """Return a function that finds the rows of `update` that are the current versions in `table`.

    A stored version may supersede a version of `update`, so the lookup cannot use `update` alone.
    """
    update_indices = np.full(1 + len(table), NOT_FOUND)
    keys = to_stored_hashes(update.key_hashes, feature_spec.salt)
    update_indices[table.compacted.find_row_indices(keys, update.valid_from)] = np.arange(len(keys))
    return lambda chunk: update_indices[table.find_rows(chunk, feature_spec)]


def _join_raw_table(
    table: RawTable, join_columns: Sequence[str], find_rows: Callable[[Chunk], np.ndarray], source: Source
) -> JoinedSource:
    table_columns = {name: table.rows.frame.get_column(name) for name in table.columns}
    return JoinedSource(
        source, join_columns, table_columns, find_rows, table.categorical_columns, table.comma_may_be_decimal
    )


def _format_unmatched_notes(unmatched_fractions: Mapping[str, float]) -> list[str]:
    return [
        f"{fraction:.2%} of the rows have no match in the feature table of {key!r}, "
        "so its columns are missing values for them."
        for key, fraction in unmatched_fractions.items()
        if fraction
    ]


def _fill_missing_values(values: pl.Series, fallback_values: pl.Series) -> pl.Series:
    if values.dtype != fallback_values.dtype:
        values, fallback_values = _format_values(values), _format_values(fallback_values)
    return values.zip_with(is_not_missing(values), fallback_values)


def _format_values(values: pl.Series) -> pl.Series:
    """Return `values` as text. A list becomes a JSON array, whose items parse with any separator."""
    if not isinstance(values.dtype, pl.List | pl.Array) or values.dtype.inner.is_nested():
        return to_text(values)
    lists = parse_lists(values, ",").list.drop_nulls().cast(pl.List(pl.String))
    objects = lists.to_frame("items").to_struct().struct.json_encode()
    arrays = objects.str.strip_prefix('{"items":').str.strip_suffix("}")
    return arrays.set(values.is_null(), None)
