"""Serve a model directory over HTTP. See docs/serving.md."""

import os
import socket
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from lit_ctr.errors import SettingsError
from lit_ctr.utils.logging import log_info

try:
    import uvicorn
    from fastapi import FastAPI

    from lit_ctr.server.app import create_app
    from lit_ctr.server.authorization import TOKEN_VARIABLE, is_loopback
    from lit_ctr.server.served_model import ModelLoader
    from lit_ctr.server.service import ScoringService
    from lit_ctr.server.workers import create_worker_app, run_single_process, run_workers
except ImportError as error:
    raise SettingsError(
        f"Cannot import the server: {error}. Install lit-ctr with its [serve] extra."
    ) from error

KEEP_ALIVE_TIMEOUT_SECONDS = 120
"""Longer than the idle timeout of proxies, so that the server never closes a connection as they reuse it."""
WORKER_TIMEOUT_SECONDS = 30
"""A worker that does not answer the supervisor for this long is replaced. It includes the import time."""


def serve(
    model_directory: str | Path,
    host: str = "127.0.0.1",
    port: int = 8000,
    threads: int | None = None,
    load_model: ModelLoader | None = None,
    writable: bool = True,
    workers: int = 1,
    event_store: str | None = None,
    retention: str | float | None = None,
    keep_columns: Sequence[str] | None = None,
    shutdown_timeout: int = 5,
    retriever: str | Path | None = None,
    retriever_writable: bool = True,
) -> None:
    """Serve HTTP requests until the process receives SIGINT, SIGTERM or SIGHUP.

    Args:
        model_directory: The local directory of an ONNX export or a saved model.
        host: The address to listen on. A non-loopback address requires a token in `LIT_CTR_TOKEN`.
        port: The port to listen on. 0 selects a free one.
        threads: The number of threads per request, for an export. By default, the cores per worker.
        load_model: Loads a saved model, which requires torch. With several workers, it must be picklable.
        writable: Whether `/observe` and `/tables` may modify `model_directory`.
        workers: The number of processes. Each loads the model, and follows the event store.
        event_store: The event store's URL. By default, the directory's store, or a SQLite file in it.
        retention: The age at which stored events expire, such as "7d". By default it is unchanged.
        keep_columns: Columns to store although the model does not read them, for a later model that does.
            By default they are unchanged.
        shutdown_timeout: The seconds for which a shutdown waits for requests in progress.
        retriever: The local directory of a retriever, which adds `POST /recommend`.
        retriever_writable: Whether checkpoints may be written to `retriever`.

    Raises:
        SettingsError: If an option is invalid, `host` requires a token, or the port cannot be bound.
    """
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token and not is_loopback(host):
        raise SettingsError(
            f"host={host!r} is not a loopback address, so requests require a bearer token. Set the "
            f"environment variable {TOKEN_VARIABLE} to a long random string."
        )
    if workers < 1:
        raise SettingsError(f"`workers` must be at least 1, not {workers!r}.")
    if shutdown_timeout < 0:
        raise SettingsError(f"`shutdown_timeout` must be at least 0 seconds, not {shutdown_timeout!r}.")
    if threads is None and workers > 1:
        threads = max((os.process_cpu_count() or 1) // workers, 1)
    create_service = partial(
        ScoringService,
        model_directory,
        threads,
        load_model,
        writable,
        event_store=event_store,
        retention=retention,
        keep_columns=keep_columns,
        retriever=retriever,
        retriever_writable=retriever_writable,
    )
    app_factory = partial(_create_service_app, create_service, token)
    config = uvicorn.Config(
        app_factory() if workers == 1 else partial(create_worker_app, app_factory),
        factory=workers > 1,
        workers=workers,
        lifespan="on",
        log_level="warning",
        access_log=False,
        timeout_keep_alive=KEEP_ALIVE_TIMEOUT_SECONDS,
        timeout_graceful_shutdown=shutdown_timeout,
        timeout_worker_healthcheck=WORKER_TIMEOUT_SECONDS,
    )
    with _create_listener(host, port) as listener:
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        run_server = run_single_process if workers == 1 else run_workers
        run_server(config, listener, lambda: log_info(f"Serving {model_directory} at {url}"))


def _create_service_app(create_service: Callable[[], ScoringService], token: str) -> FastAPI:
    return create_app(create_service(), token)


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise SettingsError(
            f"Cannot listen on host={host!r}, port={port}: {error}. Choose another host or port."
        ) from error
    # Nagle's algorithm would delay each response body by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
