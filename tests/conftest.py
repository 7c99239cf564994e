import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")
if os.environ["JAX_PLATFORMS"] == "cpu":
    # The inputs are tiny, so compiling takes far longer than running.
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

import jax  # noqa: E402

from pallas_kernels.targets import OFFLINE_TPU_ENVIRONMENT  # noqa: E402

if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ.update(OFFLINE_TPU_ENVIRONMENT)
else:
    jax.config.update("jax_default_matmul_precision", "highest")
