"""Tests that each analysis either writes to an `output` URL or rejects it before training."""

from functools import partial
from pathlib import Path

import pytest

from lit_ctr import LR, CTRDataModule, backtest, compare, from_pretrained, report, synthetic_clicks, tune
from lit_ctr.errors import SettingsError


@pytest.mark.parametrize("output", ["memory://bucket/runs", Path("memory://bucket/runs")])
@pytest.mark.parametrize("analysis", [partial(tune, "LR"), partial(compare, ["LR", "FM"])])
def test_analysis_that_needs_a_local_directory_raises_before_reading_data(analysis, output):
    with pytest.raises(SettingsError, match="output is the URL 'memory://bucket/runs'"):
        analysis(CTRDataModule("missing.csv", label="click"), output=output)
    assert list(Path().iterdir()) == []


@pytest.mark.slow
def test_backtest_and_report_write_to_a_url(memory_filesystem):
    events = synthetic_clicks(900, items=20, days=range(3)).frame.select("time", "item_id", "price", "click")
    datamodule = CTRDataModule(events, label="click", time="time")
    backtest(LR(), datamodule, output="memory://bucket/runs", trainer_options={"max_epochs": 1})
    report(from_pretrained("memory://bucket/runs"), events, Path("memory://bucket/runs/report.html"))
    for name in ("backtest.csv", "backtest.html", "report.html"):
        assert memory_filesystem.size(f"/bucket/runs/{name}") > 0
    assert list(Path().iterdir()) == []
