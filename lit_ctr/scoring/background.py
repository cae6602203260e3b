"""The default background of contributions: synthetic rows that follow each column's training distribution.

They are derived from the encoder's aggregates on each call, so a model stores no training row.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from lit_ctr.columns import FIRST_TOKEN_INDEX, EncodedArrays, FeatureSpec, TokenColumn
from lit_ctr.columns.ages import AgeFeature
from lit_ctr.columns.lists import MultiHotFeature
from lit_ctr.columns.numeric import NumericFeature, QuantileGrid
from lit_ctr.encoder import Encoder, IndexFrequencies
from lit_ctr.feature_store.feature_tables import FeatureTable
from lit_ctr.feature_store.item_lists import get_item_list_parsers
from lit_ctr.feature_store.keyed_state import NEVER
from lit_ctr.feature_store.target_encoding import MIN_CARDINALITY
from lit_ctr.schema import MISSING_INDEX, OOV_INDEX
from lit_ctr.scoring.shapley import generate_permutations
from lit_ctr.sources import Chunk

QUANTILE_COUNT = 64
"""The number of values that represent the training distribution of a categorical column."""
_PRIOR_ROWS = 10
"""The weight, in rows, of the global label mean in the smoothed mean of a value."""
_UNSEEN_HASH = 1
"""An entity hash that no value has. 0 is the missing value, which has its own statistics."""


def compute_index_frequencies(feature_spec: FeatureSpec, encoded: EncodedArrays) -> IndexFrequencies:
    """Summarize each categorical feature of the `encoded` training rows by at most `QUANTILE_COUNT` values.

    The values are in ascending order of their mean first label, so that even a few evenly spaced quantiles
    have about the mean effect of the column.
    """
    labels = encoded["label"].reshape(len(encoded["codes"]), -1)[:, 0].astype(np.float64)
    is_labeled = ~np.isnan(labels)
    label_mean = float(np.nansum(labels)) / max(int(is_labeled.sum()), 1)
    residuals = np.nan_to_num(labels - label_mean)
    quantile_rows = (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT * len(labels)
    frequencies = {}
    for feature in _select_token_features(feature_spec):
        codes = encoded["codes"][:, feature_spec.index_columns[feature.name].start]
        indices, inverse, counts = np.unique(codes, return_inverse=True, return_counts=True)
        order = np.argsort(np.bincount(inverse, residuals) / (counts + _PRIOR_ROWS), stable=True)
        ranks = counts[order].cumsum().searchsorted(quantile_rows)
        ranks, quantile_counts = np.unique(ranks, return_counts=True)
        fractions = quantile_counts / QUANTILE_COUNT
        frequencies[feature.name] = list(zip(indices[order[ranks]].tolist(), fractions.tolist(), strict=True))
    return frequencies


def build_background(encoder: Encoder, row_count: int) -> EncodedArrays:
    """Return a Latin hypercube sample of `row_count` encoded rows.

    Numbers, ages and categorical values are at evenly spaced quantiles, and are missing at their training
    rate. Ids without a vocabulary entry are unseen. Lists, text and vectors are those of a sample of their
    feature table, or else missing. Histories in a list are missing. The time is that at which the
    point-in-time features are up to date.
    """
    feature_spec = encoder.feature_spec

    def generate_levels(feature_name: str) -> np.ndarray:
        return (generate_permutations(feature_name, 1, row_count)[0] + 0.5) / row_count

    numbers: dict[str, np.ndarray] = {}
    for feature in feature_spec.features:
        if isinstance(feature, NumericFeature | AgeFeature):
            present_rate = 1 - _get_missing_rate(encoder, feature.column)
            levels = generate_levels(feature.name)
            quantiles = compute_quantiles(feature.quantiles, levels / (present_rate or 1))
            numbers[feature.column] = np.where(levels < present_rate, quantiles, np.nan)
    encoded = encode_numbers(encoder, numbers, row_count)
    for table in encoder.preprocessor.feature_tables.tables.values():
        _write_table_content(encoded, feature_spec, table)
    number_columns = numbers.keys() - find_id_columns(encoder)
    for feature in _select_token_features(feature_spec):
        if feature.column not in number_columns:
            _write_tokens(encoded, encoder, feature, generate_levels(feature.name))
    column_encoder, point_in_time = encoder.preprocessor.column_encoder, encoder.point_in_time_view
    encoded["scenario"] = column_encoder.find_scenarios(
        encoded["codes"][:, column_encoder.scenario_columns].T
    )
    if point_in_time and (watermark := point_in_time.state.latest_timestamp) > NEVER:
        encoded["time"] = np.full(row_count, watermark + point_in_time.state.config.delay)
    return encoded


def encode_numbers(encoder: Encoder, numbers: Mapping[str, np.ndarray], row_count: int) -> EncodedArrays:
    """Encode rows that have only numeric values.

    Args:
        encoder: The encoder of the model.
        numbers: By column, values of shape (rows,). For a timestamp column they are ages in seconds.
        row_count: The number of rows.

    Returns:
        The encoded rows, in which all other columns are missing.
    """
    feature_spec = encoder.feature_spec
    features = [feature for feature in feature_spec.features if feature.column in numbers]
    age_features = {feature.column: feature for feature in features if isinstance(feature, AgeFeature)}
    # A column of dotted ids rejects floats.
    text_columns = {feature.column for feature in features if feature.number_format.dotted_ids}
    columns = {
        column: pl.Series(values, nan_to_null=True).cast(pl.String if column in text_columns else pl.Float64)
        for column, values in numbers.items()
        if column not in age_features
    }
    nulls = pl.Series(dtype=pl.String).clear(row_count)
    null_frame = pl.DataFrame(dict.fromkeys(encoder.input_columns or encoder.optional_columns, nulls))
    null_chunk = Chunk(null_frame, "the background", np.arange(1, 1 + row_count))
    encoded, column_encoder = (
        encoder.preprocessor.transform_chunk(null_chunk),
        encoder.preprocessor.column_encoder,
    )
    # The numbers bypass the preprocessor, which would join a feature table on a numeric key.
    chunk = replace(null_chunk, frame=pl.DataFrame(columns))
    buffer = column_encoder.encode_features(chunk, False, frozenset(columns))
    for name, indices in feature_spec.get_array_columns(columns).items():
        if indices:
            encoded[name][:, indices] = getattr(buffer, name)[indices].T
    for column, feature in age_features.items():
        codes, ranks = feature.encode_ages(np.zeros(row_count), numbers[column])
        encoded["codes"][:, feature_spec.index_columns[feature.name].start] = codes
        encoded["values"][:, feature_spec.value_columns[feature.name].start] = ranks
    return encoded


def find_id_columns(encoder: Encoder) -> set[str]:
    """Return the columns that identify an entity, even if they also have a numeric feature."""
    key_columns = encoder.preprocessor.feature_tables.key_columns
    return {*key_columns, *encoder.settings.id_columns, *encoder.high_churn_features}


def compute_quantiles(grid: QuantileGrid, levels: np.ndarray) -> np.ndarray:
    """Return the values of `grid` at the cumulative probabilities `levels`. Integers remain integers."""
    # `positions` are mid-ranks. The first knot of a bucket directly follows the previous knot, so its rows
    # extend as far above its mid-rank as below it. Any other knot is a rare value, without ties.
    rank_ranges, upper_rank, previous_bucket = [], -1.0, -1
    for position, bucket in zip(grid.positions, grid.buckets, strict=True):
        lower_rank = upper_rank if bucket != previous_bucket else max(position, upper_rank)
        upper_rank, previous_bucket = max(2 * position - lower_rank, lower_rank), bucket
        rank_ranges += [lower_rank, upper_rank]
    quantiles = np.interp(2 * levels - 1, rank_ranges, np.repeat(grid.knots, 2))
    return quantiles.round() if np.array_equal(grid.knots, np.round(grid.knots)) else quantiles


def _select_token_features(feature_spec: FeatureSpec) -> list[TokenColumn]:
    """Return the features that have one vocabulary index per row."""
    features = feature_spec.features
    return [feature for feature in features if isinstance(feature, TokenColumn) and not feature.has_items]


def _get_missing_rate(encoder: Encoder, column: str) -> float:
    return encoder.training_flag_rates.get("empty", {}).get(column, 0.0)


def _write_table_content(encoded: EncodedArrays, feature_spec: FeatureSpec, table: FeatureTable) -> None:
    """Copy the lists, text and vectors of a uniform sample of `table`, except for histories."""
    excluded_columns = {*get_item_list_parsers(feature_spec)} | {
        feature.column
        for feature in feature_spec.features
        if isinstance(feature, NumericFeature | AgeFeature)
        or (isinstance(feature, MultiHotFeature) and feature.is_history)
    }
    row_indices = _sample_table_rows(table, len(encoded["codes"]))
    table_columns = feature_spec.get_array_columns(table.columns)
    for name, indices in feature_spec.get_array_columns(set(table.columns) - excluded_columns).items():
        if indices:
            rows = table.take_rows(name, row_indices)
            encoded[name][:, indices] = rows[:, np.searchsorted(table_columns[name], indices)]


def _sample_table_rows(table: FeatureTable, row_count: int) -> np.ndarray:
    """Return the rows whose key hashes follow evenly spaced values, which an update rarely changes."""
    targets = 1 + np.arange(row_count, dtype=np.uint64) * np.uint64((2**64 - 1) // row_count)
    distances = []
    for layer in table.layers:
        if len(keys := layer.arrays["key"][1:]):
            distances.append(keys.take(keys.searchsorted(targets), mode="wrap") - targets)
    keys = targets + np.min(distances, axis=0) if distances else targets
    return table.find_row_indices(keys, np.full(row_count, np.inf) if table.is_versioned else None)


def _write_tokens(encoded: EncodedArrays, encoder: Encoder, feature: TokenColumn, levels: np.ndarray) -> None:
    """Set `feature` to its values at the cumulative probabilities `levels`, of shape (rows,)."""
    feature_spec = encoder.feature_spec
    if (frequencies := encoder.index_frequencies.get(feature.name)) is None:
        # A vocabulary is sorted by frequency, so its first value is the mode.
        is_id = feature_spec.count_vocabulary_indices(feature) >= MIN_CARDINALITY
        missing_rate = _get_missing_rate(encoder, feature.column)
        frequencies = [(MISSING_INDEX, missing_rate), (OOV_INDEX if is_id else FIRST_TOKEN_INDEX, 1.0)]
    cumulative = np.cumsum([frequency for _, frequency in frequencies])
    codes = np.array([*(index for index, _ in frequencies), OOV_INDEX])[cumulative.searchsorted(levels)]
    hashes = np.where(codes == MISSING_INDEX, 0, _UNSEEN_HASH).astype(np.uint64)
    vocabulary = feature_spec.vocabularies[feature.table]
    for row_index in np.flatnonzero(codes >= FIRST_TOKEN_INDEX):
        offset = int(codes[row_index]) - FIRST_TOKEN_INDEX
        if offset < len(vocabulary) and vocabulary.tokens[offset] is not None:
            hashes[row_index] = vocabulary.hashes[offset]
        else:  # The value is hashed, high-churn, without an embedding, or deleted.
            codes[row_index] = OOV_INDEX
    encoded["codes"][:, feature_spec.index_columns[feature.name].start] = codes
    if feature.name in feature_spec.entity_columns:
        encoded["hashes"][:, feature_spec.entity_columns.index(feature.name)] = hashes
