"""The LightningModule of every ranking architecture. Its hooks delegate to this package's other modules."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import polars as pl
import torch
from lightning.fabric.utilities.data import AttributeDict
from torch import Tensor, nn

from lit_ctr import lightning_internals as internals
from lit_ctr.data.loader import gather_predictions
from lit_ctr.distributed.sharding import UNSHARDED
from lit_ctr.encoder import Encoder
from lit_ctr.errors import SettingsError
from lit_ctr.explain import Explanation, explain
from lit_ctr.nn import Embedded, FieldEmbedding, Init, SequenceShape, default_sizes
from lit_ctr.nn.embedding_table import FusedEmbeddingTable
from lit_ctr.nn.erasure import erase_deleted_rows
from lit_ctr.nn.id_dropout import DEFAULT_ID_DROPOUT
from lit_ctr.nn.net import Batch, CTRNet
from lit_ctr.nn.pooling import PoolingName, create_pooling
from lit_ctr.schema import Schema
from lit_ctr.scoring import Predictor
from lit_ctr.sources import ReadOptions, Rows
from lit_ctr.training import evaluation, losses, registry, sharding, trainer_checks
from lit_ctr.training.base_model import BaseModel
from lit_ctr.training.hyperparameters import (
    OptimizerName,
    apply_inferred_options,
    resolve_options,
    to_json_value,
    validate_options,
)
from lit_ctr.training.id_dropout import IdDropoutUpdate
from lit_ctr.training.initialization import initialize_calibration
from lit_ctr.training.label_shift import check_training_labels, get_latest_auc
from lit_ctr.training.metrics import ClassCounts
from lit_ctr.training.optimizer import add_plateau_scheduler, build_optimizer
from lit_ctr.training.plateau_resume import PlateauSchedulerResume
from lit_ctr.training.resuming import ExactResume
from lit_ctr.training.step_selection import StepSelection
from lit_ctr.training.trainer_state import get_data_module, get_training_dataset
from lit_ctr.training.weight_selection import WeightSelection


class CTRModel(CTRNet, BaseModel):
    """The base class of every ranking model. A subclass takes its own options and implements `build_network`.

    Args:
        embedding_dim: The embedding dimension of every field, or one for each field by name. By default it
            is inferred from the dataset.
        lr: Adam's learning rate for the network. By default it is inferred from the dataset, or is 0.003
            if `embedding_dim` is set.
        patience: Stop after this many validation runs without improvement. `None` disables early stopping.
        embedding_lr: The embedding tables' learning rate. By default twice `lr`, or `lr` with contrastive
            pooling.
        embedding_l2: λ of the penalty (λ/2)·‖tables‖². By default it decreases with the number of rows.
        embedding_dropout: Dropout on looked-up embeddings.
        embedding_init: The embeddings' initial standard deviation, or `xavier`.
        weight_decay: An L2 penalty on all parameters.
        optimizer: `rowwise` updates only the embedding rows in a batch; `dense` is the papers' plain Adam.
        averaging: The span, in epochs, of the EMA of the weights that is validated and kept. 0 disables it.
        calibrate: Initialize the bias from the click rate, and fit Platt scaling on the validation set.
        lr_patience: Divide the learning rates by ten after this many validated epochs without improvement.
        min_gain: The minimum improvement that resets `patience`. By default 0.0001, or 0 if
            `embedding_dim` is set.
        validate_every: Validate after about this many training rows, if an epoch has at least twice as
            many. By default it is inferred from the dataset, or is once an epoch if `embedding_dim` is set.
        shard_tables: In distributed training, each rank stores only its shard of the embedding rows.
        muon_lr_factor: If positive, Muon updates the network's matrices, at this multiple of `lr`. By default
            it is inferred from the dataset for GDCN and DCNv2, and is otherwise 0.
        compile_step: Compile the forward pass, the backward pass and the update as one graph.
        cuda_graph: On a GPU, replay each step as a CUDA graph, which runs no Python code.
        id_dropout: The fraction of training rows in which an id and its statistics are replaced by those of
            an unseen id, so that new users and items are scored from their attributes. 0 disables it.
        ensemble_size: The number of independently initialized models whose logits are averaged. By default 4
            up to 60,000 training rows, and 1 above that or if `embedding_dim` is set.
        pooling: How a behavior sequence becomes one embedding: `attention`, `contrastive` or `mean`. By
            default `contrastive` over 10,000 or more items, and `attention` otherwise or if `embedding_dim`
            is set.
        monotone_constraints: The numeric columns in which every prediction is non-decreasing (1) or
            non-increasing (-1), as in `{"price": -1}`. This holds for any values of the columns.
    """

    task = "ranking"
    callback_classes = (
        trainer_checks.TrainerChecks,
        sharding.EmbeddingGradientSync,
        WeightSelection,
        ExactResume,
        PlateauSchedulerResume,
        StepSelection,
        IdDropoutUpdate,
    )

    search_space: ClassVar[dict[str, Any]] = {
        "lr": (5e-4, 2e-2),
        "embedding_l2": (1e-5, 3e-2),
        "embedding_dim": [4, 8, 16, 32],
        "embedding_dropout": [0.0, 0.1, 0.2],
    }
    """The search space of `tune`: for each option, a list of choices or a log-uniform range (low, high).
    A subclass's entries override its parents', and `None` removes one."""

    automatic: ClassVar[tuple[str, ...]] = (
        "embedding_dim",
        "lr",
        "min_gain",
        "validate_every",
        "ensemble_size",
        "pooling",
    )
    """Options that the first build infers from the dataset, if they and `embedding_dim` are `None`."""

    def __init__(
        self,
        embedding_dim: int | dict[str, int] | None = None,
        lr: float | None = None,
        patience: int | None = 2,
        embedding_lr: float | None = None,
        embedding_l2: float | None = None,
        embedding_dropout: float = 0.0,
        embedding_init: Init = "xavier",
        weight_decay: float = 0.0,
        optimizer: OptimizerName = "rowwise",
        averaging: float = 2.0,
        calibrate: bool = True,
        lr_patience: int | None = None,
        min_gain: float | None = None,
        validate_every: int | None = None,
        shard_tables: bool = False,
        muon_lr_factor: float | None = None,
        compile_step: bool = False,
        cuda_graph: bool = False,
        id_dropout: float = DEFAULT_ID_DROPOUT,
        ensemble_size: int | None = None,
        pooling: PoolingName | None = None,
        monotone_constraints: dict[str, int] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        validate_options(self.hparams)
        self.optimizer_options: dict[str, float] = {}
        """The latest optimizer's `lr`, and the built-in optimizer's `embedding_lr` and `embedding_l2`."""
        self.step_outputs: list[evaluation.StepOutput] = []
        """The outputs of the running validation or test epoch."""
        self.class_counts = ClassCounts()
        """The class counts of the latest metrics in `record`, if this object computed them."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.build_network is not CTRNet.build_network:
            registry.register_model_class(cls)

    @property
    def hparams_initial(self) -> AttributeDict:
        """The options that the Trainer passes to its loggers, with their defaults resolved."""
        return AttributeDict(to_json_value(resolve_options(self)))

    @property
    def summary_metrics(self) -> tuple[str, ...]:
        return "val_auc", "val_logloss"

    def restore_record(self, record: dict[str, Any]) -> None:
        super().restore_record(record)
        self.class_counts = ClassCounts()

    # Building

    def get_monotone_constraints(self) -> dict[str, int]:
        constraints = self.hparams["monotone_constraints"] or {}
        return {column: direction for column, direction in constraints.items() if direction}

    def build_embedding(self, schema: Schema, label_count: int = 1) -> FieldEmbedding:
        return FieldEmbedding(
            schema,
            self.hparams["embedding_dim"],
            first_order=self.first_order,
            aligned=self.equal_widths,
            init=None if self.skips_initialization else self.hparams["embedding_init"],
            dropout=self.hparams["embedding_dropout"],
            sparse=self.hparams["optimizer"] == "rowwise",
            label_count=label_count,
            shard=self.shard_spec,
            build_pooling=self.build_pooling,
            id_dropout=self.hparams["id_dropout"],
            ensemble_size=self.hparams["ensemble_size"] or 1,
        )

    def build_pooling(self, shape: SequenceShape) -> nn.Module:
        return create_pooling(default_sizes.apply_defaults(self.hparams)["pooling"], shape)

    def build(self, encoder: Encoder) -> None:
        if self.hparams["embedding_dim"] is None:
            pooling = self.hparams["pooling"]
            if pooling is None and "pooling" not in self.automatic:
                pooling = default_sizes.FIXED_DEFAULTS["pooling"]
            apply_inferred_options(
                self,
                default_sizes.compute_automatic_options(
                    encoder.schema, encoder.feature_spec.row_count, self.equal_widths, pooling
                ),
            )
        super().build(encoder)

    def replace_encoder(self, encoder: Encoder | None) -> None:
        super().replace_encoder(encoder)
        if encoder is None:  # The sizes are inferred again from the next dataset.
            apply_inferred_options(self, {})
            self.shard_spec = UNSHARDED

    def get_tables(self) -> dict[str, FusedEmbeddingTable]:
        """Return the fused embedding tables by the state-dict key of their weight."""
        tables_by_dim: Any = () if self.encoder is None else self.embedding.tables.items()
        return {f"{sharding.TABLE_KEY_PREFIX}{dim}.weight": tables for dim, tables in tables_by_dim}

    def configure_model(self) -> None:
        if (trainer := internals.get_attached_trainer(self)) is None:
            return
        is_new, is_fit = self.encoder is None, trainer.state.fn == "fit"
        data: Any = getattr(trainer, "datamodule", None)
        if is_new and is_fit and not hasattr(data, "encoder"):
            data = get_training_dataset(trainer)
        if (encoder := getattr(data, "encoder", None)) is None:
            return
        # Lightning makes its root device the default here, but the dataset and the seed are on the CPU.
        with torch.device("cpu"):
            if is_new or is_fit or encoder.digest != self.require_encoder().digest:
                self.build(encoder.snapshot())  # Models that share a dataset must not share online state.
            if is_new:
                dataset = get_training_dataset(trainer) if is_fit else data.train_dataloader().dataset
                initialize_calibration(self.calibration, dataset, self.hparams["calibrate"])

    # Scoring

    @property
    def encoder(self) -> Encoder | None:
        """The fitted preprocessing and online state, or `None` before the model is built."""
        # The Predictor stores it, because `observe` and `update_table` replace it.
        return self._predictor.encoder if self._predictor else None

    @encoder.setter
    def encoder(self, encoder: Encoder | None) -> None:
        if encoder is None:
            self._predictor: Predictor | None = None
        elif encoder is not self.encoder:
            self._predictor = Predictor(encoder, self.predict_labels)

    def predict(self, rows: Rows, precision: str = "32", options: ReadOptions | None = None) -> np.ndarray:
        """Score raw rows.

        Args:
            rows: A path, a table or a list of dicts.
            precision: `"32"`, or the faster `"bf16-mixed"`.
            options: Parsing options for text files.

        Returns:
            Float32 predictions in input order: shape (rows,), or (rows, labels) if `label` is a list.
        """
        return self.predictor(precision).predict(rows, options)

    def predict_file(
        self,
        rows: Rows,
        output: str | Path,
        keep: Sequence[str] = (),
        precision: str = "32",
        options: ReadOptions | None = None,
    ) -> None:
        """Stream predictions to a file.

        Args:
            rows: A path, a table or a list of dicts.
            output: The CSV or Parquet file to write.
            keep: Input columns to write before the predictions.
            precision: `"32"`, or the faster `"bf16-mixed"`.
            options: Parsing options for text files.
        """
        self.predictor(precision).predict_file(rows, output, keep, options)

    def rank(
        self,
        context: Any,
        candidates: Rows,
        top_k: int | None = None,
        weights: Mapping[str, float] | None = None,
        precision: str = "32",
        options: ReadOptions | None = None,
    ) -> pl.DataFrame:
        """Score and sort the candidates of one request.

        Args:
            context: The values that all candidates share, such as the user's.
            candidates: Rows with the remaining columns.
            top_k: The number of candidates to return. By default, all.
            weights: Each label's weight in `score`. By default, `score` is the first label's prediction.
            precision: `"32"`, or the faster `"bf16-mixed"`.
            options: Parsing options for text files.

        Returns:
            The candidates with their predictions and `score`, sorted by descending `score`.
        """
        return self.predictor(precision).rank(context, candidates, top_k, weights, options)

    def predict_contributions(
        self,
        rows: Rows,
        label: str | None = None,
        background: Rows | None = None,
        max_evaluations: int | None = None,
        options: ReadOptions | None = None,
    ) -> pl.DataFrame:
        """Compute what each input column adds to the logit of each row, as Shapley values.

        Args:
            rows: A path, a table or a list of dicts.
            label: The label to explain. By default, the first.
            background: The rows to compare with. By default, synthetic rows that follow the training set.
            max_evaluations: The number of model evaluations per row. More reduce the sampling error.
            options: Parsing options for text files.

        Returns:
            One float32 column per input column, and `bias`. Each row sums to the logit of `predict`.
        """
        return self.predictor().predict_contributions(rows, label, background, max_evaluations, options)

    def observe(self, rows: Rows, options: ReadOptions | None = None) -> int:
        """Update the online features from labeled rows, without training.

        Args:
            rows: A path, a table or a list of dicts, with the time and label columns.
            options: Parsing options for text files.

        Returns:
            The number of rows that had not been observed before.
        """
        return self.predictor().observe(rows, options)

    def update_table(
        self, key: str | tuple[str, ...], rows: Rows, options: ReadOptions | None = None
    ) -> None:
        """Insert or replace rows of a feature table, without training.

        Args:
            key: The table's join key: a column, or a tuple of columns.
            rows: A path, a table or a list of dicts.
            options: Parsing options for text files.
        """
        self.predictor().update_table(key, rows, options)

    def delete_entity(self, column: str, values: Any) -> None:
        """Delete ids from the vocabulary, embeddings, statistics, histories and feature tables.

        They then score as unknown ids. With `shard_tables`, every rank calls this.

        Args:
            column: The id column, such as the user's.
            values: One id, or an iterable of ids. An unknown id is ignored.
        """
        self.predictor().delete_entity(column, values)
        erase_deleted_rows(self, self.require_encoder())

    def explain(self, rows: Rows, **options: Any) -> Explanation:
        """Compute permutation importance, pairwise interactions and layer diagnostics.

        Args:
            rows: Held-out rows. Label columns are optional.
            **options: `max_rows` (the sample size), `seed`, `label` and `options` (for parsing text files).

        Returns:
            The tables of the explanation.
        """
        return explain(self, rows, **options)

    def predictor(self, precision: str = "32") -> Predictor:
        """Return a Predictor that scores in `precision`, and shares the model's encoder and drift monitor."""
        self.require_encoder()
        assert self._predictor is not None
        return self._predictor.copy_with_forward(partial(self.predict_labels, precision=precision))

    def predict_labels(self, arrays: Mapping[str, np.ndarray], precision: str = "32") -> np.ndarray:
        self.shard_spec.barrier("scoring")  # Fails if a callback scores on rank zero only.
        return super().predict_labels(arrays, precision)

    def embed(self, batch: Batch) -> Embedded:
        if self.is_sharded and not internals.is_running(self):
            self.shard_spec.barrier("scoring")
        return super().embed(batch)

    @gather_predictions
    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        return self.compute_predictions(batch).reshape(self.require_encoder().settings.prediction_shape)

    # Setup

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage != "fit":
            return
        if not self.hparams["calibrate"]:
            self.calibration.reset_platt_parameters()
        data_config = getattr(self.trainer.datamodule, "data_config", {})
        training = {"rows": self.record.get("training", {}).get("rows", 0)}
        if auc := get_latest_auc(self.record):
            training["earlier_val_auc"] = auc
        self.record = self.record | {"metrics": {}, "data": data_config, "training": training}

    def check_new_rows(self, batches: Iterable[Mapping[str, Any]]) -> None:
        """Raise a `DataError` if the model is trained and `batches` show a label shift."""
        check_training_labels(self, batches)

    def configure_optimizers(self) -> Any:
        self.require_encoder()
        optimizer = build_optimizer(self, self.trainer)
        patience = self.hparams["lr_patience"]
        return optimizer if patience is None else add_plateau_scheduler(optimizer, patience, self.trainer)

    def on_fit_start(self) -> None:
        dataset, saved_rate = get_training_dataset(self.trainer), self.calibration.negative_rate
        if (data := get_data_module(self.trainer)) is not None:
            data.log_schema_summary()
        if self.trainer.optimizers and "lr" in (defaults := self.trainer.optimizers[0].defaults):
            self.optimizer_options["lr"] = float(defaults["lr"])  # A custom optimizer has its own.
        if not math.isclose(rate := dataset.negative_rate, saved_rate, rel_tol=1e-5):
            if self.trainer.ckpt_path is not None:
                raise SettingsError(
                    f"negative_rate is {rate:g}, but the resumed run had {saved_rate:g}. "
                    f"Set negative_rate={saved_rate:g}, or load the model and fit it without `ckpt_path`."
                )
            self.calibration.set_negative_rate(rate)
        training = self.record.setdefault("training", {})
        training.pop("refit_on", None)  # A run resumes from its training weights, which were not refit.
        training["rows"] = max(training.get("rows", 0), round(dataset.total_weight))

    # Training

    def loss(self, logits: Tensor, label: Tensor, weight: Tensor | None) -> Tensor:
        """Compute the loss of one binary label. Override this to train with a different loss.

        Args:
            logits: Shape (rows,).
            label: Shape (rows,), from 0 to 1.
            weight: Shape (rows,), or `None`. A row of weight 2 counts as two rows.

        Returns:
            The weighted mean cross-entropy, a scalar.
        """
        return losses.compute_cross_entropy(logits, label, weight)

    def compute_batch_loss(self, batch: Batch) -> Tensor:
        auxiliary_losses: list[Tensor] = []
        member_losses = [
            losses.compute_total_loss(self.calibration, logits, batch, self.loss)
            for logits in self.compute_member_logits(batch, auxiliary_losses)
        ]
        return losses.combine_member_losses(member_losses, auxiliary_losses)

    def training_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        loss = self.compute_batch_loss(batch)
        self.log_training_loss(loss.detach(), len(batch["label"]), batch_idx)
        # The ranks' partitions of a global batch can differ in total weight.
        return loss * batch["loss_scale"] if "loss_scale" in batch else loss

    # Validation and test

    def on_validation_epoch_start(self) -> None:
        self.step_outputs.clear()

    def validation_step(self, batch: Batch, batch_idx: int = 0) -> dict[str, Tensor]:
        return evaluation.run_evaluation_step(self, batch)

    on_test_epoch_start, test_step = on_validation_epoch_start, validation_step

    def on_validation_epoch_end(self) -> None:
        if not self.trainer.sanity_checking:
            evaluation.finish_evaluation_epoch(self, "val")

    def on_test_epoch_end(self) -> None:
        evaluation.finish_evaluation_epoch(self, "test")
