"""Numeric features: a quantile bucket with a scaled rank, or the log-squared token of the GDCN paper."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from lit_ctr.columns.categorical import CategoricalFeature, TokenColumn
from lit_ctr.columns.column import BufferLayout, Column, EncodeTask, GroupEncoder, hash_numbers
from lit_ctr.columns.parsing import (
    GROUPED_BY_POINTS,
    MAX_FLOAT32,
    NumberFormat,
    parse_numbers,
    raise_on_invalid,
    to_float32,
)
from lit_ctr.columns.profile import ColumnProfile, sum_counts_by_number
from lit_ctr.columns.vocabulary import FIRST_TOKEN_INDEX
from lit_ctr.errors import SettingsError
from lit_ctr.schema import MISSING_INDEX
from lit_ctr.sources.source import format_value

# The high bits of a float32 select a narrow interval. Most intervals lie within one segment, so a table
# lookup replaces the binary search. Only numbers in an interval that contains a knot need the search.
_INTERVAL_BITS = 17
_INTERVAL_STARTS = np.arange(0, 2**32, 2**_INTERVAL_BITS, dtype=np.uint32)
_INTERVAL_BOUNDS = np.array([_INTERVAL_STARTS, _INTERVAL_STARTS + (2**_INTERVAL_BITS - 1)]).view(np.float32)
_NEEDS_SEARCH = -1
_DECIMAL_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
_match_grouped_by_points = re.compile(GROUPED_BY_POINTS).match
_MIN_GROUPED_VALUES = 5
_THOUSANDS_POINT_MESSAGE = (
    "may use a point as the thousands separator, since the training values were all integers. "
    "Remove the separator"
)


@dataclass(frozen=True)
class QuantileGrid:
    """The empirical CDF of a training column, evaluated at the minimum and maximum of each bucket."""

    knots: tuple[float, ...]
    """The minima and maxima, ascending."""
    positions: tuple[float, ...]
    """The mid-rank of each knot, scaled to [-1, 1]."""
    buckets: tuple[int, ...]
    """The zero-based bucket of the values from each knot up to the next."""

    @classmethod
    def fit(cls, numbers: np.ndarray, counts: np.ndarray, bucket_count: int) -> QuantileGrid:
        """Fit equal-frequency buckets to `numbers`.

        A value with at least `1 / bucket_count` of the total count has a separate bucket.

        Args:
            numbers: The distinct values, ascending.
            counts: The count of each value.
            bucket_count: The approximate number of buckets.

        Returns:
            The fitted quantiles.
        """
        if not len(numbers):
            return cls((0.0,), (0.0,), (0,))
        is_frequent = counts * bucket_count >= counts.sum()
        rare_counts = np.where(is_frequent, 0, counts)
        rare_bucket_count = max(bucket_count - is_frequent.sum(), 1)
        rare_buckets = (np.cumsum(rare_counts) - rare_counts) * rare_bucket_count // max(rare_counts.sum(), 1)
        is_start = np.r_[True, (np.diff(rare_buckets) > 0) | is_frequent[1:] | is_frequent[:-1]]
        is_knot = is_start | np.r_[is_start[1:], True]
        ranks = (2 * np.cumsum(counts) - counts) / counts.sum() - 1
        return cls(*(tuple(array[is_knot].tolist()) for array in (numbers, ranks, np.cumsum(is_start) - 1)))


class QuantileTransformer:
    """Evaluates the quantiles of all numeric columns from one table of linear segments.

    Each column has a constant segment below its first knot, one segment from each knot on, and one for NaN,
    which sorts after infinity.

    Args:
        quantiles: The quantiles of each column.
    """

    def __init__(self, quantiles: list[QuantileGrid]) -> None:
        self._edges = [np.array([*column.knots, np.inf], np.float32) for column in quantiles]
        self._offsets = np.cumsum([0, *(len(edges) + 1 for edges in self._edges)])[:-1, None]
        segments = np.hstack([np.zeros((4, 0)), *map(_build_segments, quantiles)])
        self._codes = segments[0].astype(np.int32)
        self._starts, self._start_ranks, self._slopes = segments[1:]
        self._segment_tables = np.zeros((len(quantiles), 2 ** (32 - _INTERVAL_BITS)), np.int16)
        for segment_table, edges in zip(self._segment_tables, self._edges, strict=True):
            first_segments, last_segments = edges.searchsorted(_INTERVAL_BOUNDS, "right")
            segment_table[:] = np.where(first_segments == last_segments, first_segments, _NEEDS_SEARCH)

    def transform(self, numbers: np.ndarray, columns: slice) -> tuple[np.ndarray, np.ndarray]:
        """Bucketize and rank numbers.

        Args:
            numbers: A float32 array of shape (columns, rows), with NaN for a missing value.
            columns: The slice of `quantiles` that `numbers` belong to.

        Returns:
            The vocabulary indices of the buckets and the ranks in [-1, 1], each of shape (columns, rows).
        """
        tables = self._segment_tables[columns]
        table_offsets = np.arange(0, tables.size, tables.shape[1])[:, None]
        segments = tables.take((numbers.view(np.uint32) >> _INTERVAL_BITS) + table_offsets)
        needs_search = segments == _NEEDS_SEARCH
        for index in needs_search.any(axis=1).nonzero()[0].tolist():
            (rows,) = needs_search[index].nonzero()
            edges = self._edges[columns.start + index]
            segments[index][rows] = edges.searchsorted(numbers[index][rows], "right")
        return self._interpolate(numbers, segments + self._offsets[columns])

    def transform_scalars(self, numbers: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Apply `transform` to a few `numbers`, each of the column at the same index of `columns`."""
        edge_lists = map(self._edge_lists.__getitem__, columns.tolist())
        segments = np.fromiter(map(bisect_right, edge_lists, numbers.tolist(), strict=True), np.intp)
        return self._interpolate(numbers, segments + self._offsets.take(columns))

    @cached_property
    def _edge_lists(self) -> list[list[float]]:
        return [edges.tolist() for edges in self._edges]

    def _interpolate(self, numbers: np.ndarray, segments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ranks = np.fmin(numbers, np.float32(MAX_FLOAT32)) - self._starts.take(segments)
        ranks *= self._slopes.take(segments)
        ranks += self._start_ranks.take(segments)
        return self._codes.take(segments), ranks


def _build_segments(quantiles: QuantileGrid) -> np.ndarray:
    """Return the vocabulary index, start, start rank and slope of each segment, of shape (4, segments)."""
    return np.array(
        [
            np.r_[FIRST_TOKEN_INDEX, np.add(quantiles.buckets, FIRST_TOKEN_INDEX), MISSING_INDEX],
            np.r_[0, quantiles.knots, 0],
            np.r_[quantiles.positions[0], quantiles.positions, 0],
            np.r_[0, np.diff(quantiles.positions) / np.diff(quantiles.knots), 0, 0],
        ]
    )


class _NumericEncoder(GroupEncoder["NumericFeature"]):
    is_batched = True

    def __init__(self, features: list[NumericFeature], layout: BufferLayout) -> None:
        super().__init__(features, layout)
        self._transformer = QuantileTransformer([feature.quantiles for feature in features])

    def encode(self, partition: slice, task: EncodeTask) -> np.ndarray | None:
        parsed, buffer = self.read_features(partition, task), task.buffer
        numbers = np.array(parsed, float) if isinstance(parsed, list) else parsed.to_numpy()
        numbers = to_float32(numbers).reshape(-1, len(buffer.row_hashes))
        codes, ranks = self._transformer.transform(numbers, partition)
        buffer.codes[self.index_offsets[partition]] = codes
        buffer.values[self.value_offsets[partition]] = ranks
        return self.compute_hash_term(hash_numbers(numbers), partition) if task.hash_rows else None

    def encode_scalars(self, feature_indices: np.ndarray, parsed_values: list) -> np.ndarray:
        numbers = to_float32(np.array(parsed_values, float))
        words = np.empty((len(numbers), 2), np.uint32)
        words[:, 0], words.view(np.float32)[:, 1] = self._transformer.transform_scalars(
            numbers, feature_indices
        )
        return words


@dataclass(frozen=True, kw_only=True)
class NumericFeature(Column):
    """A number, encoded as an embedded quantile bucket and a dense rank."""

    kind = "numeric"
    option = "numeric"
    inference_order = 20
    encoder_class = _NumericEncoder
    index_count = 1

    quantiles: QuantileGrid
    text_is_missing: bool = False
    """Whether non-numeric text is a missing value. It is if the column also has a categorical feature, or
    would have one without its monotone constraint."""

    @classmethod
    def recognise(cls, profile: ColumnProfile) -> list[Column] | None:
        if profile.is_declared:
            role = "both" if "categorical" in profile.options else "number"
        elif (role := profile.numeric_role or "id") == "id":
            return None
        is_categorical, column, settings = role == "both", profile.column, profile.settings
        name = f"{column} (number)" if is_categorical else column
        kwargs: dict = {
            "name": name,
            "column": column,
            "number_format": profile.number_format,
            "text_is_missing": is_categorical or (profile.is_constrained and _has_placeholders(profile)),
        }
        if settings.numeric_encoding == "log_squared" and not profile.is_constrained:
            feature: Column = LogSquaredFeature(table=name, **kwargs)
        else:
            numbers, counts = sum_counts_by_number(to_float32(profile.numbers.to_numpy()), profile.counts)
            feature = cls(quantiles=QuantileGrid.fit(numbers, counts, settings.buckets), **kwargs)
        return [CategoricalFeature.from_profile(profile), feature] if is_categorical else [feature]

    @property
    def buckets(self) -> int:  # type: ignore[override]
        """The number of quantile buckets."""
        return self.quantiles.buckets[-1] + 1

    @property
    def flagged_indices(self) -> dict[str, tuple[int, ...]]:
        return {
            "empty": (MISSING_INDEX,),
            "out of range": (FIRST_TOKEN_INDEX, FIRST_TOKEN_INDEX + self.buckets - 1),
        }

    def read(self, values: pl.Series) -> pl.Series:
        numbers = parse_numbers(values, self._resolved_format, self.text_is_missing)
        if self._has_large_integers and values.dtype == pl.String:
            is_fractional = numbers.to_numpy() > np.floor(numbers.to_numpy())
            has_evidence = is_fractional.sum() >= _MIN_GROUPED_VALUES
            if has_evidence and values.filter(is_fractional).str.contains(GROUPED_BY_POINTS).all():
                raise_on_invalid(is_fractional, values, _THOUSANDS_POINT_MESSAGE)
        return numbers

    def read_scalar(self, value: object) -> object:
        if type(value) is str and not self.number_format.thousands_point and _DECIMAL_NUMBER.fullmatch(value):
            return float(value)
        return value if value is None or type(value) in (int, float) else NotImplemented

    def depends_on_other_rows(self, texts: Sequence[Any]) -> bool:
        # `read` rejects a thousands point only if several values have one.
        return self._has_large_integers and any(map(_match_grouped_by_points, filter(None, texts)))

    def get_notes(self) -> list[str]:
        return ["decimal comma"] if self.number_format.decimal_comma else []

    @cached_property
    def _has_large_integers(self) -> bool:
        """Whether all quantile knots are integers, and the largest is at least 1000."""
        knots = self.quantiles.knots
        return knots[-1] >= 1000 and all(map(float.is_integer, knots))

    @cached_property
    def _resolved_format(self) -> NumberFormat:
        """The number format for parsing.

        It parses 1,234 as 1.234 if all quantile knots are below 1000 in magnitude, and at least one has three
        or more decimal places.
        """
        knots = np.array(self.quantiles.knots)
        has_small_decimals = np.abs(knots).max() < 1000 and np.any(to_float32(knots.round(2)) != knots)
        bounds = self.number_format.bounds or not self.text_is_missing
        number_format = replace(self.number_format, bounds=bounds)
        if number_format.decimal_comma is None and has_small_decimals:
            return replace(number_format, decimal_comma=True)
        return number_format


def _has_placeholders(profile: ColumnProfile) -> bool:
    """Return whether a constrained column has text for missing numbers, such as "unknown".

    Raises:
        SettingsError: If the column is not numeric.
    """
    if not len(text := profile.values.filter(profile.numbers.is_null())):
        return False
    if profile.numeric_role is None:
        raise SettingsError(
            f"monotone_constraints names the column {profile.column!r}, which is not numeric: it has the "
            f"value {format_value(text.min())}. Convert it to numbers, or remove the constraint."
        )
    return profile.numeric_role != "number"


@dataclass(frozen=True, kw_only=True)
class LogSquaredFeature(TokenColumn):
    """A numeric feature that is tokenized as floor(ln(v)²) if v > 2, and as floor(v - 2) otherwise.

    The second formula keeps the integers up to 2 distinct.
    """

    kind = "log_squared"
    option = "numeric"

    text_is_missing: bool = False

    def read(self, values: pl.Series) -> pl.Series:
        parsed = parse_numbers(values, self.number_format, self.text_is_missing)
        numbers = to_float32(parsed.to_numpy()).astype(float)
        tokens = np.where(numbers > 2, np.log(numbers.clip(min=2)) ** 2, numbers.clip(min=-1e15) - 2)
        return pl.Series(np.floor(tokens), nan_to_null=True).cast(pl.Int64).cast(pl.String)
