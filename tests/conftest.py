"""Gives every test a temporary working directory and fixed seeds, and blocks network access.

Libraries read environment variables on import, so they are set here, before any test module is collected.
Each pytest-xdist worker imports this file, and so has a separate fake Hub and separate caches.
"""

import gc
import importlib.util
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from tests.loopback_hub import LoopbackHub

assert "huggingface_hub.constants" not in sys.modules, (
    "huggingface_hub was imported before HF_ENDPOINT was set"
)

HUB = LoopbackHub().start()
SESSION_DIRECTORY = Path(tempfile.mkdtemp(prefix="lit_ctr-tests-"))
REAL_DATA_DIRECTORY = Path(os.environ["LIT_CTR_DATA"]).resolve() if os.environ.get("LIT_CTR_DATA") else None

for name in list(os.environ):
    if name.upper().endswith("_PROXY") or name.startswith(("HF_", "HUGGING", "LIT_CTR_ZOO", "MLFLOW_")):
        del os.environ[name]
os.environ.update(
    HUB.environment,
    HF_HOME=str(SESSION_DIRECTORY / "huggingface"),
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    LIT_CTR_CACHE=str(SESSION_DIRECTORY / "cache"),  # For fixtures that outlive a test.
    MLFLOW_DISABLE_TELEMETRY="true",
    OMP_NUM_THREADS="1",
    # A request for any other host is proxied to the fake Hub, which rejects it.
    http_proxy=HUB.url,
    https_proxy=HUB.url,
    no_proxy="127.0.0.1,localhost",
)

# Most tests require bitwise equal results, and GPU reductions are nondeterministic.
if not os.environ.get("LIT_CTR_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

settings.register_profile(
    "deterministic",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("deterministic")


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=0, help="the random seed; vary it to detect flaky tests")


def _seed_generators(config):
    """Seed the global generators, so that a result does not depend on the tests that ran before it."""
    seed = config.getoption("seed")
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):  # Torch-free tests skip its slow import.
        torch.manual_seed(seed)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(request):
    _seed_generators(request.config)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    _seed_generators(item.config)


def pytest_collection_modifyitems(items):
    """Skip `requires_onnxruntime` tests if onnxruntime is not installed, on Python 3.15 or later."""
    if sys.version_info >= (3, 15) and importlib.util.find_spec("onnxruntime") is None:
        skip = pytest.mark.skip(reason="requires onnxruntime, which has no build for this Python version")
        for item in items:
            if item.get_closest_marker("requires_onnxruntime"):
                item.add_marker(skip)


def pytest_collection_finish():
    """Make full garbage collections rare and cheap. With torch imported, each takes over half a second."""
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], 100)


def pytest_unconfigure():
    gc.unfreeze()
    shutil.rmtree(SESSION_DIRECTORY, ignore_errors=True)


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LIT_CTR_CACHE", str(tmp_path_factory.mktemp("cache")))
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # Set by `seed_everything` in an earlier test.
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session", autouse=True)
def _disable_default_ensemble():
    """Train one member by default, because almost every test dataset is small enough for an ensemble."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if "torch" in sys.modules:  # Torch-free tests skip its slow import.
            monkeypatch.setattr("lit_ctr.nn.default_sizes.SMALL_DATASET_ENSEMBLE_SIZE", 1)
        yield


@pytest.fixture
def hub():
    """Provide the fake Hub, with no repositories and an empty download cache."""
    HUB.reset()
    shutil.rmtree(SESSION_DIRECTORY / "huggingface", ignore_errors=True)
    return HUB


@pytest.fixture
def memory_filesystem(monkeypatch):
    """Provide an empty fsspec filesystem for `memory://` URLs."""
    from fsspec.implementations.memory import MemoryFileSystem

    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    return MemoryFileSystem()


@pytest.fixture(scope="session")
def real_data():
    """Return the directory `LIT_CTR_DATA`, which contains the original files of public datasets."""
    if REAL_DATA_DIRECTORY is None:
        pytest.skip("set LIT_CTR_DATA to run on real data")
    return REAL_DATA_DIRECTORY
