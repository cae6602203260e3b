"""A multi-layer perceptron on the concatenated embeddings."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lit_ctr.models import DROPOUT, HIDDEN_UNITS, MLP_CHOICES
from lit_ctr.nn import MLP, Embedded, Logit, Shape
from lit_ctr.training.module import CTRModel


class DNNNetwork(nn.Module):
    """The network of `DNN`: logit = MLP(e_1 ‖ … ‖ e_F) w + b."""

    def __init__(self, shape: Shape, hidden_units: Sequence[int], dropout: float, batch_norm: bool) -> None:
        super().__init__()
        self.mlp = MLP(shape.total_width, hidden_units, dropout, batch_norm)
        self.logit = Logit(self.mlp.output_dim, shape.labels)

    def forward(self, embedded: Embedded) -> Tensor:
        """Compute the logits.

        Args:
            embedded: The embedded batch, whose `flat` has shape (rows, total_width).

        Returns:
            Logits of shape (rows,), or (rows, labels) for multiple labels.
        """
        return self.logit(self.mlp(embedded.flat))


class DNN(CTRModel):
    """An MLP on the concatenated embeddings.

        logit = MLP(e_1 ‖ … ‖ e_F) w + b

    Args:
        hidden_units: The size of each MLP layer.
        dropout: The dropout probability of the hidden layers.
        batch_norm: Whether to apply batch normalization in each MLP layer.
    """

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
        return DNNNetwork(shape, options["hidden_units"], options["dropout"], options["batch_norm"])
