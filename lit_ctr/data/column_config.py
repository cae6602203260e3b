"""The resolved column settings of a fit, as `CTRDataModule` arguments that reproduce its features."""

import json
from dataclasses import asdict
from typing import Any

import lightning as L
import yaml
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger

from lit_ctr.columns import EncoderSettings, FeatureSpec
from lit_ctr.columns.ages import AgeFeature
from lit_ctr.columns.feature_spec import NON_FEATURE_ROLES
from lit_ctr.columns.lists import WeightedListFeature
from lit_ctr.utils.files import atomic_write

COLUMN_CONFIG_FILE = "columns.yaml"
_HEADER = """\
# The column settings of a fit. Pass this file as --config, or its `data` as arguments of CTRDataModule.
# Only `features` are inputs. A column with a declared type is not checked for target leakage, so remove each
# column whose value is unknown at the time of the impression.
"""
_OMITTED_OPTIONS = ("ignore", "tables", "monotone_constraints")
"""`features` supersedes `ignore`, `tables` takes rows, and `monotone_constraints` is a model option."""


def build_column_config(feature_spec: FeatureSpec) -> dict[str, Any]:
    """Return the non-default settings of `feature_spec`, with an allow-list and every inferred type declared.

    A type that has no option, such as a timestamp, is inferred again.
    """
    settings, defaults = asdict(feature_spec.settings), asdict(EncoderSettings())
    config = {"label": settings["label"], "time": settings["time"] or False}
    config["features"] = feature_spec.input_columns
    for column in feature_spec.input_columns:
        options = [
            None if isinstance(feature, AgeFeature) else feature.option
            for feature in feature_spec.features
            if feature.column == column and not isinstance(feature, WeightedListFeature)
        ]
        for option in filter(None, options) if all(option in settings for option in options) else ():
            declared = settings[option]
            if column not in declared:
                settings[option] = (
                    declared | {column: None} if isinstance(declared, dict) else (*declared, column)
                )
    for option, value in settings.items():
        if option not in (*config, *_OMITTED_OPTIONS) and value != defaults[option]:
            config[option] = value
    return json.loads(json.dumps(config))


def format_column_config(feature_spec: FeatureSpec) -> str:
    """Return `build_column_config` as a YAML config, with a comment for each column that is not an input."""
    config = yaml.safe_dump({"data": build_column_config(feature_spec)}, allow_unicode=True, sort_keys=False)
    comments = [
        f"# Not an input: {column!r} ({reason})\n"
        for column, reason in feature_spec.unused_columns.items()
        if reason not in NON_FEATURE_ROLES
    ]
    return "".join([_HEADER, config, *comments])


def write_column_config(feature_spec: FeatureSpec, trainer: L.Trainer) -> str | None:
    """Write `format_column_config` to the MLflow run or the run directory, if any. Return its location."""
    if isinstance(logger := trainer.logger, MLFlowLogger):
        logger.experiment.log_text(logger.run_id, format_column_config(feature_spec), COLUMN_CONFIG_FILE)
        return f"runs:/{logger.run_id}/{COLUMN_CONFIG_FILE}"
    if not (run_directory := get_run_directory(trainer)):
        return None
    with atomic_write(path := f"{run_directory}/{COLUMN_CONFIG_FILE}") as temporary_path:
        temporary_path.write_text(format_column_config(feature_spec), encoding="utf-8")
    return path


def get_run_directory(trainer: L.Trainer) -> str | None:
    """Return the log directory of this run, or None if the logger's directory is shared between runs."""
    return trainer.logger.log_dir if isinstance(trainer.logger, CSVLogger | TensorBoardLogger) else None
