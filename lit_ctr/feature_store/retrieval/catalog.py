"""The items that a retriever can recommend."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from lit_ctr.columns.hashing import HashTable
from lit_ctr.columns.parsing import to_text

UNKNOWN_ITEM = -1
"""The result of `Catalog.find_indices` for a key that is not in the catalog."""


@dataclass(frozen=True, eq=False)
class Catalog:
    """The items of the training events and of the item table. Immutable; every array has one row per item."""

    ids: pl.Series = field(default_factory=pl.Series)
    """The raw ids, which `recommend` returns."""
    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    """The salted hash of each id."""
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """The number of events of each item at the latest fit, without the validation events."""
    names: pl.DataFrame = field(default_factory=pl.DataFrame)
    """The text of the `item_name` columns. Without that option, it has no columns and no rows."""

    def __len__(self) -> int:
        return len(self.keys)

    def find_indices(self, keys: np.ndarray) -> np.ndarray:
        """Return the index of each of `keys`, of shape (keys,), or `UNKNOWN_ITEM`."""
        return self._hash_table.find(keys) - 1

    def add_items(self, ids: pl.Series, keys: np.ndarray) -> Self:
        """Append the new items among `ids`, whose hashes are `keys`. Without any, return `self`."""
        is_new = (self.find_indices(keys) == UNKNOWN_ITEM) & pl.Series(keys).is_first_distinct().to_numpy()
        if not is_new.any():
            return self
        return replace(
            self,
            ids=concatenate_ids([self.ids, ids.filter(is_new)]),
            keys=np.concatenate([self.keys, keys[is_new]]),
            counts=np.pad(self.counts, (0, int(is_new.sum()))),
            names=pl.concat([self.names, self.names.clear(int(is_new.sum()))])
            if self.names.width
            else self.names,
        )

    def set_names(self, keys: np.ndarray, names: pl.Series) -> Self:
        """Set the column `names.name` for the items `keys`. A null keeps the item's current name."""
        indices = self.find_indices(keys)
        is_given = names.is_not_null().to_numpy() & (indices != UNKNOWN_ITEM)
        indices, names = indices[is_given], names.filter(is_given)
        column = self.names.get_column(names.name, default=None)
        if column is None:
            column = names.clear(len(self))
        elif column.gather(indices).equals(names):
            return self
        columns = self.names.to_dict() | {names.name: column.clone().scatter(indices, names)}
        return replace(self, names=pl.DataFrame(columns))

    def count_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return how often each item occurs in `keys`, with shape (items,). An unknown key is ignored."""
        indices = self.find_indices(keys)
        return np.bincount(indices[indices != UNKNOWN_ITEM], minlength=len(self))

    def select(self, mask: np.ndarray) -> Self:
        """Return the items where `mask` is true."""
        names = self.names.filter(mask) if self.names.width else self.names
        return type(self)(self.ids.filter(mask), self.keys[mask], self.counts[mask], names)

    @cached_property
    def _hash_table(self) -> HashTable:
        return HashTable(self.keys)


def concatenate_ids(parts: Sequence[pl.Series]) -> pl.Series:
    """Concatenate raw ids in the first data type that preserves all: that of the first ids, Int64 or text."""
    parts = [
        part.cast(pl.String) if isinstance(part.dtype, pl.Categorical | pl.Enum) else part
        for part in parts
        if len(part)
    ]
    if not parts:
        return pl.Series(dtype=pl.String)
    for dtype in (parts[0].dtype, pl.Int64()) if parts[0].dtype.is_numeric() else (parts[0].dtype,):
        converted = [cast_ids(part, dtype) for part in parts]
        if all(part.dtype == dtype for part in converted):
            return pl.concat(converted, rechunk=True)
    return pl.concat(map(to_text, parts), rechunk=True)


def cast_ids(ids: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Return `ids` as the numeric type `dtype` if that preserves every id, and otherwise `ids` itself."""
    if ids.dtype == dtype or not dtype.is_numeric() or not (ids.dtype.is_numeric() or ids.dtype == pl.String):
        return ids
    # As in their keys, " 7" and "7.0" are the id 7, while "007" is another id.
    normalized = ids.str.strip_chars().str.replace(r"\.0+$", "") if ids.dtype == pl.String else ids
    numbers = normalized.cast(dtype, strict=False)
    return numbers if numbers.cast(ids.dtype, strict=False).equals(normalized) else ids
