import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from lit_ctr.errors import ModelFolderError, SettingsError
from lit_ctr.hub import check_destination, load_model, save_model


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in Path(directory).rglob("*")
        if path.is_file()
    }


def load_number(directory):
    saved = load_model(Path(directory))
    assert saved.weights["weight"].tolist() == [saved.hyperparameters["number"]] * 3
    return saved.hyperparameters["number"]


def edit_config(**changes):
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_load_returns_the_saved_model(make_model, encoder):
    save_model(make_model(1), "runs/model")
    saved = load_model("runs/model")
    assert (saved.architecture, saved.record) == ("GDCN", {"metrics": {"test_auc": 0.75}})
    assert saved.encoder.digest == encoder.digest
    assert load_number("runs/model") == 1


def test_save_is_deterministic_and_writes_no_pickle(make_model):
    assert read_files(save_model(make_model(1), "a")) == read_files(save_model(make_model(1), "b"))
    assert {Path(name).suffix for name in read_files("a")} <= {".json", ".md", ".parquet", ".safetensors"}


def test_tied_weights_and_nan_metrics_are_saved(make_model):
    tied = torch.arange(4.0)
    record = {"metrics": {"test_auc": float("nan"), "test_logloss": 0.5}}
    save_model(replace(make_model(1), weights={"a": tied, "b": tied[1:]}, record=record), "model")
    saved = load_model("model")
    assert saved.weights["b"].tolist() == [1, 2, 3]
    assert saved.record == {"metrics": {"test_logloss": 0.5}}


@pytest.mark.parametrize("corrupt_file", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_missing_or_truncated_file_raises_with_its_name(make_model, corrupt_file):
    for name in read_files(save_model(make_model(1), "intact")).keys() - {"README.md"}:
        shutil.copytree("intact", "model", dirs_exist_ok=True)
        corrupt_file(Path("model", name))
        with pytest.raises(ModelFolderError, match=name):
            load_model("model")


def test_weights_of_another_model_raise(make_model):
    shutil.copy(save_model(make_model(2), "other") / "model.safetensors", save_model(make_model(1), "model"))
    with pytest.raises(ModelFolderError, match="checksum"):
        load_model("model")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 4, "unknown_key": 1}, "version 4.*Upgrade"),
        ({"format_version": 0}, "format_version"),
        ({"format": "other"}, "not written by lit_ctr"),
        ({"unknown_key": 1}, "unknown_key"),
        ({"hyperparameters": None}, "hyperparameters"),
        ({"files": {}}, "incomplete"),
        ({"files": {"../notes.txt": ""}}, "not a file within"),
    ],
)
def test_invalid_config_raises(make_model, changes, message):
    save_model(make_model(1), "model")
    edit_config(**changes)
    with pytest.raises(ModelFolderError, match=message):
        load_model("model")


def test_save_deletes_stale_model_files_and_keeps_user_files(make_model):
    save_model(make_model(1), "model", {"replay.json": b"{}"})
    user_files = {"notes.txt": b"user data", "encoder/notes.txt": b"more user data"}
    for name, content in user_files.items():
        Path("model", name).write_bytes(content)
    save_model(make_model(2), "model")
    assert read_files("model") == read_files(save_model(make_model(2), "fresh")) | user_files


def test_save_to_the_working_directory(make_model):
    Path("train.csv").write_text("user data")
    for number in (1, 2):
        save_model(make_model(number), ".")
    assert load_number(".") == 2
    assert Path("train.csv").read_text() == "user data"


@pytest.mark.parametrize("name", ["README.md", "config.json", "model.safetensors"])
def test_foreign_file_is_never_overwritten(make_model, name):
    Path("project").mkdir()
    Path("project", name).write_text('{"user": 1}')
    with pytest.raises(ModelFolderError, match=name):
        check_destination("project")
    with pytest.raises(ModelFolderError, match=name):
        save_model(make_model(1), "project")
    assert read_files("project") == {name: b'{"user": 1}'}


def test_file_as_destination_raises(make_model):
    Path("occupied").write_text("user data")
    for directory in ("occupied", "occupied/model"):
        with pytest.raises(ModelFolderError, match="Cannot write"):
            check_destination(directory)
        with pytest.raises(ModelFolderError, match="Cannot write"):
            save_model(make_model(1), directory)
    check_destination("new/model")
    assert read_files(".") == {"occupied": b"user data"}


def test_failed_first_save_creates_nothing(make_model):
    with pytest.raises(ModelFolderError, match="JSON"):
        save_model(replace(make_model(1), hyperparameters={"activation": torch.nn.Tanh}), "runs/model")
    assert not list(Path().iterdir())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*some files remain")
@pytest.mark.parametrize(("method", "min_step_count"), [("write_bytes", 4), ("chmod", 4), ("replace", 1)])
def test_failure_at_any_step_preserves_the_previous_model(make_model, monkeypatch, method, min_step_count):
    expected_files, original_method = read_files(save_model(make_model(1), "model")), getattr(Path, method)
    for failing_step in itertools.count():

        def raise_error_once(*args, countdown=itertools.count(failing_step, -1)):  # noqa: B008
            if next(countdown) == 0:
                raise OSError(28, "No space left on device")
            return original_method(*args)

        monkeypatch.setattr(Path, method, raise_error_once)
        try:
            save_model(make_model(2), "model", {"replay.json": b"{}"})
            break
        except ModelFolderError:
            assert read_files("model") == expected_files
    assert failing_step >= min_step_count
    assert load_number("model") == 2


@pytest.mark.slow
def test_crash_at_any_step_leaves_a_loadable_and_replaceable_model(make_model, monkeypatch):
    save_model(make_model(1), "model")
    snapshots = []

    def snapshot_and_move_file(source, target):
        snapshots.append(shutil.copytree("model", f"snapshot-{len(snapshots)}"))
        os.rename(source, target)  # noqa: PTH104

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", snapshot_and_move_file)
        save_model(make_model(2), "model", {"replay.json": b"{}"})
    assert [load_number(snapshot) for snapshot in snapshots] == [1] + [2] * (len(snapshots) - 1)
    assert len(snapshots) > 5
    expected = read_files(save_model(make_model(3), "fresh"))
    for snapshot in snapshots:
        check_destination(snapshot)
        assert read_files(save_model(make_model(3), snapshot)) == expected


@pytest.mark.slow
def test_concurrent_saves_are_serialized(make_model):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: save_model(make_model(number), "model"), range(12)))
    assert read_files("model") == read_files(save_model(make_model(load_number("model")), "fresh"))


@pytest.mark.parametrize("name", ["runs/bset", "./me/model", Path("me/model"), "a/b/c", "model", "~/no/such"])
def test_mistyped_path_sends_no_hub_request(hub, name):
    Path("runs").mkdir()
    with pytest.raises(ModelFolderError, match=r"no directory|not a directory"):
        load_model(name)
    assert hub.requests == []


def test_local_directory_accepts_subfolder_and_rejects_revision(make_model):
    save_model(make_model(1), "models/first")
    assert load_model("models", subfolder="first").hyperparameters == {"number": 1}
    with pytest.raises(SettingsError, match="revision"):
        load_model("models/first", revision="v2")
