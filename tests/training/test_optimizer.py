import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from lit_ctr import GDCN, CTRDataModule
from lit_ctr.training import ema
from lit_ctr.training.optimizer import LazyAdam
from tests.helpers import make_click_frame, train_model


def run_step(optimizer, table, ids, target, sparse=True):
    optimizer.zero_grad()
    (F.embedding(torch.tensor(ids), table, sparse=sparse) - target).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("sparse", [True, False])
def test_lazy_adam_matches_adam_when_every_row_is_updated(sparse):
    weight = torch.randn(4, 3, generator=torch.manual_seed(0), requires_grad=True)
    reference_weight = copy.deepcopy(weight)
    optimizers = LazyAdam([weight], 0.1, 0.3), torch.optim.Adam([reference_weight], 0.1, weight_decay=0.3)
    for target in range(5):
        run_step(optimizers[0], weight, [3, 0, 1, 2, 1], target, sparse)
        run_step(optimizers[1], reference_weight, [3, 0, 1, 2, 1], target, sparse=False)
    torch.testing.assert_close(weight, reference_weight)


@given(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=4), min_size=1, max_size=8))
def test_lazy_adam_matches_sparse_adam_and_ema_is_exact(batches):
    weight = torch.randn(7, 2, generator=torch.manual_seed(0), requires_grad=True)
    reference_weight = copy.deepcopy(weight)
    optimizer, reference = (
        LazyAdam([weight], 0.1, ema_steps=4),
        torch.optim.SparseAdam([reference_weight], 0.1),
    )
    history = []
    for ids in batches:
        run_step(optimizer, weight, ids, 5.0)
        run_step(reference, reference_weight, ids, 5.0)
        history.append(reference_weight.detach().clone())
    ema_weights = 0.75 ** torch.arange(len(history) - 1, -1, -1.0)
    average = ema.read_ema(optimizer, weight)
    torch.testing.assert_close(weight, reference_weight)
    torch.testing.assert_close(
        average, (torch.stack(history) * ema_weights[:, None, None]).sum(0) / ema_weights.sum()
    )
    assert torch.equal(ema.read_ema(optimizer, weight, rows := torch.tensor([[6, 0], [0, 3]])), average[rows])


def test_l2_penalty_includes_idle_steps():
    table = torch.ones(3, 1, requires_grad=True)
    optimizer = LazyAdam([table], lr=0.0, weight_decay=0.5)
    for ids in ([1], [1], [2]):
        run_step(optimizer, table, ids, target=1.0)  # The gradient of the loss is zero.
    assert optimizer.state[table]["exp_avg"][2].item() == pytest.approx(0.1 * 3 * 0.5)


class GradientSpy(GDCN):
    def configure_gradient_clipping(self, *args, **kwargs):
        self.unclipped_gradients = [parameter.grad.to_dense().clone() for parameter in self.parameters()]
        super().configure_gradient_clipping(*args, **kwargs)
        self.clipped_gradients = [parameter.grad.to_dense().clone() for parameter in self.parameters()]


def fit_gradient_spy(batch_size=128, optimizer="rowwise", **trainer_options):
    torch.manual_seed(0)
    data = CTRDataModule(make_click_frame(512), label="click", val_fraction=0, batch_size=batch_size)
    return train_model(GradientSpy(dropout=0.0, optimizer=optimizer), data, max_steps=1, **trainer_options)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_sparse_gradient_clipping_matches_dense(algorithm):
    model = fit_gradient_spy(gradient_clip_val=1e-4, gradient_clip_algorithm=algorithm)
    reference = [torch.zeros_like(gradient) for gradient in model.unclipped_gradients]
    for parameter, gradient in zip(
        reference, fit_gradient_spy(optimizer="dense").unclipped_gradients, strict=True
    ):
        parameter.grad = gradient
    getattr(torch.nn.utils, f"clip_grad_{algorithm}_")(reference, 1e-4)
    assert not torch.equal(model.unclipped_gradients[0], model.clipped_gradients[0])
    torch.testing.assert_close(
        model.clipped_gradients, [parameter.grad for parameter in reference], atol=1e-8, rtol=1e-3
    )


def test_accumulated_row_gradients_equal_one_large_dense_batch():
    accumulated, large_batch = (
        fit_gradient_spy(128, accumulate_grad_batches=4),
        fit_gradient_spy(512, "dense"),
    )
    torch.testing.assert_close(
        accumulated.unclipped_gradients, large_batch.unclipped_gradients, atol=1e-7, rtol=1e-3
    )


@pytest.mark.slow
def test_large_table_ema_lookup_matches_swapped_ema(monkeypatch):
    def fit_seeded_model():
        torch.manual_seed(0)
        return train_model(GDCN(embedding_dim=4), max_epochs=2)

    swapped = fit_seeded_model()
    monkeypatch.setattr(ema, "MAX_SWAPPED_TABLE_SIZE", 0)
    looked_up = fit_seeded_model()
    torch.testing.assert_close(looked_up.state_dict(), swapped.state_dict())
    assert looked_up.record["metrics"] == pytest.approx(swapped.record["metrics"])
