"""The data pipeline: fit an encoder, extend one, or transform rows with one."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np

from lit_ctr.columns import EncoderSettings
from lit_ctr.data import replay
from lit_ctr.data.cache import CacheEntry, EncodingCache
from lit_ctr.data.compatibility import (
    MAX_CHECKED_ROWS,
    LabelCheck,
    apply_settings,
    find_label_mismatch,
    validate_new_rows,
)
from lit_ctr.data.leakage import check_list_histories
from lit_ctr.data.records import MemmapTable, RecordWriter, track_progress
from lit_ctr.data.resampling import resample_rows
from lit_ctr.data.splits import HoldoutConfig
from lit_ctr.data.train_val_split import SplitKey, TrainValSplit, fingerprint_tables, split_and_encode
from lit_ctr.data.training_events import consolidate_events
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.scoring.drift import OOVCounter
from lit_ctr.sources import ReadOptions, Rows, Source, SourceCache
from lit_ctr.sources.file import FileReader
from lit_ctr.utils.logging import emit_warning

type SplitName = Literal["train", "val", "test", "predict"]

OOV_SAMPLE_SIZE = 30_000
_ROWS_FILE = "rows.bin"


@dataclass(frozen=True)
class PreparedData:
    """The result of a `DataPipeline`: an encoder and, if available, its training and validation rows.

    Args:
        encoder: The encoder that a model must use with these rows.
        split: The encoded rows before replay and resampling.
        train: The training rows, with point-in-time features, after resampling.
        val: The validation rows, with point-in-time features.
        replay_checkpoint: A snapshot of the replay state, so that test rows do not require a replay of all
            the training rows.
        base_encoder: The encoder that `extend_encoder` received. The model uses it until its tables are
            resized.
    """

    encoder: Encoder
    split: TrainValSplit | None = None
    train: MemmapTable | None = None
    val: MemmapTable | None = None
    replay_checkpoint: replay.ReplayCheckpoint = field(default_factory=dict)
    base_encoder: Encoder | None = None

    def find_previously_counted(self, val: MemmapTable, encoder: Encoder) -> bool | np.ndarray:
        """Return a mask of the `val` rows that are in the target encoding of an earlier fit."""
        if not (encoder.target_encoder and self.split and self.split.operation != "fit"):
            return False
        return encoder.target_encoder.find_previously_counted(
            val.columns["key"], self.split.train.columns["key"]
        )


@dataclass(frozen=True)
class DataPipeline:
    """Splits, validates, encodes and caches rows.

    | Method           | The encoder                                    | In scikit-learn |
    | `fit`            | is fitted on the training rows                 | `fit`           |
    | `extend_encoder` | is extended with the new values in those rows  | `partial_fit`   |
    | `transform`      | is unchanged                                   | `transform`     |

    Each returns the encoder with the training and validation rows. `transform_split` encodes one split.

    Args:
        rows: The raw rows of each split.
        user_settings: The `EncoderSettings` arguments that the user passed.
        tables: The feature tables, by join key.
        table_options: How to parse each of `tables`.
        read_options: How to parse `rows`.
        holdout: How to split validation rows off the training rows.
        negative_rate: The fraction of negative training rows to keep.
        cache: Stores the encoded rows.
        previous: An earlier result, whose rows are reused where they are still valid.
        source_cache: Holds the snapshots of lazy and remote rows, so that each is evaluated once.
    """

    rows: Mapping[SplitName, Rows]
    user_settings: Mapping[str, Any] = field(default_factory=dict)
    tables: Mapping[str, Rows] = field(default_factory=dict)
    table_options: Mapping[str, ReadOptions] = field(default_factory=dict)
    read_options: ReadOptions = field(default_factory=ReadOptions)
    holdout: HoldoutConfig = field(default_factory=HoldoutConfig)
    negative_rate: float = 1.0
    cache: EncodingCache = field(default_factory=EncodingCache)
    previous: PreparedData | None = None
    source_cache: SourceCache = field(default_factory=SourceCache)
    _sources: dict[SplitName, Source] = field(default_factory=dict)

    def fit(self, constrained_columns: Iterable[str] = ()) -> PreparedData:
        """Fit a new encoder on the training rows, with `constrained_columns` as numeric features."""
        self._check_file_overlap()
        source = self.open_split("train")
        settings = EncoderSettings(**self.user_settings, monotone_constraints=sorted(constrained_columns))
        if not self.tables:  # With tables, column names can be resolved only after the join.
            settings = settings.resolve_column_names(source)
        holdout = self._resolve_holdout(settings)
        split = split_and_encode(self.cache, source, holdout, self.open_tables(), "fit", settings)
        return _record_oov_rates(self._replay_and_resample(split))

    def extend_encoder(
        self, encoder: Encoder, check_labels: LabelCheck | None = None, skip_label_checks: bool = False
    ) -> PreparedData:
        """Extend a fitted encoder with the training rows.

        Args:
            encoder: The encoder of a trained model. It is not modified.
            check_labels: Raises if a sample of the new rows shows a label shift.
            skip_label_checks: Whether to skip `check_labels`, and accept rows with a different label.
        """
        self._check_file_overlap()
        source, tables = self.open_split("train"), self.open_tables()
        holdout, configured = (
            self._resolve_holdout(encoder.settings),
            apply_settings(encoder, self.user_settings),
        )
        split = self._find_previous(configured).split
        # Extending an encoder with the rows that produced it would change nothing.
        if (
            not split
            or split.operation == "transform"
            or split.key != SplitKey.from_sources(source, holdout, tables)
        ):
            validated = validate_new_rows(
                source, encoder, self.user_settings, check_labels, skip_label_checks
            )
            split = split_and_encode(self.cache, source, holdout, tables, "extend", validated)
            if not skip_label_checks:
                check_list_histories(split.train, split.encoder, source)
        return replace(_record_oov_rates(self._replay_and_resample(split)), base_encoder=encoder)

    def transform(self, encoder: Encoder) -> PreparedData:
        """Encode the training and validation rows with `encoder`, without modifying it."""
        self._check_file_overlap()
        return replace(self._replay_and_resample(self._split_training_rows(encoder)), encoder=encoder)

    def transform_split(self, name: SplitName, encoder: Encoder) -> MemmapTable | None:
        """Encode one split for evaluation or prediction. Labeled rows get their point-in-time features.

        Returns:
            The encoded rows. None only for "val", if no rows are held out.
        """
        rows, previous = self._encode_split(name, encoder), self._find_previous(encoder)
        if rows is None or name == "predict" or not encoder.point_in_time_view:
            return rows
        if name == "val" and previous.split and previous.split.val and previous.split.val.name == rows.name:
            return previous.val
        source = self.open_split(name if name in self.rows else "train")
        event_logs = self._collect_event_logs(name, source, encoder)
        checkpoint = previous.replay_checkpoint if name == "test" else {}
        return replay.replay_evaluation(self.cache, name, source, encoder, rows, event_logs, checkpoint)

    def require_split(self, name: Literal["test", "predict"], encoder: Encoder) -> MemmapTable:
        """Return `transform_split(name, encoder)` for the test or predict split, which is never None."""
        return cast(MemmapTable, self.transform_split(name, encoder))

    def reuse_previous(self, encoder: Encoder, refresh_val: bool = False) -> PreparedData:
        """Return `encoder`, with the encoded rows of `previous` if they have the same encoder.

        Args:
            encoder: The encoder of a trained model.
            refresh_val: Encode the validation rows again, since `rows` may have changed.
        """
        prepared = replace(self._find_previous(encoder), encoder=encoder.snapshot(), base_encoder=None)
        if not (refresh_val and prepared.split):
            return prepared
        if prepared.split.key.source_fingerprint != self.compute_fingerprint("train"):
            return PreparedData(prepared.encoder)
        return replace(prepared, val=self.transform_split("val", encoder))

    def resample_split(self, name: SplitName, split: TrainValSplit, rows: MemmapTable) -> MemmapTable:
        """Disaggregate and downsample `rows`, which are the `name` partition of `split`, for training."""
        source = self.open_split("train")
        return resample_rows(self.cache, name, source, split, rows, self.negative_rate, self.holdout.seed)

    def open_split(self, name: SplitName) -> Source:
        if name not in self.rows:
            raise SettingsError(
                f"The DataModule has no `{name}` rows. Pass `{name}=` (--data.{name} on the command line)."
            )
        if name not in self._sources:
            self._sources[name] = self.source_cache.open_source(name, self.rows[name], self.read_options)
        return self._sources[name]

    def open_tables(self) -> dict[str, Source]:
        return {
            key: self.source_cache.open_source(("table", key), rows, self.table_options.get(key))
            for key, rows in self.tables.items()
        }

    def compute_fingerprint(self, name: SplitName) -> str | None:
        """Return a content hash of one split, or None if it was not passed."""
        return self.open_split(name).compute_fingerprint() if name in self.rows else None

    def _check_file_overlap(self) -> None:
        """Raise `SettingsError` if the `train` files overlap with the `val` or `test` files.

        A glob can cause such an overlap. Identical file sets are assumed to be intentional, and are accepted.
        """
        train_files = _list_files(self.open_split("train"))
        for name in self.rows:
            files = _list_files(self.open_split(name))  # This reports a wrong path before encoding starts.
            overlap = train_files.keys() & files
            if overlap and name != "predict" and train_files.keys() != files.keys():
                raise SettingsError(
                    f"{train_files[min(overlap)]} is in both the `train` and the `{name}` files, so the "
                    "model would be evaluated on its training rows. Remove the file from `train` or from "
                    f"`{name}`."
                )

    def _resolve_holdout(self, settings: EncoderSettings) -> HoldoutConfig:
        time_column, group = (
            self.user_settings.get(name, getattr(settings, name)) for name in ("time", "group")
        )
        holdout = replace(self.holdout, fraction=0) if "val" in self.rows else self.holdout
        time_format = (
            EncoderSettings(**self.user_settings).declared_time_format or settings.declared_time_format
        )
        return holdout.replace_columns(time_column, group, time_format)

    def _split_training_rows(self, encoder: Encoder) -> TrainValSplit:
        source, tables = self.open_split("train"), self.open_tables()
        holdout, configured = self._resolve_holdout(encoder.settings), self._configure_encoder(encoder)
        split = self._find_previous(configured).split
        if split and split.key == SplitKey.from_sources(source, holdout, tables):
            return split
        return split_and_encode(self.cache, source, holdout, tables, "transform", configured)

    def _replay_and_resample(self, split: TrainValSplit) -> PreparedData:
        if "val" in self.rows:
            split = replace(split, val=self._encode_source("val", split.encoder))
        encoder, train, val, checkpoint = replay.replay_fit(
            self.cache, self.open_split("train"), split.encoder, split.train, split.val
        )
        return PreparedData(encoder, split, self.resample_split("train", split, train), val, checkpoint)

    def _collect_event_logs(
        self, last_split: SplitName, source: Source, encoder: Encoder
    ) -> list[MemmapTable]:
        """Return the encoded splits up to `last_split`, with the labels that the model was trained on."""
        trained, requested = encoder.settings, apply_settings(encoder, self.user_settings).settings
        has_new_labels = requested.labels != trained.labels
        if has_new_labels and all(map(source.resolve_column, trained.labels)):
            pipeline = replace(
                self, user_settings={**self.user_settings, "label": trained.label}, previous=None
            )
            return pipeline._collect_event_logs(last_split, source, encoder)
        names: list[SplitName] = ["train", "val", "test"] if last_split == "test" else ["train", "val"]
        available = [name for name in names if name in self.rows or "train" in self.rows]
        event_logs = [rows for name in available if (rows := self._encode_split(name, encoder))]
        if has_new_labels and find_label_mismatch(
            source, event_logs[0].sample(MAX_CHECKED_ROWS), encoder, requested
        ):
            emit_warning(
                f"{source.name} has no column {trained.label!r}, from which this model computes its "
                f"point-in-time features, and {requested.label!r} is a different label. No events are "
                "ingested, so all metrics use frozen features.",
                stacklevel=2,
            )
            return []
        return event_logs

    def _encode_split(self, name: SplitName, encoder: Encoder) -> MemmapTable | None:
        """Return one split without point-in-time features."""
        is_held_out = name == "val" and "val" not in self.rows and "train" in self.rows
        if name != "train" and not is_held_out:
            return self._encode_source(name, self._configure_encoder(encoder))
        if is_held_out and self.holdout.fraction == 0:
            return None
        split = self._find_previous(encoder).split or self._split_training_rows(encoder)
        return split.val if is_held_out else split.train

    def _encode_source(self, name: SplitName, encoder: Encoder) -> MemmapTable:
        source, labeled = self.open_split(name), name != "predict"

        def write_entry(entry: CacheEntry) -> None:
            writer = RecordWriter(entry.directory / _ROWS_FILE, encoder.feature_spec)
            for encoded in track_progress(encoder.preprocessor.transform(source, labeled)):
                writer.append_rows(encoded)
            if not (entry.directory / _ROWS_FILE).exists():
                raise DataError(f"{source.name} has no rows. Pass a dataset with at least one row.")
            if name == "val":  # A fit calibrates and refits on these rows.
                consolidate_events([entry.directory / _ROWS_FILE], encoder.feature_spec, source.name)

        preprocessor, time_column = encoder.preprocessor, str(encoder.settings.time)
        reads_clock = preprocessor.reads_current_time and not (labeled or source.resolve_column(time_column))
        current_minute = (time.time() + preprocessor.utc_offset) // 60 if reads_clock else None
        cache_key = source.compute_fingerprint(), preprocessor.digest, labeled, name == "val", current_minute
        return self.cache.get_or_create(
            name, source, cache_key, write_entry, lambda entry: entry.open_table(_ROWS_FILE)
        )

    def _configure_encoder(self, encoder: Encoder) -> Encoder:
        """Return `encoder` with `user_settings` and `tables` applied, and its vocabularies unchanged."""
        tables, split = self.open_tables(), self._find_previous(encoder).split
        if tables and not (split and split.key.table_fingerprints == fingerprint_tables(tables)):
            with self.cache.persist_text_vectors():
                encoder = encoder.update_tables(tables)
        return apply_settings(encoder, self.user_settings)

    def _find_previous(self, encoder: Encoder) -> PreparedData:
        """Return `previous` if it matches `encoder`, and otherwise a `PreparedData` without rows."""
        if self.previous and is_same_encoder(encoder, self.previous.encoder):
            return self.previous
        return PreparedData(encoder)


def is_same_encoder(encoder: Encoder, other: Encoder | None) -> bool:
    return encoder is other or (other is not None and encoder.digest == other.digest)


def count_oov_values(rows: MemmapTable, encoder: Encoder) -> OOVCounter:
    """Count the out-of-vocabulary values of each column in a sample of `rows`."""
    counter = OOVCounter(encoder)
    counter.add_rows(rows.sample(OOV_SAMPLE_SIZE))
    return counter


def _record_oov_rates(prepared: PreparedData) -> PreparedData:
    """Store the validation rows' out-of-vocabulary rates in the encoder, as the baseline for drift."""
    if not prepared.val:
        return prepared
    oov_rates = count_oov_values(prepared.val, prepared.encoder).rates
    return replace(prepared, encoder=replace(prepared.encoder, validation_oov_rates=oov_rates))


def _list_files(source: Source) -> dict[Path, str]:
    return {reader.path.resolve(): reader.name for reader in source.readers if isinstance(reader, FileReader)}
