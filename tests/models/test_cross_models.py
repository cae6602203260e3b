import pytest
import torch

from lit_ctr.errors import SettingsError
from lit_ctr.models.dcnv2 import DCNv2
from lit_ctr.models.gdcn import GDCN
from lit_ctr.nn import Embedded, Shape, cross
from tests.nn import reference

SHAPE = Shape(widths=(2, 5, 1))
CRITEO_VOCABULARY_SIZE = 1_086_810

parametrize_models = pytest.mark.parametrize("model_class", [GDCN, DCNv2])
parametrize_structures = pytest.mark.parametrize("structure", ["parallel", "stacked", "cross"])


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def make_embedded(flat):
    scenario = torch.zeros(len(flat), dtype=torch.long, device=flat.device)
    return Embedded(flat, flat.new_zeros(len(flat)), scenario, scenario.new_zeros(len(flat), 0))


def compute_reference_logit(network, structure, c0):
    def apply_mlp(x):
        for linear in network.mlp:
            if isinstance(linear, torch.nn.Linear):
                x = torch.relu(x @ linear.weight.T + linear.bias)
        return x

    hidden = reference.compute_cross_layers(network.cross, c0)[0]
    if structure == "parallel":
        hidden = torch.cat([hidden, apply_mlp(c0)])
    if structure == "stacked":
        hidden = apply_mlp(hidden)
    return hidden @ network.head.weight[0] + network.head.bias[0]


@parametrize_models
@parametrize_structures
def test_network_matches_reference_with_chunks(model_class, structure, monkeypatch):
    monkeypatch.setattr(cross, "_CHUNK_ROWS", 3)
    network = reference.randomize_parameters(
        model_class(structure, hidden_units=(6, 4), dropout=0).build_network(SHAPE)
    )
    flat = torch.randn(7, 8, dtype=torch.float64, requires_grad=True)
    expected = torch.stack([compute_reference_logit(network, structure, row) for row in flat])
    reference.assert_same_value_and_gradients(
        network(make_embedded(flat)), expected, [flat, *network.parameters()]
    )


def test_batch_norm_disables_chunking_in_training_mode(monkeypatch):
    monkeypatch.setattr(cross, "_CHUNK_ROWS", 3)
    network = GDCN(hidden_units=(6,), batch_norm=True).build_network(SHAPE)
    network(make_embedded(torch.randn(7, 8)))
    assert network.mlp[1].num_batches_tracked == 1


@pytest.mark.parametrize(
    ("structure", "expected_count"),
    [("cross", 19_727_713), ("stacked", 20_300_689), ("parallel", 20_301_313)],
)
def test_gdcn_parameter_count_on_criteo_matches_paper(structure, expected_count):
    model = GDCN(structure, cross_layers=3, hidden_units=(400, 400, 400), batch_norm=True)
    assert (
        reference.count_parameters(model.build_network(Shape((16,) * 39))) + 16 * CRITEO_VOCABULARY_SIZE
        == expected_count
    )


@parametrize_structures
def test_same_seed_initializes_common_weights_of_gdcn_and_dcnv2_equally(structure):
    initial_states = []
    for model_class in (GDCN, DCNv2):
        torch.manual_seed(1)
        initial_states.append(model_class(structure, hidden_units=(6,)).build_network(SHAPE).state_dict())
    gated, ungated = initial_states
    assert gated.keys() == ungated.keys()
    assert all(torch.equal(gated[name][: len(tensor)], tensor) for name, tensor in ungated.items())


@parametrize_models
@pytest.mark.parametrize("zero_bias", [False, True])
def test_zero_bias_selects_bias_initialization(model_class, zero_bias):
    biases = model_class(zero_bias=zero_bias).build_network(SHAPE).cross.biases
    assert all(bool(bias.any()) != zero_bias for bias in biases)


@parametrize_models
@parametrize_structures
def test_bfloat16_autocast_gives_close_float32_logits_and_nonzero_gradients(model_class, structure):
    network = model_class(structure, hidden_units=(6,), dropout=0).build_network(SHAPE)
    batch = make_embedded(0.2 * torch.randn(9, 8))
    with torch.autocast("cpu", torch.bfloat16):
        logits = network(batch)
    torch.testing.assert_close(logits, network(batch), atol=0.03, rtol=0)
    logits.sum().backward()
    assert all(parameter.grad.any() for parameter in network.parameters())


def test_gdcn_exports_with_dynamic_batch_size():
    network = GDCN(hidden_units=(6,)).build_network(SHAPE).eval()
    dynamic_shapes = Embedded(*[{0: torch.export.Dim("rows")}] * 4)
    exported = torch.export.export(
        network, (make_embedded(torch.randn(2, 8)),), dynamic_shapes=(dynamic_shapes,)
    ).module(check_guards=False)
    for batch in (make_embedded(torch.randn(1, 8)), make_embedded(torch.randn(33, 8))):
        torch.testing.assert_close(exported(batch), network(batch))


@pytest.mark.slow
@parametrize_models
@pytest.mark.parametrize("options", [{"structure": "wide"}, {"cross_layers": 0}])
def test_invalid_option_raises_with_option_name(model_class, options):
    with pytest.raises(SettingsError, match=next(iter(options))):
        model_class(**options)
