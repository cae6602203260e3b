"""Tests how the leaderboard configures and stops one entry, without a fit."""

from dataclasses import replace
from pathlib import Path

import pytest
from lightning.pytorch.utilities.exceptions import SIGTERMException

from benchmarks.leaderboard import fitting
from benchmarks.leaderboard.entries import Entry
from lit_ctr.errors import TrainingError

ENTRY = Entry("task", "common", "LR", {"model": {}, "data": {}, "trainer": {"max_time": "00:01:00:00"}})
SETTINGS = fitting.RunSettings(Path("tasks"), Path("runs"))


@pytest.fixture(autouse=True)
def omit_split_files(monkeypatch):
    monkeypatch.setattr(fitting, "find_split_files", lambda directory: {})


def test_sigterm_stops_the_command(monkeypatch):
    def raise_sigterm(args):
        raise SIGTERMException

    monkeypatch.setattr(fitting, "CTRLightningCLI", raise_sigterm)
    with pytest.raises(TrainingError, match="SIGTERM"):
        fitting.run_and_store_entry(ENTRY, SETTINGS, Path("results.csv"))


@pytest.mark.parametrize(("max_time", "expected"), [(None, "00:01:00:00"), ("00:00:05:00", "00:00:05:00")])
def test_recipe_max_time_is_the_default(max_time, expected):
    config = fitting.build_fit_config(ENTRY, replace(SETTINGS, max_time=max_time))
    assert config["trainer"]["max_time"] == expected
