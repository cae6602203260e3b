from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch

from lit_ctr import GDCN, LR, AutoInt, CTRDataModule, DCNv2, SATrans
from lit_ctr.data.synthetic import NOISE_COLUMNS, PLANTED_PAIR, SCENARIOS, synthetic_clicks
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.explain import diagnostics
from lit_ctr.explain.permutation import PermutationExplainer
from lit_ctr.nn.cross import GatedCrossStack
from lit_ctr.preprocessor import Preprocessor
from lit_ctr.sources import open_source
from tests.helpers import make_click_frame, train_model

MODEL_OPTIONS = {
    "embedding_dim": 8,
    "lr": 0.01,
    "embedding_lr": 0.02,
    "embedding_l2": 1e-4,
    "embedding_init": 0.1,
    "patience": None,
}
LAYOUT = diagnostics.FieldLayout(["a", "b"], [1, 2])


def permute_column(encoder, encoded, column):
    return PermutationExplainer(SimpleNamespace(require_encoder=lambda: encoder), encoded).permute_columns(
        column
    )


def train_on_injected_interaction(model, columns, cache_directory, epochs):
    train = make_click_frame(12_000).select(*PLANTED_PAIR, *columns, "scenario", "click")
    data = CTRDataModule(
        train,
        label="click",
        scenario="scenario",
        batch_size=256,
        click_stats=False,
        cache_dir=cache_directory,
    )
    return train_model(model, data, max_epochs=epochs)


@pytest.fixture(scope="module")
def gdcn(tmp_path_factory):
    torch.manual_seed(0)
    model = GDCN("cross", cross_layers=2, **MODEL_OPTIONS)
    return train_on_injected_interaction(
        model, ["price", "tags", *NOISE_COLUMNS], tmp_path_factory.mktemp("cache"), epochs=3
    )


@pytest.fixture(scope="module")
def explanation(gdcn):
    return gdcn.explain(make_click_frame(1500, seed=1))


@pytest.mark.slow
def test_interactions_and_importance_find_the_injected_interaction(explanation):
    assert set(explanation.interactions.row(0)[:2]) == set(PLANTED_PAIR)
    assert set(explanation.importance["column"][:2]) == set(PLANTED_PAIR)
    assert explanation.importance.filter(pl.col("column").is_in(NOISE_COLUMNS))["auc_drop"].abs().max() < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["strength", "per_weight", "on_data"])
def test_cross_strength_finds_the_injected_interaction(explanation, metric):
    pairs = explanation.cross_strength.filter(pl.col("layer") == 1, pl.col("target") != pl.col("source"))
    assert set(pairs.top_k(1, by=metric).select("target", "source").row(0)) == set(PLANTED_PAIR)


@pytest.mark.slow
def test_attention_finds_the_injected_interaction(tmp_path):
    torch.manual_seed(0)
    attention_only = SATrans(
        layers=1, heads=1, dropout=0.0, hidden_units=(), field_offset=0, averaging=0.5, **MODEL_OPTIONS
    )
    model = train_on_injected_interaction(attention_only, ["slot", "noise_category"], tmp_path, epochs=6)
    explanation = model.explain(make_click_frame(900, seed=1))
    assert set(explanation.interactions.row(0)[:2]) == set(PLANTED_PAIR)
    assert set(explanation.attention["scenario"]) == {None, *SCENARIOS}
    sums = explanation.attention.group_by("scenario", "layer", "head", "query").agg(pl.sum("attention"))
    np.testing.assert_allclose(sums["attention"], 1, atol=1e-4)
    key_totals = (
        explanation.attention.filter(pl.col("scenario").is_null()).group_by("key").agg(pl.sum("attention"))
    )
    # Attention in either direction between the pair is sufficient.
    assert key_totals.top_k(1, by="attention")["key"].item() in PLANTED_PAIR


@pytest.mark.slow
@pytest.mark.parametrize("click_stats", [True, False])
def test_copy_of_the_label_ranks_first(click_stats):
    train, rows = (make_click_frame(seed=seed).with_columns(x="click") for seed in (0, 1))
    data = CTRDataModule(
        train=train, label="click", categorical=["x"], batch_size=64, click_stats=click_stats
    )
    first, second = (
        train_model(DCNv2(hidden_units=[8], lr=1e-2), data, max_epochs=3)
        .explain(rows)
        .importance[:2]
        .to_dicts()
    )
    assert first["column"] == "x"
    assert first["auc_drop"] > 0.4 > 0.05 > second["auc_drop"]


@pytest.mark.slow
def test_derived_features_are_permuted_with_their_column():
    days = pl.datetime(2024, 1, 1) + pl.duration(hours=7 * pl.int_range(600))
    rows = make_click_frame().with_columns(shown_at=days)
    encoder = CTRDataModule(rows, label="click", scenario=["scenario", "slot"]).prepare()
    (encoded,) = encoder.preprocessor.transform(open_source(rows))
    for name, columns in {
        "shown_at": ["shown_at"],
        "price": ["price"],
        "tags": ["tags"],
        "scenario + slot": ["scenario", "slot"],
    }.items():
        (expected,) = encoder.transform(rows.with_columns(pl.col(columns).gather(pl.int_range(600) - 1)))
        np.testing.assert_equal(encoder.build_inputs(permute_column(encoder, encoded, name)), expected)


@pytest.mark.slow
def test_lookup_hashes_are_permuted_with_their_column():
    rows = make_click_frame()
    encoder = CTRDataModule(rows, label="click").prepare()
    encoder = replace(
        encoder, preprocessor=Preprocessor(encoder.feature_spec.with_entity_columns({"device", "slot"}))
    )
    permuted_rows = rows.with_columns(pl.col("slot").gather(pl.int_range(600) - 1))
    (encoded,), (expected,) = (
        encoder.preprocessor.transform(open_source(table)) for table in (rows, permuted_rows)
    )
    np.testing.assert_array_equal(permute_column(encoder, encoded, "slot")["hashes"], expected["hashes"])


@pytest.mark.slow
def test_column_names_can_contain_special_characters():
    names = {"device": "^user.geo*$", "slot": "*", "price": "field", "scenario": "场景"}
    rows = make_click_frame(200).select(*names, "click").rename(names)
    for model in (GDCN(), SATrans()):
        explanation = train_model(model, CTRDataModule(rows, label="click", scenario="场景")).explain(rows)
        assert set(explanation.importance["column"]) == set(names.values())
        fields = explanation.gates["field"] if explanation.attention is None else explanation.attention["key"]
        assert set(fields) >= set(names.values())


@pytest.mark.slow
def test_additive_model_has_no_interactions_or_layer_diagnostics():
    explanation = train_model(
        LR(), CTRDataModule(train=make_click_frame(), label="click", click_stats=False)
    ).explain(make_click_frame(50))
    assert explanation.interactions["strength"].max() < 1e-6 < explanation.importance["logit_change"].min()
    assert (explanation.cross_strength, explanation.gates, explanation.attention) == (None, None, None)


@pytest.mark.slow
def test_model_without_scenarios_reports_only_overall_attention():
    explanation = train_model(
        AutoInt(layers=1), CTRDataModule(train=make_click_frame(), label="click")
    ).explain(make_click_frame(50))
    assert explanation.attention.select("scenario", "rows").unique().rows() == [(None, 50)]
    assert explanation.attention_differences.is_empty()


@pytest.mark.slow
def test_row_gates_are_independent_of_other_rows_and_of_labels(gdcn, explanation):
    gdcn.train()
    subset = gdcn.explain(make_click_frame(1500, seed=1)[6:8].drop("click"))
    assert gdcn.training
    assert subset.importance.columns == ["column", "logit_change"]
    expected = [explanation.row_gates.filter(row=row)["gate"] for row in (7, 8)]
    np.testing.assert_allclose(subset.row_gates.filter(row=1)["gate"], expected[0], atol=1e-6)
    np.testing.assert_allclose(subset.gates["gate"], (expected[0] + expected[1]) / 2, atol=1e-6)


@pytest.mark.slow
def test_rows_that_permutation_cannot_change_raise(gdcn):
    row = make_click_frame(1)
    for rows in (row, row.drop("click")):
        with pytest.raises(DataError, match="only 1 row"):
            gdcn.explain(rows)
    copies = pl.concat([row] * 4)
    different_labels = copies.with_columns(click=pl.Series([0, 1, 0, 1]))
    unseen_ids = copies.drop("click").with_columns(device=pl.Series(["w", "x", "y", "z"]))
    for rows in (copies, different_labels, unseen_ids):
        with pytest.raises(DataError, match="all 4 sampled rows have the same model inputs"):
            gdcn.explain(rows)


def test_cross_strength_and_gates_match_closed_form_values():
    cross = GatedCrossStack(3, layers=1).requires_grad_(False)
    cross.weights[0].zero_()[0, 1:] = torch.tensor([3.0, 4.0])  # Crosses field b into field a.
    cross.weights[0][3 + 2, 0] = 100  # Field a saturates the gate of b's second element.
    embeddings = torch.tensor([[1.0, 1.0, 0.0], [5.0, -1.0, 0.0]])
    strength = diagnostics.compute_cross_strength(cross, LAYOUT, [embeddings]).filter(pl.col("strength") > 0)
    assert strength.rows() == [(1, "a", "b", 5, pytest.approx(5 / 2**0.5), pytest.approx(2 * 3))]
    by_field, by_bit = diagnostics.compute_mean_gates(cross, LAYOUT, embeddings.split(1))
    assert by_field.rows() == [(1, "a", 0.5), (1, "b", 0.75)]
    assert by_bit.rows() == [(1, "a", 0, 0.5), (1, "b", 0, 0.5), (1, "b", 1, 1.0)]


def test_attention_is_averaged_per_scenario_and_small_scenarios_are_excluded():
    scenario = np.repeat([1, 2, 3], [60, 39, 1])
    attention_to_a = torch.tensor([0.0, 0.9, 0.2, 1.0])[scenario]
    maps = torch.full((100, 1, 1, 2, 2), 0.5)
    maps[:, 0, 0, 1] = torch.stack([attention_to_a, 1 - attention_to_a], dim=1)
    attention = diagnostics.compute_mean_attention(LAYOUT, maps.split(7), scenario, ["x", "y", "z"])
    assert attention.filter(query="b", key="a")["attention"].to_list() == pytest.approx([0.628, 0.9, 0.2, 1])
    largest_difference = (
        diagnostics.compute_attention_differences(attention).filter(key="a").row(0, named=True)
    )
    assert (
        largest_difference["query"],
        largest_difference["highest_in"],
        largest_difference["lowest_in"],
    ) == ("b", "x", "y")
    assert largest_difference["gap"] == pytest.approx(0.7)


@pytest.mark.slow
def test_sample_is_uniform_over_the_input():
    model = train_model(AutoInt(layers=1))
    rows = pl.concat(make_click_frame(3000).with_columns(scenario=pl.lit(name)) for name in SCENARIOS[:2])
    counts = (
        model.explain(rows, max_rows=400).attention.select("scenario", "rows").unique(maintain_order=True)
    )
    assert counts["rows"].to_list() == pytest.approx([400, 200, 200], abs=45)


def test_importance_uses_sample_weights():
    rows = make_click_frame(200).with_columns(w=1.0)
    model = train_model(LR(), CTRDataModule(rows, label="click", weight="w"))
    flipped = rows.with_columns(click=1 - pl.col("click"))
    padded_inputs = [pl.concat([rows, other.with_columns(w=0.0)]) for other in (rows, flipped)]
    assert model.explain(padded_inputs[0]).importance.equals(model.explain(padded_inputs[1]).importance)
    with pytest.raises(DataError, match="'w' is 0 in every row"):
        model.explain(rows.with_columns(w=0.0))


@pytest.mark.slow
def test_invalid_input_raises(gdcn):
    with pytest.raises(DataError, match="no rows"):
        gdcn.explain(make_click_frame().clear())
    with pytest.raises(DataError, match="device"):
        gdcn.explain(make_click_frame().drop("device"))
    with pytest.raises(SettingsError, match="max_rows"):
        gdcn.explain(make_click_frame(), max_rows=0)
    with pytest.raises(SettingsError, match="seed"):
        gdcn.explain(make_click_frame(), seed=-1)


@pytest.mark.slow
def test_point_in_time_features_are_replayed_and_permuted_with_their_column():
    def make_rows(days):
        return synthetic_clicks(3000, items=20, days=days).frame.select(
            "time", "item_id", "noise_category", "click"
        )

    model = train_model(
        LR(lr=0.03), CTRDataModule(make_rows(range(3)), time="time", batch_size=128), max_epochs=3
    )
    rows = make_rows(range(3, 5))  # The items are unseen, so only their statistics are predictive.
    initial_importance = model.explain(rows).importance
    assert initial_importance["column"][0] == "item_id"
    assert initial_importance["auc_drop"][0] > 0.05
    model.observe(rows)
    assert model.explain(rows).importance.equals(initial_importance)


def test_label_selects_the_task_to_explain():
    rows = make_click_frame(1500).select("device", "price", "click", phone=pl.col("device") == "phone")
    rows = rows.with_columns(phone=pl.when(pl.int_range(1500) % 7 > 0).then("phone"))
    data = CTRDataModule(rows, label=["click", "phone"], categorical="device", batch_size=128)
    model = train_model(LR(lr=0.05), data, max_epochs=3)
    assert model.explain(rows, label="phone").importance.filter(column="device")["auc_drop"].item() > 0.3
    assert model.explain(rows).importance["column"][0] == "price"
    with pytest.raises(SettingsError, match="not 'like'"):
        model.explain(rows, label="like")
