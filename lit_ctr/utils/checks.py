"""Validation of arguments that several layers share."""

import reprlib
from numbers import Integral

from lit_ctr.errors import SettingsError


def check_integer(name: str, value: object, minimum: int) -> None:
    """Raise `SettingsError` unless `value`, the argument `name`, is an int64 of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) < 2**63:
        raise SettingsError(f"`{name}` must be an integer of at least {minimum}, not {reprlib.repr(value)}.")
