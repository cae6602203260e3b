"""The cross networks of DCN-V2 (Wang et al., 2021) and GDCN (Wang et al., 2023)."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lit_ctr.nn.checks import check_choice, check_counts
from lit_ctr.nn.inputs import Embedded
from lit_ctr.nn.layers import MLP, Linear, Logit, get_autocast_dtype, is_eager_on_cpu, linear

Structure = Literal["parallel", "stacked", "cross"]

# The number of rows per chunk on the CPU, chosen so that intermediate tensors fit in the cache.
_CHUNK_ROWS = 1024


class CrossStack(nn.Module):
    """The cross layers of DCN-V2.

        c_{l+1} = c_l + c_0 ⊙ (c_l C_l + b_l)

    Args:
        dim: The dimension of the input c_0.
        layers: The number of cross layers.
        output_dim: If set, a final linear layer without bias projects c_L to this dimension.
        zero_bias: Whether to initialize each b_l to zero instead of sampling it from U(0, 1).
        rank: If less than `dim`, each C_l is the product of a (dim, rank) and a (rank, dim) matrix.
        init_scale: A factor on the initial value of each C_l.

    Raises:
        SettingsError: If `dim`, `layers`, `output_dim` or `rank` is less than 1.
    """

    gated: ClassVar[bool] = False

    def __init__(
        self,
        dim: int,
        layers: int = 3,
        output_dim: int | None = None,
        zero_bias: bool = False,
        rank: int | None = None,
        init_scale: float = 1.0,
    ) -> None:
        super().__init__()
        check_counts(dim=dim, layers=layers, output_dim=output_dim, rank=rank)
        self.dim, self.rank = dim, min(rank or dim, dim)
        self.output_dim = dim if output_dim is None else output_dim
        # Each weight is (out, in). The gate matrix is concatenated after the cross matrix, so that one matrix
        # product computes both.
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        self.reductions = nn.ModuleList()
        bound = dim**-0.5 if self.rank == dim else (3 / self.rank) ** 0.5  # the same variance of C_l
        for _ in range(layers):
            # All variants consume the same random numbers, so a seed initializes their common weights
            # equally.
            weight = torch.empty(2 * dim, self.rank).uniform_(-bound, bound)
            weight[:dim] *= init_scale
            bias = torch.rand(dim)
            self.weights.append(weight if self.gated else weight[:dim].clone())
            self.biases.append(bias.zero_() if zero_bias else bias)
            self.reductions.append(nn.Identity() if self.rank == dim else Linear(dim, self.rank, bias=False))
        self.projection: nn.Module = nn.Identity()
        if output_dim is not None:
            self.projection = nn.Linear(dim, output_dim, bias=False)
            nn.init.xavier_uniform_(self.projection.weight)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the cross layers.

        Args:
            x: The input c_0, of shape (..., dim).

        Returns:
            c_L of shape (..., dim), or its projection of shape (..., output_dim).
        """
        return self.projection(self._compute_states(x)[-1])

    def compute_cross_matrices(self) -> Tensor:
        """Compute the full cross matrices, multiplying the factors of low-rank ones.

        Returns:
            Shape (layers, dim, dim). Entry [l, i, j] is the weight of input j in output i of layer l.
        """
        matrices = torch.stack([weight[: self.dim] for weight in self.weights])
        if self.rank == self.dim:
            return matrices
        return matrices @ torch.stack([reduction.get_parameter("weight") for reduction in self.reductions])

    def _compute_states(self, x: Tensor) -> list[Tensor]:
        """Return c_0 to c_L for the input `x`."""
        states = [x.to(get_autocast_dtype(x) or x.dtype)]
        for reduction, weight, bias in zip(self.reductions, self.weights, self.biases, strict=True):
            cross_term = self._compute_cross_term(reduction(states[-1]), weight, bias)
            states.append(states[-1].addcmul(states[0], cross_term))
        return states

    def _compute_cross_term(self, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return linear(state, weight, bias)


class GatedCrossStack(CrossStack):
    """The gated cross layers of GDCN. The arguments are those of `CrossStack`.

        c_{l+1} = c_l + c_0 ⊙ (c_l C_l + b_l) ⊙ σ(c_l G_l)

    If `rank` is less than `dim`, C_l and G_l share their first factor.
    """

    gated = True

    def compute_gates(self, x: Tensor) -> Tensor:
        """Compute the gate σ(c_l G_l) of every layer.

        Args:
            x: The input c_0, of shape (rows, dim).

        Returns:
            Gate values between 0 and 1, of shape (rows, layers, dim).
        """
        layers = zip(self._compute_states(x)[:-1], self.reductions, self.weights, strict=True)
        logits = [linear(reduction(state), weight[self.dim :]) for state, reduction, weight in layers]
        return torch.stack(logits, dim=-2).sigmoid()

    def _compute_cross_term(self, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        # glu(a ‖ g) = a ⊙ σ(g). The gate has no bias.
        return F.glu(linear(state, weight, F.pad(bias, (0, self.dim))))


class DeepCrossNetwork(nn.Module):
    """Cross layers combined with an MLP: the network of DCN-V2 and GDCN.

    With c_0 the embeddings and c_L the output of `cross`, the logit is a linear function of:

    - "parallel": c_L ‖ MLP(c_0)
    - "stacked": MLP(c_L)
    - "cross": c_L

    Args:
        cross: The cross layers.
        structure: How the cross layers and the MLP are combined.
        hidden_units: The size of each MLP layer. Ignored if `structure` is "cross".
        dropout: The dropout probability of the MLP.
        batch_norm: Whether to apply batch normalization in each MLP layer.
        label_count: The number of logits per row.
    """

    def __init__(
        self,
        cross: CrossStack,
        structure: Structure,
        hidden_units: Sequence[int],
        dropout: float = 0.0,
        batch_norm: bool = False,
        label_count: int = 1,
    ) -> None:
        super().__init__()
        check_choice("structure", structure, Structure)
        self.parallel = structure == "parallel"
        self.batch_norm = batch_norm
        self.cross = cross
        self.mlp = MLP(
            cross.dim if self.parallel else cross.output_dim,
            () if structure == "cross" else hidden_units,
            dropout,
            batch_norm,
        )
        self.head = Logit(self.mlp.output_dim + (cross.output_dim if self.parallel else 0), label_count)

    def forward(self, embedded: Embedded) -> Tensor:
        """Compute the logits.

        Args:
            embedded: The embedded batch, whose `flat` has shape (rows, total_width).

        Returns:
            Logits of shape (rows,), or (rows, labels) for multiple labels.
        """
        flat = embedded.flat
        # BatchNorm needs the full batch, and autocast would round the gradient of each chunk separately.
        needs_full_batch = self.training and (self.batch_norm or torch.is_autocast_enabled("cpu"))
        if needs_full_batch or not is_eager_on_cpu(flat):
            return self._compute_logits(flat)
        return torch.cat([self._compute_logits(chunk) for chunk in flat.split(_CHUNK_ROWS)])

    def _compute_logits(self, flat: Tensor) -> Tensor:
        cross_output = self.cross(flat)
        if self.parallel:
            return self.head(torch.cat([cross_output, self.mlp(flat)], dim=1))
        return self.head(self.mlp(cross_output))
