"""Fitting a feature spec on training rows, and extending it with new rows."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from tqdm.auto import tqdm

from lit_ctr.columns.categorical import TokenColumn
from lit_ctr.columns.column import Column, infer_features
from lit_ctr.columns.feature_spec import NON_FEATURE_ROLES, FeatureSpec, ScenarioKey
from lit_ctr.columns.hashing import compute_stable_hashes, salt_hashes
from lit_ctr.columns.labels import (
    POSITION_FORMAT,
    check_binary_labels,
    is_class_weighted,
    read_row_weights,
    read_targets,
    weights_to_row_counts,
)
from lit_ctr.columns.lists import MultiHotFeature
from lit_ctr.columns.numeric import NumericFeature
from lit_ctr.columns.padding import PADDING_ALIASES
from lit_ctr.columns.parallel_lists import ListLengths, link_parallel_lists
from lit_ctr.columns.parsing import annotate_errors, normalize_token, read_column, to_id_text
from lit_ctr.columns.profile import ColumnProfile
from lit_ctr.columns.settings import EncoderSettings, TimeUnit, get_default_min_count
from lit_ctr.columns.text.fitting import add_id_features, fit_text_features
from lit_ctr.columns.time_features import TimeFeature, resolve_time_format
from lit_ctr.columns.time_formats import get_distinct_values, may_be_timestamps
from lit_ctr.columns.timestamps import TimestampParser
from lit_ctr.columns.value_cache import ParsedValueCache
from lit_ctr.columns.vocabulary import ValueCounter, Vocabulary, derive_salt, sum_counts
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.sources import Chunk, Source
from lit_ctr.utils.threads import thread_map

MAX_SCENARIOS = 10_000
MAX_POSITIONS = 1_000
UNLISTED_REASON = "not in `features`"


def fit_feature_spec(
    source: Source,
    settings: EncoderSettings,
    value_cache: ParsedValueCache | None = None,
    tables: Sequence[pl.DataFrame] = (),
    fitted_features: Sequence[Column] = (),
) -> FeatureSpec:
    """Infer and fit the features of a dataset.

    One pass counts the values of every column. If there are list columns, a second pass counts their items.

    Args:
        source: The training rows.
        settings: The declared column types and roles.
        value_cache: If given, it is filled during the first pass, so that encoding does not reparse `source`.
        tables: The rows of each feature table in `source`, including those that no training row matches.
        fitted_features: Features that the caller has fitted. Their columns are not read.

    Returns:
        The fitted spec.

    Raises:
        DataError: If `source` has no rows, no usable column or an invalid value.
        SettingsError: If `time_unit` is set without `time`.
    """
    settings = settings.resolve_column_names(source)
    if settings.time_unit and not settings.time:
        raise SettingsError(
            f"`time_unit={settings.time_unit!r}` requires `time`. Set `time` to the timestamp column."
        )
    unused_columns = {
        column: role for column in source.columns if (role := _get_non_feature_role(column, settings))
    }
    skipped_columns = {*unused_columns, *(feature.column for feature in fitted_features)}
    columns = [column for column in source.columns if column not in skipped_columns]
    # The cache also needs a value index for each row's group.
    metadata_columns = filter(
        None, (settings.time or None, settings.position, settings.group if value_cache else None)
    )
    profiler = _DatasetProfiler(source, [*columns, *metadata_columns], settings, value_cache)
    source.reject_nested_values(profiler.get_non_null_columns(), allow_fields=False)
    inferred = profiler.infer_column_features(columns)
    unused_columns |= {column: reason for column, reason in inferred.items() if isinstance(reason, str)}
    features = [feature for column in columns if column not in unused_columns for feature in inferred[column]]
    features = add_id_features(features, profiler.create_profile, source, tables)
    features += fitted_features
    _check_features(features, unused_columns, source.name)
    features, text_embedders = fit_text_features(features, profiler.create_profile, source.name, tables)
    features = profiler.fit_list_features([profiler.fit_padding(feature) for feature in features])
    token_counts = profiler.count_tokens(features)
    feature_spec = FeatureSpec(
        settings=settings,
        min_count=settings.min_count or get_default_min_count(profiler.row_count),
        features=tuple(features),
        unused_columns=unused_columns,
        vocabularies={feature.table: Vocabulary() for feature in features if feature.table},
        salt=derive_salt({table: counts["hash"].to_numpy() for table, counts in token_counts.items()}),
        timestamp_parser=profiler.infer_timestamp_parser(features),
        positions=profiler.collect_positions(),
        row_count=profiler.row_count,
        text_embedders=text_embedders,
    )
    return profiler.extend_spec(feature_spec, token_counts)


def extend_feature_spec(feature_spec: FeatureSpec, source: Source) -> FeatureSpec:
    """Return a copy of `feature_spec` with the new tokens and scenarios of `source`."""
    features = [feature for feature in feature_spec.features if feature.table and not feature.buckets]
    scalar_columns = [feature.column for feature in features if not feature.has_items]
    profiler = _DatasetProfiler(source, scalar_columns, feature_spec.settings)
    profiler.fit_list_features(features)
    return profiler.extend_spec(feature_spec, profiler.count_tokens(features))


def infer_timestamp_parser(
    source: Source, column: str, time_unit: TimeUnit | None = None, time_format: str | None = None
) -> TimestampParser | None:
    """Infer the parser that a fit with `time=column` would use.

    Args:
        source: The rows.
        column: The timestamp column.
        time_unit: The unit of numeric timestamps, or None to infer it.
        time_format: The strptime pattern of text timestamps, or None to infer it.

    Returns:
        The parser, or None if `column` does not hold timestamps.
    """
    settings = EncoderSettings(time=column, time_unit=time_unit, time_format=time_format)
    return _DatasetProfiler(source, [column], settings).infer_timestamp_parser([])


def _get_non_feature_role(column: str, settings: EncoderSettings) -> str | None:
    """Return the role that excludes `column` from the features, or None if it may be a feature."""
    is_allowed = settings.is_allowed_feature(column)
    is_declared = is_allowed and column in settings.declared_columns
    options = set() if is_declared else settings.get_column_options(column)
    default_role = "ignored" if "ignore" in options else None if is_allowed else UNLISTED_REASON
    return next((role for role in NON_FEATURE_ROLES if role in options), default_role)


def _is_id_column(settings: EncoderSettings, column: str, values: pl.Series, counts: np.ndarray) -> bool:
    """Return whether `column` is a declared id, or over 1% of `values` recur and are not timestamps."""
    options = settings.get_column_options(column)
    if "hashed" not in options and ("categorical" in options or column in settings.id_columns):
        return True
    has_duplicates = bool(np.mean(counts > 1) > 0.01)
    return has_duplicates and options <= {"group"} and not may_be_timestamps(values.tail(1000))


def _check_features(features: list[Column], unused_columns: Mapping[str, str], source_name: str) -> None:
    if not features:
        reasons = ", ".join(f"{column!r} ({reason})" for column, reason in unused_columns.items())
        raise DataError(
            f"{source_name} has no feature columns: {reasons}. Add a feature column, or declare one in "
            "`categorical` or `numeric`."
        )
    name, count = Counter(feature.name for feature in features).most_common(1)[0]
    if count > 1:
        raise DataError(
            f"{source_name}: column {name!r} has the same name as a field derived from another column. "
            "Rename the column."
        )


def _get_natural_sort_key(tokens: ScenarioKey) -> list[str]:
    """Return a key that sorts integer `tokens` numerically, so that 2 precedes 10."""
    return [(token or "").rjust(20 * (token or "").isdigit()) for token in tokens]


class _DatasetProfiler:
    """Counts the values of `columns` and the scenario keys on construction, and fits features from them."""

    def __init__(
        self,
        source: Source,
        columns: list[str],
        settings: EncoderSettings,
        value_cache: ParsedValueCache | None = None,
    ) -> None:
        self._source, self._settings = source, settings
        # Class weights are not counts: a single upweighted negative would reach `min_count`, and the
        # out-of-vocabulary embedding would be trained on positives only.
        self._is_weighted = bool(settings.weight_columns) and not is_class_weighted(source, settings)
        self._counters = {
            column: ValueCounter(partial(_is_id_column, settings, column)) for column in columns
        }
        self._item_counters: dict[str, ValueCounter] = {}
        self._scenario_keys: set[ScenarioKey] = set()
        self._record_count = 0
        self.row_count = 0
        """The weighted count: a record of weight n counts as n rows."""
        chunks = self._iter_chunks(columns or settings.labels, "Counting values", value_cache)
        for chunk, row_counts in chunks:
            self.row_count += int(row_counts.sum())
            self._record_count += len(row_counts)
            count_values = partial(self._count_values, chunk, row_counts)
            value_indices = self._map_columns(count_values, list(self._counters))
            self._add_scenario_keys(chunk, row_counts > 0)
            if value_cache:
                value_cache.write_chunk(chunk, value_indices, read_targets(chunk, settings))
        if not self.row_count:
            reason = ": every training row has a weight of 0" if self._record_count else " has no rows"
            raise DataError(f"{source.name}{reason}.")
        distinct = self._map_columns(
            lambda column: self._counters[column].finalize_counts(), list(self._counters)
        )
        if value_cache:
            value_cache.distinct_values = {
                column: values for column, values in distinct.items() if values is not None
            }

    def get_non_null_columns(self) -> list[str]:
        """Return the counted columns that have at least one value."""
        return [column for column, counter in self._counters.items() if len(counter.counts)]

    def infer_column_features(
        self, columns: Sequence[str], has_decimal_commas: bool = False
    ) -> dict[str, Any]:
        """Return the features of each of `columns`, or the reason for excluding the column.

        If any column has decimal commas, the numeric columns are inferred again with `has_decimal_commas`.
        """
        categorical_columns = self._source.get_categorical_columns()

        def infer_column(column: str) -> Any:
            is_categorical = column in categorical_columns
            counter = self._counters[column]
            return infer_features(
                ColumnProfile(column, counter, self._settings, has_decimal_commas, is_categorical)
            )

        inferred = self._map_columns(infer_column, columns)
        numeric_features = [
            feature
            for features in inferred.values()
            for feature in features
            if isinstance(feature, NumericFeature)
        ]
        if not has_decimal_commas and any(
            feature.number_format.decimal_comma for feature in numeric_features
        ):
            numeric_columns = [feature.column for feature in numeric_features]
            inferred |= self.infer_column_features(numeric_columns, has_decimal_commas=True)
        return inferred

    def create_profile(self, column: str) -> ColumnProfile:
        return ColumnProfile(column, self._counters[column], self._settings)

    def fit_padding(self, feature: Column) -> Column:
        """Infer the padding of a list `feature`. An id that occurs in its item column is not padding."""
        if not isinstance(feature, MultiHotFeature):
            return feature
        known_items: list[str] = []
        if feature.is_history:
            items = self._counters[feature.table].counts["value"]
            known_items = items.filter(items.is_in(PADDING_ALIASES["0"] + PADDING_ALIASES["-1"])).to_list()
        with annotate_errors(self._source.name, feature.column):
            return feature.fit_padding(self._counters[feature.column].counts["value"], known_items)

    def fit_list_features(self, features: list[Column]) -> list[Column]:
        """Count the items of the list features among `features`, and return `features` with those fitted."""
        list_features = {
            feature.name: feature for feature in features if isinstance(feature, MultiHotFeature)
        }
        if not list_features:
            return features
        counters = self._item_counters = {name: ValueCounter(lambda *_: True) for name in list_features}
        list_lengths = {name: ListLengths() for name in list_features}
        columns = [feature.column for feature in list_features.values()]
        for chunk, row_counts in self._iter_chunks(columns, "Counting items"):
            for name, feature in list_features.items():
                with read_column(chunk, feature.column) as values:
                    items, lengths = feature.extract_items(values)
                    counters[name].add(items, row_counts.repeat(lengths))
                list_lengths[name].add(lengths[row_counts > 0])
        fitted = {}
        for name, feature in list_features.items():
            counters[name].finalize_counts()
            fitted[name] = feature.fit_items(counters[name], list_lengths[name].maximum)
        fitted = link_parallel_lists(fitted, list_lengths, counters)
        return [fitted.get(feature.name, feature) for feature in features]

    def count_tokens(self, features: Sequence[Column]) -> dict[str, pl.DataFrame]:
        """Return the `value`, `count` and stable `hash` of the tokens of each vocabulary of `features`."""
        features_by_table: dict[str, list[TokenColumn]] = {}
        for feature in features:
            if isinstance(feature, TokenColumn) and not feature.buckets:
                features_by_table.setdefault(feature.table, []).append(feature)

        def count_table_tokens(table: str) -> pl.DataFrame:
            frames = []
            for feature in features_by_table[table]:
                counter = self._item_counters.get(feature.name) or self._counters[feature.column]
                with annotate_errors(self._source.name, feature.column):
                    frames.append(feature.count_tokens(counter))
            counts = frames[0] if len(frames) == 1 else sum_counts(pl.concat(frames))
            return counts.with_columns(hash=compute_stable_hashes(counts["value"]))

        return self._map_columns(count_table_tokens, list(features_by_table))

    def infer_timestamp_parser(self, features: Sequence[Column]) -> TimestampParser | None:
        """Return the parser of the `time` column, reusing the format of its time feature in `features`."""
        if not (column := self._settings.time):
            return None
        known_formats = (
            feature.format
            for feature in features
            if feature.column == column and isinstance(feature, TimeFeature)
        )
        values = self._counters[column].counts["value"]
        with annotate_errors(self._source.name, column):
            format_name = next(known_formats, None) or resolve_time_format(
                column, get_distinct_values(values), self._settings
            )
        return TimestampParser(column, format_name) if format_name else None

    def collect_positions(self) -> tuple[str, ...]:
        """Return the `MAX_POSITIONS` most frequent values of the `position` column, in natural order."""
        if not (column := self._settings.position):
            return ()
        values = self._counters[column].counts.top_k(MAX_POSITIONS, by=["count", "value"])["value"]
        with annotate_errors(self._source.name, column):
            tokens = {normalize_token(value, POSITION_FORMAT) for value in values}
        return tuple(sorted(filter(None, tokens), key=lambda token: _get_natural_sort_key((token,))))

    def extend_spec(self, spec: FeatureSpec, token_counts: dict[str, pl.DataFrame]) -> FeatureSpec:
        """Return `spec` with the new scenarios and with `token_counts`, whose hashes are salted in place."""
        for table, counts in token_counts.items():
            token_counts[table] = counts.with_columns(hash=salt_hashes(counts["hash"].to_numpy(), spec.salt))
        formats = [spec.get_feature(column).number_format for column in self._settings.scenario]
        keys = {tuple(map(normalize_token, values, formats, strict=True)) for values in self._scenario_keys}
        scenarios = (*spec.scenarios, *sorted(keys - set(spec.scenarios), key=_get_natural_sort_key))
        self._check_scenario_count(len(scenarios), self._source.name)
        return replace(spec.extend_vocabularies(token_counts, self.row_count), scenarios=scenarios)

    def _map_columns[T](self, function: Callable[[str], T], columns: Sequence[str]) -> dict[str, T]:
        """Apply `function` to `columns` in parallel, adding the column name to errors."""

        def process_column(column: str) -> T:
            with annotate_errors(self._source.name, column):
                return function(column)

        return dict(zip(columns, thread_map(process_column, columns, self._record_count), strict=True))

    def _iter_chunks(
        self, columns: Sequence[str], description: str, value_cache: ParsedValueCache | None = None
    ) -> Iterator[tuple[Chunk, np.ndarray]]:
        """Yield each chunk of `columns`, and the number of training rows that each record represents."""
        settings, offset = self._settings, 0
        if value_cache:  # The cache stores the validation rows too, which get a row count of 0.
            chunks = value_cache.source.chunks([*columns, *settings.labels, *settings.weight_columns])
            chunks = check_binary_labels(chunks, settings)
        else:
            chunks = self._source.chunks([*columns, *(settings.weight_columns if self._is_weighted else ())])
        with tqdm(
            desc=description, unit=" rows", unit_scale=True, disable=None, delay=1, leave=False
        ) as progress_bar:
            for chunk in chunks:
                size = len(chunk.frame)
                weights = read_row_weights(chunk, settings) if self._is_weighted else np.ones(size)
                row_counts = weights_to_row_counts(weights)
                if value_cache:
                    row_counts = row_counts * ~value_cache.get_holdout_mask(offset, size)
                yield chunk, row_counts
                offset += size
                progress_bar.update(size)

    def _count_values(self, chunk: Chunk, row_counts: np.ndarray, column: str) -> np.ndarray | None:
        with read_column(chunk, column) as values:
            comma_may_be_decimal = chunk.decimal_comma_overrides.get(column, chunk.comma_may_be_decimal)
            return self._counters[column].add(values, row_counts, comma_may_be_decimal)

    def _add_scenario_keys(self, chunk: Chunk, is_counted: np.ndarray) -> None:
        text_columns = {}
        for index, column in enumerate(self._settings.scenario):
            with read_column(chunk, column) as values:
                text_columns[str(index)] = to_id_text(values).filter(is_counted)
        self._scenario_keys.update(pl.DataFrame(text_columns).unique().rows() if text_columns else ())
        self._check_scenario_count(len(self._scenario_keys), chunk.name)

    def _check_scenario_count(self, count: int, source_name: str) -> None:
        if count > MAX_SCENARIOS:
            raise DataError(
                f"{source_name}: `scenario={list(self._settings.scenario)}` exceeds the limit of "
                f"{MAX_SCENARIOS:,} scenarios. Use low-cardinality columns, such as a page or a segment, "
                "and remove id columns from `scenario`."
            )
