"""Validation of constructor arguments."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, get_args

from lit_ctr.errors import SettingsError


def check_choice(name: str, value: str, choices: Any) -> None:
    """Raise `SettingsError` unless `value`, the argument `name`, belongs to the `Literal` type `choices`."""
    if value not in get_args(choices):
        raise SettingsError(
            f"{name} must be one of {', '.join(map(repr, get_args(choices)))}, not {value!r}."
        )


def check_counts(**counts: int | None) -> None:
    """Raise `SettingsError` if a keyword argument is less than 1. None, for a default, is accepted."""
    for name, count in counts.items():
        if count is not None and count < 1:
            raise SettingsError(f"{name} must be at least 1, not {count!r}.")


def check_non_negative(name: str, value: Any) -> None:
    """Raise `SettingsError` unless `value`, the argument `name`, is a finite non-negative number."""
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise SettingsError(f"{name} must be a finite non-negative number, not {value!r}.")


def check_layer_sizes(**sizes_by_name: Sequence[int]) -> None:
    """Raise `SettingsError` if a keyword argument is empty or contains a layer size less than 1."""
    for name, layer_sizes in sizes_by_name.items():
        if min(layer_sizes, default=0) < 1:
            raise SettingsError(
                f"{name} must be a non-empty list of positive integers, not {list(layer_sizes)}."
            )
