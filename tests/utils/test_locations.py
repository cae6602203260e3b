from pathlib import Path

import pytest

from lit_ctr.errors import SettingsError
from lit_ctr.utils.locations import check_url_writable, parse_location, require_local_path


@pytest.mark.parametrize("location_type", [str, Path])
@pytest.mark.parametrize(
    "url", ["s3://bucket/model", "memory://", "simplecache::gs://bucket/a", "zip://a::s3://b/c.zip"]
)
def test_url_is_recognized_as_a_string_and_as_a_path(url, location_type):
    assert parse_location(location_type(url)) == url
    with pytest.raises(SettingsError, match=f"cache_dir is the URL '{url}'.*because of mmap"):
        require_local_path(location_type(url), "cache_dir", "of mmap")


@pytest.mark.parametrize("path", ["model", "runs/2026-01-01T10:30/model", "lr:0.1/model", "C:/model", "."])
def test_local_path_may_contain_a_colon(path):
    assert parse_location(path) == Path(path)


def test_file_url_is_local(tmp_path):
    path = tmp_path / "my model"
    assert parse_location(path.as_uri()) == parse_location(Path(path.as_uri())) == path


@pytest.mark.parametrize("path", [Path("s3://bucket/model").absolute(), "runs/memory://model"])
def test_url_embedded_in_a_local_path_raises(path):
    with pytest.raises(SettingsError, match="contains the URL scheme"):
        parse_location(path)


@pytest.mark.parametrize(
    ("url", "message"), [("unknown://bucket/a", "Protocol not known"), ("http://127.0.0.1/a", "read-only")]
)
def test_unsupported_protocol_raises(url, message):
    with pytest.raises(SettingsError, match=message):
        check_url_writable(url)


def test_backend_exception_becomes_os_error(memory_filesystem, monkeypatch):
    def raise_credentials_error(*args):
        raise RuntimeError("Unable to locate credentials")

    monkeypatch.setattr(type(memory_filesystem), "pipe_file", raise_credentials_error)
    with pytest.raises(OSError, match="Unable to locate credentials"):
        check_url_writable("memory://bucket/scores.csv")
