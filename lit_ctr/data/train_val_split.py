"""The first pass over the training rows: hold out validation rows, fit or extend the encoder, and encode."""

import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal, NamedTuple, Self

import numpy as np

from lit_ctr.columns import (
    EncodedArrays,
    EncoderSettings,
    FeatureSpec,
    ParsedValueCache,
    find_sorted_time_column,
)
from lit_ctr.columns.text.model_loading import fingerprint_models
from lit_ctr.data.cache import CacheEntry, EncodingCache
from lit_ctr.data.leakage import check_labels
from lit_ctr.data.records import MemmapTable, RecordWriter, track_progress
from lit_ctr.data.split_overlap import estimate_duplication_factor, find_duplicated_val_rows
from lit_ctr.data.splits import HoldoutConfig, SplitAssignment, TrainingSubset
from lit_ctr.data.training_events import ROW_INDEX, consolidate_events, verify_inferred_identity
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError
from lit_ctr.scoring.background import compute_index_frequencies
from lit_ctr.scoring.drift import compute_training_flag_rates
from lit_ctr.sources import Source

type Operation = Literal["fit", "extend", "transform"]

DRIFT_SAMPLE_SIZE = 16_000
"""The sample size that estimates the rates of missing and out-of-vocabulary values to within 0.01."""
MAX_MOVED_FRACTION = 0.1
"""The maximum fraction of validation rows that are moved to the training set as duplicates.

Above it, the split is recomputed.
"""
_TRAIN_FILE, _VAL_FILE, _METADATA_FILE = "train.bin", "val.bin", "metadata.json"


class SplitKey(NamedTuple):
    """The inputs that determine the rows of a `TrainValSplit`."""

    source_fingerprint: str
    holdout: HoldoutConfig
    table_fingerprints: dict[str, str]

    @classmethod
    def from_sources(cls, source: Source, holdout: HoldoutConfig, tables: Mapping[str, Source]) -> Self:
        return cls(source.compute_fingerprint(), holdout, fingerprint_tables(tables))


@dataclass(frozen=True)
class TrainValSplit:
    """Encoded training and validation rows.

    Args:
        key: Identifies the rows.
        operation: Whether the encoder was fitted on the training rows, extended with them, or unchanged.
        encoder: The encoder of the rows. It has not observed them yet.
        train: The training rows.
        val: The validation rows, if any.
        notes: Log messages that describe the inferred settings.
        is_aggregated: Whether a row's weight counts separate impressions.
        is_binary: Whether there is one label, of zeros and ones. Only then can a logit offset correct for
            negative downsampling.
    """

    key: SplitKey
    operation: Operation
    encoder: Encoder
    train: MemmapTable
    val: MemmapTable | None
    notes: list[str]
    is_aggregated: bool
    is_binary: bool


def split_and_encode(
    cache: EncodingCache,
    source: Source,
    holdout: HoldoutConfig,
    tables: Mapping[str, Source],
    operation: Operation,
    initial: EncoderSettings | Encoder,
) -> TrainValSplit:
    """Split `source`, apply `operation` to the training part, and encode both parts.

    Args:
        cache: Stores the result.
        source: The raw rows.
        holdout: Selects the validation rows.
        tables: The feature tables, by join key.
        operation: Whether to fit a new encoder, extend one, or only transform with one.
        initial: The settings for "fit", and otherwise the encoder.
    """
    key = SplitKey.from_sources(source, holdout, tables)
    encoder = initial if isinstance(initial, Encoder) and operation == "transform" else None

    def write_entry(entry: CacheEntry) -> None:
        nonlocal encoder  # This avoids deserializing the encoder that was just written.
        encoder = _SplitWriter(source, tables, operation, entry).write_entry(initial, holdout)

    def read_entry(entry: CacheEntry) -> TrainValSplit:
        metadata = json.loads((entry.directory / _METADATA_FILE).read_bytes())
        return TrainValSplit(
            key._replace(holdout=HoldoutConfig(**metadata.pop("holdout"))),
            operation,
            encoder or Encoder.from_files(entry.read_files("encoder")),
            entry.open_table(_TRAIN_FILE),
            entry.open_table(_VAL_FILE) if (entry.directory / _VAL_FILE).exists() else None,
            **metadata,
        )

    if isinstance(initial, Encoder):
        cache_key: tuple = key, initial.digest, operation
    else:
        cache_key = key, asdict(initial), fingerprint_models(initial.text.values()), operation
    stage = "split" if operation == "transform" else "train"
    return cache.get_or_create(stage, source, cache_key, write_entry, read_entry)


def fingerprint_tables(tables: Mapping[str, Source]) -> dict[str, str]:
    return {key: table.compute_fingerprint() for key, table in tables.items()}


@dataclass(frozen=True)
class _SplitWriter:
    """Writes the cache entry of `split_and_encode`."""

    source: Source
    tables: Mapping[str, Source]
    operation: Operation
    entry: CacheEntry

    def write_entry(self, initial: EncoderSettings | Encoder, holdout: HoldoutConfig) -> Encoder:
        """Write the rows, the metadata and any new encoder, and return the encoder."""
        source, notes, timestamps = self.source, [], None
        settings = initial.settings if isinstance(initial, Encoder) else initial
        if (
            self.operation == "fit"
            and settings.time is None
            and (detected := find_sorted_time_column(source, settings))
        ):
            time_column, timestamps = detected
            initial = replace(settings, time=time_column)
            holdout = holdout.replace_columns(time_column, holdout.group, settings.declared_time_format)
            notes.append(
                f"{source.name} is sorted by {time_column!r}, so that column is used as `time`. "
                "Pass `time=False` to disable this."
            )
        split = holdout.create_split(source, settings if settings.impressions else None, timestamps)
        del timestamps
        encoder = self._encode_rows(split, initial)
        # Only encoded rows reveal duplicates and the meaning of weights, so the split may need revising.
        is_aggregated, revised_split = self._revise_split(split, holdout, settings, encoder.feature_spec)
        if revised_split:
            split, encoder = revised_split, self._encode_rows(revised_split, initial)

        if self.operation == "fit":
            feature_spec, identity_notes = verify_inferred_identity(
                encoder.feature_spec, self._read_partitions()
            )
            if feature_spec is not encoder.feature_spec:
                encoder = replace(
                    encoder, preprocessor=replace(encoder.preprocessor, feature_spec=feature_spec)
                )
                if "event" in self._read_partitions()[0].columns:
                    self._write_rows(
                        encoder.preprocessor.transform(source, labeled=True), split, feature_spec
                    )
            notes += identity_notes
        notes += consolidate_events(self._list_partition_paths(), encoder.feature_spec, source.name)

        partitions = self._read_partitions()
        train = partitions[0]
        if not train.label_summary.total_weight:
            raise DataError(
                f"{source.name}: every training row has a sample weight of 0. The column "
                f"{settings.weight or settings.impressions!r} must have at least one positive value."
            )
        if self.operation == "fit":
            impression_count = max(
                sum(map(len, partitions)), train.label_summary.total_weight * is_aggregated
            )
            check_labels(partitions, encoder, source, impression_count)
            if settings.time and not encoder.feature_spec.timestamp_parser:
                notes.append(
                    f"{settings.time!r} contains no timestamps, so it orders the rows but gives no "
                    "point-in-time features. If it contains elapsed times, pass `time_unit`."
                )
        if self.operation != "transform":
            encoder = encoder.fit_statistics(train.columns)
            sample = train.sample(DRIFT_SAMPLE_SIZE)
            encoder = replace(
                encoder,
                training_flag_rates=compute_training_flag_rates(encoder, sample),
                index_frequencies=compute_index_frequencies(encoder.feature_spec, sample),
            )
            self.entry.write_files("encoder", encoder.to_files())
            notes += encoder.preprocessor.feature_tables.notes
        metadata = {
            "holdout": asdict(holdout),
            "notes": [*notes, split.description],
            "is_aggregated": is_aggregated,
            "is_binary": _has_binary_label(train, settings),
        }
        (self.entry.directory / _METADATA_FILE).write_text(json.dumps(metadata), "utf-8")
        return encoder

    def _encode_rows(self, split: SplitAssignment, initial: EncoderSettings | Encoder) -> Encoder:
        """Apply `operation` to the training rows of `split`, and write both partitions."""
        source, directory = self.source, self.entry.directory
        training_rows, blocks = TrainingSubset(source, split), None
        with TemporaryFile(dir=directory) as value_cache_file, ThreadPoolExecutor(1) as executor:
            if isinstance(initial, EncoderSettings):
                value_cache = ParsedValueCache(source, split.get_held_out_mask, value_cache_file)
                encoder = Encoder.fit(training_rows, initial, value_cache, self.tables)
                blocks = value_cache.iter_encoded(encoder.feature_spec)
            elif self.operation == "extend":
                encoder = initial.extend(training_rows, self.tables)
            else:
                encoder = initial
            executor.submit(encoder.feature_spec.to_files)  # `FeatureSpec` memoizes the result.
            blocks = blocks or encoder.preprocessor.transform(source, labeled=True)
            self._write_rows(blocks, split, encoder.feature_spec)
        if not (directory / _TRAIN_FILE).exists():
            remedy = " to train on: lower `val_fraction`" if (directory / _VAL_FILE).exists() else ""
            raise DataError(f"{source.name} has no rows{remedy}.")
        return encoder

    def _write_rows(
        self, blocks: Iterable[EncodedArrays], split: SplitAssignment, feature_spec: FeatureSpec
    ) -> None:
        """Replace both partitions with the rows of `blocks`."""
        for path in self._list_partition_paths():
            path.unlink()
        _write_partitions(track_progress(blocks), split, self.entry.directory, feature_spec)

    def _revise_split(
        self,
        split: SplitAssignment,
        holdout: HoldoutConfig,
        settings: EncoderSettings,
        feature_spec: FeatureSpec,
    ) -> tuple[bool, SplitAssignment | None]:
        """Return whether the written rows are aggregated, and a new `SplitAssignment` if one is required."""
        if settings.impressions or holdout.row_by_row or not (settings.weight or holdout.is_random):
            return bool(settings.impressions), None
        duplication_factor = estimate_duplication_factor(self._read_partitions())
        if duplication_factor is None and settings.weight:
            return True, holdout.create_split(self.source, settings) if holdout.fraction != 0 else None
        if duplication_factor and holdout.is_random:
            return False, self._group_duplicates(split, holdout, duplication_factor, feature_spec)
        return False, None

    def _group_duplicates(
        self,
        split: SplitAssignment,
        holdout: HoldoutConfig,
        duplication_factor: float,
        feature_spec: FeatureSpec,
    ) -> SplitAssignment | None:
        """Keep duplicate rows in one partition.

        Returns:
            A new `SplitAssignment`, or None if the written partitions need no new split. In that case,
            duplicated validation rows may have been moved to the training partition.
        """
        partitions = self._read_partitions()
        row_count = sum(map(len, partitions))
        enlarged_holdout = holdout.adjust_for_duplicates(duplication_factor, row_count)
        if len(partitions) == 1:
            return None
        if not split.may_separate_duplicates:  # Entire groups were held out.
            return None if enlarged_holdout is holdout else enlarged_holdout.create_split(self.source)
        is_duplicate = find_duplicated_val_rows(*partitions)
        if not is_duplicate.any():
            return None
        if is_duplicate.mean() > MAX_MOVED_FRACTION:
            is_held_out, buckets = split.get_held_out_mask(0, row_count), np.empty(row_count, np.uint16)
            for partition, mask in zip(partitions, (~is_held_out, is_held_out), strict=True):
                buckets[mask] = np.concatenate(
                    [holdout.assign_buckets(block["key"]) for block in partition.iter_chunks()]
                )
            return enlarged_holdout.split_by_bucket(self.source, buckets, "duplicate rows")
        del partitions  # Windows cannot rename a memory-mapped file.
        directory = self.entry.directory
        old_val_path = (directory / _VAL_FILE).rename(directory / "val.old")
        _write_partitions(
            MemmapTable.from_file(old_val_path).iter_chunks(),
            SplitAssignment.from_fractions(~is_duplicate),
            directory,
            feature_spec,
        )
        old_val_path.unlink()
        return None

    def _read_partitions(self) -> list[MemmapTable]:
        """Return the training rows, followed by the validation rows if there are any."""
        return list(map(MemmapTable.from_file, self._list_partition_paths()))

    def _list_partition_paths(self) -> list[Path]:
        paths = (self.entry.directory / name for name in (_TRAIN_FILE, _VAL_FILE))
        return [path for path in paths if path.exists()]


def _write_partitions(
    blocks: Iterable[EncodedArrays], split: SplitAssignment, directory: Path, feature_spec: FeatureSpec
) -> None:
    train_writer, val_writer = (
        RecordWriter(directory / name, feature_spec) for name in (_TRAIN_FILE, _VAL_FILE)
    )
    offset = 0
    for block in blocks:
        val_fractions = split.get_val_fractions(offset, len(block["label"]))
        if "event" in block and ROW_INDEX not in block:
            block = block | {ROW_INDEX: np.arange(offset, offset + len(val_fractions))}
        offset += len(val_fractions)
        train, val = split.split_labels(block, val_fractions)
        train_writer.append_rows(train, 1 - val_fractions)
        val_writer.append_rows(val, val_fractions)


def _has_binary_label(train: MemmapTable, settings: EncoderSettings) -> bool:
    if len(settings.labels) > 1 or settings.amounts or settings.impressions:
        return False
    return not any((block["label"] % 1).any() for block in train.iter_chunks())
