"""Leakage through statistics whose differences between the rows of one entity reveal the label.

A leave-one-out click rate is lower in an entity's positive rows. A running total that includes the current
row increases at each positive row. Neither has a high univariate AUC unless the rows are grouped by entity.
"""

from collections.abc import Iterator

import numpy as np

from lit_ctr.columns import FIRST_TOKEN_INDEX, EncodedArrays, FeatureSpec
from lit_ctr.columns.categorical import CategoricalFeature
from lit_ctr.data.leakage.decoding import decode_numbers, get_numeric_features
from lit_ctr.data.leakage.leakage_finding import LeakageFinding
from lit_ctr.data.records import MemmapTable, select_rows

MAX_ROW_COUNT = 10_000
MIN_PAIR_COUNT, MAX_PAIR_COUNT = 30, 200
MIN_MATCH_FRACTION = 0.95


class EntityDifferences:
    """Compares consecutive rows of each entity, among the first `MAX_ROW_COUNT` rows of `train`."""

    def __init__(self, train: MemmapTable, feature_spec: FeatureSpec) -> None:
        rows = train.take(np.arange(min(len(train), MAX_ROW_COUNT)))
        if "time" in rows:
            rows = select_rows(rows, np.argsort(rows["time"], kind="stable"))
        self._labels, self._times = rows["label"], rows.get("time")
        self._numbers = decode_numbers(rows, feature_spec, get_numeric_features(feature_spec).values())
        self._pairs_by_key = {
            feature.column: _pair_consecutive_rows(rows, feature_spec, feature)
            for feature in feature_spec.features
            if self._numbers and isinstance(feature, CategoricalFeature)
        }

    def find_leaks(self, label_index: int) -> Iterator[LeakageFinding]:
        """Yield the numeric columns whose differences within an entity determine a binary label."""
        matches = list(self._match_statistics(label_index))
        matched_columns = {column for _, column, _ in matches}
        # Among the rows of equal value in a leaking count, the count of earlier rows reveals the label too.
        leaking_keys = {column for key, column, _ in matches if key not in matched_columns}
        for key, column, reason in matches:
            if key not in leaking_keys:
                yield LeakageFinding(
                    column, f"a statistic for each {key!r} that {reason} the row's own label", True
                )

    def _match_statistics(self, label_index: int) -> Iterator[tuple[str, str, str]]:
        """Yield a key, a column, and whether the column "excludes" or "includes" the row's label."""
        labels, columns = self._labels[:, label_index], list(self._numbers)
        if not columns:
            return
        numbers = np.stack(list(self._numbers.values()), axis=1)
        for key, (previous, current) in self._pairs_by_key.items():
            label_changes = labels[current] - labels[previous]
            groups = [np.flatnonzero(label_changes == change)[:MAX_PAIR_COUNT] for change in (1, -1, 0)]
            if min(map(len, groups)) < MIN_PAIR_COUNT:
                continue
            # The column differences, of shape (pairs, columns), where the label rises, falls and is equal.
            rising, falling, equal = (numbers[current[pairs]] - numbers[previous[pairs]] for pairs in groups)
            is_leave_one_out = _match_columns(rising < 0, falling > 0, equal == 0)
            # A strong predictor also follows the label, but not where the label repeats.
            is_positive = labels[current[groups[2]], None] == 1
            is_running = _match_columns(
                rising > 0, falling <= 0, np.where(is_positive, equal >= 0, equal <= 0)
            )
            # In reverse order, a statistic of earlier rows would appear to include the current one.
            is_running &= self._are_chronological(previous, current)
            for index in np.flatnonzero(is_leave_one_out | is_running):
                reason = "excludes" if is_leave_one_out[index] else "includes"
                yield key, columns[index], reason

    def _are_chronological(self, previous: np.ndarray, current: np.ndarray) -> bool:
        """Return whether over 50% of the `current` rows have a later timestamp than their `previous` rows."""
        return self._times is not None and bool(np.mean(self._times[current] > self._times[previous]) > 0.5)


def _pair_consecutive_rows(
    rows: EncodedArrays, feature_spec: FeatureSpec, key: CategoricalFeature
) -> tuple[np.ndarray, np.ndarray]:
    """Return row indices, and for each the index of the next row with the same value of `key`."""
    indices = rows["codes"][:, feature_spec.index_columns[key.name].start]
    order = np.argsort(indices, kind="stable")
    previous, current = order[:-1], order[1:]
    is_pair = (indices[previous] == indices[current]) & (indices[current] >= FIRST_TOKEN_INDEX)
    return previous[is_pair], current[is_pair]


def _match_columns(*conditions: np.ndarray) -> np.ndarray:
    """Return a mask of the columns in which each of `conditions` holds for `MIN_MATCH_FRACTION` of pairs.

    Each condition is a boolean array of shape (pairs, columns).
    """
    return np.all([condition.mean(axis=0) >= MIN_MATCH_FRACTION for condition in conditions], axis=0)
