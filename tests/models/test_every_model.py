"""Tests that all models must pass. A new module in lit_ctr/models is discovered automatically."""

import inspect
import math
from functools import cache
from pathlib import Path

import lightning as L
import numpy as np
import polars as pl
import pytest
import torch

import lit_ctr
from lit_ctr import CTRDataModule, from_pretrained, list_models
from lit_ctr.sources import open_source
from lit_ctr.training.module import CTRModel
from lit_ctr.training.registry import get_model_class
from tests.helpers import make_click_frame, train_model

ROOT = Path(__file__).parents[2]
TRAIN, VALIDATION = make_click_frame(1024), make_click_frame(400, seed=1)

parametrize_models = pytest.mark.parametrize("name", list_models())
pytestmark = pytest.mark.filterwarnings("ignore::lit_ctr.scoring.drift.UnknownValuesWarning")


def get_options(name):
    return inspect.signature(get_model_class(name)).parameters


def make_data_module(train=TRAIN, **options):
    options = {"scenario": "scenario", "batch_size": 128} | options
    return CTRDataModule(train=train, val=VALIDATION, label="click", **options)


def encode_batch(model, rows):
    [inputs] = model.encoder.transform(rows, labeled=True)
    return {key: torch.tensor(array) for key, array in inputs.items()}


def build_model(name, encoder, **options):
    L.seed_everything(0, verbose=False)
    model = get_model_class(name)(**options)
    model.build(encoder)
    return model


def compute_gradients(model, batch):
    model.zero_grad()
    model.train().training_step(batch).backward()
    return {key: parameter.grad for key, parameter in model.named_parameters()}


def assert_all_finite(gradients):
    assert [
        key for key, grad in gradients.items() if grad is None or not grad.to_dense().isfinite().all()
    ] == []


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return make_data_module(cache_dir=tmp_path_factory.mktemp("cache")).prepare()


@pytest.fixture(scope="module")
def trained_models(tmp_path_factory):
    """Return a memoized function that trains a model by name, and returns it with its checkpoint path."""
    directory = tmp_path_factory.mktemp("trained")
    data = make_data_module(cache_dir=directory / "cache")

    @cache
    def train_cached(name):
        L.seed_everything(0, verbose=False)
        # Without calibration and averaging, any improvement is due to the trained network.
        model = train_model(get_model_class(name)(lr=5e-3, calibrate=False, averaging=0), data, max_epochs=2)
        model.trainer.save_checkpoint(directory / f"{name}.ckpt")
        return model, directory / f"{name}.ckpt"

    return train_cached


@pytest.mark.slow
@parametrize_models
def test_training_loss_is_lower_than_constant_baseline(name, trained_models):
    model, _ = trained_models(name)
    label, scores = TRAIN["click"].to_numpy(), model.predict(TRAIN)
    rate = label.mean()
    constant_log_loss = -(rate * math.log(rate) + (1 - rate) * math.log(1 - rate))
    assert -np.log(np.where(label, scores, 1 - scores)).mean() < constant_log_loss - 0.005


@pytest.mark.slow
@parametrize_models
def test_every_parameter_has_gradient_for_any_scenario_subset(name, encoder):
    model = build_model(name, encoder)
    no_scenario = TRAIN.head(4).with_columns(scenario=pl.lit(None, pl.String))
    gradients = compute_gradients(model, encode_batch(model, pl.concat([TRAIN.head(64), no_scenario])))
    assert [key for key, grad in gradients.items() if grad is None or not grad.to_dense().any()] == []
    for rows in (TRAIN.filter(scenario="feed").head(8), TRAIN.head(1)):
        assert_all_finite(compute_gradients(model, encode_batch(model, rows)))


@pytest.mark.slow
@parametrize_models
def test_contributions_sum_to_the_logit(name, trained_models):
    (model, _), rows = trained_models(name), VALIDATION.head(2)
    logits = model.predict_contributions(rows).sum_horizontal().to_numpy()
    np.testing.assert_allclose(1 / (1 + np.exp(-logits)), model.predict(rows), rtol=0, atol=1e-6)


@pytest.mark.slow
@parametrize_models
def test_row_score_is_independent_of_batch(name, trained_models):
    model, _ = trained_models(name)
    batch_scores = model.predict(VALIDATION)
    np.testing.assert_allclose(
        model.predict(VALIDATION.reverse().head(30)), batch_scores[::-1][:30], rtol=0, atol=1e-6
    )
    for row in range(3):
        row_score = model.predict(VALIDATION[row])
        assert row_score.shape == (1,)
        np.testing.assert_allclose(row_score, batch_scores[row], rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [5, 3])
@pytest.mark.parametrize("name", [name for name in list_models() if "batch_norm" in get_options(name)])
def test_batch_norm_trains_with_partial_last_batch(name, row_count):
    frame = pl.DataFrame({"item": list("abab" * 2), "page": list("xxyy" * 2), "click": [0, 1] * 4})
    data = CTRDataModule(train=frame.head(row_count), val=frame, label="click", batch_size=4, min_count=1)
    model = build_model(name, data.prepare(), batch_norm=True, hidden_units=(8,))
    initial_state = {key: tensor.clone() for key, tensor in model.network.state_dict().items()}
    train_model(model, data)
    assert any(
        not torch.equal(weight, initial_state[key]) for key, weight in model.network.named_parameters()
    )
    np.testing.assert_allclose(model.predict(frame.head(1)), model.predict(frame)[:1], rtol=0, atol=1e-6)


@pytest.fixture(scope="module")
def encoder_without_scenario(tmp_path_factory):
    return make_data_module(scenario=None, cache_dir=tmp_path_factory.mktemp("cache")).prepare()


@pytest.mark.slow
@parametrize_models
def test_scenario_column_is_optional(name, encoder_without_scenario):
    model = build_model(name, encoder_without_scenario)
    assert_all_finite(compute_gradients(model, encode_batch(model, TRAIN.head(32))))
    assert np.isfinite(model.predict(VALIDATION.head(32))).all()


@pytest.mark.slow
@parametrize_models
def test_oov_scenarios_have_equal_finite_scores(name, trained_models):
    model, _ = trained_models(name)
    first, second = (
        model.predict(VALIDATION.head(20).with_columns(scenario=pl.lit(new))) for new in ("map", "mail")
    )
    assert ((first > 0) & (first < 1)).all()
    np.testing.assert_array_equal(first, second)


@pytest.mark.slow
@parametrize_models
def test_extending_vocabularies_preserves_scores(name, trained_models):
    model = CTRModel.load_from_checkpoint(trained_models(name)[1])
    new_rows = VALIDATION.head(60).with_columns(scenario=pl.lit("map"), device=pl.lit("watch"))
    rows = pl.concat([VALIDATION.head(60), new_rows])
    expected, scenarios = model.predict(rows), model.encoder.schema.scenarios
    model.build(model.encoder.extend(open_source(new_rows)))
    assert model.encoder.schema.scenarios == (*scenarios, "map")
    np.testing.assert_allclose(model.predict(rows), expected, rtol=0, atol=1e-6)


@pytest.mark.slow
@parametrize_models
def test_embedding_dim_can_differ_by_field(name, encoder):
    widths = {
        field.name: (8, 3, 1)[field_index % 3] for field_index, field in enumerate(encoder.schema.fields)
    }
    model = build_model(name, encoder, embedding_dim=widths)
    assert list(model.embedding.widths) == [0 if name == "LR" else width for width in widths.values()]
    assert_all_finite(compute_gradients(model, encode_batch(model, TRAIN.head(32))))


@pytest.mark.slow
@parametrize_models
def test_mixed_precision_computes_logits_in_float32(name, trained_models):
    model = CTRModel.load_from_checkpoint(trained_models(name)[1]).eval()
    batch = encode_batch(model, VALIDATION.head(32))
    float32_logits = model(batch)
    with torch.autocast("cpu", torch.bfloat16):
        autocast_logits = model.network(model.embed(batch))
        torch.testing.assert_close(model(batch), float32_logits, rtol=0, atol=0.1)
        loss = model.train().training_step(batch)
    assert autocast_logits.dtype == loss.dtype == torch.float32
    assert not torch.equal(autocast_logits, autocast_logits.bfloat16().float())
    loss.backward()
    assert_all_finite({key: parameter.grad for key, parameter in model.named_parameters()})


@pytest.mark.slow
@parametrize_models
def test_directory_and_checkpoint_round_trips_preserve_model(name, trained_models, tmp_path):
    model, checkpoint = trained_models(name)
    model.save_pretrained(tmp_path / "model")
    for loaded in (from_pretrained(tmp_path / "model"), CTRModel.load_from_checkpoint(checkpoint)):
        assert type(loaded) is getattr(lit_ctr, name)
        assert loaded.hyperparameters == model.hyperparameters
        np.testing.assert_array_equal(loaded.predict(VALIDATION.head(50)), model.predict(VALIDATION.head(50)))


@pytest.mark.slow
@parametrize_models
def test_docs_list_model_and_its_options(name):
    docs_page = (ROOT / "docs" / "models.md").read_text()
    options = [option for option in get_options(name) if option != "kwargs"]
    assert [term for term in (name, *options) if f"`{term}`" not in docs_page] == []
