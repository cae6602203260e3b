"""Support for optimizers that a `LightningCLI` selects with `--optimizer`.

`LightningCLI` constructs the optimizer from `model.parameters()` and assigns `model.configure_optimizers`.
It does so before the data is read, so before a model has parameters. An unbuilt model therefore yields a
placeholder parameter, which is replaced with the real parameters when the Trainer requests the optimizer.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer, SparseAdam

from lit_ctr.errors import SettingsError


class _PlaceholderGradient:
    """Raises on any attribute access, such as the `is_sparse` check in an optimizer's step."""

    def __getattr__(self, name: str) -> NoReturn:
        raise SettingsError(
            "model.parameters() was called before the model was built, so it returned only a placeholder. "
            "Call `model.build(data.prepare())` before creating an optimizer."
        )


class _PlaceholderParameter(nn.Parameter):
    """An empty parameter that raises in an optimizer step, which would otherwise be a silent no-op."""

    @property
    def grad(self) -> Any:
        return _PlaceholderGradient()

    @grad.setter
    def grad(self, value: Any) -> None:
        """Ignore the assignment, so that `zero_grad` succeeds."""


def iterate_parameters(parameters: Iterator[nn.Parameter], is_built: bool) -> Iterator[nn.Parameter]:
    """Yield `parameters`, followed by a placeholder if `is_built` is false."""
    yield from parameters
    if not is_built:
        yield _PlaceholderParameter(torch.empty(0))


def wrap_configure_optimizers(model: nn.Module, method: Any) -> Any:
    """Defer parameter binding in a `configure_optimizers` method that `LightningCLI` assigns.

    Args:
        model: The model that `method` is being assigned to.
        method: The assigned value.

    Returns:
        A picklable callable that binds the optimizer to the current parameters of `model` and then calls
        `method`, or `method` itself if `LightningCLI` did not create it.
    """
    function = getattr(method, "__func__", None)
    if isinstance(function, partial) and isinstance(function.keywords.get("optimizer"), Optimizer):
        return partial(_configure_optimizers, model, function)
    return method


def enable_dense_gradients(optimizer: Optimizer) -> None:
    """Make `optimizer` convert the sparse gradients of embedding tables to dense ones before each update.

    Raises:
        SettingsError: If `optimizer` supports only sparse gradients.
    """
    if isinstance(optimizer, SparseAdam):
        raise SettingsError(
            "--optimizer is SparseAdam, which cannot update the dense layers. Omit --optimizer: the default "
            "optimizer applies sparse Adam updates to the embedding tables."
        )
    optimizer.register_step_pre_hook(_densify_before_step)


def _configure_optimizers(model: nn.Module, function: partial[Any]) -> Any:
    optimizer = function.keywords["optimizer"]
    _bind_parameters(optimizer, list(model.parameters()))
    enable_dense_gradients(optimizer)
    return function(model)


def _bind_parameters(optimizer: Optimizer, parameters: list[nn.Parameter]) -> None:
    """Replace the optimizer's parameters in place, because the scheduler holds a reference to it."""
    optimizer.param_groups[0]["params"][:] = parameters
    if optimizer.state:  # Some constructors, such as Adagrad's, allocate per-parameter state.
        accepted_names = inspect.signature(type(optimizer)).parameters
        arguments = {name: value for name, value in optimizer.defaults.items() if name in accepted_names}
        optimizer.state = type(optimizer)(parameters, **arguments).state


def _densify_before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Densify gradients before a step, and wrap `closure`, in which Lightning runs the backward pass."""
    if (closure := kwargs.get("closure")) is None:
        _densify_gradients(optimizer)
        return args, kwargs
    return args, kwargs | {"closure": partial(_run_closure_and_densify, optimizer, closure)}


def _run_closure_and_densify(optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
    loss = closure()
    _densify_gradients(optimizer)
    return loss


def _densify_gradients(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
