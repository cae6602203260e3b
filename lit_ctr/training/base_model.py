"""The part of a LightningModule that is independent of its task: saving, loading and the Trainer's hooks."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, ClassVar, Self

import lightning as L
import torch
from torch import Tensor, nn

from lit_ctr import hub
from lit_ctr import lightning_internals as internals
from lit_ctr.distributed.sharding import UNSHARDED
from lit_ctr.encoder import Encoder
from lit_ctr.nn.base_net import BaseNet
from lit_ctr.training import checkpoints, external_optimizer, registry, saving, sharding, trainer_checks
from lit_ctr.training.early_stopping import record_epoch_limit
from lit_ctr.training.ema_selection import EmaSelection
from lit_ctr.training.evaluation import can_log
from lit_ctr.training.hyperparameters import drop_private_keys, to_json_value
from lit_ctr.training.logger_names import flatten_logger_names
from lit_ctr.training.optimizer import clip_gradients
from lit_ctr.training.trainer_state import find_callback, get_callbacks

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo


class BaseModel(BaseNet, L.LightningModule):
    """The base class of `CTRModel` and `Retriever`."""

    task: ClassVar[registry.Task]
    """Whether the model scores given rows, or searches a catalog."""

    automatic: ClassVar[tuple[str, ...]] = ()
    """Options that the first build infers from the dataset."""

    callback_classes: ClassVar[tuple[type[L.Callback], ...]] = ()
    """The callbacks that are added to every Trainer. Their order has no effect on the result."""

    def __init__(self) -> None:
        super().__init__()
        self.record: dict[str, Any] = {"metrics": {}}
        """Metadata for the model card: `metrics`, and after a fit `data` and `training`."""
        self.shard_spec = UNSHARDED
        """The embedding rows that this rank stores."""
        self.inferred_options: dict[str, Any] = {}
        """The values of the `automatic` options that the user did not set."""
        self.skips_initialization = False
        """Whether new embeddings stay uninitialized, because saved weights are loaded next."""
        self.superseded_checkpoints = checkpoints.SupersededCheckpoints()
        """The checkpoints that evaluation does not load, because this model is the result of their fit."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == internals.HOOK_NAME_ATTRIBUTE:  # `nn.Module`'s checks would take a tenth of a small step.
            vars(self)[name] = value
            return
        if name == "configure_optimizers":  # LightningCLI assigns it for --optimizer.
            value = external_optimizer.wrap_configure_optimizers(self, value)
        super().__setattr__(name, value)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Yield the parameters. An unbuilt model yields a placeholder, for `LightningCLI`'s optimizer."""
        return external_optimizer.iterate_parameters(super().parameters(recurse), self.encoder is not None)

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON values."""
        return to_json_value(drop_private_keys(self.hparams))

    @property
    def description(self) -> hub.ModelDescription:
        """The class name, hyperparameters and metadata, which saves and exports store in `config.json`."""
        architecture = registry.get_registry_name(type(self))
        return hub.ModelDescription(architecture, self.hyperparameters, to_json_value(self.record))

    @property
    def is_trained(self) -> bool:
        return "training" in self.record

    @property
    def is_sharded(self) -> bool:
        return self.shard_spec.world_size > 1

    @property
    def summary_metrics(self) -> tuple[str, ...]:
        """The validation metrics that each epoch reports. The first selects the best weights."""
        raise NotImplementedError

    def compute_min_gain(self, best_score: float) -> float:
        """Return the improvement on `best_score` that resets the patience of early stopping."""
        return self.hparams["min_gain"] or 0

    def create_modules(self, encoder: Encoder) -> None:
        super().create_modules(encoder)
        internals.exclude_from_ddp(self, sharding.get_row_synced_tables(self))

    def restore_record(self, record: dict[str, Any]) -> None:
        """Replace `record` with a copy of an earlier one."""
        self.record = copy.deepcopy(record)

    # Saving and loading

    def save_pretrained(self, folder: str | Path) -> None:
        """Write the weights, encoder, config and model card to the directory `folder`, atomically.

        With `shard_tables`, every rank calls this, and rank zero writes.

        Args:
            folder: The output directory: a local path or an fsspec URL.
        """
        saving.write_model(self, partial(hub.save_model, directory=folder))

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, **options: Any) -> CommitInfo | None:
        """Upload the model to the Hugging Face Hub, in one commit.

        Args:
            repo_id: The repository, as `owner/name`. It is created if it does not exist.
            private: A vocabulary contains raw ids, so a public repository requires `private=False`.
            **options: `token`, `revision`, `subfolder` and `commit_message`.

        Returns:
            The new commit. With `shard_tables`, it is `None` on all ranks except rank zero.
        """
        return saving.write_model(self, partial(hub.push_model, repo_id=repo_id, private=private, **options))

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | Path | None = None,
        local_files_only: bool = False,
        catch_up: bool = True,
        **overrides: Any,
    ) -> Self:
        """Load a model, in evaluation mode.

        Args:
            name: A directory, a zoo name or a Hub id.
            revision: A Hub branch, tag or commit.
            subfolder: The model's directory within `name`.
            token: A Hub access token.
            cache_dir: The Hub's download cache.
            local_files_only: Read only from that cache.
            catch_up: Whether to apply the updates in the directory's event store that its files lack.
            **overrides: Replacements for training options, such as `lr`, for fine-tuning.

        Returns:
            A model of the saved class.
        """
        directory = hub.resolve_directory(
            name,
            revision=revision,
            subfolder=subfolder,
            token=token,
            cache_dir=cache_dir,
            local_files_only=local_files_only,
        )
        return saving.restore_pretrained(cls, saving.read_saved_model(directory, catch_up), name, overrides)

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: str | Path | IO[bytes],
        map_location: Any = None,
        hparams_file: str | Path | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        to_resume: bool = False,
        **overrides: Any,
    ) -> Self:
        """Load a model from a Lightning checkpoint.

        Args:
            checkpoint_path: A path, a URL or a binary file.
            map_location: The device mapping, as in `torch.load`.
            hparams_file: A YAML or CSV file whose hyperparameters replace the saved ones.
            strict: Whether the state dict's keys must match the model's exactly.
            weights_only: Unless this is `False`, no arbitrary object is unpickled, even from a URL.
            to_resume: Skip the weights of a sharded checkpoint, because each rank reads its own shard.
            **overrides: Replacements for training options, such as `lr`.

        Returns:
            A model of the saved class.
        """
        is_weights_only = weights_only is not False
        return checkpoints.load_model(
            cls, checkpoint_path, map_location, hparams_file, strict, is_weights_only, to_resume, overrides
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.write_model_state(self, checkpoint)
        trainer_checks.require_finite_weights(self)
        if (selection := find_callback(self.trainer, EmaSelection)) is not None:
            selection.write_checkpoint_weights(self.trainer, self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.restore_model_state(self, checkpoint)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        checkpoints.restore_spawn_result(self, state_dict)
        return super().load_state_dict(state_dict, strict, assign)

    # Setup

    @L.LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: L.Trainer | None) -> None:
        L.LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if isinstance(trainer, L.Trainer):
            sharding.check_trainer(trainer, self)
            # Loggers create their directories before `setup`.
            trainer_checks.check_logger_directories(trainer)
            internals.clear_previous_checkpoint_path(trainer)
            record_epoch_limit(trainer)  # No hook runs early enough.

    def configure_callbacks(self) -> list[L.Callback]:
        present = {type(callback) for callback in get_callbacks(self.trainer)}
        return [callback_class() for callback_class in self.callback_classes if callback_class not in present]

    def setup(self, stage: str) -> None:
        flatten_logger_names(self.trainer)
        # Lightning does not leave the evaluation mode of a loaded or fitted model.
        if stage == "fit" and not self.training:
            self.train()

    def on_fit_end(self) -> None:
        self.eval()

    def teardown(self, stage: str) -> None:
        if stage == "fit" and internals.is_spawned(self.trainer):
            checkpoints.attach_spawn_result(self)

    # Training

    @torch.compiler.disable
    def log_training_loss(self, loss: Tensor, row_count: int, batch_idx: int) -> None:
        """Log `loss` on an epoch's first and last batch, and every `log_every_n_steps` steps.

        Calling `self.log` on every step would add a fixed overhead to the step time.
        """
        if can_log(self) and (
            batch_idx == 0
            or self.trainer.is_last_batch
            or (self.trainer.global_step + 1) % (self.trainer.log_every_n_steps or 50) == 0
        ):
            self.log("train_loss", loss, batch_size=row_count)

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if gradient_clip_val:
            clip_gradients(
                self, self.shard_spec, gradient_clip_val, by_value=gradient_clip_algorithm == "value"
            )


from_pretrained: Callable[..., Any] = BaseModel.from_pretrained
"""Load a `CTRModel` or a `Retriever`, whichever was saved."""
