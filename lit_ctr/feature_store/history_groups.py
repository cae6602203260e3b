"""Grouping of the consecutive rows that have the same history, such as the candidates of one request."""

from collections.abc import Callable

import numpy as np

from lit_ctr.history_spec import TOP_COUNT, GatheredHistory, HistoryArrays

GROUP_OVERHEAD_ROWS = 8
"""The cost of gathering one group's history, in units of the cost of comparing one row with it."""
_GROUP_SIZES = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512])

type TakeAttributes = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps table row indices to their tokens and values."""


def find_runs(*arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the length of each run of rows that are equal in all the 2-D `arrays`."""
    row_count = len(arrays[0])
    varying_arrays = [array for array in arrays if array.strides[0] and row_count > 1]
    if row_count and not varying_arrays:
        return np.zeros(1, np.intp), np.array([row_count])
    is_start = np.zeros(row_count, bool)
    is_start[:1] = True
    for array in varying_arrays:
        is_start[1:] |= (array[1:] != array[:-1]).any(axis=1)
    starts = np.flatnonzero(is_start)
    return starts, np.diff(starts, append=row_count)


def repeat_runs(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Repeat each row of the 2-D `values` for its run. One run is broadcast, which `find_runs` detects."""
    if len(lengths) == 1 and lengths[0] > 1:
        return np.broadcast_to(values, (lengths[0], values.shape[1]))
    return values.repeat(lengths, axis=0)


def gather_history(
    history: HistoryArrays[np.ndarray], take_attributes: TakeAttributes
) -> GatheredHistory[np.ndarray]:
    """Split each run of equal histories into groups of one size, and gather each distinct item once.

    The grouping saves work, and does not affect any row's result.
    """
    starts, lengths = find_runs(history.rows, history.ages)
    members, slots, group_counts = _assign_slots(starts, lengths)
    rows, ages = history.rows[starts], history.ages[starts]
    is_used = rows.any(axis=0) | ages.any(axis=0)
    is_used[-TOP_COUNT:] = True
    length = len(is_used) - int(is_used.argmax())
    table_rows, items = np.unique(rows[:, -length - 1 :], return_inverse=True)  # It includes the padding.
    return GatheredHistory(
        items[:, -length:].repeat(group_counts, axis=0).astype(np.int64, copy=False),
        ages[:, -length:].repeat(group_counts, axis=0),
        members,
        slots,
        *take_attributes(table_rows),
        history.target,
    )


def _assign_slots(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray | int]:
    """Return `GatheredHistory.members` and `slots` for some runs, and the number of groups of each run."""
    row_indices = np.arange(lengths.sum(), dtype=np.int64)
    if len(starts) == 1:
        return row_indices[None], row_indices, 1
    group_counts = -(-lengths // _GROUP_SIZES[:, None])  # (sizes, runs)
    best_index = (group_counts.sum(axis=1) * (_GROUP_SIZES + GROUP_OVERHEAD_ROWS)).argmin()
    size, group_counts = _GROUP_SIZES[best_index], group_counts[best_index]
    first_slots = size * (group_counts.cumsum() - group_counts)
    slots = row_indices + (first_slots - starts).repeat(lengths)
    members = starts.repeat(size * group_counts).astype(np.int64)
    members[slots] = row_indices
    return members.reshape(-1, size), slots, group_counts
