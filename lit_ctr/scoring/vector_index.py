"""Maximum inner product search: exact for a small catalog, and approximate for a large one."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from lit_ctr.scoring.quantized_index import SAMPLE_QUERY_COUNT, QuantizedIndex

# On macOS, the wheels of faiss and torch have separate OpenMP runtimes, and a process that loads both aborts.
MAX_EXACT_ITEMS = sys.maxsize if sys.platform == "darwin" else 100_000
"""Up to this size, an exact search takes at most about 3 ms, as measured by `benchmarks/search.py`."""
MAX_OVERLAY_FRACTION = 0.05
"""The fraction of the items that may be updated or deleted before `VectorIndex.needs_rebuild` is true."""

type QuerySampler = Callable[[int], np.ndarray]
"""Returns the given number of typical queries, with shape (count, dim)."""


class SearchResult(NamedTuple):
    """Item indices and their float32 scores, both of shape (results,), by descending score."""

    indices: np.ndarray
    scores: np.ndarray


@dataclass(frozen=True, eq=False)
class VectorIndex:
    """The vectors of a catalog's items, by item index. It is immutable, so searches need no lock.

    An update returns a new index that shares `base_vectors`, and has the changed vectors in an overlay. The
    overlay is always searched exactly. Every returned score is exact.

    Attributes:
        base_vectors: The vectors at the latest rebuild, of shape (base items, dim).
        overlay_indices: The sorted indices of the items that were added or updated since then.
        overlay_vectors: Their vectors, of shape (overlay items, dim).
        deleted_indices: The sorted indices of the items that no search returns.
        quantized_index: An approximate index of `base_vectors`, or None for exact search.
    """

    base_vectors: np.ndarray
    overlay_indices: np.ndarray
    overlay_vectors: np.ndarray
    deleted_indices: np.ndarray
    quantized_index: QuantizedIndex | None = None

    @classmethod
    def from_vectors(cls, vectors: np.ndarray) -> Self:
        """Return an exact index of `vectors`, which has shape (items, dim) and must not be modified later."""
        vectors, no_indices = np.ascontiguousarray(vectors, np.float32), np.zeros(0, np.intp)
        return cls(vectors, no_indices, vectors[:0], no_indices)

    def __len__(self) -> int:
        """The number of item indices, including the deleted ones."""
        return max(len(self.base_vectors), int(self.overlay_indices[-1:].max(initial=-1)) + 1)

    @property
    def needs_rebuild(self) -> bool:
        """Whether the overlay is large enough to slow searches down."""
        return len(self.overlay_indices) > MAX_OVERLAY_FRACTION * len(self.base_vectors)

    def rebuild(self, sample_queries: QuerySampler) -> Self:
        """Return an index without an overlay, which is approximate above `MAX_EXACT_ITEMS` items."""
        vectors = self.take_vectors(np.arange(len(self))) if len(self.overlay_indices) else self.base_vectors
        exact = replace(self.from_vectors(vectors), deleted_indices=self.deleted_indices)
        if len(vectors) <= MAX_EXACT_ITEMS:
            return exact
        queries = sample_queries(SAMPLE_QUERY_COUNT)
        return replace(exact, quantized_index=QuantizedIndex.build(vectors, queries))

    def upsert(self, indices: np.ndarray, vectors: np.ndarray) -> Self:
        """Return an index with the `vectors` of the distinct `indices`. New ones start at `len(self)`."""
        overlay_indices, offsets = np.unique(np.r_[indices, self.overlay_indices], return_index=True)
        return replace(
            self,
            overlay_indices=overlay_indices,
            overlay_vectors=np.concatenate([vectors, self.overlay_vectors], dtype=np.float32)[offsets],
            deleted_indices=np.setdiff1d(self.deleted_indices, indices),
        )

    def delete(self, indices: np.ndarray) -> Self:
        """Return an index whose searches omit `indices`, until `upsert` adds them again."""
        return replace(self, deleted_indices=np.union1d(self.deleted_indices, indices))

    def take_vectors(self, indices: np.ndarray) -> np.ndarray:
        """Return the vectors of `indices`, with shape (*indices.shape, dim)."""
        vectors = self.base_vectors.take(indices, axis=0, mode="clip")
        if len(self.overlay_indices):
            is_updated = _match_sorted(indices, self.overlay_indices)
            vectors[is_updated] = self.overlay_vectors[self.overlay_indices.searchsorted(indices[is_updated])]
        return vectors

    def search(self, query: np.ndarray, top_k: int, excluded_indices: np.ndarray) -> SearchResult:
        """Return the `top_k` items with the largest inner product. Ties are ordered by index.

        Args:
            query: A float32 vector of shape (dim,).
            top_k: The number of results. There are fewer only if fewer items are eligible.
            excluded_indices: The items to omit, in any order.
        """
        excluded_indices = np.unique(excluded_indices)
        indices, scores = self._search_base(query, top_k, excluded_indices)
        if len(self.overlay_indices):
            overlay_scores = self.overlay_vectors @ query
            overlay_scores[self._deleted_overlay_offsets] = -np.inf
            overlay_scores[self._find_overlay_offsets(excluded_indices)] = -np.inf
            indices, scores = np.r_[indices, self.overlay_indices], np.r_[scores, overlay_scores]
        offsets = select_top_k(scores, top_k, indices)
        return SearchResult(indices[offsets], scores[offsets])

    @cached_property
    def _deleted_overlay_offsets(self) -> np.ndarray:
        return self._find_overlay_offsets(self.deleted_indices)

    def _find_overlay_offsets(self, indices: np.ndarray) -> np.ndarray:
        """Return the offsets in the overlay of those `indices` that it has."""
        return self.overlay_indices.searchsorted(indices[_match_sorted(indices, self.overlay_indices)])

    def _search_base(
        self, query: np.ndarray, top_k: int, excluded_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and scores of eligible rows of `base_vectors`, including the best `top_k`."""
        omitted_indices = excluded_indices, self.deleted_indices, self.overlay_indices
        depth = top_k + min(sum(map(len, omitted_indices)), top_k // 2)  # The margin avoids most retries.
        max_depth = len(self.base_vectors) // 100  # A deeper search is slower than an exact one.
        while self.quantized_index and depth <= max_depth:
            indices = self.quantized_index.find_candidates(query, depth)
            scores = self.base_vectors.take(indices, axis=0) @ query
            is_eligible = ~_match_sorted(indices, *omitted_indices)
            # The recall is calibrated for the best `depth` candidates, of which `top_k` must be eligible.
            if np.count_nonzero(is_eligible[select_top_k(scores, depth)]) >= top_k:
                return indices[is_eligible], scores[is_eligible]
            depth = max(top_k + int(np.count_nonzero(~is_eligible)), depth + depth // 2)
        scores = self.base_vectors @ query
        for indices in omitted_indices:
            scores[indices[indices < len(scores)]] = -np.inf
        indices = select_top_k(scores, top_k)
        return indices, scores[indices]


def select_top_k(scores: np.ndarray, top_k: int, tie_keys: np.ndarray | None = None) -> np.ndarray:
    """Return the offsets of the largest `top_k` of `scores` in descending order, omitting negative infinity.

    Equal scores are ordered by `tie_keys`, or by offset.
    """
    threshold = np.finfo(np.float32).min
    if 0 < top_k < len(scores):
        threshold = max(threshold, np.partition(scores, -top_k)[-top_k])
    offsets = np.flatnonzero(scores >= threshold)
    return offsets[np.lexsort((offsets if tie_keys is None else tie_keys[offsets], -scores[offsets]))[:top_k]]


def _match_sorted(values: np.ndarray, *sorted_arrays: np.ndarray) -> np.ndarray:
    """Return a mask of the `values` that are in any of `sorted_arrays`. Unlike `np.isin`, it scans none."""
    is_match = np.zeros(values.shape, bool)
    for array in sorted_arrays:
        if len(array):
            is_match |= array.take(array.searchsorted(values), mode="clip") == values
    return is_match
