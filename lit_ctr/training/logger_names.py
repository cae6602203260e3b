"""Flat metric and hyperparameter names for loggers that treat a name as a path.

MLflow's file store writes `val_auc` to a file and `val_auc/click` to a directory of the same name, so the two
collide. Such a logger receives `val_auc.click`. Callbacks and returned metrics keep the slash.
"""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import lightning as L
from lightning.pytorch.loggers import CometLogger, CSVLogger, TensorBoardLogger, WandbLogger

MAX_NAME_LENGTH = 200
"""MLflow allows 250 characters, including the logger's prefix."""

_LOGGERS_WITH_OPAQUE_NAMES = (CSVLogger, TensorBoardLogger, WandbLogger, CometLogger)
_PER_FIT_OPTIONS = ("lr", "embedding_lr", "embedding_l2")
"""Each fit resolves these again, from its optimizer and the size of its training set."""
_NESTED_METRIC_NAME = re.compile(r"(val|test)_\w+/")
_ESCAPED_CHARACTER = re.compile(r"[^A-Za-z0-9_ /-]")


def flatten_metric_name(name: str) -> str:
    """Replace the slashes in a per-label or per-scenario metric name with dots.

    Dots, and characters that Lightning's MLflow logger would drop, become their hexadecimal code point
    between hyphens, so that different scenarios keep different names.
    """
    if not _NESTED_METRIC_NAME.match(name):
        return name
    flat_name = _ESCAPED_CHARACTER.sub(lambda match: f"-{ord(match[0]):x}-", name).replace("/", ".")
    if len(flat_name) <= MAX_NAME_LENGTH:
        return flat_name
    digest = hashlib.sha256(flat_name.encode()).hexdigest()[:16]
    return flat_name[: MAX_NAME_LENGTH - len(digest)] + digest


def flatten_logger_names(trainer: L.Trainer) -> None:
    """Wrap the logging methods of each logger that is not known to accept nested names. Idempotent."""
    for logger in trainer.loggers:
        is_wrapped = getattr(logger.log_metrics, "func", None) is _log_flat_metrics
        if not is_wrapped and not isinstance(logger, _LOGGERS_WITH_OPAQUE_NAMES):
            vars(logger)["log_metrics"] = partial(_log_flat_metrics, logger.log_metrics)
            vars(logger)["log_hyperparams"] = partial(_log_flat_hyperparameters, logger.log_hyperparams, {})


def _log_flat_metrics(
    log: Callable[..., None], metrics: Mapping[str, float], *args: Any, **kwargs: Any
) -> None:
    log({flatten_metric_name(name): value for name, value in metrics.items()}, *args, **kwargs)


def _log_flat_hyperparameters(
    log: Callable[..., None], first_values: dict[str, Any], params: Any, *args: Any, **kwargs: Any
) -> None:
    """Log a per-field `embedding_dim` as one JSON value, because a field's name may be invalid as a key.

    MLflow raises if a run's parameter changes, so each of `_PER_FIT_OPTIONS` keeps its value in
    `first_values`.
    """
    if isinstance(params, Mapping):
        params = dict(params)
        if isinstance(params.get("embedding_dim"), Mapping):
            params["embedding_dim"] = json.dumps(params["embedding_dim"])
        for name in params.keys() & _PER_FIT_OPTIONS:
            params[name] = first_values.setdefault(name, params[name])
    log(params, *args, **kwargs)
