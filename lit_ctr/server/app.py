"""The FastAPI application: routing, errors and the OpenAPI schema."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

import polars as pl
import prometheus_client as prometheus
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from lit_ctr.errors import LitCTRError
from lit_ctr.server import messages
from lit_ctr.server.authorization import JSON_MEDIA_TYPE, TOKEN_VARIABLE, authorize_request, is_authenticated
from lit_ctr.server.handlers import HandlerResult, RequestHandlers
from lit_ctr.server.limits import MAX_BODY_BYTES
from lit_ctr.server.monitoring import ServerMetrics
from lit_ctr.server.service import ScoringService
from lit_ctr.utils.logging import logger

MAX_REPORTED_ERRORS = 3
MAX_DETAIL_LENGTH = 2000
"""An error message may quote the request, so it is truncated to this many characters."""
GAUGE_REFRESH_SECONDS = 1
CLIENT_CLOSED_REQUEST = 499
"""The status under which nginx, and this server, count a client that disconnects before it is answered."""
ERROR_DESCRIPTIONS = {
    401: "The bearer token is missing or wrong.",
    403: "No token is configured, and the Host header is not a loopback name.",
    413: "The request exceeds a limit on its size. Split it.",
    415: f"The content type is not {JSON_MEDIA_TYPE}.",
    422: "The body or a value is invalid. No state has changed.",
    503: "The event store is unavailable, or the server is shutting down. Retry the request.",
}
BEARER_SCHEME = {"type": "http", "scheme": "bearer", "description": f"The server's {TOKEN_VARIABLE}."}
TABLE_KEY_PARAMETER = {
    "name": "key",
    "in": "path",
    "required": True,
    "description": "The table's join key.",
    "schema": {"type": "string"},
}


def create_app(service: ScoringService, token: str = "") -> FastAPI:
    """Create the ASGI application.

    Args:
        service: The model to serve.
        token: The bearer token that clients must send. If it is empty, only loopback hosts are accepted.

    Returns:
        An application that runs the background tasks of `service` during its lifespan.
    """
    metrics = ServerMetrics(service)
    handlers = RequestHandlers(service, metrics)
    # Updates block on disk writes and on each other, so they must not occupy the scoring threads.
    scoring_pool, update_pool = ThreadPoolExecutor(os.process_cpu_count()), ThreadPoolExecutor(1)
    explanation_pool = ThreadPoolExecutor(1)  # An explanation can take seconds, which would delay scoring.
    security: list[dict[str, list]] = [{"bearer": []}] if token else [{"bearer": []}, {}]

    async def publish_gauges() -> None:
        """Refresh this worker's gauges periodically, because another worker may answer the scrape."""
        while metrics.is_multiprocess:
            await asyncio.to_thread(metrics.refresh_gauges)
            await asyncio.sleep(GAUGE_REFRESH_SECONDS)

    @asynccontextmanager
    async def manage_lifespan(_: FastAPI) -> AsyncIterator[None]:
        with service.run_background_tasks(), scoring_pool, update_pool, explanation_pool:
            publisher = asyncio.create_task(publish_gauges())
            yield
            publisher.cancel()

    app = FastAPI(title="lit-ctr", version=version("lit-ctr"), lifespan=manage_lifespan, redoc_url=None)
    app.add_exception_handler(Exception, lambda _, error: _create_error_response(error))

    def add_post_route(
        path: str,
        pool: Executor,
        handler: Callable[..., HandlerResult],
        request_model: type[BaseModel],
        response_model: type[BaseModel],
    ) -> None:
        """Route `path` to `handler`. It parses the body in `pool`, so that the event loop is not blocked."""
        route_name = path.split("/")[1]

        async def handle_request(request: Request) -> Response:
            row_count, start_time = 0, time.perf_counter()
            try:
                authorize_request(request, token)
                job = partial(handler, await _read_body(request), **request.path_params)
                start_time = time.perf_counter()
                row_count, content = await asyncio.get_running_loop().run_in_executor(pool, job)
                response = Response(content, media_type=JSON_MEDIA_TYPE)
            except (Exception, asyncio.CancelledError, pl.exceptions.PanicException) as error:
                response = _create_error_response(error)
                if response.status_code == HTTPStatus.INTERNAL_SERVER_ERROR:
                    logger.exception("POST /%s failed.", route_name)
            metrics.record_request(
                route_name, response.status_code, row_count, time.perf_counter() - start_time
            )
            return response

        body_content = {JSON_MEDIA_TYPE: {"schema": request_model.model_json_schema()}}
        app.post(
            path,
            name=route_name,
            operation_id=route_name,
            description=handler.__doc__,
            responses={200: {"model": response_model}} | _describe_errors(*ERROR_DESCRIPTIONS),
            openapi_extra={
                "requestBody": {"required": True, "content": body_content},
                "parameters": [TABLE_KEY_PARAMETER] if "{key" in path else [],
                "security": security,
            },
        )(handle_request)

    rows_request = messages.RowsRequest
    add_post_route("/predict", scoring_pool, handlers.predict_rows, rows_request, messages.PredictResponse)
    add_post_route(
        "/rank", scoring_pool, handlers.rank_candidates, messages.RankRequest, messages.RankResponse
    )
    if service.recommender:
        add_post_route(
            "/recommend",
            scoring_pool,
            handlers.recommend_items,
            messages.RecommendRequest,
            messages.RankResponse,
        )
    add_post_route(
        "/explain", explanation_pool, handlers.explain_rows, messages.ExplainRequest, messages.ExplainResponse
    )
    add_post_route("/observe", update_pool, handlers.observe_rows, rows_request, messages.ObserveResponse)
    add_post_route(
        "/tables/{key:path}", update_pool, handlers.update_table, rows_request, messages.TableUpdateResponse
    )

    @app.get("/health", name="health", operation_id="health", responses=_describe_errors(403))
    async def get_health(request: Request) -> messages.HealthResponse:
        """Return the state of one worker. The status code is 200 as long as it can score."""
        authorize_request(request, token)
        store_error = service.store_error
        if store_error is not None and not is_authenticated(request, token):
            store_error = "error"  # The message may name a path, a host or a database user.
        return messages.HealthResponse(
            status="ok" if store_error is None else "degraded",
            current=service.is_current,
            model_version=service.model_version,
            retriever_version=service.retriever_version,
            event_store=store_error or "ok",
            replication_lag_seconds=service.replication_lag_seconds,
        )

    @app.get(
        "/metrics",
        name="metrics",
        operation_id="metrics",
        response_class=Response,
        responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}}
        | _describe_errors(401, 403),
        openapi_extra={"security": security},
    )
    def get_metrics(request: Request) -> Response:
        """Return the metrics of all workers, in the Prometheus text format."""
        authorize_request(request, token)
        return Response(metrics.generate_text(), media_type=prometheus.CONTENT_TYPE_PLAIN_0_0_4)

    generate_openapi = app.openapi

    def generate_openapi_with_bearer_scheme() -> dict[str, Any]:
        schema = generate_openapi()
        schema["components"]["securitySchemes"] = {"bearer": BEARER_SCHEME}
        return schema

    app.openapi = generate_openapi_with_bearer_scheme  # type: ignore[method-assign]
    return app


async def _read_body(request: Request) -> bytes:
    """Return the body, or raise `HTTPException` as soon as it is known to exceed `MAX_BODY_BYTES`."""
    chunks, size = [], 0
    if int(request.headers.get("content-length", 0)) <= MAX_BODY_BYTES:
        async for chunk in request.stream():
            chunks.append(chunk)
            if (size := size + len(chunk)) > MAX_BODY_BYTES:
                break
        else:
            return b"".join(chunks)
    detail = f"The body exceeds the limit of {MAX_BODY_BYTES:,} bytes. Split the request."
    raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE, detail)


def _create_error_response(error: BaseException) -> Response:
    """Return the JSON response for `error`. The message of an unexpected error is not disclosed."""
    status: int
    headers: Mapping[str, str] | None = None
    match error:
        case HTTPException():
            status, detail, headers = error.status_code, error.detail, error.headers
        case ValidationError():
            status, detail = HTTPStatus.UNPROCESSABLE_CONTENT, _format_validation_error(error)
        case LitCTRError() if isinstance(error, OSError):
            status, detail, headers = HTTPStatus.SERVICE_UNAVAILABLE, str(error), {"Retry-After": "1"}
        case LitCTRError():
            status, detail = HTTPStatus.UNPROCESSABLE_CONTENT, str(error)
        case asyncio.CancelledError():  # The graceful-shutdown timeout has expired.
            status, detail = HTTPStatus.SERVICE_UNAVAILABLE, "The server is shutting down. Retry the request."
        case ClientDisconnect():
            status, detail = CLIENT_CLOSED_REQUEST, "The client disconnected before it sent the entire body."
        case _:
            status, detail = HTTPStatus.INTERNAL_SERVER_ERROR, "Internal error. See the server's log."
    return JSONResponse({"detail": detail[:MAX_DETAIL_LENGTH]}, int(status), headers)


def _format_validation_error(error: ValidationError) -> str:
    descriptions = []
    for details in error.errors(include_input=False)[:MAX_REPORTED_ERRORS]:
        location = ".".join(map(str, details["loc"])) or "body"
        descriptions.append(f"{location}: {details['msg']}")
    return "; ".join(descriptions)


def _describe_errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI responses of `statuses`."""
    return {
        status: {"model": messages.ErrorResponse, "description": ERROR_DESCRIPTIONS[status]}
        for status in statuses
    }
