"""Approximate maximum inner product search, with a faiss inverted file of 4-bit product-quantized codes."""

import math
from typing import Self

import numpy as np

CALIBRATION_TOP_K = 100
TARGET_RECALL = 0.98
"""The fraction of the exact top `CALIBRATION_TOP_K` that the candidates of the sample queries must have."""
SAMPLE_QUERY_COUNT = 512
"""All of them estimate the queries' covariance, and `_CALIBRATION_QUERY_COUNT` measure the recall."""

_CALIBRATION_QUERY_COUNT = 96
_BITS_PER_CODE = 4
_TRAINING_ITEMS_PER_LIST = 64
_COVARIANCE_SHRINKAGE = 0.05
_ADD_BLOCK_SIZE = 1 << 16
_EFFORTS = tuple(1.25**exponent for exponent in range(20))
"""The settings that calibration tries. At effort 1, a search scans `_MIN_PROBED_FRACTION` of the lists."""
_MIN_PROBED_FRACTION = 0.02
_MIN_CANDIDATE_RATIO = 4


class QuantizedIndex:
    """Proposes candidates for a query, which the caller scores exactly. It is immutable and thread-safe.

    Items are quantized in a space that is scaled by the covariance of the queries. The squared error that
    k-means minimizes there is the expected squared error of a score.

    Args:
        vectors: The item vectors, of shape (items, dim).
        sample_queries: Typical queries, of shape (queries, dim).
    """

    def __init__(self, vectors: np.ndarray, sample_queries: np.ndarray) -> None:
        import faiss

        rng = np.random.default_rng(0)
        item_transform, self._query_transform = _compute_transforms(sample_queries, rng)
        list_count, dim = math.isqrt(len(vectors)), item_transform.shape[1]
        training_size = min(len(vectors), _TRAINING_ITEMS_PER_LIST * list_count)
        training_vectors = vectors[rng.choice(len(vectors), training_size, replace=False)]
        mean = training_vectors.mean(axis=0)  # Centering adds a constant to all scores of a query.
        # An item joins the nearest centroid, which minimizes its residual, but a query probes the centroids
        # with the largest inner product.
        nearest_centroid, self._best_centroids = faiss.IndexFlatL2(dim), faiss.IndexFlatIP(dim)
        self._index = faiss.IndexIVFPQFastScan(
            nearest_centroid, dim, list_count, dim // 2, _BITS_PER_CODE, faiss.METRIC_INNER_PRODUCT
        )
        self._index.by_residual, self._index.cp.spherical = True, False
        self._index.cp.min_points_per_centroid = 1  # Otherwise faiss prints a warning for a small catalog.
        self._index.train((training_vectors - mean) @ item_transform)
        for start in range(0, len(vectors), _ADD_BLOCK_SIZE):
            self._index.add((vectors[start : start + _ADD_BLOCK_SIZE] - mean) @ item_transform)
        self._best_centroids.add(nearest_centroid.reconstruct_n())
        self._index.quantizer, self._effort = self._best_centroids, _EFFORTS[0]

    @classmethod
    def build(cls, vectors: np.ndarray, sample_queries: np.ndarray) -> Self | None:
        """Return an index with the lowest effort that reaches `TARGET_RECALL`, or None if no effort does."""
        index, queries = cls(vectors, sample_queries), sample_queries[:_CALIBRATION_QUERY_COUNT]
        top_k = min(CALIBRATION_TOP_K, len(vectors))
        # Comparing scores, and not indices, counts any of several tied items as a match.
        thresholds = [np.partition(vectors @ query, -top_k)[-top_k] for query in queries]
        for index._effort in _EFFORTS:
            match_counts = [
                np.count_nonzero(
                    vectors[index.find_candidates(query, top_k)] @ query >= threshold - 1e-6 * abs(threshold)
                )
                for query, threshold in zip(queries, thresholds, strict=True)
            ]
            if np.minimum(match_counts, top_k).mean() >= TARGET_RECALL * top_k:
                return index
        return None

    def find_candidates(self, query: np.ndarray, top_k: int) -> np.ndarray:
        """Return distinct item indices that include most of the best `top_k` for `query`, shape (dim,)."""
        import faiss

        depth = max(top_k, CALIBRATION_TOP_K)
        probed_fraction = _MIN_PROBED_FRACTION * self._effort * math.sqrt(depth / CALIBRATION_TOP_K)
        parameters = faiss.SearchParametersIVF()
        parameters.nprobe = math.ceil(min(probed_fraction, 1) * self._index.nlist)
        candidate_count = min(int(_MIN_CANDIDATE_RATIO * math.sqrt(self._effort) * depth), self._index.ntotal)
        transformed_query = query[None] @ self._query_transform
        _, indices = self._index.search(transformed_query, candidate_count, params=parameters)
        return indices[indices >= 0]


def _compute_transforms(queries: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return two matrices, for the items and for the queries, that together preserve inner products.

    They whiten `queries`, and apply a random rotation that spreads the variance over the subquantizers.
    Both have shape (dim, dim rounded up to an even number).
    """
    dim = queries.shape[1]
    eigenvalues, eigenvectors = np.linalg.eigh(queries.T.astype(np.float64) @ queries)
    scales = np.sqrt(eigenvalues / (eigenvalues.mean() or 1) + _COVARIANCE_SHRINKAGE)
    rotation = np.linalg.qr(rng.standard_normal((dim + dim % 2, dim))).Q.T
    item_transform, query_transform = eigenvectors * scales @ rotation, eigenvectors / scales @ rotation
    return item_transform.astype(np.float32), query_transform.astype(np.float32)
