"""Inference of feature types and number formats from column values."""

import json

import numpy as np
import polars as pl
import pytest

from lit_ctr.columns import EncoderSettings, compute_time_sort_keys
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.sources import open_source
from tests.columns.helpers import (
    ChunkedSource,
    assert_arrays_equal,
    encode_rows,
    fit_encoder,
    get_kinds,
    make_batch,
    make_frame,
)

ROW_COUNT = 20_000
ID, NUMBER, BOTH = ["categorical"], ["numeric"], ["categorical", "numeric"]


def sample_skewed_values(rng, values):
    """Sample `values` with log-normal probabilities."""
    weights = rng.lognormal(0, 1.2, len(values))
    return rng.choice(values, ROW_COUNT, p=weights / weights.sum())


def sample_zipf_ranks(rng, size):
    weights = 1 / np.arange(1, size + 1)
    return rng.choice(size, ROW_COUNT, p=weights / weights.sum())


DISTRIBUTIONS = {
    "consecutive ids": (lambda rng: sample_skewed_values(rng, np.arange(1000)), ID),
    "scattered ids": (lambda rng: sample_skewed_values(rng, rng.integers(0, 10**7, 1000)), ID),
    "ids with a sentinel": (lambda rng: sample_skewed_values(rng, np.r_[np.arange(1000), 999_999]), ID),
    "signed hashes": (lambda rng: rng.choice(rng.integers(-(2**63), 2**63 - 1, 500), ROW_COUNT), ID),
    "ids by rank": (lambda rng: sample_zipf_ranks(rng, 20_000), BOTH),
    "codes by rank, with a long tail": (lambda rng: rng.zipf(2, ROW_COUNT), BOTH),
    "sparse codes": (lambda rng: sample_skewed_values(rng, rng.exponential(30_000, 1000).astype(int)), BOTH),
    "sparse Zipf codes": (
        lambda rng: rng.lognormal(10, 1, 3000).astype(int)[rng.zipf(1.3, ROW_COUNT) % 3000],
        BOTH,
    ),
    "ids in braces": (lambda rng: rng.choice(["{3F25-04E0}", "{9A0C-0305}"], ROW_COUNT), ID),
    "JSON objects": (lambda rng: rng.choice(['{"a": 1, "b": 2}', '{"a": 3, "b": 4}'], ROW_COUNT), ID),
    "pairs of ids": (lambda rng: rng.integers(0, 9, (200, 2)).tolist(), ["list"]),
    "flags": (lambda rng: rng.integers(0, 2, (200, 6)).tolist(), ["vector"]),
    "short and long ids": (
        lambda rng: sample_skewed_values(
            rng, np.r_[rng.integers(10**8, 10**9, 900), rng.integers(10**17, 10**18, 100)]
        ),
        BOTH,
    ),
    "ids that look like nanoseconds": (
        lambda rng: rng.integers(10**18, 19 * 10**17, ROW_COUNT)[sample_zipf_ranks(rng, ROW_COUNT)],
        ID,
    ),
    "Hive arrays": (lambda rng: rng.choice(["a\x02b", "c", "d\x02e\x02f"], ROW_COUNT), ["list"]),
    "low-cardinality codes": (lambda rng: rng.integers(0, 12, ROW_COUNT), ID),
    "padded codes": (lambda rng: [f"{n:05}" for n in rng.lognormal(5, 1, ROW_COUNT).astype(int)], ID),
    "counts": (lambda rng: rng.lognormal(3, 1.5, ROW_COUNT).astype(int), NUMBER),
    "durations of items": (
        lambda rng: sample_skewed_values(rng, rng.lognormal(10, 1, 1000).astype(int)),
        NUMBER,
    ),
    "differences": (lambda rng: rng.normal(0, 50, ROW_COUNT).astype(int), NUMBER),
    "ages": (lambda rng: rng.normal(40, 10, ROW_COUNT).astype(int), BOTH),
    "uniform integers": (lambda rng: rng.integers(0, 500, ROW_COUNT), BOTH),
    "measurements": (lambda rng: rng.normal(size=ROW_COUNT), NUMBER),
    "unique sizes": (lambda rng: rng.lognormal(18, 1, ROW_COUNT).astype(int), NUMBER),
    "row numbers": (lambda rng: np.arange(ROW_COUNT), []),
    "request ids": (lambda rng: [rng.bytes(8).hex() for _ in range(ROW_COUNT)], []),
    "random integer ids": (lambda rng: rng.integers(0, 10**12, ROW_COUNT), []),
    "timestamps": (lambda rng: 1_700_000_000 + np.arange(ROW_COUNT) * 61, ["hour", "weekday"]),
    "days": (lambda rng: rng.integers(20220408, 20220422, ROW_COUNT), ["weekday"]),
    "city names": (
        lambda rng: rng.choice(["Portland, OR", "Salem, OR", "Salem, MA", "Paris"], ROW_COUNT),
        ID,
    ),
    "titles": (lambda rng: rng.choice(["Up", "Up Close", "Close Up 2"], ROW_COUNT), ID),
    "histories": (
        lambda rng: [" ".join(map(str, rng.integers(0, 99, 1 + n % 5))) for n in range(2000)],
        ["list"],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_feature_type_is_inferred_from_distribution(distribution):
    make_values, expected = DISTRIBUTIONS[distribution]
    assert (
        get_kinds(
            fit_encoder(make_frame(x=make_values(np.random.default_rng(0))).with_columns(other=pl.lit("a")))
        )
        == expected
    )


def test_inference_includes_last_chunk():
    integers = [str(n) for n in np.random.default_rng(0).lognormal(3, 1.5, 2000).astype(int)]
    frame = make_frame(text=[*integers, "lots"], fraction=[*integers, "0.5"], late=[None] * 2000 + ["0.5"])
    encoder = fit_encoder(ChunkedSource(frame, 500))
    assert [get_kinds(encoder, column) for column in ("text", "fraction", "late")] == [BOTH, NUMBER, NUMBER]
    assert np.isfinite(make_batch(encoder, frame)["dense"]).all()


def test_declared_types_override_inference():
    frame = make_frame(a=[0.5, 1.5], b=[1, 2], c=[1, 2], d=["x", "y"])
    encoder = fit_encoder(frame, categorical=["A", "c"], numeric=["b", "c"], ignore="d")
    assert [get_kinds(encoder, column) for column in "abcd"] == [ID, NUMBER, BOTH, []]


def test_group_is_input_but_label_weight_and_time_are_not():
    frame = make_frame(user=[1, 2, 1], w=[1, 2, 3], t=[10, 20, 30])
    encoder = fit_encoder(frame, group="user", weight="w", time="t")
    assert encoder.input_columns == ("user",)
    assert sorted(encoder.describe()["column"]) == sorted(frame.columns)


@pytest.mark.slow
def test_decimal_commas_are_distinguished_from_lists():
    frame = make_frame(
        price=[9.99, 20.05, 3.0, 20.43], tag=["20,43", "43", "20", "7,20"], kind=[4.0, 9.0, None, 4.0]
    )
    frame.write_csv("points.csv")
    frame.write_csv("commas.csv", separator=";", decimal_comma=True, float_precision=2)
    expected = encode_rows(fit_encoder("points.csv"), "points.csv")
    for training in ("points.csv", "commas.csv"):
        encoder = fit_encoder(training)
        assert [feature.kind for feature in encoder.feature_spec.features] == [
            "numeric",
            "list",
            "categorical",
        ]
        for scored in ("points.csv", "commas.csv", frame):
            assert_arrays_equal(encode_rows(encoder, scored), expected)


def test_ambiguous_comma_raises_unless_declared():
    frame = make_frame(x=["1,2", "2", "3,1", "1"])
    frame.write_csv("log.csv", separator=";")
    with pytest.raises(DataError, match=r"log\.csv, column 'x': '1,2' .*`numeric` or `lists`"):
        fit_encoder("log.csv")
    assert get_kinds(fit_encoder("log.csv", numeric="x")) == NUMBER
    assert get_kinds(fit_encoder("log.csv", lists="x")) == ["list"]


@pytest.mark.parametrize(
    ("frame", "settings", "message"),
    [
        (make_frame(x=[1]), {"ignore": "y"}, "no column 'y', named in `ignore`"),
        (make_frame(x=[1]), {"ignore": "x"}, "no feature columns"),
        (make_frame(x=[1]).clear(), {}, "no rows"),
        (make_frame(x=["1", "many"]), {"numeric": "x"}, "column 'x': 'many' is not a number"),
        (make_frame(x=[[{"a": 1}]]), {}, "column 'x'.*not a scalar"),
        (make_frame(x=range(10_001)), {"scenario": "x"}, "limit of 10,000 scenarios"),
    ],
)
def test_invalid_dataset_raises(frame, settings, message):
    with pytest.raises(DataError, match=message):
        encode_rows(fit_encoder(frame, **settings), frame)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"numeric": "x", "ignore": "x"},
        {"categorical": "click"},
        {"weight": "click"},
        {"scenario": "x", "lists": "x"},
        {"shared": {"seen": "x"}, "numeric": "x"},
        {"hashed": {"x": 0}},
        {"min_count": 0},
        {"numeric_encoding": "log"},
    ],
)
def test_conflicting_settings_raise(settings):
    with pytest.raises(SettingsError):
        EncoderSettings(**settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    "formatted",
    [
        ["2,680.06", "354.64", "1,000,000"],
        ["$2,680.06", "$354.64", "$1,000,000"],
        ["2.680,06", "354,64", "1.000.000,00"],
        ["2680,06 €", "354,64 €", "1000000 €"],
        ["2 680,06", "354,64", "1 000 000"],
        ["2\u202f680,06\u00a0€", "354,64\u00a0€", "1\u202f000\u202f000\u00a0€"],
        ["2'680.06", "354.64", "1'000'000"],
        ["2680.06%", "354.64%", "1000000%"],
    ],
)
def test_numbers_with_units_and_thousands_separators_are_parsed(formatted):
    baseline = make_frame(x=[2680.06, 354.64, 1e6])
    encoder = fit_encoder(make_frame(x=formatted))
    assert_arrays_equal(
        encode_rows(encoder, make_frame(x=formatted)), encode_rows(fit_encoder(baseline), baseline)
    )
    assert_arrays_equal(encode_rows(encoder, baseline), encode_rows(fit_encoder(baseline), baseline))


def test_text_placeholder_among_numbers_yields_numeric_and_categorical_features():
    assert (
        get_kinds(fit_encoder(make_frame(x=[*(str(n / 7) for n in range(200)), *["unknown"] * 100]))) == BOTH
    )


def test_negative_currency_value_keeps_sign():
    formatted, baseline = make_frame(x=["-$5.00", "$-3.50", "$4"]), make_frame(x=[-5.0, -3.5, 4.0])
    assert_arrays_equal(
        encode_rows(fit_encoder(formatted), formatted), encode_rows(fit_encoder(baseline), baseline)
    )


def test_space_is_thousands_separator_only_if_not_id_list():
    assert get_kinds(fit_encoder(make_frame(x=[f"{n * n:,}".replace(",", " ") for n in range(2000)]))) == [
        "numeric"
    ]
    assert get_kinds(fit_encoder(make_frame(x=[f"{100 + n % 9} {100 + n % 7}" for n in range(200)]))) == [
        "list"
    ]
    assert get_kinds(fit_encoder(make_frame(x=[f"{n % 19} {n % 7}" for n in range(200)]))) == ["list"]


@pytest.mark.slow
@pytest.mark.parametrize("placeholder", ["0000-00-00", "0000-00-00 00:00:00", "00.00.0000"])
def test_zero_date_is_missing_value(placeholder):
    times = [f"2024-03-{1 + n % 28:02} {n % 24:02}:{n % 59:02}:00" for n in range(300)]
    formatted, baseline = make_frame(x=[*times, placeholder]), make_frame(x=[*times, None])
    assert get_kinds(fit_encoder(formatted)) == ["hour", "weekday"]
    assert_arrays_equal(
        encode_rows(fit_encoder(formatted), formatted), encode_rows(fit_encoder(baseline), baseline)
    )


PRICES = [f"{cents // 100}.{cents % 100:02}" for cents in range(1, 10_000, 37)]


def test_unsigned_exponent_among_decimals_is_numeric():
    assert get_kinds(fit_encoder(make_frame(x=[*PRICES, "1e5"]))) == NUMBER
    assert get_kinds(fit_encoder(make_frame(x=[*map(str, range(100, 1000, 7)), "12e45"] * 2))) == ID


@pytest.mark.slow
@pytest.mark.parametrize(("word", "expected"), [("unknown", BOTH), ("#DIV/0!", NUMBER)])
@pytest.mark.parametrize("format_value", [lambda price: price.replace(".", ","), "${}".format])
def test_text_placeholder_does_not_change_number_format(format_value, word, expected):
    baseline, other = make_frame(x=[*PRICES, word]), make_frame(x=[*map(format_value, PRICES), word])
    assert get_kinds(fit_encoder(other)) == expected
    np.testing.assert_array_equal(
        encode_rows(fit_encoder(other), other)["values"],
        encode_rows(fit_encoder(baseline), baseline)["values"],
    )


@pytest.mark.parametrize(
    "format_value", [lambda n: f"{n:,}".replace(",", "."), lambda n: str(n).replace("7", "７")]
)
def test_period_thousands_separators_and_full_width_digits_parse_as_integers(format_value):
    impressions = [int(1.1**power) for power in range(20, 120)] * 2
    baseline, other = make_frame(x=impressions), make_frame(x=[*map(format_value, impressions)])
    np.testing.assert_array_equal(
        encode_rows(fit_encoder(other), other)["values"],
        encode_rows(fit_encoder(baseline), baseline)["values"],
    )


def test_three_decimals_are_not_thousands_groups():
    encoder = fit_encoder(make_frame(x=["0", *(f"{1 + n / 50:.3f}" for n in range(200))]))
    assert max(encoder.feature_spec.features[-1].quantiles.knots) < 5


def test_sparse_integers_with_frequent_large_value_are_also_categorical():
    counts = np.random.default_rng(0).lognormal(1.5, 1.2, 20_000).astype(int)
    assert get_kinds(fit_encoder(make_frame(x=counts))) == NUMBER
    assert get_kinds(fit_encoder(make_frame(x=[*counts, *[113] * 400]))) == BOTH


def test_weighted_list_encodes_items_and_weights():
    encoder = fit_encoder(make_frame(x=["sport:0.8|news:0.1", "news:0.5", "cats:1|sport:0.25", None]))
    assert get_kinds(encoder) == ["list", "weights"]
    reloaded = Encoder.from_files(encoder.to_files())
    rows = encode_rows(reloaded, make_frame(x=["sport:0.3|cats:0.2|dogs:0.1", "sport:0.9|cats|dogs:2", None]))
    assert rows["codes"][0].tolist() == rows["codes"][1].tolist()
    np.testing.assert_allclose(np.sinh(rows["values"]), [[0.2, 0, 0.3], [1, 0, 0.9], [0, 0, 0]], rtol=1e-5)
    assert get_kinds(fit_encoder(make_frame(x=["10:30|11:00", "11:00", "09:15|10:30|11:00"]))) == ["list"]


def test_twelve_hour_times_match_24_hour_times():
    baseline = make_frame(x=[f"2024-03-{hour + 1:02} {hour:02}:05" for hour in range(24)])
    twelve_hour = make_frame(
        x=[f"3/{h + 1}/2024 {h % 12 or 12}:05 {'PM' if h >= 12 else 'AM'}" for h in range(24)]
    )
    assert_arrays_equal(
        encode_rows(fit_encoder(twelve_hour), twelve_hour), encode_rows(fit_encoder(baseline), baseline)
    )


def test_ambiguous_dates_raise_unless_categorical():
    week = make_frame(x=[f"0{day}/03/2024" for day in range(1, 8)])
    with pytest.raises(
        DataError, match=r"column 'x': '07/03/2024' may be day/month/year or .* `categorical`"
    ):
        fit_encoder(week)
    assert get_kinds(fit_encoder(week, categorical="x")) == ID


@pytest.mark.parametrize("template", ["{}.03.2024", "{} Mar 2024", "Mar {}, 2024"])
def test_unambiguous_dates_are_encoded_and_sorted_like_iso_dates(template):
    days = [12, 9, 30]
    baseline, other = (
        make_frame(x=[f"2024-03-{day:02}" for day in days]),
        make_frame(x=[*map(template.format, days)]),
    )
    assert_arrays_equal(
        encode_rows(fit_encoder(baseline), other), encode_rows(fit_encoder(baseline), baseline)
    )
    assert compute_time_sort_keys(next(open_source(other).chunks()), "x").argsort().tolist() == [1, 0, 2]


@pytest.mark.slow
@pytest.mark.parametrize("format_list", [json.dumps, repr, lambda items: str(np.array(items))])
def test_quoted_lists_match_native_lists(format_list):
    lists = [["Portland, OR", "Zürich"], ["a|b", "L'Aquila", "New York"], [], ["Zürich"]]
    native, text = make_frame(x=lists), make_frame(x=[*map(format_list, lists)])
    assert_arrays_equal(encode_rows(fit_encoder(text), text), encode_rows(fit_encoder(native), native))
    assert_arrays_equal(encode_rows(fit_encoder(native), text), encode_rows(fit_encoder(native), native))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formatted", "native"),
    [
        (["{a,b}", "{}", '{"Portland, OR",b}', None], [["a", "b"], [], ["Portland, OR", "b"], None]),
        (["{0.5,2}", "{1,0.25}"], [[0.5, 2.0], [1.0, 0.25]]),
        (["[0.5,0.0,1.0]", "(3,[0,2],[1.0E-2,2.0])", "(3,[],[])"], [[0.5, 0, 1], [0.01, 0, 2], [0.0, 0, 0]]),
        (["(3,[0],[1.0])", "(3,[2],[4.0])"], [[1.0, 0, 0], [0.0, 0, 4]]),
    ],
)
def test_postgres_and_spark_arrays_match_native_lists(formatted, native):
    text, typed = make_frame(x=formatted), make_frame(x=native)
    assert_arrays_equal(encode_rows(fit_encoder(text), text), encode_rows(fit_encoder(typed), typed))
    assert_arrays_equal(encode_rows(fit_encoder(typed), text[:1]), encode_rows(fit_encoder(typed), typed[:1]))


def test_malformed_sparse_vector_raises_with_row_number():
    encoder = fit_encoder(make_frame(x=["(3,[0],[1.0])", "(3,[2],[1.0])"]))
    assert get_kinds(encoder) == ["vector"]
    with pytest.raises(DataError, match=r"row 2, column 'x'.*sparse vector"):
        encode_rows(encoder, make_frame(x=["(3,[0],[1.0])", "(3,[7],[1.0])"]))


def encode_dense(encoder, values):
    return encode_rows(encoder, make_frame(x=values))["values"].ravel().tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formatted", "baseline"),
    [
        (["2.367,97", "5.072", "12,5"], [2367.97, 5072, 12.5]),
        (["367,97", "5.072", "1.000.000"], [367.97, 5072, 1e6]),
        (["5", "999", "1,072", "72"], [5, 999, 1072, 72]),
        (["5", "0.5", "101,202"], [5, 0.5, 101_202]),
    ],
)
@pytest.mark.parametrize("separator", [",", ";"])
def test_thousands_separator_is_inferred_from_entire_column(formatted, baseline, separator):
    make_frame(x=formatted).write_csv("log.csv", separator=separator)
    encoder, expected = (
        fit_encoder("log.csv"),
        fit_encoder(make_frame(x=[*map(float, baseline)]), numeric="x"),
    )
    assert encoder.feature_spec.features[0].quantiles == expected.feature_spec.features[0].quantiles
    assert [encode_dense(encoder, [value]) for value in formatted] == [
        encode_dense(expected, [value]) for value in baseline
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("training", "expected"),
    [([0.5, 20.25, 3000.0], 1234), ([0.125, 1.0, 2.875], 1.234), (["0,5", "3000,25"], 1.234)],
)
def test_comma_parses_identically_in_every_source(training, expected):
    encoder, rows = fit_encoder(make_frame(x=training)), make_frame(x=["1,234"])
    rows.write_csv("commas.csv")
    rows.write_csv("semicolons.csv", separator=";")
    for source in ("commas.csv", "semicolons.csv", rows.to_dicts()):
        assert_arrays_equal(encode_rows(encoder, source), encode_rows(encoder, make_frame(x=[expected])))


def test_three_digit_id_lists_are_not_grouped_numbers():
    assert get_kinds(fit_encoder(make_frame(x=["101,202", "202", "303,101", "101"]))) == ["list"]


@pytest.mark.parametrize(
    "extra_values", [["1.2"], ["1.2.3"], [f"{n // 9}.{n % 9 + 1}" for n in range(20, 90)]]
)
def test_version_strings_keep_trailing_zeros(extra_values):
    encoder = fit_encoder(make_frame(x=["1.1", "1.10", "2.0", *extra_values]))
    codes = encode_rows(encoder, make_frame(x=["1.1", "1.10", "2.0", "2"]))["codes"][:, 0].tolist()
    assert len(set(codes)) == 3
    assert codes[2] == codes[3] > 1
    assert encode_rows(encoder, make_frame(x=[1.1]))["codes"][0, 0] == codes[0]


@pytest.mark.parametrize("training", [["9.90", "4.25"], [9.9, 4.25]])
def test_fixed_precision_does_not_change_categorical_number(training):
    encoder = fit_encoder(make_frame(x=training), categorical="x")
    assert_arrays_equal(
        encode_rows(encoder, make_frame(x=["9.90", "4.250"])), encode_rows(encoder, make_frame(x=[9.9, 4.25]))
    )
    assert encode_rows(encoder, make_frame(x=[9.9]))["codes"].min() > 1


@pytest.mark.parametrize(
    "values", [["1.2.3", "4.5.6"], ["2024-13-01", "2024-01-01"], ["1/2/3", "13/4/5 1234"]]
)
def test_invalid_dates_are_categorical(values):
    assert get_kinds(fit_encoder(make_frame(x=values))) == ID


@pytest.mark.parametrize("malformed", ["about 6.08", "6.08 kg"])
def test_malformed_number_raises_in_training_and_scoring(malformed):
    rows = make_frame(x=[*PRICES, malformed])
    for training in rows, make_frame(x=PRICES):
        with pytest.raises(DataError, match=f"row {len(rows)}, column 'x': '{malformed}' is not a number"):
            encode_rows(fit_encoder(training), rows)
    assert encode_rows(fit_encoder(rows, numeric="x", categorical="x"), rows)["values"][-1] == 0


def test_period_thousands_separator_is_inferred_from_decimal_commas_or_raises():
    lengths = [1007 + n * n for n in range(len(PRICES))]
    baseline = make_frame(price=PRICES, length=lengths)
    formatted = baseline.with_columns(
        price=pl.col("price").str.replace(".", ",", literal=True),
        length=pl.Series([f"{length:,}".replace(",", ".") for length in lengths]),
    )
    expected = fit_encoder(baseline, numeric="length")
    assert_arrays_equal(encode_rows(fit_encoder(formatted), formatted), encode_rows(expected, baseline))
    with pytest.raises(
        DataError, match=r"row 1, column 'length': '1\.007' may use a point as the thousands separator"
    ):
        encode_rows(expected, formatted)


def test_hive_map_is_weighted_list():
    baseline, hive = make_frame(x=["a:0.5|b:1", "b:0.25"]), make_frame(x=["a\x030.5\x02b\x031", "b\x030.25"])
    assert_arrays_equal(encode_rows(fit_encoder(hive), hive), encode_rows(fit_encoder(baseline), baseline))
