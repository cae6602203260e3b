"""Embedding tables in distributed training: replicated or sharded, with gradients synchronized by row."""

# The hooks narrow `pl_module` to BaseModel, the only module that installs this callback.
# mypy: disable-error-code="override"

from typing import TYPE_CHECKING, Any

import lightning as L
from lightning.pytorch.strategies import DDPStrategy
from torch import distributed

from lit_ctr import lightning_internals as internals
from lit_ctr.distributed.sharding import ShardSpec
from lit_ctr.errors import SettingsError
from lit_ctr.nn.embedding_table import FusedEmbeddingTable, exchange_gradients

if TYPE_CHECKING:
    from lit_ctr.training.base_model import BaseModel

TABLE_KEY_PREFIX = "embedding.tables."
TABLE_STATES_KEY = "table_states"
"""In a checkpoint: the indices of the tables among the optimizer's parameters."""


def check_trainer(trainer: L.Trainer, model: BaseModel) -> None:
    """Reject a Trainer that would mismatch the shards or deadlock, before it starts any process."""
    shard_count, world_size = model.shard_spec.world_size, trainer.world_size
    if shard_count == 1 and not (model.hparams.get("shard_tables") and world_size > 1):
        return
    if shard_count not in (1, world_size):
        problem = f"split this model over {shard_count} ranks, but this Trainer's world size is {world_size}"
    elif not isinstance(trainer.strategy, DDPStrategy) or internals.is_spawned(trainer):
        problem = "needs strategy='ddp', whose processes keep running after the fit to save their shards"
    elif trainer.lightning_module is not model:
        problem = "needs the model itself in the Trainer, not a module that wraps it"
    else:
        return
    raise SettingsError(
        f"shard_tables {problem}. For replicated tables, create or load the model with shard_tables=False."
    )


def get_row_synced_tables(model: BaseModel) -> dict[str, FusedEmbeddingTable]:
    """Return the tables whose gradients are synchronized row by row, instead of by DDP."""
    return {name: tables for name, tables in model.get_tables().items() if tables.sparse or model.is_sharded}


def shard_model(trainer: L.Trainer, model: BaseModel) -> None:
    """Keep only this rank's embedding rows, if `shard_tables` applies. Idempotent."""
    if model.hparams.get("shard_tables") and trainer.world_size > 1 and not model.is_sharded:
        model.shard_spec = ShardSpec(
            trainer.global_rank, trainer.world_size, str(trainer.strategy.root_device)
        )
        for tables in model.get_tables().values():
            tables.shard_(model.shard_spec)
        internals.exclude_from_ddp(model, get_row_synced_tables(model))


def discard_pending_gradients(model: BaseModel) -> None:
    """Drop the gradients of an incomplete accumulation, so that they do not reach a later step."""
    for tables in model.get_tables().values():
        tables.pending_gradients.clear()


class EmbeddingGradientSync(L.Callback):
    """Synchronizes the embedding tables instead of DDP, which would all-reduce every row."""

    def setup(self, trainer: L.Trainer, pl_module: BaseModel, stage: str) -> None:
        shard_model(trainer, pl_module)

    def on_fit_start(self, trainer: L.Trainer, pl_module: BaseModel) -> None:
        if trainer.world_size > 1 and not pl_module.is_sharded:
            for tables in get_row_synced_tables(pl_module).values():
                distributed.broadcast(tables.weight.detach(), src=0)

    def on_train_end(self, trainer: L.Trainer, pl_module: BaseModel) -> None:
        discard_pending_gradients(pl_module)

    def on_exception(self, trainer: L.Trainer, pl_module: BaseModel, exception: BaseException) -> None:
        discard_pending_gradients(pl_module)

    def on_after_backward(self, trainer: L.Trainer, pl_module: BaseModel) -> None:
        # This precedes fp16's overflow check, so that all ranks skip a step if any rank overflows.
        if trainer.world_size > 1 and not internals.is_accumulating(trainer):
            exchange_gradients(get_row_synced_tables(pl_module).values())

    def on_validation_start(self, trainer: L.Trainer, pl_module: BaseModel) -> None:
        if not pl_module.is_sharded:
            return
        local_count = trainer.num_val_batches
        if trainer.testing or trainer.predicting:
            local_count = trainer.num_test_batches if trainer.testing else trainer.num_predict_batches
        distributed.all_gather_object(batch_counts := [local_count] * trainer.world_size, local_count)
        if any(count != local_count for count in batch_counts):
            raise SettingsError(
                f"shard_tables needs the same number of batches on every rank, not {batch_counts}. "
                "Pass a CTRDataModule."
            )

    on_test_start = on_predict_start = on_validation_start  # type: ignore[assignment]

    def on_save_checkpoint(
        self, trainer: L.Trainer, pl_module: BaseModel, checkpoint: dict[str, Any]
    ) -> None:
        """Record which optimizer states belong to tables, because any checkpoint may be sharded on load."""
        table_weights = {tables.weight for tables in pl_module.get_tables().values()}
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        weights = [weight for group in groups for weight in group["params"]]
        checkpoint[TABLE_STATES_KEY] = [
            index for index, weight in enumerate(weights) if weight in table_weights
        ]

    def on_load_checkpoint(
        self, trainer: L.Trainer, pl_module: BaseModel, checkpoint: dict[str, Any]
    ) -> None:
        if pl_module.is_sharded and trainer.state.fn == "fit" and TABLE_STATES_KEY not in checkpoint:
            raise SettingsError(
                f"The checkpoint {trainer.ckpt_path} has no {TABLE_STATES_KEY!r} key, which "
                "shard_tables=True requires. Resume it with shard_tables=False."
            )
