import numpy as np
import pytest
import torch
from torch.nn import functional as F

from lit_ctr import SASRec, SettingsError, list_models
from lit_ctr.data.retrieval.training_loader import NegativeSampler
from lit_ctr.nn.sampled_softmax import compute_sampled_softmax_loss
from lit_ctr.training.registry import get_model_class


@pytest.mark.parametrize("name", list_models("retrieval"))
def test_packed_step_equals_a_request_with_its_history(name):
    network = get_model_class(name)(embedding_dim=8).build_network(8).eval()
    tokens, segments = torch.randn(1, 9, 8), torch.tensor([[0, 0, 0, 1, 2, 2, 2, 2, 2]])
    packed = network(tokens, segments, False)
    for step, start in enumerate([0, 0, 0, 3, 4, 4, 4, 4, 4]):
        history = tokens[:, start : step + 1]
        alone = network(history, torch.zeros(history.shape[:2], dtype=torch.long), True)
        torch.testing.assert_close(packed[:, step], alone[:, 0])


def test_loss_over_all_items_is_the_cross_entropy(monkeypatch):
    monkeypatch.setattr("lit_ctr.nn.sampled_softmax._LOGITS_PER_BLOCK", 36)
    inputs = queries, items = torch.randn(7, 4, requires_grad=True), torch.randn(12, 4, requires_grad=True)
    targets = torch.randint(12, (7,))
    is_excluded = F.one_hot(targets, 12).bool()
    loss = compute_sampled_softmax_loss(queries, items[targets], items, torch.zeros(12), is_excluded)
    expected = F.cross_entropy(queries @ items.T, targets)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        torch.autograd.grad(3 * loss, inputs), torch.autograd.grad(3 * expected, inputs)
    )


def test_correction_makes_a_popularity_sample_estimate_the_full_loss():
    counts = 10**6 // np.arange(1, 301) ** 2
    items = torch.tensor(np.log(counts) / 4, dtype=torch.float32)[:, None]
    query, sampler, rng = torch.ones(1, 1), NegativeSampler(counts, 40), np.random.default_rng(0)
    losses = []
    for _ in range(50):
        negatives, log_probabilities = map(torch.from_numpy, sampler.sample_items(rng))
        is_excluded = negatives[None] == 0
        losses.append(
            compute_sampled_softmax_loss(query, items[:1], items[negatives], log_probabilities, is_excluded)
        )
    assert np.mean(losses) == pytest.approx(F.cross_entropy(items.T, torch.tensor([0])).item(), abs=0.02)


def test_gradient_is_finite_if_every_negative_is_excluded():
    queries = torch.randn(2, 4, requires_grad=True)
    is_excluded = torch.ones(2, 3, dtype=torch.bool)
    compute_sampled_softmax_loss(
        queries, torch.randn(2, 4), torch.randn(3, 4), torch.zeros(3), is_excluded
    ).backward()
    assert queries.grad.isfinite().all()


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"heads": 5}, {"id_dropout": 1}, {"embedding_dim": {"item": 4}}, {"lr": -1}],
)
def test_invalid_options_are_named(options):
    with pytest.raises(SettingsError, match=next(iter(options))):
        SASRec(**options)
