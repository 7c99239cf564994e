"""Measures one back end against another, outputs and gradients alike."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.precision import relative_error

TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 2e-2}


def random_like(tree: Any, seed: int = 0) -> Any:
    """Standard normal arrays with the shapes and types in `tree`."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: jnp.asarray(rng.standard_normal(x.shape), x.dtype), tree)


def sample_segments(length: int) -> jax.Array:
    """Two rows of segment ids: one document, and two followed by padding."""
    time = np.arange(length)
    return jnp.array([np.ones(length, int), (1 + (time > 0.3 * length)) * (time < 0.95 * length)])


def worst_error(candidate: Callable[..., Any], trusted: Callable[..., Any], *args: Any) -> float:
    """The largest relative error of any output or gradient; NaN if any is NaN."""
    cotangents = random_like(jax.eval_shape(trusted, *args), seed=1)

    def run(function: Callable[..., Any]) -> list[jax.Array]:
        def with_gradients(args: tuple, cotangents: Any) -> Any:
            out, pullback = jax.vjp(function, *args)
            return out, pullback(cotangents)

        return jax.tree.leaves(jax.jit(with_gradients)(args, cotangents))

    return float(np.max(list(map(relative_error, run(candidate), run(trusted)))))


def describe_failure(error: float, dtype: str) -> str | None:
    """None if `error` is within the type's tolerance."""
    return None if error < TOLERANCE[dtype] else f"relative error {error:.1e}"
