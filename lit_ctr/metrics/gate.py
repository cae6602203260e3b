"""The promotion gate: tests of a candidate model against a baseline, on the same labeled rows.

Except for the AUC of the primary label, a test fails only if the regression both exceeds its tolerance and is
statistically significant. The tolerance protects good models on large test sets, and the significance
threshold protects them on small ones.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lit_ctr.columns import EncoderSettings
from lit_ctr.errors import SettingsError
from lit_ctr.hub.card_metrics import MIN_CLASS_COUNT
from lit_ctr.metrics.functional import (
    MetricEstimate,
    Predictions,
    compute_group_auc,
    compute_log_losses,
    estimate_group_auc,
    scale_to_unit_interval,
    sigmoid,
)

MAX_LOGLOSS_INCREASE = 0.01
MAX_CALIBRATION_ERROR = 0.1
MAX_DAILY_VARIATION = 1.3
"""The largest factor by which the rate of intact labels is expected to vary between days."""
SIGNIFICANT_Z_SCORE = 2.58
"""The two-sided 99% quantile. It is stricter than the reported intervals, as each label has several tests."""
MIN_NONZERO_FRACTION = 0.01
"""The assumed fraction of nonzero values for a continuous label that is zero in every row."""


class Calibration(NamedTuple):
    """The sums of one label's predictions and values, in the unit in which the latter is a Poisson count."""

    predicted_count: float
    observed_count: float

    @classmethod
    def from_predictions(cls, predictions: Predictions, is_continuous: bool) -> Calibration:
        """Estimate the calibration of `predictions`, whose logits and labels have shape (rows,)."""
        weight, label = predictions.observed_weight.astype(np.float64), np.nan_to_num(predictions.label)
        predicted = compute_expected_values(predictions.logits, is_continuous)
        predicted_sum, observed_sum = float(weight @ predicted), float(weight @ label)
        if not predicted_sum:
            return cls(0.0, observed_sum)
        # The dispersion is the variance of the label sum divided by its mean, which is 1 for a Poisson count.
        if observed_sum:
            residuals = label - predicted * (observed_sum / predicted_sum)
            standard_error = weight.sum() * max(
                float(np.linalg.norm(MetricEstimate.from_mean(residuals, weight, group).influence))
                for group in (None, predictions.group)
            )
            dispersion = max(standard_error**2 / observed_sum, 1e-12)
        else:
            event_size = predicted / MIN_NONZERO_FRACTION if is_continuous else 1
            dispersion = weight**2 @ (predicted * event_size) / predicted_sum
        return cls(predicted_sum / dispersion, observed_sum / dispersion)

    @property
    def ratio(self) -> float:
        """Predicted over observed. It is infinite without positives."""
        return self.predicted_count / self.observed_count if self.observed_count else math.inf

    @property
    def error_factor(self) -> float:
        """The factor, at least 1, by which the predictions are too high or too low."""
        return max(self.ratio, 1 / self.ratio) if self.ratio else math.inf

    def compute_z_score(self, factor: float = 1.0) -> float:
        """Return the number of standard errors by which `error_factor` exceeds `factor`."""
        predicted, observed = self
        is_too_high = predicted > observed
        expected = predicted / factor if is_too_high else predicted * factor
        # The square root of a count plus 3/8 has a standard error of 1/2 (Anscombe, 1948).
        z_score = 2 * (math.sqrt(expected + 3 / 8) - math.sqrt(observed + 3 / 8))
        return z_score if is_too_high else -z_score


@dataclass(frozen=True)
class PromotionGate:
    """The thresholds of the gate.

    Args:
        min_gain: The minimum AUC gain over the baseline. If negative, also the tolerance for the group AUC.
        max_logloss_increase: The maximum increase of the log loss, as a fraction of the baseline's.
        max_calibration_error: The fraction by which the candidate's predicted over observed may be further
            from 1 than the baseline's.
    """

    min_gain: float = 0.0
    max_logloss_increase: float = MAX_LOGLOSS_INCREASE
    max_calibration_error: float = MAX_CALIBRATION_ERROR

    def __post_init__(self) -> None:
        if math.isnan(self.min_gain):
            raise SettingsError("`min_gain` must be a number, such as -0.002, not nan.")
        for name in ("max_logloss_increase", "max_calibration_error"):
            if not (value := getattr(self, name)) >= 0:
                raise SettingsError(f"`{name}` must be a non-negative fraction, such as 0.1, not {value!r}.")

    def find_failures(
        self,
        candidate: Predictions,
        baseline: Predictions,
        settings: EncoderSettings,
        uncalibrated_labels: frozenset[str] = frozenset(),
    ) -> dict[tuple[str, str], str]:
        """Run every test on every label.

        Args:
            candidate: Logits and labels of shape (rows,) or (rows, labels).
            baseline: The baseline's logits for the same rows. NaN for a label that it does not score.
            settings: The names and types of the labels.
            uncalibrated_labels: The labels for which the baseline's logits are only ranking scores.

        Returns:
            A description of each failure, by label and test name. It is empty if the candidate passes.
        """
        failures: dict[tuple[str, str], str | None] = {}
        for index, label in enumerate(settings.labels):
            new, old = candidate.select_label(index), baseline.select_label(index)
            is_continuous, has_baseline = label in settings.amounts, not np.isnan(old.logits).all()
            is_calibrated = has_baseline and label not in uncalibrated_labels
            if has_baseline:
                failures[label, "auc"] = self.find_auc_failure(new, old, is_continuous, is_primary=index == 0)
            if has_baseline and new.group is not None:
                failures[label, "gauc"] = self.find_group_auc_failure(new, old, is_continuous)
            if is_calibrated:
                failures[label, "loss"] = self.find_loss_failure(new, old, is_continuous)
            failures[label, "calibration"] = self.find_calibration_failure(
                new, old if is_calibrated else None, is_continuous
            ) or self._find_level_failure(new, is_continuous)
        return {key: f"on {key[0]!r}, {failure}" for key, failure in failures.items() if failure}

    def find_auc_failure(
        self, candidate: Predictions, baseline: Predictions, is_continuous: bool, is_primary: bool
    ) -> str | None:
        """Describe the AUC regression of one label, or return None if there is none."""
        label = scale_to_unit_interval(candidate.label) if is_continuous else candidate.label
        new, old = (MetricEstimate.from_auc(model._replace(label=label)) for model in (candidate, baseline))
        gain = new.subtract(old)
        if is_primary and math.isnan(gain.value):
            return "the AUC gain cannot be measured, because the labels have one class only"
        margin = 0.0 if is_primary else _compute_margin(gain, candidate, is_continuous)
        if gain.value + margin < self.min_gain:
            return f"the AUC gain is {gain.value:+.4f}, below {self.min_gain:g} (`min_gain`)"
        return None

    def find_group_auc_failure(
        self, candidate: Predictions, baseline: Predictions, is_continuous: bool
    ) -> str | None:
        """Describe the group AUC regression of one label, or return None if there is none.

        A model can gain AUC by telling users apart, while it ranks each user's candidates worse.
        """
        label = scale_to_unit_interval(candidate.label) if is_continuous else candidate.label
        new, old = (model._replace(label=label) for model in (candidate, baseline))
        gain = estimate_group_auc(new).subtract(estimate_group_auc(old))
        if len(gain.influence) - compute_group_auc(new)[1][0] < MIN_CLASS_COUNT:
            return None  # Too few groups have both classes to estimate the standard error.
        min_gain = min(self.min_gain, 0)
        if gain.value + SIGNIFICANT_Z_SCORE * np.linalg.norm(gain.influence) < min_gain:
            return f"the group AUC gain is {gain.value:+.4f}, significantly below {min_gain:g} (`min_gain`)"
        return None

    def find_loss_failure(
        self, candidate: Predictions, baseline: Predictions, is_continuous: bool
    ) -> str | None:
        """Describe the loss regression of one label, or return None if there is none."""
        new, old = (estimate_loss(model, is_continuous) for model in (candidate, baseline))
        increase = new.subtract(old)
        margin = _compute_margin(increase, candidate, is_continuous)
        if increase.value > max(self.max_logloss_increase * old.value, margin):
            return (
                f"the {'Poisson deviance' if is_continuous else 'log loss'} rises from {old.value:.4f} to "
                f"{new.value:.4f}, by more than {self.max_logloss_increase:.1%} (`max_logloss_increase`)"
            )
        return None

    def find_calibration_failure(
        self, candidate: Predictions, baseline: Predictions | None, is_continuous: bool
    ) -> str | None:
        """Describe the calibration regression of one label, or return None if there is none.

        The label rate of a few test hours differs from that of a day. That error is common to both models, so
        the error of `baseline`, if there is one, is added to the tolerance.
        """
        new = Calibration.from_predictions(candidate, is_continuous)
        old = baseline and Calibration.from_predictions(baseline, is_continuous)
        max_factor = (old.error_factor if old else 1) * (1 + self.max_calibration_error)
        if new.error_factor > max_factor and new.compute_z_score() > SIGNIFICANT_Z_SCORE:
            return _describe_calibration(new, max_factor) + (
                f", and {old.ratio:.2f} for the baseline" if old else ""
            )
        return None

    def _find_level_failure(self, candidate: Predictions, is_continuous: bool) -> str | None:
        """Describe a calibration error that is too large for any baseline to excuse, or return None."""
        calibration = Calibration.from_predictions(candidate, is_continuous)
        max_factor = MAX_DAILY_VARIATION * (1 + self.max_calibration_error)
        is_significant = calibration.compute_z_score(MAX_DAILY_VARIATION) > SIGNIFICANT_Z_SCORE
        if calibration.error_factor > max_factor and is_significant:
            return _describe_calibration(calibration, max_factor)
        return None


def compute_expected_values(logits: np.ndarray, is_continuous: bool) -> np.ndarray:
    """Convert `logits` to float64 probabilities, or to expected values for a continuous label."""
    return np.exp(logits, dtype=np.float64) if is_continuous else sigmoid(logits)


def estimate_loss(predictions: Predictions, is_continuous: bool) -> MetricEstimate:
    """Estimate the mean log loss of one label, or half the mean Poisson deviance if it is continuous."""
    logits, label = predictions.logits, np.nan_to_num(predictions.label).astype(np.float64)
    if is_continuous:
        log_label = np.log(label, out=np.zeros_like(label), where=label > 0)
        losses = np.exp(logits, dtype=np.float64) - label + label * (log_label - logits)
    else:
        losses = compute_log_losses(logits, label)
    return MetricEstimate.from_mean(losses, predictions.observed_weight, predictions.group)


def _describe_calibration(calibration: Calibration, max_factor: float) -> str:
    return (
        f"predicted over observed is {calibration.ratio:.2f}, outside {1 / max_factor:.2f} to "
        f"{max_factor:.2f} (`max_calibration_error`)"
    )


def _compute_margin(difference: MetricEstimate, targets: Predictions, is_continuous: bool) -> float:
    """Return the margin of error of `difference`. It is infinite if a class is too rare to estimate it."""
    label, weight = np.nan_to_num(targets.label), targets.observed_weight
    # A row counts at most once per class, since a weight adds no information about the variance.
    class_weights = [weight * (label > 0)] if is_continuous else [weight * label, weight * (1 - label)]
    if min(np.count_nonzero(weights) for weights in class_weights) < MIN_CLASS_COUNT:
        return math.inf
    return SIGNIFICANT_Z_SCORE * float(np.linalg.norm(difference.influence))
