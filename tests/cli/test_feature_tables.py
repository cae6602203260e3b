"""End-to-end CLI and server tests of a headerless feature table with a composite join key."""

import re

import numpy as np
import polars as pl
import pytest
from fastapi.testclient import TestClient

from lit_ctr import Scorer, from_pretrained
from lit_ctr.server.app import create_app
from lit_ctr.server.service import ScoringService
from tests.cli.helpers import FIT_COMMAND

KEY = ["user_id", "device"]
TABLE_OPTIONS = (
    "--data.tables.user_id,device pairs.tsv "
    """--data.table_options '{"user_id,device": {"column_names": ["user_id", "device", "affinity"]}}'"""
)


@pytest.mark.slow
@pytest.mark.requires_onnxruntime
def test_composite_key_table_is_fitted_exported_served_and_updated(run_cli):
    pairs = pl.read_csv("train.csv").select(KEY).drop_nulls().unique(maintain_order=True)
    pairs = pairs.with_columns(affinity=np.random.default_rng(0).random(len(pairs)))
    pairs.write_csv("pairs.tsv", separator="\t", include_header=False)
    run_cli(f"{FIT_COMMAND} {TABLE_OPTIONS} --output saved")
    run_cli("predict --pretrained saved --input train.csv --output scores.csv")
    run_cli("export --pretrained saved --output exported")

    rows, model = pl.read_csv("train.csv"), from_pretrained("saved")
    expected = model.predict(rows.join(pairs, KEY, "left", maintain_order="left"))
    np.testing.assert_allclose(pl.read_csv("scores.csv")["probability"], expected, atol=1e-5)
    np.testing.assert_allclose(Scorer("exported").predict(rows), expected, atol=1e-5)

    row = rows.join(pairs, KEY, maintain_order="left").sort("affinity").drop("affinity").row(0, named=True)
    table_row = {name: row[name] for name in KEY} | {"affinity": 0.99}
    expected = model.predict([row | table_row])
    assert abs(expected - model.predict([row])) > 1e-5
    model.update_table(tuple(KEY), [table_row])
    np.testing.assert_array_equal(model.predict([row]), expected)
    with TestClient(create_app(ScoringService("exported")), base_url="http://localhost") as client:
        assert client.post("/tables/user_id,device", json={"rows": [table_row]}).json() == {"rows": 1}
        probabilities = client.post("/predict", json={"rows": [row]}).json()["probability"]
    np.testing.assert_allclose(probabilities, expected, atol=1e-6)
    np.testing.assert_allclose(Scorer("exported").predict([row]), expected, atol=1e-6)


@pytest.mark.slow
def test_flags_suggested_by_leakage_error_are_valid(run_cli):
    for name in "train.csv", "valid.csv":
        rows = pl.read_csv(name)
        rows.with_columns(pl.format("status {}", "click").alias("user's status")).write_csv(name)
    command = f"{FIT_COMMAND} --trainer.fast_dev_run true --data.categorical user_id"
    ignore_flags, keep_flags = re.findall("Command line: (.*)", run_cli(command, exit_code=1).stderr)
    assert '"user_id"' in keep_flags
    for flags in ignore_flags, keep_flags:
        run_cli(f"{command} {flags}")
