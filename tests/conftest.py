import atexit
import gc
import os
import shutil
import sys
import tempfile

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")
if os.environ["JAX_PLATFORMS"] == "cpu":
    # The inputs are tiny, so compiling takes far longer than running.
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

# Tracing makes many small objects, and collecting them at the usual rate takes a tenth of the time.
gc.set_threshold(100_000)

# Commands keep their caches here, and not in the developer's own.
os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="based-jax-tests-")
atexit.register(shutil.rmtree, os.environ["XDG_CACHE_HOME"], ignore_errors=True)

from pallas_kernels.tools.targets import OFFLINE_TPU_ENVIRONMENT  # noqa: E402

if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ.update(OFFLINE_TPU_ENVIRONMENT)


@pytest.fixture(scope="session")
def emulator():
    from benchmarks.emulated_bucket import emulated_bucket

    with emulated_bucket() as proxy:
        yield proxy


@pytest.fixture
def bucket(emulator):
    """For tests marked `bucket`. It is emptied after each."""
    yield emulator
    emulator.delay, emulator.failure = 0, lambda method, target: None
    emulator.requests.clear()
    emulator.empty()


@pytest.fixture(autouse=True)
def no_pauses_between_retries(monkeypatch):
    if checkpoints := sys.modules.get("based_jax.checkpoints.restoring"):
        monkeypatch.setattr(checkpoints, "PAUSES_SECONDS", (0, 0))
