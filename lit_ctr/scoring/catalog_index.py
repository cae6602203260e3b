"""The search index of a retriever's catalog, and its incremental update after the encoder has changed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from lit_ctr.encoder import Encoder
from lit_ctr.feature_store.feature_tables import FeatureTable
from lit_ctr.feature_store.retrieval.catalog import UNKNOWN_ITEM, Catalog
from lit_ctr.feature_store.retrieval.view import RetrievalView
from lit_ctr.preprocessor import Preprocessor
from lit_ctr.scoring.tower_inputs import START_TOKEN, Arrays, encode_items
from lit_ctr.scoring.vector_index import SearchResult, VectorIndex

type Tower = Callable[[Arrays], np.ndarray]
"""Maps a tower's inputs by name to float32 vectors of shape (rows, dim)."""

ITEM_BATCH_SIZE = 8192
"""The number of items per call of the item tower, which bounds the memory of its activations."""


@dataclass(frozen=True, eq=False)
class CatalogIndex:
    """The vectors of the items of one catalog. It is immutable, and is addressed by catalog index.

    Attributes:
        preprocessor: Has the vocabularies and the item table that the vectors were computed from.
        view: Has the catalog, and no histories.
        vectors: The search index. A deleted item keeps its row there.
        vector_rows: The row of `vectors` for each item of the catalog, in ascending order.
    """

    preprocessor: Preprocessor
    view: RetrievalView
    vectors: VectorIndex
    vector_rows: np.ndarray

    @classmethod
    def from_encoder(cls, encoder: Encoder, item_tower: Tower) -> Self:
        """Compute the vector of every item, and return an exact index."""
        view = encoder.require_retrieval_view().drop_label_statistics()
        vectors = VectorIndex.from_vectors(_compute_vectors(encoder, view.catalog.ids, item_tower))
        return cls(encoder.preprocessor, view, vectors, np.arange(len(view.catalog)))

    @property
    def catalog(self) -> Catalog:
        return self.view.catalog

    def is_current(self, encoder: Encoder) -> bool:
        """Return whether the items of `encoder` are those of this index."""
        return encoder.preprocessor is self.preprocessor and (
            encoder.require_retrieval_view().catalog is self.catalog
        )

    def update(self, encoder: Encoder, item_tower: Tower) -> Self:
        """Return the index of `encoder`, an update of this one's. Only changed items are computed again."""
        view = encoder.require_retrieval_view().drop_label_statistics()
        kept_rows = self._find_kept_rows(view.catalog)
        new_indices = np.arange(len(kept_rows), len(view.catalog))
        vector_rows = np.r_[kept_rows, len(self.vectors) + np.arange(len(new_indices))]
        vectors = self.vectors
        if len(kept_rows) < len(self.vector_rows):
            vectors = vectors.delete(np.setdiff1d(self.vector_rows, kept_rows, assume_unique=True))
        if len(indices := np.r_[self._find_changed_items(encoder, len(kept_rows)), new_indices]):
            changed_vectors = _compute_vectors(encoder, view.catalog.ids.gather(indices), item_tower)
            vectors = vectors.upsert(vector_rows[indices], changed_vectors)
        return replace(
            self, preprocessor=encoder.preprocessor, view=view, vectors=vectors, vector_rows=vector_rows
        )

    def take_history_vectors(self, items: np.ndarray) -> np.ndarray:
        """Return the vectors of `History.items`, with shape (length, dim)."""
        vectors = np.zeros((len(items), self.vectors.base_vectors.shape[1]), np.float32)
        is_item = items != START_TOKEN
        vectors[is_item] = self.vectors.take_vectors(self.vector_rows[items[is_item]])
        return vectors

    def search(self, query: np.ndarray, top_k: int, excluded_keys: np.ndarray) -> SearchResult:
        """Return the catalog indices and scores of the best `top_k` items, except `excluded_keys`."""
        excluded = self.catalog.find_indices(excluded_keys)
        rows, scores = self.vectors.search(query, top_k, self.vector_rows[excluded[excluded != UNKNOWN_ITEM]])
        return SearchResult(self.vector_rows.searchsorted(rows), scores)

    def _find_kept_rows(self, catalog: Catalog) -> np.ndarray:
        """Return the rows of the longest prefix of `catalog` whose items are here, and in the same order."""
        if catalog is self.catalog:
            return self.vector_rows
        indices = self.catalog.find_indices(catalog.keys)
        is_kept = np.logical_and.accumulate(np.diff(indices, prepend=UNKNOWN_ITEM) > 0)
        return self.vector_rows[indices[is_kept]]

    def _find_changed_items(self, encoder: Encoder, item_count: int) -> np.ndarray:
        """Return those of the first `item_count` items of `encoder` whose tower inputs have changed."""
        catalog, indices = encoder.require_retrieval_view().catalog, np.arange(item_count)
        if encoder.feature_spec is self.preprocessor.feature_spec:
            table, previous_table = map(self._get_item_table, (encoder.preprocessor, self.preprocessor))
            if table is None or previous_table is None or table is previous_table:
                return indices[:0]
            if table.base is previous_table.layers[0]:  # Only the rows of the overlay can differ.
                indices = catalog.find_indices(table.arrays["key"])
                indices = indices[(indices != UNKNOWN_ITEM) & (indices < item_count)]
        previous_encoder = replace(encoder, preprocessor=self.preprocessor)
        is_changed = np.zeros(len(indices), bool)
        for start in range(0, len(indices), ITEM_BATCH_SIZE):
            batch = slice(start, start + ITEM_BATCH_SIZE)
            ids = catalog.ids.gather(indices[batch])
            previous_inputs = encode_items(previous_encoder, ids)
            for name, inputs in encode_items(encoder, ids).items():
                is_changed[batch] |= (inputs != previous_inputs[name]).any(axis=1)
        return indices[is_changed]

    def _get_item_table(self, preprocessor: Preprocessor) -> FeatureTable | None:
        return preprocessor.feature_tables.tables.get(self.view.columns.item)


def _compute_vectors(encoder: Encoder, ids: pl.Series, item_tower: Tower) -> np.ndarray:
    """Return the vectors of the raw `ids`, with shape (items, dim)."""
    starts = range(0, max(len(ids), 1), ITEM_BATCH_SIZE)
    return np.concatenate(
        [item_tower(encode_items(encoder, ids.slice(start, ITEM_BATCH_SIZE))) for start in starts]
    )
