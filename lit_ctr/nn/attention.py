"""Multi-head self-attention over the fields of a row.

In the usual (rows, fields, dim) layout, the inner loop of every operation has only `fields` or `dim`
iterations. Here the hidden state has the layout (dim, rows, fields), weight matrices are (out, in), and head
h uses the features h, h + head_count, h + 2 · head_count, …. Each projection is then a single matrix
product, normalization is vectorized over contiguous memory, and splitting into heads needs no copy.

Attention over fields is memory-bound. `ScaledDotProductAttention` and `ResidualLayerNormFunction` therefore
have custom backward passes: they operate in place, minimize the tensors saved for backward, and avoid torch's
softmax and LayerNorm, which are slow over short dimensions.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lit_ctr.nn.inputs import Embedded, Shape
from lit_ctr.nn.layers import MLP, Dropout, Logit, disable_autocast, is_eager_on_cpu

NORM_EPSILON = 1e-6
_INITIAL_STD = 0.05
# Powers of two up to this exponent can be summed and divided in float32 without overflow or underflow.
_MAX_SAFE_EXPONENT = 60
# On the CPU, rows are processed in chunks whose hidden state and attention weights total about this size.
_CHUNK_ELEMENTS = 800_000

type AdapterInputs = Sequence[tuple[Tensor, ...]]
"""The `adapter_args` of each layer's `forward`."""
type ChunkFunction = Callable[[Tensor, AdapterInputs], Tensor]
"""Maps the embeddings of a chunk, (rows, total_width), and its adapter inputs to a result per row."""


class AttentionLayer(nn.Module):
    """One multi-head self-attention layer, without a feed-forward sublayer.

        A  = softmax(Q Kᵀ / √k)        for each head of dimension k, where Q, K, V = X W_Q, X W_K, X W_V
        X' = LayerNorm(X + Dropout(concat(Dropout(A) V) W_O))

    Args:
        dim: The embedding dimension of a field.
        head_count: The number of attention heads. The dimension of Q, K and V is `dim` rounded up to a
            multiple of it.
        dropout: The dropout probability of the attention weights and of the layer output.
        adapter: An optional module that maps `(query, key, *adapter_args)` to an adapted query and key.
        small_norm_init: Whether to initialize the LayerNorm parameters from N(0, 0.05²), not to the identity.
    """

    def __init__(
        self,
        dim: int,
        head_count: int,
        dropout: float,
        adapter: nn.Module | None = None,
        small_norm_init: bool = False,
    ) -> None:
        super().__init__()
        self.head_count = head_count
        attention_dim = compute_attention_dim(dim, head_count)
        self.query, self.key, self.value = (_create_small_parameter(attention_dim, dim) for _ in range(3))
        self.output = _create_small_parameter(dim, attention_dim)
        self.adapter = adapter
        self.dropout = Dropout(dropout)
        self.norm = ResidualNorm(dim, dropout, small_norm_init)

    def forward(self, x: Tensor, *adapter_args: Tensor) -> Tensor:
        """Apply self-attention over the fields.

        Args:
            x: The hidden state, of shape (dim, rows, fields). The feature dimension is first.
            *adapter_args: Additional inputs of `adapter`.

        Returns:
            The next hidden state, of shape (dim, rows, fields).
        """
        _, row_count, field_count = x.shape
        query, key = self._compute_query_and_key(x, adapter_args)
        value = self._split_heads(_project_state(self.value, x))
        mask = None
        if self.dropout.is_active:
            mask = self.dropout.sample_sliding_mask((self.head_count, row_count, field_count, field_count), x)
        attended = ScaledDotProductAttention.apply(query, key, value, mask)
        # Without `flatten`, torch.export cannot prove that the view is valid for every batch size.
        attended = attended.flatten().view(-1, row_count, field_count)
        return self.norm(x, _project_state(self.output, attended))

    def compute_attention_weights(self, x: Tensor, *adapter_args: Tensor) -> Tensor:
        """Compute the attention weights A, without dropout.

        Args:
            x: The hidden state, of shape (dim, rows, fields).
            *adapter_args: Additional inputs of `adapter`.

        Returns:
            Shape (rows, heads, query fields, key fields).
        """
        weights = compute_attention_scores(*self._compute_query_and_key(x, adapter_args)).softmax(1)
        return weights.unflatten(0, (self.head_count, -1)).permute(1, 0, 3, 2)

    def _compute_query_and_key(self, x: Tensor, adapter_args: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        query, key = _project_state(self.query, x), _project_state(self.key, x)
        if self.adapter is not None:
            query, key = self.adapter(query, key, *adapter_args)
        return self._split_heads(query), self._split_heads(key)

    def _split_heads(self, x: Tensor) -> Tensor:
        """Reshape `x` from (attention dim, rows, fields) to (head dim, heads · rows, fields)."""
        return x.reshape(x.shape[0] // self.head_count, -1, x.shape[2])


class ResidualNorm(nn.Module):
    """A residual connection followed by layer normalization: LayerNorm(x + Dropout(update)).

    Args:
        dim: The size of the normalized dimension, which is the first.
        dropout: The dropout probability of the update.
        small_init: Whether to initialize the parameters from N(0, 0.05²), not to the identity.
    """

    def __init__(self, dim: int, dropout: float, small_init: bool = False) -> None:
        super().__init__()
        self.dropout = Dropout(dropout)
        self.gain = _create_small_parameter(dim) if small_init else nn.Parameter(torch.ones(dim))
        self.shift = _create_small_parameter(dim) if small_init else nn.Parameter(torch.zeros(dim))

    def forward(self, x: Tensor, update: Tensor) -> Tensor:
        """Return the normalized sum in the shape of `x`, (dim, rows, fields).

        `update` has the same number of elements, but may split its last two dimensions differently.
        """
        mask = (
            self.dropout.sample_sliding_mask(x.shape, x).reshape_as(update)
            if self.dropout.is_active
            else None
        )
        output = ResidualLayerNormFunction.apply(x.reshape_as(update), update, mask, self.gain, self.shift)
        return output.reshape_as(x)


class FieldAttentionNetwork(nn.Module):
    """Attention layers over the fields, followed by a linear output layer on the flattened hidden state.

    The attention layers ignore autocast, because the dtype conversions cost more than their small matrix
    products save.

    Args:
        shape: The input specification. All fields must have the same embedding dimension.
        layers: The attention layers.
        hidden_units: The layer sizes of an optional parallel MLP on the embeddings, whose logit is added.
        field_offset: The standard deviation of a fixed random vector that is added to each field. Without it,
            LayerNorm rescales small embeddings, so an L2 penalty cannot regularize rare ids.
        batch_norm: Whether to apply batch normalization in each layer of the MLP.
    """

    offsets: Tensor | None

    def __init__(
        self,
        shape: Shape,
        layers: Sequence[AttentionLayer],
        hidden_units: Sequence[int] = (),
        field_offset: float = 0.0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.register_buffer(
            "offsets", field_offset * torch.randn(shape.total_width) if field_offset else None
        )
        self.field_count, self.dim = shape.fields, shape.widths[0]
        self.layers = nn.ModuleList(layers)
        self.head = Logit(shape.total_width, shape.labels)
        self.beside = None  # The parallel MLP. The name is a key in saved state dicts.
        if hidden_units:
            mlp = MLP(shape.total_width, hidden_units, layers[0].dropout.p, batch_norm)
            self.beside = nn.Sequential(mlp, Logit(mlp.output_dim, shape.labels))
        self._rows_per_chunk = max(
            _CHUNK_ELEMENTS // (self.field_count * (self.dim + layers[0].head_count * self.field_count)), 1
        )

    def forward(self, embedded: Embedded) -> Tensor:
        """Compute the logits.

        Args:
            embedded: The embedded batch, whose `flat` has shape (rows, total_width).

        Returns:
            Logits of shape (rows,), or (rows, labels) for multiple labels.
        """
        logits = self._apply_to_batch(embedded, self._compute_logits)
        return logits if self.beside is None else logits + self.beside(embedded.flat)

    def compute_attention_maps(self, embedded: Embedded) -> Tensor:
        """Compute the attention weights of all layers. Call this in evaluation mode.

        Args:
            embedded: The embedded batch.

        Returns:
            Shape (rows, layers, heads, query fields, key fields).
        """
        return self._apply_to_batch(embedded, self._compute_maps)

    def _apply_to_batch(self, embedded: Embedded, chunk_function: ChunkFunction) -> Tensor:
        flat = embedded.flat.to(self.head.weight.dtype)
        if self.offsets is not None:
            flat = flat + self.offsets
        with disable_autocast(flat):
            return self._run_in_chunks(embedded._replace(flat=flat), chunk_function)

    def _run_in_chunks(self, embedded: Embedded, chunk_function: ChunkFunction) -> Tensor:
        flat, empty_adapter_inputs = embedded.flat, [()] * len(self.layers)
        if not is_eager_on_cpu(flat):
            return chunk_function(flat, empty_adapter_inputs)
        return torch.cat(
            [chunk_function(chunk, empty_adapter_inputs) for chunk in flat.chunk(self._count_chunks(flat))]
        )

    def _count_chunks(self, flat: Tensor) -> int:
        return max(round(flat.shape[0] / self._rows_per_chunk), 1) if is_eager_on_cpu(flat) else 1

    def _to_state_layout(self, flat: Tensor) -> Tensor:
        """Convert `flat` from (rows, fields · dim) to (dim, rows, fields)."""
        return flat.reshape(-1, self.dim).T.contiguous().unflatten(1, (-1, self.field_count))

    def _compute_logits(self, flat: Tensor, adapter_inputs: AdapterInputs) -> Tensor:
        state = self._to_state_layout(flat)
        for layer, adapter_args in zip(self.layers, adapter_inputs, strict=True):
            state = layer(state, *adapter_args)
        return self.head(state.flatten(1).T.reshape(flat.shape))

    def _compute_maps(self, flat: Tensor, adapter_inputs: AdapterInputs) -> Tensor:
        state, maps = self._to_state_layout(flat), []
        for layer, adapter_args in zip(self.layers, adapter_inputs, strict=True):
            maps.append(cast(AttentionLayer, layer).compute_attention_weights(state, *adapter_args))
            state = layer(state, *adapter_args)
        return torch.stack(maps, dim=1)


def compute_attention_dim(dim: int, head_count: int) -> int:
    """Return the dimension of queries, keys and values: `dim` rounded up to a multiple of `head_count`."""
    return -(-dim // head_count) * head_count


def _project_state(weight: Tensor, x: Tensor) -> Tensor:
    return (weight @ x.flatten(1)).unflatten(1, x.shape[1:])


def _create_small_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * _INITIAL_STD)


def compute_attention_scores(query: Tensor, key: Tensor, factor: float = 1.0) -> Tensor:
    """Compute factor · q·k / √k. `query` and `key` are (k, n, fields); the result is (n, keys, queries)."""
    scale = factor * query.shape[0] ** -0.5
    return torch.baddbmm(
        query.new_zeros(()), key.permute(1, 2, 0), query.transpose(0, 1), beta=0, alpha=scale
    )


class ScaledDotProductAttention(torch.autograd.Function):
    """O = (softmax(Q Kᵀ / √k) ⊙ mask) V for n independent heads. Q, K, V and O have shape (k, n, fields).

    `mask` is an inverted dropout mask, or None for no dropout.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        exp_scores = _compute_unnormalized_softmax(query, key)
        normalizers = exp_scores.sum(1)
        masked_exp_scores = (
            exp_scores if mask is None else (exp_scores.view_as(mask) * mask).view_as(exp_scores)
        )
        # The softmax normalization is applied to the output, which has fewer elements than the weights.
        output = _multiply_batched(value, masked_exp_scores).div_(normalizers)
        ctx.save_for_backward(query, key, value, exp_scores, masked_exp_scores, normalizers, output)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, exp_scores, masked_exp_scores, normalizers, output = ctx.saved_tensors
        grad = grad / normalizers
        normalizer_term = (grad * output).sum(0).unsqueeze(1)
        grad_scores = compute_attention_scores(grad, value).mul_(masked_exp_scores)
        grad_scores.addcmul_(exp_scores, normalizer_term, value=-(query.shape[0] ** -0.5))
        return (
            _multiply_batched(key, grad_scores),
            _multiply_batched(query, grad_scores.mT),
            _multiply_batched(grad, masked_exp_scores.mT),
            None,
        )


def _compute_unnormalized_softmax(query: Tensor, key: Tensor) -> Tensor:
    """Return the attention weights up to a factor per query, of shape (n, keys, queries)."""
    if not is_eager_on_cpu(query):
        return compute_attention_scores(query, key).softmax(1)
    scores = compute_attention_scores(query, key, math.log2(math.e))  # exp2 is faster than exp
    # A global range check is much cheaper than a maximum per query, which is rarely needed.
    min_score, max_score = scores.aminmax()
    if max(-min_score.item(), max_score.item()) > _MAX_SAFE_EXPONENT:
        scores -= scores.amax(1, keepdim=True)
    return scores.exp2_()


def _multiply_batched(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiply each `x[:, i]` by `matrices[i]`, for shapes (k, n, fields) and (n, fields, fields)."""
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1).contiguous()


class ResidualLayerNormFunction(torch.autograd.Function):
    """LayerNorm(x + update ⊙ mask) over the first of three dimensions."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, update: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor
    ) -> Tensor:
        residual_sum = x + update if mask is None else torch.addcmul(x, update, mask)
        residual_sum -= residual_sum.mean(0)
        inverse_std = (residual_sum * residual_sum).mean(0).add_(NORM_EPSILON).rsqrt_()
        normalized = residual_sum.mul_(inverse_std)
        ctx.save_for_backward(normalized, inverse_std, mask, weight)
        return (normalized * weight[:, None, None]).add_(bias[:, None, None])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, Tensor, Tensor]:
        normalized, inverse_std, mask, weight = ctx.saved_tensors
        grad, flat_normalized = grad.contiguous().flatten(1), normalized.flatten(1)
        grad_times_normalized = grad * flat_normalized
        grad_weight, grad_bias = grad_times_normalized.sum(1), grad.sum(1)
        weight_over_dim = weight / len(weight)
        variance_term = weight_over_dim @ grad_times_normalized
        grad_sum = torch.mul(grad, weight[:, None], out=grad_times_normalized).sub_(weight_over_dim @ grad)
        grad_sum = (
            grad_sum.addcmul_(flat_normalized, variance_term, value=-1).view_as(normalized).mul_(inverse_std)
        )
        return grad_sum, grad_sum if mask is None else grad_sum * mask, None, grad_weight, grad_bias
