"""The `--optimizer` and `--lr_scheduler` options of `fit`."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning as L
from jsonargparse import Namespace
from lightning.pytorch.cli import instantiate_class
from lightning.pytorch.utilities import rank_zero_only
from torch.optim import Optimizer

from lit_ctr.errors import SettingsError
from lit_ctr.training.base_model import BaseModel
from lit_ctr.training.external_optimizer import enable_dense_gradients
from lit_ctr.utils.logging import log_info

type ClassSpec = dict[str, Any]
"""`{"class_path": ..., "init_args": ...}`."""

_CHECKPOINT_KEY = "cli_optimizer_options"
_DEFAULT_OPTIMIZER_OPTIONS = (
    "optimizer",
    "lr",
    "embedding_lr",
    "weight_decay",
    "embedding_l2",
    "averaging",
    "lr_patience",
)


def get_optimizer_specs(config: Namespace) -> dict[str, ClassSpec | None]:
    """Return the specs of `optimizer` and `lr_scheduler` in `config`, with None for an unset option."""
    specs: dict[str, ClassSpec | None] = {}
    for name in ("optimizer", "lr_scheduler"):
        if spec := config.as_dict().get(name):
            init_args = spec.get("init_args", {}) | spec.get("dict_kwargs", {})
            specs[name] = {"class_path": spec["class_path"], "init_args": init_args}
        else:
            specs[name] = None
    return specs


def override_configure_optimizers(
    model: BaseModel, specs: dict[str, ClassSpec | None], configure_optimizers: Callable[..., Any]
) -> None:
    """Make `model` train with the optimizer and scheduler in `specs`, if either is set.

    `LightningCLI` would instantiate them immediately, and would ignore a scheduler without an optimizer.
    Here they are instantiated once the model is built, and a scheduler also applies to the default optimizer.

    Args:
        model: The model to modify.
        specs: The result of `get_optimizer_specs`.
        configure_optimizers: `LightningCLI.configure_optimizers`, which formats the result for the Trainer.
    """
    if not any(specs.values()):
        return
    if specs["optimizer"]:
        ignored_options = ", ".join(f"--model.{name}" for name in _DEFAULT_OPTIMIZER_OPTIONS)
        rank_zero_only(log_info)(
            f"--optimizer replaces the default optimizer and its options: {ignored_options}."
        )
    vars(model)["configure_optimizers"] = partial(_create_optimizers, model, specs, configure_optimizers)


def _create_optimizers(
    model: BaseModel, specs: dict[str, ClassSpec | None], configure_optimizers: Callable[..., Any]
) -> Any:
    if specs["optimizer"]:
        optimizer = instantiate_class(model.parameters(), specs["optimizer"])
        enable_dense_gradients(optimizer)
    else:
        optimizer = type(model).configure_optimizers(model)
        if not isinstance(optimizer, Optimizer):
            raise SettingsError(
                f"--lr_scheduler is set, but the model configures its own scheduler (--model.lr_patience is "
                f"{model.hparams['lr_patience']}). Unset one of them, or also pass --optimizer."
            )
    scheduler = instantiate_class(optimizer, specs["lr_scheduler"]) if specs["lr_scheduler"] else None
    return configure_optimizers(model, optimizer, scheduler)


class OptimizerResumeCheck(L.Callback):
    """Rejects a resume with different optimizer options, which the restored state would silently override."""

    def __init__(self, specs: dict[str, ClassSpec | None]) -> None:
        self.specs = json.loads(json.dumps(specs, default=lambda value: type(value).__name__))

    def on_save_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[_CHECKPOINT_KEY] = self.specs

    def on_load_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        for name, saved_spec in checkpoint.get(_CHECKPOINT_KEY, {}).items():
            if trainer.state.fn == "fit" and self.specs[name] != saved_spec:
                raise SettingsError(
                    f"--{name} is {self.specs[name]}, but the resumed run had {saved_spec}. Resume with that "
                    "run's config.yaml, or use --pretrained instead of --ckpt_path."
                )
