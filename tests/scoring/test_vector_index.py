"""Exact and approximate search, compared with a sort of all scores."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lit_ctr.scoring import vector_index
from lit_ctr.scoring.vector_index import VectorIndex

NO_INDICES = np.zeros(0, np.intp)
DIM = 15


def sample_vectors(count, seed):
    """Return anisotropic vectors with a nonzero mean and unequal norms."""
    rng = np.random.default_rng(seed)
    vectors = rng.standard_normal((count, DIM)) / np.arange(1, 1 + DIM) ** 0.5 + 0.3
    return (vectors * rng.uniform(0.7, 1.3, (count, 1))).astype(np.float32)


def sample_queries(count):
    return sample_vectors(count, seed=1)[:, ::-1].copy()


def search_by_sorting(vectors, query, top_k, omitted_indices):
    order = np.argsort(-(vectors @ query), stable=True)
    return order[~np.isin(order, list(omitted_indices))][:top_k]


@pytest.fixture(scope="module")
def approximate_index():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vector_index, "MAX_EXACT_ITEMS", 1000)
        index = VectorIndex.from_vectors(sample_vectors(30_000, seed=0)).rebuild(sample_queries)
    assert index.quantized_index
    return index


@pytest.mark.parametrize("seed", range(10))
def test_exact_search_equals_sorting_after_random_updates(seed):
    rng = np.random.default_rng(seed)

    def sample_tied_vectors(count):
        return rng.integers(-2, 3, (count, 3)).astype(np.float32)

    vectors, deleted = sample_tied_vectors(20), set()
    index = VectorIndex.from_vectors(vectors.copy())
    for operation in rng.choice(["upsert", "delete", "rebuild"], 30):
        indices = rng.choice(len(vectors), 3, replace=False)
        if operation == "upsert":
            indices, vectors = np.r_[len(vectors), indices], np.r_[vectors, vectors[:1]]
            vectors[indices] = sample_tied_vectors(4)
            index, deleted = index.upsert(indices, vectors[indices]), deleted - set(indices)
        elif operation == "delete":
            index, deleted = index.delete(indices), deleted | set(indices)
        else:
            index = index.rebuild(sample_queries)
        (query,), top_k, excluded = sample_tied_vectors(1), rng.integers(40), rng.choice(len(vectors), 4)
        result = index.search(query, top_k, excluded)
        assert (
            result.indices.tolist()
            == search_by_sorting(vectors, query, top_k, {*excluded, *deleted}).tolist()
        )
        np.testing.assert_array_equal(result.scores, vectors[result.indices] @ query)
        np.testing.assert_array_equal(index.take_vectors(np.arange(len(index))), vectors)


@pytest.mark.slow
@pytest.mark.parametrize(("top_k", "excluded_count"), [(10, 0), (100, 0), (250, 0), (100, 80), (10, 5000)])
def test_approximate_search_recalls_95_percent_without_the_best_items(
    approximate_index, top_k, excluded_count
):
    vectors, recalls = approximate_index.base_vectors, []
    for query in sample_vectors(40, seed=2)[:, ::-1]:
        excluded, expected = np.split(search_by_sorting(vectors, query, excluded_count + top_k, []), [-top_k])
        result = approximate_index.search(query, top_k, excluded)
        assert len(set(result.indices) - set(excluded)) == top_k
        np.testing.assert_allclose(result.scores, vectors[result.indices] @ query, rtol=1e-5)
        recalls.append(np.isin(expected, result.indices).mean())
    assert np.mean(recalls) >= 0.95


@pytest.mark.slow
def test_approximate_search_sees_added_updated_and_deleted_items(approximate_index):
    (query,) = sample_queries(1)
    first, second, third = approximate_index.search(query, 3, NO_INDICES).indices
    new_index = len(approximate_index)
    updated = approximate_index.upsert(np.array([first, new_index]), np.stack([-query, 100 * query]))
    assert updated.delete(np.array([second])).search(query, 2, NO_INDICES).indices.tolist() == [
        new_index,
        third,
    ]
    assert approximate_index.search(query, 1, NO_INDICES).indices.tolist() == [first]


@pytest.mark.slow
def test_concurrent_approximate_searches_equal_sequential_ones(approximate_index):
    def search_indices(seed):
        return approximate_index.search(sample_vectors(1, seed)[0], 50 + seed, NO_INDICES).indices.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(search_indices, range(200))) == list(map(search_indices, range(200)))
