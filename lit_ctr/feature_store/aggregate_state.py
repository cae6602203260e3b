"""The counters and behavior sequences of the labels that share one delay."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lit_ctr.columns import EncodedArrays, normalize_labels
from lit_ctr.feature_store.aggregation_config import GLOBAL_KEY, AggregationConfig, combine_key
from lit_ctr.feature_store.event_batches import EventQueue, concatenate_events, select_events
from lit_ctr.feature_store.event_journal import EventJournal
from lit_ctr.feature_store.keyed_state import (
    DecayedCounterStore,
    KeyedStateStore,
    LastSeenStore,
    RecentItemStore,
)


class QueryStates(NamedTuple):
    """The state rows that a block of queries reads from an `AggregateState`."""

    counters: np.ndarray
    """Of shape (entries, state columns), in the order of a `QueryLayout`."""
    traffic: np.ndarray | None
    """The rows of `AggregateState.traffic`, of shape (queries, state columns) or (1, state columns)."""
    histories: list[np.ndarray]
    """For each history, an array of shape (queries, history length)."""


class AggregateState:
    """The aggregates of the labels whose delay exceeds `config.delay` by `lag` seconds.

    With a positive `lag`, updates are queued until the watermark is `lag` past them. Serving then reads the
    same mature labels as training, however early a positive label is delivered.

    Args:
        config: The features to maintain.
        lag: A key of `config.labels_by_lag`.
    """

    def __init__(self, config: AggregationConfig, lag: float) -> None:
        self.config, self.lag, self.labels = config, lag, config.labels_by_lag[lag]
        self.counters = DecayedCounterStore(config.half_lives, 2 * len(self.labels), config.ttl)
        self.histories = [
            RecentItemStore(config.history_length, config.ttl) for _ in config.histories if 0 in self.labels
        ]
        self.traffic = None
        """One row: for each of `config.keys`, the decayed weight of the pairs of events that share a key."""
        if config.relative_counts and config.keys and not lag:
            pair_half_lives = [half_life / 2 for half_life in config.half_lives]  # Both events decay.
            self.traffic = DecayedCounterStore(pair_half_lives, len(config.keys), config.ttl)
        self.queue = EventQueue()
        paired_columns = sorted({column for key in config.keys if len(key) > 1 for column in key})
        self._paired_values = {column: LastSeenStore(config.ttl) for column in paired_columns}
        """The values of each column of a pair aggregate, from which deletion derives the pair keys."""
        self._retracted_clicks: list[EncodedArrays] = []

    @property
    def stores(self) -> dict[str, KeyedStateStore]:
        """The keyed stores, by the stem of their file name."""
        return {
            "sums": self.counters,
            **{f"history_{index}": store for index, store in enumerate(self.histories)},
            **{f"values_{column}": store for column, store in self._paired_values.items()},
            **({} if self.traffic is None else {"traffic": self.traffic}),
        }

    def read_states(self, keys: np.ndarray, hashes: np.ndarray) -> QueryStates:
        """Return the current states of queries with entity `hashes`, whose entries have counter `keys`."""
        return QueryStates(
            self.counters.read_states(keys),
            None if self.traffic is None else self.traffic.read_states(keys[:1]),
            [
                store.read_states(hashes[:, entity_column])
                for store, (entity_column, _) in zip(self.histories, self.config.histories, strict=False)
            ],
        )

    def merge_states(self, states: QueryStates, other: QueryStates) -> QueryStates:
        """Return the states that result from the events of both `states` and `other`."""
        histories = map(RecentItemStore.merge_states, states.histories, other.histories, strict=True)
        counters = self.counters.merge_states(states.counters, other.counters)
        traffic = None
        if self.traffic is not None and states.traffic is not None and other.traffic is not None:
            traffic = self.traffic.merge_states(states.traffic, other.traffic)
        return QueryStates(counters, traffic, list(histories))

    def process_event_block(
        self, events: EncodedArrays, watermark: float, query_hashes: np.ndarray, query_watermarks: np.ndarray
    ) -> QueryStates:
        """Ingest a block of updates, and return the states of queries at points within the block.

        Args:
            events: Updates in time order.
            watermark: The watermark after the block.
            query_hashes: The entity hashes of the queries, of shape (queries, columns).
            query_watermarks: The timestamp of the latest event that each query includes, of shape (queries,).
        """
        config = self.config
        if self.lag:
            self.queue.push(events)
            events = self.queue.pop_until(watermark - self.lag) or select_events(events, slice(0))
        timestamps, hashes, cutoffs = events["time"], events["hashes"], query_watermarks - self.lag
        weights = events["weight"].clip(-config.max_weight, config.max_weight).astype(np.float64)
        labels = normalize_labels(events["label"], config.amounts).T[self.labels].astype(np.float64)
        impressions = ~np.isnan(labels) * weights  # (labels, events)
        clicks = np.fmax(labels, 0) * impressions
        keys, query_keys = config.compute_keys(hashes), config.compute_keys(query_hashes)
        visible_counts = timestamps.searchsorted(cutoffs, "right")
        counter_states, updated = self.counters.process_event_block(
            keys, timestamps, np.concatenate([impressions, clicks])[:, None], query_keys, visible_counts
        )

        traffic_states = None
        if self.traffic is not None:
            increments = self._compute_pair_increments(timestamps, impressions[0], updated)
            traffic_states, _ = self.traffic.process_event_block(
                keys[:1], updated[0, 0], increments, query_keys[:1], visible_counts
            )

        history_states = []
        for store, columns in zip(self.histories, config.histories, strict=False):
            is_click = (clicks[0] > 0) & hashes[:, columns].all(axis=1)
            entities, items = hashes[is_click][:, columns].T
            query_entities = query_hashes[:, columns[0]]
            history_states.append(
                store.process_event_block(entities, timestamps[is_click], items, query_entities, cutoffs)
            )
        if self.histories and (is_retracted := clicks[0] < 0).any():
            self._retracted_clicks.append(select_events(events, is_retracted))
        if len(timestamps):
            for column, values in self._paired_values.items():
                values.record_keys(hashes[:, column], timestamps)
            for state_store in self.stores.values():
                state_store.evict_keys(watermark - self.lag)
        return QueryStates(counter_states, traffic_states, history_states)

    def remove_retracted_clicks(self, journal: EventJournal | None, until: float) -> None:
        """Remove amended clicks from the histories, and restore the older items that they had displaced.

        Args:
            journal: Holds the current labels of the events. Without it, no item is restored.
            until: The timestamp up to which all events of `journal` have been ingested.
        """
        if not self._retracted_clicks:
            return
        retracted, self._retracted_clicks = concatenate_events(self._retracted_clicks), []
        for store, columns in zip(self.histories, self.config.histories, strict=True):
            clicks = select_events(retracted, slice(0))
            if journal is not None:
                clicks = journal.read_clicks(columns[0], retracted["hashes"][:, columns[0]], until)
            clicks_by_entity = _group_by_entity(clicks, columns)
            for entity, records in _group_by_entity(retracted, columns).items():
                store.replace_records(entity, records, clicks_by_entity[entity])

    def delete_entities(
        self, column: int, hashes: np.ndarray, known_hashes: Mapping[int, np.ndarray]
    ) -> None:
        """Remove every key, history item and queued update whose `column` is in `hashes`.

        Args:
            column: The entity column.
            hashes: Its values to remove.
            known_hashes: By column, further values that may occur in pairs.
        """
        for aggregate, key in enumerate(self.config.keys, 1):
            if key == (column,):
                self.counters.delete_keys(combine_key(hashes, hashes, aggregate))
            elif column in key:
                other = key[1 - key.index(column)]
                missing_value = np.zeros(1, np.uint64)
                partners = np.concatenate(
                    [self._paired_values[other].keys, known_hashes.get(other, missing_value), missing_value]
                )
                pairs = (
                    (value, partners) if key[0] == column else (partners, value) for value in hashes[:, None]
                )
                found_keys = [
                    self.counters.select_stored_keys(combine_key(first, last, aggregate))
                    for first, last in pairs
                ]
                self.counters.delete_keys(np.concatenate(found_keys))
        if column in self._paired_values:
            self._paired_values[column].delete_keys(hashes)
        for store, (entity_column, item_column) in zip(self.histories, self.config.histories, strict=False):
            if column == entity_column:
                store.delete_keys(hashes)
            if column == item_column:
                store.delete_items(hashes)
        if column <= self.config.used_columns[-1] and (queued := self.queue.pop_until(np.inf)):
            self.queue.push(select_events(queued, ~np.isin(queued["hashes"][:, column], hashes)))

    def read_global_sums(self) -> np.ndarray:
        """Return the impressions and clicks of all events, of shape (2, labels, half_lives)."""
        (state,) = self.counters.read_states(np.array([GLOBAL_KEY], np.uint64))
        return state[2:].reshape(2, len(self.labels), -1)

    def _compute_pair_increments(
        self, timestamps: np.ndarray, weights: np.ndarray, updated: np.ndarray
    ) -> np.ndarray:
        """Return the weight of the pairs that each event forms, of shape (keys, half_lives, events).

        Args:
            timestamps: Of shape (events,).
            weights: The signed impressions of each event, of shape (events,).
            updated: From `process_event_block` of `counters`. The result holds at its global `last_seen`.
        """
        watermarks, last_seen = updated[0, 0], updated[0, 1:]
        decay = self.counters.compute_decay(watermarks - timestamps)
        key_decay = self.counters.compute_decay((watermarks - last_seen).ravel())
        counts = (updated[1:, 1:] * key_decay.reshape(len(decay), *last_seen.shape)).swapaxes(0, 1)
        # This is half the change of the squared count, without the pairs of an impression with itself.
        self_pairs = weights * (weights + np.minimum(np.abs(weights), 1)) / 2
        increments: np.ndarray = weights * decay * counts - self_pairs * decay**2
        return increments


def _group_by_entity(events: EncodedArrays, columns: tuple[int, int]) -> dict[int, list[tuple[float, int]]]:
    """Return the `(time, item)` records of each entity, for the entity and item `columns`."""
    records = defaultdict(list)
    for timestamp, (entity, item) in zip(
        events["time"].tolist(), events["hashes"][:, columns].tolist(), strict=True
    ):
        if entity and item:
            records[entity].append((timestamp, item))
    return records
