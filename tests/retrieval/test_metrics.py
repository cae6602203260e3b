import math

import pytest
import torch

from lit_ctr.training import retrieval_metrics
from lit_ctr.training.retrieval_metrics import find_top_items, sum_metrics


def test_metrics_match_their_definitions():
    top_items = torch.tensor([[4, 7, 9], [1, 2, 3], [5, -1, -1]])
    targets = torch.tensor([[0, 0, 0, 1, 2], [7, 9, 8, 6, 5]])
    sums = sum_metrics(top_items, targets, torch.tensor([4, 1, 1]), cutoffs=[1, 3])
    first_ndcg = (1 / math.log2(3) + 1 / 2) / (1 + 1 / math.log2(3) + 1 / 2)
    assert sums.flatten().tolist() == pytest.approx([1, 1, 1, 2 / 4 + 1, 2, first_ndcg + 1])


@pytest.mark.parametrize("count", [5, 60])
def test_blockwise_search_equals_a_sort(count, monkeypatch):
    monkeypatch.setattr(retrieval_metrics, "ITEMS_PER_BLOCK", 16)
    queries, items, is_excluded = torch.randn(6, 4), torch.randn(50, 4), torch.rand(6, 50) < 0.3
    top_items = find_top_items(queries, items, is_excluded.nonzero().T, count)
    for row, order in enumerate((queries @ items.T).argsort(descending=True).tolist()):
        expected = [item for item in order if not is_excluded[row, item]]
        assert top_items[row].tolist() == [*expected, *[-1] * count][:count]
