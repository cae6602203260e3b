import csv
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from lit_ctr.errors import DataError, SettingsError
from lit_ctr.scoring.output import write_scores
from lit_ctr.sources import open_source
from tests.sources.helpers import read_rows, write_file


def compute_fake_scores(chunk):
    return (chunk.frame["n"].cast(pl.Float64).to_numpy() / 10).astype(np.float32)


def write_score_file(rows, output, keep=()):
    write_scores(open_source(rows), output, compute_fake_scores, ["n"], keep)


@pytest.mark.parametrize("output", ["out.csv", "out.tsv", "out.csv.gz", "new/out.parquet"])
def test_output_preserves_row_order_and_kept_columns(output):
    files = [write_file("b.csv", "id,n\n007,3\n,1\n"), write_file("a.csv", "N,ID\n2,NA\n")]
    write_score_file(files, output, keep=["id", "N"])
    assert open_source(output).columns == ["id", "N", "probability"]
    ids, counts, probabilities = zip(*read_rows(output), strict=True)
    assert (ids, counts) == (("007", None, "NA"), ("3", "1", "2"))
    np.testing.assert_array_equal(np.float32(probabilities), np.float32([0.3, 0.1, 0.2]))


@pytest.mark.slow
@pytest.mark.parametrize("location_type", [str, Path])
@pytest.mark.parametrize("name", ["out.csv", "out.tsv.gz", "out.parquet"])
def test_output_is_written_to_a_url(memory_filesystem, name, location_type):
    write_score_file([{"id": "a", "n": 5}], location_type(f"memory://bucket/{name}"), keep=["id"])
    assert list(Path().iterdir()) == []
    memory_filesystem.get_file(f"/bucket/{name}", name)
    assert [(row_id, float(probability)) for row_id, probability in read_rows(name)] == [("a", 0.5)]


@pytest.mark.parametrize("input_url", ["memory://bucket/in.csv", "memory://bucket/*.csv"])
def test_output_equal_to_a_remote_input_raises(memory_filesystem, input_url):
    memory_filesystem.pipe_file("/bucket/in.csv", b"n\n1\n")
    with pytest.raises(SettingsError, match="also the input"):
        write_score_file(input_url, "memory://bucket/in.csv")
    assert memory_filesystem.cat_file("/bucket/in.csv") == b"n\n1\n"


FORMULAS = [
    "=1+1",
    "+A1",
    "-2+3",
    "@SUM(A1)",
    " =A1",
    "\tx",
    "-1e3+A1",
    "-1\n=A1",
    "-2+cmd|' /c calc'!A0",
    "=A",
]
SAFE_VALUES = ["-123", "+1.5", "-1,5", "-1e-3", "a=b", "007", "-Xk3_9a", "+4915112345678", "@ann", "-"]
SAFE_VALUES += ["+1 (555) 010-9999", "+k3/9aQ+Zt0pLm2vXw=="]


def test_csv_escapes_formulas_and_preserves_other_values():
    rows = [{"=id": text, "n": -1} for text in FORMULAS + SAFE_VALUES]
    write_score_file(rows, "out.csv", keep=["=id", "n"])
    with Path("out.csv").open(newline="") as stream:
        header, *output_rows = csv.reader(stream)
    assert header == ["'=id", "n", "probability"]
    assert [row[:2] for row in output_rows] == [
        [text, "-1"] for text in ["'" + formula for formula in FORMULAS] + SAFE_VALUES
    ]
    write_score_file(rows, "out.parquet", keep=["=id", "n"])
    assert read_rows("out.parquet", ["=id", "n"]) == [(row["=id"], -1) for row in rows]


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_kept_column_name_may_contain_regex_syntax(output):
    row = {"^user.geo*$": "a", "*": "b", "user.geo": "c", "n": 1}
    write_score_file([row, row], output, keep=list(row)[:3])
    assert read_rows(output, list(row)[:3]) == [("a", "b", "c")] * 2


def test_list_and_categorical_columns_are_kept_in_csv():
    frame = pl.DataFrame({"n": [1], "tags": [["a", "b"]], "kind": pl.Series(["=x"], dtype=pl.Categorical)})
    write_score_file(frame, "out.csv", keep=["tags", "kind"])
    assert read_rows("out.csv") == [('["a", "b"]', "'=x", "0.1")]


def test_parquet_unifies_a_dtype_that_differs_between_files():
    write_file("1.jsonl", '{"n": 1, "late": null, "mixed": 9007199254740993, "never": null}')
    write_file("2.jsonl", '{"n": 2, "late": 5, "mixed": "a", "never": null}')
    write_score_file("*.jsonl", "out.parquet", keep=["late", "mixed", "never"])
    assert read_rows("out.parquet", ["late", "mixed", "never"]) == [
        (None, "9007199254740993", None),
        (5, "a", None),
    ]


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_empty_input_writes_an_empty_table(output):
    for rows in ([], write_file("in.csv", "id,n\n")):
        write_score_file(rows, output, keep=["id"])
        assert (open_source(output).columns, read_rows(output)) == (["id", "probability"], [])


@pytest.mark.parametrize("output", ["in.csv", "./in.csv", "link.csv"])
def test_output_equal_to_an_input_file_raises(output):
    Path("link.csv").symlink_to(write_file("in.csv", "n\n1\n"))
    with pytest.raises(SettingsError, match="also the input"):
        write_score_file("i*.csv", output)
    assert Path("in.csv").read_text() == "n\n1\n"


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_failure_preserves_the_previous_output(output):
    files = [
        write_file("1.csv", "id,n\na,1\n"),
        write_file("2.csv", "id,n\na,1\nb,2\nc\n"),
        write_file(output, "previous"),
    ]
    with pytest.raises(DataError, match=r"2\.csv, row 3"):
        write_score_file(files[:2], output)
    assert sorted(Path().iterdir()) == files
    assert Path(output).read_text() == "previous"


@pytest.mark.parametrize(
    ("output", "keep", "error", "message"),
    [
        ("out.xlsx", [], SettingsError, "must end in"),
        ("unknown://bucket/out.csv", [], SettingsError, "Protocol not known"),
        ("out.csv", ["probability"], SettingsError, "Cannot keep"),
        ("out.csv", ["absent"], DataError, "no column 'absent'"),
        ("in.csv/out.csv", [], DataError, "Cannot write"),
    ],
)
def test_invalid_output_or_keep_raises(output, keep, error, message):
    with pytest.raises(error, match=message):
        write_score_file(write_file("in.csv", "n,probability\n1,0\n"), output, keep)
