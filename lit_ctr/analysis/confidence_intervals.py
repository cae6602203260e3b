"""Paired confidence intervals for the metric gain over a baseline, with variance from both rows and seeds."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lit_ctr.analysis.runs import RunResult
from lit_ctr.columns import compute_label_scales, normalize_labels
from lit_ctr.encoder import Encoder
from lit_ctr.metrics import functional
from lit_ctr.metrics.functional import UNSEEN_SCENARIO, MetricEstimate, Predictions, estimate_group_auc

CONFIDENCE_LEVEL = 0.95
INTERVAL_SUFFIXES = ("", "_low", "_high")
"""Column name suffixes for the fields of a `ConfidenceInterval`."""
_MAX_DEGREES_OF_FREEDOM = 1e4
"""Above this, the quantiles of Student's t equal those of the normal distribution to three decimals."""


class ConfidenceInterval(NamedTuple):
    mean: float
    low: float
    high: float


def estimate_log_likelihood(predictions: Predictions) -> MetricEstimate:
    """Estimate the mean log-likelihood, which is the negated log loss."""
    log_likelihoods = -functional.compute_log_losses(predictions.logits, np.nan_to_num(predictions.label))
    return MetricEstimate.from_mean(log_likelihoods, predictions.observed_weight, predictions.group)


GAIN_METRICS = {
    "gain": MetricEstimate.from_auc,
    "gauc_gain": estimate_group_auc,
    "logloss_gain": estimate_log_likelihood,
}
"""The metric behind each gain column. For all of them, higher is better."""


def compute_gain_columns(
    results: Mapping[str, Sequence[RunResult]],
    baseline: str,
    targets: Predictions,
    encoder: Encoder,
    uncalibrated_labels: Collection[str] = (),
) -> dict[str, dict[str, float | None]]:
    """Compute each model's gains over `baseline`, overall, per scenario and per label.

    Args:
        results: By model name, one run per seed.
        baseline: The name of the baseline model in `results`. It may have a single run for all seeds, and NaN
            logits for a label that it does not score.
        targets: The labels, weights, groups and scenarios of the rows. Its logits are ignored.
        encoder: The source of the label and scenario names.
        uncalibrated_labels: The labels for which the baseline has only ranking scores, and so no log loss.

    Returns:
        By model name, the columns `gain`, `gain_low`, `gain_high`, `logloss_gain`, `gain/feed` and so on.
    """
    settings, columns = encoder.settings, {model: dict[str, float | None]() for model in results}
    binary_labels = normalize_labels(targets.label, compute_label_scales(targets.label, settings))
    targets = targets._replace(label=binary_labels.reshape(targets.label.shape))
    for subset_suffix, selection, label_index in _iterate_subsets(targets, encoder):
        label = settings.labels[label_index]
        subsets = {
            model: [run.to_predictions(targets).select_label(label_index).take(selection) for run in runs]
            for model, runs in results.items()
        }
        if np.isnan(subsets[baseline][0].logits).any():
            continue
        is_undefined: dict[Callable[[Predictions], MetricEstimate], bool] = {
            estimate_group_auc: targets.group is None,
            estimate_log_likelihood: label in settings.amounts or label in uncalibrated_labels,
        }
        for column, estimate_metric in GAIN_METRICS.items():
            if is_undefined.get(estimate_metric):
                continue
            estimates = {model: list(map(estimate_metric, by_seed)) for model, by_seed in subsets.items()}
            for model, model_estimates in estimates.items():
                repeat_count = len(model_estimates) // len(estimates[baseline])
                gain = compute_gain(model_estimates, estimates[baseline] * repeat_count)
                values = (gain.mean, None, None) if model == baseline else gain
                names = (column + suffix + subset_suffix for suffix in INTERVAL_SUFFIXES)
                columns[model] |= zip(names, values, strict=True)
    return columns


def _iterate_subsets(targets: Predictions, encoder: Encoder) -> Iterator[tuple[str, slice | np.ndarray, int]]:
    """Yield the column suffix, row selection and label index: overall, per scenario and per label."""
    yield "", slice(None), 0
    if encoder.schema.scenarios and targets.scenario is not None:
        names, order = [UNSEEN_SCENARIO, *encoder.schema.scenarios], targets.scenario.argsort(stable=True)
        scenario_ids, offsets = np.unique(targets.scenario[order], return_index=True)
        for scenario_id, row_indices in zip(scenario_ids, np.split(order, offsets[1:]), strict=True):
            yield f"/{names[scenario_id]}", row_indices, 0
    for index, label in enumerate(encoder.settings.named_labels):
        yield f"/{label}", slice(None), index


def compute_gain(
    candidate: Sequence[MetricEstimate], baseline: Sequence[MetricEstimate]
) -> ConfidenceInterval:
    """Return the confidence interval of `candidate` minus `baseline`.

    Each argument has one estimate per seed, computed on the same rows.
    """
    gains, influences = zip(*map(MetricEstimate.subtract, candidate, baseline, strict=True), strict=True)
    return compute_paired_interval(np.array(gains), np.mean(influences, axis=0))


def compute_paired_interval(gains: np.ndarray, influence: np.ndarray) -> ConfidenceInterval:
    """Return the mean of `gains` with its confidence interval.

    The row variance and the seed variance add, with Satterthwaite's degrees of freedom. With one seed, the
    seed variance is unknown, and the interval covers only the sampling of rows.

    Args:
        gains: Shape (seeds,). The candidate's metric minus the baseline's.
        influence: Shape (rows,) or (groups,). The difference of their influence values, averaged over seeds.
    """
    seed_count = len(gains)
    row_variance = float(np.square(influence, dtype=np.float64).sum())
    seed_variance = float(gains.var(ddof=1)) / seed_count if seed_count > 1 else 0.0
    variance = row_variance + seed_variance
    degrees_of_freedom = _MAX_DEGREES_OF_FREEDOM
    if seed_variance > 0:
        degrees_of_freedom = min((seed_count - 1) * (variance / seed_variance) ** 2, degrees_of_freedom)
    margin = _compute_t_critical_value(degrees_of_freedom) * variance**0.5
    mean = float(gains.mean())
    return ConfidenceInterval(mean, mean - margin, mean + margin)


def _compute_t_critical_value(degrees_of_freedom: float) -> float:
    """Solve P(|T| < t) = `CONFIDENCE_LEVEL`. With t = √ν · tan θ, θ has density ∝ cos(θ) ^ (ν − 1)."""
    edges = np.linspace(0, np.pi / 2, 20_001)
    cdf = (np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees_of_freedom - 1)).cumsum()
    return float(degrees_of_freedom**0.5 * np.tan(np.interp(CONFIDENCE_LEVEL, cdf / cdf[-1], edges[1:])))
