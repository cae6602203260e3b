"""Self-attention blocks for behavior sequences: the transformer's, and HSTU's."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lit_ctr.errors import SettingsError
from lit_ctr.nn.layers import Dropout

AGE_KNOT_COUNT = 12
"""An age has one learned value at each integer below this count. log(1 + hours) reaches 11 at seven years."""
FEED_FORWARD_RATIO = 2
"""The hidden size of a transformer's feed-forward network, relative to its dimension."""
HSTU_OUTPUT_EPSILON = 0.1
"""The epsilon of the LayerNorm of A V. That sum can be near zero, where a small one amplifies rounding."""
_LAYER_NORM_EPSILON = 1e-6


class AgeEmbedding(nn.Module):
    """A learned piecewise-linear function of log(1 + hours), which is initialized to zero.

    Args:
        dim: The output dimension.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(AGE_KNOT_COUNT, dim))

    def forward(self, age: Tensor) -> Tensor:
        """Map `age` of any shape to (*age.shape, dim)."""
        knots = torch.arange(AGE_KNOT_COUNT, device=age.device)
        distances = (age.clamp(0, AGE_KNOT_COUNT - 1)[..., None] - knots).abs()
        return (1 - distances).relu().to(self.weight.dtype) @ self.weight


class TransformerBlock(nn.Module):
    """Multi-head self-attention and a feed-forward network, each with a residual and a LayerNorm.

        S = LayerNorm(X + Dropout(Concat_h(softmax(Q_h K_hᵀ / √d_h) V_h) W_O))
        Y = LayerNorm(S + Dropout(LeakyReLU(S W_1 + b_1) W_2 + b_2))

    Args:
        dim: The dimension of a step.
        heads: The number of attention heads, which must divide `dim`.
        dropout: The dropout probability of the two residual branches.
        causal: Whether a step attends only to itself and to earlier steps.

    Raises:
        SettingsError: If `heads` does not divide `dim`.
    """

    def __init__(self, dim: int, heads: int, dropout: float = 0.0, causal: bool = False) -> None:
        super().__init__()
        check_head_count(dim, heads)
        self.heads, self.causal = heads, causal
        self.query, self.key, self.value, self.output = (nn.Linear(dim, dim, bias=False) for _ in range(4))
        hidden_dim = FEED_FORWARD_RATIO * dim
        self.feed_forward = nn.Sequential(
            nn.Linear(dim, hidden_dim), nn.LeakyReLU(), nn.Linear(hidden_dim, dim)
        )
        self.attention_norm, self.output_norm = (nn.LayerNorm(dim, _LAYER_NORM_EPSILON) for _ in range(2))
        self.dropout = Dropout(dropout)

    def forward(self, steps: Tensor, mask: Tensor, last_only: bool = False) -> Tensor:
        """Apply the block.

        Args:
            steps: Shape (rows, length, dim).
            mask: Shape (rows, length), False at padding, to which no step attends.
            last_only: Whether to compute only the last step's output, in time linear in the length.

        Returns:
            Shape (rows, length, dim), or (rows, 1, dim) with `last_only`.
        """
        queries = steps[:, -1:] if last_only else steps
        query, key, value = self._project_heads(queries, steps)
        scores = query @ key.mT * query.shape[3] ** -0.5
        is_visible = _build_attention_mask(mask, queries.shape[1], self.causal)
        weights = scores.masked_fill(~is_visible, torch.finfo(scores.dtype).min).softmax(3)
        return self._combine_heads(queries, weights @ value)

    def apply_with_bias(self, steps: Tensor, bias: Tensor, last_only: bool = False) -> Tensor:
        """Apply the block with given attention logits added, which replace the mask and `causal`.

        Args:
            steps: Shape (rows, length, dim).
            bias: Shape (rows, heads, length, length), by query and key.
            last_only: Whether to compute only the last step's output.

        Returns:
            Shape (rows, length, dim), or (rows, 1, dim) with `last_only`.
        """
        queries, bias = (steps[:, -1:], bias[:, :, -1:]) if last_only else (steps, bias)
        attended = F.scaled_dot_product_attention(*self._project_heads(queries, steps), attn_mask=bias)
        return self._combine_heads(queries, attended)

    def _project_heads(self, queries: Tensor, steps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = (
            _split_heads(projected, self.heads)
            for projected in (self.query(queries), self.key(steps), self.value(steps))
        )
        return query, key, value

    def _combine_heads(self, queries: Tensor, attended: Tensor) -> Tensor:
        state = self.attention_norm(queries + self.dropout(self.output(_merge_heads(attended))))
        return self.output_norm(state + self.dropout(self.feed_forward(state)))


class HSTUBlock(nn.Module):
    """One causal layer of a Hierarchical Sequential Transduction Unit (Zhai et al., ICML 2024).

        U, V, Q, K = Split(SiLU(f_1(LayerNorm(X))))
        A          = SiLU(Q Kᵀ + rab)
        Y          = X + f_2(Dropout(LayerNorm(A V) ⊙ U))

    The relative attention bias rab is a learned function of the number of steps between the query and the
    key, plus one of the time between them. There is no softmax, so the output reflects how many steps match.

    Args:
        dim: The dimension of a step.
        heads: The number of attention heads, which must divide `dim`.
        max_length: The maximum number of steps.
        dropout: The dropout probability before f_2.
        has_age: Whether `forward` receives the age of each step.

    Raises:
        SettingsError: If `heads` does not divide `dim`.
    """

    def __init__(
        self, dim: int, heads: int, max_length: int, dropout: float = 0.0, has_age: bool = False
    ) -> None:
        super().__init__()
        check_head_count(dim, heads)
        self.heads = heads
        # f_1 is split, because `last_only` needs U and Q for one step only.
        self.gate_query, self.value_key = nn.Linear(dim, 2 * dim), nn.Linear(dim, 2 * dim)
        self.output = nn.Linear(dim, dim)
        self.norm = nn.LayerNorm(dim, _LAYER_NORM_EPSILON, elementwise_affine=False)
        self.output_norm = nn.LayerNorm(dim, HSTU_OUTPUT_EPSILON, elementwise_affine=False)
        self.position_bias = nn.Parameter(torch.zeros(max_length))
        self.time_bias = AgeEmbedding(1) if has_age else None
        self.dropout = Dropout(dropout)

    def forward(
        self, steps: Tensor, mask: Tensor, age: Tensor | None = None, last_only: bool = False
    ) -> Tensor:
        """Apply the layer.

        Args:
            steps: Shape (rows, length, dim), oldest first.
            mask: Shape (rows, length), False at padding, to which no step attends.
            age: With `has_age`, log(1 + hours since each step), of shape (rows, length).
            last_only: Whether to compute only the last step's output, in time linear in the length.

        Returns:
            Shape (rows, length, dim), or (rows, 1, dim) with `last_only`.
        """
        query_count, normalized = 1 if last_only else steps.shape[1], self.norm(steps)
        gate, query = F.silu(self.gate_query(normalized[:, -query_count:])).chunk(2, dim=2)
        value, key = F.silu(self.value_key(normalized)).chunk(2, dim=2)
        positions = torch.arange(steps.shape[1], device=steps.device)
        bias = self.position_bias[(positions[-query_count:, None] - positions).clamp(min=0)]
        if self.time_bias is not None and age is not None:
            hours = age.exp()
            elapsed = (hours[:, None] - hours[:, -query_count:, None]).abs().log1p()
            bias = (bias + self.time_bias(elapsed)[..., 0])[:, None]
        scores = _split_heads(query, self.heads) @ _split_heads(key, self.heads).mT + bias
        weights = F.silu(scores) * _build_attention_mask(mask, query_count, causal=True)
        attended = _merge_heads(weights @ _split_heads(value, self.heads))
        return steps[:, -query_count:] + self.output(self.dropout(self.output_norm(attended) * gate))


def check_head_count(dim: int, heads: int) -> None:
    """Raise `SettingsError` unless `heads` is a positive divisor of `dim`."""
    if heads < 1 or dim % heads:
        raise SettingsError(f"heads must be a positive divisor of the dimension {dim}, not {heads!r}.")


def _build_attention_mask(mask: Tensor, query_count: int, causal: bool) -> Tensor:
    """Return the keys that the last `query_count` steps see, expandable to (rows, heads, queries, keys)."""
    is_visible = mask[:, None, None]
    if not causal:
        return is_visible
    positions = torch.arange(mask.shape[1], device=mask.device)
    return is_visible & (positions[-query_count:, None] >= positions)


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """Convert (rows, length, dim) to (rows, heads, length, dim / heads)."""
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def _merge_heads(x: Tensor) -> Tensor:
    """Convert (rows, heads, length, dim / heads) to (rows, length, dim)."""
    return x.transpose(1, 2).flatten(2)
