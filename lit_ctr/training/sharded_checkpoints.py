"""Checkpoints of sharded embedding tables, which any number of ranks can read."""

import contextlib
import functools
import math
import secrets
import shutil
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, distributed

from lit_ctr.distributed.sharding import SHARDING_CYCLE_LENGTH, ShardSpec
from lit_ctr.errors import ModelFolderError, TrainingError
from lit_ctr.training.sharding import TABLE_KEY_PREFIX, TABLE_STATES_KEY
from lit_ctr.utils.files import PRIVATE_DIRECTORY_MODE

MAX_FILES_PER_RANK = 32
"""The writer buffers a whole file, so a shard is split into up to this many."""
MIN_CYCLES_PER_FILE = 16
"""A cycle is `SHARDING_CYCLE_LENGTH` consecutive rows, of which each rank stores one block."""


def get_shard_root(checkpoint_path: Any) -> Path:
    """Return the directory beside a checkpoint that contains its shard directories."""
    return Path(f"{Path(checkpoint_path).resolve()}.shards")


def choose_shard_directory(checkpoint_path: Any) -> Path:
    """Broadcast a new directory's path, so that the previous checkpoint stays valid until it is replaced."""
    message = [get_shard_root(checkpoint_path) / secrets.token_hex(6)]
    distributed.broadcast_object_list(message)
    return message[0]


def write_shards(checkpoint: dict[str, Any], directory: Path, shard_spec: ShardSpec) -> dict[str, Any]:
    """Write this rank's shard of each table and of its optimizer state.

    Returns:
        A copy of `checkpoint` in which those tensors are meta tensors of the unsharded shape.
    """
    from torch.distributed import checkpoint as dcp

    placeholders: list[Tensor] = []
    chunks: dict[str, Tensor] = {}

    def extract_shard(shard: Tensor) -> Tensor:
        row_count = int(
            shard_spec.all_reduce_sum(torch.tensor(len(shard) - shard_spec.to_local_slice(0, 0).start))
        )
        chunks.update(_split_shard(len(placeholders), shard.detach(), row_count, shard_spec))
        placeholders.append(shard.new_empty(row_count, shard.shape[1], device="meta"))
        return placeholders[-1]

    remainder = _map_table_tensors(extract_shard, checkpoint)
    file_numbers = {name: 1 + int(name.partition(".")[2]) for name in chunks}
    with shard_spec.propagate_errors(TrainingError):
        directory.mkdir(PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
    try:
        # This writer uses safetensors. The default one pickles its index, and loading must run no code.
        writer = dcp.HuggingFaceStorageWriter(str(directory), file_numbers, save_distributed=True)
        dcp.save(chunks, storage_writer=writer)
    except dcp.CheckpointException as error:
        shutil.rmtree(directory, ignore_errors=True)
        raise OSError(next(iter(error.failures.values()))[0]) from error
    with shard_spec.propagate_errors(TrainingError):
        if shard_spec.rank == 0 and not _is_complete(directory, placeholders):
            raise OSError(f"shard_tables needs {directory} to be on a file system that all ranks share")
    return remainder | {"shards": {"folder": directory.name, "shapes": placeholders}}


def load_shards(checkpoint: dict[str, Any], path: Any, shard_spec: ShardSpec) -> dict[str, Any]:
    """Return `checkpoint`, sharded or not, with each table and its optimizer state sliced to `shard_spec`."""
    if (manifest := checkpoint.pop("shards", None)) is None:
        return (
            checkpoint
            if shard_spec.world_size == 1
            else _map_table_tensors(shard_spec.select_local_shard, checkpoint)
        )
    from torch.distributed import checkpoint as dcp

    directory = get_shard_root(path) / manifest["folder"]
    tensor_indices = {placeholder: index for index, placeholder in enumerate(manifest["shapes"])}
    if not _is_complete(directory, manifest["shapes"]):
        raise ModelFolderError(
            f"{path} was written with shard_tables, and {directory} is missing or incomplete. "
            "Copy that directory together with the checkpoint."
        )
    chunks: dict[str, Tensor] = {}

    def allocate_shard(placeholder: Tensor) -> Tensor:
        row_count, dim = placeholder.shape
        shard = placeholder.new_zeros(shard_spec.to_local_slice(0, row_count).stop, dim, device="cpu")
        chunks.update(_split_shard(tensor_indices[placeholder], shard, row_count, shard_spec))
        return shard

    checkpoint = _map_table_tensors(allocate_shard, checkpoint)
    with warnings.catch_warnings(action="ignore"):  # It warns that it reads without the other ranks.
        dcp.load(chunks, storage_reader=dcp.HuggingFaceStorageReader(str(directory)), no_dist=True)
    return checkpoint


def _split_shard(
    tensor_index: int, shard: Tensor, row_count: int, shard_spec: ShardSpec
) -> Iterator[tuple[str, Tensor]]:
    """Yield one named view of `shard` per file, as a slice of a global (cycles, cycle length, dim) tensor."""
    full_cycle_rows = row_count - row_count % SHARDING_CYCLE_LENGTH
    rows_per_file = SHARDING_CYCLE_LENGTH * max(
        MIN_CYCLES_PER_FILE, math.ceil(row_count / SHARDING_CYCLE_LENGTH / MAX_FILES_PER_RANK)
    )
    bounds = [*range(0, full_cycle_rows, rows_per_file), full_cycle_rows, row_count]
    for file_index, (start, stop) in enumerate(pairwise(bounds)):
        if len(rows := shard[shard_spec.to_local_slice(start, stop)]):
            chunk = rows.unflatten(0, (math.ceil((stop - start) / SHARDING_CYCLE_LENGTH), -1))
            vars(chunk).update(  # The fields of torch's `CheckpointableTensor`.
                global_shape=(len(chunk), min(stop - start, SHARDING_CYCLE_LENGTH), shard.shape[1]),
                global_offsets=((0, shard_spec.cycle_offsets.start, 0),),
                local_offsets=((0, 0, 0),),
                local_sizes=(chunk.shape,),
            )
            yield f"{tensor_index}.{file_index}", chunk


def _is_complete(directory: Path, placeholders: list[Tensor]) -> bool:
    """Return whether all elements are stored. The reader would silently skip a missing file's rows."""
    element_count = 0
    for path in directory.glob("*.safetensors"):
        with contextlib.suppress(safetensors.SafetensorError), safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            element_count += sum(math.prod(file.get_slice(name).get_shape()) for name in names)
    return element_count == sum(placeholder.numel() for placeholder in placeholders)


def _map_table_tensors(function: Callable[[Tensor], Tensor], checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Copy `checkpoint`, applying `function` to every table in it and to their optimizer state."""
    function, table_indices = functools.cache(function), checkpoint.get(TABLE_STATES_KEY, ())

    def map_node(node: Any, is_table: bool = False) -> Any:
        if type(node) in (dict, OrderedDict):
            return {
                key: map_node(
                    value, is_table or key in table_indices or str(key).startswith(TABLE_KEY_PREFIX)
                )
                for key, value in node.items()
            }
        if type(node) in (list, tuple):
            return type(node)(map(map_node, node))
        return function(node) if is_table and isinstance(node, Tensor) and node.dim() == 2 else node

    return map_node(checkpoint)
