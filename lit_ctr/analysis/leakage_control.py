"""Keeps a trained model from benefiting from evaluation rows that it has trained on or observed."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from lit_ctr.columns import EncodedArrays
from lit_ctr.data.records import select_rows
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError
from lit_ctr.feature_store.online_store import OnlineFeatureStore
from lit_ctr.sources import Source
from lit_ctr.utils.logging import log_info

MAX_OVERLAP_FRACTION = 0.5
"""The maximum fraction of evaluation rows to exclude as training rows, or to accept as random duplicates."""
_DUPLICATE_PSEUDOCOUNT = 6
"""Added to the observed duplicate count, so that observing none still gives a positive upper bound."""


def align_online_states(
    encoders: Mapping[str, Encoder], source: Source, has_preceding_rows: bool
) -> dict[str, Encoder]:
    """Align compatible `encoders` to their latest online state that precedes `source`.

    A state cannot be rolled back. A model that has observed `source` would otherwise fall back to its state
    at the end of training, and lack the intervening events that an incrementally trained model has.
    `has_preceding_rows` is true if those events were passed as `train`.
    """
    snapshots = {
        name: encoder.point_in_time_view.create_replay().states
        for name, encoder in encoders.items()
        if encoder.point_in_time_view
    }
    if not snapshots:
        return dict(encoders)
    parser = encoders[next(iter(snapshots))].feature_spec.timestamp_parser
    assert parser is not None
    timestamp_chunks = (parser.parse(chunk, parser.column) for chunk in source.chunks([parser.column]))
    start_time = min((np.nanmin(chunk, initial=np.inf) for chunk in timestamp_chunks), default=np.inf)

    keys = {name: _get_compatibility_key(encoders[name], states[0]) for name, states in snapshots.items()}
    earlier_states: dict[object, list[OnlineFeatureStore]] = defaultdict(list)
    for name, states in snapshots.items():
        earlier_states[keys[name]] += [state for state in states if state.latest_timestamp <= start_time]
    usable_states = {
        name: sorted(earlier_states[key], key=lambda state: state.latest_timestamp)
        for name, key in keys.items()
        if earlier_states[key]
    }
    state_times = {name: states[-1].latest_timestamp for name, states in usable_states.items()}
    for name, state_time in state_times.items():
        is_stale = state_time < max(state_times.values())
        if not has_preceding_rows and is_stale and snapshots[name][-1].latest_timestamp > start_time:
            raise DataError(
                f"Model {name} has already observed the evaluation rows, and its online state cannot be "
                "rolled back. To give all models the same online state, pass the rows since its training as "
                "`train`, or --data.train."
            )
    # The first rows look back by `delay`, so they need the oldest state too.
    return dict(encoders) | {
        name: encoders[name].replace_feature_view(point_in_time.with_fitted_state(states[0], states[-1]))
        for name, states in usable_states.items()
        if (point_in_time := encoders[name].point_in_time_view)
    }


def find_held_out_rows(
    encoders: Mapping[str, Encoder], encoded: Mapping[str, EncodedArrays], has_logged_baseline: bool
) -> np.ndarray:
    """Return a mask of the `encoded` rows in no training set, inferred from the states of `encoders`.

    A logged baseline scored each row before its label existed, so it has seen none of them.
    """
    training_states = {
        name: encoder.point_in_time_view.create_replay().states[0]
        for name, encoder in encoders.items()
        if encoder.point_in_time_view
    }
    target_encoders = {
        name: encoder.target_encoder
        for name, encoder in encoders.items()
        if encoder.target_encoder and encoder.target_encoder.statistic_keys
    }
    seen_masks = {
        name: encoded[name]["time"] <= state.latest_timestamp for name, state in training_states.items()
    } | {
        name: target_encoder.find_previously_counted(encoded[name]["key"], encoded[name]["key"][:0])
        for name, target_encoder in target_encoders.items()
    }
    is_held_out = np.ones(len(next(iter(encoded.values()))["label"]), bool)
    seen_by_all, overlap_masks = np.all([is_held_out, *seen_masks.values()], axis=0), {}
    for name, is_seen in seen_masks.items():
        seen_by_some = is_seen & ~seen_by_all
        if name in target_encoders:
            expected_rate = _estimate_duplicate_rate(
                encoded[name]["key"], len(target_encoders[name].fingerprints)
            )
            overlap_masks[name] = seen_by_some & (
                seen_by_some.mean() > min(expected_rate, MAX_OVERLAP_FRACTION)
            )
            if has_logged_baseline and is_seen.mean() > expected_rate:
                overlap_masks[name] = is_seen
        else:  # Rows that precede the end of every training set can still be held out from all of them.
            new_count = (
                training_states[name].copy().ingest_datasets([select_rows(encoded[name], seen_by_all)])
            )
            overlap_masks[name] = is_seen if new_count < seen_by_all.sum() / 2 else seen_by_some
        is_held_out &= ~overlap_masks[name]
    if is_held_out.all():
        return is_held_out
    name = max(overlap_masks, key=lambda model: overlap_masks[model].sum())
    summary = f"{name} was trained on {overlap_masks[name].mean():.0%} of these rows, or on later ones"
    if (~is_held_out).mean() > MAX_OVERLAP_FRACTION:
        raise DataError(
            f"{summary}, so its gain would measure memorization. Pass `test` rows that no model was trained "
            "on, such as the latest hours."
        )
    log_info(f"{summary}. The models are compared on the other {is_held_out.sum():,}.")
    return is_held_out


def _get_compatibility_key(encoder: Encoder, state: OnlineFeatureStore) -> object:
    """Return a key that is equal for encoders with interchangeable states, as after incremental training."""
    spec, settings = encoder.feature_spec, encoder.settings
    columns = spec.entity_columns, spec.input_columns, spec.event_id_columns
    return spec.salt, columns, settings.labels, settings.weight, state.config


def _estimate_duplicate_rate(row_hashes: np.ndarray, training_row_count: int) -> float:
    """Bound the rate of random collisions with training rows by the duplicate rate of `row_hashes`."""
    counts = np.unique_counts(row_hashes).counts
    duplicate_rate = (2 * counts[counts > 1].sum() + _DUPLICATE_PSEUDOCOUNT) / len(row_hashes)
    return duplicate_rate * max(training_row_count / len(row_hashes), 1)
