"""Partial dependence: the mean prediction of a sample in which one numeric column is set to each value."""

from collections.abc import Iterable
from itertools import islice

import numpy as np
import polars as pl

from lit_ctr.columns import Column, EncodedArrays, FeatureSpec
from lit_ctr.columns.ages import AgeFeature
from lit_ctr.columns.numeric import LogSquaredFeature, NumericFeature
from lit_ctr.data.records import select_rows
from lit_ctr.nn import CTRNet
from lit_ctr.scoring import Predictor
from lit_ctr.scoring.background import compute_quantiles, encode_numbers, find_id_columns
from lit_ctr.scoring.column_mixing import ColumnMixer, take_encoded_rows

MAX_COLUMNS = 6
MAX_ROWS = 256
GRID_LEVELS = np.linspace(0.02, 0.98, 25)
"""The cumulative probabilities of the training quantiles at which a column is evaluated."""
_SCHEMA = {"column": pl.String, "value": pl.Float64, "prediction": pl.Float64}


def compute_partial_dependence(
    model: CTRNet, sample: EncodedArrays, ranked_columns: Iterable[str], label_index: int
) -> pl.DataFrame | None:
    """Compute the partial dependence on the first `MAX_COLUMNS` numeric columns of `ranked_columns`.

    Args:
        model: A trained model.
        sample: Encoded rows in random order, of which the first `MAX_ROWS` with a positive weight are used.
        ranked_columns: Input columns in descending order of importance.
        label_index: The index of the label to predict.

    Returns:
        The `prediction` for each `column` and ascending `value`, or None without a numeric column. The
        values of a timestamp column are ages in seconds.
    """
    encoder = model.require_encoder()
    id_columns = find_id_columns(encoder)
    grids = {
        feature.column: grid
        for feature in encoder.feature_spec.features
        if feature.column not in id_columns and len(grid := _build_grid(feature, encoder.feature_spec)) > 1
    }
    mixer, predictor = ColumnMixer(encoder), Predictor(encoder, model.predict_labels)
    weights = sample.get("weight", np.ones(len(sample["scenario"])))
    sample_indices = np.flatnonzero(weights)[:MAX_ROWS]
    rows = mixer.complete_arrays(select_rows(sample, sample_indices))
    tables = []
    for column in islice(filter(grids.__contains__, ranked_columns), MAX_COLUMNS):
        grid = grids[column]
        grid_rows = mixer.complete_arrays(encode_numbers(encoder, {column: grid}, len(grid)))
        row_indices, grid_indices = np.indices((len(sample_indices), len(grid))).reshape(2, -1)
        mixed = mixer.mix_rows(
            take_encoded_rows(rows, row_indices),
            take_encoded_rows(grid_rows, grid_indices),
            np.tile([name == column for name in mixer.columns], (len(row_indices), 1)),
        )
        predictions = predictor.predict_encoded(mixed).reshape(len(sample_indices), len(grid), -1)
        means = np.average(predictions[:, :, label_index].astype(np.float64), 0, weights[sample_indices])
        tables.append(pl.DataFrame([[column] * len(grid), grid, means], _SCHEMA, orient="col"))
    return pl.concat(tables) if tables else None


def _build_grid(feature: Column, feature_spec: FeatureSpec) -> np.ndarray:
    """Return ascending values in the training range of `feature`, or none if it is not numeric."""
    if isinstance(feature, NumericFeature | AgeFeature):
        return np.unique(compute_quantiles(feature.quantiles, GRID_LEVELS))
    if isinstance(feature, LogSquaredFeature):
        tokens = feature_spec.vocabularies[feature.table].tokens.drop_nulls().head(len(GRID_LEVELS))
        indices = tokens.cast(pl.Float64).to_numpy()
        return np.unique(np.where(indices > 0, np.ceil(np.exp(np.sqrt(indices.clip(0)))), indices + 2))
    return np.zeros(0)
