"""Run measurements in a subprocess, with the Python interpreter of either lit_ctr or its peers."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.synthetic import SyntheticDataset
from benchmarks.tasks import BenchmarkTask
from benchmarks.timing import START_TIME_VARIABLE

ROOT_DIRECTORY = Path(__file__).parent.parent


class WorkerResult(NamedTuple):
    return_values: dict[str, Any]
    peak_bytes: int
    """The peak anonymous memory of the process, which excludes mapped files. It is 0 except on Linux."""


def run_calls(python: Path, function_path: str, calls: dict[str, dict[str, Any]]) -> WorkerResult:
    """Call `function_path` once per entry of `calls`, in one subprocess.

    Args:
        python: The interpreter to run.
        function_path: The function's import path, relative to this package.
        calls: The keyword arguments of each call, by call name.

    Returns:
        The return values by call name, and the subprocess's peak memory.
    """
    print(f"  {function_path} {', '.join(calls)}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as directory:
        job_path, log_path = Path(directory, "job.json"), Path(directory, "log.txt")
        job_path.write_text(json.dumps(calls, default=_serialize_argument))
        command = [python, "-m", __name__, function_path, job_path]
        environment = os.environ | {START_TIME_VARIABLE: str(time.time())}
        with (
            log_path.open("w") as log_file,
            subprocess.Popen(
                command, cwd=ROOT_DIRECTORY, env=environment, stdout=log_file, stderr=log_file
            ) as process,
        ):
            peak_bytes = 0
            while process.poll() is None:
                peak_bytes = max(peak_bytes, read_anonymous_memory_bytes(process.pid))
                time.sleep(0.02)
        if process.returncode:
            log_tail = log_path.read_text()[-4000:]
            raise SystemExit(
                f"{function_path} failed with exit code {process.returncode}. The end of its log "
                f"is:\n{log_tail}"
            )
        return WorkerResult(json.loads(job_path.read_text()), peak_bytes)


def run_call(python: Path, function_path: str, **arguments: Any) -> Any:
    """Call `function_path` with `arguments` in a subprocess, and return its result."""
    return run_calls(python, function_path, {"": arguments}).return_values[""]


def read_anonymous_memory_bytes(pid: int) -> int:
    """Return the resident memory of process `pid`, excluding mapped files. Return 0 except on Linux."""
    if sys.platform != "linux":
        return 0
    status_lines = Path(f"/proc/{pid}/status").read_text("utf-8").splitlines()
    return sum(1024 * int(line.split()[1]) for line in status_lines if line.startswith("RssAnon:"))


def _serialize_argument(value: SyntheticDataset | BenchmarkTask | Path) -> Any:
    return asdict(value) if isinstance(value, SyntheticDataset | BenchmarkTask) else str(value)


def _deserialize_argument(fields: dict[str, Any]) -> Any:
    if "vocabulary_sizes" in fields:
        return SyntheticDataset(**fields)
    return BenchmarkTask(**fields) if "directory" in fields else fields


def _execute_job(function_path: str, job_path: Path) -> None:
    """Run the calls in the file `job_path`, and overwrite it with their return values."""
    module_name, function_name = function_path.rsplit(".", 1)
    function = getattr(importlib.import_module(f"benchmarks.{module_name}"), function_name)
    calls = json.loads(job_path.read_text(), object_hook=_deserialize_argument)
    job_path.write_text(json.dumps({name: function(**arguments) for name, arguments in calls.items()}))


if __name__ == "__main__":
    _execute_job(sys.argv[1], Path(sys.argv[2]))
