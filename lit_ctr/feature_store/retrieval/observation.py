"""Reading the rows of an `observe` call as new events of a retriever."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lit_ctr.columns.labels import find_positive_rows
from lit_ctr.columns.parsing import get_column
from lit_ctr.errors import DataError
from lit_ctr.feature_store.feature_tables import is_not_missing
from lit_ctr.feature_store.observe_result import ObserveResult, RowStatus
from lit_ctr.feature_store.retrieval.columns import RetrievalColumns
from lit_ctr.feature_store.retrieval.events import Events
from lit_ctr.feature_store.retrieval.view import RetrievalView
from lit_ctr.sources import Source


class ObservedRows(NamedTuple):
    """The events of one call in input order, and a mask of the rows that they are from."""

    events: Events
    is_event: np.ndarray


def read_observed_rows(columns: RetrievalColumns, source: Source, ranker_label: str | None) -> ObservedRows:
    """Read the rows of `source` that have a user, an item and a positive label.

    Args:
        columns: The retriever's columns. The time column is optional.
        source: The rows of one call.
        ranker_label: If the rows are the impressions of a ranking model, its label. It selects the positives
            for a retriever that was trained without a label.

    Raises:
        DataError: If a required column is absent, or a value is invalid.
    """
    if ranker_label is None:
        columns = columns.resolve_label(source)
    if columns.label and source.columns and not source.resolve_column(columns.label):
        raise DataError(
            f"{source.name} has no column {columns.label!r}, the label that selects this retriever's events. "
            f"If every row is an event, add {columns.label!r} with the value 1."
        )
    label, time = columns.label or ranker_label, columns.time and source.resolve_column(columns.time)
    names = [columns.user, columns.item, *filter(None, [label, time and columns.time])]
    source.reject_nested_values(names)
    events, masks = [], [np.zeros(0, bool)]
    for chunk in source.chunks(names) if source.columns else ():
        is_event = np.ones(len(chunk.frame), bool)
        if columns.label:  # A multi-task ranker's rows may omit it.
            is_event &= is_not_missing(get_column(chunk, columns.label)).to_numpy()
        elif ranker_label:
            is_event &= find_positive_rows(chunk, ranker_label)
        is_event[is_event] = columns.find_event_rows(chunk.filter(is_event))
        events.append(columns.to_events(chunk.filter(is_event)))
        masks.append(is_event)
    return ObservedRows(Events.concatenate(events), np.concatenate(masks))


def add_observed_rows(view: RetrievalView, rows: ObservedRows) -> tuple[RetrievalView, ObserveResult]:
    """Return `view` with the events of `rows` that it lacks, and the status of each row."""
    events = _fill_missing_times(rows.events, view.select_users(rows.events.users))
    is_duplicate = view.find_stored(events)
    statuses = np.full(len(rows.is_event), RowStatus.SKIPPED, np.int8)
    statuses[rows.is_event] = np.where(is_duplicate, RowStatus.DUPLICATE, RowStatus.NEW)
    updated = view if is_duplicate.all() else view.add_events(events.select(~is_duplicate))
    return updated, ObserveResult(statuses)


def _fill_missing_times(events: Events, known_events: Events) -> Events:
    """Give each event without a time the latest time of its user, so that it extends the history."""
    is_missing = np.isnan(events.times)
    if not is_missing.any():
        return events
    combined = Events.concatenate([known_events, events]).sort()
    latest_times = combined.times[combined.users.searchsorted(events.users, "right") - 1]
    return replace(events, times=np.where(is_missing, latest_times, events.times))
