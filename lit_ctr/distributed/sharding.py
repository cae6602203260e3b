"""Block-cyclic row sharding of embedding tables. All collectives used here are supported by NCCL."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed

from lit_ctr.errors import SettingsError

SHARDING_CYCLE_LENGTH = 1024
BLOCK_ROWS = 64 * SHARDING_CYCLE_LENGTH
BARRIER_TIMEOUT = timedelta(seconds=60)
_POLL_INTERVAL_SECONDS = 0.05
_ROW_BITS = 40


@dataclass(frozen=True)
class ShardSpec:
    """The rows of every embedding table that one rank stores. The default is unsharded.

    Row r has the cycle offset r mod `SHARDING_CYCLE_LENGTH`, and each rank stores a contiguous range of
    offsets, which balances large fields and their frequent ids over the ranks. With a table viewed as
    (cycles, cycle length, dim), a shard is a slice for any world size, so a checkpoint can be resharded. The
    first row of every shard is a padding row.
    """

    rank: int = 0
    world_size: int = 1
    device: str = "cpu"
    """The device of collectives. NCCL needs the GPU even after the Trainer moves the model to the CPU."""

    @property
    def cycle_offsets(self) -> range:
        """The range of cycle offsets that this rank stores."""
        start, stop = (
            -(-SHARDING_CYCLE_LENGTH * rank // self.world_size) for rank in (self.rank, self.rank + 1)
        )
        return range(start, stop)

    def get_owner_ranks(self, row_indices: Tensor) -> Tensor:
        """Return the rank that stores each of the global `row_indices`."""
        return row_indices % SHARDING_CYCLE_LENGTH * self.world_size // SHARDING_CYCLE_LENGTH

    def to_local_indices(self, row_indices: Tensor) -> Tensor:
        """Convert global `row_indices` to local ones. A row of another rank maps to the next local row."""
        offsets = self.cycle_offsets
        padding_row_count = int(self.rank > 0)  # Rank zero stores the table's padding row itself.
        return (
            padding_row_count
            + row_indices // SHARDING_CYCLE_LENGTH * len(offsets)
            + (row_indices % SHARDING_CYCLE_LENGTH - offsets.start).clamp(0, len(offsets))
        )

    def to_local_slice(self, start: int, stop: int) -> slice:
        """Return the local slice of this rank's rows in the global range [`start`, `stop`)."""
        return slice(*self.to_local_indices(torch.tensor([start, stop])).tolist())

    def iter_blocks(self, start: int, stop: int) -> Iterator[tuple[Tensor, Tensor, slice]]:
        """Iterate over the global range [`start`, `stop`) in blocks of at most `BLOCK_ROWS` rows.

        Yields:
            The global row indices, a mask of those that this rank stores, and their local slice.
        """
        for block_start in range(start, stop, BLOCK_ROWS):
            row_indices = torch.arange(block_start, block_stop := min(block_start + BLOCK_ROWS, stop))
            yield (
                row_indices,
                self.get_owner_ranks(row_indices) == self.rank,
                self.to_local_slice(block_start, block_stop),
            )

    def select_local_shard(self, full_table: Tensor) -> Tensor:
        """Return a copy of this rank's rows of `full_table`, of shape (local rows, dim)."""
        local_table = full_table.new_zeros(self.to_local_slice(0, len(full_table)).stop, full_table.shape[1])
        for row_indices, is_local, local_slice in self.iter_blocks(0, len(full_table)):
            local_table[local_slice] = full_table[row_indices[is_local]]
        return local_table

    def all_reduce_sum(self, local_value: Tensor) -> Tensor:
        """Return the sum of `local_value` over all ranks, on its original device."""
        if self.world_size == 1:
            return local_value
        distributed.all_reduce(total := local_value.to(self.device, copy=True))
        return total.to(local_value.device)

    def barrier(self, operation: str) -> None:
        """Block until all ranks call this, with a timeout so that a missing rank causes no deadlock.

        Args:
            operation: The collective operation that follows, for the error message.

        Raises:
            SettingsError: If a rank does not arrive within `BARRIER_TIMEOUT`.
        """
        if self.world_size == 1:
            return
        store = distributed.group.WORLD.get_group_store()  # type: ignore[union-attr]
        barrier_index, arrival_index = divmod(store.add("lit_ctr/arrivals", 1) - 1, self.world_size)
        if arrival_index == self.world_size - 1:
            store.set(f"lit_ctr/barrier_released/{barrier_index}", "")
        try:
            store.wait([f"lit_ctr/barrier_released/{barrier_index}"], BARRIER_TIMEOUT)
        except distributed.DistStoreError:
            store.add("lit_ctr/arrivals", -1)
            raise SettingsError(
                f"With shard_tables=True, every rank must participate in {operation}, but rank {self.rank} "
                f"timed out after {BARRIER_TIMEOUT.seconds} s. Call it on all ranks, not only on rank zero."
            ) from None

    def wait_for_rank_zero(self) -> None:
        """Block until rank zero calls this method, by polling the store without a collective timeout."""
        if self.world_size == 1:
            return
        store = distributed.group.WORLD.get_group_store()  # type: ignore[union-attr]
        call_count = store.add(f"lit_ctr/wait_calls/{self.rank}", 1)
        while store.add("lit_ctr/wait_calls/0", 0) < call_count:
            time.sleep(_POLL_INTERVAL_SECONDS)

    @contextmanager
    def propagate_errors(self, error_class: type[Exception]) -> Iterator[None]:
        """Raise `error_class` on the other ranks if the block raises on any rank, to avoid a deadlock."""
        messages = [""] * self.world_size
        try:
            yield
        except Exception as error:
            messages[self.rank] = f"On rank {self.rank}: {error}"
            raise
        finally:
            if self.world_size > 1:
                distributed.all_gather_object(messages, messages[self.rank])
        if any(messages):
            raise error_class(max(messages))


UNSHARDED = ShardSpec()


class AllToAllPlan:
    """The all-to-all routing of requested rows between this rank and their owner ranks.

    The constructor is collective. Each unique row is transferred once.

    Args:
        row_indices: The global indices of the rows that this rank requests, of any shape.
        shard: This rank's shard.

    Attributes:
        inverse_indices: For each of `row_indices`, its index in the result of `receive_from_owners`.
        local_indices: The local indices of the rows that all ranks request from this rank.
    """

    def __init__(self, row_indices: Tensor, shard: ShardSpec) -> None:
        self.device = shard.device
        keys, self.inverse_indices = (shard.get_owner_ranks(row_indices) << _ROW_BITS | row_indices).unique(
            return_inverse=True
        )
        counts = (keys >> _ROW_BITS).bincount(minlength=shard.world_size)
        unit_splits = [1] * shard.world_size
        peer_counts = self._exchange_values(counts, unit_splits, unit_splits)
        self.send_counts, self.receive_counts = torch.stack([counts, peer_counts]).tolist()
        self.local_indices = shard.to_local_indices(self.send_to_owners(keys % 2**_ROW_BITS))

    def send_to_owners(self, values: Tensor) -> Tensor:
        """Send `values`, one per unique requested row, and return one value per entry of `local_indices`."""
        return self._exchange_values(values, self.send_counts, self.receive_counts)

    def receive_from_owners(self, values: Tensor) -> Tensor:
        """Send `values`, one per entry of `local_indices`, and return one value per unique requested row."""
        return self._exchange_values(values, self.receive_counts, self.send_counts)

    def _exchange_values(self, values: Tensor, send_counts: list[int], receive_counts: list[int]) -> Tensor:
        output = values.new_empty(sum(receive_counts), *values.shape[1:], device=self.device)
        distributed.all_to_all_single(
            output, values.to(self.device).contiguous(), receive_counts, send_counts
        )
        return output.to(values.device)
