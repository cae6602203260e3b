"""Reading the context of a `recommend` call: a user, a bare history, or both."""

import re
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from lit_ctr.columns.parsing import add_null_columns
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError
from lit_ctr.feature_store.retrieval.catalog import UNKNOWN_ITEM
from lit_ctr.feature_store.retrieval.events import Events
from lit_ctr.feature_store.retrieval.view import RetrievalView
from lit_ctr.scoring.drift import UnknownValuesWarning
from lit_ctr.scoring.item_names import ItemNameIndex
from lit_ctr.sources import Chunk, Source
from lit_ctr.sources.records import create_column_reader, create_dict_reader
from lit_ctr.sources.source import format_names, format_value, normalize_column_name
from lit_ctr.utils.logging import emit_warning

HISTORY_KEY = "history"
_TEXT_ID_PATTERN = re.compile(r"[^\s\d]*\d\S*")
"""Matches a word with a digit. If it matches no item, it is an unknown id and not a misspelled name."""
_NUMERIC_ID_PATTERN = re.compile(r"-?\d+(?:\.\d+)?")
"""Replaces `_TEXT_ID_PATTERN` if the catalog's ids are numbers."""
_MIN_KEY_SIMILARITY = 0.8
"""The `difflib` ratio from which an unknown key is a misspelling of the user column or `HISTORY_KEY`."""


class RecommendRequest(NamedTuple):
    """A parsed context."""

    row: Chunk
    """One row, with the user column and the other columns of the context that the retriever reads."""
    events: Events
    """The history to continue, oldest first."""
    seen_keys: np.ndarray
    """The keys of the items of `events`, and of the user's stored history."""


def list_context_keys(encoder: Encoder) -> list[str]:
    """Return the keys of a context that the retriever of `encoder` reads."""
    columns, spec = encoder.require_retrieval_view().columns, encoder.feature_spec
    fields = encoder.tower_fields.query_tower.schema.fields
    keys = [columns.user, HISTORY_KEY, columns.time, *columns.context]
    return list(
        dict.fromkeys(filter(None, [*keys, *(spec.get_feature(field.name).column for field in fields)]))
    )


def read_request(
    encoder: Encoder, context: Mapping[str, Any], get_name_index: Callable[[], ItemNameIndex]
) -> RecommendRequest:
    """Parse `context`. `get_name_index` is called only if its history has names.

    Raises:
        DataError: If a value is invalid, or `context` has a misspelled key or only unknown keys.
    """
    view, known_keys = encoder.require_retrieval_view(), list_context_keys(encoder)
    if not isinstance(context, Mapping):
        raise DataError(
            f"`context` must be a dict with {view.columns.user!r} or {HISTORY_KEY!r}, not "
            f"{format_value(context)}."
        )
    history_keys = [key for key in context if normalize_column_name(str(key)) == HISTORY_KEY]
    values = {key: value for key, value in context.items() if key not in history_keys}
    source = Source([create_dict_reader([values] if values else [], "the context")])
    source.reject_nested_values(known_keys)
    columns = [key for key in known_keys if source.resolve_column(key)]
    if context and not (columns or history_keys):
        raise DataError(
            f"The context has only {format_names(list(map(str, context)))}, which this retriever does not "
            f"read. Pass any of {format_names(known_keys)}."
        )
    if not history_keys and view.columns.user not in columns:
        _reject_misspelled_keys(context, view.columns.user, known_keys)
    if columns:
        row = add_null_columns(next(source.chunks(columns)), {view.columns.user}.difference(columns))
    else:
        row = Chunk(pl.Series(view.columns.user, [None], pl.String).to_frame(), source.name, np.ones(1, int))
    stored_events = view.select_users(view.columns.hash_users(row))
    if not history_keys or (history := context[history_keys[0]]) is None:
        return RecommendRequest(row, stored_events, stored_events.items)
    keys = _hash_history(view, history, get_name_index)
    events = Events(np.zeros_like(keys), keys, np.full(len(keys), np.nan))
    return RecommendRequest(row, events, np.concatenate([keys, stored_events.items]))


def _reject_misspelled_keys(context: Mapping[str, Any], user: str, known_keys: Iterable[str]) -> None:
    """Raise `DataError` if an unknown key resembles `user` or `HISTORY_KEY`, which `context` both lacks."""
    known_names = set(map(normalize_column_name, known_keys))
    for key in context:
        if (name := normalize_column_name(str(key))) in known_names:
            continue
        for expected_key in (user, HISTORY_KEY):
            if get_close_matches(name, [normalize_column_name(expected_key)], 1, _MIN_KEY_SIMILARITY):
                raise DataError(
                    f"The context has the unknown key {format_value(key)}, and lacks {expected_key!r}. "
                    f"Correct the key, or pass {expected_key!r} as null for a new user."
                )


def _hash_history(
    view: RetrievalView, history: Any, get_name_index: Callable[[], ItemNameIndex]
) -> np.ndarray:
    """Return the key of each of the ids and names in `history`."""
    if isinstance(history, str | bytes | Mapping) or not isinstance(history, Iterable):
        raise DataError(
            f"`{HISTORY_KEY}` must be a list of items, oldest first, not {format_value(history)}."
        )
    entries, catalog, item = list(history), view.catalog, view.columns.item
    source = Source([create_column_reader({item: entries}, f"`{HISTORY_KEY}`")])
    source.reject_nested_values([item], allow_fields=False)
    keys = np.concatenate([np.zeros(0, np.uint64), *map(view.columns.hash_items, source.chunks([item]))])
    is_known = catalog.find_indices(keys) != UNKNOWN_ITEM
    # If ids are numbers, text is first read as a name: "1984" is a title, and 1984 is an id.
    is_id = is_known & (not catalog.ids.dtype.is_numeric())
    offsets = [offset for offset, entry in enumerate(entries) if isinstance(entry, str) and not is_id[offset]]
    if catalog.names.width and offsets:
        name_index, names = get_name_index(), list(dict.fromkeys(entries[offset] for offset in offsets))
        id_pattern = _NUMERIC_ID_PATTERN if catalog.ids.dtype.is_numeric() else _TEXT_ID_PATTERN
        matches = dict(zip(names, name_index.find_matches(names), strict=True))
        id_names = {name for name in names if id_pattern.fullmatch(name)}
        # If all text is numbers and one of them is no name, they are ids, as in ["13", "1984"].
        is_id_list = len(id_names) == len(names) and any(
            is_known[offset] and not len(matches[entries[offset]]) for offset in offsets
        )
        indices = {
            name: name_index.select_match(name, matches[name])
            for name in names
            if name not in id_names or (len(matches[name]) and not is_id_list)
        }
        for offset in offsets:
            if (index := indices.get(entries[offset])) is not None:
                keys[offset], is_known[offset] = catalog.keys[index], True
    if entries and not is_known.any():
        emit_warning(
            f"No item of `{HISTORY_KEY}`, such as {format_value(entries[0])}, is a known {item!r}, so the "
            "result is that of an empty history.",
            UnknownValuesWarning,
            stacklevel=5,
        )
    return keys
