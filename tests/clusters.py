"""Run the docs/clusters.md examples on Spark and Ray in local mode. `make test-clusters` runs this file."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from lit_ctr import Scorer
from tests.scoring.sample_data import OUTPUTS, make_day_frame, write_export

pytestmark = [
    pytest.mark.requires_onnxruntime,
    pytest.mark.filterwarnings("ignore::lit_ctr.scoring.DriftWarning"),
]

PAGE_TEXT = (Path(__file__).parent.parent / "docs" / "clusters.md").read_text(encoding="utf-8")
EXAMPLES = dict(re.findall(r"^## ([^\n]+)$.*?^```python\n(.*?)^```$", PAGE_TEXT, re.MULTILINE | re.DOTALL))
LOOPBACK_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "PYSPARK_PYTHON": sys.executable,
    "PYSPARK_SUBMIT_ARGS": "--master local[2] --conf spark.ui.enabled=false pyspark-shell",
    "SPARK_LOCAL_HOSTNAME": "localhost",
    "SPARK_LOCAL_IP": "127.0.0.1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Makes Ray listen on loopback, on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
}
HIGH_LOAD_ENVIRONMENT = {
    "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_niceness": "0",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300",
}
RAY_INIT_SCRIPT = """
import ray
ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=2**28)
"""


def run_script(source):
    """Run `source` with a temporary `HOME`, whose path is short enough for Ray's Unix sockets."""
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray probes cloud metadata services, even with usage statistics disabled.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = (
            os.environ | LOOPBACK_ENVIRONMENT | HIGH_LOAD_ENVIRONMENT | {"HOME": home, "RAY_TMPDIR": home}
        )
        Path("example.py").write_text(source, encoding="utf-8")
        subprocess.run([sys.executable, "example.py"], env=environment, check=True, timeout=900)


@pytest.fixture
def rows():
    """Return rows with a missing value, and write them to two files so that scoring runs in parallel."""
    rows = (
        make_day_frame(1).with_row_index("row").cast({"row": pl.Int64}).with_columns(pl.col("price").shift())
    )
    write_export("runs/onnx")
    Path("new.parquet").mkdir()
    for index, partition in enumerate(rows.iter_slices(2000)):
        partition.write_parquet(f"new.parquet/{index}.parquet")
    return rows


def assert_output_matches_predict(rows):
    output_frame = pl.read_parquet("scores/*.parquet").sort("row")
    assert output_frame.select(rows.columns).equals(rows)
    np.testing.assert_allclose(output_frame[OUTPUTS], Scorer("runs/onnx").predict(rows), atol=1e-6, rtol=0)


def test_spark_example_matches_predict(rows):
    run_script(EXAMPLES["Spark"])
    assert_output_matches_predict(rows)


def test_ray_examples_match_predict_and_train_a_model(rows):
    from lit_ctr import from_pretrained
    from lit_ctr.data.synthetic import synthetic_clicks

    # A CPU-only host cannot detect this, but on a GPU node "auto" conflicts with `use_gpu=False`.
    assert 'accelerator="cpu"' in EXAMPLES["Ray Train"]
    synthetic_clicks(4000).frame.write_csv("train.csv")
    run_script(RAY_INIT_SCRIPT + EXAMPLES["Ray Data"] + EXAMPLES["Ray Train"])
    assert_output_matches_predict(rows)
    model, test_rows = from_pretrained("runs/ray"), synthetic_clicks(4000, seed=1).frame
    assert model.record["training"]["processes"] == 2
    assert np.corrcoef(model.predict(test_rows), test_rows["click"])[0, 1] > 0.15
