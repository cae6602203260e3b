"""A self-contained HTML report of a model's metrics and explanations on a dataset."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from lit_ctr.analysis import runs
from lit_ctr.columns.ages import AgeFeature
from lit_ctr.columns.time_formats import HOUR
from lit_ctr.data.records import MemmapTable, select_rows
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.explain import DEFAULT_MAX_ROWS, Explanation, encode_source, explain_records
from lit_ctr.explain.permutation import PermutationExplainer
from lit_ctr.metrics.functional import (
    UNSEEN_SCENARIO,
    Predictions,
    RowSegments,
    compute_auc,
    compute_classification_sums,
    divide_or_nan,
    sigmoid,
)
from lit_ctr.schema import OOV_INDEX
from lit_ctr.scoring.drift import OOVCounter
from lit_ctr.scoring.output import check_output_is_not_input
from lit_ctr.sources import ReadOptions, Rows, open_source
from lit_ctr.training.metrics import compute_metrics_table
from lit_ctr.training.module import CTRModel
from lit_ctr.training.registry import require_task
from lit_ctr.utils.files import atomic_write
from lit_ctr.utils.locations import Location, check_url_writable, parse_location

ALL_ROWS_LABEL = "All rows"
MAX_PLOTTED_SCENARIOS, MAX_PLOTTED_ROWS, MAX_PLOTTED_COLUMNS = 6, 20, 60
MAX_LISTED_PAIRS = 10
MAX_EXPLAINED_ROWS, MAX_EXPLAINED_COLUMNS = 8, 12
MIN_COLD_START_ROWS = 30
ROC_POINT_COUNT = 200
MAX_CALIBRATION_BINS, MIN_CALIBRATION_BIN_ROWS = 20, 200
MAX_TIME_BINS, MIN_TIME_BIN_ROWS = 24, 1000
_IMPORTANCE_TITLES = {
    "logloss_increase": "Log loss increase",
    "auc_drop": "AUC drop",
    "logit_change": "Mean absolute logit change",
}

type TemplateContext = dict[str, Any]
"""Variables for the HTML template. The value of `plots` is serialized to JSON for `report.js`."""


def report(
    model: CTRModel,
    rows: Rows,
    output: str | os.PathLike[str],
    max_rows: int = DEFAULT_MAX_ROWS,
    seed: int = 0,
    options: ReadOptions | None = None,
    label: str | None = None,
) -> Location:
    """Write an HTML report. The only values of `rows` that it contains are scenarios, positions and times.

    Args:
        model: A trained model.
        rows: Held-out rows. Without the label column, the report has no metrics.
        output: The path or URL of the report, ending in `.html`.
        max_rows: The sample size for explanations. Metrics use all rows.
        seed: Seeds the sample and the permutation.
        options: Parsing options for text files.
        label: The label to plot. Defaults to the model's first label.

    Returns:
        The location of the report.
    """
    require_task(type(model), "ranking", "`model`")
    source, output = open_source(rows, options), parse_location(output)
    if isinstance(output, str):
        try:
            check_url_writable(output)
        except OSError as error:
            raise DataError(
                f"Cannot write the report to {output}: {error}. Set `output` to a writable location."
            ) from error
    check_output_is_not_input(output, source)
    if Path(output).suffix.lower() not in (".html", ".htm"):
        raise SettingsError(f"`output` must end in .html, got {output}.")
    template, encoder = _load_template(), model.require_encoder()
    records, label = encode_source(encoder, source), label or encoder.settings.labels[0]
    explanation = explain_records(model, records, max_rows, seed, label)
    label_index = encoder.settings.labels.index(label)
    evaluation = _build_evaluation_context(model, records, label_index) if "label" in records.columns else {}
    row_captions = _format_row_captions(model, records, label_index)
    plots = evaluation.pop("plots", {}) | _build_explanation_plots(explanation, model, row_captions)
    plots["contributions"] = _build_contribution_plots(model, records, label)
    if explanation.partial_dependence is not None:
        plots["partial_dependence"] = _build_partial_dependence_plots(explanation.partial_dependence, encoder)
    if encoder.schema.positions:
        curve = model.position_curve()
        if curve[:, 0].cast(pl.Float64, strict=False).has_nulls():  # Non-numeric positions have no order.
            curve = curve[curve[label].arg_sort(descending=True)]
        plots["position"] = {"slots": curve[:, 0].to_list(), "effects": _to_rounded_list(curve[label])}
    html = template.render(
        evaluation,
        architecture=type(model).__name__,
        parameter_count=runs.count_parameters(model),
        source=Path(source.name).name,
        label=label,
        is_multi_task=len(encoder.settings.labels) > 1,
        is_continuous=label in encoder.settings.amounts,
        row_count=len(records),
        sample_size=explanation.rows,
        oov_rates=_compute_oov_rates(records, encoder),
        top_interactions=explanation.interactions.head(MAX_LISTED_PAIRS).to_dicts(),
        attention_differences=_select_attention_differences(explanation.attention_differences, encoder),
        plots=plots,
    )
    try:
        with atomic_write(output) as temporary_path:
            temporary_path.write_text(html, encoding="utf-8")
    except OSError as error:
        raise DataError(
            f"Cannot write the report to {output}: {error}. Set `output` to a writable location."
        ) from error
    return output


def _load_template() -> Any:
    try:
        import jinja2
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        raise SettingsError(f"`report` needs {error.name}. Install lit-ctr's [report] extra.") from error

    def format_number(value: float | None, format_spec: str = ".4f") -> str:
        return "–" if value is None or math.isnan(value) else format(value, format_spec)

    loader = jinja2.PackageLoader("lit_ctr.analysis", "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"allow_nan": False, "separators": (",", ":")}
    environment.filters |= {"format_count": "{:,}".format, "format_number": format_number}
    return environment.get_template("report.html", globals={"plotly": get_plotlyjs()})


# Evaluation, on all rows


def _build_evaluation_context(model: CTRModel, records: MemmapTable, label_index: int) -> TemplateContext:
    """Compute summary metrics for every label, and tables and curves for `label_index` if it is binary."""
    encoder, encoded = model.require_encoder(), records.columns
    settings, label_metrics = encoder.settings, list[TemplateContext]()
    by_mode = dict(zip(("online", "frozen"), runs.score_encoded_rows(model, encoded).values(), strict=False))
    for index, label in enumerate(settings.labels):
        label_metrics.append({"label": label})
        for mode, predictions in by_mode.items():
            ungrouped = predictions.select_label(index)._replace(group=None)
            table = compute_metrics_table(ungrouped, is_continuous=label in settings.amounts)
            label_metrics[index][mode] = table.row(0, named=True)
    if settings.labels[label_index] in settings.amounts:
        return {"label_metrics": label_metrics}

    by_mode = {mode: predictions.select_label(label_index) for mode, predictions in by_mode.items()}
    predictions, scenarios = by_mode["online"], encoder.schema.scenarios
    metrics = compute_metrics_table(predictions, scenarios).sort("rows", descending=True, maintain_order=True)
    scenarios_with_auc = metrics.filter(pl.col("auc").is_not_nan())["scenario"].drop_nulls()
    subsets = [(ALL_ROWS_LABEL, predictions)] + [
        (name, predictions.take(encoded["scenario"] == [UNSEEN_SCENARIO, *scenarios].index(name)))
        for name in scenarios_with_auc[:MAX_PLOTTED_SCENARIOS]
    ]
    plots = {"roc": [{"name": name} | compute_roc_curve(subset) for name, subset in subsets]}
    plots["calibration"] = [{"name": name} | compute_calibration_curve(subset) for name, subset in subsets]
    if "time" in encoded and not np.isnan(encoded["time"]).all():
        plots["over_time"] = _compute_auc_over_time(by_mode, encoded["time"])
    return {
        "label_metrics": label_metrics,
        "metrics": metrics.to_dicts(),
        "frozen_auc": label_metrics[label_index].get("frozen", {}).get("auc"),
        "cold_start": _compute_cold_start_metrics(by_mode, encoded["codes"], encoder),
        "has_omitted_scenarios": len(scenarios_with_auc) > MAX_PLOTTED_SCENARIOS,
        "plots": plots,
    }


def compute_roc_curve(predictions: Predictions) -> TemplateContext:
    """Return the exact false positive rates `x` and true positive rates `y` at quantiles of the logits."""
    bins = compute_classification_sums(
        predictions, _assign_quantile_bins(predictions.logits, ROC_POINT_COUNT)
    )
    cumulative = {"x": (bins.weight_sum - bins.label_sum)[::-1].cumsum(), "y": bins.label_sum[::-1].cumsum()}
    return {
        axis: _to_rounded_list(np.append(0, counts) / (counts[-1] or np.nan))
        for axis, counts in cumulative.items()
    }


def compute_calibration_curve(predictions: Predictions) -> TemplateContext:
    """Return the mean prediction `x` and the observed click rate `y` in quantile bins of the logits."""
    bin_count = min(len(predictions.logits) // MIN_CALIBRATION_BIN_ROWS, MAX_CALIBRATION_BINS)
    bins = compute_classification_sums(predictions, _assign_quantile_bins(predictions.logits, bin_count))
    is_nonempty = bins.weight_sum > 0
    return {
        "x": _to_rounded_list(divide_or_nan(bins.prediction_sum, bins.weight_sum)[is_nonempty]),
        "y": _to_rounded_list(bins.click_rate[is_nonempty]),
    }


def _compute_auc_over_time(
    by_mode: Mapping[str, Predictions], timestamps: np.ndarray
) -> list[TemplateContext]:
    """Return one series per feature mode: the AUC in quantile bins of time, at each bin's mean timestamp."""
    has_timestamp = ~np.isnan(timestamps)
    timestamps = timestamps[has_timestamp]
    bins = _assign_quantile_bins(timestamps, min(len(timestamps) // MIN_TIME_BIN_ROWS, MAX_TIME_BINS))
    centers = divide_or_nan(bins.sum_values(timestamps), bins.sum_values(np.ones(len(timestamps))))
    is_nonempty = ~np.isnan(centers)
    dates = np.datetime_as_string(centers[is_nonempty].astype("datetime64[s]")).tolist()
    aucs = {mode: compute_auc(predictions.take(has_timestamp), bins) for mode, predictions in by_mode.items()}
    return [{"name": mode, "x": dates, "y": _to_rounded_list(aucs[mode][is_nonempty])} for mode in aucs]


def _assign_quantile_bins(values: np.ndarray, bin_count: int) -> RowSegments:
    """Split `values` into `max(bin_count, 3)` ascending quantile bins. Bins with tied edges are merged."""
    edges = np.unique(np.quantile(values, np.linspace(0, 1, max(bin_count, 3) + 1)[1:-1], method="lower"))
    return RowSegments(np.searchsorted(edges, values).astype(np.int16), len(edges) + 1)


def _compute_cold_start_metrics(
    by_mode: Mapping[str, Predictions], vocabulary_indices: np.ndarray, encoder: Encoder
) -> list[TemplateContext]:
    """Return the AUC on in-vocabulary and on out-of-vocabulary ids, per id column.

    Columns with fewer than `MIN_COLD_START_ROWS` out-of-vocabulary rows are omitted.
    """
    metrics = []
    for feature in encoder.feature_spec.features:
        if feature.is_target_encodable and "unknown" in feature.flagged_indices:
            column_index = encoder.feature_spec.index_columns[feature.name].start
            is_oov = (vocabulary_indices[:, column_index] == OOV_INDEX).view(np.uint8)
            if np.count_nonzero(is_oov) >= MIN_COLD_START_ROWS:
                aucs = {
                    mode: compute_auc(predictions, RowSegments(is_oov, 2))
                    for mode, predictions in by_mode.items()
                }
                metrics.append({"column": feature.column, "oov_rate": is_oov.mean(), **aucs})
    return sorted(metrics, key=lambda row: -row["oov_rate"])


def _compute_oov_rates(records: MemmapTable, encoder: Encoder) -> list[TemplateContext]:
    counter, validation_rates = OOVCounter(encoder), encoder.validation_oov_rates
    for chunk in records.iter_chunks():
        counter.add_rows(chunk)
    counter.warn_on_drift()
    return [
        {"column": column, "rate": rate, "validation_rate": validation_rates.get(column)}
        for column, rate in sorted(counter.rates.items(), key=lambda item: -item[1])
        if rate or validation_rates.get(column)
    ]


# Explanations, on a sample


def _build_explanation_plots(
    explanation: Explanation, model: CTRModel, row_captions: list[str]
) -> TemplateContext:
    field_names, dims = [field.name for field in model.embedding.schema.fields], model.member_shape.widths
    field_count = len(field_names)
    plots: TemplateContext = {"fields": field_names, "embedding_dims": dims}
    plots["importance"] = _build_importance_plots(explanation.importance)
    if strengths := {frozenset(pair): strength for *pair, strength in explanation.interactions.rows()}:
        paired_columns = frozenset().union(*strengths)
        names = [name for name in explanation.importance["column"] if name in paired_columns]
        matrix = [[strengths.get(frozenset((row, column)), np.nan) for column in names] for row in names]
        plots["interactions"] = {"columns": names, "values": _to_rounded_list(matrix)}
    if (cross := explanation.cross_strength) is not None:
        plots["cross"] = {
            name: _to_rounded_list(cross[name], -1, field_count, field_count) for name in cross.columns[3:]
        }
    for view, mean_gates, row_gates, size in (
        ("by_field", explanation.gates, explanation.row_gates, field_count),
        ("by_bit", explanation.bit_gates, explanation.row_bit_gates, sum(dims)),
    ):
        if mean_gates is not None and row_gates is not None:
            plots.setdefault("gates", {})[view] = _to_rounded_list(mean_gates["gate"], -1, size)
            values = row_gates.filter(pl.col("row") <= MAX_PLOTTED_ROWS)["gate"]
            row_plots = plots.setdefault("row_gates", {"names": row_captions})
            row_plots[view] = _to_rounded_list(values, len(row_captions), -1, size)
    if (attention := explanation.attention) is not None:
        scenarios = attention.select("scenario", "rows").unique(maintain_order=True).rows()
        shape = len(scenarios), attention["layer"].n_unique(), -1, field_count, field_count
        plots["attention"] = {
            "names": [
                ALL_ROWS_LABEL if name is None else f"{name} ({row_count:,} rows)"
                for name, row_count in scenarios
            ],
            "maps": _to_rounded_list(attention["attention"], *shape),
        }
    return plots


def _build_importance_plots(importance: pl.DataFrame) -> list[TemplateContext]:
    plots = []
    for metric, title in _IMPORTANCE_TITLES.items():
        if metric in importance.columns and importance[metric].is_finite().all():
            top = importance.sort(metric, descending=True, maintain_order=True).head(MAX_PLOTTED_COLUMNS)
            values = _to_rounded_list(top[metric])
            errors = _to_rounded_list(top["logloss_error"]) if metric == "logloss_increase" else None
            plots.append({"title": title, "columns": [*top["column"]], "values": values, "errors": errors})
    return plots


def _build_contribution_plots(model: CTRModel, records: MemmapTable, label: str) -> list[TemplateContext]:
    """Return the largest contributions of each of the first rows, and the sum of its other contributions."""
    explainer = model.predictor().create_explainer(label)
    encoded = records.take(np.arange(min(len(records), MAX_EXPLAINED_ROWS)))
    to_prediction = np.exp if label in explainer.encoder.settings.amounts else sigmoid
    plots = []
    for row_number, row in enumerate(explainer.compute_contributions(encoded), 1):
        largest, remaining = np.split(np.argsort(-abs(row[:-1]), stable=True), [MAX_EXPLAINED_COLUMNS])
        columns, values = [explainer.output_names[index] for index in largest], row[largest].tolist()
        if len(remaining):
            columns.append(f"(the other {len(remaining):,})")
            values.append(row[remaining].sum())
        caption = f"{row_number}: prediction {to_prediction(row.sum(keepdims=True))[0]:.3f}"
        *values, bias = _to_rounded_list([*values, row[-1]])
        plots.append({"name": caption, "columns": columns, "values": values, "bias": bias})
    return plots


def _build_partial_dependence_plots(table: pl.DataFrame, encoder: Encoder) -> list[TemplateContext]:
    features = encoder.feature_spec.features
    age_columns = {feature.column for feature in features if isinstance(feature, AgeFeature)}
    return [
        {
            "name": f"{column} (age in hours)" if column in age_columns else column,
            "x": (curve["value"] / (HOUR if column in age_columns else 1)).to_list(),
            "y": _to_rounded_list(curve["prediction"]),
        }
        for (column,), curve in table.partition_by("column", as_dict=True).items()
    ]


def _format_row_captions(model: CTRModel, records: MemmapTable, label_index: int) -> list[str]:
    settings = model.require_encoder().settings
    encoded = select_rows(records.columns, slice(MAX_PLOTTED_ROWS))
    label = settings.labels[label_index]
    logits = PermutationExplainer(model, encoded, label_index).compute_logits()
    scores = np.exp(logits) if label in settings.amounts else sigmoid(logits)
    targets = encoded["label"][:, label_index] if "label" in encoded else scores * np.nan
    return [
        f"{row_number}: prediction {score:.3f}" + ("" if np.isnan(target) else f", {label} {target:g}")
        for row_number, (score, target) in enumerate(zip(scores, targets, strict=True), 1)
    ]


def _select_attention_differences(table: pl.DataFrame | None, encoder: Encoder) -> list[TemplateContext]:
    """Return the first `MAX_LISTED_PAIRS` rows of `table` whose query and key are not scenario fields.

    The attention weights of scenario fields differ between scenarios by construction.
    """
    scenario_fields = [encoder.schema.fields[index].name for index in encoder.schema.scenario_fields]
    has_scenario_field = pl.any_horizontal(pl.col("query", "key").is_in(scenario_fields))
    return [] if table is None else table.filter(~has_scenario_field).head(MAX_LISTED_PAIRS).to_dicts()


def _to_rounded_list(values: Any, *shape: int) -> list[Any]:
    """Convert `values` to JSON lists, rounded to about 4 digits of the maximum, with None for NaN."""
    array = np.asarray(values, np.float64)
    array = array.reshape(shape or array.shape)
    max_magnitude = np.nanmax(abs(array), initial=1e-12)
    return np.where(np.isnan(array), None, array.round(4 - int(np.log10(max_magnitude)))).tolist()  # type: ignore[call-overload]
