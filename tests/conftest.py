import atexit
import os
import shutil
import tempfile

os.environ.setdefault("JAX_PLATFORMS", "cpu")
if os.environ["JAX_PLATFORMS"] == "cpu":
    # The inputs are tiny, so compiling takes far longer than running.
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

# Commands keep their caches here, and not in the developer's own.
os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="based-jax-tests-")
atexit.register(shutil.rmtree, os.environ["XDG_CACHE_HOME"], ignore_errors=True)

from pallas_kernels.targets import OFFLINE_TPU_ENVIRONMENT  # noqa: E402

if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ.update(OFFLINE_TPU_ENVIRONMENT)
