"""Measures one back end against another, so that no large value can hide a wrong small one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 2e-2}
# More than the longest block of any kernel, a TPU's 1,024 tokens, and a multiple of none.
LENGTH = 1100
STRETCH = 16
# A stretch that should be zero, or nearly, is judged against this share of its head's size.
SMALLEST_SCALE = 1e-2

Errors = dict[str, float]


def random_like(tree: Any, seed: int = 0) -> Any:
    """Standard normal arrays with the shapes and types in `tree`."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: jnp.asarray(rng.standard_normal(x.shape).astype(x.dtype)), tree)


def sample_segments(length: int) -> np.ndarray:
    """Three rows of segment ids, to follow a state whose id is 1.

    The first continues. The second starts a document within a chunk, and ends in padding. The
    third starts one at its first token, and one at the edge of a chunk.
    """
    time = np.arange(length)
    padded = (1 + (time > 0.3 * length)) * (time < 0.95 * length)
    return np.array([np.ones(length), padded, 2 + (time >= 128)], np.int32)


STEP_SEGMENTS = np.array([[1], [0], [2]], np.int32)
"""One token for each of those rows: it continues, is padding, or starts a document."""


def compare_calls(
    attend: Callable[..., Any],
    calls: Mapping[str, tuple[Any, dict[str, Any]]],
    trusted: str,
    **candidate: Any,
) -> Errors:
    """`compare` for each named call, given as its inputs and its options for `attend`.

    `candidate` holds the options that choose the back end under test.
    """
    errors: Errors = {}
    for call, (inputs, options) in calls.items():
        found = compare(
            functools.partial(attend, **options, **candidate),
            functools.partial(attend, **options, implementation=trusted),
            inputs,
            gradients=call != "decoding",  # Every back end leaves those to XLA.
        )
        errors |= {f"{part}, in {call}": error for part, error in found.items()}
    return errors


def compare(
    candidate: Callable[[Any], Any],
    trusted: Callable[[Any], Any],
    inputs: Any,
    *,
    gradients: bool = True,
) -> Errors:
    """The `local_error` of each result, and of each input's gradient through each result.

    Results are judged with and without differentiation, which may run different kernels.
    `trusted` gets the same numbers in float32.
    """
    inferred = jax.jit(candidate)(inputs)
    if gradients:
        cotangents = random_like(inferred, seed=1)
        got = _results_and_gradients(candidate, inputs, cotangents)
        want = _results_and_gradients(trusted, *_widened((inputs, cotangents)))
    else:
        got, want = {}, _named(jax.jit(trusted)(_widened(inputs)))
    errors = {name: local_error(x, want[name]) for name, x in got.items()}
    return errors | {
        f"{name} without gradients": local_error(x, want[name])
        for name, x in _named(inferred).items()
    }


def local_error(got: jax.Array, want: jax.Array) -> float:
    """The worst relative error, by norm, of any stretch of any row and head; NaN if either is.

    Both are [batch, time, heads, ...].
    """

    def energy(x: np.ndarray) -> np.ndarray:
        squares = np.square(x).reshape(*x.shape[:3], -1).sum(axis=3)
        return np.add.reduceat(squares, range(0, x.shape[1], STRETCH), axis=1)

    found, wanted = (np.atleast_3d(np.asarray(x).astype(np.float64)) for x in (got, want))
    size = energy(wanted)
    floor = SMALLEST_SCALE**2 * size.mean(axis=(0, 1)) + 1e-30
    return float(np.sqrt(energy(found - wanted) / np.maximum(size, floor)).max())


def worst(errors: Mapping[str, float]) -> tuple[str, float]:
    """The name and size of the largest error, where NaN is larger than any number."""
    return max(errors.items(), key=lambda item: (np.isnan(item[1]), item[1]))


def describe_failure(errors: Mapping[str, float], dtype: str) -> str | None:
    """None if every error is within the type's tolerance."""
    name, error = worst(errors)
    return None if error < TOLERANCE[dtype] else f"relative error {error:.1e} in {name}"


def _results_and_gradients(function: Callable[[Any], Any], inputs: Any, cotangents: Any) -> dict:
    results, pullback = jax.jit(lambda inputs: jax.vjp(function, inputs))(inputs)
    pull = jax.jit(lambda pullback, cotangents: pullback(cotangents)[0])
    found = _named(results)
    cotangents = jax.tree.map(np.asarray, cotangents)
    for name, chosen in zip(list(found), jax.tree.leaves(cotangents), strict=True):
        alone = jax.tree.map(
            lambda x, kept=chosen: x if x is kept else np.zeros_like(x), cotangents
        )
        found |= _named(pull(pullback, alone), "the gradient of {} through " + name)
    return found


def _widened(tree: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x, np.float32), tree)


def _named(tree: Any, template: str = "{}") -> dict[str, jax.Array]:
    return {
        template.format(jax.tree_util.keystr(path, simple=True, separator=".")): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
