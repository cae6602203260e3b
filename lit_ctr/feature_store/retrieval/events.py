"""Positive interactions of users with items, as arrays of salted keys."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from lit_ctr.columns.hashing import mix_hashes


@dataclass(frozen=True, eq=False)
class Events:
    """A multiset of events. Every array has the shape (events,), and is never modified.

    After `sort`, each user's events are contiguous and oldest first, and equal times keep their order.
    """

    users: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    items: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    times: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """Float64 results of `RetrievalColumns.read_times`. NaN is unknown, and precedes every time."""

    def __len__(self) -> int:
        return len(self.users)

    @classmethod
    def concatenate(cls, parts: Iterable[Events]) -> Self:
        """Return all events of `parts`, in order."""
        all_parts: list[Events] = [cls(), *parts]
        columns = zip(*((part.users, part.items, part.times) for part in all_parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def select(self, index: np.ndarray | slice) -> Self:
        """Return the events at `index`: a mask, an array of indices or a slice."""
        return type(self)(self.users[index], self.items[index], self.times[index])

    def compute_order(self) -> np.ndarray:
        """Return the indices that sort the events by user, then by time, then by their current order."""
        return np.lexsort((np.nan_to_num(self.times, nan=-np.inf), self.users))

    def sort(self) -> Self:
        return self.select(self.compute_order())

    def select_user(self, key: int | np.uint64) -> Self:
        """Return the history of one user. The events must be sorted."""
        key = np.uint64(key)
        return self.select(slice(self.users.searchsorted(key), self.users.searchsorted(key, "right")))

    def find_user_rows(self, keys: np.ndarray) -> np.ndarray:
        """Return the ascending indices of all events of the users `keys`. The events must be sorted."""
        keys = np.unique(keys)
        starts = self.users.searchsorted(keys)
        lengths = self.users.searchsorted(keys, "right") - starts
        return np.repeat(starts - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())

    def insert(self, other: Events) -> Self:
        """Return these sorted events with all of `other`. Only the histories that change are sorted again."""
        other = other.sort()
        offsets = self.users.searchsorted(other.users, "right")
        arrays = [np.insert(array, offsets, vars(other)[name]) for name, array in vars(self).items()]
        inserted = type(self)(*arrays)
        indices = inserted.find_user_rows(other.users)
        sorted_indices = indices[inserted.select(indices).compute_order()]
        for array in arrays:
            array[indices] = array[sorted_indices]
        return inserted

    def find_user_starts(self) -> np.ndarray:
        """Return the index of each user's first event. The events must be sorted."""
        return np.flatnonzero(np.r_[len(self) > 0, self.users[1:] != self.users[:-1]])

    def match(self, other: Events) -> np.ndarray:
        """Return a mask of the events that are also in `other`, with the same user, item and time.

        If an event occurs n times in `other`, its first n occurrences match.
        """
        if not (len(self) and len(other)):
            return np.zeros(len(self), bool)
        return np.isin(self._compute_fingerprints(), other._compute_fingerprints())

    def match_overlap(self, histories: Events) -> np.ndarray:
        """Return a mask of the events that overlap with the sorted `histories`, by their order alone.

        A user's first events match if their history ends with the same items. Two or more events also match
        if they are all of the user's, and the history starts with them.
        """
        order = self.compute_order()
        events = self.select(order)
        # Each event of `histories` is a candidate for the start of its user's overlap.
        starts = events.users.searchsorted(histories.users)
        event_counts = events.users.searchsorted(histories.users, "right") - starts
        suffix_lengths = histories.users.searchsorted(histories.users, "right") - np.arange(len(histories))
        is_candidate = suffix_lengths <= event_counts
        user_starts = histories.find_user_starts()
        is_candidate[user_starts] |= event_counts[user_starts] > 1
        candidates, lengths = np.flatnonzero(is_candidate), np.minimum(suffix_lengths, event_counts)
        overlap_lengths, offset = np.zeros(len(events), np.intp), 0
        while len(candidates):
            candidates = candidates[
                histories.items[candidates + offset] == events.items[starts[candidates] + offset]
            ]
            offset += 1
            is_complete = lengths[candidates] == offset
            overlap_lengths[starts[candidates[is_complete]]] = offset
            candidates = candidates[~is_complete]
        first_indices, is_match = events.users.searchsorted(events.users), np.empty(len(events), bool)
        is_match[order] = np.arange(len(events)) - first_indices < overlap_lengths[first_indices]
        return is_match

    def subtract(self, other: Events) -> Self:
        """Return the events without those of `other`. Of equal events, the last ones are removed."""
        return self.select(~self.select(slice(None, None, -1)).match(other)[::-1])

    def merge(self, other: Events) -> Self:
        """Return the union of these sorted events with `other`. Merging it again changes nothing."""
        return self.insert(other.select(~other.match(self)))

    def _compute_fingerprints(self) -> np.ndarray:
        """Hash each event together with the number of equal events that precede it."""
        time_bits = np.nan_to_num(self.times, nan=-1.0).view(np.uint64)
        hashes = mix_hashes(mix_hashes(mix_hashes(self.users) + self.items) + time_bits)
        order = hashes.argsort(stable=True)
        sorted_hashes = hashes[order]
        hashes[order] += (np.arange(len(order)) - sorted_hashes.searchsorted(sorted_hashes)).astype(np.uint64)
        return hashes
