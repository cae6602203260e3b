"""Tests of `predict_contributions`, against Shapley values that are computed from `predict` on raw rows."""

import math
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from lit_ctr import DIN, FM, GDCN, LR, CTRDataModule, Scorer, from_pretrained
from lit_ctr.columns import FIRST_TOKEN_INDEX
from lit_ctr.columns.numeric import QuantileGrid
from lit_ctr.data.synthetic import synthetic_clicks
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.schema import MISSING_INDEX, OOV_INDEX
from lit_ctr.scoring import contributions as contributions_module
from lit_ctr.scoring.background import build_background, compute_quantiles
from tests.helpers import make_click_frame
from tests.news_data import make_news_data

pytestmark = pytest.mark.filterwarnings("ignore::lit_ctr.scoring.DriftWarning")

RELEASED = Path(__file__).parents[1] / "released"
# Scenarios with very different click rates get statistics for their pairs with the ids.
CLICKS = make_click_frame(1500).with_columns(
    click=pl.when(scenario="feed").then(pl.col("price") > pl.col("price").quantile(0.2)).otherwise("click")
)
EXHAUSTIVE = 10**6


def build_random_model(model, train, **data_options):
    """Return `model` with random weights that are large enough for its columns to interact."""
    model.build(CTRDataModule(train=train, val_fraction=0, **data_options).prepare())
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(std=0.2)
    return model.eval()


def to_logits(probabilities):
    probabilities = probabilities.astype(np.float64)
    return np.log(probabilities / (1 - probabilities))


def compute_exact_values(model, row, background):
    """Return the Shapley value of each column of `row`, and the bias, by the definition."""
    columns = list(row)
    coalitions = list(product([False, True], repeat=len(columns)))
    mixed_rows = [
        {
            column: (row if is_member else other)[column]
            for column, is_member in zip(columns, coalition, strict=True)
        }
        for coalition in coalitions
        for other in background
    ]
    mean_logits = to_logits(model.predict(mixed_rows)).reshape(len(coalitions), -1).mean(axis=1)
    payoffs = dict(zip(coalitions, mean_logits, strict=True))
    values = {"bias": mean_logits[0]}
    for index, column in enumerate(columns):
        values[column] = sum(
            (payoffs[*coalition[:index], True, *coalition[index + 1 :]] - payoff)
            / (len(columns) * math.comb(len(columns) - 1, sum(coalition)))
            for coalition, payoff in payoffs.items()
            if not coalition[index]
        )
    return values


@pytest.fixture(scope="module")
def model():
    return build_random_model(GDCN(hidden_units=[8]), CLICKS, scenario="scenario")


@pytest.fixture(scope="module")
def news():
    return make_news_data(100)


def test_values_are_exact_with_statistics_lists_and_scenarios(model):
    assert model.encoder.target_encoder.pairs
    rows = CLICKS.drop("click").head(3).to_dicts()
    actual = model.predict_contributions(rows[:1], background=rows[1:], max_evaluations=EXHAUSTIVE)
    assert actual.columns == [*rows[0], "bias"]
    assert actual.row(0, named=True) == pytest.approx(
        compute_exact_values(model, rows[0], rows[1:]), abs=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("overridden_columns", [[], ["read", "author"]])
def test_values_are_exact_with_tables_histories_and_time(news, overridden_columns):
    options = {"tables": news.tables, "time": "time", "history": {"user": "article"}, "min_count": 8}
    model = build_random_model(DIN(hidden_units=[8]), news.log, **options)
    assert len(model.encoder.schema.histories) == 2
    joined = news.log.join(news.users, "user").join(news.articles, "article").drop("click").sort("time")
    joined = joined.filter(pl.col("read").list.len() > 4).gather([-1, -9, -17])
    rows = joined.select("time", "user", "article", *overridden_columns)
    actual = model.predict_contributions(rows[0], background=joined[1:], max_evaluations=EXHAUSTIVE)
    expected = compute_exact_values(model, joined.row(0, named=True), joined[1:].to_dicts())
    assert actual.row(0, named=True) == pytest.approx(expected, abs=1e-5)


def test_one_pair_of_permutations_is_exact_for_pairwise_interactions():
    model, rows = build_random_model(FM(), CLICKS, click_stats=False), CLICKS.head(2)
    exact = model.predict_contributions(rows, background=CLICKS.tail(2), max_evaluations=EXHAUSTIVE)
    sampled = model.predict_contributions(rows, background=CLICKS.tail(2), max_evaluations=1)
    np.testing.assert_allclose(sampled, exact, atol=1e-5)


def test_sampling_error_is_small_and_decreases_with_max_evaluations(model):
    one_pair, default, exact = (
        model.predict_contributions(
            CLICKS.head(5), background=CLICKS.tail(2), max_evaluations=count
        ).to_numpy()
        for count in (1, None, EXHAUSTIVE)
    )
    assert 0 < np.linalg.norm(default - exact) < 0.5 * np.linalg.norm(one_pair - exact)
    assert np.linalg.norm(default - exact) < 0.1 * np.linalg.norm(exact[:, :-1])


def test_rows_sum_to_their_logits_and_do_not_depend_on_other_rows_or_the_block_size(model, monkeypatch):
    rows = make_click_frame(40, seed=1)
    contributions = model.predict_contributions(rows)
    assert contributions["bias"].n_unique() == 1
    np.testing.assert_allclose(contributions.sum_horizontal(), to_logits(model.predict(rows)), atol=1e-5)
    assert contributions.equals(model.predict_contributions(rows))
    monkeypatch.setattr(contributions_module, "BLOCK_EVALUATIONS", 100)
    np.testing.assert_allclose(model.predict_contributions(rows[[37, 2]]), contributions[[37, 2]], atol=1e-5)
    assert model.predict_contributions(rows.clear()).schema == contributions.schema


def test_column_without_an_effect_gets_zero():
    model = build_random_model(GDCN(hidden_units=[8]), CLICKS)
    field_index = model.embedding.shape.names.index("price")
    model.embedding.get_embedding_weight(field_index).zero_()
    model.embedding.get_dense_weight(field_index).zero_()
    magnitudes = model.predict_contributions(CLICKS.head(10)).select(pl.all().abs().max())
    assert magnitudes["price"].item() < 1e-6 < 1e-3 < magnitudes.drop("price").min_horizontal().item()


def test_default_background_centers_the_contributions_on_the_training_set():
    rng = np.random.default_rng(0)
    train = pl.DataFrame(
        {
            "device": rng.choice(["phone", "tablet", None], 2000, p=[0.75, 0.125, 0.125]).tolist(),
            "is_test": rng.choice(["no", "yes"], 2000, p=[0.995, 0.005]),
            "price": pl.Series(np.where(rng.random(2000) < 0.25, np.nan, rng.random(2000)), nan_to_null=True),
            "click": rng.integers(2, size=2000),
        }
    )
    model = build_random_model(LR(), train, buckets=4)
    model.save_pretrained("saved")
    contributions = from_pretrained("saved").predict_contributions(train.head(500))
    for column in ("device", "price"):
        assert abs(contributions[column].mean()) < 0.2 * contributions[column].std()
    assert contributions["is_test"].filter(train["is_test"].head(500) == "no").abs().max() < 1e-6


def test_default_background_centers_an_id_whose_values_are_all_rare():
    rng = np.random.default_rng(0)
    users, effects = rng.integers(200, size=4000), rng.normal(size=200)
    clicks = rng.random(4000) < 1 / (1 + np.exp(-effects[users]))
    train = pl.DataFrame({"user": [f"u{user}" for user in users], "click": clicks})
    model = build_random_model(LR(), train, click_stats=False)
    weights = model.embedding.get_first_order_weight(0)
    tokens = model.encoder.feature_spec.vocabularies["user"].tokens
    weights[FIRST_TOKEN_INDEX:, 0] = torch.tensor([effects[int(token[1:])] for token in tokens])
    weights[OOV_INDEX] = -3
    contributions = model.predict_contributions(train)["user"]
    assert abs(contributions.mean()) < 0.2 * contributions.std()


def test_large_background_is_sampled_uniformly():
    model = build_random_model(LR(), CLICKS.select("price", "device", "click"))
    background, evaluation_counts = pl.concat([CLICKS] * 50).sort("price"), []
    predict_labels = model.predict_labels

    def count_evaluations(arrays):
        evaluation_counts.append(len(arrays["ids"]))
        return predict_labels(arrays)

    predictor = model.predictor().copy_with_forward(count_evaluations)
    contributions = predictor.predict_contributions(CLICKS.head(1), background=background)
    assert sum(evaluation_counts) < 1000
    logits = to_logits(model.predict(CLICKS))
    assert contributions["bias"].item() == pytest.approx(logits.mean(), abs=0.3 * logits.std())
    assert contributions.sum_horizontal().item() == pytest.approx(logits[0], abs=1e-5)
    assert contributions.equals(model.predict_contributions(CLICKS.head(1), background=background))


def test_quantiles_account_for_tied_values():
    numbers, counts = np.arange(104.0), np.r_[600, 50, 150, 100, np.ones(100, int)]
    levels = np.array([0.01, 0.59, 0.61, 0.66, 0.79, 0.81, 0.89, 0.9505, 0.9995])
    quantiles = compute_quantiles(QuantileGrid.fit(numbers, counts, 32), levels)
    assert quantiles.tolist() == [0, 0, 1, 2, 2, 3, 3, 54, 103]


def test_numeric_table_key_is_an_id_in_the_background_and_has_no_partial_dependence():
    train = CLICKS.select("click", item=pl.int_range(1500) % 300)
    items = pl.DataFrame({"item": range(300), "tags": [["a"], ["a", "b"]] * 150})
    model = build_random_model(LR(), train, categorical=["item"], numeric=["item"], tables={"item": items})
    codes, columns = build_background(model.encoder, 8)["codes"], model.encoder.feature_spec.index_columns
    stored_indices = {index for index, _ in model.encoder.index_frequencies["item"]}
    assert set(codes[:, columns["item"].start]) <= stored_indices - set(range(FIRST_TOKEN_INDEX))
    assert model.explain(train.head(20)).partial_dependence is None


@pytest.mark.parametrize("table_time", [None, {"article": "valid_from"}])
def test_background_has_the_content_of_current_table_rows_and_no_history(news, table_time):
    articles = news.articles.with_columns(valid_from=news.log["time"].min()) if table_time else news.articles
    tables = news.tables | {"article": articles}
    model = build_random_model(LR(), news.log, tables=tables, table_time=table_time, time="time")
    background, spec = build_background(model.encoder, 8), model.encoder.feature_spec
    assert MISSING_INDEX not in background["codes"][:, spec.index_columns["tags"].start]
    assert not any(array.any() for name, array in background.items() if "read" in name)
    vectors = background["values"][:, spec.value_columns["embedding"]]
    assert len(np.unique(vectors, axis=0)) > 4

    model.update_table("article", articles.head(100))
    np.testing.assert_array_equal(build_background(model.encoder, 8)["values"], background["values"])
    model.update_table("article", articles.with_columns(embedding=[1.0] * 6))
    vectors = build_background(model.encoder, 8)["values"][:, spec.value_columns["embedding"]]
    assert len(np.unique(vectors, axis=0)) == 1


def test_deleted_id_leaves_the_background():
    model = build_random_model(LR(), CLICKS.with_columns(user_id=pl.Series(["a", "a", "b"] * 500)))
    column = model.encoder.feature_spec.index_columns["user_id"].start
    assert OOV_INDEX not in build_background(model.encoder, 6)["codes"][:, column]
    model.delete_entity("user_id", "a")
    assert (build_background(model.encoder, 6)["codes"][:, column] == OOV_INDEX).sum() == 4


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (["bias"], ["input_bias"]),
        (["bias", "input_bias", "^.*$"], ["input_input_bias", "input_bias", "^.*$"]),
    ],
)
def test_input_column_named_bias_is_renamed(columns, expected):
    train = pl.DataFrame(dict(zip(columns, CLICKS["device", "price", "slot"], strict=False)))
    model = build_random_model(LR(), train.with_columns(CLICKS["click"]))
    contributions = model.predict_contributions(train.head(9))
    assert contributions.columns == [*expected, "bias"]
    np.testing.assert_allclose(
        contributions.to_numpy().sum(1), to_logits(model.predict(train.head(9))), atol=1e-5
    )


def test_saturated_prediction_has_finite_contributions():
    model = build_random_model(LR(), CLICKS)
    for base_rate in (-200, 200):
        model.calibration.base_rate.fill_(base_rate)
        assert np.isfinite(model.predict_contributions(CLICKS.head(2)).to_numpy()).all()


def test_row_without_a_time_is_explained_at_the_current_time():
    log = synthetic_clicks(600, days=range(2)).frame.drop("request_id")
    model, rows = build_random_model(GDCN(hidden_units=[8]), log, time="time"), log.drop("time").head(3)
    contributions = model.predict_contributions(rows)
    assert contributions["time"].abs().min() > 0
    np.testing.assert_allclose(contributions.sum_horizontal(), to_logits(model.predict(rows)), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"label": "like"}, SettingsError, "`label` must be one of .*'click'.*not 'like'"),
        ({"max_evaluations": 0}, SettingsError, "`max_evaluations` must be an integer of at least 1, not 0"),
        ({"background": CLICKS.clear()}, DataError, "`background` has no rows"),
        ({"background": CLICKS.drop("price")}, DataError, "price"),
    ],
)
def test_invalid_option_raises(model, options, error, message):
    with pytest.raises(error, match=message):
        model.predict_contributions(CLICKS.head(1), **options)


@pytest.mark.parametrize("name", ["format-1/deepfm", "format-1/dnn", "format-2/satrans", "format-2/din"])
def test_released_model_is_explained(name):
    model, rows = from_pretrained(RELEASED / name), pl.read_csv(RELEASED / name / "../rows.csv").head(4)
    sums = model.predict_contributions(rows).sum_horizontal()
    np.testing.assert_allclose(sums, to_logits(model.predict(rows)), atol=1e-5)


@pytest.mark.slow
@pytest.mark.requires_onnxruntime
def test_released_export_matches_its_model_for_each_label():
    directory = RELEASED / "format-2"
    model, scorer = from_pretrained(directory / "feed"), Scorer(directory / "feed-onnx")
    rows = pl.read_csv(directory / "rows.csv").head(4)
    click, like, watch_seconds = model.predict(rows).T
    expected_sums = {None: to_logits(click), "like": to_logits(like), "watch_seconds": np.log(watch_seconds)}
    for label, expected in expected_sums.items():
        contributions = model.predict_contributions(rows, label)
        np.testing.assert_allclose(contributions.sum_horizontal(), expected, atol=1e-5)
        np.testing.assert_allclose(scorer.predict_contributions(rows, label), contributions, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"numeric_encoding": "log_squared"}])
def test_partial_dependence_is_the_mean_prediction_with_the_column_replaced(options):
    model, rows = build_random_model(GDCN(hidden_units=[8]), CLICKS, **options), CLICKS.head(30)
    curve = model.explain(rows).partial_dependence.filter(column="price")
    assert len(curve) > 5
    assert curve["value"].is_sorted()
    for _, value, prediction in curve.gather_every(5).rows():
        assert prediction == pytest.approx(model.predict(rows.with_columns(price=value)).mean(), abs=1e-6)


def test_constrained_column_has_monotone_partial_dependence_and_contributions():
    model = build_random_model(GDCN(hidden_units=[8], monotone_constraints={"price": -1}), CLICKS)
    curve = model.explain(CLICKS.head(30)).partial_dependence.filter(column="price")
    assert curve["prediction"].diff().max() <= 0 < curve["prediction"].std()
    rows = pl.concat([CLICKS.head(1)] * len(curve)).with_columns(price=curve["value"])
    assert model.predict_contributions(rows)["price"].diff().max() <= 1e-6
