import json
import subprocess
import sys
from datetime import datetime

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lit_ctr.errors import DataError
from lit_ctr.sources import open_source
from lit_ctr.sources.source import MAX_VALUE_LENGTH
from tests.sources.helpers import read_rows, write_file

RECORDS = [
    {"User": f"00{index}", "n": 2**53 + index, "tags": ["a", "b"][: index % 3], "x": index / 2}
    for index in range(7)
]


def write_parquet(records):
    pl.DataFrame(records).write_parquet("log.parquet", row_group_size=2)
    return "log.parquet"


CONVERTERS = {
    "dicts": list,
    "dict of lists": lambda records: {key: [row[key] for row in records] for key in records[0]},
    "polars": pl.DataFrame,
    "lazy polars": pl.LazyFrame,
    "pandas": pd.DataFrame,
    "arrow": pa.Table.from_pylist,
    "arrow batch": pa.RecordBatch.from_pylist,
    "parquet": write_parquet,
    "json lines": lambda records: write_file("log.jsonl", "\n\n".join(map(json.dumps, records))),
    "json array": lambda records: write_file("log.json", "\ufeff\n" + json.dumps(records, indent=1)),
    "dataset": datasets.Dataset.from_list,
    "streaming dataset": lambda records: datasets.Dataset.from_list(records).to_iterable_dataset(2),
    "mapped stream": lambda records: datasets.Dataset.from_list(records).to_iterable_dataset().map(dict),
}


@pytest.mark.parametrize("input_type", CONVERTERS)
def test_input_types_yield_identical_chunks_on_every_pass(input_type):
    source = open_source(CONVERTERS[input_type](RECORDS))
    assert source.columns == ["User", "n", "tags", "x"]
    for _ in range(2):
        chunks = list(source.chunks(["tags", " user", "N"], rows=3))
        assert [chunk.row_numbers.tolist() for chunk in chunks] == [[1, 2, 3], [4, 5, 6], [7]]
        assert [row for chunk in chunks for row in chunk.frame.to_dicts()] == [
            {"tags": row["tags"], " user": row["User"], "N": row["n"]} for row in RECORDS
        ]


@pytest.mark.parametrize("input_type", CONVERTERS)
def test_fingerprint_depends_on_content(input_type):
    def compute_fingerprint(records):
        return open_source(CONVERTERS[input_type](records)).compute_fingerprint()

    changed = [*RECORDS[:-1], RECORDS[-1] | {"tags": ["c"]}]
    renamed = [{key.lower(): value for key, value in row.items()} for row in RECORDS]
    assert compute_fingerprint(RECORDS) == compute_fingerprint(RECORDS)
    assert len({compute_fingerprint(records) for records in (RECORDS, changed, renamed, RECORDS[::-1])}) == 4


@pytest.mark.parametrize("input_type", ["dicts", "polars", "parquet", "json lines"])
def test_value_over_length_limit_raises(input_type):
    with pytest.raises(DataError, match=r"row 2, column 'a'.*limit"):
        read_rows(
            CONVERTERS[input_type]([{"a": "é" * MAX_VALUE_LENGTH}, {"a": "x" * (MAX_VALUE_LENGTH + 1)}])
        )


def test_categories_are_compared_by_value():
    first, second = (pd.DataFrame({"^a$": pd.Categorical([*values, None])}) for values in ("xy", "xz"))
    assert read_rows(first) == [("x",), ("y",), (None,)]
    assert open_source(first).compute_fingerprint() != open_source(second).compute_fingerprint()
    first, second = (
        pl.DataFrame({"a": list(values)}, schema={"a": pl.Enum(list(values))}) for values in ("xy", "xz")
    )
    assert open_source(first).compute_fingerprint() != open_source(second).compute_fingerprint()


def test_dataset_shuffle_filter_and_split_are_applied():
    dataset = datasets.Dataset.from_dict({"a": list(range(50))})
    stream = dataset.to_iterable_dataset(5).shuffle(seed=0, buffer_size=8).filter(lambda row: row["a"] % 3)
    views = (
        dataset.shuffle(seed=0),
        dataset.filter(lambda row: row["a"] % 2),
        dataset.train_test_split(5, seed=0)["test"],
    )
    for view in (*views, stream):
        assert read_rows(view) == [(row["a"],) for row in view] != read_rows(dataset)


def test_dataset_with_lazy_transform_raises():
    doubled = datasets.Dataset.from_dict({"a": [1, 2]}).with_transform(
        lambda batch: {"a": [2 * value for value in batch["a"]]}
    )
    with pytest.raises(DataError, match=r"transform.*map"):
        read_rows(doubled)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, "a", 2.0, 2.5, True, None, float("nan")], ["1", "a", "2", "2.5", "true", None, None]),
        ([2**53 + 1, float("nan")], [str(2**53 + 1), None]),
        ([10**19 + 1, 1], [str(10**19 + 1), "1"]),
        ([10**50], [str(10**50)]),
        ([1, 2.5], [1.0, 2.5]),
        ([True, 0], [1, 0]),
        ([np.int64(3), pd.NA, 4], [3, None, 4]),
        ([np.float32(0.5)], [0.5]),
        ([[1, "a"], None, (), np.array([10])], [["1", "a"], None, [], ["10"]]),
        ([[10**20], float("nan")], [[str(10**20)], None]),
        ([pd.Timestamp("2024-05-01 12:00"), pd.NaT], [datetime(2024, 5, 1, 12), None]),
        ([None], [None]),
    ],
)
def test_python_values_convert_losslessly(values, expected):
    for rows in ([{"a": value} for value in values], pd.DataFrame({"a": pd.Series(values, dtype=object)})):
        assert [value for (value,) in read_rows(rows)] == expected


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text("a1[{", max_size=2)
OBJECTS = st.dictionaries(
    st.sampled_from(["a", "A", "b", "b.c"]),
    SCALARS | st.fixed_dictionaries({"c": SCALARS}),
    min_size=1,
    max_size=2,
)


@pytest.mark.slow
@settings(max_examples=50)
@given(st.lists(OBJECTS, min_size=1, max_size=3))
@example([{"a": 2**53 + 1}, {"a": 0.5}])
@example([{"b": {"c": 1}}, {"b": ""}])
@example([{"b": {"c": 1}}, {"b.c": 2}])
@example([{"a": 1}, {"A": 2}, {"b": 3}])
@example([{"a": None, "b": []}])
def test_json_lines_read_like_equivalent_dicts(records):
    def read_rows_or_error(rows):
        try:
            return repr(read_rows(open_source(rows).prepare_for_scoring(["a", "b.c"]), ["a", "b.c"]))
        except DataError as error:
            return str(error).partition(", ")[2]

    assert read_rows_or_error(CONVERTERS["json lines"](records)) == read_rows_or_error(records)


def test_pandas_dtypes_keep_values():
    frame = pd.DataFrame(
        {
            "large": pd.array([2**53 + 1, None], "Int64"),
            "text": pd.array(["007", None], "string"),
            "nullable": [1.0, np.nan],
            5: pd.Categorical([3, 4]),
        },
        index=[9, 9],
    )
    assert read_rows(frame, ["large", "text", "nullable", "5"]) == [
        (2**53 + 1, "007", 1.0, 3),
        (None, None, None, 4),
    ]


def test_torch_tensors_convert_to_lists_or_numbers():
    import torch

    vectors = torch.tensor([[0.5, 1.0], [2.0, 3.0]], dtype=torch.bfloat16, requires_grad=True)
    columns = {"vector": list(vectors), "id": list(torch.tensor([7, 8]))}
    frame = pd.DataFrame({name: pd.Series(values, dtype=object) for name, values in columns.items()})
    for rows in (frame, frame.to_dict("records"), {"vector": vectors, "id": torch.tensor([7, 8])}):
        assert read_rows(rows) == [([0.5, 1.0], 7), ([2.0, 3.0], 8)]
    assert read_rows([{"ids": list(torch.tensor([1, 2]))}]) == [([1, 2],)]


def test_stored_pandas_index_is_skipped():
    pd.DataFrame({"a": [1, 2, 3]}, index=[5, 3, 9]).to_parquet("log.parquet.gzip", compression="gzip")
    assert read_rows("log.parquet.gzip") == [(1,), (2,), (3,)]


def test_key_in_late_record_becomes_column():
    records = [{"a": 1}] * 2000 + [{"b": "x"}]
    for rows in (records, CONVERTERS["json lines"](records)):
        assert read_rows(rows)[-2:] == [(1, None), (None, "x")]


def test_libfm_yields_label_and_field_columns():
    path = write_file("log.libfm", "# a comment\n-1 3:1 10:1\n\n1 4:1.0  11:1 \n")
    assert open_source(path).columns == ["label", "field_1", "field_2"]
    assert read_rows(path, ["item", "click"], column_names=["click", "user", "item"]) == [
        ("10", "-1"),
        ("11", "1"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.libfm", "1 3:1 10:1\n0 3:1\n", "row 2: '0 3:1'"),
        ("log.libfm", "1 3:1 10:1\n0 3:1 10:0.5\n", "row 2: .*one-hot"),
        ("log.jsonl", '{"a": 1}\n{"a": \n', "row 2: cannot parse"),
        ("log.json", '[{"a": 1},', "one JSON array"),
        ("log.json", '[{"a": 1}, 5]', "row 2: 5 is not a dict"),
        ("log.json", '{\n"a": 1\n}', "one complete"),
        ("log.jsonl", '{"a": [1]}\n{"a": "x"}', "column 'a' contains lists, but also the scalar 'x'"),
        ("log.jsonl", '{"a": "\\ud83d"}', "column 'a': .* is not valid Unicode"),
        ("log.parquet", "a,b\n1,2\n", "cannot be read as Parquet"),
        ("log.xlsx", "PK", "cannot be read as a workbook"),
        ("log.orc", "ORC", "orc files are not supported"),
    ],
)
def test_corrupt_file_raises_with_file_name(name, content, message):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read_rows(write_file(name, content))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"a": 1}, r"\[row\]"),
        ({"a": [1], "b": [1, 2]}, "equal lengths"),
        ([{"a": 1}, 5], "row 2: 5 is not a dict"),
        (np.eye(2), "ndarray"),
    ],
)
def test_unsupported_rows_raise(rows, message):
    with pytest.raises(DataError, match=message):
        read_rows(rows)


def test_column_names_match_case_insensitively_and_prefer_exact_match():
    source = open_source([{" Id ": 1, "ID": 2, "Click": 0}])
    assert [source.resolve_column(name) for name in ("ID", "Id", "click ", "other")] == [
        "ID",
        "Id",
        "Click",
        None,
    ]
    assert read_rows(source, ["ID", "Id", "click", "CLICK"]) == [(2, 1, 0, 0)]
    with pytest.raises(DataError, match=r"no column 'other'\. Its columns are 'Id', 'ID', 'Click'"):
        read_rows(source, ["other"])


def test_filtered_chunk_keeps_row_numbers():
    chunk = next(open_source(write_file("log.csv", "a,b\n1,x\n2,y\n3,z\n")).chunks()).filter(
        np.array([0, 0, 1], bool)
    )
    assert (chunk.frame.rows(), chunk.format_location(0)) == ([("3", "z")], "log.csv, row 3")


@pytest.mark.slow
def test_reading_csv_and_dicts_does_not_import_heavy_libraries():
    write_file("log.csv", "a,b\n1,2\n")
    script = (
        "import sys; from lit_ctr.sources import open_source;"
        "[list(open_source(rows).chunks()) for rows in ('log.csv', [{'a': 1}])];"
        "print({'torch', 'pandas', 'datasets', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_empty_json_lines_file_raises():
    with pytest.raises(DataError, match=r"log\.jsonl has no rows"):
        read_rows(write_file("log.jsonl", "\n"))


def test_fingerprint_of_invalid_column_raises():
    with pytest.raises(DataError, match="column 'payload' contains lists"):
        open_source([{"x": 1, "payload": [1]}, {"x": 2, "payload": "a"}]).compute_fingerprint()
