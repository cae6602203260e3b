"""From the logs of a `RetrievalDataModule` to an encoder, training sequences and evaluation queries."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from lit_ctr.data.retrieval import settings
from lit_ctr.data.retrieval.event_rows import EventRows, EventSource, select_validation_events
from lit_ctr.data.splits import SplitAssignment, TrainingSubset
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.feature_store.item_lists import get_item_list_parsers
from lit_ctr.feature_store.retrieval.catalog import UNKNOWN_ITEM
from lit_ctr.feature_store.retrieval.columns import RetrievalColumns
from lit_ctr.feature_store.retrieval.events import Events
from lit_ctr.feature_store.retrieval.view import RetrievalView
from lit_ctr.preprocessor import TableSources
from lit_ctr.sources import Source
from lit_ctr.sources.source import format_names


@dataclass(frozen=True)
class EvaluationEvents:
    """The events to predict, and those that may precede them."""

    encoder: Encoder
    targets: EventRows
    """Sorted."""
    histories: Events
    """Sorted, and without `targets`."""
    is_observed: bool
    """Whether the model's histories have most of `targets`, so that it may have been trained on them."""


@dataclass(frozen=True)
class PreparedEvents:
    """The result of `EventPipeline.fit`."""

    encoder: Encoder
    """Its histories include the training and validation events."""
    train: EventRows
    """Sorted. Every item is in the catalog."""
    val: EvaluationEvents | None
    notes: list[str]


@dataclass(frozen=True)
class EventPipeline:
    """Reads and splits the events of a `RetrievalDataModule`.

    Args:
        sources: The log of each split that was passed.
        tables: The feature tables, by join key.
        roles: The arguments for `RetrievalColumns` that were passed.
        user_settings: The arguments for `EncoderSettings` that were passed.
        val_fraction: The maximum fraction of the training events to hold out, if there is no `val` log.
        seed: The random seed of that split.
    """

    sources: Mapping[str, Source]
    tables: TableSources
    roles: Mapping[str, Any]
    user_settings: Mapping[str, Any]
    val_fraction: float
    seed: int

    def fit(self, encoder: Encoder | None) -> PreparedEvents:
        """Fit a new encoder on the training events, or extend `encoder` with them."""
        source = self._require_source("train")
        if encoder is None:
            view = RetrievalView(settings.resolve_roles(source, self.tables, self.roles, self.user_settings))
        else:
            view = self._configure_view(encoder)
        is_held_out = self._select_holdout(view.columns)
        event_source = EventSource(source, view.columns)
        training_rows = TrainingSubset(event_source, SplitAssignment.from_fractions(is_held_out))
        if encoder is None:
            encoder_settings = settings.build_encoder_settings(
                source, view.columns, self.tables, self.user_settings
            )
            encoder = Encoder.fit(training_rows, encoder_settings, tables=self.tables)
            view = RetrievalView(settings.match_preprocessor(view.columns, encoder.preprocessor))
        else:
            encoder = encoder.extend(training_rows, self.tables)
        view = replace(view, catalog=view.columns.extend_catalog(view.catalog, event_source))
        view = view.update_tables(self.tables)
        encoder = encoder.replace_feature_view(view)

        rows = EventRows.from_source(source, encoder)
        train, val = rows.select(~is_held_out), rows.select(is_held_out)
        if "val" in self.sources:
            val = self._read_targets("val", encoder, train.events)
        events = Events.concatenate([train.events, val.events])
        known_users = view.select_users(train.events.users).users
        histories = view.histories.insert(events.select(~view.find_stored(events)))
        # The counts include observed events: an item that is a target must also be sampled as a negative.
        counts = view.catalog.count_keys(histories.items) - view.catalog.count_keys(val.events.items)
        catalog = replace(view.catalog, counts=np.maximum(view.catalog.counts, counts))
        encoder = encoder.replace_feature_view(replace(view, catalog=catalog).with_histories(histories))
        # The users' stored events precede their new ones, so a warm start also trains on those.
        earlier = histories.select(histories.find_user_rows(known_users)).subtract(events)
        is_replayed = catalog.find_indices(earlier.items) != UNKNOWN_ITEM
        validation = _create_evaluation(encoder, val, train.events) if len(val.events) else None
        notes = self._write_notes(encoder, train.events, val.events)
        return PreparedEvents(encoder, train.prepend(earlier.select(is_replayed)).sort(), validation, notes)

    def read_evaluation(self, split: Literal["val", "test"], encoder: Encoder) -> EvaluationEvents:
        """Read `split` for a trained model. `encoder` is not modified."""
        view = self._configure_view(encoder)
        encoder, columns = encoder.replace_feature_view(view).update_tables(self.tables), view.columns
        if split == "val" and "val" not in self.sources and "train" in self.sources:
            if not (is_held_out := self._select_holdout(columns)).any():
                raise SettingsError("No validation events were held out from `train`. Pass `val=`.")
            rows = EventRows.from_source(self.sources["train"], encoder)
            return _create_evaluation(encoder, rows.select(is_held_out), rows.events.select(~is_held_out))
        earlier_splits = ("train",) if split == "val" else ("train", "val")
        earlier = Events.concatenate(
            columns.read_events(self.sources[name]) for name in earlier_splits if name in self.sources
        )
        return _create_evaluation(encoder, self._read_targets(split, encoder, earlier), earlier)

    def _configure_view(self, encoder: Encoder) -> RetrievalView:
        """Return the view of a trained model. Only `label` and `exclude_seen` may change."""
        view = encoder.require_retrieval_view()
        settings.check_unchanged(encoder.settings, view.columns, {**self.roles, **self.user_settings})
        columns = replace(
            view.columns, exclude_seen=self.roles.get("exclude_seen", view.columns.exclude_seen)
        )
        if (label := self.roles.get("label")) is not None:
            columns = replace(columns, label=label or None, detects_label=label is not False)
        return view if columns == view.columns else replace(view, columns=columns)

    def _select_holdout(self, columns: RetrievalColumns) -> np.ndarray:
        """Return a mask of the training log's events that validate. It does not depend on the salt."""
        events = replace(columns, salt=0).read_events(source := self.sources["train"])
        _require_events(events, source)
        if columns.time and np.isnan(events.times).all():
            raise DataError(
                f"{source.name}: no event has a value in {columns.time!r}, named in `time`. Fill that "
                "column, or fit a new model without `time` to use the order of the rows."
            )
        return select_validation_events(events, 0 if "val" in self.sources else self.val_fraction, self.seed)

    def _read_targets(self, split: str, encoder: Encoder, earlier: Events) -> EventRows:
        """Read the log of `split`, and reject it if the `earlier` splits have most of its events."""
        rows = EventRows.from_source(source := self._require_source(split), encoder)
        _require_events(rows.events, source)
        has_times = encoder.require_retrieval_view().columns.time is not None
        if has_times and (overlap := rows.events.match(earlier).mean()) > 0.5:
            raise DataError(
                f"{overlap:.0%} of the events of `{split}` ({source.name}) have the same user, item and time "
                "as one of an earlier split. Remove them from `train`, or evaluate on later events."
            )
        return rows

    def _require_source(self, split: str) -> Source:
        if split not in self.sources:
            raise SettingsError(
                f"The DataModule has no `{split}` rows. Pass `{split}=` (--data.{split} on the command line)."
            )
        return self.sources[split]

    def _write_notes(self, encoder: Encoder, train: Events, val: Events) -> list[str]:
        view = encoder.require_retrieval_view()
        columns = view.columns.resolve_label(self.sources["train"])
        selection = f" whose {columns.label!r} is positive" if columns.label else ""
        notes = [
            f"Training on {len(train):,} events{selection}, of {len(np.unique(train.users)):,} users, in the "
            f"order of {repr(columns.time) if columns.time else 'the rows'}. The catalog has "
            f"{len(view.catalog):,} items, and {len(val):,} events validate."
        ]
        used = {*columns.event_columns, *encoder.feature_spec.input_columns}
        if unused := [name for name in self.sources["train"].columns if name not in used]:
            notes.append(
                f"These columns are not inputs, unless `context` names them: {format_names(unused)}."
            )
        if item_lists := list(get_item_list_parsers(encoder.feature_spec)):
            notes.append(
                f"A retriever does not read the items in {format_names(item_lists)}. To use them, add each "
                "to the log as an earlier event."
            )
        return [*notes, *encoder.preprocessor.feature_tables.notes]


def _require_events(events: Events, source: Source) -> None:
    if not len(events):
        raise DataError(f"{source.name} has no events: no row has a user, an item and a positive label.")


def _create_evaluation(encoder: Encoder, targets: EventRows, earlier: Events) -> EvaluationEvents:
    """Combine `earlier` with the stored histories, which include `targets` if the model has observed them."""
    view, targets = encoder.require_retrieval_view(), targets.sort()
    stored = view.select_users(targets.events.users)
    earlier = earlier.select(np.isin(earlier.users, targets.events.users))
    is_stored = targets.events.match(stored.subtract(earlier))
    if view.columns.time is None and len(stored):  # An equal event may then be an earlier repeat.
        is_stored &= _match_suffixes(stored, targets.events)
    histories = stored.subtract(targets.events.select(is_stored)).merge(earlier)
    return EvaluationEvents(encoder, targets, histories, is_observed=bool(is_stored.mean() > 0.5))


def _match_suffixes(histories: Events, events: Events) -> np.ndarray:
    """Return a mask of the `events` whose user's history ends with all of them. Both are sorted."""
    distances = events.users.searchsorted(events.users, "right") - np.arange(len(events))
    aligned = histories.select((histories.users.searchsorted(events.users, "right") - distances).clip(min=0))
    is_different = (aligned.users != events.users) | (aligned.items != events.items)
    return ~np.isin(events.users, events.users[is_different])
