"""Logistic regression."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lit_ctr.nn import Embedded, Shape
from lit_ctr.training.module import CTRModel


class LRNetwork(nn.Module):
    """The network of `LR`: logit = b + Σ_f w_f, where w_f is the weight of the row's value in field f."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(shape.label_axis))

    def forward(self, embedded: Embedded) -> Tensor:
        """Add the bias to `embedded.first_order`, giving logits of shape (rows,) or (rows, labels)."""
        return embedded.first_order + self.bias


class LR(CTRModel):
    """Logistic regression, with one weight per feature value and no interactions.

        logit = b + Σ_f w_f

    Args:
        embedding_dim: Ignored and set to 0, because the model uses no embedding vectors.
    """

    first_order = True
    several_labels = True
    search_space: ClassVar = {"embedding_dim": None, "embedding_dropout": None}

    def __init__(self, embedding_dim: int | dict[str, int] = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.hparams["embedding_dim"] = 0  # DDP raises an error for unused parameters.

    def build_network(self, shape: Shape) -> nn.Module:
        """Create the network for the input specification `shape`."""
        return LRNetwork(shape)
