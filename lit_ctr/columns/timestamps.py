"""The `time` column: parsing it, sorting rows by it, and detecting it in a sorted dataset."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import polars as pl

from lit_ctr.columns.parsing import (
    InvalidValueError,
    NumberFormat,
    annotate_errors,
    get_column,
    is_missing_text,
    parse_numbers,
    raise_on_invalid,
    read_column,
    to_text,
)
from lit_ctr.columns.settings import EncoderSettings
from lit_ctr.columns.time_formats import (
    COMPACT,
    EPOCH,
    MIN_NUMERIC_TIMESTAMPS,
    UNIT_SECONDS,
    count_unix_units,
    fill_unambiguous_timestamps,
    get_distinct_values,
    infer_time_format,
    may_be_timestamps,
    parse_timestamps,
)
from lit_ctr.errors import DataError
from lit_ctr.sources import Chunk, Source

_UNSORTABLE_MESSAGE = (
    "is not a sortable time. Use a number or a date such as 2024-01-31 14:05:00, "
    "or pass its pattern as `time_format`"
)
_MISSING_SORT_KEY = np.iinfo(np.int64).min // 2
_MAX_NUMBER = 9.2e18
_HEAD_ROW_COUNT = 2_000


class TimestampParser(NamedTuple):
    """The `time` column and its fitted format."""

    column: str
    format: str

    def parse(self, chunk: Chunk, column: str) -> np.ndarray:
        """Parse `column` of `chunk` to float64 seconds since 1970, with NaN for a missing value."""
        with read_column(chunk, column) as values:
            return parse_timestamps(values, self.format)


def compute_sortable_times(source: Source, column: str, declared_format: str | None = None) -> np.ndarray:
    """Compute the chronological sort key of every row of `source`, with `compute_time_sort_keys`.

    Args:
        source: The dataset that contains `column`.
        column: The column of numbers or dates.
        declared_format: `EncoderSettings.declared_time_format`.

    Returns:
        Int64 sort keys of shape (rows,). Numbers that mix units or precisions sort by their timestamp.
    """
    if declared_format in UNIT_SECONDS:  # Numbers in one unit are in order, and keep every digit.
        return np.concatenate([compute_time_sort_keys(chunk, column) for chunk in source.chunks([column])])
    if not (format_name := declared_format or _infer_day_order(source, column)):
        keys, unit_counts, extremes = [], [], []
        for chunk in source.chunks([column]):
            numbers, integers = _read_numbers(chunk, column, None)
            keys.append(_compute_sort_keys(numbers, integers))
            unit_counts.append(count_unix_units(numbers))
            if not np.isnan(numbers).all():
                extremes += integers[[np.nanargmin(numbers), np.nanargmax(numbers)]].tolist()
        if not (format_name := _infer_mixed_format(np.sum(unit_counts, axis=0), extremes)):
            return np.concatenate(keys)
    return np.concatenate(
        [compute_time_sort_keys(chunk, column, format_name) for chunk in source.chunks([column])]
    )


def compute_time_sort_keys(chunk: Chunk, column: str, format_name: str | None = None) -> np.ndarray:
    """Compute sort keys that are comparable across chunks.

    Integers of any size keep their exact order. Numbers below 2³², such as Unix seconds, are
    ordered with a resolution of 1e-6.

    Args:
        chunk: The rows.
        column: The column of numbers or dates.
        format_name: Its timestamp format, or None to sort numbers by magnitude.

    Returns:
        Int64 keys of shape (rows,). Missing values sort first.
    """
    return _compute_sort_keys(*_read_numbers(chunk, column, format_name))


def _read_numbers(chunk: Chunk, column: str, format_name: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Return `column` of `chunk` as float64, with NaN for a missing value, and its exact integer parts."""
    with read_column(chunk, column) as values:
        if format_name or isinstance(values.dtype, pl.Date | pl.Datetime):
            exact = numbers = pl.Series(parse_timestamps(values, format_name or ""), nan_to_null=True)
        else:
            exact = to_text(values).str.strip_chars()
            numbers = exact.cast(pl.Float64, strict=False)
            numbers = fill_unambiguous_timestamps(numbers.set(numbers.abs() >= _MAX_NUMBER, None), exact)
            if numbers.null_count() > exact.null_count():
                numbers = numbers.fill_null(
                    parse_numbers(exact, NumberFormat(chunk.comma_may_be_decimal), True)
                )
        is_valid = (numbers.abs() < _MAX_NUMBER).fill_null(False)
        if not is_valid.all():
            raise_on_invalid(~is_valid & ~is_missing_text(to_text(values)), values, _UNSORTABLE_MESSAGE)
            numbers = numbers.set(~is_valid, None)
    integers = exact.cast(pl.Int64, strict=False).fill_null(numbers.cast(pl.Int64)).fill_null(0)
    return numbers.to_numpy(), integers.to_numpy()


def _compute_sort_keys(numbers: np.ndarray, integers: np.ndarray) -> np.ndarray:
    clipped = np.nan_to_num(numbers).clip(-(2**32), 2**32)
    keys = (clipped * 2**20).round().astype(np.int64) + (integers - integers.clip(-(2**32), 2**32))
    return np.where(np.isnan(numbers), _MISSING_SORT_KEY, keys)


def _infer_mixed_format(unit_counts: np.ndarray, extremes: list[int]) -> str | None:
    """Return `COMPACT` if `extremes` mix precisions, `EPOCH` if `unit_counts` mix units, or else None."""
    text = pl.Series(extremes, dtype=pl.Int64).cast(pl.String)
    if text.str.len_bytes().n_unique() > 1 and infer_time_format(text, is_declared=True) == COMPACT:
        return COMPACT
    *unix_counts, other_count = unit_counts
    return EPOCH if np.count_nonzero(unix_counts) > 1 and other_count <= 0.1 * unit_counts.sum() else None


def find_sorted_time_column(source: Source, settings: EncoderSettings) -> tuple[str, np.ndarray] | None:
    """Detect the timestamp column that a dataset is sorted by, ascending or descending.

    The candidate column is selected from the first `_HEAD_ROW_COUNT` rows, and is then read until a row is
    out of order.

    Args:
        source: The dataset that contains `column`.
        settings: The encoder settings. Declared columns are not candidates.

    Returns:
        The column and its sort keys of shape (rows,), or None unless exactly one column holds timestamps
        and the rows are sorted by it.
    """
    head = next(source.chunks(rows=_HEAD_ROW_COUNT), None)
    pattern = None if settings.time_unit else settings.time_format
    undeclared_columns = [column for column in source.columns if not settings.get_column_options(column)]
    candidates = [
        name for name in undeclared_columns if head and may_be_timestamps(get_column(head, name), pattern)
    ]
    if len(candidates) != 1:
        return None
    column = candidates[0]
    key_chunks, sample, directions = [], [], set()
    with suppress(DataError, InvalidValueError):
        format_name, previous_key = pattern or _infer_day_order(source, column), np.zeros(0, np.int64)
        for chunk in source.chunks([column]):
            key_chunks.append(keys := compute_time_sort_keys(chunk, column, format_name))
            valid_keys = np.r_[previous_key, keys[keys != _MISSING_SORT_KEY]]
            directions |= {
                compare for compare in (np.less, np.greater) if compare(valid_keys[1:], valid_keys[:-1]).any()
            }
            if len(directions) > 1:
                return None
            previous_key = valid_keys[-1:]
            sample.append(to_text(get_column(chunk, column).gather_every(1 + len(keys) // 100)))
        values = get_distinct_values(pl.concat(sample))
        if len(values) >= MIN_NUMERIC_TIMESTAMPS and (
            format_name or infer_time_format(values, is_declared=False)
        ):
            return column, np.concatenate(key_chunks)
    return None


def _infer_day_order(source: Source, column: str) -> str | None:
    """Infer the format of dates such as 03/04/2024, which only the entire `column` can disambiguate."""
    dates = pl.Series(dtype=pl.String)
    for chunk in source.chunks([column]):
        if (values := get_column(chunk, column)).dtype == pl.String:
            chunk_dates = values.str.extract(r"^\s*(\d\d?[/-]\d\d?[/-]\d+)").drop_nulls()
            dates = dates.append(chunk_dates).unique()
        if dates.is_empty() and values.count():
            return None
    with annotate_errors(source.name, column):
        return infer_time_format(dates, is_declared=True)
