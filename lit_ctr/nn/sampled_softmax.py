"""The sampled softmax loss of a retriever."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_ctr.nn.layers import disable_autocast, is_eager_on_cpu

MASKED_LOGIT = -1e4
"""It has a softmax weight of zero. Unlike -inf, it gives no NaN in a row that is entirely masked."""
_LOGITS_PER_BLOCK = 2**17
"""On a CPU, this many logits are processed at once, so that they stay in the cache."""


def compute_sampled_softmax_loss(
    queries: Tensor, positives: Tensor, negatives: Tensor, log_probabilities: Tensor, is_excluded: Tensor
) -> Tensor:
    """Compute the cross-entropy of each positive, with the logQ correction for the sampled negatives.

    Dividing each negative's term by its probability of being sampled gives an unbiased estimate of the sum
    over the catalog, so popular items are not penalized for being sampled more often.

    Args:
        queries: Shape (steps, dim).
        positives: Shape (steps, dim).
        negatives: Shape (negatives, dim).
        log_probabilities: Shape (negatives,): the log of each negative's probability of being sampled.
        is_excluded: Shape (steps, negatives): whether a negative is left out of a step's sum.

    Returns:
        The mean over the steps, a scalar.
    """
    with disable_autocast(queries):
        positive_logits, corrections = (queries * positives).sum(1), -log_probabilities.to(queries.dtype)
        return _SampledSoftmax.apply(queries, negatives, positive_logits, corrections, is_excluded)


class _SampledSoftmax(torch.autograd.Function):
    """Computes the gradients in the forward pass, block by block, so that the logits are never stored."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        negatives: Tensor,
        positive_logits: Tensor,
        corrections: Tensor,
        is_excluded: Tensor,
    ) -> Tensor:
        block_size = max(_LOGITS_PER_BLOCK // len(negatives), 1) if is_eager_on_cpu(queries) else len(queries)
        losses, query_grads, negative_grad = [], [], torch.zeros_like(negatives)
        blocks = (tensor.split(block_size) for tensor in (queries, positive_logits, is_excluded))
        for block, block_positives, block_excluded in zip(*blocks, strict=True):
            logits = torch.addmm(corrections, block, negatives.T).masked_fill_(block_excluded, MASKED_LOGIT)
            weights = logits.softmax(1)
            log_sums = logits.amax(1) - weights.amax(1).log()  # `logsumexp` would exponentiate again.
            losses.append(torch.nn.functional.softplus(log_sums - block_positives))
            negative_probabilities = (log_sums - block_positives).sigmoid()[:, None]
            query_grads.append(weights @ negatives * negative_probabilities)
            negative_grad.addmm_(weights.T, block * negative_probabilities)
        step_losses = torch.cat(losses)
        ctx.save_for_backward(torch.cat(query_grads), negative_grad, (-step_losses).expm1())
        return step_losses.mean()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scale = grad / len(ctx.saved_tensors[0])
        return *(tensor * scale for tensor in ctx.saved_tensors), None, None
