"""Saving a model with sharded embedding tables as an ordinary model directory."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from torch import Tensor

from lit_ctr import hub
from lit_ctr.distributed.sharding import ShardSpec
from lit_ctr.errors import ModelFolderError, SettingsError
from lit_ctr.nn.embedding_table import FusedEmbeddingTable


@dataclass
class ShardedModel(hub.SavedModel):
    """A saved model whose tables stream to rank zero, block by block, and into one safetensors file."""

    tables: dict[str, FusedEmbeddingTable]
    blocks: Iterator[Tensor] | None = None

    def stream_to_rank_zero[T](self, write: Callable[[hub.SavedModel], T], shard_spec: ShardSpec) -> T | None:
        """Call `write` on rank zero, while all ranks send their embedding rows. This is collective."""
        shard_spec.barrier("saving a model")
        self.blocks = (
            tables.lookup(rows[: 0 if shard_spec.rank else None].to(tables.weight.device)).detach().cpu()
            for tables in self.tables.values()
            for rows, _, _ in shard_spec.iter_blocks(0, tables.row_count)
        )
        with shard_spec.propagate_errors(ModelFolderError):
            try:
                return None if shard_spec.rank else write(self)
            finally:
                deque(self.blocks, maxlen=0)  # Even after a failure, because the other ranks continue.
                shard_spec.wait_for_rank_zero()  # An upload can outlast the process group's timeout.

    def write_weights(self, path: Path) -> None:
        """Write the non-embedding weights, then append the tables: safetensors cannot stream a tensor."""
        if self.blocks is None:
            raise SettingsError(
                f"Cannot write {path}, because shard_tables=True and the ranks are not streaming their "
                "shards. Call `save_pretrained` or `push_to_hub` on every rank."
            )
        other_weights = {
            name: weight.clone() for name, weight in self.weights.items() if name not in self.tables
        }
        serialized = safetensors.torch.save(other_weights)
        data_start = 8 + int.from_bytes(serialized[:8], "little")
        header, data_end = json.loads(serialized[8:data_start]), len(serialized) - data_start
        for name, tables in self.tables.items():
            row = tables.weight[0]
            offsets = [data_end, data_end := data_end + tables.row_count * row.nbytes]
            shape = [tables.row_count, len(row)]
            header[name] = {"dtype": f"F{8 * row.itemsize}", "shape": shape, "data_offsets": offsets}
        header_bytes = json.dumps(header).encode()
        header_bytes += b" " * (-len(header_bytes) % 8)
        with path.open("wb") as file:
            file.writelines([len(header_bytes).to_bytes(8, "little"), header_bytes, serialized[data_start:]])
            file.writelines(block.numpy() for block in self.blocks)
