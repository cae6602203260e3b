from pathlib import Path

import numpy as np
import polars as pl
import pytest
import yaml
from sklearn.metrics import roc_auc_score

from lit_ctr import CTRDataModule, compare, from_pretrained
from lit_ctr.cli import main
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.sklearn import CTRClassifier

START, ROW_COUNT = 1_700_000_000, 600
ITEMS = pl.DataFrame(
    {
        "item": [f"i{index}" for index in range(40)],
        "brand": ["a", "b"] * 20,
        "tags": [f"t{index % 7}|t{index % 5}" for index in range(40)],
        "published": pl.from_epoch(pl.Series(START - 9000 * np.arange(40))),
    }
)


def make_events(seed=0):
    rng = np.random.default_rng(seed)
    clicks = rng.integers(2, size=ROW_COUNT)
    return pl.DataFrame(
        {
            "time": pl.from_epoch(pl.Series(START + 300 * np.arange(ROW_COUNT))),
            "user": rng.integers(30, size=ROW_COUNT),
            "item": rng.choice(ITEMS["item"], ROW_COUNT),
            "page": rng.choice(["home", "search"], ROW_COUNT),
            "slot": rng.integers(3, size=ROW_COUNT),
            "price": rng.lognormal(size=ROW_COUNT),
            "age": rng.binomial(400, 0.5, ROW_COUNT),
            "vector": rng.normal(size=(ROW_COUNT, 3)),
            "dwell": clicks * rng.lognormal(size=ROW_COUNT),
            "click": clicks,
        }
    )


def prepare_encoder(**options):
    return CTRDataModule(make_events(), tables={"item": ITEMS}, **options).prepare()


def test_only_listed_columns_are_inputs_and_roles_still_apply():
    encoder = prepare_encoder(
        features=["Price", "brand"],
        scenario="page",
        group="user",
        position="slot",
        categorical=["user", "age"],
        numeric=["published"],
    )
    assert encoder.feature_spec.input_columns == ("page", "price", "brand")
    assert encoder.input_columns == ("page", "price", "item")
    assert (encoder.settings.time, encoder.schema.positions) == ("time", ("0", "1", "2"))
    assert encoder.describe().filter(column="dwell")["note"].item() == "not in `features`"


def test_listed_column_is_checked_for_leakage_and_can_be_ignored():
    with pytest.raises(DataError, match="leaks through column 'dwell'"):
        prepare_encoder(features=["price", "dwell"])
    assert prepare_encoder(features=["price", "dwell"], ignore=["dwell"]).input_columns == ("price", "item")


@pytest.mark.parametrize(
    ("features", "error", "message"),
    [
        (["prize"], DataError, "no column 'prize', named in `features`"),
        (["price", "click"], SettingsError, "`features` names 'click', which is listed in `label`"),
        ([], SettingsError, "`features` is empty"),
    ],
)
def test_invalid_allow_list_raises(features, error, message):
    with pytest.raises(error, match=message):
        prepare_encoder(features=features)


@pytest.mark.filterwarnings("error")
def test_warm_start_accepts_new_columns_but_not_another_allow_list():
    encoder, rows = prepare_encoder(features=["price", "brand"]), make_events().with_columns(new=1)
    assert CTRDataModule(rows, features=["brand", "price"]).prepare(encoder).schema == encoder.schema
    for features in (["price"], ["price", "brand", "age"]):
        with pytest.raises(SettingsError, match=r"`features=.* conflicts with this model"):
            CTRDataModule(rows, features=features).prepare(encoder)


def test_column_config_reproduces_the_features_and_pins_their_types():
    data = CTRDataModule(make_events(), tables={"item": ITEMS}, ignore=["dwell"], scenario="page")
    encoder, config = data.prepare(), data.column_config
    assert {"user", "age"} <= set(config["categorical"])
    assert (config["numeric"], config["lists"], config["vectors"]) == (["price", "age"], ["tags"], ["vector"])
    assert prepare_encoder(**config).feature_spec.features == encoder.feature_spec.features
    assert CTRDataModule(make_events(), **config).prepare(encoder).schema == encoder.schema
    other_rows = make_events().with_columns(pl.col("price").round().cast(int).clip(0, 3), new=pl.col("click"))
    other_encoder = CTRDataModule(other_rows, tables={"item": ITEMS}, **config).prepare()
    assert other_encoder.describe()["column", "kind"][:-4].equals(encoder.describe()["column", "kind"][:-3])


@pytest.mark.slow
def test_first_fit_writes_a_config_that_the_cli_accepts():
    make_events().write_parquet("log.parquet")
    command = ["fit", "--model", "LR", "--data.train", "log.parquet", "--trainer.max_steps", "1"]
    assert not main([*command, "--data.features", "[user, price]", "--output", "first"])
    config_path = Path("lightning_logs/version_0/columns.yaml")
    assert yaml.safe_load(config_path.read_text())["data"]["numeric"] == ["price"]
    assert "# Not an input: 'dwell'" in config_path.read_text()
    assert not main([*command, "--config", str(config_path), "--output", "second"])
    first, second = (from_pretrained(name).encoder.feature_spec.features for name in ("first", "second"))
    assert first == second


@pytest.mark.slow
def test_classifier_selects_features_by_name_or_index():
    events = make_events().drop("vector")
    classifier = CTRClassifier("LR", features=["price", 1], trainer_options={"max_steps": 1})
    classifier.fit(events.drop("click"), events["click"])
    assert classifier.model_.encoder.input_columns == ("user", "price")
    expected = classifier.predict_proba(events.drop("click"))
    for inputs in (events["price", "user", "time"], events["time", "user", "price"].to_pandas()):
        np.testing.assert_array_equal(classifier.predict_proba(inputs), expected)
    with pytest.raises(DataError, match="feature names should match"):
        classifier.predict_proba(events.drop("click", "price"))
    test = make_events(seed=1).with_columns(pl.col("time") + pl.duration(days=3), old_score=0.5)
    table = compare(classifier, CTRDataModule(test=test, label="click"), baseline_column="old_score")
    scores = classifier.predict_proba(test["time", "user", "price"])[:, 1]
    assert table["test_auc_unfed"][1] == pytest.approx(roc_auc_score(test["click"], scores), abs=1e-4)
    reused = CTRClassifier("LR", **classifier.column_config_, trainer_options={"max_steps": 1})
    reused.fit(events.drop("click"), events["click"])
    assert reused.model_.encoder.feature_spec.features == classifier.model_.encoder.feature_spec.features


def test_training_rows_that_mix_scalars_and_objects_raise():
    rows = [{"item": "i1", "click": 0}, {"item": {"string": "i3"}, "click": 1}] * 5
    with pytest.raises(DataError, match="column 'item' is a nested object in some rows"):
        CTRDataModule(rows).prepare()
    table = [{"item": "i1", "brand": "a"}, {"item": "i3", "brand": {"string": "b"}}]
    with pytest.raises(DataError, match="column 'brand' is a nested object in some rows"):
        CTRDataModule([row | {"item": "i1"} for row in rows], tables={"item": table}).prepare()
    nullable_rows = [rows[0] | {"item": None}, rows[1]] * 5
    assert "item.string" in CTRDataModule(nullable_rows).prepare().input_columns
