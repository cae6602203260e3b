from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from lit_ctr.columns import (
    ColumnEncoder,
    EncoderSettings,
    FeatureSpec,
    compute_label_scales,
    normalize_labels,
)
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.sources import open_source
from tests.columns.helpers import encode_rows, fit_encoder, make_frame

NAN = np.nan


@pytest.mark.parametrize("dtype", [pl.String, pl.Float64])
def test_multi_task_labels_may_be_missing_soft_or_continuous(dtype):
    frame = make_frame(x=["a", "b", "c"], click=[0, 1, 0.25], like=[None, 1, 0], ms=[0, 1500, None]).cast(
        dict.fromkeys(["click", "like", "ms"], dtype)
    )
    encoder = fit_encoder(frame, label=["Click", "like", "ms"], amounts="ms")
    label = encode_rows(encoder, frame)["label"]
    np.testing.assert_array_equal(label, [[0, NAN, 0], [1, 1, 1500], [0.25, 0, NAN]])
    assert encoder.input_columns == ("x",)
    assert compute_label_scales(label, encoder.settings) == (0, 0, 1500)
    np.testing.assert_array_equal(normalize_labels(label, (0, 0, 1500))[:, 2], [0, 0.5, NAN])


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        (["0", "maybe"], {"label": ["click", "y"]}),
        (["0", "2"], {"label": ["click", "y"]}),
        (["0", "0.5%"], {"label": "y"}),
        (["3", "-1"], {"label": "y", "amounts": "y"}),
        (["3", None], {"label": "y", "amounts": "y"}),
        (["3", "1.072"], {"impressions": "y"}),
        (["3", "0"], {"impressions": "y"}),
    ],
)
def test_invalid_target_raises_with_row_number(values, settings):
    frame = make_frame(x=["a", "b"], y=values)
    with pytest.raises(DataError, match="row 2, column"):
        encode_rows(fit_encoder(frame, **settings), frame)


@pytest.mark.parametrize("dtype", [pl.String, pl.Float64])
def test_missing_conditional_label_is_zero_where_any_ancestor_is_zero(dtype):
    labels = {
        "revenue": [None, None, None, None, 9, None],
        "buy": [None, None, 0, None, 1, None],
        "cart": [None, 0, 1, 1, 1, None],
        "click": [0, 1, 1, 1, 1, None],
    }
    frame = make_frame(x=list("abcdef"), **labels).cast(dict.fromkeys(labels, dtype))
    given = {"revenue": "buy", "buy": "cart", "cart": "click"}
    encoder = fit_encoder(frame, label=list(labels), amounts="revenue", given=given)
    expected = [[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 1], [NAN, NAN, 1, 1], [9, 1, 1, 1], [NAN] * 4]
    np.testing.assert_array_equal(encode_rows(encoder, frame)["label"], expected)


def test_missing_conditional_count_is_zero_in_aggregated_rows_without_clicks():
    frame = make_frame(x=list("abc"), click=[0, 4, 4], buy=[None, 1, None], impressions=[10, 8, 8])
    encoder = fit_encoder(frame, label=["click", "buy"], impressions="impressions", given={"buy": "click"})
    np.testing.assert_array_equal(encode_rows(encoder, frame)["label"], [[0, 0], [0.5, 0.125], [0.5, NAN]])


def test_aggregated_rows_become_rate_and_weight():
    frame = make_frame(
        x=["a", "b", "c"], click=["3", "0", "0"], impressions=["1,200", "1", "0"], w=[0.5, 2, 1]
    )
    encoder = fit_encoder(frame, impressions="impressions", weight="w", min_count=10)
    rows = encode_rows(encoder, frame)
    assert rows["label"][:, 0].tolist() == pytest.approx([3 / 1200, 0, 0])
    assert rows["weight"].tolist() == [600, 2, 0]
    assert encoder.input_columns == ("x",)
    assert encoder.feature_spec.vocabularies["x"].tokens.to_list() == ["a", None]


def test_positions_are_numbered_in_order_and_optional():
    encoder = fit_encoder(make_frame(x=["a"] * 4, slot=[10, 2, None, 2]), position="slot")
    spec = FeatureSpec.from_files(encoder.feature_spec.to_files())
    assert (spec.positions, spec.input_columns) == (("2", "10"), ("x",))
    assert encode_rows(encoder, make_frame(x=["a"] * 4, slot=["10", "2.0", "7", None]))[
        "position"
    ].tolist() == [
        2,
        1,
        0,
        0,
    ]
    assert ColumnEncoder(spec).encode(next(open_source(make_frame(x=["a"])).chunks()), labeled=True)[
        "position"
    ] == [0]


def test_list_value_has_single_entity_hash():
    frame = make_frame(tags=["a|b", "a|b", "a|c", None])
    spec = fit_encoder(frame, lists="tags").feature_spec.with_entity_columns({"tags"})
    first, duplicate, other, missing = ColumnEncoder(spec).encode(next(open_source(frame).chunks()), False)[
        "hashes"
    ][:, 0]
    assert first == duplicate != other != missing == 0


@pytest.mark.parametrize(
    ("settings", "outputs"),
    [
        ({}, ("probability",)),
        ({"label": ["click"]}, ("probability_click",)),
        ({"label": "ms", "amounts": "ms"}, ("expected_ms",)),
        ({"label": ["click", "ms"], "amounts": "ms"}, ("probability_click", "expected_ms")),
    ],
)
def test_output_names_follow_label_types(settings, outputs):
    assert EncoderSettings(**settings).outputs == outputs


@pytest.mark.parametrize(
    ("label", "named_labels", "shape"),
    [("click", (), (-1,)), (["click"], ("click",), (-1, 1)), (["click", "buy"], ("click", "buy"), (-1, 2))],
)
def test_only_a_list_of_labels_adds_metric_names_and_a_prediction_axis(label, named_labels, shape):
    settings = EncoderSettings(label=label)
    assert (settings.named_labels, settings.prediction_shape) == (named_labels, shape)


@pytest.mark.parametrize("delay", ["10m", "600", "600 s", 600, timedelta(minutes=10)])
def test_delay_formats_are_equivalent(delay):
    assert EncoderSettings(delay=delay) == EncoderSettings()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label": []}, "must name"),
        ({"amounts": "ms"}, "not in `label`"),
        ({"given": {"buy": "click"}}, "not in `label`"),
        ({"label": ["a", "b"], "given": {"a": "b", "b": "a"}}, "form a cycle"),
        ({"label": ["a", "b"], "given": {"a": "b"}, "amounts": "b"}, "is a continuous label"),
        ({"position": "slot", "categorical": "slot"}, "conflicting options"),
        ({"impressions": "n", "weight": "n"}, "conflicting options"),
        ({"history": {"user": "item"}, "ignore": "item"}, "not 'item'"),
        ({"delay": "soon"}, "`delay`"),
        ({"delay": -1}, "`delay`"),
        ({"time": True}, "`time`"),
    ],
)
def test_invalid_settings_raise(settings, message):
    with pytest.raises(SettingsError, match=message):
        EncoderSettings(**settings)
