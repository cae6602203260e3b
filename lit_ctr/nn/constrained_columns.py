"""Validation of `monotone_constraints`, and its resolution against an encoder."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from lit_ctr.columns.ages import AgeFeature
from lit_ctr.columns.numeric import NumericFeature, QuantileGrid
from lit_ctr.encoder import Encoder
from lit_ctr.errors import SettingsError
from lit_ctr.sources.source import format_names, normalize_column_name

_ID_ROLES = ("scenario", "categorical", "hashed", "lists", "shared", "vectors", "text", "time")


class ConstrainedColumn(NamedTuple):
    """A number or a feature table's timestamp, in which every prediction is monotone."""

    name: str
    direction: int
    """1 for non-decreasing predictions, and -1 for non-increasing ones."""
    rank_direction: int
    """The direction in the encoded rank. It is reversed for a timestamp, which is encoded as its age."""
    id_column: int
    """The index of its bucket in `batch["ids"]`."""
    dense_column: int
    """The index of its rank in `batch["dense"]`."""
    quantiles: QuantileGrid


def check_monotone_constraints(constraints: Any) -> None:
    """Raise `SettingsError` unless `constraints` is None, or maps distinct column names to -1, 0 or 1."""
    if constraints is None:
        return
    if not (isinstance(constraints, dict) and all(isinstance(column, str) for column in constraints)):
        raise SettingsError(
            "monotone_constraints must be a dict from column name to direction, such as {'price': -1}, not "
            f"{constraints!r}."
        )
    names_by_key: dict[str, str] = {}
    for column, direction in constraints.items():
        if isinstance(direction, bool) or not isinstance(direction, Real) or direction not in (-1, 0, 1):
            raise SettingsError(
                f"monotone_constraints[{column!r}] must be 1 (non-decreasing), -1 (non-increasing) or 0 "
                f"(unconstrained), not {direction!r}."
            )
        if (first_name := names_by_key.setdefault(normalize_column_name(column), column)) != column:
            raise SettingsError(
                f"monotone_constraints has the keys {first_name!r} and {column!r}, which name the same "
                "column. Remove one of them."
            )


def check_constraints_unchanged(saved: Mapping[str, int] | None, requested: Any, prefix: str = "") -> None:
    """Raise `SettingsError` if the `requested` constraints differ from those that the weights are built for.

    Args:
        saved: The constraints of the weights.
        requested: The value of the option.
        prefix: Precedes the option's name in the error, as in `--model.`.
    """
    check_monotone_constraints(requested)
    if _normalize_constraints(saved) != _normalize_constraints(requested):
        raise SettingsError(
            f"{prefix}monotone_constraints is {requested!r}, but the saved model has {saved!r}. The "
            "constraints are part of the architecture: keep them, or train a new model."
        )


def _normalize_constraints(constraints: Mapping[str, int] | None) -> dict[str, int]:
    items = (constraints or {}).items()
    return {normalize_column_name(column): direction for column, direction in items if direction}


def resolve_constrained_columns(
    constraints: Mapping[str, int], encoder: Encoder
) -> tuple[ConstrainedColumn, ...]:
    """Locate the inputs of each constrained column in a batch.

    Args:
        constraints: The direction, 1 or -1, by column name.
        encoder: The encoder of the model.

    Returns:
        The columns in schema order, so that the layout of the weights is independent of the key order.

    Raises:
        SettingsError: If a column is not an input, or affects a batch other than by its bucket and rank.
    """
    spec, columns = encoder.feature_spec, []
    for name, direction in constraints.items():
        feature = _require_numeric_feature(name, encoder)
        id_column, dense_column = spec.index_columns[feature.name][0], spec.value_columns[feature.name][0]
        directions = int(direction), int(-direction if isinstance(feature, AgeFeature) else direction)
        columns.append(
            ConstrainedColumn(feature.column, *directions, id_column, dense_column, feature.quantiles)
        )
    return tuple(sorted(columns, key=lambda column: column.dense_column))


def _require_numeric_feature(name: str, encoder: Encoder) -> NumericFeature | AgeFeature:
    """Return the only feature of the column `name`, or raise `SettingsError`."""
    spec, key = encoder.feature_spec, normalize_column_name(name)
    features = [feature for feature in spec.features if normalize_column_name(feature.column) == key]
    prefix = f"monotone_constraints names the column {name!r}, which"
    if not features:
        reasons = {normalize_column_name(column): reason for column, reason in spec.unused_columns.items()}
        raise SettingsError(
            f"{prefix} is not an input ({reasons.get(key, 'no such column')}). "
            f"The inputs are {format_names(spec.input_columns)}."
        )
    column, settings = features[0].column, spec.settings
    roles = [role for role in _ID_ROLES if role in settings.get_column_options(column)]
    roles += ["history"] * (column in settings.id_columns)
    roles += ["tables"] * (column in encoder.preprocessor.feature_tables.key_columns)
    if roles:
        raise SettingsError(
            f"{prefix} is used in `{roles[0]}`, so it is not only a numeric input. Remove it from "
            f"`{roles[0]}` or from monotone_constraints."
        )
    feature = features[0]
    if len(features) == 1 and isinstance(feature, AgeFeature) and feature.allows_future:
        return feature
    if len(features) > 1 or type(feature) is not NumericFeature:
        kinds = " and ".join(other.kind for other in features)
        raise SettingsError(
            f"{prefix} is encoded as {kinds}, and not as numeric quantiles. If it holds numbers, pass the "
            f"CTRDataModule itself to the Trainer, or list {column!r} in its `numeric` option."
        )
    return feature
