"""Contract tests for each private Lightning API that `lightning_internals` wraps."""

import socket

import lightning as L
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset
from torch.utils.data import DataLoader

from lit_ctr import lightning_internals as internals
from tests.helpers import make_trainer


def make_loader(batch_count):
    return DataLoader(RandomDataset(32, batch_count))


class QueryRecorder(L.Callback):
    """Records `query(trainer)` after each training batch."""

    def __init__(self, query):
        self.query, self.results = query, []

    def on_train_batch_end(self, trainer, *args):
        self.results.append(self.query(trainer))


def record_query_results(query, *loaders, **options):
    recorder = QueryRecorder(query)
    make_trainer(callbacks=[recorder], **options).fit(
        BoringModel(), *loaders or (make_loader(4), make_loader(1))
    )
    return recorder.results


def test_get_attached_trainer_returns_trainer_or_none():
    model, trainer = BoringModel(), make_trainer()
    assert internals.get_attached_trainer(model) is None
    model.trainer = trainer
    assert internals.get_attached_trainer(model) is trainer


def test_is_running_is_true_only_during_fit():
    assert record_query_results(
        lambda trainer: internals.is_running(trainer.lightning_module), make_loader(1)
    ) == [True]
    assert not internals.is_running(BoringModel())


def test_read_checkpoint_applies_map_location():
    torch.save({"weights": torch.ones(1)}, "plain.ckpt")
    assert internals.read_checkpoint("plain.ckpt") == {"weights": 1}
    assert internals.read_checkpoint("plain.ckpt", "meta")["weights"].is_meta


class BoringSubclass(BoringModel):
    pass


class CLIWithoutCheckpointParsing(internals.SkipCheckpointParsingMixin, LightningCLI):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cli_class", "expected_class"),
    [(LightningCLI, BoringModel), (CLIWithoutCheckpointParsing, BoringSubclass)],
)
def test_cli_reads_model_class_from_checkpoint_unless_parsing_is_skipped(
    monkeypatch, cli_class, expected_class
):
    trainer = make_trainer()
    trainer.fit(BoringModel(), make_loader(1))
    trainer.save_checkpoint("model.ckpt")
    hyperparameters = {internals.CLASS_PATH: f"{BoringModel.__module__}.BoringModel"}
    torch.save(torch.load("model.ckpt") | {"hyper_parameters": hyperparameters}, "model.ckpt")
    monkeypatch.setattr("sys.argv", ["program"])
    args = ["test", "--model=BoringSubclass", "--ckpt_path=model.ckpt", "--trainer.logger=false"]
    assert type(cli_class(BoringModel, subclass_mode_model=True, args=args).model) is expected_class


def test_reopen_epoch_makes_resumed_run_complete_epoch():
    trainer = make_trainer(max_steps=1)
    trainer.fit(BoringModel(), make_loader(4))
    trainer.save_checkpoint("interrupted.ckpt")
    internals.reopen_epoch(checkpoint := torch.load("interrupted.ckpt"))
    torch.save(checkpoint, "interrupted.ckpt")
    resumed = make_trainer()
    resumed.fit(BoringModel(), make_loader(4), ckpt_path="interrupted.ckpt")
    assert resumed.global_step == 4


@pytest.mark.parametrize(
    ("strategy", "spawned", "forked"),
    [("ddp", False, False), ("ddp_spawn", True, False), ("ddp_fork", True, True)],
)
def test_is_spawned_and_uses_fork_match_strategy(strategy, spawned, forked):
    trainer = make_trainer(strategy=strategy, devices=2)
    assert (internals.is_spawned(trainer), internals.uses_fork(trainer)) == (spawned, forked)


@pytest.mark.parametrize("enabled", [False, True])
def test_nonzero_rank_writes_checkpoint_only_if_enabled(enabled, tmp_path):
    trainer = make_trainer()
    trainer.strategy.connect(BoringModel())
    trainer.strategy.__class__ = type(
        "NonzeroRankStrategy", (type(trainer.strategy),), {"is_global_zero": False}
    )
    internals.write_checkpoints_on_all_ranks(trainer, True)
    internals.write_checkpoints_on_all_ranks(trainer, enabled)
    trainer.save_checkpoint(path := tmp_path / "model.ckpt")
    assert path.exists() == enabled


def test_exclude_from_ddp_sets_parameters_to_ignore(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    layer = torch.nn.Linear(1, 1)
    internals.exclude_from_ddp(layer, ["weight"])
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        assert torch.nn.parallel.DistributedDataParallel(layer).parameters_to_ignore == {"weight"}
    finally:
        torch.distributed.destroy_process_group()


def test_completed_epoch_count_increments_each_epoch():
    assert record_query_results(internals.get_completed_epoch_count, make_loader(1), max_epochs=3) == [
        0,
        1,
        2,
    ]


def test_is_overfitting_reflects_overfit_batches():
    assert internals.is_overfitting(make_trainer(overfit_batches=1))
    assert not internals.is_overfitting(make_trainer())


def test_loader_getters_return_loaders_passed_to_fit():
    train, val = make_loader(1), make_loader(1)
    assert record_query_results(internals.get_training_loader, train, val) == [train]
    assert record_query_results(internals.get_validation_loader, train, val) == [val]
    assert record_query_results(internals.get_validation_loader, train, val, limit_val_batches=0) == [False]
    assert record_query_results(internals.get_passed_loaders, train, [val]) == [[train, val]]
    assert record_query_results(internals.get_passed_loaders, train) == [[train]]


def test_is_accumulating_is_false_on_optimizer_steps():
    assert record_query_results(internals.is_accumulating, accumulate_grad_batches=3) == [
        True,
        True,
        False,
        False,
    ]


def test_validates_once_per_epoch_is_true_only_for_default_interval():
    assert internals.validates_once_per_epoch(make_trainer())
    for interval in (1, 0.5, "00:00:01:00"):
        assert not internals.validates_once_per_epoch(make_trainer(val_check_interval=interval))


def test_is_validation_due_follows_val_check_interval():
    assert record_query_results(internals.is_validation_due, val_check_interval=2) == [
        False,
        True,
        False,
        True,
    ]


def test_run_validation_restores_training_stage():
    model, stages = BoringModel(), []
    model.on_train_start = lambda: internals.run_validation(model.trainer)
    model.on_validation_end = model.on_train_epoch_start = lambda: stages.append(model.trainer.state.stage)
    make_trainer().fit(model, make_loader(1), make_loader(1))
    assert stages == ["validate", "train", "validate"]


def test_dump_progress_matches_checkpoint():
    trainer = make_trainer()
    trainer.fit(BoringModel(), make_loader(2), make_loader(1))
    trainer.save_checkpoint("model.ckpt")
    checkpoint = torch.load("model.ckpt")
    assert internals.dump_progress(trainer) == {
        name: checkpoint[name] for name in ("epoch", "global_step", "loops")
    }


class ExtraBatchRunner(internals.TrainBoundaryCallback):
    def __init__(self):
        self.events = []

    def setup(self, trainer, module, stage):
        internals.enable_train_boundary_hooks(trainer)

    def on_after_train_start(self, trainer, module):
        self.events.append("started")

    def on_train_batch_end(self, trainer, *args):
        self.events.append(f"step {trainer.global_step}")

    def on_before_train_end(self, trainer, module):
        progress = internals.dump_progress(trainer)
        internals.run_extra_batches(trainer, make_loader(3), 2, self.events.append)
        assert internals.dump_progress(trainer) == progress

    def on_train_end(self, trainer, module):
        self.events.append("ended")


def test_extra_batches_run_between_boundary_hooks_even_if_resumed_run_is_complete():
    trainer = make_trainer(max_steps=1, callbacks=[callback := ExtraBatchRunner()])
    trainer.fit(BoringModel(), make_loader(4), make_loader(1))
    assert callback.events == ["started", "step 1", 0, "step 2", 1, "step 3", "ended"]
    trainer.save_checkpoint("finished.ckpt")
    resumed = make_trainer(max_steps=1, callbacks=[callback := ExtraBatchRunner()])
    resumed.fit(BoringModel(), make_loader(4), make_loader(1), ckpt_path="finished.ckpt")
    assert callback.events == ["started", 0, "step 2", 1, "step 3", "ended"]
