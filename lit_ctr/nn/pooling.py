"""Pooling of the item embeddings of a list: mean pooling, or attention to the target item."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from lit_ctr.nn.contrastive_pooling import ContrastivePooling
from lit_ctr.nn.inputs import EmbeddedSequence, SequenceGroups, SequenceShape
from lit_ctr.schema import PADDING_INDEX, Field

PoolingName = Literal["attention", "contrastive", "mean"]

ATTENTION_HIDDEN_DIM = 16
SIMILARITY_WEIGHT = 0.1
HISTORY_GRADIENT_SCALE = 0.3
"""The factor on the gradient that item embeddings receive through a behavior sequence. At 1, an uninformative
sequence adds noise to the embeddings; at 0, an informative sequence loses most of its benefit."""
RMS_NORM_EPSILON = 1e-3
"""Embeddings with a smaller mean square are undertrained, and are not normalized to unit scale."""
_MARKER_STD = 0.1


class ListPooling(nn.Module):
    """Reduces one embedding per id column of a table to one embedding per field, by mean pooling.

    Args:
        fields: The single-valued fields and the lists to pool.

    Attributes:
        fields: The input and output order: single-valued fields, then lists.
        attention: The pooling modules of the table's behavior sequences, which `FieldEmbedding` calls.
    """

    id_columns: Tensor
    membership: Tensor

    def __init__(self, fields: Sequence[Field]) -> None:
        super().__init__()
        scalar_fields = [field for field in fields if len(field.id_columns) == 1]
        list_fields = [field for field in fields if len(field.id_columns) > 1]
        self.fields = [*scalar_fields, *list_fields]
        self.attention = nn.ModuleList()
        id_columns = [column for field in list_fields for column in field.id_columns]
        self.split_sizes = [len(scalar_fields), len(id_columns)]
        membership = [[float(column in field.id_columns) for column in id_columns] for field in list_fields]
        self.register_buffer("id_columns", torch.tensor(id_columns, dtype=torch.long), persistent=False)
        self.register_buffer("membership", torch.tensor(membership), persistent=False)

    def forward(self, embeddings: Tensor, ids: Tensor) -> Tensor:
        """Pool the embeddings of each field.

        Args:
            embeddings: Shape (rows, id columns of `fields`, dim).
            ids: `batch["ids"]`, of shape (rows, id columns).

        Returns:
            Shape (rows, fields, dim).
        """
        if not self.split_sizes[1]:
            return embeddings
        scalars, items = embeddings.split(self.split_sizes, dim=1)
        is_present = (ids.index_select(1, self.id_columns) != PADDING_INDEX).to(items.dtype)
        weights = is_present / (is_present @ self.membership.T @ self.membership).clamp(min=1)
        return torch.cat([scalars, self.membership @ (items * weights[:, :, None])], dim=1)


class MeanPooling(nn.Module):
    """The mean of the steps of a behavior sequence, which ignores their order and the target item."""

    def forward(self, sequence: EmbeddedSequence) -> Tensor:
        """Pool a behavior sequence.

        Args:
            sequence: The steps, whose `embeddings` have shape (rows, length, dim).

        Returns:
            Shape (rows, dim).
        """
        return self.pool_groups(SequenceGroups.from_rows(sequence)).squeeze(1)

    def pool_groups(self, groups: SequenceGroups) -> Tensor:
        """Return the result of `forward` for each row of `groups`, of shape (groups, size, dim)."""
        mean = groups.embeddings.sum(1) / groups.mask.sum(1, keepdim=True).clamp(min=1)
        return mean[:, None].expand_as(groups.targets)


class TargetAttention(nn.Module):
    """Attention pooling of a behavior sequence with the target item t as query (DIN, Zhou et al., KDD 2018).

        a_j    = [item j is t] + 0.1 mean(u_j ⊙ u_t) + ReLU(u_j A + (u_j ⊙ u_t) B + u_t C + b) w
        pooled = Σ_j a_j (e_j + m) / (1 + Σ_j |a_j|)

    u is the RMS-normalized embedding e, because products of the small raw embeddings train too slowly. The
    learned vector m (`marker`) encodes the total attention weight. w is initialized to zero, so at first
    mainly the exact matches contribute; mean pooling would identify the user, and cause overfitting.

    Args:
        shape: The sizes of the sequence.
    """

    def __init__(self, shape: SequenceShape) -> None:
        super().__init__()
        self.hidden = nn.Linear(3 * shape.dim, ATTENTION_HIDDEN_DIM)  # A, B and C, and b
        self.weight = nn.Parameter(torch.zeros(ATTENTION_HIDDEN_DIM))
        self.marker = nn.Parameter(_MARKER_STD * torch.randn(shape.dim))

    def forward(self, sequence: EmbeddedSequence) -> Tensor:
        """Pool a behavior sequence.

        Args:
            sequence: The steps, whose `embeddings` have shape (rows, length, dim).

        Returns:
            Shape (rows, dim).
        """
        return self.pool_groups(SequenceGroups.from_rows(sequence)).squeeze(1)

    def pool_groups(self, groups: SequenceGroups) -> Tensor:
        """Return the result of `forward` for each row of `groups`, of shape (groups, size, dim)."""
        items = groups.embeddings
        if self.training:
            items = items.detach().lerp(items, HISTORY_GRADIENT_SCALE)
        relevance = self._compute_relevance(apply_rms_norm(items), apply_rms_norm(groups.targets))
        matches = groups.matches.to(items.dtype)
        matches = matches.mean(2) if matches.shape[2] > 1 else matches.squeeze(2)
        weights = (matches + relevance.mT) * groups.mask[:, None]
        weights = weights / (1 + weights.abs().sum(2, keepdim=True))
        return weights @ items + weights.sum(2, keepdim=True) * self.marker

    def _compute_relevance(self, items: Tensor, targets: Tensor) -> Tensor:
        """Map `items` (groups, length, dim) and `targets` (groups, size, dim) to (groups, length, size)."""
        item_weight, product_weight, target_weight = self.hidden.weight.T.chunk(3)
        # Multiplying each target into a weight matrix avoids materializing the item-target products, and
        # makes the hidden layer of a group one matrix product.
        matrices = item_weight[:, None] + targets.mT[..., None] * product_weight[:, None]
        biases = targets @ target_weight + self.hidden.bias
        hidden = items @ matrices.flatten(2) + biases.flatten(1)[:, None]
        similarity = items @ (SIMILARITY_WEIGHT / items.shape[2] * targets).mT
        return similarity + hidden.relu().unflatten(2, biases.shape[1:]) @ self.weight


def create_pooling(name: PoolingName, shape: SequenceShape) -> nn.Module:
    """Return the built-in pooling module `name`, for a sequence of the sizes `shape`."""
    if name == "mean":
        return MeanPooling()
    return ContrastivePooling(shape) if name == "contrastive" else TargetAttention(shape)


def apply_rms_norm(x: Tensor) -> Tensor:
    """Scale `x` to a mean square of about 1 in its last dimension."""
    return x * ((x * x).mean(-1) + RMS_NORM_EPSILON).rsqrt().unsqueeze(-1)
