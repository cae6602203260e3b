"""Tests that padding does not affect the encoding, and that an item equal to a padding token is kept."""

import numpy as np
import polars as pl
import pytest

from lit_ctr.columns import EncoderSettings
from lit_ctr.encoder import Encoder
from lit_ctr.schema import PADDING_INDEX
from lit_ctr.sources import open_source
from tests.columns.helpers import assert_arrays_equal, encode_rows, fit_encoder, make_frame

PADDED_LENGTH = 60


def make_histories(first_id=1):
    rng = np.random.default_rng(0)
    return [rng.integers(first_id, 40, index % 9).tolist() for index in range(200)]


def pad_lists(lists, token, side):
    padding = [[token] * (PADDED_LENGTH - len(items)) for items in lists]
    pairs = zip(lists, padding, strict=True)
    is_left = [side == "left" or (side == "mixed" and index % 2) for index in range(len(lists))]
    return [pad + items if left else items + pad for (items, pad), left in zip(pairs, is_left, strict=True)]


def make_rows(lists, separator=None):
    values = lists if separator is None else [separator.join(map(str, items)) for items in lists]
    return make_frame(item=[1 + index % 39 for index in range(len(lists))], history=values)


def count_items(encoder, lists, separator=None):
    index_columns = encoder.feature_spec.index_columns["history"]
    return (
        (encode_rows(encoder, make_rows(lists, separator))["codes"][:, index_columns] != PADDING_INDEX)
        .sum(axis=1)
        .tolist()
    )


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"shared": {"history": "item"}}])
@pytest.mark.parametrize(
    ("token", "side", "separator"),
    [
        (0, "right", None),
        (0, "left", " "),
        (0, "mixed", ","),
        (0.0, "right", None),
        (-1, "left", None),
        (-1, "right", "^"),
        (None, "right", None),
        (None, "left", ","),
        ("", "right", None),
        ("", "left", "|"),
        ("PAD", "right", " "),
        ("[PAD]", "mixed", " "),
        ("<pad>", "left", None),
    ],
)
def test_padding_does_not_affect_training_or_scoring(token, side, separator, settings):
    lists = make_histories()
    if isinstance(token, str | float):
        lists = [[type(token)(item) for item in items] for items in lists]
    unpadded, padded = make_rows(lists, separator), make_rows(pad_lists(lists, token, side), separator)
    unpadded_encoder = fit_encoder(unpadded, **settings)
    expected = encode_rows(unpadded_encoder, unpadded)
    padded_encoder = Encoder.from_files(fit_encoder(padded, **settings).to_files())
    assert_arrays_equal(encode_rows(unpadded_encoder, padded), expected)
    assert_arrays_equal(encode_rows(padded_encoder, padded), expected)
    assert_arrays_equal(encode_rows(padded_encoder, unpadded), expected)
    assert_arrays_equal(
        encode_rows(padded_encoder, padded[3:4]), encode_rows(unpadded_encoder, unpadded[3:4])
    )


def test_arbitrary_trailing_token_is_inferred_as_padding():
    unpadded, padded = make_rows(make_histories()), make_rows(pad_lists(make_histories(), 40, "right"))
    assert_arrays_equal(
        encode_rows(fit_encoder(padded), padded), encode_rows(fit_encoder(unpadded), unpadded)
    )


@pytest.mark.parametrize("separator", [None, "|"])
def test_zero_inside_training_lists_is_item(separator):
    encoder = fit_encoder(make_rows(make_histories(first_id=0), separator))
    lists = [[0, 5, 0], [5, 0], [0, 5], [5, 6, *[0] * PADDED_LENGTH]]
    assert count_items(encoder, lists, separator) == [3, 2, 2, 2]


def test_zero_in_item_column_is_item():
    rows = make_rows(make_histories()).with_columns(pl.col("item") - 1)
    assert count_items(fit_encoder(rows, shared={"history": "item"}), [[0, 5, 0]]) == [3]


def test_zero_as_item_and_padding_is_removed_only_at_padded_end():
    encoder = fit_encoder(make_rows(pad_lists(make_histories(first_id=0), 0, "right")))
    assert count_items(encoder, pad_lists([[0, 5, 0, 6], [7, 8]], 0, "right")) == [4, 2]


def test_frequent_zero_in_sorted_or_binary_lists_is_item():
    rng = np.random.default_rng(0)
    sorted_lists = [sorted(rng.integers(0, 3, 2 + index % 7).tolist()) for index in range(200)]
    binary_lists = [(rng.random(2 + index % 7) < 0.15).astype(int).tolist() for index in range(200)]
    for lists in sorted_lists, binary_lists:
        assert count_items(fit_encoder(make_rows(lists)), lists) == [len(items) for items in lists]


def test_padding_does_not_affect_feature_table():
    rows, lists = make_frame(user=list(range(200))), make_histories()

    def encode_histories(histories):
        tables = {"user": open_source(pl.DataFrame({"user": range(200), "history": histories}))}
        return encode_rows(Encoder.fit(rows, EncoderSettings(), tables=tables), rows)

    assert_arrays_equal(encode_histories(pad_lists(lists, 0, "right")), encode_histories(lists))
