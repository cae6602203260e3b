"""Mao et al., "FinalMLP: An Enhanced Two-Stream MLP Model for CTR Prediction", AAAI 2023."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lit_ctr.errors import SettingsError
from lit_ctr.models import DROPOUT, HIDDEN_UNITS, MLP_CHOICES
from lit_ctr.nn import MLP, Embedded, Logit, Shape
from lit_ctr.nn.checks import check_counts
from lit_ctr.training.module import CTRModel

CONTEXT_DIM = 16
GATE_UNITS = 64


class MLPStream(nn.Module):
    """One stream of FinalMLP: o = MLP(2 σ(Gate(c)) ⊙ E), where Gate is an MLP and c a learned vector."""

    def __init__(self, input_dim: int, hidden_units: Sequence[int], dropout: float, batch_norm: bool) -> None:
        super().__init__()
        self.context = nn.Parameter(torch.randn(1, CONTEXT_DIM))
        self.gate = nn.Sequential(
            nn.Linear(CONTEXT_DIM, GATE_UNITS), nn.ReLU(), nn.Linear(GATE_UNITS, input_dim)
        )
        self.mlp = MLP(input_dim, hidden_units, dropout, batch_norm)

    def forward(self, flat: Tensor) -> Tensor:
        """Map `flat` of shape (rows, input_dim) to (rows, hidden_units[-1])."""
        return self.mlp(2 * self.gate(self.context).sigmoid() * flat)


class FinalMLPNetwork(nn.Module):
    """The network of `FinalMLP`, which fuses the stream outputs o_1 and o_2.

    logit = b + o_1 w_1 + o_2 w_2 + Σ_k o_1k W_k o_2kᵀ        where o_ik is chunk k of o_i
    """

    def __init__(self, shape: Shape, first: MLPStream, second: MLPStream, head_count: int) -> None:
        super().__init__()
        self.first, self.second = first, second
        first_dim, second_dim = first.mlp.output_dim, second.mlp.output_dim
        self.logit = Logit(first_dim + second_dim, shape.labels)
        scale = (head_count / (first_dim * second_dim)) ** 0.5
        self.bilinear = nn.Parameter(
            scale
            * torch.randn(head_count, first_dim // head_count, second_dim // head_count, *shape.label_axis)
        )

    def forward(self, embedded: Embedded) -> Tensor:
        """Compute the logits.

        Args:
            embedded: The embedded batch, whose `flat` has shape (rows, total_width).

        Returns:
            Logits of shape (rows,), or (rows, labels) for multiple labels.
        """
        first, second = self.first(embedded.flat), self.second(embedded.flat)
        linear_logits = self.logit(torch.cat([first, second], 1))
        chunks = first.unflatten(1, self.bilinear.shape[:2])
        projected = torch.einsum("bki,kij...->b...kj", chunks, self.bilinear).flatten(-2)
        return linear_logits + (projected.to(linear_logits.dtype).movedim(0, -2) * second).sum(-1).movedim(
            -1, 0
        )


class FinalMLP(CTRModel):
    """Two MLP streams with separate feature gates, fused by a multi-head bilinear form.

        logit = b + o_1 w_1 + o_2 w_2 + Σ_k o_1k W_k o_2kᵀ        where o_ik is chunk k of stream i's output

    The paper conditions each gate either on a learned vector or on selected user or item fields. This
    implements the first variant, which needs no column selection.

    Args:
        hidden_units: The size of each layer of the first stream.
        second_units: The size of each layer of the second stream.
        heads: The number of heads of the bilinear form. It must divide the last layer size of both streams.
        dropout: The dropout probability of the hidden layers.
        batch_norm: Whether to apply batch normalization in each MLP layer.
    """

    several_labels = True
    search_space = MLP_CHOICES

    def __init__(
        self,
        hidden_units: Sequence[int] = HIDDEN_UNITS,
        second_units: Sequence[int] = (128,),
        heads: int = 4,
        dropout: float = DROPOUT,
        batch_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_counts(heads=heads)
        for name, units in {"hidden_units": hidden_units, "second_units": second_units}.items():
            if not units or units[-1] % heads:
                raise SettingsError(f"{name} must end in a multiple of heads ({heads}), not {list(units)}.")

    def build_network(self, shape: Shape) -> nn.Module:
        """Create the network for the input specification `shape`."""
        options = self.hparams
        first, second = (
            MLPStream(shape.total_width, options[option_name], options["dropout"], options["batch_norm"])
            for option_name in ("hidden_units", "second_units")
        )
        return FinalMLPNetwork(shape, first, second, options["heads"])
