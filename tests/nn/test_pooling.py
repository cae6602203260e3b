import lightning as L
import numpy as np
import polars as pl
import pytest
import torch

from lit_ctr import GDCN, CTRDataModule, Scorer
from lit_ctr.metrics.functional import Predictions, compute_auc
from lit_ctr.nn import FieldEmbedding
from lit_ctr.onnx_export import export
from lit_ctr.schema import MISSING_INDEX, OOV_INDEX, PADDING_INDEX, Field, Schema
from tests.helpers import train_model
from tests.nn import reference


@pytest.fixture(autouse=True)
def fixed_seed():
    L.seed_everything(0, verbose=False)


def make_embedding(history_length):
    history = Field("history", "item", 9, tuple(range(1, 1 + history_length)), attends_to=1)
    return FieldEmbedding(Schema((history, Field("item", "item", 9, (0,)))), [4, 4])


def pool_histories(embedding, *rows):
    """Return the pooled history embeddings. Each of `rows` is a target id followed by the history ids."""
    batch = {
        "ids": torch.tensor(rows),
        "dense": torch.zeros(len(rows), 0),
        "scenario": torch.zeros(len(rows)),
    }
    return embedding(batch).flat[:, :4]


@pytest.mark.parametrize("history_length", [1, 4])
def test_target_attention_matches_reference(history_length):
    embedding = make_embedding(history_length)
    [attention], table = embedding.poolings["4"].attention, embedding.tables["4"].weight
    torch.nn.init.normal_(attention.weight)
    embedding.double()

    def compute_reference(target, *history):
        total, normalizer = torch.zeros(4), 1
        for item in (item for item in history if item != PADDING_INDEX):
            u, t = (e / (e.square().mean() + 1e-3).sqrt() for e in (table[1 + item], table[1 + target]))
            weight = attention.hidden(torch.cat([u, u * t, t])).relu() @ attention.weight
            weight = (
                weight + 0.1 * (u * t).mean() + (item == target and item not in (OOV_INDEX, MISSING_INDEX))
            )
            total = total + weight * (table[1 + item] + attention.marker)
            normalizer = normalizer + weight.abs()
        return total / normalizer

    rows = [
        [3, 3, 5, 3, PADDING_INDEX],
        [4, 2, 5, 6, 7],
        [OOV_INDEX, OOV_INDEX, 2, PADDING_INDEX, PADDING_INDEX],
        [5] + [PADDING_INDEX] * 4,
    ]
    rows = [row[: 1 + history_length] for row in rows]
    actual = pool_histories(embedding, *rows)
    expected = torch.stack([compute_reference(*row) for row in rows])
    reference.assert_same_value_and_gradients(actual, expected, list(attention.parameters()))
    assert not actual[-1].any()


def test_history_gradient_is_scaled_in_training_mode():
    embedding = make_embedding(2)
    table = embedding.tables["4"].weight
    full_gradient, scaled_gradient = (
        torch.autograd.grad(pool_histories(embedding.train(training), [2, 3, 4]).sum(), table)[0][4:6]
        for training in (False, True)
    )
    assert full_gradient.all()
    torch.testing.assert_close(scaled_gradient, 0.3 * full_gradient)


def test_initial_pooled_history_is_dominated_by_target_matches():
    norm_without_match, norm_with_match = pool_histories(make_embedding(3), [2, 3, 4, 5], [2, 3, 2, 5]).norm(
        dim=1
    )
    assert norm_without_match < norm_with_match / 3


def make_history_frame(row_count, item_count=200, history_length=8):
    """Return a frame whose click probability depends on whether the history contains the item."""
    rng = np.random.default_rng(0)
    history = rng.integers(item_count, size=(row_count, history_length))
    history_item = history[np.arange(row_count), rng.integers(history_length, size=row_count)]
    item = np.where(rng.random(row_count) < 0.3, history_item, rng.integers(item_count, size=row_count))
    true_probabilities = np.where((history == item[:, None]).any(1), 0.7, 0.15)
    return pl.DataFrame(
        {"item": item, "history": history.tolist(), "click": rng.random(row_count) < true_probabilities}
    ), true_probabilities


@pytest.fixture(scope="module")
def trained_gdcn(tmp_path_factory):
    """Return a GDCN trained on behavior sequences, its test rows, and their true click probabilities."""
    L.seed_everything(0, verbose=False)
    frame, true_probabilities = make_history_frame(12_000)
    data = CTRDataModule(
        frame[:8000], label="click", shared={"history": "item"}, cache_dir=tmp_path_factory.mktemp("cache")
    )
    return train_model(GDCN(), data, max_epochs=3), frame[8000:], true_probabilities[8000:]


@pytest.mark.slow
def test_gdcn_learns_whether_history_contains_target(trained_gdcn):
    model, test, true_probabilities = trained_gdcn
    model_auc, oracle_auc = (
        compute_auc(Predictions(probabilities, test["click"].to_numpy().astype("f4")))
        for probabilities in (model.predict(test), true_probabilities)
    )
    assert model_auc - 0.5 > 0.9 * (oracle_auc - 0.5)


@pytest.mark.slow
@pytest.mark.requires_onnxruntime
def test_exported_history_attention_matches_model(trained_gdcn, tmp_path):
    model, test, _ = trained_gdcn
    scorer, expected = Scorer(export(model, tmp_path / "exported")), model.predict(test)
    for row_count in (1, 7):
        np.testing.assert_allclose(scorer.predict(test[:row_count]), expected[:row_count], atol=1e-5)
    for history_length, run_length in (0, 40), (1, 40), (5, 40), (8, 9):
        histories = test["history"].list.head(history_length).gather(np.arange(40) // run_length)
        candidates = test[:40].with_columns(histories)
        expected = np.concatenate([model.predict(rows) for rows in candidates.iter_slices(8)])
        np.testing.assert_allclose(scorer.predict(candidates), expected, atol=1e-5)
