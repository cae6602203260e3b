import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_ctr.nn.embedding import BlockLinear, FieldEmbedding
from lit_ctr.schema import MISSING_INDEX, OOV_INDEX, PADDING_INDEX, Field, Schema


def make_schema(field_specs):
    """Return a schema and embedding dimensions from (id column count, dense count, dimension) triples."""
    fields, id_offset, dense_offset = [], 0, 0
    for field_index, (id_column_count, dense_count, _) in enumerate(field_specs):
        table = f"t{field_index}" if id_column_count else None
        columns = (
            tuple(range(id_offset, id_offset + id_column_count)),
            tuple(range(dense_offset, dense_offset + dense_count)),
        )
        fields.append(Field(f"f{field_index}", table, 6 if id_column_count else 0, *columns))
        id_offset, dense_offset = id_offset + id_column_count, dense_offset + dense_count
    return Schema(tuple(fields)), [width for *_, width in field_specs]


def make_random_batch(schema, row_count=5):
    ids = torch.randint(0, 6, (row_count, schema.id_column_count), dtype=torch.int32)
    for field in schema.fields:
        if len(field.id_columns) > 1:
            ids[:, field.id_columns] = ids[:, field.id_columns].where(
                torch.rand(row_count, len(field.id_columns)) < 0.6, PADDING_INDEX
            )
    return {
        "ids": ids,
        "dense": torch.randn(row_count, schema.dense_count),
        "scenario": torch.zeros(row_count),
    }


field_spec_strategy = st.tuples(st.integers(0, 3), st.integers(0, 2), st.integers(1, 3)).filter(
    lambda spec: spec[0] or spec[1]
)


@pytest.mark.slow
@given(st.lists(field_spec_strategy, min_size=1, max_size=6), st.booleans())
def test_field_embedding_equals_mean_id_embedding_plus_dense_projection(field_specs, aligned):
    torch.manual_seed(0)
    schema, widths = make_schema(field_specs)
    embedding = FieldEmbedding(schema, widths, first_order=True, aligned=aligned)
    for parameter in embedding.parameters():
        parameter.data.normal_()
    batch = make_random_batch(schema)
    embedded = embedding(batch)

    for row in range(5):
        field_vectors, first_order = [], torch.zeros(())
        for field_index, field in enumerate(schema.fields):
            ids = [int(id_) for id_ in batch["ids"][row, field.id_columns] if id_ != PADDING_INDEX]
            dense = batch["dense"][row, field.dense_columns]
            mean = embedding.get_embedding_weight(field_index)[ids].sum(0) / max(len(ids), 1)
            vector = mean + dense @ embedding.get_dense_weight(field_index)
            field_vectors.append(
                vector @ embedding.alignment.get_block(field_index) if embedding.alignment else vector
            )
            first_order += embedding.get_first_order_weight(field_index)[ids].sum() / max(len(ids), 1)
            if field.dense_columns:
                first_order += dense @ embedding.dense_first_order.detach()[list(field.dense_columns)]
        torch.testing.assert_close(embedded.flat[row], torch.cat(field_vectors))
        torch.testing.assert_close(embedded.first_order[row], first_order)


def test_block_linear_with_many_inputs_uses_multiple_products_and_matches_reference():
    torch.manual_seed(0)
    counts = [0, 200, *[3, 0, 1] * 60, 0]
    input_columns = [block_columns.tolist() for block_columns in torch.randperm(sum(counts)).split(counts)]
    blocks, x = BlockLinear(input_columns, [2] * len(counts)), torch.randn(3, sum(counts))
    blocks.weight.data.normal_()
    assert len(blocks.matrix_shapes) == 3
    expected = [
        x[:, columns] @ blocks.get_block(field_index) for field_index, columns in enumerate(input_columns)
    ]
    torch.testing.assert_close(blocks(x), torch.cat(expected, dim=1))


def test_fields_with_same_table_share_embeddings():
    schema = Schema((Field("item", "item", 5, (0,)), Field("history", "item", 5, (1, 2))))
    embedding = FieldEmbedding(schema, [4, 4])
    batch = {
        "ids": torch.tensor([[3, 3, PADDING_INDEX]]),
        "dense": torch.zeros(1, 0),
        "scenario": torch.zeros(1),
    }
    item, history = embedding(batch).flat.chunk(2, dim=1)
    assert item.any()
    assert torch.equal(item, history)


def test_xavier_bound_depends_on_table_size_and_reserved_rows_are_zero():
    schema = Schema((Field("small", "small", 100, (0,)), Field("large", "large", 10_000, (1,))))
    embedding = FieldEmbedding(schema, [8, 8], init="xavier")
    for field_index, size in enumerate((100, 10_000)):
        assert embedding.get_embedding_weight(field_index).abs().max() == pytest.approx(
            math.sqrt(6 / (size + 8)), rel=0.02
        )
        assert not embedding.get_embedding_weight(field_index)[[OOV_INDEX, MISSING_INDEX]].any()
