"""Select the recorded metrics that a model card may show, each with the context that a reader needs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from lit_ctr.feature_store.frozen_features import FROZEN_SUFFIX

MIN_CLASS_COUNT = 30
"""With fewer positive or negative labels, the standard error of an AUC exceeds 0.05."""
_GROUP_METRICS = ("gauc", "ndcg", "mrr")
_SCENARIO_METRICS = ("auc", "logloss")
_RETRIEVAL_METRIC_NAME = re.compile(
    r"(?P<split>val|test)_(?:(?P<baseline>popularity)_)?(?P<metric>\w+)_at_(?P<cutoff>\d+)"
)

type MetricTable = dict[str, dict[str, float]]
"""Values by row name and column name."""


@dataclass(frozen=True)
class SplitMetrics:
    """The metrics of the validation or the test set that a card shows.

    Attributes:
        split: "val" or "test".
        is_held_out: Whether the rows had no influence on the weights and their calibration.
        metrics: By logged name, such as `test_auc` and `test_auc/feed`.
        label_counts: The positive and negative counts of each label, if they were recorded.
        scenario_counts: Those of the first label in each scenario, if they were recorded.
    """

    split: str
    is_held_out: bool
    metrics: Mapping[str, float]
    label_counts: Mapping[str, list[float]]
    scenario_counts: Mapping[str, list[float]]

    @classmethod
    def from_record(cls, record: Mapping[str, Any], split: str) -> Self:
        """Read the metrics of `split` from a model's `record`, and omit those that would mislead."""
        metrics, evaluation = record.get("metrics", {}), record.get("evaluation", {}).get(split)
        is_held_out = split == "test" and (evaluation or {}).get("is_held_out", True)
        omitted = {"gauc_skipped", f"gauc_skipped{FROZEN_SUFFIX}"}
        if not is_held_out:  # Calibration sets the ratio to 1 on these rows.
            omitted |= {"predicted_over_observed", f"predicted_over_observed{FROZEN_SUFFIX}"}
        if evaluation is None and record.get("data", {}).get("time"):
            omitted |= {*_GROUP_METRICS}  # Their rows may have read the labels of their own group.
        shown = {
            key: value
            for key, value in metrics.items()
            if key.startswith(f"{split}_") and key.partition("/")[0].removeprefix(f"{split}_") not in omitted
        }
        counts = evaluation or {}
        return cls(split, is_held_out, shown, counts.get("labels", {}), counts.get("scenarios", {}))

    @property
    def overall(self) -> dict[str, float]:
        """The metrics of the first label, over all rows."""
        return {name: value for name, value in self.metrics.items() if "/" not in name}

    @property
    def rare_labels(self) -> list[str]:
        """The labels with too few positives or negatives for reliable metrics."""
        return [label for label, counts in self.label_counts.items() if min(counts) < MIN_CLASS_COUNT]

    def build_label_table(self, labels: tuple[str, ...]) -> MetricTable:
        """Return one row per metric, with a column for each of `labels`."""
        table: MetricTable = {}
        for key, value in self.metrics.items():
            name, separator, label = key.partition("/")
            if separator and label in labels:
                table.setdefault(name, {})[label] = value
        return table

    def build_scenario_table(self, labels: tuple[str, ...]) -> MetricTable:
        """Return the first label's metrics in each scenario that has enough positives and negatives."""
        names = [f"{self.split}_{name}" for name in _SCENARIO_METRICS]
        return {
            scenario: {
                name: self.metrics[key] for name in names if (key := f"{name}/{scenario}") in self.metrics
            }
            for scenario, counts in self.scenario_counts.items()
            if min(counts) >= MIN_CLASS_COUNT and scenario not in labels
        }


def tabulate_retrieval_metrics(metrics: Mapping[str, float]) -> list[dict[str, Any]]:
    """Group a retriever's metrics of one split into rows with `method`, `k` and a column for each metric."""
    rows: dict[tuple[int, str], dict[str, Any]] = {}
    for name, value in metrics.items():
        if match := _RETRIEVAL_METRIC_NAME.fullmatch(name):
            cutoff, method = int(match["cutoff"]), match["baseline"] or "model"
            row = rows.setdefault((cutoff, method), {"method": method, "k": cutoff})
            row[f"{match['split']}_{match['metric']}"] = value
    return [rows[key] for key in sorted(rows)]
