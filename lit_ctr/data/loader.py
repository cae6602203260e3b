"""Data loaders that read entire batches of encoded rows and partition them across ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import wraps
from itertools import pairwise
from typing import Any, Self

import lightning as L
import numpy as np
import torch
from torch import Tensor, distributed
from torch.utils.data import Dataset

from lit_ctr.columns.hashing import mix_hashes
from lit_ctr.data.epochs import ResumableLoader
from lit_ctr.data.records import MemmapTable
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError
from lit_ctr.feature_store.frozen_features import ONLINE_SUFFIX, mark_variant, split_feature_variants
from lit_ctr.utils.threads import get_thread_count, prefetch_map

EVALUATION_BATCH_SIZE = 4096
SHUFFLE_BLOCKS_PER_WINDOW = 4096
SHUFFLE_BLOCK_BYTES = 1 << 16
MAX_RESIDENT_HOST_BYTES = 2 << 30
"""The most host memory that one dataset's resident inputs take, over all ranks."""
RESIDENT_CHUNK_ROWS = 1 << 14
_TRAINING_COPIES_PER_WEIGHT = 4
_CPU = torch.device("cpu")


class EncodedBatch(dict[str, Tensor]):
    """A batch of the tensors in `Schema`, with the digest of the preprocessor that encoded them.

    A model compares `encoding` with its own preprocessor's digest, and rejects a batch that does not match.
    """

    encoding: str | None = None
    """The digest of the preprocessor that assigned the ids."""

    @classmethod
    def from_arrays(cls, encoder: Encoder, inputs: dict[str, np.ndarray]) -> Self:
        # Timestamps are float64, which some devices do not support, and no network reads them.
        batch = cls({name: torch.from_numpy(array) for name, array in inputs.items() if name != "time"})
        batch.encoding = encoder.preprocessor.digest
        return batch

    def map_tensors(self, transform: Callable[[Tensor], Tensor]) -> Self:
        """Return a batch with `transform` applied to each tensor, and the same `encoding`."""
        batch = type(self)({name: transform(tensor) for name, tensor in self.items()})
        batch.encoding = self.encoding
        return batch

    def to(self, device: torch.device | str, **options: Any) -> Self:
        # A non-blocking copy is safe only if the destination is a CUDA device.
        options.setdefault("non_blocking", torch.device(device).type == "cuda")
        return self.map_tensors(lambda tensor: tensor.to(device, **options))

    def pin_memory(self) -> Self:
        return self.map_tensors(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)


@dataclass(eq=False)
class EncodedRows(Dataset):
    """A map-style dataset. Indexing it with a sequence of row indices returns an entire batch."""

    records: MemmapTable
    encoder: Encoder
    held_out: bool | np.ndarray = False
    """A flag or mask of the rows that the target encoder was fitted on. They get out-of-fold statistics."""
    negative_rate: float = 1.0
    """The fraction of the negative rows' weight that remains after downsampling."""

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, row_indices: int | Sequence[int] | np.ndarray) -> EncodedBatch:
        if not np.ndim(row_indices):
            return self[np.reshape(row_indices, 1)].map_tensors(lambda tensor: tensor[0])
        row_indices = np.asarray(row_indices)
        held_out = self.held_out if isinstance(self.held_out, bool) else self.held_out[row_indices]
        variants = split_feature_variants(self.records.take(row_indices))
        inputs = self.encoder.build_inputs(variants.pop(ONLINE_SUFFIX), held_out)
        for suffix, encoded in variants.items():
            variant_inputs = self.encoder.build_inputs(encoded, held_out)
            names = self.encoder.schema.point_in_time_arrays
            inputs |= mark_variant(suffix, {name: variant_inputs[name] for name in names})
        return EncodedBatch.from_arrays(self.encoder, inputs)

    def load_all_rows(self, device: torch.device, max_bytes: float) -> EncodedBatch | None:
        """Return all rows as one batch on `device`, or None if it would take more than `max_bytes`."""
        first_row, row_count = self[[0]], len(self)
        if row_count * sum(tensor.nbytes for tensor in first_row.values()) > max_bytes:
            return None
        inputs = first_row.map_tensors(lambda row: row.new_empty(row_count, *row.shape[1:], device=device))
        starts = range(0, row_count, RESIDENT_CHUNK_ROWS)
        chunk_indices = (np.arange(start, min(start + RESIDENT_CHUNK_ROWS, row_count)) for start in starts)
        chunks = prefetch_map(self.__getitem__, chunk_indices, get_thread_count() - 1)
        for start, chunk in zip(starts, chunks, strict=True):
            for name, tensor in chunk.items():
                inputs[name][start : start + RESIDENT_CHUNK_ROWS] = tensor
        return inputs

    def hash_requests(self, row_indices: np.ndarray) -> np.ndarray | None:
        """Hash the group and timestamp of each row in `row_indices`. Return None if either is absent."""
        columns = self.records.columns
        if "group" not in columns or "time" not in columns:
            return None
        groups, timestamps = (columns[name][row_indices].view(np.uint64) for name in ("group", "time"))
        return mix_hashes(groups + mix_hashes(timestamps))

    @property
    def total_weight(self) -> float:
        return self.records.label_summary.total_weight

    @property
    def click_rate(self) -> float | np.ndarray:
        """The weighted mean of the label, or an array of shape (labels,) for multi-task data."""
        label_means = self.records.label_summary.label_means
        return float(label_means[0]) if len(label_means) == 1 else label_means


@dataclass(eq=False)
class BatchLoader:
    """Iterates over every row of `dataset` once, in input order.

    Each step has a global batch of `batch_size * world_size` rows, of which each rank gets a contiguous
    slice. All ranks therefore run the same number of steps, and no row is repeated as padding. If
    `world_size > 1`, a batch includes `loss_scale`: its fraction of the global batch's weight, times
    `world_size`. The mean over ranks of `loss_scale * local_mean_loss` is the global batch's mean loss.

    A loader that is iterated again looks up the features of all rows once, and keeps them on `device` if they
    fit. A batch is then one gather per tensor, at indices that the host supplies. Otherwise each batch is
    built on the host, and for a GPU it is prefetched into page-locked memory.

    Args:
        dataset: The rows.
        batch_size: The number of rows per step and rank.
        num_workers: The number of threads that prefetch batches. For a GPU, 0 selects it from the cores.
        rank: The global rank of this process.
        world_size: The number of ranks.
        device: The CUDA device that consumes the batches, or else the CPU.
    """

    dataset: EncodedRows
    batch_size: int
    num_workers: int = 0
    rank: int = 0
    world_size: int = 1
    device: torch.device = _CPU
    groups_by_request = False

    def __post_init__(self) -> None:
        self.row_count = len(self.dataset)
        """The number of rows per epoch, over all ranks."""
        if self.row_count < self.world_size:
            raise DataError(
                f"Cannot partition {self.row_count} rows across {self.world_size} ranks. Reduce the "
                "Trainer's `devices` or `num_nodes`."
            )
        self.batch_bounds = compute_batch_bounds(
            self.row_count, self.batch_size * self.world_size, self.world_size
        )
        self._resident_inputs: EncodedBatch | None = None
        self._passes_until_resident = 1

    def __len__(self) -> int:
        return len(self.batch_bounds) - 1

    def __iter__(self) -> Iterator[EncodedBatch]:
        return self._load_batches(np.arange(start, end) for start, end in pairwise(self.batch_bounds))

    def _load_batches(self, global_batches: Iterable[np.ndarray]) -> Iterator[EncodedBatch]:
        if self._passes_until_resident == 0:
            self._resident_inputs = self.dataset.load_all_rows(self.device, self._get_memory_budget())
        self._passes_until_resident -= 1
        is_cuda = self.device.type == "cuda"
        thread_count = self.num_workers or is_cuda * get_thread_count()
        batches = prefetch_map(
            self._load_local_batch, global_batches, 0 if self._resident_inputs else thread_count
        )
        # Memory is pinned in this thread, because worker threads would all use the first GPU's context.
        return map(EncodedBatch.pin_memory, batches) if is_cuda else batches

    def _get_memory_budget(self) -> float:
        """Return the bytes that resident inputs may take. On a GPU, it is half of what training leaves."""
        if self.device.type != "cuda":
            return MAX_RESIDENT_HOST_BYTES / self.world_size
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        return (free_bytes - _TRAINING_COPIES_PER_WEIGHT * torch.cuda.memory_allocated(self.device)) / 2

    def _gather_rows(self, row_indices: np.ndarray) -> EncodedBatch:
        if self._resident_inputs is None:
            return self.dataset[row_indices]
        indices = torch.from_numpy(row_indices)
        if self.device.type == "cuda":
            indices = indices.pin_memory().to(self.device, non_blocking=True)
        return self._resident_inputs.map_tensors(lambda tensor: tensor.index_select(0, indices))

    def _load_local_batch(self, row_indices: np.ndarray) -> EncodedBatch:
        """Load this rank's slice of the global batch `row_indices`."""
        row_count = len(row_indices)
        local_bounds = row_count * (self.rank + np.arange(2)) // self.world_size
        request_hashes = self.dataset.hash_requests(row_indices) if self.groups_by_request else None
        request_ids = None
        if request_hashes is not None:
            request_ids = np.r_[0, np.cumsum(request_hashes[1:] != request_hashes[:-1])]
            # Align each bound with the start of its request, unless a rank could then have no rows.
            request_starts = request_ids.searchsorted(np.append(request_ids, row_count)[local_bounds])
            can_align = local_bounds - request_starts < row_count // self.world_size
            local_bounds = np.where(can_align, request_starts, local_bounds)
        local_slice = slice(*local_bounds)
        batch = self._gather_rows(row_indices[local_slice])
        if request_ids is not None:
            batch["request"] = torch.from_numpy(request_ids[local_slice] - request_ids[local_slice.start])
        if self.world_size > 1:
            columns = self.dataset.records.columns
            weights = columns["weight"][row_indices] if "weight" in batch else np.ones(row_count)
            local_weight = weights[local_slice].sum(dtype=np.float64)
            global_weight = weights.sum(dtype=np.float64)
            loss_scale = self.world_size * local_weight / global_weight if global_weight else 0
            batch["loss_scale"] = torch.tensor(loss_scale, dtype=torch.float32)
        return batch


def gather_predictions[Step: Callable[..., Tensor]](predict_step: Step) -> Step:
    """Decorate `predict_step` so that it returns the predictions of all ranks, in input order.

    A DataModule partitions prediction rows across ranks only if `predict_step` has this decorator, because
    the order of other results cannot be restored.
    """

    @wraps(predict_step)
    def predict_and_gather(
        module: L.LightningModule, batch: EncodedBatch, *args: Any, **kwargs: Any
    ) -> Tensor:
        predictions = predict_step(module, batch, *args, **kwargs)
        if "loss_scale" not in batch or not module.trainer.predicting:
            return predictions
        predictions_by_rank = [predictions] * distributed.get_world_size()
        distributed.all_gather_object(predictions_by_rank, predictions.cpu())
        return torch.cat(predictions_by_rank).to(predictions.device)

    vars(predict_and_gather)["is_gathered"] = True
    return predict_and_gather  # type: ignore[return-value]


@dataclass(eq=False)
class TrainingLoader(ResumableLoader[EncodedBatch], BatchLoader):
    """Iterates over every row once per epoch, reshuffled each epoch, and resumes at the checkpointed batch.

    The rows of a request are contiguous. `batch["request"]` is each row's request index, for a ranking loss.
    """

    seed: int = 0
    trainer: L.Trainer | None = None
    groups_by_request = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.reset_position()
        if self.device.type == "cuda":  # The host could not build even one epoch's batches at a GPU's speed.
            self._passes_until_resident = 0

    def __len__(self) -> int:
        return BatchLoader.__len__(self)

    def iter_epoch(self, epoch: int, first_step: int) -> Iterator[EncodedBatch]:
        remaining_bounds = self.batch_bounds[first_step:]
        return self._load_batches(shuffle_indices(self.dataset, remaining_bounds, (self.seed, epoch)))

    @property
    def shuffle_config(self) -> dict[str, int]:
        return {"rows": self.row_count, "rows per step": self.batch_size * self.world_size, "seed": self.seed}


def compute_batch_bounds(row_count: int, global_batch_size: int, world_size: int = 1) -> np.ndarray:
    """Return the start index of each batch, followed by `row_count`.

    If the last batch is smaller than half of `global_batch_size`, the last two batches get equal sizes. If it
    then still has one row, or fewer rows than `world_size`, they are merged.
    """
    bounds = np.append(np.arange(0, row_count, global_batch_size), row_count)
    if len(bounds) > 2:
        if 2 * (row_count - bounds[-2]) < global_batch_size:
            bounds[-2] = row_count - (row_count - bounds[-3]) // 2
        if row_count - bounds[-2] < min(global_batch_size, max(2, world_size)):
            bounds = np.delete(bounds, -2)
    return bounds


def shuffle_indices(
    dataset: EncodedRows, batch_bounds: np.ndarray, seed: tuple[int, ...]
) -> Iterator[np.ndarray]:
    """Yield the row indices of each batch of a block-shuffled epoch.

    The table is divided into blocks of consecutive rows, which are fast to read. The blocks are assigned at
    random to windows of up to `SHUFFLE_BLOCKS_PER_WINDOW`, and the rows of each window are shuffled. Each
    batch thus samples rows from the entire window, while only one window needs to be in memory.

    Args:
        dataset: The rows.
        batch_bounds: The result of `compute_batch_bounds`, or a suffix of it to resume mid-epoch.
        seed: The random seed of the permutation.
    """
    row_count = len(dataset)
    block_size = int(np.clip(SHUFFLE_BLOCK_BYTES // dataset.records.bytes_per_row, 1, 256))
    all_block_starts = np.random.default_rng([*seed, 0]).permutation(np.arange(0, row_count, block_size))
    windows = np.array_split(all_block_starts, -(-len(all_block_starts) // SHUFFLE_BLOCKS_PER_WINDOW))
    remainder, window_end = np.empty(0, np.int64), 0
    for window_number, block_starts in enumerate(windows, start=1):
        window_end += int(np.minimum(row_count - block_starts, block_size).sum())
        if window_end <= batch_bounds[0]:
            continue
        dataset.records.prefetch_blocks(block_starts, block_size)
        indices = (block_starts[:, None] + np.arange(block_size)).ravel()
        indices = indices[indices < row_count]
        rng = np.random.default_rng([*seed, window_number])
        rng.shuffle(indices)
        if (request_hashes := dataset.hash_requests(indices)) is not None:
            salt = rng.integers(2**64, dtype=np.uint64)
            indices = indices[mix_hashes(request_hashes ^ salt).argsort(stable=True)]
        window_bounds = batch_bounds[batch_bounds <= window_end]
        indices = np.append(remainder, indices)[batch_bounds[0] - window_end :]
        *batches, remainder = np.split(indices, window_bounds[1:] - window_bounds[0])
        yield from batches
        batch_bounds = batch_bounds[len(batches) :]
