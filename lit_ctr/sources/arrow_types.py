"""Conversion of Arrow arrays to polars, including the Arrow types that polars does not support."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import polars as pl

from lit_ctr.sources.uuids import format_binary


def find_arrow_columns(fields: Iterable[Any], predicate: Callable[[Any], bool]) -> list[str]:
    """Return the names of the columns, after flattening structs, whose Arrow type satisfies `predicate`."""
    import pyarrow as pa

    names = []
    for field in fields:
        if pa.types.is_struct(field.type):
            names += [f"{field.name}.{leaf}" for leaf in find_arrow_columns(field.type, predicate)]
        elif predicate(field.type):
            names.append(field.name)
    return names


def is_dictionary_type(arrow_type: Any) -> bool:
    """Return whether `arrow_type` is dictionary-encoded."""
    import pyarrow as pa

    return pa.types.is_dictionary(arrow_type)


def is_uuid_type(arrow_type: Any) -> bool:
    """Return whether `arrow_type` is the UUID extension type, or a list of it."""
    import pyarrow as pa

    is_list = isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return isinstance(arrow_type.value_type if is_list else arrow_type, pa.UuidType)


def convert_arrow_field(field: Any) -> tuple[str, pl.DataType | None]:
    """Return the name of `field`, which is blank for a pandas index, and its dtype if it is a struct."""
    import pyarrow as pa

    dtype = convert_arrow_array(pa.nulls(0, field.type)).dtype if pa.types.is_struct(field.type) else None
    return "" if field.name.startswith("__index_level_") else field.name, dtype


def convert_arrow_array(array: Any) -> pl.Series:
    """Convert an Arrow `array` to a polars column, with UUIDs as canonical strings."""
    if (supported_type := _get_supported_type(array.type)) == array.type:
        return pl.Series(array)
    column = pl.Series(array.cast(supported_type))
    formatter = _build_uuid_formatter(pl.first(), array.type)
    return column if formatter is None else column.to_frame().select(formatter).to_series()


def _build_uuid_formatter(column: pl.Expr, arrow_type: Any) -> pl.Expr | None:
    """Return `column` with its UUIDs as canonical strings, or None if `arrow_type` contains no UUID."""
    import pyarrow as pa

    match arrow_type:
        case pa.UuidType():
            return format_binary(column)
        case pa.StructType():
            fields = [_build_uuid_formatter(pl.field(field.name), field.type) for field in arrow_type]
            formatted_fields = [field for field in fields if field is not None]
            return column.struct.with_fields(formatted_fields) if formatted_fields else None
        case pa.ListType() | pa.LargeListType() | pa.FixedSizeListType() if not pa.types.is_map(arrow_type):
            items = _build_uuid_formatter(pl.element(), arrow_type.value_type)
            return None if items is None else column.list.eval(items)
    return None


@cache
def _is_iana_zone(zone: str) -> bool:
    with suppress(pl.exceptions.PolarsError):
        return pl.Series([0], dtype=pl.Datetime("us", zone)).dtype == pl.Datetime("us", zone)
    return False


def _get_supported_type(arrow_type: Any) -> Any:
    """Return the Arrow type to which `arrow_type` must be cast before polars can import it.

    polars has no 256-bit decimals. Those with a scale of 0 may be ids, so they are cast to strings.
    It supports only IANA time zones. An Arrow timestamp is a UTC instant in any zone, so replacing +05:30,
    GMT+8 or PST with UTC changes no value.
    """
    import pyarrow as pa

    match arrow_type:
        case pa.Decimal256Type():
            return pa.float64() if arrow_type.scale else pa.string()
        case pa.TimestampType(tz=str(zone)) if not _is_iana_zone(zone):
            return pa.timestamp(arrow_type.unit, "UTC")
        case pa.BaseExtensionType():
            return _get_supported_type(arrow_type.storage_type)
        case pa.DictionaryType():
            value_type = _get_supported_type(arrow_type.value_type)
            return arrow_type if value_type == arrow_type.value_type else value_type
        case pa.MapType():
            item_field = arrow_type.item_field.with_type(_get_supported_type(arrow_type.item_type))
            return pa.map_(arrow_type.key_field, item_field)
        case pa.StructType():
            return pa.struct(field.with_type(_get_supported_type(field.type)) for field in arrow_type)
        case pa.ListType() | pa.LargeListType() | pa.FixedSizeListType():
            item_type = _get_supported_type(arrow_type.value_type)
            return arrow_type if item_type == arrow_type.value_type else pa.large_list(item_type)
    return arrow_type
