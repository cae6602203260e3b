"""Compress a trained model: select an embedding dimension per field, retrain, and compare the two models."""

import copy
import math
import tempfile
import timeit
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import lightning as L
import polars as pl
import torch

from lit_ctr.analysis.embedding_pca import (
    compute_field_moments,
    copy_first_member,
    preserve_max_dim,
    project_weights,
    select_embedding_dim,
)
from lit_ctr.analysis.runs import AnalysisResult, TrainerOptions, count_parameters, get_encoded_split
from lit_ctr.data import CTRDataModule
from lit_ctr.errors import SettingsError
from lit_ctr.feature_store.frozen_features import FROZEN_SUFFIX
from lit_ctr.hub import WEIGHTS_FILE
from lit_ctr.nn import CrossStack
from lit_ctr.nn.net import Batch
from lit_ctr.sources.source import format_names
from lit_ctr.training.fit import append_callbacks, evaluate_model, fit_model
from lit_ctr.training.module import CTRModel
from lit_ctr.training.registry import require_task
from lit_ctr.utils.logging import log_info

PCA_SAMPLE_SIZE = 65_536
"""The number of shuffled training rows on which embedding covariances are estimated."""
THROUGHPUT_SAMPLE_SIZE = 8192


def shrink(
    model: CTRModel,
    data: CTRDataModule,
    ratio: float = 0.95,
    by_frequency: bool = False,
    warm_start: bool = True,
    distillation: float = 0.9,
    trainer_options: TrainerOptions | None = None,
) -> AnalysisResult:
    """Compress a model by Field-level Dimension Optimization (GDCN, Wang et al., 2023).

    Args:
        model: A trained model, which is not modified. An ensemble is distilled into one model.
        data: The data to retrain on, normally the training data of `model`.
        ratio: The explained variance ratio that each field's embedding must retain. A lower value gives
            smaller dimensions.
        by_frequency: Weight each id by its frequency in the PCA. The paper weights ids uniformly.
        warm_start: Initialize from the projected weights. The paper retrains from scratch.
        distillation: The weight of `model`'s prediction in each soft training label. The paper uses 0.
        trainer_options: Keyword arguments for the `lightning.Trainer` that retrains.

    Returns:
        The compressed model, and a table of sizes and metrics with the rows `before` and `after`.
    """
    require_task(type(model), "ranking", "`model`")
    data.require_ranking_task()
    if not 0 < ratio <= 1:
        raise SettingsError(f"`ratio` must be above 0 and at most 1, not {ratio}.")
    if not 0 <= distillation <= 1:
        raise SettingsError(f"`distillation` must be from 0 to 1, not {distillation}.")
    encoder = model.require_encoder().snapshot()
    if not all(model.embedding.widths):
        fields = zip(encoder.schema.fields, model.embedding.widths, strict=True)
        field_names = [field.name for field, dim in fields if not dim]
        raise SettingsError(
            f"`model` ({type(model).__name__}) has fields without embeddings ({format_names(field_names)}), "
            "so it cannot be compressed. Pass a model with embeddings, such as GDCN."
        )

    teacher = _clone_model(model)
    teacher.build(data.prepare(encoder))  # Extends the embedding tables if `data` has new ids.
    get_encoded_split(data, "val")  # Raises if there is no validation set.
    sample = _take_batches(data.train_dataloader(), PCA_SAMPLE_SIZE)
    student = reduce_embedding_dims(teacher, sample, ratio, by_frequency, warm_start)
    dims = student.hyperparameters["embedding_dim"]
    log_info("Embedding dimensions: " + ", ".join(f"{name} {dim}" for name, dim in dims.items()))
    callbacks = [DistillationCallback(teacher, distillation)] if distillation else []
    trainer = fit_model(student, data, **append_callbacks(trainer_options or {}, *callbacks))
    config = {"ratio": ratio, "by_frequency": by_frequency, "warm_start": warm_start}
    student.record["training"]["shrink"] = config | {"distillation": distillation}
    models = {"before": _clone_model(model), "after": student}
    table = pl.DataFrame({"model": name} | _profile_model(models[name], data, trainer) for name in models)
    return AnalysisResult(student.eval(), table)


class DistillationCallback(L.Callback):
    """Replaces each training label with a soft label, interpolated toward the teacher's prediction.

    Args:
        teacher: A trained model with the same encoder as the model in training.
        teacher_weight: The interpolation weight of the teacher's prediction, from 0 to 1.
    """

    def __init__(self, teacher: CTRModel, teacher_weight: float) -> None:
        self.teacher, self.teacher_weight = teacher.eval(), teacher_weight

    def on_train_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        self.teacher.to(pl_module.device).calibration.set_negative_rate(pl_module.calibration.negative_rate)

    def on_train_batch_start(self, trainer: L.Trainer, pl_module: Any, batch: Batch, batch_idx: int) -> None:
        with self.teacher.evaluation_mode():
            predictions = self.teacher.compute_expected_labels(batch)
        batch["label"] = batch["label"].lerp(predictions.to(batch["label"].dtype), self.teacher_weight)


def reduce_embedding_dims(
    model: CTRModel, sample: Sequence[Batch], ratio: float, by_frequency: bool, warm_start: bool
) -> CTRModel:
    """Return a model, not yet retrained, with the dimensions that retain `ratio` of the variance.

    `sample` is a list of training batches. The other arguments are those of `shrink`.
    """
    if model.embedding.ensemble_size > 1:
        ensemble, model = model, _clone_model(model, ensemble_size=1)
        copy_first_member(ensemble, model)
    encoder = model.require_encoder()
    id_blocks, dense_blocks = [], []
    with torch.no_grad():
        for batch in map(model.build_embedding_inputs, sample):
            id_blocks.append(batch["ids"])
            dense_blocks.append(model.embedding.complete_dense(batch))
    ids, dense = torch.cat(id_blocks), torch.cat(dense_blocks)
    field_moments = compute_field_moments(model.embedding, ids, dense, by_frequency)
    dims = [select_embedding_dim(moments, ratio) for moments in field_moments]
    if model.equal_widths and warm_start:  # The network's weights are reused, so its input size is fixed.
        dims = preserve_max_dim(dims, model.embedding)

    dims_by_field = {field.name: dim for field, dim in zip(encoder.schema.fields, dims, strict=True)}
    compressed = _clone_model(model, embedding_dim=dims_by_field)
    compressed.record.pop("training", None)  # Its fit must not count as incremental training of `model`.
    compressed.calibration.load_state_dict(model.calibration.state_dict())
    if warm_start:
        project_weights(model, compressed, field_moments)
    return compressed


def _clone_model(model: CTRModel, **overrides: Any) -> CTRModel:
    """Return a CPU model with the same encoder and metadata. Weights are copied if there are no overrides."""
    clone = type(model)(**model.hyperparameters | overrides)
    clone.build(model.require_encoder().snapshot())
    clone.record = copy.deepcopy(model.record)
    if not overrides:
        clone.load_state_dict(model.state_dict())
    return clone


def _take_batches(loader: Any, row_count: int) -> list[Batch]:
    return list(islice(loader, math.ceil(row_count / loader.batch_size)))


def _profile_model(model: CTRModel, data: CTRDataModule, trainer: L.Trainer) -> dict[str, float]:
    """Measure the model's size, its metrics on the accelerator of `trainer`, and its CPU throughput."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        model.save_pretrained(model_directory := Path(temporary_directory, "model"))
        file_sizes = {path: path.stat().st_size for path in model_directory.rglob("*") if path.is_file()}
    cross_networks = [module for module in model.network.modules() if isinstance(module, CrossStack)]
    options = {"accelerator": type(trainer.accelerator)(), "enable_progress_bar": False}
    metrics = evaluate_model(model, data, "val", **options)
    if data.test is not None:
        metrics |= evaluate_model(model, data, "test", **options)
    labels = model.require_encoder().settings.labels
    reported_metrics = {"auc", "logloss", f"auc{FROZEN_SUFFIX}", *(f"auc/{label}" for label in labels[1:])}
    batches = _take_batches(data.val_dataloader(), THROUGHPUT_SAMPLE_SIZE)
    predict_logits = model.cpu().predict_logits
    seconds = min(timeit.repeat(lambda: list(map(predict_logits, batches)), number=1, repeat=3))
    return {
        "total_width": sum(model.embedding.widths),
        "parameters": count_parameters(model),
        "embedding_and_cross": count_parameters(model.embedding, *cross_networks),  # The paper's measure.
        "weights_bytes": file_sizes[model_directory / WEIGHTS_FILE],
        "folder_bytes": sum(file_sizes.values()),
        **{name: metrics[name] for name in metrics if name.partition("_")[2] in reported_metrics},
        "rows_per_second": round(sum(len(batch["ids"]) for batch in batches) / seconds),
    }
