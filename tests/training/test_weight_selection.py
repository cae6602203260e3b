"""Tests that the final weights of a fit are independent of the callback order."""

import copy

import lightning as L
import numpy as np
import polars as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_ctr import GDCN, CTRDataModule, DataError, SettingsError
from lit_ctr.training.snapshots import copy_weights
from tests.helpers import make_click_frame, make_trainer, train_model


class FinalWeightsRecorder(L.Callback):
    def on_train_end(self, trainer, model):
        self.weights = copy_weights(model)


def make_data(seed):
    return CTRDataModule(
        make_click_frame(400, seed), make_click_frame(200, seed + 1), batch_size=100, refit=True
    )


def make_model():
    torch.manual_seed(0)
    return GDCN(embedding_dim=2, hidden_units=[8], cross_layers=1, dropout=0.2)


def make_reversed_callbacks(model):
    model.trainer = make_trainer()
    return model.configure_callbacks()[::-1]


@pytest.fixture(scope="module")
def pretrained_model():
    return train_model(make_model(), make_data(0))


@pytest.mark.slow
@pytest.mark.parametrize("is_warm_start", [False, True])
def test_reversed_callback_order_gives_equal_weights_and_metadata(pretrained_model, is_warm_start):
    expected, model = (copy.deepcopy(pretrained_model) if is_warm_start else make_model() for _ in range(2))
    torch.manual_seed(1)
    train_model(expected, make_data(2), max_epochs=2)
    first, last = FinalWeightsRecorder(), FinalWeightsRecorder()
    callbacks = [first, *make_reversed_callbacks(model), last]
    torch.manual_seed(1)
    train_model(model, make_data(2), max_epochs=2, callbacks=callbacks)
    for weights in (model.state_dict(), first.weights, last.weights):
        torch.testing.assert_close(weights, expected.state_dict(), rtol=0, atol=0)
    assert model.record == expected.record


def test_rejected_fit_leaves_model_unchanged_in_reversed_callback_order():
    model, data = make_model(), make_data(0)
    trainer = make_trainer(callbacks=make_reversed_callbacks(model))
    trainer.fit(model, data)
    weights, record = copy_weights(model), copy.deepcopy(model.record)
    data.insist = True  # Without a baseline, only the step count shows that nothing was trained.
    with pytest.raises(SettingsError, match="new Trainer"):
        trainer.fit(model, data)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert model.record == record


@pytest.mark.filterwarnings("ignore:.*was called without a model")
def test_testing_best_checkpoint_keeps_result_of_warm_start(pretrained_model):
    model, rows = copy.deepcopy(pretrained_model), make_click_frame(100, 5)
    data = CTRDataModule(make_click_frame(400, 2), make_click_frame(200, 3), rows, batch_size=100)
    trainer = make_trainer(callbacks=[ModelCheckpoint("run")], enable_checkpointing=True)
    trainer.fit(model, data)
    expected = model.predict(rows)
    trainer.test(datamodule=data, verbose=False)
    np.testing.assert_array_equal(model.predict(rows), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*was called without a model")
@pytest.mark.parametrize("split", ["train", "val"])
def test_warm_start_checks_labels_after_the_trainer_has_loaded_a_checkpoint(split):
    model, data = make_model(), make_data(0)
    trainer = make_trainer(callbacks=[ModelCheckpoint("run")], enable_checkpointing=True)
    trainer.fit(model, data)
    trainer.validate(datamodule=data, verbose=False)
    trainer.fit_loop.max_epochs = 2
    splits = {"train": make_click_frame(2000, 2), "val": make_click_frame(2000, 3)}
    splits[split] = splits[split].with_columns(pl.col("click") * (pl.int_range(pl.len()) % 10 == 0))
    with pytest.raises(DataError, match="insist"):
        trainer.fit(model, CTRDataModule(**splits))
