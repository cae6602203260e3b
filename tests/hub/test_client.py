import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, constants

from lit_ctr.errors import ModelFolderError, SettingsError
from lit_ctr.hub import client, load_model, push_directory, push_model, resolve_directory, save_model
from tests.loopback_hub import HubErrorResponse, HubRequestHandler


def load_number(name, **options):
    return load_model(name, **options).weights["weight"][0].item()


@pytest.mark.slow
def test_push_is_private_uses_lfs_and_round_trips(hub, make_model, recwarn):
    commit = push_model(make_model(1), "me/model")
    repository = hub.repositories["me/model"]
    assert repository.private
    assert commit.oid == repository.branches["main"]
    assert repository.get_files()["model.safetensors"] in hub.lfs.values()
    assert b'from_pretrained("me/model")' in repository.get_files()["README.md"]
    assert load_number("me/model") == 1
    assert not [warning for warning in recwarn if warning.category is UserWarning]


def test_repo_id_without_owner_uses_the_callers_account(hub, make_model):
    push_model(make_model(1), "model")
    assert load_number("tester/model") == 1


@pytest.mark.slow
@pytest.mark.parametrize("private", [None, True])
def test_push_to_a_public_repository_requires_private_false(hub, make_model, private):
    push_model(make_model(1), "me/model", private=False)
    uploaded = dict(hub.lfs)
    with pytest.raises(ModelFolderError, match="private=False"):
        push_model(make_model(2), "me/model", private=private)
    assert hub.lfs == uploaded
    assert load_number("me/model", token=False) == 1


def test_private_repository_requires_a_token(hub, make_model):
    push_model(make_model(1), "me/model")
    with pytest.raises(ModelFolderError, match="no access"):
        load_model("me/model", token=False)
    with pytest.raises(ModelFolderError, match="Log in"):
        push_model(make_model(2), "me/model", token="hf_expired")


@pytest.mark.slow
def test_revisions_and_subfolders_are_independent(hub, make_model):
    first = push_model(make_model(1), "me/model").oid
    push_model(make_model(2), "me/model")
    push_model(make_model(3), "me/model", revision="trial/a")
    push_model(make_model(4), "me/model", subfolder="by day/[4]")
    assert load_number("me/model", revision=first) == 1
    assert load_number("me/model") == 2
    assert not (resolve_directory("me/model") / "by day").exists()
    assert load_number("me/model", revision="trial/a") == 3
    assert load_number("me/model", subfolder="by day/[4]") == 4


def test_push_deletes_only_stale_model_files(hub, make_model):
    push_directory(save_model(make_model(1), "model", {"replay.json": b"{}"}), "me/model")
    card = hub.repositories["me/model"].get_files()["README.md"]
    hub.add_files("me/model", {"notes.txt": b"user data", "README.md": card + b"Ask the feed team.\n"})
    push_model(make_model(2), "me/model")
    files = hub.repositories["me/model"].get_files()
    assert "replay.json" not in files
    assert files["notes.txt"] == b"user data"
    assert files["README.md"].endswith(b"Ask the feed team.\n")
    assert not (resolve_directory("me/model") / "notes.txt").exists()


def test_push_skips_files_that_are_not_part_of_the_model(hub, make_model):
    (save_model(make_model(1), "model") / "train.csv").write_text("private rows")
    push_directory("model", "me/model")
    assert "train.csv" not in hub.repositories["me/model"].get_files()


def test_corrupt_model_is_not_uploaded(hub, make_model):
    (save_model(make_model(1), "model") / "model.safetensors").write_bytes(b"")
    with pytest.raises(ModelFolderError, match="corrupt"):
        push_directory("model", "me/model")
    assert hub.repositories == {}


def test_third_party_model_is_neither_replaced_nor_loaded(hub, make_model):
    commit = hub.add_files("me/bert", {"config.json": b'{"model_type": "bert"}'}, private=True)
    with pytest.raises(ModelFolderError, match="Nothing was uploaded"):
        push_model(make_model(1), "me/bert")
    assert hub.repositories["me/bert"].branches["main"] == commit
    with pytest.raises(ModelFolderError, match="not written by lit_ctr"):
        load_model("me/bert")


def test_cached_model_loads_offline(hub, make_model, monkeypatch):
    push_model(make_model(1), "me/model")
    with pytest.raises(ModelFolderError, match="not in the cache"):
        load_model("me/model", local_files_only=True, cache_dir="cache")
    load_model("me/model", cache_dir="cache")
    hub.requests.clear()
    assert load_number("me/model", local_files_only=True, cache_dir="cache") == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_number("me/model", cache_dir="cache") == 1
    assert hub.requests == []


@pytest.fixture
def cached_commit(hub, make_model, monkeypatch, tmp_path):
    """Push and cache `make_model(1)`, then push `make_model(2)`. Return the hash of the first commit."""
    # The client memoizes file listings by cache path, and commit hashes repeat across tests.
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub_cache"))
    monkeypatch.setattr("time.sleep", lambda _: None)
    commit = push_model(make_model(1), "me/model").oid
    assert load_number("me/model") == 1
    push_model(make_model(2), "me/model")
    return commit


@pytest.mark.slow
@pytest.mark.parametrize("route", ["info", "tree", "resolve"])
@pytest.mark.parametrize("status_code", [401, 403, 404, 429, 500, 503])
def test_http_error_never_loads_an_older_cached_commit(hub, cached_commit, route, status_code):
    hub.injected_errors[route] = HubErrorResponse(status_code, "Failure")
    with pytest.raises(ModelFolderError, match="Cannot load me/model"):
        load_model("me/model")
    assert load_number("me/model", revision=cached_commit) == 1


@pytest.mark.slow
def test_dropped_connection_never_loads_an_older_cached_commit(hub, cached_commit, monkeypatch):
    monkeypatch.setattr(HubRequestHandler, "do_GET", lambda handler: None)
    with pytest.raises(ModelFolderError, match=r"connection failed.*local_files_only"):
        load_model("me/model", revision="main")
    assert (
        load_number("me/model", revision=cached_commit) == load_number("me/model", local_files_only=True) == 1
    )


def test_failure_after_resolving_the_branch_loads_the_resolved_commit(hub, cached_commit, monkeypatch):
    resolve_commit = client.resolve_commit

    def resolve_commit_then_inject_error(*args):
        commit = resolve_commit(*args)
        hub.injected_errors["info"] = HubErrorResponse(503, "Failure")
        return commit

    monkeypatch.setattr(client, "resolve_commit", resolve_commit_then_inject_error)
    assert load_number("me/model") == 2


def test_remote_cache_dir_raises(hub):
    with pytest.raises(SettingsError, match="cache_dir is the URL 'memory://cache'"):
        load_model("me/model", cache_dir="memory://cache")
    assert list(Path().iterdir()) == hub.requests == []


def test_hf_scheme_overrides_a_local_directory_of_the_same_name(hub, make_model):
    push_model(make_model(1), "me/model")
    Path("me").mkdir()
    with pytest.raises(ModelFolderError, match="hf://me/model"):
        load_model("me/model")
    assert load_number("hf://me/model") == load_number(Path("hf://me/model")) == 1


def test_missing_repository_revision_or_subfolder_raises(hub, make_model):
    push_model(make_model(1), "me/model")
    with pytest.raises(ModelFolderError, match=r"me/other.*no such"):
        load_model("me/other")
    with pytest.raises(ModelFolderError, match="no revision 'v9'"):
        load_model("me/model", revision="v9")
    with pytest.raises(ModelFolderError, match=r"small/config\.json"):
        load_model("me/model", subfolder="small")
    with pytest.raises(ModelFolderError, match="Cannot push to a/b/c"):
        push_model(make_model(1), "a/b/c")
    with pytest.raises(SettingsError, match="subfolder"):
        push_model(make_model(1), "me/model", subfolder="../up")


def read_remote_card(hub):
    return ModelCard(hub.repositories["me/model"].get_files()["README.md"].decode())


@pytest.mark.slow
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_existing_card_keeps_its_metadata_and_text(hub, make_model, newline):
    existing_card = (
        "---\nlicense: mit\ntags: [首页]\nextra_gated_prompt: Ask us\n---\n# Feed\n\nOur ranker.\n"
    )
    hub.add_files("me/model", {"README.md": existing_card.replace("\n", newline).encode()}, private=True)
    for number in (1, 2):
        push_model(replace(make_model(number), architecture=f"Net{number}"), "me/model")
    card = read_remote_card(hub)
    assert (card.data.license, card.data.extra_gated_prompt) == ("mit", "Ask us")
    assert card.data.tags == ["ctr-prediction", "recommendation", "Net2", "首页"]
    assert card.text.count("Our ranker.") == 1
    assert "license" not in card.text
    assert '"number": 2' in card.text


def test_remote_and_local_card_edits_are_merged(hub, make_model):
    path = save_model(make_model(1), "model") / "README.md"
    push_directory("model", "me/model")
    remote = (
        hub.repositories["me/model"].get_files()["README.md"].replace(b"---\n", b"---\nlicense: mit\n", 1)
    )
    hub.add_files("me/model", {"README.md": remote + b"Written on the Hub.\n"})
    path.write_bytes(path.read_bytes().replace(b"---\n", b"---\nlanguage: de\n", 1) + b"Written here.\n")
    for number in (2, 3):
        push_directory(
            save_model(replace(make_model(number), record={"metrics": {"test_auc": number / 4}}), "model"),
            "me/model",
        )
    card = read_remote_card(hub)
    assert (card.data.license, card.data.language) == ("mit", "de")
    assert [result.metric_value for result in card.data.eval_results] == [0.75]
    assert card.text.count("Written on the Hub.") == card.text.count("Written here.") == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "encoder/encoder.json"])
def test_third_party_weights_without_a_config_raise(hub, make_model, name):
    commit = hub.add_files("me/model", {name: b"third party"}, private=True)
    with pytest.raises(ModelFolderError, match=f"{name}.*another library"):
        push_model(make_model(1), "me/model", revision="trial")
    assert hub.repositories["me/model"].branches == {"main": commit}
    push_model(make_model(1), "me/model", subfolder="ctr")


@pytest.mark.parametrize(
    ("route", "status", "code", "message"),
    [
        ("resolve", 403, "GatedRepo", "gated. Request access"),
        ("info", 401, "GatedRepo", "gated. Request access"),
        ("info", 403, "Forbidden", "403.*scope"),
        ("resolve", 403, "Forbidden", "403.*scope"),
        ("info", 429, "TooMany", "rate limit.*Wait"),
        ("info", 503, "Down", "status 503"),
    ],
)
def test_download_http_error_raises_with_its_cause(
    hub, make_model, monkeypatch, route, status, code, message
):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client retries with backoff.
    push_model(make_model(1), "me/model")
    hub.injected_errors[route] = HubErrorResponse(status, code)
    with pytest.raises(ModelFolderError, match=message):
        load_model("me/model")


@pytest.mark.parametrize("route", ["create", "lfs_upload", "commit"])
@pytest.mark.parametrize(("status", "message"), [(403, "403.*write access"), (429, "rate limit.*Wait")])
def test_push_http_error_raises_with_its_cause(hub, make_model, monkeypatch, route, status, message):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.injected_errors[route] = HubErrorResponse(status, "Refused")
    with pytest.raises(ModelFolderError, match=message):
        push_model(make_model(1), "me/model")


@pytest.mark.parametrize(
    ("line", "message"), [(b"license: my own", "known identifiers"), (b"a: [", "invalid")]
)
def test_invalid_card_metadata_raises_with_its_cause(hub, make_model, line, message):
    path = save_model(make_model(1), "model") / "README.md"
    path.write_bytes(path.read_bytes().replace(b"---\n", b"---\n" + line + b"\n", 1))
    with pytest.raises(ModelFolderError, match=f"front matter of README.md.*{message}"):
        push_directory("model", "me/model")


def test_xet_failure_raises_with_its_cause(hub, make_model, monkeypatch):
    """Check the error from the real `hf_xet`, which fails because the loopback Hub issues no Xet tokens."""
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    with pytest.raises(ModelFolderError, match=r"Xet transfer failed.*HF_HUB_DISABLE_XET=1"):
        push_model(make_model(1), "me/model")
    assert "xet-write-token" in hub.requests[-1]


ASCII_LOCALE_SCRIPT = r"""
import locale
from lit_ctr import hub
from lit_ctr.hub import read_manifest
assert locale.getpreferredencoding().lower() != "utf-8"
hub.push_directory("model", "me/model")
hub.push_directory(hub.resolve_directory("me/model"), "me/model")
record = read_manifest(hub.resolve_directory("me/model")).description.record
assert record["metrics"] == {"test_auc/\u9996": 0.5}
"""


@pytest.mark.slow
def test_push_and_load_under_an_ascii_locale(hub, make_model):
    record = {"metrics": {"test_auc/首": 0.5}, "evaluation": {"test": {"scenarios": {"首": [50, 50]}}}}
    save_model(replace(make_model(1), record=record), "model")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-c", ASCII_LOCALE_SCRIPT], env=environment, check=True)
    assert "| 首 |" in read_remote_card(hub).text
