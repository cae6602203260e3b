"""The input arrays of a retriever's towers. Training, evaluation and serving all build them here."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from lit_ctr.encoder import Encoder
from lit_ctr.feature_store.retrieval.catalog import UNKNOWN_ITEM
from lit_ctr.feature_store.retrieval.events import Events
from lit_ctr.feature_store.retrieval.tower_fields import FieldSelection
from lit_ctr.feature_store.retrieval.view import RetrievalView
from lit_ctr.sources import CHUNK_ROWS, Chunk

type Arrays = dict[str, np.ndarray]

START_TOKEN = -1
"""The item index of the step before a user's first event. Its vector is zero."""
UNKNOWN_GAP = -1.0


class History(NamedTuple):
    """The steps of one query, oldest first. There is at least one."""

    items: np.ndarray
    """int64 (length,): indices into the catalog, or `START_TOKEN`."""
    gaps: np.ndarray
    """float32 (length,): log(1 + seconds from each step to the next or to the request), or `UNKNOWN_GAP`."""


def encode_items(encoder: Encoder, ids: pl.Series) -> Arrays:
    """Return the item tower's `ids` (items, id columns) and `dense` (items, dense columns) for raw `ids`."""
    frame = ids.to_frame(encoder.require_retrieval_view().columns.item)
    return _encode_rows(
        encoder, Chunk(frame, "the catalog", np.arange(1, 1 + len(ids))), encoder.tower_fields.item_tower
    )


def encode_contexts(encoder: Encoder, chunk: Chunk) -> Arrays:
    """Return the query tower's `ids` and `dense` for the rows of `chunk`. An absent column is missing."""
    return _encode_rows(encoder, chunk, encoder.tower_fields.query_tower)


def build_history(view: RetrievalView, events: Events, request_time: float = np.nan) -> History:
    """Return the last `history_length` steps of one user.

    Args:
        view: Has the catalog. An event whose item is not in it is skipped.
        events: The user's events, oldest first.
        request_time: A result of `RetrievalColumns.read_times`, or NaN if it is unknown.
    """
    indices, length = view.catalog.find_indices(events.items), view.columns.history_length
    is_known = indices != UNKNOWN_ITEM
    items = np.concatenate([[START_TOKEN], indices[is_known]])[-length:]
    times = np.concatenate([[np.nan], events.times[is_known], [request_time]])[-length - 1 :]
    return History(items, encode_gaps(view, np.diff(times)))


def encode_gaps(view: RetrievalView, seconds: np.ndarray) -> np.ndarray:
    """Convert differences of event times, with NaN where one is unknown, to `History.gaps`."""
    if view.columns.time_format is None:
        return np.full(seconds.shape, UNKNOWN_GAP, np.float32)
    return np.nan_to_num(np.log1p(seconds.clip(min=0)), nan=UNKNOWN_GAP).astype(np.float32)


def _encode_rows(encoder: Encoder, chunk: Chunk, fields: FieldSelection) -> Arrays:
    row_count = len(chunk.frame)
    ids = np.empty((row_count, len(fields.code_columns)), np.int32)
    dense = np.empty((row_count, len(fields.value_columns)), np.float32)
    for start in range(0, row_count if fields.schema.fields else 0, CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        block = replace(chunk, frame=chunk.frame[rows], row_numbers=chunk.row_numbers[rows])
        # `transform_chunk` would also hash a ranker's item lists, which needs both the user and the item.
        preprocessor = encoder.preprocessor
        encoded = preprocessor.feature_tables.encode_chunk(preprocessor.column_encoder, block, None, False)
        ids[rows] = encoder.feature_spec.to_embedding_indices(encoded["codes"])[:, fields.code_columns]
        dense[rows] = encoded["values"][:, fields.value_columns] * fields.value_scales
    return {"ids": ids, "dense": dense}
