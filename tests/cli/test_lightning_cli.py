"""Tests that `lit-ctr` supports the documented features of `LightningCLI`."""

from pathlib import Path

import polars as pl
import pytest
import yaml
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.cli import LightningCLI
from sklearn.metrics import roc_auc_score

from lit_ctr import GDCN, CTRDataModule
from lit_ctr.cli.lightning_cli import CTRLightningCLI
from tests.cli.helpers import (
    DATA_OPTIONS,
)
from tests.helpers import train_model


@pytest.mark.slow
def test_subclass_hooks_are_called_in_order(run_cli, saved_model):
    events = []

    class CustomCLI(CTRLightningCLI):
        def add_arguments_to_parser(self, parser):
            super().add_arguments_to_parser(parser)
            parser.add_argument("--tag")

        def before_test(self):
            events.append(self.config.test.tag)

        def after_test(self):
            events.append(float(self.trainer.callback_metrics["test_auc"]))

    cli = CustomCLI(["test", "--pretrained", "saved", "--data.test", "test.csv", "--tag", "nightly"])
    expected_auc = roc_auc_score(pl.read_csv("test.csv")["click"], saved_model.predict("test.csv"))
    assert isinstance(cli, LightningCLI)
    assert events == ["nightly", pytest.approx(expected_auc, abs=1e-4)]


@pytest.mark.slow
def test_global_config_has_a_section_per_subcommand(run_cli, saved_model):
    config = {"fit": {"model": "LR"}, "test": {"pretrained": "saved", "data": {"test": "test.csv"}}}
    Path("all.yaml").write_text(yaml.safe_dump(config))
    expected = run_cli("test --pretrained saved --data.test test.csv").stdout
    assert run_cli("--config all.yaml test").stdout == expected
    assert run_cli("--config=all.yaml test --verbose false").stdout == ""


def test_model_data_and_trainer_accept_their_own_config_files(run_cli):
    Path("model.yaml").write_text("# A comment\nclass_path: FM\ninit_args: {lr: 0.25}\n")
    Path("data.yaml").write_text("train: train.csv\nlabel: click\n")
    Path("trainer.yaml").write_text("max_epochs: 7\n")
    output = run_cli("fit --model model.yaml --data data.yaml --trainer trainer.yaml --print_config")
    config = yaml.safe_load(output.stdout)
    assert config["model"]["init_args"]["lr"] == 0.25
    assert config["data"]["init_args"]["train"] == "train.csv"
    assert config["trainer"]["max_epochs"] == 7


def test_time_options_and_composite_table_keys_are_parsed(run_cli):
    options = "--data.time_unit ms --data.time_format '%m %d, %Y' --data.tables.user_id,item_id pairs.csv"
    config = yaml.safe_load(run_cli(f"fit --model LR {options} --print_config").stdout)["data"]["init_args"]
    assert (config["time_unit"], config["time_format"]) == ("ms", "%m %d, %Y")
    assert config["tables"] == {"user_id,item_id": "pairs.csv"}


class PredictionWriter(BasePredictionWriter):
    pass


PREDICT_COMMAND = "predict --pretrained saved --input test.csv --output predictions.csv"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command_line", "exit_code", "option"),
    [
        (f"{PREDICT_COMMAND} --return_predictions true", 1, "--return_predictions"),
        (f"{PREDICT_COMMAND} --trainer.limit_predict_batches 1", 1, "--trainer.limit_predict_batches"),
        (f"{PREDICT_COMMAND} --trainer.callbacks+={__name__}.PredictionWriter", 1, "BasePredictionWriter"),
        ("test --ckpt_path best --data.test test.csv", 1, "--ckpt_path best"),
        ("test --pretrained saved --data.test test.csv --output results", 2, "--output"),
    ],
)
def test_unsupported_option_raises_with_its_name(run_cli, saved_model, command_line, exit_code, option):
    assert option in run_cli(command_line, exit_code).stderr


@pytest.mark.slow
@pytest.mark.usefixtures("run_cli")
def test_plain_lightning_cli_does_not_parse_data_paths_as_configs():
    cli = LightningCLI(
        GDCN, CTRDataModule, args=DATA_OPTIONS.split(), run=False, seed_everything_default=False
    )
    assert train_model(cli.model, cli.datamodule).predict("test.csv").shape == (200,)
