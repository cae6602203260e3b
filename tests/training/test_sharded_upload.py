import os
import subprocess
import sys
from pathlib import Path

import pytest

# Forking before any thread starts avoids importing torch twice.
SLOW_UPLOAD_SCRIPT = """
import os, time
from datetime import timedelta
from pathlib import Path
from torch import distributed
from lit_ctr.errors import ModelFolderError
from lit_ctr.distributed.sharding import ShardSpec
from lit_ctr.training.sharded_saving import ShardedModel

def upload_slowly(model):
    time.sleep(6)
    return "commit"

def fail_upload(model):
    raise ModelFolderError("quota exceeded")

rank = 0 if os.fork() else 1
store = distributed.FileStore("store", 2)
distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=2))
distributed.barrier()
distributed.group.WORLD.set_timeout(timedelta(seconds=4))
model, shard = ShardedModel("LR", {}, {}, encoder=None, weights={}, tables={}), ShardSpec(rank, 2)
results = [model.stream_to_rank_zero(upload_slowly, shard)]
try:
    model.stream_to_rank_zero(fail_upload, shard)
except ModelFolderError as error:
    results.append("quota exceeded" in str(error))
Path(f"rank{rank}").write_text(str(results))
distributed.destroy_process_group()
if rank == 0:
    assert os.wait()[1] == 0
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="requires fork")
def test_upload_can_exceed_collective_timeout_and_its_error_propagates_to_all_ranks():
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-c", SLOW_UPLOAD_SCRIPT], env=environment, check=True, timeout=300)
    assert [Path(f"rank{rank}").read_text() for rank in (0, 1)] == ["['commit', True]", "[None, True]"]
