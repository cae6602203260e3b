"""Encoded feature tables. They are indexed by a salted hash of the key, and store no text."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import numpy.typing as npt
import polars as pl

from lit_ctr.columns import (
    FIRST_TOKEN_INDEX,
    Column,
    ColumnEncoder,
    EncodedArrays,
    EncodedBuffer,
    FeatureSpec,
    hash_tokens,
)
from lit_ctr.columns.ages import AgeFeature
from lit_ctr.columns.hashing import MISSING_TOKEN_HASH, NOT_FOUND, salt_hashes
from lit_ctr.columns.parsing import MISSING_TOKENS, NumberFormat, add_null_columns, get_column, read_column
from lit_ctr.errors import SettingsError
from lit_ctr.feature_store.feature_view import FeatureView
from lit_ctr.feature_store.item_lists import get_item_keys_name, get_item_list_parsers, hash_item_list
from lit_ctr.feature_store.raw_table import RawTable, check_update_columns
from lit_ctr.feature_store.serialization import Arrays, compute_digest, from_parquet, to_parquet
from lit_ctr.feature_store.table_index import TableIndex
from lit_ctr.feature_store.table_keys import (
    KeyFormats,
    TableKey,
    format_table_key,
    hash_key_column,
    hash_keys,
    normalize_table_key,
)
from lit_ctr.schema import OOV_INDEX, PADDING_INDEX
from lit_ctr.sources import Chunk, Source
from lit_ctr.sources.source import format_names

_MAX_OVERLAY_ROWS = 10_000
"""The maximum number of updated rows in an overlay, which avoids copying the base table per update."""
_METADATA_FILE = "side_tables.json"
_TABLE_FILE = "side_tables_{}.parquet"


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """The encoded columns that a model reads from one feature table. Immutable."""

    key_formats: KeyFormats
    columns: tuple[str, ...]
    overridden_columns: Sequence[str]
    """The `columns` that were also in the training set of the first fit."""
    arrays: Arrays
    """The rows, sorted by `key` and `valid_from`. Row 0 has missing values, and serves unknown keys.

    - `key`: the salted hash of the join key.
    - `key_parts`: for a composite key, the salted hash of each of its columns, by which rows are deleted.
    - `codes`, `values` and `hashes`: the table's columns of an `EncodedBuffer`.
    - `timestamps`: the seconds of each of `timestamp_columns`, whose `codes` and `values` are placeholders.
    - `items of COLUMN`: the salted keys of a list that refers to an item table, padded on the left with 0.
    - `valid_from`: in a versioned table, the time from which the row applies.
    - `tokens`: the hash of each out-of-vocabulary value, which a later fit may add to the vocabulary.
    - `terms`: the row's term in an event's row hash, then the term of each of `overridden_columns`, all
      salted with the row's key. They keep their values from the first fit, so that a duplicate event is
      detected even after its table row was updated. A versioned table has none: its terms are 0.
    """
    base: FeatureTable | None = None
    """If `arrays` is an overlay of updated rows, the table that has the remaining rows."""
    timestamp_columns: tuple[str, ...] = ()
    """The `columns` that are encoded as ages."""
    version_column: str | None = None
    """The `table_time` column of a versioned table."""

    @property
    def key_columns(self) -> tuple[str, ...]:
        return tuple(self.key_formats)

    @property
    def is_versioned(self) -> bool:
        """Whether a key may have several rows, of which a lookup selects one by time."""
        return self.version_column is not None

    @property
    def layers(self) -> tuple[FeatureTable, ...]:
        """The tables whose concatenated `arrays` a row index addresses: `base`, if any, and this one."""
        return (self,) if self.base is None else (self.base, self)

    @property
    def key(self) -> str:
        """The string form of `key_columns`."""
        return format_table_key(self.key_columns)

    @property
    def oov_hashes_name(self) -> str:
        """The name, in encoded rows, of the array that `fill_buffer` returns."""
        return f"tokens of {self.key}"

    def __len__(self) -> int:
        return len(self.compacted.arrays["key"]) - 1

    @classmethod
    def from_raw_table(
        cls,
        column_encoder: ColumnEncoder,
        raw_table: RawTable,
        training_columns: Collection[str],
        previous: Self | None = None,
    ) -> FeatureTable:
        """Encode a table, or an update of one.

        Args:
            column_encoder: Encodes the values. Columns that are not among its inputs are dropped.
            raw_table: The rows to encode.
            training_columns: The columns of the first training set.
            previous: The table to update. Its rows remain unless `raw_table` has their keys and versions.

        Returns:
            The encoded table.
        """
        feature_spec, rows = column_encoder.feature_spec, raw_table.rows
        salt = feature_spec.salt
        keys = to_stored_hashes(raw_table.key_hashes, salt)
        columns = tuple(column for column in raw_table.columns if column in feature_spec.input_columns)
        overridden_columns = [column for column in columns if column in training_columns]
        base = None if previous is None else previous.base or previous or None
        buffer = column_encoder.encode_features(rows, not base, frozenset(columns))
        arrays = {"key": keys}
        if len(raw_table.key_columns) > 1 and (previous is None or "key_parts" in previous.arrays):
            key_parts = [hash_key_column(rows, *column) for column in raw_table.key_formats.items()]
            arrays["key_parts"] = to_stored_hashes(np.stack(key_parts, axis=1), salt)
        if raw_table.valid_from is not None:
            arrays["valid_from"] = raw_table.valid_from
        else:
            if previous is not None and base:
                hash_terms = previous._get_hash_terms(raw_table.key_hashes, salt)
            else:
                column_terms = (
                    column_encoder.encode_features(rows, True, frozenset([column])).row_hashes
                    for column in overridden_columns
                )
                hash_terms = np.stack([buffer.row_hashes, *column_terms], axis=1)
            row_salts = _derive_row_salts(raw_table.key_hashes, salt, hash_terms.shape[1])
            arrays["terms"] = hash_terms + row_salts * (keys != 0)[:, None]
        timestamp_columns = tuple(
            feature.column
            for feature in feature_spec.features
            if isinstance(feature, AgeFeature) and feature.column in columns
        )
        if timestamp_columns:
            arrays["timestamps"] = np.stack([buffer.seconds[column] for column in timestamp_columns], axis=1)

        oov_hashes = np.zeros(buffer.codes.shape, np.uint64)  # (index columns, rows)
        for feature in _select_vocabulary_features(feature_spec, columns):
            index_columns = feature_spec.index_columns[feature.name]
            oov_hashes[index_columns] = _hash_oov_values(feature, buffer.codes[index_columns].T, rows, salt).T

        array_columns = feature_spec.get_array_columns(columns)
        arrays |= {name: getattr(buffer, name)[indices].T for name, indices in array_columns.items()}
        arrays["tokens"] = oov_hashes[array_columns["codes"]].T
        for column, parser in get_item_list_parsers(feature_spec).items():
            if column in columns:
                arrays[get_item_keys_name(column)] = to_stored_hashes(hash_item_list(parser, rows), salt)
        layers = [arrays, previous.arrays] if previous is not None and previous.base else [arrays]
        table = cls(
            raw_table.key_formats,
            columns,
            overridden_columns,
            _merge_layers(layers),
            base,
            timestamp_columns,
            raw_table.version_column,
        )
        return table.compacted if len(table.arrays["key"]) > _MAX_OVERLAY_ROWS else table

    def fill_buffer(
        self,
        buffer: EncodedBuffer,
        column_encoder: ColumnEncoder,
        chunks: Sequence[Chunk],
        with_row_hashes: bool,
        row_times: np.ndarray | None,
    ) -> EncodedArrays:
        """Write the table's columns into `buffer`. A non-missing value in `chunks` overrides the table's.

        Args:
            buffer: Modified in place.
            column_encoder: Encodes the overriding values.
            chunks: The raw rows, by descending precedence. Each has the rows of `buffer`, or one row that
                is broadcast.
            with_row_hashes: Whether to add the table's terms to `buffer.row_hashes`.
            row_times: The time of each row, which a versioned table requires.

        Returns:
            If `chunks` has a categorical column of an item table, the rows' `tokens` with those overrides,
            under the name `oov_hashes_name`. Otherwise an empty dict.
        """
        feature_spec, oov_hashes = column_encoder.feature_spec, None
        array_columns = column_encoder.get_array_columns(self.columns)
        key_hashes = hash_keys(chunks, self.key_formats)
        row_indices = self.find_row_indices(to_stored_hashes(key_hashes, feature_spec.salt), row_times)
        for name in filter(array_columns.get, array_columns):
            getattr(buffer, name)[array_columns[name]] = self.take_rows(name, row_indices).T
        if self.timestamp_columns:
            timestamps = self.take_rows("timestamps", row_indices).T
            buffer.seconds.update(zip(self.timestamp_columns, timestamps, strict=True))
        if with_row_hashes:
            hash_terms = self._get_hash_terms(key_hashes, feature_spec.salt)
            buffer.row_hashes[:] += hash_terms[:, 0]
            if not set(self.key_columns) <= set(feature_spec.input_columns):
                # No input column distinguishes the table rows that were added after the first fit.
                unmatched_term = 0 if self.is_versioned else self.arrays["terms"][NOT_FOUND, 0]
                buffer.row_hashes[:] += key_hashes * (hash_terms[:, 0] == unmatched_term)
        for chunk in reversed(chunks):
            for column in set(self.columns).intersection(chunk.frame.columns):
                is_overridden = is_not_missing(get_column(chunk, column)).to_numpy()
                override = column_encoder.encode_features(chunk, with_row_hashes, frozenset([column]))
                for name, indices in column_encoder.get_array_columns(frozenset([column])).items():
                    array = getattr(buffer, name)
                    array[indices] = np.where(is_overridden, getattr(override, name)[indices], array[indices])
                if column in self.timestamp_columns:
                    timestamps = np.where(is_overridden, override.seconds[column], buffer.seconds[column])
                    buffer.seconds[column] = timestamps
                if with_row_hashes and column in self.overridden_columns:
                    table_terms = hash_terms[:, 1 + self.overridden_columns.index(column)]
                    buffer.row_hashes[:] += is_overridden * (override.row_hashes - table_terms)
                if self.key not in feature_spec.item_tables:
                    continue
                for feature in _select_vocabulary_features(feature_spec, [column]):
                    if oov_hashes is None:
                        oov_hashes = self.take_rows(
                            "tokens", np.broadcast_to(row_indices, buffer.codes.shape[1])
                        )
                    codes = override.codes[feature_spec.index_columns[feature.name]].T
                    hashes = _hash_oov_values(feature, codes, chunk, feature_spec.salt)
                    token_columns = self.get_index_columns(feature_spec, feature.name)
                    overrides_row = is_overridden.reshape(-1, 1)
                    table_hashes = oov_hashes[:, token_columns]
                    merged_hashes = np.where(overrides_row, hashes, table_hashes)
                    oov_hashes[:, token_columns] = merged_hashes
        return {} if oov_hashes is None else {self.oov_hashes_name: oov_hashes}

    def find_row_indices(self, keys: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
        """Look up rows. The indices are valid only for this object, since an update may move rows.

        Args:
            keys: Salted key hashes of any shape, with 0 for a missing key.
            times: The time of each lookup in seconds, broadcastable with `keys`. A versioned table requires
                it, and selects the latest version whose `valid_from` is not later.

        Returns:
            Indices for `take_rows`, with `NOT_FOUND`, the row of missing values, where no row matches.
        """
        indices = self._index.find_rows(keys, times)
        if self.base is None:
            return indices
        base_indices, is_updated = self.base.find_row_indices(keys, times), indices != NOT_FOUND
        if self.is_versioned:
            is_updated &= self.arrays["valid_from"][indices] >= self.base.arrays["valid_from"][base_indices]
        return np.where(is_updated, len(self.base.arrays["key"]) + indices, base_indices)

    def take_rows(self, name: str, row_indices: np.ndarray) -> np.ndarray:
        """Return the array `name` at `row_indices`, a result of `find_row_indices`, without compacting."""
        if self.base is None:
            return self.arrays[name].take(row_indices, axis=0)
        base_array = self.base.arrays[name]
        rows, is_updated = base_array.take(row_indices, axis=0, mode="clip"), row_indices >= len(base_array)
        rows[is_updated] = self.arrays[name][row_indices[is_updated] - len(base_array)]
        return rows

    def find_rows(self, chunk: Chunk, feature_spec: FeatureSpec) -> np.ndarray:
        """Return the index in `compacted` of the row that matches each row of `chunk`, or `NOT_FOUND`."""
        keys = to_stored_hashes(hash_keys([chunk], self.key_formats), feature_spec.salt)
        parser = feature_spec.timestamp_parser if self.is_versioned else None
        return self.compacted.find_row_indices(keys, parser.parse(chunk, parser.column) if parser else None)

    def get_index_columns(self, feature_spec: FeatureSpec, name: str) -> np.ndarray:
        """Return the columns of the feature `name` in the arrays `codes` and `tokens`."""
        table_columns = feature_spec.get_array_columns(self.columns)["codes"]
        return np.searchsorted(table_columns, feature_spec.index_columns[name])

    def count_tokens(
        self, feature_spec: FeatureSpec, match_counts: np.ndarray
    ) -> Iterator[tuple[str, pl.DataFrame]]:
        """Count the tokens that a join with this table would add to a dataset.

        Args:
            feature_spec: The feature spec that contains the vocabularies.
            match_counts: The number of dataset rows that match each table row, of shape (1 + len(self),).

        Yields:
            For each feature, the name of its vocabulary and a frame with the columns `hash` and `count`.
        """
        for feature in _select_vocabulary_features(feature_spec, self.columns):
            # A new scenario needs its text, which the table does not store.
            if feature.table and feature.name not in feature_spec.settings.scenario:
                arrays, columns = self.compacted.arrays, self.get_index_columns(feature_spec, feature.name)
                vocabulary_hashes = feature_spec.vocabularies[feature.table].hashes
                hash_by_index = np.pad(vocabulary_hashes, (FIRST_TOKEN_INDEX, -PADDING_INDEX))
                hashes = hash_by_index[arrays["codes"][:, columns]] + arrays["tokens"][:, columns]
                counts = pl.DataFrame(
                    {"hash": hashes.ravel(), "count": match_counts.repeat(feature.index_count)}
                )
                nonzero_counts = counts.filter(pl.col("hash") != 0, pl.col("count") > 0)
                yield feature.table, nonzero_counts.group_by("hash").sum()

    def decode_scenario_columns(self, feature_spec: FeatureSpec) -> dict[str, pl.Series]:
        """Return `columns` as text, in which only the in-vocabulary values of scenarios are not null."""
        columns = dict.fromkeys(self.columns, pl.Series(dtype=pl.String).clear(1 + len(self)))
        for name in set(self.columns).intersection(feature_spec.settings.scenario):
            tokens = feature_spec.vocabularies[name].tokens
            token_by_index = pl.concat([columns[name].clear(FIRST_TOKEN_INDEX), tokens])
            index_column = self.get_index_columns(feature_spec, name)[0]
            columns[name] = token_by_index.gather(self.compacted.arrays["codes"][:, index_column])
        return columns

    def reencode(self, column_encoder: ColumnEncoder) -> FeatureTable:
        """Return a copy whose out-of-vocabulary values are looked up again in extended vocabularies."""
        arrays = {name: array.copy() for name, array in self.compacted.arrays.items()}
        for feature in _select_vocabulary_features(column_encoder.feature_spec, self.columns):
            columns = self.get_index_columns(column_encoder.feature_spec, feature.name)
            indices: npt.NDArray[np.int32] = arrays["codes"][:, columns]
            oov_hashes: npt.NDArray[np.uint64] = arrays["tokens"][:, columns]
            was_oov: npt.NDArray[np.bool_] = oov_hashes != 0
            indices[was_oov] = column_encoder.lookup_hashes(feature.name, oov_hashes)[was_oov]
            oov_hashes[indices != OOV_INDEX] = 0
            arrays["codes"][:, columns] = indices
            arrays["tokens"][:, columns] = oov_hashes
        return replace(self.compacted, arrays=arrays)

    @cached_property
    def digest(self) -> str:
        """A content hash that does not depend on the order of the updates."""
        arrays = self.compacted.arrays
        return compute_digest([self.key, self.columns], *(arrays[name] for name in sorted(arrays)))

    @cached_property
    def parquet_bytes(self) -> bytes:
        """The serialized rows. They are cached because every checkpoint includes them."""
        return to_parquet(self.compacted.arrays, dictionary_columns=["codes", "values", "hashes"])

    @cached_property
    def compacted(self) -> FeatureTable:
        """A copy of this table with the overlay merged into `base`."""
        if self.base is None:
            return self
        return replace(self, arrays=_merge_layers([self.arrays, self.base.arrays]), base=None)

    @cached_property
    def _index(self) -> TableIndex:
        return TableIndex(self.arrays["key"], self.arrays.get("valid_from"))

    def _get_hash_terms(self, key_hashes: np.ndarray, salt: int) -> np.ndarray:
        """Return the unsalted `terms` of `key_hashes`, of shape (rows, 1 + len(overridden_columns))."""
        term_count = 1 + len(self.overridden_columns)
        if self.is_versioned:  # A late version must not change the hash of an event.
            return np.zeros((len(key_hashes), term_count), np.uint64)
        row_indices = self.find_row_indices(to_stored_hashes(key_hashes, salt))
        row_salts = _derive_row_salts(key_hashes, salt, term_count) * (row_indices != NOT_FOUND)[:, None]
        return self.take_rows("terms", row_indices) - row_salts


@dataclass(frozen=True, eq=False)
class FeatureTables(FeatureView):
    """A model's feature tables. They supply input columns that rows may omit, and add no derived field."""

    name = "side_tables"

    tables: Mapping[str, FeatureTable] = field(default_factory=dict)
    """The feature tables, keyed by `FeatureTable.key`."""
    notes: Sequence[str] = ()
    """Log messages about unmatched training rows in the latest fit. They are not serialized."""

    @cached_property
    def key_by_column(self) -> dict[str, str]:
        """For each feature column, the join key of its table."""
        return {column: key for key, table in self.tables.items() for column in table.columns}

    @cached_property
    def key_columns(self) -> tuple[str, ...]:
        """The columns on which any table is joined."""
        return tuple(dict.fromkeys(column for table in self.tables.values() for column in table.key_columns))

    def encode_chunk(
        self, column_encoder: ColumnEncoder, chunk: Chunk, request_context: Chunk | None, labeled: bool
    ) -> EncodedArrays:
        """Encode `chunk`. A column that it lacks is read from `request_context` or a table, or is missing.

        Args:
            column_encoder: Encodes the raw values.
            chunk: The raw rows.
            request_context: One row of values that apply to all rows of `chunk`.
            labeled: Whether to encode the targets too.

        Returns:
            The encoded rows.
        """
        feature_spec, chunk_columns = column_encoder.feature_spec, set(chunk.frame.columns)
        context_columns = frozenset(request_context.frame.columns if request_context else ()) - chunk_columns
        direct_columns = frozenset(feature_spec.input_columns).difference(self.key_by_column)
        absent_columns = direct_columns.union(self.key_columns).difference(chunk_columns, context_columns)
        chunk = add_null_columns(chunk, absent_columns)
        buffer = column_encoder.encode_features(chunk, labeled, direct_columns - context_columns)
        if request_context:
            broadcast_columns = direct_columns & context_columns
            context_buffer = column_encoder.encode_features(request_context, False, broadcast_columns)
            for name, indices in column_encoder.get_array_columns(broadcast_columns).items():
                getattr(buffer, name)[indices] = getattr(context_buffer, name)[indices]
            parser = feature_spec.timestamp_parser
            if parser and parser.column in context_columns:
                timestamp = parser.parse(request_context, parser.column)
                buffer.seconds[parser.column] = timestamp.repeat(len(chunk.frame))
        oov_hashes: EncodedArrays = {}
        for table in self.tables.values():
            chunks = [chunk, request_context] if request_context else [chunk]
            row_times = column_encoder.read_row_times(buffer, chunk, labeled) if table.is_versioned else None
            oov_hashes |= table.fill_buffer(buffer, column_encoder, chunks, labeled, row_times)
        return column_encoder.assemble_rows(buffer, chunk, labeled) | oov_hashes

    def get_table(self, key: TableKey) -> FeatureTable:
        """Return the table whose join key is `key`, ignoring column order, case and whitespace.

        Raises:
            SettingsError: If no table has this join key.
        """
        for table in self.tables.values():
            if normalize_table_key(table.key) == normalize_table_key(key):
                return table
        remedy = (
            f"Its tables are joined on {format_names([*self.tables])}: pass one of these keys"
            if self.tables
            else "It was trained without `tables`: train a new model to add one"
        )
        raise SettingsError(
            f"This model has no feature table with the join key {format_table_key(key)!r}. {remedy}."
        )

    def read_updates(self, sources: Mapping[str, Source], feature_spec: FeatureSpec) -> list[RawTable]:
        """Read and validate rows to upsert from `sources`, a mapping from join key to source."""
        updates, parser = [], feature_spec.timestamp_parser
        for table, source in zip(list(map(self.get_table, sources)), sources.values(), strict=True):
            version_column = table.version_column
            version_parser = parser._replace(column=version_column) if parser and version_column else None
            update = RawTable.from_source(
                source, table.key_columns, table.columns, table.key_formats, version_parser
            )
            check_update_columns(source, update, [*feature_spec.input_columns, *feature_spec.unused_columns])
            updates.append(update)
        return updates

    def apply_updates(self, column_encoder: ColumnEncoder, updates: Sequence[RawTable]) -> Self:
        """Return a copy with the rows of `updates`, a result of `read_updates`, encoded and upserted."""
        tables = dict(self.tables)
        for update in updates:
            previous = tables[update.key]
            tables[update.key] = FeatureTable.from_raw_table(
                column_encoder, update, previous.overridden_columns, previous
            )
        return type(self)(tables)

    @property
    def digest(self) -> str:
        return " ".join(table.digest for table in self.tables.values())

    def to_files(self) -> dict[str, bytes]:
        metadata, table_files = [], {}
        for index, table in enumerate(self.tables.values()):
            key_formats = {column: asdict(key_format) for column, key_format in table.key_formats.items()}
            metadata.append(
                {
                    "key_formats": key_formats,
                    "columns": table.columns,
                    "overridden_columns": table.overridden_columns,
                    "timestamp_columns": table.timestamp_columns,
                    "version_column": table.version_column,
                }
            )
            table_files[_TABLE_FILE.format(index)] = table.parquet_bytes
        return {_METADATA_FILE: json.dumps(metadata).encode(), **table_files}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        tables = {}
        for index, metadata in enumerate(json.loads(files[_METADATA_FILE])):
            content = files[_TABLE_FILE.format(index)]
            table = FeatureTable(
                {column: NumberFormat(**fields) for column, fields in metadata["key_formats"].items()},
                tuple(metadata["columns"]),
                metadata["overridden_columns"],
                from_parquet(content),
                timestamp_columns=tuple(metadata["timestamp_columns"]),
                version_column=metadata["version_column"],
            )
            vars(table)["parquet_bytes"] = content  # Populate the cached property.
            tables[table.key] = table
        return cls(tables)


def is_not_missing(values: pl.Series) -> pl.Series:
    """Return a mask of the `values` that are not null, NaN or one of `MISSING_TOKENS`."""
    if values.dtype == pl.String:
        return ~values.str.strip_chars().is_in(MISSING_TOKENS).fill_null(True)
    return (values.fill_nan(None) if values.dtype.is_float() else values).is_not_null()


def to_stored_hashes(hashes: np.ndarray, salt: int) -> np.ndarray:
    """Salt `hashes` as a vocabulary does, and map the hash of a missing value to 0."""
    return salt_hashes(hashes, salt) * (hashes != MISSING_TOKEN_HASH)


def _derive_row_salts(key_hashes: np.ndarray, salt: int, salt_count: int) -> np.ndarray:
    """Return salts of shape (rows, salt_count), which cannot be computed from the stored keys."""
    return salt_hashes(key_hashes[:, None] + np.arange(1, 1 + salt_count, dtype=np.uint64), salt)


def _merge_layers(layers: Sequence[Arrays]) -> Arrays:
    """Keep the first row of each key and version in `layers`, sorted so that equal tables are identical."""
    names = [name for name, array in layers[0].items() if array.size]  # Parquet has no zero-width matrices.
    sort_keys = [
        np.concatenate([layer[name] for layer in layers]) for name in ("valid_from", "key") if name in names
    ]
    order = np.lexsort(sort_keys)
    is_first = np.arange(len(order)) == 0
    for values in sort_keys:
        sorted_values = values.take(order)
        is_first[1:] |= sorted_values[1:] != sorted_values[:-1]
    first_indices = order[is_first]
    return {
        name: np.concatenate([layer[name] for layer in layers]).take(first_indices, axis=0) for name in names
    }


def _select_vocabulary_features(feature_spec: FeatureSpec, columns: Collection[str]) -> list[Column]:
    """Return the features of `columns` whose vocabularies a later fit can extend."""
    return [
        feature
        for feature in feature_spec.features
        if feature.column in columns and feature.table and not feature.buckets
    ]


def _hash_oov_values(feature: Column, indices: np.ndarray, rows: Chunk, salt: int) -> np.ndarray:
    """Return the stored hash of each value whose vocabulary index is `OOV_INDEX`, and 0 for the others.

    Both `indices` and the result have shape (rows, feature.index_count).
    """
    has_oov = (indices == OOV_INDEX).any(axis=1)
    with read_column(rows.filter(has_oov), feature.column) as values:
        items = feature.extract_items(values)[0] if feature.has_items else values
        item_hashes = to_stored_hashes(hash_tokens(feature.read(items), feature.number_format), salt)
    hashes = np.zeros(indices.shape, np.uint64)
    hashes[has_oov[:, None] & (indices != PADDING_INDEX)] = item_hashes
    return hashes * (indices == OOV_INDEX)
