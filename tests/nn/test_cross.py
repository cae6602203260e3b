import math

import pytest
import torch

from lit_ctr.errors import SettingsError
from lit_ctr.nn import CrossStack, GatedCrossStack
from tests.nn import reference

parametrize_stacks = pytest.mark.parametrize("stack_class", [CrossStack, GatedCrossStack])


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@parametrize_stacks
@pytest.mark.parametrize("row_count", [1, 6])
def test_stack_matches_reference(stack_class, row_count):
    stack = reference.randomize_parameters(stack_class(5, layers=3))
    x = torch.randn(row_count, 5, dtype=torch.float64, requires_grad=True)
    expected = torch.stack([reference.compute_cross_layers(stack, row)[0] for row in x])
    reference.assert_same_value_and_gradients(stack(x), expected, [x, *stack.parameters()])


@parametrize_stacks
def test_low_rank_stack_equals_full_rank_stack_of_factor_products(stack_class):
    low_rank = reference.randomize_parameters(stack_class(5, layers=2, rank=2))
    full_rank = stack_class(5, layers=2).double()
    for layer in range(2):
        full_rank.weights[layer].data = low_rank.weights[layer] @ low_rank.reductions[layer].weight
        full_rank.biases[layer].data = low_rank.biases[layer]
    x = torch.randn(4, 5).double()
    torch.testing.assert_close(low_rank(x), full_rank(x))
    torch.testing.assert_close(low_rank.compute_cross_matrices(), full_rank.compute_cross_matrices())
    if low_rank.gated:
        torch.testing.assert_close(low_rank.compute_gates(x), full_rank.compute_gates(x))


def test_gates_match_reference():
    stack, x = reference.randomize_parameters(GatedCrossStack(5, layers=3)), torch.randn(4, 5).double()
    torch.testing.assert_close(
        stack.compute_gates(x), torch.stack([reference.compute_cross_layers(stack, row)[1] for row in x])
    )


@torch.no_grad()
def test_stacks_match_manual_calculation():
    # With c0 = (1, 2): c0 C + b = (7, 10) + (1, -1), and the gate is σ(0, ln 3) = (1/2, 3/4).
    cross_matrix, gate_matrix = torch.tensor([[1.0, 2], [3, 4]]), torch.tensor([[2, math.log(3)], [-1, 0]])
    ungated, gated, x = CrossStack(2, layers=1), GatedCrossStack(2, layers=1), torch.tensor([[1.0, 2]])
    ungated.weights[0].copy_(cross_matrix.T)
    gated.weights[0].copy_(torch.cat([cross_matrix.T, gate_matrix.T]))
    for stack in (ungated, gated):
        stack.biases[0].copy_(torch.tensor([1, -1]))
    assert ungated(x)[0].tolist() == pytest.approx([9, 20])
    assert gated(x)[0].tolist() == pytest.approx([5, 15.5])
    assert gated.compute_cross_matrices().tolist() == [[[1, 3], [2, 4]]]


@torch.no_grad()
@pytest.mark.parametrize(("gate_weight", "gate"), [(0.0, 0.5), (1e4, 1.0)])
def test_constant_gate_equals_scaled_ungated_stack(gate_weight, gate):
    ungated, gated, x = CrossStack(4, layers=2), GatedCrossStack(4, layers=2), torch.rand(3, 4) + 0.1
    for layer in range(2):
        gated.weights[layer].abs_()[4:] = gate_weight
        ungated.weights[layer].copy_(gate * gated.weights[layer][:4])
        ungated.biases[layer].copy_(gate * gated.biases[layer])
    torch.testing.assert_close(gated(x), ungated(x))


@parametrize_stacks
@torch.no_grad()
def test_zero_input_gives_zero_and_zero_weights_give_identity(stack_class):
    assert not stack_class(4)(torch.zeros(2, 4)).any()
    stack, x = stack_class(4, zero_bias=True), torch.randn(2, 4)
    for weight in stack.weights:
        weight[:4] = 0
    assert torch.equal(stack(x), x)


@parametrize_stacks
def test_output_projection_is_linear_without_bias(stack_class):
    stack, x = stack_class(4, output_dim=2), torch.randn(3, 4)
    expected = (
        torch.stack([reference.compute_cross_layers(stack, row)[0] for row in x]) @ stack.projection.weight.T
    )
    torch.testing.assert_close(stack(x), expected)
    assert stack.output_dim == 2


def test_stack_accepts_leading_batch_dimensions():
    stack, x = GatedCrossStack(4), torch.randn(2, 3, 4)
    torch.testing.assert_close(stack(x), stack(x.flatten(0, 1)).view(2, 3, 4))


def test_stack_with_zero_layers_raises():
    with pytest.raises(SettingsError, match="layers must be at least 1"):
        CrossStack(4, layers=0)
