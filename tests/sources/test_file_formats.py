"""File formats that data warehouses, query engines and spreadsheets produce."""

import bz2
import gzip
import json
import lzma
import zipfile
from collections import OrderedDict
from compression import zstd
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from deltalake import DeltaTable

from lit_ctr.errors import DataError
from lit_ctr.sources import open_source
from tests.sources.helpers import read_csv_text, read_rows, write_file


def write_parquet(name, table):
    pq.write_table(pa.table(table), write_file(name, ""))
    return name


def test_delta_table_yields_current_rows_and_its_files_raise():
    pl.DataFrame({"id": [0], "day": ["a"]}).write_delta("log", delta_write_options={"partition_by": "day"})
    pl.DataFrame({"id": [1, 2, 3], "day": ["b"] * 3}).write_delta("log", mode="overwrite")
    original_fingerprint = open_source("log").compute_fingerprint()
    DeltaTable("log").delete("id = 2")
    assert read_rows("log") == [(1, "b"), (3, "b")]
    assert open_source("log").compute_fingerprint() != original_fingerprint
    for data_files in ("log/*", "log/**/*.parquet", "log/day=b", list(Path("log").rglob("*.parquet"))):
        with pytest.raises(DataError, match="deleted rows"):
            open_source(data_files)


@pytest.fixture
def partitioned_directory():
    write_parquet("log/day=2024-03-01/site=007/part-0.parquet", {"n": [1, 2]})
    write_parquet("log/day=2024-03-01/site=a%2Fb/000000_0", {"n": [3]})
    write_file("log/day=2024-03-02/site=__HIVE_DEFAULT_PARTITION__/part-0.csv", "n\n4\n")
    for marker_name in (
        "_SUCCESS",
        "day=2024-03-01/site=007/.part-0.parquet.crc",
        "_temporary/0/part-9.parquet",
    ):
        write_file(f"log/{marker_name}", "x")
    write_file("log/day=2024-03-01/site=007/part-1.parquet", "")


@pytest.mark.parametrize(
    "rows", ["log", "log/*", "log/**", "log/*/*/*", ["log/day=*01", "log/day=2024-03-02"]]
)
def test_partitions_become_columns_and_marker_files_are_skipped(partitioned_directory, rows):
    assert open_source(rows).columns == ["n", "day", "site"]
    assert read_rows(rows, ["site", "n"]) == [("007", 1), ("007", 2), ("a/b", 3), (None, "4")]
    assert read_rows(rows, ["DAY"]) == [("2024-03-01",)] * 3 + [("2024-03-02",)]


def test_partition_changes_fingerprint_and_stored_column_overrides_it():
    first, second = (open_source(write_file(f"day={day}/part.csv", "n\n1\n")) for day in (1, 2))
    assert first.compute_fingerprint() != second.compute_fingerprint()
    assert read_rows(write_file("day=1/stored.csv", "Day,n\n9,1\n")) == [("9", "1")]


@pytest.mark.parametrize("rows", ["log", "log/*", "log/**", "log/*/*.parquet"])
def test_directory_without_data_files_reads_subdirectories(rows):
    write_parquet("log/2024/march.parquet/0f8fad5b-d9cb", {"n": [1]})
    write_parquet("log/2024/may.parquet/0000_part_00", {"n": [2]})
    write_file("log/2024/may.parquet/part-1.csv.gz", gzip.compress(b""))
    write_file("log/2024/may.parquet/part-1.csv.metadata", "x")
    write_file("log/_spark_metadata/0", "v1")
    assert read_rows(rows) == [(1,), (2,)]
    write_file("log/today.csv", "n\n3\n")
    assert read_rows("log") == read_rows("log/*") == [("3",)]


def test_format_is_detected_from_first_line():
    assert (
        read_rows(write_parquet("parquet.csv", {"n": [1]}))
        == read_rows(write_file("part-0", '{"n": 1}\n'))
        == [(1,)]
    )
    assert read_rows(write_file("libfm.txt", "1 3:1 9:1\n")) == [("1", "3", "9")]
    assert read_rows(write_file("unlabeled.libsvm", "0:3:1 1:9:2\n")) == [("3", 1, "9", 2)]
    assert read_csv_text("PAR1\tPAR2\n1\t2\n") == [("1", "2")]


def test_explicit_glob_matches_otherwise_skipped_names():
    write_file("_day_1.csv", "n\n1\n")
    write_file("license_plates.csv", "n\n2\n")
    assert (read_rows("_day*"), read_rows("*.csv")) == ([("1",)], [("2",)])


NESTED_RECORDS = [
    {
        "user": {"id": 7, "geo": {"*": "DE"}},
        "embedding": {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0]},
    },
    {
        "user": {"id": 8, "geo": {"*": None}},
        "embedding": {"type": 0, "size": 2, "indices": [1], "values": [0.5]},
    },
]
CONVERTERS = {
    "dicts": list,
    "polars": pl.DataFrame,
    "lazy polars": pl.LazyFrame,
    "pandas": pd.DataFrame,
    "arrow": pa.Table.from_pylist,
    "pandas from arrow": lambda rows: pa.Table.from_pylist(rows).to_pandas(),
    "parquet": lambda rows: write_parquet("log.parquet", pa.Table.from_pylist(rows)),
    "json lines": lambda rows: write_file("log.jsonl", "\n".join(map(json.dumps, rows))),
}


@pytest.mark.parametrize("input_type", CONVERTERS)
def test_nested_values_are_flattened_and_spark_vector_becomes_list(input_type):
    source = open_source(CONVERTERS[input_type](NESTED_RECORDS))
    assert source.columns == ["user.id", "user.geo.*", "embedding"]
    assert read_rows(source) == [(7, "DE", [1.0, 2.0]), (8, None, [0.0, 0.5])]


@pytest.mark.parametrize("size", [1, 2**18])
def test_sparse_vector_with_invalid_size_raises(size):
    with pytest.raises(DataError, match="not a sparse vector of up to"):
        read_rows([{"v": {"type": 0, "size": size, "indices": [1], "values": [0.5]}}])


@pytest.mark.parametrize("convert", [pa.table, lambda table: write_parquet("log.parquet", table)])
def test_decimal256_reads_as_float_or_exact_integer_string(convert):
    price = pa.array([Decimal("1.5"), None], pa.decimal256(76, 38))
    large_ids = pa.array([10**40 + 1, 2], pa.decimal256(76, 0))
    table = {"price": price, "id": large_ids, "bid": pa.StructArray.from_arrays([price], ["max"])}
    assert read_rows(convert(table)) == [(1.5, str(10**40 + 1), 1.5), (None, "2", None)]


def test_arrow_types_unsupported_by_polars_keep_values():
    decimals = [[Decimal("1.5")]]
    table = pa.table(
        {
            "large": pa.array(decimals, pa.large_list(pa.decimal256(76, 38))),
            "fixed": pa.array(decimals, pa.list_(pa.decimal256(76, 38), 1)),
            "json": pa.array(["[1]"], pa.json_()),
            "time": pa.array([0], pa.timestamp("s", "+05:30")),
        }
    )
    for rows in (table, table.to_pandas(types_mapper=pd.ArrowDtype)):
        assert read_rows(rows) == [([1.5], [1.5], "[1]", datetime(1970, 1, 1, tzinfo=UTC))]


def test_hive_text_has_literal_quotes_and_null_marker():
    text = '"a, b\x01x\x02y\x011\n\\N\x01z, w\x010\n'
    assert read_rows(write_file("000000_0", text), column_names=["a", "b", "c"]) == [
        ('"a, b', "x\x02y", "1"),
        (None, "z, w", "0"),
    ]
    with pytest.raises(DataError, match="no header"):
        read_rows("000000_0")
    assert read_csv_text("a,b\n\\N,1\n\n") == [(None, "1")]


def test_space_separator_is_detected():
    assert read_csv_text('user tags click\n"a b" 1,2 1\nc 3 0\n') == [("a b", "1,2", "1"), ("c", "3", "0")]
    assert read_csv_text("user name,click\nann b,1\n") == [("ann b", "1")]


def test_backslash_escaped_quotes_are_unescaped():
    assert read_csv_text('a,b\n"5\\" tv, \\"new\\"",1\n"x\\\\",0\n') == [('5" tv, "new"', "1"), ("x\\", "0")]
    assert read_csv_text('a,b\n"C:\\",1\n"\\""x",0\n') == [("C:\\", "1"), ('\\"x', "0")]


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("log.csv.bz2", bz2),
        ("log.csv.xz", lzma),
        ("log.csv.zst", zstd),
        ("log.csv", gzip),
        ("log.gzip", gzip),
    ],
)
def test_compressed_file_is_decompressed(name, module):
    assert read_rows(write_file(name, module.compress(b"a,b\n1,2\n"))) == [("1", "2")]


def test_zip_archive_requires_exactly_one_file():
    with zipfile.ZipFile("log.zip", "w") as archive:
        archive.writestr("log.csv", "a,b\n1,2\n")
        archive.writestr("__MACOSX/._log.csv", "x")
    assert read_rows("log.zip") == [("1", "2")]
    with zipfile.ZipFile("log.zip", "a") as archive:
        archive.writestr("more.csv", "a,b\n3,4\n")
    with pytest.raises(DataError, match=r"one file, but contains .*more\.csv"):
        read_rows("log.zip")


@pytest.mark.parametrize("name", ["log.ffm", "small_train.txt"])
def test_libffm_yields_index_and_value_columns(name):
    source = open_source(write_file(name, "1 0:12:1 2:7:0.5\n0 2:7:2 0:3:1 0:4:1\n0 0:3:1\n"))
    assert source.columns == ["label", "field_0", "field_0_value", "field_2", "field_2_value"]
    assert read_rows(source) == [("1", "12", 1, "7", 0.5), ("0", "3|4", 2, "7", 2), ("0", "3", 1, None, None)]


def test_workbook_reads_like_equivalent_csv():
    with xlsxwriter.Workbook("log.xlsx", {"default_date_format": "yyyy-mm-dd hh:mm"}) as workbook:
        workbook.add_worksheet("Notes").write_column(0, 0, ["Exported today", "by Ann"])
        sheet = workbook.add_worksheet()
        rows = [
            ["Clicks"],
            [],
            ["id", "when", "price", "n"],
            ["007", datetime(2024, 3, 1, 9, 30), 1.5, 12345678901],
        ]
        for row_index, row in enumerate([*rows, ["NA", None, 2, 0], ["Total", None, 3.5]]):
            sheet.write_row(row_index, 0, row)
    assert read_rows("log.xlsx") == [
        ("007", "2024-03-01 09:30:00", "1.5", "12345678901"),
        ("NA", None, "2", "0"),
    ]
    assert next(open_source("log.xlsx").chunks()).comma_may_be_decimal


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_with_byte_order_mark_is_detected(encoding):
    assert read_csv_text("\ufeffcity\tclick\r\n北京\t1\r\n".encode(encoding)) == [("北京", "1")]


@pytest.mark.parametrize("block_characters", [1, 2**22])
@pytest.mark.parametrize(
    "footer", ["Total,,12", ",Total,12", ",,\nGRAND TOTAL,,12\n,,\n", "Total: Ads,--,5\nTotal: All,--,12\n"]
)
def test_footer_totals_are_skipped(footer, block_characters, monkeypatch):
    monkeypatch.setattr("lit_ctr.sources.file.BLOCK_CHARACTERS", block_characters)
    assert read_csv_text(f"brand,ad,n\nTotal,,1\nTotal,x,0\n{footer}") == [
        ("Total", None, "1"),
        ("Total", "x", "0"),
    ]


@pytest.mark.parametrize(
    ("last_line", "training_row_count", "scoring_row_count"),
    [
        ("Total,70,9", 2, 2),
        ("Total,,1234", 2, 2),
        ('Total,"1,070",9', 2, 2),
        ("Total,50,1", 3, 3),
        ("Total,,1", 2, 3),
    ],
)
def test_footer_with_column_sums_is_skipped_in_scoring(last_line, training_row_count, scoring_row_count):
    source = open_source(write_file("log.csv", f"brand,impressions,clicks\na,30,4\nb,40,5\n{last_line}\n"))
    assert len(read_rows(source)) == training_row_count
    assert len(read_rows(source.prepare_for_scoring(["brand"]))) == scoring_row_count


@pytest.mark.parametrize(
    ("first_row", "row_count"),
    [(",-,ms", 2), ("-,(EUR),[s]", 2), (",,n/a", 3), ("guest,,", 3), ("s,,", 3), (",-,-", 3)],
)
def test_unit_row_below_header_is_skipped(first_row, row_count):
    assert len(read_csv_text(f"size,price,dwell\n{first_row}\nm,1.5,30\nl,,40\n")) == row_count


@pytest.mark.slow
@pytest.mark.parametrize("name", ["^user.geo*$", "*", "a.b", "^.*$", "0", "首页"])
@pytest.mark.parametrize("input_type", [*CONVERTERS, "csv", "csv with blank line"])
def test_special_characters_in_column_name_are_literal(input_type, name, monkeypatch):
    monkeypatch.setattr("lit_ctr.sources.source.MAX_VALUE_LENGTH", 1)  # Forces the length check.
    rows = [{name: "x", "user.geo": "y"}, {name: "z", "user.geo": None}]
    blank_line = "\n" if input_type == "csv with blank line" else ""
    path = write_file("log.csv", f"{name},user.geo\nx,y\nz,\n{blank_line}")
    source = open_source(CONVERTERS[input_type](rows) if input_type in CONVERTERS else path)
    assert read_rows(source) == [("x", "y"), ("z", None)]
    assert read_rows(source, [name, f" {name}"]) == [("x", "x"), ("z", "z")]
    assert source.compute_fingerprint()


def test_hidden_sheet_is_skipped_and_numbers_keep_their_precision():
    values = [1e-12, -2.5e-10, 1 / 3, 0.1, 12345678901234, "007", "1.10"]
    with xlsxwriter.Workbook("log.xlsx") as workbook:
        hidden, visible = workbook.add_worksheet("Lookup"), workbook.add_worksheet("Log")
        for sheet, column in ((hidden, ["other", 1]), (visible, ["value", *values])):
            sheet.write_column(0, 0, column)
            sheet.write_column(0, 2, ["click", *[1] * (len(column) - 1)])
        visible.activate()
        hidden.hide()
    expected = ["1e-12", "-2.5e-10", "0.333333333333333", "0.1", "12345678901234", "007", "1.10"]
    assert read_rows("log.xlsx") == [(value, "1") for value in expected]


ARROW_CONVERTERS = {
    "arrow": pa.table,
    "parquet": lambda table: write_parquet("log.parquet", table),
    "pandas": lambda table: pa.table(table).to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.mark.parametrize("input_type", ARROW_CONVERTERS)
@pytest.mark.parametrize("zone", ["GMT+8", "Z", "PST", "UTC+08:00", "-03:30", "+08:00", "Asia/Shanghai"])
def test_time_zone_does_not_change_utc_timestamp(input_type, zone):
    times = pa.array([3600_000], pa.timestamp("ms", zone))
    table = {"time": times, "times": pa.ListArray.from_arrays([0, 1], times)}
    expected = datetime(1970, 1, 1, 1, tzinfo=UTC)
    assert read_rows(ARROW_CONVERTERS[input_type](table)) == [(expected, [expected])]


@pytest.mark.parametrize("input_type", ARROW_CONVERTERS)
def test_uuid_reads_as_canonical_string(input_type):
    text = "0f8fad5b-d9cb-469f-a165-70867728950e"
    ids = pa.array([UUID(text).bytes, None], pa.uuid())
    table = {"id": ids, "history": pa.ListArray.from_arrays([0, 1, 1], ids)}
    source = open_source(ARROW_CONVERTERS[input_type](table))
    assert read_rows(source) == [(text, [text]), (None, [])]
    assert next(source.chunks()).with_hex_uuids().frame.row(0) == (UUID(text).hex, [UUID(text).hex])
    struct = {"user": pa.StructArray.from_arrays([ids], ["id"])}
    assert read_rows(ARROW_CONVERTERS[input_type](struct), ["user.id"]) == [(text,), (None,)]
    assert (
        read_rows(pa.table({"id": ids}).to_pandas())
        == read_rows([{"id": UUID(text)}, {}])
        == [(text,), (None,)]
    )


@pytest.mark.parametrize("input_type", CONVERTERS)
def test_nested_value_in_a_scalar_column_raises(input_type):
    source = open_source(CONVERTERS[input_type]([{"Item": {"string": "i3"}, "user": {"geo": {"id": 7}}}]))
    for column in ("item", "user.geo"):
        with pytest.raises(DataError, match=f"column '{column}' is a nested object"):
            source.reject_nested_values([column])
    source.reject_nested_values(["item", "item.string", "user.geo.id"])


@pytest.mark.parametrize("input_type", ["dicts", "pandas", "json lines"])
@pytest.mark.parametrize("value", [{"string": "i3"}, {}, OrderedDict(string=None)])
def test_nested_value_among_scalars_raises(input_type, value):
    source = open_source(CONVERTERS[input_type]([{"item": "i1"}, {"item": value}]))
    with pytest.raises(DataError, match="column 'item' is a nested object"):
        source.reject_nested_values(["item"])


def test_dotted_name_is_not_a_nested_value():
    open_source([{"price": 1, "price.usd": 2}]).reject_nested_values(["price"])
