"""Leakage of non-binary labels: the rates of aggregated rows, probabilities and continuous labels.

A click-through rate column of an aggregated report has no higher AUC than a valid, accurate predictor. These
tests instead detect that the column is a function of the same row's label.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl

from lit_ctr.columns import EncodedArrays
from lit_ctr.data.leakage.decoding import decode_numbers, get_numeric_features, is_integer
from lit_ctr.data.leakage.dispersion import DispersionTest, LabelTotals
from lit_ctr.data.leakage.leakage_finding import LeakageFinding
from lit_ctr.data.records import get_sample_weights, select_rows
from lit_ctr.encoder import Encoder

MAX_ROW_COUNT = 5_000
MIN_FORMULA_ROWS = 5
MIN_CORRELATION_ROWS = 30
MIN_MATCH_FRACTION = 0.98
FATAL_CORRELATION, SUSPECT_CORRELATION = 0.98, 0.9
MIN_EXPECTED_ZEROS = 7
RATE_UNITS = (1, 100, 1000)
"""The scale factors of a rate that is expressed as a fraction, a percentage, or per mille."""


def find_derived_columns(
    sample: EncodedArrays, encoder: Encoder, label_index: int
) -> Iterator[LeakageFinding]:
    """Yield the numeric columns of `sample` that were computed from the same row's label."""
    settings, feature_spec = encoder.settings, encoder.feature_spec
    labels = sample["label"][:, label_index].astype(np.float64)
    is_continuous = settings.labels[label_index] in settings.amounts
    (rows,) = (~np.isnan(labels) & (get_sample_weights(sample) > 0)).nonzero()
    if not (len(rows) and (is_continuous or (labels[rows] % 1).any())):
        return
    rows = np.random.default_rng(0).permutation(rows)[:MAX_ROW_COUNT]
    sample, labels = select_rows(sample, rows), labels[rows]
    impression_counts = get_sample_weights(sample)
    sums = labels * impression_counts
    columns = decode_numbers(sample, feature_spec, get_numeric_features(feature_spec).values())
    totals = None
    if not is_continuous and is_integer(impression_counts).all() and is_integer(sums).all():
        totals = LabelTotals(np.rint(impression_counts), np.rint(sums), np.rint(sums))
    test = None if totals is None else DispersionTest(totals)

    for column, numbers in columns.items():
        if _equals_rounded_label(numbers, labels):
            yield LeakageFinding(column, "equals the label's rate in each row", True)
        elif _is_proportional(numbers, sums):
            yield LeakageFinding(column, "proportional to the label in each row", True)
        elif test is not None and test.test_column(numbers) is not None:
            yield LeakageFinding(
                column, "predicts each row's label too precisely to be independent of it", True
            )
        if totals is None:
            yield from _test_rank_correlation(column, numbers, labels)
        else:
            yield from _test_zero_rows(column, numbers, totals)
        if settings.weight_columns:
            yield from _test_scaling(column, numbers, sums, impression_counts, is_count=totals is not None)
    if totals is None:
        yield from _find_numerators(columns, labels)


def _equals_rounded_label(numbers: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether `numbers` are `labels` in one of `RATE_UNITS`, rounded to the column's resolution."""
    is_finite = np.isfinite(numbers)
    numbers, labels = numbers[is_finite], labels[is_finite]
    unique_numbers, is_nonzero = np.unique(numbers), numbers != 0
    if len(unique_numbers) < 3 or is_nonzero.sum() < MIN_FORMULA_ROWS:
        return False
    tolerance = 0.501 * _find_resolution(unique_numbers) + 1e-4 * np.abs(numbers)
    for unit in RATE_UNITS:
        matches = np.abs(numbers - unit * labels) <= tolerance
        if min(matches.mean(), matches[is_nonzero].mean()) >= MIN_MATCH_FRACTION:
            return True
    return False


def _find_resolution(numbers: np.ndarray) -> float:
    """Return the unit of the last decimal place that `numbers` use, or 0 if they were not rounded."""
    numbers = numbers[numbers != 0]
    for digit_count in range(7):
        scaled = numbers * 10**digit_count
        if is_integer(scaled).all() and np.rint(scaled).all():
            return 10.0**-digit_count
    return 0.0


def _is_proportional(numbers: np.ndarray, sums: np.ndarray) -> bool:
    """Return whether `numbers` are a constant multiple of `sums`, including where `sums` is 0."""
    is_finite = np.isfinite(numbers)
    numbers, sums = numbers[is_finite], sums[is_finite]
    is_positive = sums > 0
    if len(np.unique(numbers[is_positive])) < MIN_FORMULA_ROWS:
        return False
    ratios = numbers[is_positive] / sums[is_positive]
    scale = np.median(ratios)
    expected = sums * scale
    matches = np.abs(numbers - expected) <= 1e-3 * np.abs(expected)
    return bool(min(matches.mean(), matches[is_positive].mean()) >= MIN_MATCH_FRACTION)


def _test_rank_correlation(column: str, numbers: np.ndarray, labels: np.ndarray) -> Iterator[LeakageFinding]:
    """Yield a finding if the rank correlation of `numbers` and `labels` reaches `SUSPECT_CORRELATION`.

    This detects a monotone function of `labels`, such as a duration in another unit.
    """
    is_finite = np.isfinite(numbers)
    numbers, labels = numbers[is_finite], labels[is_finite]
    if len(labels) >= MIN_CORRELATION_ROWS and len(np.unique(labels)) >= 10:
        correlation = abs(_compute_correlation(_compute_ranks(numbers), _compute_ranks(labels)))
        if correlation >= SUSPECT_CORRELATION:
            yield LeakageFinding(
                column, f"rank correlation {correlation:.3f}", correlation >= FATAL_CORRELATION
            )


def _test_zero_rows(column: str, numbers: np.ndarray, totals: LabelTotals) -> Iterator[LeakageFinding]:
    """Test whether `numbers`, such as costs or conversions, are nonzero only in rows with a click."""
    numbers, is_zero = np.nan_to_num(numbers), totals.sums == 0
    is_set = numbers != 0
    zero_count, violation_count = int(is_zero.sum()), int((is_set & is_zero).sum())
    if violation_count > 0.02 * zero_count or (1 - is_set.mean()) ** zero_count > 1e-3:
        return
    expected_count = _estimate_zero_count(totals.select_groups(is_set))
    single_count = (totals.sums == 1).sum()
    is_equivalent = zero_count >= 5 and single_count >= 3 and np.array_equal(is_set, ~is_zero)
    is_fatal = bool(is_equivalent or expected_count >= max(MIN_EXPECTED_ZEROS, 10 * violation_count))
    # A flag of rows with many impressions is set only in rows with a click too.
    if is_fatal or len(np.unique(numbers)) > 2:
        yield LeakageFinding(column, "set only in rows where the label is above 0", is_fatal)


def _estimate_zero_count(totals: LabelTotals) -> float:
    """Return a lower bound on the expected count of rows in `totals` with a label sum of 0.

    The bound assumes that the rows were selected independently of their labels.
    """
    counts, sums = totals.impression_counts, totals.sums
    # Chao's lower bound, which holds for any mixture of click rates.
    single_counts = counts[sums == 1]
    chao_bound = (1 - 1 / single_counts).sum() * min(1, len(single_counts) / (2 * (sums == 2).sum() + 2))
    # By Jensen's inequality, unequal click rates leave more rows without a click than their mean does.
    rate = max(sums.sum() / counts.sum(), (sums / counts).mean())
    return float(max(chao_bound, ((1 - rate) ** counts).sum()))


def _test_scaling(
    column: str, numbers: np.ndarray, sums: np.ndarray, impression_counts: np.ndarray, is_count: bool
) -> Iterator[LeakageFinding]:
    """Test whether `numbers`, such as costs, increase with `sums` at equal `impression_counts`."""
    is_finite = np.isfinite(numbers)
    numbers, sums, impression_counts = numbers[is_finite], sums[is_finite], impression_counts[is_finite]
    # A statistic of an earlier period is also positive in rows whose label is 0.
    if len(sums) < MIN_CORRELATION_ROWS or (numbers[sums == 0] != 0).sum() > 0.02 * (sums == 0).sum():
        return
    ranks, sum_ranks, count_ranks = map(_compute_ranks, (numbers, sums, impression_counts))
    correlation = _compute_correlation(ranks, sum_ranks)
    # A rate, unlike a total, does not rise with the impressions among rows of equal label rates.
    rate_ranks = _compute_ranks(sums / impression_counts)
    partial_correlation = min(
        _compute_correlation(_compute_residuals(ranks, control), _compute_residuals(sum_ranks, control))
        for control in (count_ranks, rate_ranks)
    )
    if partial_correlation >= max(0.3, 3 / np.sqrt(len(sums))):
        # Integers that exceed the label's count may be the same count in an earlier period.
        may_be_earlier = is_integer(numbers).all() and (numbers > sums + 0.5).any()
        is_fatal = correlation >= 0.8 and not may_be_earlier if is_count else correlation >= 0.999
        yield LeakageFinding(
            column, f"increases with the label sum, rank correlation {correlation:.2f}", is_fatal
        )


def _find_numerators(columns: Mapping[str, np.ndarray], labels: np.ndarray) -> Iterator[LeakageFinding]:
    """Yield the columns whose ratio to another column equals `labels`, such as clicks / impressions."""
    rows = np.flatnonzero(labels > 0)[:100]
    if len(np.unique(labels[rows])) < 10 or len(columns) < 2:
        return
    names, values = list(columns), np.stack([numbers[rows] for numbers in columns.values()], axis=1)
    for column, numerators in zip(names, values.T, strict=True):
        expected = labels[rows, None] * values
        matches = (np.abs(numerators[:, None] - expected) < 0.01 * np.abs(expected)).mean(axis=0)
        if matches.max() >= 0.9 and (denominator := names[matches.argmax()]) != column:
            yield LeakageFinding(column, f"the label is its ratio to {denominator!r}", True)


def _compute_ranks(numbers: np.ndarray) -> np.ndarray:
    """Return centered ranks, with the average rank for ties."""
    return pl.Series(numbers).rank().to_numpy() - (len(numbers) + 1) / 2


def _compute_residuals(ranks: np.ndarray, control: np.ndarray) -> np.ndarray:
    return ranks - control * (ranks @ control) / max(control @ control, 1e-12)


def _compute_correlation(left: np.ndarray, right: np.ndarray) -> float:
    """Return the correlation of two centered arrays, or 0 if either is constant."""
    return float(left @ right / max(np.sqrt((left @ left) * (right @ right)), 1e-6))
