"""Files saved by release 0.2.0 load completely, give the same predictions, and can be trained further."""

import shutil
from pathlib import Path

import lightning as L
import numpy as np
import polars as pl
import pytest

from lit_ctr import GDCN, CTRDataModule, CTRModel, Scorer, export, from_pretrained
from lit_ctr.cli import main
from lit_ctr.server.service import ScoringService
from tests.helpers import make_trainer

pytestmark = pytest.mark.filterwarnings("ignore::lit_ctr.scoring.DriftWarning")

FIXTURES = Path(__file__).parent / "format-2"
ROWS, TRAIN, OBSERVED = (FIXTURES / name for name in ("rows.csv", "train.csv", "observed.csv"))
MODEL_NAMES = ["feed", "feed-observed", "satrans", "din"]
FEED_SETTINGS = {
    "label": ["click", "like", "watch_seconds"],
    "amounts": ["watch_seconds"],
    "given": {"like": "click"},
    "position": "slot",
    "time": "time",
    "group": "request_id",
    "history": {"user_id": "item_id"},
    "ignore": ["request_id", "long_view"],
    "tables": {"user_id": FIXTURES / "users.csv", "item_id": FIXTURES / "items.csv"},
}


def assert_released_scores(name, scores):
    """Assert that `scores` equal the stored scores of `name`, within a tolerance of 1e-5.

    The tolerance is absolute for probabilities, and relative for values above 1, such as float32 watch times.
    """
    expected = pl.read_csv(FIXTURES / f"{name}.scores.csv").to_numpy()
    scale = np.maximum(1, np.abs(expected))
    np.testing.assert_allclose(
        np.reshape(scores, expected.shape) / scale, expected / scale, atol=1e-5, rtol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_directory_scores_are_unchanged_after_loading_and_resaving(name):
    model = from_pretrained(FIXTURES / name)
    assert_released_scores(name, model.predict(ROWS))
    model.save_pretrained("resaved")
    assert_released_scores(name, from_pretrained("resaved").predict(ROWS))


@pytest.mark.requires_onnxruntime
def test_export_scores_are_unchanged():
    assert_released_scores("feed", Scorer(FIXTURES / "feed-onnx").predict(ROWS))


@pytest.mark.slow
@pytest.mark.requires_onnxruntime
@pytest.mark.parametrize("name", ["feed-observed", "din"])
def test_model_directory_exports_to_onnx(name):
    assert_released_scores(name, Scorer(export(from_pretrained(FIXTURES / name), "exported")).predict(ROWS))


def test_checkpoint_scores_are_unchanged():
    assert_released_scores("feed", CTRModel.load_from_checkpoint(FIXTURES / "feed.ckpt").predict(ROWS))


@pytest.mark.slow
def test_checkpoint_scores_are_unchanged_in_cli():
    checkpoint = str(FIXTURES / "feed.ckpt")
    assert main(["predict", "--ckpt_path", checkpoint, "--input", str(ROWS), "--output", "scores.csv"]) == 0
    assert_released_scores("feed", pl.read_csv("scores.csv").to_numpy())


def test_observe_gives_released_scores():
    model = from_pretrained(FIXTURES / "feed")
    assert model.observe(OBSERVED) == len(pl.read_csv(OBSERVED))
    assert_released_scores("feed-observed", model.predict(ROWS))


def test_events_observed_by_release_are_deduplicated():
    model = from_pretrained(FIXTURES / "feed-observed")
    assert model.observe(OBSERVED) == 0
    assert_released_scores("feed-observed", model.predict(ROWS))


@pytest.mark.requires_onnxruntime
def test_server_replays_write_ahead_log_and_checkpoints_it():
    directory = shutil.copytree(FIXTURES / "feed-crashed", "live")
    service = ScoringService(directory)
    with service.run_background_tasks():
        assert_released_scores("feed-crashed", service.predictor.predict(ROWS))
    assert_released_scores("feed-crashed", Scorer(directory).predict(ROWS))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_directory_can_be_fine_tuned(name):
    model = from_pretrained(FIXTURES / name)
    weights_before = [weight.detach().clone() for weight in model.network.parameters()]
    scores_before = model.predict(ROWS)
    make_trainer(max_epochs=2).fit(model, CTRDataModule(train=TRAIN, batch_size=128, val_fraction=0))
    model.save_pretrained("next")
    model = from_pretrained("next")
    assert any(
        not old.equal(new) for old, new in zip(weights_before, model.network.parameters(), strict=True)
    )
    clicks_before, clicks_after = (
        scores.reshape(len(scores), -1)[:, 0] for scores in (scores_before, model.predict(ROWS))
    )
    assert np.abs(clicks_after - clicks_before).max() > 1e-3
    assert np.corrcoef(clicks_before, clicks_after)[0, 1] > 0.5


@pytest.mark.slow
def test_mid_epoch_checkpoint_resumes_to_released_scores():
    L.seed_everything(1, verbose=False)
    model = GDCN(embedding_dim=4, hidden_units=[16])
    data = CTRDataModule(train=TRAIN, batch_size=128, **FEED_SETTINGS)
    make_trainer(max_epochs=3).fit(model, data, ckpt_path=FIXTURES / "feed-midway.ckpt")
    assert_released_scores("feed", model.predict(ROWS))


def test_validation_rows_of_released_refit_are_recognized():
    data = CTRDataModule(train=TRAIN, **FEED_SETTINGS)
    assert (
        data.compute_fingerprint("train") == from_pretrained(FIXTURES / "feed").record["training"]["refit_on"]
    )
