"""Deterministic, hash-based sampling, whose result does not depend on the chunk size."""

from fractions import Fraction

import numpy as np


def create_sample_mask(offset: int, row_count: int, fraction: float, seed: int) -> np.ndarray:
    """Select `fraction` of the rows of one chunk of a stream, to within two rows.

    The stream is divided into strata of 1 / `fraction` consecutive rows. A hash of each stratum's index
    selects one of its rows, so the result does not depend on the chunk boundaries.

    Args:
        offset: The index of the chunk's first row in the stream.
        row_count: The number of rows in the chunk.
        fraction: The sampling rate, above 0 and at most 1.
        seed: The seed of the hash function.

    Returns:
        A boolean mask of shape (row_count,).
    """
    numerator, denominator = Fraction(fraction).limit_denominator(10**7).as_integer_ratio()
    strata = np.arange(offset * numerator // denominator, -(-(offset + row_count) * numerator // denominator))
    starts, ends = (-(-indices * denominator // numerator) for indices in (strata, strata + 1))
    hashes = (hash_integers(strata.astype(np.uint64), seed) >> np.uint64(1)).astype(np.int64)
    row_indices = starts + hashes % (ends - starts) - offset
    mask = np.zeros(row_count, bool)
    mask[row_indices[(row_indices >= 0) & (row_indices < row_count)]] = True
    return mask


def hash_integers(integers: np.ndarray, seed: int) -> np.ndarray:
    """Return the SplitMix64 hash, seeded by `seed`, of each element of the uint64 array `integers`."""
    return _apply_splitmix64(integers + _apply_splitmix64(np.array([seed], np.uint64)))


def _apply_splitmix64(state: np.ndarray) -> np.ndarray:
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
