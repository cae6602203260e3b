"""Selection of the validation rows of a training dataset, without loading the dataset into memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from lit_ctr.columns import (
    EncodedArrays,
    EncoderSettings,
    compute_sortable_times,
    read_groups,
    read_row_weights,
    weights_to_row_counts,
)
from lit_ctr.data.sampling import create_sample_mask, hash_integers
from lit_ctr.errors import DataError
from lit_ctr.sources import CHUNK_ROWS, Chunk, Source

type LabelSplitter = Callable[[EncodedArrays, np.ndarray], tuple[EncodedArrays, EncodedArrays]]
"""Maps a chunk and its validation fractions to the chunk with training labels and with validation labels."""

DEFAULT_VAL_FRACTION = 0.1
MIN_ROWS_TO_SPLIT = 100
"""The minimum row count for a default validation split. Below it, validation metrics are too noisy."""
MAX_ADJUSTED_VAL_FRACTION = 0.3
"""The upper limit of the validation fraction in `HoldoutConfig.adjust_for_duplicates`."""
TARGET_DISTINCT_VAL_ROWS = 10_000
"""The maximum number of distinct validation rows that `HoldoutConfig.adjust_for_duplicates` targets."""


def _keep_labels_unsplit(
    encoded: EncodedArrays, val_fractions: np.ndarray
) -> tuple[EncodedArrays, EncodedArrays]:
    return encoded, encoded


@dataclass(frozen=True)
class SplitAssignment:
    """The assignment of each row of a dataset to the training or the validation set.

    Args:
        get_val_fractions: Maps a row offset and a row count to the fraction of each row that is held out.
            The result is a boolean mask, or floats if the rows aggregate several impressions.
        description: The message to log.
        may_separate_duplicates: Whether rows were sampled independently, so that duplicates of a row may be
            in both sets.
        split_labels: Computes the labels of rows that are partly held out.
    """

    get_val_fractions: Callable[[int, int], np.ndarray]
    description: str = ""
    may_separate_duplicates: bool = False
    split_labels: LabelSplitter = _keep_labels_unsplit

    @classmethod
    def from_fractions(cls, val_fractions: np.ndarray, description: str = "") -> SplitAssignment:
        return cls(lambda offset, row_count: val_fractions[offset : offset + row_count], description)

    @classmethod
    def create_train_only(cls, description: str = "") -> SplitAssignment:
        return cls(lambda _, row_count: np.zeros(row_count, bool), description)

    def get_held_out_mask(self, offset: int, row_count: int) -> np.ndarray:
        """Return a mask of the `row_count` rows from `offset` that are entirely in the validation set."""
        return self.get_val_fractions(offset, row_count) == 1


class TrainingSubset(Source):
    """The rows of `source` that `split` assigns to training, with their file names and row numbers."""

    def __init__(self, source: Source, split: SplitAssignment) -> None:
        super().__init__(source.readers, source.name)
        self.source, self.split = source, split
        self.columns = source.columns

    def chunks(self, columns: Sequence[str] | None = None, rows: int = CHUNK_ROWS) -> Iterator[Chunk]:
        offset = 0
        for chunk in self.source.chunks(columns, rows):
            is_training = ~self.split.get_held_out_mask(offset, chunk.frame.height)
            offset += len(is_training)
            if is_training.any():
                yield chunk if is_training.all() else chunk.filter(is_training)


@dataclass(frozen=True)
class HoldoutConfig:
    """The configuration of a validation split: temporal, grouped or random, in order of precedence.

    Args:
        fraction: The fraction of rows to hold out. None selects the default.
        seed: The seed of a random split.
        time: The timestamp column of a temporal split.
        group: The column whose rows with equal values stay in one set.
        row_by_row: Ignore groups, duplicates and weights, to resume a checkpoint of format 1.
        time_format: `EncoderSettings.declared_time_format`.
    """

    fraction: float | None = None
    seed: int = 0
    time: str | None = None
    group: str | None = None
    row_by_row: bool = False
    time_format: str | None = None

    def create_split(
        self,
        source: Source,
        aggregated_settings: EncoderSettings | None = None,
        timestamps: np.ndarray | None = None,
    ) -> SplitAssignment:
        """Assign the rows of `source` to the training and the validation set.

        Args:
            source: The raw rows.
            aggregated_settings: For aggregated rows, the settings that name the impression count's columns.
            timestamps: The sortable values of the `time` column, if they have already been read.
        """
        if self.fraction == 0:
            return SplitAssignment.create_train_only()
        impression_counts = None
        if aggregated_settings and has_min_rows(source, 1):
            impression_counts = _read_impression_counts(source, aggregated_settings)
        smaller_fraction = min(self._val_fraction, 1 - self._val_fraction)
        min_row_count = math.ceil(1 / smaller_fraction - 1e-9) if self.fraction else MIN_ROWS_TO_SPLIT
        if impression_counts is None:
            has_enough_rows = has_min_rows(source, min_row_count)
        else:
            has_enough_rows = impression_counts.sum() >= min_row_count
        if not has_enough_rows:
            return SplitAssignment.create_train_only(
                f"No validation: {source.name} has fewer than {min_row_count:,} rows."
            )

        groups = None
        if self.group and not self.row_by_row:
            groups = np.concatenate([read_groups(chunk, self.group) for chunk in source.chunks([self.group])])
        if self.time:
            if timestamps is None:
                timestamps = compute_sortable_times(source, self.time, self.time_format)
            return self._split_by_time(source, timestamps, groups, impression_counts)
        if groups is not None and (
            split := self.split_by_bucket(source, self.assign_buckets(groups), repr(self.group))
        ):
            return split

        detail = "" if groups is None else f" (`group={self.group!r}` has too few values to split by group)"
        description = self._describe_random_split(source, detail)
        if aggregated_settings and impression_counts is not None:
            return self._split_impressions(impression_counts, aggregated_settings, description)
        return SplitAssignment(
            partial(create_sample_mask, fraction=self._val_fraction, seed=self.seed),
            description,
            may_separate_duplicates=not self.row_by_row,
        )

    def replace_columns(
        self, time: str | Literal[False] | None, group: str | None, time_format: str | None
    ) -> HoldoutConfig:
        """Return a copy with `time`, `group` and `time_format` set.

        If `fraction` is 0, these fields and `seed` have no effect, and are omitted so that the cache key does
        not depend on them.
        """
        if self.fraction == 0:
            return replace(self, seed=0)
        return replace(self, time=time or None, group=group, time_format=time_format)

    def adjust_for_duplicates(self, duplication_factor: float, row_count: int) -> HoldoutConfig:
        """Scale the default fraction by `duplication_factor`, since duplicates add no information."""
        distinct_fraction = min(DEFAULT_VAL_FRACTION, TARGET_DISTINCT_VAL_ROWS / row_count)
        adjusted_fraction = min(round(duplication_factor * distinct_fraction, 2), MAX_ADJUSTED_VAL_FRACTION)
        if self.fraction or adjusted_fraction < 0.15:
            return self
        return replace(self, fraction=adjusted_fraction)

    @property
    def is_random(self) -> bool:
        return self.fraction != 0 and not self.time

    def assign_buckets(self, hashes: np.ndarray) -> np.ndarray:
        """Map `hashes` to 65,536 buckets, so that a split needs only two bytes of memory per row."""
        return hash_integers(hashes.view(np.uint64), self.seed).astype(np.uint16)

    def split_by_bucket(self, source: Source, buckets: np.ndarray, key_name: str) -> SplitAssignment | None:
        """Hold out entire buckets.

        Args:
            source: The raw rows.
            buckets: The result of `assign_buckets`, of shape (rows,).
            key_name: The name of the bucketed key, for the description.

        Returns:
            The split, or None if it would hold out all rows, or less than half of the validation fraction.
        """
        bucket_sizes, target_row_count = np.zeros(1 << 16, np.int64), self._val_fraction * len(buckets)
        np.add.at(bucket_sizes, buckets, 1)
        bucket_sizes[bucket_sizes > max(target_row_count / 2, 1)] = 0
        is_held_out = (bucket_sizes > 0) & (bucket_sizes.cumsum() - bucket_sizes / 2 <= target_row_count)
        if not target_row_count / 2 <= bucket_sizes[is_held_out].sum() < len(buckets):
            return None
        description = self._describe_random_split(source, f", grouped by {key_name}")
        return SplitAssignment.from_fractions(is_held_out[buckets], description)

    @property
    def _val_fraction(self) -> float:
        return self.fraction or DEFAULT_VAL_FRACTION

    def _describe_random_split(self, source: Source, detail: str) -> str:
        return (
            f"Validating on a random {100 * self._val_fraction:.3g}% of {source.name}{detail}. "
            "For a temporal split, set `time`."
        )

    def _split_impressions(
        self, impression_counts: np.ndarray, settings: EncoderSettings, description: str
    ) -> SplitAssignment:
        """Hold out a binomial sample of the impressions of each aggregated row."""
        rng = np.random.default_rng(self.seed)
        val_fractions = rng.binomial(impression_counts, self._val_fraction) / impression_counts.clip(1)
        split = SplitAssignment.from_fractions(val_fractions, description)
        if not settings.impressions:
            return split
        is_binary = np.array([label not in settings.amounts for label in settings.labels])
        return replace(split, split_labels=partial(_split_aggregated_labels, is_binary, rng))

    def _split_by_time(
        self,
        source: Source,
        timestamps: np.ndarray,
        groups: np.ndarray | None,
        impression_counts: np.ndarray | None,
    ) -> SplitAssignment:
        is_held_out = _select_latest_rows(timestamps, self._val_fraction, impression_counts)
        if is_held_out is None:
            raise DataError(
                f"{source.name}: column {self.time!r} has the same timestamp in every row, so a temporal "
                "split is impossible. Pass `val`, or omit `time` for a random split."
            )
        if groups is not None:
            # A group that starts shortly before the cutoff is held out entirely. One that starts much
            # earlier, such as a user, is split: otherwise training rows would be later than validation rows.
            recent_fraction = min(1.5 * self._val_fraction, (1 + self._val_fraction) / 2)
            is_recent = _select_latest_rows(timestamps, recent_fraction, impression_counts)
            assert is_recent is not None
            is_held_out |= np.isin(groups, np.setdiff1d(groups[is_held_out], groups[~is_recent]))
        percent = 100 * np.average(is_held_out, weights=impression_counts)
        description = f"Validating on the latest {percent:.3g}% of {source.name} by {self.time!r}."
        return SplitAssignment.from_fractions(is_held_out, description)


def has_min_rows(source: Source, min_row_count: int) -> bool:
    """Return whether `source` has at least `min_row_count` rows, without reading the remaining ones."""
    row_count = 0
    for chunk in source.chunks(source.columns[:1], min(min_row_count, CHUNK_ROWS)):
        row_count += chunk.frame.height
        if row_count >= min_row_count:
            return True
    return False


def _read_impression_counts(source: Source, settings: EncoderSettings) -> np.ndarray:
    chunks = source.chunks(settings.weight_columns)
    return np.concatenate([weights_to_row_counts(read_row_weights(chunk, settings)) for chunk in chunks])


def _split_aggregated_labels(
    is_binary: np.ndarray, rng: np.random.Generator, encoded: EncodedArrays, val_fractions: np.ndarray
) -> tuple[EncodedArrays, EncodedArrays]:
    """Sample the clicks of the held-out impressions, with the distribution of a split of the raw events.

    Args:
        is_binary: A mask of the labels that are not continuous. Shape (labels,).
        rng: The random number generator.
        encoded: Aggregated rows, whose labels are rates and whose weights are impression counts.
        val_fractions: The held-out fraction of each row's impressions. Shape (rows,).

    Returns:
        `encoded` with the training set's label rates, and `encoded` with the validation set's.
    """
    labels = encoded["label"]
    # The upper bound is the limit of `Generator.hypergeometric`.
    impression_counts = weights_to_row_counts(encoded["weight"])[:, None].clip(1, 10**9 - 1)
    val_impression_counts = np.rint(val_fractions[:, None] * impression_counts).astype(np.int64)
    click_counts = np.rint(np.nan_to_num(labels) * is_binary * impression_counts).astype(np.int64)
    val_click_counts = rng.hypergeometric(
        click_counts, impression_counts - click_counts, val_impression_counts
    )

    def rescale_labels(subset_clicks: np.ndarray, subset_impressions: np.ndarray) -> EncodedArrays:
        # A factor preserves continuous and missing labels, and loses no clicks if `weight` is rounded.
        rate_ratios = subset_clicks / click_counts.clip(1) * impression_counts / subset_impressions.clip(1)
        factors = np.where(click_counts > 0, rate_ratios, 1)
        rates = np.minimum(labels * factors, np.where(is_binary, 1, np.inf), dtype=np.float32)
        return encoded | {"label": rates}

    train = rescale_labels(click_counts - val_click_counts, impression_counts - val_impression_counts)
    return train, rescale_labels(val_click_counts, val_impression_counts)


def _select_latest_rows(
    timestamps: np.ndarray, fraction: float, weights: np.ndarray | None
) -> np.ndarray | None:
    """Return a mask of the latest `fraction` of the rows, or None if all `timestamps` are equal.

    Rows with equal timestamps are never separated, so `fraction` is approximate.
    """
    cutoff = np.quantile(timestamps, 1 - fraction, method="inverted_cdf", weights=weights)
    masks = [mask for mask in (timestamps >= cutoff, timestamps > cutoff) if mask.any() and not mask.all()]
    return min(masks, key=lambda mask: abs(np.average(mask, weights=weights) - fraction), default=None)
