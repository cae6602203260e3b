"""Statistics of a column's training values, for type inference. Column names and labels are not used."""

import re
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl

from lit_ctr.columns.delimiter_inference import are_lists, has_decimal_commas, infer_decimal_separator
from lit_ctr.columns.parsing import (
    BOUND_PREFIX,
    FULL_WIDTH_TO_ASCII,
    PARENTHESIZED_NUMBER,
    UUID_PATTERNS,
    NumberFormat,
    are_client_ids,
    is_missing_text,
    normalize_signs,
    parse_numbers,
)
from lit_ctr.columns.settings import EncoderSettings
from lit_ctr.columns.vocabulary import ValueCounter

type NumericRole = Literal["id", "number", "both"]
"""Whether a column of numbers is encoded as a categorical feature, a numeric feature, or both."""

MAX_LOW_CARDINALITY = 32
"""The maximum cardinality of a numeric column for which one embedding per value loses no information."""

_MIN_ROWS_FOR_UNIQUENESS = 100
_MAX_PLACEHOLDER_COUNT = 3
_UUID_LENGTH = 36
_NON_EXPONENT_LETTER = r"[\p{L}--[eE]]"
"""Matches a placeholder such as "unknown" or "#DIV/0!", but not a number with an exponent."""
_ALPHANUMERIC_ID = r"^[A-Za-z_]*-?[0-9][0-9A-Za-z_]*$"
"""Matches no missing value."""
_WORD = r"^[A-Za-z]+$"
"""Matches the hexadecimal ids that have no digit, which a large column has by chance."""
_MALFORMED_NUMBER = re.compile(r"[^\W\d]+\.? +-?\d[\d.,]*|-?\d[\d.,]* +[^\W\d]+")


class ColumnProfile:
    """The value counts of an entire training column, which are independent of row order and chunking.

    Args:
        column: The column name.
        counter: The finalized counts of its values.
        settings: The encoder settings.
        dataset_has_decimal_commas: Whether another column has decimal commas, so that a point in this one is
            a thousands separator.
        has_categorical_dtype: Whether the source stores the column with a categorical dtype.
    """

    def __init__(
        self,
        column: str,
        counter: ValueCounter,
        settings: EncoderSettings,
        dataset_has_decimal_commas: bool = False,
        has_categorical_dtype: bool = False,
    ) -> None:
        self.column, self.settings, self.counter = column, settings, counter
        self._dataset_has_decimal_commas = dataset_has_decimal_commas
        self._has_categorical_dtype = has_categorical_dtype
        self.options = settings.get_column_options(column)
        if column in settings.id_columns:
            self.options.add("item")
        self.is_constrained = column in settings.monotone_constraints and self.options <= {"numeric", "group"}
        """Whether a monotone constraint determines the column's type."""
        if self.is_constrained:
            self.options.add("numeric")
        self.is_declared = bool(self.options - {"time"})
        values, is_present = counter.counts["value"], np.ones(len(counter.counts), bool)
        (other_indices,) = (~values.str.contains(_ALPHANUMERIC_ID).to_numpy()).nonzero()
        other_values = values[other_indices]
        self._is_alphanumeric = other_values.is_empty() or other_values.str.contains(_WORD).all()
        """Whether all values match `_ALPHANUMERIC_ID` or `_WORD`, which skips the separator checks."""
        if len(other_values):
            is_present[other_indices] = ~is_missing_text(other_values).to_numpy()
            values = values.filter(is_present)
        if not self._is_alphanumeric:
            values = values.str.strip_chars().str.replace_many(FULL_WIDTH_TO_ASCII)
        self.values = values
        """The distinct values as text, without missing values."""
        self.counts = counter.compute_scaled_counts()[is_present]
        """The number of rows that have each of `values`."""
        self.row_count = float(self.counts.sum())
        self._singleton_count = self.counts[counter.counts["count"].to_numpy()[is_present] == 1].sum()

    @cached_property
    def has_lists(self) -> bool:
        """Whether the column is undeclared and its values are lists."""
        return not (self.is_declared or self._is_alphanumeric or self.numeric_role) and are_lists(self.values)

    @cached_property
    def has_numeric_ids(self) -> bool:
        """Whether the dtype or format identifies the numbers as ids, regardless of their distribution."""
        if self._has_categorical_dtype and self.values.str.contains(r"^-?\d+(?:\.0)?$").all():
            return True
        return not self._is_alphanumeric and are_client_ids(self.values)

    @cached_property
    def numeric_role(self) -> NumericRole | None:
        """The inferred role of a numeric column, or None if the values are not numeric."""
        if self.has_numeric_ids:
            return "id"
        if self._decimal_separator and not self.numbers.has_nulls():
            return "number"
        is_text = self.numbers.is_null().to_numpy()
        text_row_count = self.counts[is_text].sum()
        if is_text.all() or (text_row_count > 0.1 * self.row_count and not _are_placeholders(is_text)):
            return None
        is_formatted = self._has_decimal_comma or self._decimal_separator
        if is_text.any() and not is_formatted and are_lists(self.values):
            return None
        number_text, numbers = self.values.filter(~is_text), self.numbers.drop_nulls().to_numpy()
        if _has_id_formatting(number_text):
            return "id"
        values, counts = sum_counts_by_number(numbers, self.counts[~is_text])
        if self._has_categorical_dtype and np.all(values == np.floor(values)):
            return "id"
        has_huge_floats = number_text.filter(np.abs(numbers) > 2.0**64).str.contains(r"\D").any()
        if not self.is_unique and _may_be_dotted_ids(number_text):
            role: NumericRole = "both"
        elif self._decimal_separator or has_huge_floats or np.any(values != np.floor(values)):
            role = "number"
        elif self.is_unique:
            role = "id" if _are_unique_ids(values, counts.sum()) else "number"
        else:
            has_missing_values = self.row_count < self.counter.row_count - 0.5
            role = _infer_integer_role(values, counts, has_missing_values)
        # A rare "about 6" or "6 kg" is a malformed number. Encoding rejects it with its row number, both in
        # training and in scoring.
        is_text_malformed = text_row_count <= _MAX_PLACEHOLDER_COUNT and all(
            map(_MALFORMED_NUMBER.fullmatch, self.values.filter(is_text))
        )
        if role == "number" and (
            not is_text_malformed or (self.counter.is_text and _are_version_numbers(number_text))
        ):
            return "both" if len(values) > MAX_LOW_CARDINALITY else "id"
        return role

    @property
    def is_unique(self) -> bool:
        """Whether there are at least `_MIN_ROWS_FOR_UNIQUENESS` rows, of which 98% or more are unique."""
        return self.row_count >= _MIN_ROWS_FOR_UNIQUENESS and self._singleton_count >= 0.98 * self.row_count

    @cached_property
    def number_format(self) -> NumberFormat:
        """The format for parsing the values as numbers."""
        has_commas = self.values.str.contains(",", literal=True).any()
        has_points = self.values.str.contains(".", literal=True).any()
        return NumberFormat(
            decimal_comma=self._has_decimal_comma or (False if has_commas else None),
            thousands_point=self._decimal_separator == "," and has_points,
            bounds=self._has_bounds,
            signs=self._has_signs,
        )

    @cached_property
    def id_format(self) -> NumberFormat:
        """The format for normalizing the values as tokens."""
        non_numbers = self.values.filter(self.numbers.is_null()).head(8)
        is_numeric = all(value.lower() in ("true", "false") for value in non_numbers)
        decimal_comma = self._has_decimal_comma or (None if is_numeric else False)
        if self._is_alphanumeric:
            return NumberFormat(decimal_comma)
        return infer_id_format(self.counter, decimal_comma)

    @cached_property
    def numbers(self) -> pl.Series:
        """`values` as Float64, with null where a value is not a number."""
        is_formatted = (
            self._has_decimal_comma or self._decimal_separator or self._has_bounds or self._has_signs
        )
        if is_formatted or "numeric" in self.options:
            return parse_numbers(self.values, self.number_format, text_is_missing=True)
        return self.values.cast(pl.Float64, strict=False)

    @cached_property
    def _has_bounds(self) -> bool:
        pattern = rf"{BOUND_PREFIX}[-.\p{{Sc}}]*\d"
        return not self._is_alphanumeric and self.values.str.contains(pattern).any()

    @cached_property
    def _has_signs(self) -> bool:
        """Whether `values` require `normalize_signs`.

        If every value has a sign or parentheses, the values are phone numbers or tuples instead.
        """
        if self._is_alphanumeric:
            return False
        if self.values.str.contains(r"\u2212\p{Sc}?\d").any():
            return True
        if self.values.str.contains(PARENTHESIZED_NUMBER).any():
            return self.values.str.contains(r"^\p{Sc}?\d").any()
        return self.values.str.contains(r"^\+\p{Sc}?\d").any() and self.values.str.starts_with("-").any()

    @cached_property
    def _values_without_placeholders(self) -> pl.Series:
        """`values` without placeholders, bounds and sign formats, for separator inference."""
        is_text = self.values.str.contains(_NON_EXPONENT_LETTER).to_numpy()
        values = self.values.filter(~is_text) if _are_placeholders(is_text) else self.values
        values = values.str.replace(BOUND_PREFIX, "") if self._has_bounds else values
        return normalize_signs(values) if self._has_signs else values

    @cached_property
    def _decimal_separator(self) -> str | None:
        if self._is_alphanumeric or self.options - {"numeric"}:
            return None
        return infer_decimal_separator(
            self._values_without_placeholders,
            self.counter.comma_may_be_decimal,
            self._dataset_has_decimal_commas,
        )

    @cached_property
    def _has_decimal_comma(self) -> bool:
        if self._decimal_separator:
            return self._decimal_separator == ","
        if self._is_alphanumeric or not self.counter.comma_may_be_decimal:
            return False
        if "numeric" in self.options:
            return self.values.str.contains(",", literal=True).any()
        if self.is_declared:
            # Ids and scenarios are integers, but a missing value makes them floats, so 7 is written as 7,0.
            has_commas = self.values.str.contains(",", literal=True).any()
            return has_commas and self.values.str.contains(r"^-?\d+(?:,0+)?$").all()
        return has_decimal_commas(self._values_without_placeholders)


def sum_counts_by_number(numbers: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct `numbers`, ascending and without NaN, and the sum of `counts` for each."""
    is_present = ~np.isnan(numbers)
    unique_numbers, inverse = np.unique(numbers[is_present], return_inverse=True)
    return unique_numbers, np.bincount(inverse, counts[is_present], len(unique_numbers))


def infer_id_format(counter: ValueCounter, decimal_comma: bool | None) -> NumberFormat:
    """Infer the `NumberFormat` with which the values in `counter` are normalized as ids."""
    dotted_ids = counter.is_text and counter.counts["value"].str.contains(r"^\d{9,}\.\d{9,}$").any()
    return NumberFormat(
        decimal_comma,
        trailing_zeros=_has_significant_zeros(counter),
        dotted_ids=dotted_ids,
        uuid_case=_infer_uuid_case(counter.counts["value"]),
    )


def _infer_uuid_case(values: pl.Series) -> Literal["lower", "upper"] | None:
    """Return the case of `values` if all of them are hyphenated UUIDs in one case, or are empty."""
    if values.str.len_bytes().max() != _UUID_LENGTH:
        return None
    return next(
        (case for case, pattern in UUID_PATTERNS.items() if values.str.contains(f"{pattern}|^$").all()), None
    )


def _has_significant_zeros(counter: ValueCounter) -> bool:
    """Return whether trailing zeros are significant in the values of `counter`, as in 1.1 and 1.10.

    They are significant in text that has no fixed decimal precision.
    """
    values = counter.counts["value"]
    decimals = values.filter(values.str.contains(r"^\d+\.\d*[1-9]\d*$"))
    precisions = set(decimals.str.split(".").list.last().str.len_bytes().unique())
    return counter.is_text and (len(precisions) > 1 or precisions == {1})


def _are_version_numbers(text: pl.Series) -> bool:
    """Return whether `text` has two values that differ only in trailing zeros, such as 1.1 and 1.10."""
    padded = text.filter(text.str.contains(r"\.\d*[1-9]0+$"))
    return len(padded) > 0 and padded.str.strip_chars_end("0").is_in(text.implode()).any()


def _may_be_dotted_ids(text: pl.Series) -> bool:
    """Return whether at least 90% of `text` has 6 or more digits on each side of a point.

    Obfuscated client ids have this format.
    """
    return text.str.contains(r"^\d{6,}\.\d{6,}$").sum() >= 0.9 * len(text)


def _are_placeholders(is_text: np.ndarray) -> bool:
    """Return whether the non-numeric values, masked by `is_text`, are placeholders for missing numbers.

    This requires at most `_MAX_PLACEHOLDER_COUNT` of them, among more than `MAX_LOW_CARDINALITY` distinct
    values.
    """
    return bool(is_text.sum() <= _MAX_PLACEHOLDER_COUNT and len(is_text) > MAX_LOW_CARDINALITY)


def _has_id_formatting(text: pl.Series) -> bool:
    """Return whether numeric `text` is formatted as ids: zero-padded (007) or hexadecimal (12345e67)."""
    if text.str.contains(r"^[+-]?0\d").any():
        return True
    return text.str.contains(r"^\d+[eE]\d+$").any() and not text.str.contains(r"[.,]").any()


def _infer_integer_role(values: np.ndarray, counts: np.ndarray, has_missing_values: bool) -> NumericRole:
    """Infer the role of distinct, ascending integer `values` from their spacing and their `counts`.

    Ids are uniformly spaced up to the maximum, and the counts of adjacent ids are independent.
    A quantity becomes sparse in its long tail, and adjacent values have similar counts.
    """
    if len(values) <= MAX_LOW_CARDINALITY:
        return "id" if len(values) < 8 or counts.sum() >= 5 * len(values) else "both"
    if np.sum(values < 0) > 2 and np.abs(values).max() < 1e8:
        return "number"
    normalized = (values - values[0]) / (values[-1] - values[0])
    lower_decile, median, upper_decile = np.quantile(normalized, [0.1, 0.5, 0.9])
    steps = np.diff(values)
    has_sparse_tail = np.median(steps[-len(steps) // 10 :]) >= 2 * np.median(steps[: len(steps) // 2])
    has_long_ids = values[-1] >= 1e15
    if has_sparse_tail and median < 0.3 and upper_decile < 0.75:
        may_be_ids = has_long_ids or _may_be_skewed_ids(values, counts, upper_decile, has_missing_values)
        return "both" if may_be_ids else "number"
    if has_long_ids:
        return "id"
    is_contiguous = len(values) >= 0.95 * (values[-1] - values[0] + 1)
    if is_contiguous and len(values) >= 500 and _compute_dispersion(counts) > 2:
        return "id"
    if not _has_irregular_counts(counts) or (lower_decile > 0.2 and upper_decile < 0.8):
        return "both"
    return "id" if is_contiguous or _compute_autocorrelation(counts) < 0.2 else "both"


def _are_unique_ids(values: np.ndarray, row_count: float) -> bool:
    """Return whether `values` are sequential or random ids, as opposed to high-resolution quantities.

    The column must satisfy `ColumnProfile.is_unique`.
    """
    if np.abs(values).max() >= 1e15:
        return True
    expected_collisions = row_count**2 / (2 * (values[-1] - values[0] + 1))
    if expected_collisions >= 10 and row_count - len(values) < expected_collisions / 10:
        return True
    ks_distance = np.abs(np.linspace(values[0], values[-1], len(values)) - values).max() / np.ptp(values)
    return bool(values[-1] >= 1e8 and ks_distance < 2 / np.sqrt(len(values)))


def _may_be_skewed_ids(
    values: np.ndarray, counts: np.ndarray, upper_decile: float, has_missing_values: bool
) -> bool:
    """Return whether `values` with a sparse tail may be ids that are assigned by age or popularity."""
    head = slice(0, 64)
    is_consecutive = np.median(np.diff(values[head])) == 1
    # A length or a price has a lower bound above zero.
    starts_near_zero = np.quantile(values, 0.01) < 0.04 * np.median(values)
    if (is_consecutive or starts_near_zero or upper_decile > 0.5) and _has_irregular_counts(counts[head]):
        return True
    has_dense_start = values[2] - values[0] == 2
    if _compute_spike_fraction(values, counts) > (0.002 if has_dense_start or starts_near_zero else 0.2):
        return True
    # The counts of popularity ranks decay faster than 1 / rank, or end in singletons at the catalog size.
    has_fast_decay = has_dense_start and counts[:4].sum() > 1.2 * counts[4:32].sum()
    has_cutoff = is_consecutive and len(values) >= 200 and np.median(counts[-len(counts) // 10 :]) == 1
    are_ranks = has_fast_decay or (has_cutoff and upper_decile > 0.3)
    return bool(values[0] in (0, 1) and not has_missing_values and are_ranks)


def _compute_spike_fraction(values: np.ndarray, counts: np.ndarray) -> float:
    """Return the fraction of rows whose value has a count of at least 20 times the rolling median.

    Only `values` above 100 that are not multiples of 5 are included. The first and last 5 are excluded, since
    a quantity may be clipped there.
    """
    rolling_median = np.median(np.lib.stride_tricks.sliding_window_view(counts, 11), axis=1)
    inner_counts, inner_values = counts[5:-5], values[5:-5]
    is_spike = (inner_counts >= 20 * rolling_median) & (inner_values % 5 != 0) & (inner_values > 100)
    return float(inner_counts[is_spike].sum() / counts.sum())


def _has_irregular_counts(counts: np.ndarray) -> bool:
    """Return whether the median absolute log ratio of adjacent `counts` exceeds 0.35.

    `_compute_dispersion` must also exceed 2, which excludes differences due to Poisson noise.
    """
    return bool(np.median(np.abs(np.diff(np.log(counts + 1)))) > 0.35 and _compute_dispersion(counts) > 2)


def _compute_dispersion(counts: np.ndarray) -> float:
    """Return the variance between adjacent `counts`, relative to Poisson noise.

    The square root of a Poisson count has variance 1/4, so Poisson noise alone gives 1.
    """
    return float(2 * np.mean(np.diff(np.sqrt(counts)) ** 2))


def _compute_autocorrelation(counts: np.ndarray) -> float:
    """Return the lag-1 autocorrelation of the logarithm of `counts`."""
    centered = np.log(counts) - np.log(counts).mean()
    return float(centered[1:] @ centered[:-1] / (centered @ centered))
