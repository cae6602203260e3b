"""Runs one entry of the leaderboard through `lit-ctr fit`, and measures it."""

import math
import os
import platform
import re
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
import torch
import yaml
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from benchmarks.leaderboard.entries import Entry
from benchmarks.leaderboard.results import Result, store_result
from lit_ctr.cli.lightning_cli import CTRLightningCLI
from lit_ctr.cli.trainer_setup import translate_lightning_errors

_FILE_STEMS = {"train": "train", "val": "valid", "test": "test"}
_CPU_INFO_PATH = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class RunSettings:
    """The options that all fits of one command share.

    Attributes:
        task_directory: Has one directory per dataset, with its `train`, `valid` and `test` files.
        output_directory: Receives each entry's config, logs and model.
        accelerator: The Trainer's `accelerator`.
        max_time: The Trainer's `max_time`, which overrides a recipe's.
    """

    task_directory: Path
    output_directory: Path
    accelerator: str = "cpu"
    max_time: str | None = None


class FitMonitor(L.Callback):
    """Records the duration of training and validation, which excludes preprocessing, and why they ended.

    The clock is the process's CPU time on a CPU, which other processes barely affect, and wall time on a GPU.
    """

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.device = trainer.strategy.root_device
        self.clock = "cpu" if self.device.type == "cpu" else "wall"
        self._start_time = self._read_clock()

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.seconds = self._read_clock() - self._start_time
        self.epochs = trainer.global_step / trainer.num_training_batches
        timers = [callback for callback in trainer.callbacks if isinstance(callback, Timer)]
        if any(timer.time_remaining() <= 0 for timer in timers):
            self.stop_reason = "max_time"
        else:
            self.stop_reason = "early_stopping" if trainer.should_stop else "max_epochs"

    def _read_clock(self) -> float:
        return time.process_time() if self.clock == "cpu" else time.perf_counter()


def run_and_store_entry(entry: Entry, settings: RunSettings, results_path: Path) -> bool:
    """Run `entry`, store its result, and return True. If it fails, print the traceback and return False."""
    print(f"Fitting {entry.name}", flush=True)
    try:
        result = run_entry(entry, settings)
    except Exception as error:  # One failed entry must not cancel the remaining ones.
        if isinstance(error.__cause__, SIGTERMException):
            raise
        traceback.print_exc()
        return False
    store_result(results_path, result)
    print(f"{entry.name}: validation AUC {result.val_auc:.4f} in {result.seconds:.0f} s", flush=True)
    return True


def run_entry(entry: Entry, settings: RunSettings) -> Result:
    """Write the config of `entry` to its output directory, run `lit-ctr fit` on it, and return the result."""
    config = build_fit_config(entry, settings)
    config_path = settings.output_directory / entry.name / "fit.yaml"
    config_path.parent.mkdir(parents=True, exist_ok=True)
    config_path.write_text(yaml.safe_dump(config), encoding="utf-8")
    with translate_lightning_errors():
        cli = CTRLightningCLI(
            ["fit", f"--config={config_path}", f"--trainer.callbacks+={__name__}.{FitMonitor.__name__}"]
        )
    monitor = next(callback for callback in cli.trainer.callbacks if isinstance(callback, FitMonitor))
    metrics = cli.model.record["metrics"]
    return Result(
        dataset=entry.dataset,
        recipe=entry.recipe,
        model=entry.model,
        options_hash=entry.options_hash,
        val_auc=round(metrics.get("val_auc", math.nan), 6),  # `max_time` may precede the first validation.
        test_auc=round(metrics["test_auc"], 6),
        test_logloss=round(metrics["test_logloss"], 6),
        parameter_count=sum(weight.numel() for weight in cli.model.parameters()),
        epochs=round(monitor.epochs, 1),
        stop_reason=monitor.stop_reason,
        seconds=round(monitor.seconds, 1),
        clock=monitor.clock,
        hardware=_get_hardware_name(monitor.device),
        thread_count=torch.get_num_threads(),
        torch_version=str(torch.__version__),
    )


def build_fit_config(entry: Entry, settings: RunSettings) -> dict[str, Any]:
    """Return the complete config of `lit-ctr fit` for `entry`."""
    run_directory = (settings.output_directory / entry.name).absolute()
    trainer_options = {
        "accelerator": settings.accelerator,
        "devices": 1,
        "max_time": settings.max_time or entry.options["trainer"].get("max_time"),
        "default_root_dir": os.fspath(run_directory),
        "enable_checkpointing": False,
    }
    data_options = entry.options["data"] | find_split_files(settings.task_directory / entry.dataset)
    return {
        "seed_everything": 0,
        "model": {"class_path": f"lit_ctr.{entry.model}", "init_args": entry.options["model"]},
        "data": {"class_path": "lit_ctr.CTRDataModule", "init_args": data_options},
        "trainer": entry.options["trainer"] | trainer_options,
        "output": os.fspath(run_directory / "model"),
    }


def find_split_files(directory: Path) -> dict[str, str]:
    """Return the `train`, `val` and `test` arguments of a DataModule for the task in `directory`."""
    files = {}
    for argument, stem in _FILE_STEMS.items():
        paths = [directory / f"{stem}{suffix}" for suffix in (".parquet", ".csv")]
        if (path := next(filter(Path.is_file, paths), None)) is None:
            raise FileNotFoundError(
                f"{directory} has neither {stem}.parquet nor {stem}.csv. Prepare it as docs/leaderboard.md "
                "describes, or select other datasets with --datasets."
            )
        files[argument] = os.fspath(path.absolute())
    return files


def _get_hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    cpu_info = _CPU_INFO_PATH.read_text(encoding="utf-8") if _CPU_INFO_PATH.exists() else ""
    match = re.search(r"^model name\s*: (.+)$", cpu_info, re.MULTILINE)
    return f"{match[1] if match else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
