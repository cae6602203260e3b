"""Initializing a new model's biases, position bias and loss weights from its training set."""

import torch
from torch import Tensor

from lit_ctr.data.loader import EncodedRows
from lit_ctr.nn.calibration import CalibrationLayer
from lit_ctr.training.sampling import compute_sampling_rates, iterate_batches, sample_indices

MAX_SAMPLE_ROWS = 200_000
POSITION_FIT_ITERATIONS = 30
POSITION_PRIOR_CLICKS = 3
MAX_LOSS_WEIGHT = 20.0
BALANCED_LABEL_STD = 0.5
"""The standard deviation of a binary label with a rate of 0.5."""


def initialize_calibration(calibration: CalibrationLayer, dataset: EncodedRows, match_rates: bool) -> None:
    """Set the initial values of `calibration`.

    Args:
        calibration: The calibration of a model that has not been trained.
        dataset: The training set.
        match_rates: Start each binary label at its rate in `dataset`, instead of at 0.5.
    """
    task_spec = calibration.task_spec
    means = torch.tensor(dataset.click_rate, dtype=torch.float64).view(-1)
    calibration.set_negative_rate(dataset.negative_rate)
    if task_spec.position_count or task_spec.is_continuous != (False,):
        names = ("label", "weight", *(("position", "ids") if task_spec.position_count else ()))
        batches = [
            {name: batch[name] for name in names if name in batch}
            for batch in iterate_batches(dataset, sample_indices(len(dataset), MAX_SAMPLE_ROWS))
        ]
        sample = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
        label = sample["label"].view(-1, task_spec.label_count).double()
        weight = sample.get("weight", torch.ones(len(label))).double()
        if task_spec.position_count:
            unsampled_weight = weight / compute_sampling_rates(label[:, 0], dataset.negative_rate)
            id_columns = [
                field.id_columns[0] for field in dataset.encoder.schema.fields if len(field.id_columns) == 1
            ]
            position, ids = sample["position"].long(), sample["ids"][:, id_columns]
            _initialize_position_bias(calibration, label, unsampled_weight, position, ids)
        loss_weights = _compute_loss_weights(label, weight, means, torch.tensor(task_spec.is_continuous))
        calibration.loss_weights.view(-1).copy_(loss_weights)
    # A continuous label always starts at its mean, because it has no neutral value.
    calibration.initialize_bias(
        means if match_rates else means.where(torch.tensor(task_spec.is_continuous), 0.5)
    )


def _initialize_position_bias(
    calibration: CalibrationLayer, label: Tensor, weight: Tensor, position: Tensor, ids: Tensor
) -> None:
    """Fit each label as a product of a position factor and one factor per id, by proportional fitting.

    The id factors are not regularized, so positions are compared on the same items. The network's embeddings
    are regularized, and would attribute part of an item's relevance to the position that it was logged at.

    Args:
        calibration: Receives the position factors.
        label: Shape (rows, labels).
        weight: Shape (rows,).
        position: Shape (rows,).
        ids: Shape (rows, single-valued fields).
    """
    assert calibration.slots is not None
    observed_weight, label = weight[:, None] * ~label.isnan(), label.nan_to_num()
    # A continuous label is rescaled to the click count that has the same relative variance.
    scales = ((observed_weight * label).sum(0) / (observed_weight * label**2).sum(0)).nan_to_num()
    clicks = observed_weight * label * scales
    expected = observed_weight * (clicks.sum(0) / observed_weight.sum(0)).nan_to_num()
    position_count = 1 + calibration.task_spec.position_count

    def sum_by_key(values: Tensor, keys: Tensor) -> Tensor:
        return torch.stack([keys.bincount(column, position_count) for column in values.T], dim=1)

    id_margins = [(keys, sum_by_key(clicks, keys)) for keys in ids.T.long().clamp(min=0)]
    position_clicks = sum_by_key(clicks, position)
    factors = torch.ones_like(position_clicks)
    for _ in range(POSITION_FIT_ITERATIONS):
        unbiased_clicks = sum_by_key(expected, position) / factors
        new_factors = (position_clicks + POSITION_PRIOR_CLICKS) / (unbiased_clicks + POSITION_PRIOR_CLICKS)
        expected *= (new_factors / factors)[position]
        factors = new_factors
        for keys, observed in id_margins:
            expected *= (observed / sum_by_key(expected, keys).clamp(min=1e-12))[keys]
    log_factors = factors[1:].log()
    for child, parent in calibration.task_spec.parent_pairs:
        log_factors[:, child] -= factors[1:, parent].log()
    impressions = position.bincount(weight, position_count)[1:] + 1e-6
    calibration.slots.initialize_factors(log_factors, impressions, position_clicks[1:, 0])


def _compute_loss_weights(label: Tensor, weight: Tensor, means: Tensor, is_continuous: Tensor) -> Tensor:
    """Return the weights that give each label's gradient the magnitude of the first label's."""
    residuals = ((label - means) / means.where(is_continuous, 1)).nan_to_num()
    stds = (weight @ residuals.square() / weight.sum()).sqrt()
    reference_std = BALANCED_LABEL_STD if is_continuous[0] else stds[0].clamp(min=1e-6)
    return (reference_std / stds.clamp(min=1e-6)).clamp(max=MAX_LOSS_WEIGHT)
