"""Cheng et al., "Wide & Deep Learning for Recommender Systems", DLRS 2016."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lit_ctr.models import DROPOUT, HIDDEN_UNITS, MLP_CHOICES
from lit_ctr.models.dnn import DNNNetwork
from lit_ctr.nn import Embedded, Shape
from lit_ctr.training.module import CTRModel


class WideDeepNetwork(DNNNetwork):
    """The network of `WideDeep`: logit = Σ_f w_f + MLP(e_1 ‖ … ‖ e_F) w + b."""

    def forward(self, embedded: Embedded) -> Tensor:
        """Compute the logits.

        Args:
            embedded: The embedded batch, whose `flat` has shape (rows, total_width).

        Returns:
            Logits of shape (rows,), or (rows, labels) for multiple labels.
        """
        return embedded.first_order + super().forward(embedded)


class WideDeep(CTRModel):
    """Logistic regression and an MLP, trained jointly.

        logit = Σ_f w_f + MLP(e_1 ‖ … ‖ e_F) w + b

    Unlike in the paper, the wide part has no manual feature crosses and uses the optimizer of the deep part.
    To add a feature cross, add it to the data as a column.

    Args:
        hidden_units: The size of each MLP layer.
        dropout: The dropout probability of the hidden layers.
        batch_norm: Whether to apply batch normalization in each MLP layer.
    """

    first_order = True
    several_labels = True
    search_space = MLP_CHOICES

    def __init__(
        self,
        hidden_units: Sequence[int] = HIDDEN_UNITS,
        dropout: float = DROPOUT,
        batch_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)

    def build_network(self, shape: Shape) -> nn.Module:
        """Create the network for the input specification `shape`."""
        options = self.hparams
        return WideDeepNetwork(shape, options["hidden_units"], options["dropout"], options["batch_norm"])
