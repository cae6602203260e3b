"""The choice between Lightning's automatic optimization and a fused, compiled or captured step."""

# The hooks narrow `pl_module` to CTRModel, the only module that installs this callback.
# mypy: disable-error-code="override"

from functools import partial
from typing import TYPE_CHECKING, Any

import lightning as L
import torch
from lightning.pytorch.plugins.precision import MixedPrecision, Precision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor

from lit_ctr import lightning_internals as internals
from lit_ctr.errors import SettingsError
from lit_ctr.nn.net import Batch
from lit_ctr.training.fused_step import FusedStep, StepOptions
from lit_ctr.training.optimizer import LazyAdam
from lit_ctr.training.static_step import StaticStep
from lit_ctr.training.trainer_checks import require_finite_loss
from lit_ctr.training.trainer_state import get_callbacks

if TYPE_CHECKING:
    from lit_ctr.training.module import CTRModel

_CALLBACK_HOOKS = (
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_before_zero_grad",
)
_MODULE_HOOKS = (
    *_CALLBACK_HOOKS,
    *("training_step", "backward", "configure_gradient_clipping", "optimizer_step", "optimizer_zero_grad"),
)
"""A fused step calls none of these hooks."""


class StepSelection(internals.TrainBoundaryCallback):
    """Replaces Lightning's automatic optimization with a `FusedStep`, unless the fit depends on the former.

    Attributes:
        step: The running fit's step, or None if it is Lightning's.
    """

    step: FusedStep | StaticStep | None = None

    def on_after_train_start(self, trainer: L.Trainer, pl_module: CTRModel) -> None:
        self._select_step(trainer, pl_module)

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: CTRModel, batch: Any, batch_idx: int
    ) -> None:
        # A callback may change the accumulation or the optimizer between two epochs.
        if batch_idx == 0 and self.step is not None and not self._is_step_current(trainer, pl_module):
            self._select_step(trainer, pl_module)

    def on_train_end(self, trainer: L.Trainer, *args: Any) -> None:
        self.step = None
        internals.replace_train_step(trainer, None)

    on_exception = on_train_end  # type: ignore[assignment]

    def _is_step_current(self, trainer: L.Trainer, model: CTRModel) -> bool:
        return trainer.optimizers == [self._optimizer] and find_fusion_obstacle(trainer, model) is None

    def _select_step(self, trainer: L.Trainer, model: CTRModel) -> None:
        self.on_train_end(trainer)
        if (obstacle := find_fusion_obstacle(trainer, model)) is not None:
            for option in ("compile_step", "cuda_graph"):
                if model.hparams[option]:
                    raise SettingsError(f"{option}=True does not support {obstacle}. Remove one of the two.")
            return
        self.step = step = _create_step(trainer, model)
        self._optimizer = trainer.optimizers[0]
        model.zero_grad()  # The optimizer's own `step` would apply the gradients of an earlier step again.

        def run_step(batch: Batch, batch_index: int) -> Tensor:
            loss = step(batch)
            require_finite_loss(trainer, loss)
            model.log_training_loss(loss, len(batch["label"]), batch_index)
            return loss

        internals.replace_train_step(trainer, run_step)


def find_fusion_obstacle(trainer: L.Trainer, model: CTRModel) -> str | None:
    """Return the feature of a fit that needs Lightning's automatic optimization, or None if there is none."""
    precision_plugin = trainer.precision_plugin
    obstacles = {
        "distributed training": type(trainer.strategy) is not SingleDeviceStrategy,
        "manual optimization": not model.automatic_optimization,
        "a custom optimizer": [type(optimizer) for optimizer in trainer.optimizers] != [LazyAdam],
        "accumulate_grad_batches": trainer.accumulate_grad_batches != 1,
        f"precision={trainer.precision!r}": type(precision_plugin) not in (Precision, MixedPrecision)
        or getattr(precision_plugin, "scaler", None) is not None,
        "detect_anomaly": internals.detects_anomalies(trainer),
        "torch.compile(model)": internals.is_compiled(model),
    }
    for owner, hook_names in [
        (model, _MODULE_HOOKS),
        *((c, _CALLBACK_HOOKS) for c in get_callbacks(trainer)),
    ]:
        for hook_name in hook_names:
            obstacles[f"the hook {type(owner).__name__}.{hook_name}"] = _is_custom_hook(owner, hook_name)
    return next((name for name, is_present in obstacles.items() if is_present), None)


def _create_step(trainer: L.Trainer, model: CTRModel) -> FusedStep | StaticStep:
    optimizer = trainer.optimizers[0]
    assert isinstance(optimizer, LazyAdam)
    options = StepOptions(
        autocast_dtype=torch.bfloat16 if trainer.precision == "bf16-mixed" else None,
        clip_limit=trainer.gradient_clip_val,
        clips_by_value=trainer.gradient_clip_algorithm == "value",
    )
    step = FusedStep(model, optimizer, options, partial(require_finite_loss, trainer))
    compiles = model.hparams["compile_step"]
    captures = model.hparams["cuda_graph"] and model.device.type == "cuda"
    return StaticStep(step, compiles, captures) if compiles or captures else step


def _is_custom_hook(owner: object, hook_name: str) -> bool:
    """Return whether the hook is defined neither by Lightning's base classes nor by this package."""
    module_name = getattr(getattr(owner, hook_name), "__module__", None) or ""
    return not module_name.startswith(
        ("lit_ctr.", "lightning.pytorch.core.", "lightning.pytorch.callbacks.callback")
    )
