"""Operations on a live model directory, which servers may be using. See docs/event-store.md.

Only a promotion that exports imports torch.
"""

import operator
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lit_ctr import hub
from lit_ctr.encoder import Encoder
from lit_ctr.errors import ModelFolderError, SettingsError
from lit_ctr.event_store import previous_model
from lit_ctr.event_store.directory import DirectoryStore
from lit_ctr.event_store.records import Record, RecordKind, open_payload, select_chunks, serialize_chunks
from lit_ctr.feature_store.observe_result import ObserveResult
from lit_ctr.scoring.backlog import MissingEventsWarning, read_backlog
from lit_ctr.scoring.deletion import (
    delete_from_chunk,
    delete_from_encoder,
    hash_entity_ids,
    resolve_id_column,
)
from lit_ctr.scoring.live_state import LiveState
from lit_ctr.scoring.online_state import OnlineState
from lit_ctr.scoring.replica import has_id_column
from lit_ctr.sources import ReadOptions, Rows, open_source
from lit_ctr.utils.files import PRIVATE_DIRECTORY_MODE, StagingDirectory, hold_lock
from lit_ctr.utils.locations import Location, PathOrURL, parse_location, require_local_path
from lit_ctr.utils.logging import emit_warning, log_info, logger

_LOCK_FILE = ".lit_ctr-deployment.lock"
_MAX_STATE_LAG_SECONDS = 3600


def promote(
    pretrained: PathOrURL, output: PathOrURL, *, event_store: str | None = None, force: bool = False
) -> str:
    """Atomically replace the model of a live directory, and keep the replaced one for `rollback`.

    The new model first applies the directory's stored events, table updates and deletions. Events that it was
    trained on are not counted again.

    Args:
        pretrained: The new model: a directory, a URL, a zoo name or a Hub id. A saved model is exported if
            `output` contains an export.
        output: The local directory to serve from. It is created if it does not exist.
        event_store: The database URL of the event store. By default, the store that `output` already uses.
        force: Promote even if updates have expired, were never stored, or are invalid for the new model.

    Returns:
        The new `model_version`, as `GET /health` reports it.

    Raises:
        SettingsError: If the new model would lack acknowledged updates, unless `force` is set.
        EventStoreError: If the store is unavailable or corrupt. `output` is unchanged.
    """
    source, directory = hub.resolve_directory(pretrained), _require_local_directory(output, "`output`")
    if _is_same_directory(source, directory):
        raise SettingsError(
            f"`pretrained` and `output` are both {directory}. Pass the new model as `pretrained`."
        )
    model_format = hub.read_manifest(source, None).format
    with ExitStack() as stack:
        store = stack.enter_context(closing(DirectoryStore(directory, event_store)))
        if model_format == hub.MODEL_FORMAT and _read_format(directory) == hub.EXPORT_FORMAT:
            from lit_ctr.onnx_export import export
            from lit_ctr.training.base_model import from_pretrained

            staging_directory = stack.enter_context(StagingDirectory(directory))
            source = export(from_pretrained(source), staging_directory / "export")
            model_format = hub.EXPORT_FORMAT
        hub.check_destination(directory, model_format)
        new_state = _load_with_backlog(source, store)
        with _lock_directory(directory):
            return _switch_model(store, new_state, force)


def rollback(pretrained: PathOrURL, *, event_store: str | None = None) -> str:
    """Atomically restore the model that the latest `promote` replaced, with all updates since then.

    The model that is rolled back becomes the previous one, so a second rollback undoes the first.

    Args:
        pretrained: The local live directory.
        event_store: The database URL of the event store. By default, the store that the directory uses.

    Returns:
        The restored `model_version`.

    Raises:
        ModelFolderError: If the directory has no previous model.
        EventStoreError: If the store is unavailable or corrupt. The directory is unchanged.
    """
    directory = _require_live_directory(pretrained)
    with closing(DirectoryStore(directory, event_store)) as store, _lock_directory(directory):
        if not (previous_directory := previous_model.delete_other_copies(directory)):
            raise ModelFolderError(
                f"{directory} has no previous model to roll back to. Only `promote` keeps one: promote the "
                "model that you want to serve."
            )
        return _switch_model(store, LiveState.load(previous_directory, store), force=True)


def observe(
    pretrained: PathOrURL,
    rows: Rows,
    output: PathOrURL | None = None,
    *,
    event_store: str | None = None,
    options: ReadOptions | None = None,
) -> ObserveResult:
    """Append labeled rows to a model directory's event store, and write a checkpoint that includes them.

    Args:
        pretrained: The directory or URL of a saved model or an export. A URL has no event store.
        rows: A path, a table or a list of dicts, with the time and label columns.
        output: If given, `pretrained` is unchanged, and is promoted to this directory with the rows.
        event_store: The database URL of the event store. By default, the store that the destination uses.
        options: Parsing options for text files.

    Returns:
        The number of new rows, with the other counts as attributes.
    """
    source, destination = parse_location(pretrained), parse_location(output or pretrained)
    events, manifest = open_source(rows, options), hub.read_manifest(source, None)
    hub.check_destination(destination, manifest.format)
    if isinstance(destination, str) and not event_store:
        manifest, encoder = hub.read_directory(source, None, _read_current_encoder)
        result = (online_state := OnlineState(encoder)).observe(events)
        hub.replace_encoder(manifest, online_state.encoder.to_files(), destination)
        return result
    directory = _require_local_directory(destination, "With `event_store`, the destination")
    with closing(DirectoryStore(directory, event_store)) as store:
        is_in_place = _is_same_directory(source, directory)
        state = LiveState.load(directory, store) if is_in_place else _load_with_backlog(source, store)
        state.import_released_log()
        state.catch_up()
        result = state.observe(events)
        if is_in_place:
            state.log_problems()
            if state.write_checkpoint():
                state.expire_records()
        else:
            with _lock_directory(directory):
                _switch_model(store, state, force=False)
    return result


def delete_entity(
    pretrained: PathOrURL,
    column: str,
    values: Any,
    *,
    event_store: str | None = None,
    retriever: PathOrURL | None = None,
) -> None:
    """Delete users or other entities from a model directory, its event store and its previous model.

    Replicas apply the deletion, and so does any model that is promoted later. If the call fails, repeat it.

    Args:
        pretrained: The local directory of a saved model or an export.
        column: The id column, such as `user_id`.
        values: The ids to delete.
        event_store: The database URL of the event store. By default, the store that the directory uses.
        retriever: The local directory of a retriever that is served with the model, to delete from as well.
            Otherwise its files have the ids until the server's next checkpoint.
    """
    directory = _require_live_directory(pretrained)
    with closing(DirectoryStore(directory, event_store)) as store, _lock_directory(directory):
        states = [LiveState.load(directory, store)]
        if previous_directory := previous_model.delete_other_copies(directory):
            states.append(LiveState.load(previous_directory, store))
        if retriever is not None:
            retriever_directory = _require_local_directory(retriever, "`retriever`")
            states.append(LiveState.load(retriever_directory, store, is_follower=True))
            states[-1].encoder.require_retrieval_view()
        encoders = [state.encoder for state in states if has_id_column(state.encoder, column)]
        encoder = encoders[0] if encoders else states[0].encoder
        column, id_hashes = resolve_id_column(encoder, column), hash_entity_ids(encoder, column, values)
        for affected_encoder in encoders:  # A deletion that a model rejects must not be stored.
            delete_from_encoder(affected_encoder, column, id_hashes)
        states[0].import_released_log()
        states[0].catch_up()
        states[0].delete_entity(column, id_hashes)
        # The rows are erased last. The models keep their share of other keys' sums, as every replica does.
        for state in states:
            state.catch_up()
            while not state.write_checkpoint():  # A server has erased the embeddings, or a fit has saved.
                state = LiveState.load(state.manifest.directory, store, state.is_follower)
                state.catch_up()
        with store.connect_or_create() as database:
            database.rewrite_payloads(partial(_drop_entity_rows, encoder, column, id_hashes))


def repair(pretrained: PathOrURL, *, event_store: str | None = None) -> list[int]:
    """Discard the corrupt records of a model directory's event store, so that the later ones can be read.

    Args:
        pretrained: The local live directory.
        event_store: The database URL of the event store. By default, the store that the directory uses.

    Returns:
        The offsets of the discarded records. Their updates are lost.
    """
    directory = _require_live_directory(pretrained)
    with (
        closing(DirectoryStore(directory, event_store)) as directory_store,
        directory_store.connect() as store,
    ):
        return store.discard_corrupt_records() if store else []


def _drop_entity_rows(encoder: Encoder, column: str, id_hashes: np.ndarray, record: Record) -> bytes:
    """Return the payload of `record` without the rows and the list items of the deleted ids."""
    if record.kind == RecordKind.DELETION:
        return record.payload
    source = open_payload(record.payload)
    chunks = list(select_chunks(source, source.columns))
    kept_chunks = [delete_from_chunk(encoder, column, chunk, id_hashes) for chunk in chunks]
    if all(map(operator.is_, kept_chunks, chunks, strict=True)):
        return record.payload
    return serialize_chunks(chunk for chunk in kept_chunks if len(chunk.frame))


def _switch_model(store: DirectoryStore, new_state: LiveState, force: bool) -> str:
    """Save `new_state` to `store.directory` with all records applied, and return its version.

    The caller holds the directory's lock. A record that is appended meanwhile is after the saved position, so
    whoever loads the directory applies it.
    """
    directory = store.directory
    current_state = _load_current_model(store)
    if current_state and bool(current_state.encoder.retrieval_view) != bool(new_state.encoder.retrieval_view):
        raise SettingsError(
            f"A retriever and a ranking model cannot replace each other in {directory}. Nothing was "
            "promoted. Pass another directory as `output`."
        )
    (current_state or new_state).import_released_log(new_state.columns)
    for state in filter(None, [current_state, new_state]):
        state.catch_up()
    problems = new_state.take_problems()
    if current_state and not problems:
        problems = _find_unlogged_events(current_state.encoder, new_state.encoder)
    if problems:
        message = f"The new model of {directory} lacks acknowledged updates. {problems}"
        if not force:
            raise SettingsError(
                f"{message} Nothing was promoted. Observe the missing rows into the new model, or pass "
                "force=True to `promote` (--force true on the command line)."
            )
        emit_warning(message, MissingEventsWarning, stacklevel=3)
    try:
        if current_state:
            _check_state_age(current_state.encoder, new_state.encoder)
            has_previous = previous_model.find_previous_model(directory, current_state.origin.save_id)
            if has_previous and _is_same_model(current_state, new_state):  # As in a repeated job.
                log_info(f"{directory} already has this model, so its previous model is unchanged.")
            else:
                current_state.save(copy_directory := previous_model.create_copy_path(directory))
                previous_model.complete_copy(
                    copy_directory, current_state.origin.save_id, current_state.columns
                )
        new_state.save(directory)
    finally:
        if _read_format(directory):
            previous_model.delete_other_copies(directory)
    with store.connect():  # It records `event_store` in a directory that had no model.
        return hub.read_manifest(directory, None).model_version


def _load_current_model(store: DirectoryStore) -> LiveState | None:
    """Return the state of the model to replace, or None if it is absent or corrupt."""
    if not _read_format(store.directory):
        return None
    try:
        state = LiveState.load(store.directory, store)
        for name in state.manifest.network_checksums:
            with state.manifest.open_local_path(name):
                pass
    except ModelFolderError as error:
        emit_warning(f"{error} The replaced model is not kept for a rollback.")
        return None
    return state


def _is_same_model(state: LiveState, other: LiveState) -> bool:
    """Return whether two models have the same weights, description, vocabularies and tables."""
    if state.manifest.model_version != other.manifest.model_version:
        return False
    return state.encoder.preprocessor.digest == other.encoder.preprocessor.digest


def _find_unlogged_events(replaced_encoder: Encoder, new_encoder: Encoder) -> str | None:
    """Describe the events that the replaced model observed in memory and that the new one lacks, if any.

    Models have different salts, so this compares their event counts in the period that follows both fits.
    """
    replaced_view, new_view = replaced_encoder.point_in_time_view, new_encoder.point_in_time_view
    if not (replaced_view and new_view):
        return None
    replaced, new = replaced_view.state.registry, new_view.state.registry
    if replaced.unlogged_until <= new.trained_until:
        return None
    fitted_until = replaced_view.create_replay().states[0].latest_timestamp
    start = np.floor(max(fitted_until, new.trained_until, replaced.horizon, new.horizon)) + 1
    stop = max(np.floor(replaced.unlogged_until) + 1, start)
    replaced_count, new_count = (
        registry.count_events_before(stop) - registry.count_events_before(start)
        for registry in (replaced, new)
    )
    if replaced_count <= new_count:
        return None
    return (
        f"{replaced_count - new_count:,} events are in the files of the replaced model and not in the event "
        "store, because a model, a `Scorer` or release 0.2 observed and saved them. `lit-ctr observe` and "
        "`lit_ctr.deployment.observe` store their rows."
    )


def _check_state_age(replaced_encoder: Encoder, new_encoder: Encoder) -> None:
    """Warn if the replaced model has later events, as when it was trained on later rows."""
    replaced_view, new_view = replaced_encoder.point_in_time_view, new_encoder.point_in_time_view
    if replaced_view and new_view:
        lag = replaced_view.state.latest_timestamp - new_view.state.latest_timestamp
        if _MAX_STATE_LAG_SECONDS < lag < np.inf:
            logger.warning(
                "The replaced model has %.1f more hours of events, which are not in the event store. "
                "Add them to the new model with `lit-ctr observe`.",
                lag / 3600,
            )


def _load_with_backlog(source: Location, store: DirectoryStore) -> LiveState:
    """Load `source` with the updates of its own event store, as a follower of the other store `store`."""

    def load_state(manifest: hub.DirectoryManifest) -> LiveState:
        return LiveState(manifest, OnlineState(_read_current_encoder(manifest)[1]), store)

    return hub.read_directory(source, None, load_state)


def _read_current_encoder(manifest: hub.DirectoryManifest) -> tuple[hub.DirectoryManifest, Encoder]:
    encoder = Encoder.from_files(manifest.read_encoder_files())
    return manifest, read_backlog(manifest, encoder.log_position).apply(encoder)


def _read_format(directory: Path) -> str | None:
    """Return the format of the model in `directory`, or None if it has none."""
    return hub.read_manifest(directory, None).format if (directory / hub.CONFIG_FILE).exists() else None


def _is_same_directory(source: Location, directory: Path) -> bool:
    return isinstance(source, Path) and source.resolve() == directory.resolve()


def _require_local_directory(location: PathOrURL, name: str) -> Path:
    return require_local_path(location, name, "a live directory is locked while it changes")


def _require_live_directory(pretrained: PathOrURL) -> Path:
    """Return `pretrained` as a local path, or raise unless it contains a saved model or an export."""
    directory = _require_local_directory(pretrained, "`pretrained`")
    hub.read_manifest(directory, None)
    return directory


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Exclude other promotions, rollbacks and deletions. Servers and their updates are not blocked."""
    directory.mkdir(PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
    with hold_lock(directory / _LOCK_FILE):
        yield
