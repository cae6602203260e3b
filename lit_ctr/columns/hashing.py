"""Hash functions for text, and a hash table of 64-bit keys."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl
from xxhash import xxh3_64_intdigest

NOT_FOUND = 0
"""The return value of `HashTable.find` for a key that is not in the table."""
MISSING_TOKEN_HASH = np.uint64(xxh3_64_intdigest(b""))
"""The stable hash of a missing value."""
CHUNK_SIZE = 1 << 16
"""The number of array elements per chunk, chosen so that temporary arrays fit in the CPU cache."""

_MAX_SCALAR_PROBES = 12
"""Up to this many keys, probing in Python is faster than one round of NumPy calls."""
_MIX_SHIFT = np.uint64(32)
_FIRST_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SECOND_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)


def _map_chunks(function: Callable[[Any], np.ndarray], values: Any) -> np.ndarray:
    """Apply `function` to each `CHUNK_SIZE` slice of `values` and concatenate the results."""
    return np.concatenate(
        [function(values[start : start + CHUNK_SIZE]) for start in range(0, len(values), CHUNK_SIZE)]
    )


def compute_fast_hashes(text: pl.Series) -> np.ndarray:
    """Hash each value of `text` to a uint64 that depends on the polars version and must not be saved."""
    return text.to_frame().hash_rows().to_numpy()


def compute_stable_hashes(tokens: Sequence[str | None] | pl.Series) -> np.ndarray:
    """Hash the UTF-8 bytes of `tokens` with XXH3, which is the same in every process, version and language.

    Args:
        tokens: Strings, with None for a missing value.

    Returns:
        A uint64 array of shape (tokens,).
    """
    if len(tokens) > CHUNK_SIZE:
        return _map_chunks(compute_stable_hashes, tokens)
    if isinstance(tokens, pl.Series):
        encoded = (tokens.fill_null("") if tokens.has_nulls() else tokens).cast(pl.Binary).to_list()
    else:
        encoded = [(text or "").encode() for text in tokens]
    return np.fromiter(map(xxh3_64_intdigest, encoded), np.uint64, len(encoded))


def mix_hashes(hashes: np.ndarray) -> np.ndarray:
    """Apply a multiply-xorshift mixer to uint64 `hashes`, to reduce collisions between their sums."""
    mixed = hashes * _FIRST_MULTIPLIER
    mixed ^= mixed >> _MIX_SHIFT
    mixed *= _SECOND_MULTIPLIER
    return mixed


def salt_hashes(hashes: np.ndarray, salt: int) -> np.ndarray:
    """Combine `hashes` with `salt` for storage. Adding the input to the mixed value prevents inversion."""
    return mix_hashes(hashes ^ np.uint64(salt)) + hashes


def find_unique_keys(keys: np.ndarray, indices: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Deduplicate `keys[indices]`.

    Args:
        keys: An array of shape (keys,).
        indices: The indices of the keys to deduplicate, or None for all.

    Returns:
        One index into `keys` for each unique key, and for each selected key its index in that first array.
    """
    unique_keys, inverse = np.unique(keys if indices is None else keys[indices], return_inverse=True)
    unique_indices = np.empty(len(unique_keys), np.intp)
    unique_indices[inverse] = np.arange(len(keys)) if indices is None else indices
    return unique_indices, inverse


class HashTable:
    """A linear-probing hash table that maps unique uint64 keys to 1-based indices in insertion order.

    Unlike a polars join, it is built once, and has a low overhead for a lookup of a single key.

    Args:
        *keys: Arrays of the initial keys.
    """

    _entry_count: int
    _keys: np.ndarray

    def __init__(self, *keys: np.ndarray) -> None:
        self._rebuild_table(np.zeros(1, np.uint64), *keys)

    def add(self, keys: np.ndarray) -> None:
        """Insert `keys`, which must be unique and not yet in the table."""
        start = self._entry_count
        self._entry_count += len(keys)
        if self._entry_count > len(self._keys):
            self._rebuild_table(self._keys[:start], keys)
        else:
            self._keys[start : self._entry_count] = keys
            self._insert_entries(start, self._entry_count)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return the 1-based entry index of each of `keys`, or `NOT_FOUND`."""
        if len(keys) > 2 * CHUNK_SIZE:
            return _map_chunks(self.find, keys)
        if len(keys) <= _MAX_SCALAR_PROBES:
            return np.array(list(map(self._find_key, keys.tolist())), np.intp)
        slots = self._compute_initial_slots(keys)
        entries = self._slots.take(slots).astype(np.intp)
        (pending,) = (self._keys.take(entries) != keys).nonzero()
        probe_offset = 0
        while len(pending := pending[entries[pending] != NOT_FOUND]) > _MAX_SCALAR_PROBES:
            probe_offset += 1
            entries[pending] = probed = self._slots.take(slots[pending] + probe_offset, mode="wrap")
            pending = pending[self._keys.take(probed) != keys[pending]]
        entries[pending] = self.find(keys[pending])
        return entries

    def _find_key(self, key: int) -> int:
        slot = key >> self._shift
        while (entry := self._slots.item(slot)) != NOT_FOUND and self._keys.item(entry) != key:
            slot = (slot + 1) % len(self._slots)
        return int(entry)

    def _compute_initial_slots(self, keys: np.ndarray) -> np.ndarray:
        return (keys >> self._shift).view(np.int64)

    def _rebuild_table(self, *keys: np.ndarray) -> None:
        """Reallocate the table for `keys`, with a load factor of at most 1/4."""
        self._entry_count = sum(map(len, keys))
        key_bits = max(8, self._entry_count.bit_length())
        slot_bits = max(key_bits + 2, min(key_bits + 4, 16))
        self._keys = np.zeros(2**key_bits, np.uint64)
        self._slots = np.zeros(2**slot_bits, np.int32)
        self._shift = 64 - slot_bits
        np.concatenate(keys, out=self._keys[: self._entry_count])
        for start in range(1, self._entry_count, CHUNK_SIZE):
            self._insert_entries(start, min(start + CHUNK_SIZE, self._entry_count))

    def _insert_entries(self, start: int, end: int) -> None:
        """Insert the entries in `range(start, end)` into `_slots`.

        They are written in reverse: the last write to a slot is kept, so earlier entries take priority.
        """
        entries = np.arange(end - 1, start - 1, -1, dtype=np.int32)
        slots = self._compute_initial_slots(self._keys[start:end][::-1])
        while len(entries):
            existing = self._slots.take(slots)
            self._slots[slots] = np.where(existing == NOT_FOUND, entries, existing)
            (collided,) = (self._slots.take(slots) != entries).nonzero()
            entries, slots = entries[collided], (slots[collided] + 1) % len(self._slots)
