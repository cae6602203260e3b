"""The MLflow flavor and Lightning's `MLFlowLogger`, with a SQLite store in a temporary directory."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import polars as pl
import pytest
from lightning.pytorch.loggers import MLFlowLogger
from mlflow.pyfunc import scoring_server
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import lit_ctr.mlflow
from lit_ctr import GDCN, LR, CTRClassifier, CTRDataModule, DataError, Scorer, SettingsError, from_pretrained
from lit_ctr.cli import main
from tests.helpers import make_click_frame, make_trainer, train_model

pytestmark = pytest.mark.slow

EXPORT_DIRECTORY = Path(__file__).parent / "released" / "format-2" / "feed-onnx"
LARGE_ID = 2**60
SCORING_SCRIPT = """
import json, sys
import mlflow, pandas
scores = mlflow.pyfunc.load_model(sys.argv[1]).predict(pandas.read_parquet("rows.parquet"))
print(json.dumps(scores.to_numpy().tolist()))
"""
USER_MODULE = """
from lit_ctr import LR

class UserRanker(LR):
    pass
"""


def make_rows(row_count, seed):
    """Return rows with 64-bit ids, integer ids with missing values, a list column and three labels."""
    rng = np.random.default_rng(seed)
    return make_click_frame(row_count, seed).with_columns(
        time=1_700_000_000 + 86_400 * seed + 60 * pl.int_range(row_count),
        shop_id=pl.Series(LARGE_ID + rng.integers(5, size=row_count)),
        region_id=pl.Series([None, *rng.integers(5, size=row_count - 1).tolist()]),
        topics=pl.Series([None, [], *rng.integers(9, size=(row_count - 2, 2)).tolist()]),
        like=pl.col("click").shuffle(seed),
        seconds=pl.Series(rng.exponential(size=row_count)),
    )


ROWS = make_rows(20, seed=1)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Select a new store and experiment, and return the store's URI."""
    directory = tmp_path_factory.mktemp("mlflow")
    uri, environment = f"sqlite:///{directory}/mlflow.db", os.environ.copy()
    mlflow.set_tracking_uri(uri)
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("ctr", (directory / "artifacts").as_uri()))
    yield uri
    mlflow.set_tracking_uri(None)
    for name in os.environ.keys() - environment.keys():
        if name.startswith("MLFLOW_"):
            del os.environ[name]


@pytest.fixture(autouse=True)
def _restore_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())  # MLflow prepends a loaded model's code.


@pytest.fixture(scope="module")
def logged_run(store):
    """Train with `MLFlowLogger`, log and register the model, and return it with its `ModelInfo`."""
    labels = {"label": ["click", "like", "seconds"], "amounts": "seconds"}
    data = CTRDataModule(
        make_rows(600, 0), test=make_rows(200, 2), scenario="scenario", time="time", **labels
    )
    model, logger = GDCN(embedding_dim=4, hidden_units=[8]), MLFlowLogger("ctr", tracking_uri=store)
    trainer = make_trainer(logger=logger)
    trainer.fit(model, data)
    trainer.test(model, data, verbose=False)
    return model, lit_ctr.mlflow.log_model(model, registered_model_name="ranker", run_id=logger.run_id)


def link_distributions(requirements, site_directory):
    """Fill `site_directory` with links to the installed distributions that `requirements` would install."""
    visited, pending, targets = set(), [Requirement(line) for line in requirements], {}
    while pending:
        requirement = pending.pop()
        for extra in {"", *requirement.extras}:
            if (key := (canonicalize_name(requirement.name), extra)) in visited:
                continue
            visited.add(key)
            distribution = importlib.metadata.distribution(requirement.name)
            names = {
                line.split(",")[0].split("/")[0] for line in distribution.read_text("RECORD").splitlines()
            }
            targets |= {name: distribution.locate_file(name) for name in names - {".."}}
            dependencies = map(Requirement, distribution.requires or [])
            pending += [
                item for item in dependencies if not item.marker or item.marker.evaluate({"extra": extra})
            ]
    site_directory.mkdir()
    for name, target in targets.items():
        (site_directory / name).symlink_to(target)


def score_in_new_process(model_uri, rows):
    """Score `rows` with only the logged code and requirements, which are linked into `site`."""
    rows.write_parquet("rows.parquet")
    requirements = Path(mlflow.pyfunc.get_model_dependencies(model_uri)).read_text().splitlines()
    link_distributions([*requirements, "alembic"], Path("site"))  # The SQL store requires alembic.
    command, environment = [sys.executable, "-S", "-c", SCORING_SCRIPT, model_uri], {"PYTHONPATH": "site"}
    result = subprocess.run(command, capture_output=True, env=os.environ | environment)
    assert result.returncode == 0, result.stderr.decode()
    return np.array(json.loads(result.stdout))


def test_registered_model_scores_raw_rows_in_a_new_process(logged_run):
    scores = score_in_new_process("models:/ranker/1", ROWS)
    np.testing.assert_allclose(scores, logged_run[0].predict(ROWS), rtol=1e-5)


@pytest.mark.requires_onnxruntime
def test_command_registers_an_export_that_scores_without_torch(store, capsys):
    assert main(["mlflow", "--pretrained", str(EXPORT_DIRECTORY), "--registered_model_name", "export"]) == 0
    model_uri, scorer = capsys.readouterr().out.strip(), Scorer(EXPORT_DIRECTORY, catch_up=False)
    assert model_uri == "models:/export/1"
    rows = pl.DataFrame(dict.fromkeys(scorer.encoder.input_columns, (None, None)))
    rows = rows.with_columns(look=pl.Series([[0.5, 2.0], None]), time=2e9)
    np.testing.assert_allclose(score_in_new_process(model_uri, rows), scorer.predict(rows), rtol=1e-5)
    assert not Path("site/torch").exists()


def test_logger_records_the_run_to_which_the_model_belongs(logged_run):
    model, info = logged_run
    run = mlflow.get_run(info.run_id)
    assert run.data.metrics["test_auc.like"] == pytest.approx(model.record["metrics"]["test_auc/like"])
    assert run.data.params["embedding_dim"] == "4"
    assert [output.model_id for output in run.outputs.model_outputs] == [info.model_id]


def test_signature_accepts_missing_values_integer_ids_and_lists(logged_run):
    model, info = logged_run
    pyfunc, expected = mlflow.pyfunc.load_model(info.model_uri), model.predict(ROWS)
    assert info.signature.outputs.input_names() == list(model.encoder.outputs)
    frame = ROWS.to_pandas().set_axis(range(100, 120))
    assert pyfunc.predict(frame).index.equals(frame.index)
    for rows in (frame, ROWS.to_pandas(use_pyarrow_extension_array=True), ROWS.to_dicts()):
        np.testing.assert_allclose(pyfunc.predict(rows), expected, rtol=1e-5)
    assert pyfunc.predict(frame[:0]).shape == (0, 3)

    body = json.dumps({"dataframe_records": ROWS.to_dicts()}, default=str)
    reply = scoring_server.invocations(body, "application/json", pyfunc, info.signature.inputs)
    np.testing.assert_allclose(pd.DataFrame(json.loads(reply.response)["predictions"]), expected, rtol=1e-5)

    with pytest.raises(mlflow.MlflowException, match=r"missing inputs \['shop_id'\]"):
        pyfunc.predict(frame.drop(columns="shop_id"))
    with pytest.raises(DataError, match="shop_id"):  # pandas rounds a 64-bit id beside a missing value.
        pyfunc.predict([ROWS.row(0, named=True), ROWS.row(1, named=True) | {"shop_id": None}])


def test_load_model_returns_the_native_model_and_nothing_is_pickled(logged_run, tmp_path):
    model, info = logged_run
    loaded = lit_ctr.mlflow.load_model(info.model_uri, str(tmp_path))
    np.testing.assert_array_equal(loaded.predict(ROWS), model.predict(ROWS))
    assert list(tmp_path.rglob("model.safetensors"))
    assert not [path for path in tmp_path.rglob("*") if path.suffix in (".pkl", ".pth", ".ckpt")]


@pytest.mark.parametrize("as_array", [False, True])
def test_classifier_scores_the_input_type_that_it_was_fitted_on(as_array):
    features = ROWS.select("region_id", "seconds").to_pandas()
    features = features.to_numpy() if as_array else features
    classifier = CTRClassifier("LR", trainer_options={"max_epochs": 1}).fit(features, [0, 1] * 10)
    lit_ctr.mlflow.save_model(classifier, "saved")
    scores = mlflow.pyfunc.load_model("saved").predict(features)["probability"]
    np.testing.assert_allclose(scores, classifier.predict_proba(features)[:, 1], rtol=1e-6)


def test_module_of_a_user_defined_class_is_logged_and_imported(monkeypatch):
    Path("sources").mkdir()
    Path("sources/user_ranker.py").write_text(USER_MODULE)
    sys.path.insert(0, "sources")
    model = train_model(importlib.import_module("user_ranker").UserRanker())
    lit_ctr.mlflow.save_model(model, "saved")
    sys.path.remove("sources")
    del sys.modules["user_ranker"]
    loaded = mlflow.pyfunc.load_model("saved").get_raw_model()
    assert Path(sys.modules.pop("user_ranker").__file__).match("saved/code/user_ranker.py")
    np.testing.assert_array_equal(loaded.predict(ROWS), model.predict(ROWS))

    monkeypatch.setattr(type(loaded), "__module__", "__main__")
    with pytest.raises(SettingsError, match="UserRanker is defined in `__main__`"):
        lit_ctr.mlflow.save_model(loaded, "from_main")


@pytest.mark.parametrize("model", [LR(), CTRClassifier()])
def test_untrained_model_raises_and_leaves_no_logged_model(store, model):
    with pytest.raises(SettingsError, match="cannot score rows"):
        lit_ctr.mlflow.log_model(model, "untrained")
    assert mlflow.search_logged_models(filter_string="name = 'untrained'", output_format="list") == []


def test_fit_command_accepts_the_mlflow_logger(store):
    make_click_frame().write_csv("train.csv")
    mlflow.create_experiment("cli", Path("artifacts").absolute().as_uri())
    logger = {"class_path": "MLFlowLogger", "init_args": {"experiment_name": "cli", "tracking_uri": store}}
    options = "--model LR --data.train train.csv --trainer.max_epochs 1 --output model"
    assert main(["fit", *options.split(), "--trainer.logger", json.dumps(logger)]) == 0
    (run,) = mlflow.search_runs(experiment_names=["cli"], output_format="list")
    assert "- user_id" in mlflow.artifacts.load_text(f"{run.info.artifact_uri}/columns.yaml")
    assert run.data.metrics["val_auc"] == pytest.approx(from_pretrained("model").record["metrics"]["val_auc"])
