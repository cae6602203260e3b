"""Text representations of UUIDs and other binary values."""

from collections.abc import Collection

import polars as pl

_UUID_GROUPS = "^(.{8})(.{4})(.{4})(.{4})(.{12})$"


def format_binary[T: (pl.Series, pl.Expr)](values: T) -> T:
    """Return binary `values` as hexadecimal strings, and those of 16 bytes as canonical UUID strings.

    polars, Spark and MySQL store a UUID as 16 bytes without a type annotation.
    """
    return values.bin.encode("hex").str.replace(_UUID_GROUPS, "$1-$2-$3-$4-$5")


def convert_uuids_to_hex(frame: pl.DataFrame, uuid_columns: Collection[str]) -> pl.DataFrame:
    """Convert UUIDs, and lists of them, to hexadecimal strings without hyphens.

    Args:
        frame: Raw rows. All its binary columns are converted, because any value may be a UUID.
        uuid_columns: The columns of `frame` that contain canonical UUID strings.

    Returns:
        A new frame, or `frame` itself if it has no column to convert.
    """
    if not uuid_columns and not any(map(_contains_binary, frame.dtypes)):
        return frame
    return pl.DataFrame(
        [
            _convert_to_hex(column.alias("")).alias(column.name)  # polars parses `^a$` as a regex.
            if column.name in uuid_columns or _contains_binary(column.dtype)
            else column
            for column in frame
        ]
    )


def _contains_binary(dtype: object) -> bool:
    return type(getattr(dtype, "inner", dtype)) is pl.Binary


def _convert_to_hex(column: pl.Series) -> pl.Series:
    is_binary = _contains_binary(column.dtype)
    if not column.dtype.is_nested():
        return column.bin.encode("hex") if is_binary else column.str.replace_all("-", "")
    lists = column.arr.to_list() if isinstance(column.dtype, pl.Array) else column
    item = pl.element()
    return lists.list.eval(item.bin.encode("hex") if is_binary else item.str.replace_all("-", ""))
