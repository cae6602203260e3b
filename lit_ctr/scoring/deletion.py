"""Deleting an entity, such as a user, from an encoder.

The schema and every other index are unchanged, so the same weights score a deleted id as an unknown one. Its
embedding is then unreachable, and `hub.erasure` and `nn.erasure` overwrite it.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from lit_ctr.columns.hashing import MISSING_TOKEN_HASH
from lit_ctr.columns.lists import MultiHotFeature
from lit_ctr.columns.parsing import (
    NumberFormat,
    flatten_lists,
    get_column,
    parse_lists,
    raise_on_invalid,
    read_column,
)
from lit_ctr.encoder import Encoder
from lit_ctr.errors import SettingsError
from lit_ctr.feature_store.entity_deletion import (
    DeletedEntities,
    delete_from_table,
    delete_from_target_encoder,
    select_id_features,
)
from lit_ctr.feature_store.feature_tables import FeatureTables, is_not_missing
from lit_ctr.feature_store.item_lists import get_item_list_parsers
from lit_ctr.feature_store.table_keys import hash_key_column
from lit_ctr.sources import Chunk, Source
from lit_ctr.sources.records import create_column_reader
from lit_ctr.sources.source import format_names, normalize_column_name


def resolve_id_column(encoder: Encoder, column: str) -> str:
    """Return the id column of `encoder` that `column` names. For a `shared` list, that is its item column.

    Raises:
        SettingsError: If `column` is not an id, list or key column of the model, or is a scenario.
    """
    feature_spec = encoder.feature_spec
    id_columns = {name: name for name in encoder.preprocessor.feature_tables.key_columns}
    id_columns |= {name: name for name in _get_retrieval_formats(encoder)}
    for table in feature_spec.vocabularies:
        id_columns |= {feature.column: table for feature in select_id_features(feature_spec, table)}
    normalized_columns = {normalize_column_name(name): table for name, table in id_columns.items()}
    if (id_column := normalized_columns.get(normalize_column_name(str(column)))) is None:
        raise SettingsError(
            f"Cannot delete values of {column!r}, which is not an id column of this model. "
            f"Its id columns are {format_names([*id_columns])}."
        )
    if id_column in feature_spec.settings.scenario:
        raise SettingsError(
            f"Cannot delete values of {column!r}, which is a scenario column: the network may have layers "
            "for each scenario. Train a new model without those rows."
        )
    return id_column


def hash_entity_ids(encoder: Encoder, column: str, values: Any) -> np.ndarray:
    """Hash ids without a salt, so that the result also identifies them in a later model.

    Args:
        encoder: Defines how the ids are normalized.
        column: The id column.
        values: One id, or an iterable of ids.

    Returns:
        The distinct uint64 hashes of every normalized form of the ids.

    Raises:
        SettingsError: If `resolve_id_column` rejects `column`.
        DataError: If a value is missing or is not a scalar.
    """
    column = resolve_id_column(encoder, column)
    is_scalar = isinstance(values, str | bytes) or not isinstance(values, Iterable)
    source = Source([create_column_reader({column: [values] if is_scalar else list(values)}, "`values`")])
    source.reject_nested_values([column])
    id_hashes = [np.zeros(0, np.uint64)]
    for chunk in source.chunks([column]):
        id_hashes.append((hashes := _hash_normalized_forms(encoder, column, chunk)).ravel())
        with read_column(chunk, column) as ids:
            problem = "is a missing value. Pass the ids to delete"
            raise_on_invalid((hashes == MISSING_TOKEN_HASH).any(axis=0), ids, problem)
    return np.unique(np.concatenate(id_hashes))


def delete_from_chunk(encoder: Encoder, column: str, chunk: Chunk, id_hashes: np.ndarray) -> Chunk:
    """Drop the raw rows whose `column` is one of the ids, and remove the ids from the lists of other rows.

    Args:
        encoder: Defines how the ids are normalized, and which list columns hold them.
        column: The id column.
        chunk: Raw rows, which may lack any column.
        id_hashes: A result of `hash_entity_ids`.

    Returns:
        A new chunk, or `chunk` itself if it has none of the ids.
    """
    column, feature_spec = resolve_id_column(encoder, column), encoder.feature_spec
    features = [*select_id_features(feature_spec, column), *get_item_list_parsers(feature_spec).values()]
    parsers = {
        normalize_column_name(feature.column): feature
        for feature in features
        if isinstance(feature, MultiHotFeature) and feature.table == column
    }

    def match_ids(ids: pl.Series) -> np.ndarray:
        id_chunk = Chunk(ids.to_frame(column), chunk.name, np.arange(1, 1 + len(ids)))
        if ids.name in chunk.uuid_columns:
            id_chunk = replace(id_chunk, uuid_columns=[column])
        return np.isin(_hash_normalized_forms(encoder, column, id_chunk), id_hashes).any(axis=0)

    for name in chunk.frame.columns:
        if parser := parsers.get(normalize_column_name(name)):
            with read_column(chunk, name) as values:
                lists = _remove_list_items(values, parser, match_ids)
            if lists is not values:
                chunk = replace(chunk, frame=chunk.frame.with_columns(lists.alias(name)))
        elif normalize_column_name(name) == normalize_column_name(column):
            is_match = match_ids(get_column(chunk, name))
            chunk = chunk.filter(~is_match) if is_match.any() else chunk
    return chunk


def delete_from_encoder(encoder: Encoder, column: str, id_hashes: np.ndarray) -> Encoder:
    """Return a snapshot of `encoder` without the ids. A repeated call changes no feature.

    Args:
        encoder: It is not modified.
        column: The id column.
        id_hashes: A result of `hash_entity_ids`, for this or another encoder.

    Raises:
        SettingsError: If the ids of `column` cannot be deleted.
    """
    column = resolve_id_column(encoder, column)
    feature_spec, tables = encoder.feature_spec, encoder.preprocessor.feature_tables.tables
    deleted = DeletedEntities(feature_spec, column, id_hashes)
    if len(deleted.vocabulary_indices):
        vocabulary = feature_spec.vocabularies[column].delete_tokens(deleted.vocabulary_indices)
        feature_spec = replace(feature_spec, vocabularies={**feature_spec.vocabularies, column: vocabulary})
    feature_tables = FeatureTables({key: delete_from_table(table, deleted) for key, table in tables.items()})
    preprocessor = replace(encoder.preprocessor, feature_spec=feature_spec, feature_tables=feature_tables)
    updated = replace(encoder, preprocessor=preprocessor)
    if encoder.target_encoder:
        updated = updated.replace_feature_view(delete_from_target_encoder(encoder.target_encoder, deleted))
    if encoder.point_in_time_view and deleted.entity_hashes:
        view = encoder.point_in_time_view.delete_entities(deleted.entity_hashes, _list_entity_hashes(encoder))
        updated = updated.replace_feature_view(view)
    if encoder.retrieval_view:
        retrieval_view = encoder.retrieval_view.delete_entities(column, deleted.stored_hashes)
        updated = updated.replace_feature_view(retrieval_view)
    return updated.snapshot()


def _get_retrieval_formats(encoder: Encoder) -> dict[str, NumberFormat]:
    """Return the formats of a retriever's user and item columns, which need not be features."""
    if not encoder.retrieval_view:
        return {}
    columns = encoder.retrieval_view.columns
    return {columns.user: columns.user_format, columns.item: columns.item_format}


def _remove_list_items(
    values: pl.Series, parser: MultiHotFeature, match_ids: Callable[[pl.Series], np.ndarray]
) -> pl.Series:
    """Return `values` as native lists without the items that `match_ids` selects, if it selects any."""
    lists = parse_lists(values, parser.separator)
    items = flatten_lists(lists)
    is_deleted = match_ids(parser.strip_weights(items).alias(values.name))
    if not is_deleted.any():
        return values
    kept = lists.list.eval(
        pl.element().filter(~pl.element().is_in(items.filter(is_deleted).implode()).fill_null(False))
    )
    return kept.zip_with(is_not_missing(values), kept.clear(len(kept)))


def _hash_normalized_forms(encoder: Encoder, column: str, chunk: Chunk) -> np.ndarray:
    """Hash `column` as each vocabulary and table key would, with shape (formats, rows)."""
    feature_spec, tables = encoder.feature_spec, encoder.preprocessor.feature_tables.tables.values()
    formats = [
        *(feature.number_format for feature in select_id_features(feature_spec, column)),
        *(table.key_formats[column] for table in tables if column in table.key_formats),
        *filter(None, [_get_retrieval_formats(encoder).get(column)]),
    ]
    # A column that mixes UUIDs with other ids stores each UUID in the letter case of the input.
    formats += [replace(formats[0], uuid_case="lower"), replace(formats[0], uuid_case="upper")]
    if feature_spec.hex_uuids:
        chunk = chunk.with_hex_uuids()
    return np.stack([hash_key_column(chunk, column, id_format) for id_format in dict.fromkeys(formats)])


def _list_entity_hashes(encoder: Encoder) -> dict[int, np.ndarray]:
    """Return the hashes that the vocabularies and tables have for each entity column, by its index."""
    feature_spec, entity_hashes = encoder.feature_spec, {}
    for index, feature in enumerate(map(feature_spec.get_feature, feature_spec.entity_columns)):
        entity_hashes[index] = feature_spec.vocabularies[feature.table or feature.name].hashes
    for table in encoder.preprocessor.feature_tables.tables.values():
        arrays = table.compacted.arrays
        for column, index in enumerate(feature_spec.get_array_columns(table.columns)["hashes"]):
            entity_hashes[index] = np.union1d(entity_hashes[index], arrays["hashes"][:, column])
        if table.key in feature_spec.entity_columns:
            index = feature_spec.entity_columns.index(table.key)
            entity_hashes[index] = np.union1d(entity_hashes[index], arrays["key"])
    return entity_hashes
