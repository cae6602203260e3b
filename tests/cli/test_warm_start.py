"""`--pretrained` and `--ckpt_path`: fine-tuning, resuming and evaluating a saved model."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import roc_auc_score

from lit_ctr import GDCN, CTRDataModule, from_pretrained
from tests.cli.helpers import (
    DATA_OPTIONS,
    FINE_TUNE_COMMAND,
    FIT_COMMAND,
    create_datamodule,
    predict_test_rows,
)
from tests.helpers import make_click_frame, make_trainer, train_model


def test_numeric_pretrained_in_a_config_is_treated_as_a_path(run_cli):
    Path("job.yaml").write_text("pretrained: 2025\n")
    assert "2025" in run_cli("test --config job.yaml --data.test test.csv", exit_code=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize("command_line", ["test --data.test test.csv", "validate --data.val test.csv"])
def test_evaluation_prints_metrics_per_scenario_and_writes_no_files(run_cli, saved_model, command_line):
    initial_files = set(Path().iterdir())
    result = run_cli(f"{command_line} --pretrained saved")
    assert (
        f"{roc_auc_score(pl.read_csv('test.csv')['click'], predict_test_rows('saved')):.4f}" in result.stdout
    )
    assert "search" in result.stdout
    assert set(Path().iterdir()) == initial_files


@pytest.mark.slow
def test_predict_preserves_row_order_and_applies_keep_and_read_options(run_cli, saved_model):
    rows = make_click_frame(50, seed=9).drop("click")
    rows.write_csv("new.csv", separator="^")
    run_cli(
        "predict --pretrained saved --input new.csv --data.separator ^ --keep user_id item_id --output p.csv"
    )
    predictions = pl.read_csv("p.csv")
    assert predictions.drop("probability").equals(rows.select("user_id", "item_id"))
    np.testing.assert_allclose(predictions["probability"], saved_model.predict(rows), atol=1e-7)


@pytest.mark.slow
def test_fine_tuning_overrides_only_the_given_hyperparameters(run_cli, saved_model):
    run_cli(f"{FINE_TUNE_COMMAND} --model.lr 0 --model.dropout 0.25 --data.insist true")
    fine_tuned = from_pretrained("next")
    assert fine_tuned.hyperparameters == saved_model.hyperparameters | {"lr": 0, "dropout": 0.25}
    torch.testing.assert_close(fine_tuned.network.state_dict(), saved_model.network.state_dict())
    assert fine_tuned.encoder.digest != saved_model.encoder.digest


@pytest.mark.slow
def test_per_field_embedding_dim_is_parsed_for_any_field_name(run_cli):
    names = {"user_id": "user.id", "item_id": "items", "device": "1"}
    make_click_frame().select(*names, "click").rename(names).write_csv("special.csv")
    embedding_dims = {"user.id": 2, "items": 3, "1": 4}
    data = CTRDataModule(train="special.csv", label="click", click_stats=False)
    train_model(GDCN(embedding_dim=embedding_dims, hidden_units=[8]), data).save_pretrained("special")
    run_cli(
        "fit --pretrained special --data.train special.csv --model.lr 0.1 "
        "--trainer.max_epochs 1 --output next"
    )
    assert from_pretrained("next").hyperparameters["embedding_dim"] == embedding_dims


@pytest.mark.slow
def test_fine_tuning_resumes_from_its_saved_config_and_checkpoint(run_cli, saved_model):
    run_cli(f"{FINE_TUNE_COMMAND} --model.lr 0.01")
    (checkpoint,) = Path().rglob("*.ckpt")
    run_cli(
        f"fit --config lightning_logs/version_0/config.yaml --ckpt_path {checkpoint} --trainer.max_epochs 2"
    )
    run_cli(f"{FINE_TUNE_COMMAND} --model.lr 0.01 --trainer.max_epochs 2 --output uninterrupted")
    np.testing.assert_array_equal(predict_test_rows("next"), predict_test_rows("uninterrupted"))


@pytest.mark.slow
def test_repeating_the_saved_class_keeps_its_hyperparameters(run_cli, saved_model):
    run_cli(f"{FINE_TUNE_COMMAND} --model GDCN")
    assert from_pretrained("next").hyperparameters == saved_model.hyperparameters


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        (f"{FINE_TUNE_COMMAND} --model DCNv2", "is a GDCN, not a DCNv2"),
        (f"{FINE_TUNE_COMMAND} --model.cross_layers 2", "--model.cross_layers is 2"),
        ("test --pretrained saved --ckpt_path last.ckpt", "not both"),
        ("test --pretrained saved --data.test test.csv --model.lr 0.5", "Only `fit --pretrained`"),
    ],
)
def test_option_incompatible_with_the_saved_model_raises(run_cli, saved_model, command_line, message):
    assert message in run_cli(command_line, exit_code=1).stderr


@pytest.mark.slow
def test_python_checkpoint_predicts_and_resumes_without_the_model_option(run_cli):
    def predict_after_fit(epochs):
        torch.manual_seed(0)
        trainer, model = make_trainer(max_epochs=epochs), GDCN(embedding_dim=4, hidden_units=[8], lr=0.01)
        trainer.fit(model, create_datamodule())
        trainer.save_checkpoint(f"{epochs}.ckpt")
        return model.predict("test.csv")

    first_epoch_predictions, second_epoch_predictions = predict_after_fit(1), predict_after_fit(2)
    run_cli("predict --ckpt_path 1.ckpt --input test.csv --output out.parquet")
    np.testing.assert_array_equal(pl.read_parquet("out.parquet")["probability"], first_epoch_predictions)
    resume_command = (
        f"fit --ckpt_path 1.ckpt {DATA_OPTIONS} --trainer.max_epochs 2 --trainer.precision 32 "
        "--output resumed"
    )
    run_cli(resume_command)
    np.testing.assert_array_equal(predict_test_rows("resumed"), second_epoch_predictions)
    assert "--model.lr is 0.5" in run_cli(f"{resume_command} --model.lr 0.5", exit_code=1).stderr


@pytest.mark.slow
def test_cli_checkpoint_loads_in_python(run_cli):
    run_cli(f"{FIT_COMMAND} --output best")
    (checkpoint,) = Path().rglob("*.ckpt")
    np.testing.assert_array_equal(
        GDCN.load_from_checkpoint(checkpoint).predict("test.csv"), predict_test_rows("best")
    )


@pytest.mark.slow
def test_logs_checkpoints_and_models_can_be_urls(run_cli, memory_filesystem):
    initial_files = set(Path().iterdir())
    run_cli(f"{FIT_COMMAND} --trainer.default_root_dir memory://runs")
    run_directory = "memory://runs/lightning_logs/version_0"
    (checkpoint,) = memory_filesystem.glob(f"{run_directory}/checkpoints/*.ckpt")
    resume_options = f"--ckpt_path memory:/{checkpoint} --trainer.max_epochs 2 --output memory://resumed"
    run_cli(f"fit --config {run_directory}/config.yaml {resume_options}")
    assert from_pretrained("memory://resumed").record["training"]["epochs"] == 2
    assert set(Path().iterdir()) == initial_files
