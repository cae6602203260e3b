"""Training batches of a retriever: packed sequences, and one shared sample of negatives."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import lightning as L
import numpy as np
import torch
from torch import Tensor

from lit_ctr.columns import FIRST_TOKEN_INDEX
from lit_ctr.data.epochs import ResumableLoader
from lit_ctr.data.retrieval.event_rows import MISSING_CONTEXT, EventRows
from lit_ctr.encoder import Encoder
from lit_ctr.schema import OOV_INDEX
from lit_ctr.scoring.tower_inputs import START_TOKEN, UNKNOWN_GAP, Arrays, encode_gaps, encode_items

MIN_ROW_LENGTH = 64
"""Rows are this long even if every history is shorter, so that few histories are split between two rows."""
POPULARITY_EXPONENT = 0.5
"""An item is sampled as a negative in proportion to this power of its count."""
BARE_HISTORY_RATE = 0.1
"""The fraction of sequences without times and context, as in a request that has only `history`."""
GAP_DROPOUT = 0.1
"""The fraction of steps without a gap, as in a request that has no time."""
MAX_SEEN_LOOKBACK = 5_000
"""The number of a user's earlier events whose items are removed from the negatives."""


class NegativeSampler:
    """Samples distinct items, with a known probability of inclusion that increases with their counts.

    Args:
        counts: The training count of each item of the catalog. An item whose count is 0 is never sampled.
        sample_size: The number of items in a sample. If there are no more items, each sample has all.
    """

    def __init__(self, counts: np.ndarray, sample_size: int) -> None:
        self._items = np.argsort(-counts, stable=True)[: np.count_nonzero(counts)]
        self._sample_size = min(sample_size, len(self._items))
        weights = counts[self._items] ** POPULARITY_EXPONENT
        # The first `certain_count` items have probability 1, and the others share the rest of the sample.
        remaining_weights = weights[::-1].cumsum()[::-1][: self._sample_size]
        scales = (self._sample_size - np.arange(self._sample_size)) / remaining_weights
        certain_count = np.argmax(np.r_[weights[: self._sample_size] * scales < 1, True])
        self._probabilities = np.ones(len(weights))
        if certain_count < self._sample_size:
            self._probabilities[certain_count:] = weights[certain_count:] * scales[certain_count]
        self._bounds = self._probabilities.cumsum()

    def sample_items(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return a systematic sample as sorted catalog indices, and the log of each one's probability."""
        ranks = self._bounds.searchsorted(rng.random() + np.arange(self._sample_size), "right")
        ranks = ranks.clip(max=len(self._items) - 1)
        ranks = ranks[self._items[ranks].argsort()]
        return self._items[ranks], np.log(self._probabilities[ranks], dtype=np.float32)


class Sequences:
    """One step for each training event, which is its target. Each user's steps are contiguous.

    Args:
        encoder: The encoder of `rows`.
        rows: Sorted events, whose items are all in the catalog.
    """

    def __init__(self, encoder: Encoder, rows: EventRows) -> None:
        view, events = encoder.require_retrieval_view(), rows.events
        self.encoder, self.contexts, self.context_inputs = encoder, rows.contexts, rows.context_inputs
        self.user_bounds = np.r_[events.find_user_starts(), len(events)]
        self.targets = view.catalog.find_indices(events.items).astype(np.int32)
        self.inputs = np.roll(self.targets, 1)
        self.gaps = encode_gaps(view, np.diff(events.times, prepend=np.nan))
        self.inputs[self.user_bounds[:-1]], self.gaps[self.user_bounds[:-1]] = START_TOKEN, UNKNOWN_GAP
        self.item_inputs: Arrays = encode_items(encoder, view.catalog.ids)

    def __len__(self) -> int:
        return len(self.targets)

    @cached_property
    def cold_item_ids(self) -> np.ndarray:
        """The `ids` of each item if it were new: a value that no other item has is out-of-vocabulary."""
        ids, is_trained = (
            self.item_inputs["ids"].copy(),
            self.encoder.require_retrieval_view().catalog.counts > 0,
        )
        for field in self.encoder.tower_fields.item_tower.schema.fields:
            if field.id_columns:
                values = ids[:, field.id_columns]
                item_counts = np.bincount(values[is_trained].clip(min=0).ravel(), minlength=field.size)
                is_unique = (values >= FIRST_TOKEN_INDEX) & (item_counts[values] <= 1)
                ids[:, field.id_columns] = np.where(is_unique, OOV_INDEX, values)
        return ids


@dataclass(eq=False)
class SequenceLoader(ResumableLoader[dict[str, Tensor]]):
    """Visits every event once per epoch, in rows that have no padding.

    The users are shuffled, and their concatenated sequences are cut into rows. A batch has:

    - `item_ids`, `cold_item_ids` and `item_dense`: the item tower's inputs for the batch's distinct items.
    - `inputs` and `targets` (rows, length), and `negatives` (negatives,): indices into those items, or
      `START_TOKEN`.
    - `gaps` and `segments` (rows, length), and `ids` and `dense` (rows * length, columns): see `QueryTower`.
    - `log_probabilities` (negatives,), and `is_excluded` (rows * length, negatives).

    Args:
        dataset: The steps.
        batch_size: The number of steps per batch and rank, which is rounded to whole rows.
        negative_count: The number of negatives per batch.
        exclude_seen: Whether a step excludes the user's earlier items from its negatives, besides its target.
        seed: The random seed of the order, the negatives and the dropped inputs.
        trainer: The running Trainer, which defines the first epoch.
        rank: The global rank of this process.
        world_size: The number of ranks.
    """

    dataset: Sequences
    batch_size: int
    negative_count: int
    exclude_seen: bool
    seed: int = 0
    trainer: L.Trainer | None = None
    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        view = self.dataset.encoder.require_retrieval_view()
        longest = int(np.diff(self.dataset.user_bounds).max())
        self.row_length = min(view.columns.history_length, max(longest, MIN_ROW_LENGTH), len(self.dataset))
        row_count = math.ceil(len(self.dataset) / self.row_length / self.world_size)
        self._batch_count = math.ceil(row_count / max(round(self.batch_size / self.row_length), 1))
        self._rows_per_batch = math.ceil(row_count / self._batch_count)
        self._sampler = NegativeSampler(view.catalog.counts, self.negative_count)
        self.reset_position()

    def __len__(self) -> int:
        return self._batch_count

    @property
    def shuffle_config(self) -> dict[str, int]:
        return {
            "events": len(self.dataset),
            "batches": len(self),
            "ranks": self.world_size,
            "seed": self.seed,
        }

    def iter_epoch(self, epoch: int, first_step: int) -> Iterator[dict[str, Tensor]]:
        rng, bounds = np.random.default_rng([self.seed, epoch]), self.dataset.user_bounds
        users = rng.permutation(len(bounds) - 1)
        stream = _concatenate_ranges(bounds[users], bounds[users + 1])
        shape = len(self), self.world_size, self._rows_per_batch
        row_starts = (
            rng.integers(len(stream)) + rng.permutation(math.prod(shape)).reshape(shape) * self.row_length
        )
        for step in range(first_step, len(self)):
            steps = stream.take(
                row_starts[step, self.rank, :, None] + np.arange(self.row_length), mode="wrap"
            )
            arrays = self._build_batch(steps, np.random.default_rng([self.seed, epoch, step, self.rank, 1]))
            yield {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _build_batch(self, steps: np.ndarray, rng: np.random.Generator) -> Arrays:
        data = self.dataset
        inputs, targets = data.inputs[steps], data.targets[steps]
        is_segment_start = (np.diff(steps, prepend=-2) != 1) | (inputs == START_TOKEN)
        segments = is_segment_start.cumsum().reshape(steps.shape) - 1
        is_bare = (rng.random(segments[-1, -1] + 1) < BARE_HISTORY_RATE)[segments]
        gaps = np.where(is_bare | (rng.random(steps.shape) < GAP_DROPOUT), UNKNOWN_GAP, data.gaps[steps])
        contexts = np.where(is_bare, MISSING_CONTEXT, data.contexts[steps]).ravel()
        negatives, log_probabilities = self._sampler.sample_items(rng)
        items = np.unique(np.concatenate([inputs[inputs != START_TOKEN], targets.ravel(), negatives]))
        return {
            "item_ids": data.item_inputs["ids"][items],
            "cold_item_ids": data.cold_item_ids[items],
            "item_dense": data.item_inputs["dense"][items],
            "inputs": np.where(inputs == START_TOKEN, START_TOKEN, items.searchsorted(inputs)),
            "targets": items.searchsorted(targets),
            "negatives": items.searchsorted(negatives),
            "gaps": gaps,
            "segments": segments,
            **{name: array[contexts] for name, array in data.context_inputs.items()},
            "log_probabilities": log_probabilities,
            "is_excluded": self._find_excluded(steps.ravel(), segments.ravel(), negatives),
        }

    def _find_excluded(self, steps: np.ndarray, segments: np.ndarray, negatives: np.ndarray) -> np.ndarray:
        """Return whether each of `negatives` is each step's target, or with `exclude_seen`, precedes it."""
        data = self.dataset
        if not self.exclude_seen:
            return data.targets[steps, None] == negatives
        stops = steps[np.r_[np.diff(segments) > 0, True]] + 1
        user_starts = data.user_bounds[data.user_bounds.searchsorted(stops) - 1]
        starts = np.maximum(user_starts, stops - self.row_length - MAX_SEEN_LOOKBACK)
        seen_steps = _concatenate_ranges(starts, stops)
        seen_segments, seen_items = np.arange(len(stops)).repeat(stops - starts), data.targets[seen_steps]
        columns = negatives.searchsorted(seen_items).clip(max=len(negatives) - 1)
        is_sampled = negatives[columns] == seen_items
        # Offsets from `starts` fit in 16 bits, which makes the comparison of every step and negative faster.
        first_offsets = np.full((len(stops), len(negatives)), np.iinfo(np.int16).max, np.int16)
        offsets = (seen_steps - starts[seen_segments]).astype(np.int16)
        np.minimum.at(first_offsets, (seen_segments[is_sampled], columns[is_sampled]), offsets[is_sampled])
        return first_offsets[segments] <= (steps - starts[segments]).astype(np.int16)[:, None]


def _concatenate_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    lengths = stops - starts
    return np.arange(lengths.sum()) + (stops - lengths.cumsum()).repeat(lengths)
