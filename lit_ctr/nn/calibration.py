"""Conversion of network outputs to predictions: Platt scaling, conditional labels and position bias."""

import math
from collections.abc import Mapping
from graphlib import TopologicalSorter
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lit_ctr.encoder import Encoder
from lit_ctr.schema import OOV_INDEX

POSITION_BIAS_SCALE = 0.05
"""Reduces the effective learning rate of the position bias, which would otherwise absorb the relevance that
the network has not yet learned."""
MAX_LOG_RATIO_TO_MEAN = 12.0
"""A continuous prediction is capped at e¹² times the label mean, so that an outlier cannot overflow."""
MIN_CALIBRATION_COUNT = 10
MIN_PLATT_SCALE = 0.1
"""A positive lower bound, so that calibration preserves the ranking."""
SCALE_PRIOR, BIAS_PRIOR = (0.3, 1), (0.05, 4)
"""The scale and degrees of freedom of the Student's t priors on the log of the Platt scale, and on the log of
the factor by which calibration changes the sum of the predictions."""
MIN_LOG_POSTERIOR_IMPROVEMENT = 2.0
"""The significance threshold: the log-likelihood ratio of one parameter at two standard errors."""


class TaskSpec(NamedTuple):
    """The prediction tasks of a model. Labels are identified by index."""

    is_continuous: tuple[bool, ...] = (False,)
    parent_pairs: tuple[tuple[int, int], ...] = ()
    """A (label, parent label) pair for each conditional label, in topological order."""
    position_count: int = 0

    @classmethod
    def from_encoder(cls, encoder: Encoder) -> Self:
        """Derive the tasks from the label settings and the schema of `encoder`."""
        settings = encoder.settings
        labels, parents = settings.labels, settings.given
        graph = {label: [parent] for label, parent in parents.items()}
        parent_pairs = tuple(
            (labels.index(label), labels.index(parents[label]))
            for label in TopologicalSorter(graph).static_order()
            if label in parents
        )
        is_continuous = tuple(label in settings.amounts for label in labels)
        return cls(is_continuous, parent_pairs, len(encoder.schema.positions))

    @property
    def label_count(self) -> int:
        return len(self.is_continuous)

    @property
    def topological_order(self) -> list[int]:
        """All label indices, with each parent before its conditional labels."""
        conditional_labels = [label for label, _ in self.parent_pairs]
        root_labels = [label for label in range(self.label_count) if label not in conditional_labels]
        return root_labels + conditional_labels


class PositionBias(nn.Module):
    """The position-based click model: each display position multiplies each label's probability by a factor.

    The factor is 1 at the `reference` position, which had the most clicks. The factor of an out-of-vocabulary
    position is initialized to the mean factor, weighted by `shares`, the fraction of impressions at each
    position.

    Args:
        position_count: The number of positions seen in training.
        label_count: The number of labels.
    """

    shares: Tensor
    reference: Tensor

    def __init__(self, position_count: int, label_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1 + position_count, label_count))
        self.register_buffer("shares", torch.full((position_count, 1), 1 / position_count))
        self.register_buffer("reference", torch.zeros(1, dtype=torch.long))

    def forward(self) -> Tensor:
        """Return the log factors, (1 + positions, labels). Row 0 is the out-of-vocabulary position."""
        oov_offset, log_factors = (POSITION_BIAS_SCALE * self.weight).split([1, len(self.shares)])
        log_factors = log_factors - log_factors.index_select(0, self.reference)
        log_mean_factor = (self.shares * log_factors.detach().exp()).sum(0).log()
        return torch.cat([log_mean_factor + oov_offset, log_factors])

    @torch.no_grad()
    def initialize_factors(self, log_factors: Tensor, impressions: Tensor, clicks: Tensor) -> None:
        """Initialize the factors from estimates.

        Args:
            log_factors: Log factors up to an additive constant, of shape (positions, labels).
            impressions: The impression count of each position, of shape (positions,).
            clicks: The click count of each position, of shape (positions,).
        """
        self.shares.copy_((impressions / impressions.sum())[:, None])
        self.reference.fill_(clicks.argmax())
        self.weight[1:] = (log_factors - log_factors[clicks.argmax()]) / POSITION_BIAS_SCALE


class CalibrationLayer(nn.Module):
    """Platt scaling of raw logits, with corrections for negative downsampling, parent labels and position.

        raw_logits         = network output + base_rate
        conditional_logits = scale · (raw_logits + correction) + shift

    The logit of a continuous label is the log of its expected value. A conditional logit assumes that the
    parent label (see `given`) is positive and that the row is at the reference position;
    `compute_joint_logits` removes these conditions. Logits have shape (rows,), or (rows, labels) for multiple
    labels.

    Args:
        task_spec: The prediction tasks.

    Attributes:
        base_rate: The log-odds of each label, so that an untrained network predicts the label mean.
        correction: The log of the fraction of negatives that training retains.
        scale: The Platt scale, fitted on validation rows.
        shift: The Platt intercept, fitted on validation rows.
        slots: The `PositionBias`, or None without a position column. The name is a key in saved state dicts.
    """

    base_rate: Tensor
    correction: Tensor
    scale: Tensor
    shift: Tensor
    is_continuous: Tensor
    loss_weights: Tensor

    def __init__(self, task_spec: TaskSpec = TaskSpec()) -> None:  # noqa: B008
        super().__init__()
        self.task_spec = task_spec
        label_axis = (task_spec.label_count,) if task_spec.label_count > 1 else ()
        for name, initial_value in {"base_rate": 0.0, "scale": 1.0, "shift": 0.0}.items():
            self.register_buffer(name, torch.full(label_axis, initial_value))
        self.register_buffer("correction", torch.tensor(0.0))
        self.register_buffer(
            "is_continuous", torch.tensor(task_spec.is_continuous).view(label_axis), persistent=False
        )
        self.register_buffer(
            "loss_weights", torch.ones(label_axis), persistent=task_spec.is_continuous != (False,)
        )
        self.slots = (
            PositionBias(task_spec.position_count, task_spec.label_count)
            if task_spec.position_count
            else None
        )

    def forward(self, raw_logits: Tensor) -> Tensor:
        """Convert `raw_logits` to calibrated conditional logits of the same shape."""
        conditional_logits = (raw_logits + self.correction) * self.scale + self.shift
        if not any(self.task_spec.is_continuous):
            return conditional_logits
        capped_logits = conditional_logits.minimum(self.base_rate + MAX_LOG_RATIO_TO_MEAN)
        return capped_logits.where(self.is_continuous, conditional_logits)

    def compute_joint_logits(self, conditional_logits: Tensor, position: Tensor | None = None) -> Tensor:
        """Convert `conditional_logits` to logits over all impressions, of the same shape.

        `position`, of shape (rows,), is each row's position id. None selects the reference position.
        """
        if not self.task_spec.parent_pairs and (position is None or self.slots is None):
            return conditional_logits
        log_predictions = self._to_log_predictions(conditional_logits)
        log_predictions = log_predictions + self.compute_log_condition_factors(conditional_logits, position)
        joint_logits = _convert_log_probabilities_to_logits(log_predictions)
        return log_predictions.where(self.is_continuous, joint_logits)

    def compute_log_condition_factors(
        self, conditional_logits: Tensor, position: Tensor | None = None
    ) -> Tensor:
        """Return the log of the position and parent-label factors on each conditional probability."""
        log_factors = torch.zeros_like(conditional_logits)
        if position is not None and self.slots is not None:
            # In training mode a network may return auxiliary logits for each row and label.
            shape = [-1, *[1] * (conditional_logits.dim() - 1 - self.scale.dim()), *self.scale.shape]
            log_factors = log_factors + self.slots()[position.long()].view(shape)
        if not self.task_spec.parent_pairs:
            return log_factors
        log_predictions = self._to_log_predictions(conditional_logits).unbind(-1)
        log_factors_by_label = list(log_factors.unbind(-1))
        for label, parent in self.task_spec.parent_pairs:
            log_factors_by_label[label] = (
                log_factors_by_label[label] + log_factors_by_label[parent] + log_predictions[parent]
            )
        return torch.stack(log_factors_by_label, -1)

    def compute_predictions(self, logits: Tensor) -> Tensor:
        """Convert `logits` to probabilities, or to expected values for continuous labels."""
        if not any(self.task_spec.is_continuous):
            return logits.sigmoid()
        return logits.exp().where(self.is_continuous, logits.sigmoid())

    def compute_training_logits(self, raw_logits: Tensor, position: Tensor | None) -> Tensor:
        """Convert `raw_logits` to joint logits under the downsampled training distribution."""
        if self.slots is None:
            return self.compute_joint_logits(raw_logits)
        return self.compute_joint_logits(raw_logits + self.correction, position) - self.correction

    @property
    def negative_rate(self) -> float:
        """The fraction of negatives that training retains."""
        return self.correction.exp().item()

    @torch.no_grad()
    def initialize_bias(self, means: Tensor | float) -> None:
        """Set `base_rate` from `means`, the mean of each label over the downsampled training rows."""
        log_means = torch.as_tensor(means, dtype=torch.float64).nan_to_num().clamp(min=1e-12).log().view(-1)
        log_rates = log_means.clone() if self.slots is None else log_means - self.slots()[OOV_INDEX].cpu()
        for label, parent in self.task_spec.parent_pairs:
            log_rates[label] -= log_means[parent]
        log_rates = log_rates.to(self.base_rate.device).view(self.base_rate.shape)
        self.base_rate.copy_(log_rates.where(self.is_continuous, log_rates.exp().logit(1e-4)))

    def set_negative_rate(self, negative_rate: float) -> None:
        """Set the fraction of negatives that training retains. Calibrated logits do not change."""
        self.base_rate += self.correction - math.log(negative_rate)
        self.correction.fill_(math.log(negative_rate))

    def reset_platt_parameters(self, label_index: int | slice = slice(None)) -> None:
        """Reset `scale` to 1 and `shift` to 0 for `label_index`, by default for all labels."""
        self.scale.view(-1)[label_index], self.shift.view(-1)[label_index] = 1, 0

    @torch.no_grad()
    def fit(self, outputs: Mapping[str, Tensor], bias_only: bool = False) -> None:
        """Fit the Platt parameters of each label. A continuous label has only `shift`.

        Args:
            outputs: The tensors `raw_logits` and `label`, and optionally `weight` and `position`.
            bias_only: If False, refit `scale` and `shift`, which requires held-out rows. If True, adjust only
                `shift`, and only if the log posterior improves by `MIN_LOG_POSTERIOR_IMPROVEMENT`.
        """

        def select_column(values: Tensor, label_index: int) -> Tensor:
            return values.reshape(len(values), -1)[:, label_index].cpu().double()

        for label_index in self.task_spec.topological_order:
            label = select_column(outputs["label"], label_index)
            is_continuous = self.task_spec.is_continuous[label_index]
            weight = ~label.isnan() * select_column(outputs.get("weight", torch.ones_like(label)), 0)
            is_observed = weight > 0
            label, weight = label[is_observed], weight[is_observed]
            minority_count = (
                weight[label > 0].sum() if is_continuous else min(weight @ label, weight @ (1 - label))
            )
            if minority_count < MIN_CALIBRATION_COUNT:
                continue
            if not bias_only:
                self.reset_platt_parameters(label_index)
            conditional_logits = self(outputs["raw_logits"])
            log_factors = self.compute_log_condition_factors(conditional_logits, outputs.get("position"))
            conditional_logits = select_column(conditional_logits, label_index)[is_observed]
            log_factors = select_column(log_factors, label_index)[is_observed]
            scale, shift, improvement = _fit_platt_parameters(
                conditional_logits, log_factors, label, weight, is_continuous, not bias_only
            )
            if improvement > MIN_LOG_POSTERIOR_IMPROVEMENT * bias_only:
                self.scale.view(-1)[label_index] *= scale
                self.shift.view(-1)[label_index] += shift

    def _to_log_predictions(self, conditional_logits: Tensor) -> Tensor:
        return conditional_logits.where(self.is_continuous, -F.softplus(-conditional_logits))


def _fit_platt_parameters(
    conditional_logits: Tensor,
    log_factors: Tensor,
    label: Tensor,
    weight: Tensor,
    is_continuous: bool,
    fit_scale: bool,
) -> tuple[float, float, float]:
    """Return the maximum a posteriori scale and shift, and the improvement of the log posterior.

    The logits are already fitted to the training rows, which is prior evidence. The changes
    of the scale and of the prediction sum therefore have heavy-tailed priors, whose influence decreases as
    the sum of `weight` increases.
    """
    parameters = conditional_logits.new_zeros(2, requires_grad=True)
    # A continuous label is rescaled so that its sum has the variance of a Poisson count.
    unit = (weight @ label.square()) / (weight @ label) if is_continuous else 1
    positives, negatives = weight * label / unit, weight * (1 - label)

    def compute_scale() -> Tensor:
        return 1 + (1 - MIN_PLATT_SCALE) * parameters[0].expm1() * (fit_scale and not is_continuous)

    def compute_log_predictions() -> Tensor:
        logits = conditional_logits * compute_scale() + parameters[1]
        return (logits if is_continuous else F.logsigmoid(logits)) + log_factors

    initial_sum = weight @ compute_log_predictions().detach().exp()

    def compute_loss() -> Tensor:
        log_predictions = compute_log_predictions()
        prediction_sum = weight @ log_predictions.exp()
        negative_term = (
            prediction_sum / unit
            if is_continuous
            else -negatives @ (-log_predictions.clamp(max=-1e-12).expm1()).log()
        )
        scale_penalty = _compute_student_t_penalty(parameters[0], *SCALE_PRIOR)
        bias_penalty = _compute_student_t_penalty((prediction_sum / initial_sum).log(), *BIAS_PRIOR)
        prior_penalty = scale_penalty + bias_penalty
        return negative_term - positives @ log_predictions + prior_penalty

    def compute_loss_and_gradient() -> Tensor:
        (parameters.grad,) = torch.autograd.grad(loss := compute_loss(), parameters)
        return loss.detach()

    optimizer = torch.optim.LBFGS(
        [parameters], max_iter=50, tolerance_change=1e-7, line_search_fn="strong_wolfe"
    )
    initial_loss = optimizer.step(compute_loss_and_gradient)
    return compute_scale().item(), parameters[1].item(), (initial_loss - compute_loss()).item()


def _compute_student_t_penalty(error: Tensor, scale: float, degrees_of_freedom: float) -> Tensor:
    """Return the negative log density of `error` under a Student's t distribution, up to a constant."""
    return (degrees_of_freedom + 1) / 2 * ((error / scale).square() / degrees_of_freedom).log1p()


def _convert_log_probabilities_to_logits(log_probabilities: Tensor) -> Tensor:
    """Return the logits of `log_probabilities`, clamping the probabilities to less than 1."""
    log_probabilities = log_probabilities.clamp(max=-4 * torch.finfo(log_probabilities.dtype).eps)
    return log_probabilities - (-log_probabilities.expm1()).log()
