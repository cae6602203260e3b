"""Rendle, "Factorization Machines", ICDM 2010."""

from typing import Any

import torch
from torch import Tensor, nn

from lit_ctr.models import PAIRWISE_EMBEDDING_INIT
from lit_ctr.nn import Embedded, Init, Shape
from lit_ctr.training.module import CTRModel


class PairwiseSum(nn.Module):
    """The second-order term of a factorization machine, Σ_{i<j} ⟨e_i, e_j⟩.

    It is computed in linear time as ½ (‖Σ_i e_i‖² - Σ_i ‖e_i‖²) (Rendle, lemma 3.1). The two terms nearly
    cancel, so the computation uses float32 under mixed precision. With multiple labels, each label has its
    own weight for each embedding dimension.

    Args:
        shape: The input specification. All fields must have the same embedding dimension.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.field_count = shape.fields
        self.weight = nn.Parameter(torch.ones(shape.widths[0], shape.labels)) if shape.label_axis else None

    def forward(self, flat: Tensor) -> Tensor:
        """Map `flat` of shape (rows, total_width) to (rows,), or (rows, labels) for multiple labels."""
        fields = flat.to(torch.promote_types(flat.dtype, torch.float32)).unflatten(1, (self.field_count, -1))
        # `fields * fields` has a faster backward pass than `square`.
        terms = (fields.sum(1).square() - (fields * fields).sum(1)) / 2
        return terms.sum(1) if self.weight is None else (terms[:, :, None] * self.weight).sum(1)


class FMNetwork(nn.Module):
    """The network of `FM`: logit = b + Σ_f w_f + Σ_{i<j} ⟨e_i, e_j⟩."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.pairs = PairwiseSum(shape)
        self.bias = nn.Parameter(torch.zeros(shape.label_axis))

    def forward(self, embedded: Embedded) -> Tensor:
        """Compute the logits.

        Args:
            embedded: The embedded batch, whose `flat` has shape (rows, total_width).

        Returns:
            Logits of shape (rows,), or (rows, labels) for multiple labels.
        """
        return self.bias + embedded.first_order + self.pairs(embedded.flat)


class FM(CTRModel):
    """A factorization machine: logistic regression plus the dot products of all pairs of field embeddings.

        logit = b + Σ_f w_f + Σ_{i<j} ⟨e_i, e_j⟩

    Args:
        embedding_init: The standard deviation of the initial embeddings, or `"xavier"`.
    """

    equal_widths = True
    first_order = True
    several_labels = True

    def __init__(self, embedding_init: Init = PAIRWISE_EMBEDDING_INIT, **kwargs: Any) -> None:
        super().__init__(embedding_init=embedding_init, **kwargs)

    def build_network(self, shape: Shape) -> nn.Module:
        """Create the network for the input specification `shape`."""
        return FMNetwork(shape)
