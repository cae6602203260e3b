import gzip
import os
import zipfile
from pathlib import Path

import polars as pl
import pytest

from lit_ctr.errors import DataError
from lit_ctr.sources import ReadOptions, open_source
from tests.loopback_hub import HubErrorResponse
from tests.sources.helpers import read_rows, write_file


@pytest.fixture
def daily_files():
    write_file("logs/day_1.csv", "day,click\n1,0\n")
    write_file("logs/day_2.csv", "CLICK;Day\n1;2\n")
    write_file("logs/day_10.csv", "day,click\n10,1\n")
    write_file("logs/_SUCCESS", "")
    write_file("logs/README.txt", "Three days")
    write_file("logs/summary.xlsx", "PK")


@pytest.mark.parametrize(
    "rows",
    ["logs/*.csv", "**/day_*", "logs", Path("logs"), ["logs/day_1.csv", Path("logs/day_2.csv"), "logs/*10*"]],
)
def test_files_are_read_in_natural_order_and_matched_by_column_name(daily_files, rows):
    assert read_rows(rows) == [("1", "0"), ("2", "1"), ("10", "1")]
    assert [chunk.format_location(0) for chunk in open_source(rows).chunks()][1] == "logs/day_2.csv, row 1"


def test_existing_file_name_is_not_expanded_as_glob():
    assert read_rows(str(write_file("log[1].csv", "a,b\n1,2\n"))) == [("1", "2")]


def test_missing_column_raises_before_first_row(daily_files):
    write_file("logs/day_11.csv", "day,other\n11,x\n")
    with pytest.raises(DataError, match=r"day_11\.csv has no column 'click'"):
        next(open_source("logs").chunks(["day", "click"]))


def test_duplicate_files_raise(daily_files):
    with pytest.raises(DataError, match="listed twice"):
        open_source(["logs/*.csv", "logs/day_2.csv"])
    write_file("logs/day_2.csv.gz", gzip.compress(b"day,click\n2,1\n"))
    with pytest.raises(DataError, match="'day_2' in several formats"):
        open_source("logs")


def test_directory_with_several_splits_raises():
    write_file("data/train.csv", "a\n1\n")
    write_file("data/test.csv", "a\n2\n")
    with pytest.raises(DataError, match="several splits: 'train', 'test'"):
        open_source("data")
    write_file("nested/train/part-0.csv", "a\n1\n")
    write_file("nested/test/part-0.csv", "a\n2\n")
    with pytest.raises(DataError, match="several splits: 'train', 'test'"):
        open_source("nested/*")


def test_named_pipe_raises():
    os.mkfifo("rows.csv")
    with pytest.raises(DataError, match="not a regular file"):
        open_source("rows.csv")


def test_fingerprint_depends_only_on_content_and_options():
    path = write_file("a.csv", "a,b\n1,2\n")
    source, file_status = open_source(path), path.stat()
    original_fingerprint = source.compute_fingerprint()
    assert open_source(write_file("copy.csv", "a,b\n1,2\n")).compute_fingerprint() == original_fingerprint
    assert (
        open_source(path, ReadOptions(column_names=["x", "y"])).compute_fingerprint() != original_fingerprint
    )
    write_file("a.csv", "a,b\n1,3\n")
    os.utime(path, ns=(file_status.st_atime_ns, file_status.st_mtime_ns))
    assert source.compute_fingerprint() != original_fingerprint


@pytest.mark.parametrize(
    "path",
    [
        "trian.csv",
        "dta/train.csv",
        "logs/train",
        "./me/clicks",
        Path("me/clicks"),
        "a/b/c",
        "me/*",
        "~/clicks",
    ],
)
def test_mistyped_path_raises_without_network_request(daily_files, hub, path):
    with pytest.raises(DataError, match="no such file"):
        open_source(path)
    assert not hub.requests


def test_hub_csv_values_remain_strings(hub):
    hub.add_files("me/clicks", {"clicks.csv": b"user,country\n007,NA\n8,\n"}, repo_type="dataset")
    assert read_rows("me/clicks") == read_rows("hf://datasets/me/clicks@main") == [("007", "NA"), ("8", None)]


def test_hub_dataset_with_several_splits_requires_split(hub):
    files = {"data/train-0.csv": b"a\n1\n", "data/train-1.csv": b"a\n2\n", "data/test-0.csv": b"a\n3\n"}
    hub.add_files("me/splits", files | {"latest.csv": b"a\n4\n"}, repo_type="dataset")
    with pytest.raises(DataError, match=r"several splits.*me/splits:train"):
        open_source("me/splits")
    assert read_rows("me/splits:train") == [("1",), ("2",)]
    assert read_rows("me/splits:test") == [("3",)]
    with pytest.raises(DataError, match=r'me/splits:validation .*Unknown split "validation"'):
        open_source("me/splits:validation")


DATASET_CARD = b"""---
configs:
- config_name: small
  default: true
  data_files: [{split: train, path: one.parquet}]
- config_name: large
  data_files: [{split: train, path: two.parquet}, {split: test, path: one.parquet}]
---
"""


def test_hub_id_selects_configuration_and_revision(hub):
    def serialize_parquet(*values):
        pl.DataFrame({"a": values}).write_parquet("part.parquet")
        return Path("part.parquet").read_bytes()

    files = {
        "README.md": DATASET_CARD,
        "one.parquet": serialize_parquet(1),
        "two.parquet": serialize_parquet(2, 3),
    }
    first_commit = hub.add_files("me/card", files, repo_type="dataset")
    hub.add_files("me/card", {"one.parquet": serialize_parquet(4)}, repo_type="dataset")
    assert read_rows("me/card") == read_rows("me/card:large/test") == [(4,)]
    assert read_rows("me/card:large/train") == [(2,), (3,)]
    assert read_rows(f"me/card@{first_commit}") == [(1,)]


def test_cached_hub_csv_is_read_offline(hub, monkeypatch):
    hub.add_files("me/cached", {"train.csv": b"user;country\n007;NA\n"}, repo_type="dataset")
    assert read_rows("me/cached:train", separator=";") == [("007", "NA")]
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.reset()
    assert read_rows("me/cached:train", separator=";") == [("007", "NA")]
    assert not hub.requests


def test_gated_hub_dataset_raises(hub):
    hub.add_files("me/private", {"Train.CSV": b"a\n1\n"}, repo_type="dataset")
    hub.injected_errors["resolve"] = HubErrorResponse(403, "GatedRepo")
    with pytest.raises(DataError, match=r"me/private .*(?i:gated)"):
        open_source("me/private")


def test_unknown_hub_dataset_raises(hub):
    with pytest.raises(DataError, match="me/missing is neither a local file nor a Hub dataset"):
        open_source("me/missing")


@pytest.mark.parametrize(
    "content",
    [
        b"user,item,click\n007,a,1,\n8,b,0,\n",
        b"Clicks in March\nuser;price\n007;1,5\n8;\\N\nTotal;\n",
        "user\tcity\n007\t北京\n".encode("utf-16"),
    ],
)
def test_hub_csv_reads_like_local_file(hub, content):
    hub.add_files("me/clicks", {"clicks.csv": content}, repo_type="dataset")
    assert read_rows("me/clicks") == read_rows(write_file("clicks.csv", content))
    assert read_rows("me/clicks")[0][0] == "007"


def test_dataset_card_sets_csv_options(hub):
    card = b"---\nconfigs:\n- {config_name: default, data_files: a.csv, sep: ':', names: [x, y]}\n---\n"
    hub.add_files("me/options", {"README.md": card, "a.csv": b"2:1\n4:3\n"}, repo_type="dataset")
    assert read_rows("me/options", ["y", "x"]) == [("1", "2"), ("3", "4")]


@pytest.mark.parametrize("directory", ["", "Clicks_x1/"])
def test_hub_zip_archive_provides_splits(hub, monkeypatch, directory):
    with zipfile.ZipFile("archive.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number, split in enumerate(["train", "valid", "test"]):
            archive.writestr(f"{directory}{split}.csv", f"label,user\n1,00{number}\n")
        archive.writestr(f"{directory}README.md", "Splits")
        archive.writestr("__MACOSX/._train.csv", "x")
    files = {"README.md": b"# Clicks_x1\n", "Clicks_x1.zip": Path("archive.zip").read_bytes()}
    hub.add_files("me/Clicks_x1", files, repo_type="dataset")
    with pytest.raises(DataError, match=r"several splits.*me/Clicks_x1:train"):
        open_source("me/Clicks_x1")
    assert read_rows("me/Clicks_x1:train") == [("1", "000")]
    assert read_rows("me/Clicks_x1:valid") == read_rows("me/Clicks_x1:validation") == [("1", "001")]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.reset()
    assert read_rows("me/Clicks_x1:test") == [("1", "002")]


def test_failed_hub_request_does_not_read_an_older_commit(hub):
    commit = hub.add_files("me/daily", {"train.csv": b"a\n1\n"}, repo_type="dataset")
    assert read_rows("me/daily") == read_rows(f"me/daily@{commit}") == [("1",)]
    hub.injected_errors["info"] = HubErrorResponse(401, "Unauthorized")
    with pytest.raises(DataError, match="me/daily"):
        open_source("me/daily")
    assert read_rows(f"me/daily@{commit}") == [("1",)]


def test_cached_hub_parquet_is_read_offline(hub, monkeypatch):
    pl.DataFrame({"a": [1]}).write_parquet("part.parquet")
    hub.add_files("me/typed", {"train.parquet": Path("part.parquet").read_bytes()}, repo_type="dataset")
    assert read_rows("me/typed") == [(1,)]
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.reset()
    assert read_rows("me/typed") == read_rows("me/typed:train") == [(1,)]
    with pytest.raises(DataError, match="differs from the cached commit"):
        open_source(f"me/typed@{'0' * 40}")
