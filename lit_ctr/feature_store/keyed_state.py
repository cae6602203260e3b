"""Per-key state of the online feature store: time-decayed counters and recent items.

A store ingests events in blocks, and answers queries as of any point within a block, so training, replay
and serving share one implementation. The result does not depend on the order of the blocks.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from lit_ctr.columns.hashing import NOT_FOUND, HashTable, find_unique_keys
from lit_ctr.feature_store.serialization import Arrays, from_parquet, to_parquet

NEVER = -1e18
"""The sentinel timestamp for "no event". It precedes every real timestamp."""
MAX_STATE_BYTES = 256_000_000
"""The size above which a store evicts its keys of lowest priority."""
_EVENT_INDEX_MASK = 0xFFFF_FFFF
"""`state_index << 32 | update_index` is a sort key that orders events by key, then by time."""


class KeyedStateStore(ABC):
    """A table with one state row for each 64-bit key. Row 0 is the default, which unknown keys read.

    Args:
        default_state: The state of a key without events.
        ttl: The number of seconds after its last event at which a key expires.
    """

    def __init__(self, default_state: np.ndarray, ttl: float) -> None:
        self.ttl = ttl
        self._default_state = default_state[None]
        self._reset_table(np.zeros(0, np.uint64), self._default_state[:0])

    def __len__(self) -> int:
        return self._row_count - 1

    @property
    def keys(self) -> np.ndarray:
        return self._keys[1 : self._row_count]

    def select_stored_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return those of `keys` that have a state row."""
        return keys[self._hash_table.find(keys) != NOT_FOUND]

    def delete_keys(self, keys: np.ndarray) -> None:
        self._remove_rows(np.isin(self.keys, keys))

    def read_states(self, keys: np.ndarray) -> np.ndarray:
        """Return a copy of the state row of each of `keys`, a uint64 array of shape (queries,)."""
        return self._states.take(self._hash_table.find(keys), axis=0)

    def evict_keys(self, now: float) -> None:
        """Evict the keys that have expired at `now`, and those of lowest priority above `MAX_STATE_BYTES`.

        The scan runs only once the key count exceeds the capacity or has grown by 50% since the last scan, so
        its amortized cost per event is constant.
        """
        capacity = MAX_STATE_BYTES // self._default_state.nbytes
        if len(self) > min(capacity, 1.5 * self._size_after_eviction + 1000):
            retained = self._select_retained_rows(
                now, capacity * 2 // 3 if len(self) > capacity else capacity
            )
            self._size_after_eviction: int = len(retained)
            if len(retained) < len(self):
                self._reset_table(self._keys[retained], self._states.take(retained, axis=0))

    def to_bytes(self, now: float) -> bytes:
        """Serialize the keys that have not expired at `now`, as a Parquet file."""
        retained = self._select_retained_rows(now, len(self))
        columns = self._get_stored_columns(self._states.take(retained, axis=0))
        arrays: Arrays = {name: view.astype(dtype) for name, (view, dtype) in columns.items()}
        return to_parquet({"key": self._keys[retained], **arrays})

    def load_bytes(self, content: bytes) -> None:
        """Replace all keys and states with `content`, a result of `to_bytes`."""
        arrays = from_parquet(content)
        states = self._default_state.repeat(len(arrays["key"]), axis=0)
        for name, (view, _) in self._get_stored_columns(states).items():
            view[:] = arrays[name]
        self._reset_table(arrays["key"], states)

    @abstractmethod
    def _compute_priorities(self, states: np.ndarray, now: float) -> np.ndarray:
        """Return the retention priority of each of `states`, which is 0 if it has expired at `now`."""

    @abstractmethod
    def _get_stored_columns(self, states: np.ndarray) -> dict[str, tuple[np.ndarray, type]]:
        """Return, for each Parquet column, a writable view into `states` and its stored dtype."""

    def _select_retained_rows(self, now: float, max_count: int) -> np.ndarray:
        """Return the indices of at most `max_count` unexpired rows, preferring high priorities."""
        priorities = self._compute_priorities(self._states[1 : self._row_count], now)
        indices = np.flatnonzero(priorities)
        if len(indices) > max_count:
            indices = np.argpartition(-priorities, max_count)[:max_count]
        return 1 + indices

    def _remove_rows(self, mask: np.ndarray) -> None:
        """Remove the keys where `mask`, which is aligned with `keys`, is true."""
        if mask.any():
            self._reset_table(self.keys[~mask], self._states[1 : self._row_count][~mask])

    def _reset_table(self, keys: np.ndarray, states: np.ndarray) -> None:
        self._hash_table = HashTable(keys)
        self._keys = np.insert(keys, 0, 0)
        self._states = np.concatenate([self._default_state, states])
        self._size_after_eviction = len(keys)
        self._row_count = 1 + len(keys)

    def _find_or_insert_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return the row index of each of `keys`, after inserting a default state for each new key."""
        state_indices = self._hash_table.find(keys)
        (not_found,) = (state_indices == NOT_FOUND).nonzero()
        if len(not_found):
            unique_indices, inverse = find_unique_keys(keys, not_found)
            new_keys = keys[unique_indices]
            start, stop = self._row_count, self._row_count + len(new_keys)
            self._keys = ensure_capacity(self._keys, stop)
            self._states = ensure_capacity(self._states, stop)
            self._keys[start:stop] = new_keys
            self._states[start:stop] = self._default_state
            self._row_count = stop
            self._hash_table.add(new_keys)
            state_indices[not_found] = start + inverse
        return state_indices


class DecayedCounterStore(KeyedStateStore):
    """Exponentially decayed sums for each key.

    A state row is `[first_seen, last_seen, *sums]`. `sums` has the flattened shape (counters, half_lives)
    and is valid at `last_seen`. Two sums merge by decaying the older one, so the row has a fixed size.

    Args:
        half_lives: In seconds, in ascending order.
        counter_count: The number of quantities that are summed.
        ttl: The number of seconds after its last event at which a key expires.
    """

    def __init__(self, half_lives: Sequence[float], counter_count: int, ttl: float) -> None:
        super().__init__(np.array([NEVER, NEVER, *[0.0] * (counter_count * len(half_lives))]), ttl)
        self._log2_decay_rates = -1 / np.array(half_lives)[:, None]
        self._sums_shape = (counter_count, len(half_lives), -1)

    def process_event_block(
        self,
        keys: np.ndarray,
        timestamps: np.ndarray,
        increments: np.ndarray,
        query_keys: np.ndarray,
        visible_counts: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Ingest a block of events, and return the states of `query_keys` at points within the block.

        Args:
            keys: The keys that each event updates, of shape (aggregates, events).
            timestamps: In ascending order, of shape (events,).
            increments: The value that each event adds to each counter, of shape (counters, 1, events) or
                (counters, half_lives, events).
            query_keys: Of shape (aggregates, queries).
            visible_counts: The number of leading events that each query includes, of shape (queries,).

        Returns:
            states: State rows of shape (aggregates * queries, 2 + counters * half_lives).
            updated: `last_seen` and the sums of the first counter of each key after each event, of shape
                (1 + half_lives, aggregates, events).
        """
        updated = np.empty((1 + self._sums_shape[1], *keys.shape))
        if not len(timestamps):
            return self.read_states(query_keys.ravel()), updated
        # An update is one (key, event) pair. Sorting groups the updates into one segment for each key.
        unsorted_indices = self._find_or_insert_keys(keys.ravel()).reshape(keys.shape)
        update_indices = np.arange(keys.size).reshape(keys.shape)
        sort_keys = np.sort(unsorted_indices << 32 | update_indices, axis=None)
        state_indices, update_order = sort_keys >> 32, sort_keys & _EVENT_INDEX_MASK
        event_indices = update_order % len(timestamps)
        segment_ends = np.append(np.flatnonzero(state_indices[1:] != state_indices[:-1]), len(sort_keys) - 1)
        running_states = self._compute_running_states(
            state_indices, segment_ends, timestamps[event_indices], increments.take(event_indices, axis=2)
        )
        for values, running_values in zip(updated, running_states[1:], strict=False):
            values.ravel()[update_order] = running_values

        results = self._default_state[:0]
        if len(visible_counts):
            query_indices = self._hash_table.find(query_keys.ravel())
            results = self._states.take(query_indices, axis=0)
            query_sort_keys = (
                query_indices.reshape(query_keys.shape) << 32 | update_indices[:, :1] + visible_counts
            )
            last_updates = sort_keys.searchsorted(query_sort_keys.ravel()) - 1
            (changed,) = ((last_updates >= 0) & (state_indices[last_updates] == query_indices)).nonzero()
            results[changed] = running_states.take(last_updates[changed], axis=1).T
        self._states[state_indices[segment_ends]] = running_states.take(segment_ends, axis=1).T
        return results, updated

    def merge_states(self, states: np.ndarray, other: np.ndarray) -> np.ndarray:
        """Return the state rows that result from the events of both `states` and `other`."""
        merged = np.zeros_like(states)
        latest_timestamps = np.maximum(states[:, 1], other[:, 1])
        merged[:, 0], merged[:, 1] = np.inf, latest_timestamps
        for source in states, other:
            idle_seconds = merged[:, 1] - source[:, 1]
            is_active = idle_seconds <= self.ttl
            np.minimum(merged[:, 0], source[:, 0], out=merged[:, 0], where=is_active)
            sums = source[:, 2:].T.reshape(self._sums_shape) * (self.compute_decay(idle_seconds) * is_active)
            merged[:, 2:] += sums.reshape(-1, len(states)).T
        return merged

    def decay_states(self, states: np.ndarray, now: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate state rows at the time of their queries.

        Args:
            states: Of shape (entries, 2 + counters * half_lives).
            now: The timestamp of each state's query, of shape (entries,).

        Returns:
            elapsed: The seconds since the first and since the last event, as float32 of shape (2, entries).
                Infinite for an unknown or expired key.
            sums: The decayed sums, as float32 of shape (counters, half_lives, entries).
        """
        elapsed = np.maximum((now - states[:, :2].T).astype(np.float32, order="C"), 0)
        is_active = elapsed[1] <= self.ttl
        sums = states[:, 2:].T.astype(np.float32, order="C").reshape(self._sums_shape)
        sums *= self.compute_decay(elapsed[1]) * is_active
        return np.where(is_active, elapsed, np.inf), sums

    def _compute_running_states(
        self,
        state_indices: np.ndarray,
        segment_ends: np.ndarray,
        timestamps: np.ndarray,
        increments: np.ndarray,
    ) -> np.ndarray:
        """Return the state after each update, of shape (2 + counters * half_lives, updates).

        The updates are sorted by key, then by time. `segment_ends` indexes the last update of each key.
        """
        segment_starts = np.concatenate([[0], segment_ends[:-1] + 1])
        stored_states = self._states.take(state_indices[segment_starts], axis=0).T  # (state columns, keys)
        stored_first_seen, stored_last_seen = stored_states[0], stored_states[1]
        running_states = np.empty((len(stored_states), len(timestamps)))
        first_seen, last_seen = running_states[0], running_states[1]
        sums = running_states[2:].reshape(self._sums_shape)  # (counters, half_lives, updates)

        np.maximum(timestamps, stored_last_seen.repeat(segment_ends + 1 - segment_starts), out=last_seen)
        intervals = last_seen - np.concatenate([[NEVER], last_seen[:-1]])
        intervals[segment_starts] = last_seen[segment_starts] - stored_last_seen
        # After the TTL a key restarts from the default state, whether or not it has been evicted.
        continues = intervals <= self.ttl
        decay = self.compute_decay(intervals) * continues  # (half_lives, updates)

        sums[:] = increments
        late_updates = np.flatnonzero(last_seen > timestamps)
        if len(late_updates):
            sums[..., late_updates] *= self.compute_decay(last_seen[late_updates] - timestamps[late_updates])

        # Merge each unexpired stored state into the first update of its segment.
        (active_keys,) = continues[segment_starts].nonzero()
        active_starts = segment_starts[active_keys]
        stored_sums = stored_states[2:, active_keys].reshape(self._sums_shape)
        sums[..., active_starts] += decay[:, active_starts] * stored_sums
        first_seen[:] = timestamps
        first_seen[active_starts] = np.minimum(timestamps[active_starts], stored_first_seen[active_keys])

        # Scan within the segments: nothing carries over from one key to the next.
        continues[active_starts] = False
        decay[:, active_starts] = 0
        restart_indices = np.maximum.accumulate(np.arange(len(timestamps)) * ~continues)
        first_seen[:] = first_seen[restart_indices]
        _scan_linear_recurrence(sums, decay)
        return running_states

    def compute_decay(self, seconds: np.ndarray) -> np.ndarray:
        """Return the decay factors over `seconds`, of shape (half_lives, len(seconds)), in its dtype."""
        exponents: np.ndarray = seconds * self._log2_decay_rates.astype(seconds.dtype)
        # Smaller factors do not affect the result, and arithmetic on subnormal numbers is slow.
        return np.exp2(np.maximum(exponents, -60))

    def _compute_priorities(self, states: np.ndarray, now: float) -> np.ndarray:
        """Return the first counter under the longest half-life, or 0 for an expired key."""
        idle_seconds = now - states[:, 1]
        decay = np.exp2(idle_seconds * self._log2_decay_rates[-1])
        decayed_counts = states[:, 1 + len(self._log2_decay_rates)] * decay
        return (decayed_counts + 1e-9) * (idle_seconds <= self.ttl)

    def _get_stored_columns(self, states: np.ndarray) -> dict[str, tuple[np.ndarray, type]]:
        # `decay_states` reads the sums as float32, so storing them as float32 changes no score.
        return {"seen": (states[:, :2], np.float64), "sums": (states[:, 2:], np.float32)}


class RecentItemStore(KeyedStateStore):
    """The most recent items of each key. A state row holds `(time, item)` records, oldest first.

    Args:
        length: The number of records for each key. Shorter sequences are padded on the left.
        ttl: The number of seconds after which a record expires.
    """

    def __init__(self, length: int, ttl: float) -> None:
        super().__init__(np.array([(NEVER, 0)] * length, [("time", "f8"), ("item", "u8")]), ttl)

    def process_event_block(
        self,
        keys: np.ndarray,
        timestamps: np.ndarray,
        items: np.ndarray,
        query_keys: np.ndarray,
        cutoffs: np.ndarray,
    ) -> np.ndarray:
        """Ingest a block of events, and return the state of each of `query_keys` as of its cutoff.

        Args:
            keys: The entity hash of each event, of shape (events,).
            timestamps: Of shape (events,).
            items: The item hash of each event, of shape (events,).
            query_keys: Of shape (queries,).
            cutoffs: The latest timestamp that each query includes, of shape (queries,).

        Returns:
            State rows of shape (queries, length).
        """
        state_indices = self._find_or_insert_keys(keys)
        query_indices = self._hash_table.find(query_keys)
        accessed_indices = np.unique(np.concatenate([state_indices, query_indices]))
        stored_records = self._states.take(accessed_indices, axis=0)  # (accessed keys, length)
        is_filled = stored_records["time"] > NEVER
        new_records: np.ndarray = np.empty(len(timestamps), stored_records.dtype)
        new_records["time"], new_records["item"] = timestamps, items

        # Record 0 is the padding, and belongs to no key.
        records = np.concatenate([self._default_state[0, :1], stored_records[is_filled], new_records])
        record_keys = np.concatenate([[-1], accessed_indices.repeat(is_filled.sum(axis=1)), state_indices])
        time_order = np.lexsort((records["item"], records["time"]))  # Arrival order must not break ties.
        records = records.take(time_order)
        sort_keys = np.sort(record_keys[time_order] << 32 | np.arange(len(records)))

        def gather_states(indices: np.ndarray, visible_counts: np.ndarray | int) -> np.ndarray:
            """Return the last records of the rows `indices` among the first `visible_counts` records."""
            window_stops = sort_keys.searchsorted(indices << 32 | visible_counts)
            window_indices = window_stops[:, None] + np.arange(-stored_records.shape[1], 0)
            windows = sort_keys.take(window_indices, mode="clip")
            has_same_key = windows >> 32 == indices[:, None]
            return records.take((windows & _EVENT_INDEX_MASK) * has_same_key)

        self._states[state_indices] = gather_states(state_indices, len(records))
        return gather_states(query_indices, records["time"].searchsorted(cutoffs, "right"))

    @staticmethod
    def merge_states(states: np.ndarray, other: np.ndarray) -> np.ndarray:
        """Return the most recent records of both `states` and `other`, each of shape (queries, length)."""
        records = np.concatenate([states, other], axis=1)
        order = np.lexsort((records["item"], records["time"]))
        return np.take_along_axis(records, order[:, -states.shape[1] :], axis=1)

    def replace_records(
        self, key: int, removed: list[tuple[float, int]], restored: list[tuple[float, int]]
    ) -> None:
        """Remove the `(time, item)` records in `removed` from `key`, and add any missing `restored`."""
        (index,) = self._find_or_insert_keys(np.array([key], np.uint64))
        records: Counter[tuple[float, int]] = Counter(self._states[index].tolist())
        records -= Counter(removed)
        records |= Counter(restored)
        padding = self._default_state[0].tolist()
        self._states[index] = [*padding, *sorted(records.elements())][-len(padding) :]

    def delete_items(self, items: np.ndarray) -> None:
        """Remove every record whose item is in `items`."""
        states = self._states[: self._row_count]
        is_deleted = np.isin(states["item"], items)
        states[is_deleted] = self._default_state[0, 0]
        is_changed = is_deleted.any(axis=1)
        states[is_changed] = np.sort(states[is_changed], order=["time", "item"])

    def get_unexpired_items(self, states: np.ndarray, now: np.ndarray) -> np.ndarray:
        """Return the item hashes of `states`, of shape (queries, length), with 0 if expired at `now`."""
        return states["item"] * (now[:, None] - states["time"] <= self.ttl)

    def _compute_priorities(self, states: np.ndarray, now: float) -> np.ndarray:
        """Return the seconds until the newest record of each key expires."""
        return (states["time"][:, -1] + self.ttl + 1 - now).clip(0)

    def _get_stored_columns(self, states: np.ndarray) -> dict[str, tuple[np.ndarray, type]]:
        return {"time": (states["time"], np.float64), "item": (states["item"], np.uint64)}


class LastSeenStore(KeyedStateStore):
    """A set of keys that expire. A state is the timestamp of the last event of its key."""

    def __init__(self, ttl: float) -> None:
        super().__init__(np.array(NEVER), ttl)

    def record_keys(self, keys: np.ndarray, timestamps: np.ndarray) -> None:
        """Record events with `keys` at `timestamps`, both of shape (events,). Key 0 is ignored."""
        is_present = keys != 0
        indices = self._find_or_insert_keys(keys[is_present])
        np.maximum.at(self._states, indices, timestamps[is_present])

    def _compute_priorities(self, states: np.ndarray, now: float) -> np.ndarray:
        return (states + self.ttl + 1 - now).clip(0)

    def _get_stored_columns(self, states: np.ndarray) -> dict[str, tuple[np.ndarray, type]]:
        return {"seen": (states, np.float64)}


def ensure_capacity(array: np.ndarray, min_length: int) -> np.ndarray:
    """Return `array`, or a zero-padded copy if it has fewer than `min_length` rows.

    The capacity grows geometrically, so the amortized cost of appending a row is constant.
    """
    if min_length <= len(array):
        return array
    resized = np.zeros((min_length + len(array) // 2, *array.shape[1:]), array.dtype)
    resized[: len(array)] = array
    return resized


def _scan_linear_recurrence(values: npt.NDArray[np.float64], decay: npt.NDArray[np.float64]) -> None:
    """Compute `y[i] = decay[i] * y[i - 1] + values[i]` along the last axis, in place in `values`.

    Combining adjacent pairs halves the problem (Blelloch's scan), so the work is linear and the number of
    NumPy calls is logarithmic.

    Args:
        values: Of shape (counters, half_lives, updates).
        decay: Of shape (half_lives, updates).
    """
    if values.shape[-1] <= 1 or not decay.any():
        return
    odd_values: npt.NDArray[np.float64] = values[..., 1::2]
    odd_predecessors: npt.NDArray[np.float64] = values[..., :-1:2]
    odd_decay: npt.NDArray[np.float64] = decay[:, 1::2]
    odd_values += odd_decay * odd_predecessors

    predecessor_decay: npt.NDArray[np.float64] = decay[:, :-1:2]
    _scan_linear_recurrence(odd_values, odd_decay * predecessor_decay)

    even_values: npt.NDArray[np.float64] = values[..., 2::2]
    even_predecessors: npt.NDArray[np.float64] = values[..., 1:-1:2]
    even_decay: npt.NDArray[np.float64] = decay[:, 2::2]
    even_values += even_decay * even_predecessors
