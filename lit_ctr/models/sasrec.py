"""Kang and McAuley, "Self-Attentive Sequential Recommendation" (SASRec), ICDM 2018."""

from typing import Any

import torch
from torch import Tensor, nn

from lit_ctr.nn.checks import check_counts
from lit_ctr.nn.retrieval import compute_recency_bias
from lit_ctr.nn.transformer import TransformerBlock, check_head_count
from lit_ctr.training.retriever import Retriever

MAX_SLOPE = 2.0


class SASRecNetwork(nn.Module):
    """A stack of causal `TransformerBlock`s. Each head has a different bias toward recent steps."""

    slopes: Tensor

    def __init__(self, dim: int, layers: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(TransformerBlock(dim, heads, dropout) for _ in range(layers))
        self.register_buffer("slopes", MAX_SLOPE * (torch.arange(heads) + 0.5) / heads)

    def forward(self, tokens: Tensor, segments: Tensor, last_only: bool) -> Tensor:
        """Map `tokens` (rows, length, dim) to the same shape, or with `last_only` to (rows, 1, dim)."""
        bias = compute_recency_bias(segments, self.slopes)
        for layer, block in enumerate(self.blocks, 1):
            assert isinstance(block, TransformerBlock)
            tokens = block.apply_with_bias(tokens, bias, last_only and layer == len(self.blocks))
        return tokens


class SASRec(Retriever):
    """A causal transformer over a user's history, whose output at each step is the query for the next item.

    Unlike the paper's, it has relative positions and the time between events, and trains with a softmax.

    Args:
        layers: The number of transformer blocks.
        heads: The number of attention heads, which must divide `embedding_dim`.
    """

    def __init__(self, layers: int = 2, heads: int = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_counts(layers=layers)
        check_head_count(self.hparams["embedding_dim"], heads)

    def build_network(self, dim: int) -> nn.Module:
        """Create the sequence encoder for tokens of dimension `dim`."""
        options = self.hparams
        return SASRecNetwork(dim, options["layers"], options["heads"], options["dropout"])
