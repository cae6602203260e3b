"""Monotone constraints hold for random weights, in every architecture and through every input path."""

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

from lit_ctr import GDCN, CTRModel, list_models
from lit_ctr.columns import EncoderSettings
from lit_ctr.data.synthetic import synthetic_clicks
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.sources import open_source
from lit_ctr.training.registry import get_model_class
from tests.news_data import make_news_data

pytestmark = pytest.mark.filterwarnings("ignore::lit_ctr.scoring.DriftWarning")

CONSTRAINTS = {"price": -1, "stars": 1}
EXTREMES = [-np.inf, -1e300, -1e9, -1.0, 0.0, 1e-30, 1e9, 1e300, np.inf]
GRIDS = {
    "price": sorted([*EXTREMES, *np.geomspace(0.5, 500, 20)]),
    "stars": sorted([*EXTREMES, *np.arange(0.5, 7, 0.5)]),
    "rating": sorted([*EXTREMES, *np.linspace(0.05, 0.95, 7)]),
}
MULTI_TASK_SETTINGS = {
    "label": ["click", "like", "watch_seconds"],
    "amounts": ["watch_seconds"],
    "given": {"like": "click", "watch_seconds": "click"},
    "position": "slot",
    "ignore": ["long_view", "request_id"],
    "time": "time",
    "history": {"user_id": "item_id"},
}


def make_rows(**options):
    """Add `stars`, five integers with missing values, which inference alone would make categorical."""
    frame = synthetic_clicks(600, **options).frame
    stars = np.random.default_rng(0).choice([1, 2, 3, 4, 5, np.nan], len(frame))
    return frame.with_columns(stars=pl.Series(stars, nan_to_null=True).cast(pl.Int64))


ROWS, FEED_ROWS, NEWS = make_rows(), make_rows(days=range(2), feed=True), make_news_data(60)


def fit_encoder(rows, constrained_columns, tables=None, **settings):
    settings = EncoderSettings(monotone_constraints=list(constrained_columns), **settings)
    tables = {key: open_source(table) for key, table in (tables or {}).items()}
    encoder = Encoder.fit(rows, settings, tables=tables)
    return encoder.fit_statistics(next(encoder.preprocessor.transform(open_source(rows), labeled=True)))


@pytest.fixture(scope="module")
def encoder():
    return fit_encoder(ROWS, CONSTRAINTS, scenario="scenario")


@pytest.fixture(scope="module")
def feed_encoder():
    return fit_encoder(FEED_ROWS, CONSTRAINTS, scenario="scenario", **MULTI_TASK_SETTINGS)


@pytest.fixture(scope="module")
def news_encoder():
    return fit_encoder(NEWS.log, ["rating"], NEWS.tables, time="time", history_length=8)


def build_random_model(model_class, encoder, constraints=CONSTRAINTS, **options):
    model = model_class(monotone_constraints=constraints, **options)
    model.build(encoder)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    return model.eval()


def predict_grid(model, rows, column, **options):
    """Return the predictions for each of `rows` at each value of `GRIDS[column]`: (rows, values, labels)."""
    values = pl.DataFrame({column: GRIDS[column]})
    grid = rows.drop(column, strict=False).join(values, how="cross", maintain_order="left_right")
    return model.predict(grid, **options).reshape(len(rows), len(values), -1)


def assert_monotone(predictions, direction):
    """Assert that no step opposes `direction` beyond float32 rounding, and that the column has an effect."""
    steps = direction * np.diff(predictions, axis=1) / predictions[:, 1:]
    assert steps.min() >= -1e-5
    assert np.median(steps.sum(1)) > 0.01


@pytest.mark.parametrize("name", list_models())
def test_every_architecture_is_monotone_with_random_weights(name, encoder):
    model = build_random_model(get_model_class(name), encoder)
    for column, direction in CONSTRAINTS.items():
        assert_monotone(predict_grid(model, ROWS.sample(8, seed=0), column), direction)


@pytest.mark.parametrize("name", list_models())
def test_ensemble_is_monotone_in_every_conditional_and_continuous_label(name, feed_encoder):
    model = build_random_model(get_model_class(name), feed_encoder, ensemble_size=2)
    for column, direction in CONSTRAINTS.items():
        assert_monotone(predict_grid(model, FEED_ROWS.tail(4), column), direction)


def test_unconstrained_model_fails_the_monotonicity_assertion(encoder):
    model = build_random_model(GDCN, encoder, {"price": 0, "stars": 1})
    with pytest.raises(AssertionError):
        assert_monotone(predict_grid(model, ROWS.head(8), "price"), -1)


class OscillatingNetwork(nn.Module):
    def forward(self, embedded):
        return (20 * embedded.flat).sin().mean(1) + embedded.first_order.cos()


class OscillatingModel(CTRModel):
    first_order = True

    def build_network(self, shape):
        return OscillatingNetwork()


@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_user_defined_network_is_monotone(encoder, precision):
    model = build_random_model(OscillatingModel, encoder)
    assert_monotone(predict_grid(model, ROWS.head(8), "price", precision=precision), -1)


def test_effect_depends_on_unconstrained_and_on_constrained_columns(encoder):
    model = build_random_model(GDCN, encoder)
    row = ROWS.head(1).with_columns(stars=pl.lit(1), item_id=pl.lit("i0"))
    rows = pl.concat([row, row.with_columns(item_id=pl.lit("i1")), row.with_columns(stars=pl.lit(5))])
    logits = torch.tensor(predict_grid(model, rows, "price")).double().logit()
    effects = (logits[:, 0] - logits[:, -1]).flatten()
    assert ((effects[1:] - effects[0]).abs() > 1e-3).all()


def test_missing_value_is_distinct_from_the_median(encoder):
    model = build_random_model(GDCN, encoder)
    median, missing = (
        model.predict(ROWS.head(8).with_columns(price=pl.lit(price, pl.Float64)))
        for price in (ROWS["price"].median(), None)
    )
    assert np.abs(median - missing).mean() > 0.005


@pytest.mark.parametrize("name", ["GDCN", "DIN", "DIEN", "BST", "HSTU"])
def test_table_attribute_is_monotone_even_if_the_history_contains_the_item(name, news_encoder):
    model = build_random_model(get_model_class(name), news_encoder, {"rating": 1})
    readers = NEWS.users.filter(pl.col("read").list.len() > 1).head(8)
    rows = readers.select("user", article=pl.col("read").list.last(), time=NEWS.log["time"].max())
    assert_monotone(predict_grid(model, rows, "rating"), 1)
    predictions = []
    for rating in (-1.0, 0.3, 0.31, 0.7, 2.0):
        model.update_table("article", NEWS.articles.with_columns(rating=rating))
        predictions.append(model.predict(rows))
        overridden = model.predict(rows.with_columns(rating=-1.0))
        np.testing.assert_allclose(overridden, predictions[0], rtol=1e-6)
    assert_monotone(np.stack(predictions, axis=1), 1)


@pytest.mark.parametrize("to_timestamp", [pl.from_epoch, lambda seconds: seconds], ids=["datetime", "unix"])
def test_table_timestamp_is_constrained_through_its_age(to_timestamp):
    start, end = NEWS.log["time"].min(), NEWS.log["time"].max()
    published = pl.Series("published", start - 4001 * (np.arange(len(NEWS.articles)) % 50))
    tables = {"article": NEWS.articles.with_columns(to_timestamp(published))}
    encoder = fit_encoder(NEWS.log, ["published"], tables, time="time", history={"user": "article"})
    features = encoder.feature_spec.features
    assert [feature.kind for feature in features if feature.column == "published"] == ["age"]

    model, month = build_random_model(GDCN, encoder, {"published": 1}), 30 * 86_400
    ages = np.array([2 * month, *range(250_000, -1, -25_000), -1, -month])
    values = pl.DataFrame({"published": to_timestamp(pl.Series(end + month - ages))})
    rows = NEWS.log.tail(8).with_columns(time=end + month)
    grid = rows.join(values, how="cross", maintain_order="left_right")
    assert_monotone(model.predict(grid).reshape(len(rows), len(ages), 1), 1)


def test_constrained_timestamp_that_is_later_than_its_rows_is_still_excluded():
    last_click = pl.from_epoch(pl.Series(NEWS.log["time"].max() + 4001 * np.arange(len(NEWS.users))))
    tables = {"user": NEWS.users.select("user", last_click=last_click)}
    with pytest.raises(SettingsError, match=r"'last_click', which is not an input .*may leak labels"):
        GDCN(monotone_constraints={"last_click": 1}).build(
            fit_encoder(NEWS.log, ["last_click"], tables, time="time")
        )


def test_group_column_can_be_constrained():
    rows = ROWS.drop_nulls("stars")
    model = build_random_model(GDCN, fit_encoder(rows, ["stars"], group="stars"), {"stars": 1})
    assert_monotone(predict_grid(model, rows.head(8), "stars"), 1)


def test_weights_are_independent_of_key_order_and_survive_vocabulary_growth(encoder):
    model = build_random_model(GDCN, encoder)
    reordered = build_random_model(GDCN, encoder, {"Stars": 1, "price": -1})
    reordered.load_state_dict(model.state_dict())
    reordered.build(encoder.extend(ROWS.head(20).with_columns(scenario=pl.lit("map"))))
    np.testing.assert_allclose(reordered.predict(ROWS.head(20)), model.predict(ROWS.head(20)), rtol=1e-5)


@pytest.mark.slow
def test_training_pass_compiles_to_one_graph_and_reaches_every_parameter(encoder):
    torch.compiler.reset()
    model = build_random_model(GDCN, encoder, dropout=0.0, optimizer="dense").train()
    batch = model.to_tensors(next(encoder.transform(ROWS.head(32), labeled=True)))
    loss = torch.compile(model.compute_batch_loss, fullgraph=True, backend="eager")(batch)
    torch.testing.assert_close(loss, model.compute_batch_loss(batch))
    loss.backward()
    assert all(weight.grad.any() for weight in model.monotone.parameters())


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        ([True, False], {}),
        ([0, 1], {"numeric_encoding": "log_squared"}),
        ([*map(str, range(40)), "unknown"], {}),
        (["$0.50", "$1,200.00"], {}),
        ([0, *range(1_700_000_000, 1_700_900_000, 9000)], {}),
    ],
)
def test_constraint_overrides_type_inference(values, settings):
    rows = ROWS.select("item_id", "click", price=pl.Series(values * len(ROWS)).head(len(ROWS)))
    encoder = fit_encoder(rows, ["price"], **settings)
    model = build_random_model(GDCN, encoder, {"price": -1})
    assert_monotone(predict_grid(model, rows.head(4), "price"), -1)
    assert np.isfinite(model.predict(rows)).all()


@pytest.mark.parametrize("value", [3.0, None])
def test_constant_column_has_no_effect(value):
    rows = ROWS.select("item_id", "click", price=pl.lit(value, pl.Float64))
    model = build_random_model(GDCN, fit_encoder(rows, ["price"]), {"price": -1})
    assert np.ptp(predict_grid(model, rows.head(4), "price"), axis=1).max() < 1e-6


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ([-1, 1], "must be a dict from column name"),
        ({0: 1}, "must be a dict from column name"),
        ({"price": 2}, r"\['price'\] must be 1 .* not 2"),
        ({"price": True}, "not True"),
        ({"price": "down"}, "not 'down'"),
        ({"price": 1, "Price": -1}, "name the same column"),
    ],
)
def test_invalid_option_raises(constraints, message):
    with pytest.raises(SettingsError, match=message):
        GDCN(monotone_constraints=constraints)


@pytest.mark.parametrize(
    ("column", "settings", "message"),
    [
        ("prize", {}, "no column 'prize', named in `monotone_constraints`"),
        ("device", {}, "'device', which is not numeric: it has the value 'desktop'"),
        ("tags", {}, "'tags', which is not numeric"),
        ("click", {}, r"not an input \(label\)"),
        ("price", {"ignore": "price"}, r"not an input \(ignored\)"),
        ("price", {"features": "device"}, r"not an input \(not in `features`\)"),
        ("stars", {"scenario": "stars"}, "used in `scenario`"),
        ("stars", {"categorical": "stars", "numeric": "stars"}, "used in `categorical`"),
        ("stars", {"tables": {"stars": pl.DataFrame({"stars": [1, 2], "tier": ["a", "b"]})}}, "in `tables`"),
    ],
)
def test_unknown_or_non_numeric_column_raises(column, settings, message):
    with pytest.raises((DataError, SettingsError), match=message):
        GDCN(monotone_constraints={column: 1}).build(fit_encoder(ROWS, [column], **settings))


def test_encoder_that_was_fitted_without_the_constraint_raises():
    model = GDCN(monotone_constraints=CONSTRAINTS)
    with pytest.raises(SettingsError, match=r"encoded as categorical.*list 'stars' in its `numeric` option"):
        model.build(fit_encoder(ROWS, []))
    assert model.encoder is None
