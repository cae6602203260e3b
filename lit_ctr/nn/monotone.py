"""Monotone constraints, which hold for any weights and any network.

    logit = network(z) + effect(r, z)

r are the quantile ranks of the constrained columns, and z is the embedded batch with those columns masked.
The effect is a sum of monotone functions of r, whose non-negative coefficients depend on z.
"""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lit_ctr.columns import FIRST_TOKEN_INDEX
from lit_ctr.columns.numeric import QuantileGrid
from lit_ctr.history_spec import GatheredHistory
from lit_ctr.nn.constrained_columns import ConstrainedColumn
from lit_ctr.nn.inputs import Shape
from lit_ctr.nn.layers import disable_autocast
from lit_ctr.schema import Schema

SEGMENT_COUNT = 4
"""The number of quantile ranges of a column, each of which has its own coefficient."""
RAMPS_PER_SEGMENT = 8
HIDDEN_DIM = 32
INITIAL_COEFFICIENT = 0.15
LOG_WEIGHT_SCALE = 5.0
"""Increases the effective learning rate of the parameters that are logarithms of weights."""
_MIN_RAMP_WIDTH = 1e-6


class MonotoneEffect(nn.Module):
    """The term that the constrained columns add to the logits of one network.

    A column's curve is piecewise linear: a non-negative sum of ramps, in `SEGMENT_COUNT` segments. With u the
    mean ramp of each column, two more terms per column model the interactions of constrained columns:

        complements = u ⊙ (u A)        substitutes = -(1 - u) ⊙ ((1 - u) B)        A, B ≥ 0

    Both are non-decreasing in u on [0, 1]. An MLP computes the coefficient of each segment and interaction.

    Args:
        shape: The input specification of the network. Without embeddings, the effect has no interactions.
        column_count: The number of constrained columns.
    """

    def __init__(self, shape: Shape, column_count: int) -> None:
        super().__init__()
        self.label_axis = shape.label_axis
        self.ramp_logits = nn.Parameter(torch.zeros(column_count, SEGMENT_COUNT, RAMPS_PER_SEGMENT))
        has_pairs = column_count > 1 and shape.total_width > 0
        self.pair_logits = nn.Parameter(torch.zeros(2, column_count, column_count)) if has_pairs else None
        # The last axis has one entry per term, and then one that the terms of a column share.
        self.bias = nn.Parameter(torch.zeros(shape.labels, column_count, SEGMENT_COUNT + 2 * has_pairs + 1))
        self.mlp = None
        if shape.total_width:
            output_layer = nn.Linear(HIDDEN_DIM, self.bias.numel(), bias=False)
            nn.init.zeros_(output_layer.weight)
            self.mlp = nn.Sequential(nn.Linear(shape.total_width, HIDDEN_DIM), nn.ReLU(), output_layer)

    def forward(self, ramps: Tensor, ramp_means: Tensor, flat: Tensor) -> Tensor:
        """Compute the effect, which is non-decreasing in every element of `ramps`.

        Args:
            ramps: Values in [0, 1], of shape (rows, columns, segments, ramps per segment).
            ramp_means: Their approximate means in training, of shape (columns, segments, ramps per segment).
            flat: The embeddings of the masked batch, of shape (rows, total_width).

        Returns:
            Shape (rows,), or (rows, labels) for multiple labels.
        """
        # Centered terms leave the main effects of the other columns to the network.
        terms = ((ramps - ramp_means) * (LOG_WEIGHT_SCALE * self.ramp_logits).softmax(2)).sum(3)
        if self.pair_logits is not None:
            terms = torch.cat([terms, _compute_interactions(ramps.mean((2, 3)), self.pair_logits)], dim=2)
        scores = LOG_WEIGHT_SCALE * self.bias[None]
        if self.mlp is not None:
            scores = scores + self.mlp(flat.to(ramps.dtype)).unflatten(1, self.bias.shape)
        offset = math.log(math.expm1(INITIAL_COEFFICIENT))
        coefficients = F.softplus(scores[..., :-1] + scores[..., -1:] + offset)
        effects = (coefficients * terms[:, None]).sum((2, 3))
        return effects if self.label_axis else effects[:, 0]


def _compute_interactions(levels: Tensor, pair_logits: Tensor) -> Tensor:
    """Map `levels` in [0, 1], of shape (rows, columns), to centered terms of shape (rows, columns, 2)."""
    complement_weights, substitute_weights = (LOG_WEIGHT_SCALE * pair_logits).softmax(1).unbind()
    complements = levels * (levels @ complement_weights)
    substitutes = (1 - levels) * ((1 - levels) @ substitute_weights)
    return torch.stack([complements - 0.25, 0.25 - substitutes], dim=2)


class MonotoneLayer(nn.Module):
    """Masks the constrained columns in the input of the embedding layer, and computes their effects.

    Args:
        columns: The constrained columns.
        schema: The layout of a batch.
        shape: The input specification of one network.
        ensemble_size: The number of networks.

    Attributes:
        members: The `MonotoneEffect` of each network.
    """

    id_limits: Tensor
    dense_mask: Tensor
    rank_columns: Tensor
    ramp_starts: Tensor
    ramp_slopes: Tensor
    ramp_means: Tensor

    def __init__(
        self, columns: Sequence[ConstrainedColumn], schema: Schema, shape: Shape, ensemble_size: int
    ) -> None:
        super().__init__()
        self.columns = tuple(columns)
        self.members = nn.ModuleList(MonotoneEffect(shape, len(columns)) for _ in range(ensemble_size))
        rank_columns = [column.dense_column for column in columns]
        id_limits = torch.full((schema.id_column_count,), torch.iinfo(torch.int32).max, dtype=torch.int32)
        id_limits[[column.id_column for column in columns]] = FIRST_TOKEN_INDEX
        starts, slopes, means = torch.tensor(np.stack(list(map(_build_ramps, columns)), 1), dtype=torch.float)
        buffers = {
            "id_limits": id_limits,
            "dense_mask": _build_mask(schema.dense_count, rank_columns),
            "rank_columns": torch.tensor(rank_columns),
            "ramp_starts": starts,
            "ramp_slopes": slopes,
            "ramp_means": means,
        }
        # A history may contain the row's own item, so its table has another copy of a constrained attribute.
        self._table_value_names = []
        for spec in schema.histories:
            name = GatheredHistory(*spec.get_array_names(GatheredHistory)).table_values
            indices = [index for index, column in enumerate(spec.number_columns, 1) if column in rank_columns]
            buffers[f"{name}_mask"] = _build_mask(spec.value_count, indices)
            self._table_value_names.append(name)
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def mask_inputs(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return a copy of `batch` that only indicates whether each constrained value is missing.

        Args:
            batch: An encoded batch, with the `GatheredHistory` of each history.
        """
        masked = {"ids": batch["ids"].minimum(self.id_limits), "dense": batch["dense"] * self.dense_mask}
        masked |= {name: batch[name] * getattr(self, f"{name}_mask") for name in self._table_value_names}
        return {**batch, **masked}

    def forward(self, dense: Tensor, member_embeddings: Sequence[Tensor]) -> list[Tensor]:
        """Compute the effects. They ignore autocast, as the output layer of a network does.

        Args:
            dense: `batch["dense"]` before masking, of shape (rows, dense columns).
            member_embeddings: `Embedded.flat` of the masked batch, for each network.

        Returns:
            For each network, shape (rows,), or (rows, labels) for multiple labels.
        """
        ranks = dense.index_select(1, self.rank_columns).to(self.ramp_starts.dtype)
        ramps = ((ranks[:, :, None, None] - self.ramp_starts) * self.ramp_slopes).clamp(0, 1)
        with disable_autocast(dense):
            return [
                cast(Tensor, member(ramps, self.ramp_means, flat))
                for member, flat in zip(self.members, member_embeddings, strict=True)
            ]


def add_effect(logits: Tensor, effect: Tensor) -> Tensor:
    """Add `effect` to `logits`, which in training mode may have an auxiliary axis after the rows."""
    return logits + (effect[:, None] if logits.dim() > effect.dim() else effect)


def _build_mask(size: int, masked_indices: list[int]) -> Tensor:
    mask = torch.ones(size)
    mask[masked_indices] = 0
    return mask


def _build_ramps(column: ConstrainedColumn) -> np.ndarray:
    """Return the start rank, slope and mean of each ramp, of shape (3, segments, ramps per segment).

    A ramp goes from 0 to 1 between two adjacent edges, in the direction in which predictions increase.
    """
    edges = _compute_ramp_edges(column.quantiles)[:: column.rank_direction]
    slopes = column.rank_direction / np.abs(np.diff(edges)).clip(min=_MIN_RAMP_WIDTH)
    # The ranks are uniform on [-1, 1].
    means = (1 - column.rank_direction * (edges[:-1] + edges[1:]) / 2) / 2
    return np.reshape([edges[:-1], slopes, means], (3, SEGMENT_COUNT, RAMPS_PER_SEGMENT))


def _compute_ramp_edges(quantiles: QuantileGrid) -> np.ndarray:
    """Return ascending ranks that divide the buckets evenly. A frequent value counts as one bucket."""
    first_knots = np.unique(quantiles.buckets, return_index=True)[1]
    bucket_edges = np.unique([*np.take(quantiles.positions, first_knots), quantiles.positions[-1]])
    indices = np.linspace(0, len(bucket_edges) - 1, SEGMENT_COUNT * RAMPS_PER_SEGMENT + 1)
    return np.interp(indices, np.arange(len(bucket_edges)), bucket_edges)
