"""Exact metrics of labeled predictions, independent of the batch size and the number of ranks.

All metrics take logits, because a float32 probability saturates and ties scores that differ. A row of weight
2 counts as two rows. A metric that is undefined for the labels is NaN, with a warning.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric

from lit_ctr.columns import EncoderSettings
from lit_ctr.errors import DataError, TrainingError
from lit_ctr.metrics import functional
from lit_ctr.metrics.functional import ALL_ROWS, UNSEEN_SCENARIO, Predictions, RowSegments
from lit_ctr.utils.logging import emit_warning

_NO_ROWS = dict.fromkeys(("logits", "label", "group"), np.empty(0, np.float32))


class _RowMetric(Metric):
    """Stores every row, and gathers the rows of all ranks in `compute`."""

    is_differentiable = False
    full_state_update = False
    _sums_attribute: str

    def __init__(self, sync_on_compute: bool = True, **kwargs: Any) -> None:
        super().__init__(sync_on_compute=False, compute_with_cache=False, **kwargs)
        self._gather_ranks = sync_on_compute
        for name in Predictions._fields:
            self.add_state(name, default=[], dist_reduce_fx="cat")

    def update(self, logits: Tensor, label: Tensor, weight: Tensor | None = None) -> None:
        for name, column in {"logits": logits, "label": label, "weight": weight}.items():
            if column is not None:
                self._append_state(name, column.to(torch.promote_types(column.dtype, torch.float32)), logits)

    def compute(self) -> Tensor:
        local = {name: torch.cat(tensors) for name in Predictions._fields if (tensors := getattr(self, name))}
        columns = concatenate_outputs([local] if local else [], self._gather_ranks, self.process_group)
        predictions = Predictions(**columns or _NO_ROWS)
        _validate_predictions(predictions)
        if np.isnan(value := self._compute_values(predictions)[0]):
            emit_warning(f"{type(self).__name__} is NaN: the labels have one class only.", stacklevel=2)
        return torch.tensor(value, dtype=torch.float64)

    def _append_state(self, name: str, column: Tensor, logits: Tensor) -> None:
        if column.numel() != logits.numel():
            raise DataError(
                f"There are {logits.numel()} logits but {column.numel()} values of `{name}`. "
                "Pass one value per logit."
            )
        getattr(self, name).append(column.detach().flatten().clone())

    def _compute_values(self, predictions: Predictions) -> np.ndarray:
        return getattr(functional.compute_classification_sums(predictions), self._sums_attribute)


class AUC(_RowMetric):
    """The probability that a positive is scored above a negative; ties have weight 0.5."""

    higher_is_better, _compute_values = True, staticmethod(functional.compute_auc)


class LogLoss(_RowMetric):
    """Mean binary cross-entropy, in nats."""

    higher_is_better, _sums_attribute = False, "logloss"


class NormalizedEntropy(_RowMetric):
    """Log loss divided by that of a constant prediction of the observed click rate. Lower is better."""

    higher_is_better, _sums_attribute = False, "normalized_entropy"


class PredictedOverObserved(_RowMetric):
    """The ratio of predicted to observed clicks: 1 for a calibrated model."""

    _sums_attribute = "predicted_over_observed"


class GroupAUC(_RowMetric):
    """The mean of each group's AUC, weighted by its impressions (Zhou et al., KDD 2018).

    After `compute`, `skipped` is the number of groups excluded because their labels have a single class.
    """

    higher_is_better = True
    skipped = 0

    def update(  # type: ignore[override]
        self, logits: Tensor, label: Tensor, group: Tensor, weight: Tensor | None = None
    ) -> None:
        super().update(logits, label, weight)
        self._append_state("group", group.long(), logits)

    def _compute_values(self, predictions: Predictions) -> np.ndarray:
        values, skipped = functional.compute_group_auc(predictions)
        self.skipped = int(skipped[0])
        return values


class ClassCounts(NamedTuple):
    """Sample-weighted counts of positive and negative labels."""

    positive_count: float = 0.0
    negative_count: float = 0.0

    @classmethod
    def from_predictions(cls, predictions: Predictions) -> Self:
        weight, label = predictions.observed_weight.astype(np.float64), np.nan_to_num(predictions.label)
        return cls(float(weight @ label), float(weight @ (1.0 - label)))

    @property
    def null_auc_standard_error(self) -> float:
        """The standard error of the AUC of a random ranking. Infinite if either count is zero."""
        return math.sqrt((1 / self.positive_count + 1 / self.negative_count) / 12) if min(self) else math.inf


def compute_metrics_table(
    predictions: Predictions,
    scenarios: Sequence[str] = (),
    warn_per_scenario: bool = True,
    is_continuous: bool = False,
) -> pl.DataFrame:
    """Compute the metrics of one label, overall and per scenario.

    Args:
        predictions: Logits and labels of shape (rows,).
        scenarios: The names of the scenarios to report.
        warn_per_scenario: Warn about scenarios in which the label has a single class.
        is_continuous: Compute regression metrics instead of classification metrics.

    Returns:
        One row for all the data, whose `scenario` is null, followed by one row per scenario.
    """
    _validate_predictions(ranked := _to_unit_interval(predictions) if is_continuous else predictions)
    mean_name, *error_names = (
        ("mean", "rmse") if is_continuous else ("click_rate", "logloss", "normalized_entropy")
    )

    def compute_table(segments: RowSegments, names: Sequence[str | None]) -> pl.DataFrame:
        sums = (
            functional.compute_regression_sums if is_continuous else functional.compute_classification_sums
        )(predictions, segments)
        columns = {
            "scenario": pl.Series(names, dtype=pl.String),
            "rows": segments.sum_values(~np.isnan(predictions.label)).astype(np.int64),
            mean_name: sums.click_rate,
            "auc": functional.compute_auc(ranked, segments),
            **{name: getattr(sums, name) for name in (*error_names, "predicted_over_observed")},
        }
        if predictions.group is not None:
            columns["gauc"], skipped = functional.compute_group_auc(ranked, segments)
            columns["gauc_skipped"] = skipped.astype(np.int64)
            columns["ndcg"], columns["mrr"] = functional.compute_ranking_metrics(ranked, segments)
        return pl.DataFrame(columns)

    table = compute_table(ALL_ROWS, [None])
    if scenarios and predictions.scenario is not None:
        by_scenario = compute_table(
            RowSegments(predictions.scenario, 1 + len(scenarios)), [UNSEEN_SCENARIO, *scenarios]
        )
        table = pl.concat([table, by_scenario.filter(pl.col("rows") > 0)])
    undefined = table.filter(pl.col("auc").is_nan())["scenario"].to_list()
    if None in undefined:
        emit_warning("AUC is NaN: the labels have one class only.", stacklevel=2)
    elif undefined and warn_per_scenario:
        remainder = f" and {len(undefined) - 5:,} more" if len(undefined) > 5 else ""
        names = ", ".join(map(repr, undefined[:5])) + remainder
        emit_warning(f"AUC is NaN in scenarios whose labels have one class only: {names}.", stacklevel=2)
    return table


def summarize_labels(
    predictions: Predictions,
    settings: EncoderSettings,
    scenarios: Sequence[str] = (),
    name_template: str = "{}",
    warn: bool = True,
) -> dict[str, float]:
    """Compute the metrics of every label and scenario.

    Args:
        predictions: Logits and labels of shape (rows,) or (rows, labels).
        settings: The names and types of the labels.
        scenarios: The names of the scenarios to report.
        name_template: A format string for the metric's name, such as `"val_{}"`.
        warn: Warn about scenarios in which the first label has a single class.

    Returns:
        Metrics by name, such as `auc[/<scenario>]` for the first label, and for a list of labels also
        `auc/<label>[/<scenario>]`. Where a label and a scenario have the same name, it refers to the label.
    """
    first_label_metrics: dict[str, float] = {}
    per_label_metrics: dict[str, float] = {}
    for label_index, label in enumerate(settings.labels):
        is_first, is_continuous = label_index == 0, label in settings.amounts
        table = compute_metrics_table(
            predictions.select_label(label_index), scenarios, warn and is_first, is_continuous
        )
        for row in table.drop("rows", "click_rate", "mean", strict=False).iter_rows(named=True):
            suffix = "" if (scenario := row.pop("scenario")) is None else f"/{scenario}"
            if suffix:
                row.pop("gauc_skipped", None)
            values = {name_template.format(name): float(value) for name, value in row.items()}
            if label in settings.named_labels:
                per_label_metrics |= {f"{name}/{label}{suffix}": value for name, value in values.items()}
            if is_first and scenario not in settings.named_labels:
                first_label_metrics |= {name + suffix: value for name, value in values.items()}
    return first_label_metrics | per_label_metrics


def select_ranking_target(
    predictions: Predictions, settings: EncoderSettings, label_index: int = 0
) -> Predictions:
    """Select the label at `label_index`, scaled to [0, 1] if it is continuous."""
    selected = predictions.select_label(label_index)
    return _to_unit_interval(selected) if settings.labels[label_index] in settings.amounts else selected


def concatenate_outputs(
    outputs: Sequence[Mapping[str, Tensor]], gather: bool, process_group: Any = None
) -> dict[str, np.ndarray]:
    """Concatenate the tensors of each name over the batches, and with `gather` over all ranks."""
    # torchmetrics' gather returns the wrong dtypes on a rank without rows.
    local = [{name: tensor.cpu().numpy() for name, tensor in output.items()} for output in outputs]
    by_rank = [local]
    if gather and dist.is_available() and dist.is_initialized():
        by_rank *= dist.get_world_size(process_group)
        dist.all_gather_object(by_rank, local, group=process_group)
    batches = [*chain(*by_rank)] or [{}]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def _to_unit_interval(predictions: Predictions) -> Predictions:
    return predictions._replace(label=functional.scale_to_unit_interval(predictions.label))


def _validate_predictions(predictions: Predictions) -> None:
    if count := np.isnan(predictions.logits).sum():
        raise TrainingError(
            f"{count:,} of {predictions.logits.size:,} scores are NaN, so the metrics are undefined. "
            "If training diverged, lower `lr` or clip the gradients."
        )
    if (invalid := predictions.label[(predictions.label < 0) | (predictions.label > 1)]).size:
        raise DataError(f"`label` values must be from 0 to 1, but one is {invalid[0]}. Rescale the labels.")
