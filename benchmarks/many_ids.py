"""Measure the time and peak memory of each stage from CSV to predictions, with a given number of user ids.

python -m benchmarks.many_ids 30000000
"""

import argparse
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.worker import read_anonymous_memory_bytes

BLOCK_ROWS = 1_000_000
VALIDATION_ROWS = 20_000
SCORED_ROWS = 100_000


def generate_rows(user_ids: np.ndarray) -> pl.DataFrame:
    """Generate one impression for each of `user_ids`. Its click probability depends on `item` and `page`."""
    rng, row_count = np.random.default_rng(user_ids[0]), len(user_ids)
    item, page = rng.integers(1_000, size=row_count), rng.integers(4, size=row_count)
    click = rng.random(row_count) < 0.05 + 0.3 * item / 1_000 + 0.05 * page
    # Multiplying by an odd number permutes the 32-bit integers.
    user = "user_" + pl.Series(user_ids.astype(np.uint32) * np.uint32(2_654_435_761)).cast(pl.String)
    return pl.DataFrame({"user": user, "item": item, "page": page, "click": click.astype(np.int8)})


def write_dataset(id_count: int, directory: Path) -> None:
    """Write `train.csv` with one row for each of `id_count` users, to `directory`.

    `valid.csv` and `score.csv` have `VALIDATION_ROWS` and `SCORED_ROWS` rows, sampled from the same users.
    """
    with (directory / "train.csv").open("wb") as file:
        for start in range(0, id_count, BLOCK_ROWS):
            user_ids = np.arange(start, min(start + BLOCK_ROWS, id_count))
            generate_rows(user_ids).write_csv(file, include_header=start == 0)
    for file_name, row_count in ("valid.csv", VALIDATION_ROWS), ("score.csv", SCORED_ROWS):
        user_ids = np.random.default_rng(row_count).integers(id_count, size=row_count)
        generate_rows(user_ids).write_csv(directory / file_name)


@contextmanager
def measure_stage(stage_name: str) -> Iterator[None]:
    """Print the wall time, CPU time and peak anonymous memory of the `with` block."""
    stop_event, pid = threading.Event(), os.getpid()

    def poll_peak_memory() -> int:
        peak_bytes = read_anonymous_memory_bytes(pid)
        while not stop_event.wait(0.02):
            peak_bytes = max(peak_bytes, read_anonymous_memory_bytes(pid))
        return peak_bytes

    with ThreadPoolExecutor(1) as pool:
        peak_future = pool.submit(poll_peak_memory)
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        try:
            yield
        finally:
            stop_event.set()
    wall_seconds, cpu_seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
    memory = (
        f"peak {peak_future.result() / 1e9:.2f} GB, final {read_anonymous_memory_bytes(pid) / 1e9:.2f} GB"
    )
    print(f"{stage_name}: {wall_seconds:.1f} s ({cpu_seconds:.1f} s of CPU), {memory}", flush=True)


def measure_training(directory: Path) -> None:
    with measure_stage("import"):
        import lightning as L

        from lit_ctr import GDCN, CTRDataModule

    train_path, val_path, cache_dir = (directory / name for name in ("train.csv", "valid.csv", "cache"))
    data = CTRDataModule(
        train=train_path, val=val_path, categorical=["user"], min_count=1, cache_dir=cache_dir
    )
    model = GDCN()
    with measure_stage("prepare"):
        data.prepare()
    with measure_stage("fit, one epoch"):
        L.Trainer(max_epochs=1, default_root_dir=directory, enable_progress_bar=False).fit(model, data)
    with measure_stage("save"):
        model.save_pretrained(directory / "model")
    weight_count = sum(tensor.numel() for tensor in model.state_dict().values())
    saved_bytes = sum(path.stat().st_size for path in (directory / "model").rglob("*"))
    print(f"{weight_count:,} weights, {saved_bytes / 1e9:.2f} GB saved")


def measure_inference(directory: Path, id_count: int) -> None:
    from lit_ctr import GDCN

    with measure_stage("load"):
        model = GDCN.from_pretrained(directory / "model")
    rows = pl.read_csv(directory / "score.csv")
    with measure_stage("score the first row"):
        model.predict(rows.head(1))
    with measure_stage(f"score {len(rows):,} rows"):
        scores = model.predict(rows)
    assert np.isfinite(scores).all()
    assert model.encoder.describe().row(0, named=True)["embedded"] == id_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", type=int, help="the number of distinct ids, each with a separate embedding")
    parser.add_argument("--work", help="the directory for temporary files")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=options.work) as directory,
        ProcessPoolExecutor(1, max_tasks_per_child=1) as pool,  # Each measurement runs in a new process.
    ):
        write_dataset(options.ids, Path(directory))
        pool.submit(measure_training, Path(directory)).result()
        pool.submit(measure_inference, Path(directory), options.ids).result()


if __name__ == "__main__":
    main()
