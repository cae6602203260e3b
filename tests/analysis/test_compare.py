import copy
import importlib
from pathlib import Path

import polars as pl
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from lit_ctr import DNN, FM, LR, CTRDataModule
from lit_ctr.analysis import compare as compare_module
from lit_ctr.analysis.compare import compare
from lit_ctr.errors import DataError, SettingsError
from tests.helpers import make_click_frame, train_model

ONE_EPOCH = {"max_epochs": 1, "accelerator": "cpu", "precision": "32-true"}
DURATION_COLUMNS = ("seconds", "cpu_seconds")


def make_datamodule(train=None, test=None, **options):
    return CTRDataModule(
        train=make_click_frame() if train is None else train,
        val=make_click_frame(200, seed=1),
        test=make_click_frame(300, seed=2) if test is None else test,
        **{"label": "click", "scenario": "scenario", "batch_size": 128} | options,
    )


@pytest.fixture
def trained_runs(monkeypatch):
    """Record (class name, seed) for each run that is trained rather than loaded from the cache."""
    calls, train_candidate = [], compare_module.train_candidate

    def record_call(model, data, seed, *args):
        calls.append((type(model).__name__, seed))
        return train_candidate(model, data, seed, *args)

    monkeypatch.setattr(compare_module, "train_candidate", record_call)
    return calls


@pytest.mark.slow
def test_metrics_match_a_standalone_fit_with_the_same_seed():
    row = compare([FM], make_datamodule(), seeds=[0], trainer_options=ONE_EPOCH).row(0, named=True)
    torch.manual_seed(0)
    model, test = train_model(FM(), make_datamodule()), make_click_frame(300, seed=2)
    scores, is_feed = model.predict(test), (test["scenario"] == "feed").to_numpy()
    assert row["test_auc"] == pytest.approx(roc_auc_score(test["click"], scores), abs=1e-4)
    assert row["test_logloss"] == pytest.approx(log_loss(test["click"], scores), abs=1e-5)
    assert row["test_auc/feed"] == pytest.approx(
        roc_auc_score(test["click"].filter(is_feed), scores[is_feed]), abs=1e-4
    )
    assert (row["parameters"], row["epochs"]) == (
        sum(parameter.numel() for parameter in model.parameters()),
        1,
    )


@pytest.mark.slow
def test_gains_are_relative_to_the_baseline_and_saved_as_csv():
    models = {
        "=frozen": DNN(hidden_units=[8], lr=0.0, calibrate=False),
        "learning": {"class_path": "DNN", "init_args": {"hidden_units": [8], "lr": "1e-2"}},
    }
    data = make_datamodule(make_click_frame(4000), test=make_click_frame(3000, seed=2))
    random_state = torch.get_rng_state()
    table = compare(models, data, 3, "=frozen", "out", ONE_EPOCH | {"max_epochs": 3})
    frozen, learning = table.rows(named=True)
    assert learning["gain"] == pytest.approx(learning["test_auc"] - frozen["test_auc"])
    assert 0 < learning["gain_low"] < learning["gain"] < learning["gain_high"]
    assert learning["auc_std"] > 0
    assert (frozen["gain"], frozen["gain_low"]) == (0, None)
    saved = pl.read_csv("out/comparison.csv")
    assert saved["model"].to_list() == ["'=frozen", "learning"]
    assert saved["test_auc"].to_list() == pytest.approx(table["test_auc"].to_list())
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.slow
def test_trained_models_are_scored_with_their_own_vocabularies(trained_runs):
    test_rows = make_click_frame(500, seed=2).with_columns(pl.col("scenario").replace("search", "shop"))
    old, new = (
        train_model(FM(), make_datamodule()),
        train_model(FM(), make_datamodule(test_rows.tail(100).vstack(make_click_frame(seed=3)))),
    )
    record, test_rows = copy.deepcopy(new.record), test_rows.head(400)
    table = compare([old, new], CTRDataModule(test=test_rows, group="user_id"))
    assert (table["model"].to_list(), trained_runs, new.record) == (["FM 1", "FM 2"], [], record)

    row, test_rows = (
        table.row(1, named=True),
        test_rows.with_columns(old=old.predict(test_rows), new=new.predict(test_rows)),
    )
    for suffix, subset in {"": test_rows, "/shop": test_rows.filter(scenario="shop")}.items():
        aucs, losses = (
            [metric(subset["click"], subset[name]) for name in ("old", "new")]
            for metric in (roc_auc_score, log_loss)
        )
        assert row[f"gain{suffix}"] == pytest.approx(aucs[1] - aucs[0], abs=1e-4)
        assert row[f"logloss_gain{suffix}"] == pytest.approx(losses[0] - losses[1], abs=1e-5)
        for gain in ("gain", "gauc_gain", "logloss_gain"):
            assert row[f"{gain}_low{suffix}"] < row[f"{gain}{suffix}"] < row[f"{gain}_high{suffix}"]
    assert row["gauc_gain"] == pytest.approx(row["test_gauc"] - table["test_gauc"][0])


@pytest.mark.slow
def test_training_overlap_different_labels_and_mixed_models_raise():
    test_rows = make_click_frame(seed=4).with_columns(bought=pl.col("click").shuffle(0))
    old = train_model(LR(), make_datamodule())
    with pytest.raises(DataError, match="LR 2 was trained on 100%"):
        compare(
            [old, train_model(LR(), make_datamodule(test_rows.drop("bought")))], CTRDataModule(test=test_rows)
        )
    other = CTRDataModule(train=make_click_frame().rename({"click": "bought"}), label="bought")
    with pytest.raises(SettingsError, match="different labels"):
        compare([old, train_model(LR(), other)], CTRDataModule(test=test_rows))
    with pytest.raises(SettingsError, match="only trained or only untrained"):
        compare([old, FM], make_datamodule())


@pytest.mark.slow
def test_an_interrupted_comparison_resumes_to_the_same_table(trained_runs, monkeypatch):
    expected = compare(["LR", "FM"], make_datamodule(), 2, trainer_options=ONE_EPOCH)
    with monkeypatch.context() as patch:
        patch.setattr(FM, "training_step", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            compare(["LR", "FM"], make_datamodule(), 2, output="out", trainer_options=ONE_EPOCH)
    trained_runs.clear()
    resumed = compare(["LR", "FM"], make_datamodule(), 2, output="out", trainer_options=ONE_EPOCH)
    assert trained_runs == [("FM", 0), ("LR", 1), ("FM", 1)]
    assert resumed.drop(DURATION_COLUMNS).equals(expected.drop(DURATION_COLUMNS))


@pytest.mark.slow
def test_cached_runs_are_reused_regardless_of_model_names(trained_runs):
    for model in (LR, FM):
        compare([model], make_datamodule(), 1, output="out", trainer_options=ONE_EPOCH)
    table = compare(
        {"linear": "LR", "pairs": FM()}, make_datamodule(), 1, output="out", trainer_options=ONE_EPOCH
    )
    assert len(trained_runs) == 2
    assert table["gain_low"][1] < table["gain"][1] < table["gain_high"][1]


@pytest.mark.slow
def test_changed_settings_or_data_invalidate_cached_runs(trained_runs):
    flipped = make_click_frame().with_columns(click=1 - pl.col("click"))
    arguments = {
        "models": [LR],
        "data": make_datamodule(),
        "seeds": 1,
        "output": "out",
        "trainer_options": ONE_EPOCH,
    }
    changes = [
        {},
        {"models": [LR(lr=0.1)]},
        {"seeds": [5]},
        {"trainer_options": ONE_EPOCH | {"gradient_clip_val": 0.1}},
        {"data": make_datamodule(batch_size=64)},
        {"data": make_datamodule(train=flipped)},
        {"data": make_datamodule(test=flipped)},
    ]
    for count, change in enumerate(changes, 1):
        compare(**arguments | change)
        assert len(trained_runs) == count, change


@pytest.mark.slow
def test_changed_model_code_invalidates_cached_runs(trained_runs, monkeypatch):
    Path("edited_model.py").write_text("from lit_ctr import LR\n\nclass EditedModel(LR): ...\n")
    monkeypatch.syspath_prepend(Path.cwd())
    for edit, count in [("", 1), ("", 1), ("EditedModel.equal_widths = False\n", 2)]:
        Path("edited_model.py").write_text(Path("edited_model.py").read_text() + edit)
        model = importlib.import_module("edited_model").EditedModel
        compare([model], make_datamodule(), 1, output="out", trainer_options=ONE_EPOCH)
        assert len(trained_runs) == count


@pytest.mark.slow
def test_validation_only_never_reads_the_test_rows():
    Path("test.csv").write_text("not,these\ncolumns,either\n")
    table = compare(
        [LR], make_datamodule(test="test.csv"), 1, trainer_options=ONE_EPOCH, validation_only=True
    )
    assert "val_auc/feed" in table.columns
    assert not [name for name in table.columns if name.startswith("test")]


@pytest.mark.slow
def test_output_expands_the_home_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    compare(["LR"], make_datamodule(), seeds=1, output="~/out", trainer_options=ONE_EPOCH)
    assert Path("home/out/comparison.csv").is_file()


@pytest.mark.slow
def test_corrupt_run_file_raises_with_its_path():
    compare([LR], make_datamodule(), 1, output="out", trainer_options=ONE_EPOCH)
    (run,) = Path("out/runs").iterdir()
    run.write_bytes(run.read_bytes()[:50])
    with pytest.raises(DataError, match=f"{run.name} is corrupt"):
        compare([LR], make_datamodule(), 1, output="out", trainer_options=ONE_EPOCH)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": []}, "no models"),
        ({"models": ["LR", "GDNC"]}, "no model 'GDNC'"),
        ({"models": [LR, LR(lr=0.1)]}, "only the distinct names 'LR'"),
        ({"models": {"x": {"class_path": "LR", "init_args": {"rl": 1}}}}, "rl"),
        ({"baseline": "FM"}, "`baseline` is 'FM'"),
        ({"seeds": 0}, "seeds"),
        ({"seeds": [1, 1]}, "distinct"),
        ({"trainer_options": {"devices": 2}}, "one device"),
    ],
)
def test_invalid_settings_raise_before_training(options, message, trained_runs):
    with pytest.raises(SettingsError, match=message):
        compare(**{"models": [LR], "data": make_datamodule()} | options)
    assert not trained_runs
