"""An underdispersion test: whether a column predicts label totals with an error below their variance.

The total of a label over a group of impressions has sampling variance. A predictor that was computed without
those impressions cannot have a smaller squared error than that variance, so a smaller error implies leakage.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

MAX_DISPERSION = 0.6
"""The maximum ratio of squared error to sampling variance that indicates leakage.

It is below 1 because a balanced design, in which all groups have the same distribution of other inputs, also
lowers the ratio.
"""
MAX_P_VALUE = 1e-4
MIN_GROUP_COUNT = 8
MAX_NEIGHBOR_RADIUS = 10


@dataclass(frozen=True)
class LabelTotals:
    """One label, summed over groups of impressions. Each array has shape (groups,)."""

    impression_counts: np.ndarray
    sums: np.ndarray
    squared_sums: np.ndarray
    """The sum of the label's squares, which equals `sums` for a binary label."""

    def __len__(self) -> int:
        return len(self.sums)

    def select_groups(self, mask: np.ndarray) -> LabelTotals:
        """Return the groups where `mask` is true."""
        return LabelTotals(self.impression_counts[mask], self.sums[mask], self.squared_sums[mask])

    @cached_property
    def variances(self) -> np.ndarray:
        """An unbiased estimate of the sampling variance of each sum. It needs two impressions per group."""
        counts = self.impression_counts
        return (counts * self.squared_sums - self.sums**2).clip(min=0) / (counts - 1)


class DispersionTest:
    """Tests columns against the same label totals. Groups of a single impression are excluded."""

    def __init__(self, totals: LabelTotals) -> None:
        self._mask = totals.impression_counts >= 2
        self._totals = totals.select_groups(self._mask)

    def test_column(self, numbers: np.ndarray) -> float | None:
        """Test whether `numbers` predict the label sums as a count, a rate or a monotone function of either.

        Returns:
            The dispersion if it is significantly underdispersed, and otherwise None.
        """
        totals, numbers = self._select_finite(numbers)
        return _find_underdispersion(totals, _generate_predictions(totals, numbers))

    def test_rate(self, rates: np.ndarray) -> float | None:
        """Test whether `rates`, times the impression counts and a constant, predict the label sums.

        Returns:
            The dispersion if it is significantly underdispersed, and otherwise None.
        """
        totals, rates = self._select_finite(rates)
        return _find_underdispersion(totals, _rescale_prediction(rates * totals.impression_counts, totals))

    def _select_finite(self, numbers: np.ndarray) -> tuple[LabelTotals, np.ndarray]:
        is_finite = np.isfinite(numbers := numbers[self._mask])
        return self._totals if is_finite.all() else self._totals.select_groups(is_finite), numbers[is_finite]


def _find_underdispersion(totals: LabelTotals, predictions: Iterator[np.ndarray]) -> float | None:
    if len(totals) < MIN_GROUP_COUNT or not totals.variances.any():
        return None
    for prediction in predictions:
        dispersion, degrees_of_freedom = _compute_dispersion(totals, prediction)
        if dispersion > MAX_DISPERSION:
            continue
        # With a fixed number of positives per group, as in a request, the group size alone is underdispersed.
        counts = totals.impression_counts
        baseline = min(
            1.0, *(_compute_dispersion(totals, p)[0] for p in _generate_predictions(totals, counts))
        )
        baseline = min(baseline, _compute_dispersion(totals, counts * totals.sums.sum() / counts.sum())[0])
        if baseline < 0.05:
            return None
        ratio = max(dispersion / baseline, 1e-3)
        # Chernoff's bound on the lower tail of a chi-squared distribution.
        p_value = math.exp(-(degrees_of_freedom - 1) / 2 * (ratio - 1 - math.log(ratio)))
        if ratio <= np.interp(baseline, [0.6, 0.9], [0.25, MAX_DISPERSION]) and p_value <= MAX_P_VALUE:
            return dispersion
    return None


def _compute_dispersion(totals: LabelTotals, prediction: np.ndarray) -> tuple[float, float]:
    """Return the squared error divided by the sampling variance, and its effective degrees of freedom."""
    scale = prediction.clip(min=1)
    variances = totals.variances / scale
    dispersion = ((totals.sums - prediction) ** 2 / scale).sum() / variances.sum()
    effective_count = min(variances.sum() ** 2 / (variances**2).sum(), totals.variances.clip(max=1).sum())
    return float(dispersion), max(float(effective_count), 1.0)


def _generate_predictions(totals: LabelTotals, numbers: np.ndarray) -> Iterator[np.ndarray]:
    """Predict the sums from `numbers` as a count, as a rate, and as a monotone function of either."""
    counts = totals.impression_counts
    yield from _rescale_prediction(numbers, totals)
    yield from _rescale_prediction(numbers * counts, totals)
    # Ties are broken at random, since the groups may come in the order of their labels.
    order = np.random.default_rng(0).permutation(len(numbers))
    order = order[numbers[order].argsort(kind="stable")]
    neighbor_sums = _sum_neighbors(totals.sums, order)
    yield counts * neighbor_sums / _sum_neighbors(counts, order)
    yield neighbor_sums / _sum_neighbors(np.ones(len(order)), order)


def _rescale_prediction(prediction: np.ndarray, totals: LabelTotals) -> Iterator[np.ndarray]:
    """Yield `prediction` scaled to sum to `totals.sums.sum()`, if it is non-negative and not all zero."""
    if prediction.min() >= 0 and prediction.any():
        yield prediction * (totals.sums.sum() / prediction.sum())


def _sum_neighbors(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return the leave-one-out sum of `values` in a sliding window over `order`.

    The window radius is 2% of the length, clipped to the range from 1 to `MAX_NEIGHBOR_RADIUS`.
    """
    radius = min(max(len(order) // 50, 1), MAX_NEIGHBOR_RADIUS)
    window = np.r_[np.ones(radius), 0, np.ones(radius)]
    sums = np.empty(len(order))
    sums[order] = np.convolve(values[order], window, mode="same")
    return sums
