"""Write the predictions for each row of a source to a file, in input order, with any columns to keep."""

import gzip
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from tqdm import tqdm

from lit_ctr.errors import DataError, SettingsError
from lit_ctr.sources import Chunk, Source
from lit_ctr.utils.files import StagingDirectory, atomic_write
from lit_ctr.utils.locations import Location, PathOrURL, is_same_file, parse_location

type ScoreFunction = Callable[[Chunk], np.ndarray]
"""Returns a chunk's predictions, of shape (rows,) or (rows, outputs)."""

SUPPORTED_SUFFIXES = (".csv", ".csv.gz", ".tsv", ".tsv.gz", ".parquet")
_FORMULA_PREFIX = r"^(?:\s*[-=+@＝＋－＠]|[\t\r])"
_CELL_REFERENCE = r"^\+[A-Z]{1,2}\d{1,3}$"
_SAFE_VALUE = r"""(?x)^(?:
      \x20* [-+]? (?:\d[\d.,]* | [.,]\d+) (?:[eE][-+]?\d+)? \x20*  # a number
    | \+ [\d()\x20-]+                                              # a phone number
    | [-+@] [\w.-]*                                                # an id, with no function call
    | \+ [\w+/]{15,} ={0,2}                                        # a base64 id
)$"""


def write_scores(
    source: Source,
    output: PathOrURL,
    score_chunk: ScoreFunction,
    input_columns: Sequence[str],
    keep: Sequence[str] = (),
    output_names: Sequence[str] = ("probability",),
    conflict_prefix: str = "",
) -> None:
    """Score `source` chunk by chunk, and write the result atomically.

    Args:
        source: The rows to score.
        output: A local path or an fsspec URL that ends in one of `SUPPORTED_SUFFIXES`.
        score_chunk: Returns one column of predictions for each of `output_names`.
        input_columns: The columns that `score_chunk` reads.
        keep: Input columns to write before the predictions.
        output_names: The names of the prediction columns.
        conflict_prefix: The prefix of a kept column that is among `output_names`. If it is empty, such a
            column is an error.
    """
    output, keep = parse_location(output), [keep] if isinstance(keep, str) else list(dict.fromkeys(keep))
    if not (file_name := Path(output).name.lower()).endswith(SUPPORTED_SUFFIXES):
        raise SettingsError(f"`output` must end in one of {', '.join(SUPPORTED_SUFFIXES)}, but is {output}.")
    check_output_is_not_input(output, source)
    kept_names = list(keep)
    for index, name in enumerate(keep):
        if conflict_prefix and name in output_names:
            kept_names[index] = add_unique_prefix(name, conflict_prefix, {*output_names, *kept_names})
    check_column_conflicts(output_names, kept_names)

    def generate_frames(progress_bar: tqdm) -> Iterator[pl.DataFrame]:
        chunk = None
        for chunk in source.chunks([*input_columns, *keep]):
            scores = score_chunk(chunk).reshape(-1, len(output_names))
            score_columns = map(pl.Series, output_names, scores.T, strict=True)
            kept_columns = map(pl.Series.alias, map(chunk.frame.get_column, keep), kept_names, strict=True)
            yield pl.DataFrame([*kept_columns, *score_columns])
            progress_bar.update(len(chunk.frame))
        if chunk is None:
            yield pl.DataFrame(
                schema=dict.fromkeys(kept_names, pl.String) | dict.fromkeys(output_names, pl.Float32)
            )

    try:
        with (
            atomic_write(output) as temporary_path,
            tqdm(unit=" rows", disable=None, delay=1, leave=False) as progress_bar,
        ):
            if file_name.endswith(".parquet"):
                _write_parquet(generate_frames(progress_bar), temporary_path)
            else:
                _write_delimited(generate_frames(progress_bar), temporary_path, file_name)
    except OSError as error:
        raise DataError(f"Cannot write {output}: {error}") from error


def check_output_is_not_input(output: Location, source: Source) -> None:
    """Raise a `SettingsError` if writing `output` would overwrite a local or remote file of `source`."""
    if isinstance(output, str):  # The reader of a downloaded file is named after its URL.
        is_input = any(reader.name == output for reader in source.readers)
    else:
        is_input = any(is_same_file(output, path) for path in source.paths)
    if is_input:
        raise SettingsError(f"`output` {output} is also the input file. Choose another path.")


def check_column_conflicts(output_names: Sequence[str], kept_columns: Collection[str]) -> None:
    """Raise a `SettingsError` if a kept input column has the name of a prediction column."""
    if conflicts := [name for name in output_names if name in kept_columns]:
        raise SettingsError(
            f"Cannot keep a column named {conflicts[0]!r}: a prediction column has that name. "
            "Rename or omit that input column."
        )


def add_unique_prefix(name: str, prefix: str, used_names: Collection[str]) -> str:
    """Return `name` with as many copies of `prefix` as it takes not to be in `used_names`."""
    while name in used_names:
        name = prefix + name
    return name


def run_distributed_scoring(
    distributed: Any, score_chunk: ScoreFunction, job: Callable[[ScoreFunction], None]
) -> None:
    """Run `job` on rank zero, with a score function that scatters each chunk across all ranks.

    Only rank zero reads and writes, so the row order is consistent across ranks.

    Args:
        distributed: The `torch.distributed` module, or None for a single process.
        score_chunk: This rank's score function.
        job: Reads the rows, scores them with its argument, and writes the result.
    """
    if distributed is None:
        return job(score_chunk)
    world_size = distributed.get_world_size()

    def scatter_and_gather(partitions: list[Any] | None = None) -> list[Any]:
        """Scatter rank zero's partitions, score one per rank, and gather the results.

        A partition of None is the sentinel that ends the loop on the other ranks.
        """
        received: list[Any] = [None]
        distributed.scatter_object_list(received, partitions)
        if received[0] is None:
            return []
        result: np.ndarray | Exception
        try:
            result = score_chunk(received[0])
        except Exception as error:  # Every rank must reach the gather.
            result = error
        results = partitions and [None] * world_size
        distributed.gather_object(result, results)
        return results or [result]

    def score_on_all_ranks(chunk: Chunk) -> np.ndarray:
        row_ranks = np.arange(len(chunk.frame)) * world_size // len(chunk.frame)
        results = scatter_and_gather([chunk.filter(row_ranks == rank) for rank in range(world_size)])
        if errors := [result for result in results if isinstance(result, Exception)]:
            raise errors[0]
        return np.concatenate(results)

    if distributed.get_rank():
        while scatter_and_gather():
            pass
        return
    try:
        job(score_on_all_ranks)
    finally:
        scatter_and_gather([None] * world_size)


def escape_formulas(column: pl.Series) -> pl.Series:
    """Prefix an apostrophe to values that a spreadsheet would evaluate. Numbers and ids are unchanged."""
    if column.dtype.is_numeric():
        return column
    text = _cast_to_string(column).alias("text")  # Polars would treat a name such as `^a.*$` as a regex.
    is_formula = text.str.contains(_FORMULA_PREFIX) & ~text.str.contains(_SAFE_VALUE)
    is_formula |= text.str.contains(_CELL_REFERENCE)
    return ("'" + text).zip_with(is_formula.fill_null(False), text).alias(column.name)


def _cast_to_string(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested():
        values = [
            value if value is None else json.dumps(value, ensure_ascii=False, default=str)
            for value in column.to_list()
        ]
    elif column.dtype in (pl.Binary, pl.Duration):
        values = [value if value is None else str(value) for value in column]
    else:
        return column.cast(pl.String)
    return pl.Series(column.name, values, pl.String)


def _write_delimited(frames: Iterable[pl.DataFrame], path: Path, file_name: str) -> None:
    """Write CSV or TSV, optionally gzipped, according to the suffix of `file_name`."""
    separator = "\t" if file_name.removesuffix(".gz").endswith(".tsv") else ","
    with gzip.open(path, "wb") if file_name.endswith(".gz") else path.open("wb") as stream:
        for index, frame in enumerate(frames):
            # The header is written as a data row, so that column names are escaped too.
            header = [pl.DataFrame([frame.columns], orient="row")] if index == 0 else []
            for rows in [*header, frame]:
                escaped_rows = pl.DataFrame(list(map(escape_formulas, rows)))
                stream.write(escaped_rows.write_csv(include_header=False, separator=separator).encode())


def _write_parquet(frames: Iterable[pl.DataFrame], path: Path) -> None:
    """Write Parquet. A column's dtype can differ between frames, so they are spilled to disk first."""
    import pyarrow.parquet as pq

    dtypes_by_column: dict[str, set[pl.DataType]] = defaultdict(set)

    def cast_to_common_dtype(column: pl.Series) -> pl.Series:
        dtype, *other_dtypes = dtypes_by_column[column.name] or [frame.schema[column.name]]
        if other_dtypes:
            return _cast_to_string(column)  # The only dtype that represents all of them exactly.
        return column if column.dtype == dtype else pl.Series(column.name, [None] * len(column), dtype)

    with StagingDirectory(path.parent) as spill_directory:
        spill_paths: list[Path] = []
        for frame in frames:
            spill_paths.append(spill_directory / f"{len(spill_paths)}.arrow")
            frame.write_ipc(spill_paths[-1])
            for column in frame:
                if column.null_count() < len(column):
                    dtypes_by_column[column.name].add(column.dtype)
        tables = (
            pl.DataFrame(list(map(cast_to_common_dtype, pl.read_ipc(spill_path.read_bytes())))).to_arrow()
            for spill_path in spill_paths
        )
        with pq.ParquetWriter(path, (first_table := next(tables)).schema) as writer:
            for table in chain([first_table], tables):
                writer.write_table(table)
