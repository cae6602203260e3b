"""Encoding of raw rows as vocabulary indices and dense values."""

import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import accumulate, chain, pairwise, product

import numpy as np

from lit_ctr.columns.ages import AgeFeature
from lit_ctr.columns.column import BufferLayout, Column, EncodedBuffer, EncodeTask, GroupEncoder
from lit_ctr.columns.event_ids import combine_event_parts, format_event_part_name
from lit_ctr.columns.feature_spec import FeatureSpec
from lit_ctr.columns.hashing import CHUNK_SIZE, HashTable, compute_stable_hashes, mix_hashes, salt_hashes
from lit_ctr.columns.labels import read_targets
from lit_ctr.columns.parsing import add_null_columns
from lit_ctr.columns.vocabulary import FIRST_TOKEN_INDEX, VocabularyLookup
from lit_ctr.schema import PADDING_INDEX
from lit_ctr.sources import Chunk
from lit_ctr.utils.threads import thread_map

EncodedArrays = dict[str, np.ndarray]
"""Fixed-width arrays whose first axis is the row.

- Always: `codes` (vocabulary indices), `values` (dense values) and `scenario`.
- `hashes` if the feature spec has `entity_columns`, and `time` if it has a `timestamp_parser`.
- For labeled rows: `label` of shape (rows, labels), `key` (the row hash), and if their columns are
  configured, `weight`, `group`, `position` and `event` (the event id, or 0 if the row has none).
"""

_MAX_CACHED_COLUMN_SETS = 128
"""In addition to one set for each single column."""


class ColumnEncoder:
    """Encodes chunks with the lookup tables of a feature spec. Encoding is read-only and thread-safe.

    Args:
        feature_spec: The fitted features.
        expects_duplicates: Whether to build `VocabularyLookup.frequent_tokens`, which speeds up the lookup of
            repeated values.
        utc_offset: The seconds by which the clock of the `time` column is ahead of UTC.
    """

    def __init__(
        self, feature_spec: FeatureSpec, expects_duplicates: bool = True, utc_offset: float = 0.0
    ) -> None:
        self.feature_spec, self.utc_offset = feature_spec, utc_offset
        features = feature_spec.features
        self._lookup = VocabularyLookup(feature_spec.vocabularies, feature_spec.salt, expects_duplicates)
        hash_columns = {name: index for index, name in enumerate(feature_spec.entity_columns)}
        layout = BufferLayout(
            feature_spec.index_columns,
            feature_spec.value_columns,
            hash_columns,
            self._lookup,
            feature_spec.text_embedders,
        )
        cache = lru_cache(_MAX_CACHED_COLUMN_SETS + len(feature_spec.input_columns))
        self.get_group_encoders = cache(partial(_build_group_encoders, features, layout))
        self.get_array_columns = cache(feature_spec.get_array_columns)
        self._index_count = sum(feature.index_count for feature in features)
        self._value_count = sum(feature.value_count for feature in features)
        self._age_features = [feature for feature in features if isinstance(feature, AgeFeature)]
        scenario_columns = feature_spec.settings.scenario if feature_spec.scenarios else ()
        self.scenario_columns = np.array(
            [feature_spec.index_columns[column].start for column in scenario_columns], np.intp
        )
        """The column of each scenario feature in `codes`."""

    def encode(self, chunk: Chunk, labeled: bool) -> EncodedArrays:
        """Encode the rows of `chunk`, with their labels if `labeled`."""
        return self.assemble_rows(self.encode_features(chunk, hash_rows=labeled), chunk, labeled)

    def encode_features(
        self, chunk: Chunk, hash_rows: bool, columns: frozenset[str] | None = None
    ) -> EncodedBuffer:
        """Encode the features of a chunk.

        Args:
            chunk: The raw rows.
            hash_rows: Whether to compute `row_hashes`.
            columns: The input columns to encode, or None for all. The caller must fill the other features.

        Returns:
            A new buffer.
        """
        row_count, encoders = len(chunk.frame), self.get_group_encoders(columns)
        buffer = self.allocate_buffer(row_count)
        if row_count and encoders:
            input_columns = self.feature_spec.input_columns if columns is None else columns
            chunk = self._add_optional_columns(chunk, input_columns)
            task = EncodeTask(chunk, buffer, hash_rows)
            if row_count == 1:
                with suppress(ValueError, OverflowError):  # `datetime` cannot represent every polars date.
                    task = EncodeTask(chunk, buffer, hash_rows, chunk.frame.row(0, named=True))
            # Batch the columns up to `CHUNK_SIZE` values per call, so that the arrays fit in the CPU cache.
            max_size = max(1, CHUNK_SIZE // row_count)
            calls = [
                (encoder, partition)
                for encoder in encoders
                for partition in encoder.partition_features(max_size)
            ]
            for hash_term in thread_map(lambda call: call[0].encode(call[1], task), calls, row_count):
                if hash_term is not None:
                    buffer.row_hashes[:] += hash_term
        return buffer

    def assemble_rows(self, buffer: EncodedBuffer, chunk: Chunk, labeled: bool) -> EncodedArrays:
        """Combine the features in `buffer` with the metadata of `chunk`, and its labels if `labeled`."""
        spec, metadata = self.feature_spec, {}
        for feature in self._age_features if len(chunk.frame) else ():
            row_times = self.read_row_times(buffer, chunk, labeled)
            codes, ranks = feature.encode_ages(buffer.seconds[feature.column], row_times)
            buffer.codes[spec.index_columns[feature.name].start] = codes
            buffer.values[spec.value_columns[feature.name].start] = ranks
        for name, (column, read_metadata) in spec.get_metadata_readers(labeled).items():
            if name == "time" and column in buffer.seconds:
                metadata[name] = buffer.seconds[column]
            elif column in spec.optional_columns or column in chunk.frame:
                metadata[name] = read_metadata(self._add_optional_columns(chunk, [column]), column)
        return self.pack_rows(buffer, metadata | read_targets(chunk, spec.settings) if labeled else metadata)

    def read_row_times(self, buffer: EncodedBuffer, chunk: Chunk, labeled: bool) -> np.ndarray:
        """Return the time at which each row reads the feature tables, and cache the parsed `time` column.

        Args:
            buffer: The encoded features of `chunk`.
            chunk: The raw rows.
            labeled: Whether the rows are past events, whose missing times are unknown and stay NaN. Otherwise
                a missing time is the current time, truncated to the minute so that a request is repeatable.

        Returns:
            Float64 seconds of shape (rows,).
        """
        parser = self.feature_spec.timestamp_parser
        assert parser is not None
        if parser.column not in buffer.seconds:
            chunk = self._add_optional_columns(chunk, [parser.column])
            buffer.seconds[parser.column] = parser.parse(chunk, parser.column)
        row_times = buffer.seconds[parser.column]
        return row_times if labeled else self.fill_missing_times(row_times)

    def fill_missing_times(self, times: np.ndarray) -> np.ndarray:
        """Return `times` with each NaN replaced by the log's current time, truncated to the minute."""
        return np.where(np.isnan(times), time.time() // 60 * 60 + self.utc_offset, times)

    def allocate_buffer(self, row_count: int) -> EncodedBuffer:
        """Allocate an uninitialized buffer for `row_count` rows."""
        # A power-of-two stride causes cache conflicts during transposition, so pad the stride.
        codes = np.empty((self._index_count, row_count + 16), np.int32)[:, :row_count]
        values = np.empty((self._value_count, row_count + 16), np.float32)[:, :row_count]
        hashes = np.empty((len(self.feature_spec.entity_columns), row_count), np.uint64)
        return EncodedBuffer(codes, values, hashes, np.zeros(row_count, np.uint64), {})

    def pack_rows(self, buffer: EncodedBuffer, extra_arrays: Mapping[str, np.ndarray]) -> EncodedArrays:
        """Transpose `buffer` to row-major arrays, and look up the scenarios.

        Args:
            buffer: The encoded features.
            extra_arrays: Further per-row arrays to include. If they have `label`, the result has `key`.

        Returns:
            The encoded rows.
        """
        scenario = self.find_scenarios(buffer.codes[self.scenario_columns])
        arrays = {"codes": buffer.codes.T.copy(), "values": buffer.values.T.copy(), "scenario": scenario}
        if len(buffer.hashes):
            arrays["hashes"] = buffer.hashes.T.copy()
        if "label" in extra_arrays:
            arrays["key"] = buffer.row_hashes ^ (buffer.row_hashes >> np.uint64(32))
            if self.feature_spec.event_id_columns:
                extra_arrays = self._replace_event_parts(extra_arrays)
        return {**arrays, **extra_arrays}

    def find_scenarios(self, codes: np.ndarray) -> np.ndarray:
        """Map the `codes` of `scenario_columns`, of shape (columns, rows), to int32 scenario ids."""
        if not len(codes):
            return np.zeros(codes.shape[1], np.int32)
        return self._scenario_table.find(_hash_codes(codes)).astype(np.int32)

    def lookup_hashes(self, name: str, hashes: np.ndarray) -> np.ndarray:
        """Convert salted hashes to vocabulary indices.

        Args:
            name: The feature name.
            hashes: Its encoded `hashes`, of any shape.

        Returns:
            Vocabulary indices of the same shape, with `PADDING_INDEX` where the hash is 0.
        """
        feature = self.feature_spec.get_feature(name)
        if feature.buckets:
            codes = FIRST_TOKEN_INDEX + (hashes % np.uint64(feature.buckets)).astype(np.int32)
        else:
            codes = self._lookup.find(hashes.ravel(), compute_stable_hashes([feature.table or name]))
        return np.where(hashes != 0, codes.reshape(hashes.shape), PADDING_INDEX)

    @cached_property
    def _scenario_table(self) -> HashTable:
        """A map from the combined vocabulary indices of the scenario columns to the scenario id."""
        spec, columns = self.feature_spec, self.feature_spec.settings.scenario
        lookup = VocabularyLookup({column: spec.vocabularies[column] for column in columns}, spec.salt)
        hashes = np.array([compute_stable_hashes(tokens) for tokens in spec.scenarios]).T
        codes = map(lookup.find, salt_hashes(hashes, spec.salt), compute_stable_hashes(columns), strict=True)
        return HashTable(_hash_codes(np.array(list(codes))))

    def _replace_event_parts(self, arrays: Mapping[str, np.ndarray]) -> EncodedArrays:
        """Return `arrays` with `event` in place of the hashes of the individual id columns."""
        spec, remaining = self.feature_spec, dict(arrays)
        time_column = spec.timestamp_parser and spec.timestamp_parser.column
        parts = {
            column: arrays["time"]
            if column == time_column
            else remaining.pop(format_event_part_name(column), None)
            for column in spec.event_id_columns
        }
        present_parts = {column: values for column, values in parts.items() if values is not None}
        if len(present_parts) < len(parts):
            return remaining | {"event": np.zeros(len(arrays["label"]), np.uint64)}
        return remaining | {"event": combine_event_parts(present_parts, spec.input_columns, spec.salt)}

    def _add_optional_columns(self, chunk: Chunk, requested_columns: Collection[str]) -> Chunk:
        """Add the optional columns in `requested_columns` that `chunk` lacks, filled with nulls."""
        missing_columns = [
            column
            for column in self.feature_spec.optional_columns
            if column in requested_columns and column not in chunk.frame
        ]
        return add_null_columns(chunk, missing_columns)


def _build_group_encoders(
    features: tuple[Column, ...], layout: BufferLayout, columns: frozenset[str] | None
) -> list[GroupEncoder]:
    """Build one encoder for each `encoder_class` among the `features` of `columns`."""
    groups: dict[type[GroupEncoder], list[Column]] = {}
    for feature in features:
        if columns is None or feature.column in columns:
            groups.setdefault(feature.encoder_class, []).append(feature)
    return [encoder_class(group, layout) for encoder_class, group in groups.items()]


def _hash_codes(codes: np.ndarray) -> np.ndarray:
    """Combine `codes` of shape (columns, rows) into one uint64 key per row."""
    keys = np.zeros(codes.shape[1], np.uint64)
    for column_codes in codes:
        keys = mix_hashes(keys + column_codes.astype(np.uint64))
    return keys


class ValueFlagDetector:
    """Detects missing ("empty"), out-of-vocabulary ("unknown") and "out of range" values in encoded rows.

    Args:
        feature_spec: The fitted features.
        high_churn_features: The features whose out-of-vocabulary values are expected, and not flagged.
    """

    def __init__(self, feature_spec: FeatureSpec, high_churn_features: Collection[str]) -> None:
        parser = feature_spec.timestamp_parser
        time_column = parser.column if parser else None
        # A flag is set if any of its (index column, vocabulary index) pairs matches.
        conditions: dict[tuple[str, str], list[tuple[int, int]]] = {}
        for feature in feature_spec.features:
            for flag, codes in feature.flagged_indices.items():
                # A missing timestamp and a new high-churn id are both normal.
                normal_columns = [time_column] if flag == "empty" else high_churn_features
                if {feature.column, feature.table or feature.column}.isdisjoint(normal_columns):
                    pairs = list(product(feature_spec.index_columns[feature.name], codes))
                    conditions.setdefault((feature.column, flag), pairs)
        # Concatenate the pairs, so that one comparison evaluates all flags.
        self._index_columns, self._codes = np.array([*chain(*conditions.values())], np.int32).reshape(-1, 2).T
        ranges = list(pairwise(accumulate(map(len, conditions.values()), initial=0)))
        self._first_matches, self._last_matches = (np.array(ranges, np.intp).reshape(-1, 2) - [0, 1]).T
        self._long_ranges = {
            index: slice(*bounds) for index, bounds in enumerate(ranges) if bounds[1] - bounds[0] > 2
        }
        dense_columns = {
            (feature.column, "empty"): feature_spec.value_columns[feature.name]
            for feature in feature_spec.features
            if not feature.index_count
        }
        self.keys = list(conditions | dense_columns)
        """The (column, flag) pairs."""
        self._dense_slices = {
            self.keys.index(key): slice(columns.start, columns.stop) for key, columns in dense_columns.items()
        }

    def compute_flags(self, arrays: EncodedArrays) -> np.ndarray:
        """Return a mask of the rows of `arrays` for each of `keys`, of shape (keys, rows)."""
        matches = arrays["codes"].T[self._index_columns] == self._codes[:, None]
        flags = np.empty((len(self.keys), len(arrays["codes"])), bool)
        flags[: len(self._first_matches)] = matches[self._first_matches] | matches[self._last_matches]
        for index, match_range in self._long_ranges.items():
            flags[index] = matches[match_range].any(axis=0)
        for index, columns in self._dense_slices.items():
            flags[index] = arrays["values"][:, columns.start] == 0  # The first value decides most rows.
            (rows,) = flags[index].nonzero()
            flags[index, rows] = ~arrays["values"][rows, columns].any(axis=1)
        return flags
