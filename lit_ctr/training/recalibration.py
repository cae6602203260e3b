"""Recalibrating each label's bias to its most recent rate, after the weights have changed."""

from typing import TYPE_CHECKING

import lightning as L
import numpy as np

from lit_ctr import lightning_internals as internals
from lit_ctr.data.loader import EncodedRows
from lit_ctr.data.splits import DEFAULT_VAL_FRACTION
from lit_ctr.training.evaluation import EvaluationResult, evaluate_validation_set, should_calibrate
from lit_ctr.training.sampling import compute_sampling_rates, iterate_batches, sample_indices
from lit_ctr.training.trainer_state import get_data_module, get_training_dataset

if TYPE_CHECKING:
    from lit_ctr.training.module import CTRModel

MIN_SAMPLE_ROWS = 50_000
SECONDS_PER_DAY = 86_400


def evaluate_training_sample(trainer: L.Trainer, model: CTRModel) -> EvaluationResult:
    """Score a sample of the training set, from its last 24 hours if it has timestamps.

    The result is identical on all ranks.
    """
    dataset = get_training_dataset(trainer)
    indices = sample_indices(len(dataset), max(MIN_SAMPLE_ROWS, len(dataset) // 10))
    times = _get_times(dataset)[indices]
    is_old = times < np.fmax.reduce(times) - SECONDS_PER_DAY
    sample = EvaluationResult.from_batches(model, iterate_batches(dataset, indices[~is_old]))
    if dataset.negative_rate < 1:  # Reweighting undoes the downsampling of negatives.
        sampling_rates = compute_sampling_rates(sample.columns["label"], dataset.negative_rate)
        sample.columns["weight"] = np.divide(sample.columns.get("weight", 1), sampling_rates)
    return sample


def recalibrate_bias(trainer: L.Trainer, model: CTRModel) -> None:
    """Fit each label's bias to the training sample, and then to the validation set if it is representative.

    An explicit validation set is always representative. A validation split of the training data must span
    more than `SECONDS_PER_DAY`, because the label rate varies with the time of day.
    """
    if not should_calibrate(model):
        return
    evaluate_training_sample(trainer, model).fit_calibration(bias_only=True)
    data, times = get_data_module(trainer), _get_times(get_training_dataset(trainer))
    is_explicit = data is None or data.val is not None
    split_seconds = DEFAULT_VAL_FRACTION * (np.fmax.reduce(times) - np.fmin.reduce(times))
    if (is_explicit or split_seconds > SECONDS_PER_DAY) and internals.get_validation_loader(trainer):
        evaluate_validation_set(trainer, model).fit_calibration(bias_only=True)


def _get_times(dataset: EncodedRows) -> np.ndarray:
    return dataset.records.columns.get("time", np.broadcast_to(np.nan, len(dataset)))
