"""Events with an identity: the detection of duplicates, and the amendment of labels."""

from typing import NamedTuple

import numpy as np

from lit_ctr.columns import EncodedArrays
from lit_ctr.columns.hashing import find_unique_keys, mix_hashes
from lit_ctr.feature_store.aggregation_config import AggregationConfig
from lit_ctr.feature_store.event_batches import concatenate_events, select_events
from lit_ctr.feature_store.keyed_state import NEVER, KeyedStateStore
from lit_ctr.feature_store.observe_result import RowStatus


class MergedDeliveries(NamedTuple):
    """The result of `merge_deliveries`."""

    first_rows: np.ndarray
    """The index of each event's first row, of shape (events,)."""
    values: np.ndarray
    """The final values of each event, of shape (events, columns)."""
    is_changed: np.ndarray
    """Whether each row changed a value of its event, of shape (rows,)."""


def merge_deliveries(
    event_ids: np.ndarray, values: np.ndarray, initial_values: np.ndarray | None = None
) -> MergedDeliveries:
    """Merge the rows of each event: for each column, the last value that is not NaN is kept.

    Args:
        event_ids: Of shape (rows,), in delivery order. There is at least one row.
        values: Of shape (rows, columns).
        initial_values: The values of each row's event before all of these rows. By default NaN.
    """
    order = event_ids.argsort(stable=True)
    sorted_ids, merged = event_ids[order], values[order]
    is_first = np.append(True, sorted_ids[1:] != sorted_ids[:-1])[:, None]
    previous = np.full_like(merged, np.nan) if initial_values is None else initial_values[order]
    merged = np.where(np.isnan(merged), previous, merged)
    is_source = is_first | ~np.isnan(values[order])
    source_rows = np.maximum.accumulate(np.arange(len(order))[:, None] * is_source)
    merged = np.take_along_axis(merged, source_rows, axis=0)
    previous = np.where(is_first, previous, np.roll(merged, 1, axis=0))
    is_changed = np.empty(len(order), bool)
    is_changed[order] = _find_differences(merged, previous).any(axis=1)
    return MergedDeliveries(order[is_first[:, 0]], merged[np.roll(is_first[:, 0], -1)], is_changed)


def separate_id_collisions(event_ids: np.ndarray, row_hashes: np.ndarray) -> np.ndarray:
    """Return `event_ids` with a distinct id for each distinct value of `row_hashes` within an event.

    An inferred identity can collide. The result does not depend on the row order, and id 0 is preserved.
    """
    if len(find_unique_keys(event_ids)[0]) == len(event_ids):
        return event_ids
    order = np.lexsort((row_hashes, event_ids))
    sorted_ids = event_ids[order]
    ranks = np.cumsum(np.append(False, np.diff(row_hashes[order]) != 0), dtype=np.uint64)
    ranks -= ranks[sorted_ids.searchsorted(sorted_ids)]
    separated_ids = np.empty_like(sorted_ids)
    separated_ids[order] = sorted_ids + mix_hashes(ranks) * (sorted_ids != 0)
    return separated_ids


class EventJournal(KeyedStateStore):
    """The timestamp, entity hashes and current labels of each recent event, by event id.

    An event keeps the timestamp and the entities of its first delivery, since those were counted.

    Args:
        config: The configuration of the store that owns the journal.
    """

    def __init__(self, config: AggregationConfig) -> None:
        label_count = len(config.amounts)
        dtype = [
            ("time", "f8"),
            ("hashes", "u8", (len(config.used_columns),)),
            ("targets", "f4", (label_count + 1,)),  # The labels, then the weight.
            ("trained_label", "f4", (label_count,)),
        ]
        super().__init__(np.array((NEVER, 0, np.nan, np.nan), dtype), config.ttl)
        self._columns = config.used_columns
        self.horizon = NEVER
        """The timestamp before which events have been evicted."""
        self.checksum = 0
        """An order-independent hash of the ids and the current labels of all events ever registered."""

    @property
    def timestamps(self) -> np.ndarray:
        return self._states["time"][1 : self._row_count]

    @property
    def bytes_per_event(self) -> int:
        return self._default_state.nbytes + self._keys.itemsize

    def resolve_timestamps(self, event_ids: np.ndarray, timestamps: np.ndarray) -> np.ndarray:
        """Return `timestamps`, with the stored timestamp for each of `event_ids` that is retained."""
        stored = self._states["time"][self._hash_table.find(event_ids)]
        return np.where(stored > max(np.nextafter(self.horizon, -np.inf), NEVER), stored, timestamps)

    def register_events(
        self, rows: EncodedArrays, is_training: bool, replay: bool
    ) -> tuple[np.ndarray, EncodedArrays, EncodedArrays]:
        """Record deliveries of events.

        Args:
            rows: `UPDATE_ARRAYS` and `event`, in delivery order. There is at least one row.
            is_training: Whether a fit reads these rows.
            replay: Whether the labels that a fit has read are lower bounds.

        Returns:
            The `RowStatus` of each row, the updates of the new events, and the updates that amend older ones.
        """
        indices = self._find_or_insert_keys(rows["event"])
        stored = self._states.take(indices)
        stored[stored["time"] < self.horizon] = self._default_state
        labels = rows["label"]
        if replay:
            labels = np.where(labels < stored["trained_label"], stored["trained_label"], labels)
        merged = merge_deliveries(indices, np.column_stack([labels, rows["weight"]]), stored["targets"])
        first_rows = merged.first_rows
        previous, records = stored[first_rows], stored[first_rows]
        is_new = previous["time"] == NEVER
        new_rows = first_rows[is_new]
        records["time"][is_new] = rows["time"][new_rows]
        records["hashes"][is_new] = rows["hashes"][new_rows][:, self._columns]
        records["targets"] = merged.values
        if is_training:
            records["trained_label"] = merged.values[:, :-1]
        self._states[indices[first_rows]] = records

        event_ids = rows["event"][first_rows]
        checksum_change = _compute_checksum(event_ids, records["targets"]) - _compute_checksum(
            event_ids[~is_new], previous["targets"][~is_new]
        )
        self.checksum = (self.checksum + checksum_change) % 2**64
        statuses = np.where(merged.is_changed, RowStatus.AMENDED, RowStatus.DUPLICATE).astype(np.int8)
        statuses[new_rows] = RowStatus.NEW
        amendments = self._build_amendments(previous[~is_new], records[~is_new])
        return statuses, self._to_updates(records[is_new]), amendments

    def read_clicks(self, column: int, entities: np.ndarray, until: float) -> EncodedArrays:
        """Return the events up to `until` whose first label is positive and `column` is in `entities`."""
        records = self._states[1 : self._row_count]
        hashes = records["hashes"][:, self._columns.index(column)]
        is_selected = np.isin(hashes, entities)
        records = records[is_selected]
        is_click = records["targets"][:, 0] * records["targets"][:, -1] > 0
        is_retained = (records["time"] >= self.horizon) & (records["time"] <= until)
        return self._to_updates(records[is_click & is_retained])

    def evict_before(self, horizon: float) -> None:
        """Evict the events before `horizon`. Their memory is freed once they are a quarter of all."""
        self.horizon = horizon
        is_evicted = self.timestamps < horizon
        if 4 * is_evicted.sum() > len(self):
            self._remove_rows(is_evicted)

    def delete_entities(self, column: int, hashes: np.ndarray) -> None:
        """Remove the events whose `column` is in `hashes`."""
        if column in self._columns:
            stored_hashes = self._states["hashes"][1 : self._row_count, self._columns.index(column)]
            self._remove_rows(np.isin(stored_hashes, hashes))

    def _build_amendments(self, previous: np.ndarray, current: np.ndarray) -> EncodedArrays:
        """Return the updates that turn the records `previous` into `current`. Unchanged labels are NaN."""
        differs = _find_differences(previous["targets"], current["targets"])
        is_amended = differs.any(axis=1)
        is_label_unchanged = ~(differs[:, :-1] | differs[:, -1:])
        retraction, addition = self._to_updates(previous), self._to_updates(current)
        retraction["weight"] = -retraction["weight"]
        for updates in retraction, addition:
            updates["label"][is_label_unchanged] = np.nan
        return concatenate_events([select_events(updates, is_amended) for updates in (retraction, addition)])

    def _to_updates(self, records: np.ndarray) -> EncodedArrays:
        hashes = np.zeros((len(records), self._columns[-1] + 1), np.uint64)
        hashes[:, self._columns] = records["hashes"]
        targets = records["targets"].copy()
        return {
            "time": records["time"].copy(),
            "hashes": hashes,
            "label": targets[:, :-1],
            "weight": targets[:, -1],
        }

    def _compute_priorities(self, states: np.ndarray, now: float) -> np.ndarray:
        return np.greater_equal(states["time"], self.horizon).astype(np.int8)

    def _get_stored_columns(self, states: np.ndarray) -> dict[str, tuple[np.ndarray, type]]:
        return {name: (states[name], states[name].dtype.type) for name in states.dtype.names or ()}


def _find_differences(values: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return an elementwise mask of inequality, in which NaN equals NaN."""
    return np.not_equal(values, other) & ~(np.isnan(values) & np.isnan(other))


def _compute_checksum(event_ids: np.ndarray, targets: np.ndarray) -> int:
    hashes = event_ids
    for column in np.fmax(targets, -1).T:  # `fmax` replaces NaN by -1.
        hashes = mix_hashes(hashes + column.view(np.uint32))
    return int(hashes.sum())
