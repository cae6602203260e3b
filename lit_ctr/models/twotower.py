"""Yi et al., "Sampling-Bias-Corrected Neural Modeling for Large Corpus Item Recommendations", RecSys 2019."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lit_ctr.nn.checks import check_layer_sizes
from lit_ctr.nn.layers import MLP
from lit_ctr.nn.retrieval import compute_recency_bias
from lit_ctr.training.retriever import Retriever

POOLING_SLOPES = (0.0, 1.0)
"""The history is averaged once with equal weights, and once with weights of 1 / (1 + steps since)."""


class TwoTowerNetwork(nn.Module):
    """An MLP on the last token and on weighted means of the history."""

    slopes: Tensor

    def __init__(self, dim: int, hidden_units: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.mlp = MLP((1 + len(POOLING_SLOPES)) * dim, hidden_units, dropout)
        self.output = nn.Linear(self.mlp.output_dim, dim)
        self.register_buffer("slopes", torch.tensor(POOLING_SLOPES))

    def forward(self, tokens: Tensor, segments: Tensor, last_only: bool) -> Tensor:
        """Map `tokens` (rows, length, dim) to the same shape, or with `last_only` to (rows, 1, dim)."""
        weights = compute_recency_bias(segments, self.slopes, last_only).softmax(3)
        means = (weights @ tokens[:, None]).unbind(1)
        return self.output(self.mlp(torch.cat([tokens[:, -1:] if last_only else tokens, *means], dim=2)))


class TwoTower(Retriever):
    """An MLP on the pooled history, the user's attributes and the context, and one on the item's attributes.

    Its cost per request is linear in the history's length, and lower than `SASRec`'s.

    Args:
        hidden_units: The size of each layer of the MLP on the pooled history.
    """

    def __init__(self, hidden_units: Sequence[int] = (256,), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_layer_sizes(hidden_units=hidden_units)

    def build_network(self, dim: int) -> nn.Module:
        """Create the sequence encoder for tokens of dimension `dim`."""
        return TwoTowerNetwork(dim, self.hparams["hidden_units"], self.hparams["dropout"])
