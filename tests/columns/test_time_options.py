"""Tests of `time_unit` and `time_format` in `CTRDataModule` and in the online state."""

from datetime import UTC, datetime

import numpy as np
import pytest

from lit_ctr import CTRDataModule
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError
from lit_ctr.scoring.online_state import OnlineState
from lit_ctr.sources import open_source
from tests.columns.helpers import fit_encoder, get_kinds, make_frame

ROW_COUNT = 240
PATTERN = "%d/%m/%Y %H:%M"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "origin", "format_time"),
    [
        ({"time_unit": "ms"}, 0, lambda seconds: seconds * 1000),
        (
            {"time_format": PATTERN},
            1_709_251_200,
            lambda seconds: datetime.fromtimestamp(seconds, UTC).strftime(PATTERN),
        ),
    ],
)
def test_time_options_apply_to_the_split_and_to_observed_rows(options, origin, format_time):
    rng = np.random.default_rng(0)
    seconds = origin + 3600 * rng.permutation(ROW_COUNT)
    users = [f"u{user}" for user in rng.integers(0, 20, ROW_COUNT)]
    data = CTRDataModule(make_frame(user=users, t=[*map(format_time, seconds.tolist())]), time="t", **options)
    state = OnlineState(Encoder.from_files(data.prepare().to_files()))
    assert sorted(data.prepared.val.columns["time"]) == sorted(seconds)[-ROW_COUNT // 10 :]
    assert options.items() <= data.data_config.items()

    next_hour = origin + 3600 * ROW_COUNT
    state.observe(open_source(make_frame(user=["u1"], t=[format_time(next_hour)])))
    assert state.encoder.point_in_time_view.state.latest_timestamp == next_hour


def test_multiyear_hourly_unix_timestamps_do_not_require_time_unit():
    steps = np.arange(0, 50_000, 49)
    hourly = make_frame(x=1_400_000_400 + 3600 * steps, item=steps % 5)
    assert "hour" in get_kinds(fit_encoder(hourly, time="x"))
    rounded_milliseconds = make_frame(x=900_000_000 + 60_000 * (steps // 5), item=steps % 5)
    with pytest.raises(DataError, match="time_unit='ms'"):
        fit_encoder(rounded_milliseconds, time="x")
