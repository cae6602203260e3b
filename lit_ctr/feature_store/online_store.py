"""The online feature store: point-in-time aggregates and behavior sequences.

Its inputs are encoded rows with `time` (seconds, or NaN if missing), `hashes` (a salted hash for each entity
column, or 0 if the value is missing) and optionally `event` (a salted hash of the event id, or 0).
"""

import copy
import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Self

import numpy as np

from lit_ctr.columns import EncodedArrays
from lit_ctr.columns.hashing import mix_hashes
from lit_ctr.feature_store.aggregate_features import PointInTimeFeatures, compute_features
from lit_ctr.feature_store.aggregate_state import AggregateState, QueryStates
from lit_ctr.feature_store.aggregation_config import AggregationConfig
from lit_ctr.feature_store.deduplication import hash_with_timestamps
from lit_ctr.feature_store.event_batches import SortedEvents, argsort_timestamps, select_events
from lit_ctr.feature_store.event_registry import EventRegistry, Registration, Replay
from lit_ctr.feature_store.keyed_state import NEVER
from lit_ctr.feature_store.observe_result import ObserveResult
from lit_ctr.feature_store.pending_events import PendingEvents
from lit_ctr.feature_store.query_layout import create_unshared_layout, plan_queries
from lit_ctr.feature_store.serialization import compute_digest, from_parquet, to_parquet
from lit_ctr.feature_store.watermark import Watermark, find_supported_timestamp
from lit_ctr.utils.threads import get_thread_count, prefetch_map

STALE_FRACTION = 0.25
"""The fraction of training rows with stale features, for robustness to frozen features in serving."""
BLOCK_ROWS = 4096
EVENT_ARRAYS = ("time", "hashes", "label", "weight", "key", "event")
"""The encoded arrays that `OnlineFeatureStore.observe` reads."""
_LOCKS = ("_state_lock", "_writer_lock")


class OnlineFeatureStore:
    """The state of the aggregates and behavior sequences. `lookup_features` may run during `observe`.

    Args:
        config: The features to maintain.
    """

    def __init__(self, config: AggregationConfig) -> None:
        self.config = config
        self.watermark = Watermark()
        self.registry = EventRegistry(config)
        self._aggregates = [AggregateState(config, lag) for lag in config.labels_by_lag]
        self._pending = PendingEvents(config)
        self._deletion_digest = ""
        self._cached_files: dict[str, bytes] = {}
        """The result of `_serialize_state` until the state changes, because every checkpoint includes it."""
        # A writer holds `_state_lock` for one block at a time, so that a long call does not starve readers.
        self._state_lock = threading.Lock()
        self._writer_lock = threading.Lock()

    @property
    def latest_timestamp(self) -> float:
        """The watermark: the timestamp of the latest counted event, or `NEVER`."""
        return self.watermark.timestamp

    @property
    def digest(self) -> str:
        """A string that is equal for stores that have the same `config` and ingested the same events."""
        config = json.dumps(asdict(self.config))
        return f"{config} {self.registry.checksum} {self.latest_timestamp} {self._deletion_digest}"

    @property
    def click_rate(self) -> float | None:
        """The global rate of the first label under the longest half-life, or None without events."""
        aggregate = next(aggregate for aggregate in self._aggregates if 0 in aggregate.labels)
        with self._state_lock:
            impressions, clicks = aggregate.read_global_sums()[:, 0, -1].tolist()
        return clicks / impressions if impressions else None

    def lookup_features(self, rows: EncodedArrays) -> PointInTimeFeatures:
        """Return the features of `rows` from the current state, decayed to each row's timestamp.

        A row without a timestamp uses the current time, in the time zone of the observed events.
        """
        # Truncated to the minute, so that a repeated request returns the same scores.
        now = time.time() // 60 * 60 + self.watermark.utc_offset
        timestamps, hashes = np.where(np.isnan(rows["time"]), now, rows["time"]), rows["hashes"]
        query_columns = [timestamps, *(hashes[:, column] for column, _ in self.config.histories)]
        layout, keys = plan_queries(self.config.compute_keys(hashes), query_columns)
        states = self._read_states(keys, hashes.take(layout.query_rows, axis=0))
        return compute_features(self._aggregates, states, layout, timestamps.take(layout.query_rows), hashes)

    def observe(
        self, rows: EncodedArrays, received_at: float | None = None, replay: Replay = Replay.NONE
    ) -> ObserveResult:
        """Ingest the labeled `rows` of one call.

        Args:
            rows: The `EVENT_ARRAYS`, in delivery order.
            received_at: The Unix time at which an event store received the call, or None if it is in none.
            replay: Whether the call was stored for another model. A later fit's rows then take precedence.
        """
        is_logged, received_at = received_at is not None, time.time() if received_at is None else received_at
        with self._writer_lock:
            registration = self.registry.register_call(rows, self.watermark, received_at, replay)
            result = ObserveResult(registration.statuses)
            if result.has_changes:
                arrivals = registration.read_timestamps()
                fence = self.watermark.compute_fence(arrivals, self.config)
                timestamp = self._find_next_watermark(arrivals, fence, NEVER)
                if len(arrivals):
                    timestamp = self._follow_run(arrivals, fence, timestamp, received_at)
                if not is_logged:
                    self.registry.unlogged_until = float(arrivals.max(initial=self.registry.unlogged_until))
                has_advanced = timestamp > self.latest_timestamp
                self._ingest_updates(self._advance_watermark(registration, timestamp, fence))
                if has_advanced and not self.config.has_unix_time:
                    self.watermark.estimate_utc_offset(received_at, self.config)
                    self.watermark.estimate_table_utc_offset(arrivals, received_at, self.config)
        return result

    def ingest_datasets(self, event_logs: Sequence[EncodedArrays]) -> int:
        """Ingest `event_logs` as `replay_events` does, and return the number of new events."""
        events, new_count = self._register_datasets(event_logs, np.inf)
        self._ingest_updates(events)
        return new_count

    def replay_events(
        self,
        event_logs: Sequence[EncodedArrays],
        queries: EncodedArrays,
        cutoffs: np.ndarray,
        until: float = np.inf,
    ) -> Iterator[tuple[np.ndarray, PointInTimeFeatures]]:
        """Ingest `event_logs` in time order, and compute the features of each query as of its cutoff.

        Args:
            event_logs: The labeled rows to ingest.
            queries: The rows whose features to compute.
            cutoffs: The latest event timestamp that each query includes, of shape (queries,). None precedes
                the watermark. NaN excludes a query.
            until: Events after this timestamp are not ingested.

        Returns:
            Blocks of indices into `queries`, each with their features.
        """
        initial_timestamp = self.latest_timestamp
        events, _ = self._register_datasets(event_logs, until)
        late_count = events.count_until(initial_timestamp)
        self._ingest_updates(events, late_count, initial_timestamp)
        query_order = argsort_timestamps(cutoffs)
        visible_counts = events.timestamps.searchsorted(cutoffs[query_order], "right")

        def get_watermarks(counts: np.ndarray) -> np.ndarray:
            """Return the watermark after each of `counts` leading events."""
            timestamps = events.timestamps[counts - 1] if len(events) else NEVER
            return np.where(counts > late_count, timestamps, initial_timestamp)

        def iter_tasks() -> Iterator[tuple[np.ndarray, Callable[[], PointInTimeFeatures]]]:
            """Update the state serially, and defer the feature arithmetic to the worker threads."""
            event_start, query_start = late_count, 0
            while event_start < len(events) or query_start < len(query_order):
                event_stop = min(event_start + BLOCK_ROWS, len(events))
                query_stop = int(visible_counts.searchsorted(event_stop, "right"))
                if query_stop > query_start + 2 * BLOCK_ROWS:
                    query_stop = query_start + 2 * BLOCK_ROWS
                    event_stop = int(visible_counts[query_stop])
                indices = query_order[query_start:query_stop]
                hashes = queries["hashes"][indices]
                watermarks = get_watermarks(np.append(visible_counts[query_start:query_stop], event_stop))
                states = self._process_block(events, event_start, event_stop, hashes, watermarks)
                if len(indices):
                    layout = create_unshared_layout(1 + len(self.config.keys), len(indices))
                    arguments = self._aggregates, states, layout, queries["time"][indices], hashes
                    yield indices, partial(compute_features, *arguments)
                event_start, query_start = event_stop, query_stop

        return prefetch_map(lambda task: (task[0], task[1]()), iter_tasks(), get_thread_count() - 1)

    def find_end_time(self, event_logs: Sequence[EncodedArrays]) -> float:
        """Return the watermark after `event_logs` have been ingested."""
        return self._find_dataset_watermark(event_logs)[0]

    def compute_cutoffs(self, rows: EncodedArrays, stale: bool = False) -> np.ndarray:
        """Compute the latest event timestamp that the features of each row may include.

        Args:
            rows: Encoded rows.
            stale: Whether to move the cutoffs of `STALE_FRACTION` of the rows, or of their groups, back by
                a pseudorandom lag.

        Returns:
            Timestamps of shape (rows,), each strictly before that of its row.
        """
        config, timestamps = self.config, np.array(rows["time"])
        cutoffs = np.minimum(timestamps - config.delay, np.nextafter(timestamps, -np.inf))
        if stale:
            if "group" in rows:
                seeds = rows["group"].astype(np.uint64)
            else:
                seeds = hash_with_timestamps(rows["key"], timestamps)
            relative_lags = hash_to_uniform(seeds) / STALE_FRACTION
            cutoffs -= (relative_lags < 1) * relative_lags * (config.max_staleness - config.delay)
        return cutoffs

    def delete_entities(
        self, hashes: Mapping[int, np.ndarray], known_hashes: Mapping[int, np.ndarray]
    ) -> None:
        """Remove entities from the counters, the histories and the retained events.

        Args:
            hashes: By entity column, the salted hashes to remove.
            known_hashes: By entity column, the hashes of the vocabulary, with which they may be paired.
        """
        with self._writer_lock, self._state_lock:
            for column, values in hashes.items():
                values = values[values != 0]
                if not len(values) or column > self.config.used_columns[-1]:
                    continue
                for aggregate in self._aggregates:
                    aggregate.delete_entities(column, values, known_hashes)
                self.registry.journal.delete_entities(column, values)
                self._pending.remove_updates(np.isin(self._pending.updates["hashes"][:, column], values))
                self._deletion_digest = compute_digest([self._deletion_digest, column], np.sort(values))
            self._cached_files = {}

    def copy(self) -> Self:
        """Return a deep copy, after any running `observe` has finished."""
        with self._writer_lock:
            return copy.deepcopy(self)

    def to_files(self, prefix: str = "") -> dict[str, bytes]:
        """Serialize the store, as a mapping from file names that start with `prefix` to their content."""
        with self._writer_lock:
            self._cached_files = self._cached_files or self._serialize_state()
            return {prefix + name: content for name, content in self._cached_files.items()}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], prefix: str = "") -> Self:
        """Deserialize the result of `to_files(prefix)`. Files without `prefix` are ignored."""
        files = {name.removeprefix(prefix): files[name] for name in files if name.startswith(prefix)}
        metadata = json.loads(files["state.json"])
        tables = {name: files[f"{name}.parquet"] for name in metadata["tables"]}
        config_fields = {name: _to_nested_tuples(value) for name, value in metadata["config"].items()}
        store = cls(AggregationConfig(**config_fields))
        store.watermark = Watermark(**metadata["watermark"])
        store.registry.load_state(metadata["registry"], tables)
        store._deletion_digest, store._cached_files = metadata["deletion_digest"], files
        for aggregate, suffix in store._iter_aggregates():
            for name, state_store in aggregate.stores.items():
                if name + suffix in tables:
                    state_store.load_bytes(tables[name + suffix])
            if f"queue{suffix}" in tables:
                aggregate.queue.push(from_parquet(tables[f"queue{suffix}"]))
        if "pending" in tables:
            store._pending.append_updates(from_parquet(tables["pending"]))
        return store

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the locks, which cannot be pickled, and the cached files. The constructor creates new ones."""
        omitted = {*_LOCKS, "_cached_files"}
        return (
            type(self),
            (self.config,),
            {name: value for name, value in vars(self).items() if name not in omitted},
        )

    def _read_states(self, keys: np.ndarray, hashes: np.ndarray) -> list[QueryStates]:
        """Return the current states of each of `_aggregates`, which include the pending events."""
        with self._state_lock:
            states = [aggregate.read_states(keys, hashes) for aggregate in self._aggregates]
            if overlay := self._pending.overlay:
                states[0] = overlay.merge_states(states[0], overlay.read_states(keys, hashes))
        return states

    def _iter_aggregates(self) -> Iterator[tuple[AggregateState, str]]:
        """Yield each of `_aggregates` with the suffix of its file names."""
        for index, aggregate in enumerate(self._aggregates):
            yield aggregate, f"_delay_{index}" if index else ""

    def _serialize_state(self) -> dict[str, bytes]:
        """Serialize the metadata, and each table that is not empty."""
        registry_metadata, tables = self.registry.serialize_state()
        for aggregate, suffix in self._iter_aggregates():
            now = self.latest_timestamp - aggregate.lag
            tables |= {
                name + suffix: store.to_bytes(now) for name, store in aggregate.stores.items() if store
            }
            if queued := aggregate.queue.read_all():
                tables[f"queue{suffix}"] = to_parquet(queued)
        if self._pending:
            tables["pending"] = to_parquet(self._pending.updates)
        metadata = {
            "config": asdict(self.config),
            "watermark": asdict(self.watermark),
            "registry": registry_metadata,
            "deletion_digest": self._deletion_digest,
            "tables": list(tables),
        }
        files = {f"{name}.parquet": content for name, content in tables.items()}
        return {"state.json": json.dumps(metadata).encode(), **files}

    def _find_next_watermark(self, timestamps: np.ndarray, fence: float, supported: float) -> float:
        """Return the watermark that the pending events and new events at `timestamps` justify."""
        row_count = self.watermark.row_count + len(timestamps)
        timestamps = timestamps[timestamps > max(self.latest_timestamp, supported)]
        pending_times, is_outlier = self._pending.get_event_times()
        is_outlier, timestamps = (
            np.append(is_outlier, timestamps > fence),
            np.append(pending_times, timestamps),
        )
        supported = max(supported, find_supported_timestamp(timestamps, row_count))
        return self.watermark.find_next_timestamp(timestamps, is_outlier, supported, self.config)

    def _follow_run(self, arrivals: np.ndarray, fence: float, timestamp: float, received_at: float) -> float:
        """Return the watermark `timestamp`, or a later one if consecutive calls have continued beyond it."""
        ahead = arrivals[arrivals > timestamp]
        self.watermark.extend_run(len(ahead), len(arrivals), received_at)
        if not len(ahead):
            return timestamp
        timestamps = np.append(self._pending.get_event_times()[0], ahead)
        supported = self.watermark.find_run_timestamp(timestamps, received_at)
        if supported <= timestamp:
            return timestamp
        self.watermark.extend_run(0, len(arrivals), received_at)
        return self._find_next_watermark(arrivals, fence, supported)

    def _find_dataset_watermark(self, event_logs: Sequence[EncodedArrays]) -> tuple[float, float]:
        """Return the watermark after `event_logs`, and their fence. A dataset supports its own timestamps."""
        timestamps = np.concatenate([event_log["time"] for event_log in event_logs])
        timestamps = timestamps[
            ~np.isnan(timestamps) & ~self.watermark.find_implausible(timestamps, time.time())
        ]
        fence = Watermark().compute_fence(timestamps, self.config)
        supported = find_supported_timestamp(timestamps, len(timestamps))
        return self._find_next_watermark(timestamps, fence, supported), fence

    def _register_datasets(
        self, event_logs: Sequence[EncodedArrays], until: float
    ) -> tuple[SortedEvents, int]:
        """Register `event_logs` up to `until`. Return the updates to ingest and the number of new events."""
        end_time, fence = self._find_dataset_watermark(event_logs)
        registration = self.registry.register_datasets(event_logs, self.watermark, until)
        arrivals = registration.read_timestamps()
        timestamps = np.append(arrivals, self._pending.get_event_times()[0])
        timestamp = timestamps.max(initial=self.latest_timestamp, where=timestamps <= min(end_time, until))
        self.registry.trained_until, self.registry.trained_at = float(timestamp), time.time()
        return self._advance_watermark(registration, float(timestamp), fence), len(arrivals)

    def _advance_watermark(self, registration: Registration, timestamp: float, fence: float) -> SortedEvents:
        """Move the watermark to `timestamp`, defer the updates beyond it, and return the other updates."""
        self._cached_files = {}
        self.registry.evict_events(self.latest_timestamp, timestamp)
        self.watermark.advance(timestamp, registration.read_timestamps(), self.config)
        due_updates, pending = [], self._pending
        with self._state_lock:
            if pending:
                due_updates.append(pending.remove_updates(pending.updates["time"] <= timestamp))
                # Otherwise the rows of one wrong clock would accumulate until they could move the watermark.
                expiry_time = timestamp - self.config.half_lives[-1]
                pending.remove_updates(pending.updates["provisional_time"] < expiry_time)
            add_events = partial(pending.add_events, watermark=timestamp, fence=fence)
            for batches, defer in (
                (registration.events, add_events),
                (registration.amendments, pending.add_amendments),
            ):
                for updates in batches:
                    if (is_ahead := updates["time"] > timestamp).any():
                        defer(select_events(updates, is_ahead))
                    due_updates.append(updates | {"time": np.where(is_ahead, np.nan, updates["time"])})
        return SortedEvents(due_updates or [pending.remove_updates(np.zeros(len(pending), bool))])

    def _ingest_updates(
        self, events: SortedEvents, count: int | None = None, watermark: float | None = None
    ) -> None:
        """Ingest the first `count` of `events`, by default all, after which the watermark is `watermark`."""
        count = len(events) if count is None else count
        watermarks = np.array([self.latest_timestamp if watermark is None else watermark])
        no_queries = np.zeros((0, self.config.used_columns[-1] + 1), np.uint64)
        for start in range(0, count, BLOCK_ROWS):
            with self._state_lock:
                self._process_block(events, start, min(start + BLOCK_ROWS, count), no_queries, watermarks)

    def _process_block(
        self, events: SortedEvents, start: int, stop: int, query_hashes: np.ndarray, watermarks: np.ndarray
    ) -> list[QueryStates]:
        """Ingest `events` from `start` to `stop`, and return the states of the queries.

        `watermarks` has the watermark of each query, followed by the one after the block.
        """
        block, watermark = events.read_block(start, stop), float(watermarks[-1])
        # Updates that are not yet ingested limit what is complete, and so what can be evicted or restored.
        if stop < len(events):
            watermark = min(watermark, float(events.timestamps[stop]))
        states = [
            aggregate.process_event_block(block, watermark, query_hashes, watermarks[:-1])
            for aggregate in self._aggregates
        ]
        if events.count_until(watermark) <= stop:
            for aggregate in self._aggregates:
                aggregate.remove_retracted_clicks(self.registry.journal, watermark - aggregate.lag)
        return states


def hash_to_uniform(hashes: np.ndarray) -> np.ndarray:
    """Map each of the uint64 `hashes` to a pseudorandom float32 in [0, 1)."""
    return (mix_hashes(hashes) >> 40).astype(np.float32) / 2**24


def _to_nested_tuples(value: Any) -> Any:
    return tuple(map(_to_nested_tuples, value)) if isinstance(value, list) else value
