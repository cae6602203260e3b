"""Wang, She and Zhang, "MaskNet: Introducing Feature-Wise Multiplication to CTR Ranking Models by
Instance-Guided Mask", DLP-KDD 2021."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lit_ctr.models import DROPOUT, HIDDEN_UNITS, MLP_CHOICES
from lit_ctr.nn import MLP, Dropout, Embedded, Logit, Shape
from lit_ctr.nn.checks import check_choice, check_counts, check_layer_sizes
from lit_ctr.training.module import CTRModel

Structure = Literal["serial", "parallel"]


class FieldNorm(nn.Module):
    """Layer normalization of each field's embedding, with separate affine parameters per field."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(shape.fields, shape.widths[0]))
        self.shift = nn.Parameter(torch.zeros(shape.fields, shape.widths[0]))

    def forward(self, flat: Tensor) -> Tensor:
        """Normalize `flat` of shape (rows, total_width). The shape is unchanged."""
        fields = nn.functional.layer_norm(flat.unflatten(1, self.gain.shape), self.gain.shape[1:])
        return torch.addcmul(self.shift, fields, self.gain).flatten(1)


class MaskBlock(nn.Module):
    """ReLU(LayerNorm((mask(E) ⊙ h) W)), where mask is a two-layer MLP on the unnormalized embeddings E."""

    def __init__(
        self, flat_dim: int, input_dim: int, output_dim: int, mask_units: int, dropout: float
    ) -> None:
        super().__init__()
        self.mask = nn.Sequential(
            nn.Linear(flat_dim, mask_units), nn.ReLU(), nn.Linear(mask_units, input_dim)
        )
        self.hidden = nn.Sequential(
            nn.Linear(input_dim, output_dim, bias=False),
            nn.LayerNorm(output_dim),
            nn.ReLU(),
            Dropout(dropout),
        )

    def forward(self, flat: Tensor, hidden: Tensor) -> Tensor:
        """Map E, `flat` (rows, flat_dim), and h, `hidden` (rows, input_dim), to (rows, output_dim)."""
        return self.hidden(self.mask(flat) * hidden)


class SerialMaskNetwork(nn.Module):
    """The serial network of `MaskNet`: a chain of one `MaskBlock` per entry of `hidden_units`."""

    def __init__(
        self, shape: Shape, norm: nn.Module, hidden_units: Sequence[int], mask_units: int, dropout: float
    ) -> None:
        super().__init__()
        dims = [shape.total_width, *hidden_units]
        self.norm = norm
        self.blocks = nn.ModuleList(
            MaskBlock(shape.total_width, *pair, mask_units, dropout) for pair in pairwise(dims)
        )
        self.logit = Logit(dims[-1], shape.labels)

    def forward(self, embedded: Embedded) -> Tensor:
        """Compute the logits.

        Args:
            embedded: The embedded batch, whose `flat` has shape (rows, total_width).

        Returns:
            Logits of shape (rows,), or (rows, labels) for multiple labels.
        """
        hidden = self.norm(embedded.flat)
        for block in self.blocks:
            hidden = block(embedded.flat, hidden)
        return self.logit(hidden)


class ParallelMaskNetwork(nn.Module):
    """The parallel network of `MaskNet`.

    `block_count` blocks of size `hidden_units[0]` process the embeddings. An MLP of `hidden_units[1:]`
    processes their concatenated outputs.
    """

    def __init__(
        self,
        shape: Shape,
        norm: nn.Module,
        hidden_units: Sequence[int],
        mask_units: int,
        dropout: float,
        block_count: int,
    ) -> None:
        super().__init__()
        dim = shape.total_width
        self.norm = norm
        self.blocks = nn.ModuleList(
            MaskBlock(dim, dim, hidden_units[0], mask_units, dropout) for _ in range(block_count)
        )
        self.mlp = MLP(block_count * hidden_units[0], hidden_units[1:], dropout)
        self.logit = Logit(self.mlp.output_dim, shape.labels)

    def forward(self, embedded: Embedded) -> Tensor:
        """Compute the logits.

        Args:
            embedded: The embedded batch, whose `flat` has shape (rows, total_width).

        Returns:
            Logits of shape (rows,), or (rows, labels) for multiple labels.
        """
        normalized = self.norm(embedded.flat)
        return self.logit(self.mlp(torch.cat([block(embedded.flat, normalized) for block in self.blocks], 1)))


class MaskNet(CTRModel):
    """An MLP whose layer inputs are multiplied by instance-guided masks, computed from the embeddings E.

        h' = ReLU(LayerNorm((mask(E) ⊙ h) W))

    Args:
        structure: Whether the blocks are chained ("serial"), or parallel and followed by an MLP ("parallel").
        hidden_units: The size of each layer. In the parallel structure, the first is the size of one block.
        mask_units: The size of a mask's hidden layer. The paper uses a multiple of the masked vector's
            dimension, which increases the cost per row.
        parallel_blocks: The number of blocks in the parallel structure.
        dropout: The dropout probability of the hidden layers.
        embedding_norm: Whether the first blocks read layer-normalized embeddings, as in the paper. The
            normalization rescales small embeddings, so it weakens `embedding_l2` for rare ids.
    """

    equal_widths = True
    several_labels = True
    search_space = MLP_CHOICES

    def __init__(
        self,
        structure: Structure = "serial",
        hidden_units: Sequence[int] = HIDDEN_UNITS,
        mask_units: int = 64,
        parallel_blocks: int = 3,
        dropout: float = DROPOUT,
        embedding_norm: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_choice("structure", structure, Structure)
        check_counts(mask_units=mask_units, parallel_blocks=parallel_blocks)
        check_layer_sizes(hidden_units=hidden_units)

    def build_network(self, shape: Shape) -> nn.Module:
        """Create the network for the input specification `shape`."""
        options = self.hparams
        norm = FieldNorm(shape) if options["embedding_norm"] else nn.Identity()
        common_args = (shape, norm, options["hidden_units"], options["mask_units"], options["dropout"])
        if options["structure"] == "serial":
            return SerialMaskNetwork(*common_args)
        return ParallelMaskNetwork(*common_args, options["parallel_blocks"])
