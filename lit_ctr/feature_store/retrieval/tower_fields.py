"""The division of a retriever's fields between its two towers."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from lit_ctr.columns import FeatureSpec
from lit_ctr.columns.text.feature import VECTOR_NORM, TextFeature
from lit_ctr.feature_store.item_lists import ItemListFeature
from lit_ctr.schema import Field, Schema


class FieldSelection(NamedTuple):
    """The fields of one tower, and their columns in encoded rows."""

    schema: Schema
    """The layout of the tower's `ids` and `dense`."""
    code_columns: list[int]
    value_columns: list[int]
    value_scales: np.ndarray
    """The float32 factor on each value. It restores the unit length of text vectors."""


class TowerFields(NamedTuple):
    """The inputs of each tower. An attribute's name is that of its module."""

    item_tower: FieldSelection
    """The item's id, which is the first field, and then its attributes."""
    query_tower: FieldSelection
    """The user's attributes and the context."""


def split_fields(schema: Schema, feature_spec: FeatureSpec, item: str) -> TowerFields:
    """Divide the fields of `schema` by entity. A list of items has no field, since it is a history."""
    names = {feature.name for feature in feature_spec.features if not isinstance(feature, ItemListFeature)}
    fields = sorted((field for field in schema.fields if field.name in names), key=lambda it: it.name != item)
    return TowerFields(
        _select_fields([field for field in fields if field.entity == "item"], feature_spec),
        _select_fields([field for field in fields if field.entity != "item"], feature_spec),
    )


def _select_fields(fields: Sequence[Field], feature_spec: FeatureSpec) -> FieldSelection:
    id_columns, dense_columns = count(), count()
    renumbered = tuple(
        replace(
            field,
            id_columns=tuple(islice(id_columns, len(field.id_columns))),
            dense_columns=tuple(islice(dense_columns, len(field.dense_columns))),
        )
        for field in fields
    )
    scales = [
        1 / VECTOR_NORM if isinstance(feature_spec.get_feature(field.name), TextFeature) else 1
        for field in fields
        for _ in field.dense_columns
    ]
    return FieldSelection(
        Schema(renumbered),
        [column for field in fields for column in field.id_columns],
        [column for field in fields for column in field.dense_columns],
        np.array(scales, np.float32),
    )
