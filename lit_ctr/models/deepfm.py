"""Guo et al., "DeepFM: A Factorization-Machine based Neural Network for CTR Prediction", IJCAI 2017."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lit_ctr.models import DROPOUT, HIDDEN_UNITS, MLP_CHOICES, PAIRWISE_EMBEDDING_INIT
from lit_ctr.models.dnn import DNNNetwork
from lit_ctr.models.fm import PairwiseSum
from lit_ctr.nn import Embedded, Init, Shape
from lit_ctr.training.module import CTRModel


class DeepFMNetwork(DNNNetwork):
    """The network of `DeepFM`: logit = Σ_f w_f + Σ_{i<j} ⟨e_i, e_j⟩ + MLP(e_1 ‖ … ‖ e_F) w + b."""

    def __init__(self, shape: Shape, hidden_units: Sequence[int], dropout: float, batch_norm: bool) -> None:
        super().__init__(shape, hidden_units, dropout, batch_norm)
        self.pairs = PairwiseSum(shape)

    def forward(self, embedded: Embedded) -> Tensor:
        """Compute the logits.

        Args:
            embedded: The embedded batch, whose `flat` has shape (rows, total_width).

        Returns:
            Logits of shape (rows,), or (rows, labels) for multiple labels.
        """
        fm_logits = embedded.first_order + self.pairs(embedded.flat)
        return fm_logits + super().forward(embedded)


class DeepFM(CTRModel):
    """A factorization machine and an MLP on shared embeddings.

        logit = Σ_f w_f + Σ_{i<j} ⟨e_i, e_j⟩ + MLP(e_1 ‖ … ‖ e_F) w + b

    Args:
        hidden_units: The size of each MLP layer.
        dropout: The dropout probability of the hidden layers.
        batch_norm: Whether to apply batch normalization in each MLP layer.
        embedding_init: The standard deviation of the initial embeddings, or `"xavier"`.
    """

    equal_widths = True
    first_order = True
    several_labels = True
    search_space = MLP_CHOICES

    def __init__(
        self,
        hidden_units: Sequence[int] = HIDDEN_UNITS,
        dropout: float = DROPOUT,
        batch_norm: bool = False,
        embedding_init: Init = PAIRWISE_EMBEDDING_INIT,
        **kwargs: Any,
    ) -> None:
        super().__init__(embedding_init=embedding_init, **kwargs)

    def build_network(self, shape: Shape) -> nn.Module:
        """Create the network for the input specification `shape`."""
        options = self.hparams
        return DeepFMNetwork(shape, options["hidden_units"], options["dropout"], options["batch_norm"])
