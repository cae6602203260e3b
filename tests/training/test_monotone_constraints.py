"""Monotone constraints in a fit, and in the operations on its result."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from lit_ctr import GDCN, CTRClassifier, CTRDataModule, Scorer, export, from_pretrained, shrink
from lit_ctr.cli import main
from lit_ctr.errors import DataError, SettingsError
from tests.helpers import train_model
from tests.nn.test_monotone import CONSTRAINTS, assert_monotone, predict_grid

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::lit_ctr.scoring.DriftWarning")]

PRICE_SLOPES = {"bargain": 1.5, "luxury": 0.1}


def make_rows(row_count, seed):
    """Clicks decrease with `price`, at a slope that depends on `segment`, and increase with `stars`."""
    rng = np.random.default_rng(seed)
    segment, log_price = rng.choice(list(PRICE_SLOPES), row_count), rng.normal(size=row_count)
    stars = rng.integers(1, 6, row_count)
    logit = 0.4 * (stars - 3) - np.vectorize(PRICE_SLOPES.get)(segment) * log_price
    click = rng.random(row_count) < 1 / (1 + np.exp(-logit))
    return pl.DataFrame({"segment": segment, "price": 20 * np.exp(log_price), "stars": stars, "click": click})


TRAIN, NEW_ROWS = make_rows(4000, seed=0), make_rows(1000, seed=1)


def assert_constraints_hold(model):
    for column, direction in CONSTRAINTS.items():
        assert_monotone(predict_grid(model, NEW_ROWS.head(10), column), direction)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    model = GDCN(monotone_constraints=CONSTRAINTS, ensemble_size=2)
    train_model(model, CTRDataModule(train=TRAIN), max_epochs=6)
    model.save_pretrained(directory := tmp_path_factory.mktemp("monotone") / "model")
    return directory


def test_fit_learns_the_slope_of_each_segment(model_directory):
    model = from_pretrained(model_directory)
    assert_constraints_hold(model)
    for segment, expected in PRICE_SLOPES.items():
        rows = [{"segment": segment, "stars": 3, "price": 20 * np.exp(log_price)} for log_price in (-1, 1)]
        cheap, expensive = torch.tensor(model.predict(rows)).logit()
        assert (cheap - expensive) / 2 == pytest.approx(expected, abs=0.3)


@pytest.mark.requires_onnxruntime
def test_export_is_monotone(model_directory):
    assert_constraints_hold(Scorer(export(from_pretrained(model_directory), "exported")))


def test_incremental_training_on_the_opposite_effect_keeps_the_constraints(model_directory):
    data = CTRDataModule(train=NEW_ROWS.with_columns(price=400 / pl.col("price")), insist=True)
    assert_constraints_hold(train_model(from_pretrained(model_directory), data))


def test_shrink_transfers_the_effect(model_directory):
    model = from_pretrained(model_directory, lr=0, calibrate=False)
    options = {"accelerator": "cpu", "max_epochs": 1, "precision": "32"}
    shrunk = shrink(model, CTRDataModule(train=TRAIN), ratio=0.99, trainer_options=options).model
    assert_constraints_hold(shrunk)
    assert np.abs(shrunk.predict(NEW_ROWS) - model.predict(NEW_ROWS)).mean() < 0.03


@pytest.mark.parametrize("constraints", [None, {"price": -1}, {"price": 1, "stars": 1}])
def test_changing_the_constraints_of_a_trained_model_raises(model_directory, constraints):
    with pytest.raises(SettingsError, match=r"monotone_constraints is .* train a new model"):
        from_pretrained(model_directory, monotone_constraints=constraints)
    model = from_pretrained(model_directory)
    model.hparams["monotone_constraints"] = constraints
    with pytest.raises(SettingsError, match=r"monotone_constraints is .* train a new model"):
        model.build(model.encoder)


def test_adding_a_constraint_to_a_released_model_raises():
    with pytest.raises(SettingsError, match="the saved model has None"):
        from_pretrained(
            Path(__file__).parents[1] / "released/format-2/din", monotone_constraints={"price": -1}
        )


def test_constrained_column_is_checked_for_target_leakage():
    data = CTRDataModule(train=TRAIN.with_columns(dwell=pl.col("click") * pl.col("price")))
    with pytest.raises(DataError, match="leaks through column 'dwell'"):
        train_model(GDCN(monotone_constraints={"dwell": 1}), data)


def test_command_line_fits_with_constraints():
    NEW_ROWS.write_csv("train.csv")
    arguments = ["fit", "--model", "FM", "--model.monotone_constraints", json.dumps(CONSTRAINTS)]
    assert main([*arguments, "--data.train=train.csv", "--trainer.max_epochs=1", "--output=model"]) == 0
    assert_constraints_hold(from_pretrained("model"))


@pytest.mark.parametrize("constraints", [{"price": -1, 2: 1}, [0, -1, 1]])
def test_classifier_accepts_names_indices_and_one_direction_per_column(constraints):
    classifier = CTRClassifier("LR", monotone_constraints=constraints, trainer_options={"max_epochs": 1})
    classifier.fit(NEW_ROWS.drop("click"), NEW_ROWS["click"])
    assert_constraints_hold(classifier.model_)
