"""Model evaluation on labeled rows, inside and outside Lightning's validation and test loops."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import lightning as L
import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lit_ctr import lightning_internals as internals
from lit_ctr.escaping import escape_metric_name
from lit_ctr.feature_store.frozen_features import (
    FROZEN_SUFFIX,
    GROUPED_SUFFIX,
    ONLINE_SUFFIX,
    split_feature_variants,
)
from lit_ctr.metrics.functional import UNSEEN_SCENARIO, Predictions, RowSegments, count_segment_classes
from lit_ctr.metrics.gate import MIN_CLASS_COUNT
from lit_ctr.nn.net import Batch, CTRNet
from lit_ctr.training.metrics import (
    ClassCounts,
    concatenate_outputs,
    select_ranking_target,
    summarize_labels,
)
from lit_ctr.training.trainer_state import get_data_module, get_validation_fingerprint

if TYPE_CHECKING:
    from lit_ctr.training.module import CTRModel

type StepOutput = dict[str, Tensor]
"""The labels, weights, groups, scenarios and positions of one batch, with its raw logits."""

MAX_SCENARIOS_LOGGED_IN_FIT = 32


def compute_step_output(net: CTRNet, batch: Batch, online: bool = True, frozen: bool = False) -> StepOutput:
    """Compute the uncalibrated logits of a labeled batch.

    Args:
        net: The model to run.
        batch: An encoded batch with labels.
        online: Compute `raw_logits` on online features, which are updated up to each row's time. If `batch`
            has separate features for the group metrics, also compute `raw_logits` with `GROUPED_SUFFIX`.
        frozen: Compute `raw_logits` with `FROZEN_SUFFIX` on frozen features, if `batch` has them.
    """
    output = {name: batch[name].clone() for name in (*Predictions._fields, "position") if name in batch}
    for suffix, variant in (split_feature_variants(batch) | {ONLINE_SUFFIX: batch}).items():
        if frozen if suffix == FROZEN_SUFFIX else online:
            output[f"raw_logits{suffix}"] = net.compute_raw_logits(variant)
    return output


class EvaluationResult:
    """The raw logits and labels of a dataset. Predictions use the model's current calibration.

    Args:
        net: The model that computed the logits.
        outputs: One `StepOutput` for each batch.
        gather: Include the outputs of all ranks.
    """

    def __init__(self, net: CTRNet, outputs: Sequence[StepOutput], gather: bool = False) -> None:
        self.calibration, self.encoder = net.calibration, net.require_encoder()
        self.columns, self._device = concatenate_outputs(outputs, gather), net.device

    @classmethod
    def from_batches(
        cls,
        net: CTRNet,
        batches: Iterable[Mapping[str, Any]],
        gather: bool = False,
        online: bool = True,
        frozen: bool = False,
    ) -> Self:
        """Score labeled batches outside Lightning's loops."""
        with net.evaluation_mode():
            outputs = [compute_step_output(net, net.to_tensors(batch), online, frozen) for batch in batches]
            return cls(net, outputs, gather)

    @torch.no_grad()
    def compute_predictions(self, suffix: str = ONLINE_SUFFIX) -> Predictions:
        """Return calibrated logits over all impressions, at each row's position, with their labels."""
        tensors = self._to_tensors()

        def compute_logits(variant_suffix: str) -> np.ndarray:
            logits = self.calibration(tensors[f"raw_logits{variant_suffix}"])
            return self.calibration.compute_joint_logits(logits, tensors.get("position")).cpu().numpy()

        targets = {name: self.columns[name] for name in Predictions._fields if name in self.columns}
        if suffix == ONLINE_SUFFIX and f"raw_logits{GROUPED_SUFFIX}" in tensors:
            targets["group_logits"] = compute_logits(GROUPED_SUFFIX)
        return Predictions(compute_logits(suffix), **targets)

    def fit_calibration(self, bias_only: bool = False) -> None:
        """Fit the Platt scale and bias to `self.columns`. If `bias_only` is True, fit only the bias."""
        self.calibration.fit(self._to_tensors(), bias_only)

    @property
    def class_counts(self) -> ClassCounts:
        """The class counts of the first label."""
        labels = Predictions(self.columns["label"], self.columns["label"], self.columns.get("weight"))
        return ClassCounts.from_predictions(select_ranking_target(labels, self.encoder.settings))

    def count_classes(self) -> dict[str, Any]:
        """Return the positive and negative counts of each label, and of the first label in each scenario."""
        settings, names = self.encoder.settings, self.encoder.schema.scenarios
        labels = Predictions(self.columns["label"], self.columns["label"], self.columns.get("weight"))
        targets = [select_ranking_target(labels, settings, index) for index in range(len(settings.labels))]
        label_counts = [count_segment_classes(target)[0].tolist() for target in targets]
        scenario_counts = {}
        if names and "scenario" in self.columns:
            counts = count_segment_classes(targets[0], RowSegments(self.columns["scenario"], 1 + len(names)))
            scenario_counts = dict(zip([UNSEEN_SCENARIO, *names], counts.tolist(), strict=True))
        return {
            "labels": dict(zip(settings.labels, label_counts, strict=True)),
            "scenarios": {name: counts for name, counts in scenario_counts.items() if any(counts)},
        }

    def compute_metrics(self, split: str, is_fitting: bool) -> dict[str, float]:
        """Return the metrics of `split` by logged name, such as `val_auc` and `val_auc/feed`.

        The names of metrics on frozen features contain `FROZEN_SUFFIX`.
        """
        if 0 < min(counts := self.class_counts) < MIN_CLASS_COUNT:
            rank_zero_warn(
                f"The {split} set has {counts.positive_count:,.0f} positive and {counts.negative_count:,.0f} "
                "negative labels, too few for reliable metrics: the AUC has a margin of error of "
                f"{2 * counts.null_auc_standard_error:.2f}."
            )
        settings, scenarios = self.encoder.settings, self.encoder.schema.scenarios
        if is_fitting and len(scenarios) > MAX_SCENARIOS_LOGGED_IN_FIT:
            scenarios = ()
        metrics: dict[str, float] = {}
        for suffix in (ONLINE_SUFFIX, FROZEN_SUFFIX):
            if f"raw_logits{suffix}" in self.columns:
                predictions, name_template = self.compute_predictions(suffix), f"{split}_{{}}{suffix}"
                metrics |= summarize_labels(predictions, settings, scenarios, name_template, not is_fitting)
        return metrics

    def _to_tensors(self) -> dict[str, Tensor]:
        return {name: torch.as_tensor(column, device=self._device) for name, column in self.columns.items()}


def evaluate_validation_set(
    trainer: L.Trainer, model: CTRModel, online: bool = True, frozen: bool = False
) -> EvaluationResult:
    """Score the validation set of the running fit, encoded with the model's current encoder."""
    if (data := get_data_module(trainer)) is None:
        loader = internals.get_validation_loader(trainer)
    else:
        loader = data.create_validation_loader(model.require_encoder())
    batches = loader[0] if isinstance(loader, list) else loader
    return EvaluationResult.from_batches(model, batches, gather=True, online=online, frozen=frozen)


def run_evaluation_step(model: CTRModel, batch: Batch) -> dict[str, Tensor]:
    """Store the output of a validation or test batch, and return its calibrated `logits` and `label`."""
    # A fit evaluates the frozen features only once, at its end.
    output = compute_step_output(model, batch, frozen=model.trainer.state.fn != "fit")
    _store_step_output(model, output)
    logits = model.calibration.compute_joint_logits(
        model.calibration(output["raw_logits"]), output.get("position")
    )
    return {"logits": logits, "label": output["label"]}


def finish_evaluation_epoch(model: CTRModel, split: str) -> None:
    """Calibrate the model during a fit, then record and log the metrics of the stored outputs."""
    evaluation = EvaluationResult(model, model.step_outputs, gather=True)
    model.step_outputs.clear()
    if should_calibrate(model):
        evaluation.fit_calibration()
    refit_fingerprint = model.record.get("training", {}).get("refit_on")
    if (
        split == "val"
        and refit_fingerprint
        and refit_fingerprint == get_validation_fingerprint(model.trainer)
    ):
        rank_zero_warn(
            "The model was refit on this validation set, so its metrics are from before the refit."
        )
        metrics = {name: value for name, value in model.record["metrics"].items() if name.startswith("val")}
    else:
        metrics = record_metrics(model, split, evaluation)
    if can_log(model):
        _log_metrics(model, metrics)


def record_metrics(model: CTRModel, split: str, evaluation: EvaluationResult) -> dict[str, float]:
    """Replace the metrics of `split` in `model.record`, and return them, including those that are NaN."""
    metrics = evaluation.compute_metrics(split, is_fitting=model.trainer.state.fn == "fit")
    retained = {name: value for name, value in model.record["metrics"].items() if not name.startswith(split)}
    model.record["metrics"] = retained | {
        name: value for name, value in metrics.items() if not math.isnan(value)
    }
    summary = evaluation.count_classes() | {"is_held_out": split == "test" and _is_held_out(model)}
    model.record["evaluation"] = model.record.get("evaluation", {}) | {split: summary}
    model.class_counts = evaluation.class_counts
    return metrics


def record_fit_fingerprints(trainer: L.Trainer, model: CTRModel) -> None:
    """Store the content hashes of the training and validation sets, so that a later test recognizes them."""
    data = get_data_module(trainer)
    fingerprints = [data.compute_fingerprint("train"), data.compute_fingerprint("val")] if data else []
    model.record["evaluation"] = {"fit_fingerprints": list(filter(None, fingerprints))}


def record_frozen_metrics(trainer: L.Trainer, model: CTRModel) -> None:
    """Add the validation metrics on frozen features to `model.record`, if `model` has online features."""
    online_metrics = model.record["metrics"]
    if model.require_encoder().point_in_time_view and "val_auc" in online_metrics:
        record_metrics(model, "val", evaluate_validation_set(trainer, model, online=False, frozen=True))
        model.record["metrics"] |= online_metrics


def should_calibrate(model: CTRModel) -> bool:
    """Return whether the running Trainer may change the model's Platt parameters."""
    trainer = model.trainer
    return trainer.state.fn == "fit" and model.hparams["calibrate"] and not internals.is_overfitting(trainer)


def can_log(model: L.LightningModule) -> bool:
    """Return whether `model` has a Trainer that supports `model.log`, which a barebones one does not."""
    trainer = internals.get_attached_trainer(model)
    return trainer is not None and not trainer.barebones


def _is_held_out(model: CTRModel) -> bool:
    """Return False if the running Trainer's test set is the training or validation set of the latest fit."""
    data = get_data_module(model.trainer)
    fingerprints = model.record.get("evaluation", {}).get("fit_fingerprints")
    return not (data and fingerprints and data.compute_fingerprint("test") in fingerprints)


@torch.compiler.disable
def _store_step_output(model: CTRModel, output: StepOutput) -> None:
    model.step_outputs.append(output)


def _log_metrics(model: CTRModel, metrics: Mapping[str, float]) -> None:
    for name, value in metrics.items():
        show_in_progress_bar = name in ("val_auc", "val_logloss")
        # The value is equal on all ranks, so the reduction does not change it.
        model.log(
            escape_metric_name(name), value, prog_bar=show_in_progress_bar, sync_dist=True, reduce_fx="max"
        )
