"""Pooling for behavior sequences over a large catalog, with a contrastive loss on the item embeddings."""

import torch
from torch import Tensor, nn

from lit_ctr.nn.inputs import SequenceGroups, SequenceShape
from lit_ctr.nn.layers import is_eager_on_cpu

LOSS_WEIGHT = 0.6
TEMPERATURE = 0.2
MAX_NEGATIVES = 512
COSINE_SCALE = 3.0
"""The factor that brings a cosine to about unit scale."""
_INITIAL_DECAY = 0.5
_MARKER_STD = 0.1
_NORM_EPSILON = 1e-4
"""Added to a squared norm, because an out-of-vocabulary embedding is initialized to zero."""
_MASKED_LOGIT = -1e4


class ContrastivePooling(nn.Module):
    """A recency-weighted mean of a behavior sequence, which is trained to retrieve the clicked item.

    With t the target's embedding, and e_k that of the k-th newest step,

        w_k    = k^-p / (1 + Σ_j j^-p)
        h      = Σ_k w_k e_k
        q      = h + h W
        pooled = h + (Σ_k w_k ‖ 3 cos(q, t) ‖ Σ_k w_k [step k matches t] ‖ [any step matches t]) M

    A click label compares a history with one item, which is too little to learn the embeddings of rare items.
    Each clicked row therefore adds a sampled softmax loss on cos(q, ·), whose negatives are the items of the
    batch's other clicked rows. They have the distribution of the positives, so the cosine learns affinity and
    not popularity.

    `SequenceLookup` computes h from `compute_weights`, without materializing the padded steps.

    Args:
        shape: The sizes of the sequence.
    """

    def __init__(self, shape: SequenceShape) -> None:
        super().__init__()
        self.decay = nn.Parameter(torch.tensor(_INITIAL_DECAY))  # p
        self.projection = nn.Parameter(torch.zeros(shape.dim, shape.dim))  # W
        self.markers = nn.Parameter(_MARKER_STD * torch.randn(2 + 2 * len(shape.names), shape.dim))  # M

    def compute_weights(self, mask: Tensor) -> Tensor:
        """Return w for `mask`, which is padded on the left. Both have shape (rows, length)."""
        ranks = (mask.shape[1] - torch.arange(mask.shape[1], device=mask.device)).to(self.decay.dtype)
        weights = (-self.decay * ranks.log()).exp() * mask
        return weights / (1 + weights.sum(1, keepdim=True))

    def forward(
        self, mean: Tensor, target: Tensor, weights: Tensor, matches: Tensor, clicks: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Pool a behavior sequence.

        Args:
            mean: h, of shape (rows, dim).
            target: t, of shape (rows, dim).
            weights: The result of `compute_weights`.
            matches: Shape (rows, length, fields), as in `EmbeddedSequence`.
            clicks: In training, the result of `compute_click_weights`.

        Returns:
            The pooled sequence of shape (rows, dim), and the contrastive loss if `clicks` is given.
        """
        queries, keys = _normalize(mean + mean @ self.projection), _normalize(target)
        cosines = (queries * keys).sum(1, keepdim=True)
        pooled = mean + self._embed_signals(cosines, weights, matches.mT)
        return pooled, None if clicks is None else _compute_loss(queries, keys, cosines, clicks)

    def pool_groups(self, groups: SequenceGroups) -> Tensor:
        """Return the pooled sequence of each row of `groups`, of shape (groups, size, dim)."""
        weights = self.compute_weights(groups.mask)[:, None]
        mean = weights @ groups.embeddings
        cosines = _normalize(groups.targets) @ _normalize(mean + mean @ self.projection).mT
        return mean + self._embed_signals(cosines, weights, groups.matches)

    def _embed_signals(self, cosines: Tensor, weights: Tensor, matches: Tensor) -> Tensor:
        """Map `cosines` (..., 1), `weights` (..., length), `matches` (..., fields, length) to (..., dim)."""
        matches = matches.to(weights.dtype)
        signals = [
            weights.sum(-1, keepdim=True).expand_as(cosines),
            COSINE_SCALE * cosines,
            (matches * weights.unsqueeze(-2)).sum(-1),
            matches.amax(-1),
        ]
        return torch.cat(signals, dim=-1) @ self.markers


def compute_click_weights(label: Tensor, weight: Tensor | None) -> Tensor:
    """Return each row's clicks, as a fraction of the batch's total weight.

    Args:
        label: Shape (rows,) or (rows, labels), of which the first label counts, up to a value of 1.
        weight: Shape (rows,), or None.

    Returns:
        Shape (rows,).
    """
    clicks = label.reshape(label.shape[0], -1)[:, 0].nan_to_num().clamp(0, 1)
    return clicks / label.shape[0] if weight is None else clicks * weight / weight.sum().clamp(min=1e-20)


def _compute_loss(queries: Tensor, keys: Tensor, cosines: Tensor, clicks: Tensor) -> Tensor:
    """Return the sampled softmax loss. The negatives are the keys of the first `MAX_NEGATIVES` clicks."""
    is_clicked = clicks > 0
    rows = (~is_clicked).to(torch.uint8).argsort(stable=True)
    if is_eager_on_cpu(clicks):  # The other rows have a weight of 0.
        rows = rows[: int(is_clicked.sum())]
    negative_rows = rows[:MAX_NEGATIVES]
    negative_logits = torch.addmm(
        _MASKED_LOGIT * (~is_clicked[negative_rows]).to(queries.dtype),
        queries.index_select(0, rows),
        keys.index_select(0, negative_rows).T,
        alpha=1 / TEMPERATURE,
    )
    positive_logits = cosines[:, 0].index_select(0, rows) / TEMPERATURE
    # A row in `negative_rows` has its own item among the negatives already. Cosines are bounded, so the
    # exponentials cannot overflow.
    lacks_positive = (torch.arange(rows.shape[0], device=rows.device) >= MAX_NEGATIVES) | ~is_clicked[rows]
    normalizers = negative_logits.to(cosines.dtype).exp().sum(1) + positive_logits.exp() * lacks_positive
    return LOSS_WEIGHT * (clicks[rows] * (normalizers.log() - positive_logits)).sum()


def _normalize(x: Tensor) -> Tensor:
    return x * ((x * x).sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()
