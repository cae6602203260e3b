"""Lazy Adam, whose cost per step is proportional to the batch size and independent of the table size."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lit_ctr import lightning_internals as internals
from lit_ctr.distributed.sharding import UNSHARDED, ShardSpec
from lit_ctr.errors import SettingsError
from lit_ctr.nn import default_sizes
from lit_ctr.nn.base_net import BaseNet
from lit_ctr.nn.embedding_table import RowGradient, coalesce_gradient
from lit_ctr.training.ema import advance_ema, compute_ema_decay, update_ema
from lit_ctr.training.muon import MIN_BATCH_SIZE, apply_muon, compute_lr_decay, select_matrices
from lit_ctr.training.trainer_state import get_training_dataset

if TYPE_CHECKING:
    from lit_ctr.training.base_model import BaseModel
    from lit_ctr.training.module import CTRModel

EMBEDDING_LR_FACTOR = 2
MAX_EMA_EPOCH_STEPS = 500
"""`averaging` counts an epoch as at most this many steps. This bounds the lag of the EMA."""


type Gradient = Tensor | RowGradient


class ParameterUpdate(NamedTuple):
    """A parameter with its gradient, and its optimizer state, which is empty before the first update."""

    weight: Tensor
    gradient: Gradient
    state: dict[str, Tensor]
    uses_muon: bool = False


class LazyAdam(torch.optim.Optimizer):
    """Adam for dense gradients, and lazy Adam for sparse ones, which updates only the rows in the batch.

    When a row is next updated, its `weight_decay` is multiplied by the number of steps since its last
    update, so a rare row gets the same total penalty as with dense updates. Its EMA is exact.

    Args:
        params: Parameters or parameter groups. Muon updates the matrices at a group's `muon_indices`, with
            `muon_lr_factor` times the group's learning rate.
        lr: The learning rate.
        weight_decay: The coefficient of an L2 penalty, which is added to the gradient.
        ema_steps: The span of the EMA of the weights, in steps. 1 or less disables it.
    """

    def __init__(
        self, params: Iterable[Any], lr: float = 1e-3, weight_decay: float = 0.0, ema_steps: float = 0.0
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "betas": (0.9, 0.999), "eps": 1e-8}
        defaults |= {"muon_indices": (), "muon_lr_factor": 0.0}
        # `fused` makes `load_state_dict` keep step counts on the parameters' device.
        super().__init__(params, {**defaults, "ema_decay": compute_ema_decay(ema_steps), "fused": True})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            updates = [
                ParameterUpdate(
                    weight, _read_gradient(weight), self.state[weight], index in group["muon_indices"]
                )
                for index, weight in enumerate(group["params"])
                if weight.grad is not None
            ]
            if updates:
                apply_updates(updates, group)
        return loss


@torch.no_grad()
def apply_updates(updates: Sequence[ParameterUpdate], group: dict[str, Any]) -> None:
    """Apply one step of `LazyAdam`, in place and without host synchronization.

    Args:
        updates: The parameters of one group.
        group: The group's options. Its `lr` may be a scalar tensor.
    """
    for update in updates:
        if not update.state:
            _initialize_state(update, group)
    dense_updates = [update for update in updates if isinstance(update.gradient, Tensor)]
    if adam_updates := [update for update in dense_updates if not update.uses_muon]:
        _apply_adam(adam_updates, group, group["weight_decay"])
    if muon_updates := [update for update in dense_updates if update.uses_muon]:
        _apply_muon(muon_updates, group)
    if dense_updates and group["ema_decay"]:
        averages = [update.state["ema"] for update in dense_updates]
        update_ema(averages, [update.weight for update in dense_updates], group["ema_decay"])
    for update in updates:
        if isinstance(update.gradient, RowGradient):
            _update_rows(update.weight, update.gradient, update.state, group)


def _apply_muon(updates: Sequence[ParameterUpdate], group: dict[str, Any]) -> None:
    weights = [update.weight for update in updates]
    gradients = [get_gradient_values(update.gradient) for update in updates]
    if group["weight_decay"]:
        gradients = list(torch._foreach_add(gradients, weights, alpha=group["weight_decay"]))
    steps = [update.state["step"] for update in updates]
    torch._foreach_add_(steps, 1)
    lr = group["lr"] * group["muon_lr_factor"] * compute_lr_decay(steps[0])
    apply_muon(weights, gradients, [update.state["exp_avg"] for update in updates], lr)


def _initialize_state(update: ParameterUpdate, group: dict[str, Any]) -> None:
    weight, gradient, state, uses_muon = update
    state["step"] = torch.zeros((), device=weight.device)
    state["exp_avg"] = torch.zeros_like(weight)
    if not uses_muon:
        state["exp_avg_sq"] = torch.zeros_like(weight)
    if group["ema_decay"]:
        state["ema"] = torch.zeros_like(weight)
    if isinstance(gradient, RowGradient):
        state["last_update_step"] = weight.new_zeros(len(weight), 1)


def _update_rows(
    table: Tensor, gradient: RowGradient, state: dict[str, Tensor], group: dict[str, Any]
) -> None:
    full_tensors = {"weight": table, **{name: tensor for name, tensor in state.items() if name != "step"}}
    rows = {name: tensor.index_select(0, gradient.indices) for name, tensor in full_tensors.items()}

    idle_steps, ema_decay = state["step"] - rows["last_update_step"], group["ema_decay"]
    values = gradient.values.addcmul(rows["weight"], idle_steps + 1, value=group["weight_decay"])
    if ema_decay:
        advance_ema(rows["ema"], rows["weight"], ema_decay, idle_steps)
    row_update = ParameterUpdate(rows["weight"], values, {**rows, "step": state["step"]})
    _apply_adam([row_update], group, weight_decay=0.0)
    if ema_decay:
        advance_ema(rows["ema"], rows["weight"], ema_decay, 1)
    rows["last_update_step"].copy_(state["step"])

    for name, tensor in full_tensors.items():
        tensor.index_copy_(0, gradient.indices, rows[name])


def _apply_adam(updates: Sequence[ParameterUpdate], group: dict[str, Any], weight_decay: float) -> None:
    """Update the weights, moments and step counts of `updates` in place."""
    weights = [update.weight for update in updates]
    gradients = [get_gradient_values(update.gradient).contiguous() for update in updates]
    means, squares, steps = (
        [update.state[name] for update in updates] for name in ("exp_avg", "exp_avg_sq", "step")
    )
    beta1, beta2 = group["betas"]
    torch._foreach_add_(steps, 1)
    if not torch.compiler.is_compiling():
        # The kernel of `torch.optim.Adam(fused=True)`, without its slow Python wrapper.
        torch._fused_adam_(
            weights, gradients, means, squares, [], steps, amsgrad=False, maximize=False,
            lr=group["lr"], beta1=beta1, beta2=beta2, weight_decay=weight_decay, eps=group["eps"],
        )  # fmt: skip
        return
    # That kernel cannot be traced with a tensor `lr`, and the compiler fuses these operations itself.
    for weight, gradient, mean, square, step in zip(weights, gradients, means, squares, steps, strict=True):
        gradient = gradient + weight_decay * weight
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        denominator = (square / (1 - beta2**step)).sqrt() + group["eps"]
        weight.sub_(group["lr"] / (1 - beta1**step) * mean / denominator)


def compute_default_embedding_l2(total_weight: float, has_time: bool) -> float:
    """Return the default `embedding_l2` for a training set whose row weights sum to `total_weight`.

    It is a fixed prior relative to the mean loss, so it is inversely proportional to `total_weight`. It is
    stronger with a time column (`has_time`), where point-in-time features explain part of each id's effect.
    """
    return min((100 if has_time else 50) / total_weight, 5e-3)


def build_optimizer(model: CTRModel, trainer: L.Trainer) -> LazyAdam:
    """Create a `LazyAdam` from `model.hparams`, with the embedding tables in its second parameter group."""
    options = model.hparams
    lr, weight_decay = default_sizes.apply_defaults(options)["lr"], options["weight_decay"]
    embedding_lr, embedding_l2 = options["embedding_lr"], options["embedding_l2"]
    if embedding_lr is None:
        # The contrastive loss depends only on the direction of an embedding, which large steps randomize.
        embedding_lr = lr if options["pooling"] == "contrastive" else lr * EMBEDDING_LR_FACTOR
    if embedding_l2 is None:
        dataset = get_training_dataset(trainer)
        embedding_l2 = compute_default_embedding_l2(
            dataset.total_weight, has_time=dataset.encoder.point_in_time_view is not None
        )
    model.optimizer_options = {"embedding_lr": embedding_lr, "embedding_l2": embedding_l2}

    table_options = {"lr": embedding_lr, "weight_decay": weight_decay + embedding_l2}
    return create_lazy_adam(model, trainer, model.network, lr, table_options)


def create_lazy_adam(
    model: BaseModel, trainer: L.Trainer, network: nn.Module, lr: float, table_options: dict[str, float]
) -> LazyAdam:
    """Create a `LazyAdam` whose second parameter group has the embedding tables.

    Args:
        model: Has the parameters, and the options `averaging`, `muon_lr_factor` and `weight_decay`.
        trainer: The running Trainer.
        network: The submodule whose matrices Muon may update.
        lr: The learning rate of the first group.
        table_options: The `lr` and `weight_decay` of the second group.
    """
    options, loader = model.hparams, internals.get_training_loader(trainer)
    table_weights, other_weights = _partition_parameters(model)
    steps_per_epoch = len(loader) / trainer.accumulate_grad_batches
    ema_epochs = 0 if internals.is_overfitting(trainer) else options["averaging"]
    ema_steps = ema_epochs * min(steps_per_epoch, MAX_EMA_EPOCH_STEPS)
    muon_lr_factor = options["muon_lr_factor"] or 0.0
    has_large_batches = (getattr(loader, "batch_size", None) or MIN_BATCH_SIZE) >= MIN_BATCH_SIZE
    matrices = dict.fromkeys(select_matrices(network) if muon_lr_factor and has_large_batches else ())
    muon_indices = tuple(index for index, weight in enumerate(other_weights) if weight in matrices)
    network_group = {"params": other_weights, "muon_indices": muon_indices, "muon_lr_factor": muon_lr_factor}
    table_group = {"params": table_weights, **table_options}
    return LazyAdam([network_group, table_group], lr, options["weight_decay"], ema_steps)


def add_plateau_scheduler(optimizer: LazyAdam, patience: int, trainer: L.Trainer) -> dict[str, Any]:
    """Return a config that divides the learning rates by ten after `patience` epochs without improvement."""
    if trainer.barebones or not internals.get_validation_loader(trainer):
        raise SettingsError(
            f"lr_patience={patience} monitors val_auc, which this fit does not log. Provide a validation "
            "set, or set lr_patience=None."
        )
    if trainer.check_val_every_n_epoch is None:
        raise SettingsError(
            f"lr_patience={patience} counts epochs, so the Trainer's check_val_every_n_epoch cannot be None. "
            "Set check_val_every_n_epoch=1, or lr_patience=None."
        )
    # The scheduler acts one epoch after its patience is exhausted.
    scheduler = ReduceLROnPlateau(optimizer, mode="max", factor=0.1, patience=patience - 1, threshold=0)
    schedule = {"monitor": "val_auc", "frequency": trainer.check_val_every_n_epoch}
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **schedule}}


def clip_gradients(net: BaseNet, shard_spec: ShardSpec, limit: float, by_value: bool) -> None:
    """Clip the `grad` of all parameters together, as `torch.nn.utils` would if dense and unsharded."""
    table_gradients, other_gradients = (
        [get_gradient_values(_read_gradient(weight)) for weight in weights if weight.grad is not None]
        for weights in _partition_parameters(net)
    )
    clip_tensors(other_gradients, limit, by_value, table_gradients, shard_spec)


def clip_tensors(
    tensors: list[Tensor],
    limit: float,
    by_value: bool,
    sharded_tensors: Sequence[Tensor] = (),
    shard_spec: ShardSpec = UNSHARDED,
) -> None:
    """Clip each element, or else the total norm, of `tensors` and `sharded_tensors` to `limit`, in place."""
    all_tensors = [*sharded_tensors, *tensors]
    if by_value:
        for tensor in all_tensors:
            tensor.clamp_(-limit, limit)
        return
    squared_norm = get_total_norm(tensors) ** 2
    if sharded_tensors:
        squared_norm = squared_norm + shard_spec.all_reduce_sum(get_total_norm(sharded_tensors) ** 2)
    torch._foreach_mul_(all_tensors, (limit / (squared_norm.sqrt() + 1e-6)).clamp(max=1))


def get_gradient_values(gradient: Gradient) -> Tensor:
    """Return `gradient` if it is dense, and otherwise the values of its rows."""
    return gradient.values if isinstance(gradient, RowGradient) else gradient


def _read_gradient(weight: Any) -> Gradient:
    """Return `weight.grad`. A sparse one is coalesced, and shares its values with the result."""
    if not weight.grad.is_sparse:
        return weight.grad
    weight.grad = coalesce_gradient(weight.grad)
    return RowGradient(weight.grad._indices()[0], weight.grad._values())


def _partition_parameters(net: BaseNet) -> tuple[list[Tensor], list[Tensor]]:
    """Return the weights of the embedding tables, and all other parameters."""
    table_weights: dict[Tensor, None] = dict.fromkeys(table.weight for table in net.get_tables().values())
    return list(table_weights), [weight for weight in net.parameters() if weight not in table_weights]
