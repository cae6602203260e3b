"""The distinct reads of a point-in-time lookup, so that what consecutive rows share is computed once."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from lit_ctr.feature_store.aggregate_state import QueryStates
from lit_ctr.feature_store.keyed_state import NEVER

MIN_SHARED_ROWS = 32
"""Below this row count, detecting the shared reads costs more than it saves."""


class QueryLayout(NamedTuple):
    """Maps rows to queries and entries.

    A *query* is a run of rows with one timestamp and the same histories, such as the candidates of a request.
    An *entry* is a counter that a query reads. The first entries are the global counter of each query.
    """

    query_rows: np.ndarray
    """The first row of each query, of shape (queries,)."""
    row_queries: np.ndarray
    """The query of each row, of shape (rows,)."""
    row_entries: np.ndarray
    """The entry of each row for each of `AggregationConfig.keys`, of shape (rows, keys)."""
    entry_queries: np.ndarray
    """The query of each entry, of shape (entries,)."""
    entry_aggregates: np.ndarray
    """The aggregate of each entry, of shape (entries,): 0 for the global one, or else 1 + the key's index."""

    @classmethod
    def from_mask(cls, is_entry: np.ndarray) -> Self:
        """Create the layout in which a row reads the previous row's entry unless `is_entry` is set.

        Args:
            is_entry: Of shape (aggregates, rows). Row 0 marks the queries, and implies the other rows.
        """
        entries = is_entry.cumsum().reshape(is_entry.shape) - 1
        aggregates, rows = np.divmod(np.flatnonzero(is_entry), is_entry.shape[1])
        return cls(rows[: entries[0, -1] + 1], entries[0], entries[1:].T, entries[0].take(rows), aggregates)

    def drop_unseen_entries(self, states: Sequence[QueryStates]) -> tuple[Self, Sequence[QueryStates]]:
        """Merge the entries of the keys without events, such as most pairs, whose features are equal."""
        if len(self.row_queries) < MIN_SHARED_ROWS:
            return self, states
        is_seen = np.logical_or.reduce([state.counters[:, 1] > NEVER for state in states])
        is_seen[: len(self.query_rows)] = True
        kept = np.concatenate([np.flatnonzero(is_seen), [is_seen.argmin()]])
        new_entries = np.full(len(is_seen), len(kept) - 1)
        new_entries[kept[:-1]] = np.arange(len(kept) - 1)
        layout = self._replace(
            row_entries=new_entries.take(self.row_entries),
            entry_queries=self.entry_queries.take(kept),
            entry_aggregates=self.entry_aggregates.take(kept),
        )
        return layout, [state._replace(counters=state.counters.take(kept, axis=0)) for state in states]

    def expand_queries(self, values: np.ndarray) -> np.ndarray:
        """Map `values` of shape (queries, ...) to (rows, ...). Those of a single query are broadcast."""
        row_count = len(self.row_queries)
        if len(values) == row_count:
            return values
        if len(values) == 1:
            return np.broadcast_to(values, (row_count, *values.shape[1:]))
        return values.take(self.row_queries, axis=0)


def plan_queries(keys: np.ndarray, query_columns: Sequence[np.ndarray]) -> tuple[QueryLayout, np.ndarray]:
    """Find the distinct reads of some rows from one state.

    Args:
        keys: The result of `AggregationConfig.compute_keys`, of shape (aggregates, rows).
        query_columns: The timestamps and the entity hashes of the histories, each of shape (rows,).

    Returns:
        The layout, and the counter key of each entry.
    """
    if keys.shape[1] < MIN_SHARED_ROWS:
        return _get_small_layout(*keys.shape), keys.ravel()
    is_entry = np.ones(keys.shape, bool)
    is_entry[:, 1:] = keys[:, 1:] != keys[:, :-1]
    for values in query_columns:
        is_entry[:, 1:] |= values[1:] != values[:-1]
    return QueryLayout.from_mask(is_entry), keys[is_entry]


def create_unshared_layout(aggregate_count: int, row_count: int) -> QueryLayout:
    """Return the layout in which every row is a query with its own entries."""
    return QueryLayout.from_mask(np.ones((aggregate_count, row_count), bool))


_get_small_layout = lru_cache(4 * MIN_SHARED_ROWS)(create_unshared_layout)
