"""Feed-forward layers shared by the networks, optimized for CPUs and safe under autocast."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lit_ctr.errors import SettingsError

# torch's default library, MKL, leaves AVX-512 unused on AMD processors, and oneDNN does not. Calling oneDNN
# directly keeps full float32 accuracy and changes no global setting.
PREFER_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
)
# oneDNN reorders the weights on every call, which outweighs its speedup on small matrix products.
_MIN_ONEDNN_ROWS = 128
_MIN_ONEDNN_WEIGHTS = 128 * 128

_BYTE_VALUE_COUNT = 256
_MIN_INT64 = -(2**63)


def is_eager_on_cpu(x: Tensor) -> bool:
    """Return whether `x` is on the CPU, outside `torch.compile` and `torch.export`.

    Only then does reading a value need no synchronization, and chunking improve cache locality.
    """
    return x.is_cpu and not torch.compiler.is_compiling()


def get_autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Return the autocast dtype for the device of `x`, or None if autocast is disabled."""
    device_type = x.device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def disable_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Return a context manager that disables autocast on the device of `x`.

    If autocast is already disabled it is a no-op, which adds no node to an exported graph.
    """
    return torch.autocast(x.device.type, enabled=False) if get_autocast_dtype(x) else nullcontext()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear(x, weight, bias)`, with oneDNN where that is faster than MKL.

    oneDNN requires `PREFER_ONEDNN`, and at least `_MIN_ONEDNN_ROWS` rows and `_MIN_ONEDNN_WEIGHTS` weights.
    """
    return (
        _OneDNNLinear.apply(x, weight, bias)
        if _should_use_onednn(x, weight)
        else nn.functional.linear(x, weight, bias)
    )


def _should_use_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        PREFER_ONEDNN
        and is_eager_on_cpu(x)
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and x.dim() == 2
        and x.shape[0] >= _MIN_ONEDNN_ROWS
        and weight.numel() >= _MIN_ONEDNN_WEIGHTS
    )


class _OneDNNLinear(torch.autograd.Function):
    """A linear transformation whose forward and backward matrix products use oneDNN."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        return linear(grad, weight.T), linear(grad.T, x.T), grad.sum(0) if ctx.needs_input_grad[2] else None


class Linear(nn.Linear):
    """An `nn.Linear` whose forward pass calls `linear`, which selects oneDNN or MKL by matrix size."""

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` of shape (..., in_features) to (..., out_features)."""
        return linear(x, self.weight, self.bias)


class Dropout(nn.Module):
    """Inverted dropout with a faster mask on the CPU.

    On the CPU, `nn.Dropout` spends most of its time drawing one random number per element. This layer masks
    eight elements with each 64-bit random number, so `p` is rounded to a multiple of 1/256.

    Args:
        p: The probability of zeroing an element in training mode, in [0, 1).

    Raises:
        SettingsError: If `p` is out of range.
    """

    def __init__(self, p: float) -> None:
        super().__init__()
        if not 0 <= p < 1:
            raise SettingsError(f"dropout must be at least 0 and less than 1, not {p!r}.")
        self.p = p
        self._drop_threshold = min(max(round(p * _BYTE_VALUE_COUNT), 1), _BYTE_VALUE_COUNT - 1)

    @property
    def is_active(self) -> bool:
        """Whether the layer is in training mode and `p` is positive."""
        return self.training and self.p > 0

    def forward(self, x: Tensor) -> Tensor:
        """Apply dropout.

        Args:
            x: A tensor of any shape.

        Returns:
            A tensor of the same shape. In evaluation mode, `x` itself.
        """
        if not self.is_active:
            return x
        return x * self.sample_mask(x.shape, x) if is_eager_on_cpu(x) else nn.functional.dropout(x, self.p)

    def sample_mask(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """Sample a dropout mask.

        Args:
            shape: The shape of the mask.
            like: A tensor with the dtype and device of the mask.

        Returns:
            A tensor that is 0 at dropped elements and 1 / (1 - p) elsewhere.
        """
        if not is_eager_on_cpu(like):
            return nn.functional.dropout(like.new_ones(shape), self.p)
        element_count = math.prod(shape)
        random_words = torch.empty((element_count + 7) // 8, dtype=torch.int64)
        random_bytes = random_words.random_(_MIN_INT64, None).view(torch.uint8)[:element_count].view(shape)
        keep_mask = random_bytes.to(like.dtype).ge_(self._drop_threshold)
        return keep_mask.mul_(_BYTE_VALUE_COUNT / (_BYTE_VALUE_COUNT - self._drop_threshold))

    def sample_sliding_mask(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """Sample a dropout mask with only `units + rows - 1` random values per trailing index.

        Each row is a window of one longer mask, shifted by one unit per row. The elements of a row are
        dropped independently, so its loss has the same distribution as with a separately sampled mask.

        Args:
            shape: The shape of the mask, (units, rows, ...).
            like: A tensor with the dtype and device of the mask.

        Returns:
            A view with overlapping memory, with the values of `sample_mask`.
        """
        unit_count, row_count, *trailing_dims = shape
        return (
            self.sample_mask((unit_count + row_count - 1, *trailing_dims), like)
            .unfold(0, row_count, 1)
            .movedim(-1, 1)
        )

    def extra_repr(self) -> str:
        return f"p={self.p}"


class BatchNorm(nn.BatchNorm1d):
    """`nn.BatchNorm1d` that uses its running statistics for a training batch of one row."""

    def forward(self, x: Tensor) -> Tensor:
        """Normalize `x` of shape (rows, num_features)."""
        if self.training and x.shape[0] == 1:
            return nn.functional.batch_norm(
                x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        return super().forward(x)


class MLP(nn.Sequential):
    """A multilayer perceptron: Linear → BatchNorm (optional) → ReLU → Dropout for each hidden layer.

    It maps (rows, input_dim) to (rows, output_dim).

    Args:
        input_dim: The input dimension.
        hidden_units: The size of each hidden layer. If empty, the MLP is the identity.
        dropout: The dropout probability after each layer.
        batch_norm: Whether to apply batch normalization in each layer.

    Attributes:
        output_dim: The last entry of `hidden_units`, or `input_dim` if there is none.

    Raises:
        SettingsError: If `hidden_units` is not a sequence of positive integers.
    """

    def __init__(
        self, input_dim: int, hidden_units: Sequence[int], dropout: float = 0.0, batch_norm: bool = False
    ) -> None:
        super().__init__()
        if isinstance(hidden_units, int) or any(units < 1 for units in hidden_units):
            raise SettingsError(f"hidden_units must be a list of positive integers, not {hidden_units!r}.")
        self.output_dim = input_dim
        for units in hidden_units:
            layer = Linear(self.output_dim, units)
            nn.init.xavier_uniform_(layer.weight)
            self.append(layer)
            if batch_norm:
                self.append(BatchNorm(units))
            self.extend([nn.ReLU(inplace=True), Dropout(dropout)])
            self.output_dim = units


class Logit(nn.Linear):
    """The linear output layer of a network.

    It ignores autocast, because the low precision of bfloat16 would produce ties between the scores of
    different rows.

    Args:
        input_dim: The input dimension.
        label_count: The number of logits per row.
    """

    def __init__(self, input_dim: int, label_count: int = 1) -> None:
        super().__init__(input_dim, label_count)

    def forward(self, x: Tensor) -> Tensor:
        """Compute the logits.

        Args:
            x: Shape (rows, input_dim).

        Returns:
            Logits in the dtype of the weights: shape (rows,), or (rows, label_count) for multiple labels.
        """
        with disable_autocast(x):
            logits = super().forward(x.to(self.weight.dtype))
        # ONNX fails on squeezing a dimension whose size is not 1.
        return logits.squeeze(-1) if self.out_features == 1 else logits
