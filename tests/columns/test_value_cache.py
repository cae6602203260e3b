from io import BytesIO

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_ctr import CTRDataModule
from lit_ctr.columns import ColumnEncoder, EncoderSettings, ParsedValueCache, value_cache, vocabulary
from lit_ctr.columns.hashing import compute_stable_hashes, salt_hashes
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError
from lit_ctr.preprocessor import Preprocessor
from lit_ctr.sources import open_source
from lit_ctr.sources.delimited import DelimitedFile
from tests.columns.helpers import (
    ChunkedSource,
    assert_arrays_equal,
    concatenate_chunks,
    encode_rows,
    fit_encoder,
    make_frame,
)

COLUMN_VALUES = {
    "item": ["a", "b", " b", "7", "7.0", "007", None],
    "open": ["x", "y", "z", None],
    "device": ["phone", "desk"],
    "page": ["home", "feed", "1.0", None],
    "price": ["1.5", "2", "-3e2", "NA", None],
    "history": ["a|b", "c", "7|a|d", None],
    "vector": ["0.5 1", "2 3.5"],
    "weight": ["1", "0.5"],
    "click": ["yes", "no"],
    "likes": ["0", "1", "0.25", None],
    "watched": ["0", "1200.5", "NA"],
    "slot": ["1", "2.0", "10", None],
    "when": ["2024-03-01 10:00", "2024-03-02T11:30:00Z", None],
}
OPTIONS = {
    "categorical": ["price"],
    "numeric": ["price"],
    "hashed": {"open": 5},
    "scenario": ["page", "device"],
    "shared": {"history": "item"},
    "vectors": ["vector"],
    "weight": "weight",
    "group": "page",
    "label": ["click", "likes", "watched"],
    "amounts": "watched",
    "position": "slot",
    "time": "when",
}
ROWS = st.lists(
    st.fixed_dictionaries({name: st.sampled_from(choices) for name, choices in COLUMN_VALUES.items()}),
    min_size=2,
)


def fit_cached_encoder(source, training_rows, held_out, **options):
    cache = ParsedValueCache(source, lambda offset, count: held_out[offset : offset + count], BytesIO())
    encoder = Encoder.fit(training_rows, EncoderSettings(**options), cache)
    return encoder, cache.iter_encoded(encoder.feature_spec)


@pytest.mark.slow
@settings(max_examples=25)
@given(ROWS, st.sampled_from([2, 1000]))
def test_cached_rows_match_second_read(rows, chunk_size):
    frame = pl.DataFrame(rows, schema=dict.fromkeys(COLUMN_VALUES, pl.String))
    held_out = np.arange(len(frame)) % 3 == 1
    training = frame.filter(~held_out)
    encoder, batches = fit_cached_encoder(ChunkedSource(frame, chunk_size), training, held_out, **OPTIONS)
    assert encoder.digest == fit_encoder(training, **OPTIONS).digest
    assert_arrays_equal(concatenate_chunks(batches), encode_rows(encoder, frame))


@pytest.mark.slow
@pytest.mark.parametrize("cardinality", [255, 256, 257, 70_000])
def test_index_dtype_widens_with_cardinality(cardinality):
    frame = make_frame(x=[f"v{n % cardinality}" for n in range(2 * cardinality)]).cast(pl.String)
    encoder, batches = fit_cached_encoder(
        ChunkedSource(frame, cardinality // 2), frame, np.zeros(len(frame), bool)
    )
    assert_arrays_equal(concatenate_chunks(batches), encode_rows(encoder, frame))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "limit"), [(vocabulary, "MAX_VALUES"), (value_cache, "_MAX_TABLE_ELEMENTS")]
)
def test_column_exceeding_cache_limits_is_reparsed(monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 10)
    frame = make_frame(x=[f"v{n % 49}" for n in range(200)]).cast(pl.String)
    assert fit_cached_encoder(open_source(frame), frame, np.zeros(200, bool))[1] is None
    assert CTRDataModule(frame, val_fraction=0).train_dataloader().row_count == 200


def test_text_file_is_parsed_once(monkeypatch):
    column_counts, iter_frames = [], DelimitedFile.iter_frames
    monkeypatch.setattr(
        DelimitedFile,
        "iter_frames",
        lambda file, columns, row_count: (
            column_counts.append(len(columns) * (row_count > 10_000)) or iter_frames(file, columns, row_count)
        ),
    )
    make_frame(x=["a", "b", "c"] * 100).write_csv("train.csv")
    CTRDataModule("train.csv").prepare()
    assert column_counts.count(2) == 1  # Sampling the first rows is not counted.


def test_invalid_value_raises_with_row_number():
    make_frame(x=["1", "2"] * 100 + ["two"]).write_csv("train.csv")
    with pytest.raises(DataError, match="row 201, column 'x': 'two' is not a number"):
        CTRDataModule("train.csv", numeric="x").prepare()


@pytest.mark.parametrize("dtype", [pl.String, pl.Int64])
def test_three_label_classes_across_chunks_raise(dtype):
    frame = make_frame(x=["a", "b"] * 4, click=[0, 1, 0, 1, -1, 1, -1, 1]).cast({"click": dtype})
    with pytest.raises(DataError, match="column 'click': -1 occurs together with 0 and 1"):
        CTRDataModule(ChunkedSource(frame, 2)).prepare()


def test_entity_hashes_match_with_and_without_cache():
    frame = make_frame(a=["x", "x", " rare", "7.0", None], b=["p"] * 5, c=["q"] * 5).cast(pl.String)
    held_out = np.arange(5) == 3
    cache = ParsedValueCache(
        open_source(frame), lambda offset, count: held_out[offset : offset + count], BytesIO()
    )
    fitted = Encoder.fit(frame.filter(~held_out), EncoderSettings(min_count=2, hashed={"c": 9}), cache)
    encoder = Encoder(Preprocessor(fitted.feature_spec.with_entity_columns({"c", "a"})))
    rows, spec = encode_rows(encoder, frame), encoder.feature_spec
    assert_arrays_equal(concatenate_chunks(cache.iter_encoded(spec)), rows)
    assert rows["hashes"][:, 0].tolist() == [
        *salt_hashes(compute_stable_hashes(["x", "x", "rare", "7"]), spec.salt),
        0,
    ]
    for index, name in enumerate("ac"):
        codes = ColumnEncoder(spec).lookup_hashes(name, rows["hashes"][:, index])
        assert codes.tolist() == [
            -1 if code == 1 else code for code in rows["codes"][:, spec.index_columns[name][0]]
        ]
