"""GDCN: "Towards Deeper, Lighter and Interpretable Cross Network for CTR Prediction" (CIKM 2023)."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from lit_ctr.models import DROPOUT
from lit_ctr.models.dcnv2 import DCNv2, build_deep_cross_network
from lit_ctr.nn import Shape
from lit_ctr.nn.checks import check_choice, check_counts
from lit_ctr.nn.cross import GatedCrossStack, Structure
from lit_ctr.training.module import CTRModel


class GDCN(CTRModel):
    """Gated cross layers, which filter the feature interactions of each row, combined with an MLP.

        c_{l+1} = c_l + c_0 ⊙ (c_l C_l + b_l) ⊙ σ(c_l G_l)

    Args:
        structure: Whether the MLP is parallel to the cross layers ("parallel"), follows them ("stacked"), or
            is omitted ("cross").
        cross_layers: The number of cross layers.
        hidden_units: The size of each MLP layer. The default is derived from the dataset, or is (128, 64) if
            `embedding_dim` is set.
        dropout: The dropout probability of the hidden layers.
        batch_norm: Whether to apply batch normalization in each MLP layer.
        zero_bias: Whether to initialize the cross biases to zero instead of sampling them from U(0, 1).
        cross_rank: The rank of the cross matrices. The default is derived from the dataset, or is full rank
            if `embedding_dim` is set.
    """

    several_labels = True
    automatic = DCNv2.automatic
    search_space = DCNv2.search_space

    def __init__(
        self,
        structure: Structure = "parallel",
        cross_layers: int = 2,
        hidden_units: Sequence[int] | None = None,
        dropout: float = DROPOUT,
        batch_norm: bool = False,
        zero_bias: bool = False,
        cross_rank: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_choice("structure", structure, Structure)
        check_counts(cross_layers=cross_layers, cross_rank=cross_rank)

    def build_network(self, shape: Shape) -> nn.Module:
        """Create the network for the input specification `shape`."""
        return build_deep_cross_network(GatedCrossStack, shape, self.hparams)
