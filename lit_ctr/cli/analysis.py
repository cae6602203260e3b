"""`compare`, `backtest`, `tune` and `shrink`. Each wraps the `lit_ctr` function of the same name."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import lightning as L
import polars as pl
import yaml
from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch.utilities import rank_zero_only

import lit_ctr
from lit_ctr.analysis.compare import TABLE_FILE
from lit_ctr.analysis.confidence_intervals import GAIN_METRICS, INTERVAL_SUFFIXES
from lit_ctr.analysis.runs import check_output_directory
from lit_ctr.cli import EXIT_BELOW_MIN_GAIN, EXIT_SUCCESS
from lit_ctr.cli.arguments import create_parser, normalize_arguments
from lit_ctr.cli.model_loading import (
    add_model_class_option,
    add_pretrained_options,
    import_model_classes,
    load_pretrained,
    preparse_model_options,
)
from lit_ctr.cli.tables import group_metrics, print_table
from lit_ctr.cli.trainer_setup import (
    add_data_options,
    add_model_options,
    check_model_selected,
    save_model,
    translate_lightning_errors,
)
from lit_ctr.columns import EncoderSettings
from lit_ctr.errors import SettingsError
from lit_ctr.feature_store.frozen_features import FROZEN_SUFFIX
from lit_ctr.training.registry import require_task
from lit_ctr.utils.logging import log_info

MAX_PRINTED_TRIALS = 10

_CUSTOM_PARAMETERS = {"model", "models", "data", "seed", "trainer_options", "config"}
"""Parameters of the wrapped functions whose options are not generated from the signature."""


@translate_lightning_errors()
def run_compare(args: Sequence[str]) -> int:
    """Run `lit-ctr compare`, and return its exit code."""
    parser = create_parser("compare")
    parser.add_argument(
        "--models",
        type=dict[str, Any] | list[str] | str,
        help="Models to train: names, or a mapping from a display name to a name or {class_path, init_args}.",
    )
    parser.add_argument(
        "--pretrained",
        type=list[str] | str,
        help="Saved models to evaluate, instead of --models: the baseline, followed by the candidates. "
        "With --baseline_column, all are candidates.",
    )
    add_model_class_option(parser, multiple=True)
    config, kwargs = _parse_function_arguments(parser, lit_ctr.compare, args, list_option="--pretrained")
    pretrained = config.get("pretrained")
    pretrained = [pretrained] if isinstance(pretrained, str) else pretrained
    if (pretrained is None) == (config.get("models") is None):
        raise SettingsError(
            "Exactly one of --models and --pretrained is required, but "
            f"{'neither is' if pretrained is None else 'both are'} set. Pass either --models to train, or "
            "--pretrained BASELINE CANDIDATE to evaluate."
        )
    import_model_classes(config.get("model"))
    if pretrained is None:
        kwargs["models"] = config.as_dict()["models"]
        kwargs.setdefault("output", "runs/compare")
        _import_listed_models(kwargs["models"])
        settings = EncoderSettings(kwargs["data"].data_config.get("label", EncoderSettings.label))
    elif len(pretrained) < 2 and kwargs.get("baseline_column") is None:
        raise SettingsError(
            f"--pretrained is {' '.join(pretrained)}, but requires two or more models, baseline first. To "
            "compare one model with logged scores, pass --baseline_column."
        )
    elif "seeds" in kwargs or kwargs["trainer_options"]:
        raise SettingsError(
            f"--seeds and --trainer.* cannot be used with --pretrained {pretrained}, because pretrained "
            "models are only evaluated. Omit those options, or pass --models."
        )
    else:
        kwargs["models"] = _load_pretrained_models(pretrained)
        *_, last_model = kwargs["models"].values()
        settings = last_model.require_encoder().settings

    table = lit_ctr.compare(**kwargs)
    candidates = table.filter(pl.col("model") != (kwargs.get("baseline") or table["model"][0]))
    _print_comparison(table, candidates if pretrained else None, settings.named_labels)
    if kwargs.get("output"):
        log_info(f"Saved the table to {kwargs['output']}/{TABLE_FILE}")
    return _report_gate(candidates) if "passes_gate" in table.columns else EXIT_SUCCESS


@translate_lightning_errors()
def run_backtest(args: Sequence[str]) -> None:
    """Run `lit-ctr backtest`."""
    _, kwargs = _parse_function_arguments(
        create_parser("backtest"), lit_ctr.backtest, args, builds_model=True
    )
    table = lit_ctr.backtest(**kwargs).table
    print_table(
        table.select("period", "rows", f"^(auc.*|rmse.*|(gauc|predicted_over_observed)({FROZEN_SUFFIX})?)$")
    )
    if output_directory := kwargs.get("output"):
        log_info(f"Saved the table, the plot and the last model to {output_directory}")


@translate_lightning_errors()
def run_tune(args: Sequence[str]) -> None:
    """Run `lit-ctr tune`."""
    parser = create_parser("tune")
    config, kwargs = _parse_function_arguments(parser, lit_ctr.tune, args, builds_model=True)
    serialized_config = yaml.safe_load(parser.dump(config, skip_none=False))
    kwargs["config"] = {
        name: serialized_config[name] for name in ("data", "trainer") if name in serialized_config
    }
    table = lit_ctr.tune(**kwargs).table
    print_table(
        table.filter((pl.int_range(pl.len()) < MAX_PRINTED_TRIALS) | (pl.col("options") == "defaults"))
    )
    log_info(f"Saved the selected model to {config.output}, with a config for `lit-ctr fit --config`.")


@translate_lightning_errors()
def run_shrink(args: Sequence[str]) -> None:
    """Run `lit-ctr shrink`."""
    parser = create_parser("shrink")
    add_pretrained_options(parser)
    add_model_class_option(parser)
    parser.add_argument(
        "--output", type=str, required=True, help="Directory to save the compressed model to."
    )
    parser.add_argument("--seed_everything", type=int, help="The random seed for retraining. Defaults to 0.")
    config, kwargs = _parse_function_arguments(parser, lit_ctr.shrink, args)
    check_output_directory(config.output, kwargs["trainer_options"])
    L.seed_everything(config.get("seed_everything", 0))
    model, table = lit_ctr.shrink(load_pretrained(config), **kwargs)
    rank_zero_only(print_table)(table)
    save_model(model, config.output)


def _report_gate(candidates: pl.DataFrame) -> int:
    """Log whether each row of `candidates` passes the promotion gate, and return the exit code."""
    for row in candidates.iter_rows(named=True):
        if row["passes_gate"]:
            log_info(
                f"{row['model']} passes: its AUC gain is {row['gain']:+.4f}, and no label fails on ranking, "
                "log loss or calibration."
            )
        else:
            log_info(f"{row['model']} does not pass: {row['gate_failures']}.")
    return EXIT_SUCCESS if candidates["passes_gate"].all() else EXIT_BELOW_MIN_GAIN


def _parse_function_arguments(
    parser: ArgumentParser,
    function: Callable[..., Any],
    args: Sequence[str],
    builds_model: bool = False,
    list_option: str = "",
) -> tuple[Namespace, dict[str, Any]]:
    """Add options from the signature and docstring of `function` to `parser`, and parse `args`.

    Args:
        parser: The command's parser.
        function: The function that the command wraps.
        args: The command's arguments.
        builds_model: Whether `function` takes an untrained `model` and a `seed`.
        list_option: Passed to `normalize_arguments`.

    Returns:
        The options that the user set, and the keyword arguments for `function`.
    """
    args = normalize_arguments(args, list_option)
    if builds_model:
        if model_class := preparse_model_options(args).model_class:
            require_task(model_class, "ranking", "--model")
        add_model_options(parser)
        parser.add_argument("--seed_everything", type=int, help="The random seed of each fit. Defaults to 0.")
    parser.add_function_arguments(function, skip=set(_CUSTOM_PARAMETERS), as_group=False)
    add_data_options(parser)
    parser.add_class_arguments(L.Trainer, "trainer", instantiate=False, fail_untyped=False, sub_configs=True)
    config = parser.parse_args(args, defaults=False)
    if "data" not in config:
        raise SettingsError(
            "A dataset is required, but neither --data.train nor --data.test is set. Pass one of them."
        )
    if builds_model:
        check_model_selected(config)

    instances = parser.instantiate_classes(config)
    parameter_names = inspect.signature(function).parameters.keys() - _CUSTOM_PARAMETERS
    kwargs = {name: value for name, value in config.as_dict().items() if name in parameter_names}
    kwargs |= {"data": instances.data, "trainer_options": dict(vars(instances.get("trainer", Namespace())))}
    if builds_model:
        kwargs |= {"model": instances.model, "seed": config.get("seed_everything", 0)}
    return config, kwargs


def _import_listed_models(models: str | list[str] | dict[str, Any]) -> None:
    """Import the classes that `--models` names by import path."""
    specs = [models] if isinstance(models, str) else models.values() if isinstance(models, dict) else models
    names = [spec.get("class_path") if isinstance(spec, dict) else spec for spec in specs]
    import_model_classes([name for name in names if isinstance(name, str) and "." in name])


def _load_pretrained_models(names: Sequence[str]) -> dict[str, lit_ctr.CTRModel]:
    """Load saved models, keyed by name. A repeated name gets its 1-based position as a suffix."""
    return {
        f"{name} ({index + 1})" if name in names[:index] else name: lit_ctr.CTRModel.from_pretrained(name)
        for index, name in enumerate(names)
    }


def _print_comparison(table: pl.DataFrame, candidates: pl.DataFrame | None, labels: Sequence[str]) -> None:
    """Print the overall metrics, then the gains of `candidates` or, if it is None, the AUC per scenario."""
    overall = table[[name for name in table.columns if "/" not in name]]
    print_table(overall.drop("^(cpu_seconds|.*_gain.*|passes_gate|gate_failures)$"))
    if candidates is None:
        auc_columns = [name for name in table.columns if name.startswith(("val_auc/", "test_auc/"))]
        rows = [{"": name, **dict(zip(table["model"], table[name], strict=True))} for name in auc_columns]
    else:
        rows = [
            {"model": row["model"], **group_key, "metric": column.removesuffix("gain").rstrip("_") or "auc"}
            | {f"gain{suffix}": metrics[column + suffix] for suffix in INTERVAL_SUFFIXES}
            for row in candidates.iter_rows(named=True)
            for group_key, metrics in group_metrics(row, labels)
            for column in GAIN_METRICS
            if column in metrics
        ]
    if rows:
        print()
        print_table(pl.DataFrame(rows))
