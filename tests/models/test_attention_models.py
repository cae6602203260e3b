import itertools

import numpy as np
import polars as pl
import pytest
import torch

from lit_ctr import CTRDataModule
from lit_ctr.data.synthetic import SCENARIO_PAIR, synthetic_clicks
from lit_ctr.errors import SettingsError
from lit_ctr.models.autoint import AutoInt
from lit_ctr.models.satrans import SATrans
from lit_ctr.nn import Embedded, Shape, copy_resized_weights, default_sizes
from tests.helpers import train_model
from tests.nn import reference

ENCODERS, ATTENTIONS = ("independent", "network", "positional"), ("gate", "bilinear", "metanet")
WIDTHS = (4, 4, 4)
NO_COLUMN = Shape(WIDTHS)
ONE_COLUMN = Shape(WIDTHS, 4, (0,), (5,))
TWO_COLUMNS = Shape(WIDTHS, 5, (0, 2), (4, 5))

parametrize_all_variants = pytest.mark.parametrize(
    ("encoder", "attention"), list(itertools.product(ENCODERS, ATTENTIONS))
)
parametrize_each_component_once = pytest.mark.parametrize(
    ("encoder", "attention"), list(zip(ENCODERS, ATTENTIONS, strict=True))
)


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def make_random_batch(shape, row_count, dtype=torch.float64):
    """Return an `Embedded` of `row_count` random rows, sampled from the scenarios of `shape`.

    Rows of the out-of-vocabulary scenario can have different scenario value ids.
    """
    scenario = torch.cat([torch.arange(shape.scenarios), torch.zeros(2, dtype=torch.long)])
    values = (
        torch.rand(len(scenario), len(shape.scenario_sizes)) * torch.tensor(shape.scenario_sizes)
    ).long()
    indices = torch.randint(len(scenario), (row_count,))
    flat = torch.randn(row_count, shape.total_width, dtype=dtype)
    return Embedded(flat, torch.zeros(row_count), scenario[indices], values[indices])


def assert_matches_reference(model, shape, row_count=9):
    network = reference.randomize_parameters(model.build_network(shape)).eval()
    batch = make_random_batch(shape, row_count)
    row_inputs = zip(
        batch.flat.requires_grad_(), batch.scenario.tolist(), batch.scenario_ids.tolist(), strict=True
    )
    options = default_sizes.apply_defaults(model.hparams)
    logits, maps = zip(
        *(reference.compute_attention_network(network, options, *row) for row in row_inputs), strict=True
    )
    reference.assert_same_value_and_gradients(
        network(batch), torch.stack(logits), [batch.flat, *network.parameters()]
    )
    torch.testing.assert_close(network.compute_attention_maps(batch), torch.stack(maps))


@pytest.mark.slow
@parametrize_all_variants
@pytest.mark.parametrize(
    "shape", [NO_COLUMN, ONE_COLUMN, TWO_COLUMNS], ids=["no column", "one column", "two columns"]
)
def test_satrans_matches_reference(encoder, attention, shape):
    assert_matches_reference(SATrans(encoder, attention, layers=2, heads=2, scenario_dim=3), shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"attention": "gate", "linear_gate": True},
        {"attention": "metanet", "meta_residual": False},
        {"attention": "metanet", "shared_norm": True, "meta_hidden": 3},
        {"attention": "metanet", "heads": 3},
        {"attention": "bilinear", "heads": 3},
        {"hidden_units": (), "field_offset": 0},
    ],
    ids=str,
)
def test_satrans_options_match_reference(options):
    assert_matches_reference(SATrans(**options), ONE_COLUMN)


@pytest.mark.slow
@parametrize_each_component_once
def test_satrans_matches_reference_with_chunks_and_padded_tiles(encoder, attention, monkeypatch):
    monkeypatch.setattr("lit_ctr.nn.attention._CHUNK_ELEMENTS", 400)
    assert_matches_reference(SATrans(encoder, attention, layers=1), ONE_COLUMN, row_count=61)


def test_autoint_matches_reference_with_chunks(monkeypatch):
    monkeypatch.setattr("lit_ctr.nn.attention._CHUNK_ELEMENTS", 100)
    assert_matches_reference(AutoInt(), ONE_COLUMN)


@pytest.mark.parametrize("batch_norm", [False, True])
def test_autoint_rows_depend_on_their_training_batch_only_with_batch_norm(batch_norm):
    network = AutoInt(dropout=0.0, batch_norm=batch_norm).build_network(Shape((4, 4))).train()
    flat = torch.randn(8, 8)
    in_batch, in_half_batch = (network(Embedded(rows, None, None, None))[:4] for rows in (flat, flat[:4]))
    assert torch.allclose(in_batch, in_half_batch, atol=1e-5) != batch_norm


def test_satrans_parameter_counts_match_paper():
    def build_network(value_count=3, **options):
        model = SATrans(attention="metanet", layers=3, heads=4, scenario_dim=32, **options)
        return model.build_network(Shape((32,) * 19, value_count + 1, (0,), (value_count + 2,)))

    count_parameters, positional = reference.count_parameters, build_network(encoder="positional").encoder
    assert count_parameters(build_network(encoder="network").encoder.generator) == 135_168
    assert count_parameters(positional.generator) + count_parameters(positional.position_generator) == 266_240
    assert count_parameters(build_network().layers[0]) == 4_288
    assert count_parameters(build_network(shared_norm=True).layers[0]) == 4_224
    # These counts exclude the 32 parameters of the value's field embedding.
    for encoder, parameters_per_value in [("network", 32), ("positional", 32), ("independent", 4_096)]:
        assert (
            count_parameters(build_network(4, encoder=encoder))
            - count_parameters(build_network(3, encoder=encoder))
            == parameters_per_value
        )


@pytest.mark.parametrize("small_norm_start", [False, True])
def test_small_norm_start_selects_layer_norm_initialization(small_norm_start):
    gain = SATrans(small_norm_start=small_norm_start).build_network(ONE_COLUMN).layers[0].norm.gain
    assert gain.abs().max() < 0.25 if small_norm_start else (gain == 1).all()


@parametrize_each_component_once
def test_resizing_preserves_scores_of_old_and_new_scenarios(encoder, attention):
    model = SATrans(encoder, attention)
    old = reference.randomize_parameters(model.build_network(TWO_COLUMNS)).eval()
    extended_shape = Shape(WIDTHS, 8, (0, 2), (7, 6))
    new, batch = model.build_network(extended_shape).double().eval(), make_random_batch(extended_shape, 40)
    copy_resized_weights(old, new)
    batch_with_oov_ids = batch._replace(
        scenario=batch.scenario * (batch.scenario < 5),
        scenario_ids=batch.scenario_ids * (batch.scenario_ids < torch.tensor([4, 5])),
    )
    torch.testing.assert_close(new(batch), old(batch_with_oov_ids))


@parametrize_all_variants
def test_single_row_under_autocast_gives_float32_logit_and_finite_gradients(encoder, attention):
    network = SATrans(encoder, attention).build_network(TWO_COLUMNS)
    with torch.autocast("cpu", torch.bfloat16):
        logits = network(make_random_batch(TWO_COLUMNS, 1, torch.bfloat16))
    assert (logits.shape, logits.dtype) == ((1,), torch.float32)
    logits.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_dropout_is_seeded_and_active_in_training_mode():
    network = SATrans(dropout=0.3).build_network(ONE_COLUMN)
    batch = make_random_batch(ONE_COLUMN, 30, torch.float32)
    torch.manual_seed(1)
    first, second = network(batch), network(batch)
    torch.manual_seed(1)
    assert torch.equal(network(batch), first)
    assert not torch.equal(first, second)


@pytest.mark.slow
@parametrize_each_component_once
def test_satrans_exports_with_dynamic_batch_size(encoder, attention):
    network = reference.randomize_parameters(
        SATrans(encoder, attention, layers=1).build_network(TWO_COLUMNS)
    ).eval()
    dynamic_shapes = Embedded(*[{0: torch.export.Dim("rows")}] * 4)
    exported = torch.export.export(
        network, (make_random_batch(TWO_COLUMNS, 2),), dynamic_shapes=(dynamic_shapes,)
    ).module(check_guards=False)
    for batch in (make_random_batch(TWO_COLUMNS, 1), make_random_batch(TWO_COLUMNS, 33)):
        torch.testing.assert_close(exported(batch), network(batch))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"encoder": "ie"}, {"attention": "meta"}, {"layers": 0}, {"heads": 0}, {"field_offset": -1}]
)
def test_invalid_option_raises_with_option_name(options):
    with pytest.raises(SettingsError, match=next(iter(options))):
        SATrans(**options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"layers": 2, "hidden_units": (), "field_offset": 0}], ids=["defaults", "published"]
)
def test_satrans_learns_scenario_specific_interaction(options):
    frame = synthetic_clicks(12_000).frame.select(*SCENARIO_PAIR, "scenario", "click")
    data = CTRDataModule(train=frame, label="click", scenario="scenario", batch_size=256, click_stats=False)
    untrained = SATrans(embedding_dim=8, lr=0.01, patience=None, averaging=0.5, **options)
    model = train_model(untrained, data, max_epochs=5)

    def compute_pair_effect(scenario):
        """Return the logit effect of the age_band × slot interaction. Its mean over scenarios is 0."""
        rows = pl.DataFrame(
            {
                "age_band": ["young", "adult"] * 2,
                "slot": ["top", "upper", "upper", "top"],
                "scenario": scenario,
            }
        )
        probability = model.predict(rows)
        return np.log(probability / (1 - probability)) @ [0.5, 0.5, -0.5, -0.5]

    assert compute_pair_effect("feed") > 0.6
    assert compute_pair_effect("search") < -0.6
    assert (
        compute_pair_effect("search") < compute_pair_effect("out of vocabulary") < compute_pair_effect("feed")
    )
