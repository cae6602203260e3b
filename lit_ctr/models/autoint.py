"""AutoInt: "Automatic Feature Interaction Learning via Self-Attentive Neural Networks" (CIKM 2019)."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from lit_ctr.models import FIELD_OFFSET, HIDDEN_UNITS, MLP_CHOICES
from lit_ctr.nn import Shape
from lit_ctr.nn.attention import AttentionLayer, FieldAttentionNetwork
from lit_ctr.nn.checks import check_counts, check_non_negative
from lit_ctr.training.module import CTRModel


class AutoInt(CTRModel):
    """Multi-head self-attention over the fields: SATrans without scenario adaptation.

    It uses the layers of SATrans, which end in a projection and a LayerNorm instead of the ReLU of the
    AutoInt paper.

    Args:
        layers: The number of attention layers.
        heads: The number of attention heads per layer.
        dropout: The dropout probability of the attention weights and the layer outputs.
        hidden_units: The layer sizes of an MLP parallel to the attention layers (AutoInt+). `()` gives plain
            AutoInt.
        field_offset: The standard deviation of a fixed vector added to each field, which makes `embedding_l2`
            effective despite LayerNorm. 0 matches the paper.
        batch_norm: Whether to apply batch normalization in each MLP layer.
    """

    equal_widths = True
    several_labels = True
    search_space = MLP_CHOICES | {"layers": [1, 2], "heads": [1, 2, 4]}

    def __init__(
        self,
        layers: int = 1,
        heads: int = 2,
        dropout: float = 0.1,
        hidden_units: Sequence[int] = HIDDEN_UNITS,
        field_offset: float = FIELD_OFFSET,
        batch_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_counts(layers=layers, heads=heads)
        check_non_negative("field_offset", field_offset)

    def build_network(self, shape: Shape) -> nn.Module:
        """Create the network for the input specification `shape`."""
        options = self.hparams
        layers = [
            AttentionLayer(shape.widths[0], options["heads"], options["dropout"])
            for _ in range(options["layers"])
        ]
        return FieldAttentionNetwork(
            shape, layers, options["hidden_units"], options["field_offset"], options["batch_norm"]
        )
