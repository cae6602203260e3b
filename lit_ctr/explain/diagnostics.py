"""Layer diagnostics as tables indexed by field: cross strength, gate activations and attention weights."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor

from lit_ctr.metrics.functional import UNSEEN_SCENARIO
from lit_ctr.nn import CrossStack, GatedCrossStack

MAX_SCENARIOS = 20
"""Attention is reported for at most this many scenarios, in order of frequency."""
MAX_FIELD_PAIRS = 50_000
"""Upper bound on scenarios × fields². Above 50 fields it reduces the scenario count, to a minimum of 2."""
MIN_SCENARIO_ROWS = 30
"""Scenarios with fewer rows have noisy means, and are excluded from the attention differences."""


class FieldLayout(NamedTuple):
    """The names and embedding dimensions of the fields, in their order in the concatenated embedding."""

    names: Sequence[str]
    dims: Sequence[int]

    @property
    def fields(self) -> pl.Series:
        return pl.Series(self.names, dtype=pl.Enum(self.names))

    @property
    def bit_axis(self) -> pl.DataFrame:
        """For each element (bit) of the concatenated embedding, its field and its index within the field."""
        bits = [list(range(dim)) for dim in self.dims]
        return pl.DataFrame({"field": self.fields, "bit": bits}).explode("bit")

    def sum_by_field(self, values: Tensor, dim: int = -1) -> Tensor:
        """Reduce axis `dim` of `values` from size `sum(dims)` to size `len(dims)`."""
        return torch.stack([block.sum(dim) for block in values.split(list(self.dims), dim)], dim)


def compute_cross_strength(
    cross: CrossStack, layout: FieldLayout, embedding_batches: Sequence[Tensor]
) -> pl.DataFrame:
    """Measure how strongly each layer l crosses a source field j into a target field i.

    Args:
        cross: The cross network.
        layout: The fields of its input.
        embedding_batches: Concatenated embeddings, each of shape (rows, total_dim).

    Returns:
        One row per layer, target and source. `strength` is the GDCN paper's measure, the Frobenius norm of
        the block C_l[i, j]. `per_weight` divides it by √(d_i d_j). Both ignore the scale of the embeddings,
        so `on_data` is the root mean square of e_i ⊙ (e_j C_l[i, j]), with centered embeddings e and
        assuming independent fields.
    """
    matrices = cross.compute_cross_matrices()
    strength = layout.sum_by_field(layout.sum_by_field(matrices.square(), 2), 1).sqrt()
    dims = matrices.new_tensor(layout.dims)

    fields = torch.cat(list(embedding_batches)).split([*layout.dims], 1)
    covariance = torch.block_diag(*(torch.cov(field.T, correction=0) for field in fields))
    mean_squares = (matrices @ covariance) * matrices * covariance.diagonal()[:, None]
    return _to_long_table(
        [_make_axis("layer", len(matrices)), layout.fields.alias("target"), layout.fields.alias("source")],
        strength=strength,
        per_weight=strength / dims.outer(dims).sqrt(),
        on_data=layout.sum_by_field(layout.sum_by_field(mean_squares, 2), 1).clamp(min=0).sqrt(),
    )


def compute_mean_gates(
    cross: GatedCrossStack, layout: FieldLayout, embedding_batches: Sequence[Tensor]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the mean gate activations by field and by bit, for batches of shape (rows, total_dim)."""
    gate_sums = torch.stack([cross.compute_gates(batch).sum(0) for batch in embedding_batches]).sum(0)
    return _build_gate_tables([], gate_sums / sum(map(len, embedding_batches)), layout)


def compute_row_gates(
    cross: GatedCrossStack, layout: FieldLayout, embeddings: Tensor
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return each row's gate activations by field and by bit, for `embeddings` of shape (rows, total_dim)."""
    return _build_gate_tables([_make_axis("row", len(embeddings))], cross.compute_gates(embeddings), layout)


def _build_gate_tables(
    axes: list[pl.Series], gates: Tensor, layout: FieldLayout
) -> tuple[pl.DataFrame, pl.DataFrame]:
    axes = [*axes, _make_axis("layer", gates.shape[-2])]
    field_means = layout.sum_by_field(gates) / gates.new_tensor(layout.dims)
    by_field = _to_long_table([*axes, layout.fields.alias("field")], gate=field_means)
    return by_field, _to_long_table([*axes, layout.bit_axis], gate=gates)


def compute_mean_attention(
    layout: FieldLayout,
    attention_maps: Iterable[Tensor],
    scenario_ids: np.ndarray,
    scenario_names: Sequence[str],
) -> pl.DataFrame:
    """Average the attention weights over all rows, and within at most `MAX_SCENARIOS` scenarios.

    The scenarios are selected in descending order of row count.

    Args:
        layout: The fields that attend to each other.
        attention_maps: Batches of shape (rows, layers, heads, fields, fields), in order of `scenario_ids`.
        scenario_ids: Shape (rows,). 0 is an unseen scenario, and i is `scenario_names[i - 1]`.
        scenario_names: The scenarios seen in training.

    Returns:
        One row per scenario, layer, head, query and key. `scenario` is null for the mean over all rows.
    """
    ids, counts = np.unique(scenario_ids, return_counts=True)
    max_scenarios = min(max(MAX_FIELD_PAIRS // len(layout.names) ** 2, 2), MAX_SCENARIOS)
    ids = ids[np.argsort(-counts, kind="stable")][: max_scenarios if scenario_names else 0]
    masks = np.vstack([np.ones(len(scenario_ids), bool), scenario_ids == ids[:, None]])
    weights = torch.from_numpy(masks / masks.sum(1, keepdims=True))
    means, offset = torch.zeros(()), 0
    for batch in attention_maps:
        means = means + torch.tensordot(weights[:, offset : offset + len(batch)].to(batch), batch, dims=1)
        offset += len(batch)
    names = pl.Series([None, *pl.Series([UNSEEN_SCENARIO, *scenario_names]).gather(ids)], dtype=pl.String)
    axes: list[pl.Series | pl.DataFrame] = [
        pl.DataFrame({"scenario": names, "rows": masks.sum(1)}),
        _make_axis("layer", means.shape[1]),
        _make_axis("head", means.shape[2]),
        layout.fields.alias("query"),
        layout.fields.alias("key"),
    ]
    return _to_long_table(axes, attention=means)


def compute_attention_differences(attention: pl.DataFrame) -> pl.DataFrame:
    """Return the scenarios with the maximum and minimum of each attention weight, by descending range."""
    weight, scenario = pl.col("attention"), pl.col("scenario")
    eligible = attention.filter(scenario.is_not_null(), pl.col("rows") >= MIN_SCENARIO_ROWS)
    return (
        eligible.filter(scenario.n_unique() > 1)
        .group_by("layer", "head", "query", "key", maintain_order=True)
        .agg(
            gap=weight.max() - weight.min(),
            highest_in=scenario.get(weight.arg_max()),
            highest=weight.max(),
            lowest_in=scenario.get(weight.arg_min()),
            lowest=weight.min(),
        )
        .sort("gap", descending=True, maintain_order=True)
    )


def _make_axis(name: str, size: int) -> pl.Series:
    return pl.Series(name, range(1, size + 1), dtype=pl.Int32)


def _to_long_table(axes: Sequence[pl.Series | pl.DataFrame], **values: Tensor) -> pl.DataFrame:
    """Flatten tensors of equal shape to one row per element. `axes` has the coordinates of each dimension."""
    table, *remaining_axes = (pl.DataFrame(axis) for axis in axes)
    for axis in remaining_axes:
        table = table.join(axis, how="cross", maintain_order="left_right")
    return table.with_columns(**{name: value.flatten().cpu().numpy() for name, value in values.items()})
