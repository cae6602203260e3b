"""The base class of the benchmark DataModules, and their reproducible 80/10/10 split."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import polars as pl
from tqdm.auto import tqdm

from lit_ctr.data.datasets.readers import DerivedReader, create_text_source
from lit_ctr.data.module import ColumnNames, CTRDataModule
from lit_ctr.errors import SettingsError
from lit_ctr.sources import Source
from lit_ctr.utils.files import atomic_write

LABEL = "click"
BUCKETS_BY_SPLIT = {"train": range(8), "valid": range(8, 9), "test": range(9, 10)}
CHECKSUM_BLOCK_SIZE = 10_000
"""The row indices of one block differ only in their last four digits."""


class DatasetSplits(NamedTuple):
    """The sources of a benchmark's splits. `valid` is None if its protocol has no validation set."""

    train: Source
    valid: Source | None
    test: Source

    @classmethod
    def from_frames(cls, dataset_name: str, frames: Iterable[pl.DataFrame]) -> Self:
        """Wrap `frames`, which are the training, validation and test rows."""
        named_frames = zip(BUCKETS_BY_SPLIT, frames, strict=True)
        return cls(*(create_text_source(f"{dataset_name} {split}", frame) for split, frame in named_frames))

    @classmethod
    def from_random_split(cls, dataset_name: str, source: Source, columns: Sequence[str] = ()) -> Self:
        """Split `source` 80/10/10 by a checksum of the row index, independent of seeds and versions."""
        sources = []
        for split, buckets in BUCKETS_BY_SPLIT.items():
            generate_frames = partial(_filter_by_bucket, source, buckets)
            name = f"{dataset_name} {split}"
            sources.append(
                Source([DerivedReader(name, columns or source.columns, [source], generate_frames)])
            )
        return cls(*sources)


class BenchmarkDataModule(CTRDataModule):
    """A `CTRDataModule` with predefined splits and column types, and the label `click`.

    Listing a column in `categorical`, `numeric` or `ignore` overrides its predefined type.
    """

    categorical_columns: Sequence[str] = ()
    numeric_columns: Sequence[str] = ()

    def __init__(
        self,
        splits: DatasetSplits,
        categorical: ColumnNames | None = None,
        numeric: ColumnNames | None = None,
        ignore: ColumnNames | None = None,
        label: ColumnNames = LABEL,
        time: str | Literal[False] | None = False,
        **kwargs: Any,
    ) -> None:
        categorical, numeric, ignore = (
            [names] if isinstance(names, str) else names or () for names in (categorical, numeric, ignore)
        )
        overridden_columns = {splits.train.resolve_column(name) for name in (*categorical, *numeric, *ignore)}
        default_categorical = [name for name in self.categorical_columns if name not in overridden_columns]
        default_numeric = [name for name in self.numeric_columns if name not in overridden_columns]
        super().__init__(
            train=splits.train,
            val=splits.valid,
            test=splits.test,
            label=label,
            time=time,
            categorical=[*categorical, *default_categorical] or None,
            numeric=[*numeric, *default_numeric] or None,
            ignore=ignore or None,
            **kwargs,
        )
        self.splits = splits

    def write_splits(self, folder: str | Path) -> list[Path]:
        """Write the splits to `train.csv`, `valid.csv` (if the dataset has that split) and `test.csv`.

        Args:
            folder: The output directory.

        Returns:
            The paths of the written files.

        Raises:
            SettingsError: If an output file would overwrite one of the dataset's original files.
        """
        sources = {
            Path(folder, f"{split}.csv"): source for split, source in self.splits._asdict().items() if source
        }
        for output_path in filter(Path.exists, sources):
            if any(output_path.samefile(path) for source in sources.values() for path in source.paths):
                raise SettingsError(
                    f"Writing to the output directory `folder={str(folder)!r}` would overwrite the input "
                    f"file {output_path}. Pass another directory."
                )
        with ExitStack() as exit_stack:
            for output_path, source in sources.items():
                with exit_stack.enter_context(atomic_write(output_path)).open("wb") as stream:
                    pl.DataFrame(schema=source.columns).write_csv(stream)
                    description = f"Writing {output_path}"
                    for chunk in tqdm(source.chunks(), description, unit="chunk", disable=None, delay=1):
                        chunk.frame.write_csv(stream, include_header=False)
        return list(sources)


def compute_split_buckets(offset: int, row_count: int) -> np.ndarray:
    """Return `crc32(str(index)) % 10` for the `row_count` row indices from `offset`, vectorized.

    A CRC is affine over strings of equal length, so the last four digits contribute the same XOR term after
    every prefix.
    """
    suffix_terms = _compute_block_checksums("04d") ^ _compute_block_checksums("04d")[0]
    block_indices = range(offset // CHECKSUM_BLOCK_SIZE, (offset + row_count) // CHECKSUM_BLOCK_SIZE + 1)
    checksums = [
        suffix_terms ^ zlib.crc32(str(block_index * CHECKSUM_BLOCK_SIZE).encode())
        if block_index
        else _compute_block_checksums("d")
        for block_index in block_indices
    ]
    return np.concatenate(checksums)[offset % CHECKSUM_BLOCK_SIZE :][:row_count] % 10


@cache
def _compute_block_checksums(format_spec: str) -> np.ndarray:
    checksums = [zlib.crc32(format(index, format_spec).encode()) for index in range(CHECKSUM_BLOCK_SIZE)]
    return np.array(checksums, np.uint32)


def _filter_by_bucket(source: Source, buckets: range, columns: list[str]) -> Iterator[pl.DataFrame]:
    for chunk in source.chunks(columns):
        row_buckets = compute_split_buckets(chunk.row_numbers[0] - 1, len(chunk.frame))
        yield chunk.frame.filter(np.isin(row_buckets, buckets))
