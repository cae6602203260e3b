"""The embedding layer, which maps ids and dense values to one embedding per field."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, groupby
from typing import Literal, cast

import torch
from torch import Tensor, nn

from lit_ctr.distributed.sharding import UNSHARDED, ShardSpec
from lit_ctr.errors import SettingsError
from lit_ctr.history_spec import GatheredHistory
from lit_ctr.nn.content import HistoryContent
from lit_ctr.nn.contrastive_pooling import ContrastivePooling, compute_click_weights
from lit_ctr.nn.embedding_table import FusedEmbeddingTable
from lit_ctr.nn.id_dropout import IdDropout
from lit_ctr.nn.inputs import Embedded, SequenceShape, Shape
from lit_ctr.nn.layers import Dropout
from lit_ctr.nn.pooling import ListPooling, TargetAttention
from lit_ctr.nn.sequence_lookup import LazySequences, SequenceInputs, SequenceLookup
from lit_ctr.schema import Field, Schema

Init = float | Literal["xavier"]

DENSE_STD = 0.4
_INPUTS_PER_PRODUCT = 128


class BlockLinear(nn.Module):
    """One linear layer without bias per field, computed as block-diagonal matrix products.

    `_INPUTS_PER_PRODUCT` determines how many blocks share one product.

    Args:
        input_columns: For each block, the indices of its input columns.
        output_dims: For each block, its output dimension. The outputs are concatenated.
    """

    columns: Tensor
    weight_indices: Tensor

    def __init__(self, input_columns: Sequence[Sequence[int]], output_dims: Sequence[int]) -> None:
        super().__init__()
        self.block_shapes = [
            (len(columns), dim) for columns, dim in zip(input_columns, output_dims, strict=True)
        ]
        self.block_offsets = [0, *accumulate(map(math.prod, self.block_shapes))]
        groups: list[list[Tensor]] = [[]]
        group_input_dim = 0
        for block_shape in self.block_shapes:
            if block_shape[0] and group_input_dim >= _INPUTS_PER_PRODUCT:
                groups.append([])
                group_input_dim = 0
            groups[-1].append(torch.ones(block_shape))
            group_input_dim += block_shape[0]
        masks = [torch.block_diag(*group) for group in groups]
        self.matrix_shapes = [tuple(mask.shape) for mask in masks]
        weight_indices = torch.cat([mask.flatten() for mask in masks]).nonzero()[:, 0]
        self.register_buffer("weight_indices", weight_indices, persistent=False)
        self.register_buffer("columns", torch.tensor(list(chain(*input_columns))), persistent=False)
        self.weight = nn.Parameter(torch.zeros(len(weight_indices)))

    def get_block(self, field_index: int) -> Tensor:
        """Return a writable view of the matrix of block `field_index`, of shape (input dim, output dim)."""
        start, end = self.block_offsets[field_index : field_index + 2]
        return self.weight.detach()[start:end].view(self.block_shapes[field_index])

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` of shape (rows, input columns) to (rows, sum(output_dims))."""
        element_counts = list(map(math.prod, self.matrix_shapes))
        matrices = (
            self.weight.new_zeros(sum(element_counts))
            .scatter(0, self.weight_indices, self.weight)
            .split(element_counts)
        )
        if len(self.matrix_shapes) == 1:  # Permuting the matrix is cheaper than permuting the batch.
            matrix = matrices[0].view(self.matrix_shapes[0])
            return x @ torch.zeros_like(matrix).index_copy(0, self.columns, matrix)
        group_inputs = x.index_select(1, self.columns).split(
            [input_dim for input_dim, _ in self.matrix_shapes], dim=1
        )
        operands = zip(group_inputs, matrices, self.matrix_shapes, strict=True)
        return torch.cat([group_input @ matrix.view(shape) for group_input, matrix, shape in operands], dim=1)


class FieldEmbedding(nn.Module):
    """The embedding layer of a model.

    A field's embedding is the mean embedding of its ids plus a linear projection of its dense values. A
    behavior sequence is pooled by the module from `build_pooling` instead, together with its parallel lists.
    An unseen id adds a learned vector: the projection of an indicator, which extends the dense values.

    Args:
        schema: The fields.
        widths: The embedding dimension: one for all fields, or one per field as a sequence or by name. Fields
            that share a table must have the same dimension.
        first_order: Whether to also learn a first-order weight per id and dense value.
        aligned: Whether to project every field to the largest dimension, for networks that need equal ones.
        init: The standard deviation of the initial embeddings, or `"xavier"` for Xavier-uniform
            initialization per field. None leaves the memory uninitialized, for weights that will be loaded.
        dropout: The dropout probability of the id embeddings. It does not apply to dense values.
        sparse: Whether the embedding tables receive sparse gradients.
        label_count: The number of labels. Each has separate first-order weights.
        shard: The rows of the embedding tables that this rank stores.
        build_pooling: Creates the module that maps an `EmbeddedSequence` to shape (rows, dim).
        id_dropout: The fraction of training rows in which an id and its statistics are dropped.
        ensemble_size: The number of embeddings per field, which are concatenated. It multiplies `widths`.

    Raises:
        SettingsError: If `widths` does not match `schema`.
    """

    scenario_id_columns: Tensor
    count_columns: Tensor

    def __init__(
        self,
        schema: Schema,
        widths: int | Sequence[int] | dict[str, int],
        first_order: bool = False,
        aligned: bool = False,
        init: Init | None = 0.01,
        dropout: float = 0.0,
        sparse: bool = False,
        label_count: int = 1,
        shard: ShardSpec = UNSHARDED,
        build_pooling: Callable[[SequenceShape], nn.Module] = TargetAttention,
        id_dropout: float = 0.0,
        ensemble_size: int = 1,
    ) -> None:
        super().__init__()
        self.schema, self.first_order, self.label_count = schema, first_order, label_count
        member_widths = _resolve_field_dims(widths, schema, min_dim=0 if first_order else 1)
        self.widths = widths = tuple(ensemble_size * dim for dim in member_widths)
        self.ensemble_size = ensemble_size
        self.id_dropout = IdDropout(schema, id_dropout) if id_dropout and schema.id_features else None
        # The first-order weights of an id are the last columns of its row.
        self._first_order_dim = label_count if first_order else 0
        fields_by_dim: dict[int, list[Field]] = {}
        for field, dim in zip(schema.fields, widths, strict=True):
            if field.id_columns:
                fields_by_dim.setdefault(dim, []).append(field)
        self.tables, self.poolings = nn.ModuleDict(), nn.ModuleDict()
        self.sequence_lookups = nn.ModuleList(
            SequenceLookup(schema, index, widths)
            for index, field in enumerate(schema.fields)
            if field.attends_to is not None and field.parallel_to is None
        )
        sequence_fields = [field for lookup in self._get_sequence_lookups() for field in lookup.fields]
        lookup_order: list[Field] = []
        for dim, fields in fields_by_dim.items():
            column_count = dim + self._first_order_dim
            self.poolings[str(dim)] = pooling = ListPooling(
                [field for field in fields if field not in sequence_fields]
            )
            self.tables[str(dim)] = FusedEmbeddingTable(fields, pooling.fields, column_count, sparse, shard)
            lookup_order += pooling.fields
        # Saved weights store the pooling module of a sequence under the dimension of its first field.
        self._pooling_keys: list[tuple[str, int]] = []
        for lookup in self._get_sequence_lookups():
            table_key = str(lookup.shape.widths[0])
            modules = cast(ListPooling, self.poolings[table_key]).attention
            self._pooling_keys.append((table_key, len(modules)))
            column_counts = tuple(dim + self._first_order_dim for dim in lookup.shape.widths)
            modules.append(build_pooling(replace(lookup.shape, widths=column_counts)))
        self.dropout = Dropout(dropout)
        self._plan_column_order(lookup_order + sequence_fields)

        dense_columns = [field.dense_columns for field in schema.fields]
        counted_features = [feature for feature in schema.id_features if feature.count_column is not None]
        for indicator_column, feature in enumerate(counted_features, schema.dense_count):
            dense_columns[feature.field_index] += (indicator_column,)
        count_columns = [feature.count_column for feature in counted_features]
        self.register_buffer("count_columns", torch.tensor(count_columns, dtype=torch.long), persistent=False)
        self.dense = BlockLinear(dense_columns, widths) if schema.dense_count and any(widths) else None
        self.alignment = None
        if aligned and len(set(widths)) > 1:
            dims = [dim for dim in member_widths for _ in range(ensemble_size)]
            spans = [range(end - dim, end) for dim, end in zip(dims, accumulate(dims), strict=True)]
            self.alignment = BlockLinear(spans, [max(dims)] * len(dims))
        self.contents = nn.ModuleList(map(HistoryContent, schema.histories))
        self.dense_first_order = None
        if first_order and schema.dense_count:
            dense_count = schema.dense_count + len(count_columns)
            label_axis = Shape((), labels=label_count).label_axis
            self.dense_first_order = nn.Parameter(torch.zeros(dense_count, *label_axis))

        id_columns = [schema.fields[field_index].id_columns[0] for field_index in schema.scenario_fields]
        self.register_buffer(
            "scenario_id_columns", torch.tensor(id_columns, dtype=torch.long), persistent=False
        )
        if init is not None:
            self._initialize_weights(init)

    @property
    def shape(self) -> Shape:
        """The input specification of the network that consumes this layer's output."""
        widths = self.widths if self.alignment is None else (max(self.widths),) * len(self.widths)
        scenario_fields = self.schema.scenario_fields
        sizes = tuple(self.schema.fields[field_index].size for field_index in scenario_fields)
        sequences = {lookup.shape.names[0]: lookup.shape for lookup in self._get_sequence_lookups()}
        for content in self._get_contents():
            sequences[content.spec.name] = content.extend_shape(sequences.get(content.spec.name))
        return Shape(
            widths,
            1 + len(self.schema.scenarios),
            scenario_fields,
            sizes,
            self.label_count,
            names=tuple(field.name for field in self.schema.fields),
            sequences=sequences,
        )

    def require_unsharded(self, operation: str) -> None:
        """Check that this rank stores the full embedding tables.

        Args:
            operation: The operation that needs them, for the error message.

        Raises:
            SettingsError: If the tables are sharded.
        """
        if any(cast(FusedEmbeddingTable, table).shard.world_size > 1 for table in self.tables.values()):
            raise SettingsError(
                f"{operation} needs unsharded embedding tables, but shard_tables=True. Call "
                "`save_pretrained` on every rank, and load the saved directory."
            )

    def get_embedding_weight(self, field_index: int) -> Tensor:
        """Return the embedding table of a field.

        Args:
            field_index: An index into `schema.fields`.

        Returns:
            A writable view of shape (ids, embedding dim).
        """
        return self._get_table_rows(field_index)[:, : self.widths[field_index]]

    def get_first_order_weight(self, field_index: int) -> Tensor:
        """Return the first-order weights of a field's ids.

        Args:
            field_index: An index into `schema.fields`.

        Returns:
            A writable view of shape (ids, labels), or (ids, 0) if `first_order` is False.
        """
        return self._get_table_rows(field_index)[:, self.widths[field_index] :]

    def get_dense_weight(self, field_index: int) -> Tensor:
        """Return the projection matrix of a field's dense values.

        Args:
            field_index: An index into `schema.fields`.

        Returns:
            A writable view of shape (dense values, embedding dim). If the field distinguishes unseen ids,
            their vector is an additional last row.
        """
        return (
            torch.empty(0, self.widths[field_index])
            if self.dense is None
            else self.dense.get_block(field_index)
        )

    def forward(self, batch: dict[str, Tensor]) -> Embedded:
        """Embed a batch.

        Args:
            batch: `ids` of shape (rows, id columns), `dense` of shape (rows, dense columns) and `scenario` of
                shape (rows,), and the `GatheredHistory` of each of `schema.histories`.

        Returns:
            The embeddings, first-order terms and scenario ids of the batch.
        """
        ids, dense = batch["ids"].long(), self.complete_dense(batch)
        if self.id_dropout is not None:
            ids, dense = self.id_dropout(ids, dense)
        if self.count_columns.shape[0]:
            is_unseen = dense.index_select(1, self.count_columns) <= 0
            dense = torch.cat([dense, is_unseen.to(dense.dtype)], dim=1)
        row_count = ids.shape[0]
        first_order = dense.new_zeros(row_count, self.label_count)
        blocks = [
            pooling(self.tables[dim](ids), ids) for dim, pooling in self.poolings.items() if pooling.fields
        ]
        embed_functions, auxiliary_losses = {}, []
        for lookup, (key, index) in zip(self._get_sequence_lookups(), self._pooling_keys, strict=True):
            dims = lookup.shape.widths
            tables = [cast(FusedEmbeddingTable, self.tables[str(dim)]) for dim in dims]
            pooling = cast(ListPooling, self.poolings[key]).attention[index]
            inputs: SequenceInputs | Tensor
            if (pooled := lookup.pool_shared(pooling, batch["ids"], tables)) is not None:
                inputs = ids
            elif isinstance(pooling, ContrastivePooling):
                inputs, has_loss = lookup.read_inputs(ids), self.training and "label" in batch
                clicks = compute_click_weights(batch["label"], batch.get("weight")) if has_loss else None
                pooled, loss = lookup.pool_contrastively(pooling, inputs, tables, clicks)
                auxiliary_losses += [] if loss is None else [loss]
            else:
                pooled = lookup.pool(pooling, inputs := lookup.read_inputs(ids), tables)
            blocks += pooled[:, None].split([dim + self._first_order_dim for dim in dims], dim=2)
            embed_functions[lookup.shape.names[0]] = partial(lookup.embed, inputs, tables, self.dropout)
        for content in self._get_contents():
            history, name = content.spec.read_batch(GatheredHistory, batch), content.spec.name
            embed_functions[name] = partial(content.embed_sequence, history, dense, embed_functions.get(name))
        segments = []
        for pooled in blocks:
            if self.first_order:
                pooled, weights = pooled.split([pooled.shape[2] - self.label_count, self.label_count], dim=2)
                first_order = first_order + weights.sum(1)
            segments.append(pooled.flatten(1))
        if self._dense_only_dim:
            segments.append(dense.new_zeros(row_count, self._dense_only_dim))

        flat = self.dropout(self._concatenate_in_field_order(segments))
        if self.dense is not None:
            flat = flat + self.dense(dense)
        if self.dense_first_order is not None:
            terms = dense[:, :, None] * self.dense_first_order.view(-1, self.label_count)
            first_order = first_order + terms.sum(1)
        if self.alignment is not None:
            flat = self.alignment(flat)
        scenario_ids = ids.index_select(1, self.scenario_id_columns)
        first_order = first_order.squeeze(1) if self.label_count == 1 else first_order
        sequences = LazySequences(embed_functions) if embed_functions else {}
        return Embedded(
            flat, first_order, batch["scenario"].long(), scenario_ids, sequences, auxiliary_losses
        )

    def complete_dense(self, batch: dict[str, Tensor]) -> Tensor:
        """Return `batch["dense"]`, with its last columns computed from the histories that read an item table.

        Args:
            batch: As for `forward`.

        Returns:
            Shape (rows, dense columns).
        """
        dense = batch["dense"]
        if not self.schema.histories:
            return dense
        outputs = [
            content(content.spec.read_batch(GatheredHistory, batch), dense)
            for content in self._get_contents()
        ]
        computed_count = sum(spec.output_count for spec in self.schema.histories)
        return torch.cat([dense[:, :-computed_count], *outputs], dim=1)

    def _get_contents(self) -> list[HistoryContent]:
        return cast(list[HistoryContent], list(self.contents))

    def _get_sequence_lookups(self) -> list[SequenceLookup]:
        return cast(list[SequenceLookup], list(self.sequence_lookups))

    def _get_table_rows(self, field_index: int) -> Tensor:
        self.require_unsharded("Reading a field's embeddings")
        field, dim = self.schema.fields[field_index], self.widths[field_index]
        if not field.id_columns:
            return torch.empty(0, dim + self._first_order_dim)
        table = cast(FusedEmbeddingTable, self.tables[str(dim)])
        return table.weight.detach()[table.spans[field.table]]

    def _plan_column_order(self, lookup_order: list[Field]) -> None:
        """Compute the fewest contiguous column ranges that reorder the lookups into schema order.

        `lookup_order` lists the fields in output order of the tables, which are grouped by dimension, and
        then the fields of the behavior sequences.
        """
        dense_only = [field for field in self.schema.fields if not field.id_columns]
        index_by_field = {field: field_index for field_index, field in enumerate(self.schema.fields)}
        field_indices = [index_by_field[field] for field in lookup_order + dense_only]
        runs = [
            [index for _, index in run]
            for _, run in groupby(enumerate(field_indices), lambda pair: pair[1] - pair[0])
        ]
        self._run_dims = [sum(self.widths[field_index] for field_index in run) for run in runs]
        self._run_order = sorted(range(len(runs)), key=runs.__getitem__)
        self._dense_only_dim = sum(self.widths[index_by_field[field]] for field in dense_only)

    def _concatenate_in_field_order(self, segments: list[Tensor]) -> Tensor:
        flat = segments[0] if len(segments) == 1 else torch.cat(segments, dim=1)
        if len(self._run_order) == 1:
            return flat
        runs = flat.split(self._run_dims, dim=1)
        return torch.cat([runs[index] for index in self._run_order], dim=1)

    def _initialize_weights(self, init: Init) -> None:
        for weight in self.tables.parameters():
            nn.init.zeros_(weight)
        for field_index, (field, dim) in enumerate(zip(self.schema.fields, self.widths, strict=True)):
            if field.id_columns and dim:
                bound = math.sqrt(6 / (field.size + dim // self.ensemble_size))
                xavier = partial(nn.init.uniform_, a=-bound, b=bound)
                initializer = xavier if init == "xavier" else partial(nn.init.normal_, std=init)
                cast(FusedEmbeddingTable, self.tables[str(dim)]).initialize_table(
                    field.table, dim, initializer
                )
            if field.dense_columns:
                self.get_dense_weight(field_index)[: len(field.dense_columns)].normal_(
                    std=DENSE_STD / math.sqrt(len(field.dense_columns))
                )
        if self.alignment is not None:
            for block_index in range(len(self.alignment.block_shapes)):
                nn.init.eye_(self.alignment.get_block(block_index))


def _resolve_field_dims(
    requested: int | Sequence[int] | dict[str, int], schema: Schema, min_dim: int
) -> tuple[int, ...]:
    """Return one validated embedding dimension per field of `schema`."""
    names = [field.name for field in schema.fields]
    if isinstance(requested, dict):
        if set(requested) != set(names):
            raise SettingsError(f"embedding_dim must have exactly the keys {names}, not {list(requested)}.")
        requested = [requested[name] for name in names]
    dims = tuple(requested) if isinstance(requested, Sequence) else (requested,) * len(names)
    dim_by_table: dict[str, int] = {}
    for field, dim in zip(schema.fields, dims, strict=True):
        if dim < min_dim:
            raise SettingsError(f"embedding_dim must be at least 1, not {dim} (field {field.name!r}).")
        if field.table is not None and dim_by_table.setdefault(field.table, dim) != dim:
            raise SettingsError(
                f"embedding_dim is {dim} for {field.name!r}, but {dim_by_table[field.table]} for another "
                f"field of the shared table {field.table!r}. Use the same dimension for both."
            )
    return dims
