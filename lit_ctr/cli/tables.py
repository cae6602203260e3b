"""Printing of tables and metrics to stdout."""

from collections.abc import Mapping, Sequence

import polars as pl

from lit_ctr.encoder import Encoder
from lit_ctr.escaping import escape_metric_name, escape_table
from lit_ctr.feature_store.frozen_features import FROZEN_SUFFIX
from lit_ctr.hub.card_metrics import tabulate_retrieval_metrics

ALL_SCENARIOS = "(all)"


def print_table(table: pl.DataFrame, group_digits: bool = True) -> None:
    """Print all rows and columns of `table`, without truncation. Pass `group_digits=False` for ids."""
    with pl.Config(
        tbl_formatting="NOTHING",
        tbl_hide_column_data_types=True,
        tbl_hide_dataframe_shape=True,
        tbl_cell_numeric_alignment="RIGHT",
        tbl_rows=-1,
        tbl_cols=-1,
        tbl_width_chars=-1,
        fmt_str_lengths=1000,
        float_precision=4,
        thousands_separator="," if group_digits else "",
    ):
        print(escape_table(table))


def print_metrics(metrics: Mapping[str, float], encoder: Encoder) -> None:
    """Print one row per label and scenario. Metrics with frozen online features get a second table.

    Args:
        metrics: Logged metrics, such as `test_auc` and `test_auc/feed`.
        encoder: The model's encoder, which defines the label and scenario names.
    """
    if encoder.retrieval_view:
        print_table(pl.DataFrame(tabulate_retrieval_metrics(metrics)))
        return
    labels = encoder.settings.named_labels
    original_names = {escape_metric_name(name): name for name in (*labels, *encoder.schema.scenarios)}
    frozen_metrics = {
        name: value for name, value in metrics.items() if name.partition("/")[0].endswith(FROZEN_SUFFIX)
    }
    online_metrics = {name: value for name, value in metrics.items() if name not in frozen_metrics}
    for table_metrics in filter(None, (online_metrics, frozen_metrics)):
        groups = group_metrics(table_metrics, [escape_metric_name(label) for label in labels])
        rows = [
            {column: original_names.get(name, name) for column, name in group_key.items()} | values
            for group_key, values in groups
        ]
        print_table(pl.DataFrame(rows, infer_schema_length=None))


def group_metrics[T](
    metrics: Mapping[str, T], labels: Sequence[str]
) -> list[tuple[dict[str, str], dict[str, T]]]:
    """Group metrics by label and scenario.

    Args:
        metrics: Values keyed by `METRIC[/LABEL][/SCENARIO]`. Labels and scenarios may contain slashes.
        labels: The label names, or an empty sequence for a single-task model.

    Returns:
        For each group, its key (`scenario`, and `label` for a multi-task model) and its values by metric.
    """
    groups: dict[tuple[str, str | None], dict[str, T]] = {(label, None): {} for label in labels or [""]}
    for key, value in metrics.items():
        metric_name, separator, suffix = key.partition("/")
        matching_labels = (label for label in labels if f"{suffix}/".startswith(f"{label}/"))
        matched_label = max(matching_labels, key=len, default=None)
        if matched_label is not None:
            _, separator, suffix = suffix.removeprefix(matched_label).partition("/")
        label = matched_label or next(iter(labels), "")
        groups.setdefault((label, suffix if separator else None), {})[metric_name] = value

    rows = []
    for (label, scenario), values in groups.items():
        group_key = {"label": label} if labels else {}
        rows.append((group_key | {"scenario": ALL_SCENARIOS if scenario is None else scenario}, values))
    return rows
