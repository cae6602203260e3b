"""The event-time clock of the online feature store, which a small fraction of the rows cannot move.

The watermark is the timestamp of the latest counted event. Staleness, decay and expiry are measured from it.
It follows contiguous timestamps immediately. It crosses a gap once more than `OUTLIER_FRACTION` of the recent
rows lie beyond it, or once all traffic has continued there.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from lit_ctr.feature_store.aggregation_config import SECONDS_PER_DAY, AggregationConfig
from lit_ctr.feature_store.keyed_state import NEVER

OUTLIER_FRACTION = 0.015
"""The fraction of rows whose timestamps may be arbitrarily wrong."""
MIN_RUN_CALLS = 3
MIN_RUN_ROWS = 100
MIN_RUN_WALL_SECONDS = 300
MIN_RUN_EVENT_SECONDS = 3600
_RECENT_ROWS = 250
_MIN_TAIL_ROWS = 25
_MIN_TOLERANCE_SECONDS = 300
_MAX_UTC_OFFSET = 15 * 3600
_UTC_OFFSET_STEP = 900
_TABLE_OFFSET_STEP = 1800
_MAX_STREAM_CALL_SECONDS = 3600
_MAX_STREAM_LAG_SECONDS = 2 * 3600


@dataclass
class Watermark:
    """The state of the clock. The field names are keys in saved files."""

    timestamp: float = NEVER
    row_count: float = 0.0
    """The number of ingested events, decayed with the longest half-life."""
    recent_timestamps: list[float] = field(default_factory=list)
    """The timestamps of the last `_RECENT_ROWS` arrivals, against which a small call is compared."""
    run_call_count: int = 0
    """The number of consecutive calls most of whose rows stayed ahead of `timestamp`."""
    run_row_count: int = 0
    run_started_at: float = 0.0
    utc_offset: float = 0.0
    """The seconds by which the log's clock is ahead of UTC, as the last live call indicated."""
    table_utc_offset: float = 0.0
    """A conservative estimate of the same offset, for the ages and versions of feature tables."""

    def find_implausible(self, timestamps: np.ndarray, received_at: float) -> np.ndarray:
        """Return a mask of the `timestamps` over a day after `received_at`, unless the whole log is."""
        tomorrow = received_at + SECONDS_PER_DAY
        is_future: np.ndarray = timestamps > tomorrow
        log_is_in_future = self.timestamp > tomorrow or (
            self.timestamp == NEVER and 2 * is_future.sum() > len(timestamps)
        )
        return is_future & (not log_is_in_future)

    def compute_fence(self, timestamps: np.ndarray, config: AggregationConfig) -> float:
        """Return the timestamp above which the new `timestamps` are outliers among the recent arrivals.

        This is a Tukey fence on the upper tail, so its width adapts to the current density of events.
        """
        values = np.concatenate([self.recent_timestamps, timestamps])
        tail_count = max(int(OUTLIER_FRACTION * len(values)), _MIN_TAIL_ROWS)
        if len(values) <= 2 * tail_count:
            return np.inf
        reference_count = min(4 * tail_count, len(values) // 2)
        ranks = [-reference_count - tail_count - 1, -tail_count - 1]
        lower, upper = np.partition(values, ranks)[ranks]
        tail_duration = (upper - lower) * tail_count / reference_count
        tolerance = max(_MIN_TOLERANCE_SECONDS, 1.5 * config.time_resolution)
        return float(upper + 4 * tail_duration + tolerance)

    def find_next_timestamp(
        self, timestamps: np.ndarray, is_outlier: np.ndarray, supported: float, config: AggregationConfig
    ) -> float:
        """Return the latest of `timestamps` that is not an outlier and is reachable without a jump.

        Args:
            timestamps: Those of the events that are ahead of the watermark, of shape (events,).
            is_outlier: Whether each was above the fence when it arrived, of shape (events,).
            supported: A timestamp that is known to have been reached, or `NEVER`.
            config: Provides `max_gap`.
        """
        start = max(self.timestamp, supported)
        path = np.sort(np.append(timestamps[timestamps > start], start))
        is_jump = path[1:] - path[:-1] > config.max_gap
        jumps = np.flatnonzero(is_jump)
        end = path[jumps[0] if len(jumps) else -1]
        return float(timestamps.max(initial=start, where=~is_outlier & (timestamps <= end)))

    def extend_run(self, ahead_count: int, row_count: int, received_at: float) -> None:
        """Record a call of `row_count` new rows, of which `ahead_count` are ahead of the watermark."""
        if 2 * ahead_count <= row_count:
            self.run_call_count = self.run_row_count = 0
            return
        if not self.run_call_count:
            self.run_started_at = received_at
        self.run_call_count += 1
        self.run_row_count += ahead_count

    def find_run_timestamp(self, timestamps: np.ndarray, received_at: float) -> float:
        """Return the timestamp at which traffic has resumed after a pause, or `NEVER`.

        Args:
            timestamps: Those of the events that are ahead of the watermark, in arrival order.
            received_at: The Unix time of the current call.
        """
        if self.run_call_count < MIN_RUN_CALLS or min(self.run_row_count, len(timestamps)) < MIN_RUN_ROWS:
            return NEVER
        first, last = np.quantile(timestamps[-self.run_row_count :], [0.1, 0.9], method="lower").tolist()
        has_lasted = received_at - self.run_started_at >= MIN_RUN_WALL_SECONDS
        return last if has_lasted or last - first >= MIN_RUN_EVENT_SECONDS else NEVER

    def advance(self, timestamp: float, arrivals: np.ndarray, config: AggregationConfig) -> None:
        """Move the watermark to `timestamp`, and record the timestamps of the new events in `arrivals`."""
        half_life = config.half_lives[-1]
        self.row_count *= 2 ** ((self.timestamp - timestamp) / half_life)
        self.row_count += float(np.exp2(((arrivals - timestamp) / half_life).clip(-60, 0)).sum())
        self.timestamp = timestamp
        if len(arrivals) > _RECENT_ROWS:  # Otherwise the outliers of a large call would fill the window.
            arrivals = np.sort(arrivals[arrivals <= timestamp])[-_RECENT_ROWS:]
        self.recent_timestamps = [*self.recent_timestamps, *arrivals.tolist()][-_RECENT_ROWS:]

    def estimate_utc_offset(self, received_at: float, config: AggregationConfig) -> None:
        """Set `utc_offset` from a call that advanced the watermark. A backfill resets it to 0."""
        offset = round((self.timestamp + config.delay - received_at) / _UTC_OFFSET_STEP) * _UTC_OFFSET_STEP
        self.utc_offset = offset if abs(offset) <= _MAX_UTC_OFFSET else 0

    def estimate_table_utc_offset(
        self, arrivals: np.ndarray, received_at: float, config: AggregationConfig
    ) -> None:
        """Set `table_utc_offset` from the new timestamps `arrivals` of a call that advanced the watermark.

        A late feed looks like a time zone behind UTC, and mistaking it for one would hide the newest table
        rows. So only a streamed call, which is later than `config.delay` explains, gives a negative offset.
        """
        lead = self.timestamp - received_at - _MIN_TOLERANCE_SECONDS
        if abs(lead) > _MAX_UTC_OFFSET or not len(arrivals):
            return
        if lead <= 0 and self.timestamp - np.median(arrivals) > _MAX_STREAM_CALL_SECONDS:
            return
        max_lag = config.delay + config.time_resolution
        is_utc = -max_lag - _MAX_STREAM_LAG_SECONDS <= lead <= 0
        self.table_utc_offset = 0 if is_utc else math.ceil(lead / _TABLE_OFFSET_STEP) * _TABLE_OFFSET_STEP


def find_supported_timestamp(timestamps: np.ndarray, row_count: float) -> float:
    """Return the latest of `timestamps` after excluding `OUTLIER_FRACTION` of `row_count`, or `NEVER`."""
    rank = int(OUTLIER_FRACTION * row_count) + 1
    return float(np.partition(timestamps, -rank)[-rank]) if len(timestamps) >= rank else NEVER


def estimate_gap_limits(timestamps: np.ndarray) -> tuple[float, float]:
    """Return `AggregationConfig.max_gap` and `time_resolution` for the training `timestamps`."""
    timestamps = np.sort(timestamps[~np.isnan(timestamps)])
    outlier_count = int(OUTLIER_FRACTION * len(timestamps))
    gaps = np.diff(timestamps[outlier_count : len(timestamps) - outlier_count])
    if not len(gaps := gaps[gaps > 0]):
        return AggregationConfig.max_gap, 0.0
    median, large_gap = np.quantile(gaps, [0.5, 0.999], method="lower").tolist()
    return max(min(max(4 * large_gap, 1800), AggregationConfig.max_gap), 1.5 * median), median
