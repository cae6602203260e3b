"""Conversion of raw values, typed or text, to text, tokens, numbers and lists."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal

import numpy as np
import polars as pl

from lit_ctr.errors import DataError
from lit_ctr.sources import Chunk
from lit_ctr.sources.python_values import parse_spark_vector
from lit_ctr.sources.uuids import format_binary

_ZERO_DATE = r"(?:0000[-/]00[-/]00|00[./]00[./]0000)(?:[T ]00:00[0:.]*)?"
_FORMULA_ERROR = r"#(?:div/0!|value!|ref!|num!|null!|name\?)"
_DASHES = r"-{1,3}|[\u2013\u2014]"
_MISSING = rf"(?i)^\s*(?:na|#?n/a|<na>|nan|nat|null|none|\\n|\?|{_DASHES}|{_ZERO_DATE}|{_FORMULA_ERROR})?\s*$"
"""Matches a missing value in a column of numbers or dates."""

NUMBER_AFFIX = r"^\s+|\p{Sc}\s*|[\s\p{Sc}%]+$"
"""Matches whitespace, currency symbols and percent signs around a number."""
BOUND_PREFIX = r"^\s*(?:[<>]=?|[≤≥])\s*"
"""Matches the prefix of a censored number, as in `> 90%`."""
PARENTHESIZED_NUMBER = r"^\s*\(([\s\p{Sc}]*\d[^()]*)\)\s*$"
"""Matches a negative number in accounting notation, as in `($12.50)`."""
GROUPED_BY_COMMAS = r"^-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?$"
GROUPED_BY_POINTS = r"^-?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?$"
SPACE_SEPARATOR = r"[\p{Zs}'’]"
"""Matches the thousands separator of French, Nordic and Swiss locales."""
GROUPED_BY_SPACES = rf"^-?[1-9]\d{{0,2}}(?:{SPACE_SEPARATOR}\d{{3}})+(?:[.,]\d+)?$"

FULL_WIDTH_TO_ASCII = {chr(ord(character) + 0xFEE0): character for character in "0123456789.,-"}
"""Maps the full-width digits and punctuation of East Asian input methods to ASCII."""

MAX_FLOAT32 = float(np.finfo(np.float32).max)
ITEM_STRIP_CHARACTERS = " \t\r\n'\""
_QUOTED_ITEM = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_QUOTED_LIST = rf"^\s*\[\s*(?:{_QUOTED_ITEM}[\s,]*)+\]\s*$"
"""Matches a list of strings in JSON, Python or numpy syntax."""
_BRACED_ITEM = rf"""(?:{_QUOTED_ITEM}|[^\s,{{}}"'][^,{{}}"]*)"""
_BRACED_LIST = rf"^\s*\{{(?:{_BRACED_ITEM}(?:,\s*{_BRACED_ITEM})*)?\}}\s*$"
"""Matches a Postgres array, but not a JSON object."""
_SPARSE_VECTOR = r"^\s*\(\d+, ?\[[\d, ]*\], ?\[[^\]]*\]\)\s*$"
BRACKETED_LIST = rf"(?s)^\[.*\]$|{_BRACED_LIST}|{_SPARSE_VECTOR}"
_ARRAY_REPR = r"(?s)^\s*(?:\w+\.)*(?:array|Array|tensor)\((\[[^\[\]]*\])(?:,\s*\w+=.*)?\)\s*$"
"""Matches the `repr` of a one-dimensional array or tensor, and captures its list."""

_LEADING_ITEMS = rf"\[[\s\[]*(?:(?:[-+]?[\d.]+(?:[eE][-+]?\d+)?|{_QUOTED_ITEM})[\s,]+)+"
_TRUNCATED_ARRAY = (
    rf"(?s)^\s*(?:[\w.]+\()?{_LEADING_ITEMS}[-+\d.eE]*(?:\.\.\.|…)(?:.*[\])])?\s*$"
    r"|\n\s*\.\..*Length: \d+, dtype: \w+\s*$"
)
"""Matches an array that numpy, torch, pandas or polars printed with an ellipsis."""

_match_dotted_id = re.compile(r"^\d+\.\d{9,}$").fullmatch
"""Matches two integers joined by a point, with more digits than a float can represent."""

UUID_PATTERNS: dict[Literal["lower", "upper"], str] = {
    "lower": r"^[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}$",
    "upper": r"^[0-9A-F]{8}(?:-[0-9A-F]{4}){3}-[0-9A-F]{12}$",
}
_match_uuid = re.compile(
    r"\s*\{?([0-9a-f]{8})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{12})\}?\s*", re.IGNORECASE
).fullmatch

MISSING_TOKENS = ["", "nan", "NaN", "NAN"]
_CANONICAL_TOKENS: dict[str | None, str | None] = {
    **dict.fromkeys(MISSING_TOKENS),
    **dict.fromkeys(["true", "True", "TRUE"], "1"),
    **dict.fromkeys(["false", "False", "FALSE"], "0"),
}
# An exponent needs a point or a sign, since "12345e67" is a hexadecimal id.
_FLOAT = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+(?:[eE][+-]?[0-9]{1,3})?|[eE][+-][0-9]{1,3})")
# Excludes "10:00-11:00", which is a time range and not a UTC offset, and nanoseconds, which `datetime` drops.
_TIMESTAMP = re.compile(
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?!-)(?::\d\d(?:\.\d{1,6}0*)?)?(?:Z|[+-]\d\d(?::?\d\d)?)?"
)
_INEXACT_ID_MESSAGE = (
    "is a float too large to represent an id exactly. Store the column as integers or text, "
    "or add it to `numeric` if it is a quantity"
)

SMALL_BATCH_SIZE = 1024
"""The maximum value count for which a Python loop is faster than the polars thread pool."""

_CANONICAL_TEXT = (
    r"^(?:[A-Za-z_]*[0-9][0-9A-Za-z_]*|-[0-9]+|[A-Za-z][ -~]{4,}[!-~]|[0-9a-f]{8}-[0-9a-f-]{27})$"
)
"""Matches text that `normalize_token` returns unchanged, such as an alphanumeric id."""
_match_canonical_text = re.compile(_CANONICAL_TEXT).fullmatch
_NULL_TEXT = pl.Series([None], dtype=pl.String)


@dataclass(frozen=True)
class NumberFormat:
    """The number format of a column. It is fitted, so that a value parses identically from any source."""

    decimal_comma: bool | None = None
    """Whether a comma is the decimal separator. If None, "1,5" parses as 1.5 and "1,234" as 1234.

    It is None if the training values had no commas.
    """
    thousands_point: bool = False
    """Whether a point is the thousands separator, so that "5.072" parses as 5072."""
    trailing_zeros: bool = False
    """Whether trailing zeros are significant, as in the version numbers 1.1 and 1.10."""
    dotted_ids: bool = False
    """Whether an id such as 1041276786.1703712222 is kept as text instead of parsed as a float."""
    bounds: bool = False
    """Whether `BOUND_PREFIX` is stripped, so that "> 90" parses as 90."""
    signs: bool = False
    """Whether `normalize_signs` applies."""
    uuid_case: Literal["lower", "upper"] | None = None
    """The case of a column of UUIDs. A UUID in the other case, in braces or without hyphens is converted."""


class InvalidValueError(Exception):
    """The error for an invalid value. `annotate_errors` adds the source and column names to it.

    Args:
        value: The invalid value.
        reason: The text that follows `value` in the error message.
        row: The row index of the value within its chunk, if known.
    """

    def __init__(self, value: object, reason: str, row: int | None = None) -> None:
        value_text = repr(value)
        super().__init__(f"{value_text if len(value_text) <= 80 else value_text[:77] + '...'} {reason}")
        self.row = row

    def to_data_error(self, origin: Chunk | str, column: str) -> DataError:
        """Return a `DataError` that names `column` and its location in `origin`, a chunk or a source name."""
        if not isinstance(origin, str):
            origin = origin.name if self.row is None else origin.format_location(self.row)
        return DataError(f"{origin}, column {column!r}: {self}.")


def get_column(chunk: Chunk, column: str) -> pl.Series:
    """Return the values of `column`, unnamed if polars would interpret the name as a pattern, like ^a.*$."""
    values = chunk.frame.get_column(column)
    return values.alias("") if column[:1] in "^*" else values


def add_null_columns(chunk: Chunk, columns: Iterable[str]) -> Chunk:
    """Return `chunk` with an all-null string column for each name in `columns`."""
    null_columns = [_NULL_TEXT.alias(column).new_from_index(0, len(chunk.frame)) for column in columns]
    return replace(chunk, frame=chunk.frame.hstack(null_columns)) if null_columns else chunk


@contextmanager
def annotate_errors(origin: Chunk | str, column: str) -> Iterator[None]:
    """Convert an `InvalidValueError` to a `DataError` that names `origin` and `column`."""
    try:
        yield
    except InvalidValueError as error:
        raise error.to_data_error(origin, column) from None


@contextmanager
def read_column(chunk: Chunk, column: str) -> Iterator[pl.Series]:
    """Yield the values of `column`, and add the location to any `InvalidValueError` of the block."""
    with annotate_errors(chunk, column):
        yield get_column(chunk, column)


def raise_on_invalid(is_invalid: pl.Series | np.ndarray, values: pl.Series, reason: str) -> None:
    """Raise `InvalidValueError` with `reason` for the first of `values` where `is_invalid` is true."""
    if is_invalid.any():
        mask = is_invalid if isinstance(is_invalid, np.ndarray) else is_invalid.fill_null(False).to_numpy()
        row = int(np.argmax(mask))
        value = values.slice(row, 1).to_list()[0]
        raise InvalidValueError("" if value is None else value, reason, row)


def to_text(values: pl.Series) -> pl.Series:
    """Convert scalar `values` to their string representation in a CSV file."""
    dtype = values.dtype
    if isinstance(dtype, pl.String):
        return values
    if dtype.is_nested() or dtype.is_object():
        raise_on_invalid(
            values.is_not_null(), values, "is not a scalar. Flatten the column, or add it to `ignore`"
        )
        return pl.Series(values.name, [None] * len(values), pl.String)
    if isinstance(dtype, pl.Binary):
        return format_binary(values)
    if isinstance(dtype, pl.Duration):
        values = values.dt.total_seconds(fractional=True)
    return values.cast(pl.String)


def normalize_token(text: str | None, number_format: NumberFormat) -> str | None:
    """Convert `text` to its canonical form: 1, 1.0 and true become "1", while "007" and "NA" are unchanged.

    Args:
        text: A categorical value.
        number_format: The number format of its column.

    Returns:
        The token, or None for a missing value.
    """
    if number_format.uuid_case and text and (match := _match_uuid(text)):
        uuid = "-".join(match.groups())
        return uuid.lower() if number_format.uuid_case == "lower" else uuid.upper()
    if text is None or (text.isalnum() and text.isascii()) or _match_canonical_text(text):
        return _CANONICAL_TOKENS.get(text, text)
    text = text.strip()
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")
    if text in _CANONICAL_TOKENS:
        return _CANONICAL_TOKENS[text]
    if _TIMESTAMP.fullmatch(text):
        return _normalize_timestamp(text)
    if number_format.dotted_ids and _match_dotted_id(text):
        return text
    float_text = text
    if "," in text and number_format.decimal_comma is not False:
        if number_format.decimal_comma is None and re.match(GROUPED_BY_COMMAS, text):
            return normalize_token(text.replace(",", ""), number_format)
        float_text = text.replace(",", ".")
    if not _FLOAT.fullmatch(float_text):
        return text
    number = float(float_text)
    if abs(number) >= 2**53:
        raise InvalidValueError(text, _INEXACT_ID_MESSAGE)
    if number.is_integer():
        return str(int(number))
    return float_text if number_format.trailing_zeros and re.search(r"\.\d+0$", float_text) else repr(number)


def normalize_tokens(text: pl.Series, number_format: NumberFormat) -> pl.Series:
    """Apply `normalize_token` to each value of `text` that is not already canonical."""
    pattern = UUID_PATTERNS[number_format.uuid_case] if number_format.uuid_case else _CANONICAL_TEXT
    indices = (~text.str.contains(pattern)).arg_true()
    tokens = [normalize_token(value, number_format) for value in text[indices].to_list()]
    return text.clone().scatter(indices, pl.Series(tokens, dtype=pl.String)) if tokens else text


def _normalize_timestamp(text: str) -> str:
    """Convert the ISO 8601 timestamp `text` to canonical UTC form, without the time if it is midnight."""
    try:
        timestamp = datetime.fromisoformat(text)
        if timestamp.tzinfo:
            timestamp = timestamp.astimezone(UTC).replace(tzinfo=None)
    except ValueError, OverflowError:
        return text
    return timestamp.isoformat().removesuffix("T00:00:00")


def to_id_text(values: pl.Series) -> pl.Series:
    """Convert categorical `values` to text for `normalize_token`.

    A float32 of magnitude 2**24 or more may be a rounded id, and raises `InvalidValueError`.
    """
    if isinstance(values.dtype, pl.Float32):
        raise_on_invalid(values.is_finite() & (values.abs() >= 2**24), values, _INEXACT_ID_MESSAGE)
    return to_text(values)


def are_client_ids(text: pl.Series) -> bool:
    """Return whether `text` holds Google Analytics client ids: a random number, a point and a Unix time.

    At least 90% of `text` must match. Parsing an id as a float truncates its Unix time, so a truncated time
    is accepted if `text` has at least 5 values.
    """
    time_digits = "4," if len(text) >= 5 else "9"
    return len(text) > 0 and text.str.contains(rf"^\d{{6,}}\.1\d{{{time_digits}}}$").sum() >= 0.9 * len(text)


def reject_truncated_arrays(text: pl.Series) -> None:
    """Raise `InvalidValueError` for the first value of `text` that is an array printed with an ellipsis."""
    raise_on_invalid(
        text.str.contains(_TRUNCATED_ARRAY),
        text,
        "is a truncated array: the values at its ellipsis are lost. Write the column as lists with "
        "`.tolist()` or to Parquet, or add it to `ignore`",
    )


def unwrap_array_reprs(text: pl.Series) -> pl.Series:
    """Replace `array([1., 2.], dtype=float32)` or `tensor([1., 2.])` in `text` with `[1., 2.]`."""
    return text.str.replace(_ARRAY_REPR, "${1}")


def is_missing_text(text: pl.Series) -> pl.Series:
    """Return a mask of the values of `text` that denote a missing number or date."""
    return text.str.contains(_MISSING).fill_null(True)


def parse_numbers(values: pl.Series, number_format: NumberFormat, text_is_missing: bool = False) -> pl.Series:
    """Parse `values` as numbers.

    Args:
        values: Numbers or text.
        number_format: The number format of the column.
        text_is_missing: Whether non-numeric text is a missing value instead of an error.

    Returns:
        A Float64 series, with null or NaN for a missing value.

    Raises:
        InvalidValueError: If a value is not a number and `text_is_missing` is False.
    """
    if values.dtype.is_numeric():
        return values.cast(pl.Float64)
    values = to_text(values)
    numbers = values.cast(pl.Float64, strict=False)
    if numbers.null_count() == values.null_count() and not number_format.thousands_point:
        return numbers
    expression = _normalize_number_text(pl.first(), number_format).cast(pl.Float64, strict=False)
    numbers = values.to_frame().select(expression).to_series()
    if not text_is_missing:
        raise_on_invalid(numbers.is_null() & ~is_missing_text(values), values, "is not a number")
    return numbers


def _normalize_number_text(text: pl.Expr, number_format: NumberFormat) -> pl.Expr:
    """Rewrite text such as " $2,680.06", "2.680,06 €", "np.float32(0.1)" or "true" as a float literal."""
    text = text.str.replace_many(FULL_WIDTH_TO_ASCII).str.replace(r"^np\.float\d+\((.*)\)$", "${1}")
    if number_format.bounds:
        text = text.str.replace(BOUND_PREFIX, "")
    if number_format.signs:
        text = normalize_signs(text)
    text = text.str.replace_all(NUMBER_AFFIX, "").str.to_lowercase().replace({"true": "1", "false": "0"})
    text = _remove_separators(text, GROUPED_BY_SPACES, SPACE_SEPARATOR)
    text = _remove_separators(text, GROUPED_BY_COMMAS, ",", ",.*[,.]" if number_format.decimal_comma else ",")
    if number_format.decimal_comma is False:
        return text
    text = _remove_separators(text, GROUPED_BY_POINTS, r"\.", "" if number_format.thousands_point else ",")
    return text.str.replace(r"^([^,.]*),([^,.]*)$", "${1}.${2}")


def normalize_signs[T: (pl.Series, pl.Expr)](text: T) -> T:
    """Remove a leading plus sign from `text`, and rewrite a Unicode minus sign or `(12.50)` with a hyphen."""
    text = text.str.replace(r"^\s*\+", "").str.replace("\N{MINUS SIGN}", "-", literal=True)
    return text.str.replace(PARENTHESIZED_NUMBER, "-${1}")


def _remove_separators(
    text: pl.Expr, grouping_pattern: str, separator: str, required_pattern: str = ""
) -> pl.Expr:
    """Remove the thousands `separator` where `text` matches `grouping_pattern` and `required_pattern`.

    `required_pattern` excludes values in which `separator` may be a decimal separator.
    """
    is_grouped = text.str.contains(grouping_pattern) & text.str.contains(required_pattern)
    return pl.when(is_grouped).then(text.str.replace_all(separator, "")).otherwise(text)


def to_float32(numbers: np.ndarray) -> np.ndarray:
    """Clip and cast `numbers` to float32, so that a float32 column and its text form compare equal."""
    # Adding zero turns -0.0 into 0.0.
    return np.maximum(np.minimum(numbers, MAX_FLOAT32), -MAX_FLOAT32).astype(np.float32) + np.float32(0)


def parse_lists(values: pl.Series, separator: str) -> pl.Series:
    """Parse `values` as lists.

    Args:
        values: Native lists, or text such as `a|b`, `['a', 'b']` and `{a,b}`.
        separator: The separator of unquoted items.

    Returns:
        A List series, with an empty list for a missing value.
    """
    if isinstance(values.dtype, pl.Array):
        values = values.arr.to_list()
    elif not isinstance(values.dtype, pl.List):
        values = _split_text(to_text(values), separator)
    return values.fill_null([]) if values.has_nulls() else values


def _split_text(values: pl.Series, separator: str) -> pl.Series:
    """Split `values` on `separator`. A quoted item may contain the separator and JSON escapes."""
    if len(sparse_rows := values.str.contains(_SPARSE_VECTOR).arg_true()):
        dense_vectors = [_expand_sparse_vector(values[row], separator, row) for row in sparse_rows]
        values = values.clone().scatter(sparse_rows, dense_vectors)
    text, items = pl.first(), pl.element()
    lists = text.str.strip_chars().str.strip_prefix("[").str.strip_suffix("]").str.split(separator)
    for list_pattern, item_pattern in (_QUOTED_LIST, _QUOTED_ITEM), (_BRACED_LIST, _BRACED_ITEM):
        if (is_match := values.str.contains(list_pattern)).any():
            unescaped = pl.when(items.str.contains(r'^".*\\')).then(items).str.json_path_match("$")
            extracted = text.str.extract_all(item_pattern).list.eval(unescaped.fill_null(items))
            lists = pl.when(is_match).then(extracted).otherwise(lists)
    items = items.str.strip_chars(ITEM_STRIP_CHARACTERS)
    return values.to_frame().select(lists.list.eval(items.filter(items != ""))).to_series()


def _expand_sparse_vector(text: str, separator: str, row: int) -> str:
    """Convert a Spark sparse vector, such as `(3,[1],[0.5])`, to dense text joined by `separator`."""
    with suppress(ValueError, DataError):
        size, indices, values = json.loads(f"[{text.strip()[1:-1]}]")
        numbers = parse_spark_vector({"type": 0, "size": size, "indices": indices, "values": values}, "")
        return separator.join(map(str, numbers.tolist()))
    raise InvalidValueError(
        text, "is a malformed or oversized sparse vector. Fix the value, or add the column to `ignore`", row
    )


def flatten_lists(lists: pl.Series) -> pl.Series:
    """Concatenate the items of `lists`. An empty or null list contributes none."""
    return lists.explode(empty_as_null=False, keep_nulls=False)
