"""The jobs of `test_distributed.py`. Process startup is slow, so one pair of ranks runs all of them."""

import re
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

from lit_ctr import FM, GDCN, CTRDataModule, SASRec, SATrans, SharedBottom, from_pretrained
from lit_ctr.cli import main
from lit_ctr.distributed import sharding
from lit_ctr.encoder import Encoder
from lit_ctr.errors import LitCTRError
from tests.helpers import make_trainer
from tests.retrieval import sample_log

LARGE_TABLE_ROW_COUNT, LARGE_TABLE_DIM = 2**21, 16
RETRIEVAL_TEST_LOG = sample_log.make_log(11, length=9)[-11:]


class TrainingJobs:
    def __init__(self, world_size=1, shard_tables=False, **trainer_options):
        self.world_size = world_size
        self.make_trainer = partial(make_trainer, **trainer_options)
        self.options = {"embedding_dim": 4, "patience": None, "shard_tables": shard_tables}

    def run_jobs(self, *names):
        return {name: self.run_job(name) for name in names}

    def run_job(self, name, *arguments):
        torch.manual_seed(0)
        return getattr(self, name)(*arguments)

    def make_gdcn(self, **options):
        return GDCN(hidden_units=(8,), cross_layers=1, dropout=0.0, **self.options | options)

    def make_data(self, train="train.csv", **options):
        splits = {"test": "new.csv", "predict": "new.csv", "weight": "w", "group": "user_id"}
        return CTRDataModule(train, **splits, min_count=1, batch_size=400 // self.world_size, **options)

    def fit_and_evaluate(self, model, data, ckpt_path=None, checkpoint_directory=None, **options):
        if checkpoint_directory:
            every_step = ModelCheckpoint(checkpoint_directory, "{step}", save_top_k=-1, every_n_train_steps=1)
            options |= {"callbacks": [every_step], "enable_checkpointing": True}
        (trainer := self.make_trainer(**options)).fit(model, data, ckpt_path=ckpt_path)
        unsharded_model = model
        if model.is_sharded:
            model.save_pretrained("saved")
            unsharded_model = from_pretrained("saved")
        return {
            "weights": {name: tensor.clone() for name, tensor in unsharded_model.state_dict().items()},
            "validation": model.record["metrics"],
            "test": trainer.test(model, data, verbose=False)[0],
            "scores": torch.cat(trainer.predict(model, data)),
            "predict_scores": torch.tensor(model.predict(data.predict)),
        }

    def fit_weighted(self, ckpt_path=None):
        """Fit with row weights, target encoding, clipping, accumulation, and an unevenly split last batch."""
        options = {"gradient_clip_val": 0.05, "accumulate_grad_batches": 2, "num_sanity_val_steps": 1}
        checkpoint_directory = None if ckpt_path else f"world_size_{self.world_size}"
        return self.fit_and_evaluate(
            self.make_gdcn(), self.make_data(), ckpt_path, checkpoint_directory, max_epochs=2, **options
        )

    def resume_weighted(self):
        return self.fit_weighted(f"world_size_{self.world_size}/step=3.ckpt")

    def resume_single_rank_checkpoint(self):
        return self.fit_weighted("world_size_1/step=3.ckpt")

    def fit_warm_start(self, ckpt_path=None):
        """Extend and fine-tune a saved ensemble. Every rank must select the same weights."""
        self.make_trainer().fit(model := self.make_gdcn(ensemble_size=2), self.make_data())
        model.save_pretrained("pretrained")
        checkpoint_directory = None if ckpt_path else f"warm_start_{self.world_size}"
        return self.fit_and_evaluate(
            from_pretrained("pretrained"),
            self.make_data("new.csv"),
            ckpt_path,
            checkpoint_directory,
            max_epochs=2,
        )

    def fit_multi_task(self):
        """Fit with missing and continuous labels, position bias, point-in-time features and a refit."""
        data = CTRDataModule(
            **dict.fromkeys(("train", "test", "predict"), "feed.csv"),
            label=["click", "like", "watch_seconds"],
            amounts="watch_seconds",
            given={"like": "click"},
            time="time",
            position="slot",
            ignore="long_view",
            hashed={"user_id": 1500},
            batch_size=100 // self.world_size,
        )
        return self.fit_and_evaluate(self.make_gdcn(), data)

    def fit_retriever(self):
        """Fit both towers' tables, and test 11 users, which the ranks cannot split evenly."""
        tables = {"item": sample_log.make_item_table(), "user": sample_log.make_user_table()}
        data = sample_log.create_data(test=RETRIEVAL_TEST_LOG, tables=tables)
        (trainer := self.make_trainer(max_epochs=2)).fit(model := SASRec(embedding_dim=8), data)
        model.save_pretrained(f"retriever{trainer.global_rank}")
        return {"weights": dict(model.state_dict()), "test": trainer.test(model, data, verbose=False)[0]}

    def fit_dense(self):
        """Fit with dense Adam, first-order weights, and one table for each of two embedding dimensions."""
        embedding_dims = {field.name: 2 for field in self.make_data().prepare().schema.fields} | {
            "user_id": 3
        }
        return self.fit_and_evaluate(
            FM(**self.options | {"embedding_dim": embedding_dims}, optimizer="dense"), self.make_data()
        )

    def fit_satrans(self, model_factory=partial(SATrans, layers=1, heads=2)):  # noqa: B008
        """Fit with a scenario that has a single row, so that at least one rank lacks it in every step."""
        splits = dict.fromkeys(("train", "val", "test", "predict"), "eleven.csv")
        data = CTRDataModule(**splits, scenario="scenario", batch_size=4 // self.world_size)
        return self.fit_and_evaluate(model_factory(dropout=0.0, **self.options), data, max_epochs=2)

    def fit_shared_bottom(self):
        return self.fit_satrans(SharedBottom)

    def fit_with_overflow(self):
        fp16_plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4.0))
        trainer = self.make_trainer(
            max_steps=3, plugins=[fp16_plugin], callbacks=[overflow := InjectOverflow()]
        )
        trainer.fit(
            self.make_gdcn(), CTRDataModule("eleven.csv", "eleven.csv", scenario="scenario", batch_size=1)
        )
        return overflow.weights

    def measure_peak_memory(self):
        """Return the peak RSS increase while fitting and saving, as a multiple of the table's size."""
        (data := self.make_data(hashed={"user_id": LARGE_TABLE_ROW_COUNT})).prepare()
        Path("/proc/self/clear_refs").write_text("5")
        initial_peak_bytes = read_peak_rss_bytes()
        self.make_trainer(max_epochs=2).fit(model := self.make_gdcn(embedding_dim=LARGE_TABLE_DIM), data)
        model.save_pretrained("large")
        return (read_peak_rss_bytes() - initial_peak_bytes) / (LARGE_TABLE_ROW_COUNT * LARGE_TABLE_DIM * 4)

    def count_predicted_rows(self):
        self.make_trainer(max_steps=1).fit(model := self.make_gdcn(), data := self.make_data())
        counts = []
        model.on_predict_batch_start = lambda batch, *_: counts.append(len(batch["ids"]))
        self.make_trainer().predict(model, data)
        return sum(counts)

    def run_cli_commands(self):
        """Fit, resume, and then warm-start with a different `lr`, through the CLI."""
        common_args = [
            "--trainer.accelerator=cpu",
            "--trainer.num_nodes=2",
            "--trainer.devices=1",
            "--output=out",
        ]
        model_args = [
            "--model=GDCN",
            "--model.shard_tables=true",
            "--data.label=click",
            "--trainer.logger=false",
        ]
        first_fit_args = [
            "--trainer.enable_checkpointing=true",
            "--data.train=train.csv",
            "--trainer.max_epochs=1",
        ]
        assert main(["fit", *common_args, *model_args, *first_fit_args]) == 0
        resume_args = [f"--ckpt_path={next(Path('checkpoints').glob('*.ckpt'))}", "--data.train=train.csv"]
        assert main(["fit", *common_args, *resume_args, "--trainer.max_epochs=2"]) == 0
        resumed = from_pretrained("out")
        warm_start_args = [
            "--pretrained=out",
            "--model.lr=0.001",
            "--data.train=new.csv",
            "--data.test=new.csv",
        ]
        assert main(["fit", *common_args, *warm_start_args, "--trainer.max_epochs=1"]) == 0
        return resumed.record["training"], from_pretrained("out").hyperparameters["lr"]

    def collect_errors(self):
        (trainer := self.make_trainer()).fit(model := self.make_gdcn(), data := self.make_data())
        three_batch_loader = DataLoader([*data.predict_dataloader()] * 3, batch_size=None)
        messages = {
            "embeddings": get_error_message(model.embeddings, "user_id"),
            "one device": get_error_message(make_trainer(devices=1).test, model, data),
            "directory is a file": get_error_message(model.save_pretrained, "train.csv"),
            "checkpoint parent is a file": get_error_message(trainer.save_checkpoint, "train.csv/last.ckpt"),
            "remote": get_error_message(trainer.save_checkpoint, "memory://last.ckpt"),
            "uneven": get_error_message(trainer.predict, model, three_batch_loader),
        }
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sharding, "BARRIER_TIMEOUT", timedelta(seconds=0.2))
            if trainer.is_global_zero:
                messages["saving on one rank"] = get_error_message(model.save_pretrained, "single_rank")
                messages["scoring on one rank"] = get_error_message(model.predict, "new.csv")
        trainer.strategy.barrier()
        model.save_pretrained("after errors")
        return messages


class InjectOverflow(L.Callback):
    """Sets the gradient of one embedding row to infinity, on rank zero in the second step."""

    def __init__(self):
        self.weights = []

    def on_after_backward(self, trainer, model):
        if trainer.is_global_zero and trainer.global_step == 1:
            [tables] = model.get_tables().values()
            pending = tables.pending_gradients
            gradient_values = pending[0][1] if pending else tables.weight.grad._values()
            gradient_values[-1] = torch.inf

    def on_train_batch_end(self, trainer, model, *args):
        self.weights.append(torch.cat([weight.detach().flatten() for weight in model.parameters()]))


def read_peak_rss_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def get_error_message(function, *arguments):
    with pytest.raises(LitCTRError) as exception_info:
        function(*arguments)
    return str(exception_info.value)


COMPARED_JOBS = (
    "fit_weighted",
    "fit_warm_start",
    "fit_multi_task",
    "fit_dense",
    "fit_satrans",
    "fit_shared_bottom",
)

if __name__ == "__main__":
    fitted_sources, fit_encoder = [], Encoder.fit
    Encoder.fit = lambda source, *args, **options: (
        fitted_sources.append(source.name) or fit_encoder(source, *args, **options)
    )
    node_count = int(sys.argv[1])
    jobs = TrainingJobs(
        2, shard_tables=node_count == 2, strategy="ddp", num_nodes=node_count, devices=2 // node_count
    )
    results = jobs.run_jobs(
        *COMPARED_JOBS, "resume_weighted", "fit_with_overflow", "count_predicted_rows"
    ) | {"fitted_sources": fitted_sources.copy()}
    if node_count == 1:
        results |= jobs.run_jobs("fit_retriever")
    if node_count == 2:
        results |= jobs.run_jobs(
            "resume_single_rank_checkpoint",
            "collect_errors",
            "run_cli_commands",
            *["measure_peak_memory"] * (sys.platform == "linux"),
        )
    torch.save(results, Path(f"rank{torch.distributed.get_rank()}.pt"))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
