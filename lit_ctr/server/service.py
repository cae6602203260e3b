"""The lifecycle of a server's models: stored updates, replication, checkpoints and hot reloading."""

import ctypes
import gc
import platform
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa

from lit_ctr.errors import CorruptEventStoreError, EventStoreError, SettingsError
from lit_ctr.event_store.directory import DirectoryStore
from lit_ctr.feature_store.observe_result import ObserveResult
from lit_ctr.scoring.live_state import LiveState
from lit_ctr.scoring.predictor import Predictor
from lit_ctr.scoring.recommender import Recommender
from lit_ctr.server.served_model import LoadOptions, Model, ModelLoader, ServedModel
from lit_ctr.sources import Rows, open_source
from lit_ctr.sources.source import format_names, normalize_column_name
from lit_ctr.utils.locations import require_local_path
from lit_ctr.utils.logging import logger

POLL_INTERVAL_SECONDS = 0.2
CHECKPOINT_INTERVAL_SECONDS = 300
"""A checkpoint writes the entire online state. It bounds the records that a restart must apply."""


class ScoringService:
    """Serves the model in a directory, as one of any number of replicas of its event store.

    Args:
        model_directory: The local directory of an ONNX export or a saved model. It may be a retriever.
        threads: The number of threads per request, for an export. By default, one per core.
        load_model: Loads a saved model, with `catch_up=False`. Without it, only an export can be served.
        writable: Whether `model_directory` may be modified. If not, updates require `event_store`.
        event_store: A database URL. By default, the store that the directory already uses, or a SQLite file
            in it.
        retention: The duration for which the store keeps records. By default it is unchanged.
        keep_columns: Columns to store although the model does not read them. By default they are unchanged.
        retriever: The local directory of a retriever, whose results the model ranks. It follows the same
            event store.
        retriever_writable: Whether checkpoints may be written to `retriever`. If not, no record expires.

    Raises:
        CorruptEventStoreError: If a record that the model's files lack is corrupt. An unavailable store
            only sets `store_error`.
    """

    def __init__(
        self,
        model_directory: str | Path,
        threads: int | None = None,
        load_model: ModelLoader | None = None,
        writable: bool = True,
        event_store: str | None = None,
        retention: str | float | None = None,
        keep_columns: Sequence[str] | None = None,
        retriever: str | Path | None = None,
        retriever_writable: bool = True,
    ) -> None:
        reason = "the server writes its checkpoints there"
        self._directory = require_local_path(model_directory, "The model to serve", reason).absolute()
        self._accepts_updates = writable or bool(event_store)
        self._store = DirectoryStore(
            self._directory, event_store, retention, keep_columns, record_url=writable
        )
        self._read_error: str | None = None
        self._update_lock = threading.Lock()
        """Held during an update and a model switch, so that the new model has every acknowledged update."""
        options = LoadOptions(self._store, threads, load_model)
        self._served_models = [ServedModel(self._directory, writable, options, is_follower=False)]
        if retriever is not None:
            directory = require_local_path(retriever, "`retriever`", reason).absolute()
            self._served_models.append(ServedModel(directory, retriever_writable, options, is_follower=True))
            self._check_model(self._served_models[-1], self._served_models[-1].model)
        try:
            self._apply_records()
        except CorruptEventStoreError:
            raise
        except EventStoreError as error:
            self._set_read_error(error)

    @property
    def models(self) -> list[Model]:
        """The current model, and then any retriever. Requests read them without a lock."""
        return [served.model for served in self._served_models]

    @property
    def ranker(self) -> Predictor | None:
        """The ranking model, unless a retriever is served alone."""
        return model if isinstance(model := self._served_models[0].model, Predictor) else None

    @property
    def recommender(self) -> Recommender | None:
        """The retriever, if one is served."""
        return model if isinstance(model := self._served_models[-1].model, Recommender) else None

    @property
    def predictor(self) -> Predictor:
        """`ranker`, for a request that requires one."""
        if (ranker := self.ranker) is None:
            raise SettingsError("This server has a retriever and no ranking model. Use POST /recommend.")
        return ranker

    @property
    def is_current(self) -> bool:
        """Whether `models` are those of their directories. False during a reload and after a failed one."""
        return all(served.is_current for served in self._served_models)

    @property
    def model_version(self) -> str:
        """The `DirectoryManifest.model_version` of the model of `model_directory`."""
        return self._live_states[0].manifest.model_version

    @property
    def retriever_version(self) -> str | None:
        """The `DirectoryManifest.model_version` of `recommender`."""
        return self._live_states[-1].manifest.model_version if self.recommender else None

    @property
    def store_error(self) -> str | None:
        """The reason for which the event store cannot be read or written, or None if it can."""
        return self._read_error or self._store.write_error

    @property
    def replication_lag_seconds(self) -> float:
        """The time since `models` were last known to include every record of the store."""
        return time.monotonic() - min(state.synchronized_time for state in self._live_states)

    @property
    def _live_states(self) -> list[LiveState]:
        return [served.live_state for served in self._served_models]

    def observe(self, rows: Rows) -> ObserveResult:
        """Ingest labeled `rows`, and return their counts once they are durable."""
        with self._lock_for_update():
            state, *followers = self._live_states
            return state.observe(open_source(rows), followers)

    def update_table(self, key: str, rows: Rows) -> None:
        """Upsert `rows` into the feature table whose join key is `key`, and return once they are durable."""
        with self._lock_for_update():
            state, *followers = self._live_states
            state.update_table(key, open_source(rows), followers)

    def follow_store(self) -> None:
        """Apply the records of other writers, and update `store_error`."""
        try:
            self._apply_records()
        except (EventStoreError, SettingsError) as error:
            self._set_read_error(error)
        else:
            self._set_read_error(None)
            self._store.retry_failed_write()

    def write_checkpoint(self) -> None:
        """Write the online state to the models' files, and delete the expired records."""
        results = [served.write_checkpoint() for served in self._served_models]
        if all(results):
            state, *followers = self._live_states
            state.expire_records(followers)
        _release_free_memory()

    def reload_if_changed(self) -> None:
        """Load the model of each directory if it is new."""
        for served in self._served_models:
            if served.reload_if_changed(partial(self._check_model, served), self._update_lock):
                gc.collect()  # The previous model has reference cycles.
                _release_free_memory()

    @contextmanager
    def run_background_tasks(self) -> Iterator[None]:
        """Follow the store, poll for a new model and write checkpoints, with a final one on exit.

        The store has a thread of its own, so that the served model stays current during a reload.
        """
        stop_event = threading.Event()

        def follow_until_stopped() -> None:
            while not stop_event.wait(POLL_INTERVAL_SECONDS):
                with _log_exceptions("The served model may lack recent updates."):
                    self.follow_store()

        def maintain_until_stopped() -> None:
            next_checkpoint_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS
            while not stop_event.wait(POLL_INTERVAL_SECONDS):
                with _log_exceptions("The previous model is still being served."):
                    self.reload_if_changed()
                if recommender := self.recommender:
                    with _log_exceptions("Searches may be slower."):
                        recommender.compact_index()
                if time.monotonic() > next_checkpoint_time:
                    with _log_exceptions("The updates remain in the event store."):
                        self.write_checkpoint()
                    next_checkpoint_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS

        threads = [
            threading.Thread(target=follow_until_stopped, name="lit_ctr-follower", daemon=True),
            threading.Thread(target=maintain_until_stopped, name="lit_ctr-watcher", daemon=True),
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop_event.set()
            for thread in threads:
                thread.join()
            with _log_exceptions("The updates remain in the event store."):
                self.follow_store()  # It also moves the store into a directory that was just replaced.
                self.write_checkpoint()
            self.close()

    def close(self) -> None:
        """Close the connection to the store, without a checkpoint."""
        self._store.close()

    @contextmanager
    def _lock_for_update(self) -> Iterator[None]:
        if not self._accepts_updates:
            raise SettingsError(
                f"The model in {self._directory} is read-only. To accept updates, pass `event_store`, or "
                "save the model to a local directory and serve that directory."
            )
        with self._update_lock:
            yield

    def _set_read_error(self, error: Exception | None) -> None:
        if error and not self._read_error:
            logger.warning("%s Requests are scored with the updates that were already applied.", error)
        self._read_error = str(error) if error else None

    def _apply_records(self) -> None:
        try:
            for served in self._served_models:
                served.follow_store()
        finally:
            for state in self._live_states:
                state.log_problems()

    def _check_model(self, served: ServedModel, model: Model) -> None:
        """Raise `SettingsError` unless `model` can be served as the model of `served`."""
        if isinstance(model, Recommender) != isinstance(served.model, Recommender):
            raise SettingsError(
                f"A retriever and a ranking model cannot replace each other in {served.directory}. Restore "
                "the model, or restart the server."
            )
        ranker, *retrievers = (model if other is served else other.model for other in self._served_models)
        for retriever in retrievers:
            if isinstance(ranker, Recommender) or not isinstance(retriever, Recommender):
                raise SettingsError(
                    f"`retriever` ({self._served_models[-1].directory}) must be a retriever, such as SASRec, "
                    f"and `pretrained` ({self._directory}) a ranking model. To serve a retriever alone, pass "
                    "it as `pretrained`."
                )
            item, columns = (
                retriever.encoder.require_retrieval_view().columns.item,
                ranker.encoder.input_columns,
            )
            if normalize_column_name(item) not in map(normalize_column_name, columns):
                raise SettingsError(
                    f"The retriever returns {item!r}, but the model in {self._directory} reads "
                    f"{format_names(columns)}. Train both with the same name for the item column."
                )


@contextmanager
def _log_exceptions(consequence: str) -> Iterator[None]:
    """Log and suppress any exception, so that an invalid model directory cannot stop the server."""
    try:
        yield
    except Exception as error:
        logger.warning("%s %s", error, consequence)


def _release_free_memory() -> None:
    """Return the free pages that Arrow's allocator and the C allocator retain to the operating system."""
    pa.default_memory_pool().release_unused()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
