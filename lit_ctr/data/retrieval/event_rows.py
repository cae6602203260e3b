"""The rows of a log that are events, with their contexts, and the selection of validation events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from lit_ctr.columns.hashing import NOT_FOUND, HashTable, mix_hashes
from lit_ctr.encoder import Encoder
from lit_ctr.feature_store.retrieval.columns import RetrievalColumns
from lit_ctr.feature_store.retrieval.events import Events
from lit_ctr.scoring.tower_inputs import Arrays, encode_contexts
from lit_ctr.sources import CHUNK_ROWS, Chunk, Source

MISSING_CONTEXT = 0
"""The row of `EventRows.context_inputs` in which every value is missing."""
MAX_VALIDATION_USERS = 10_000
MIN_VALIDATION_USERS = 1_000
MAX_VALIDATION_SCORES = 2_000_000_000
"""Limits the validation users of a large catalog, each of whom scores every item."""


class EventSource(Source):
    """The rows of `source` that are events, with only the user, item and context columns."""

    def __init__(self, source: Source, roles: RetrievalColumns) -> None:
        super().__init__(source.readers, source.name)
        self._source, self._roles = source, roles
        self.columns = [roles.user, roles.item, *roles.context]

    def chunks(self, columns: Sequence[str] | None = None, rows: int = CHUNK_ROWS) -> Iterator[Chunk]:
        names = list(dict.fromkeys(self.columns if columns is None else columns))
        for chunk in self._roles.iter_event_chunks(self._source, names):
            yield replace(chunk, frame=chunk.frame[names])


@dataclass(frozen=True)
class EventRows:
    """Events, each with the query tower's inputs. Events with equal inputs share one row of them."""

    events: Events
    contexts: np.ndarray
    """(events,): indices into `context_inputs`."""
    context_inputs: Arrays
    """The result of `encode_contexts` for each distinct context."""

    @classmethod
    def from_source(cls, source: Source, encoder: Encoder) -> Self:
        """Read the events of `source`, in input order."""
        roles = encoder.require_retrieval_view().columns
        names = [name for name in (roles.user, *roles.context) if name in encoder.input_columns]
        missing_row = Chunk(pl.Series(roles.user, [None], pl.String).to_frame(), source.name, np.ones(1))
        parts, inputs, table = [], [encode_contexts(encoder, missing_row)], HashTable()
        contexts = [np.zeros(0, np.intp)]
        for chunk in roles.iter_event_chunks(source, roles.context):
            parts.append(roles.to_events(chunk))
            if not encoder.tower_fields.query_tower.schema.fields:
                contexts.append(np.full(len(chunk.frame), MISSING_CONTEXT))
                continue
            chunk = replace(chunk, frame=chunk.frame[names])
            hashes = chunk.frame.hash_rows().to_numpy()
            is_new = (table.find(hashes) == NOT_FOUND) & pl.Series(hashes).is_first_distinct().to_numpy()
            table.add(hashes[is_new])
            inputs.append(encode_contexts(encoder, chunk.filter(is_new)))
            contexts.append(table.find(hashes))
        context_inputs = {name: np.concatenate([part[name] for part in inputs]) for name in inputs[0]}
        return cls(Events.concatenate(parts), np.concatenate(contexts), context_inputs)

    def select(self, index: np.ndarray) -> Self:
        """Return the events at `index`: a mask or an array of indices."""
        return replace(self, events=self.events.select(index), contexts=self.contexts[index])

    def sort(self) -> Self:
        return self.select(self.events.compute_order())

    def prepend(self, events: Events) -> Self:
        """Return `events`, whose contexts are missing, followed by these events."""
        contexts = np.concatenate([np.full(len(events), MISSING_CONTEXT), self.contexts])
        return replace(self, events=Events.concatenate([events, self.events]), contexts=contexts)


def select_validation_events(events: Events, fraction: float, seed: int) -> np.ndarray:
    """Hold out the last event of randomly chosen users who have several.

    Args:
        events: The training log, in input order.
        fraction: The maximum fraction of `events` to hold out.
        seed: The random seed of the choice.

    Returns:
        A mask of shape (events,).
    """
    order = events.compute_order()
    bounds = np.r_[events.select(order).find_user_starts(), len(events)]
    last_indices = order[bounds[1:][np.diff(bounds) > 1] - 1]
    affordable_count = MAX_VALIDATION_SCORES // max(len(np.unique(events.items)), 1)
    user_count = min(max(affordable_count, MIN_VALIDATION_USERS), MAX_VALIDATION_USERS)
    priorities = mix_hashes(events.users[last_indices] ^ mix_hashes(np.array([seed], np.uint64)))
    is_held_out = np.zeros(len(events), bool)
    is_held_out[last_indices[priorities.argsort()[: min(user_count, int(fraction * len(events)))]]] = True
    return is_held_out
