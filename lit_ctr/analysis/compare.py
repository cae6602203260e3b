"""Compare models with confidence intervals: train them over several seeds, or score already trained ones."""

import copy
import os
import re
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from xxhash import xxh3_128_hexdigest

from lit_ctr.analysis import runs
from lit_ctr.analysis.confidence_intervals import CONFIDENCE_LEVEL, compute_gain_columns
from lit_ctr.analysis.leakage_control import align_online_states, find_held_out_rows
from lit_ctr.analysis.logged_scores import (
    BaselineColumns,
    LoggedScores,
    list_score_columns,
    read_score_columns,
    reject_score_inputs,
)
from lit_ctr.analysis.runs import ModelSpec, RunResult, TrainerOptions
from lit_ctr.columns import EncodedArrays
from lit_ctr.data import CTRDataModule
from lit_ctr.data.pipeline import SplitName
from lit_ctr.data.replay import replace_groups
from lit_ctr.encoder import Encoder
from lit_ctr.errors import SettingsError
from lit_ctr.feature_store.frozen_features import FROZEN_SUFFIX, ONLINE_SUFFIX
from lit_ctr.feature_store.group_features import find_multi_request_rows
from lit_ctr.metrics.functional import Predictions
from lit_ctr.metrics.gate import MAX_CALIBRATION_ERROR, MAX_LOGLOSS_INCREASE, PromotionGate
from lit_ctr.scoring import escape_formulas
from lit_ctr.sources.source import format_names
from lit_ctr.training.metrics import summarize_labels
from lit_ctr.training.module import CTRModel
from lit_ctr.utils.files import atomic_write
from lit_ctr.utils.locations import require_local_path
from lit_ctr.utils.logging import log_info

TABLE_FILE = "comparison.csv"
_OVERALL_METRIC_PATTERN = re.compile(
    f"(val|test)_(auc|auc{FROZEN_SUFFIX}|gauc|logloss|predicted_over_observed)"
)
_COST_COLUMNS = ("parameters", "epochs", "seconds", "cpu_seconds")

type ResultsByModel = dict[str, list[RunResult]]


class _Evaluation(NamedTuple):
    """The runs of all models, with the targets of the evaluation rows on which they are compared."""

    results: ResultsByModel
    targets: Predictions
    encoder: Encoder
    row_selection: slice | np.ndarray = slice(None)
    """Selects the rows of `targets` from the evaluation split."""
    uncalibrated_labels: frozenset[str] = frozenset()
    """The labels for which the baseline has only ranking scores."""


def compare(
    models: Sequence[ModelSpec] | Mapping[str, ModelSpec] | CTRModel,
    data: CTRDataModule,
    seeds: int | Sequence[int] = 3,
    baseline: str | None = None,
    output: str | os.PathLike[str] | None = None,
    trainer_options: TrainerOptions | None = None,
    validation_only: bool = False,
    baseline_column: str | dict[str, str] | None = None,
    min_gain: float | None = None,
    max_logloss_increase: float = MAX_LOGLOSS_INCREASE,
    max_calibration_error: float = MAX_CALIBRATION_ERROR,
) -> pl.DataFrame:
    """Evaluate models on one split, and estimate their gains over a baseline with confidence intervals.

    Args:
        models: Models to train, or trained models and fitted `CTRClassifier`s, which are only scored. A
            mapping's keys are their names.
        data: The split, which is encoded once and is the same for every seed.
        seeds: A list of seeds, or a count of seeds starting at 0.
        baseline: The name of the model that gains are relative to. Defaults to the first model.
        output: A directory for the table and for completed runs, which later calls reuse.
            With --models, it defaults to `runs/compare`.
        trainer_options: Keyword arguments for the `lightning.Trainer` of each run.
        validation_only: Compare on the validation set and never read the test set, as for model selection.
        baseline_column: A column of the evaluation rows with another model's logged scores, to use as the
            baseline: probabilities or ranking scores. For several labels, a mapping from label to column.
        min_gain: Enables the promotion gate, with this minimum AUC gain. The gate also tests the group AUC,
            the log loss and the calibration of every label. On the command line, a failure exits with code 3.
        max_logloss_increase: The gate's tolerance for the log loss, as a fraction of the baseline's.
        max_calibration_error: The gate's tolerance for predicted over observed, beyond the baseline's error.

    Returns:
        One row per model: its metrics and costs, averaged over seeds, and its gains over the baseline. With
            `min_gain`, also `passes_gate` and `gate_failures`, which are null for the baseline.
    """
    candidates = _resolve_candidates(models)
    data.require_ranking_task()
    baseline = _resolve_baseline(list(candidates), baseline, baseline_column)
    gate = PromotionGate(min_gain or 0.0, max_logloss_increase, max_calibration_error)
    if min_gain is None and gate != PromotionGate():
        raise SettingsError(
            "`max_logloss_increase` and `max_calibration_error` configure the promotion gate, but `min_gain` "
            "is not set. Enable the gate with `min_gain`, such as -0.002."
        )
    if min_gain is not None and list(candidates) == [baseline]:
        raise SettingsError(
            f"`min_gain` is {min_gain}, but the baseline is the only model. Add a candidate model, or omit "
            "`min_gain`."
        )
    data = copy.copy(data)
    if validation_only:
        data.test = None
    split: SplitName = "val" if data.test is None else "test"
    reason = "concurrent and resumed comparisons share their finished runs through it"
    output_directory = None if output is None else require_local_path(output, "output", reason)

    scores = None if baseline_column is None else _read_logged_scores(data, split, baseline_column)

    if next(iter(candidates.values())).encoder is None:
        options = runs.require_single_device(trainer_options)
        if baseline_column:
            data.ignore_columns(list_score_columns(baseline_column))
        evaluation = _train_candidates(
            candidates, data, split, seeds, options, output_directory, baseline_column
        )
    else:
        evaluation = _score_trained_models(candidates, data, split, baseline_column)
    has_seeds = any(len(model_runs) > 1 for model_runs in evaluation.results.values())
    if scores and baseline_column:
        logged = LoggedScores.from_columns(scores, baseline_column, evaluation.encoder.settings)
        evaluation = _add_logged_baseline(evaluation, baseline, logged, data, split)
    table = _build_table(evaluation, baseline, split)
    if min_gain is not None:
        table = table.hstack(_run_gate(gate, evaluation, baseline))
    log_info(
        f"gain is {split}_auc minus that of {baseline}. Its {CONFIDENCE_LEVEL:.0%} interval covers the "
        f"choice of rows{' and of seeds' if has_seeds else ', but not of seeds'}."
    )
    if output_directory:
        with atomic_write(output_directory / TABLE_FILE) as temporary_path:
            table.with_columns(escape_formulas(table["model"])).write_csv(temporary_path)
    return table


def _resolve_candidates(
    models: Sequence[ModelSpec] | Mapping[str, ModelSpec] | CTRModel,
) -> dict[str, CTRModel]:
    def resolve_candidate(spec: ModelSpec) -> CTRModel:
        return runs.resolve_model(getattr(spec, "model_", spec))  # A fitted CTRClassifier has `model_`.

    if isinstance(models, Mapping):
        candidates = {str(name): resolve_candidate(spec) for name, spec in models.items()}
    else:
        specs = models if isinstance(models, Sequence) and not isinstance(models, str) else [models]
        instances = list(map(resolve_candidate, specs))
        candidates = {
            type(model).__name__ + ("" if model.encoder is None else f" {number}"): model
            for number, model in enumerate(instances, 1)
        }
        if len(candidates) < len(instances):
            raise SettingsError(
                f"`models` has {len(instances)} entries but only the distinct names "
                f"{format_names(list(candidates))}. Pass a mapping from unique names to models."
            )
    if not candidates:
        raise SettingsError("`models` is empty, so there are no models to compare. Pass at least one model.")
    if len({model.encoder is None for model in candidates.values()}) > 1:
        untrained_names = [name for name, model in candidates.items() if model.encoder is None]
        raise SettingsError(
            f"`models` has the untrained models {format_names(untrained_names)}, but the others are trained. "
            "Pass only trained or only untrained models."
        )
    return candidates


def _resolve_baseline(names: Sequence[str], baseline: str | None, columns: BaselineColumns | None) -> str:
    """Return the baseline's name in the table: one of the model `names`, or that of the logged scores."""
    if columns is None:
        if baseline is not None and baseline not in names:
            raise SettingsError(
                f"`baseline` is {baseline!r}, but must be one of the model names: {', '.join(names)}."
            )
        return names[0] if baseline is None else baseline
    if baseline is not None:
        raise SettingsError(
            f"`baseline` is {baseline!r} and `baseline_column` is {columns!r}. Pass only one of them."
        )
    name = ", ".join(list_score_columns(columns))
    return f"{name} (logged)" if name in names else name


def _run_gate(gate: PromotionGate, evaluation: _Evaluation, baseline: str) -> pl.DataFrame:
    """Return the gate's columns. With several seeds, a test fails if it fails for at least half of them."""
    results, targets = evaluation.results, evaluation.targets
    rows: list[tuple[bool | None, str | None]] = []
    for model, model_runs in results.items():
        if model == baseline:
            rows.append((None, None))
            continue
        descriptions: dict[tuple[str, str], str] = {}
        failure_counts = Counter[tuple[str, str]]()
        for run, baseline_run in zip(model_runs, cycle(results[baseline])):
            failures = gate.find_failures(
                run.to_predictions(targets),
                baseline_run.to_predictions(targets),
                evaluation.encoder.settings,
                evaluation.uncalibrated_labels,
            )
            descriptions |= failures
            failure_counts.update(failures.keys())
        failed = [
            descriptions[test] for test, count in failure_counts.items() if 2 * count >= len(model_runs)
        ]
        rows.append((not failed, "; ".join(failed)))
    return pl.DataFrame(rows, {"passes_gate": pl.Boolean, "gate_failures": pl.String}, orient="row")


def _build_table(evaluation: _Evaluation, baseline: str, split: SplitName) -> pl.DataFrame:
    results, rows = evaluation.results, []
    gains = compute_gain_columns(
        results, baseline, evaluation.targets, evaluation.encoder, evaluation.uncalibrated_labels
    )
    for model, model_runs in results.items():
        means = {
            name: statistics.fmean(run.metrics[name] for run in model_runs) for name in model_runs[0].metrics
        }
        aucs = [run.metrics[f"{split}_auc"] for run in model_runs] if len(model_runs) > 1 else None
        rows.append(
            {"model": model, "seeds": len(model_runs)}
            | {name: mean for name, mean in means.items() if _OVERALL_METRIC_PATTERN.fullmatch(name)}
            | {"auc_std": float(np.std(aucs, ddof=1)) if aucs else None}
            | {name: gain for name, gain in gains[model].items() if "/" not in name}
            | {name: means[name] for name in _COST_COLUMNS if name in means}
            | {name: mean for name, mean in means.items() if name.startswith(f"{split}_auc/")}
            | gains[model]
        )
    dtypes = {"model": pl.String, "seeds": pl.Int64, "parameters": pl.Int64}
    column_names = max(rows, key=len)  # Only models with `time` have frozen-feature metrics.
    return pl.DataFrame(rows, {name: dtypes.get(name, pl.Float64) for name in column_names})


def _compute_metrics(
    by_suffix: Mapping[str, Predictions], split: SplitName, encoder: Encoder
) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for suffix, predictions in by_suffix.items():
        name_template = split + "_{}" + suffix
        metrics |= summarize_labels(predictions, encoder.settings, encoder.schema.scenarios, name_template)
    return metrics


def _read_logged_scores(
    data: CTRDataModule, split: SplitName, columns: BaselineColumns
) -> dict[str, np.ndarray]:
    if getattr(data, split) is None:
        raise SettingsError(
            f"`baseline_column` is {columns!r}, which requires explicit evaluation rows. Pass the rows with "
            "the logged scores as `test` or `val` (--data.test, --data.val)."
        )
    return read_score_columns(data.open_split(split), columns)


def _add_logged_baseline(
    evaluation: _Evaluation, name: str, logged: LoggedScores, data: CTRDataModule, split: SplitName
) -> _Evaluation:
    """Add `logged` as the first model. A label without a logged score becomes unobserved for all models."""
    results, targets, encoder = dict(evaluation.results), evaluation.targets, evaluation.encoder
    logits = logged.logits[evaluation.row_selection]
    is_scored = ~np.isnan(logged.logits).all(axis=0)
    is_gap = (np.isnan(logits) & is_scored).reshape(targets.label.shape)
    logits = np.where(is_gap, 0, logits.reshape(is_gap.shape))
    targets = targets._replace(label=np.where(is_gap, np.nan, targets.label))
    is_excluded = _find_incomparable_group_rows(evaluation, runs.get_encoded_split(data, split))

    def rescore_run(run: RunResult) -> RunResult:
        if is_excluded.any():
            run = run._replace(group_logits=np.where(is_excluded, np.nan, run.logits.T).T)
        predictions = run.to_predictions(targets)._replace(logits=np.nan_to_num(run.logits))
        # The logits on frozen features are not retained, so their metrics cannot be restricted to the rows.
        kept = {
            key: value for key, value in run.metrics.items() if not (is_gap.any() and key.startswith(split))
        }
        return run._replace(metrics=kept | _compute_metrics({ONLINE_SUFFIX: predictions}, split, encoder))

    if is_gap.any() or is_excluded.any():
        results = {model: list(map(rescore_run, model_runs)) for model, model_runs in results.items()}
    logged_run = rescore_run(RunResult({}, logits))
    labels, metrics = encoder.settings.labels, logged_run.metrics
    undefined_prefixes = tuple(
        f"{split}_auc/{label}/" for label, has_scores in zip(labels, is_scored, strict=True) if not has_scores
    )
    if labels[0] in logged.uncalibrated_labels:
        undefined_prefixes += (f"{split}_logloss", f"{split}_predicted_over_observed")
    metrics = {key: value for key, value in metrics.items() if not f"{key}/".startswith(undefined_prefixes)}
    results = {name: [logged_run._replace(metrics=metrics)]} | results
    return _Evaluation(results, targets, encoder, evaluation.row_selection, logged.uncalibrated_labels)


def _find_incomparable_group_rows(evaluation: _Evaluation, encoded: EncodedArrays) -> np.ndarray:
    """Return a mask of the evaluated rows whose logged scores may depend on labels of their own group.

    Such scores understate how their model ranks candidates, and they cannot be recomputed.
    """
    if not (point_in_time := evaluation.encoder.point_in_time_view):
        return np.zeros(len(evaluation.targets.label), bool)
    is_incomparable = find_multi_request_rows(point_in_time.state, encoded)[evaluation.row_selection]
    if is_incomparable.any():
        log_info(
            f"{is_incomparable.mean():.0%} of the rows are in groups that last longer than `delay`, so their "
            "logged scores may depend on the group's earlier labels. Group AUC excludes them for all models. "
            "To include them, set `group` to the request id."
        )
    return is_incomparable


def _train_candidates(
    models: Mapping[str, CTRModel],
    data: CTRDataModule,
    split: SplitName,
    seeds: int | Sequence[int],
    options: TrainerOptions,
    output_directory: Path | None,
    baseline_column: BaselineColumns | None,
) -> _Evaluation:
    seed_list = list(range(seeds) if isinstance(seeds, int) else seeds)
    if not seed_list or min(seed_list) < 0 or len(set(seed_list)) < len(seed_list):
        raise SettingsError(
            f"`seeds` must be a positive count, or a list of distinct non-negative seeds, got {seeds}."
        )
    encoder = runs.prepare_for_models(data, models.values())
    if baseline_column:
        reject_score_inputs(next(iter(models)), encoder, baseline_column)
    runs.get_encoded_split(data, "val")  # Raises if there is no validation set.
    if cache_directory := output_directory and output_directory / "runs":
        cache_directory.mkdir(parents=True, exist_ok=True)
    results: ResultsByModel = defaultdict(list)
    code_digests = {name: _hash_source_code(model) for name, model in models.items()}
    for seed in seed_list:  # The outer loop, so that an interrupted comparison has results for every model.
        for name, model in models.items():
            digest = runs.compute_run_digest(model, data, options, seed, code_digests[name])
            if (path := cache_directory and cache_directory / f"{digest}.safetensors") and path.exists():
                run, status = RunResult.load(path), "finished earlier"
            else:
                run = train_candidate(model, data, seed, options)
                status = f"{run.metrics['seconds']:.0f} s"
                if path:
                    run.save(path)
            log_info(f"{name}, seed {seed}: validation AUC {run.metrics['val_auc']:.4f} ({status})")
            results[name].append(run)
    return _Evaluation(results, runs.attach_targets(run.logits, runs.get_encoded_split(data, split)), encoder)


def train_candidate(model: CTRModel, data: CTRDataModule, seed: int, options: TrainerOptions) -> RunResult:
    """Train and evaluate a copy of `model`. `seed` determines its initial weights and the shuffle order."""
    model, data = runs.create_untrained_model(model), copy.copy(data)
    data.shuffle_seed, data.refit = seed, False  # The validation set is evaluated, so it must stay held out.
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    trainer = runs.train_model(model, data, seed, options)
    durations = time.perf_counter() - wall_start, time.process_time() - cpu_start
    costs = runs.count_parameters(model), trainer.current_epoch, *durations
    metrics = dict(zip(_COST_COLUMNS, costs, strict=True))
    model.to(trainer.strategy.root_device)
    splits: list[SplitName] = ["val"] if data.test is None else ["val", "test"]
    for split in splits:
        by_suffix = runs.score_encoded_rows(model, runs.get_encoded_split(data, split))
        metrics |= _compute_metrics(by_suffix, split, model.require_encoder())
    return RunResult.from_predictions(metrics, by_suffix[ONLINE_SUFFIX])


def _hash_source_code(model: CTRModel) -> str:
    """Hash the source files of this package, and those that define the model's class and its bases."""
    modules = [sys.modules.get(base.__module__) for base in type(model).__mro__ if issubclass(base, CTRModel)]
    paths = {Path(getattr(module, "__file__", None) or "") for module in modules}
    paths |= set(Path(__file__).parents[1].rglob("*.py"))
    return xxh3_128_hexdigest(b"".join(sorted(path.read_bytes() for path in paths if path.is_file())))


def _score_trained_models(
    models: Mapping[str, CTRModel],
    data: CTRDataModule,
    split: SplitName,
    baseline_column: BaselineColumns | None,
) -> _Evaluation:
    """Score each of `models` on `split` with its own encoder.

    The sample weights, groups and scenarios are those encoded for the last of `models`.
    """
    if getattr(data, split) is None:
        raise SettingsError(
            f"Comparing trained models requires held-out rows, but the `{split}` split is not set. Pass "
            "`test=`, or --data.test."
        )
    encoders = {name: model.require_encoder().snapshot() for name, model in models.items()}
    if baseline_column:
        for name, encoder in encoders.items():
            reject_score_inputs(name, encoder, baseline_column)
    source, encoded, results = data.open_split(split), {}, {}
    for name, encoder in align_online_states(encoders, source, data.train is not None).items():
        data.prepare(encoder, fit=False)
        encoded[name] = runs.get_encoded_split(data, split)
    *_, reference = models
    for name in models:
        if not np.array_equal(encoded[name]["label"], encoded[reference]["label"], equal_nan=True):
            raise SettingsError(f"{name} and {reference} predict different labels. Select one with `label=`.")
    is_held_out = find_held_out_rows(encoders, encoded, has_logged_baseline=bool(baseline_column))
    for name, model in models.items():
        rows = encoded[name]
        if "group" in encoded[reference]:
            rows = replace_groups(encoders[name], rows, encoded[reference]["group"])
        by_suffix = {
            suffix: runs.attach_targets(predictions.logits, encoded[reference])
            ._replace(group_logits=predictions.group_logits)
            .take(is_held_out)
            for suffix, predictions in runs.score_encoded_rows(model, rows).items()
        }
        metrics = _compute_metrics(by_suffix, split, encoders[reference])
        metrics["parameters"] = runs.count_parameters(model)
        results[name] = [RunResult.from_predictions(metrics, by_suffix[ONLINE_SUFFIX])]
    return _Evaluation(results, by_suffix[ONLINE_SUFFIX], encoders[reference], is_held_out)
