"""Files saved by release 0.1.0 load completely, give the same predictions, and can be trained further."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from lit_ctr import GDCN, CTRDataModule, CTRModel, Scorer, export, from_pretrained
from lit_ctr.cli import main
from tests.helpers import make_trainer

FIXTURES = Path(__file__).parent / "format-1"
ROWS, TRAIN = FIXTURES / "rows.csv", FIXTURES / "train.csv"
MODEL_NAMES = ["gdcn", "satrans", "deepfm", "dnn"]


def assert_released_scores(name, scores):
    np.testing.assert_allclose(scores, pl.read_csv(FIXTURES / "scores.csv")[name], atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_directory_scores_are_unchanged_after_loading_and_resaving(name):
    model = from_pretrained(FIXTURES / name)
    assert_released_scores(name, model.predict(ROWS))
    model.save_pretrained("resaved")
    assert_released_scores(name, from_pretrained("resaved").predict(ROWS))


@pytest.mark.requires_onnxruntime
def test_export_scores_are_unchanged():
    assert_released_scores("gdcn", Scorer(FIXTURES / "gdcn-onnx").predict(ROWS))


@pytest.mark.slow
@pytest.mark.requires_onnxruntime
def test_model_directory_exports_to_onnx():
    assert_released_scores("dnn", Scorer(export(from_pretrained(FIXTURES / "dnn"), "exported")).predict(ROWS))


def test_checkpoint_scores_are_unchanged():
    assert_released_scores("gdcn", CTRModel.load_from_checkpoint(FIXTURES / "gdcn.ckpt").predict(ROWS))


@pytest.mark.slow
def test_checkpoint_scores_are_unchanged_in_cli():
    checkpoint = str(FIXTURES / "gdcn.ckpt")
    assert main(["predict", "--ckpt_path", checkpoint, "--input", str(ROWS), "--output", "scores.csv"]) == 0
    assert_released_scores("gdcn", pl.read_csv("scores.csv")["probability"])


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_directory_can_be_fine_tuned(name):
    model = from_pretrained(FIXTURES / name)
    before = model.predict(ROWS)
    make_trainer(max_epochs=2).fit(model, CTRDataModule(train=TRAIN, batch_size=128, val_fraction=0))
    model.save_pretrained("next")
    after = from_pretrained("next").predict(ROWS)
    assert np.abs(after - before).max() > 1e-3
    assert np.corrcoef(before, after)[0, 1] > 0.5


@pytest.mark.slow
def test_mid_epoch_checkpoint_resumes_to_released_scores():
    model = GDCN(embedding_dim=4, hidden_units=[16])
    data = CTRDataModule(train=TRAIN, batch_size=128)
    make_trainer(max_epochs=3).fit(model, data, ckpt_path=FIXTURES / "gdcn-midway.ckpt")
    # The calibration method has changed since 0.1.0, so compare with the released calibration.
    model.calibration = from_pretrained(FIXTURES / "gdcn").calibration
    assert_released_scores("gdcn", model.predict(ROWS))
