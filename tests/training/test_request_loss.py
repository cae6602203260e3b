"""Tests of batching by request, and of the listwise loss within each request."""

import math

import pytest
import torch

from lit_ctr import CTRDataModule
from lit_ctr.data import synthetic_clicks
from lit_ctr.data.loader import TrainingLoader
from lit_ctr.training.losses import compute_request_loss

PROBABILITY = torch.tensor([0.1, 0.3, 0.2, 0.6])
REQUEST = torch.tensor([0, 0, 0, 1])


def test_request_loss_compares_rows_within_request_only():
    loss = compute_request_loss(PROBABILITY.logit(), torch.tensor([0.0, 1, 0, 1]), None, REQUEST)
    assert loss.item() == pytest.approx(-math.log(0.3 / 0.2) / 4)


def test_true_probabilities_minimize_request_loss_with_any_weights():
    logits = PROBABILITY.logit().requires_grad_()
    compute_request_loss(logits, PROBABILITY, torch.tensor([1.0, 5, 2, 3]), REQUEST).backward()
    assert logits.grad.abs().max() < 1e-6


def test_requests_are_not_split_across_batches_or_ranks():
    frame = synthetic_clicks(600, days=range(2)).frame.sample(fraction=1, shuffle=True, seed=0)
    data = CTRDataModule(train=frame, time="time", group="request_id", ignore="request_id", val_fraction=0)
    dataset = data.train_dataloader().dataset
    loaders = [TrainingLoader(dataset, 50, rank=rank, world_size=3) for rank in range(3)]
    batches = [batch for loader in loaders for batch in loader]
    assert sum(len(batch["label"]) for batch in batches) == 600
    for batch in batches:
        assert batch["request"].bincount().unique().tolist() == [5]
        assert batch["group"].view(-1, 5).diff().abs().max() == 0
    uneven_batch_sizes = [
        len(next(iter(TrainingLoader(dataset, 47, rank=rank, world_size=2)))["label"]) for rank in range(2)
    ]
    assert uneven_batch_sizes == [45, 49]
    assert not torch.equal(next(iter(loaders[0]))["group"], batches[0]["group"])
