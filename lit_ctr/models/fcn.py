"""Li et al., "FCN: Fusing Exponential and Linear Cross Network for Click-Through Rate Prediction", 2024,
first published as DCNv3."""

from typing import Any

import torch
from torch import Tensor, nn

from lit_ctr.models import DROPOUT_CHOICES
from lit_ctr.nn import Dropout, Embedded, Logit, Shape
from lit_ctr.nn.checks import check_counts
from lit_ctr.training.module import CTRModel


class MaskedCross(nn.Module):
    """A self-masked cross layer.

        x' = x + a ⊙ ((c ‖ c ⊙ ReLU(LayerNorm(c))) + b)        where c = x W has half the dimension of x

    Args:
        dim: The dimension of x and of the anchor a.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        half_dim = (dim + 1) // 2
        self.linear = nn.Linear(dim, half_dim, bias=False)
        self.norm = nn.LayerNorm(half_dim)
        self.bias = nn.Parameter(torch.rand(dim))

    def forward(self, x: Tensor, anchor: Tensor) -> Tensor:
        """Compute x' from `x` and `anchor`. All three have shape (rows, dim)."""
        cross = self.linear(x)
        concatenated = torch.cat([cross, cross * self.norm(cross).relu()], 1)
        # If the dimension is odd, the last masked element is dropped.
        return torch.addcmul(x, anchor, concatenated[:, : x.shape[1]] + self.bias)


class CrossBranch(nn.Module):
    """A stack of `MaskedCross` layers and an output layer.

    Args:
        shape: The input specification.
        layer_count: The number of cross layers.
        dropout: The dropout probability after each layer.
        exponential: If True, the anchor is the hidden state, so each layer doubles the interaction order. If
            False, the anchor is the input, so each layer increases the order by one.
    """

    def __init__(self, shape: Shape, layer_count: int, dropout: float, exponential: bool) -> None:
        super().__init__()
        self.exponential = exponential
        self.layers = nn.ModuleList(MaskedCross(shape.total_width) for _ in range(layer_count))
        self.dropout = Dropout(dropout)
        self.logit = Logit(shape.total_width, shape.labels)

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map `embeddings` of shape (rows, total_width) to logits of shape (rows,) or (rows, labels)."""
        x = embeddings
        for layer in self.layers:
            x = self.dropout(layer(x, x if self.exponential else embeddings))
        return self.logit(x)


class FCNNetwork(nn.Module):
    """The network of `FCN`: the mean of the logits of an exponential and a linear `CrossBranch`."""

    column_order: Tensor

    def __init__(self, shape: Shape, exponential_layers: int, linear_layers: int, dropout: float) -> None:
        super().__init__()
        self.exponential = CrossBranch(shape, exponential_layers, dropout, exponential=True)
        self.linear = CrossBranch(shape, linear_layers, dropout, exponential=False)
        # Order the first halves of all fields before the second halves, so that every field is multiplied by
        # both c and its masked copy.
        in_second_half = torch.cat([2 * torch.arange(dim) >= dim for dim in shape.widths])
        self.register_buffer("column_order", in_second_half.int().argsort(stable=True), persistent=False)

    def forward(self, embedded: Embedded) -> Tensor:
        """Compute the logits.

        Args:
            embedded: The embedded batch, whose `flat` has shape (rows, total_width).

        Returns:
            Logits of shape (rows,) or (rows, labels). In training mode, an additional dimension 1 of size 3
            contains the mean, the exponential branch and the linear branch.
        """
        x = embedded.flat.gather(1, self.column_order.expand(embedded.flat.shape[0], -1))
        exponential, linear = self.exponential(x), self.linear(x)
        mean = (exponential + linear) / 2
        return torch.stack([mean, exponential, linear], 1) if self.training else mean


class FCN(CTRModel):
    """Two stacks of self-masked cross layers without an MLP, trained with the Tri-BCE loss.

    This follows the authors' DCNv3 code with one head: it averages the logits of the branches, not their
    probabilities, and gradients propagate through the loss weights.

    Args:
        exponential_layers: The number of layers of the branch whose interaction order doubles per layer.
        linear_layers: The number of layers of the branch whose interaction order grows by one per layer.
        dropout: The dropout probability of each layer's output.
    """

    several_labels = True
    search_space = DROPOUT_CHOICES | {"exponential_layers": [1, 2, 3], "linear_layers": [1, 2, 3]}

    def __init__(
        self, exponential_layers: int = 2, linear_layers: int = 2, dropout: float = 0.1, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_counts(exponential_layers=exponential_layers, linear_layers=linear_layers)

    def build_network(self, shape: Shape) -> nn.Module:
        """Create the network for the input specification `shape`."""
        options = self.hparams
        return FCNNetwork(shape, options["exponential_layers"], options["linear_layers"], options["dropout"])

    def loss(self, logits: Tensor, label: Tensor, weight: Tensor | None) -> Tensor:
        """Compute the Tri-BCE loss, which upweights a branch whose loss exceeds the joint loss L.

            loss = L + Σ_branch max(0, L_branch - L) · L_branch

        Args:
            logits: Shape (rows, 3) in training mode, or (rows,) for plain binary cross-entropy.
            label: Shape (rows,).
            weight: Sample weights of shape (rows,), or None.

        Returns:
            The scalar loss.
        """
        cross_entropy = super().loss
        if logits.ndim == 1:
            return cross_entropy(logits, label, weight)
        losses = torch.stack([cross_entropy(column, label, weight) for column in logits.unbind(1)])
        joint_loss, branch_losses = losses[0], losses[1:]
        return joint_loss + ((branch_losses - joint_loss).relu() * branch_losses).sum()
