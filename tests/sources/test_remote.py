from pathlib import Path

import polars as pl
import pytest

from lit_ctr.errors import DataError, LitCTRError
from lit_ctr.sources import open_source
from tests.sources.helpers import read_rows, write_file


@pytest.fixture
def remote_bucket(memory_filesystem):
    files = {"day=2/part-0.csv": b"n\n007\n", "day=10/part-0.csv": b"n\n8\n", "_SUCCESS": b""}
    memory_filesystem.pipe({f"/bucket/logs/{name}": content for name, content in files.items()})
    return memory_filesystem


@pytest.mark.parametrize(
    "rows",
    [
        "memory://bucket/logs",
        "memory://bucket/logs/",
        "memory://bucket/logs/*/*.csv",
        "memory://bucket/logs/**",
        Path("memory://bucket/logs"),
        ["memory://bucket/logs/day=2/part-0.csv", "memory://bucket/logs/day=1*"],
    ],
)
def test_url_reads_like_local_path(remote_bucket, rows):
    write_file("memory:/bucket/logs/local.csv", "n\n0\n")
    assert read_rows(rows) == [("007", "2"), ("8", "10")]
    assert (
        next(open_source(rows).chunks()).format_location(0) == "memory://bucket/logs/day=2/part-0.csv, row 1"
    )


def test_remote_delta_table_is_read_and_its_files_raise(memory_filesystem):
    for number in range(3):
        pl.DataFrame({"n": [number]}).write_delta("table", mode="append")
    memory_filesystem.put("table", "/bucket/table", recursive=True)
    assert read_rows("memory://bucket/table") == [(0,), (1,), (2,)]
    with pytest.raises(DataError, match="deleted rows"):
        open_source("memory://bucket/table/**/*.parquet")


def test_file_url_reads_local_file():
    assert read_rows(write_file("my log.csv", "n\n1\n").absolute().as_uri()) == [("1",)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("memory://bucket/missing.csv", "memory://bucket/missing.csv: no such file"),
        ("memory://bucket/logs/_SUCCESS/*", "no such file"),
        (["memory://bucket/logs", "memory://bucket/logs/day=2"], "listed twice"),
        ("unregistered://bucket/log.csv", "unregistered://bucket/log.csv.*unregistered"),
        ("zip://log.csv::memory://bucket/logs.zip", "chained URLs are not supported"),
    ],
)
def test_invalid_url_raises(remote_bucket, rows, message):
    with pytest.raises(LitCTRError, match=message):
        open_source(rows)


def test_http_url_raises_without_a_request(hub):
    with pytest.raises(DataError, match=r"HTTP.*Download the file"):
        open_source(f"{hub.url}/log.csv")
    assert not hub.requests
