"""The columns of a log that define its events, and how they are read."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from lit_ctr.columns import EncoderSettings, TimestampParser, check_binary_labels, compute_time_sort_keys
from lit_ctr.columns.labels import read_targets
from lit_ctr.columns.parsing import NumberFormat, get_column, read_column, to_text
from lit_ctr.feature_store.feature_tables import is_not_missing, to_stored_hashes
from lit_ctr.feature_store.retrieval.catalog import Catalog, cast_ids, concatenate_ids
from lit_ctr.feature_store.retrieval.events import Events
from lit_ctr.feature_store.table_keys import DEFAULT_KEY_FORMAT, hash_key_column
from lit_ctr.sources import Chunk, Source
from lit_ctr.sources.delimited import DelimitedFile

DEFAULT_LABEL = "click"
MIN_POSITIVE_LABEL = 0.5


@dataclass(frozen=True)
class RetrievalColumns:
    """The roles of a log's columns. `RetrievalDataModule` documents the first six fields as arguments."""

    user: str
    item: str
    time: str | None
    label: str | None
    context: tuple[str, ...]
    history_length: int
    time_format: str | None = None
    """The timestamp format of `time`, or None if its values only define an order."""
    user_format: NumberFormat = DEFAULT_KEY_FORMAT
    item_format: NumberFormat = DEFAULT_KEY_FORMAT
    salt: int = 0
    item_name: tuple[str, ...] = ()
    """The columns of the item table that the catalog keeps as text."""
    exclude_seen: bool = True
    """False if users repeat items, so that an item of a history is also a target."""
    detects_label: bool = True
    """Whether, without `label`, a source that has `DEFAULT_LABEL` is a log of impressions."""

    @property
    def event_columns(self) -> tuple[str, ...]:
        """The columns that `read_events` requires."""
        return tuple(filter(None, (self.user, self.item, self.time, self.label)))

    @property
    def observed_columns(self) -> tuple[str, ...]:
        """The columns that `observe` reads if they are present."""
        is_label_optional = self.detects_label and not self.label
        return (*self.event_columns, DEFAULT_LABEL) if is_label_optional else self.event_columns

    def resolve_label(self, source: Source) -> Self:
        """Return these columns with the label that selects the events of `source`, if there is one."""
        if self.label or not self.detects_label:
            return self
        label = source.resolve_column(DEFAULT_LABEL)
        return self if label in (*self.event_columns, *self.context) else replace(self, label=label)

    def hash_users(self, chunk: Chunk) -> np.ndarray:
        """Return the salted key of each row's user, or 0 if it is missing."""
        return to_stored_hashes(hash_key_column(chunk, self.user, self.user_format), self.salt)

    def hash_items(self, chunk: Chunk) -> np.ndarray:
        """Return the salted key of each row's item, or 0 if it is missing."""
        return to_stored_hashes(hash_key_column(chunk, self.item, self.item_format), self.salt)

    def read_times(self, chunk: Chunk) -> np.ndarray:
        """Return each row's time as float64: seconds with `time_format`, or else a sort key, or NaN."""
        if self.time is None or self.time not in chunk.frame:
            return np.full(len(chunk.frame), np.nan)
        if self.time_format:
            return TimestampParser(self.time, self.time_format).parse(chunk, self.time)
        is_present = is_not_missing(get_column(chunk, self.time)).to_numpy()
        return np.where(is_present, compute_time_sort_keys(chunk, self.time), np.nan)

    def find_event_rows(self, chunk: Chunk) -> np.ndarray:
        """Return a mask of the rows that have a user and an item, and with `label`, a positive label."""
        has_user, has_item = (is_not_missing(get_column(chunk, name)) for name in (self.user, self.item))
        is_event = (has_user & has_item).to_numpy()
        if self.label is None:
            return is_event
        labels = read_targets(chunk, EncoderSettings(label=self.label))["label"][:, 0]
        return is_event & (labels >= MIN_POSITIVE_LABEL)

    def iter_event_chunks(self, source: Source, columns: Sequence[str] = ()) -> Iterator[Chunk]:
        """Yield the rows of `source` that are events, with `event_columns` and `columns`."""
        roles = self.resolve_label(source)
        source.reject_nested_values(roles.event_columns)
        chunks = source.chunks([*roles.event_columns, *columns])
        if roles.label is not None:
            chunks = check_binary_labels(chunks, EncoderSettings(label=roles.label))
        for chunk in chunks:
            if (is_event := roles.find_event_rows(chunk)).any():
                yield chunk if is_event.all() else chunk.filter(is_event)

    def to_events(self, chunk: Chunk) -> Events:
        """Return one event for each row of `chunk`."""
        return Events(self.hash_users(chunk), self.hash_items(chunk), self.read_times(chunk))

    def read_events(self, source: Source) -> Events:
        """Return the events of `source`, in input order."""
        return Events.concatenate(map(self.to_events, self.iter_event_chunks(source)))

    def extend_catalog(self, catalog: Catalog, source: Source) -> Catalog:
        """Return `catalog` with the items of `source`. Integers in a text file are stored as integers."""
        id_parts, key_parts = [], [np.zeros(0, np.uint64)]
        for chunk in source.prepare_for_scoring([self.item]).chunks([self.item]):
            ids = get_column(chunk, self.item)
            chunk = chunk.filter(ids.is_first_distinct() & ids.is_not_null())
            id_parts.append(get_column(chunk, self.item))
            key_parts.append(self.hash_items(chunk))
        ids = concatenate_ids(id_parts)
        if all(isinstance(reader, DelimitedFile) for reader in source.readers):
            ids = to_text(ids).str.strip_chars()
            ids = ids if len(catalog) else cast_ids(ids, pl.Int64())
        return catalog.add_items(ids.alias(self.item), np.concatenate(key_parts))

    def update_names(self, catalog: Catalog, source: Source) -> Catalog:
        """Return `catalog` with the `item_name` columns that `source`, a part of the item table, has."""
        if not (columns := [name for name in self.item_name if source.resolve_column(name)]):
            return catalog
        for chunk in source.prepare_for_scoring([self.item]).chunks([self.item, *columns]):
            keys = self.hash_items(chunk)
            for column in columns:
                with read_column(chunk, column) as values:
                    names = to_text(values).str.strip_chars().set(~is_not_missing(values), None)
                    catalog = catalog.set_names(keys, names.alias(column))
        return catalog

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"salt": f"{self.salt:016x}"}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        formats = {name: NumberFormat(**stored[name]) for name in ("user_format", "item_format")}
        tuples = {name: tuple(stored[name]) for name in ("context", "item_name")}
        arguments: dict[str, Any] = {**stored, **formats, **tuples, "salt": int(stored["salt"], 16)}
        return cls(**arguments)
