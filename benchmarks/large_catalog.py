"""Measure the CPU time and the peak memory of each stage of a retriever with a large synthetic catalog."""

import argparse
import resource
import tempfile
import time
from typing import Any

import lightning as L
import numpy as np
import polars as pl

from lit_ctr import RetrievalDataModule, SASRec
from lit_ctr.training.fit import fit_model

CATEGORY_COUNT = 1000
EVENTS_PER_USER = 20


def generate_data(item_count: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return a log and its item table. Every item has one event, and as many events are Zipf-distributed."""
    rng, items = np.random.default_rng(0), np.arange(item_count)
    table = pl.DataFrame(
        {"item": items, "category": items % CATEGORY_COUNT, "price": rng.lognormal(size=item_count)}
    )
    events = rng.permutation(np.r_[items, rng.zipf(1.2, item_count) % item_count])
    events = events[(events % CATEGORY_COUNT).argsort(stable=True)]  # A user stays in one category.
    indices = np.arange(len(events))
    log = pl.DataFrame({"user": indices // EVENTS_PER_USER, "item": events, "time": 1_700_000_000 + indices})
    return log, table


class StageTimer(L.Callback):
    """Prints the CPU seconds since the previous stage, and the peak memory so far."""

    def __init__(self) -> None:
        self._start = time.process_time()

    def finish_stage(self, name: str) -> None:
        peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{name}: {time.process_time() - self._start:.1f} s, peak {peak_megabytes:,.0f} MB", flush=True)
        self._start = time.process_time()

    def on_train_start(self, *_: Any) -> None:
        self.finish_stage("prepare")

    def on_validation_start(self, trainer: L.Trainer, *_: Any) -> None:
        self.finish_stage(f"{trainer.global_step} steps")

    def on_validation_end(self, *_: Any) -> None:
        self.finish_stage("validate")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    log, table = generate_data(options.items)
    data = RetrievalDataModule(
        log, user="user", item="item", time="time", tables={"item": table}, categorical="category"
    )
    model, timer = SASRec(), StageTimer()
    fit_model(model, data, seed=0, max_epochs=1, limit_train_batches=options.steps, callbacks=[timer])
    with tempfile.TemporaryDirectory() as output_directory:
        model.save_pretrained(output_directory)
    timer.finish_stage("select and save")


if __name__ == "__main__":
    main()
