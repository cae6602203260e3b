import math

import pytest
import torch

from lit_ctr.models.satrans import (
    BilinearAdapter,
    GateAdapter,
    IndependentEncoder,
    MetaNetAdapter,
    NetworkEncoder,
    PositionalEncoder,
)
from lit_ctr.nn import AttentionLayer, Shape
from lit_ctr.nn.attention import ResidualLayerNormFunction, ScaledDotProductAttention
from tests.nn import reference

SHAPE = Shape((4, 4), scenarios=4, scenario_fields=(0,), scenario_sizes=(5,))


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def make_float64_tensor(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def make_dropout_mask(*shape):
    return 2.0 * torch.randint(2, shape).double()


@pytest.mark.parametrize("scale", [1, 40], ids=["small scores", "large scores"])
def test_attention_function_with_dropout_matches_autograd(scale):
    inputs, mask = [make_float64_tensor(3, 4, 5) for _ in range(3)], make_dropout_mask(4, 5, 5)
    q, k, v = inputs
    weights = torch.einsum("cni,cnj->nji", q * scale, k * scale).div(math.sqrt(3)).softmax(1) * mask
    expected = torch.einsum("nji,cnj->cni", weights, v)
    reference.assert_same_value_and_gradients(
        ScaledDotProductAttention.apply(q * scale, k * scale, v, mask), expected, inputs
    )


def test_residual_layer_norm_with_dropout_matches_autograd():
    inputs = [
        make_float64_tensor(4, 3, 5),
        make_float64_tensor(4, 3, 5),
        make_float64_tensor(4),
        make_float64_tensor(4),
    ]
    mask = make_dropout_mask(4, 3, 5)
    x, update, weight, bias = inputs
    expected = torch.nn.functional.layer_norm((x + update * mask).movedim(0, 2), (4,), weight, bias, 1e-6)
    actual = ResidualLayerNormFunction.apply(x, update, mask, weight, bias)
    reference.assert_same_value_and_gradients(actual, expected.movedim(2, 0), inputs)


@torch.no_grad()
def test_attention_layer_matches_manual_calculation():
    # Fields (1, 0) and (0, 1) have scores ((ln 3, 0), (0, 0)) and weights ((3/4, 1/4), (1/2, 1/2)).
    # With W_V W_O = -4 I they become (-2, -1) and (-2, -1), which normalize to (-1, 1).
    layer, x = AttentionLayer(2, head_count=1, dropout=0), torch.eye(2).view(2, 1, 2)
    layer.query.copy_(torch.tensor([[math.sqrt(2) * math.log(3), 0], [0, 0]]))
    layer.key.copy_(torch.eye(2))
    layer.value.copy_(2 * torch.eye(2))
    layer.output.copy_(-2 * torch.eye(2))
    torch.testing.assert_close(
        layer.compute_attention_weights(x)[0, 0], torch.tensor([[0.75, 0.25], [0.5, 0.5]])
    )
    torch.testing.assert_close(layer(x)[:, 0].T, torch.tensor([[-1.0, 1], [-1, 1]]))


def test_bilinear_adapter_with_identity_or_diagonal_matrices_equals_no_adapter_or_gate():
    layer = reference.randomize_parameters(AttentionLayer(6, head_count=2, dropout=0))
    x = make_float64_tensor(6, 3, 4)
    query_vectors, key_vectors = make_float64_tensor(1, 6), make_float64_tensor(1, 6)
    unadapted = layer(x)
    layer.adapter = GateAdapter(6)
    gated = layer(x, query_vectors, key_vectors)
    layer.adapter = BilinearAdapter(6, head_count=2)
    identity = torch.eye(3).double().repeat(2, 1).view(1, -1)
    diagonal = (query_vectors.sigmoid() * key_vectors.sigmoid()).view(3, 2).T.diag_embed().view(1, -1)
    torch.testing.assert_close(layer(x, identity, identity), unadapted)
    torch.testing.assert_close(layer(x, diagonal, diagonal), gated)


def test_metanet_with_zero_weights_equals_layer_norm():
    z, zeros = torch.randn(4, 3, 5), torch.zeros(1, 64)
    query, _ = MetaNetAdapter(4, 8, dropout=0)(z, z, zeros, zeros)
    torch.testing.assert_close(
        query.movedim(0, 2), torch.nn.functional.layer_norm(z.movedim(0, 2), (4,), eps=1e-6)
    )


@pytest.mark.parametrize("encoder_class", [IndependentEncoder, NetworkEncoder])
def test_oov_scenario_uses_mean_vector(encoder_class):
    encoder = reference.randomize_parameters(encoder_class(SHAPE, vector_dim=6, dim=3))
    vectors = encoder(torch.tensor([0, 1, 2, 3]), torch.tensor([[0], [2], [3], [4]]))
    torch.testing.assert_close(vectors[0], vectors[1:].mean(0))


def test_missing_scenario_value_is_initialized_to_oov_vector():
    vectors = NetworkEncoder(SHAPE, vector_dim=6, dim=3)(torch.tensor([0, 0]), torch.tensor([[0], [1]]))
    torch.testing.assert_close(vectors[0], vectors[1], atol=1e-7, rtol=0)


def test_initial_scenario_vectors_are_nonzero_and_nearly_equal():
    scenario, values = torch.tensor([1, 2]), torch.tensor([[2], [3]])
    for encoder in (
        IndependentEncoder(SHAPE, 64, 32),
        NetworkEncoder(SHAPE, 64, 32),
        PositionalEncoder(SHAPE, 64, 32, 2),
    ):
        first, second = encoder(scenario, values)
        assert (first - second).abs().max() < 0.01 < first.abs().mean()
