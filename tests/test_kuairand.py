"""End-to-end tests on the real KuaiRand dataset: training, the Hub, and scoring in another process."""

import json
import re
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from lit_ctr import GDCN, CTRDataModule, DataError, KuaiRandDataModule, from_pretrained
from lit_ctr.cli import main
from tests.helpers import train_model

DOWNLOAD_AND_PREDICT_SCRIPT = (
    "import lit_ctr, numpy; "
    "numpy.save('downloaded_scores', lit_ctr.from_pretrained('me/feed').predict('task/test.csv'))"
)


@pytest.fixture(autouse=True)
def _write_splits(real_data):
    KuaiRandDataModule(real_data / "kuairand").write_splits("task")


def train_gdcn_in_python():
    return train_model(
        GDCN(), CTRDataModule("task/train.csv", "task/valid.csv", label="click", scenario="tab")
    )


def train_satrans_with_cli():
    command = "fit --model SATrans --data.train task/train.csv --data.val task/valid.csv --data.label click"
    assert main(f"{command} --data.scenario tab --trainer.max_epochs 1 --output model".split()) == 0
    return from_pretrained("model")


@pytest.mark.slow
@pytest.mark.parametrize("train", [train_gdcn_in_python, train_satrans_with_cli])
def test_one_epoch_reaches_expected_auc_and_round_trips_through_hub(train, hub):
    model = train()
    scores = model.predict("task/test.csv")
    assert roc_auc_score(pl.read_csv("task/test.csv", columns=["click"])["click"], scores) > 0.72
    model.push_to_hub("me/feed")
    subprocess.run([sys.executable, "-c", DOWNLOAD_AND_PREDICT_SCRIPT], check=True)
    np.testing.assert_allclose(np.load("downloaded_scores.npy"), scores, atol=1e-6, rtol=0)


@pytest.mark.slow
def test_renaming_id_columns_preserves_indices_and_target_encoding():
    rows = pl.read_csv("task/train.csv", infer_schema=False)
    named, renamed = (
        next(iter(CTRDataModule(frame, label="click", scenario="tab").train_dataloader()))
        for frame in (rows, rows.rename({"user_id": "f1", "video_id": "f2"}))
    )
    for name in ("ids", "scenario", "label"):
        np.testing.assert_array_equal(named[name], renamed[name])
    assert named["dense"].shape == renamed["dense"].shape


@pytest.mark.slow
def test_raw_dataset_raises_for_leakage_and_trains_with_suggested_ignore(real_data):
    (log_path,) = real_data.glob("kuairand/log_standard_*")
    with pytest.raises(DataError, match="play_time_ms") as exception_info:
        CTRDataModule(log_path, label="is_click").prepare()
    ignore = json.loads(re.search(r"ignore=(\[.*?\])", str(exception_info.value))[1])
    model = train_model(GDCN(), CTRDataModule(log_path, label="is_click", ignore=ignore))
    assert 0.72 < model.record["metrics"]["val_auc"] < 0.80
