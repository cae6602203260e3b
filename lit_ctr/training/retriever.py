"""The LightningModule of every retrieval architecture."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import lightning as L
import polars as pl
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lit_ctr import lightning_internals as internals
from lit_ctr.data.retrieval.module import RetrievalDataModule
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.nn.checks import check_counts, check_non_negative
from lit_ctr.nn.erasure import erase_deleted_rows
from lit_ctr.nn.layers import disable_autocast
from lit_ctr.nn.retrieval import ItemTower, QueryTower, RetrievalNet, gather_history
from lit_ctr.nn.sampled_softmax import compute_sampled_softmax_loss
from lit_ctr.scoring.recommender import Recommender
from lit_ctr.sources import ReadOptions, Rows
from lit_ctr.training import registry, sharding, trainer_checks
from lit_ctr.training.base_model import BaseModel
from lit_ctr.training.ema_selection import EmaSelection
from lit_ctr.training.evaluation import can_log
from lit_ctr.training.optimizer import LazyAdam, create_lazy_adam
from lit_ctr.training.resuming import ExactResume
from lit_ctr.training.retrieval_metrics import RetrievalEvaluation, format_metric_name

type Batch = dict[str, Tensor]

MIN_STEPS_BEFORE_STOPPING = 100
"""On a small log, a few epochs are too few steps to tell a plateau from a slow start."""


class RetrieverSelection(EmaSelection):
    """An `EmaSelection` in which a warm start first validates its initial weights, which can then win."""

    def setup(self, trainer: L.Trainer, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._is_warm_start = stage == "fit" and bool(pl_module.record.get("training", {}).get("steps"))

    def on_after_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._is_warm_start and not trainer.ckpt_path and self._stopping.has_validation:
            internals.run_validation(trainer)
            if self._best is not None:
                self._best.epoch = 0

    def on_validation_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        if trainer.global_step < MIN_STEPS_BEFORE_STOPPING:
            self._stopping.stale_validation_count = 0
        super().on_validation_end(trainer, pl_module)


class Retriever(RetrievalNet, BaseModel):
    """The base class of every retriever. A subclass takes its own options and implements `build_network`.

    Args:
        embedding_dim: The dimension of the item and query vectors.
        dropout: The dropout probability of the tokens and of the network.
        temperature: The softmax temperature, by which the cosine of a query and an item is divided.
        lr: Adam's learning rate for the network.
        embedding_lr: The embedding tables' learning rate.
        muon_lr_factor: If positive, Muon updates the network's matrices, at this multiple of `lr`.
        weight_decay: An L2 penalty on all parameters.
        id_dropout: The fraction of items that a step embeds as if they were new, so that an item that
            `update_table` adds is retrieved from its attributes. It needs an item table.
        averaging: The span, in epochs, of the EMA of the weights that is validated and kept. 0 disables it.
        patience: Stop after this many validation runs without improvement. `None` disables early stopping.
        min_gain: The minimum relative improvement that resets `patience`. NDCG has no typical scale.
    """

    task = "retrieval"
    callback_classes = (
        trainer_checks.TrainerChecks,
        sharding.EmbeddingGradientSync,
        RetrieverSelection,
        ExactResume,
    )

    def __init__(
        self,
        embedding_dim: int = 64,
        dropout: float = 0.2,
        temperature: float = 0.05,
        lr: float = 0.005,
        embedding_lr: float = 0.01,
        muon_lr_factor: float = 4.0,
        weight_decay: float = 0.0,
        id_dropout: float = 0.2,
        averaging: float = 1.0,
        patience: int | None = 3,
        min_gain: float = 0.005,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        _validate_options(self.hparams)
        self._evaluation: RetrievalEvaluation | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.build_network is not RetrievalNet.build_network:
            registry.register_model_class(cls)

    @property
    def summary_metrics(self) -> tuple[str, ...]:
        cutoff = self._get_data_module().top_k[0]
        return format_metric_name("val", "ndcg", cutoff), format_metric_name("val", "hit_rate", cutoff)

    def compute_min_gain(self, best_score: float) -> float:
        return self.hparams["min_gain"] * abs(best_score) if math.isfinite(best_score) else 0

    # Building

    def assign_modules(self, encoder: Encoder) -> None:
        options, fields, initialize = self.hparams, encoder.tower_fields, not self.skips_initialization
        dim = options["embedding_dim"]
        self.item_tower = ItemTower(fields.item_tower.schema, dim, initialize)
        self.query_tower = QueryTower(
            fields.query_tower.schema,
            self.build_network(dim),
            dim,
            options["temperature"],
            options["dropout"],
            initialize,
        )
        self.encoder = encoder

    def configure_model(self) -> None:
        trainer = internals.get_attached_trainer(self)
        if trainer is not None and trainer.state.fn == "fit":
            encoder = self._get_data_module().encoder
            assert encoder is not None
            with torch.device("cpu"):  # Lightning makes its root device the default here.
                self.build(encoder)

    # Recommending

    @property
    def encoder(self) -> Encoder | None:
        """The fitted preprocessing, the catalog and the histories, or `None` before the model is built."""
        return self._recommender.encoder if self._recommender else None

    @encoder.setter
    def encoder(self, encoder: Encoder | None) -> None:
        towers = self.compute_item_vectors, self.compute_query_vectors
        self._recommender = None if encoder is None else Recommender(encoder, *towers)
        self._has_new_weights = False

    def recommender(self) -> Recommender:
        """Return the object that runs `recommend`, with item vectors that match the current weights."""
        encoder = self.require_encoder()
        if self._has_new_weights:
            self.encoder = encoder
        assert self._recommender is not None
        return self._recommender

    def recommend(
        self, context: Mapping[str, Any], top_k: int = 10, exclude_seen: bool = True
    ) -> pl.DataFrame:
        """Retrieve the best items of the catalog for one request.

        Args:
            context: The user's id, or `history`, a list of item ids with the oldest first. It may also have
                the request's time, the `context` columns and the user's attributes.
            top_k: The number of items to return.
            exclude_seen: Whether to leave out the items of the history.

        Returns:
            The item column, any `item_name` columns and `score`, sorted by descending `score`.
        """
        return self.recommender().recommend(context, top_k, exclude_seen)

    def observe(self, rows: Rows, options: ReadOptions | None = None) -> int:
        """Extend the users' histories, without training.

        Args:
            rows: A path, a table or a list of dicts, with the columns of the training log's events.
            options: Parsing options for text files.

        Returns:
            The number of rows that had not been observed before.
        """
        return self.recommender().observe(rows, options)

    def update_table(
        self, key: str | tuple[str, ...], rows: Rows, options: ReadOptions | None = None
    ) -> None:
        """Insert or replace rows of a feature table, without training. A new item joins the catalog.

        Args:
            key: The table's join key.
            rows: A path, a table or a list of dicts.
            options: Parsing options for text files.
        """
        self.recommender().update_table(key, rows, options)

    def delete_entity(self, column: str, values: Any) -> None:
        """Delete ids from the histories, the catalog, the vocabulary, the embeddings and the feature tables.

        Args:
            column: The id column, such as the user's.
            values: One id, or an iterable of ids. An unknown id is ignored.
        """
        self.recommender().delete_entity(column, values)
        erase_deleted_rows(self, self.require_encoder())

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        result = super().load_state_dict(state_dict, strict, assign)
        self._has_new_weights = True
        return result

    # Training

    def configure_optimizers(self) -> LazyAdam:
        options = self.hparams
        table_options = {"lr": options["embedding_lr"], "weight_decay": options["weight_decay"]}
        return create_lazy_adam(self, self.trainer, self.query_tower.network, options["lr"], table_options)

    def on_train_start(self) -> None:
        data = self._get_data_module()
        assert data.prepared is not None
        if data.prepared.encoder.digest != self.require_encoder().digest:
            raise DataError(
                f"The checkpoint {self.trainer.ckpt_path} was trained on a different training set, and "
                "resuming requires the same one. To fine-tune on new rows, load the model and fit it again."
            )
        if not self.trainer.ckpt_path:
            training = {"rows": len(data.prepared.train.events)}
            self.record = self.record | {
                "metrics": {},
                "evaluation": {},
                "data": data.data_config,
                "training": training,
            }

    def training_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        self._has_new_weights, item_ids = True, batch["item_ids"]
        if self.item_tower.attributes is not None:
            is_cold = torch.rand(len(item_ids), 1, device=item_ids.device) < self.hparams["id_dropout"]
            item_ids = torch.where(is_cold, batch["cold_item_ids"], item_ids)
        item_vectors = self.item_tower(item_ids, batch["item_dense"])
        queries = self._embed_queries(gather_history(item_vectors, batch["inputs"]), batch, last_only=False)
        positives, negatives = (
            item_vectors.index_select(0, batch[name].flatten()) for name in ("targets", "negatives")
        )
        loss = compute_sampled_softmax_loss(
            queries, positives, negatives, batch["log_probabilities"], batch["is_excluded"]
        )
        self.log_training_loss(loss.detach(), len(queries), batch_idx)
        return loss

    def on_fit_end(self) -> None:
        super().on_fit_end()
        name, metrics = self.summary_metrics[0], self.record["metrics"]
        baseline = metrics.get(name.replace("_", "_popularity_", 1))
        if baseline and metrics[name] < baseline and not trainer_checks.is_debug_run(self.trainer):
            rank_zero_warn(
                f"The model is worse than recommending the most popular items: its {name} is "
                f"{metrics[name]:.4f}, and theirs is {baseline:.4f}. Train for longer, or on more events."
            )

    # Validation and test

    def on_validation_epoch_start(self) -> None:
        self._start_evaluation(self.trainer.val_dataloaders)

    def on_test_epoch_start(self) -> None:
        self._start_evaluation(self.trainer.test_dataloaders)

    def validation_step(self, batch: Batch, batch_idx: int = 0) -> None:
        assert self._evaluation is not None
        history = gather_history(self._evaluation.item_vectors, batch["items"])
        queries = self._embed_queries(history, batch, last_only=True)
        with disable_autocast(queries):
            self._evaluation.add_batch(queries, batch)

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        self._finish_evaluation("val", self.trainer.val_dataloaders)

    def on_test_epoch_end(self) -> None:
        self._finish_evaluation("test", self.trainer.test_dataloaders)

    def _start_evaluation(self, loader: Any) -> None:
        self._get_data_module()
        self._evaluation = RetrievalEvaluation(self.embed_items(loader.item_inputs), loader.top_k)

    def _finish_evaluation(self, split: str, loader: Any) -> None:
        evaluation, self._evaluation = self._evaluation, None
        if evaluation is None or self.trainer.sanity_checking:
            return
        evaluation.totals = self.trainer.strategy.reduce(evaluation.totals, reduce_op="sum")
        metrics = evaluation.compute_means(split)
        retained = {
            name: value for name, value in self.record["metrics"].items() if not name.startswith(split)
        }
        self.record["metrics"] = retained | metrics
        self.record.setdefault("evaluation", {})[split] = {
            "users": int(evaluation.totals[0]),
            "exclude_seen": bool(loader.exclude_seen),
            "is_held_out": not loader.evaluation.is_observed,
        }
        for name, value in metrics.items() if can_log(self) else ():
            # The value is equal on all ranks, so the reduction does not change it.
            self.log(name, value, prog_bar=name in self.summary_metrics, sync_dist=True, reduce_fx="max")

    def _embed_queries(self, history: Tensor, batch: Batch, last_only: bool) -> Tensor:
        return self.query_tower(
            history, batch["gaps"], batch["segments"], batch["ids"], batch["dense"], last_only
        )

    def _get_data_module(self) -> RetrievalDataModule:
        if not isinstance(data := getattr(self.trainer, "datamodule", None), RetrievalDataModule):
            raise SettingsError(
                f"{type(self).__name__} needs a RetrievalDataModule, as in `trainer.fit(model, data)`, but "
                f"the Trainer has {'dataloaders' if data is None else type(data).__name__}."
            )
        return data


def _validate_options(options: Mapping[str, Any]) -> None:
    if not (isinstance(dim := options["embedding_dim"], Integral) and int(dim) >= 1):
        raise SettingsError(f"embedding_dim must be a positive integer, not {dim!r}.")
    for name in (
        "lr",
        "embedding_lr",
        "muon_lr_factor",
        "weight_decay",
        "averaging",
        "min_gain",
        "temperature",
    ):
        check_non_negative(name, options[name])
    if not options["temperature"]:
        raise SettingsError(f"temperature must be positive, not {options['temperature']!r}.")
    for name in ("dropout", "id_dropout"):
        if not (isinstance(rate := options[name], Real) and 0 <= float(rate) < 1):
            raise SettingsError(f"{name} must be at least 0 and less than 1, not {rate!r}.")
    check_counts(patience=options["patience"])
