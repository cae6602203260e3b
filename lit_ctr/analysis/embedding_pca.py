"""PCA of embeddings: select a dimension per field, and project a model's weights onto those dimensions."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lit_ctr.nn import CrossStack, FieldEmbedding, NetworkEnsemble
from lit_ctr.schema import PADDING_INDEX, Schema
from lit_ctr.training.module import CTRModel

_CHUNK_SIZE = 1 << 16


# Dimension selection


class EmbeddingMoments(NamedTuple):
    """The mean (dim,) and covariance (dim, dim) of a set of embeddings, in float64."""

    mean: Tensor
    covariance: Tensor

    @classmethod
    def from_embeddings(cls, embeddings: Tensor) -> EmbeddingMoments:
        """Compute the moments of `embeddings` (rows, dim) in chunks of `_CHUNK_SIZE`, to bound memory."""
        chunks = embeddings.detach().split(_CHUNK_SIZE)
        mean = torch.stack([chunk.double().sum(0) for chunk in chunks]).sum(0) / len(embeddings)
        centered = (chunk.double() - mean for chunk in chunks)
        return cls(mean, torch.stack([chunk.T @ chunk for chunk in centered]).sum(0) / len(embeddings))


def select_embedding_dim(moments: EmbeddingMoments, ratio: float) -> int:
    """Return the smallest number of principal components that explain more than `ratio` of the variance.

    A ratio of 1 keeps the full dimension. Otherwise, constant embeddings get dimension 1.
    """
    variances = torch.linalg.eigvalsh(moments.covariance).flip(0).clamp(min=0)
    if ratio >= 1:
        return len(variances)
    if variances.sum() <= torch.finfo(torch.float64).eps * moments.mean.square().sum():
        return 1
    explained_ratios = variances.cumsum(0) / variances.sum()
    return min(int((explained_ratios <= ratio).sum()) + 1, len(variances))


def group_fields_by_table(schema: Schema) -> list[list[int]]:
    """Return the field indices, in groups that share an embedding table and therefore a dimension."""
    groups: dict[str | int, list[int]] = {}
    for index, field in enumerate(schema.fields):
        groups.setdefault(index if field.table is None else field.table, []).append(index)
    return list(groups.values())


def compute_field_moments(
    embedding: FieldEmbedding, ids: Tensor, dense: Tensor, by_frequency: bool
) -> list[EmbeddingMoments]:
    """Compute the moments of each field's embedding. Fields that share a table get the same moments.

    Args:
        embedding: The trained embedding layer.
        ids: Embedding indices of a sample of training rows, of shape (rows, id_columns).
        dense: Dense features of the same rows, of shape (rows, dense_columns).
        by_frequency: Use the sample's embeddings, which weights each id by its frequency. Otherwise each
            table row counts once, as in the paper, and only the dense term comes from the sample.

    Returns:
        One entry per field, in schema order.
    """
    fields = embedding.schema.fields
    moments_by_field: dict[int, EmbeddingMoments] = {}
    for group in group_fields_by_table(embedding.schema):
        columns = {index: list(fields[index].dense_columns) for index in group}
        samples = [
            dense[:, columns[index]] @ embedding.get_dense_weight(index)[: len(columns[index])]
            for index in group
        ]
        table = embedding.get_embedding_weight(group[0])
        if by_frequency and len(table):
            for index, sample in zip(group, samples, strict=True):
                sample += _pool_embeddings(table, ids[:, list(fields[index].id_columns)])
        moments = EmbeddingMoments.from_embeddings(torch.cat(samples))
        if not by_frequency and len(table):  # The moments of independent terms add.
            moments = EmbeddingMoments(
                *map(torch.add, moments, EmbeddingMoments.from_embeddings(table), strict=True)
            )
        moments_by_field |= dict.fromkeys(group, moments)
    return [moments_by_field[index] for index in range(len(fields))]


def _pool_embeddings(table: Tensor, ids: Tensor) -> Tensor:
    mask = (ids != PADDING_INDEX).to(table.dtype)
    weights = mask / mask.sum(1, keepdim=True).clamp(min=1)
    return nn.functional.embedding_bag(ids.clamp(min=0), table, mode="sum", per_sample_weights=weights)


def preserve_max_dim(dims: Sequence[int], original: FieldEmbedding) -> list[int]:
    """Return `dims` with one table kept at the maximum dimension of `original`.

    The alignment layer projects to the maximum dimension, which must not change. Of the tables that have that
    dimension, the one with the fewest rows keeps it.
    """
    if (max_dim := max(original.widths)) in dims:
        return list(dims)
    groups = [
        group for group in group_fields_by_table(original.schema) if original.widths[group[0]] == max_dim
    ]
    smallest_group = min(groups, key=lambda group: original.schema.fields[group[0]].size)
    return [max_dim if index in smallest_group else dim for index, dim in enumerate(dims)]


# Weight projection


class PCAProjection(NamedTuple):
    """A map from dimension d to k and back: `reduced = full @ down`, and `full ≈ reduced @ up + offset`.

    It projects onto the first k principal components. A rotation would break the elementwise product of a
    cross layer, so the result is expressed in k of the original coordinates. For k = d it is the identity.

    Attributes:
        down: Shape (d, k).
        up: Shape (k, d).
        offset: Shape (d,).
        retained_indices: Shape (k,). The original coordinates that are retained.
    """

    down: Tensor
    up: Tensor
    offset: Tensor
    retained_indices: Tensor

    @classmethod
    def from_moments(cls, moments: EmbeddingMoments, dim: int, centered: bool = True) -> PCAProjection:
        """Create the projection onto `dim` principal components.

        With `centered=False`, the subspace also spans the mean, for layers without a bias to add `offset` to.
        """
        matrix = moments.covariance if centered else moments.covariance + moments.mean.outer(moments.mean)
        components = torch.linalg.eigh(matrix).eigenvectors.flip(1)[:, :dim]
        indices = _select_pivot_rows(components)
        down = components @ components[indices].T
        up = torch.linalg.solve(components[indices].T, components.T)
        return cls(down.float(), up.float(), (moments.mean - moments.mean @ down @ up).float(), indices)


def _select_pivot_rows(matrix: Tensor) -> Tensor:
    """Return the row indices of a well-conditioned square submatrix, by Gram-Schmidt with pivoting."""
    indices = []
    for _ in range(matrix.shape[1]):
        indices.append(int(matrix.norm(dim=1).argmax()))
        direction = torch.nn.functional.normalize(matrix[indices[-1]], dim=0)
        matrix = matrix - (matrix @ direction).outer(direction)
    return torch.tensor(sorted(indices), dtype=torch.int64)


@torch.no_grad()
def project_weights(source: CTRModel, target: CTRModel, field_moments: Sequence[EmbeddingMoments]) -> None:
    """Initialize `target` in place to approximate `source` with its smaller embedding dimensions.

    Parameters that change shape and have no projection rule keep their random initialization.
    """
    projections = [
        PCAProjection.from_moments(moments, dim, centered=not source.equal_widths)
        for moments, dim in zip(field_moments, target.embedding.widths, strict=True)
    ]
    _project_embedding(source.embedding, target.embedding, projections)
    _copy_equal_shapes(source.embedding.poolings, target.embedding.poolings)
    for original, module in (source.network, target.network), (source.monotone, target.monotone):
        if original is not None and module is not None:
            _copy_equal_shapes(original, module)
            if not source.equal_widths:
                _project_network(original, module, _concatenate_projections(projections))


@torch.no_grad()
def copy_first_member(source: CTRModel, target: CTRModel) -> None:
    """Copy the first member of the ensemble `source` into `target`, which has `ensemble_size=1`.

    The modules that pool behavior sequences read all members' embeddings, so `target` keeps its own.
    """
    assert isinstance(source.network, NetworkEnsemble)
    size = source.embedding.ensemble_size
    selections = [
        PCAProjection(torch.eye(size * dim, dim), torch.eye(dim), torch.zeros(dim), torch.arange(dim))
        for dim in target.embedding.widths
    ]
    _project_embedding(source.embedding, target.embedding, selections)
    target.network.load_state_dict(source.network.members[0].state_dict())
    if source.monotone is not None and target.monotone is not None:
        target.monotone.members[0].load_state_dict(source.monotone.members[0].state_dict())
    target.calibration.load_state_dict(source.calibration.state_dict())


def _copy_equal_shapes(source: nn.Module, target: nn.Module) -> None:
    """Copy the parameters and buffers that have the same name and shape in `source` and `target`."""
    source_state = source.state_dict()
    for name, tensor in target.state_dict().items():
        if name in source_state and tensor.shape == source_state[name].shape:
            tensor.copy_(source_state[name])


def _project_embedding(
    source: FieldEmbedding, target: FieldEmbedding, projections: list[PCAProjection]
) -> None:
    for index, projection in enumerate(projections):
        target.get_embedding_weight(index).copy_(source.get_embedding_weight(index) @ projection.down)
        target.get_dense_weight(index).copy_(source.get_dense_weight(index) @ projection.down)
        target.get_first_order_weight(index).copy_(source.get_first_order_weight(index))
        if target.alignment is not None:
            up = (
                projection.up
                if source.alignment is None
                else projection.up @ source.alignment.get_block(index * source.ensemble_size)
            )
            target.alignment.get_block(index).copy_(up)
    target.contents.load_state_dict(source.contents.state_dict())
    if target.dense_first_order is not None and source.dense_first_order is not None:
        target.dense_first_order.copy_(source.dense_first_order)


def _concatenate_projections(projections: Sequence[PCAProjection]) -> PCAProjection:
    down, up, offset, retained_indices = zip(*projections, strict=True)
    starts = accumulate(map(len, offset[:-1]), initial=0)
    indices = [start + local_indices for start, local_indices in zip(starts, retained_indices, strict=True)]
    return PCAProjection(
        torch.block_diag(*down), torch.block_diag(*up), torch.cat(offset), torch.cat(indices)
    )


def _project_network(source: nn.Module, target: nn.Module, projection: PCAProjection) -> None:
    """Project the layers whose input starts with the concatenated embedding, or a cross network's output."""
    source_dim, target_dim = projection.down.shape
    source_modules = dict(source.named_modules())
    for name, module in target.named_modules():
        original = source_modules[name]
        if isinstance(module, CrossStack) and isinstance(original, CrossStack):
            _project_cross_network(original, module, projection)
        elif isinstance(module, nn.Linear) and isinstance(original, nn.Linear):
            # Other inputs, such as the encoding of a behavior sequence, may follow the embedding.
            reads_embedding = original.in_features - source_dim == module.in_features - target_dim >= 0
            if reads_embedding and module.out_features == original.out_features:
                _project_linear(original, module, projection)


def _project_linear(source: nn.Linear, target: nn.Linear, projection: PCAProjection) -> None:
    dim = len(projection.offset)
    embedding_weight, remaining_weight = source.weight[:, :dim], source.weight[:, dim:]
    target.weight.copy_(torch.cat([embedding_weight @ projection.up.T, remaining_weight], dim=1))
    if target.bias is not None:
        target.bias.copy_(source.bias + embedding_weight @ projection.offset)


def _project_cross_network(source: CrossStack, target: CrossStack, projection: PCAProjection) -> None:
    """Preserve the cross and gate outputs of each retained coordinate, given the reconstructed input."""
    indices = projection.retained_indices
    for layer, (reduction, weight) in enumerate(zip(source.reductions, source.weights, strict=True)):
        # The cross matrix, then the gate matrix.
        matrices = weight.unflatten(0, (-1, source.dim))[:, indices]
        up, offset = reduction(projection.up), reduction(projection.offset)
        target.biases[layer].copy_(source.biases[layer][indices] + matrices[0] @ offset)
        if target.rank < target.dim:
            target.reductions[layer].get_parameter("weight").copy_(up.T)
            target.weights[layer].copy_(matrices.flatten(0, 1))
        else:
            target.weights[layer].copy_(matrices.flatten(0, 1) @ up.T)
