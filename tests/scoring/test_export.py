import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partialmethod
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from torch.onnx._internal.exporter._registration import ONNXRegistry

from lit_ctr import DNN, GDCN, LR, CTRDataModule, Scorer, from_pretrained, hub, list_models
from lit_ctr.errors import DataError, ModelFolderError, SettingsError
from lit_ctr.onnx_export import export
from lit_ctr.server.service import ScoringService
from lit_ctr.training.registry import get_model_class
from tests.helpers import make_click_frame, train_model
from tests.scoring import sample_data

pytestmark = [
    pytest.mark.requires_onnxruntime,
    pytest.mark.filterwarnings("ignore::lit_ctr.scoring.drift.UnknownValuesWarning"),
]

NO_TORCH_SCRIPT = """
import json, sys, lit_ctr
scores = lit_ctr.Scorer(sys.argv[1]).predict("new.csv").tolist()
assert not {"torch", "lightning"} & set(sys.modules)
print(json.dumps(scores))
"""

FORK_SCRIPT = """
import json, multiprocessing, sys
from lit_ctr import Scorer
from lit_ctr.errors import SettingsError

def predict_or_get_error(_):
    try:
        return scorer.predict("new.csv").tolist()
    except SettingsError as error:
        return str(error)

def score_in_fork():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(predict_or_get_error, [None]).get(60)

scorer = Scorer(sys.argv[1], threads=2)
print(json.dumps([score_in_fork(), predict_or_get_error(None), score_in_fork()]))
"""


def create_test_rows(row_count):
    """Return unlabeled rows. The first has an unseen user and scenario, and a missing value."""
    rows = (
        make_click_frame(600, seed=1)
        .drop("click")
        .head(row_count)
        .cast({"user_id": pl.String, "scenario": pl.String})
    )
    return [
        rows.row(0, named=True) | {"user_id": "new", "scenario": "new", "price": None},
        *rows[1:].to_dicts(),
    ]


def build_perturbed_model(name, encoder):
    """Build the model `name` for `encoder`, and add N(0, 0.05²) noise to every parameter.

    Initial values that are zero, or equal across scenarios, could mask an export error.
    """
    torch.manual_seed(0)
    defaults = get_model_class(name)().hyperparameters
    small_options = {"embedding_dim": 8, "hidden_units": [8], "layers": 1, "cross_layers": 2}
    model = get_model_class(name)(**{key: value for key, value in small_options.items() if key in defaults})
    model.build(encoder)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
    return model


def assert_same_scores(scorer, model, row_counts=(1, 7)):
    for row_count in row_counts:
        actual = scorer.predict(create_test_rows(row_count))
        expected = model.predict(create_test_rows(row_count))
        assert actual.shape == (row_count,)
        np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=0)
    assert expected.std() > 1e-4


@pytest.fixture(scope="module", autouse=True)
def _cached_operator_registry():
    """Cache the exporter's operator registry. Rebuilding it takes a third of each test export's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib)))
        yield


@pytest.fixture(scope="module")
def model():
    data = CTRDataModule(train=make_click_frame(), label="click", scenario="scenario", negative_rate=0.5)
    return train_model(GDCN(embedding_dim=4, cross_layers=1, hidden_units=[8], batch_norm=True), data)


@pytest.fixture(scope="module")
def export_directory(model, tmp_path_factory):
    return export(model, tmp_path_factory.mktemp("export"))


@pytest.fixture(scope="module")
def categorical_encoder():
    rows = make_click_frame().select("user_id", "item_id", "device", "click")
    return CTRDataModule(train=rows, label="click", click_stats=False).prepare()


@pytest.mark.slow
@pytest.mark.parametrize("name", list_models())
def test_every_model_exports_with_a_dynamic_batch_size(name, model, capfd):
    model = build_perturbed_model(name, model.encoder)
    assert_same_scores(Scorer(export(model, "onnx")), model)
    assert "onnxruntime" not in capfd.readouterr().err
    assert model.training


@pytest.mark.slow
def test_model_without_dense_features_or_scenarios_exports(categorical_encoder):
    assert categorical_encoder.schema.dense_count == 0
    model = build_perturbed_model("SATrans", categorical_encoder)
    assert_same_scores(Scorer(export(model, "onnx")), model)


@pytest.mark.slow
def test_model_without_ids_exports():
    rows = make_click_frame().select("click", look=pl.concat_list("price", "noise_number"))
    model = build_perturbed_model("DNN", CTRDataModule(train=rows, label="click", vectors=["look"]).prepare())
    assert model.encoder.schema.id_column_count == 0
    actual, expected = Scorer(export(model, "onnx")).predict(rows), model.predict(rows)
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=0)
    assert expected.std() > 1e-4


@pytest.mark.slow
def test_multi_task_model_and_its_export_observe_identically():
    data = CTRDataModule(
        train=sample_data.make_day_frame(0),
        tables=sample_data.make_feature_tables(),
        **sample_data.DATA_OPTIONS,
    )
    model = train_model(DNN(embedding_dim=4, hidden_units=[8]), data)
    rows = sample_data.make_day_frame(2).head(20)
    model.observe(sample_data.make_day_frame(1).head(200))
    model.save_pretrained("model")
    scorer = Scorer(export(model, "onnx"))
    np.testing.assert_allclose(scorer.predict(rows), model.predict(rows), atol=1e-5, rtol=1e-5)

    service = ScoringService("model", load_model=lambda path: from_pretrained(path).predictor())
    observed_rows = sample_data.make_day_frame(1)
    assert service.observe(observed_rows) == scorer.observe(observed_rows) == len(observed_rows) - 200
    service.write_checkpoint()
    service.close()
    np.testing.assert_allclose(
        scorer.predict(rows), from_pretrained("model").predict(rows), atol=1e-5, rtol=1e-5
    )


@pytest.mark.slow
def test_per_field_embedding_dims_export(model):
    embedding_dims = {field.name: 2 + index % 3 for index, field in enumerate(model.encoder.schema.fields)}
    mixed_dim_model = get_model_class("DeepFM")(embedding_dim=embedding_dims, hidden_units=[8])
    mixed_dim_model.build(model.encoder)
    assert_same_scores(Scorer(export(mixed_dim_model, "onnx")), mixed_dim_model)


@pytest.fixture(scope="module")
def external_data_export(model, tmp_path_factory):
    """Export `model` with an external data file, as for weights above 2 GB, and return the directory."""
    program_class = torch.onnx.ONNXProgram
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program_class, "save", partialmethod(program_class.save, external_data=True))
        directory = export(model, tmp_path_factory.mktemp("external_data"))
    assert (directory / "model.onnx.data").stat().st_size > 0
    return directory


@pytest.mark.slow
def test_external_data_is_opened_by_path(model, external_data_export):
    scorer = Scorer(external_data_export)
    assert_same_scores(scorer, model)
    assert Path(scorer._runtime[1]._model_path).with_suffix(".onnx.data").is_file()


@pytest.mark.slow
def test_overwriting_external_data_fails_new_scorers_and_does_not_affect_existing_ones(
    model, external_data_export
):
    shutil.copytree(external_data_export, "onnx")
    unused_scorer, used_scorer = Scorer("onnx"), Scorer("onnx")
    assert_same_scores(used_scorer, model)
    data_path = Path("onnx/model.onnx.data")
    data_path.write_bytes(bytes(data_path.stat().st_size))
    with pytest.raises(ModelFolderError, match=r"model\.onnx\.data is corrupt"):
        Scorer("onnx")
    shutil.rmtree("onnx")
    assert_same_scores(unused_scorer, model)
    assert_same_scores(used_scorer, model)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forking is only safe on Linux")
def test_forks_share_the_external_data_snapshot_which_is_deleted_at_exit(external_data_export, tmp_path):
    pl.DataFrame(create_test_rows(7)).write_csv("new.csv")
    (temporary_directory := tmp_path / "tmp").mkdir()
    command = [sys.executable, "-c", FORK_SCRIPT, external_data_export]
    output = subprocess.check_output(command, env=os.environ | {"TMPDIR": str(temporary_directory)})
    child_scores, parent_scores, _ = json.loads(output)
    assert child_scores == parent_scores
    assert not list(temporary_directory.glob(".lit_ctr*"))


@pytest.mark.slow
def test_export_and_scorer_accept_a_url(model, external_data_export, memory_filesystem):
    scorer = Scorer(export(model, "memory://bucket/onnx"))
    assert_same_scores(pickle.loads(pickle.dumps(scorer)), model)
    Scorer(external_data_export).save(Path("memory://bucket/onnx"))
    assert_same_scores(Scorer(Path("memory://bucket/onnx")), model)
    with pytest.raises(SettingsError, match="serve is the URL 'memory://bucket/onnx'"):
        ScoringService("memory://bucket/onnx")
    assert list(Path().iterdir()) == []


@pytest.mark.slow
def test_export_includes_the_downsampling_correction(categorical_encoder):
    model = LR()
    model.build(categorical_encoder)
    for weight in model.parameters():
        torch.nn.init.zeros_(weight)
    model.calibration.correction.fill_(np.log(0.1))
    assert Scorer(export(model, "onnx")).predict(create_test_rows(1)) == pytest.approx([1 / 11])


@pytest.mark.slow
def test_export_includes_calibration_across_batches(model, export_directory):
    assert model.calibration.shift != 0
    assert_same_scores(Scorer(export_directory), model, row_counts=[Scorer.batch_rows + 1])


@pytest.mark.slow
def test_scorer_does_not_import_torch(model, export_directory):
    pl.DataFrame(create_test_rows(7)).write_csv("new.csv")
    process = subprocess.run(
        [sys.executable, "-c", NO_TORCH_SCRIPT, export_directory], stdout=subprocess.PIPE, check=True
    )
    np.testing.assert_allclose(json.loads(process.stdout), model.predict("new.csv"), atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forking is only safe on Linux")
def test_scorer_works_after_an_early_fork_and_raises_after_a_late_fork(export_directory):
    pl.DataFrame(create_test_rows(7)).write_csv("new.csv")
    early_fork_scores, parent_scores, late_fork_error = json.loads(
        subprocess.check_output([sys.executable, "-c", FORK_SCRIPT, export_directory])
    )
    assert early_fork_scores == parent_scores
    assert len(parent_scores) == 7
    assert "multiprocessing's 'spawn' start method" in late_fork_error


@pytest.mark.slow
def test_scorer_predicts_after_its_directory_is_deleted_and_pickles_as_a_path(export_directory):
    scorer_without_directory = Scorer(shutil.copytree(export_directory, "copy"))
    shutil.rmtree("copy")
    pickled = pickle.dumps(Scorer(export_directory))
    assert len(pickled) < 1000
    np.testing.assert_array_equal(
        scorer_without_directory.predict(create_test_rows(3)),
        pickle.loads(pickled).predict(create_test_rows(3)),
    )


@pytest.mark.slow
def test_scorer_is_thread_safe(export_directory):
    scorer, rows = Scorer(export_directory, threads=1), create_test_rows(120)
    with ThreadPoolExecutor(6) as pool:
        batch_scores = list(pool.map(scorer.predict, [rows[start : start + 3] for start in range(0, 120, 3)]))
    np.testing.assert_allclose(np.concatenate(batch_scores), scorer.predict(rows), atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("max_graph_bytes", "expected_thread_count"), [(2**27, 1), (0, 3)])
def test_multithreaded_predict_preserves_row_order_and_gives_each_worker_one_thread(
    export_directory, max_graph_bytes, expected_thread_count, monkeypatch
):
    monkeypatch.setattr("lit_ctr.scoring.scorer.MAX_DUPLICATED_GRAPH_BYTES", max_graph_bytes)
    rows, scorer = make_click_frame(20_000, seed=1), Scorer(export_directory, threads=3)
    scorer.predict(rows[:1000])
    assert "_worker_session" not in vars(scorer)
    np.testing.assert_allclose(scorer.predict(rows), Scorer(export_directory, 1).predict(rows), atol=1e-6)
    assert vars(scorer)["_worker_session"].get_session_options().intra_op_num_threads == expected_thread_count


@pytest.mark.slow
def test_predict_file_matches_predict(export_directory):
    rows, scorer = make_click_frame(50, seed=1), Scorer(export_directory)
    scorer.predict_file(rows, "scores.parquet", keep=["item_id"])
    expected = rows.select("item_id", probability=scorer.predict(rows))
    assert pl.read_parquet("scores.parquet").to_dicts() == expected.to_dicts()


@pytest.mark.slow
def test_empty_input_returns_no_predictions_and_missing_column_raises(export_directory):
    assert Scorer(export_directory).predict(make_click_frame().clear()).shape == (0,)
    with pytest.raises(DataError, match="item_id"):
        Scorer(export_directory).predict(make_click_frame().drop("item_id"))


@pytest.mark.slow
def test_export_stores_the_hyperparameters_and_record(model, export_directory):
    description = hub.read_manifest(export_directory, None).description
    assert description == model.description
    assert description.hyperparameters["patience"] == model.hparams["patience"]


@pytest.mark.slow
def test_export_contains_no_local_path(export_directory):
    for path in export_directory.rglob("*.*"):
        assert b".py" not in path.read_bytes()


@pytest.mark.slow
def test_graph_with_different_predictions_is_not_saved(categorical_encoder, export_directory, monkeypatch):
    original_config = (export_directory / "config.json").read_bytes()
    model = build_perturbed_model("LR", categorical_encoder)
    compute_predictions = model.compute_predictions
    monkeypatch.setattr(
        model, "compute_predictions", lambda batch: compute_predictions(batch) + torch.compiler.is_exporting()
    )
    with pytest.raises(ModelFolderError, match="differ from the model's"):
        export(model, export_directory)
    assert (export_directory / "config.json").read_bytes() == original_config
    assert Scorer(export_directory).predict(create_test_rows(1)).shape == (1,)


@pytest.mark.slow
def test_loading_a_directory_of_the_wrong_format_raises(model, export_directory):
    model.save_pretrained("model")
    with pytest.raises(ModelFolderError, match="contains a saved model"):
        export(model, "model")
    with pytest.raises(ModelFolderError, match="contains a saved model"):
        Scorer("model")
    with pytest.raises(ModelFolderError, match="contains an ONNX export"):
        from_pretrained(export_directory)
