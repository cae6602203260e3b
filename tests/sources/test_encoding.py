"""The effect of a source's data types on encoding."""

import itertools
from dataclasses import replace
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from lit_ctr.columns import EncoderSettings
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError
from lit_ctr.sources import open_source

SETTINGS = EncoderSettings(label="click", min_count=1)


def write_parquet(frame):
    frame.to_parquet("log.parquet")
    return "log.parquet"


def get_feature_kinds(encoder, column):
    return [feature.kind for feature in encoder.feature_spec.features if feature.column == column]


@pytest.fixture
def long_tailed_frame():
    """Return a frame with an integer `code` column that is inferred as numeric unless it is categorical."""
    generator = np.random.default_rng(0)
    values = generator.integers(-50, 50, 2000) ** 3
    frame = pd.DataFrame({"code": values, "click": generator.integers(0, 2, len(values))})
    assert get_feature_kinds(Encoder.fit(frame, SETTINGS), "code") == ["numeric"]
    return frame.astype({"code": "category"})


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame,
        pa.table,
        write_parquet,
        lambda frame: pl.from_pandas(frame).cast({"code": pl.String}).cast({"code": pl.Categorical}).lazy(),
    ],
)
def test_integers_with_categorical_dtype_are_categorical(long_tailed_frame, convert):
    rows = convert(long_tailed_frame)
    assert get_feature_kinds(Encoder.fit(rows, SETTINGS), "code") == ["categorical"]
    numeric_settings = EncoderSettings(label="click", numeric=["code"])
    assert get_feature_kinds(Encoder.fit(rows, numeric_settings), "code") == ["numeric"]


def test_categorical_dtype_applies_in_feature_table(long_tailed_frame):
    table = open_source(long_tailed_frame[["code"]].assign(item=range(len(long_tailed_frame))))
    train_rows = long_tailed_frame[["click"]].assign(item=range(len(long_tailed_frame)))
    assert get_feature_kinds(Encoder.fit(train_rows, SETTINGS, tables={"item": table}), "code") == [
        "categorical"
    ]


USER_IDS = [UUID(int=(index + 1) * 7**44) for index in range(4)]


def make_uuid_table(**columns):
    return pa.table({"user": pa.array([user.bytes for user in USER_IDS], pa.uuid()), **columns})


def make_binary_frame(**columns):
    """Return UUIDs as `polars.read_parquet` loads them: as binary values without a type annotation."""
    return pl.DataFrame({"user": [user.bytes for user in USER_IDS], **columns})


def encode_ids(encoder, rows):
    return next(encoder.transform(rows))["ids"].tolist()


@pytest.mark.parametrize("make_table", [make_uuid_table, make_binary_frame])
def test_uuid_column_and_uuid_string_encode_identically(make_table):
    encoder = Encoder.fit(make_table(click=[0, 1, 0, 1]), SETTINGS)
    ids = encode_ids(encoder, make_uuid_table())
    assert len(set(map(tuple, ids))) == len(USER_IDS)
    assert encode_ids(encoder, {"user": list(map(str, USER_IDS))}) == ids
    assert encode_ids(encoder, make_binary_frame()) == ids


@pytest.mark.parametrize("make_table", [make_uuid_table, make_binary_frame])
def test_hex_uuids_encoder_reads_uuid_columns_as_hex(make_table):
    hex_ids = [user.hex for user in USER_IDS]
    users = open_source({"user": hex_ids, "city": list("abcd")})
    encoder = Encoder.fit({"user": hex_ids, "click": [0, 1, 0, 1]}, SETTINGS, tables={"user": users})
    expected = encode_ids(encoder, {"user": hex_ids})
    feature_spec = replace(encoder.feature_spec, hex_uuids=True)
    encoder = replace(encoder, preprocessor=replace(encoder.preprocessor, feature_spec=feature_spec))
    assert encode_ids(encoder, make_table()) == expected
    assert encoder.extend(make_table(click=[0, 1, 0, 1])).feature_spec.digest == feature_spec.digest
    updated = encoder.update_tables({"user": open_source(make_table(city=list("dcba")))})
    assert encode_ids(updated, make_table()) == encode_ids(encoder, {"user": hex_ids, "city": list("dcba")})


@pytest.mark.parametrize("column", ["item", "ts"])
def test_nested_value_raises_in_required_and_optional_columns(column):
    rows = [
        {"item": f"i{index % 5}", "ts": 1710808765 + 600 * index, "click": index % 2} for index in range(200)
    ]
    encoder = Encoder.fit(rows, EncoderSettings(label="click", time="ts"))
    row = rows[0] | {column: {"value": rows[0][column]}}
    for request in ([rows[1], row], pl.DataFrame([row])):
        with pytest.raises(DataError, match=f"column '{column}' is a nested object"):
            encode_ids(encoder, request)


def test_data_module_evaluates_a_lazy_frame_once(long_tailed_frame):
    from lit_ctr import CTRDataModule

    evaluations = itertools.count()

    def count_evaluation(rows):
        next(evaluations)
        return rows

    query = pl.from_pandas(long_tailed_frame).lazy().map_batches(count_evaluation, streamable=False)
    data = CTRDataModule(query, label="click")
    data.prepare()
    data.prepare()
    assert next(evaluations) == 1
