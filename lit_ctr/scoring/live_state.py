"""The writer of a model directory's online state. Every update is appended to the event store first."""

import threading
import time
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from lit_ctr import hub
from lit_ctr.encoder import Encoder
from lit_ctr.errors import EventStoreError, ModelFolderError
from lit_ctr.event_store import previous_model
from lit_ctr.event_store.directory import DirectoryStore
from lit_ctr.event_store.files import RELEASED_LOG_FILE
from lit_ctr.event_store.migration import delete_released_log, read_released_log
from lit_ctr.event_store.records import ID_HASH_DTYPE, Record, RecordKind, select_chunks, serialize_chunks
from lit_ctr.feature_store.event_registry import SkippedRowsWarning
from lit_ctr.feature_store.observe_result import ObserveResult
from lit_ctr.log_position import POSITION_FILE, LogPosition
from lit_ctr.scoring.online_state import OnlineState
from lit_ctr.scoring.replica import RecordResult, Replica, summarize_problems
from lit_ctr.sources import Source
from lit_ctr.utils.locations import PathOrURL
from lit_ctr.utils.logging import logger

_FOLLOWER_SAVE_ID_FILE = "follower_origin.txt"
"""It replaces `hub.SAVE_ID_FILE` in a follower's checkpoints. So the writers of the directory's own store and
the follower see each other's checkpoints as new saves, and load them instead of overwriting them."""


class Origin(NamedTuple):
    """Identifies a save and all of its checkpoints. A replica reloads only if the origin changes."""

    save_id: str
    model_version: str


class LiveState:
    """A saved model's online state, kept equal to its snapshot plus the later records of a store.

    It is thread-safe. Any number of processes can have one for the same directory or store.

    Args:
        manifest: The save that `state` was loaded from.
        state: The online state of that save, which this object modifies.
        store: The store to write to and follow. It may belong to another directory than `manifest`.
        is_follower: Whether this is a retriever that follows the store of a ranking model.

    Attributes:
        manifest: The latest save whose state `state` includes.
        origin: From `read_origin`.
        synchronized_time: The `time.monotonic` as of which `state` includes every record of the store.
        needs_reload: Whether records that `state` lacks have expired, and a later checkpoint has them.
    """

    def __init__(
        self,
        manifest: hub.DirectoryManifest,
        state: OnlineState,
        store: DirectoryStore,
        is_follower: bool = False,
    ) -> None:
        self.is_follower = is_follower
        self._save_id_file = _FOLLOWER_SAVE_ID_FILE if is_follower else hub.SAVE_ID_FILE
        self.manifest, self.origin = manifest, self.read_origin(manifest)
        self.synchronized_time, self.needs_reload = time.monotonic(), False
        self._store, self._replica = store, Replica(state, manifest.model_version)
        self._lock, self._checkpoint_lock = threading.RLock(), threading.Lock()

    @classmethod
    def load(cls, directory: PathOrURL, store: DirectoryStore, is_follower: bool = False) -> Self:
        """Load only the encoder of `directory`, which needs neither torch nor onnxruntime."""

        def load_state(manifest: hub.DirectoryManifest) -> Any:
            state = OnlineState(Encoder.from_files(manifest.read_encoder_files()))
            return cls(manifest, state, store, is_follower)

        return hub.read_directory(directory, None, load_state)

    @property
    def encoder(self) -> Encoder:
        """A read-only view of the current state."""
        return self._replica.state.encoder

    @property
    def columns(self) -> list[str]:
        """The raw columns that the model reads from events and table updates."""
        table_keys = self.encoder.preprocessor.feature_tables.tables
        return [column for key in (None, *table_keys) for column in self._replica.select_columns(key)]

    def read_origin(self, manifest: hub.DirectoryManifest) -> Origin:
        """Return the origin of any save of this model's directory."""
        return Origin(manifest.read_save_id(self._save_id_file), manifest.model_version)

    def observe(self, source: Source, followers: Sequence[LiveState] = ()) -> ObserveResult:
        """Store the labeled rows of `source` durably, and then ingest them. An invalid row stores nothing.

        Args:
            source: The rows.
            followers: Other models of the same store. They also validate and ingest the rows.

        Returns:
            The counts of the first model that has a state to update.
        """
        states = [state for state in (self, *followers) if state._replica.state.accepts_events] or [self]
        label = self._get_ranker_label()
        timestamps, *_ = [state._replica.state.validate_events(source, label) for state in states]
        if not len(timestamps):
            return ObserveResult(np.zeros(0, np.int8))
        timestamps = timestamps[np.isfinite(timestamps)]
        event_time = float(np.median(timestamps)) if len(timestamps) else None
        payload, model_version = self._serialize_rows(source, None, followers), self._replica.model_version
        record = Record(RecordKind.EVENTS, label or "", payload, model_version, event_time)
        result = states[0]._append_record(record, states[1:])
        assert isinstance(result, ObserveResult)
        return result

    def update_table(self, key: str, source: Source, followers: Sequence[LiveState] = ()) -> None:
        """Store an upsert into the table `key` durably, and apply it to this model and `followers`."""
        states = [state for state in (self, *followers) if state._replica.select_columns(key)] or [self]
        for state in states:
            state.encoder.update_tables({key: source})  # It validates the rows, and has no effect.
        payload = self._serialize_rows(source, key, followers)
        record = Record(RecordKind.TABLE_UPDATE, key, payload, self._replica.model_version)
        states[0]._append_record(record, states[1:])

    def delete_entity(self, column: str, id_hashes: np.ndarray) -> None:
        """Store the deletion of ids durably, and then apply it. `id_hashes` is from `hash_entity_ids`."""
        payload = id_hashes.astype(ID_HASH_DTYPE).tobytes()
        self._store.append_record(Record(RecordKind.DELETION, column, payload, self._replica.model_version))
        self.follow_store()

    def _append_record(self, record: Record, followers: Sequence[LiveState]) -> RecordResult:
        """Append `record`, and apply it after all earlier ones, so that every replica has its result."""
        with self._lock:
            self._store.append_record(record)
            while record.token not in (results := self._apply_next_page()[0]):
                if not results:
                    raise EventStoreError("The event store was replaced during the update. Retry it.")
        for follower in followers:
            follower.follow_store()
        if isinstance(result := results[record.token], Exception):
            raise result
        return result

    def follow_store(self) -> None:
        """Apply the records that the store has now."""
        is_synchronized = False
        while not is_synchronized:
            with self._lock:
                _, is_synchronized = self._apply_next_page()

    def catch_up(self) -> None:
        """Call `follow_store`, without the warnings that the writer of each record has already emitted."""
        with warnings.catch_warnings(action="ignore", category=SkippedRowsWarning):
            self.follow_store()

    def import_released_log(self, extra_columns: Sequence[str] = ()) -> None:
        """Move the requests of any write-ahead log of release 0.2 into the store, with `extra_columns`."""
        if requests := read_released_log(self._store.directory):
            records = [
                request.to_record(
                    self._replica.model_version, lambda key: [*self._select_columns(key), *extra_columns]
                )
                for request in requests
            ]
            label = self._get_ranker_label() or ""
            with self._store.connect_or_create() as store:
                store.import_records([replace(record, key=record.key or label) for record in records])
        if (self._store.directory / RELEASED_LOG_FILE).exists():
            delete_released_log(self._store.directory)

    def take_problems(self) -> str | None:
        """Return and clear a summary of the acknowledged updates that could not be applied, if any."""
        with self._lock:
            problems, self._replica.problems = self._replica.problems, []
        return summarize_problems(problems) if problems else None

    def log_problems(self) -> None:
        if problems := self.take_problems():
            logger.warning(
                "The model in %s lacks updates of the event store. %s", self.manifest.directory, problems
            )

    def save(self, directory: PathOrURL) -> None:
        """Atomically write the model with its current state to `directory`, where servers load it."""
        with self._lock:
            files = self._replica.encoder.to_files()
        hub.replace_encoder(self.manifest, files, directory)

    def write_checkpoint(self) -> bool:
        """Write the current state to the model's files, unless they already include it.

        Returns:
            False if the directory now contains another model. The store still has the updates.
        """
        with self._checkpoint_lock:
            while True:
                manifest, origin, saved_position = hub.read_directory(
                    self.manifest.directory, None, self._read_snapshot
                )
                if origin != self.origin:
                    return False
                with self._lock:
                    if not _is_later(self._replica.position, saved_position):
                        return True
                    files = self._replica.encoder.to_files() | {self._save_id_file: origin.save_id.encode()}
                try:
                    self.manifest = hub.replace_encoder(manifest, files)
                    return True
                except ModelFolderError:
                    if manifest.is_current():  # Otherwise another process has saved first.
                        raise

    def expire_records(self, followers: Sequence[LiveState] = ()) -> None:
        """Delete the records that exceed the retention, and are in the files of this model and `followers`.

        The previous model is first brought up to date if it lacks them, so that a rollback loses none.
        """
        with self._store.connect() as store:
            if store is None:
                return
            header, offset = store.read_header(), store.find_expired_offset()
        _, origin, position = hub.read_directory(self._store.directory, None, self._read_snapshot)
        positions = [
            hub.read_directory(state.manifest.directory, None, _read_position) for state in followers
        ]
        for saved_position in (position, *positions):
            is_in_store = saved_position and saved_position.store_id == header.store_id
            offset = min(offset, saved_position.offset if saved_position and is_in_store else 0)
        if offset <= header.expired_offset:
            return
        if previous_directory := previous_model.find_previous_model(self._store.directory, origin.save_id):
            previous_position = hub.read_directory(previous_directory, None, _read_position)
            if _is_later(LogPosition(header.store_id, offset, ""), previous_position):
                previous = LiveState.load(previous_directory, self._store)
                previous.follow_store()
                previous.write_checkpoint()
        with self._store.connect_or_create() as store:
            store.expire_records(offset)

    def _apply_next_page(self) -> tuple[dict[str, RecordResult], bool]:
        """Return the results of the next records by token, and whether they were the last ones."""
        read_time = time.monotonic()
        page = self._store.read_page(self._replica.position)
        if page and page.start_offset < page.header.expired_offset and not self.manifest.is_current():
            self.needs_reload = True
            raise EventStoreError("This replica fell behind the retention, and must load a later checkpoint.")
        results = self._replica.apply_page(page) if page else {}
        is_last = not (page and page.records and page.records[-1].offset < page.header.last_offset)
        if is_last:
            self.synchronized_time = read_time
        return results, is_last

    def _read_snapshot(
        self, manifest: hub.DirectoryManifest
    ) -> tuple[hub.DirectoryManifest, Origin, LogPosition | None]:
        return manifest, self.read_origin(manifest), _read_position(manifest)

    def _get_ranker_label(self) -> str | None:
        """Return the label that selects a retriever's positives among this model's events, if any."""
        return None if self.encoder.retrieval_view else self.encoder.settings.labels[0]

    def _serialize_rows(self, source: Source, table_key: str | None, followers: Sequence[LiveState]) -> bytes:
        follower_columns = [name for state in followers for name in state._replica.select_columns(table_key)]
        return serialize_chunks(select_chunks(source, [*self._select_columns(table_key), *follower_columns]))

    def _select_columns(self, table_key: str | None) -> Iterable[str]:
        """Return the columns to store: those of this model and the previous one, and `keep_columns`."""
        previous_columns = previous_model.read_previous_columns(self._store.directory, self.origin.save_id)
        return [*self._replica.select_columns(table_key), *previous_columns, *self._store.kept_columns]


def _read_position(manifest: hub.DirectoryManifest) -> LogPosition | None:
    name = hub.ENCODER_PREFIX + POSITION_FILE
    files = {POSITION_FILE: manifest.read_file(name)} if name in manifest.checksums else {}
    return LogPosition.from_files(files)


def _is_later(position: LogPosition | None, saved_position: LogPosition | None) -> bool:
    """Return whether `position` may include records that `saved_position` does not."""
    if position is None or saved_position is None:
        return position is not None
    return position.store_id != saved_position.store_id or position.offset > saved_position.offset
