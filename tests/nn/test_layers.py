import pytest
import torch

from lit_ctr.errors import SettingsError
from lit_ctr.nn import MLP, Dropout, GatedCrossStack, Logit, ScenarioLinear, ScenarioTable, layers
from lit_ctr.nn.scenario import build_tiles, compute_group_keys
from tests.nn import reference


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_dropout_zeroes_fraction_p_and_preserves_mean(p):
    dropped = Dropout(p)(torch.ones(999, 401))
    assert (dropped == 0).float().mean() == pytest.approx(p, abs=0.004)
    assert (dropped == 0).any()
    assert dropped.mean() == pytest.approx(1, abs=0.02)


def test_dropout_is_seeded_and_disabled_in_evaluation_mode():
    dropout, x = Dropout(0.5), torch.ones(7, 31)
    first, second = dropout(x), dropout(x)
    torch.manual_seed(0)
    assert torch.equal(dropout(x), first)
    assert not torch.equal(first, second)
    assert dropout.eval()(x) is x


def test_sliding_mask_elements_are_uncorrelated_within_row():
    dropout = Dropout(0.5)
    masks = torch.stack([dropout.sample_sliding_mask((3, 4, 2), torch.ones(1)) for _ in range(2000)])
    for row in masks.unbind(2):
        torch.testing.assert_close(row.flatten(1).T.cov(), torch.eye(6), atol=0.1, rtol=0)


@pytest.mark.parametrize("build", [lambda: Dropout(1), lambda: Dropout(-0.1), lambda: MLP(3, [4, 0])])
def test_invalid_layer_argument_raises(build):
    with pytest.raises(SettingsError):
        build()


def test_batch_norm_trains_on_one_row_without_updating_statistics():
    mlp = MLP(3, [16], batch_norm=True)
    mlp(torch.randn(1, 3)).sum().backward()
    assert all(parameter.grad.any() for parameter in mlp.parameters())
    assert not mlp[1].running_mean.any()


def test_logit_ignores_autocast():
    logit, x = Logit(8), torch.randn(5, 8).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        autocast_logits = logit(x)
    assert autocast_logits.dtype == torch.float32
    assert torch.equal(autocast_logits, logit(x.float()))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_onednn_linear_matches_default_backend(monkeypatch):
    network = torch.nn.Sequential(GatedCrossStack(130, layers=2), MLP(130, [140]))
    x = torch.randn(150, 130, requires_grad=True)
    results = []
    for prefer_onednn in (False, True):
        monkeypatch.setattr(layers, "PREFER_ONEDNN", prefer_onednn)
        assert layers._should_use_onednn(x, network[1][0].weight) == prefer_onednn
        output = network(x)
        results.append(
            [output, *torch.autograd.grad(output.square().sum() / 150, [x, *network.parameters()])]
        )
    torch.testing.assert_close(*results)


def test_scenario_table_uses_mean_for_oov_and_new_scenarios():
    old = reference.randomize_parameters(ScenarioTable(3, torch.zeros(2)))
    new = ScenarioTable(5, torch.zeros(2)).double()
    torch.testing.assert_close(old()[0], (old()[1] + old()[2]) / 2)
    new.inherit(old)
    torch.testing.assert_close(new(), old(torch.tensor([0, 1, 2, 0, 0])))


@pytest.mark.parametrize(
    "scenario_count", [1, 4, 50], ids=["single scenario", "per-scenario products", "tiled products"]
)
def test_scenario_linear_applies_weights_of_each_rows_scenario(scenario_count):
    layer = reference.randomize_parameters(ScenarioLinear(scenario_count, 4, 5))
    x, scenario = torch.randn(200, 4).double().requires_grad_(), torch.randint(scenario_count, (200,))
    expected = torch.stack(
        [
            row @ layer.weight()[scenario_id] + layer.bias()[scenario_id]
            for row, scenario_id in zip(x, scenario, strict=True)
        ]
    )
    reference.assert_same_value_and_gradients(layer(x, scenario), expected, [x, *layer.parameters()])


@pytest.mark.slow
@pytest.mark.parametrize("scenario_count", [3, 9])
def test_scenario_linear_exports_with_dynamic_batch_size(scenario_count):
    layer = reference.randomize_parameters(ScenarioLinear(scenario_count, 4, 2))
    dynamic_shape = {0: torch.export.Dim("rows")}
    x, scenario = torch.randn(7, 4).double(), torch.randint(scenario_count, (7,))
    exported = torch.export.export(
        layer, (x[:2], scenario[:2]), dynamic_shapes=(dynamic_shape, dynamic_shape)
    ).module()
    torch.testing.assert_close(exported(x, scenario), layer(x, scenario))


@pytest.mark.parametrize(("row_count", "id_count"), [(1, 1), (50, 2), (1000, 2), (1000, 30)])
@pytest.mark.parametrize("exact_counts", [True, False])
def test_tiles_cover_all_rows_with_one_group_per_tile(row_count, id_count, exact_counts):
    columns = torch.randint(id_count, (row_count, 2))
    tiles = build_tiles(
        compute_group_keys(columns[:, 0], columns[:, 1:]),
        0.4,
        max_groups=None if exact_counts else id_count**2,
    )
    assert torch.equal(tiles.row_indices[tiles.row_to_padded_index], torch.arange(row_count))
    assert torch.equal(
        columns[tiles.representative_rows[tiles.groups[tiles.row_to_padded_index // tiles.size]]], columns
    )
    assert not exact_counts or len(tiles.representative_rows) == len(columns.unique(dim=0))
    assert len(tiles.row_indices) <= 1.4 * row_count
