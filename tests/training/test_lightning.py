"""Tests that each documented Lightning and torch feature works, or raises an error that names it."""

import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from lit_ctr import GDCN, CTRDataModule, SettingsError
from lit_ctr.data import synthetic_clicks
from lit_ctr.errors import LitCTRError
from lit_ctr.training.resuming import ExactResume
from tests.helpers import make_click_frame, make_trainer, train_model


def make_model(**options):
    torch.manual_seed(0)
    return GDCN(embedding_dim=4, hidden_units=[8], **options)


def make_data(seed=0, **options):
    return CTRDataModule(make_click_frame(seed=seed), **{"label": "click", "batch_size": 128} | options)


def assert_models_close(model, expected, atol=0.0):
    assert model.encoder.digest == expected.encoder.digest
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=atol)


@pytest.mark.slow
def test_compiled_model_matches_eager_model():
    model, trainer = make_model(dropout=0.0), make_trainer()
    trainer.fit(torch.compile(model, backend="aot_eager"), make_data())
    assert "train_loss" in trainer.callback_metrics
    assert_models_close(model, train_model(make_model(dropout=0.0), make_data()), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("callback", [StochasticWeightAveraging(0.01), WeightAveraging()])
def test_lightning_weight_averaging_callbacks_raise(callback):
    with pytest.raises(SettingsError, match=f"{type(callback).__name__}.*`averaging`"):
        train_model(make_model(), make_data(), callbacks=[callback])


@pytest.mark.slow
def test_overfit_batches_memorizes_one_batch():
    model, data = make_model(dropout=0.0, lr=0.03, embedding_l2=0.0), make_data(batch_size=32)
    trainer = make_trainer(overfit_batches=1, max_epochs=40)
    batches = []
    model.on_train_batch_start = lambda batch, index: batches.append(batch)
    trainer.fit(model, data)
    assert len(batches) == 40
    assert model.loss(model(batches[0]), batches[0]["label"], None) < 0.05


@pytest.mark.slow
def test_initialization_is_independent_of_default_device():
    """Build with `meta` as the default device, to simulate Lightning's model initialization on a GPU."""
    rows, models = synthetic_clicks(600, feed=True).frame.drop("long_view", "watch_seconds"), []
    for device in ("cpu", "meta"):
        trainer = make_trainer()
        trainer.strategy.tensor_init_context = partial(torch.device, device)
        models.append(make_model())
        trainer.fit(models[-1], CTRDataModule(rows, label=["click", "like"], position="slot"))
    assert_models_close(*models)


@pytest.mark.slow
def test_barebones_trains_same_model_without_logging():
    model = make_model()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*self.log")
        L.Trainer(barebones=True, accelerator="cpu", max_epochs=3).fit(model, make_data())
    assert_models_close(model, train_model(make_model(), make_data(), max_epochs=3))


@pytest.mark.slow
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("search", ["lr_find", "scale_batch_size"])
def test_tuner_search_does_not_change_subsequent_fit(search, trained):
    def make_initial_model():
        return train_model(make_model(), make_data(seed=1)) if trained else make_model()

    model, data, trainer = make_initial_model(), make_data(batch_size=None), make_trainer(max_epochs=5)
    if search == "lr_find":
        lr_finder = Tuner(trainer).lr_find(model, data, num_training=15)
        assert model.hparams["lr"] == lr_finder.suggestion()
    else:
        assert Tuner(trainer).scale_batch_size(model, data, init_val=64, max_trials=2) == 128
    trainer.fit(model, data)
    expected = make_initial_model()
    expected.hparams["lr"] = model.hparams["lr"]
    train_model(expected, make_data(batch_size=data.batch_size), max_epochs=5)
    assert_models_close(model, expected)
    assert model.record == expected.record


def test_step_seeds_accelerator_generator(monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.mps, "manual_seed", seeds.append)
    mps_module, trainer = SimpleNamespace(device=torch.device("mps")), make_trainer()
    for index in (0, 1, 0):
        ExactResume().on_train_batch_start(trainer, mps_module, {}, index)
    assert seeds[0] == seeds[2] != seeds[1]


class WrapperModule(L.LightningModule):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.scores = inner, []

    def test_step(self, batch):
        self.scores.append(self.inner(batch).sigmoid())


@pytest.mark.slow
def test_wrapper_module_receives_batches_from_model_encoder():
    wrapper, rows = WrapperModule(train_model(make_model(), make_data())), make_click_frame(seed=2)
    make_trainer().test(wrapper, make_data(seed=1, test=rows), verbose=False)
    np.testing.assert_allclose(torch.cat(wrapper.scores), wrapper.inner.predict(rows), atol=1e-6)
    other = make_data(seed=1, test=rows)
    other.prepare()
    with pytest.raises(SettingsError, match="Encoder mismatch"):
        make_trainer().test(wrapper, other.test_dataloader())


@pytest.mark.slow
def test_frozen_layers_stay_frozen_after_vocabulary_extension():
    model = train_model(make_model(), make_data()).train()
    model.network.requires_grad_(False).eval()
    before, row_count = (
        copy.deepcopy(model.network.state_dict()),
        len(model.embedding.get_embedding_weight(0)),
    )
    model.on_train_start = lambda: modes.append((model.embedding.training, model.network.training))
    modes = []
    train_model(model, make_data(seed=1, insist=True))
    assert len(model.embedding.get_embedding_weight(0)) > row_count
    assert modes == [(True, False)]
    torch.testing.assert_close(model.network.state_dict(), before, rtol=0, atol=0)


def test_callbacks_receive_evaluation_logits_and_labels():
    class OutputRecorder(L.Callback):
        def on_test_batch_end(self, trainer, module, outputs, *args):
            recorded_outputs.append(outputs)

        on_validation_batch_end = on_test_batch_end

    recorded_outputs, rows, model = [], make_click_frame(100, 2), train_model(make_model(), make_data())
    for method_name in ("validate", "test"):
        getattr(make_trainer(callbacks=[OutputRecorder()]), method_name)(
            model, make_data(val=rows, test=rows), verbose=False
        )
        np.testing.assert_allclose(recorded_outputs[-1]["logits"].sigmoid(), model.predict(rows), atol=1e-6)
        assert recorded_outputs.pop()["label"].tolist() == rows["click"].to_list()


@pytest.mark.slow
def test_custom_dataloader_trains_new_model():
    data = make_data(negative_rate=0.5)
    model, loader = make_model(), DataLoader(data.train_dataloader().dataset, batch_size=64, shuffle=True)
    make_trainer().fit(model, loader, data.val_dataloader())
    assert model.calibration.negative_rate == pytest.approx(0.5)
    assert model.calibration.base_rate.sigmoid().item() == pytest.approx(data.click_rate)
    with pytest.raises(SettingsError, match="Encoder mismatch"):
        make_trainer().fit(train_model(make_model(), make_data(seed=1)), loader)


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_concurrent_predict_matches_single_thread_after_fit(training):
    model, rows = train_model(make_model(dropout=0.5), make_data()), make_click_frame(200, 2)
    if training:
        model.train()
    with ThreadPoolExecutor(8) as executor:
        scores = list(executor.map(model.predict, [rows] * 64))
    np.testing.assert_array_equal(scores, [model.predict(rows)] * 64)
    assert model.training == model.network.training == training


def test_model_can_be_copied_and_pickled_after_predict():
    model, rows = train_model(make_model(), make_data()), make_click_frame(20, 2)
    scores = model.predict(rows)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.calibration.shift += 1
    for model_copy in copies:
        np.testing.assert_array_equal(model_copy.predict(rows), scores)


def test_failed_fit_leaves_no_empty_log_directory():
    with pytest.raises(LitCTRError):
        train_model(make_model(), CTRDataModule("missing.csv"), logger=True)
    assert list(Path().iterdir()) == []
