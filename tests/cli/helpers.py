"""Command lines and helper functions for the CLI tests."""

from pathlib import Path

from lit_ctr import CTRDataModule, from_pretrained

UNBATCHED_DATA_OPTIONS = "--data.train train.csv --data.val valid.csv --data.label click"
DATA_OPTIONS = f"{UNBATCHED_DATA_OPTIONS} --data.batch_size 128"
MODEL_OPTIONS = "--model GDCN --model.embedding_dim 4 --model.hidden_units [8]"
FIT_COMMAND = f"fit {MODEL_OPTIONS} {DATA_OPTIONS} --trainer.max_epochs 1 --trainer.precision 32"
FINE_TUNE_COMMAND = "fit --pretrained saved --data.train test.csv --trainer.max_epochs 1 --output next"
CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"


def predict_test_rows(model_directory):
    return from_pretrained(model_directory).predict("test.csv")


def create_datamodule():
    """Return the DataModule that `DATA_OPTIONS` describes."""
    return CTRDataModule(train="train.csv", val="valid.csv", label="click", batch_size=128)
