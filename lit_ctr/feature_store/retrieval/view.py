"""The part of a retriever's encoder that is computed from events."""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from lit_ctr.feature_store.feature_view import FeatureView
from lit_ctr.feature_store.retrieval.catalog import Catalog
from lit_ctr.feature_store.retrieval.columns import RetrievalColumns
from lit_ctr.feature_store.retrieval.events import Events
from lit_ctr.feature_store.serialization import compute_digest, from_parquet, to_parquet
from lit_ctr.feature_store.table_keys import normalize_table_key
from lit_ctr.schema import Entity
from lit_ctr.sources import Source

_MAX_RECENT_EVENTS = 100_000
"""The maximum size of `recent_events`, which avoids copying all histories for each `observe` call."""
_NAME_PREFIX = "name: "
_COLUMNS_FILE = "retrieval.json"
_CATALOG_FILE = "retrieval_catalog.parquet"
_HISTORIES_FILE = "retrieval_histories.parquet"


@dataclass(frozen=True, eq=False)
class RetrievalView(FeatureView):
    """The catalog, and every user's events. It adds no field to a batch."""

    name = "retrieval"

    columns: RetrievalColumns
    catalog: Catalog = field(default_factory=Catalog)
    base_events: Events = field(default_factory=Events)
    """Sorted. They are complete, unlike a ranker's, because `recommend` excludes every item in them."""
    recent_events: Events = field(default_factory=Events)
    """The sorted events that `add_events` has not yet merged into `base_events`."""

    @cached_property
    def histories(self) -> Events:
        """All events, sorted."""
        return self.base_events.insert(self.recent_events) if self.recent_events else self.base_events

    def with_histories(self, histories: Events) -> Self:
        """Return a view whose only events are the sorted `histories`."""
        return replace(self, base_events=histories, recent_events=Events())

    def select_users(self, keys: np.ndarray) -> Events:
        """Return the sorted events of the users `keys`, at a cost that is independent of other users."""
        layers = self.base_events, self.recent_events
        return Events.concatenate(events.select(events.find_user_rows(keys)) for events in layers).sort()

    def find_stored(self, events: Events) -> np.ndarray:
        """Return a mask of the `events`, in input order, that the histories already have."""
        stored = self.select_users(events.users)
        if self.columns.time or self.columns.exclude_seen:
            return events.match(stored)
        return events.match_overlap(stored)  # An equal event elsewhere in the history is an earlier repeat.

    def add_events(self, events: Events) -> Self:
        """Return a view that also has `events`, which are not deduplicated."""
        view = replace(self, recent_events=self.recent_events.insert(events))
        return view.with_histories(view.histories) if len(view.recent_events) > _MAX_RECENT_EVENTS else view

    def delete_entities(self, column: str, keys: np.ndarray) -> Self:
        """Return a view without the users or items `keys`, if `column` is the user's or the item's."""
        if column not in (self.columns.user, self.columns.item):
            return self
        events, is_item = self.histories, column == self.columns.item
        view = self.with_histories(events.select(~np.isin(events.items if is_item else events.users, keys)))
        return (
            replace(view, catalog=self.catalog.select(~np.isin(self.catalog.keys, keys))) if is_item else view
        )

    @property
    def column_entities(self) -> Mapping[str, Entity]:
        return {self.columns.user: "user", self.columns.item: "item"}

    def update_tables(self, tables: Mapping[str, Source]) -> Self:
        """Return a view whose catalog has the keys of the item table, if that is among `tables`."""
        for key, source in tables.items():
            if normalize_table_key(key) == normalize_table_key(self.columns.item):
                catalog = self.columns.update_names(self.columns.extend_catalog(self.catalog, source), source)
                return self if catalog is self.catalog else replace(self, catalog=catalog)
        return self

    def drop_label_statistics(self) -> Self:
        return self.with_histories(Events())

    @cached_property
    def digest(self) -> str:
        catalog, events = self.catalog, self.histories
        return compute_digest(
            self.columns.to_dict(), catalog.keys, catalog.counts, events.users, events.items, events.times
        )

    def to_files(self) -> dict[str, bytes]:
        return dict(self._files)

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        columns = RetrievalColumns.from_dict(json.loads(files[_COLUMNS_FILE]))
        ids, keys, counts, *names = pl.read_parquet(files[_CATALOG_FILE])
        names = [column.alias(column.name.removeprefix(_NAME_PREFIX)) for column in names]
        catalog = Catalog(ids.alias(columns.item), keys.to_numpy(), counts.to_numpy(), pl.DataFrame(names))
        return cls(columns, catalog, Events(**from_parquet(files[_HISTORIES_FILE])))

    @cached_property
    def _files(self) -> dict[str, bytes]:
        """The serialized view. It is cached because every checkpoint includes it."""
        catalog, catalog_file = self.catalog, io.BytesIO()
        names = {_NAME_PREFIX + column.name: column for column in catalog.names}
        frame = pl.DataFrame({"id": catalog.ids, "key": catalog.keys, "count": catalog.counts} | names)
        frame.write_parquet(catalog_file, statistics=False)
        return {
            _COLUMNS_FILE: json.dumps(self.columns.to_dict(), indent=1).encode(),
            _CATALOG_FILE: catalog_file.getvalue(),
            _HISTORIES_FILE: to_parquet(vars(self.histories)),
        }
