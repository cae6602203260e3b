"""Compares each baseline with a float64 reference implementation that processes one row at a time."""

from itertools import combinations

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lit_ctr.errors import SettingsError
from lit_ctr.models.star import EPSILON, PRIOR_ROW_COUNT, PartitionedNorm
from lit_ctr.nn import Embedded, Shape
from lit_ctr.training.registry import get_model_class

FIELD_COUNT, EMBEDDING_DIM, SCENARIO_COUNT = 3, 5, 4
SHAPE = Shape((EMBEDDING_DIM,) * FIELD_COUNT, SCENARIO_COUNT)


def apply_mlp(layers, x):
    for layer in layers:
        if isinstance(layer, nn.Linear):
            x = apply_linear(layer, x).relu()
    return x


def apply_linear(layer, x):
    return layer.weight @ x + layer.bias


def apply_output_layer(layer, x):
    return apply_linear(layer, x)[0]


def apply_layer_norm(x, gain, shift):
    return gain * (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt() + shift


def get_scenario_tensor(table, scenario):
    """Return the tensor of `scenario` in `table`. Id 0 has the mean of the other tensors."""
    return table.weight[scenario - 1] if scenario else table.weight.mean(0)


def apply_scenario_mlp(module, x, scenario):
    for layer in module.layers:
        x = (
            x @ get_scenario_tensor(layer.weight, scenario) + get_scenario_tensor(layer.bias, scenario)
        ).relu()
    return x


def apply_tower(module, x, scenario):
    x = apply_scenario_mlp(module.mlp, x, scenario)
    return x @ get_scenario_tensor(module.logit.weight, scenario) + get_scenario_tensor(
        module.logit.bias, scenario
    )


def mix_experts(gate_weight, x, outputs):
    return sum(weight * output for weight, output in zip((x @ gate_weight).softmax(0), outputs, strict=True))


def sum_pairwise_products(e):
    return sum(left @ right for left, right in combinations(e, 2))


# The reference functions take the network, and one row's embeddings (fields, dim), first-order sum and
# scenario id.


def compute_lr(network, e, first_order, scenario):
    return network.bias + first_order


def compute_fm(network, e, first_order, scenario):
    return network.bias + first_order + sum_pairwise_products(e)


def compute_dnn(network, e, first_order, scenario):
    return apply_output_layer(network.logit, apply_mlp(network.mlp, e.flatten()))


def compute_din(network, e, first_order, scenario):
    x = e.flatten()
    for layer, dice in zip(network.mlp[::3], network.mlp[1::3], strict=True):
        x = apply_linear(layer, x)
        p = ((x - dice.norm.running_mean) / (dice.norm.running_var + 1e-8).sqrt()).sigmoid()
        x = p * x + (1 - p) * dice.slope * x
    return apply_output_layer(network.logit, x)


def compute_wide_deep(network, e, first_order, scenario):
    return first_order + compute_dnn(network, e, first_order, scenario)


def compute_deepfm(network, e, first_order, scenario):
    return first_order + sum_pairwise_products(e) + compute_dnn(network, e, first_order, scenario)


def compute_xdeepfm(network, e, first_order, scenario):
    maps, pooled = list(e), []
    for layer in network.cin:
        maps = [
            sum(weight[i, j] * maps[i] * e[j] for i in range(len(maps)) for j in range(len(e)))
            for weight in layer.weight
        ]
        pooled += [feature_map.sum() for feature_map in maps]
    return first_order + apply_output_layer(
        network.logit, torch.cat([torch.stack(pooled), apply_mlp(network.mlp, e.flatten())])
    )


def apply_mask_block(block, e, hidden):
    mask = apply_linear(block.mask[2], apply_linear(block.mask[0], e.flatten()).relu())
    linear, norm = block.hidden[:2]
    return apply_layer_norm(linear.weight @ (mask * hidden), norm.weight, norm.bias).relu()


def normalize_fields(network, e):
    return torch.cat(
        [apply_layer_norm(*field) for field in zip(e, network.norm.gain, network.norm.shift, strict=True)]
    )


def compute_serial_masknet(network, e, first_order, scenario):
    hidden = normalize_fields(network, e)
    for block in network.blocks:
        hidden = apply_mask_block(block, e, hidden)
    return apply_output_layer(network.logit, hidden)


def compute_masknet_without_embedding_norm(network, e, first_order, scenario):
    hidden = e.flatten()
    for block in network.blocks:
        hidden = apply_mask_block(block, e, hidden)
    return apply_output_layer(network.logit, hidden)


def compute_parallel_masknet(network, e, first_order, scenario):
    concatenated = torch.cat(
        [apply_mask_block(block, e, normalize_fields(network, e)) for block in network.blocks]
    )
    return apply_output_layer(network.logit, apply_mlp(network.mlp, concatenated))


def compute_final_mlp(network, e, first_order, scenario):
    def apply_stream(module):
        gate = apply_linear(module.gate[2], apply_linear(module.gate[0], module.context[0]).relu())
        return apply_mlp(module.mlp, 2 * gate.sigmoid() * e.flatten())

    first, second, heads = apply_stream(network.first), apply_stream(network.second), len(network.bilinear)
    chunks = zip(first.chunk(heads), network.bilinear, second.chunk(heads), strict=True)
    return apply_output_layer(network.logit, torch.cat([first, second])) + sum(
        a @ matrix @ b for a, matrix, b in chunks
    )


def compute_fcn(network, e, first_order, scenario):
    first = torch.cat([view.flatten() for view in e.chunk(2, dim=1)])

    def apply_branch(module, anchor):
        x = first
        for layer in module.layers:
            c = layer.linear.weight @ x
            masked = c * apply_layer_norm(c, layer.norm.weight, layer.norm.bias).relu()
            x = anchor(x) * (torch.cat([c, masked])[: len(x)] + layer.bias) + x
        return apply_output_layer(module.logit, x)

    return (
        apply_branch(network.exponential, lambda x: x) + apply_branch(network.linear, lambda x: first)
    ) / 2


def compute_shared_bottom(network, e, first_order, scenario):
    return apply_tower(network.tower, apply_mlp(network.bottom, e.flatten()), scenario)


def compute_mmoe(network, e, first_order, scenario):
    outputs = [apply_mlp(expert, e.flatten()) for expert in network.experts]
    return apply_tower(
        network.tower,
        mix_experts(get_scenario_tensor(network.gate.weight, scenario), e.flatten(), outputs),
        scenario,
    )


def compute_ple(network, e, first_order, scenario):
    state = shared = e.flatten()
    for level in network.levels:
        outputs = [apply_scenario_mlp(expert, state, scenario) for expert in level.own_experts]
        outputs += [apply_mlp(expert, shared) for expert in level.shared_experts]
        state = mix_experts(get_scenario_tensor(level.own_gate.weight, scenario), state, outputs)
        if level is not network.levels[-1]:
            shared = mix_experts(level.shared_gate.weight.weight[0], shared, outputs)
    return apply_tower(network.tower, state, scenario)


def compute_star(network, e, first_order, scenario):
    norm = network.norm
    x = (e.flatten() - norm.moments.mean[scenario]) / (norm.moments.variance[scenario] + EPSILON).sqrt()
    x = (
        norm.gain * get_scenario_tensor(norm.scenario_gain, scenario) * x
        + norm.shift
        + get_scenario_tensor(norm.scenario_shift, scenario)
    )
    for layer in network.layers:
        weight = layer.weight * get_scenario_tensor(layer.scenario_weight, scenario)
        x = (x @ weight + layer.bias + get_scenario_tensor(layer.scenario_bias, scenario)).relu()
    star_logit = x @ (
        network.logit_weight * get_scenario_tensor(network.logit.weight, scenario)
    ) + get_scenario_tensor(network.logit.bias, scenario)
    return star_logit + apply_output_layer(network.auxiliary_logit, apply_mlp(network.auxiliary, e.flatten()))


def compute_pepnet(network, e, first_order, scenario):
    def apply_gate(unit, x):
        inputs = torch.cat([get_scenario_tensor(network.prior, scenario), x.detach()])
        return 2 * apply_linear(unit.output, apply_linear(unit.hidden, inputs).relu()).sigmoid()

    hidden = gated_embeddings = apply_gate(network.embedding_gate, e.flatten()) * e.flatten()
    for layer, unit in zip(network.layers, network.gates, strict=True):
        hidden = apply_gate(unit, gated_embeddings) * apply_mlp(layer, hidden)
    return apply_output_layer(network.logit, hidden)


SMALL_MLP = {"hidden_units": (8, 6)}
CASES = [
    (compute_lr, "LR", {}),
    (compute_fm, "FM", {}),
    (compute_dnn, "DNN", SMALL_MLP),
    (compute_din, "DIN", SMALL_MLP),
    (compute_wide_deep, "WideDeep", SMALL_MLP),
    (compute_deepfm, "DeepFM", SMALL_MLP),
    (compute_xdeepfm, "xDeepFM", SMALL_MLP | {"cin_units": (4, 2)}),
    (compute_serial_masknet, "MaskNet", SMALL_MLP),
    (compute_masknet_without_embedding_norm, "MaskNet", SMALL_MLP | {"embedding_norm": False}),
    (compute_parallel_masknet, "MaskNet", SMALL_MLP | {"structure": "parallel"}),
    (compute_final_mlp, "FinalMLP", SMALL_MLP | {"second_units": (4,), "heads": 2}),
    (compute_fcn, "FCN", {}),
    (compute_shared_bottom, "SharedBottom", SMALL_MLP),
    (compute_mmoe, "MMoE", {"expert_units": (8, 6)}),
    (compute_ple, "PLE", {"level_units": (8, 7, 6), "scenario_experts": 2}),
    (compute_star, "STAR", SMALL_MLP),
    (compute_pepnet, "PEPNet", SMALL_MLP),
]


def randomize_state(module):
    """Resample parameters and buffers, since zeros, ones or identical scenarios could mask a bug."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(0, 0.4)
        for buffer in module.buffers():
            if buffer.is_floating_point():
                buffer.uniform_(0.5, 1.5)
    return module.double()


def make_random_batch(row_count=9):
    flat = torch.randn(row_count, FIELD_COUNT * EMBEDDING_DIM, dtype=torch.float64, requires_grad=True)
    first_order = torch.randn(row_count, dtype=torch.float64, requires_grad=True)
    scenario = torch.arange(row_count) % SCENARIO_COUNT
    return Embedded(flat, first_order, scenario, scenario[:, None])


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compute_reference", "name", "options"),
    CASES,
    ids=[case[0].__name__.removeprefix("compute_") for case in CASES],
)
def test_values_and_gradients_match_reference(compute_reference, name, options):
    network = randomize_state(get_model_class(name)(**options).build_network(SHAPE)).eval()
    batch = make_random_batch()
    rows = zip(
        batch.flat.view(-1, FIELD_COUNT, EMBEDDING_DIM),
        batch.first_order,
        batch.scenario.tolist(),
        strict=True,
    )
    expected = torch.stack([compute_reference(network, *row) for row in rows])
    actual = network(batch)
    torch.testing.assert_close(actual, expected)

    inputs = [batch.flat, batch.first_order, *network.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(actual.square().sum(), inputs, materialize_grads=True),
        torch.autograd.grad(expected.square().sum(), inputs, materialize_grads=True),
    )


def test_fm_matches_manual_calculation():
    network = get_model_class("FM")().build_network(Shape((2, 2)))
    scenario = torch.zeros(1, dtype=torch.int64)
    batch = Embedded(torch.tensor([[1.0, 2.0, 3.0, 4.0]]), torch.tensor([0.5]), scenario, scenario[:, None])
    assert network(batch).item() == 0.5 + 1 * 3 + 2 * 4


def test_fcn_returns_mean_and_branch_logits_in_training_mode():
    network = get_model_class("FCN")(dropout=0).build_network(SHAPE).double()
    batch = make_random_batch()
    logits = network.train()(batch)
    torch.testing.assert_close(logits[:, 0], network.eval()(batch))
    torch.testing.assert_close(logits[:, 0], logits[:, 1:].mean(1))


def test_tri_bce_adds_only_branch_with_higher_loss():
    label = torch.tensor([1.0, 0.0])
    correct_logits, wrong_logits = torch.tensor([2.0, -2.0]), torch.tensor([-1.0, 0.5])
    mean = (correct_logits + wrong_logits) / 2
    joint_loss, branch_loss = (
        F.binary_cross_entropy_with_logits(logits, label) for logits in (mean, wrong_logits)
    )
    loss, logits = get_model_class("FCN")().loss, torch.stack([mean, correct_logits, wrong_logits], 1)
    torch.testing.assert_close(
        loss(logits, label, None), joint_loss + (branch_loss - joint_loss) * branch_loss
    )

    repeated_indices = [0, 0, 1]
    torch.testing.assert_close(
        loss(logits, label, torch.tensor([2.0, 1.0])),
        loss(logits[repeated_indices], label[repeated_indices], None),
    )


def test_partitioned_norm_with_one_scenario_equals_batch_norm():
    x = 3 + 2 * torch.randn(20, 4)
    normalized = PartitionedNorm(1, 4)(x, torch.zeros(20, dtype=torch.int64))
    torch.testing.assert_close(normalized, F.batch_norm(x, None, None, training=True))


def test_partitioned_norm_shrinks_scenario_statistics_toward_batch_statistics():
    scenario = torch.tensor([1] * 200 + [2] * 5 + [3])
    x = (torch.randn(len(scenario), 4) + 3 * scenario[:, None]).double().requires_grad_()
    norm = PartitionedNorm(5, 4).double()
    expected = torch.zeros_like(x)
    for scenario_id in (1, 2, 3):
        in_scenario = (scenario == scenario_id)[:, None]
        weight = in_scenario.double() + PRIOR_ROW_COUNT / len(x)
        mean = (weight * x).sum(0) / weight.sum()
        variance = (weight * (x - mean) ** 2).sum(0) / weight.sum()
        expected = expected + in_scenario * (x - mean) / (variance + EPSILON).sqrt()
    actual = norm(x, scenario)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.pow(3).sum(), x) for y in (actual, expected)))

    # After one batch, the running statistics equal the batch statistics.
    torch.testing.assert_close(norm.eval()(x, scenario), expected)
    torch.testing.assert_close(norm.moments.mean[0], x.mean(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("xDeepFM", "cin_units", (8, 0)),
        ("MaskNet", "structure", "stacked"),
        ("MaskNet", "hidden_units", ()),
        ("FinalMLP", "heads", 7),
        ("FCN", "linear_layers", 0),
        ("SharedBottom", "tower_units", (-1,)),
        ("MMoE", "experts", 0),
        ("PLE", "level_units", ()),
        ("STAR", "hidden_units", (0,)),
        ("PEPNet", "gate_units", 0),
    ],
)
def test_invalid_option_raises_with_option_name(name, option, value):
    with pytest.raises(SettingsError, match=option):
        get_model_class(name)(**{option: value})
