"""Deterministic samples of the training set."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from lit_ctr.data.loader import EncodedRows
from lit_ctr.nn.net import Batch

SAMPLE_BATCH_SIZE = 2048


def sample_indices(row_count: int, max_count: int) -> np.ndarray:
    """Sample one index from each of `max_count` equal strata.

    A fixed stride could select the same display position in every request.
    """
    edges = np.linspace(0, row_count, 1 + min(row_count, max_count), dtype=np.int64)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def iterate_batches(dataset: EncodedRows, indices: np.ndarray) -> Iterator[Batch]:
    """Yield the rows of `dataset` at `indices`, in batches."""
    for start in range(0, len(indices), SAMPLE_BATCH_SIZE):
        yield dataset[indices[start : start + SAMPLE_BATCH_SIZE]]


def compute_sampling_rates[T: (Tensor, np.ndarray)](label: T, negative_rate: float) -> T | float:
    """Return the probability with which negative downsampling keeps each row, given its label."""
    return label + (1 - label) * negative_rate if negative_rate < 1 else 1.0
