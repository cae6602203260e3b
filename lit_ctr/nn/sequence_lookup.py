"""The embedding lookup of behavior sequences, for pooling and for `Embedded.sequences`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lit_ctr.nn.contrastive_pooling import ContrastivePooling
from lit_ctr.nn.embedding_table import FusedEmbeddingTable
from lit_ctr.nn.inputs import EmbeddedSequence, SequenceGroups, SequenceShape
from lit_ctr.nn.layers import is_eager_on_cpu
from lit_ctr.nn.length_buckets import BUCKET_OVERHEAD_STEPS, plan_length_buckets
from lit_ctr.nn.pooling import MeanPooling, TargetAttention
from lit_ctr.nn.row_groups import RowGroups
from lit_ctr.schema import MISSING_INDEX, PADDING_INDEX, Schema

MIN_EAGER_GROUP_SIZE = 16
"""For smaller groups, length buckets save more. An exported graph has no buckets, and always uses groups."""
_GROUP_POOLINGS = (TargetAttention, MeanPooling, ContrastivePooling)
"""The classes that have `pool_groups`. That of a subclass might not match its `forward`."""


class SequenceInputs(NamedTuple):
    """One behavior sequence of a batch before the lookup, padded on the left."""

    ids: Tensor
    """(rows, length, fields)."""
    target_ids: Tensor
    """(rows, fields). `PADDING_INDEX` for a field without a target."""


class SequenceLookup(nn.Module):
    """Embeds one behavior sequence and its parallel lists. It has no parameters.

    Args:
        schema: All fields.
        history_index: The index of the behavior sequence in `schema.fields`.
        widths: The embedding dimension of each field of `schema`.

    Attributes:
        fields: The fields of a step.
        shape: The sizes of the sequence.
    """

    id_columns: Tensor
    target_id_columns: Tensor
    has_target: Tensor

    def __init__(self, schema: Schema, history_index: int, widths: Sequence[int]) -> None:
        super().__init__()
        parallel = [index for index, field in enumerate(schema.fields) if field.parallel_to == history_index]
        field_indices, history = [history_index, *parallel], schema.fields[history_index]
        self.fields = fields = [schema.fields[index] for index in field_indices]
        self.shape = SequenceShape(
            tuple(field.name for field in fields),
            tuple(widths[index] for index in field_indices),
            len(history.id_columns),
        )
        buffers = {
            "id_columns": [column for field in fields for column in field.id_columns],
            "target_id_columns": [
                0 if field.attends_to is None else schema.fields[field.attends_to].id_columns[0]
                for field in fields
            ],
            "has_target": [field.attends_to is not None for field in fields],
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.long), persistent=False)

    def read_inputs(self, ids: Tensor) -> SequenceInputs:
        """Select the sequence from `batch["ids"]`, and move its padding to the left.

        Parallel lists of different lengths are thereby aligned at their newest step.
        """
        step_ids = self._move_padding_left(ids.index_select(1, self.id_columns))
        return SequenceInputs(step_ids.mT, self._read_target_ids(ids))

    def pool_shared(
        self, pooling: nn.Module, ids: Tensor, tables: Sequence[FusedEmbeddingTable]
    ) -> Tensor | None:
        """Pool the sequence with one lookup for the consecutive rows that share it, as candidates do.

        Args:
            pooling: The pooling module.
            ids: `batch["ids"]`, of any integer type.
            tables: The table of each of `fields`.

        Returns:
            The result of `pool` or `pool_contrastively`. None in training, where shapes must be static,
            if few rows share a sequence, and for a custom `pooling`.
        """
        is_exporting = torch.compiler.is_exporting()
        if self.training or type(pooling) not in _GROUP_POOLINGS:
            return None
        if not is_exporting and not (is_eager_on_cpu(ids) and len(ids) >= MIN_EAGER_GROUP_SIZE):
            return None
        step_ids = ids.index_select(1, self.id_columns)
        groups = RowGroups.from_runs(step_ids)
        if not is_exporting and groups.members.shape[1] < MIN_EAGER_GROUP_SIZE:
            return None
        step_ids = _trim_padding(self._move_padding_left(groups.select_shared(step_ids).long()))
        target_ids = groups.split_rows(self._read_target_ids(ids).long())
        # Sharded lookups are collective, so their order is that of the other methods.
        targets = self._lookup(target_ids, tables)
        matchable_ids = target_ids.where(target_ids > MISSING_INDEX, PADDING_INDEX - 1)
        sequences = SequenceGroups(
            self._lookup(step_ids.mT, tables),
            step_ids[:, 0] != PADDING_INDEX,
            targets,
            step_ids[:, None] == matchable_ids[..., None],
        )
        return groups.merge_rows(cast(TargetAttention, pooling).pool_groups(sequences))

    def pool(
        self, pooling: nn.Module, inputs: SequenceInputs, tables: Sequence[FusedEmbeddingTable]
    ) -> Tensor:
        """Apply `pooling` to the sequence, in buckets of similar length where that is faster.

        An empty list reaches `pooling` as one step, which has the embedding of a missing value.

        Args:
            pooling: Maps an `EmbeddedSequence` to shape (rows, dim).
            inputs: The result of `read_inputs`.
            tables: The table of each of `fields`.

        Returns:
            Shape (rows, dim), including the first-order columns of the tables.
        """
        ids, target_ids = inputs
        mask, target = ids[:, :, 0] != PADDING_INDEX, self._lookup(target_ids, tables)
        if (buckets := plan_length_buckets(mask)) is None:
            return pooling(_build_sequence(self._lookup(ids, tables), mask, target, inputs))
        bucket_ids = buckets.split_steps(ids)
        # Sharded lookups are collective, so their number must not depend on the buckets.
        steps = self._lookup(torch.cat([bucket.flatten(0, 1) for bucket in bucket_ids]), tables)
        sequences = map(
            _build_sequence,
            buckets.unflatten_steps(steps),
            buckets.split_steps(mask),
            buckets.split_rows(target),
            map(SequenceInputs, bucket_ids, buckets.split_rows(target_ids), strict=True),
            strict=True,
        )
        return buckets.merge_rows([pooling(sequence) for sequence in sequences])

    def pool_contrastively(
        self,
        pooling: ContrastivePooling,
        inputs: SequenceInputs,
        tables: Sequence[FusedEmbeddingTable],
        clicks: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the result of `pooling`, which receives `clicks`. The other arguments are as for `pool`."""
        ids, target = inputs.ids, self._lookup(inputs.target_ids, tables)
        weights = pooling.compute_weights(ids[:, :, 0] != PADDING_INDEX)
        if is_eager_on_cpu(ids) and weights.numel() > BUCKET_OVERHEAD_STEPS:
            mean = self._sum_packed_steps(ids, weights, tables)
        else:
            mean = (self._lookup(ids, tables) * weights[:, :, None]).sum(1)
        return pooling(mean, target, weights, _find_matches(inputs), clicks)

    def embed(
        self, inputs: SequenceInputs | Tensor, tables: Sequence[FusedEmbeddingTable], dropout: nn.Module
    ) -> EmbeddedSequence:
        """Return the padded sequence that a network reads, in which an empty list has no step.

        Args:
            inputs: The result of `read_inputs`, or else its argument.
            tables: The table of each of `fields`.
            dropout: Applied to the embeddings.
        """
        inputs = self.read_inputs(inputs) if isinstance(inputs, Tensor) else inputs
        ids, widths = inputs.ids, self.shape.widths
        mask = ids[:, :, 0] != PADDING_INDEX
        mask = mask & (ids[:, :, 0] != MISSING_INDEX).logical_or(mask.sum(1, keepdim=True) > 1)
        if is_eager_on_cpu(ids):
            steps = dropout(self._lookup(ids[mask], tables, widths))
            embeddings = steps.new_zeros(*mask.shape, self.shape.dim).index_put_((mask,), steps)
        else:
            embeddings = dropout(self._lookup(ids.where(mask[:, :, None], PADDING_INDEX), tables, widths))
        target = dropout(self._lookup(inputs.target_ids, tables, widths))
        return _build_sequence(embeddings, mask, target, inputs)

    def _read_target_ids(self, ids: Tensor) -> Tensor:
        target_ids = ids.index_select(1, self.target_id_columns)
        if all(field.attends_to is not None for field in self.fields):
            return target_ids
        return target_ids.where(self.has_target > 0, PADDING_INDEX)

    def _move_padding_left(self, step_ids: Tensor) -> Tensor:
        """Map the `id_columns` of some rows to shape (rows, fields, length), padded on the left."""
        step_ids = step_ids.unflatten(1, (len(self.fields), -1))
        is_present = step_ids != PADDING_INDEX
        present_counts = is_present.cumsum(2)
        destinations = torch.where(
            is_present,
            present_counts + (self.shape.length - 1 - present_counts[:, :, -1:]),
            torch.arange(self.shape.length, device=step_ids.device) - present_counts,
        )
        return step_ids.scatter(2, destinations, step_ids)

    def _sum_packed_steps(
        self, ids: Tensor, weights: Tensor, tables: Sequence[FusedEmbeddingTable]
    ) -> Tensor:
        """Return the weighted sum of each row's steps, with one lookup per distinct id."""
        parts = []
        for field_ids, field, table in zip(ids.unbind(2), self.fields, tables, strict=True):
            is_present = field_ids != PADDING_INDEX
            step_indices, lengths = is_present.flatten().nonzero()[:, 0], is_present.sum(1)
            distinct_ids, inverse = field_ids.take(step_indices).unique(return_inverse=True)
            rows = table.lookup(distinct_ids + table.spans[field.table].start)
            offsets, step_weights = lengths.cumsum(0) - lengths, weights.take(step_indices).to(rows.dtype)
            parts.append(F.embedding_bag(inverse, rows, offsets, mode="sum", per_sample_weights=step_weights))
        return torch.cat(parts, dim=1)

    def _lookup(
        self, ids: Tensor, tables: Sequence[FusedEmbeddingTable], widths: Sequence[int] | None = None
    ) -> Tensor:
        """Map `ids` of shape (..., fields) to the first `widths` columns of their rows, concatenated."""
        parts = []
        for index, (field, table) in enumerate(zip(self.fields, tables, strict=True)):
            is_present = ids[..., index] != PADDING_INDEX
            rows = table.lookup((ids[..., index] + table.spans[field.table].start) * is_present)
            # The product keeps gradients out of the padding row.
            parts.append((rows if widths is None else rows[..., : widths[index]]) * is_present[..., None])
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


def _trim_padding(step_ids: Tensor) -> Tensor:
    """Drop the leading steps of `step_ids` (groups, fields, length) that are all padding, except the last."""
    length, max_length = (step_ids != PADDING_INDEX).sum(2).max().clamp(min=1).item(), step_ids.shape[2]
    torch._check(length >= 1)
    torch._check(length <= max_length)
    return step_ids.narrow(2, max_length - cast(int, length), cast(int, length))


def _build_sequence(
    embeddings: Tensor, mask: Tensor, target: Tensor, inputs: SequenceInputs
) -> EmbeddedSequence:
    return EmbeddedSequence(embeddings, mask, None, target, _find_matches(inputs))


def _find_matches(inputs: SequenceInputs) -> Tensor:
    """Return `EmbeddedSequence.matches`. An out-of-vocabulary or missing id never matches."""
    target_ids = inputs.target_ids[:, None]
    return (inputs.ids == target_ids) & (target_ids > MISSING_INDEX)


class LazySequences(Mapping[str, EmbeddedSequence]):
    """The value of `Embedded.sequences`, which embeds each sequence when it is first read.

    Args:
        embed_functions: By name, a function that returns the sequence.
    """

    def __init__(self, embed_functions: Mapping[str, Callable[[], EmbeddedSequence]]) -> None:
        self._embed_functions = embed_functions
        self._sequences: dict[str, EmbeddedSequence] = {}

    def __getitem__(self, name: str) -> EmbeddedSequence:
        if name not in self._embed_functions:
            raise KeyError(
                f"There is no behavior sequence named {name!r}. The sequences are {list(self)}. Declare one "
                "with the CTRDataModule's `shared` or `history`."
            )
        if name not in self._sequences:
            self._sequences[name] = self._embed_functions[name]()
        return self._sequences[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._embed_functions)

    def __len__(self) -> int:
        return len(self._embed_functions)
