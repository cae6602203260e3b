"""Recovering the numeric values of columns from encoded rows."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from lit_ctr.columns import FIRST_TOKEN_INDEX, Column, EncodedArrays, FeatureSpec
from lit_ctr.columns.categorical import CategoricalFeature
from lit_ctr.columns.numeric import LogSquaredFeature, NumericFeature
from lit_ctr.schema import MISSING_INDEX

MIN_NUMERIC_FRACTION = 0.8
"""The fraction of a categorical column's distinct tokens that must be numbers for it to count as numeric."""
_INSPECTED_TOKEN_COUNT = 50
_NUMBER_PATTERN = r"^[^\w-]*(-?\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?)\W*$"


def get_numeric_features(feature_spec: FeatureSpec) -> dict[str, Column]:
    """Return, by column, the feature that `decode_numbers` reads. Counts are often inferred categorical."""
    features: dict[str, Column] = {}
    for feature in feature_spec.features:
        if isinstance(feature, NumericFeature):
            features[feature.column] = feature
        elif isinstance(feature, CategoricalFeature | LogSquaredFeature) and not feature.buckets:
            tokens = feature_spec.vocabularies[feature.table].tokens.head(_INSPECTED_TOKEN_COUNT).drop_nulls()
            if len(tokens) > 1 and np.isfinite(_parse_tokens(tokens)).mean() >= MIN_NUMERIC_FRACTION:
                features.setdefault(feature.column, feature)
    return features


def decode_numbers(
    encoded: EncodedArrays, feature_spec: FeatureSpec, features: Iterable[Column]
) -> dict[str, np.ndarray]:
    """Return, by column, a float64 array of shape (rows,), with NaN where the value is missing or OOV."""
    return {feature.column: _decode_feature(encoded, feature_spec, feature) for feature in features}


def is_integer(numbers: np.ndarray) -> np.ndarray:
    """Return a mask of the `numbers` that are integers, within the float32 precision of encoded rows."""
    return np.abs(numbers - np.rint(numbers)) <= 1e-3 + 1e-6 * np.abs(numbers)


def _decode_feature(encoded: EncodedArrays, feature_spec: FeatureSpec, feature: Column) -> np.ndarray:
    indices = encoded["codes"][:, feature_spec.index_columns[feature.name].start]
    if isinstance(feature, NumericFeature):
        # The quantile transform is piecewise linear and strictly increasing, so it has an inverse.
        positions = encoded["values"][:, feature_spec.value_columns[feature.name].start]
        knots = np.array(feature.quantiles.knots)
        numbers = np.interp(positions, np.array(feature.quantiles.positions, np.float32), knots)
        return np.where(
            indices == MISSING_INDEX, np.nan, np.rint(numbers) if not (knots % 1).any() else numbers
        )
    tokens = feature_spec.vocabularies[feature.table or feature.name].tokens
    unique_indices, inverse = np.unique(indices, return_inverse=True)
    numbers = _parse_tokens(tokens.gather((unique_indices - FIRST_TOKEN_INDEX).clip(min=0)))
    return np.where(unique_indices >= FIRST_TOKEN_INDEX, numbers, np.nan)[inverse]


def _parse_tokens(tokens: pl.Series) -> np.ndarray:
    """Parse numeric tokens such as "3", "0,35" and "0.35%". A non-numeric token becomes NaN."""
    text = tokens.str.extract(_NUMBER_PATTERN).str.replace(",", ".", literal=True)
    numbers = text.cast(pl.Float64, strict=False).to_numpy()
    return np.where(np.abs(numbers) < 1e38, numbers, np.nan)
