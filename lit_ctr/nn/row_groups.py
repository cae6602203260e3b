"""Groups of consecutive rows with the same behavior sequence, such as the candidates of one request."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class RowGroups(NamedTuple):
    """A partition of the rows of a batch into groups of one size, in which all rows have equal values."""

    members: Tensor
    """(groups, size): the rows of each group. Its first slot is always used, and the last ones may not be."""
    slots: Tensor
    """(rows,): the index of each row in the flattened `members`."""

    @classmethod
    def from_runs(cls, values: Tensor) -> Self:
        """Split each run of equal rows of `values`, of shape (rows, columns), into groups.

        A single run is one group. Otherwise the size is about half the mean run length, so most slots are
        used. The shapes depend on `values`, which an exported graph supports, so it needs no further input.
        """
        rows = torch.arange(values.shape[0], device=values.device)
        differs = values != values.index_select(0, (rows - 1).clamp(min=0))
        is_run_start = (differs.to(torch.uint8).amax(1) > 0) | (rows == 0)
        run_starts = is_run_start.nonzero()[:, 0]
        last_row = rows.max()
        size = last_row // (2 * is_run_start.sum() - 1) + 1
        offsets = (rows - run_starts.index_select(0, is_run_start.cumsum(0) - 1)) % size
        is_group_start = offsets == 0
        group_starts, slot_count = is_group_start.nonzero(), size.item()
        torch._check(group_starts.shape[0] >= 1)
        torch._check(slot_count >= 1)
        members = (group_starts + torch.arange(slot_count, device=values.device)).minimum(last_row)
        return cls(members, (is_group_start.cumsum(0) - 1) * size + offsets)

    def select_shared(self, values: Tensor) -> Tensor:
        """Map `values` of shape (rows, ...) to those of each group's first row, of shape (groups, ...)."""
        return values.index_select(0, self.members[:, 0])

    def split_rows(self, values: Tensor) -> Tensor:
        """Map `values` of shape (rows, columns) to (groups, size, columns)."""
        return torch.embedding(values, self.members)

    def merge_rows(self, values: Tensor) -> Tensor:
        """Invert `split_rows`."""
        return values.flatten(0, 1).index_select(0, self.slots)
