"""Resolving the column arguments of a `RetrievalDataModule` against a log and its tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from lit_ctr.columns import EncoderSettings, infer_timestamp_parser
from lit_ctr.columns.parsing import get_column
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.feature_store.retrieval.columns import DEFAULT_LABEL, RetrievalColumns
from lit_ctr.feature_store.table_keys import infer_key_formats, normalize_table_key, resolve_key_columns
from lit_ctr.preprocessor import Preprocessor, TableSources
from lit_ctr.scoring.predictor import SCORE_COLUMN
from lit_ctr.scoring.recommend_request import HISTORY_KEY
from lit_ctr.sources import Source
from lit_ctr.sources.source import format_names, normalize_column_name

DEFAULT_HISTORY_LENGTH = 100
TYPE_OPTIONS = ("categorical", "numeric", "lists", "vectors", "text")
MIN_REPEATED_ITEM_ROWS = 200
"""The number of rows with a repeated item from which a context column is tested for leakage."""
MAX_LEAKING_VALUES_PER_ITEM = 1.01
MAX_MODE_FRACTION = 0.9


def resolve_roles(
    source: Source, tables: TableSources, roles: Mapping[str, Any], settings: Mapping[str, Any]
) -> RetrievalColumns:
    """Return the columns of a first fit, without a salt.

    Args:
        source: The training log.
        tables: The feature tables, by join key.
        roles: The `RetrievalColumns` arguments that were passed.
        settings: The `EncoderSettings` arguments that were passed.
    """
    for option in ("user", "item"):
        if option not in roles:
            raise SettingsError(
                f"`{option}` is required. Pass the name of the {option} id column, one of "
                f"{format_names(source.columns)}."
            )
    label = roles.get("label", source.resolve_column(DEFAULT_LABEL))
    columns = RetrievalColumns(
        _resolve_name(source, roles["user"], "user"),
        _resolve_name(source, roles["item"], "item"),
        _resolve_name(source, roles["time"], "time") if roles.get("time") else None,
        _resolve_name(source, label, "label") if label else None,
        tuple(dict.fromkeys(_resolve_name(source, name, "context") for name in roles.get("context", ()))),
        roles.get("history_length", DEFAULT_HISTORY_LENGTH),
        exclude_seen=roles.get("exclude_seen", True),
        detects_label=roles.get("label") is not False,
    )
    names = [*columns.event_columns, *(name for name in columns.context if name != columns.time)]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise SettingsError(
            f"Column {duplicates[0]!r} is named in two of `user`, `item`, `time`, `label` and `context`. "
            "Give each column one role."
        )
    item_name = _resolve_item_names(roles.get("item_name", ()), tables, columns.item)
    _reject_reserved_name(SCORE_COLUMN, [columns.item, *item_name], "the scores that `recommend` returns")
    _reject_reserved_name(HISTORY_KEY, [columns.user, *columns.context], "the items of a `recommend` context")
    unit, pattern = settings.get("time_unit"), settings.get("time_format")
    if unit and not columns.time:
        raise SettingsError(f"`time_unit={unit!r}` requires `time`. Set `time` to the timestamp column.")
    if (head := next(columns.iter_event_chunks(source, columns.context), None)) is None:
        condition = f" and a positive {columns.label!r}" if columns.label else ""
        raise DataError(
            f"{source.name} has no row with both {columns.user!r} and {columns.item!r}{condition}."
        )
    for name in columns.context:
        _reject_item_attribute(get_column(head, columns.item), get_column(head, name), source)
    parser = infer_timestamp_parser(source, columns.time, unit, pattern) if columns.time else None
    formats = infer_key_formats(head, [columns.user, columns.item])
    return replace(
        columns,
        time_format=parser.format if parser else None,
        user_format=formats[columns.user],
        item_format=formats[columns.item],
        item_name=item_name,
    )


def match_preprocessor(columns: RetrievalColumns, preprocessor: Preprocessor) -> RetrievalColumns:
    """Return `columns` with the salt and the key formats of `preprocessor`, so that their keys agree."""
    tables = preprocessor.feature_tables.tables
    formats: dict[str, Any] = {
        f"{role}_format": tables[name].key_formats[name]
        for role, name in (("user", columns.user), ("item", columns.item))
        if name in tables
    }
    return replace(columns, salt=preprocessor.feature_spec.salt, **formats)


def build_encoder_settings(
    source: Source, columns: RetrievalColumns, tables: TableSources, settings: Mapping[str, Any]
) -> EncoderSettings:
    """Return the settings that fit a preprocessor on an `EventSource` of `source`, joined with `tables`."""
    for key in tables:
        _check_table_key(resolve_key_columns(key, source), columns)
    table_columns = [name for table in tables.values() for name in table.columns]
    available = set(
        map(normalize_column_name, [columns.user, columns.item, *columns.context, *table_columns])
    )
    unused = {normalize_column_name(name) for name in source.columns} - available
    for option in (*TYPE_OPTIONS, "features"):
        for name in settings.get(option, ()):
            if normalize_column_name(name) in unused:
                raise SettingsError(
                    f"`{option}` names {name!r}, a column of {source.name} that is not an input. If it "
                    f"describes the item or the user, move it to a table, as in tables={{{columns.item!r}: "
                    "...}. If it describes the request, add it to `context`."
                )
    # A user is represented by their history and attributes, so the user's id has no embedding.
    ignore = [name for name in settings.get("ignore", ()) if normalize_column_name(name) not in unused]
    categorical = [
        name for name in settings.get("categorical", ()) if source.resolve_column(name) != columns.user
    ]
    overrides = {
        "label": None,
        "ignore": [*ignore, columns.user],
        "categorical": [*categorical, columns.item],
    }
    if "features" in settings:
        overrides["features"] = [*settings["features"], columns.item, *columns.context]
    arguments: dict[str, Any] = {"min_count": 1, **settings, **overrides, "time_unit": None}
    return EncoderSettings(**arguments)


def check_unchanged(
    encoder_settings: EncoderSettings, columns: RetrievalColumns, passed: Mapping[str, Any]
) -> None:
    """Raise `SettingsError` if an argument in `passed` contradicts the columns of a trained model."""

    def normalize(value: Any) -> Any:
        if isinstance(value, str):
            return normalize_column_name(value)
        return set(map(normalize, value)) if isinstance(value, Sequence | Mapping) else value or None

    for option, value in passed.items():
        if option in (*TYPE_OPTIONS, "features"):
            trained = getattr(encoder_settings, option) or ()
            is_equal = normalize(value) <= normalize([*trained, columns.user])
        elif option in ("user", "item", "time", "context", "item_name", "history_length"):
            trained = getattr(columns, option)
            is_equal = normalize(value) == normalize(trained)
        else:
            continue
        if not is_equal:
            raise SettingsError(
                f"`{option}` is {value!r}, but the model was trained with {trained!r}. Omit `{option}`, or "
                "fit a new model."
            )


def _resolve_name(source: Source, name: str, option: str) -> str:
    if not isinstance(name, str):
        raise SettingsError(f"`{option}` must be a column name, not {name!r}.")
    if (column := source.resolve_column(name)) is None:
        raise DataError(
            f"{source.name} has no column {name!r}, named in `{option}`. "
            f"Available columns: {format_names(source.columns)}."
        )
    return column


def _resolve_item_names(names: Sequence[str], tables: TableSources, item: str) -> tuple[str, ...]:
    item_tables = [
        table for key, table in tables.items() if normalize_table_key(key) == normalize_table_key(item)
    ]
    if names and not item_tables:
        raise SettingsError(
            f"`item_name` is {names!r}, but `tables` has no table of {item!r}. Pass that table."
        )
    return tuple(dict.fromkeys(_resolve_name(item_tables[0], name, "item_name") for name in names))


def _reject_reserved_name(reserved_name: str, names: Sequence[str], purpose: str) -> None:
    for name in names:
        if normalize_column_name(name) == reserved_name:
            raise SettingsError(f"The column name {name!r} is reserved for {purpose}. Rename that column.")


def _check_table_key(key_columns: Sequence[str], columns: RetrievalColumns) -> None:
    if columns.item in key_columns and len(key_columns) > 1:
        raise SettingsError(
            f"`tables` has the key {tuple(key_columns)}, but a retriever encodes each item independently of "
            "the request. Remove that table, and use it in the ranking model."
        )
    if unknown := set(key_columns) - {columns.user, columns.item, *columns.context}:
        raise SettingsError(
            f"`tables` has the key {min(unknown)!r}, which is not `user`, `item` or in `context`. If that "
            f"table describes items, join it into the table of {columns.item!r}."
        )


def _reject_item_attribute(items: pl.Series, values: pl.Series, source: Source) -> None:
    """Raise if a context column is determined by the item, which would reveal the target to the query."""
    frame = pl.DataFrame({"item": items, "value": values.to_frame().hash_rows()})
    frame = frame.filter(pl.col("item").is_duplicated())
    if len(frame) < MIN_REPEATED_ITEM_ROWS:
        return
    is_almost_constant = frame["value"].unique_counts().to_numpy().max() > MAX_MODE_FRACTION * len(frame)
    values_per_item = frame.n_unique() / frame["item"].n_unique()
    if values_per_item <= MAX_LEAKING_VALUES_PER_ITEM and not is_almost_constant:
        raise DataError(
            f"{source.name}: {values.name!r}, named in `context`, has one value for each {items.name!r}, so "
            f"it reveals the item to predict. Move it to a table, as in tables={{{items.name!r}: ...}}."
        )
