import subprocess
import sys
from pathlib import Path

import pytest

from lit_ctr.errors import ModelFolderError
from lit_ctr.hub import (
    MODEL_FORMAT,
    WEIGHTS_FILE,
    ModelDescription,
    atomic_save,
    read_directory,
    read_manifest,
    replace_encoder,
    write_model_files,
)
from lit_ctr.hub import manifest as manifest_module
from lit_ctr.hub import writer as writer_module


def save_version(number, directory="model"):
    """Save a model to `directory`, with `number` in every file and `number % 3` in an encoder file name."""
    content = b"%d " % number * 2000
    with atomic_save(directory, MODEL_FORMAT) as staging_directory:
        description = ModelDescription("Net", {"number": number}, {})
        encoder_files = {"a": content, f"b{number % 3}": content}
        write_model_files(
            staging_directory, MODEL_FORMAT, description, encoder_files, {WEIGHTS_FILE: content}
        )


def read_versions(manifest):
    with manifest.open_local_path(WEIGHTS_FILE) as path:
        contents = [*manifest.read_encoder_files().values(), path.read_bytes()]
    return {
        manifest.description.hyperparameters["number"],
        *(int(content.split()[0]) for content in contents),
    }


@pytest.mark.slow
def test_reader_gets_one_complete_save_while_another_process_saves():
    save_version(0)
    script = f"import runpy; [*map(runpy.run_path({__file__!r})['save_version'], range(1, 151))]"
    observed_versions = []
    with subprocess.Popen([sys.executable, "-c", script]) as writer:
        while writer.poll() is None:
            (number,) = read_directory("model", MODEL_FORMAT, read_versions)
            observed_versions.append(number)
    assert writer.returncode == 0
    assert observed_versions == sorted(observed_versions)
    assert len(set(observed_versions)) > 5


def test_reader_retries_when_a_save_commits_during_its_directory_listing(monkeypatch):
    save_version(0)
    list_files, apply_commit = manifest_module.list_files, writer_module._apply_commit

    def list_files_then_commit(directory):
        names = list_files(directory)
        monkeypatch.setattr(manifest_module, "list_files", list_files)
        monkeypatch.setattr(writer_module, "_apply_commit", lambda *_: None)
        save_version(1)
        return names

    def read_weights_after_they_move(manifest):
        with manifest.open_local_path(WEIGHTS_FILE) as path:
            apply_commit(manifest.directory, MODEL_FORMAT)
            return int(path.read_bytes().split()[0])

    monkeypatch.setattr(manifest_module, "list_files", list_files_then_commit)
    assert read_directory("model", MODEL_FORMAT, read_weights_after_they_move) == 1


@pytest.mark.parametrize("directory", ["model", "memory://bucket/model"])
@pytest.mark.parametrize("timing", ["before", "after"])
def test_reader_retries_after_a_concurrent_save(memory_filesystem, directory, timing):
    save_version(1, directory)
    pending_timings = {timing}

    def save_version_once(current_timing):
        if current_timing in pending_timings:
            pending_timings.clear()
            save_version(2, directory)

    def load_with_concurrent_save(manifest):
        save_version_once("before")
        with manifest.open_local_path(WEIGHTS_FILE) as path:
            save_version_once("after")
            return manifest.description.hyperparameters["number"], path.read_bytes()[:1]

    assert read_directory(directory, MODEL_FORMAT, load_with_concurrent_save) == (2, b"2")


def test_reading_does_not_modify_the_directory():
    save_version(1)
    original_mtime = Path("model").stat().st_mtime_ns
    Path("model").chmod(0o500)
    assert read_directory("model", MODEL_FORMAT, read_versions) == {1}
    assert Path("model").stat().st_mtime_ns == original_mtime


def test_saved_files_are_private_and_existing_directories_keep_their_mode():
    Path("project").mkdir()
    Path("project").chmod(0o755)
    for directory in ("project", "project/runs/model"):
        save_version(1, directory)
    modes = {path.as_posix(): path.stat().st_mode & 0o777 for path in Path().rglob("*")}
    assert modes.pop("project") == 0o755
    del modes["project/runs"]
    assert set(modes.values()) == {0o600, 0o700}


def test_replace_encoder_rewrites_only_changed_files():
    save_version(1)
    manifest = read_manifest("model")
    unchanged_paths = [Path("model", name) for name in (WEIGHTS_FILE, "encoder/a")]
    inodes = [path.stat().st_ino for path in unchanged_paths]
    for count in (b"1", b"2"):
        files = {"a": manifest.read_file("encoder/a"), "count": count}
        manifest = replace_encoder(manifest, files)
        assert read_manifest("model").read_encoder_files() == files
    assert [path.stat().st_ino for path in unchanged_paths] == inodes
    assert sorted(path.name for path in Path("model/encoder").iterdir()) == ["a", "count"]


def test_replace_encoder_with_a_stale_manifest_raises():
    save_version(1)
    stale_manifest = read_manifest("model")
    save_version(2)
    with pytest.raises(ModelFolderError, match="saved again"):
        replace_encoder(stale_manifest, {"a": b"1"})
    assert read_directory("model", MODEL_FORMAT, read_versions) == {2}
