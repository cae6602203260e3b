"""torch-rechub's DCNv2, DeepFM and MMoE, with the library's trainers and dataset class."""

import tempfile

import numpy as np
import polars as pl
from torch import nn
from torch.utils.data import DataLoader
from torch_rechub.basic.features import SparseFeature
from torch_rechub.models.multi_task import MMOE
from torch_rechub.models.ranking import DCNv2, DeepFM
from torch_rechub.trainers import CTRTrainer, MTLTrainer
from torch_rechub.utils.data import TorchDataset

from benchmarks.architectures import ARCHITECTURES
from benchmarks.peers.common import enable_bf16_autocast
from benchmarks.synthetic import LABEL, SyntheticDataset
from benchmarks.tasks import BenchmarkTask
from benchmarks.timing import WARM_UP_STEPS, ThroughputTimer, get_process_elapsed_seconds


def measure_training_throughput(
    model_name: str, dataset: SyntheticDataset, batch_size: int, step_count: int, bf16: bool, device: str
) -> float:
    model, timer = _build_model(model_name, dataset), ThroughputTimer(batch_size, step_count, device)
    if bf16:
        enable_bf16_autocast(model, device)
    ids = dataset.generate_ids(batch_size * (WARM_UP_STEPS + step_count))
    label = ids.pop(LABEL)
    # The same loader as torch-rechub's `DataGenerator` creates.
    loader = DataLoader(TorchDataset(ids, label), batch_size=batch_size, shuffle=True)
    CTRTrainer(model, device=device).train_one_epoch(timer.wrap_batches(loader))
    return timer.rows_per_second


def measure_task(task: BenchmarkTask) -> dict[str, float]:
    """Train MMoE on `task`, with early stopping on the first label. Return the seconds and test AUCs.

    Ids with fewer than 10 training rows share index 0, and numeric columns have 32 quantile buckets.
    """
    frames = [pl.read_csv(path, infer_schema=False) for path in task.paths]
    columns = frames[0].drop(*task.labels, task.data["time"], *task.data["ignore"], strict=False).columns
    ids: list[dict[str, np.ndarray]] = [{} for _ in frames]
    for name in columns:
        raw_columns = [frame[name].fill_null("") for frame in frames]
        if name in task.numeric:
            numeric_columns = [
                column.cast(pl.Float64, strict=False).fill_null(-1).to_numpy() for column in raw_columns
            ]
            indices = [
                np.quantile(numeric_columns[0], np.arange(1, 32) / 32).searchsorted(column)
                for column in numeric_columns
            ]
        else:
            vocabulary = raw_columns[0].value_counts().filter(pl.col("count") >= 10)[name]
            indices = [
                column.replace_strict(vocabulary, 1 + np.arange(len(vocabulary)), default=0).to_numpy()
                for column in raw_columns
            ]
        for split, split_indices in zip(ids, indices, strict=True):
            split[name] = split_indices.astype(np.int64)
    train, valid, test = (
        DataLoader(
            TorchDataset(split, frame[task.labels].cast(pl.Float32).to_numpy()),
            1024,
            shuffle=frame is frames[0],
        )
        for split, frame in zip(ids, frames, strict=True)
    )
    features = [SparseFeature(name, 1 + max(int(split[name].max()) for split in ids), 16) for name in columns]
    task_types = ["classification"] * len(task.labels)
    model = MMOE(features, task_types, 4, {"dims": [64, 64]}, [{"dims": [32]}] * len(task_types))
    with tempfile.TemporaryDirectory() as model_directory:
        trainer = MTLTrainer(model, task_types, n_epoch=20, earlystop_patience=2, model_path=model_directory)
        trainer.fit(train, valid)
    seconds, aucs = get_process_elapsed_seconds(), trainer.evaluate(model, test)
    return {"seconds": seconds} | {f"auc/{label}": auc for label, auc in zip(task.labels, aucs, strict=True)}


def _build_model(model_name: str, dataset: SyntheticDataset) -> nn.Module:
    options = ARCHITECTURES[model_name]
    features = [
        SparseFeature(column, size, options["embedding_dim"]) for column, size in dataset.column_sizes.items()
    ]
    mlp_options = {"dims": options["hidden_units"], "dropout": options["dropout"]}
    if model_name == "DeepFM":
        return DeepFM(features, features, mlp_options)
    return DCNv2(
        features, options["cross_layers"], mlp_options, options["structure"], use_low_rank_mixture=False
    )
