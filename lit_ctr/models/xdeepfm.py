"""Lian et al., "xDeepFM: Combining Explicit and Implicit Feature Interactions for Recommender Systems",
KDD 2018."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lit_ctr.models import DROPOUT, HIDDEN_UNITS, MLP_CHOICES
from lit_ctr.nn import MLP, Embedded, Logit, Shape
from lit_ctr.nn.checks import check_layer_sizes
from lit_ctr.training.module import CTRModel


class CompressedInteraction(nn.Module):
    """One layer of the compressed interaction network (CIN): X'_h = Σ_i Σ_j W_hij (X_i ⊙ e_j).

    The row and embedding dimensions are last, so that the products and sums use contiguous memory.
    """

    def __init__(self, field_count: int, input_map_count: int, output_map_count: int) -> None:
        super().__init__()
        bound = (input_map_count * field_count) ** -0.5
        self.weight = nn.Parameter(
            torch.empty(output_map_count, input_map_count, field_count).uniform_(-bound, bound)
        )

    def forward(self, feature_maps: Tensor, fields: Tensor) -> Tensor:
        """Compute the next feature maps.

        Args:
            feature_maps: X, of shape (input_map_count, rows, dim).
            fields: The embeddings e, of shape (field_count, rows, dim).

        Returns:
            X', of shape (output_map_count, rows, dim).
        """
        # Summing over j first avoids materializing the product of every feature map with every field.
        weighted_fields = self.weight.flatten(0, 1) @ fields.flatten(1)
        return (weighted_fields.view(*self.weight.shape[:2], -1, fields.shape[2]) * feature_maps).sum(1)


class XDeepFMNetwork(nn.Module):
    """The network of `xDeepFM`: first-order weights, CIN layers and an MLP."""

    def __init__(
        self,
        shape: Shape,
        cin_units: Sequence[int],
        hidden_units: Sequence[int],
        dropout: float,
        batch_norm: bool,
    ) -> None:
        super().__init__()
        self.field_count = shape.fields
        self.cin = nn.ModuleList(
            CompressedInteraction(shape.fields, input_map_count, output_map_count)
            for input_map_count, output_map_count in pairwise([shape.fields, *cin_units])
        )
        self.mlp = MLP(shape.total_width, hidden_units, dropout, batch_norm)
        self.logit = Logit(sum(cin_units) + self.mlp.output_dim, shape.labels)

    def forward(self, embedded: Embedded) -> Tensor:
        """Compute the logits.

        Args:
            embedded: The embedded batch, whose `flat` has shape (rows, total_width).

        Returns:
            Logits of shape (rows,), or (rows, labels) for multiple labels.
        """
        feature_maps = fields = (
            embedded.flat.unflatten(1, (self.field_count, -1)).transpose(0, 1).contiguous()
        )
        pooled = []
        for layer in self.cin:
            feature_maps = layer(feature_maps, fields)
            pooled.append(feature_maps.sum(2).T)
        return embedded.first_order + self.logit(torch.cat([*pooled, self.mlp(embedded.flat)], 1))


class xDeepFM(CTRModel):
    """Logistic regression, an MLP, and a compressed interaction network (CIN) for vector-wise interactions.

        logit = Σ_f w_f + (p ‖ MLP(e_1 ‖ … ‖ e_F)) w + b        where p is the sum-pooled CIN feature maps

    Args:
        cin_units: The number of feature maps in each CIN layer.
        hidden_units: The size of each MLP layer.
        dropout: The dropout probability of the hidden layers.
        batch_norm: Whether to apply batch normalization in each MLP layer.
    """

    equal_widths = True
    first_order = True
    several_labels = True
    search_space = MLP_CHOICES

    def __init__(
        self,
        cin_units: Sequence[int] = (8, 8),
        hidden_units: Sequence[int] = HIDDEN_UNITS,
        dropout: float = DROPOUT,
        batch_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_layer_sizes(cin_units=cin_units)

    def build_network(self, shape: Shape) -> nn.Module:
        """Create the network for the input specification `shape`."""
        options = self.hparams
        return XDeepFMNetwork(
            shape, options["cin_units"], options["hidden_units"], options["dropout"], options["batch_norm"]
        )
