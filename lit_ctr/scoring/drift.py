"""Detect drift: significant increases in the rate of missing, out-of-vocabulary (OOV) or out-of-range values.

Each of those three conditions is a *flag*. A (column, flag) pair raises an alert if:

1. The fraction of flagged rows exceeds the threshold that its baseline rate determines.
2. The fraction of flagged *observations* also exceeds it. Rows are correlated: one new user with 500
   candidates produces 500 flagged rows, but only one independent observation.
3. The increase is statistically significant, by a likelihood ratio test on the observations.
"""

import math
import threading
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, groupby
from typing import NamedTuple

import numpy as np

from lit_ctr.columns import EncodedArrays
from lit_ctr.encoder import Encoder
from lit_ctr.schema import MISSING_INDEX
from lit_ctr.scoring.request import Request
from lit_ctr.utils.logging import emit_warning

# These strings are keys in saved encoders, and Prometheus label values.
MISSING, OOV, OUT_OF_RANGE = "empty", "unknown", "out of range"

MIN_RATE_INCREASES = {MISSING: 0.1, OOV: 0.1, OUT_OF_RANGE: 0.4}
"""The minimum increase over the baseline rate. It is larger for numbers, whose distributions often shift."""
DEFAULT_BASELINE_RATES = {MISSING: 0.9, OOV: 0.0}
"""For a column with no saved baseline. With 0.9, only a column that is entirely missing raises an alert."""
MAX_RATE = 0.999
"""Caps the alert threshold and the null hypothesis, so that a rate of 1 can still exceed them."""
MIN_NULL_RATE = 0.05
"""The minimum rate under the null hypothesis: a flag with a baseline of 0 can still occur occasionally."""
MIN_LOG_LIKELIHOOD_RATIO = 20.0
"""Bounds the false positive rate of one test by exp(-20), because a server runs millions of tests."""

MIN_CALL_ROWS = 20
"""A call with at least this many rows is also tested individually."""
MAX_WINDOW_CALLS, MAX_WINDOW_ROWS = 512, 2**15
"""A window is tested and cleared when it reaches either limit."""
MAX_WINDOW_BYTES = 2**25
"""A window also ends at this size of raw values, which bounds the memory that large requests retain."""
EARLY_TEST_CALLS = 32
"""A window is also tested after this many calls, to detect an outage quickly."""
MAX_REQUEST_ROWS = 1024
"""Up to this many consecutive rows with the same value are assumed to belong to one request."""
MAX_LOW_CARDINALITY = 20
"""The largest vocabulary size of a low-cardinality column, such as a device type."""

WARNING_TEMPLATES = {
    OOV: "Out-of-vocabulary values: {}. They share one embedding per column. "
    "Check that these columns have the same format as in training, or train on newer data.",
    MISSING: "Missing values: {}. Check that the input has these columns, named as in training.",
    OUT_OF_RANGE: "Values at or beyond the bounds of the training range: {}. Check these columns' units.",
}

type FlagRates = dict[tuple[str, str], float]
"""Maps (column, flag) to the fraction of rows that have the flag."""


class DriftWarning(UserWarning):
    """The scored rows differ from the training data: a feature may be absent, misspelled or rescaled."""


class UnknownValuesWarning(DriftWarning):
    """A column's out-of-vocabulary rate exceeds its alert threshold.

    The column's id format may have changed, or the model may be stale.
    """


class DriftReport(NamedTuple):
    """The result of a drift test.

    Attributes:
        rates: The rate of every (column, flag).
        alerts: The subset of `rates` that is significantly above its baseline.
    """

    rates: FlagRates
    alerts: FlagRates


@dataclass
class ScoringCall:
    """The input of one scoring call.

    Attributes:
        encoded: The encoded rows. Once `flags` is set, only `codes` is read.
        request: The same rows, as raw values.
        flags: The result of `ValueFlagDetector.compute_flags`, if the call was tested individually.
    """

    encoded: EncodedArrays
    request: Request
    flags: np.ndarray | None = None

    def __len__(self) -> int:
        return self.request.row_count

    @cached_property
    def request_count(self) -> int:
        """The estimated number of requests: one per row, unless all rows share a categorical value."""
        if len(self) == 1:
            return 1
        indices = self.encoded["codes"]
        has_shared_value = ((indices == indices[0]).all(0) & (indices[0] > MISSING_INDEX)).any()
        return math.ceil(len(self) / MAX_REQUEST_ROWS) if has_shared_value else len(self)


class DriftWindow:
    """A thread-safe tumbling window that pools a predictor's calls for `detect_drift`.

    A call of more than `MAX_WINDOW_ROWS // 4` rows is tested separately, and is not buffered.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: list[ScoringCall] = []
        self._row_count = self._byte_count = 0
        self._latest_report = DriftReport({}, {})
        self._confirmed: frozenset[tuple[str, str]] = frozenset()
        """The pairs with an alert in a call of this window. Later calls only compare their rates."""

    def discard_calls(self) -> None:
        """Release the buffered calls, which starts a new window. The latest report has no raw value."""
        with self._lock:
            self._calls, self._row_count, self._byte_count = [], 0, 0

    def add_call(self, encoder: Encoder, call: ScoringCall) -> FlagRates:
        """Add `call` to the window, and return the alerts of any tests that this triggers."""
        call_report = DriftReport({}, {})
        is_window = len(call) > MAX_WINDOW_ROWS // 4  # A call of this size is a window by itself.
        if len(call) >= MIN_CALL_ROWS:
            call.flags = encoder.flag_detector.compute_flags(call.encoded)
            call_report = detect_drift(encoder, [call], () if is_window else self._confirmed)
        if is_window:
            self._latest_report = call_report
            return call_report.alerts

        if call.flags is not None:  # The window would otherwise retain the dense values, which can be wide.
            call.encoded = {"codes": call.encoded["codes"].copy()}
        with self._lock:
            self._calls.append(call)
            if call_report.alerts:
                self._confirmed = self._confirmed.union(call_report.alerts)
            self._row_count += len(call)
            self._byte_count += call.request.byte_count
            is_full = (
                self._row_count >= MAX_WINDOW_ROWS
                or len(self._calls) == MAX_WINDOW_CALLS
                or self._byte_count >= MAX_WINDOW_BYTES
            )
            if not is_full and len(self._calls) != EARLY_TEST_CALLS:
                return call_report.alerts
            calls, self._confirmed = self._calls.copy(), frozenset()
            if is_full:
                self._calls, self._row_count, self._byte_count = [], 0, 0
        self._latest_report = window_report = detect_drift(encoder, calls)
        return window_report.alerts | call_report.alerts

    def get_report(self, encoder: Encoder) -> DriftReport:
        """Return the latest `DriftReport`. If no window has been tested yet, test the buffered calls."""
        calls = self._calls.copy()
        if calls and not self._latest_report.rates:
            return detect_drift(encoder, calls)
        return self._latest_report


def detect_drift(
    encoder: Encoder, calls: Sequence[ScoringCall], confirmed: Container[tuple[str, str]] = ()
) -> DriftReport:
    """Test all rows of `calls` against the baseline rates of `encoder`.

    A (column, flag) pair in `confirmed` skips the significance test, which it has recently passed.
    """
    flags = _concatenate_flags(encoder, calls)
    rates = np.bitwise_count(np.packbits(flags, axis=1)).sum(axis=1) / flags.shape[1]
    report = DriftReport(dict(zip(encoder.flag_detector.keys, rates.tolist(), strict=True)), {})
    context = calls[0].request.shared_values if len(calls) == 1 else {}
    for index, ((column, flag), rate) in enumerate(report.rates.items()):
        if rate <= MIN_RATE_INCREASES[flag]:
            continue
        baseline_rate = _get_baseline_rate(encoder, column, flag)
        if baseline_rate is None:
            continue
        threshold = _compute_alert_threshold(baseline_rate, flag)
        if rate <= threshold:
            continue
        # The context of one request is one observation, unless its value is missing for the first time.
        if column in context and (flag != MISSING or baseline_rate > 0):
            continue

        if (column, flag) in confirmed:
            report.alerts[column, flag] = rate
            continue

        is_flagged = flags[index]
        if flag == MISSING:
            flagged_count, unflagged_count = _count_missing_observations(calls, is_flagged, baseline_rate)
        else:
            flagged_count, unflagged_count = _count_value_observations(encoder, calls, is_flagged, column)
        if flagged_count <= threshold * (flagged_count + unflagged_count):
            continue
        log_likelihood_ratio = _compute_log_likelihood_ratio(flagged_count, unflagged_count, baseline_rate)
        if log_likelihood_ratio > MIN_LOG_LIKELIHOOD_RATIO:
            report.alerts[column, flag] = rate
    return report


def _concatenate_flags(encoder: Encoder, calls: Sequence[ScoringCall]) -> np.ndarray:
    """Return the flags of `calls`, of shape (keys, rows). Consecutive small calls are evaluated together."""
    blocks: list = []
    for has_flags, group in groupby(calls, lambda call: call.flags is not None):
        if has_flags:
            blocks += [call.flags for call in group]
        else:
            rows = [call.encoded for call in group]
            encoded = {name: np.concatenate([row[name] for row in rows]) for name in ("codes", "values")}
            blocks.append(encoder.flag_detector.compute_flags(encoded))
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)


def _count_value_observations(
    encoder: Encoder, calls: Sequence[ScoringCall], is_flagged: np.ndarray, column: str
) -> tuple[int, int]:
    """Count the flagged and unflagged observations of `column`, for the flags `OOV` and `OUT_OF_RANGE`.

    An observation is a request. Requests with the same flagged value count once, so that one new id raises
    no alert. In a column with a cardinality of at most `MAX_LOW_CARDINALITY`, each request counts, because a
    single renamed value is drift in such a column.
    """
    # A feature table's column is absent from the input, where the table's join key identifies its value.
    tables = encoder.preprocessor.feature_tables.tables.values()
    input_columns = [column, *(table.key_columns[-1] for table in tables if column in table.columns)]
    row_count = len(is_flagged)
    values = np.fromiter(
        chain.from_iterable(call.request.get_raw_values(input_columns) for call in calls), object, row_count
    )

    # A run is a sequence of rows of one call, with the same value and the same flag.
    is_bound = np.empty(row_count + 1, bool)
    is_bound[1:-1] = (values[1:] != values[:-1]) | (is_flagged[1:] != is_flagged[:-1])
    is_bound[[*accumulate(map(len, calls), initial=0)]] = True
    (bounds,) = is_bound.nonzero()
    run_starts = bounds[:-1]
    request_counts = (bounds[1:] - run_starts + MAX_REQUEST_ROWS - 1) // MAX_REQUEST_ROWS
    is_run_flagged = is_flagged[run_starts]

    if any(field.name == column and field.size <= MAX_LOW_CARDINALITY for field in encoder.schema.fields):
        flagged_count = int(request_counts[is_run_flagged].sum())
    else:
        flagged_count = len(set(map(str, values[run_starts[is_run_flagged]])))
    return flagged_count, int(request_counts[~is_run_flagged].sum())


def _count_missing_observations(
    calls: Sequence[ScoringCall], is_missing: np.ndarray, baseline_rate: float
) -> tuple[int, int]:
    """Count the observations of a column in which the value is missing, and those in which it is present."""
    row_count, missing_count = len(is_missing), int(np.count_nonzero(is_missing))
    if baseline_rate == 0:  # The value is never missing in training, so each row is an observation.
        return missing_count, row_count - missing_count
    if missing_count == row_count:  # One request, such as an anonymous user's, can account for many rows.
        return sum(call.request_count for call in calls), 0
    # Otherwise the effective sample size is the number of runs of missing or present values.
    run_count = int(np.count_nonzero(np.diff(is_missing))) + 1
    runs_per_row = run_count / row_count
    return round(runs_per_row * missing_count), round(runs_per_row * (row_count - missing_count))


def _get_saved_rates(encoder: Encoder, flag: str) -> Mapping[str, float]:
    """Return each column's saved rate of `flag`: the validation rate for `OOV`, or else the training rate."""
    return encoder.validation_oov_rates if flag == OOV else encoder.training_flag_rates.get(flag, {})


def _get_baseline_rate(encoder: Encoder, column: str, flag: str) -> float | None:
    """Return the expected rate of `flag` in `column`, or None if the pair is not tested."""
    if flag == OUT_OF_RANGE and column in encoder.training_flag_rates.get(OOV, ()):
        return None  # The column is also encoded as an id, and new sequential ids exceed the training range.
    return _get_saved_rates(encoder, flag).get(column, DEFAULT_BASELINE_RATES.get(flag))


def _compute_alert_threshold(baseline_rate: float, flag: str) -> float:
    """Return the lower of `2 * baseline_rate` and `(1 + baseline_rate) / 2`, after clamping.

    The minimum is `baseline_rate + MIN_RATE_INCREASES[flag]`. The maximum, which takes precedence, is the
    greater of `baseline_rate` and `MAX_RATE`.
    """
    increase = min(baseline_rate, (1 - baseline_rate) / 2)
    increase = max(increase, MIN_RATE_INCREASES[flag])
    return min(baseline_rate + increase, max(baseline_rate, MAX_RATE))


def _compute_log_likelihood_ratio(flagged_count: int, unflagged_count: int, baseline_rate: float) -> float:
    """Return the binomial log-likelihood ratio of the observed rate against `baseline_rate`."""
    null_rate = min(max(baseline_rate, MIN_NULL_RATE), MAX_RATE)
    total_count = flagged_count + unflagged_count
    counts = ((flagged_count, total_count * null_rate), (unflagged_count, total_count * (1 - null_rate)))
    return sum(observed * math.log(observed / expected) for observed, expected in counts if observed)


def emit_drift_warning(alerts: FlagRates, encoder: Encoder) -> None:
    """Emit one warning that lists each column in `alerts`, with its rate and its baseline in `encoder`."""
    descriptions_by_flag: dict[str, list[str]] = {}
    for (column, flag), rate in alerts.items():
        description = f"{column!r} in {rate:.0%} of rows"
        if (baseline_rate := _get_saved_rates(encoder, flag).get(column)) is not None:
            description += f" ({baseline_rate:.0%} in {'validation' if flag == OOV else 'training'})"
        descriptions_by_flag.setdefault(flag, []).append(description)
    if descriptions_by_flag:
        message = " ".join(
            WARNING_TEMPLATES[flag].format("; ".join(descriptions))
            for flag, descriptions in descriptions_by_flag.items()
        )
        emit_warning(message, UnknownValuesWarning if OOV in descriptions_by_flag else DriftWarning, 3)


def compute_training_flag_rates(encoder: Encoder, encoded: EncodedArrays) -> dict[str, dict[str, float]]:
    """Return the fraction of the `encoded` training rows that have each flag, by flag and then by column."""
    rates: dict[str, dict[str, float]] = {}
    for (column, flag), is_flagged in encoder.compute_flags(encoded).items():
        rates.setdefault(flag, {})[column] = float(is_flagged.mean())
    return rates


class OOVCounter:
    """Counts the rows with an out-of-vocabulary value in each column, over the chunks of a dataset.

    Args:
        encoder: The encoder that produced the rows. It provides the baseline rates.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._oov_counts = Counter[str]()
        self.row_count = 0

    def add_rows(self, encoded: EncodedArrays) -> None:
        """Add the `encoded` rows to the counts."""
        for (column, flag), is_flagged in self._encoder.compute_flags(encoded).items():
            if flag == OOV:
                self._oov_counts[column] += int(is_flagged.sum())
        self.row_count += len(encoded["codes"])

    @property
    def rates(self) -> dict[str, float]:
        """The out-of-vocabulary rate of each column."""
        return {column: count / max(self.row_count, 1) for column, count in self._oov_counts.items()}

    def warn_on_drift(self) -> None:
        """Warn of columns whose rate exceeds the alert threshold, and the baseline by 3 standard errors."""
        alerts: FlagRates = {}
        for column, rate in self.rates.items():
            baseline_rate = self._encoder.validation_oov_rates.get(column, 0.0)
            standard_error = math.sqrt(baseline_rate * (1 - baseline_rate) / max(self.row_count, 1))
            if rate > max(_compute_alert_threshold(baseline_rate, OOV), baseline_rate + 3 * standard_error):
                alerts[column, OOV] = rate
        emit_drift_warning(alerts, self._encoder)
