import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_ctr.data import loader
from lit_ctr.data.loader import EncodedRows, compute_batch_bounds, shuffle_indices
from lit_ctr.data.records import MemmapTable, _RecordFile
from lit_ctr.data.sampling import create_sample_mask


def make_virtual_dataset(row_count, bytes_per_row):
    """Return a dataset of `row_count` broadcast rows, which allocate no memory."""
    array = np.broadcast_to(np.zeros(1, [("codes", np.uint8, bytes_per_row)]), row_count)
    return EncodedRows(MemmapTable((_RecordFile(array),)), encoder=None)


@given(st.integers(2, 300), st.integers(2, 40), st.integers(1, 8))
def test_batch_bounds_cover_all_rows_without_single_row_batches(row_count, batch_size, world_size):
    sizes = np.diff(compute_batch_bounds(row_count, batch_size * world_size, world_size))
    assert sizes.sum() == row_count
    assert sizes.min() >= min(row_count, max(2, world_size))
    assert sizes.max() <= max(batch_size * world_size, 3)


@given(st.integers(1, 3000), st.integers(1, 700), st.integers(1, 5), st.integers(0, 20))
def test_shuffle_yields_each_row_once_and_resumes_at_any_batch(
    monkeypatch, row_count, batch_size, blocks_per_window, start
):
    monkeypatch.setattr(loader, "SHUFFLE_BLOCKS_PER_WINDOW", blocks_per_window)
    dataset, bounds = make_virtual_dataset(row_count, 100), compute_batch_bounds(row_count, batch_size)
    batches = [batch.tolist() for batch in shuffle_indices(dataset, bounds, (0, 0))]
    assert sorted(np.concatenate(batches)) == list(range(row_count))
    start %= len(bounds)
    assert [batch.tolist() for batch in shuffle_indices(dataset, bounds[start:], (0, 0))] == batches[start:]


@pytest.mark.slow
def test_every_batch_samples_across_a_large_sorted_dataset_with_bounded_memory():
    row_count = 2**23 + 5  # eight windows and a few rows
    tracemalloc.start()
    batches = shuffle_indices(
        make_virtual_dataset(row_count, 160), compute_batch_bounds(row_count, 4096), (0, 0)
    )
    from_first_quarter = np.array([(batch < row_count // 4).mean() for batch in batches])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.abs(from_first_quarter - 0.25).max() < 0.05
    assert peak < 4 * row_count


@given(st.integers(1, 2000), st.floats(0.001, 1), st.integers(0, 2**63 - 1), st.integers(0, 2000))
def test_sample_mask_has_exact_fraction_for_any_chunk_boundary(row_count, fraction, seed, offset):
    mask = create_sample_mask(0, row_count, fraction, seed)
    assert abs(mask.sum() - row_count * fraction) < 1.01
    assert (create_sample_mask(offset, max(row_count - offset, 0), fraction, seed) == mask[offset:]).all()


def test_sample_mask_is_not_periodic():
    assert np.bincount(np.flatnonzero(create_sample_mask(0, 10_000, 0.1, 0)) % 10).min() > 60
