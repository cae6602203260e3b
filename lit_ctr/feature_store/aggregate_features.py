"""The arithmetic that converts the state of the online feature store to model inputs."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import numpy.typing as npt

from lit_ctr.feature_store.aggregate_state import AggregateState, QueryStates
from lit_ctr.feature_store.aggregation_config import SECONDS_PER_DAY
from lit_ctr.feature_store.keyed_state import NEVER
from lit_ctr.feature_store.query_layout import QueryLayout

# Saved models depend on these constants, and on the factors that scale each input to order 1.
PRIOR_IMPRESSIONS = 10
"""The weight, in impressions, of the global rate in a key's smoothed rate."""
_NOVELTY_HALF_LIVES = np.float32([[1800], [3 * 3600], [SECONDS_PER_DAY]])
_MEAN_RELATIVE_COUNT = 3
_MIN_MEAN_COUNT = 0.02
_HALF_LIVES_PER_KEY_AGE = 8
_MAX_RATE = 1 - 1e-6

type PointInTimeFeatures = dict[str, np.ndarray]
"""`statistics`, float32 of shape (rows, sum of `AggregationConfig.column_counts`), and `history`, item hashes
of shape (rows, histories, history length). With `history_ages`, `history_age` has their ages in seconds."""


def compute_features(
    aggregates: Sequence[AggregateState],
    states: Sequence[QueryStates],
    layout: QueryLayout,
    timestamps: npt.NDArray[np.float64],
    hashes: np.ndarray,
) -> PointInTimeFeatures:
    """Compute the features of a block of rows.

    Args:
        aggregates: One for each distinct label delay, in ascending order.
        states: The states that the entries and the queries of `layout` read from each of `aggregates`.
        layout: Maps the rows to their queries and entries.
        timestamps: Of shape (queries,).
        hashes: Of shape (rows, entity columns).
    """
    config, query_count = aggregates[0].config, len(timestamps)
    layout, states = layout.drop_unseen_entries(states)
    watermarks: npt.NDArray[np.float64] = states[0].counters[:query_count, 1]
    staleness = np.maximum(np.fmin(timestamps - watermarks, config.max_staleness), 0)
    now = np.where(watermarks > NEVER, watermarks + staleness, 0)

    # The elapsed seconds have shape (entries,), and the sums (labels, half_lives, entries).
    elapsed, sums = _decay_counters(aggregates, states, now.take(layout.entry_queries))
    since_first, since_last, impressions, clicks = elapsed[0], elapsed[1], sums[0], sums[1]
    negatives = np.maximum(impressions - clicks, 0)
    global_rate = (clicks[:, -1:, :query_count] + 1) / (impressions[:, -1:, :query_count] + 2)
    global_rate = np.minimum(global_rate, _MAX_RATE).take(layout.entry_queries, axis=2)
    log_odds_ratio = 2 * np.log(
        (clicks / global_rate + PRIOR_IMPRESSIONS) / (negatives / (1 - global_rate) + PRIOR_IMPRESSIONS)
    )
    counts = impressions[aggregates[0].labels[0]]
    if states[0].traffic is not None:
        total_counts = states[0].counters[:query_count, 2 : 2 + len(counts)].T
        key_ages = since_first - staleness.astype(np.float32).take(layout.entry_queries)
        counts = counts * _compute_count_scales(
            states[0].traffic, total_counts, key_ages, layout, config.half_lives
        )

    # Each of these has shape (columns, entries).
    log_count = np.log1p(counts) / 2
    novelty = 2 * np.exp2(np.maximum(-since_first / _NOVELTY_HALF_LIVES, -30))
    recency = np.log1p(np.float32(config.max_staleness) / (since_last + 60))[None] / 4
    entry_features = np.concatenate(
        [log_count, log_odds_ratio.reshape(-1, len(since_last)), novelty, recency]
    )

    # Each of these has shape (columns, queries). The global aggregate omits its long half-lives: they only
    # measure how long events have been ingested, which does not generalize to later rows.
    global_features = [
        np.log1p(staleness[None] / 600) / 2,
        2 * staleness[None] / config.max_staleness,
        *([] if config.relative_counts else [log_count[:2, :query_count] / 2]),
        *log_odds_ratio[:, :-1, :query_count],
    ]
    features = _read_histories(aggregates, states, now)
    blocks = [
        np.concatenate(global_features, dtype=np.float32).T.take(layout.row_queries, axis=0),
        entry_features.T.take(layout.row_entries, axis=0).reshape(len(hashes), -1),
    ]
    for index, (_, item_column) in enumerate(config.histories):
        items = features["history"][:, index]
        membership = compute_membership(layout.expand_queries(items), hashes[:, item_column])
        log_length = np.log1p(np.count_nonzero(items, axis=1, keepdims=True))
        blocks += [membership[:, None], layout.expand_queries(log_length / 2)]
    features = {name: layout.expand_queries(values) for name, values in features.items()}
    return features | {"statistics": np.concatenate(blocks, axis=1, dtype=np.float32)}


def compute_membership(items: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return 2 for each of `candidates` that is in its row of `items`, (rows, length), and else 0."""
    return 2.0 * ((items == candidates[:, None]).any(axis=1) & (candidates != 0))


def _read_histories(
    aggregates: Sequence[AggregateState], states: Sequence[QueryStates], now: np.ndarray
) -> PointInTimeFeatures:
    """Return the `history` and `history_age` of each query."""
    config = aggregates[0].config
    histories = np.zeros((len(now), len(config.histories), config.history_length), np.uint64)
    features = {"history": histories}
    if config.history_ages:
        features["history_age"] = np.zeros(histories.shape, np.float32)
    for aggregate, state in zip(aggregates, states, strict=True):
        for index, (store, records) in enumerate(zip(aggregate.histories, state.histories, strict=True)):
            items = histories[:, index] = store.get_unexpired_items(records, now)
            if config.history_ages:
                features["history_age"][:, index] = (now[:, None] - records["time"]).clip(0) * (items != 0)
    return features


def _decay_counters(
    aggregates: Sequence[AggregateState], states: Sequence[QueryStates], now: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the elapsed seconds of `decay_states`, and the impressions and clicks of all labels."""
    elapsed, label_sums = [], []
    for aggregate, state in zip(aggregates, states, strict=True):
        seconds, sums = aggregate.counters.decay_states(state.counters, now - aggregate.lag)
        elapsed.append(seconds)
        # An amendment can leave a negative rounding error.
        label_sums.append(np.maximum(sums, 0, out=sums).reshape(2, -1, *sums.shape[1:]))
    if len(aggregates) == 1:
        return elapsed[0], label_sums[0]
    label_order = np.argsort([label for aggregate in aggregates for label in aggregate.labels])
    return elapsed[0], np.concatenate(label_sums, axis=1)[:, label_order]


def _compute_count_scales(
    traffic_states: np.ndarray,
    total_counts: np.ndarray,
    key_ages: np.ndarray,
    layout: QueryLayout,
    half_lives: tuple[float, ...],
) -> np.ndarray:
    """Return the factors that make counts relative to the mean count that a row reads, at the watermark.

    That mean is the weight of the pairs of events that share a key, divided by the weight of all events. It
    scales with traffic for an item, and stays constant for a user if the traffic comes from other users.

    Args:
        traffic_states: The rows of `AggregateState.traffic`.
        total_counts: The global aggregate's impressions, of shape (half_lives, queries).
        key_ages: The seconds from each key's first event to the watermark, of shape (entries,).
        layout: The query and the aggregate of each entry.
        half_lives: In seconds, in ascending order.

    Returns:
        Factors of shape (half_lives, entries). Those of the global entries are meaningless.
    """
    pair_weights = (
        traffic_states[:, 2:].astype(np.float32).reshape(len(traffic_states), -1, len(half_lives)).T
    )
    total_counts = np.maximum(total_counts.astype(np.float32), 1e-3)
    mean_counts = np.maximum(pair_weights, 0) / total_counts[:, None]  # (half_lives, keys, queries)
    indices = (layout.entry_aggregates - 1) * total_counts.shape[1] + layout.entry_queries
    scales: np.ndarray = _MEAN_RELATIVE_COUNT / (mean_counts + _MIN_MEAN_COUNT)
    scales = scales.reshape(len(half_lives), -1).take(indices, axis=1)

    # A key that is younger than a half-life has seen only the recent traffic, so the traffic during its
    # lifetime is interpolated between those of the shorter half-lives.
    log_half_lives, log_intervals = _compute_log_half_lives(half_lives)
    log_rates = np.log(total_counts) - log_half_lives
    log_timescales = np.log(np.maximum(key_ages / _HALF_LIVES_PER_KEY_AGE, 1))
    fractions = np.minimum(np.maximum((log_half_lives[1:] - log_timescales) / log_intervals, 0), 1)
    exponents = fractions * (log_rates[1:] - log_rates[:-1]).take(layout.entry_queries, axis=1)
    for index in range(1, len(exponents)):  # `cumsum` is slow along a short axis.
        exponents[index] += exponents[index - 1]
    scales[1:] *= np.exp(exponents)
    return scales


@lru_cache
def _compute_log_half_lives(half_lives: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the logarithms of `half_lives` and their differences, as float32 column vectors."""
    log_half_lives = np.log(np.array(half_lives, np.float32))[:, None]
    return log_half_lives, np.diff(log_half_lives, axis=0)
