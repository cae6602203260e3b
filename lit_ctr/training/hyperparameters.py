"""A model's constructor options: validation, inferred defaults, and compatibility with saved weights."""

import inspect
import json
import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal

from lit_ctr.errors import SettingsError
from lit_ctr.nn import default_sizes
from lit_ctr.nn.checks import check_choice, check_counts, check_non_negative
from lit_ctr.nn.constrained_columns import check_constraints_unchanged, check_monotone_constraints
from lit_ctr.nn.pooling import PoolingName
from lit_ctr.utils.checks import check_integer

if TYPE_CHECKING:
    from lit_ctr.training.base_model import BaseModel
    from lit_ctr.training.module import CTRModel

OptimizerName = Literal["rowwise", "dense"]

EXECUTION_OPTIONS = ("shard_tables", "compile_step", "cuda_graph")
"""The options that change how a step runs, but not what it computes."""
TRAINING_OPTIONS = (
    *("lr", "embedding_lr", "lr_patience", "patience", "min_gain", "optimizer", "averaging", "calibrate"),
    *("dropout", "embedding_dropout", "embedding_l2", "weight_decay", "validate_every", "id_dropout"),
    *("muon_lr_factor", "temperature", *EXECUTION_OPTIONS),
)
"""The options that only affect training. All others define the architecture."""


def validate_options(options: Mapping[str, Any]) -> None:
    """Raise a `SettingsError` if an option of `CTRModel` has an invalid type or value."""
    check_choice("optimizer", options["optimizer"], OptimizerName)
    if options["pooling"] is not None:
        check_choice("pooling", options["pooling"], PoolingName)
    counts = {name: options[name] for name in ("patience", "lr_patience", "validate_every")}
    optional = ("lr", "muon_lr_factor", "embedding_lr", "embedding_l2", "min_gain", *counts)
    for name in ("weight_decay", "averaging", *(name for name in optional if options[name] is not None)):
        check_non_negative(name, options[name])
    check_counts(**counts)
    check_monotone_constraints(options["monotone_constraints"])
    if options["ensemble_size"] is not None:
        check_integer("ensemble_size", options["ensemble_size"], 1)
    if not (isinstance(id_dropout := options["id_dropout"], Real) and 0 <= float(id_dropout) < 1):
        raise SettingsError(f"id_dropout must be at least 0 and less than 1, not {id_dropout!r}.")
    init, dim = options["embedding_init"], options["embedding_dim"]
    if init != "xavier" and not (isinstance(init, Real) and 0 <= float(init) < math.inf):
        raise SettingsError(f"embedding_init must be 'xavier' or a standard deviation, not {init!r}.")
    field_dims = dim.values() if isinstance(dim, dict) else [dim]
    if dim is not None and not all(isinstance(field_dim, Integral) for field_dim in field_dims):
        raise SettingsError(f"embedding_dim must be an integer, or a dict of integers by field, not {dim!r}.")


def apply_inferred_options(model: BaseModel, values: Mapping[str, Any]) -> bool:
    """Set the options in `model.automatic` that the user has not set, and return whether any changed."""
    previous = {name: model.hparams[name] for name in model.automatic}
    model.inferred_options = {
        name: values.get(name) for name in previous if previous[name] == model.inferred_options.get(name)
    }
    model.hparams.update(model.inferred_options)
    return previous | model.inferred_options != previous


def resolve_options(model: CTRModel) -> dict[str, Any]:
    """Return the option values that are in effect, with each default of `None` resolved.

    `None` remains where it disables a feature, as in `lr_patience`. The defaults of `embedding_lr` and
    `embedding_l2` are omitted until the built-in optimizer has resolved them.
    """
    options = dict(model.hparams)
    defaults = default_sizes.apply_defaults(options)
    options |= {name: defaults[name] for name in ("lr", *model.automatic)}
    options |= {name: options[name] or 0.0 for name in ("min_gain", "muon_lr_factor")}
    for name in ("embedding_lr", "embedding_l2"):
        if options[name] is None:
            del options[name]
    return options | model.optimizer_options


def check_options_unchanged(
    saved: Mapping[str, Any], requested: Mapping[str, Any], resuming: bool = False, prefix: str = ""
) -> None:
    """Raise if `requested` is incompatible with `saved`, even in options without a shape, like `heads`.

    Args:
        saved: The options that the weights were trained with.
        requested: The options to compare with them.
        resuming: Whether the optimizer state is restored too. Then only `EXECUTION_OPTIONS` may change.
        prefix: Precedes the option's name in the error, as in `--model.`.
    """
    if resuming:
        mutable = list(EXECUTION_OPTIONS)
        source, remedy = "the resumed run had", "To change it, load the model and fit it without `ckpt_path`."
    else:
        mutable = [option for option in TRAINING_OPTIONS if option in saved]
        source, remedy = (
            "the saved model has",
            f"After training, only these may change: {', '.join(mutable)}.",
        )
    for name, value in requested.items():
        if name == "monotone_constraints":
            check_constraints_unchanged(saved.get(name), value, prefix)
        elif name not in mutable and value != saved.get(name, value):
            raise SettingsError(f"{prefix}{name} is {value!r}, but {source} {saved[name]!r}. {remedy}")


def construct_model[M: BaseModel](
    model_class: type[M], saved: dict[str, Any], overrides: dict[str, Any]
) -> M:
    """Instantiate `model_class` with the `saved` options and their `overrides`.

    A constructor without `**kwargs` sets its parents' options itself, and does not receive them.
    """
    signature = inspect.getfullargspec(model_class.__init__)
    accepted = saved.keys() if signature.varkw else saved.keys() & {*signature.args, *signature.kwonlyargs}
    model = model_class(**{name: saved[name] for name in accepted} | overrides)
    if signature.varkw is None:
        apply_inferred_options(model, saved)
    return model


def drop_private_keys(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    """Remove the keys that Lightning adds to the hyperparameters, such as `_class_path`."""
    return {name: value for name, value in hyperparameters.items() if not name.startswith("_")}


def to_json_value(value: Any) -> Any:
    """Convert tuples to lists and NumPy values to built-in types, as `weights_only` loading requires."""
    return json.loads(json.dumps(value, default=lambda number: number.tolist()))
