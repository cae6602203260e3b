import os
import subprocess
import sys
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

# Forking before any thread starts avoids importing torch twice.
TWO_RANK_SCRIPT = """
import os
from datetime import timedelta
from torch import distributed
from lit_ctr import Scorer
from lit_ctr.errors import LitCTRError

rank = 0 if os.fork() else 1
store = distributed.FileStore("store", 2)
distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=2))
scorer, batch_sizes = Scorer("onnx", threads=1), []
forward = scorer.forward
scorer.forward = lambda batch: batch_sizes.append(len(batch["ids"])) or forward(batch)
with open(f"log {rank}", "w") as log_file:
    for name in ("bad", "absent", "part*"):
        batch_sizes.clear()
        try:
            files = f"{name}.csv" if rank == 0 else "on another machine"
            scorer.predict_file(files, f"scores-{name[:3]}.parquet", ["row"], distributed=distributed)
        except LitCTRError as error:
            print(error, file=log_file)
    print(sum(batch_sizes), file=log_file)
distributed.destroy_process_group()
if rank == 0:
    assert os.wait()[1] == 0
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="requires fork")
def test_two_ranks_split_the_rows_preserve_their_order_and_recover_from_errors():
    scorer, rows = Scorer(write_export("onnx")), make_day_frame(1).head(1202).with_row_index("row")
    rows.head(1).write_csv("part-1.csv")  # Fewer rows than ranks.
    rows.slice(1).write_csv("part-2.csv")
    rows.with_columns(price=pl.when(pl.col("row") == 1000).then(pl.lit("cheap"))).write_csv("bad.csv")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-c", TWO_RANK_SCRIPT], env=environment, check=True, timeout=300)

    invalid_value_error, missing_file_error, row_count = Path("log 0").read_text().splitlines()
    assert "bad.csv, row 1001" in invalid_value_error
    assert "no such file" in missing_file_error
    assert (row_count, Path("log 1").read_text()) == ("602", "600\n")
    assert [path.name for path in Path().glob("scores*")] == ["scores-par.parquet"]
    output_frame = pl.read_parquet("scores-par.parquet")
    assert output_frame["row"].cast(int).to_list() == list(range(len(rows)))
    np.testing.assert_allclose(output_frame[OUTPUTS], scorer.predict("part*.csv"), atol=1e-6, rtol=0)
