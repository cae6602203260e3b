import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from lit_ctr import DNN, CTRDataModule, CTRModel, RetrievalDataModule, from_pretrained
from lit_ctr.data.synthetic import synthetic_clicks
from lit_ctr.distributed.sharding import ShardSpec
from lit_ctr.errors import ModelFolderError, SettingsError
from lit_ctr.training.checkpoint_io import AtomicCheckpointIO
from tests.helpers import make_click_frame, make_trainer, train_model
from tests.training import distributed_jobs
from tests.training.distributed_jobs import COMPARED_JOBS, TrainingJobs

pytestmark = pytest.mark.slow

ELEVEN_LABELS = [0, 1, 1, 0, 0, 1, 0, 1, 0, 0, 1]


def write_datasets(directory):
    for name, row_count, seed in (("train", 1901, 0), ("new", 301, 1)):
        frame = synthetic_clicks(row_count, seed, users=2000).frame
        frame.with_columns(w=1 + pl.int_range(row_count) % 3).write_csv(directory / f"{name}.csv")
    feed = synthetic_clicks(1501, days=range(2), feed=True).frame
    feed.with_columns(like=pl.when(pl.int_range(1501) % 4 > 0).then("like")).write_csv(directory / "feed.csv")
    # `price` makes the rows distinct. Rounding errors would order duplicates, and so change the AUC.
    eleven_rows = synthetic_clicks(11).frame.select("device", "slot", "category", "price")
    scenario = pl.Series(["feed"] * 10 + ["video"])
    eleven_rows.with_columns(scenario=scenario, click=pl.Series(ELEVEN_LABELS)).write_csv(
        directory / "eleven.csv"
    )
    return directory


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_nodes(directory, commands):
    """Run each command as a node with a separate cache directory, and return the results of both ranks."""
    environment = {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    }
    nodes = [
        subprocess.Popen(
            command,
            cwd=directory,
            env={**os.environ, **environment, "LIT_CTR_CACHE": str(directory / f"cache{node}")},
            start_new_session=True,
        )
        for node, command in enumerate(commands)
    ]
    try:
        assert [node.wait(timeout=300) for node in nodes] == [0] * len(nodes)
    finally:
        for node in nodes:
            if node.returncode != 0:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(node.pid, signal.SIGTERM)
    return [torch.load(directory / f"rank{rank}.pt") for rank in (0, 1)]


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    return {
        name: write_datasets(tmp_path_factory.mktemp(name))
        for name in ("single_rank", "replicated", "sharded")
    }


@pytest.fixture(scope="module")
def single_rank_results(directories):
    with contextlib.chdir(directories["single_rank"]):
        return TrainingJobs(shard_tables=True).run_jobs(*COMPARED_JOBS)


@pytest.fixture(scope="module")
def replicated_results(directories):
    """Return the job results with replicated tables, from two ranks that Lightning launches on one node."""
    return run_nodes(directories["replicated"], [[sys.executable, "-m", distributed_jobs.__name__, "1"]])


@pytest.fixture(scope="module")
def sharded_results(directories, single_rank_results):
    """Return the job results with sharded tables, from two torchrun nodes."""
    shutil.copytree(directories["single_rank"] / "world_size_1", directories["sharded"] / "world_size_1")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    rendezvous_args = [
        "--master-addr=127.0.0.1",
        "--local-addr=127.0.0.1",
        f"--master-port={find_free_port()}",
    ]
    nodes = [
        [*torchrun, *rendezvous_args, f"--node-rank={node}", "-m", distributed_jobs.__name__, "2"]
        for node in (0, 1)
    ]
    return run_nodes(directories["sharded"], nodes)


@pytest.fixture(params=["replicated_results", "sharded_results"])
def rank_results(request):
    return request.getfixturevalue(request.param)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("job", COMPARED_JOBS)
def test_two_ranks_match_each_other_and_single_rank_with_double_batch_size(
    rank_results, single_rank_results, job
):
    torch.testing.assert_close(rank_results[0][job], rank_results[1][job], rtol=0, atol=0, equal_nan=True)
    actual, expected = dict(rank_results[0][job]), dict(single_rank_results[job])
    if job == "fit_satrans":  # The key bias has a zero gradient, so Adam amplifies its rounding errors.
        torch.testing.assert_close(actual.pop("weights"), expected.pop("weights"), rtol=1e-3, atol=1e-4)
    assert_close(actual, expected)


def test_metrics_count_each_row_once_and_scores_keep_their_order(rank_results):
    metrics, scores = rank_results[0]["fit_satrans"]["test"], rank_results[0]["fit_satrans"]["scores"]
    assert metrics["test_auc"] == pytest.approx(roc_auc_score(ELEVEN_LABELS, scores))
    assert metrics["test_logloss"] == pytest.approx(log_loss(ELEVEN_LABELS, scores), abs=1e-5)


def test_two_ranks_train_one_retriever_and_count_each_user_once(replicated_results, directories):
    first, second = (rank["fit_retriever"] for rank in replicated_results)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    model = from_pretrained(directories["replicated"] / "retriever0")
    data = RetrievalDataModule(test=distributed_jobs.RETRIEVAL_TEST_LOG)
    assert make_trainer().test(model, data, verbose=False)[0] == pytest.approx(first["test"])


def test_two_ranks_partition_prediction_rows(rank_results):
    assert [rank["count_predicted_rows"] for rank in rank_results] == [150, 151]


def test_two_ranks_resume_mid_epoch_to_the_same_weights(rank_results):
    for rank in rank_results:
        torch.testing.assert_close(rank["resume_weighted"], rank["fit_weighted"], equal_nan=True)


def test_all_ranks_skip_step_if_one_rank_overflows(rank_results):
    for first, second, third in (rank["fit_with_overflow"] for rank in rank_results):
        assert torch.equal(first, second)
        assert not torch.equal(second, third)
        assert third.isfinite().all()


def test_replicated_tables_stay_equal_after_overflow(replicated_results):
    torch.testing.assert_close(
        replicated_results[0]["fit_with_overflow"], replicated_results[1]["fit_with_overflow"], rtol=0, atol=0
    )


def test_each_node_encodes_dataset_once(replicated_results, sharded_results):
    for node_count, (first, second) in enumerate((replicated_results, sharded_results), start=1):
        source_names = ["train.csv", "feed.csv", "eleven.csv"]
        assert sorted(first["fitted_sources"] + second["fitted_sources"]) == sorted(source_names * node_count)


def test_run_resumes_with_different_world_size(
    sharded_results, single_rank_results, directories, monkeypatch
):
    assert_close(sharded_results[0]["resume_single_rank_checkpoint"], single_rank_results["fit_weighted"])
    monkeypatch.chdir(directories["sharded"])
    assert_close(
        TrainingJobs(shard_tables=True).run_job("fit_weighted", "world_size_2/step=3.ckpt"),
        single_rank_results["fit_weighted"],
    )
    assert_close(
        TrainingJobs(shard_tables=True).run_job("fit_warm_start", "warm_start_2/step=2.ckpt"),
        single_rank_results["fit_warm_start"],
    )


def test_sharded_checkpoint_loads_with_any_shard_count_and_raises_if_incomplete(sharded_results, directories):
    shutil.copytree(directories["sharded"] / "world_size_2", "world_size_2")
    path, single_rank_path = (
        "world_size_2/step=3.ckpt",
        directories["single_rank"] / "world_size_1/step=3.ckpt",
    )
    model = CTRModel.load_from_checkpoint(path)
    assert model.get_tables()["embedding.tables.4.weight"].row_count > 1024  # More than one sharding cycle.
    assert_close(model.state_dict(), CTRModel.load_from_checkpoint(single_rank_path).state_dict())
    for checkpoint_io in (AtomicCheckpointIO(ShardSpec(rank, 3)) for rank in range(3)):
        actual, expected = (
            checkpoint_io.load_checkpoint(checkpoint_path)["optimizer_states"][0]
            for checkpoint_path in (path, single_rank_path)
        )
        assert_close(actual["state"], expected["state"])
    next(Path(f"{path}.shards").glob("*/*.safetensors")).unlink()
    with pytest.raises(ModelFolderError, match="incomplete"):
        CTRModel.load_from_checkpoint(path)
    AtomicCheckpointIO().remove_checkpoint(path)
    assert not list(Path("world_size_2").glob("step=3*"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak RSS from /proc")
def test_peak_memory_is_five_table_copies_and_halves_with_two_shards(
    sharded_results, directories, monkeypatch
):
    monkeypatch.chdir(directories["single_rank"])
    table_copy_count = TrainingJobs().run_job("measure_peak_memory")
    assert table_copy_count < 5.6
    assert max(rank["measure_peak_memory"] for rank in sharded_results) < 0.6 * table_copy_count


def test_unsupported_sharded_operations_raise_without_deadlock(sharded_results, directories):
    first, second = (rank["collect_errors"] for rank in sharded_results)
    for messages in (first, second):
        assert "Cannot write train.csv" in messages.pop("directory is a file")
        assert "Cannot write the checkpoint" in messages.pop("checkpoint parent is a file")
        assert all("shard_tables" in message for message in messages.values())
    assert first.keys() - second.keys() == {"saving on one rank", "scoring on one rank"}
    assert not (directories["sharded"] / "single_rank").exists()


def test_cli_fits_resumes_and_warm_starts_with_shards(sharded_results):
    training, lr = sharded_results[0]["run_cli_commands"]
    assert (training["epochs"], training["processes"], lr) == (2, 2, 0.001)


def test_shard_tables_with_ddp_spawn_raises():
    with pytest.raises(SettingsError, match="shard_tables needs strategy='ddp'"):
        DNN(shard_tables=True).trainer = make_trainer(strategy="ddp_spawn", devices=2)


def test_ddp_spawn_returns_trained_model(monkeypatch):
    monkeypatch.setenv("MASTER_PORT", str(find_free_port()))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    rows = make_click_frame(200, seed=1)
    model = train_model(
        DNN(hidden_units=(4,)), CTRDataModule(make_click_frame(), rows), strategy="ddp_spawn", devices=2
    )
    assert log_loss(rows["click"], model.predict(rows)) == pytest.approx(
        model.record["metrics"]["val_logloss"], abs=1e-5
    )


def test_ddp_fork_raises():
    data = CTRDataModule(make_click_frame())
    data.trainer = make_trainer(strategy="ddp_fork", devices=2)
    data.trainer.state.status = "running"
    with pytest.raises(SettingsError, match="ddp_notebook"):
        data.setup("fit")
