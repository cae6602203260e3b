"""Score raw rows with an exported model. This module imports neither torch nor Lightning."""

import os
import sys
import threading
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import polars as pl

from lit_ctr.encoder import Encoder
from lit_ctr.errors import ModelFolderError, SettingsError
from lit_ctr.feature_store.table_keys import TableKey
from lit_ctr.history_spec import GatheredHistory
from lit_ctr.hub import EXPORT_FORMAT, GRAPH_FILE, DirectoryManifest, read_directory, replace_encoder
from lit_ctr.hub.manifest import QUERY_GRAPH_FILE
from lit_ctr.log_position import LogPosition
from lit_ctr.scoring.backlog import Backlog, read_backlog
from lit_ctr.scoring.online_state import OnlineState
from lit_ctr.scoring.predictor import IS_WORKER_THREAD, Arrays, Predictor
from lit_ctr.scoring.recommender import Recommender
from lit_ctr.sources import ReadOptions, Rows
from lit_ctr.utils.files import StagingDirectory
from lit_ctr.utils.forks import check_fork_safety
from lit_ctr.utils.locations import PathOrURL, parse_location
from lit_ctr.utils.threads import get_thread_count

# Official onnxruntime builds otherwise start a thread that uploads usage events, and store a device id.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

INPUT_NAMES = ("ids", "dense", "scenario")
OUTPUT_NAME = "probability"
EXTERNAL_DATA_FILE = f"{GRAPH_FILE}.data"
"""Holds the weights of a model that approaches protobuf's limit of 2 GB."""
MAX_DUPLICATED_GRAPH_BYTES = 2**27
"""The largest in-memory graph for which worker threads get a second session, which copies the weights."""


def import_onnxruntime() -> ModuleType:
    """Import onnxruntime. It is imported lazily, because only `Scorer` and `export` require it.

    Raises:
        SettingsError: If onnxruntime cannot be imported.
    """
    try:
        import onnxruntime
    except ImportError as error:
        if sys.version_info >= (3, 15):  # The [export] extra omits onnxruntime there; see pyproject.toml.
            remedy = (
                "onnxruntime has no build for Python 3.15 or later yet, so the [export] extra omits it "
                "there. Install lit-ctr with its [export] extra on Python 3.14"
            )
        else:
            remedy = "Install lit-ctr with its [export] extra"
        raise SettingsError(
            f"`export` and `Scorer` require onnxruntime, which cannot be imported: {error}. {remedy}, or use "
            "the saved model: `from_pretrained`, `lit-ctr predict` and `lit-ctr serve` need no export."
        ) from error
    return onnxruntime


class Scorer(Predictor):
    """Runs a model written by `export` on onnxruntime. It is thread-safe.

    The constructor reads and verifies the files, so replacing the directory later has no effect. The first
    call creates the inference session. No thread starts before it, so a server can create a scorer and then
    fork its workers.

    Args:
        folder: The export's directory, as a local path or an fsspec URL.
        threads: The number of threads per call; by default, one per core. Use 1 for concurrent calls.
        catch_up: Whether to apply the updates in the directory's event store that its files lack.
    """

    batch_rows = 512

    def __init__(self, folder: PathOrURL, threads: int | None = None, catch_up: bool = True) -> None:
        if threads is not None and threads < 1:
            raise SettingsError(f"threads must be at least 1, not {threads!r}.")
        import_onnxruntime()
        if isinstance(directory := parse_location(folder), Path):
            directory = directory.absolute()
        self._manifest, self._encoder_files, self._graph, self._query_graph = read_directory(
            directory, EXPORT_FORMAT, _read_export
        )
        self._catches_up, position = catch_up, LogPosition.from_files(self._encoder_files)
        self._backlog = read_backlog(self._manifest, position) if catch_up else Backlog()
        self._thread_count, self._lock = threads, threading.RLock()

    @cached_property
    def _runtime(self) -> tuple[OnlineState, Any]:
        """The encoder's state and the inference session."""
        with self._lock:
            if self._encoder_files:  # Otherwise another thread has already created them.
                state = OnlineState(self._backlog.apply(Encoder.from_files(self._encoder_files)))
                self._runtime = state, _create_session(self._graph, self._thread_count)
                self._encoder_files, self._backlog = {}, Backlog()
                # A snapshot on disk is kept, for forked processes that have no session yet.
                if isinstance(self._graph, bytes) and (
                    not self.worker_count or len(self._graph) > MAX_DUPLICATED_GRAPH_BYTES
                ):
                    self._graph = b""
        return self._runtime

    @cached_property
    def _worker_session(self) -> Any:
        """A single-threaded session: the spinning threads of the main one would compete with the workers."""
        with self._lock:
            if "_worker_session" not in vars(self):  # Otherwise another thread has already created it.
                self._worker_session = _create_session(self._graph, 1) if self._graph else self._runtime[1]
        return self._worker_session

    @property
    def _online_state(self) -> OnlineState:  # type: ignore[override]
        check_fork_safety()
        return self._runtime[0]

    @property
    def worker_count(self) -> int:  # type: ignore[override]
        thread_count = self._thread_count or get_thread_count()
        return 0 if thread_count == 1 else thread_count

    def forward(self, batch: Arrays) -> np.ndarray:
        """Run the graph.

        Args:
            batch: From `encoder.transform`: `ids` (rows, id columns), `dense` (rows, dense values),
                `scenario` (rows,), and the arrays of each history that reads an item table.

        Returns:
            Predictions of shape (rows,), or (rows, labels) for a multi-task model.
        """
        inputs = {name: batch[name] for name in INPUT_NAMES}
        for history in self._runtime[0].encoder.preprocessor.item_histories:
            inputs |= {name: batch[name] for name in history.spec.get_array_names(GatheredHistory)}
        session = self._worker_session if IS_WORKER_THREAD.get() else self._runtime[1]
        return session.run([OUTPUT_NAME], inputs)[0]

    @cached_property
    def recommender(self) -> Recommender:
        """The search of an exported retriever. It shares this scorer's online state."""
        self.encoder.require_retrieval_view()
        with self._lock:
            if "recommender" not in vars(self):  # Otherwise another thread has already created it.
                sessions = self._runtime[1], _create_session(self._query_graph, self._thread_count)
                towers = (partial(_run_tower, session) for session in sessions)
                self.recommender = Recommender(self._online_state, *towers)
        return self.recommender

    def recommend(
        self, context: Mapping[str, Any], top_k: int = 10, exclude_seen: bool = True
    ) -> pl.DataFrame:
        """Return the best items of an exported retriever's catalog, for a user or a history.

        Args:
            context: The user's id, or `history`: a list of item ids or names, oldest first.
            top_k: The number of items to return.
            exclude_seen: Whether to omit the items of `history` and of the user's stored history.

        Returns:
            The item column, any `item_name` columns and `score`, by descending `score`.
        """
        return self.recommender.recommend(context, top_k, exclude_seen)

    def update_table(self, key: TableKey, rows: Rows, options: ReadOptions | None = None) -> None:
        """Upsert `rows` into the feature table whose join key is `key`: a column, or a tuple of columns."""
        super().update_table(key, rows, options)
        if self.encoder.retrieval_view:
            self.recommender.compact_index()

    def save(self, folder: PathOrURL | None = None) -> None:
        """Atomically write the export with its current online state.

        Args:
            folder: A local path or an fsspec URL; by default, the directory that was loaded.
        """
        with self._lock:
            manifest = replace_encoder(self._manifest, self.encoder.to_files(), folder)
            if manifest.directory == self._manifest.directory:
                self._manifest = manifest

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the directory's location, and the encoder only if its online state has changed."""
        changed_state = None
        if self.has_changed:
            changed_state = self._manifest, self._encoder_files or self.encoder.to_files()
        arguments = self._manifest.directory, self._thread_count, self._catches_up and not changed_state
        return Scorer, arguments, (_get_graph_checksums(self._manifest), changed_state)

    def __setstate__(self, state: tuple[dict[str, str], Any]) -> None:
        graph_checksums, changed_state = state
        if graph_checksums != _get_graph_checksums(self._manifest):
            raise ModelFolderError(
                f"Cannot unpickle the Scorer: {self._manifest.directory} no longer contains the ONNX graph "
                "that it was pickled with. Create a new Scorer from the directory."
            )
        if changed_state:
            self._manifest, self._encoder_files = changed_state
            self.has_changed = True


def _get_graph_checksums(manifest: DirectoryManifest) -> dict[str, str]:
    names = manifest.checksums.keys() & {GRAPH_FILE, EXTERNAL_DATA_FILE, QUERY_GRAPH_FILE}
    return {name: manifest.checksums[name] for name in names}


def _read_export(
    manifest: DirectoryManifest,
) -> tuple[DirectoryManifest, dict[str, bytes], bytes | StagingDirectory, bytes]:
    """Return the manifest, the encoder's files, a verified snapshot of the graph, and any query graph.

    onnxruntime accepts more than 2 GB of weights only by path, and memory-maps them. So a graph with external
    data is copied to a private directory, where a later save or an in-place overwrite cannot change it.
    """
    encoder_files = manifest.read_encoder_files()
    query_graph = manifest.read_file(QUERY_GRAPH_FILE) if QUERY_GRAPH_FILE in manifest.checksums else b""
    if EXTERNAL_DATA_FILE not in manifest.checksums:
        return manifest, encoder_files, manifest.read_file(GRAPH_FILE), query_graph
    snapshot = StagingDirectory()
    for name in (GRAPH_FILE, EXTERNAL_DATA_FILE):
        manifest.copy_file(name, snapshot.path)
    return manifest, encoder_files, snapshot, query_graph


def _run_tower(session: Any, inputs: Arrays) -> np.ndarray:
    return session.run(None, inputs)[0]


def _create_session(graph: bytes | StagingDirectory, thread_count: int | None) -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count or 0
    # Threads spin-wait during a run, but not between runs, when the encoder needs the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    source = graph if isinstance(graph, bytes) else graph.path / GRAPH_FILE
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    session._model_bytes = None  # A copy of the model, used only to fall back to another provider.
    return session
