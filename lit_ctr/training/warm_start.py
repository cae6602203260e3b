"""Warm-start model selection, which prevents a validation regression relative to the initial model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Self

import lightning as L
import numpy as np
import torch

from lit_ctr import lightning_internals as internals
from lit_ctr.columns import EncoderSettings
from lit_ctr.data import CTRDataModule
from lit_ctr.encoder import Encoder
from lit_ctr.metrics import functional
from lit_ctr.metrics.functional import MetricEstimate, Predictions
from lit_ctr.metrics.gate import MIN_CLASS_COUNT, PromotionGate, estimate_loss
from lit_ctr.training.evaluation import evaluate_validation_set, record_metrics
from lit_ctr.training.label_shift import (
    check_label_shift,
    compute_calibration_slope,
    compute_mean_prediction,
    get_earlier_rate,
    is_similar_level,
)
from lit_ctr.training.metrics import ClassCounts, select_ranking_target, summarize_labels
from lit_ctr.training.recalibration import evaluate_training_sample, recalibrate_bias
from lit_ctr.training.snapshots import ModelSnapshot, Weights, copy_weights
from lit_ctr.training.trainer_state import get_data_module, get_training_dataset, log_on_rank_zero

if TYPE_CHECKING:
    from lit_ctr.training.module import CTRModel

SIGNIFICANT_Z_SCORE = 2.0
"""The threshold of significance, in standard errors of a paired difference."""
METRIC_SIGNS = {"val_auc": 1, "val_logloss": -1}


class CandidateWeights(Enum):
    """The candidates of a warm start, in order. The first that passes `is_improvement` is selected."""

    TRAINED = auto()
    """The fit's best weights: significantly better on the first label, and no worse on any other."""
    INTERPOLATED = auto()
    """An interpolation: no worse on the first label, and not significantly worse on any other."""
    BASELINE = auto()
    """The initial weights and vocabulary. The bias changes only if that lowers the validation loss."""


def has_baseline(trainer: L.Trainer, model: CTRModel) -> bool:
    """Return whether the result of this fit must be compared with the model that it starts from."""
    skips_comparison = getattr(get_data_module(trainer), "insist", False) or internals.is_overfitting(trainer)
    return model.is_trained and not skips_comparison


@dataclass
class WarmStartBaseline:
    """The trained model that a fit starts from."""

    snapshot: ModelSnapshot
    predictions: Predictions | None = None
    """Its predictions for the validation set, if that has both classes."""
    resized_weights: Weights = field(default_factory=dict)
    """Its weights, resized for the extended vocabulary. Empty until training starts."""
    interpolation_weight: float = 1.0
    """The new training set's fraction of all the rows that the model is trained on."""

    @classmethod
    def from_model(cls, trainer: L.Trainer, model: CTRModel, snapshot: ModelSnapshot) -> Self:
        """Create the baseline from the validation predictions of `model`. Label shift is a `DataError`."""
        if trainer.ckpt_path or not internals.get_validation_loader(trainer):
            return cls(snapshot)
        evaluation = evaluate_validation_set(trainer, model.to(trainer.strategy.root_device))
        check_label_shift(model, predictions := evaluation.compute_predictions(), "validation")
        return cls(snapshot, predictions if min(evaluation.class_counts) else None)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        snapshot = ModelSnapshot(
            Encoder.from_files(state["encoder_files"]), state["weights"], state["record"]
        )
        tensors = state["predictions"]
        predictions = tensors and Predictions(
            *(None if tensor is None else tensor.numpy() for tensor in tensors)  # type: ignore[arg-type]
        )
        return cls(snapshot, predictions, state["resized_weights"])

    def state_dict(self) -> dict[str, Any]:
        arrays = self.predictions
        return {
            "encoder_files": self.encoder.to_files(),
            "record": self.snapshot.record,
            "weights": self.snapshot.weights,
            "resized_weights": self.resized_weights,
            "predictions": arrays and [None if array is None else torch.tensor(array) for array in arrays],
        }

    @property
    def encoder(self) -> Encoder:
        assert self.snapshot.encoder is not None
        return self.snapshot.encoder

    def start_fit(self, trainer: L.Trainer) -> None:
        """Compute `interpolation_weight`, after any checkpoint has been loaded."""
        new_weight = get_training_dataset(trainer).total_weight
        self.interpolation_weight = new_weight / (
            new_weight + self.snapshot.record["training"].get("rows", 0)
        )

    def capture_resized_weights(self, model: CTRModel) -> None:
        """Copy the weights before the first step, unless a checkpoint has supplied them."""
        if self.resized_weights:
            return
        self.resized_weights = copy_weights(model)
        if model.require_encoder().schema == self.encoder.schema:  # Then both share one copy of the tables.
            weights = self.snapshot.weights
            self.resized_weights |= {name: weights[name] for name in weights if name.startswith("embedding")}

    def interpolate_weights(self, trained_weights: Weights, weight: float) -> None:
        """Set `trained_weights` to `weight * trained + (1 - weight) * baseline`, in place."""
        for name, tensor in trained_weights.items():
            if tensor.is_floating_point():
                tensor.lerp_(self.resized_weights[name].to(tensor.device), 1 - weight)

    def estimate_safe_weight(self, metrics: Mapping[str, float]) -> float:
        """Return the interpolation weight for the trained weights, from their validation metrics.

        Checkpoint and exception hooks use this, because they cannot run validation. 0 selects the baseline
        and 1 selects the trained weights.
        """
        if not self.resized_weights:
            return 1.0
        if self.predictions is None:
            return self.interpolation_weight
        settings = self.encoder.settings
        baseline_metrics = summarize_labels(self.predictions, settings, name_template="val_{}")
        is_worse = any(
            METRIC_SIGNS.get(name.partition("/")[0], 0) * (metrics[name] - baseline_metrics[name]) < 0
            for name in metrics.keys() & baseline_metrics.keys()
        )
        has_level_shift = any(
            not is_similar_level(metrics[name], value)
            for name, value in baseline_metrics.items()
            if name.startswith("val_predicted_over_observed") and name in metrics
        )
        class_counts = ClassCounts.from_predictions(select_ranking_target(self.predictions, settings))
        standard_error = class_counts.null_auc_standard_error
        if is_worse or has_level_shift or metrics.get("val_auc", 0) < 0.5 + 3 * standard_error:
            return 0.0
        is_better = metrics["val_auc"] > baseline_metrics["val_auc"] + standard_error
        return 1.0 if is_better else self.interpolation_weight

    def select_candidate(
        self, trainer: L.Trainer, model: CTRModel, trained_weights: Weights
    ) -> CandidateWeights:
        """Load the first accepted `CandidateWeights` into `model`, which has a copy of `trained_weights`."""
        settings, baseline = model.require_encoder().settings, self.predictions
        trained = baseline and evaluate_validation_set(trainer, model).compute_predictions()
        slope, margin = compute_calibration_slope(trained, settings) if trained else (0, 0)
        if not slope > margin:
            model.load_state_dict(self.resized_weights)
            sample = evaluate_training_sample(trainer, model).compute_predictions()
            slope, margin = compute_calibration_slope(sample, settings)
            if slope < min(margin, 1 / 2):
                self.snapshot.restore_model(model)
                log_on_rank_zero(
                    "The new labels are indistinguishable from shuffled ones. The model is unchanged."
                )
                return CandidateWeights.BASELINE
            model.load_state_dict(trained_weights)
        if baseline and trained and self._accepts(trained, settings, require_significance=True):
            return CandidateWeights.TRAINED

        self.interpolate_weights(model.state_dict(), self.interpolation_weight)
        model.record["metrics"] = {}
        recalibrate_bias(trainer, model)
        interpolation = (
            f"the weights are interpolated: {self.interpolation_weight:.1%} fine-tuned model, "
            f"{1 - self.interpolation_weight:.1%} initial model"
        )
        if baseline is None:
            log_on_rank_zero(f"There is no validation AUC, so {interpolation}.")
            return CandidateWeights.INTERPOLATED
        evaluation = evaluate_validation_set(trainer, model)
        interpolated = evaluation.compute_predictions()
        aucs = [
            functional.compute_auc(select_ranking_target(predictions, settings))[0]
            for predictions in (interpolated, baseline)
        ]
        comparison = "validation AUC {:.4f}, initially {:.4f}".format(*aucs)
        if self._accepts(interpolated, settings, require_significance=False):
            record_metrics(model, "val", evaluation)
            log_on_rank_zero(f"The improvement is not significant, so {interpolation} ({comparison}).")
            return CandidateWeights.INTERPOLATED

        level_ratios = self._recalibrate_baseline(trainer, model)
        self._restore_with_new_state(model, get_data_module(trainer))
        outcome = "the initial model is kept"
        if level_ratios:
            changes = ", ".join(f"{ratio:.2f} for {label!r}" for label, ratio in level_ratios.items())
            outcome = f"the initial weights are only recalibrated, by a factor of {changes}"
        log_on_rank_zero(
            f"Training did not improve all of AUC, log loss and calibration, so {outcome} ({comparison})."
        )
        return CandidateWeights.BASELINE

    def _accepts(self, candidate: Predictions, settings: EncoderSettings, require_significance: bool) -> bool:
        """Return whether `candidate` is an improvement on the baseline, with plausible levels."""
        baseline = self.predictions
        assert baseline is not None
        has_plausible_levels = self._has_plausible_levels(candidate, baseline, settings)
        return has_plausible_levels and is_improvement(candidate, baseline, settings, require_significance)

    def _has_plausible_levels(
        self, candidate: Predictions, baseline: Predictions, settings: EncoderSettings
    ) -> bool:
        """Return whether each label's mean prediction is near the baseline's, or near its earlier rate.

        This does not depend on the validation labels, so it also rejects a model calibrated to corrupt ones.
        """
        levels = zip(_compute_levels(candidate, settings), _compute_levels(baseline, settings), strict=True)
        return all(
            is_similar_level(new, old)
            or is_similar_level(new, get_earlier_rate(self.snapshot.record, index) or old)
            for index, (new, old) in enumerate(levels)
        )

    def _recalibrate_baseline(self, trainer: L.Trainer, model: CTRModel) -> dict[str, float]:
        """Load the initial weights, and recalibrate their bias if the validation set confirms the change.

        Returns:
            The factor by which the mean prediction has changed, for each label for which it has.
        """
        model.load_state_dict(self.resized_weights)  # These match the current encoding of the rows.
        settings, evaluation = model.require_encoder().settings, evaluate_validation_set(trainer, model)
        initial = evaluation.compute_predictions()
        recalibrate_bias(trainer, model)
        recalibrated = evaluation.compute_predictions()
        loss_increases = [
            estimate_loss(recalibrated.select_label(index), label in settings.amounts).value
            - estimate_loss(initial.select_label(index), label in settings.amounts).value
            for index, label in enumerate(settings.labels)
        ]
        if any(increase > 0 for increase in loss_increases) or not self._has_plausible_levels(
            recalibrated, initial, settings
        ):
            model.load_state_dict(self.resized_weights)
            return {}
        levels = _compute_levels(recalibrated, settings), _compute_levels(initial, settings)
        return {
            label: new / old for label, new, old in zip(settings.labels, *levels, strict=True) if new != old
        }

    def _restore_with_new_state(self, model: CTRModel, data: CTRDataModule | None) -> None:
        """Restore the baseline, with the model's current bias, online features and feature tables."""
        point_in_time_view, shift = (
            model.require_encoder().point_in_time_view,
            model.calibration.shift.clone(),
        )
        self.snapshot.restore_model(model)
        model.calibration.shift.copy_(shift)
        if point_in_time_view:  # It is keyed by hashes, so it is independent of the vocabulary.
            model.encoder = model.require_encoder().replace_feature_view(point_in_time_view)
        if data is not None and data.tables:
            model.encoder = model.require_encoder().update_tables(data.open_feature_tables())


def is_improvement(
    candidate: Predictions, baseline: Predictions, settings: EncoderSettings, require_significance: bool
) -> bool:
    """Return whether `candidate` improves on `baseline` in AUC, loss and calibration, on the same rows.

    With `require_significance`, the primary label must improve significantly, and no auxiliary label may
    regress. Otherwise the primary label may not regress, and no auxiliary label may regress significantly.
    """
    for label_index, name in enumerate(settings.labels):
        candidate_target, baseline_target = (
            select_ranking_target(predictions, settings, label_index) for predictions in (candidate, baseline)
        )
        if require_significance and min(ClassCounts.from_predictions(candidate_target)) < MIN_CLASS_COUNT:
            return False
        # Duplicate rows have equal logits and form one cluster, as do the rows of one group.
        clusters = candidate_target.logits if candidate.group is None else candidate.group
        candidate_auc, baseline_auc = (
            MetricEstimate.from_auc(predictions._replace(group=clusters))
            for predictions in (candidate_target, baseline_target)
        )
        new, old = (
            predictions.select_label(label_index)._replace(group=clusters)
            for predictions in (candidate, baseline)
        )
        is_continuous = name in settings.amounts
        if PromotionGate().find_calibration_failure(new, old, is_continuous):
            return False
        loss_reduction = estimate_loss(old, is_continuous).subtract(estimate_loss(new, is_continuous))
        min_z_score = SIGNIFICANT_Z_SCORE * (require_significance - (label_index > 0))
        for gain, influence in (candidate_auc.subtract(baseline_auc), loss_reduction):
            if gain < min_z_score * np.linalg.norm(influence):  # False for the NaN AUC of a single class.
                return False
    return True


def _compute_levels(predictions: Predictions, settings: EncoderSettings) -> list[float]:
    """Return the mean prediction of each label."""
    return [
        compute_mean_prediction(predictions.select_label(index), label in settings.amounts)
        for index, label in enumerate(settings.labels)
    ]
