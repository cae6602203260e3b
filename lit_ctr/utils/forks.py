"""Deadlock prevention: polars' thread pools are not fork-safe, so a child process would block on them."""

import os
from contextlib import suppress
from pathlib import Path

from lit_ctr.errors import SettingsError

_TASK_DIRECTORY = Path("/proc/self/task")
_POOL_THREAD_PREFIXES = ("polars-0", "async-executor", "tokio")
"""The name prefixes of polars' pool threads. The pools start lazily, and polars has no API to query them."""
_has_called_polars = False
_pools_started = False
_forked_after_pools_started = False


def check_fork_safety() -> None:
    """Check that this process can use polars. Call it before each polars call.

    Raises:
        SettingsError: If this process was forked after polars had started its thread pools.
    """
    global _has_called_polars
    if _forked_after_pools_started:
        raise SettingsError(
            "This process was forked after its parent had started polars' thread pools, so polars would "
            "deadlock. Use multiprocessing's 'spawn' start method, or gunicorn without --preload. "
            "Alternatively, never read a table, load a model or call a Scorer before the fork; constructing "
            "a Scorer is safe. The 'forkserver' start method, the default on Linux, runs the main module's "
            "top-level code before it forks: move calls such as `pl.read_csv` under `if __name__ == "
            "'__main__':`."
        )
    _has_called_polars = True


def _detect_thread_pools() -> None:
    global _pools_started
    thread_names = []
    for path in _TASK_DIRECTORY.glob("*/comm"):
        with suppress(OSError):  # The thread has exited since the directory was listed.
            thread_names.append(path.read_text(encoding="latin-1"))
    if thread_names:
        _pools_started |= any(name.startswith(_POOL_THREAD_PREFIXES) for name in thread_names)
    else:  # Without /proc, only this package's own calls are known.
        _pools_started |= _has_called_polars


def _record_fork() -> None:
    global _forked_after_pools_started
    _forked_after_pools_started = _pools_started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_detect_thread_pools, after_in_child=_record_fork)
