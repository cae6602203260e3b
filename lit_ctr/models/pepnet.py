"""Chang et al., "PEPNet: Parameter and Embedding Personalized Network for Infusing with Personalized Prior
Information", KDD 2023."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lit_ctr.models import DROPOUT, HIDDEN_UNITS, MLP_CHOICES
from lit_ctr.nn import MLP, Embedded, Logit, Shape
from lit_ctr.nn.checks import check_counts
from lit_ctr.nn.scenario import ScenarioTable
from lit_ctr.training.module import CTRModel

PRIOR_DIM = 16


class GateUnit(nn.Module):
    """The gate unit 2 σ(ReLU((prior ‖ x) W + b) W' + b'), with outputs in (0, 2). x is detached."""

    def __init__(self, input_dim: int, hidden_dim: int, output_dim: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(PRIOR_DIM + input_dim, hidden_dim)
        self.output = nn.Linear(hidden_dim, output_dim)

    def forward(self, prior: Tensor, x: Tensor) -> Tensor:
        """Map `prior` (rows, PRIOR_DIM) and `x` (rows, input_dim) to gates of shape (rows, output_dim)."""
        return 2 * self.output(self.hidden(torch.cat([prior, x.detach()], 1)).relu()).sigmoid()


class PEPNetwork(nn.Module):
    """The network of `PEPNet`.

    EPNet scales the embeddings, O = Gate(p_s, E) ⊙ E, and PPNet scales hidden layer l by Gate_l(p_s, O).
    """

    def __init__(self, shape: Shape, hidden_units: Sequence[int], gate_units: int, dropout: float) -> None:
        super().__init__()
        dim = shape.total_width
        dims = [dim, *hidden_units]
        self.prior = ScenarioTable(shape.scenarios, 0.1 * torch.randn(PRIOR_DIM))
        self.embedding_gate = GateUnit(dim, gate_units, dim)
        self.layers = nn.ModuleList(
            MLP(input_dim, [output_dim], dropout) for input_dim, output_dim in pairwise(dims)
        )
        self.gates = nn.ModuleList(GateUnit(dim, gate_units, units) for units in hidden_units)
        self.logit = Logit(dims[-1], shape.labels)

    def forward(self, embedded: Embedded) -> Tensor:
        """Compute the logits.

        Args:
            embedded: The embedded batch, whose `flat` has shape (rows, total_width).

        Returns:
            Logits of shape (rows,), or (rows, labels) for multiple labels.
        """
        prior = self.prior(embedded.scenario)
        hidden = gated_embeddings = self.embedding_gate(prior, embedded.flat) * embedded.flat
        for layer, gate in zip(self.layers, self.gates, strict=True):
            hidden = gate(prior, gated_embeddings) * layer(hidden)
        return self.logit(hidden)


class PEPNet(CTRModel):
    """An MLP whose input and hidden units are scaled by gates conditioned on the scenario and the row.

        O = Gate(p_s, E) ⊙ E        h_l = Gate_l(p_s, O) ⊙ Layer_l(h_{l-1})        h_0 = O

    All labels share one tower. In the paper, the prior of the hidden layers' gates consists of selected user,
    item and author features. Here the prior p_s of every gate is a learned vector per scenario, and the gates
    receive those features only as part of the embeddings E.

    Args:
        hidden_units: The size of each MLP layer.
        gate_units: The size of a gate's hidden layer.
        dropout: The dropout probability of the hidden layers.
    """

    several_labels = True
    search_space = MLP_CHOICES

    def __init__(
        self,
        hidden_units: Sequence[int] = HIDDEN_UNITS,
        gate_units: int = 32,
        dropout: float = DROPOUT,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_counts(gate_units=gate_units)

    def build_network(self, shape: Shape) -> nn.Module:
        """Create the network for the input specification `shape`."""
        options = self.hparams
        return PEPNetwork(shape, options["hidden_units"], options["gate_units"], options["dropout"])
