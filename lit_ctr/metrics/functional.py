"""Exact metrics in float64, computed for all segments of a dataset at once.

A segment is a scenario, a group, or the entire dataset. The computation is vectorized across segments, so its
running time is nearly independent of the segment count.

A row with weight w and label p counts as w·p positives and w·(1 − p) negatives, so aggregated rows have the
same metrics as their individual impressions. A row whose label is NaN is unobserved, and has weight 0.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lit_ctr.columns import EncoderSettings, compute_label_scales, normalize_labels, weights_to_row_counts

UNSEEN_SCENARIO = "(unseen)"
"""The name under which scenarios that are absent from the training data are reported."""
BLOCK_ROWS = 1 << 20
"""The number of rows per block, which bounds the memory of float64 temporaries."""


class Predictions(NamedTuple):
    """A model's logits and the corresponding targets.

    Attributes:
        logits: Shape (rows,), or (rows, labels) for a multi-task model.
        label: The same shape as `logits`. NaN marks an unobserved label.
        weight: Sample weights of shape (rows,), or None if all are 1.
        group: Group ids of shape (rows,), or None.
        scenario: Scenario indices of shape (rows,), or None.
        group_logits: The logits by which the rows of a group are compared, or None if those are `logits`.
            NaN excludes a row from the group metrics.
    """

    logits: np.ndarray
    label: np.ndarray
    weight: np.ndarray | None = None
    group: np.ndarray | None = None
    scenario: np.ndarray | None = None
    group_logits: np.ndarray | None = None

    def take(self, rows: slice | np.ndarray) -> Predictions:
        """Select `rows`, which is a slice, an index array or a boolean mask."""
        return Predictions._make(None if column is None else column[rows] for column in self)

    def select_label(self, label_index: int) -> Predictions:
        """Select the logits and labels at `label_index`. The metrics require arrays of shape (rows,)."""
        if self.label.ndim == 1:
            return self
        return self._replace(
            logits=self.logits[:, label_index],
            label=self.label[:, label_index],
            group_logits=None if self.group_logits is None else self.group_logits[:, label_index],
        )

    def select_group_logits(self) -> Predictions:
        """Return the predictions of the group metrics, in which `group_logits` replace `logits`."""
        if self.group_logits is None:
            return self
        label = np.where(np.isnan(self.group_logits), np.nan, self.label)
        return self._replace(logits=np.nan_to_num(self.group_logits), label=label, group_logits=None)

    @property
    def observed_weight(self) -> np.ndarray:
        """Each row's sample weight, or 0 where its label is NaN."""
        is_observed = ~np.isnan(self.label)
        return is_observed if self.weight is None else is_observed * self.weight


class RowSegments(NamedTuple):
    """A partition of rows into segments.

    Attributes:
        ids: Each row's segment, from 0 to `segment_count - 1`, or None if all rows are in one segment.
        segment_count: The number of segments, including empty ones.
    """

    ids: np.ndarray | None = None
    segment_count: int = 1

    def take(self, rows: slice | np.ndarray) -> RowSegments:
        """Select `rows`, which is a slice, an index array or a boolean mask."""
        return self if self.ids is None else RowSegments(self.ids[rows], self.segment_count)

    def sum_values(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` of shape (rows,) by segment, giving shape (segments,)."""
        if self.ids is None:
            return np.array([values.sum(dtype=np.float64)])
        return np.bincount(self.ids, values, self.segment_count)


ALL_ROWS = RowSegments()


class MetricSums(NamedTuple):
    """Weighted sums of shape (segments,). `loss_sum` is the log loss, or the squared error in regression."""

    weight_sum: np.ndarray
    label_sum: np.ndarray
    prediction_sum: np.ndarray
    loss_sum: np.ndarray

    @property
    def click_rate(self) -> np.ndarray:
        return divide_or_nan(self.label_sum, self.weight_sum)

    @property
    def rmse(self) -> np.ndarray:
        return np.sqrt(divide_or_nan(self.loss_sum, self.weight_sum))

    @property
    def logloss(self) -> np.ndarray:
        return divide_or_nan(self.loss_sum, self.weight_sum)

    @property
    def normalized_entropy(self) -> np.ndarray:
        """The log loss divided by the entropy of the segment's click rate (He et al., 2014)."""
        rate = self.click_rate
        with np.errstate(divide="ignore", invalid="ignore"):
            return divide_or_nan(self.logloss, -rate * np.log(rate) - (1 - rate) * np.log1p(-rate))

    @property
    def predicted_over_observed(self) -> np.ndarray:
        return divide_or_nan(self.prediction_sum, self.label_sum)


class MetricEstimate(NamedTuple):
    """A metric and its influence values, from which its standard error is computed.

    Attributes:
        value: The point estimate.
        influence: One value per row or per group. The variance of `value` is their sum of squares.
    """

    value: float
    influence: np.ndarray

    @classmethod
    def from_auc(cls, predictions: Predictions) -> MetricEstimate:
        """Estimate the AUC of `predictions`, with rows clustered by `predictions.group`."""
        influence = compute_auc_influence(
            predictions.logits, predictions.label, predictions.weight, predictions.group
        )
        return cls(compute_auc(predictions)[0], influence)

    @classmethod
    def from_mean(
        cls, values: np.ndarray, weight: np.ndarray, group: np.ndarray | None = None
    ) -> MetricEstimate:
        """Estimate the mean of `values` weighted by `weight`, with rows clustered by `group`."""
        normalized_weight = weight / (weight.sum(dtype=np.float64) or np.nan)
        mean = float(normalized_weight @ values)
        return cls(mean, _sum_by_group(normalized_weight * (values - mean), group))

    def subtract(self, other: MetricEstimate) -> MetricEstimate:
        """Return the paired difference from `other`, which must be computed on the same rows."""
        return MetricEstimate(self.value - other.value, self.influence - other.influence)


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator / denominator`, with NaN where `denominator` is not positive."""
    return np.divide(numerator, denominator, out=np.full(denominator.shape, np.nan), where=denominator > 0)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Apply the logistic function to `logits`, in float64 and without overflow."""
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def scale_to_unit_interval(label: np.ndarray) -> np.ndarray:
    """Map a continuous `label` monotonically to the range 0 to 1, as the ranking metrics require."""
    label_scales = compute_label_scales(label, EncoderSettings(label="amount", amounts=["amount"]))
    return normalize_labels(label, label_scales)[:, 0]


def compute_log_losses(logits: np.ndarray, label: np.ndarray) -> np.ndarray:
    """Return the elementwise binary cross-entropy of `logits` and `label`, in nats."""
    logits = logits.astype(np.float64)
    return np.logaddexp(0, -abs(logits)) + np.where(logits > 0, 1 - label, label) * abs(logits)


def count_segment_classes(predictions: Predictions, segments: RowSegments = ALL_ROWS) -> np.ndarray:
    """Return the weighted counts of positives and of negatives, rounded, with shape (segments, 2)."""
    weight, label = predictions.observed_weight, np.nan_to_num(predictions.label)
    counts = [segments.sum_values(weight * fraction) for fraction in (label, 1 - label)]
    return np.column_stack(counts).round().astype(np.int64)


def compute_classification_sums(predictions: Predictions, segments: RowSegments = ALL_ROWS) -> MetricSums:
    """Sum the weights, labels, probabilities and log losses of `predictions` in each of `segments`."""
    return _compute_metric_sums(
        predictions, segments, lambda logits, label: (sigmoid(logits), compute_log_losses(logits, label))
    )


def compute_regression_sums(predictions: Predictions, segments: RowSegments = ALL_ROWS) -> MetricSums:
    """Sum the weights, labels, expected values and squared errors of `predictions` in each of `segments`.

    The logit of a continuous label is the logarithm of its expected value.
    """
    return _compute_metric_sums(
        predictions, segments, lambda logits, label: (np.exp(logits), (np.exp(logits) - label) ** 2)
    )


def compute_auc(predictions: Predictions, segments: RowSegments = ALL_ROWS) -> np.ndarray:
    """Compute the weighted fraction of concordant (positive, negative) pairs. A tie counts as 0.5.

    Args:
        predictions: The logits and labels of one label, of shape (rows,).
        segments: The partition of the rows.

    Returns:
        The AUC, of shape (segments,). It is NaN for a segment with only one class.
    """
    logits, label, weight = predictions.logits, predictions.label, predictions.weight
    keys = logits if segments.ids is None else _build_sort_keys(logits, segments.ids)
    positive_keys, positive_weights = _sort_class_keys(keys, label, weight)
    negative_keys, negative_weights = _sort_class_keys(keys, np.float32(1) - label, weight)
    cumulative_weights = None if negative_weights is None else np.append(0, negative_weights.cumsum())

    def get_cumulative_weight(offsets: np.ndarray) -> np.ndarray:
        """Return the total weight of the negatives that precede each of `offsets` in `negative_keys`."""
        return offsets if cumulative_weights is None else cumulative_weights[offsets]

    if segments.ids is None:
        segment_offsets = np.array([0, len(negative_keys)])
    else:
        segment_offsets = np.searchsorted(negative_keys, np.arange(segments.segment_count + 1) << 32)
    weight_before_segment = get_cumulative_weight(segment_offsets)

    # For each positive, the weight of the negatives with a lower logit, plus half the weight of the ties.
    concordant_weight = get_cumulative_weight(np.searchsorted(negative_keys, positive_keys, "left")) / 2
    concordant_weight += get_cumulative_weight(np.searchsorted(negative_keys, positive_keys, "right")) / 2
    positive_segments = segments
    if segments.ids is not None:
        positive_segments = RowSegments(positive_keys >> 32, segments.segment_count)
        concordant_weight -= weight_before_segment[positive_segments.ids]
    if positive_weights is None:
        positive_weights = np.ones(len(positive_keys), np.float32)
    pair_weight = positive_segments.sum_values(positive_weights) * np.diff(weight_before_segment)
    return divide_or_nan(positive_segments.sum_values(concordant_weight * positive_weights), pair_weight)


def compute_group_auc(
    predictions: Predictions, segments: RowSegments = ALL_ROWS
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the mean AUC of the groups in each segment, weighted by their impression counts.

    Args:
        predictions: The logits, labels and groups of one label, of shape (rows,).
        segments: The partition of the rows.

    Returns:
        The group AUC, and the number of groups that were skipped because they have only one class. Both have
        shape (segments,).
    """
    predictions = predictions.select_group_logits()
    groups, group_segments = _partition_by_group(predictions, segments)
    aucs = compute_auc(predictions, groups)
    is_skipped = np.isnan(aucs)
    impression_counts = groups.sum_values(predictions.observed_weight) * ~is_skipped
    weighted_auc_sums = group_segments.sum_values(np.nan_to_num(aucs) * impression_counts)
    group_auc = divide_or_nan(weighted_auc_sums, group_segments.sum_values(impression_counts))
    return group_auc, group_segments.sum_values(is_skipped)


def estimate_group_auc(predictions: Predictions) -> MetricEstimate:
    """Estimate the weighted mean AUC over the groups that contain both classes."""
    predictions = predictions.select_group_logits()
    groups, _ = _partition_by_group(predictions, ALL_ROWS)
    aucs = compute_auc(predictions, groups)
    impression_counts = groups.sum_values(predictions.observed_weight) * ~np.isnan(aucs)
    return MetricEstimate.from_mean(np.nan_to_num(aucs), impression_counts)


def compute_ranking_metrics(
    predictions: Predictions, segments: RowSegments = ALL_ROWS
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the mean NDCG and the mean reciprocal rank (MRR) of the groups that have a positive.

    Among rows with tied logits, the positives are distributed uniformly over the tied ranks, and the first
    positive has its expected rank.

    Args:
        predictions: The logits, labels and groups of one label, of shape (rows,).
        segments: The partition of the rows.

    Returns:
        The NDCG and the MRR, each of shape (segments,).
    """
    predictions = predictions.select_group_logits()
    groups, group_segments = _partition_by_group(predictions, segments)
    assert groups.ids is not None

    # A tie is the set of a group's rows that have one logit. Ties are sorted by group and descending logit.
    tie_keys, tie_indices = np.unique(_build_sort_keys(-predictions.logits, groups.ids), return_inverse=True)
    impression_counts = weights_to_row_counts(predictions.observed_weight.astype(np.float32))
    tie_sizes = np.bincount(tie_indices, impression_counts)
    positive_counts = np.bincount(tie_indices, impression_counts * np.nan_to_num(predictions.label))
    tie_groups = tie_keys >> 32
    rank_offsets = tie_sizes.cumsum() - tie_sizes
    rank_offsets -= rank_offsets[tie_groups.searchsorted(tie_groups)]

    has_positive = positive_counts > 0
    tie_groups, rank_offsets = tie_groups[has_positive], rank_offsets[has_positive]
    tie_sizes, positive_counts = tie_sizes[has_positive], positive_counts[has_positive]
    group_ids, first_ties, group_indices = np.unique(tie_groups, return_index=True, return_inverse=True)

    tie_discounts = _sum_discounts(rank_offsets + tie_sizes) - _sum_discounts(rank_offsets)
    dcg = np.bincount(group_indices, positive_counts / tie_sizes * tie_discounts)
    ideal_dcg = _sum_discounts(np.bincount(group_indices, positive_counts))
    reciprocal_ranks = 1 / (rank_offsets + (tie_sizes + 1) / (positive_counts + 1))[first_ties]

    group_segments = group_segments.take(group_ids)
    group_counts = group_segments.sum_values(np.ones(len(group_ids)))
    ndcg = divide_or_nan(group_segments.sum_values(dcg / ideal_dcg), group_counts)
    return ndcg, divide_or_nan(group_segments.sum_values(reciprocal_ranks), group_counts)


def compute_auc_influence(
    scores: np.ndarray, label: np.ndarray, weight: np.ndarray | None = None, group: np.ndarray | None = None
) -> np.ndarray:
    """Compute the influence values of the AUC, whose sum of squares is its variance.

    They are DeLong's centered placement values. For a positive, that is the fraction of negatives with a
    lower score, minus the AUC, divided by the number of positives. A negative's is symmetric.

    Args:
        scores: Shape (rows,).
        label: Shape (rows,). NaN marks an unobserved label.
        weight: Sample weights of shape (rows,).
        group: Group ids of shape (rows,), such as users. A group's rows are correlated, so they are summed.

    Returns:
        Shape (rows,), or (groups,) with `group`. A single NaN if there is only one class.
    """
    weight = np.ones(len(label)) if weight is None else weight.astype(np.float64)
    positive_weights, negative_weights = weight * np.nan_to_num(label), weight * np.nan_to_num(1.0 - label)
    if not (positive_weights.any() and negative_weights.any()):
        return np.full(1, np.nan)
    positive_weights = positive_weights / positive_weights.sum()
    negative_weights = negative_weights / negative_weights.sum()
    ranks = np.unique(scores, return_inverse=True)[1]
    positive_histogram = np.bincount(ranks, positive_weights)
    negative_histogram = np.bincount(ranks, negative_weights)
    positive_placements = (negative_histogram.cumsum() - negative_histogram / 2)[ranks]
    negative_placements = 1 - (positive_histogram.cumsum() - positive_histogram / 2)[ranks]
    auc = positive_weights @ positive_placements
    influence = positive_weights * (positive_placements - auc) + negative_weights * (
        negative_placements - auc
    )
    return _sum_by_group(influence, group)


def _sum_by_group(values: np.ndarray, group: np.ndarray | None) -> np.ndarray:
    return values if group is None else np.bincount(np.unique(group, return_inverse=True)[1], values)


def _compute_metric_sums(
    predictions: Predictions,
    segments: RowSegments,
    compute_outputs_and_losses: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]],
) -> MetricSums:
    sums = np.zeros((len(MetricSums._fields), segments.segment_count))
    for start in range(0, len(predictions.logits), BLOCK_ROWS):
        block_slice = slice(start, start + BLOCK_ROWS)
        block, block_segments = predictions.take(block_slice), segments.take(block_slice)
        label, weight = np.nan_to_num(block.label.astype(np.float64)), block.observed_weight
        outputs, losses = compute_outputs_and_losses(block.logits.astype(np.float64), label)
        sums += [block_segments.sum_values(term * weight) for term in (1, label, outputs, losses)]
    return MetricSums(*sums)


def _partition_by_group(predictions: Predictions, segments: RowSegments) -> tuple[RowSegments, RowSegments]:
    """Return each row's group and each group's segment. A group that spans several `segments` is split."""
    assert predictions.group is not None
    unique_groups, group_ids = np.unique(predictions.group, return_inverse=True)
    if segments.ids is None:
        return RowSegments(group_ids, len(unique_groups)), ALL_ROWS
    segment_count = segments.segment_count
    unique_pairs, pair_ids = np.unique(group_ids * segment_count + segments.ids, return_inverse=True)
    return RowSegments(pair_ids, len(unique_pairs)), RowSegments(unique_pairs % segment_count, segment_count)


def _sum_discounts(max_ranks: np.ndarray) -> np.ndarray:
    """Sum 1 / log2(1 + rank) from rank 1 to each of `max_ranks`: exactly to 4,096, then in steps of 0.1%."""
    edges = np.r_[:4096, 4096 * 1.001 ** np.arange(30_000)]
    sums = (np.diff(edges) / np.log2((edges[:-1] + edges[1:]) / 2 + 1.5)).cumsum()
    return np.interp(max_ranks, edges, np.r_[0, sums])


def _build_sort_keys(logits: np.ndarray, segment_ids: np.ndarray) -> np.ndarray:
    """Return int64 keys that sort by `segment_ids` (the high 32 bits), and then by `logits`."""
    keys = segment_ids.astype(np.int64)
    keys <<= 32
    if logits.dtype == np.float32:
        # Flipping the sign bit, and all bits of a negative number, makes floats sort as unsigned integers.
        bits = (logits + np.float32(0)).view(np.int32)  # Adding zero converts -0.0 to 0.0.
        bits ^= (bits >> 31) | np.int32(-(2**31))
        keys |= bits.view(np.uint32)
    else:
        keys |= np.unique(logits, return_inverse=True)[1]
    return keys


def _sort_class_keys(
    keys: np.ndarray, class_fraction: np.ndarray, weight: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the sorted `keys` where `class_fraction > 0`, and their weights, or None if all are 1."""
    is_in_class = class_fraction > 0
    keys, class_fraction = keys[is_in_class], class_fraction[is_in_class]
    if weight is None and (class_fraction == 1).all():
        keys.sort()
        return keys, None
    order = keys.argsort()
    class_weights = class_fraction.astype(np.float64) * (1 if weight is None else weight[is_in_class])
    return keys[order], class_weights[order]
