"""Evaluation batches of a retriever: one query for each user, with the items that it should retrieve."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_ctr.data.retrieval.pipeline import EvaluationEvents
from lit_ctr.errors import DataError
from lit_ctr.feature_store.retrieval.catalog import UNKNOWN_ITEM
from lit_ctr.scoring.tower_inputs import (
    START_TOKEN,
    UNKNOWN_GAP,
    Arrays,
    History,
    build_history,
    encode_items,
)

MAX_BATCH_QUERIES = 256
MAX_BATCH_STEP_PAIRS = 2**20
"""Limits a batch's queries times their squared length, which is the size of the attention scores."""
NO_ITEM = -1


class Query(NamedTuple):
    """One user's request, as of their first event of the split. Items are indices into the catalog."""

    history: History
    context: int
    excluded: np.ndarray
    targets: np.ndarray
    target_count: int
    """It includes the targets that are not in the catalog, which count as misses."""


def build_queries(evaluation: EvaluationEvents, exclude_seen: bool) -> list[Query]:
    """Return a query for each user who has a target. With `exclude_seen`, a seen item is not one."""
    view, events = evaluation.encoder.require_retrieval_view(), evaluation.targets.events
    queries = []
    for start, stop in pairwise([*events.find_user_starts(), len(events)]):
        earlier, request_time = evaluation.histories.select_user(events.users[start]), events.times[start]
        earlier = earlier.select(~(earlier.times > request_time))
        seen = earlier.items if exclude_seen else earlier.items[:0]
        if targets := set(events.items[start:stop].tolist()).difference(seen.tolist()):
            excluded, known_targets = (
                view.catalog.find_indices(keys) for keys in (seen, np.fromiter(targets, np.uint64))
            )
            history, context = build_history(view, earlier, request_time), evaluation.targets.contexts[start]
            queries.append(
                Query(
                    history,
                    context,
                    excluded[excluded != UNKNOWN_ITEM],
                    known_targets[known_targets != UNKNOWN_ITEM],
                    len(targets),
                )
            )
    if not queries:
        raise DataError(
            "Every evaluation event repeats an item of its user's history, and `exclude_seen=True` excludes "
            "those. Evaluate on later events, or pass `exclude_seen=False`."
        )
    return queries


@dataclass(eq=False)
class QueryLoader:
    """Iterates over the queries of a split, in batches of similar length. Each rank gets a part of each.

    A batch has:

    - `items`, `gaps` and `segments` (queries, length), padded on the left, and `ids` and `dense`.
    - `excluded` and `targets` (2, pairs): a query's index and an item's. `target_counts` (queries,) is 0 for
      a query that only pads a rank's batch.
    - `popular_items` (queries, max(`top_k`)): the most frequent training items that are not excluded.

    Args:
        evaluation: The events.
        top_k: The cutoffs of the metrics.
        exclude_seen: Whether a query excludes the items of its history.
        rank: The global rank of this process.
        world_size: The number of ranks.
    """

    evaluation: EvaluationEvents
    top_k: Sequence[int]
    exclude_seen: bool
    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        self._catalog = self.evaluation.encoder.require_retrieval_view().catalog
        self._items_by_popularity = np.argsort(-self._catalog.counts, stable=True)
        queries = sorted(
            build_queries(self.evaluation, self.exclude_seen), key=lambda it: -len(it.history.items)
        )
        batches, start = [], 0
        while start < len(queries):
            size = min(
                math.ceil(MAX_BATCH_STEP_PAIRS / len(queries[start].history.items) ** 2), MAX_BATCH_QUERIES
            )
            batches.append(queries[start : (start := start + size * self.world_size)])
        # With `limit_val_batches`, the first batches must not be those of the longest histories.
        self._batches = [batches[index] for index in np.random.default_rng(0).permutation(len(batches))]

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        for queries in self._batches:
            padding = queries[0]._replace(targets=queries[0].targets[:0], target_count=0)
            arrays = self._build_batch(queries[self.rank :: self.world_size] or [padding])
            yield {name: torch.from_numpy(array) for name, array in arrays.items()}

    @cached_property
    def item_inputs(self) -> Arrays:
        """The item tower's inputs for the catalog."""
        return encode_items(self.evaluation.encoder, self._catalog.ids)

    def _build_batch(self, queries: Sequence[Query]) -> Arrays:
        shape, max_k = (len(queries), len(queries[0].history.items)), max(self.top_k)
        items, gaps = np.full(shape, START_TOKEN), np.full(shape, UNKNOWN_GAP, np.float32)
        segments, popular_items = np.zeros(shape, np.int64), np.full((len(queries), max_k), NO_ITEM)
        for row, query in enumerate(queries):
            steps = slice(-len(query.history.items), None)
            items[row, steps], gaps[row, steps], segments[row, steps] = *query.history, 1
            popular = self._items_by_popularity[: max_k + len(query.excluded)]
            popular = popular[~np.isin(popular, query.excluded)][:max_k]
            popular_items[row, : len(popular)] = popular
        contexts = [query.context for query in queries]
        return {
            "items": items,
            "gaps": gaps,
            "segments": segments,
            **{name: array[contexts] for name, array in self.evaluation.targets.context_inputs.items()},
            "excluded": _pair_with_rows([query.excluded for query in queries]),
            "targets": _pair_with_rows([query.targets for query in queries]),
            "target_counts": np.array([query.target_count for query in queries]),
            "popular_items": popular_items,
        }


def _pair_with_rows(items_by_row: Sequence[np.ndarray]) -> np.ndarray:
    rows = np.arange(len(items_by_row)).repeat(list(map(len, items_by_row)))
    return np.stack([rows, np.concatenate(items_by_row)])
