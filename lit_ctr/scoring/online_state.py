"""The mutable state of a served model: observed events and feature table updates."""

import threading
from typing import Any

import numpy as np

from lit_ctr.columns import EncodedArrays
from lit_ctr.encoder import Encoder
from lit_ctr.errors import SettingsError
from lit_ctr.feature_store.event_registry import Replay
from lit_ctr.feature_store.observe_result import ObserveResult
from lit_ctr.feature_store.online_store import EVENT_ARRAYS, OnlineFeatureStore
from lit_ctr.feature_store.point_in_time import PointInTimeView
from lit_ctr.feature_store.retrieval.observation import add_observed_rows, read_observed_rows
from lit_ctr.preprocessor import Preprocessor
from lit_ctr.scoring.deletion import delete_from_encoder
from lit_ctr.scoring.drift import DriftWindow
from lit_ctr.scoring.plan import ScoringPlan
from lit_ctr.sources import Source


class OnlineState:
    """The only writer of a model's point-in-time features or histories, and of its feature tables.

    Writers are serialized by a lock. Readers use `encoder` and do not wait for that lock.

    Args:
        encoder: The initial state. It is never modified: the first new event copies its point-in-time state.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._mutable_store: OnlineFeatureStore | None = None
        self._write_lock = threading.Lock()
        self._plan: ScoringPlan | None = None
        self._plan_lock = threading.Lock()
        self.drift_window = DriftWindow()
        """The recent scoring calls, whose raw values a deletion must discard."""

    @property
    def encoder(self) -> Encoder:
        """A read-only view that includes every update so far."""
        return self._encoder

    def get_plan(self, encoder: Encoder) -> ScoringPlan:
        """Return the plan for `encoder`, a value of the property. The first call builds it."""
        plan, preprocessor = self._plan, encoder.preprocessor
        if plan is None or plan.column_encoder is not preprocessor.column_encoder:
            plan = ScoringPlan(preprocessor)
            with self._plan_lock:  # A call that started before a deletion must not retain its plan.
                if encoder is self._encoder:
                    self._plan = plan
        return plan

    @property
    def accepts_events(self) -> bool:
        """Whether the model has a state that `observe` updates."""
        return bool(self._encoder.point_in_time_view or self._encoder.retrieval_view)

    @property
    def event_columns(self) -> tuple[str, ...]:
        """The raw columns that `observe` reads if they are present."""
        if retrieval_view := self._encoder.retrieval_view:
            return retrieval_view.columns.observed_columns
        preprocessor = self._encoder.preprocessor
        columns = (*preprocessor.input_columns, *preprocessor.optional_columns)
        return tuple(dict.fromkeys([*columns, *preprocessor.feature_spec.labeled_columns]))

    def observe(
        self,
        source: Source,
        received_at: float | None = None,
        replay: Replay = Replay.NONE,
        ignore_ids: bool = False,
        ranker_label: str | None = None,
    ) -> ObserveResult:
        """Ingest the labeled rows of `source`. If any row is invalid, none is ingested.

        Args:
            source: The rows of one call.
            received_at: The Unix time at which an event store received the call, or None if it is in none.
                The same calls with the same `received_at`, in the same order, give the same state.
            replay: Whether the call was stored for another model. If so, and it precedes this model's fit, it
                does not lower a label below the value that the model was trained on.
            ignore_ids: Whether to treat the rows as having no event id, because they lack a part of it.
            ranker_label: For a retriever, as in `read_observed_rows`. It ignores the other options.
        """
        with self._write_lock:
            if view := self._encoder.retrieval_view:
                view, result = add_observed_rows(view, read_observed_rows(view.columns, source, ranker_label))
                self._encoder = self._encoder.replace_feature_view(view)
                return result
            point_in_time = self._require_point_in_time_view(source)
            events = _read_events(self._encoder.preprocessor, source)
            if events is None:
                return ObserveResult(np.zeros(0, np.int8))
            if ignore_ids:
                events["event"] = np.zeros(len(events["time"]), np.uint64)
            if self._mutable_store is not None:
                result = self._mutable_store.observe(events, received_at, replay)
                self._encoder = self._encoder.sync_utc_offset()
                return result
            store = point_in_time.state.copy()
            result = store.observe(events, received_at, replay)
            if result.has_changes:
                self._encoder = self._encoder.replace_feature_view(point_in_time.attach_live_state(store))
                self._mutable_store = store
            return result

    def validate_events(self, source: Source, ranker_label: str | None = None) -> np.ndarray:
        """Raise any error that `observe` would, and return each row's timestamp or NaN, of shape (rows,)."""
        if view := self._encoder.retrieval_view:
            return np.full(len(read_observed_rows(view.columns, source, ranker_label).is_event), np.nan)
        self._require_point_in_time_view(source)
        blocks = [encoded["time"] for encoded in self._encoder.preprocessor.transform_events(source)]
        return np.concatenate([np.zeros(0), *blocks])

    def update_table(self, key: str, source: Source) -> None:
        """Upsert the rows of `source` into the feature table whose join key is `key`."""
        with self._write_lock:
            self._encoder = self._encoder.update_tables({key: source})

    def delete_entity(self, column: str, id_hashes: np.ndarray) -> None:
        """Delete the ids of `column` whose hashes, from `hash_entity_ids`, are `id_hashes`."""
        with self._write_lock:
            encoder = delete_from_encoder(self._encoder, column, id_hashes)
            with self._plan_lock:  # The plan's memos have the raw ids and their former indices.
                self._encoder, self._plan = encoder, None
            self.drift_window.discard_calls()
            self._mutable_store = None

    def _require_point_in_time_view(self, source: Source) -> PointInTimeView:
        if not (point_in_time := self._encoder.point_in_time_view):
            raise SettingsError(
                f"This model has no point-in-time features, so it cannot observe rows from {source.name}. "
                "Train a new model on a dataset with id columns, and set `time` to its timestamp column."
            )
        return point_in_time

    def __reduce__(self) -> tuple[Any, ...]:
        return OnlineState, (self._encoder,)  # Without the locks, and the raw values of recent calls.


def _read_events(preprocessor: Preprocessor, source: Source) -> EncodedArrays | None:
    """Return the `EVENT_ARRAYS` of all rows of `source`, or None if it is empty."""
    blocks = [
        {name: encoded[name] for name in EVENT_ARRAYS if name in encoded}
        for encoded in preprocessor.transform_events(source)
    ]
    if not blocks:
        return None
    # `pop` frees each array once it is concatenated, which bounds the peak memory.
    return {name: np.concatenate([block.pop(name) for block in blocks]) for name in list(blocks[0])}
