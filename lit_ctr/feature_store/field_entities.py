"""Assignment of `Field.entity`, from the histories and the feature tables of an encoder."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from lit_ctr.columns import FeatureSpec
from lit_ctr.feature_store.feature_tables import FeatureTables
from lit_ctr.feature_store.feature_view import FeatureView
from lit_ctr.feature_store.item_lists import get_item_list_parsers
from lit_ctr.schema import Entity, Schema


def assign_entities(
    schema: Schema, feature_spec: FeatureSpec, feature_tables: FeatureTables, views: Sequence[FeatureView]
) -> Schema:
    """Return `schema` with the `entity` of each field. A statistic has the entity of its key."""
    by_column = _find_column_entities(feature_spec, feature_tables, views)
    entities = {feature.name: by_column.get(feature.column, "context") for feature in feature_spec.features}
    for view in views:
        for derived in view.get_derived_fields(feature_spec):
            entities.setdefault(derived.name, _get_common_entity(derived.statistic_key, entities))
    entities |= {f"history of {column}": "user" for column in feature_spec.settings.history}
    fields = (replace(field, entity=entities.get(field.name, "context")) for field in schema.fields)
    return replace(schema, fields=tuple(fields))


def _find_column_entities(
    feature_spec: FeatureSpec, feature_tables: FeatureTables, views: Sequence[FeatureView]
) -> dict[str, Entity]:
    """Return the entity of each column that a history relates to, and of the columns of their tables.

    A history and its owner describe the user. The column that its values refer to describes the item.
    """
    settings, tables = feature_spec.settings, feature_tables.tables
    item_columns = dict(settings.shared)
    item_columns |= {column: parser.table for column, parser in get_item_list_parsers(feature_spec).items()}
    owners = [
        tables[key].key_columns
        for column in item_columns
        if (key := feature_tables.key_by_column.get(column))
    ]
    entities: dict[str, Entity] = dict.fromkeys(
        [*item_columns, *settings.history, *(key[0] for key in owners if len(key) == 1)], "user"
    )
    entities |= dict.fromkeys([*item_columns.values(), *settings.history.values()], "item")
    for view in views:
        entities |= view.column_entities
    for table in tables.values():
        entities = dict.fromkeys(table.columns, _get_common_entity(table.key_columns, entities)) | entities
    return entities


def _get_common_entity(names: Iterable[str], entities: Mapping[str, Entity]) -> Entity:
    """Return the entity that all of `names` have, or else "context"."""
    found = {entities.get(name, "context") for name in names}
    return found.pop() if len(found) == 1 else "context"
