import itertools
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch
import yaml

from lit_ctr import FM, GDCN, LR, CTRDataModule, list_models
from lit_ctr.analysis import confidence_intervals, tuning
from lit_ctr.analysis.tuning import get_search_space, tune
from lit_ctr.data import synthetic_clicks
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.sources import Source
from lit_ctr.training.fit import fit_model
from lit_ctr.training.registry import get_model_class
from tests.helpers import make_click_frame, train_model

TRAINER_OPTIONS = {"max_epochs": 2, "accelerator": "cpu", "precision": "32-true"}


class ZeroLearningRateFM(FM):
    """An FM with the default `lr=0`, so training does not change its weights."""

    search_space: ClassVar = {"lr": [0.03], "embedding_dim": (2, 8)} | dict.fromkeys(
        ["embedding_l2", "embedding_dropout"]
    )

    def __init__(self, lr=0.0, **kwargs):
        super().__init__(lr=lr, **kwargs)


def make_datamodule(row_count=600, **options):
    return CTRDataModule(
        train=make_click_frame(row_count), val=make_click_frame(400, seed=1), label="click", **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", list_models())
def test_every_search_space_value_is_a_valid_hyperparameter(name):
    space = get_search_space(get_model_class(name)())
    assert "lr" in space
    for option, values in space.items():
        for value in values:
            assert get_model_class(name)(**{option: value}).hyperparameters[option] == value


def test_search_space_omits_non_default_hyperparameters():
    assert get_search_space(GDCN()).keys() - get_search_space(GDCN(lr=0.1, hidden_units=[8])).keys() == {
        "lr",
        "hidden_units",
    }


@pytest.mark.slow
def test_tune_runs_defaults_first_saves_the_best_model_and_resumes():
    Path("test.csv").write_text("not,these\ncolumns,either\n")
    data = make_datamodule(2000, test="test.csv")
    first = tune(ZeroLearningRateFM, data, "out", trials=1, trainer_options=TRAINER_OPTIONS).table
    assert first["options"].to_list() == ["defaults"]

    model, table = tune(ZeroLearningRateFM, data, "out", trials=2, trainer_options=TRAINER_OPTIONS)
    assert sorted(table["trial"]) == list(range(3))
    assert table.filter(options="defaults").drop("state").equals(first.drop("state"))
    assert model.record["metrics"]["val_auc"] == table["val_auc"][0] > first["val_auc"][0] + 0.03
    assert (table["state"][0], table["gain_low"][0] > 0) == ("kept", True)
    config = yaml.safe_load(Path("out/config.yaml").read_text(encoding="utf-8"))
    assert config["model"]["init_args"] == model.hyperparameters
    with pytest.raises(SettingsError, match="different data or settings"):
        tune(ZeroLearningRateFM, make_datamodule(), "out", trials=1, trainer_options=TRAINER_OPTIONS)


@pytest.mark.slow
def test_insignificant_gain_does_not_replace_the_defaults(monkeypatch):
    monkeypatch.setattr(
        confidence_intervals,
        "compute_gain",
        lambda *_: confidence_intervals.ConfidenceInterval(0.1, -0.01, 0.21),
    )
    model, table = tune(
        ZeroLearningRateFM, make_datamodule(2000), "out", trials=2, trainer_options=TRAINER_OPTIONS
    )
    assert (table["options"][0], model.hyperparameters["lr"]) == ("defaults", 0)
    assert table["val_auc"][1] > table["val_auc"][0]


@pytest.mark.slow
def test_trials_reuse_resolved_sizes_and_encoded_data_and_match_a_standalone_fit(monkeypatch):
    reads, trials, chunks, train = [], [], Source.chunks, tuning.runs.train_model
    monkeypatch.setattr(
        Source, "chunks", lambda *args, **options: reads.append(1) or chunks(*args, **options)
    )
    monkeypatch.setattr(
        tuning.runs, "train_model", lambda *args: trials.append((args[0], len(reads))) or train(*args)
    )
    monkeypatch.setattr(tuning, "get_search_space", lambda _: {"embedding_dim": [2, 3]})
    rows = synthetic_clicks(1500, items=20, days=range(3)).frame.select("time", "user_id", "item_id", "click")
    model, table = tune(
        GDCN, CTRDataModule(rows, time="time"), "out", trials=3, trainer_options=TRAINER_OPTIONS
    )
    by_trial = table.filter(table["state"] != "pruned").sort("trial")
    np.testing.assert_allclose(by_trial["gain"], by_trial["val_auc"] - by_trial["val_auc"][0], atol=1e-6)
    (first, _), (_, earlier_read_count), (last, _) = trials
    assert earlier_read_count == len(reads) > 0
    assert last.hyperparameters == first.hyperparameters | {"embedding_dim": last.hparams["embedding_dim"]}
    fit_model(
        retrained := GDCN(**model.hyperparameters),
        CTRDataModule(rows, time="time"),
        seed=0,
        **TRAINER_OPTIONS,
    )
    np.testing.assert_allclose(model.predict(rows), retrained.predict(rows), atol=1e-6)


@pytest.mark.parametrize(
    ("aucs", "should_prune"),
    [([0.7, 0.7], False), ([0.55, 0.62, 0.68, 0.72], False), ([0.6, 0.79, 0.792, 0.78], True)],
    ids=["early_plateau", "still_improving", "converged_below_best"],
)
def test_trial_is_pruned_after_a_plateau_below_the_best_trial(aucs, should_prune):
    study = SimpleNamespace(
        best_trial=SimpleNamespace(intermediate_values={1: 0.7, 2: 0.71, 3: 0.8, 4: 0.79})
    )
    trial = SimpleNamespace(params={"lr": 1}, report=lambda *_: None, study=study)
    callback, trainer = tuning._PruningCallback(trial, np.inf), SimpleNamespace(sanity_checking=False)
    for auc in aucs:
        callback.on_validation_batch_end(trainer, None, {"logits": torch.zeros(2)})
        callback.on_validation_end(trainer, SimpleNamespace(record={"metrics": {"val_auc": auc}}))
    assert callback.should_prune == should_prune
    if should_prune:
        with pytest.raises(tuning.optuna.TrialPruned):
            callback.on_train_batch_start()


@pytest.mark.slow
def test_time_budget_prunes_every_trial_except_the_defaults(monkeypatch):
    assert tune(LR, make_datamodule(), "out", 1e-9, trainer_options=TRAINER_OPTIONS).table[
        "state"
    ].to_list() == ["kept"]
    clock = itertools.count(step=25)
    monkeypatch.setattr(tuning, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    table = tune(LR, make_datamodule(), "out", 1, trainer_options=TRAINER_OPTIONS).table
    assert table["state"].to_list() == ["kept", "pruned"]


@pytest.mark.slow
def test_search_continues_after_a_failed_trial(monkeypatch):
    monkeypatch.setattr(LR, "search_space", LR.search_space | {"lr": [-1.0]})
    table = tune(LR, make_datamodule(), "out", trials=3, trainer_options=TRAINER_OPTIONS).table
    assert table["state"].to_list() == ["kept", "fail", "fail"]


WORKER_SCRIPT = f"""
import pathlib, time
from lit_ctr import LR, CTRDataModule, tune
from lit_ctr.analysis import runs

def train_or_block_on_third_call(*args, train=runs.train_model, trials=[]):
    trials.append(args)
    if len(trials) == 3:
        pathlib.Path("blocked").touch()
        time.sleep(300)
    return train(*args)

runs.train_model = train_or_block_on_third_call
tune(LR, CTRDataModule("log.csv"), "out", trainer_options={TRAINER_OPTIONS})
"""


@pytest.mark.slow
def test_two_processes_share_a_study_that_resumes_after_one_is_killed():
    make_click_frame().write_csv("log.csv")
    with subprocess.Popen([sys.executable, "-c", WORKER_SCRIPT]) as worker:
        try:
            while not Path("blocked").exists():
                assert worker.poll() is None
                time.sleep(0.05)
            tune(LR, CTRDataModule("log.csv"), "out", trials=1, trainer_options=TRAINER_OPTIONS)
        finally:
            worker.kill()
    model, table = tune(LR, CTRDataModule("log.csv"), "out", trials=1, trainer_options=TRAINER_OPTIONS)
    assert sorted(table["trial"]) == list(range(5))
    assert table["options"].n_unique() == 5
    assert table.filter(state="running")["trial"].to_list() == [2]
    assert model.record["metrics"]["val_auc"] == table["val_auc"][0]


@pytest.mark.parametrize("origin", ["created", "edited", "symlink"])
def test_user_config_is_never_overwritten(origin):
    path = Path("config.yaml")
    tuning._write_config({"version": 0}, Path())
    tuning._write_config({"version": 1}, Path())
    assert yaml.safe_load(path.read_text()) == {"version": 1}
    if origin == "symlink":
        path.symlink_to(path.rename("target.yaml"))
    else:
        path.write_text((path.read_text() if origin == "edited" else "") + "data: mine\n")
    user_text = path.read_text()
    for version in (2, 3):
        tuning._write_config({"version": version}, Path())
    assert path.read_text() == user_text
    (generated_path,) = Path().glob("config.tuned-*.yaml")
    assert yaml.safe_load(generated_path.read_text()) == {"version": 3}


@pytest.mark.slow
def test_tune_keeps_a_user_config_and_recovers_a_saved_trial_whose_last_record_is_torn():
    Path("out").mkdir()
    Path("out/config.yaml").write_text("data: mine\n")
    first = tune(LR, make_datamodule(), "out", trials=1, trainer_options=TRAINER_OPTIONS).table
    journal = Path("out/study.log")
    journal.write_bytes(journal.read_bytes()[:-20])
    table = tune(LR, make_datamodule(), "out", trials=1, trainer_options=TRAINER_OPTIONS).table
    assert table.filter(options="defaults")["val_auc"].to_list() == first["val_auc"].to_list()
    assert Path("out/config.yaml").read_text() == "data: mine\n"
    assert Path("out/config.tuned-1.yaml").exists()


@pytest.mark.parametrize("tail", [b"{", b'{"op_code":4,"wor', b'{"op_code":4\n', b'{"op_code":4}', b"\0" * 9])
def test_torn_journal_record_is_dropped_on_open_and_while_the_study_is_open(tail):
    def append_tail():
        with Path("study.log").open("ab") as file:
            file.write(tail)

    study = tuning._open_study(Path(), "digest")
    append_tail()
    study.tell(study.ask(), 0.6)
    append_tail()
    study = tuning._open_study(Path(), "digest")
    study.tell(study.ask(), 0.7)
    assert [trial.value for trial in tuning._open_study(Path(), "digest").trials] == [0.6, 0.7]


def test_unrelated_study_file_raises_and_is_not_truncated():
    Path("study.log").write_text("my notes\nlast line")
    with pytest.raises(DataError, match="not an Optuna journal"):
        tuning._open_study(Path(), "digest")
    assert Path("study.log").read_text() == "my notes\nlast line"


@pytest.mark.slow
def test_invalid_arguments_raise_before_the_output_directory_is_created():
    for arguments, message in [
        ({"minutes": 0}, "minutes"),
        ({"model": train_model(LR())}, "trained"),
        ({"data": CTRDataModule(train=make_click_frame(), label="click", val_fraction=0)}, "validation rows"),
    ]:
        with pytest.raises(SettingsError, match=message):
            tune(**{"model": LR, "data": make_datamodule(), "output": "out"} | arguments)
    assert not Path("out").exists()
