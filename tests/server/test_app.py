"""Tests of the application in this process: health, metrics, errors and the OpenAPI schema."""

from contextlib import contextmanager

import numpy as np
import pytest
import schemathesis
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from schemathesis.specs.openapi import checks

from lit_ctr import Scorer, hub
from lit_ctr.errors import EventStoreError
from lit_ctr.server.app import create_app
from lit_ctr.server.service import ScoringService
from tests.scoring.sample_data import build_encoder_files, make_day_frame, to_json_rows, write_linear_export

pytestmark = [
    pytest.mark.requires_onnxruntime,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::lit_ctr.scoring.DriftWarning"),
    pytest.mark.filterwarnings("ignore::lit_ctr.feature_store.event_registry.SkippedRowsWarning"),
]

HEADERS = {"Authorization": "Bearer secret"}
EVENTS = to_json_rows(make_day_frame(1).head(300))
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=3), values, max_size=2),
    max_leaves=4,
)


@contextmanager
def open_client(directory):
    encoder_files = build_encoder_files(event_id=("request_id", "item_id", "price"))
    service = ScoringService(write_linear_export(directory, encoder_files, seed=0), threads=1)
    with TestClient(create_app(service, "secret"), headers=HEADERS, raise_server_exceptions=False) as client:
        yield client


@pytest.fixture
def client():
    with open_client("onnx") as client:
        yield client


@pytest.fixture(scope="module")
def shared_client(tmp_path_factory):
    with open_client(tmp_path_factory.mktemp("fuzzed")) as client:
        yield client


def read_metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_health_and_metrics_report_the_model_version_and_a_store_error(client, monkeypatch):
    model_version = hub.read_manifest("onnx", None).model_version
    health = client.get("/health").json()
    assert 0 <= health.pop("replication_lag_seconds") < 60
    assert health == {"status": "ok", "current": True, "model_version": model_version, "event_store": "ok"}
    metrics = read_metrics(client)
    assert metrics["lit_ctr_model_workers", model_version] == metrics["lit_ctr_event_store_up",] == 1

    def fail_update(*_):
        raise EventStoreError("The disk is full.")

    monkeypatch.setattr(ScoringService, "store_error", "The disk is full.")
    monkeypatch.setattr(ScoringService, "observe", fail_update)
    response = client.post("/observe", json={"rows": EVENTS})
    assert (response.status_code, response.json()) == (503, {"detail": "The disk is full."})
    assert (
        client.get("/health").json().items()
        >= {"status": "degraded", "event_store": "The disk is full."}.items()
    )
    anonymous_health = client.get("/health", headers={"Authorization": ""}).json()
    assert anonymous_health.items() >= {"status": "degraded", "event_store": "error"}.items()
    assert read_metrics(client)["lit_ctr_event_store_up",] == 0


def test_score_histogram_matches_the_responses(client):
    scores = np.float32(client.post("/predict", json={"rows": EVENTS}).json()["probability_click"])
    client.post("/rank", json={"candidates": EVENTS, "top_k": 7})
    metrics = read_metrics(client)
    for bound in (0.3, 0.5, 0.7):
        assert (
            metrics["lit_ctr_score_bucket", str(bound), "probability_click", "predict"]
            == (scores <= bound).sum()
        )
    assert metrics["lit_ctr_score_sum", "probability_click", "predict"] == pytest.approx(scores.sum())
    assert metrics["lit_ctr_score_count", "probability_like", "rank"] == 7


def test_explain_matches_the_scorer_and_is_limited_authorized_and_counted(client):
    response = client.post("/explain", json={"rows": EVENTS[:3], "label": "like"})
    expected = Scorer("onnx").predict_contributions(EVENTS[:3], "like").to_dicts()
    assert response.json() == {"contributions": [pytest.approx(row, abs=1e-5) for row in expected]}
    assert client.post("/explain", json={"rows": []}).json() == {"contributions": []}
    assert client.post("/explain", json={"rows": EVENTS[:1], "label": "buy"}).status_code == 422
    assert client.post("/explain", json={"rows": EVENTS[:1] * 1001}).status_code == 413
    assert client.post("/explain", json={"rows": []}, headers={"Authorization": "none"}).status_code == 401
    assert read_metrics(client)["lit_ctr_rows_total", "explain"] == 3


def test_calibration_counts_new_events_with_their_predictions_from_before_the_update(client):
    events = [event | {"like": None} for event in EVENTS[:100]] + EVENTS[100:]
    expected = Scorer("onnx").predict(events)
    for _ in range(2):
        client.post("/observe", json={"rows": events})
    metrics = read_metrics(client)
    assert metrics["lit_ctr_calibration_predicted_total", "click"] == pytest.approx(expected[:, 0].sum())
    assert metrics["lit_ctr_calibration_predicted_total", "like"] == pytest.approx(expected[100:, 1].sum())
    assert metrics["lit_ctr_calibration_observed_total", "click"] == sum(event["click"] for event in events)


def test_observed_rows_are_counted_by_their_effect(client):
    client.post("/observe", json={"rows": [event | {"click": 0} for event in EVENTS[:2]]})
    rows = [EVENTS[0] | {"click": 0}, EVENTS[1] | {"click": 1}, *EVENTS[10:13], EVENTS[20] | {"time": None}]
    expected = {"rows": 3, "duplicates": 1, "amended": 1, "skipped": 1}
    assert client.post("/observe", json={"rows": rows}).json() == expected
    metrics = read_metrics(client)
    results = ("new", "duplicate", "amended", "skipped")
    assert [metrics["lit_ctr_observed_rows_total", result] for result in results] == [5, 1, 1, 1]


def test_every_error_is_json(shared_client, monkeypatch, caplog):
    monkeypatch.setattr(Scorer, "predict", lambda *_: 1 / 0)
    monkeypatch.setattr(Scorer, "get_drift_report", lambda *_: 1 / 0)
    responses = {
        401: shared_client.post("/rank", json={}, headers={"Authorization": "none"}),
        404: shared_client.get("/absent"),
        405: shared_client.get("/rank"),
        413: shared_client.post("/rank", json={"candidates": [{"item_id": "a" * 2**23}]}),
        415: shared_client.post("/rank", content="{}"),
        422: shared_client.post("/rank", json={"candidates": [], "k" * 10_000: 1}),
        500: shared_client.post("/predict", json={"rows": EVENTS}),
    }
    for status, response in [*responses.items(), (500, shared_client.get("/metrics"))]:
        assert (response.status_code, list(response.json())) == (status, ["detail"])
        assert len(response.content) < 2100
    assert "ZeroDivisionError" in caplog.text


@pytest.fixture(scope="module")
def openapi_schema(shared_client):
    return schemathesis.openapi.from_dict(shared_client.get("/openapi.json").json())


def check_response(client, case, **request):
    """Send `case`, with any overrides in `request`, and check the response against the schema."""
    request = case.as_transport_kwargs(base_url=str(client.base_url), headers=HEADERS) | request
    response = client.request(
        request["method"], request["url"], json=request.get("json"), headers=request["headers"]
    )
    response.read()
    conformance_checks = [
        checks.status_code_conformance,
        checks.content_type_conformance,
        checks.response_schema_conformance,
    ]
    case.validate_response(response, checks=conformance_checks)
    return response.status_code


@pytest.mark.parametrize(
    "operation_id", ["predict", "rank", "explain", "observe", "tables", "health", "metrics"]
)
def test_generated_requests_get_documented_responses(shared_client, openapi_schema, operation_id):
    operation = openapi_schema.find_operation_by_id(operation_id)

    @settings(max_examples=15)
    @given(operation.as_strategy())
    def send_case(case):
        if case.path_parameters:
            case.path_parameters["key"] = "user_id"
        assert check_response(shared_client, case) in (200, 422)

    send_case()


@pytest.mark.parametrize("operation_id", ["predict", "rank", "explain", "observe", "tables"])
def test_any_value_in_a_model_column_gets_a_documented_response(shared_client, openapi_schema, operation_id):
    operation, statuses = openapi_schema.find_operation_by_id(operation_id), set()
    row = {"user_id": "u1", "activity": 1.5, "region": "west"} if operation_id == "tables" else EVENTS[0]

    @settings(max_examples=25)
    @given(
        st.lists(st.dictionaries(st.sampled_from(list(row)), JSON_VALUES, max_size=2), min_size=1, max_size=2)
    )
    def send_rows(changes):
        body = {"candidates" if operation_id == "rank" else "rows": [row | change for change in changes]}
        case = operation.Case(body=body, path_parameters={"key": "user_id"}, media_type="application/json")
        statuses.add(check_response(shared_client, case))

    send_rows()
    assert statuses == {200, 422}


def test_schema_requires_the_bearer_token_except_for_health(shared_client):
    schema = shared_client.get("/openapi.json").json()
    assert schema["components"]["securitySchemes"]["bearer"]["scheme"] == "bearer"
    for path, operations in schema["paths"].items():
        (operation,) = operations.values()
        assert operation.get("security") == (None if path == "/health" else [{"bearer": []}])
