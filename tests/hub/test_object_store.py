"""Model directories at fsspec URLs."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lit_ctr.errors import ModelFolderError, SettingsError
from lit_ctr.hub import (
    check_destination,
    load_model,
    push_directory,
    read_manifest,
    replace_encoder,
    save_model,
)

URL = "memory://bucket/runs/model"


@pytest.fixture(autouse=True)
def _assert_no_local_directory_for_the_url(memory_filesystem):
    yield
    assert not list(Path().rglob("*:*"))


def load_number(location, **options):
    model = load_model(location, **options)
    assert model.weights["weight"].tolist() == [model.hyperparameters["number"]] * 3
    return model.hyperparameters["number"]


def read_remote_files(filesystem):
    root = "/bucket/runs/model/"
    return {path.removeprefix(root): filesystem.cat_file(path) for path in filesystem.find("/")}


def read_local_files(directory):
    paths = filter(Path.is_file, directory.rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize("url", [URL, f"{URL}/", Path(URL)])
def test_url_has_the_same_files_as_a_local_directory(memory_filesystem, make_model, url):
    save_model(make_model(1), url)
    assert read_remote_files(memory_filesystem) == read_local_files(save_model(make_model(1), "local"))
    assert load_number(url) == load_number("memory://bucket", subfolder="runs/model") == 1


def test_save_deletes_stale_files_and_keeps_user_files_and_card_notes(memory_filesystem, make_model):
    save_model(make_model(1), URL, {"replay.json": b"{}"})
    memory_filesystem.pipe_file(f"{URL}/notes.txt", b"user data")
    memory_filesystem.pipe_file(f"{URL}/README.md", read_manifest(URL).read_card() + b"User notes.\n")
    save_model(make_model(2), URL)
    expected_files = read_local_files(save_model(make_model(2), "local")) | {"notes.txt": b"user data"}
    expected_files["README.md"] += b"User notes.\n"
    assert read_remote_files(memory_filesystem) == expected_files


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*some files remain")
def test_outage_at_any_step_leaves_a_loadable_and_replaceable_model(
    memory_filesystem, make_model, monkeypatch
):
    filesystem_class, loaded_numbers = type(memory_filesystem), []
    for successful_write_count in itertools.count():
        save_model(make_model(1), URL, {"replay.json": b"{}"})
        assert load_number(URL) == 1
        write_counter = itertools.count()

        def fail_after_limit(method, counter=write_counter, limit=successful_write_count):
            def write_file_or_raise(*args, **kwargs):
                if next(counter) >= limit:
                    raise ConnectionError("The network is down")
                return method(*args, **kwargs)

            return write_file_or_raise

        with monkeypatch.context() as patch:
            for name in ("put_file", "pipe_file", "cp_file", "rm_file"):
                patch.setattr(filesystem_class, name, fail_after_limit(getattr(filesystem_class, name)))
            try:
                save_model(make_model(2), URL)
                expected_number = 2
            except ModelFolderError:
                expected_number = 1
        assert load_number(URL) == expected_number
        loaded_numbers.append(expected_number)
        if next(write_counter) <= successful_write_count:
            break
    assert loaded_numbers.count(1) > 5
    assert loaded_numbers.count(2) > 5


@pytest.mark.filterwarnings("error::UserWarning")
def test_every_rank_can_save_the_same_model_concurrently(memory_filesystem, make_model):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save_model, [make_model(1)] * 8, [URL] * 8))
    assert read_remote_files(memory_filesystem) == read_local_files(save_model(make_model(1), "local"))


def test_corrupt_or_missing_file_raises_with_its_url(memory_filesystem, make_model):
    with pytest.raises(ModelFolderError, match=f"{URL} contains no lit_ctr model"):
        load_model(URL)
    save_model(make_model(1), URL)
    memory_filesystem.pipe_file(f"{URL}/model.safetensors", b"truncated")
    with pytest.raises(ModelFolderError, match=f"{URL}/model.safetensors is corrupt"):
        load_model(URL)


@pytest.mark.parametrize("name", ["README.md", "config.json", "model.safetensors"])
def test_foreign_file_raises_before_training(memory_filesystem, name):
    memory_filesystem.pipe_file(f"{URL}/{name}", b"{}")
    with pytest.raises(ModelFolderError, match=name):
        check_destination(URL)
    assert read_remote_files(memory_filesystem) == {name: b"{}"}


def test_missing_write_permission_raises_before_training(memory_filesystem, monkeypatch):
    def deny_access(*args):
        raise PermissionError("Access Denied")

    monkeypatch.setattr(type(memory_filesystem), "pipe_file", deny_access)
    with pytest.raises(ModelFolderError, match=f"Cannot write {URL}: Access Denied"):
        check_destination(URL)


@pytest.mark.parametrize(
    ("url", "message"), [("hf://me/model", "push_to_hub"), ("unknown://bucket/model", "Protocol not known")]
)
def test_unsupported_url_raises_before_training(hub, url, message):
    with pytest.raises(SettingsError, match=message):
        check_destination(url)
    assert hub.requests == []


def test_replace_encoder_copies_and_updates_a_remote_model(make_model):
    manifest = read_manifest(save_model(make_model(1), "local"))
    first_manifest = replace_encoder(manifest, {"state": b"1"}, URL)
    replace_encoder(first_manifest, {"state": b"2"})
    assert read_manifest(URL).read_encoder_files() == {"state": b"2"}
    assert read_manifest(URL).read_file("model.safetensors") == manifest.read_file("model.safetensors")
    with pytest.raises(ModelFolderError, match="saved again"):
        replace_encoder(first_manifest, {"state": b"3"})


def test_remote_model_can_be_pushed_to_the_hub(hub, make_model):
    push_directory(save_model(make_model(1), URL), "me/model")
    assert load_number("me/model") == 1
