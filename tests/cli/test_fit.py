"""`lit-ctr fit` with a new model."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
import yaml
from lightning.pytorch.loggers.logger import DummyLogger
from sklearn.metrics import log_loss, roc_auc_score

from lit_ctr import GDCN, from_pretrained, list_models
from lit_ctr.errors import TrainingError
from tests.cli.helpers import (
    CONFIG_DIRECTORY,
    DATA_OPTIONS,
    FIT_COMMAND,
    MODEL_OPTIONS,
    create_datamodule,
    predict_test_rows,
)
from tests.helpers import make_click_frame, make_trainer


@pytest.mark.slow
def test_fit_matches_the_python_api_and_is_reproducible(run_cli):
    torch.manual_seed(0)
    model = GDCN(embedding_dim=4, hidden_units=[8])
    make_trainer().fit(model, create_datamodule())
    for _ in range(2):
        result = run_cli(f"{FIT_COMMAND} --output runs/best")
        np.testing.assert_array_equal(predict_test_rows("runs/best"), model.predict("test.csv"))
    assert "warning" not in result.stderr
    run_cli(f"{FIT_COMMAND} --seed_everything 1")
    assert not np.array_equal(predict_test_rows("lightning_logs/version_2/model"), model.predict("test.csv"))


@pytest.mark.slow
def test_reported_metrics_use_fp32_after_bf16_training(run_cli, monkeypatch):
    monkeypatch.setattr("lit_ctr.training.fit.select_fastest_precision", lambda accelerator: "bf16-mixed")
    result = run_cli(
        f"fit {MODEL_OPTIONS} {DATA_OPTIONS} --data.test test.csv --trainer.max_epochs 1 --output best"
    )
    record, labels = from_pretrained("best").record, pl.read_csv("test.csv")["click"]
    assert record["training"]["precision"] == "bf16-mixed"
    assert record["metrics"]["test_logloss"] == pytest.approx(
        log_loss(labels, predict_test_rows("best")), abs=1e-6
    )
    auc = f"{record['metrics']['test_auc']:.4f}"
    assert auc in result.stdout
    assert auc in Path("best/README.md").read_text()


@pytest.mark.slow
def test_saved_config_reproduces_the_run(run_cli):
    run_cli(
        f"fit --config {CONFIG_DIRECTORY}/gdcn.yaml --model.lr 0.02 {DATA_OPTIONS} "
        "--trainer.max_epochs 1 --output first"
    )
    assert from_pretrained("first").hparams["lr"] == 0.02
    run_cli("fit --config lightning_logs/version_0/config.yaml --output second")
    np.testing.assert_array_equal(predict_test_rows("second"), predict_test_rows("first"))


@pytest.mark.slow
def test_config_written_by_version_0_2_trains_resumes_and_tests(run_cli):
    config = Path(__file__).with_name("released_config.yaml")
    run_cli(f"fit --config {config}")
    (checkpoint,) = Path().rglob("*.ckpt")
    run_cli(f"fit --config {config} --ckpt_path {checkpoint} --trainer.max_epochs 2 --output resumed")
    assert from_pretrained("resumed").record["training"]["epochs"] == 2
    assert "test_auc" in run_cli(f"test --config {config} --pretrained first --data.test test.csv").stdout


@pytest.mark.parametrize("path", sorted(CONFIG_DIRECTORY.glob("*.yaml")), ids=lambda path: path.stem)
def test_model_config_selects_the_class_and_repeats_no_default(path):
    (name,) = (name for name in list_models(None) if name.lower() == path.stem)
    assert yaml.safe_load(path.read_text()) == {"model": {"class_path": f"lit_ctr.{name}"}}


class SharedDirectoryLogger(DummyLogger):
    """A logger without a per-run directory, like the Weights & Biases logger."""

    save_dir = "."


@pytest.mark.slow
@pytest.mark.parametrize("logger", ["false", f"{__name__}.SharedDirectoryLogger"])
def test_fit_without_a_run_directory_does_not_overwrite_config_yaml(run_cli, logger):
    text = "model: LR\ndata: {train: train.csv, label: click}\n"
    text += f"trainer: {{logger: {logger}, max_epochs: 1}}\n"
    Path("config.yaml").write_text(text)
    assert "--output" in run_cli("fit --config config.yaml", exit_code=1).stderr
    run_cli("fit --config config.yaml --output best")
    assert Path("config.yaml").read_text() == text


@pytest.mark.slow
@pytest.mark.parametrize("output", ["", "--output saved"])
def test_fast_dev_run_writes_no_files(run_cli, saved_model, output):
    initial_files = set(Path().rglob("*"))
    run_cli(f"{FIT_COMMAND} --trainer.fast_dev_run true {output}")
    assert set(Path().rglob("*")) == initial_files
    np.testing.assert_array_equal(predict_test_rows("saved"), saved_model.predict("test.csv"))


@pytest.mark.slow
def test_column_name_starting_with_a_hash_is_not_parsed_as_a_comment(run_cli):
    make_click_frame().rename({"device": "#device", "scenario": "# page"}).write_csv("special.csv")
    data = "--data.train special.csv --data.label click --data.ignore '#device' --data.scenario '# page'"
    run_cli(f"fit --model LR {data} --trainer.max_epochs 1 --output first")
    run_cli("fit --config lightning_logs/version_0/config.yaml --output again")
    settings = from_pretrained("again").encoder.settings
    assert (list(settings.ignore), list(settings.scenario)) == (["#device"], ["# page"])


@pytest.mark.slow
def test_unknown_monitor_is_named_in_the_error(run_cli):
    callback_options = "--trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor val_acc"
    assert (
        "`val_acc` which is not available" in run_cli(f"{FIT_COMMAND} {callback_options}", exit_code=1).stderr
    )


def test_datamodule_subclass_adds_its_options(run_cli):
    config = yaml.safe_load(
        run_cli("fit --model LR --data KuaiRandDataModule --data.folder here --print_config").stdout
    )
    assert config["data"]["class_path"].endswith("KuaiRandDataModule")


@pytest.mark.slow
def test_list_option_accepts_one_value_multiple_values_or_yaml(run_cli):
    run_cli(
        f"{FIT_COMMAND} --data.ignore tags --data.scenario scenario device "
        "--data.categorical [slot] --output best"
    )
    settings = from_pretrained("best").encoder.settings
    assert [list(names) for names in (settings.ignore, settings.scenario, settings.categorical)] == [
        ["tags"],
        ["scenario", "device"],
        ["slot"],
    ]


@pytest.mark.slow
def test_multiple_data_files_are_concatenated_and_not_parsed_as_configs(run_cli):
    make_click_frame().write_ndjson("more.jsonl")
    make_click_frame(seed=1).write_ndjson("valid.jsonl")
    run_cli(f"{FIT_COMMAND} --data.train train.csv more.jsonl --data.val valid.jsonl --output best")
    assert from_pretrained("best").record["training"]["steps"] == 10  # 1,200 rows, 128 per batch


@pytest.mark.parametrize("invalid_options", ["--output train.csv", "--data.test absent.csv --output best"])
def test_invalid_output_or_test_path_fails_before_training(run_cli, invalid_options, monkeypatch):
    monkeypatch.setattr(GDCN, "training_step", lambda *_: pytest.fail("training began"))
    assert invalid_options.split()[1] in run_cli(f"{FIT_COMMAND} {invalid_options}", exit_code=1).stderr


@pytest.mark.slow
def test_failure_before_the_first_step_leaves_no_log_directory(run_cli):
    initial_files = set(Path().rglob("*"))
    for invalid_option in ("--data.label clack", "--trainer.val_check_interval 999"):
        run_cli(f"{FIT_COMMAND} {invalid_option} --output runs/best", exit_code=1)
        assert set(Path().rglob("*")) == initial_files


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_test_end"])
def test_failure_after_the_first_step_keeps_the_logs_and_the_previous_model(
    run_cli, saved_model, monkeypatch, hook
):
    def interrupt_run(*_):
        if hook == "on_test_end":
            raise TrainingError("The scores are NaN.")
        os.kill(os.getpid(), signal.SIGTERM)  # As a job scheduler does. Lightning handles the signal.

    monkeypatch.setattr(GDCN, hook, interrupt_run)
    run_cli(f"{FIT_COMMAND} --data.test test.csv --output saved", exit_code=1)
    np.testing.assert_array_equal(predict_test_rows("saved"), saved_model.predict("test.csv"))
    assert Path("lightning_logs/version_0/config.yaml").is_file()


@pytest.mark.slow
def test_torchrun_saves_and_prints_on_rank_zero_only(run_cli):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command_line = (
        f"{FIT_COMMAND} --data.test test.csv --trainer.accelerator cpu --trainer.devices 2 --output best"
    )
    command = [*torchrun, "--nproc-per-node=2", "-m", "lit_ctr", *command_line.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    record, labels = from_pretrained("best").record, pl.read_csv("test.csv")["click"]
    assert record["training"]["processes"] == 2
    assert record["metrics"]["test_auc"] == pytest.approx(
        roc_auc_score(labels, predict_test_rows("best")), abs=1e-4
    )
    assert result.stdout.count("test_auc") == result.stderr.count("Saved the model") == 1
    assert not [text for text in ("Tip", "GPU available", "warning:") if text in result.stderr]
