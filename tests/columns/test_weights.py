"""Tests that a row of weight n is equivalent to n copies of the row."""

import numpy as np
import polars as pl
import pytest

from lit_ctr.encoder import Encoder
from lit_ctr.schema import OOV_INDEX
from tests.columns.helpers import assert_arrays_equal, encode_rows, fit_encoder, make_batch, make_frame


def fit_encoder_with_statistics(rows, **settings):
    encoder = fit_encoder(rows, **settings)
    return encoder.fit_statistics(encode_rows(encoder, rows))


def make_aggregated_frame(row_count=4000):
    rng = np.random.default_rng(0)
    ad, site, page = (
        rng.integers(60, size=row_count),
        rng.integers(60, size=row_count),
        rng.integers(2, size=row_count),
    )
    return make_frame(
        ad=[f"a{index}" for index in ad],
        site=[f"s{index}" for index in site],
        user=[f"u{index}" for index in rng.integers(3000, size=row_count)],
        page=page,
        price=rng.lognormal(size=row_count).round(2),
        tags=[[f"t{index}", "all"] for index in rng.integers(900, size=row_count)],
        click=(rng.random((60, 60))[ad, site] < 0.2 + 0.3 * page).astype(int),
        n=rng.integers(0, 12, row_count),
    )


@pytest.mark.slow
def test_weighted_rows_match_duplicated_rows():
    rows = make_aggregated_frame()
    duplicated = rows[np.arange(len(rows)).repeat(rows["n"].to_numpy())].drop("n")
    weighted_encoder, duplicated_encoder = (
        fit_encoder_with_statistics(rows, weight="n", scenario="page"),
        fit_encoder_with_statistics(duplicated, scenario="page"),
    )
    assert weighted_encoder.feature_spec.min_count == 10
    assert weighted_encoder.schema == duplicated_encoder.schema
    assert (0, 1) in weighted_encoder.target_encoder.pairs
    for held_out in (False, True):
        assert_arrays_equal(
            weighted_encoder.build_inputs(encode_rows(weighted_encoder, rows) | {"weight": 0}, held_out),
            duplicated_encoder.build_inputs(encode_rows(duplicated_encoder, rows) | {"weight": 0}, held_out),
        )


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-9, 0.1])
def test_small_weight_counts_as_one_row(scale):
    rows = make_aggregated_frame(500).filter(pl.col("n") > 0).with_columns(pl.col("n") * scale)
    assert_arrays_equal(
        make_batch(fit_encoder_with_statistics(rows, weight="n"), rows),
        make_batch(fit_encoder_with_statistics(rows, ignore="n"), rows),
    )


def test_counts_beyond_32_bits_are_exact():
    rows = make_frame(x=[f"a{n % 60}" for n in range(240)], n=[2**30 + 128 * n for n in range(240)])
    encoder = fit_encoder_with_statistics(rows, weight="n")
    assert encoder.target_encoder.counts.sum() == rows["n"].sum()
    assert Encoder.from_files(encoder.to_files()).digest == encoder.digest


def test_class_weights_do_not_bias_oov_embedding():
    rows = make_aggregated_frame(2000).with_columns(n=20 - 19 * pl.col("click"))
    encoder = fit_encoder_with_statistics(rows, weight="n")
    is_oov = make_batch(encoder, rows)["ids"][:, 2] == OOV_INDEX
    assert rows["click"].filter(is_oov).mean() == pytest.approx(rows["click"].mean(), abs=0.05)
    assert encoder.target_encoder.global_counts.sum() == rows["n"].sum()
