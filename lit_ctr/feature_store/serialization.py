"""Parquet serialization and content hashing of NumPy arrays."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_128

type Arrays = Mapping[str, np.ndarray]


def compute_digest(metadata: Any, *arrays: np.ndarray) -> str:
    """Return a hexadecimal hash of the JSON-serializable `metadata` and the bytes of `arrays`."""
    digest = xxh3_128(json.dumps(metadata).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array.ravel()).data)
    return digest.hexdigest()


def to_parquet(arrays: Arrays, dictionary_columns: Iterable[str] = ()) -> bytes:
    """Serialize arrays of equal length as the columns of a Parquet file.

    A matrix is stored in row-major order, which compresses well because a row's values are often similar.

    Args:
        arrays: The columns by name, each of shape (rows,) or (rows, columns).
        dictionary_columns: The names of the matrices to store with dictionary encoding.

    Returns:
        The content of the file.
    """
    integer_columns = [name for name, array in arrays.items() if array.dtype.kind in "iu" and array.ndim == 1]
    sink = pa.BufferOutputStream()
    pq.write_table(
        pl.DataFrame(dict(arrays)).to_arrow(),  # Passing NumPy arrays to Arrow would import pandas.
        sink,
        compression="zstd",
        use_dictionary=[f"{name}.list.element" for name in dictionary_columns],
        column_encoding=dict.fromkeys(integer_columns, "DELTA_BINARY_PACKED"),
        write_statistics=False,
    )
    return sink.getvalue().to_pybytes()


def from_parquet(content: bytes) -> dict[str, np.ndarray]:
    """Deserialize the result of `to_parquet`."""
    return {column.name: column.to_numpy() for column in pl.read_parquet(content)}
