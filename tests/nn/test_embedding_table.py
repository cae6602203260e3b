from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_ctr.distributed.sharding import BLOCK_ROWS, SHARDING_CYCLE_LENGTH, UNSHARDED, ShardSpec
from lit_ctr.nn import FieldEmbedding
from lit_ctr.nn.embedding_table import coalesce_gradient, exchange_gradients
from lit_ctr.schema import Field, Schema


@given(st.integers(1, 3 * SHARDING_CYCLE_LENGTH), st.integers(1, 7))
def test_every_row_has_one_owner_rank_and_one_local_index(row_count, world_size):
    rows = torch.arange(row_count)
    for shard in (ShardSpec(rank, world_size) for rank in range(world_size)):
        local_rows = shard.select_local_shard(rows[:, None])[:, 0]
        owned_rows = rows[shard.get_owner_ranks(rows) == shard.rank]
        assert local_rows.tolist() == sorted({0, *owned_rows.tolist()})
        assert torch.equal(local_rows[shard.to_local_indices(owned_rows)], owned_rows)


@pytest.mark.parametrize("init", ["xavier", 0.1])
def test_shard_initialization_matches_unsharded_table(init):
    def build_state_dict(shard):
        torch.manual_seed(0)
        schema = Schema((Field("a", "a", BLOCK_ROWS + 700, (0,)), Field("b", "b", 900, (1,), (0,))))
        return FieldEmbedding(schema, 2, first_order=True, init=init, shard=shard).state_dict()

    unsharded_state, shard = build_state_dict(UNSHARDED), ShardSpec(1, 3)
    expected = unsharded_state | {
        "tables.2.weight": shard.select_local_shard(unsharded_state["tables.2.weight"])
    }
    torch.testing.assert_close(build_state_dict(shard), expected, rtol=0, atol=0)


def make_meta_gradient():
    """Return a sparse gradient on the meta device, where any host-device synchronization raises."""
    rows, values = torch.empty(1, 9, dtype=torch.long, device="meta"), torch.empty(9, 4, device="meta")
    return torch.sparse_coo_tensor(rows, values, (20, 4), check_invariants=False)


def test_coalesce_gradient_on_device_does_not_synchronize():
    assert coalesce_gradient(make_meta_gradient())._values().shape == (9, 4)


def test_exchange_gradients_of_replicated_tables_synchronizes_once(monkeypatch):
    host_reads = []
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_: None)
    monkeypatch.setattr(torch.distributed, "all_gather", lambda *_: None)
    monkeypatch.setattr(
        torch.Tensor, "tolist", lambda lengths: host_reads.append(lengths) or [5] * len(lengths)
    )
    weights = [SimpleNamespace(grad=make_meta_gradient(), shape=(20, 4)) for _ in range(3)]
    exchange_gradients(
        SimpleNamespace(weight=weight, pending_gradients=[], shard=UNSHARDED, sparse=True)
        for weight in weights
    )
    assert [weight.grad._values().shape for weight in weights] == [(10, 4)] * 3
    assert len(host_reads) == 1
