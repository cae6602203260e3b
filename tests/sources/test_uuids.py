from uuid import UUID

import polars as pl
import pytest

from lit_ctr.sources import open_source
from lit_ctr.sources.uuids import format_binary

USER_ID = UUID("0f8fad5b-d9cb-469f-a165-70867728950e")


def test_format_binary_formats_only_16_bytes_as_uuid():
    values = pl.Series([USER_ID.bytes, b"\x01" * 15, b"\x01" * 17, b"", None])
    assert format_binary(values).to_list() == [str(USER_ID), "01" * 15, "01" * 17, "", None]


@pytest.mark.parametrize("list_dtype", [pl.List(pl.Binary), pl.Array(pl.Binary, 1)])
def test_with_hex_uuids_converts_binary_columns(list_dtype):
    history = pl.Series([[USER_ID.bytes]], dtype=list_dtype)
    frame = pl.DataFrame({"^id$": [USER_ID.bytes], "history": history, "text": [str(USER_ID)]})
    chunk = next(open_source(frame).chunks()).with_hex_uuids()
    assert chunk.frame.rows() == [(USER_ID.hex, [USER_ID.hex], str(USER_ID))]
