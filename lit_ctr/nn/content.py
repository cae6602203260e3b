"""Comparison of a row's item with the items of a history, by their attributes in the item table."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lit_ctr.history_spec import ATTENTION_DIM, TOP_COUNT, GatheredHistory, HistorySpec
from lit_ctr.nn.inputs import EmbeddedSequence, SequenceShape

TOKEN_BUCKETS = 4093
"""The number of hash buckets of the learned embeddings of categorical attributes."""
LIST_BUCKETS = 1021
"""The number of hash buckets in which the tokens of a history's list attribute are counted."""
_COSINE_SCALES = (4.0, 6.0, 16.0)
"""The factors on the maximum, the top mean and the mean of the cosines, which bring each to unit scale."""
_TOKEN_STD = 0.1
_MASKED_SCORE = -1e4


class HistoryContent(nn.Module):
    """Computes the dense values of the fields in `HistorySpec.output_counts`.

    - Affinity: for a categorical attribute, the fraction and the count of the history items that have the
      target's value. For a list, the mean and maximum fraction over the target's tokens. For a number, the
      signed and absolute difference from the history's mean.
    - Similarity: for a vector attribute, the maximum, the top-3 mean and the mean of the cosines.
    - Attention: with c the learned content embedding, s_j the id match and the cosines of item j, and r_j the
      logarithms of its rank from the end and of its age,

          a      = softmax(c_j · c_t + s_j w + r_j v)
          output = Σ_j a_j s_j, Σ_j a_j c_j ⊙ c_t

    Every value is zero for an empty history.

    Args:
        spec: The history and the attributes of its items.
    """

    number_columns: Tensor
    bucket_offsets: Tensor
    cosine_scales: Tensor

    def __init__(self, spec: HistorySpec) -> None:
        super().__init__()
        self.spec = spec
        self.token_embedding = None
        if spec.token_count > 1:  # DDP fails on a parameter that receives no gradient.
            self.token_embedding = nn.Parameter(_TOKEN_STD * torch.randn(TOKEN_BUCKETS, ATTENTION_DIM))
        self.value_projection = nn.Parameter(_TOKEN_STD * torch.randn(spec.value_count, ATTENTION_DIM))
        self.signal_weight = nn.Parameter(torch.ones(1 + len(spec.vector_columns)))
        self.recency_weight = nn.Parameter(torch.tensor([-0.5, 0.0]))
        lengths = [1] * spec.categorical_count + list(spec.list_lengths)
        offsets = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).int()
        self.register_buffer("bucket_offsets", offsets[1:], persistent=False)
        self.register_buffer("number_columns", torch.tensor(spec.number_columns).long(), persistent=False)
        self.register_buffer("cosine_scales", torch.tensor(_COSINE_SCALES), persistent=False)

    def forward(self, history: GatheredHistory[Tensor], dense: Tensor) -> Tensor:
        """Compare each row's item with its history.

        Args:
            history: The histories and the table rows that they read.
            dense: `batch["dense"]`, of shape (rows, dense columns), which has the item's numbers and vectors.

        Returns:
            Shape (rows, sum of `spec.output_counts`).
        """
        spec, members, items = self.spec, history.members, history.items
        table_values, target_values = history.table_values.to(dense.dtype), self._read_values(dense)
        tokens = _take_rows(history.table_tokens[:, : spec.categorical_count], items)
        target_tokens = _take_rows(history.target, members)  # (groups, size, token columns)
        mask = (tokens[:, None, :, 0] != 0).to(dense.dtype)  # (groups, 1, length)
        item_count = mask.sum(2, keepdim=True).clamp(min=1)

        # Each signal has shape (groups, size, length), and is zero at padding.
        matches = [
            _match_tokens(tokens[:, :, column], target_tokens[:, :, column]).to(dense.dtype)
            for column in range(spec.categorical_count)
        ]
        number_slice, *vector_slices = self._iter_value_slices()
        cosines = [
            _take_rows(target_values[:, columns], members) @ _take_rows(table_values[:, columns], items).mT
            for columns in vector_slices
        ]

        outputs = [_summarize_matches(match, item_count) for match in matches]
        for start, stop in pairwise(accumulate(spec.list_lengths, initial=spec.categorical_count)):
            lists, target_lists = history.table_tokens[:, start:stop], target_tokens[:, :, start:stop]
            outputs.append(_compare_lists(lists, items, target_lists, item_count))
        if spec.number_columns:
            means = mask @ _take_rows(table_values[:, number_slice], items) / item_count
            differences = _take_rows(target_values[:, number_slice], members) - means
            differences = differences * mask.amax(2, keepdim=True)
            outputs += [differences, differences.abs()]
        outputs += [self._summarize_cosines(cosine, item_count) for cosine in cosines]

        keys = _take_rows(self._embed_items(history.table_tokens, table_values), items)
        queries = _take_rows(self._embed_items(history.target, target_values), members)
        outputs.append(self._attend(queries, keys, [matches[0], *cosines], mask, history.group_ages))
        return torch.cat(outputs, dim=2).flatten(0, 1).index_select(0, history.slots)

    def extend_shape(self, id_shape: SequenceShape | None) -> SequenceShape:
        """Return the sizes of `embed_sequence`, given those of the history's id sequence if it has one."""
        shape = id_shape or SequenceShape((), (), self.spec.length)
        names, widths = (*shape.names, f"content of {self.spec.name}"), (*shape.widths, ATTENTION_DIM)
        return replace(shape, names=names, widths=widths, has_age=self.spec.has_ages)

    def embed_sequence(
        self,
        history: GatheredHistory[Tensor],
        dense: Tensor,
        embed_ids: Callable[[], EmbeddedSequence] | None,
    ) -> EmbeddedSequence:
        """Return the history as a sequence whose last field is the content embedding.

        Args:
            history: The histories and the table rows that they read.
            dense: `batch["dense"]`.
            embed_ids: Returns the sequence of id embeddings. None if the items have no embeddings.
        """
        group_indices = history.slots // history.members.shape[1]
        items = self._restore_padding(history.items).index_select(0, group_indices)
        table_rows = _take_rows(history.table_tokens[:, :1], items).squeeze(2)
        ids = embed_ids() if embed_ids else None
        mask = (table_rows != 0).long().cumsum(1) > 0 if ids is None else ids.mask
        table = self._embed_items(history.table_tokens, history.table_values.to(dense.dtype))
        embeddings = _take_rows(table, items) * mask[:, :, None]
        target = self._embed_items(history.target, self._read_values(dense))
        matches = _match_tokens(table_rows, history.target[:, :1]).mT
        if ids is not None:
            embeddings, matches = (
                torch.cat([ids.embeddings, embeddings], 2),
                torch.cat([ids.matches, matches], 2),
            )
            target = torch.cat([ids.target, target], 1)
        ages = None
        if self.spec.has_ages:
            ages = self._restore_padding(history.group_ages).index_select(0, group_indices) * mask
        return EmbeddedSequence(
            embeddings, mask, None if ages is None else ages.to(dense.dtype), target, matches
        )

    def _restore_padding(self, steps: Tensor) -> Tensor:
        """Pad `steps` of shape (groups, length) on the left with zeros, to `spec.length`."""
        return F.pad(steps, (self.spec.length, 0))[:, -self.spec.length :]

    def _iter_value_slices(self) -> Iterator[slice]:
        """Yield the columns of the numbers in `table_values`, and then those of each vector."""
        counts = [len(self.spec.number_columns), *map(len, self.spec.vector_columns)]
        return (slice(*bounds) for bounds in pairwise(accumulate(counts, initial=1)))

    def _read_values(self, dense: Tensor) -> Tensor:
        """Return the values of each row's own item, in the layout of `table_values`."""
        vectors = (dense[:, columns.start : columns.stop] for columns in self.spec.vector_columns)
        return torch.cat(
            [
                torch.ones_like(dense[:, :1]),
                dense.index_select(1, self.number_columns),
                *(F.normalize(vector, dim=1, eps=1e-6) for vector in vectors),
            ],
            dim=1,
        )

    def _embed_items(self, tokens: Tensor, values: Tensor) -> Tensor:
        """Map `tokens` (items, token columns) and `values` (items, value columns) to (items, dim)."""
        embeddings = values @ self.value_projection
        if self.token_embedding is None:
            return embeddings
        buckets = ((tokens[:, 1:] + self.bucket_offsets) % TOKEN_BUCKETS + 1) * (tokens[:, 1:] != 0)
        padded_table = F.pad(self.token_embedding, (0, 0, 1, 0))  # A missing token reads a row of zeros.
        return embeddings + _take_rows(padded_table, buckets.long()).sum(1)

    def _summarize_cosines(self, cosines: Tensor, item_count: Tensor) -> Tensor:
        """Reduce `cosines` (groups, size, length) to (groups, size, 3). Only the mean can be negative."""
        top = cosines.topk(min(TOP_COUNT, self.spec.length), dim=2).values.clamp(min=0)
        top_mean = top.sum(2, keepdim=True) / item_count.clamp(max=TOP_COUNT)
        summary = torch.cat([top[:, :, :1], top_mean, cosines.sum(2, keepdim=True) / item_count], dim=2)
        return (summary * self.cosine_scales).asinh()

    def _attend(
        self, queries: Tensor, keys: Tensor, signals: list[Tensor], mask: Tensor, ages: Tensor
    ) -> Tensor:
        """Return the attention-weighted `signals` and content products, of shape (groups, size, outputs)."""
        later_count = mask.sum(2, keepdim=True) - mask.cumsum(2)
        rank_weight, age_weight = self.recency_weight
        bias = rank_weight * later_count.log1p() + age_weight * ages[:, None] + _MASKED_SCORE * (1 - mask)
        scores = torch.baddbmm(bias, queries / math.sqrt(ATTENTION_DIM), keys.mT)
        for signal, weight in zip(signals, self.signal_weight, strict=True):
            scores = scores.addcmul(signal, weight)
        weights = scores.softmax(2) * mask
        pooled = [(signal * weights).sum(2, keepdim=True) for signal in signals]
        return torch.cat([*pooled, weights @ keys * queries], dim=2)


def _take_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Return the rows of the matrix `table` at the matrix `indices`, of shape (*indices.shape, columns)."""
    return table.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def _match_tokens(tokens: Tensor, target_tokens: Tensor) -> Tensor:
    """Compare `tokens` (groups, length) with `target_tokens` (groups, size). Token 0 never matches."""
    return tokens.contiguous()[:, None] == target_tokens.where(target_tokens != 0, -1)[:, :, None]


def _summarize_matches(matches: Tensor, item_count: Tensor) -> Tensor:
    """Reduce `matches` (groups, size, length) to their fraction and count, of shape (groups, size, 2)."""
    match_count = matches.sum(2, keepdim=True)
    return torch.cat([2 * (match_count / item_count).sqrt(), match_count.log1p() / 2], dim=2)


def _compare_lists(table_tokens: Tensor, items: Tensor, target_tokens: Tensor, item_count: Tensor) -> Tensor:
    """Return the mean and maximum frequency of a target's tokens in its history, of shape (groups, size, 2).

    Args:
        table_tokens: Shape (table rows, list length).
        items: Shape (groups, length).
        target_tokens: Shape (groups, size, list length).
        item_count: Shape (groups, 1, 1).
    """
    table_buckets, target_buckets = (
        (tokens % LIST_BUCKETS + 1).long() * (tokens != 0) for tokens in (table_tokens, target_tokens)
    )
    buckets = _take_rows(table_buckets, items).flatten(1)
    counts = item_count.new_zeros(items.shape[0], 1 + LIST_BUCKETS)
    counts = counts.scatter_add(1, buckets, item_count.new_ones(()).expand_as(buckets))
    is_present = (target_tokens != 0).to(item_count.dtype)
    fractions = counts.gather(1, target_buckets.flatten(1)).view_as(is_present) * is_present / item_count
    mean = fractions.sum(2, keepdim=True) / is_present.sum(2, keepdim=True).clamp(min=1)
    return 2 * torch.cat([mean, fractions.amax(2, keepdim=True)], dim=2).sqrt()
