"""Measure exact and approximate search: `OMP_NUM_THREADS=1 python -m benchmarks.search`.

The items are drawn from a mixture of Gaussians that is fitted to the item vectors of a trained retriever. The
queries are that retriever's, for histories that follow its own recommendations. As for a model without stored
histories, the index is calibrated on other queries: those of a few random items.
"""

import argparse
import time
from dataclasses import replace
from functools import partial

import faiss
import numpy as np

from benchmarks.timing import measure_median_latency
from lit_ctr import from_pretrained
from lit_ctr.scoring.catalog_index import CatalogIndex
from lit_ctr.scoring.quantized_index import SAMPLE_QUERY_COUNT, QuantizedIndex
from lit_ctr.scoring.recommender import Recommender
from lit_ctr.scoring.vector_index import VectorIndex

COMPONENT_COUNT = 32
QUERY_COUNT = 100
TOP_K = 100
EXCLUDED_COUNT = 50
UPDATED_FRACTION = 0.01
NO_INDICES = np.zeros(0, np.intp)


def sample_items(trained_vectors: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` unit vectors, with the mean and covariance of a random cluster of `trained_vectors`."""
    kmeans = faiss.Kmeans(trained_vectors.shape[1], COMPONENT_COUNT)
    kmeans.train(trained_vectors)
    clusters = kmeans.assign(trained_vectors)[1]
    sampled_clusters = rng.choice(clusters, count)
    vectors = rng.standard_normal((count, trained_vectors.shape[1]), np.float32)
    for cluster in np.unique(clusters):
        members, is_sampled = trained_vectors[clusters == cluster], sampled_clusters == cluster
        _, scales, axes = np.linalg.svd(members - members.mean(axis=0), full_matrices=False)
        factor = scales[:, None] * axes / len(members) ** 0.5
        vectors[is_sampled] = members.mean(axis=0) + vectors[is_sampled, : len(factor)] @ factor
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def sample_queries(
    recommender: Recommender, count: int, step_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the queries of a few items by popularity, followed by `step_count` of their recommendations."""
    catalog, queries = recommender.encoder.require_retrieval_view().catalog, []
    for _ in range(count):
        indices = rng.choice(len(catalog), rng.integers(1, 6), p=catalog.counts / catalog.counts.sum())
        history = catalog.ids.gather(indices).to_list()
        for _ in range(step_count):
            history.append(rng.choice(recommender.recommend({"history": history}, 50).to_series()))
        queries.append(recommender.compute_query({"history": history}))
    return np.stack(queries)


def compare_indices(
    exact: VectorIndex, approximate: VectorIndex, queries: np.ndarray, excluded_count: int
) -> str:
    """Return the measurements in Markdown. Each query excludes its best `excluded_count` items."""
    requests, recalls = [], []
    for query in queries:
        excluded, expected = np.split(
            exact.search(query, excluded_count + TOP_K, NO_INDICES).indices, [-TOP_K]
        )
        requests.append((query, TOP_K, excluded))
        recalls.append(np.isin(expected, approximate.search(*requests[-1]).indices).mean())

    def run_search(index: VectorIndex, request: tuple) -> None:
        index.search(*request)

    exact_time, approximate_time = (
        measure_median_latency(partial(run_search, index), requests) for index in (exact, approximate)
    )
    return (
        f"{exact_time * 1e3:.2f} | {approximate_time * 1e3:.2f} | {approximate_time / exact_time:.3f} | "
        f"{np.mean(recalls):.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pretrained", default="sasrec-goodbooks")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 30_000, 100_000, 1_000_000])
    options, rng = parser.parse_args(), np.random.default_rng(0)
    recommender = from_pretrained(options.pretrained).recommender()
    trained_vectors = CatalogIndex.from_encoder(
        recommender.encoder, recommender.item_tower
    ).vectors.base_vectors
    calibration_queries = sample_queries(recommender, SAMPLE_QUERY_COUNT, 0, rng)
    queries = sample_queries(recommender, QUERY_COUNT, 10, rng)
    print(
        f"| Items | Build, CPU s | Exact, ms | Approximate, ms | Ratio | Recall at {TOP_K} |",
        "|---" * 6 + "|",
        sep="\n",
    )
    for size in options.sizes:
        exact, start_time = (
            VectorIndex.from_vectors(sample_items(trained_vectors, size, rng)),
            time.process_time(),
        )
        approximate = replace(
            exact, quantized_index=QuantizedIndex.build(exact.base_vectors, calibration_queries)
        )
        build_time = time.process_time() - start_time
        print(
            f"| {size:,} | {build_time:.1f} | {compare_indices(exact, approximate, queries, 0)} |", flush=True
        )
    measurements = compare_indices(exact, approximate, queries, EXCLUDED_COUNT)
    print(f"| Without the best {EXCLUDED_COUNT} | | {measurements} |")
    updated, deleted = rng.choice(size, (2, int(UPDATED_FRACTION * size)), replace=False)
    vectors = sample_items(trained_vectors, len(updated), rng)
    exact, approximate = (index.upsert(updated, vectors).delete(deleted) for index in (exact, approximate))
    measurements = compare_indices(exact, approximate, queries, 0)
    print(f"| {UPDATED_FRACTION:.0%} updated, and as many deleted | | {measurements} |")


if __name__ == "__main__":
    main()
