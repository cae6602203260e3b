"""The server's Prometheus metrics. With several workers, every worker reports the totals of all of them."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import prometheus_client as prometheus
from prometheus_client.multiprocess import MultiProcessCollector

from lit_ctr.feature_store.keyed_state import NEVER
from lit_ctr.feature_store.observe_result import ObserveResult
from lit_ctr.server.live_calibration import CalibrationSample
from lit_ctr.server.service import ScoringService

METRICS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
"""If it is set when `prometheus_client` is imported, metrics are stored in files in that directory."""
LATENCY_BUCKETS_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
PROBABILITY_BUCKETS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9, 1)
SCORE_BUCKETS = (*PROBABILITY_BUCKETS, 3, 10, 30, 100, 1000)
"""The buckets above 1 are for continuous labels."""


class _GaugeSpec(NamedTuple):
    name: str
    description: str
    aggregation: Literal["livemin", "livemax", "livesum"]
    """How the values of the running workers are combined."""
    label_names: tuple[str, ...] = ()


_MODEL_CURRENT = _GaugeSpec("lit_ctr_model_current", "1 if the directory's model is served.", "livemin")
_MODEL_WORKERS = _GaugeSpec(
    "lit_ctr_model_workers", "The number of workers that serve a model.", "livesum", ("model_version",)
)
_STORE_UP = _GaugeSpec("lit_ctr_event_store_up", "1 if the event store has no error.", "livemin")
_REPLICATION_LAG = _GaugeSpec(
    "lit_ctr_replication_lag_seconds", "The time since all stored events were last applied.", "livemax"
)
_STATE_AGE = _GaugeSpec("lit_ctr_state_age_seconds", "The age of the online state's watermark.", "livemax")
_CATALOG_ITEMS = _GaugeSpec("lit_ctr_catalog_items", "The number of items of the retriever.", "livemin")
_DRIFT_RATE = _GaugeSpec(
    "lit_ctr_drift_share",
    "The fraction of flagged rows in the latest window.",
    "livemax",
    ("column", "cells"),
)
_DRIFT_ALERT = _GaugeSpec(
    "lit_ctr_drift_alarm",
    "1 if that fraction significantly exceeds its baseline.",
    "livemax",
    ("column", "cells"),
)


class _ScoreHistogram(prometheus.Histogram):
    _BUCKET_BOUNDS = np.array(SCORE_BUCKETS, np.float32)

    def observe_all(self, scores: np.ndarray) -> None:
        """Observe each of `scores`, of shape (rows,), with one update per bucket instead of one per row."""
        self._sum.inc(float(scores.sum(dtype=np.float64)))
        counts = np.bincount(self._BUCKET_BOUNDS.searchsorted(scores)).tolist()
        for bucket, count in zip(self._buckets, counts, strict=False):
            if count:
                bucket.inc(count)


class ServerMetrics:
    """Counters that requests update, and gauges that are read from `service`. It is thread-safe.

    Column names appear only in label values, which the Prometheus client escapes.
    """

    def __init__(self, service: ScoringService) -> None:
        self._service, self._lock = service, threading.Lock()
        self._gauges: dict[_GaugeSpec, prometheus.Gauge] = {}
        self._gauge_keys: set[tuple[_GaugeSpec, tuple[str, ...]]] = set()
        self.is_multiprocess = METRICS_DIRECTORY_VARIABLE in os.environ
        self._registry = self._exported_registry = prometheus.CollectorRegistry()
        self._process_collector = prometheus.ProcessCollector(registry=None)
        if self.is_multiprocess:
            self._exported_registry = prometheus.CollectorRegistry()
            MultiProcessCollector(self._exported_registry)
        else:
            self._registry.register(self._process_collector)

        def create_counter(name: str, description: str, label_name: str) -> prometheus.Counter:
            return prometheus.Counter(name, description, [label_name], registry=self._registry)

        self._rows = create_counter("lit_ctr_rows", "The number of rows in successful requests.", "route")
        self._observed_rows = create_counter(
            "lit_ctr_observed_rows", "The number of observed rows, by their effect on the state.", "result"
        )
        self._predicted_sum = create_counter(
            "lit_ctr_calibration_predicted", "The sum of the predictions for sampled new events.", "label"
        )
        self._observed_sum = create_counter(
            "lit_ctr_calibration_observed", "The sum of the labels of the same events.", "label"
        )
        self._latency = prometheus.Histogram(
            "lit_ctr_request_seconds",
            "Request latency in seconds.",
            ["route", "status"],
            registry=self._registry,
            buckets=LATENCY_BUCKETS_SECONDS,
        )
        self._scores = _ScoreHistogram(
            "lit_ctr_score",
            "The predictions in responses.",
            ["route", "output"],
            registry=self._registry,
            buckets=SCORE_BUCKETS,
        )
        self.record_observed_rows(ObserveResult(np.empty(0)))  # `rate` needs a sample before the first event.

    def record_request(self, route: str, status: int, row_count: int, seconds: float) -> None:
        self._rows.labels(route).inc(row_count)
        self._latency.labels(route, status).observe(seconds)

    def record_scores(self, route: str, output: str, scores: np.ndarray) -> None:
        self._scores.labels(route, output).observe_all(scores)

    def record_observed_rows(self, result: ObserveResult) -> None:
        counts = result.rows, result.duplicates, result.amended, result.skipped
        for name, count in zip(("new", "duplicate", "amended", "skipped"), counts, strict=True):
            self._observed_rows.labels(name).inc(count)

    def record_calibration(self, sample: CalibrationSample, is_new: np.ndarray) -> None:
        for label, predicted_sum, observed_sum in sample.compute_sums(is_new):
            self._predicted_sum.labels(label).inc(predicted_sum)
            self._observed_sum.labels(label).inc(observed_sum)

    def generate_text(self) -> bytes:
        """Return all metrics in the Prometheus text format."""
        self.refresh_gauges()
        return prometheus.generate_latest(self._exported_registry)

    def refresh_gauges(self) -> None:
        """Set this worker's gauges. An obsolete series, such as a replaced model's, becomes 0."""
        with self._lock:
            values = {(spec, tuple(label_values)): value for spec, label_values, value in self._read_gauges()}
            self._gauge_keys.update(values)
            for spec, label_values in self._gauge_keys:
                if (gauge := self._gauges.get(spec)) is None:
                    gauge = self._gauges[spec] = prometheus.Gauge(
                        spec.name,
                        spec.description,
                        spec.label_names,
                        registry=self._registry,
                        multiprocess_mode=spec.aggregation,
                    )
                (gauge.labels(*label_values) if label_values else gauge).set(
                    values.get((spec, label_values), 0)
                )

    def _read_gauges(self) -> Iterator[tuple[_GaugeSpec, Sequence[str], Any]]:
        service, predictor = self._service, self._service.ranker
        yield _MODEL_CURRENT, (), service.is_current
        yield _MODEL_WORKERS, (service.model_version,), 1
        yield _STORE_UP, (), service.store_error is None
        yield _REPLICATION_LAG, (), service.replication_lag_seconds
        for family in self._process_collector.collect() if self.is_multiprocess else ():
            if family.name == "process_resident_memory_bytes":
                yield _GaugeSpec(family.name, family.documentation, "livesum"), (), family.samples[0].value
        if recommender := service.recommender:
            yield _CATALOG_ITEMS, (), len(recommender.encoder.require_retrieval_view().catalog)
        if predictor is None:
            return
        point_in_time = predictor.encoder.point_in_time_view
        if point_in_time and (latest_timestamp := point_in_time.state.latest_timestamp) > NEVER:
            yield _STATE_AGE, (), time.time() - latest_timestamp
        drift_report = predictor.get_drift_report()
        for label_values, rate in drift_report.rates.items():
            yield _DRIFT_RATE, label_values, rate
            yield _DRIFT_ALERT, label_values, label_values in drift_report.alerts
