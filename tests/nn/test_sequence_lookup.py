"""Tests of `Embedded.sequences`, parallel lists, replaceable pooling and length buckets."""

import polars as pl
import pytest
import torch

from lit_ctr import DNN
from lit_ctr.columns import EncoderSettings
from lit_ctr.encoder import Encoder
from lit_ctr.nn import (
    ContrastivePooling,
    FieldEmbedding,
    MeanPooling,
    SequenceShape,
    TargetAttention,
    length_buckets,
    map_length_buckets,
)
from lit_ctr.nn.embedding_table import FusedEmbeddingTable
from lit_ctr.nn.row_groups import RowGroups
from lit_ctr.schema import MISSING_INDEX, OOV_INDEX, PADDING_INDEX, Field, Schema
from tests.nn import reference

LENGTH = 6
SCHEMA = Schema(
    (
        Field("item", "item", 9, (0,)),
        Field("categories", "category", 5, tuple(range(8, 14)), attends_to=4, parallel_to=2),
        Field("items", "item", 9, tuple(range(2, 8)), attends_to=0),
        Field("ratings", "ratings", 5, tuple(range(14, 20)), parallel_to=2),
        Field("category", "category", 5, (1,)),
    )
)
WIDTHS = [4, 2, 4, 3, 2]


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def make_batch(row_count):
    """Return a random batch whose three lists are padded on the right, and the length of each row."""
    lengths = (torch.rand(row_count) ** 3 * LENGTH).long() + 1
    lists = torch.randint(2, 5, (row_count, 3, LENGTH))
    lists = lists.where(torch.arange(LENGTH) < lengths[:, None, None], PADDING_INDEX)
    ids = torch.cat([torch.randint(2, 5, (row_count, 2)), lists.flatten(1)], dim=1)
    dense = torch.zeros(row_count, 0, dtype=torch.float64)
    return {"ids": ids, "dense": dense, "scenario": torch.zeros(row_count)}, lengths


@pytest.mark.parametrize("first_order", [False, True])
def test_parallel_lists_are_aligned_steps_padded_on_the_left(first_order):
    embedding = FieldEmbedding(SCHEMA, WIDTHS, first_order=first_order).double()
    assert embedding.shape.sequences == {
        "items": SequenceShape(("items", "categories", "ratings"), (4, 2, 3), 6)
    }
    batch, lengths = make_batch(20)
    sequence = embedding(batch).sequences["items"]
    items, categories, _, ratings, _ = map(embedding.get_embedding_weight, range(5))
    for row, (ids, length) in enumerate(zip(batch["ids"], lengths.tolist(), strict=True)):
        item_ids, category_ids, rating_ids = ids[2:].view(3, LENGTH)[:, :length]
        steps = torch.cat([items[item_ids], categories[category_ids], ratings[rating_ids]], dim=1)
        assert torch.equal(sequence.embeddings[row], torch.cat([torch.zeros(LENGTH - length, 9), steps]))
        assert sequence.mask[row].tolist() == [False] * (LENGTH - length) + [True] * length
        assert torch.equal(
            sequence.target[row], torch.cat([items[ids[0]], categories[ids[1]], torch.zeros(3)])
        )
        assert torch.equal(sequence.matches[row, -length:, 1], category_ids == ids[1])
    assert sequence.age is None


def test_padding_side_has_no_effect_and_an_empty_list_has_no_step():
    history = Field("history", "item", 9, (1, 2, 3), attends_to=0)
    embedding = FieldEmbedding(Schema((Field("item", "item", 9, (0,)), history)), 4)
    ids = torch.tensor([[2, 3, 4, -1], [2, -1, 3, 4], [2, MISSING_INDEX, -1, -1]])
    batch = {"ids": ids, "dense": torch.zeros(3, 0), "scenario": torch.zeros(3)}
    sequence = embedding(batch).sequences["history"]
    assert sequence.mask.sum(1).tolist() == [2, 2, 0]
    assert torch.equal(sequence.embeddings[0], sequence.embeddings[1])
    assert not sequence.embeddings[2].any()


def test_sequence_is_embedded_once_and_only_when_read(monkeypatch):
    embedded = FieldEmbedding(SCHEMA, WIDTHS).double()(make_batch(5)[0])
    with monkeypatch.context() as patch:
        patch.setattr(FusedEmbeddingTable, "lookup", lambda *_: pytest.fail("unexpected lookup"))
        assert list(embedded.sequences) == ["items"]
    assert embedded.sequences["items"] is embedded._replace(flat=None).sequences["items"]
    with pytest.raises(KeyError, match=r"'clicks'.*\['items'\]"):
        embedded.sequences["clicks"]
    flat, _, _, scenario_ids = embedded
    assert (flat.shape, scenario_ids.shape) == ((5, 15), (5, 0))


def test_custom_pooling_fills_the_named_fields():
    class MeanPooledDNN(DNN):
        def build_pooling(self, shape):
            return MeanPooling()

    widths = dict(zip((field.name for field in SCHEMA.fields), WIDTHS, strict=True))
    embedding = MeanPooledDNN(embedding_dim=widths).build_embedding(SCHEMA).double()
    batch, lengths = make_batch(10)
    embedded, shape = embedding(batch), embedding.shape
    pooled = [embedded.flat[:, shape.get_slice(name)] for name in shape.sequences["items"].names]
    expected = embedded.sequences["items"].embeddings.sum(1) / lengths[:, None]
    torch.testing.assert_close(torch.cat(pooled, dim=1), expected)


def test_length_buckets_preserve_values_and_gradients(monkeypatch):
    embedding = reference.randomize_parameters(FieldEmbedding(SCHEMA, WIDTHS, first_order=True))
    attention = reference.randomize_parameters(TargetAttention(embedding.shape.sequences["items"]))
    batch, age = make_batch(200)[0], torch.rand(200, LENGTH).double()
    padded_lengths = []

    def pool(sequence):
        padded_lengths.append(sequence.mask.shape[1])
        return attention(sequence) * sequence.age.sum(1, keepdim=True)

    def compute_outputs():
        embedded = embedding(batch)
        sequence = embedded.sequences["items"]
        pooled = map_length_buckets(pool, sequence._replace(age=age * sequence.mask))
        return torch.cat([embedded.flat, embedded.first_order[:, None], pooled], dim=1)

    expected = compute_outputs()
    monkeypatch.setattr(length_buckets, "BUCKET_OVERHEAD_STEPS", 40)
    reference.assert_same_value_and_gradients(
        compute_outputs(), expected, list(embedding.tables.parameters())
    )
    assert padded_lengths[:2] == [LENGTH, 1]
    assert len(padded_lengths) > 3


@pytest.mark.parametrize("run_lengths", [[1], [500], [1] * 9, [70, 1, 1, 33], [2, 3]], ids=str)
def test_row_groups_have_equal_rows_and_few_unused_slots(run_lengths):
    values = (torch.arange(len(run_lengths)) % 2).repeat_interleave(torch.tensor(run_lengths))[:, None]
    groups, rows = RowGroups.from_runs(values), torch.arange(len(values))[:, None]
    assert torch.equal(groups.merge_rows(groups.split_rows(rows)), rows)
    assert torch.equal(groups.select_shared(values)[groups.slots // groups.members.shape[1]], values)
    assert groups.members.numel() < 2 * len(values)
    assert len(groups.members) <= 3 * len(run_lengths) - 2


@pytest.mark.parametrize("build_pooling", [TargetAttention, ContrastivePooling, lambda _: MeanPooling()])
@pytest.mark.parametrize("run_lengths", [[40], [60, 1, 50]], ids=str)
def test_shared_sequences_are_embedded_once_with_the_same_result(build_pooling, run_lengths, monkeypatch):
    embedding = FieldEmbedding(SCHEMA, WIDTHS, first_order=True, build_pooling=build_pooling)
    embedding = reference.randomize_parameters(embedding).eval()
    batch, histories = make_batch(sum(run_lengths))[0], make_batch(len(run_lengths))[0]["ids"][:, 2:]
    histories[0, :2] = batch["ids"][0, :2] = torch.tensor([OOV_INDEX, MISSING_INDEX])
    batch["ids"][:, 2:] = histories.repeat_interleave(torch.tensor(run_lengths), dim=0)
    rows = [
        embedding({name: row[index, None] for name, row in batch.items()})
        for index in range(len(batch["ids"]))
    ]

    lookup_sizes, lookup = [], FusedEmbeddingTable.lookup
    monkeypatch.setattr(
        FusedEmbeddingTable,
        "lookup",
        lambda table, ids: lookup_sizes.append(ids.numel()) or lookup(table, ids),
    )
    embedded = embedding(batch)
    assert max(lookup_sizes) < 2 * len(rows)
    torch.testing.assert_close(embedded.flat, torch.cat([row.flat for row in rows]))
    torch.testing.assert_close(embedded.first_order, torch.cat([row.first_order for row in rows]))
    expected_steps = torch.cat([row.sequences["items"].embeddings for row in rows])
    torch.testing.assert_close(embedded.sequences["items"].embeddings, expected_steps)


def test_lists_of_equal_lengths_are_parallel_unless_they_share_a_table():
    histories = [[f"i{step + row}" for step in range(1 + row % 4)] for row in range(40)]
    frame = pl.DataFrame(
        {
            "category": [f"c{row % 3}" for row in range(40)],
            "item": [f"i{row % 20}" for row in range(40)],
            "categories": [[f"c{len(item)}" for item in history] for history in histories],
            "items": histories,
            "ratings": [[f"r{len(history)}"] * len(history) for history in histories],
            "skipped": [history[::-1] for history in histories],
            "tags": [["a", "b"][: 1 + row % 2] for row in range(40)],
            "click": [0, 1] * 20,
        }
    )
    shared = {"items": "item", "categories": "category", "skipped": "item"}
    shape = FieldEmbedding(Encoder.fit(frame, EncoderSettings(label="click", shared=shared)).schema, 4).shape
    assert {name: sequence.names for name, sequence in shape.sequences.items()} == {
        "items": ("items", "categories", "ratings"),
        "skipped": ("skipped",),
    }
