"""The exponential moving average (EMA) of a model's weights.

The average is part of the optimizer's state, so that a sparse step updates only the rows in its batch. The
weights of the other rows are constant, so their average has a closed form that is applied when it is read.
"""

from collections.abc import Mapping
from functools import partial
from types import EllipsisType

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_ctr.nn.embedding_table import FusedEmbeddingTable

MAX_SWAPPED_TABLE_SIZE = 2**22
"""For a table with more elements, averaging the rows that validation reads is faster than averaging all."""


def compute_ema_decay(span_steps: float) -> float:
    """Return the decay of an EMA over `span_steps` steps, or 0 (no EMA) if `span_steps` is at most 1."""
    return 1 - 1 / max(span_steps, 1)


def update_ema(averages: list[Tensor], weights: list[Tensor], decay: float) -> None:
    """Update each of `averages` in place with one EMA step toward `weights`."""
    torch._foreach_lerp_(averages, weights, 1 - decay)


def advance_ema(average: Tensor, weight: Tensor, decay: float, step_count: Tensor | int) -> None:
    """Apply `step_count` steps in which `weight` was constant, in place.

    Args:
        average: Shape (rows, dim).
        weight: Shape (rows, dim).
        decay: The decay per step.
        step_count: An integer, or a tensor of per-row counts with shape (rows, 1).
    """
    average.lerp_(weight, 1 - decay**step_count)


def has_ema(optimizer: Optimizer) -> bool:
    """Return whether the class of `optimizer` maintains an EMA."""
    return "ema_decay" in optimizer.defaults


@torch.no_grad()
def read_ema(optimizer: Optimizer, weight: Tensor, rows: Tensor | EllipsisType = ...) -> Tensor:
    """Return a new tensor with the bias-corrected EMA of `weight[rows]`, or a copy if it has no EMA."""
    if "ema" not in (state := optimizer.state.get(weight, {})):
        return weight[rows].detach().clone()
    decay, step = optimizer.param_groups[0]["ema_decay"], state["step"]
    idle_steps = step - state["last_update_step"][rows] if "last_update_step" in state else 0
    # The average starts at zero, so the random initialization does not contribute to it.
    return weight[rows].lerp(state["ema"][rows], decay**idle_steps).div_(1 - decay**step)


class EmaSwap:
    """Temporarily replaces the training weights of a model with their EMA."""

    def __init__(self) -> None:
        self._training_values: dict[Tensor, Tensor] = {}
        self._overridden_tables: list[FusedEmbeddingTable] = []

    def load_ema_weights(
        self, optimizer: Optimizer, tables_by_name: Mapping[str, FusedEmbeddingTable]
    ) -> None:
        """Copy the EMA into the parameters of `optimizer`.

        A table with more than `MAX_SWAPPED_TABLE_SIZE` elements computes its EMA on lookup instead.
        """
        tables_by_weight: dict[Tensor, FusedEmbeddingTable] = {
            tables.weight: tables for tables in tables_by_name.values()
        }
        for weight in optimizer.state:
            if weight in tables_by_weight and weight.numel() > MAX_SWAPPED_TABLE_SIZE:
                self._overridden_tables.append(tables := tables_by_weight[weight])
                tables.lookup_override = partial(read_ema, optimizer, weight)
            else:
                average = read_ema(optimizer, weight)
                self._training_values[weight] = weight.detach().clone()
                weight.detach().copy_(average)

    def restore_training_weights(self) -> None:
        """Restore the training weights. Idempotent."""
        while self._training_values:
            weight, training_value = self._training_values.popitem()
            weight.detach().copy_(training_value)
        while self._overridden_tables:
            self._overridden_tables.pop().lookup_override = None
