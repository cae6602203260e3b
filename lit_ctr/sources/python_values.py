"""Lossless conversion of Python, numpy, pandas and torch values to polars columns."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from itertools import accumulate, chain
from types import NoneType
from typing import Any

import numpy as np
import polars as pl

from lit_ctr.errors import DataError
from lit_ctr.sources.source import MAX_COLUMN_COUNT, format_value

MAX_EXACT_FLOAT_INTEGER = 2**53
LIST_TYPES = {list, tuple}
POLARS_DTYPES = {
    str: pl.String,
    bool: pl.Boolean,
    float: pl.Float64,
    bytes: pl.Binary,
    date: pl.Date,
    time: pl.Time,
}
BUILTIN_TYPES = {*POLARS_DTYPES, *LIST_TYPES, int, datetime, timedelta}


def is_spark_vector(field_names: Iterable[Any]) -> bool:
    """Return whether `field_names` are those of a Spark ML vector."""
    return {"type", "values"} <= set(field_names) <= {"type", "size", "indices", "values"}


def parse_spark_vector(vector: Mapping[str, Any], table_name: str) -> Any:
    """Return the elements of a dense or sparse Spark ML vector.

    Args:
        vector: The fields of the vector. Its `type` is 0 if it is sparse.
        table_name: The file or table in error messages.

    Raises:
        DataError: `vector` is sparse, and is malformed or has more than `MAX_COLUMN_COUNT` elements.
    """
    if vector["type"] != 0:
        return vector["values"]
    with suppress(KeyError, IndexError, TypeError, ValueError):
        if vector["size"] <= MAX_COLUMN_COUNT:
            elements = np.zeros(int(vector["size"]))
            elements[np.array(vector["indices"], int)] = vector["values"]
            return elements
    raise DataError(
        f"{table_name}: {format_value(vector)} is not a sparse vector of up to {MAX_COLUMN_COUNT:,} "
        "elements. Check its `size`, `indices` and `values`."
    )


def build_frame(columns: Mapping[str, Any], table_name: str) -> pl.DataFrame:
    """Convert `columns`, the values by column name, to a frame. See `build_column`."""
    if all(len(values) == 1 and _is_primitive(values[0]) for values in columns.values()):
        # For a single-row request, this is several times faster than one call per column.
        with suppress(UnicodeError):
            return pl.from_dicts([{name: values[0] for name, values in columns.items()}])
    return pl.DataFrame([build_column(values, name, table_name) for name, values in columns.items()])


def _is_primitive(value: Any) -> bool:
    return type(value) in (str, float, bool, NoneType) or (type(value) is int and abs(value) < 2**63)


def build_column(values: Any, name: str, table_name: str) -> pl.Series:
    """Convert `values` to a polars column without loss of precision.

    Args:
        values: A list of arbitrary values, or a polars column.
        name: The name of the column.
        table_name: The file or table in error messages.

    Returns:
        A column of the dtype that represents all `values` exactly, or a String column if there is none.

    Raises:
        DataError: `values` mixes lists and scalars, or contains invalid Unicode.
    """
    if type(values) is pl.Series:
        return values.alias(name)
    value_types = set(map(type, values)) - {NoneType}
    if not value_types <= BUILTIN_TYPES:
        values = list(map(_convert_to_builtin, values))
        value_types = set(map(type, values)) - {NoneType}
    if value_types & LIST_TYPES:
        return _build_list_column(values, name, table_name)
    # An integer over 64 bits is converted to a string below, where invalid Unicode is rejected.
    with suppress(TypeError, OverflowError, UnicodeError):
        if len(value_types) == 1 and value_types <= POLARS_DTYPES.keys():
            return pl.Series(name, values, POLARS_DTYPES[value_types.pop()])
        if value_types and value_types <= {int, bool}:
            return pl.Series(name, values, pl.Int64)
    if float in value_types and value_types <= {int, float, bool}:
        if all(abs(value) <= MAX_EXACT_FLOAT_INTEGER for value in values if type(value) is int):
            return pl.Series(name, [None if value is None else float(value) for value in values], pl.Float64)
    elif value_types == {timedelta} or (
        value_types == {datetime} and len({value.tzinfo for value in values if value}) == 1
    ):
        return pl.Series(name, values)
    try:
        return pl.Series(name, list(map(_convert_to_string, values)), pl.String)
    except UnicodeEncodeError as error:  # A lone surrogate, which results from truncating UTF-16 text.
        raise DataError(
            f"{table_name}, column {name!r}: {format_value(error.object)} is not valid Unicode. "
            "Remove its unpaired surrogate."
        ) from None


def _build_list_column(values: Sequence[Any], name: str, table_name: str) -> pl.Series:
    import pyarrow as pa

    if scalars := [value for value in values if type(value) not in LIST_TYPES and _convert_to_string(value)]:
        raise DataError(
            f"{table_name}, column {name!r} contains lists, but also the scalar {format_value(scalars[0])}. "
            "Wrap it in a list."
        )
    lists = [value if type(value) in LIST_TYPES else () for value in values]
    items = build_column(list(chain.from_iterable(lists)), name, table_name).to_arrow()
    offsets = pa.array(accumulate(map(len, lists), initial=0), pa.int64())
    is_null = pa.array([type(value) not in LIST_TYPES for value in values])
    return pl.Series(name, pa.LargeListArray.from_arrays(offsets, items, mask=is_null))


def _convert_to_builtin(value: Any) -> Any:
    """Convert a numpy or pandas scalar, an array or a tensor to built-in types."""
    if type(value) is np.ndarray:
        return value.tolist()
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, np.generic):
        return (value.astype("datetime64[us]") if isinstance(value, np.datetime64) else value).item()
    if hasattr(value, "tolist"):  # A torch tensor on any device, recognized without importing torch.
        return value.tolist()
    return value.to_pydatetime() if hasattr(value, "to_pydatetime") else value


def _convert_to_string(value: Any) -> str | None:
    """Return `value` as it would be written in a CSV file, or None if it is None or NaN."""
    if value is None or value != value:
        return None
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
