"""Leakage through per-entity statistics that were computed over the training rows themselves.

An item's total clicks include the label of each row that has them as a feature. A per-row test cannot
distinguish such a column from a valid predictor, so these tests compare each entity's column values with its
label totals in the dataset.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from lit_ctr.columns import FIRST_TOKEN_INDEX, Column, EncodedArrays, FeatureSpec
from lit_ctr.columns.categorical import CategoricalFeature
from lit_ctr.columns.hashing import NOT_FOUND, HashTable, mix_hashes
from lit_ctr.columns.numeric import NumericFeature
from lit_ctr.data.leakage.decoding import decode_numbers, get_numeric_features, is_integer
from lit_ctr.data.leakage.dispersion import MIN_GROUP_COUNT, DispersionTest, LabelTotals
from lit_ctr.data.leakage.leakage_finding import LeakageFinding
from lit_ctr.data.records import MemmapTable, select_rows
from lit_ctr.encoder import Encoder

MAX_ENTITY_COUNT = 4_000
MAX_ROW_PAIR_COUNT = 256
MIN_ROW_PAIR_COUNT = 10
MIN_EXPECTED_VIOLATIONS = 12
MAX_RATE_RATIO = 1.5
"""The maximum factor between the label's rate and the ratio of two columns that are tested as a rate."""


class EntityStatistics(NamedTuple):
    """A sample of the entities that one key identifies."""

    key: str
    attributes: Mapping[str, np.ndarray]
    """The numeric columns that are constant within an entity, each of shape (entities,)."""
    totals: Sequence[LabelTotals | None]
    """For each label; None if its sampling variance is unknown."""
    is_binary: Sequence[bool]
    is_merged: bool
    """True if the key is not an input, so that entities with equal attributes count as one."""


def aggregate_by_entity(
    splits: Sequence[MemmapTable], sample: EncodedArrays, encoder: Encoder
) -> list[EntityStatistics]:
    """Sum the labels of all `splits` by each key that determines undeclared numeric columns of `sample`."""
    feature_spec, declared_columns = encoder.feature_spec, encoder.settings.declared_columns
    # Weights that are not integers are importance weights, and totals count rows without them.
    is_weighted = "weight" in sample and bool(
        encoder.settings.impressions or is_integer(sample["weight"]).all()
    )
    tables, statistics = encoder.preprocessor.feature_tables.tables, []
    for key, key_features, features in _find_entity_keys(sample, encoder):
        if all(feature.column in declared_columns for feature in features):
            continue
        hashes = _hash_entities(sample, feature_spec, key_features)
        _, row_indices = np.unique(hashes, return_index=True)
        row_indices = row_indices[:MAX_ENTITY_COUNT]
        if len(row_indices) >= MIN_GROUP_COUNT:
            attributes = decode_numbers(select_rows(sample, row_indices), feature_spec, features)
            entities = HashTable(hashes[row_indices])
            sums = _sum_labels(splits, encoder, key_features, entities, len(row_indices), is_weighted)
            is_merged = key in tables and key_features[0].column in tables[key].columns
            statistics.append(EntityStatistics(key, attributes, *_to_label_totals(sums, encoder), is_merged))
    return statistics


def find_inclusive_totals(
    statistics: Sequence[EntityStatistics], label_index: int
) -> Iterator[LeakageFinding]:
    """Yield findings for the label totals in `statistics` that include the training rows.

    The columns of their denominators yield non-fatal findings.
    """
    for entities in statistics:
        key, attributes, label_totals, is_binary, _ = entities
        if (totals := label_totals[label_index]) is None:
            continue
        test, evidence = DispersionTest(totals), {}
        for column, numbers in attributes.items():
            if test.test_column(numbers) is not None:
                evidence[column] = f"predicts the label's total for each {key!r} too precisely to exclude it"
            elif is_binary[label_index] and _is_tight_upper_bound(numbers, totals):
                evidence[column] = f"never below the label's total for each {key!r}, and often equal to it"
        denominators = {}
        for column, other_column, rates in _generate_rates(entities, label_index, totals):
            if test.test_rate(rates) is not None or (
                column in evidence and _is_upper_bound(attributes[other_column], totals.impression_counts)
            ):
                evidence.setdefault(
                    column, f"with {other_column!r}, gives the label's rate in these rows for each {key!r}"
                )
                denominators[other_column] = f"with {column!r}, gives a rate that includes these rows"
        yield from (LeakageFinding(column, reason, True) for column, reason in evidence.items())
        for column, numbers in attributes.items() if evidence else ():
            # Impression counts leak no label by themselves, so they are never fatal.
            if column in denominators:
                yield LeakageFinding(column, denominators[column], False)
            elif _is_impression_count(numbers, totals):
                yield LeakageFinding(column, f"counts these rows for each {key!r}", False)


def _find_entity_keys(
    sample: EncodedArrays, encoder: Encoder
) -> Iterator[tuple[str, list[Column], list[Column]]]:
    """Yield each entity key's name, its features, and the numeric features that are constant per entity."""
    feature_spec, tables = encoder.feature_spec, encoder.preprocessor.feature_tables.tables
    numeric_features = get_numeric_features(feature_spec)
    if not numeric_features:
        return
    identifiers: dict[str, Column] = {
        f.column: f for f in feature_spec.features if isinstance(f, NumericFeature)
    }
    identifiers |= {f.column: f for f in feature_spec.features if isinstance(f, CategoricalFeature)}
    keys: dict[str, list[Column]] = {
        column: [feature]
        for column, feature in identifiers.items()
        if isinstance(feature, CategoricalFeature)
        and feature_spec.count_vocabulary_indices(feature) >= FIRST_TOKEN_INDEX + MIN_GROUP_COUNT
    }
    for key, table in tables.items():
        # If the key is not an input, entities with equal attributes are merged, which preserves their rates.
        columns = table.key_columns if set(table.key_columns) <= identifiers.keys() else table.columns
        if key_features := [identifiers[column] for column in columns if column in identifiers]:
            keys[key] = key_features

    values = np.stack([_get_identities(sample, feature_spec, f) for f in numeric_features.values()], axis=1)
    for key, key_features in keys.items():
        is_constant = _find_constant_columns(_hash_entities(sample, feature_spec, key_features), values)
        key_columns = tables[key].key_columns if key in tables else (key,)
        table_columns = tables[key].columns if key in tables else ()
        features = [
            feature
            for (column, feature), constant in zip(numeric_features.items(), is_constant, strict=True)
            if (constant or column in table_columns) and column not in key_columns
        ]
        yield key, key_features, features


def _get_identities(encoded: EncodedArrays, feature_spec: FeatureSpec, feature: Column) -> np.ndarray:
    """Return an int32 array of shape (rows,) that is equal for equal values of `feature`."""
    if isinstance(feature, NumericFeature):
        return encoded["values"][:, feature_spec.value_columns[feature.name].start].view(np.int32)
    return encoded["codes"][:, feature_spec.index_columns[feature.name].start]


def _hash_entities(
    encoded: EncodedArrays, feature_spec: FeatureSpec, features: Sequence[Column]
) -> np.ndarray:
    hashes = mix_hashes(_get_identities(encoded, feature_spec, features[0]).astype(np.uint64))
    for feature in features[1:]:
        hashes = mix_hashes(hashes + _get_identities(encoded, feature_spec, feature).astype(np.uint64))
    return hashes


def _find_constant_columns(hashes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Select the columns of `values` (rows, columns) that vary between entities but not within one."""
    buckets, row_indices = hashes >> np.uint64(48), np.arange(len(hashes))
    last_indices = np.zeros(1 << 16, np.intp)
    last_indices[buckets] = row_indices
    partners = last_indices[buckets]
    (paired,) = ((partners != row_indices) & (hashes[partners] == hashes)).nonzero()
    if len(paired) < MIN_ROW_PAIR_COUNT:
        return np.zeros(values.shape[1], bool)
    rng = np.random.default_rng(0)
    paired = rng.choice(paired, min(len(paired), MAX_ROW_PAIR_COUNT), replace=False)
    within, between = (
        (values[paired] != values[other_rows]).sum(axis=0)
        for other_rows in (partners[paired], rng.integers(len(hashes), size=len(paired)))
    )
    return within < 0.05 * between


def _sum_labels(
    splits: Sequence[MemmapTable],
    encoder: Encoder,
    key_features: Sequence[Column],
    entities: HashTable,
    entity_count: int,
    is_weighted: bool,
) -> np.ndarray:
    """Return the weight, the sum and the sum of squares of each label, as (labels, 3, entities)."""
    sums = np.zeros((len(encoder.settings.labels), 3, 1 + entity_count))
    for split in splits:
        for encoded in split.iter_chunks():
            indices = entities.find(_hash_entities(encoded, encoder.feature_spec, key_features))
            (rows,) = (indices != NOT_FOUND).nonzero()
            indices, weight = indices[rows], encoded["weight"][rows] if is_weighted else 1.0
            for label_sums, label in zip(sums, encoded["label"][rows].T, strict=True):
                term, label = weight * ~np.isnan(label), np.nan_to_num(label).astype(np.float64)
                for power_sums in label_sums:
                    power_sums += np.bincount(indices, term, 1 + entity_count)
                    term = term * label
    return sums[:, :, 1:]


def _to_label_totals(sums: np.ndarray, encoder: Encoder) -> tuple[list[LabelTotals | None], list[bool]]:
    """Return the `totals` and `is_binary` of `EntityStatistics`, from the result of `_sum_labels`."""
    settings = encoder.settings
    totals: list[LabelTotals | None] = []
    is_binary = []
    for label, (counts, label_sums, squared_sums) in zip(settings.labels, sums, strict=True):
        is_continuous, has_counts = label in settings.amounts, bool(is_integer(counts).all())
        is_binary.append(has_counts and not is_continuous and bool(is_integer(label_sums).all()))
        if is_binary[-1]:
            totals.append(LabelTotals(np.rint(counts), np.rint(label_sums), np.rint(label_sums)))
        elif has_counts and not settings.impressions and squared_sums.any():
            # In this unit a sum varies like a count of clicks, which the test's thresholds assume.
            unit = squared_sums.sum() / label_sums.sum()
            totals.append(LabelTotals(np.rint(counts), label_sums / unit, squared_sums / unit**2))
        else:
            totals.append(None)
    return totals, is_binary


def _generate_rates(
    entities: EntityStatistics, label_index: int, totals: LabelTotals
) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield the pairs of columns that may be positives and impressions, or positives and negatives.

    Yields:
        The column of positives, the other column, and the rate of each entity.
    """
    counts, is_binary = totals.impression_counts, entities.is_binary[label_index]
    attributes = {
        column: numbers
        for column, numbers in entities.attributes.items()
        if not (numbers < 0).any() and (numbers > 0).any()
    }
    count_columns = [
        column
        for column, numbers in attributes.items()
        if is_integer(np.nan_to_num(numbers)).all()
        and (entities.is_merged or _is_associated(numbers, counts))
    ]
    for (column, positives), other_column in product(attributes.items(), count_columns):
        other = attributes[other_column]
        for denominators in (other, other + positives) if column != other_column else ():
            rates = positives / np.where(denominators > 0, denominators, np.nan)
            if is_binary:
                ratio = np.nansum(rates * counts) / max(totals.sums[np.isfinite(rates)].sum(), 1)
                is_candidate = 1 / MAX_RATE_RATIO <= ratio <= MAX_RATE_RATIO
            else:
                is_candidate = denominators is other and _is_upper_bound(other, counts)
            if is_candidate:
                yield column, other_column, rates


def _is_associated(numbers: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether the square roots of `numbers` and `counts` have a correlation of at least 0.3.

    If either is constant, return whether `numbers` are an upper bound of `counts` instead.
    """
    is_finite = np.isfinite(numbers)
    numbers, counts = np.sqrt(numbers[is_finite]), np.sqrt(counts[is_finite])
    if len(numbers) < MIN_GROUP_COUNT:
        return False
    if np.ptp(counts) == 0 or np.ptp(numbers) == 0:
        return _is_upper_bound(numbers, counts)
    return bool(np.corrcoef(numbers, counts)[0, 1] >= 0.3)


def _is_upper_bound(numbers: np.ndarray, counts: np.ndarray) -> bool:
    return bool((numbers < counts).sum() <= 0.02 * np.isfinite(numbers).sum())


def _is_impression_count(numbers: np.ndarray, totals: LabelTotals) -> bool:
    counts = totals.impression_counts
    return (
        not (numbers < 0).any()
        and np.nansum(numbers) <= 2 * counts.sum()
        and _is_upper_bound(numbers, counts)
        and _is_associated(numbers, counts)
    )


def _is_tight_upper_bound(numbers: np.ndarray, totals: LabelTotals) -> bool:
    """Return whether `numbers` are a tight upper bound of `totals.sums`.

    Independent counts would be expected to violate the bound at least `MIN_EXPECTED_VIOLATIONS` times. The
    test also detects totals over a superset of the dataset, from the entities at which the bound is attained.
    """
    is_finite = np.isfinite(numbers)
    numbers, totals = numbers[is_finite], totals.select_groups(is_finite)
    if len(numbers) < MIN_GROUP_COUNT or not is_integer(numbers).all():
        return False
    # An entity at the column's minimum could not have been below its count.
    slack = (numbers - totals.sums)[totals.sums > numbers.min()]
    violation_count, tight_count, next_count = ((slack < 0).sum(), (slack == 0).sum(), (slack == 1).sum())
    # Chao's lower bound, which holds for any mixture of Poisson distributions.
    expected_count = min(tight_count, tight_count**2 / (2 * next_count + 2))
    if expected_count < MIN_EXPECTED_VIOLATIONS or violation_count > 0.05 * expected_count:
        return False
    # A count of impressions is an upper bound too, but it also bounds other entities of the same size.
    order = np.lexsort([np.random.default_rng(0).random(len(numbers)), totals.impression_counts])
    swapped_violations = (numbers[order[1:]] < totals.sums[order[:-1]]).sum()
    return bool(swapped_violations >= max(MIN_EXPECTED_VIOLATIONS, 10 * violation_count))
