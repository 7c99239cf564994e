"""Runs a TPU kernel on the CPU, with every check that the interpreter has."""

import threading
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.pallas import tpu as pltpu

# One core, because the interpreter compiles afresh on every call with more. The tests also use two.
INTERPRETER = pltpu.InterpretParams(detect_races=True, uninitialized_memory="nan")

_SIMULATED_CHIP = threading.Lock()


def without_effects(call: Callable[..., Any]) -> Callable[..., Any]:
    """Makes an interpreted kernel a pure function, as the compiled one is.

    The interpreter works by side effects, which `jax.checkpoint` refuses, and it cannot run the
    grid that `jax.vmap` makes. So it runs as a program of its own, inside a callback.
    """
    jitted = jax.jit(call)

    def run(*args: Any) -> Any:
        with _SIMULATED_CHIP:
            return jax.block_until_ready(jitted(*args))

    def pure(*args: Any) -> Any:
        return jax.pure_callback(run, jitted.eval_shape(*args), *args, vmap_method="sequential")

    return pure
