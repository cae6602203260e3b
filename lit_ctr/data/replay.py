"""The as-of join: each row's point-in-time features, computed by replaying the events in time order."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from lit_ctr.columns import EncodedArrays
from lit_ctr.data.cache import CacheEntry, EncodingCache
from lit_ctr.data.records import MemmapTable, concatenate_chunks, scatter_rows, select_rows
from lit_ctr.encoder import Encoder
from lit_ctr.feature_store.frozen_features import (
    FROZEN_SUFFIX,
    GROUPED_SUFFIX,
    ONLINE_SUFFIX,
    mark_variant,
    split_feature_variants,
)
from lit_ctr.feature_store.group_features import find_multi_request_rows, iter_group_features
from lit_ctr.feature_store.point_in_time import EventReplayer, PointInTimeView
from lit_ctr.sources import Source
from lit_ctr.utils.logging import emit_warning

MAX_EARLY_FRACTION = 0.03
_TRAINING_FILE = "training_features.bin"
_ONLINE_FILE = "online_features.bin"
_VARIANT_FILES = {FROZEN_SUFFIX: "frozen_features.bin", GROUPED_SUFFIX: "grouped_features.bin"}
_EARLY_FRACTION_FILE = "early_fraction.txt"

type ReplayCheckpoint = Mapping[str, bytes]
"""A serialized `EventReplayer` with the state `MAX_OVERLAP_SECONDS` before the last rows of a fit."""
type FeatureBlocks = Iterable[tuple[np.ndarray, EncodedArrays]]
"""Blocks of row indices in any order, each with the features of those rows."""


class EarlyRowsWarning(UserWarning):
    """Warns that rows are evaluated without the model's stored aggregates, which may include their labels."""


def replay_fit(
    cache: EncodingCache, source: Source, encoder: Encoder, train: MemmapTable, val: MemmapTable | None
) -> tuple[Encoder, MemmapTable, MemmapTable | None, ReplayCheckpoint]:
    """Replay the rows of a fit. Without point-in-time features, the arguments are returned unchanged.

    Returns:
        The encoder after ingesting `train` and `val`, those two tables with their point-in-time features, and
        the replay checkpoint.
    """
    point_in_time = encoder.point_in_time_view
    if not point_in_time:
        return encoder, train, val, {}

    def write_entry(entry: CacheEntry) -> None:
        event_logs = [rows.columns for rows in (train, val) if rows]
        states = point_in_time.create_replay().states
        end_time = states[0].find_end_time(event_logs)
        # A serving state that is later than these rows stays separate, so events in between can be replayed.
        later_states = [state for state in states[1:] if state.latest_timestamp > end_time]
        replay = EventReplayer(*(state for state in states if state not in later_states))
        features = replay.read_features(train.columns, event_logs[:1], stale=True, keep_states=True)
        scatter_rows(entry.directory / _TRAINING_FILE, len(train), features)
        if val:
            _write_feature_variants(replay, val, [train, val], entry, keep_states=True)
        serving_states = [EventReplayer(state).compute_state_after(event_logs) for state in later_states]
        entry.write_files("states", EventReplayer(replay.latest_state, *serving_states).to_files())
        entry.write_files("checkpoint", EventReplayer(replay.states[-2]).to_files())

    def read_entry(entry: CacheEntry) -> tuple[Encoder, MemmapTable, MemmapTable | None, ReplayCheckpoint]:
        states = EventReplayer.from_files(entry.read_files("states")).states
        return (
            encoder.replace_feature_view(point_in_time.with_fitted_state(*states)),
            train.hstack(entry.open_table(_TRAINING_FILE)),
            val and _attach_feature_variants(val, entry),
            entry.read_files("checkpoint"),
        )

    cache_key = train.name, val and val.name, encoder.digest
    return cache.get_or_create("replayed fit", source, cache_key, write_entry, read_entry)


def replay_evaluation(
    cache: EncodingCache,
    split_name: str,
    source: Source,
    encoder: Encoder,
    rows: MemmapTable,
    event_logs: Sequence[MemmapTable],
    checkpoint: ReplayCheckpoint,
) -> MemmapTable:
    """Return `rows` with their online and frozen features.

    The online variant ingests all of `event_logs`. The frozen variant omits the last element of `event_logs`,
    which contains the events of `rows`.
    """
    point_in_time = encoder.point_in_time_view
    assert point_in_time is not None

    def write_entry(entry: CacheEntry) -> None:
        replay = EventReplayer(
            *point_in_time.create_replay().states, *EventReplayer.from_files(checkpoint).states
        )
        early_fraction = _compute_early_fraction(replay, rows, event_logs)
        (entry.directory / _EARLY_FRACTION_FILE).write_text(str(early_fraction), "utf-8")
        _write_feature_variants(replay, rows, event_logs, entry)

    def read_entry(entry: CacheEntry) -> MemmapTable:
        early_fraction = float((entry.directory / _EARLY_FRACTION_FILE).read_bytes())
        if early_fraction > MAX_EARLY_FRACTION:
            emit_warning(
                f"{early_fraction:.0%} of the rows of {source.name} have no timestamp, or precede the end of "
                "the model's training data. The stored aggregates may include their labels, so their "
                "features are computed from the passed rows only, and the metrics are underestimated. "
                "Evaluate on later rows, or pass all earlier rows as `train`.",
                EarlyRowsWarning,
                stacklevel=2,
            )
        return _attach_feature_variants(rows, entry)

    cache_key = rows.name, [events.name for events in event_logs], encoder.digest, bool(checkpoint)
    return cache.get_or_create(f"replayed {split_name}", source, cache_key, write_entry, read_entry)


def replay_in_memory(point_in_time: PointInTimeView, rows: EncodedArrays) -> EncodedArrays:
    """Return `rows` sorted by time, with point-in-time features that include the preceding `rows`."""
    rows = select_rows(rows, np.nan_to_num(rows["time"], nan=-np.inf).argsort(kind="stable"))
    return rows | _concatenate_in_order(point_in_time.create_replay().read_features(rows, [rows]))


def replace_groups(encoder: Encoder, rows: EncodedArrays, groups: np.ndarray) -> EncodedArrays:
    """Return the replayed `rows` with the group ids `groups`, and with the features for comparing those."""
    point_in_time = encoder.point_in_time_view
    if not point_in_time or ("group" in rows and np.array_equal(rows["group"], groups)):
        return rows
    rows = rows | {"group": groups}
    features = _concatenate_in_order(iter_group_features(point_in_time.state.config, rows))
    return rows | mark_variant(GROUPED_SUFFIX, features)


def select_training_features(point_in_time: PointInTimeView, rows: EncodedArrays) -> EncodedArrays:
    """Select one feature variant per row: frozen where training uses stale features, otherwise online."""
    variants = split_feature_variants(rows)
    if FROZEN_SUFFIX not in variants:
        return rows
    online, frozen = variants[ONLINE_SUFFIX], variants[FROZEN_SUFFIX]
    store = point_in_time.state
    is_stale = store.compute_cutoffs(rows, stale=True) < store.compute_cutoffs(rows)
    return online | {
        name: np.where(is_stale, frozen[name].T, online[name].T).T
        for name in ("statistics", "history", "history_age")
        if name in online
    }


def _write_feature_variants(
    replay: EventReplayer,
    rows: MemmapTable,
    event_logs: Sequence[MemmapTable],
    entry: CacheEntry,
    keep_states: bool = False,
) -> None:
    queries, events = rows.columns, [event_log.columns for event_log in event_logs]
    no_events = [select_rows(queries, slice(0))]

    def write_variant(suffix: str, blocks: FeatureBlocks) -> None:
        marked_blocks = ((indices, mark_variant(suffix, features)) for indices, features in blocks)
        scatter_rows(entry.directory / _VARIANT_FILES[suffix], len(rows), marked_blocks)

    write_variant(FROZEN_SUFFIX, replay.read_features(queries, events[:-1] or no_events))
    online = replay.read_features(queries, events or no_events, keep_states=keep_states)
    scatter_rows(entry.directory / _ONLINE_FILE, len(rows), online)
    if find_multi_request_rows(replay.latest_state, queries).any():
        online_rows = queries | MemmapTable.from_file(entry.directory / _ONLINE_FILE).columns
        write_variant(GROUPED_SUFFIX, iter_group_features(replay.latest_state.config, online_rows))


def _attach_feature_variants(rows: MemmapTable, entry: CacheEntry) -> MemmapTable:
    names = [name for name in (_ONLINE_FILE, *_VARIANT_FILES.values()) if (entry.directory / name).exists()]
    return rows.hstack(*map(entry.open_table, names))


def _concatenate_in_order(blocks: FeatureBlocks) -> EncodedArrays:
    indices, features = zip(*blocks, strict=True)
    return select_rows(concatenate_chunks(features), np.concatenate(indices).argsort())


def _compute_early_fraction(
    replay: EventReplayer, rows: MemmapTable, event_logs: Sequence[MemmapTable]
) -> float:
    """Return the fraction of `rows` that predate the stored state and are not covered by `event_logs`."""
    oldest_state, times = replay.states[0], rows.columns["time"]
    early_count = replay.count_rows_before_states(rows.columns)
    if early_count and len(event_logs) > 1:
        timestamp = np.floor(min(np.nanmax(times), oldest_state.latest_timestamp))
        passed_count = sum(np.count_nonzero(events.columns["time"] < timestamp) for events in event_logs)
        if passed_count >= (1 - MAX_EARLY_FRACTION) * oldest_state.registry.count_events_before(timestamp):
            early_count = 0
    return float(early_count + np.count_nonzero(np.isnan(times))) / len(rows)
