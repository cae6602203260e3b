"""Tests that loggers receive resolved hyperparameters and valid metric names."""

import re
from pathlib import Path

import polars as pl
import pytest
import torch
from lightning.fabric.utilities.logger import _flatten_dict
from lightning.pytorch.loggers import CSVLogger, Logger

from lit_ctr import GDCN, LR, CTRDataModule, SettingsError
from lit_ctr.training.logger_names import flatten_logger_names, flatten_metric_name
from tests.helpers import make_click_frame, make_trainer


class FakeFileStoreLogger(Logger):
    """A fake of Lightning's MLflow logger, with the file layout and name validation of its file store."""

    name, version = "file_store", 0

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            with self._get_path("metrics", re.sub("[^a-zA-Z0-9_/. -]+", "", name)).open("a") as file:
                file.write(f"{value} {step}\n")

    def log_hyperparams(self, params):
        for name, value in _flatten_dict(params).items():
            path = self._get_path("params", name)
            assert not path.exists() or path.read_text() == str(value), f"{name} cannot change"
            path.write_text(str(value))

    def _get_path(self, directory, name):
        assert re.fullmatch(r"[/\w.\- ]{1,250}", name)
        (path := Path(directory, name)).parent.mkdir(parents=True, exist_ok=True)
        return path


def read_parameter(name):
    return Path("params", name).read_text()


@pytest.mark.slow
def test_file_store_logs_every_label_and_scenario_and_resolved_options():
    scenarios = pl.Series(["首页", "搜索", "a/b", "a.b", "a"] * 120)
    rows = make_click_frame().with_columns(scenario=scenarios, like=pl.col("click").shuffle(0))
    data = CTRDataModule(rows, rows, rows, label=["click", "like"], scenario="scenario")
    model, csv_logger = GDCN(), CSVLogger("logs")
    trainer = make_trainer(logger=[FakeFileStoreLogger(), csv_logger])
    trainer.fit(model, data)
    (metrics,) = trainer.test(model, data, verbose=False)

    assert {"test_auc", "test_auc/like", "test_auc/a", "test_auc/like/a"} <= metrics.keys()
    assert metrics.keys() <= set(pl.read_csv(Path(csv_logger.log_dir, "metrics.csv")).columns)
    assert len(list(Path("metrics").glob("test_*"))) == len(metrics)
    logged_auc = float(Path("metrics/test_auc.like.a").read_text().split()[0])
    assert logged_auc == pytest.approx(metrics["test_auc/like/a"])

    for name in ("lr", "embedding_dim", "hidden_units", "cross_rank", "min_gain", "validate_every"):
        assert read_parameter(name) == str(model.hyperparameters[name]) != "None"
    assert float(read_parameter("embedding_lr")) == 2 * model.hparams["lr"]
    assert float(read_parameter("embedding_l2")) == 0.005


def test_fixed_defaults_are_resolved_when_embedding_dim_is_set():
    model = GDCN(embedding_dim={"user_id × tab": 4})
    trainer = make_trainer(logger=FakeFileStoreLogger())
    flatten_logger_names(trainer)
    trainer.logger.log_hyperparams(model.hparams_initial)
    assert [read_parameter(name) for name in ("lr", "hidden_units", "min_gain")] == [
        "0.003",
        "[128, 64]",
        "0.0",
    ]
    assert read_parameter("embedding_dim") == '{"user_id \\u00d7 tab": 4}'
    assert model.hparams["lr"] is None


def test_long_metric_names_stay_distinct_and_other_names_are_unchanged():
    first, second = (flatten_metric_name(f"val_auc/{'x' * 300}{suffix}") for suffix in "ab")
    assert first != second
    assert len(first) <= 250
    assert flatten_metric_name("lr-LazyAdam/pg1") == "lr-LazyAdam/pg1"


@pytest.mark.slow
def test_second_fit_with_another_row_weight_keeps_the_logged_options():
    model, logger = LR(), FakeFileStoreLogger()
    for weight in (100, 200):
        rows = make_click_frame(500).with_columns(weight=weight)
        data = CTRDataModule(rows, rows, label="click", weight="weight")
        make_trainer(logger=logger).fit(model, data)
        assert model.hparams_initial["embedding_l2"] == pytest.approx(0.1 / weight)
    assert float(read_parameter("embedding_l2")) == pytest.approx(0.001)


def test_logged_lr_is_that_of_a_custom_optimizer():
    class AdagradLR(LR):
        def configure_optimizers(self):
            return torch.optim.Adagrad(self.parameters(), lr=0.25)

    model = AdagradLR(optimizer="dense")
    make_trainer(logger=FakeFileStoreLogger()).fit(model, CTRDataModule(make_click_frame(), label="click"))
    assert read_parameter("lr") == "0.25"


@pytest.mark.parametrize("directory", [Path("memory://bucket/logs"), Path("memory://bucket").absolute()])
def test_logger_url_converted_to_path_raises_and_creates_no_directory(directory):
    trainer = make_trainer(logger=True, default_root_dir=directory)
    with pytest.raises(SettingsError, match=r"string 'memory://bucket/logs'|URL scheme 'memory:'"):
        trainer.fit(LR(), CTRDataModule(make_click_frame(), label="click"))
    assert list(Path().iterdir()) == []
