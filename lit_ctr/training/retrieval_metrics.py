"""Recall, hit rate and NDCG at k, over an entire catalog."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lit_ctr.data.retrieval.query_loader import NO_ITEM

METRIC_NAMES = ("recall", "hit_rate", "ndcg")
ITEMS_PER_BLOCK = 2**15
"""The number of items that are scored at once, which bounds the memory of a search."""


def format_metric_name(split: str, metric: str, cutoff: int) -> str:
    """Return a logged name, such as `val_ndcg_at_10`. MLflow does not allow the usual `@`."""
    return f"{split}_{metric}_at_{cutoff}"


def find_top_items(queries: Tensor, item_vectors: Tensor, excluded: Tensor, count: int) -> Tensor:
    """Search the catalog exhaustively.

    Args:
        queries: Shape (queries, dim).
        item_vectors: Shape (items, dim).
        excluded: Shape (2, pairs): the index of a query, and of an item that it must not return.
        count: The number of items per query.

    Returns:
        Item indices of shape (queries, count), best first, and padded with `NO_ITEM`.
    """
    best_scores = queries.new_full((len(queries), count), -math.inf)
    best_items = torch.full_like(best_scores, NO_ITEM, dtype=torch.long)
    for start in range(0, len(item_vectors), ITEMS_PER_BLOCK):
        scores = queries @ item_vectors[start : start + ITEMS_PER_BLOCK].T
        rows, items = excluded[:, (excluded[1] >= start) & (excluded[1] < start + ITEMS_PER_BLOCK)]
        scores[rows, items - start] = -math.inf
        scores, items = scores.topk(min(count, scores.shape[1]), sorted=False)
        best_scores, order = torch.cat([best_scores, scores], dim=1).topk(count)
        best_items = torch.cat([best_items, start + items], dim=1).gather(1, order)
    return best_items.where(best_scores > -math.inf, NO_ITEM)


def sum_metrics(top_items: Tensor, targets: Tensor, target_counts: Tensor, cutoffs: Sequence[int]) -> Tensor:
    """Sum each metric over the queries.

    Recall is the fraction of a query's targets in its top k, and a hit is a recall above 0. NDCG divides the
    discounted gain by that of min(k, targets) hits at the top.

    Args:
        top_items: Shape (queries, max(cutoffs)), best first.
        targets: Shape (2, pairs): the index of a query, and of one of its targets.
        target_counts: Shape (queries,). It may include targets that are not in the catalog.
        cutoffs: The values of k.

    Returns:
        Shape (cutoffs, `METRIC_NAMES`).
    """
    rows, items = targets
    hits = torch.zeros_like(top_items, dtype=torch.float32)
    hits.index_add_(0, rows, (top_items[rows] == items[:, None]).float())
    discounts = 1 / torch.arange(2, hits.shape[1] + 2, device=hits.device).log2()
    counts, sums = target_counts.clamp(min=1), []
    for cutoff in cutoffs:
        hit_counts, ideal_gains = hits[:, :cutoff].sum(1), discounts.cumsum(0)[counts.clamp(max=cutoff) - 1]
        gains = (hits[:, :cutoff] * discounts[:cutoff]).sum(1)
        sums.append(torch.stack([hit_counts / counts, hit_counts.clamp(max=1), gains / ideal_gains]).sum(1))
    return torch.stack(sums)


class RetrievalEvaluation:
    """Accumulates the metrics of one validation or test epoch, for the model and for popularity.

    Args:
        item_vectors: The catalog, of shape (items, dim).
        cutoffs: The values of k.
    """

    def __init__(self, item_vectors: Tensor, cutoffs: Sequence[int]) -> None:
        self.item_vectors, self.cutoffs = item_vectors, cutoffs
        self.totals = torch.zeros(1 + 2 * len(cutoffs) * len(METRIC_NAMES), device=item_vectors.device)
        """The number of queries, then the results of `sum_metrics` for the model and for popularity."""

    def add_batch(self, queries: Tensor, batch: dict[str, Tensor]) -> None:
        """Add a batch of a `QueryLoader`, whose query vectors have shape (queries, dim)."""
        top_items = find_top_items(queries, self.item_vectors, batch["excluded"], max(self.cutoffs))
        sums = [
            sum_metrics(items, batch["targets"], batch["target_counts"], self.cutoffs).flatten()
            for items in (top_items, batch["popular_items"])
        ]
        self.totals += torch.cat([batch["target_counts"].count_nonzero()[None], *sums])

    def compute_means(self, split: str) -> dict[str, float]:
        """Return the metrics by logged name, such as `val_ndcg_at_10` and `val_popularity_ndcg_at_10`."""
        names = [
            format_metric_name(prefix, metric, cutoff)
            for prefix in (split, f"{split}_popularity")
            for cutoff in self.cutoffs
            for metric in METRIC_NAMES
        ]
        return dict(zip(names, (self.totals[1:] / self.totals[0]).tolist(), strict=True))
