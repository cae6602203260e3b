"""Tests that bound the growth of peak memory with the row count, for a fixed vocabulary.

The datasets and the read block size are both scaled down. `tracemalloc` measures NumPy arrays and Python
objects; `python -m benchmarks --only scale` measures the entire process.
"""

import tracemalloc

import polars as pl
import pytest

from lit_ctr import CTRDataModule, DeepFM
from lit_ctr.sources import file

COLUMNS = [f"c{i}" for i in range(8)]
ROW_COUNT = 300_000


@pytest.fixture(scope="module")
def csv_paths(tmp_path_factory):
    paths = []
    for row_count in (ROW_COUNT, 4 * ROW_COUNT):
        row_index = pl.int_range(row_count)
        frame = pl.select(
            click=row_index // 3 % 2, **{name: row_index % (47 + i) for i, name in enumerate(COLUMNS)}
        )
        paths.append(tmp_path_factory.mktemp("events") / "events.csv")
        frame.write_csv(paths[-1])
    return paths


@pytest.fixture(autouse=True)
def small_block_size(monkeypatch):
    monkeypatch.setattr(file, "BLOCK_CHARACTERS", 2**20)


def measure_peak_memory(function, path):
    tracemalloc.start()
    try:
        function(path)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_prepare_memory_is_independent_of_row_count(csv_paths):
    def load_first_val_batch(path):
        next(iter(CTRDataModule(path, categorical=COLUMNS, click_stats=False).val_dataloader()))

    small_peak, large_peak = (measure_peak_memory(load_first_val_batch, path) for path in csv_paths)
    # The indices would take 32 bytes per row in memory. Thread timing varies the peak by up to 4.
    assert large_peak - small_peak < 6 * 3 * ROW_COUNT


@pytest.mark.slow
def test_target_encoding_uses_under_32_bytes_per_row(csv_paths):
    small_peak, large_peak = (
        measure_peak_memory(lambda path: CTRDataModule(path, categorical=COLUMNS).prepare(), path)
        for path in csv_paths
    )
    assert large_peak - small_peak < 32 * 3 * ROW_COUNT


@pytest.mark.slow
def test_predict_file_memory_is_independent_of_row_count(csv_paths):
    model = DeepFM(embedding_dim=2, hidden_units=[2])
    rows = pl.DataFrame({name: range(60) for name in COLUMNS}).with_columns(click=pl.first() % 2)
    model.build(CTRDataModule(rows, categorical=COLUMNS).prepare())
    small_peak, large_peak = (
        measure_peak_memory(lambda path: model.predict_file(path, "scores.csv"), path) for path in csv_paths
    )
    assert large_peak < 1.25 * small_peak
    assert pl.scan_csv("scores.csv").select(pl.len()).collect().item() == 4 * ROW_COUNT
