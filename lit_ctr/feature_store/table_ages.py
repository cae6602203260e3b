"""Fitting the timestamp columns of feature tables as ages at each row's time."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lit_ctr.columns import CategoricalFeature, Column, EncoderSettings, FeatureSpec, TimestampParser
from lit_ctr.columns.ages import AgeFeature
from lit_ctr.columns.numeric import QuantileGrid
from lit_ctr.columns.parsing import get_column, read_column, to_float32, to_text
from lit_ctr.columns.profile import sum_counts_by_number
from lit_ctr.columns.time_features import CONSTANT_COMPONENTS_REASON, TimeFeature, resolve_time_format
from lit_ctr.columns.time_formats import UNIT_SECONDS, YEAR, get_distinct_values, parse_timestamps
from lit_ctr.errors import DataError
from lit_ctr.feature_store.raw_table import RawTable
from lit_ctr.sources import Source
from lit_ctr.sources.source import normalize_column_name

MAX_FUTURE_FRACTION = 0.1
"""The maximum fraction of training rows that may precede their timestamp in an undeclared column.

Above it, the column was written after the rows, like a user's latest click. Then even the absence of an age
reveals later events.
"""
_AGE_MASK = np.uint32(0xFFFF_E000)
"""Keeps 10 bits of a float32 mantissa, which bounds the number of distinct ages."""
_MIN_UNIX_TIME = 25 * YEAR


def find_constrained_timestamps(settings: EncoderSettings, tables: Sequence[RawTable]) -> dict[str, str]:
    """Map each of `settings.monotone_constraints` that is a timestamp of `tables` to its name there."""
    names = {normalize_column_name(name): name for name in settings.monotone_constraints}
    timestamp_columns = {}
    for table in tables:
        for column in table.columns:
            if (name := names.get(normalize_column_name(column))) is not None:
                with read_column(table.rows, column) as values:
                    if resolve_time_format(column, get_distinct_values(to_text(values)), settings):
                        timestamp_columns[name] = column
    return timestamp_columns


def fit_age_features(
    feature_spec: FeatureSpec,
    source: Source,
    tables: Sequence[RawTable],
    constrained_columns: Collection[str],
) -> FeatureSpec:
    """Replace the features of each timestamp column of `tables` with its age.

    Args:
        feature_spec: The features that were inferred from `source`.
        source: The training rows, joined with `tables`.
        tables: The feature tables.
        constrained_columns: The columns with a monotone constraint. Their age is their only feature, and a
            later timestamp than the row's is not a missing value, which would be unordered.

    Returns:
        The updated spec, or `feature_spec` if the rows have no Unix or calendar time.

    Raises:
        DataError: If no feature remains.
    """
    parser = feature_spec.timestamp_parser
    formats = _find_timestamp_formats(feature_spec, tables) if parser else {}
    if not (parser and formats):
        return feature_spec
    age_counts, latest_time = _count_ages(source, parser, formats)
    if parser.format in UNIT_SECONDS and latest_time < _MIN_UNIX_TIME:
        return feature_spec  # Elapsed times have an unknown origin.

    features, unused_columns = list(feature_spec.features), dict(feature_spec.unused_columns)
    for column, (ages, counts) in age_counts.items():
        index = next((index for index, old in enumerate(features) if old.column == column), len(features))
        old_features = [feature for feature in features if feature.column == column]
        # Numbers in the range of Unix times may be ids, and keep their embeddings.
        new_features: list[Column] = [old for old in old_features if isinstance(old, CategoricalFeature)]
        text_is_missing, is_constrained = bool(new_features), column in constrained_columns
        if is_constrained:
            new_features.clear()
        is_known_in_advance = column in feature_spec.settings.numeric
        is_known = is_known_in_advance | (ages >= 0)
        future_fraction = counts[~is_known].sum() / (counts.sum() or 1)
        if future_fraction <= MAX_FUTURE_FRACTION:
            age_feature = AgeFeature(
                name=f"{column} (age)",
                column=column,
                format=formats[column],
                quantiles=QuantileGrid.fit(ages[is_known], counts[is_known], feature_spec.settings.buckets),
                text_is_missing=text_is_missing,
                allows_future=is_known_in_advance or is_constrained,
            )
            new_features.append(age_feature)
        features[index : index + len(old_features)] = new_features
        unused_columns.pop(column, None)
        if not new_features:
            unused_columns[column] = f"later than {future_fraction:.0%} of the rows, so it may leak labels"
    if not features:
        reasons = ", ".join(f"{column!r} ({unused_columns[column]})" for column in formats)
        raise DataError(f"{source.name} has no feature columns: {reasons}. Add a feature column.")
    vocabularies = {
        feature.table: feature_spec.vocabularies[feature.table] for feature in features if feature.table
    }
    return replace(
        feature_spec, features=tuple(features), unused_columns=unused_columns, vocabularies=vocabularies
    )


def _find_timestamp_formats(feature_spec: FeatureSpec, tables: Sequence[RawTable]) -> dict[str, str]:
    """Return the format of each timestamp column of `tables` that is not ignored or declared as an id."""
    settings, formats = feature_spec.settings, {}
    inferred = {
        feature.column: feature.format
        for feature in feature_spec.features
        if isinstance(feature, TimeFeature)
    }
    for table in tables:
        for column in table.columns:
            is_declared = settings.get_column_options(column) == {"numeric"} and settings.is_allowed_feature(
                column
            )
            if column in inferred:
                formats[column] = inferred[column]
            elif is_declared or feature_spec.unused_columns.get(column) == CONSTANT_COMPONENTS_REASON:
                values = get_distinct_values(to_text(get_column(table.rows, column)))
                if is_declared and not values.cast(float, strict=False).is_null().all():
                    continue  # A declared number stays a number, even in the range of Unix times.
                with read_column(table.rows, column):
                    if len(values) > 1 and (format_name := resolve_time_format(column, values, settings)):
                        formats[column] = format_name
    return formats


def _count_ages(
    source: Source, parser: TimestampParser, formats: Mapping[str, str]
) -> tuple[dict[str, tuple[np.ndarray, np.ndarray]], float]:
    """Return each column's distinct rounded ages with their counts, and the latest time of `source`."""
    age_counts = dict.fromkeys(formats, (np.zeros(0, np.float32), np.zeros(0)))
    latest_time = -np.inf
    for chunk in source.chunks([parser.column, *formats]):
        row_times = parser.parse(chunk, parser.column)
        latest_time = np.fmax.reduce(row_times, initial=latest_time)
        for column, (ages, counts) in age_counts.items():
            with read_column(chunk, column) as values:
                new_ages = to_float32(row_times - parse_timestamps(values, formats[column], True))
            rounded_ages = (new_ages.view(np.uint32) & _AGE_MASK).view(np.float32)
            age_counts[column] = sum_counts_by_number(
                np.r_[ages, rounded_ages], np.r_[counts, np.ones(len(rounded_ages))]
            )
    return age_counts, float(latest_time)
