"""The configuration of an online feature store, which a first fit determines and every later use keeps."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lit_ctr.columns.hashing import mix_hashes

SECONDS_PER_DAY = 86_400

# Saved models depend on all constants of this group.
SHORT_HALF_LIVES = (900, 3 * 3600, SECONDS_PER_DAY)
TTL_IN_HALF_LIVES = 6
GLOBAL_KEY = 1
"""The key of the aggregate over all events."""

HISTORY_LENGTH = 20
"""The default number of items in a behavior sequence."""


@dataclass(frozen=True)
class AggregationConfig:
    """The configuration of an `OnlineFeatureStore`.

    A column is an index into `hashes`. The field names are keys in saved files.
    """

    keys: tuple[tuple[int, ...], ...]
    """The one or two columns by which each aggregate groups the events."""
    span: float
    """The duration of the first training set, in seconds."""
    delay: float
    """The seconds between an event and the availability of its earliest label."""
    histories: tuple[tuple[int, int], ...] = ()
    """The entity column and the item column of each behavior sequence."""
    amounts: tuple[float, ...] = (0.0,)
    """For each label, 0 if it is binary, or else the scale m that normalizes a value y to y / (y + m)."""
    history_length: int = HISTORY_LENGTH
    history_ages: bool = False
    """Whether the features include the age of each history item."""
    label_lags: tuple[float, ...] = ()
    """For each label, the seconds by which its delay exceeds `delay`. Empty if all delays are equal."""
    relative_counts: bool = True
    """Whether counts are divided by the mean count that a row reads, so that traffic volume cancels out."""
    max_weight: float = 1e6
    """The limit to which the sample weight of an event is clipped."""
    max_gap: float = 3 * 3600.0
    """The longest interval between consecutive events, in seconds, that is not a jump in time."""
    time_resolution: float = 0.0
    """The median interval between distinct timestamps, in seconds."""
    separates_id_collisions: bool = False
    """Whether rows of one call that have equal event ids and different inputs are different events."""
    has_unix_time: bool = False
    """Whether the timestamps are Unix times, which cannot be in a local time zone."""
    fingerprints_labels: bool = True
    """Whether rows without an event id match only if their labels do. False if a fit masks young labels."""

    @cached_property
    def half_lives(self) -> tuple[float, ...]:
        return (*SHORT_HALF_LIVES, max(self.span, 7 * SECONDS_PER_DAY))

    @property
    def ttl(self) -> float:
        """The seconds after which keys, history items and event ids expire."""
        return TTL_IN_HALF_LIVES * self.half_lives[-1]

    @property
    def min_retention(self) -> float:
        """The seconds for which an event id is retained at any traffic volume."""
        return 2 * max(SECONDS_PER_DAY, self.delay + max(self.label_lags, default=0))

    @cached_property
    def max_staleness(self) -> float:
        """The maximum age, in seconds, of a state in training. Larger ages are clipped to this value."""
        return self.delay + max(self.span / 3, self.delay, 1)

    @property
    def column_counts(self) -> tuple[int, ...]:
        """The number of `statistics` columns of the global aggregate, of each key, and of each history."""
        half_life_count, label_count = len(self.half_lives), len(self.amounts)
        global_column_count = (2 if self.relative_counts else 4) + (half_life_count - 1) * label_count
        key_column_count = 4 + half_life_count * (1 + label_count)
        return (global_column_count, *[key_column_count] * len(self.keys), *[2] * len(self.histories))

    @cached_property
    def labels_by_lag(self) -> dict[float, list[int]]:
        """The label indices of each distinct value of `label_lags`, in ascending order from 0."""
        lags = self.label_lags or (0.0,) * len(self.amounts)
        return {lag: np.flatnonzero(np.equal(lags, lag)).tolist() for lag in sorted(set(lags))}

    @cached_property
    def used_columns(self) -> list[int]:
        """Column 0 and the columns of `keys` and `histories`, in ascending order."""
        return sorted({0}.union(*self.keys, *self.histories))

    def compute_keys(self, hashes: np.ndarray) -> np.ndarray:
        """Return the counter keys of `hashes`, of shape (aggregates, rows). Aggregate 0 is the global one."""
        key_hashes = hashes.T[self._key_columns]
        keys = combine_key(key_hashes[0], key_hashes[1], self._aggregate_numbers)
        keys[0] = GLOBAL_KEY
        return keys

    @cached_property
    def _key_columns(self) -> np.ndarray:
        return np.array([(key[0], key[-1]) for key in ((0,), *self.keys)]).T.copy()

    @cached_property
    def _aggregate_numbers(self) -> np.ndarray:
        return np.arange(1 + len(self.keys), dtype=np.uint64)[:, None]


def combine_key(first_hashes: np.ndarray, last_hashes: np.ndarray, aggregate: np.ndarray | int) -> np.ndarray:
    """Return the counter keys of aggregate number `aggregate` for the hashes of its first and last column."""
    return first_hashes + mix_hashes(last_hashes + aggregate)
