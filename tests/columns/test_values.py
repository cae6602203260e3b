"""Tests of value encoding for each feature type."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from lit_ctr.columns import compute_time_sort_keys
from lit_ctr.columns.lists import MAX_LIST_ITEMS
from lit_ctr.columns.numeric import LogSquaredFeature
from lit_ctr.errors import DataError
from lit_ctr.schema import MISSING_INDEX, OOV_INDEX, PADDING_INDEX
from lit_ctr.sources import open_source
from tests.columns.helpers import (
    ChunkedSource,
    assert_arrays_equal,
    encode_ids,
    encode_rows,
    fit_encoder,
    get_kinds,
    make_batch,
    make_frame,
)


def write_csv(text, name="log.csv"):
    Path(name).write_text(text)
    return name


def test_oov_and_missing_values_have_reserved_indices():
    encoder = fit_encoder(make_frame(x=["a", "a", "b", "b"]))
    assert encode_ids(encoder, make_frame(x=["a", "y", "z", None, " b "])) == [
        [2],
        [OOV_INDEX],
        [OOV_INDEX],
        [MISSING_INDEX],
        [3],
    ]


@pytest.mark.parametrize(
    "rows",
    [
        make_frame(x=[1.0, 2.0, float("nan")]),
        make_frame(x=["1", "2", ""]),
        make_frame(x=["1.0", "2.00", "NaN"]),
        make_frame(x=["true", "2,0", None]),
        make_frame(x=pl.Series([1, 2, None], dtype=pl.Float32)),
        make_frame(x=pl.Series(["1", "2", None], dtype=pl.Categorical)),
        pd.DataFrame({"x": pd.array([1, 2, None], dtype="Int64")}),
        pd.DataFrame({"extra": 0, " X": pd.Categorical([1, 2, None])}),
        [{"x": True}, {"x": 2.0}, {"x": None}],
    ],
)
def test_id_encoding_is_independent_of_dtype(rows):
    assert encode_ids(fit_encoder(make_frame(x=[1, 2])), rows) == [[2], [3], [MISSING_INDEX]]


def test_unicode_equivalent_text_is_one_token():
    assert encode_ids(
        fit_encoder(make_frame(x=["S\u00e3o Paulo"])), make_frame(x=["Sa\u0303o\u00a0Paulo"])
    ) == [[2]]


@pytest.mark.parametrize(
    "timestamps",
    [
        pl.Series([datetime(2024, 3, 15), datetime(2024, 3, 15, 9, 30)]),
        pl.Series([datetime(2024, 3, 15), datetime(2024, 3, 15, 9, 30)], dtype=pl.Datetime("ns", "UTC")),
        ["2024-03-15T01:00+01:00", "2024-03-15T09:30:00Z"],
    ],
)
def test_categorical_timestamp_is_independent_of_format(timestamps):
    encoder = fit_encoder(make_frame(x=["2024-03-15", "2024-03-15 09:30:00"]), categorical="x")
    assert encode_ids(encoder, make_frame(x=timestamps)) == [[2], [3]]


def test_similar_text_values_stay_distinct():
    values = [
        "007",
        "7",
        "NA",
        "null",
        "12345e67",
        "12345e68",
        "12345678901234567890",
        "12345678901234567891",
        "2024-03-15 10:00-11:00",
        "2024-03-15 09:00-12:00",
        "2024-03-15 09:00:00.000000001",
        "2024-03-15 09:00:00.000000002",
    ]
    path = write_csv("x,click\n" + "".join(f"{value},1\n" for value in values))
    assert sorted(encode_ids(fit_encoder(path), path)) == [[code] for code in range(2, 14)]


def test_large_integers_stay_distinct_as_ids_and_groups():
    frame = make_frame(x=[2**24, 2**24 + 1, 2**53, 2**53 + 1, None])
    frame.write_csv("log.csv")
    encoder = fit_encoder("log.csv", group="x")
    result = make_batch(encoder, frame, labeled=True)
    assert len(set(result["ids"][:, 0])) == len(set(result["group"])) == 5
    assert_arrays_equal(result, make_batch(encoder, "log.csv", labeled=True))


@pytest.mark.parametrize("values", [[float(2**53)], ["1.2345e+19"], pl.Series([2**24], dtype=pl.Float32)])
def test_inexact_float_id_raises(values):
    with pytest.raises(DataError, match=r"column 'x'.*too large to represent an id exactly"):
        make_batch(fit_encoder(make_frame(x=[1, 2])), make_frame(x=values))


@pytest.mark.parametrize("encoding", ["quantile", "log_squared"])
def test_extreme_constant_and_missing_numbers_yield_finite_inputs(encoding):
    frame = make_frame(x=[None, np.nan, -3, 0, 1e12, np.inf, -np.inf], same=[5.0] * 7, empty=[None] * 7)
    encoder = fit_encoder(frame, numeric=["x", "same", "empty"], numeric_encoding=encoding)
    result = make_batch(encoder, frame)
    assert np.all(np.abs(result["dense"]) <= 1)
    assert result["ids"][:2, 0].tolist() == [MISSING_INDEX, MISSING_INDEX]
    assert len(set(result["ids"][2:, 0])) == 5
    assert np.all(result["ids"] < [field.size for field in encoder.schema.fields])


def test_number_is_encoded_as_bucket_and_rank():
    numbers = np.r_[np.zeros(1000), np.random.default_rng(0).uniform(1, 2, 1000)]
    result = make_batch(fit_encoder(make_frame(x=numbers), buckets=11), make_frame(x=np.r_[numbers, np.nan]))
    assert np.bincount(result["ids"][:, 0]).tolist() == [0, 1, 1000, *[100] * 10]
    np.testing.assert_allclose(result["dense"][1000:-1, 0], numbers[1000:] - 1, atol=0.05)
    assert result["dense"][[0, -1], 0].tolist() == [-0.5, 0]


def test_log_squared_matches_gdcn_formula():
    tokens = LogSquaredFeature(name="x", column="x").read(pl.Series([0.0, 2, 3, 10, 100, 1000, np.nan]))
    assert tokens.cast(int).to_list() == [-2, 0, 1, 5, 21, 47, None]
    encoder = fit_encoder(
        make_frame(x=[100, 101, 3]), numeric="x", numeric_encoding="log_squared", min_count=2
    )
    assert encode_ids(encoder, make_frame(x=[102, 3])) == [[2], [OOV_INDEX]]
    assert encoder.schema.dense_count == 0


def test_text_in_numeric_column_raises_with_location():
    encoder = fit_encoder(write_csv("x,click\n1.5,1\nNA,0\n2.5,1\n"))
    with pytest.raises(DataError, match=r"new\.csv, row 2, column 'x': 'cheap' is not a number"):
        make_batch(encoder, write_csv("x,y\n1,0\ncheap,0\n", "new.csv"))


def test_hashed_id_bucket_is_xxh3_modulo_bucket_count():
    encoder = fit_encoder(make_frame(x=["a", "b"]), hashed={"x": 1000})
    expected = [[2 + xxhash.xxh3_64_intdigest(text) % 1000] for text in (b"7", b"7", b"new")]
    assert encode_ids(encoder, make_frame(x=["7", "7.0", "new", None])) == [*expected, [MISSING_INDEX]]
    assert encoder.schema.fields[0].size == 1002


@pytest.mark.parametrize(
    "values",
    [[[], None, ["a"], ["a", "b"]], ["", None, "a", "a|b"], ["[]", None, "['a']", "['a', 'b']"]],
)
def test_lists_are_padded(values):
    rows = [[MISSING_INDEX, PADDING_INDEX], [MISSING_INDEX, PADDING_INDEX], [2, PADDING_INDEX], [2, 3]]
    assert encode_ids(fit_encoder(make_frame(x=values), max_list_length=2), make_frame(x=values)) == rows


def test_long_list_keeps_last_items():
    encoder = fit_encoder(make_frame(x=["a b", "c a"]), lists="x", max_list_length=2)
    assert (
        encode_ids(encoder, make_frame(x=["a a b c"]))
        == encode_ids(encoder, make_frame(x=[["b", "c"]]))
        == [[3, 4]]
    )


def test_list_beyond_item_limit_raises():
    with pytest.raises(DataError, match=r"row 1, column 'x'.*limit"):
        fit_encoder(make_frame(x=[[1] * (MAX_LIST_ITEMS + 1)]))
    with pytest.raises(DataError, match=r"row 4, column 'x'.*limit"):
        make_batch(
            fit_encoder(make_frame(x=["a|b", "a"])),
            make_frame(x=["a", "a", "a", "a|" * (MAX_LIST_ITEMS + 1)]),
        )


@pytest.mark.parametrize("hashed", [{}, {"item": 50}])
def test_history_shares_item_embedding_table(hashed):
    frame = make_frame(seen=[[2, 3], [1]], item=[1.0, 2.0])
    encoder = fit_encoder(frame, shared={"seen": "item"}, hashed=hashed, max_list_length=2)
    history, item = encoder.schema.fields
    assert (history.table, history.size) == (item.table, item.size)
    first, second = encode_ids(encoder, frame)
    assert (first[0], second[0]) == (second[2], first[2])
    assert first[1] > MISSING_INDEX


def test_vectors_are_dense_and_scaled():
    frame = make_frame(x=[[100.5, -50.0], None, [25.0, 75.0]])
    encoder = fit_encoder(frame)
    assert get_kinds(encoder) == ["vector"]
    result = make_batch(encoder, frame)
    np.testing.assert_array_equal(result["dense"] * 64, [[100.5, -50], [0, 0], [25, 75]])
    assert_arrays_equal(result, make_batch(encoder, make_frame(x=["[100.5, -50]", "", "25,75"])))
    numpy_reprs = make_frame(
        x=["[np.float32(100.5), np.float32(-50.0)]", None, "[np.float32(25), np.float32(75)]"]
    )
    assert_arrays_equal(result, make_batch(fit_encoder(numpy_reprs), numpy_reprs))
    with pytest.raises(DataError, match=r"row 2, column 'x'.*not a vector of 2"):
        make_batch(encoder, make_frame(x=[[1.0, 2.0], [1.0]]))


TIMESTAMPS = [datetime(2024, 3, 1, tzinfo=UTC) + timedelta(hours=7 * i) for i in range(60)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "format_timestamp",
    [
        lambda t: t,
        lambda t: t.isoformat(),
        lambda t: f"{t + timedelta(hours=2):%Y-%m-%d %H:%M:%S}.250+02:00",
        lambda t: f"{t:%d.%m.%Y %H:%M}",
        lambda t: f"{t:%m/%d/%Y %H:%M}",
        lambda t: f"{t:%d-%m-%Y %H:%M}",
        lambda t: f"{t.month}/{t.day}/{t:%y %H:%M}",
        lambda t: int(f"{t:%y%m%d%H}"),
        lambda t: f"{t:%d %b %Y %H:%M}",
        lambda t: f"{t:%B %d, %Y %H:%M}",
        lambda t: int(t.timestamp()),
        lambda t: t.timestamp() * 1000,
    ],
)
def test_timestamps_become_hour_and_weekday(format_timestamp):
    frame = make_frame(x=[*map(format_timestamp, TIMESTAMPS), None])
    encoder = fit_encoder(frame)
    assert get_kinds(encoder) == ["hour", "weekday"]
    typed = make_frame(x=[*TIMESTAMPS, None])
    assert encode_ids(encoder, frame) == encode_ids(encoder, typed) == encode_ids(fit_encoder(typed), typed)


def test_time_column_accepts_spreadsheet_serial_dates():
    serial, typed = make_frame(x=[45352 + 7 * i / 24 for i in range(60)]), make_frame(x=TIMESTAMPS)
    assert encode_ids(fit_encoder(serial, time="x"), serial) == encode_ids(fit_encoder(typed), typed)


@pytest.mark.parametrize(
    "ascending",
    [
        [-(2**62), -5, 0, 1700000000, 1700000001, 2**53, 2**53 + 1, 2**62],
        ["9", "10", "1700000000.25", "1700000000.5", "1700000001"],
        ["2024-01-31", "2024-01-31T02:00:00+01:00", "2024-01-31 01:00:00.5", "01.02.2024"],
        TIMESTAMPS[:3],
    ],
)
def test_times_sort_exactly_across_chunks(ascending):
    times = [
        compute_time_sort_keys(chunk, "t").item()
        for chunk in ChunkedSource(make_frame(t=ascending), 1).chunks()
    ]
    assert times == sorted(set(times))


def test_missing_time_sorts_first_and_text_raises():
    assert compute_time_sort_keys(
        next(open_source(make_frame(t=[-5, None])).chunks()), "t"
    ).argsort().tolist() == [
        1,
        0,
    ]
    with pytest.raises(DataError, match="row 2, column 't'"):
        compute_time_sort_keys(next(open_source(make_frame(t=["1", "soon"])).chunks()), "t")


@pytest.mark.parametrize(
    "labels", [[0, 1], [-1, 1], [0.0, 1.0], [False, True], ["No", " YES"], ["FALSE", "true"], ["0,0", "1,0"]]
)
def test_label_formats_parse_to_zero_and_one(labels):
    frame = make_frame(x=["a", "b"], click=labels)
    assert encode_rows(fit_encoder(frame), frame)["label"].tolist() == [[0], [1]]


@pytest.mark.parametrize("labels", [[0, 2], [0, np.nan], [0, None], [1.5, 1], [-1, 0, 1]])
def test_invalid_labels_raise(labels):
    frame = make_frame(x=["a"] * len(labels), click=labels)
    with pytest.raises(DataError, match="column 'click'"):
        encode_rows(fit_encoder(frame), frame)


@pytest.mark.parametrize("invalid_weight", [-1, None, np.inf])
def test_weights_are_parsed_and_validated(invalid_weight):
    encoder = fit_encoder(make_frame(x=["a", "b"], w=[2, 0.5]), weight="w")
    assert encoder.input_columns == ("x",)
    assert encode_rows(encoder, make_frame(x=["a", "b"], w=[2, 0.5]))["weight"].tolist() == [2, 0.5]
    with pytest.raises(DataError, match="row 2, column 'w'"):
        encode_rows(encoder, make_frame(x=["a", "b"], w=[2.0, invalid_weight]))


@pytest.mark.slow
@given(st.lists(st.none() | st.text("ab7.0 |'\"[]\t\xa0", max_size=12), min_size=1, max_size=4))
def test_small_batch_matches_large_batch(values):
    encoder = fit_encoder(make_frame(x=["a|b", "7"], y=["a", "7"]), lists="x", min_count=1)
    small_batch = pl.DataFrame({"x": values, "y": values}, schema=dict.fromkeys("xy", pl.String))
    large_batch = pl.concat([small_batch, pl.DataFrame({"x": ["a|b|a|b|a|b|a|b"] * 400, "y": "a"})])
    assert encode_ids(encoder, small_batch) == encode_ids(encoder, large_batch)[: len(small_batch)]


@pytest.mark.slow
def test_single_row_matches_batch():
    training = make_frame(id=["7", "true"], plain=[0.5, 9.0], points=["2.367,97", "12,5"])
    encoder = fit_encoder(training, categorical="plain", numeric=["plain", "points"])
    numbers = [7, -(2**63), 2**53 + 1, 7.0, -0.0, 1e-7, 0.1, float("nan"), True, False, None]
    for value in *numbers, "", "7", "-7.50", "1,234", "5.072", "1e3", " 7", "NA", "７", "1_0", "x":
        row = {"id": value, "plain": value, "points": None if value in ("x", "1_0") else value, "click": 1}
        batch = encode_rows(encoder, [row, row])
        assert_arrays_equal(encode_rows(encoder, [row]), {name: array[:1] for name, array in batch.items()})


def test_single_row_accepts_date_beyond_datetime_range():
    distant_date = pl.Series([3_000_000], dtype=pl.Int32).cast(pl.Date)
    assert encode_ids(
        fit_encoder(make_frame(x=distant_date), categorical="x"), make_frame(x=distant_date)
    ) == [[2]]
