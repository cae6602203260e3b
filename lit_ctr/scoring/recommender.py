"""Retrieval from a raw context, with either PyTorch or ONNX Runtime as the backend."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from lit_ctr.encoder import Encoder
from lit_ctr.feature_store.retrieval.catalog import Catalog
from lit_ctr.feature_store.retrieval.events import Events
from lit_ctr.feature_store.table_keys import TableKey
from lit_ctr.scoring.catalog_index import CatalogIndex, Tower
from lit_ctr.scoring.item_names import ItemNameIndex
from lit_ctr.scoring.online_model import OnlineModel
from lit_ctr.scoring.online_state import OnlineState
from lit_ctr.scoring.predictor import SCORE_COLUMN
from lit_ctr.scoring.recommend_request import RecommendRequest, read_request
from lit_ctr.scoring.tower_inputs import build_history, encode_contexts
from lit_ctr.sources import ReadOptions, Rows
from lit_ctr.utils.checks import check_integer
from lit_ctr.utils.forks import check_fork_safety

_MAX_SYNTHETIC_HISTORY_LENGTH = 5


class Recommender(OnlineModel):
    """Searches a retriever's catalog. It is thread-safe if its towers are.

    The first call computes the vector of every item. After an update, only the changed items are computed.

    Args:
        encoder: The retriever's encoder, which is never modified, or an online state to share.
        item_tower: Maps `ids` and `dense` to item vectors.
        query_tower: Maps `history`, `gaps`, `segments`, `ids` and `dense` to query vectors.
    """

    def __init__(self, encoder: Encoder | OnlineState, item_tower: Tower, query_tower: Tower) -> None:
        self._online_state = encoder if isinstance(encoder, OnlineState) else OnlineState(encoder)
        self.encoder.require_retrieval_view()
        self.item_tower, self.query_tower = item_tower, query_tower
        self._index: CatalogIndex | None = None
        self._name_index: tuple[Catalog, ItemNameIndex] | None = None
        self._index_lock, self._rebuild_lock, self._name_lock = (threading.Lock() for _ in range(3))

    def recommend(
        self, context: Mapping[str, Any], top_k: int = 10, exclude_seen: bool = True
    ) -> pl.DataFrame:
        """Return the best items of the catalog for a user or a history.

        Args:
            context: The user's id, or `history`: a list of item ids or names, oldest first, which replaces
                the stored history. It may also have the time, the user's attributes and context columns.
                An unknown user has an empty history, and an unknown item id is skipped.
            top_k: The number of items to return. There are fewer only if the catalog has no more.
            exclude_seen: Whether to omit the items of `history` and of the user's stored history.

        Returns:
            The item column, any `item_name` columns and `score`, by descending `score`.
        """
        check_integer("top_k", top_k, 0)
        check_fork_safety()
        encoder, index = self._update_index()
        request = self._read_request(encoder, index, context)
        excluded_keys = request.seen_keys if exclude_seen else request.seen_keys[:0]
        indices, scores = index.search(
            self._compute_query(encoder, index, request), int(top_k), excluded_keys
        )
        item = index.view.columns.item
        columns = index.catalog.ids.alias(item), *(it for it in index.catalog.names if it.name != item)
        return pl.DataFrame(
            [*(column.gather(indices) for column in columns), pl.Series(SCORE_COLUMN, scores)]
        )

    def compute_query(self, context: Mapping[str, Any]) -> np.ndarray:
        """Return the vector of shape (dim,) whose inner product with an item's vector is its score."""
        encoder, index = self._update_index()
        request = self._read_request(encoder, index, context)
        return self._compute_query(encoder, index, request)

    def update_table(self, key: TableKey, rows: Rows, options: ReadOptions | None = None) -> None:
        """Upsert `rows` into the feature table `key`. A new row of the item table joins the catalog."""
        super().update_table(key, rows, options)
        self.compact_index()

    def compact_index(self) -> None:
        """Rebuild the search index if many items have changed. Other threads use the old one meanwhile."""
        if self._index is None:
            return
        with self._rebuild_lock:
            encoder, index = self._update_index()
            if index.vectors.needs_rebuild:
                index = self._rebuild_index(encoder, index)
                with self._index_lock:  # The next call applies any update since `encoder` to it.
                    self._index = index

    def _update_index(self) -> tuple[Encoder, CatalogIndex]:
        """Return the current encoder, and the index of its catalog."""
        encoder, index = self.encoder, self._index
        if index is not None and index.is_current(encoder):
            return encoder, index
        with self._index_lock:
            encoder, index = self.encoder, self._index
            if index is None:
                index = self._rebuild_index(encoder, CatalogIndex.from_encoder(encoder, self.item_tower))
            elif not index.is_current(encoder):
                index = index.update(encoder, self.item_tower)
            self._index = index
        return encoder, index

    def _rebuild_index(self, encoder: Encoder, index: CatalogIndex) -> CatalogIndex:
        return replace(index, vectors=index.vectors.rebuild(partial(self._sample_queries, encoder, index)))

    def _sample_queries(self, encoder: Encoder, index: CatalogIndex, count: int) -> np.ndarray:
        """Return the queries of random users, or without stored histories, of a few items by popularity."""
        view, rng = encoder.require_retrieval_view(), np.random.default_rng(0)
        if len(users := view.base_events.users):
            histories = [view.base_events.select_user(user) for user in rng.choice(users, count)]
        else:
            weights, shape = index.catalog.counts + 1, (count, _MAX_SYNTHETIC_HISTORY_LENGTH)
            histories = [
                Events(keys, keys, np.full(len(keys), np.nan)).select(slice(rng.integers(len(keys)), None))
                for keys in rng.choice(index.catalog.keys, shape, p=weights / weights.sum())
            ]
        request = self._read_request(encoder, index, {})
        return np.stack(
            [self._compute_query(encoder, index, request._replace(events=it)) for it in histories]
        )

    def _read_request(
        self, encoder: Encoder, index: CatalogIndex, context: Mapping[str, Any]
    ) -> RecommendRequest:
        return read_request(encoder, context, partial(self._get_name_index, index.catalog))

    def _compute_query(self, encoder: Encoder, index: CatalogIndex, request: RecommendRequest) -> np.ndarray:
        history = build_history(index.view, request.events, index.view.columns.read_times(request.row).item())
        inputs = {
            "history": index.take_history_vectors(history.items)[None],
            "gaps": history.gaps[None],
            "segments": np.zeros((1, len(history.items)), np.int64),
        }
        return self.query_tower(inputs | encode_contexts(encoder, request.row))[0]

    def _get_name_index(self, catalog: Catalog) -> ItemNameIndex:
        with self._name_lock:
            if self._name_index is None or self._name_index[0] is not catalog:
                self._name_index = catalog, ItemNameIndex(catalog.ids, catalog.names, catalog.counts)
            return self._name_index[1]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the locks and the indices, which are built again."""
        arguments = self._online_state, self.item_tower, self.query_tower
        return type(self), arguments, {"has_changed": self.has_changed}
