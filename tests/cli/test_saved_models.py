"""Tests of the `report`, `explain`, `export`, `push`, `serve` and `zoo` commands."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import yaml

from lit_ctr import Scorer, from_pretrained


def test_explain_writes_the_contributions_after_the_kept_columns(run_cli, saved_model):
    rows, background = pl.read_csv("test.csv").head(5), pl.read_csv("valid.csv").head(2)
    rows.write_csv("rows.csv")
    background.write_csv("background.csv")
    command = "explain --pretrained saved --input rows.csv --background background.csv --max_evaluations 50"
    run_cli(f"{command} --keep click user_id --output out.parquet")
    expected = saved_model.predict_contributions(rows, background=background, max_evaluations=50)
    table = pl.read_parquet("out.parquet")
    assert table.columns == ["click", "value_user_id", *expected.columns]
    assert table["value_user_id"].to_list() == rows["user_id"].to_list()
    np.testing.assert_allclose(table[expected.columns], expected, atol=1e-6)
    assert "also the input" in run_cli(f"{command} --output background.csv", exit_code=1).stderr


@pytest.mark.requires_onnxruntime
@pytest.mark.filterwarnings("ignore::lit_ctr.scoring.DriftWarning")
def test_explain_accepts_an_export(run_cli):
    directory = Path(__file__).parents[1] / "released" / "format-1"
    run_cli(f"explain --pretrained {directory}/gdcn-onnx --input {directory}/rows.csv --output out.csv")
    logits = pl.read_csv("out.csv").sum_horizontal().to_numpy()
    expected = pl.read_csv(directory / "scores.csv")["gdcn"]
    np.testing.assert_allclose(1 / (1 + np.exp(-logits)), expected, atol=1e-5)


def test_report_writes_html_and_applies_read_options(run_cli, saved_model):
    pl.read_csv("test.csv").write_csv("special.csv", separator="^")
    run_cli("report --pretrained saved --input special.csv --data.separator ^ --output page.html")
    assert "age_band" in Path("page.html").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.requires_onnxruntime
def test_exported_model_matches_the_original_predictions(run_cli, saved_model):
    run_cli("export --pretrained saved --output onnx")
    np.testing.assert_allclose(Scorer("onnx").predict("test.csv"), saved_model.predict("test.csv"), atol=1e-5)


@pytest.mark.slow
def test_push_is_private_by_default(run_cli, saved_model, hub):
    run_cli("push --pretrained saved --repo_id me/private --revision trial")
    run_cli("push --pretrained saved --repo_id me/public --private false")
    assert (hub.repositories["me/private"].private, hub.repositories["me/public"].private) == (True, False)
    run_cli("predict --pretrained me/private --revision trial --input test.csv --output out.parquet")
    np.testing.assert_array_equal(
        pl.read_parquet("out.parquet")["probability"], saved_model.predict("test.csv")
    )


@pytest.mark.slow
def test_zoo_entry_can_be_trained_listed_verified_and_published(run_cli, hub, monkeypatch):
    recipe = {
        "description": "LR on a synthetic dataset",
        "dataset": "synthetic",
        "data": "CTRDataModule",
        "data_options": {"train": "train.csv", "val": "valid.csv", "test": "test.csv", "label": "click"},
        "model": "LR",
        "trainer_options": {"max_epochs": 1},
        "license": "cc-by-sa-4.0",
        "credit": "Trained on generated rows",
    }
    Path("zoo/linear").mkdir(parents=True)
    Path("zoo/linear/recipe.yaml").write_text(yaml.safe_dump(recipe))
    monkeypatch.setenv("LIT_CTR_ZOO", str(Path("zoo").resolve()))
    run_cli("zoo train linear --data . --output zoo/linear")
    auc = f"{from_pretrained('linear').record['metrics']['test_auc']:.4f}"
    assert auc in run_cli("zoo list").stdout
    assert auc in run_cli("zoo verify linear --data .").stdout
    run_cli("zoo publish --namespace me")
    assert hub.repositories["me/linear"].private
    Path("zoo/linear/model.safetensors").write_bytes(b"corrupt")
    assert "model.safetensors" in run_cli("zoo verify", exit_code=1).stderr


def test_serve_is_writable_only_for_a_local_directory(run_cli, saved_model, monkeypatch):
    calls = []

    def record_call(directory, host, port, load_model, writable, **options):
        calls.append((host, port, type(load_model(directory)).__name__, writable))

    monkeypatch.setattr("lit_ctr.server.serve", record_call)
    run_cli("serve --pretrained saved --port 0")
    run_cli("serve --pretrained gdcn-kuairand-small")
    assert calls == [("127.0.0.1", 0, "Predictor", True), ("127.0.0.1", 8000, "Predictor", False)]
