import logging
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit

from lit_ctr import GDCN, CTRDataModule
from tests.helpers import make_trainer

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"


class CustomDataModule(CTRDataModule):
    pass


@pytest.mark.slow
def test_format_1_checkpoint_resumes_with_its_original_split_and_batch_size(caplog):
    caplog.set_level(logging.INFO)
    frame = pl.read_csv(RELEASED_DIRECTORY / "format-1/train.csv", infer_schema=False)
    data, checkpoint = CustomDataModule(pl.concat([frame] * 3)), "format-1-splits/repeated-midway.ckpt"
    model, trainer = GDCN(embedding_dim=4, hidden_units=[16]), make_trainer(max_epochs=3)
    trainer.fit(model, data, ckpt_path=RELEASED_DIRECTORY / checkpoint)
    expected = np.loadtxt(RELEASED_DIRECTORY / "format-1-splits/scores.txt")
    # Training reaches the same weights, but calibration then applies an affine map to the logits.
    actual_logits, expected_logits = logit(model.predict(frame[:60]).astype(float)), logit(expected)
    np.testing.assert_allclose(
        expit(np.polyval(np.polyfit(actual_logits, expected_logits, 1), actual_logits)), expected, atol=1e-5
    )
    assert data.state_dict() == {"row_by_row": True, "batch_size": 256}
    assert caplog.text.count("Validating on") == 1
    assert "grouped by" not in caplog.text
