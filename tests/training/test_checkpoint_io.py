import pickle
import resource
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_ctr import LR, CTRModel
from lit_ctr.distributed.sharding import ShardSpec
from lit_ctr.errors import SettingsError, TrainingError
from lit_ctr.training.checkpoint_io import AtomicCheckpointIO
from tests.helpers import train_model


def test_save_replaces_previous_checkpoint_and_leaves_no_temporary_file():
    checkpoint_io = AtomicCheckpointIO()
    for step in (1, 2):
        checkpoint_io.save_checkpoint({"step": step}, "runs/last.ckpt")
    assert checkpoint_io.load_checkpoint("runs/last.ckpt") == {"step": 2}
    assert [path.name for path in Path("runs").iterdir()] == ["last.ckpt"]
    assert Path("runs/last.ckpt").stat().st_mode & 0o077 == 0


def test_write_exceeding_file_size_limit_preserves_previous_checkpoint():
    checkpoint_io = AtomicCheckpointIO()
    checkpoint_io.save_checkpoint({"step": 1}, "last.ckpt")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(TrainingError, match=r"last\.ckpt.*File too large"):
            checkpoint_io.save_checkpoint({"weights": torch.zeros(100_000)}, "last.ckpt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoint_io.load_checkpoint("last.ckpt") == {"step": 1}
    assert [path.name for path in Path().iterdir()] == ["last.ckpt"]


def test_directory_creation_failure_raises():
    Path("runs").write_text("a file")
    with pytest.raises(TrainingError, match=r"runs/last\.ckpt"):
        AtomicCheckpointIO().save_checkpoint({}, "runs/last.ckpt")


def test_loading_pickled_object_raises():
    torch.save({"object": Fraction(1, 3)}, "pickled.ckpt")
    with pytest.raises(pickle.UnpicklingError):
        AtomicCheckpointIO().load_checkpoint("pickled.ckpt")


@pytest.mark.parametrize("url", ["memory://bucket/last.ckpt", Path("memory://bucket/last.ckpt")])
def test_checkpoint_is_saved_loaded_and_removed_at_a_url(memory_filesystem, url):
    checkpoint_io = AtomicCheckpointIO()
    checkpoint_io.save_checkpoint({"step": 1}, url)
    assert memory_filesystem.find("/") == ["/bucket/last.ckpt"]
    assert checkpoint_io.load_checkpoint(url) == {"step": 1}
    checkpoint_io.remove_checkpoint(url)
    assert memory_filesystem.find("/") == list(Path().iterdir()) == []


def test_model_checkpoint_writes_to_a_url(memory_filesystem):
    callback = ModelCheckpoint("memory://bucket/checkpoints", "model")
    train_model(LR(), callbacks=[callback], enable_checkpointing=True)
    assert type(CTRModel.load_from_checkpoint(Path("memory://bucket/checkpoints/model.ckpt"))) is LR
    assert list(Path().iterdir()) == []


def test_url_converted_to_local_path_raises_before_training():
    model, callback = LR(), ModelCheckpoint(Path("memory://bucket/checkpoints"))
    with pytest.raises(SettingsError, match="URL scheme 'memory:'"):
        train_model(model, callbacks=[callback], enable_checkpointing=True)
    assert model.global_step == 0
    assert list(Path().iterdir()) == []


def test_sharded_checkpoint_directory_must_be_local():
    with pytest.raises(SettingsError, match=r"memory://bucket.*shard_tables"):
        AtomicCheckpointIO(ShardSpec(rank=0, world_size=2)).check_directory("memory://bucket")
