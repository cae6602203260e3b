"""Test helpers that create synthetic datasets, and Trainers without logging or checkpointing."""

import lightning as L

from lit_ctr import CTRDataModule
from lit_ctr.data.synthetic import synthetic_clicks


def make_trainer(**options):
    """Return a one-epoch CPU Trainer without logging or checkpointing. `options` override these defaults."""
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return L.Trainer(**defaults | options)


def make_click_frame(row_count=600, seed=0):
    """Return a polars DataFrame of `row_count` synthetic impressions with the label column `click`."""
    return synthetic_clicks(row_count, seed=seed).frame


def train_model(model, data=None, **trainer_options):
    """Fit `model` on `data`, or on `make_click_frame()` if `data` is None, and return `model`."""
    if data is None:
        data = CTRDataModule(train=make_click_frame(), label="click", scenario="scenario", batch_size=128)
    make_trainer(**trainer_options).fit(model, data)
    return model
