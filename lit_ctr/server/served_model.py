"""The model of one served directory: loading, validation and hot reloading."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lit_ctr.errors import EventStoreError, ModelFolderError
from lit_ctr.event_store.directory import DirectoryStore
from lit_ctr.hub import MODEL_FORMAT, DirectoryManifest, read_directory
from lit_ctr.scoring.live_state import LiveState, Origin
from lit_ctr.scoring.predictor import Predictor
from lit_ctr.scoring.recommender import Recommender
from lit_ctr.scoring.scorer import Scorer
from lit_ctr.sources import open_source
from lit_ctr.utils.logging import log_info

type Model = Predictor | Recommender
type ModelLoader = Callable[[Path], Model]

RELOAD_RETRY_SECONDS = 5


@dataclass(frozen=True)
class LoadOptions:
    """How a server loads its models.

    Attributes:
        store: The event store that all of them follow.
        thread_count: The number of threads per request, for an export.
        load_saved_model: Loads a saved model, with `catch_up=False`. Without it, only exports can be served.
    """

    store: DirectoryStore
    thread_count: int | None
    load_saved_model: ModelLoader | None


class ServedModel:
    """The latest valid model of a directory. The constructor loads it, but applies no record of the store.

    Args:
        directory: The local directory of an ONNX export or a saved model.
        is_writable: Whether checkpoints may be written to `directory`.
        options: How to load the model.
        is_follower: Whether the event store is that of another directory.

    Attributes:
        model: Requests read it without a lock.
        live_state: The writer of its online state.
    """

    _pending_fingerprint: object = None
    """The directory's fingerprint while its model is loading, or after it failed to load."""
    _reload_retry_time = math.inf

    def __init__(self, directory: Path, is_writable: bool, options: LoadOptions, is_follower: bool) -> None:
        self.directory, self.is_writable, self._options = directory, is_writable, options
        self._is_follower = is_follower
        self.model, self.live_state = read_directory(directory, None, self._load_model)

    @property
    def is_current(self) -> bool:
        """Whether `model` is the directory's model. False during a reload and after a failed one."""
        return self._pending_fingerprint is None

    def follow_store(self) -> None:
        """Apply the store's records to `model`."""
        self._catch_up(self.live_state)

    def write_checkpoint(self) -> bool:
        """Write the online state to the model's files if they lack it, and return whether they include it."""
        return self.is_writable and self.live_state.write_checkpoint()

    def reload_if_changed(self, check_model: Callable[[Model], None], update_lock: threading.Lock) -> bool:
        """Load the directory's model if it is new, and return whether `model` was replaced.

        A failed load is retried after the files change, or after `RELOAD_RETRY_SECONDS` if the store failed.

        Args:
            check_model: Raises an error if the new model cannot replace the current one.
            update_lock: Held during the switch. Until then, the previous model accepts updates.
        """
        fingerprint: object
        try:
            origin, fingerprint = read_directory(self.directory, None, self._identify_save)
        except OSError as error:
            origin, fingerprint = None, str(error)
        if origin == self.live_state.origin and not self.live_state.needs_reload:
            self._pending_fingerprint = None
            return False
        if fingerprint == self._pending_fingerprint and time.monotonic() <= self._reload_retry_time:
            return False
        self._pending_fingerprint, self._reload_retry_time = fingerprint, math.inf
        model, live_state = read_directory(self.directory, None, self._load_model)
        check_model(model)
        try:
            self._catch_up(live_state)
            with update_lock:
                live_state.follow_store()
                self.model, self.live_state = model, live_state
        except EventStoreError:
            self._reload_retry_time = time.monotonic() + RELOAD_RETRY_SECONDS
            raise
        self._pending_fingerprint = None
        live_state.log_problems()
        log_info(f"Now serving model {live_state.manifest.model_version} from {self.directory}.")
        return True

    def _catch_up(self, live_state: LiveState) -> None:
        if self.is_writable and not self._is_follower:
            live_state.import_released_log()
        live_state.follow_store()

    def _load_model(self, manifest: DirectoryManifest) -> tuple[Model, LiveState]:
        options = self._options
        if manifest.format == MODEL_FORMAT and options.load_saved_model:
            model = options.load_saved_model(self.directory)
        else:
            scorer = Scorer(self.directory, options.thread_count, catch_up=False)
            model = scorer.recommender if scorer.encoder.retrieval_view else scorer
        if not _has_finite_outputs(model):
            raise ModelFolderError(
                f"The model in {self.directory} predicts NaN or infinity. Replace it with a valid model."
            )
        return model, LiveState(manifest, model.online_state, options.store, self._is_follower)

    def _identify_save(self, manifest: DirectoryManifest) -> tuple[Origin, object]:
        """Return the origin, and a fingerprint of the files that changes while a copy is in progress."""
        paths = [Path(manifest.directory, name) for name in manifest.checksums]
        file_stats = [path.stat() for path in paths if path.exists()]
        sizes_and_times = [(file_stat.st_size, file_stat.st_ctime_ns) for file_stat in file_stats]
        return self.live_state.read_origin(manifest), (manifest.config_bytes, sizes_and_times)


def _has_finite_outputs(model: Model) -> bool:
    """Score one request of missing values. For a retriever, this also builds the search index."""
    if isinstance(model, Recommender):
        return bool(np.isfinite(model.compute_query({})).all() and model.recommend({}, 1).height)
    null_row = dict.fromkeys(model.encoder.input_columns)
    (encoded,) = model.encoder.preprocessor.transform(open_source([null_row]))
    return bool(np.isfinite(model.predict_encoded(encoded)).all())
