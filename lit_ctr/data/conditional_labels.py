"""Validation of the training labels against the conditional labels of the `given` setting."""

import json
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from lit_ctr.columns import EncodedArrays, EncoderSettings
from lit_ctr.data.records import get_sample_weights
from lit_ctr.errors import DataError

MAX_VIOLATION_FRACTION = 0.4
"""The maximum fraction of a conditional label's positives that may have a parent label of 0.

It is above 0 because real event logs contain such rows.
"""
MAX_REVERSIBLE_VIOLATION_FRACTION = 0.02
"""The maximum violation fraction if the reversed condition has less than half as many violations."""
MAX_VIOLATING_ROW_FRACTION = 0.1
MIN_VIOLATION_COUNT = 5


@dataclass
class _PairCounts:
    """Weighted row counts of a conditional label and its parent. A continuous label above 0 counts as 1."""

    is_continuous: bool
    total: float = 0.0
    both: float = 0.0
    only_child: float = 0.0
    only_parent: float = 0.0
    missing_child: float = 0.0
    """The parent's positives in rows where the conditional label is missing."""

    def add_rows(self, child: np.ndarray, parent: np.ndarray, weight: np.ndarray) -> None:
        """Accumulate the counts of `child`, `parent` and `weight`, each of shape (rows,)."""
        self.total += weight.sum()
        self.missing_child += weight @ (np.isnan(child) * np.nan_to_num(parent))
        weight = weight * ~(np.isnan(child) | np.isnan(parent))
        child, parent = np.nan_to_num(child), np.nan_to_num(parent)
        if self.is_continuous:
            child, parent = np.sign(child), np.sign(parent)
        both = np.minimum(child, parent)
        self.both += weight @ both
        self.only_child += weight @ (child - both)
        self.only_parent += weight @ (parent - both)

    @property
    def is_reversed(self) -> bool:
        """Whether the parent label is conditional on the child label, the reverse of the declaration."""
        return (
            not self.is_continuous
            and self.only_parent < self.only_child / 2
            and self._exceeds_limits(self.only_child, MAX_REVERSIBLE_VIOLATION_FRACTION)
            and not self._exceeds_limits(self.only_parent, MAX_VIOLATION_FRACTION)
        )

    @property
    def is_violated(self) -> bool:
        """Whether `is_reversed` is true, or `only_child` exceeds the violation limits.

        The limits are `MAX_VIOLATION_FRACTION` of the positives and `MAX_VIOLATING_ROW_FRACTION` of the rows.
        """
        return self.is_reversed or self._exceeds_limits(self.only_child, MAX_VIOLATION_FRACTION)

    @property
    def lacks_negatives(self) -> bool:
        """Whether the conditional label is always 1 or missing where its parent is positive."""
        return not (self.is_continuous or self.only_parent) and self.missing_child > max(
            self.both, MIN_VIOLATION_COUNT
        )

    def _exceeds_limits(self, violation_count: float, max_fraction: float) -> bool:
        limit = min(max_fraction * (violation_count + self.both), MAX_VIOLATING_ROW_FRACTION * self.total)
        return violation_count >= MIN_VIOLATION_COUNT and violation_count > limit


def check_conditional_labels(
    chunks: Iterable[EncodedArrays], settings: EncoderSettings, source_name: str
) -> None:
    """Raise `DataError` if the labels in `chunks` violate a condition in `settings.given`.

    A violation is a positive conditional label with a parent label of 0. The model bounds a conditional
    label's probability by its parent's, so violations bias both predictions. `_PairCounts.is_violated`
    defines the limits.
    """
    pair_counts = {label: _PairCounts(is_continuous=label in settings.amounts) for label in settings.given}
    for encoded in chunks:
        labels = dict(zip(settings.labels, encoded["label"].T, strict=True))
        for label, parent in settings.given.items():
            pair_counts[label].add_rows(labels[label], labels[parent], get_sample_weights(encoded))

    for label, parent in settings.given.items():
        counts = pair_counts[label]
        if counts.is_violated:
            reversal = _format_reversal_hint(settings.given, pair_counts) if counts.is_reversed else ""
            raise DataError(
                f"{source_name}: `given` declares {label!r} conditional on the parent label {parent!r}, but "
                f"{counts.only_child / (counts.only_child + counts.both):.0%} of the positives of {label!r} "
                f"({counts.only_child / counts.total:.1%} of the rows) have {parent!r} = 0. {reversal}If "
                f"{label!r} can occur without {parent!r}, remove it from the conditional labels in `given`."
            )
        if counts.lacks_negatives:
            raise DataError(
                f"{source_name}: the conditional label {label!r} is 1 or missing, but never 0, in rows where "
                f"its parent label {parent!r} is 1. A missing value in those rows is an unobserved label. If "
                "the event did not occur, replace the missing value with 0."
            )


def _format_reversal_hint(given: Mapping[str, str], pair_counts: Mapping[str, _PairCounts]) -> str:
    corrected = dict(
        (parent, label) if pair_counts[label].is_reversed else (label, parent)
        for label, parent in given.items()
    )
    text = json.dumps(corrected, ensure_ascii=False)
    return (
        f"The labels suggest the reverse: pass given={text}, or on the command line "
        f"--data.given {shlex.quote(text)}. "
    )
