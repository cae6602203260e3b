"""Timestamp formats: inferring the format of a column, and parsing its values to seconds since 1970."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pyarrow as pa

from lit_ctr.columns.parsing import (
    InvalidValueError,
    NumberFormat,
    is_missing_text,
    parse_numbers,
    raise_on_invalid,
    to_text,
)

ISO = "year-month-day"
EPOCH = "Unix time"
SERIAL = "spreadsheet days"
COMPACT = "yyyymmdd"
HOUR, DAY, YEAR = 3600, 86_400, 365 * 86_400

UNIT_NAMES = {
    "ns": "nanoseconds",
    "us": "microseconds",
    "ms": "milliseconds",
    "s": "seconds",
    "m": "minutes",
    "h": "hours",
    "d": "days",
}
"""The format that each `time_unit` selects. A `time_format` pattern is its own format."""
UNIT_SECONDS = dict(zip(UNIT_NAMES.values(), (1e-9, 1e-6, 1e-3, 1, 60, HOUR, DAY), strict=True))

_DATE_PATTERNS = {
    ISO: ("%Y-%m-%d", "%Y/%m/%d", "%Y年%m月%d"),
    "day.month.year": ("%d.%m.%Y",),
    "day/month/year": ("%d/%m/%y", "%d/%m/%Y", "%d-%m-%Y"),
    "month/day/year": ("%m/%d/%y", "%m/%d/%Y", "%m-%d-%Y"),
    "15 Mar 2024": ("%d-%B-%y", "%d %B %Y", "%d-%B-%Y", "%d/%B/%Y", "%d %B, %Y"),
    "Mar 15, 2024": ("%B %d, %Y", "%B %d %Y", "%B. %d, %Y"),
    "03 15, 2024": ("%m %d, %Y",),
}
_MONTH_NAME_FORMATS = ("15 Mar 2024", "Mar 15, 2024")
_MONTH_NAME_REWRITES = {
    r"^(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +": "",
    r"(\d)(?:st|nd|rd|th)\b": "${1}",
    r"^(\pL+) +(\d\d?) (\d\d?:.*) (\d{4})$": "${1} ${2} ${4} ${3}",
    r"(\d{4})(?::|, | at )(\d\d?:\d\d)": "${1} ${2}",
}
"""Regex substitutions that normalize HTTP, `ctime`, access log and long-form timestamps."""
_DATETIME = (
    r"^(?P<date>\d\d?/\d\d?/\d\d|.{7,}?\d)日?"
    r"(?:(?:T|,? )(?P<H>\d\d?):(?P<M>\d\d)(?::(?P<S>\d\d(?:\.\d+)?))?(?:\s?(?P<p>[AaPp])[Mm])?)?"
    r" ?(?:Z|UTC|GMT|(?P<sign>[+-])(?P<zH>\d\d):?(?P<zM>\d\d)?)?$"
)
"""Matches a date with an optional time and zone. A column may mix forms, which polars cannot parse."""
_DIGIT_FORMATS = {
    COMPACT: ("", (8, 10, 12, 14, 17, 20, 23), (1970, 2049)),
    "yymmddhh": ("20", (8, 12), (2010, 2039)),
}
"""For each all-digit format: the omitted century, the valid lengths and the valid range of years."""
_PUNCTUATED_DIGITS = r"^\d{8}(?:[T _-]\d\d:?\d\d|\d{6})(?::?\d\d)?(?:\.(?:\d{3}){1,3})?Z?$"
"""Matches timestamps such as 20240314T001911Z and 20240314001911.123."""
_LOCAL_TIME = re.compile(r"[12]\d{3}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{1,6})?", re.ASCII)
_MAX_NUMPY_PARSE_SIZE = 128
_UNAMBIGUOUS_FORMATS = (ISO, "day.month.year", *_MONTH_NAME_FORMATS, "03 15, 2024")
"""The formats that can be inferred from a single value."""
_AMBIGUOUS_FORMATS = {"day/month/year", "month/day/year"}
_DATE_PREFILTER = r"[-/. 年].+[-/. 月]\d"
_TIMESTAMP_PREFILTER = rf"{_DATE_PREFILTER}|^\s*\d{{8}}|\de\+"

_SERIAL_DAY_OF_1970 = 25_569
MIN_NUMERIC_TIMESTAMPS = 5
_MIN_VALUES_FOR_CYCLE = 500


def infer_time_format(values: pl.Series, is_declared: bool) -> str | None:
    """Infer the timestamp format of a column.

    Args:
        values: Its distinct values as text, without missing ones.
        is_declared: Whether it is the `time` column. If not, numbers may be ids, so they must also span a
            plausible time range.

    Returns:
        The format that all `values` match, or None.

    Raises:
        InvalidValueError: If the order of day and month is ambiguous.
    """
    if values.is_empty():
        return None
    if is_declared and len(values) >= 100 and not (numbers := values.cast(float, strict=False)).has_nulls():
        # Trim 1% at each end, so that unset or invalid timestamps do not prevent a match.
        low, high = numbers.quantile(0.01, "higher"), numbers.quantile(0.99, "lower")
        values = values.filter(numbers.is_between(low, high))
    # Each parse attempt costs a millisecond, so first filter the formats by a regex on one value.
    format_names = [*_DATE_PATTERNS] if re.search(_DATE_PREFILTER, values[0]) else []
    if re.fullmatch(r"\d{8}[\d.,:TZ _-]*|\d\.\d+e.*", values[0]):
        format_names += [*_DIGIT_FORMATS, EPOCH]
    if is_declared:
        format_names.append(SERIAL)
    candidates = [format_name for format_name in format_names if _matches_format(values.head(1), format_name)]
    matching_formats = [format_name for format_name in candidates if _matches_format(values, format_name)]
    if set(matching_formats) >= _AMBIGUOUS_FORMATS:
        if len(values) == 1 and not is_declared:
            return None
        raise InvalidValueError(
            values.max(),
            "may be day/month/year or month/day/year, and no day above 12 disambiguates it. "
            "Pass a pattern such as `time_format='%d/%m/%Y'`, write dates as 2024-01-31, "
            "or add the column to `categorical` or `ignore`",
        )
    format_name = next(iter(matching_formats), None)
    if format_name is None or is_declared or format_name in _DATE_PATTERNS:
        return format_name
    seconds = _parse_format(values, format_name).to_numpy()
    is_plausible = len(values) >= MIN_NUMERIC_TIMESTAMPS and HOUR <= np.ptp(seconds) <= 25 * YEAR
    return format_name if is_plausible else None


def may_be_timestamps(values: pl.Series, pattern: str | None = None) -> bool:
    """Return whether a sample of `values` may be timestamps, in the strptime `pattern` if one is given.

    The time range is not checked, since the first rows of a sorted dataset may span less than the `HOUR` that
    `infer_time_format` requires.
    """
    try:
        if pattern:
            return not values.dtype.is_nested() and matches_pattern(
                get_distinct_values(to_text(values)), pattern
            )
        sample = [*filter(None, to_text(values[:: 1 + len(values) // 20]).to_list())]
        if 2 * sum(bool(re.search(_TIMESTAMP_PREFILTER, text)) for text in sample) < len(sample):
            return False
        return infer_time_format(get_distinct_values(to_text(values)), is_declared=True) not in (None, SERIAL)
    except InvalidValueError:  # Lists, or dates with an ambiguous order of day and month.
        return values.dtype == pl.String


def matches_pattern(values: pl.Series, pattern: str) -> bool:
    """Return whether `values` is not empty, and all of them match the strptime `pattern`."""
    return len(values) > 0 and _matches_format(values.head(1), pattern) and _matches_format(values, pattern)


def is_valid_pattern(pattern: str) -> bool:
    """Return whether the strptime `pattern` can be parsed, and determines at least a date."""
    example = datetime(2024, 3, 14, 15, 16, 17, tzinfo=UTC)
    with suppress(ValueError, pl.exceptions.PolarsError):
        seconds = _parse_pattern(pl.Series([example.strftime(pattern)]), pattern).item()
        return seconds is not None and seconds // DAY == example.timestamp() // DAY
    return False


def check_unix_unit(values: pl.Series) -> None:
    """Raise `InvalidValueError` if distinct `values` may be either Unix seconds or elapsed milliseconds.

    They are ambiguous only if, as Unix seconds, they span at least 4 years, and either end more than a year
    in the future or have no daily cycle.
    """
    numbers = values.cast(pl.Float64, strict=False).to_numpy()
    numbers = numbers[~np.isnan(numbers)]
    if not len(numbers):
        return
    low, high = np.quantile(numbers, [0.01, 0.99], method="nearest")
    if high > 70 * YEAR or high - low < 4 * YEAR:
        return
    # Rayleigh's statistic, which is exponentially distributed with mean 1 if there is no daily cycle.
    daily_cycle = np.abs(np.exp(2j * np.pi * (numbers % DAY) / DAY).sum()) ** 2 / len(numbers)
    # Regular snapshots have no daily cycle either. Rounded milliseconds would be multiples of 1000.
    has_whole_minutes = not (np.diff(numbers) % 60).any() and (np.diff(numbers) % 1000).any()
    if high > time.time() + YEAR:
        evidence = "end in the future"
    elif len(numbers) >= _MIN_VALUES_FOR_CYCLE and daily_cycle < 5 and not has_whole_minutes:
        evidence = "have no daily cycle"
    else:
        return
    raise InvalidValueError(
        int(high),
        f"may be Unix seconds or elapsed milliseconds. As seconds, the values span {(high - low) / YEAR:.0f} "
        f"years and {evidence}; as milliseconds, they span {(high - low) / 1000 / DAY:.1f} days. "
        "Pass `time_unit='ms'` or `time_unit='s'`",
    )


def get_distinct_values(text: pl.Series) -> pl.Series:
    """Return the distinct values of `text`, stripped and without missing values."""
    return text.filter(~is_missing_text(text)).unique(maintain_order=True).str.strip_chars()


def parse_timestamps(values: pl.Series, format_name: str, text_is_missing: bool = False) -> np.ndarray:
    """Parse timestamps. A value with a time zone is converted to UTC, and a naive value is treated as UTC.

    Args:
        values: Dates, numbers or text.
        format_name: The fitted format: a result of `infer_time_format`, a unit or a strptime pattern.
        text_is_missing: Whether a value in another format is a missing value instead of an error.

    Returns:
        Float64 seconds since 1970 of shape (rows,), with NaN for a missing value.

    Raises:
        InvalidValueError: If a value is not a timestamp and `text_is_missing` is False.
    """
    if values.null_count() == len(values):
        return np.full(len(values), np.nan)
    if isinstance(values.dtype, pl.Date | pl.Datetime):
        return (values.to_numpy().astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")
    cast_seconds = _try_cast_to_seconds(values, format_name)
    if cast_seconds is not None and not (format_name == EPOCH and _is_implausible(cast_seconds).any()):
        return cast_seconds
    text = to_text(values).str.strip_chars()
    seconds = _parse_format(text, format_name)
    if format_name == EPOCH and (is_implausible := _is_implausible(seconds.to_numpy())).any():
        # 20240315 is a date. Among valid Unix times, 45371 is an unset clock and not a spreadsheet date.
        for date_format in [*_DIGIT_FORMATS] + [SERIAL] * bool(is_implausible.sum() == seconds.count()):
            dates = _parse_format(text[indices := is_implausible.nonzero()[0]], date_format).to_numpy()
            is_date = ~(np.isnan(dates) | _is_implausible(dates))
            seconds.scatter(indices[is_date], dates[is_date])
            is_implausible[indices[is_date]] = False
    if seconds.null_count() > text.null_count() and not text_is_missing:
        seconds = fill_unambiguous_timestamps(seconds, text)
        # Scoring data may come from another writer. Accept any format that does not swap day and month.
        if format_name not in UNIT_SECONDS and "%" not in format_name:
            other_format = infer_time_format(
                get_distinct_values(text.filter(seconds.is_null())), is_declared=True
            )
            if other_format and {format_name, other_format} != _AMBIGUOUS_FORMATS:
                seconds = seconds.fill_null(_parse_format(text, other_format))
        raise_on_invalid(
            seconds.is_null() & ~is_missing_text(text),
            values,
            f"is not a timestamp in the format {format_name!r}. "
            "Correct the value, or set `time_format` in the first fit",
        )
    return seconds.to_numpy().round(6)  # Otherwise the parsers would differ in the last bit.


def _is_implausible(seconds: np.ndarray) -> np.ndarray:
    """Return a mask of the `seconds` that are outside the years 1995 to 2039."""
    return (seconds < 25 * YEAR) | (seconds > 70 * YEAR)


def _try_cast_to_seconds(values: pl.Series, format_name: str) -> np.ndarray | None:
    """Parse uniformly formatted `values` with a single cast, or return None if that fails."""
    if format_name == EPOCH and (values.dtype == pl.String or values.dtype.is_numeric()):
        seconds = _unix_to_seconds(values.cast(pl.Float64, strict=False).to_numpy())
        return seconds if np.isnan(seconds).sum() == values.null_count() else None
    if format_name in UNIT_SECONDS and (values.dtype == pl.String or values.dtype.is_numeric()):
        seconds = _scale_to_seconds(values.cast(pl.Float64, strict=False).to_numpy(), format_name)
        return seconds if np.isnan(seconds).sum() == values.null_count() else None
    if format_name == ISO and values.dtype == pl.String and len(values):
        if len(values) <= _MAX_NUMPY_PARSE_SIZE and all(
            map(_LOCAL_TIME.fullmatch, map(str, texts := values.to_list()))
        ):
            with suppress(ValueError):  # At this size, numpy has less call overhead than Arrow.
                return np.array(texts, "datetime64[us]").view(np.int64) / 1e6
        zone = "UTC" if re.search(r":.*[Z+-]", values[0] or "") else None
        with suppress(pa.ArrowInvalid):
            microseconds = values.to_arrow().cast(pa.timestamp("us", zone)).view(pa.int64())
            seconds = pl.Series(microseconds).to_numpy() / 1e6
            return None if (seconds < -970 * YEAR).any() else seconds
    return None


def _scale_to_seconds(numbers: np.ndarray, unit_name: str) -> np.ndarray:
    """Convert `numbers` from `unit_name` to seconds.

    A magnitude above 3,000 years indicates a unit mismatch, and is converted to NaN.
    """
    factor = UNIT_SECONDS[unit_name]
    seconds = numbers * factor if factor >= 1 else numbers / round(1 / factor)  # 0.001 is inexact.
    return np.where(np.abs(seconds) < 3000 * YEAR, seconds, np.nan)


def _unix_to_seconds(numbers: np.ndarray) -> np.ndarray:
    return numbers / np.array([1, 1e3, 1e6, 1e9, np.nan])[_infer_unix_units(numbers)]


def _infer_unix_units(numbers: np.ndarray) -> np.ndarray:
    """Infer the unit index of each of `numbers` from its magnitude: 0 (s), 1 (ms), 2 (us) or 3 (ns)."""
    return np.array([1e11, 1e14, 1e17, 1e19]).searchsorted(np.abs(numbers))


def count_unix_units(numbers: np.ndarray) -> np.ndarray:
    """Return five counts of `numbers`: the Unix timestamps in s, ms, us and ns, and all other values."""
    numbers = numbers[~np.isnan(numbers)]
    return np.bincount(
        np.where(_is_implausible(_unix_to_seconds(numbers)), 4, _infer_unix_units(numbers)), minlength=5
    )


def fill_unambiguous_timestamps(seconds: pl.Series, text: pl.Series) -> pl.Series:
    """Fill the nulls of `seconds` by parsing those values of `text` that are in an unambiguous format."""
    if seconds.null_count() == text.null_count():
        return seconds
    unparsed = (seconds.is_null() & ~is_missing_text(text)).arg_true()
    seconds = seconds.clone()
    for format_name in (*_UNAMBIGUOUS_FORMATS, COMPACT):
        if len(unparsed):
            candidates = text[unparsed]
            parsed = _parse_format(candidates, format_name)
            if format_name == COMPACT:  # Shorter digits may also be yymmddhh or a Unix time.
                parsed = parsed.set(candidates.str.len_bytes() <= 12, None)
            seconds.scatter(unparsed, parsed)
            unparsed = unparsed.filter(parsed.is_null())
    return seconds


def _matches_format(values: pl.Series, format_name: str) -> bool:
    seconds = _parse_format(values, format_name)
    return not (
        seconds.has_nulls() or (format_name in (EPOCH, SERIAL) and _is_implausible(seconds.to_numpy()).any())
    )


def _parse_format(text: pl.Series, format_name: str) -> pl.Series:
    """Parse `text` to seconds since 1970, with null where it does not match `format_name`."""
    if (cast_seconds := _try_cast_to_seconds(text, format_name)) is not None:
        return pl.Series(cast_seconds, nan_to_null=True)
    if format_name == EPOCH:
        numbers = parse_numbers(text, NumberFormat(decimal_comma=True), text_is_missing=True).to_numpy()
        return pl.Series(_unix_to_seconds(numbers), nan_to_null=True)
    if format_name in UNIT_SECONDS:
        numbers = parse_numbers(text, NumberFormat(), text_is_missing=True).to_numpy()
        return pl.Series(_scale_to_seconds(numbers, format_name), nan_to_null=True)
    if "%" in format_name:
        return _parse_pattern(text, format_name)
    if format_name == SERIAL:
        days = parse_numbers(text, NumberFormat(decimal_comma=True), text_is_missing=True)
        return ((days.set(~(days.abs() < 1e6), None) - _SERIAL_DAY_OF_1970) * DAY).round()
    if format_name in _DIGIT_FORMATS:
        return _parse_digits(text, format_name)
    if format_name in _MONTH_NAME_FORMATS:
        for pattern, replacement in _MONTH_NAME_REWRITES.items():
            text = text.str.replace(pattern, replacement)

    def parse_group(group: str) -> pl.Expr:
        return pl.col(group).cast(pl.Float64, strict=False).fill_null(0)

    date = pl.col("date").str.replace("Sept ", "Sep ", literal=True)
    day = pl.coalesce(date.str.to_date(pattern, strict=False) for pattern in _DATE_PATTERNS[format_name])
    hour, is_pm = parse_group("H"), pl.col("p").is_in(["P", "p"])
    hour = pl.when(pl.col("p").is_null() | (hour > 12)).then(hour).otherwise(hour % 12 + 12 * is_pm)
    zone = parse_group("zH") * HOUR + parse_group("zM") * 60
    zone = pl.when(pl.col("sign") == "-").then(-zone).otherwise(zone)
    seconds = day.dt.epoch("s") + (hour * HOUR + parse_group("M") * 60 + parse_group("S") - zone)
    is_valid = (
        (day.dt.year() >= 1000) & (parse_group("H") < 24) & (parse_group("M") < 60) & (parse_group("S") < 61)
    )
    return (
        text.str.extract_groups(_DATETIME).struct.unnest().select(pl.when(is_valid).then(seconds)).to_series()
    )


def _parse_digits(text: pl.Series, format_name: str) -> pl.Series:
    """Parse compact timestamps in `text`. Digits after the seconds field are fractional seconds."""
    century, lengths, years = _DIGIT_FORMATS[format_name]
    digits = pl.first()
    if text.str.contains(r"\D").any():
        # pandas converts integers with a missing value to floats, which print 17 digits with an exponent.
        integers = digits.cast(pl.Float64, strict=False).cast(pl.Int128, strict=False).cast(pl.String)
        digits = (
            pl.when(digits.str.contains(_PUNCTUATED_DIGITS))
            .then(digits.str.replace_all(r"\D", ""))
            .when(digits.str.contains("e", literal=True))
            .then(integers)
            .otherwise(digits.str.strip_suffix(".0"))
        )
        text = text.to_frame().select(digits).to_series()
    digits = century + pl.first()
    timestamp = digits.str.head(14).str.pad_end(14, "0").str.to_datetime("%Y%m%d%H%M%S", strict=False)
    seconds = timestamp.dt.epoch("s").cast(pl.Float64)
    if (text.str.len_bytes() > 14).any():
        seconds += ("0." + digits.str.slice(14) + "0").cast(pl.Float64, strict=False)
    is_valid = pl.first().str.len_bytes().is_in(lengths) & timestamp.dt.year().is_between(*years)
    return text.to_frame().select(pl.when(is_valid).then(seconds)).to_series()


def _parse_pattern(text: pl.Series, pattern: str) -> pl.Series:
    """Parse `text` to seconds since 1970, translating the Python strptime `pattern` to polars syntax."""
    values = pl.first().str.strip_suffix(".0") if "%f" not in pattern else pl.first()
    if re.search("%[HI]", pattern) and "%M" not in pattern:  # Polars requires minutes with hours.
        values, pattern = values + " 00", pattern + " %M"
    # In polars, %f counts nanoseconds, and a fraction needs its number of digits.
    patterns = dict.fromkeys(
        pattern.replace(".%f", "%.f").replace("%f", f"%{precision}f") for precision in (3, 6, 9)
    )
    timestamps = pl.coalesce(
        values.str.to_datetime(variant, time_unit="us", strict=False) for variant in patterns
    )
    return pl.Series(
        text.to_frame().select(timestamps.dt.epoch("us")).to_series().to_numpy() / 1e6, nan_to_null=True
    )
