"""Histories whose items are rows of a feature table: their keys in encoded rows, and their model inputs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice

import numpy as np

from lit_ctr.columns import EncodedArrays, FeatureSpec
from lit_ctr.columns.lists import MultiHotFeature
from lit_ctr.columns.parsing import get_column
from lit_ctr.feature_store.feature_tables import FeatureTable, FeatureTables, is_not_missing, to_stored_hashes
from lit_ctr.feature_store.feature_view import InputBuilder
from lit_ctr.feature_store.history_groups import find_runs, gather_history, repeat_runs
from lit_ctr.feature_store.item_attributes import ItemAttributes
from lit_ctr.feature_store.item_lists import (
    ItemListFeature,
    get_item_keys_name,
    get_item_list_parsers,
    hash_item_list,
)
from lit_ctr.feature_store.raw_table import RawTable
from lit_ctr.feature_store.table_keys import hash_keys
from lit_ctr.history_spec import HistoryArrays, HistorySpec
from lit_ctr.schema import Field, Schema
from lit_ctr.sources import Chunk


@dataclass(frozen=True, eq=False)
class ItemHistory:
    """One history, with the table that describes its items. A subclass defines where the items come from."""

    spec: HistorySpec
    table: FeatureTable
    attributes: ItemAttributes

    @cached_property
    def compacted(self) -> ItemHistory:
        """This history on `table.compacted`, whose row indices depend only on the table's content."""
        return self if self.table.base is None else replace(self, table=self.table.compacted)

    def encode_keys(self, chunks: Sequence[Chunk]) -> EncodedArrays:
        """Return the keys that encoded rows store for this history, each of shape (rows or 1, columns).

        Args:
            chunks: The raw rows, then the request context if there is one.
        """
        return {_get_row_keys_name(self.table): self._hash_row_keys(self.table, chunks)}

    @property
    def table_key_arrays(self) -> dict[str, str]:
        """The arrays of `encode_keys` that hold the stored key of a table, with that table's join key."""
        return {_get_row_keys_name(self.table): self.table.key}

    def get_array_names(self, column: str) -> list[str]:
        """Return the arrays of `encode_keys` that encode `column`."""
        return [_get_row_keys_name(self.table)] if column == self.table.key else []

    def read_items(self, encoded: EncodedArrays) -> tuple[np.ndarray, np.ndarray]:
        """Return the stored keys of the items, of shape (rows, length), and `HistoryArrays.ages`."""
        raise NotImplementedError

    def get_id_feature(self, high_churn_features: Collection[str]) -> str | None:
        """Return the feature whose embeddings the items need, if no other component looks them up."""
        return None

    def append_inputs(
        self, inputs: InputBuilder, encoded: EncodedArrays, high_churn_features: Collection[str]
    ) -> HistoryArrays[np.ndarray]:
        """Append the columns that `extend_schema` adds to `inputs`, and return the history's own arrays."""
        (keys, ages), times = self.read_items(encoded), _read_row_times(self.table, encoded)
        # The rows of a request have the same history, so it is looked up once.
        if times is not None:
            starts, lengths = find_runs(keys, times[:, None])
            item_rows = self.table.find_row_indices(keys[starts], times[starts, None])
        else:
            starts, lengths = find_runs(keys)
            item_rows = self.table.find_row_indices(keys[starts])
        if name := self.get_id_feature(high_churn_features):
            codes = inputs.column_encoder.lookup_hashes(name, keys[starts])
            ids = inputs.column_encoder.feature_spec.to_feature_embedding_indices(name, codes)
            inputs.ids.append(repeat_runs(ids, lengths))
        inputs.dense.append(np.zeros((len(keys), self.spec.output_count), np.float32))
        target_rows = self.table.find_row_indices(encoded[_get_row_keys_name(self.table)][:, 0], times)
        target = self.attributes.compute_tokens(self.table, target_rows, encoded)
        return HistoryArrays(repeat_runs(item_rows.astype(np.int32), lengths), ages, target)

    def gather_items(self, arrays: HistoryArrays[np.ndarray]) -> dict[str, np.ndarray]:
        """Return the `GatheredHistory` of `arrays`, a result of `append_inputs`, by array name."""
        return self.spec.to_batch(gather_history(arrays, self.take_attributes))

    def take_attributes(self, row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens and the values of the rows of `table` at `row_indices`."""
        return self.attributes.take_rows(self.table, row_indices)

    def contains_own_item(self, encoded: EncodedArrays) -> np.ndarray:
        """Return a mask of the rows of `encoded` whose history has their own item."""
        own_keys = encoded[_get_row_keys_name(self.table)]
        return ((self.read_items(encoded)[0] == own_keys) & (own_keys != 0)).any(axis=1)

    def _hash_row_keys(self, table: FeatureTable, chunks: Sequence[Chunk]) -> np.ndarray:
        return to_stored_hashes(hash_keys(chunks, table.key_formats), self.attributes.feature_spec.salt)[
            :, None
        ]


@dataclass(frozen=True, eq=False)
class ListHistory(ItemHistory):
    """A history in a list column, of the rows or of another table. A row's list overrides a table's."""

    parser: MultiHotFeature
    list_table: FeatureTable | None

    def encode_keys(self, chunks: Sequence[Chunk]) -> EncodedArrays:
        arrays, column = super().encode_keys(chunks), self.parser.column
        chunk = next((chunk for chunk in chunks if column in chunk.frame), None)
        if chunk:
            hashes = hash_item_list(self.parser, chunk)
            arrays[get_item_keys_name(column)] = to_stored_hashes(hashes, self.attributes.feature_spec.salt)
        if self.list_table is not None:
            keys = self._hash_row_keys(self.list_table, chunks)
            if chunk:  # The key 0 selects an empty list.
                keys = keys * ~is_not_missing(get_column(chunk, column)).to_numpy()[:, None]
            arrays[self._owner_keys_name] = keys
        return arrays

    @property
    def table_key_arrays(self) -> dict[str, str]:
        owner = {} if self.list_table is None else {self._owner_keys_name: self.list_table.key}
        return super().table_key_arrays | owner

    def get_array_names(self, column: str) -> list[str]:
        if column == self.parser.column:
            return [get_item_keys_name(column), self._owner_keys_name]
        return super().get_array_names(column)

    def read_items(self, encoded: EncodedArrays) -> tuple[np.ndarray, np.ndarray]:
        name, row_count = get_item_keys_name(self.parser.column), len(encoded["scenario"])
        ages = repeat_runs(np.zeros((1, 1), np.float32), np.array([row_count]))
        if self.list_table is None:
            return encoded.get(name, np.zeros((row_count, self.spec.length), np.uint64)), ages
        times = _read_row_times(self.list_table, encoded)
        owner_rows = self.list_table.find_row_indices(encoded[self._owner_keys_name][:, 0], times)
        starts, lengths = find_runs(owner_rows[:, None], *([encoded[name]] if name in encoded else []))
        keys = self.list_table.take_rows(name, owner_rows[starts])
        if name in encoded:
            keys += encoded[name][starts]
        return repeat_runs(keys, lengths), ages

    def get_id_feature(self, high_churn_features: Collection[str]) -> str | None:
        feature_spec, name = self.attributes.feature_spec, self.table.key
        if name in high_churn_features or name not in feature_spec.vocabularies:
            return None
        is_item_list = isinstance(feature_spec.get_feature(self.spec.name), ItemListFeature)
        item = feature_spec.get_feature(name)
        return name if is_item_list and item.is_target_encodable and not item.buckets else None

    @property
    def _owner_keys_name(self) -> str:
        return f"owner of {self.parser.column}"


@dataclass(frozen=True, eq=False)
class ClickHistory(ItemHistory):
    """An entry of the `history` setting, whose items are point-in-time features."""

    history_index: int

    def read_items(self, encoded: EncodedArrays) -> tuple[np.ndarray, np.ndarray]:
        keys, seconds = (encoded[name][:, self.history_index] for name in ("history", "history_age"))
        starts, lengths = find_runs(keys, seconds)
        keys, ages = keys[starts], np.log1p(seconds[starts] / np.float32(3600))
        if bucket_count := self.attributes.feature_spec.get_feature(self.table.key).buckets:
            keys = _restore_table_keys(keys, bucket_count, self.table)
        return repeat_runs(keys, lengths), repeat_runs(ages, lengths)


def select_item_tables(feature_spec: FeatureSpec, tables: Sequence[RawTable]) -> tuple[str, ...]:
    """Return the join keys of the `tables` to whose items a history of a new `feature_spec` refers."""
    settings = feature_spec.settings
    item_columns = {*settings.shared.values(), *settings.history.values()}
    item_columns |= {
        feature.item_column for feature in feature_spec.features if isinstance(feature, ItemListFeature)
    }
    return tuple(table.key for table in tables if table.key in item_columns)


def build_item_histories(feature_spec: FeatureSpec, feature_tables: FeatureTables) -> tuple[ItemHistory, ...]:
    """Return the histories whose items are in one of `feature_spec.item_tables`."""
    tables, histories = feature_tables.tables, list[ItemHistory]()

    def describe_history(
        name: str, key: str, length: int, has_ages: bool
    ) -> tuple[HistorySpec, FeatureTable, ItemAttributes]:
        attributes = ItemAttributes(feature_spec, tables[key].columns)
        spec = HistorySpec(
            name,
            key,
            f"history_{len(histories)}",
            length,
            has_ages,
            1 + len(attributes.categoricals),
            tuple(feature.index_count for feature in attributes.lists),
            tuple(feature_spec.value_columns[feature.name].start for feature in attributes.numbers),
            tuple(feature_spec.value_columns[feature.name] for feature in attributes.vectors),
        )
        return spec, tables[key], attributes

    for column, parser in get_item_list_parsers(feature_spec).items():
        list_key = feature_tables.key_by_column.get(column)
        description = describe_history(column, parser.table, parser.index_count, has_ages=False)
        histories.append(ListHistory(*description, parser, tables[list_key] if list_key else None))
    settings = feature_spec.settings
    for index, (entity, item) in enumerate(settings.history.items()):
        if item in feature_spec.item_tables:
            description = describe_history(
                f"history of {entity}", item, settings.click_history_length, has_ages=True
            )
            histories.append(ClickHistory(*description, index))
    return tuple(histories)


def encode_history_keys(
    histories: Sequence[ItemHistory], chunk: Chunk, request_context: Chunk | None
) -> EncodedArrays:
    """Return the arrays that `histories` add to the encoded rows of `chunk`."""
    chunks = [chunk, request_context] if request_context else [chunk]
    return {
        name: np.broadcast_to(keys, (len(chunk.frame), keys.shape[1]))
        for history in histories
        for name, keys in history.encode_keys(chunks).items()
    }


def extend_schema(
    schema: Schema, histories: Sequence[ItemHistory], high_churn_features: Collection[str]
) -> Schema:
    """Return `schema` with the columns of `ItemHistory.append_inputs`, which follow all others."""
    fields = {field.name: field for field in schema.fields}
    free_id_columns, free_dense_columns = count(schema.id_column_count), count(schema.dense_count)
    for history in histories:
        spec = history.spec
        if item := history.get_id_feature(high_churn_features):
            fields[spec.name] = replace(
                fields[spec.name],
                table=fields[item].table,
                size=fields[item].size,
                id_columns=tuple(islice(free_id_columns, spec.length)),
                attends_to=list(fields).index(item),
            )
        for name, output_count in spec.output_counts.items():
            fields[name] = Field(name, dense_columns=tuple(islice(free_dense_columns, output_count)))
    return replace(
        schema, fields=tuple(fields.values()), histories=tuple(history.spec for history in histories)
    )


def _get_row_keys_name(table: FeatureTable) -> str:
    return f"key of {table.key}"


def _read_row_times(table: FeatureTable, encoded: EncodedArrays) -> np.ndarray | None:
    """Return the time of each row if `table` is versioned, and otherwise None."""
    return encoded["time"] if table.is_versioned else None


def _restore_table_keys(hashes: np.ndarray, bucket_count: int, table: FeatureTable) -> np.ndarray:
    """Map the `hashes` of a hashed column, whose remainders are their buckets, to the keys of `table`."""
    lower_bounds, keys = hashes - hashes % np.uint64(bucket_count), np.zeros_like(hashes)
    for layer in table.layers:
        candidates = layer.arrays["key"].take(layer.arrays["key"].searchsorted(lower_bounds), mode="clip")
        keys = np.where(candidates - lower_bounds < bucket_count, candidates, keys)
    return keys
