"""Apply the records of an event store to a model's online state."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np

from lit_ctr.columns.hashing import NOT_FOUND
from lit_ctr.encoder import Encoder
from lit_ctr.errors import SettingsError
from lit_ctr.event_store.records import (
    ID_HASH_DTYPE,
    Page,
    Record,
    RecordKind,
    StoreHeader,
    has_columns,
    open_payload,
    serialize_chunks,
)
from lit_ctr.feature_store.event_registry import Replay
from lit_ctr.feature_store.feature_tables import FeatureTable
from lit_ctr.feature_store.observe_result import ObserveResult
from lit_ctr.log_position import LogPosition
from lit_ctr.scoring.deletion import resolve_id_column
from lit_ctr.scoring.online_state import OnlineState
from lit_ctr.sources import Source

type RecordResult = ObserveResult | Exception | None
"""The counts of a record of events, the error of an invalid record, or None for any other."""


class Replica:
    """An online state that follows an event store. It is not thread-safe.

    The result depends only on the model and the records, so all replicas of a model have the same state.

    Args:
        state: The state of the model's files, which the records modify.
        model_version: The version of that model.

    Attributes:
        position: The latest record that `state` includes.
        problems: A message for each range of acknowledged updates that `state` lacks. The caller reports and
            clears them.
    """

    def __init__(self, state: OnlineState, model_version: str) -> None:
        self.state, self.model_version = state, model_version
        self.position = state.encoder.log_position
        self.problems: list[str] = []
        self._initial_tables = state.encoder.preprocessor.feature_tables
        self._checked_expired_offset = 0

    @property
    def encoder(self) -> Encoder:
        """The current encoder, with `position`."""
        return replace(self.state.encoder, log_position=self.position)

    def select_columns(self, table_key: str | None) -> tuple[str, ...]:
        """Return the columns that the model reads from events, or from an update of the table `table_key`."""
        if table_key is None:
            return self.state.event_columns
        if (table := self._find_table(table_key)) is None:
            return ()
        encoder = self.state.encoder
        view = encoder.retrieval_view
        name_columns = view.columns.item_name if view and table.key == view.columns.item else ()
        return (*encoder.preprocessor.get_update_columns(table_key), *name_columns)

    def apply_page(self, page: Page) -> dict[str, RecordResult]:
        """Apply a page that was read at `position`, and return the result of each record by its token."""
        header = page.header
        is_incomplete = page.start_offset < header.expired_offset
        if is_incomplete and header.expired_offset != self._checked_expired_offset:
            self._check_expired_records(header)
        results = {}
        for record in _merge_deletions(page.records):
            results[record.token] = self.apply_record(record)
            self.position = LogPosition(header.store_id, record.offset, record.token)
        if is_incomplete and not page.records:
            self.position = LogPosition(header.store_id, header.expired_offset, "")
        return results

    def apply_record(self, record: Record) -> RecordResult:
        """Apply `record`, unless the model has no use for it. `position` does not change."""
        try:
            if record.kind == RecordKind.EVENTS:
                return self._apply_events(record)
            if record.kind == RecordKind.TABLE_UPDATE:
                self._apply_table_update(record)
            elif has_id_column(self.state.encoder, record.key):
                self.state.delete_entity(record.key, np.frombuffer(record.payload, ID_HASH_DTYPE))
        except MemoryError:
            raise
        except Exception as error:  # One record must not block all later ones, on every replica.
            self.problems.append(f"Record {record.offset} is invalid for this model: {error}")
            return error
        return None

    def _apply_events(self, record: Record) -> ObserveResult | None:
        encoder = self.state.encoder
        if encoder.retrieval_view:
            return self.state.observe(open_payload(record.payload), ranker_label=record.key or None)
        if not encoder.point_in_time_view:
            return None
        source = open_payload(record.payload, encoder.feature_spec.labeled_columns)
        if record.model_version == self.model_version:
            return self.state.observe(source, record.append_time)
        # Another model may not have stored an id column. With nulls there, no id would match a training row.
        lacks_ids = not has_columns(source, encoder.feature_spec.event_id_columns)
        is_complete = not lacks_ids and has_columns(source, encoder.input_columns)
        replay = Replay.COMPLETE if is_complete else Replay.INCOMPLETE
        return self.state.observe(source, record.append_time, replay, ignore_ids=lacks_ids)

    def _apply_table_update(self, record: Record) -> None:
        if (table := self._find_table(record.key)) is None:
            return
        source = open_payload(record.payload)
        is_older_than_table = (
            record.model_version != self.model_version
            and record.append_time < self.state.encoder.table_read_time
        )
        if is_older_than_table and not table.is_versioned:
            source = self._drop_existing_keys(source, table)
        if source.readers:
            self.state.update_table(record.key, source)

    def _drop_existing_keys(self, source: Source, table: FeatureTable) -> Source:
        """Return the rows of `source` whose keys are not in `table`."""
        feature_spec = self.state.encoder.feature_spec
        chunks = source.prepare_for_scoring(table.key_columns).chunks([*source.columns, *table.key_columns])
        chunks = (chunk.with_hex_uuids() if feature_spec.hex_uuids else chunk for chunk in chunks)
        new_rows = (chunk.filter(table.find_rows(chunk, feature_spec) == NOT_FOUND) for chunk in chunks)
        return open_payload(serialize_chunks(chunk for chunk in new_rows if len(chunk.frame)))

    def _find_table(self, key: str) -> FeatureTable | None:
        """Return the table `key` as it was before any record was applied."""
        try:
            return self._initial_tables.get_table(key)
        except SettingsError:
            return None

    def _check_expired_records(self, header: StoreHeader) -> None:
        """Add a problem if the expired records had events that the model cannot have been trained on."""
        self._checked_expired_offset = header.expired_offset
        point_in_time, event_time = self.state.encoder.point_in_time_view, header.expired_event_time
        if point_in_time and event_time is not None and event_time > point_in_time.state.latest_timestamp:
            self.problems.append(
                f"The records up to {header.expired_offset} have expired, and had events that are later than "
                "all those that the model has observed."
            )
        if self.state.encoder.retrieval_view and self.position and self.position.store_id == header.store_id:
            self.problems.append(
                f"The records from {self.position.offset + 1} to {header.expired_offset} expired before the "
                "retriever had applied them."
            )


def has_id_column(encoder: Encoder, column: str) -> bool:
    """Return whether ids of `column` can be deleted from `encoder`."""
    try:
        resolve_id_column(encoder, column)
    except SettingsError:
        return False
    return True


def _merge_deletions(records: list[Record]) -> Iterator[Record]:
    """Combine consecutive deletions from one column, because each deletion copies the entire state."""
    for (kind, _), group in groupby(records, lambda record: (record.kind, record.key)):
        if kind == RecordKind.DELETION:
            deletions = list(group)
            yield replace(deletions[-1], payload=b"".join(record.payload for record in deletions))
        else:
            yield from group


def summarize_problems(problems: list[str]) -> str:
    """Return the first of `Replica.problems`, and the number of others."""
    return problems[0] + (f" {len(problems) - 1:,} more records are affected." if problems[1:] else "")
