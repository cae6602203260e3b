"""Readers of typed columnar data: polars, pandas, Arrow, Parquet and `datasets`."""

import base64
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from lit_ctr.sources.arrow_types import (
    convert_arrow_array,
    convert_arrow_field,
    find_arrow_columns,
    is_dictionary_type,
    is_uuid_type,
)
from lit_ctr.sources.file import FileReader, wrap_read_errors
from lit_ctr.sources.python_values import build_column, is_spark_vector, parse_spark_vector
from lit_ctr.sources.source import READ_BATCH_SIZE, TableReader, rechunk_frames


class TypedReader(TableReader):
    """Reads columns that have a schema. A struct is flattened to one column per field, such as `user.id`."""

    @abstractmethod
    def read_schema(self) -> Iterable[tuple[str, pl.DataType | None]]:
        """Return the name and dtype of each stored column. The dtype may be None unless it is a struct."""

    @abstractmethod
    def iter_batches(self, column_indices: list[int]) -> Iterable[Iterable[pl.Series]]:
        """Yield the stored columns at `column_indices`, for one batch of rows at a time."""

    def read_header(self) -> Sequence[str]:
        return [".".join(path) for _, path in self._leaf_fields]

    def get_nested_columns(self) -> Collection[str]:
        return {".".join(path[:depth]) for _, path in self._leaf_fields for depth in range(1, len(path))}

    def iter_frames(self, columns: dict[int, str], chunk_size: int) -> Iterator[pl.DataFrame]:
        selected_fields = {name: self._leaf_fields[index] for index, name in columns.items()}
        column_indices = sorted({index for index, _ in selected_fields.values()})

        def flatten_batch(batch: Iterable[pl.Series]) -> pl.DataFrame:
            stored_columns = dict(zip(column_indices, batch, strict=True))
            return pl.DataFrame(
                [
                    self._extract_field(stored_columns[index], path[1:]).alias(name)
                    for name, (index, path) in selected_fields.items()
                ]
            )

        return rechunk_frames(map(flatten_batch, self.iter_batches(column_indices)), chunk_size)

    @cached_property
    def _leaf_fields(self) -> list[tuple[int, tuple[str, ...]]]:
        """For each flattened column, the index of its stored column and its field path."""
        return [
            (index, path) for index, field in enumerate(self.read_schema()) for path in get_leaf_paths(*field)
        ]

    def _extract_field(self, column: pl.Series, field_path: Sequence[str]) -> pl.Series:
        for field_name in field_path:
            column = column.struct.unnest().get_column(field_name)
        if not isinstance(column.dtype, pl.Struct):
            return column
        vectors = [value and parse_spark_vector(value, self.name) for value in column]
        return build_column(vectors, column.name, self.name).cast(pl.List(pl.Float64))


class PolarsTable(TypedReader):
    """Reads a polars DataFrame, or a LazyFrame that returns the same rows at every evaluation."""

    def __init__(self, frame: pl.DataFrame | pl.LazyFrame, name: str = "the polars table") -> None:
        self.frame, self.name = frame, name

    def read_schema(self) -> Iterable[tuple[str, pl.DataType]]:
        return self.frame.collect_schema().items()

    def get_categorical_columns(self) -> Collection[str]:
        return [name for field in self.read_schema() for name in _find_polars_categoricals(*field)]

    def iter_batches(self, column_indices: list[int]) -> Iterable[Iterable[pl.Series]]:
        if isinstance(self.frame, pl.DataFrame):
            return [map(self.frame.to_series, column_indices)]
        query = self.frame.select(pl.nth(index).alias(str(index)) for index in column_indices)
        return query.collect_batches(chunk_size=READ_BATCH_SIZE)


class ArrowReader(TypedReader):
    """Converts Arrow record batches, including the types that polars does not support."""

    @abstractmethod
    def read_arrow_schema(self) -> Any:
        """Return the `pyarrow.Schema` of the stored columns."""

    @abstractmethod
    def read_arrow_batches(self, column_indices: list[int]) -> Iterable[Any]:
        """Yield record batches or tables of the stored columns at `column_indices`."""

    def read_schema(self) -> Iterable[tuple[str, pl.DataType | None]]:
        return map(convert_arrow_field, self.read_arrow_schema())

    def iter_batches(self, column_indices: list[int]) -> Iterable[Iterable[pl.Series]]:
        for batch in self.read_arrow_batches(column_indices):
            with wrap_read_errors("Arrow data", self.name):
                columns = list(map(convert_arrow_array, batch.columns))
            yield columns

    def get_categorical_columns(self) -> Collection[str]:
        return find_arrow_columns(self.read_arrow_schema(), is_dictionary_type)

    def get_uuid_columns(self) -> Collection[str]:
        return find_arrow_columns(self.read_arrow_schema(), is_uuid_type)


class ArrowTable(ArrowReader):
    """Reads a `pyarrow.Table` or `pyarrow.RecordBatch`."""

    name = "the Arrow table"

    def __init__(self, table: Any) -> None:
        self.table = table

    def read_arrow_schema(self) -> Any:
        return self.table.schema

    def read_arrow_batches(self, column_indices: list[int]) -> Iterator[Any]:
        for offset in range(0, len(self.table), READ_BATCH_SIZE):
            yield self.table.select(column_indices).slice(offset, READ_BATCH_SIZE)


class ParquetFile(FileReader, ArrowReader):
    """Reads a Parquet file with pyarrow."""

    def read_arrow_schema(self) -> Any:
        with wrap_read_errors("Parquet", self.name), self._open_file() as file:
            return file.schema_arrow

    def read_arrow_batches(self, column_indices: list[int]) -> Iterator[Any]:
        with wrap_read_errors("Parquet", self.name), self._open_file() as file:
            names = list(map(file.schema_arrow.names.__getitem__, column_indices))
            for batch in file.iter_batches(READ_BATCH_SIZE, columns=names):
                yield batch.select(names)

    def get_categorical_columns(self) -> Collection[str]:
        """Return the dictionary-encoded columns in the file's `ARROW:schema` metadata.

        The schema that pyarrow restores has dictionary types only for strings.
        """
        import pyarrow as pa

        with wrap_read_errors("Parquet", self.name), self._open_file() as file:
            if not (stored_schema := (file.metadata.metadata or {}).get(b"ARROW:schema")):
                return ()
            schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored_schema)))
        return find_arrow_columns(schema, is_dictionary_type)

    def _open_file(self) -> Any:
        import pyarrow.parquet as pq

        return pq.ParquetFile(self.path, pre_buffer=False, buffer_size=2**16)


class DatasetTable(ArrowReader):
    """Reads a `datasets.Dataset` through its public API. Its underlying table ignores shuffles and splits."""

    def __init__(self, dataset: Any, name: str) -> None:
        self.dataset, self.name = dataset, name
        self.paths = tuple(Path(file["filename"]) for file in dataset.cache_files)

    def read_arrow_schema(self) -> Any:
        return self.dataset.features.arrow_schema

    def read_arrow_batches(self, column_indices: list[int]) -> Iterator[Any]:
        names = [self.dataset.column_names[index] for index in column_indices]
        for batch in self.dataset.select_columns(names).with_format("arrow").iter(READ_BATCH_SIZE):
            yield batch.select(names).combine_chunks()  # Shuffled rows are not contiguous.


class PandasTable(TableReader):
    """Reads a pandas DataFrame, without its index."""

    name = "the pandas table"

    def __init__(self, frame: Any) -> None:
        self.frame = frame

    def read_header(self) -> Sequence[str]:
        return list(map(str, self.frame.columns))

    def get_categorical_columns(self) -> Collection[str]:
        dtypes = self.frame.dtypes.items()
        return [str(name) for name, dtype in dtypes if dtype.name.startswith(("category", "dictionary<"))]

    def get_uuid_columns(self) -> Collection[str]:
        dtypes = self.frame.dtypes.items()
        return [str(name) for name, dtype in dtypes if is_uuid_type(getattr(dtype, "pyarrow_dtype", None))]

    def iter_frames(self, columns: dict[int, str], chunk_size: int) -> Iterator[pl.DataFrame]:
        for offset in range(0, len(self.frame), chunk_size):
            batch = self.frame.iloc[offset : offset + chunk_size]
            yield pl.DataFrame(
                [self._convert_column(batch.iloc[:, index], name) for index, name in columns.items()]
            )

    def _convert_column(self, values: Any, name: str) -> pl.Series:
        import pyarrow as pa

        if values.dtype.name == "category":  # The codes are specific to this table, so they are decoded.
            codes = pl.Series(values.cat.codes.to_numpy()).replace(-1, None)
            categories = self._convert_column(values.cat.categories.to_series(), name)
            return categories.alias("").gather(codes).alias(name)
        if values.dtype.name.startswith(("object", "period", "interval", "Sparse")):
            return build_column(values.tolist(), name, self.name)
        return convert_arrow_array(pa.array(values)).alias(name)


def get_leaf_paths(name: str, dtype: Any) -> list[tuple[str, ...]]:
    """Return the field path of each column that results from flattening the column `name` of `dtype`."""
    fields = dtype.to_schema() if isinstance(dtype, pl.Struct) else None
    if fields is None or (is_spark_vector(fields) and fields["type"].is_integer()):
        return [(name,)]
    return [(name, *path) for field in fields.items() for path in get_leaf_paths(*field)]


def _find_polars_categoricals(name: str, dtype: Any) -> list[str]:
    if isinstance(dtype, pl.Struct):
        return [f"{name}.{leaf}" for field in dtype for leaf in _find_polars_categoricals(*field)]
    return [name] if isinstance(dtype, pl.Categorical | pl.Enum) else []
