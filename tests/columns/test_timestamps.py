from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from lit_ctr.columns import (
    ColumnEncoder,
    EncoderSettings,
    FeatureSpec,
    InvalidValueError,
    compute_sortable_times,
    find_sorted_time_column,
    infer_timestamp_parser,
)
from lit_ctr.columns.time_formats import EPOCH, ISO, parse_timestamps
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.sources import open_source
from tests.columns.helpers import ChunkedSource, assert_arrays_equal, encode_rows, fit_encoder, make_frame

TIMESTAMPS = [datetime(2024, 3, 10, tzinfo=UTC) + timedelta(hours=6 * step) for step in range(20)]
SECONDS = [timestamp.timestamp() for timestamp in TIMESTAMPS]
PATTERNS = [
    "%Y-%m-%dT%H:%M:%SZ",
    "%d/%m/%Y %H:%M",
    "%m/%d/%y %I:%M %p",
    "%d.%m.%Y %H:%M",
    "%y%m%d%H",
    "%d-%b-%y %H:%M",
    "%d-%b-%Y %H:%M",
    "%Y%m%d%H%M%S000",
    "%Y%m%d%H%M%S%f",
    "%Y%m%dT%H%M%SZ",
    "%y%m%d%H%M%S",
    "%m %d, %Y %H:%M",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%a %b %d %H:%M:%S +0000 %Y",
    "%d/%b/%Y:%H:%M:%S +0000",
    "%Y年%m月%d日 %H:%M",
]
FORMATTED_COLUMNS = [
    TIMESTAMPS,
    [int(seconds) for seconds in SECONDS],
    [str(int(seconds * 1000)) for seconds in SECONDS],
    *([timestamp.strftime(pattern) for timestamp in TIMESTAMPS] for pattern in PATTERNS),
]


@pytest.mark.slow
@pytest.mark.parametrize("ignored", [[], ["t"]])
@pytest.mark.parametrize("values", [*FORMATTED_COLUMNS, [seconds / 86_400 + 25_569 for seconds in SECONDS]])
def test_every_format_parses_to_seconds(values, ignored):
    frame = make_frame(x=["a"] * 21, t=[*values, None])
    np.testing.assert_array_equal(
        encode_rows(fit_encoder(frame, time="t", ignore=ignored), frame)["time"], [*SECONDS, np.nan]
    )
    assert compute_sortable_times(ChunkedSource(frame, 3), "t").argsort().tolist() == [20, *range(20)]


@pytest.mark.parametrize(
    "ascending",
    [
        [None, 0, *(int(seconds) * 1000 ** (index % 3) for index, seconds in enumerate(SECONDS))],
        [1_750_000_000_000_000_000 + offset for offset in range(20)],
        [10**power for power in range(19)],
    ],
    ids=["mixed units", "nanoseconds", "ordinals"],
)
def test_numeric_times_sort_chronologically_without_ties(ascending):
    times = compute_sortable_times(ChunkedSource(make_frame(t=ascending), 3), "t").tolist()
    assert times == sorted(set(times))


def test_time_column_is_optional_in_scoring():
    spec = FeatureSpec.from_files(
        fit_encoder(make_frame(x=["a"] * 20, t=TIMESTAMPS), time="t").feature_spec.to_files()
    )
    rows = ColumnEncoder(spec).encode(next(open_source([{"x": "a"}]).chunks()), labeled=False)
    assert np.isnan(rows["time"]).all()
    assert rows["codes"].tolist() == [[2, 1, 1]]


def test_ordinals_have_no_timestamp_parser():
    assert infer_timestamp_parser(open_source(make_frame(t=range(20))), "t") is None
    assert infer_timestamp_parser(open_source(make_frame(t=SECONDS)), "t") == ("t", "Unix time")


def test_outlier_timestamps_do_not_prevent_format_inference():
    frame = make_frame(x=["a"] * 302, t=[0, 9_999_999_999, *range(1_700_000_000, 1_700_030_000, 100)])
    assert encode_rows(fit_encoder(frame, time="t"), frame)["time"].tolist() == frame["t"].to_list()


def test_ambiguous_day_month_order_raises():
    with pytest.raises(DataError, match=r"no day above 12.*time_format"):
        compute_sortable_times(open_source(make_frame(t=["01/02/2024", "02/01/2024"])), "t")


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("values", FORMATTED_COLUMNS)
def test_sorted_time_column_is_detected(values, step):
    column, times = find_sorted_time_column(
        ChunkedSource(make_frame(x=range(20), t=values[::step]), 6), EncoderSettings()
    )
    assert column == "t"
    assert times.argsort().tolist() == list(range(20))[::step]


@pytest.mark.parametrize(
    "columns",
    [
        {"t": TIMESTAMPS[12:] + TIMESTAMPS[:12]},
        {"t": TIMESTAMPS, "published": TIMESTAMPS},
        {"t": TIMESTAMPS[:1] * 20},
        {"t": range(45_000, 45_020)},
        {"t": range(1_700_000_000, 1_700_000_020)},
        {"t": [[1, 2]] * 20},
    ],
)
def test_unsorted_or_ambiguous_time_column_is_not_detected(columns):
    assert find_sorted_time_column(ChunkedSource(make_frame(**columns), 6), EncoderSettings()) is None


@pytest.mark.parametrize("row_count", [1, 200])
def test_text_and_typed_timestamps_parse_to_same_seconds(row_count):
    text = pl.Series(["2024-02-29T23:59:59.25"] * row_count)
    typed = text.str.to_datetime(time_unit="ns")
    zoned = typed.dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo")
    for values in (text, text.str.replace("T", " "), typed, zoned):
        assert set(parse_timestamps(values, ISO)) == {1_709_251_199.25}
    np.testing.assert_equal(
        parse_timestamps(typed.dt.date().extend_constant(None, 1), ISO)[-2:], [1_709_164_800, np.nan]
    )
    with pytest.raises(InvalidValueError, match="not a timestamp"):
        parse_timestamps(text.str.replace("29", "30"), ISO)


@pytest.mark.slow
@pytest.mark.parametrize("training", [FORMATTED_COLUMNS[1], FORMATTED_COLUMNS[3]], ids=["Unix", "ISO"])
@pytest.mark.parametrize("values", [*FORMATTED_COLUMNS, [seconds / 86_400 + 25_569 for seconds in SECONDS]])
def test_scoring_accepts_any_unambiguous_time_format(training, values):
    rows = make_frame(x=["a"] * 20, t=training)
    encoder = fit_encoder(rows, time="t")
    assert_arrays_equal(encode_rows(encoder, make_frame(x=["a"] * 20, t=values)), encode_rows(encoder, rows))


def test_compact_date_among_unix_times_parses_as_date():
    values = pl.Series([20240315, 1_710_460_800, 20240315000000, 45_371, 0, None])
    np.testing.assert_equal(parse_timestamps(values, EPOCH), [*[1_710_460_800] * 3, 45_371, 0, np.nan])


def test_ambiguous_or_swapped_day_month_raises_in_scoring():
    with pytest.raises(InvalidValueError, match="no day above 12"):
        parse_timestamps(pl.Series(["01/02/2024", "02/01/2024"]), ISO)
    with pytest.raises(InvalidValueError, match="'03/15/2024' is not a timestamp"):
        parse_timestamps(pl.Series(["03/11/2024", "03/15/2024"]), "day/month/year")


@pytest.mark.slow
@pytest.mark.parametrize("training_format", [EPOCH, ISO, "yyyymmdd"])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (20240314001911123, 1_710_375_551.123),
        ("20240314001911123", 1_710_375_551.123),
        ("20240314001911.123", 1_710_375_551.123),
        (20240314001911500.0, 1_710_375_551.5),
        (202403140019, 1_710_375_540),
        ("03 14, 2024", 1_710_374_400),
        ("03 4, 2024", 1_709_510_400),
        ("3/14/2024, 4:00:00\N{NARROW NO-BREAK SPACE}PM", 1_710_432_000),
        ("March 14th, 2024", 1_710_374_400),
    ],
)
def test_scoring_parses_compact_and_text_timestamps(training_format, value, expected):
    assert parse_timestamps(pl.Series([value]), training_format).item() == pytest.approx(expected, abs=1e-5)


def test_compact_timestamps_of_mixed_precision_sort_by_time():
    frame = make_frame(t=[20240314001911123, 20240315, 202403151200, 20240316])
    assert compute_sortable_times(ChunkedSource(frame, 2), "t").argsort().tolist() == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "per_hour"), [("ms", 3_600_000), ("s", 3600), ("h", 1), ("d", 1 / 24)])
def test_time_unit_is_saved_and_used_in_scoring(unit, per_hour):
    frame = make_frame(x=["a"] * 48, t=[hour * per_hour for hour in range(48)])
    spec = FeatureSpec.from_files(fit_encoder(frame, time="t", time_unit=unit).feature_spec.to_files())
    rows = ColumnEncoder(spec).encode(next(open_source(frame).chunks()), labeled=False)
    np.testing.assert_allclose(rows["time"], np.arange(48) * 3600)


@pytest.mark.slow
@pytest.mark.parametrize("ignored", [[], ["t"]])
def test_elapsed_milliseconds_in_unix_range_require_time_unit(ignored):
    elapsed = np.random.default_rng(0).integers(1_100_000_000, 1_300_000_000, 1000)
    frame = make_frame(x=["a"] * 1000, t=elapsed)
    with pytest.raises(DataError, match=r"column 't'.*time_unit='ms'"):
        fit_encoder(frame, time="t", ignore=ignored)
    encoder = fit_encoder(frame, time="t", time_unit="ms", ignore=ignored)
    np.testing.assert_array_equal(encode_rows(encoder, frame)["time"], elapsed / 1000)


def test_unix_seconds_with_daily_cycle_do_not_require_time_unit():
    rng = np.random.default_rng(0)
    seconds = rng.integers(12_000, 15_000, 1000) * 86_400 + rng.integers(6 * 3600, 24 * 3600, 1000)
    assert infer_timestamp_parser(open_source(make_frame(t=seconds)), "t") == ("t", EPOCH)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern", ["%d/%m/%Y %H:%M", "%m/%d/%Y %H", "%H:%M:%S.%f %Y|%j", "%d%m%Y%H%M%S%f%z"]
)
def test_time_format_is_used_in_splitting_and_scoring(pattern):
    timestamps = [datetime(2024, month, day, 7, tzinfo=UTC) for month in (1, 2, 3) for day in (1, 2, 3)]
    text = [timestamp.strftime(pattern) for timestamp in timestamps]
    frame = make_frame(x=["a"] * 9, t=text, signup=text)
    encoder = fit_encoder(frame, time="t", time_format=pattern)
    assert encode_rows(encoder, frame)["time"].tolist() == [timestamp.timestamp() for timestamp in timestamps]
    assert encoder.feature_spec.get_feature("signup (weekday)").format == pattern
    assert compute_sortable_times(open_source(frame), "t", pattern).argsort().tolist() == list(range(9))
    assert (
        find_sorted_time_column(open_source(frame.drop("signup")), EncoderSettings(time_format=pattern))[0]
        == "t"
    )
    with pytest.raises(DataError, match="is not a timestamp in the format"):
        encode_rows(encoder, frame.with_columns(t=pl.lit("13/31/2024 10:00")))


@pytest.mark.parametrize(
    "settings",
    [{"time_unit": "weeks"}, {"time_format": "%H:%M"}, {"time_format": "iso"}, {"time_unit": "ms"}],
)
def test_invalid_time_options_raise(settings):
    with pytest.raises(SettingsError, match=next(iter(settings))):
        fit_encoder(make_frame(x=["a", "b"]), **settings)
