"""Runs a Mosaic GPU kernel on the CPU, watching for races."""

import threading
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

_SIMULATED_CHIP = threading.Lock()


def interpreted(make_kernel: Callable[..., Callable[..., Any]], *args: Any) -> Any:
    """Calls `make_kernel(interpret=…)` on `args` as a pure function, like the compiled kernel.

    The interpreter works by side effects on one global chip, which `jax.checkpoint` and meshes of
    several devices refuse. So it runs as a program of its own, inside a callback.
    """
    kernel = jax.jit(make_kernel(interpret=plgpu.InterpretGPUParams(detect_races=True)))

    def run(*args: Any) -> Any:
        with _SIMULATED_CHIP:
            return jax.block_until_ready(kernel(*args))

    return jax.pure_callback(run, jax.eval_shape(kernel, *args), *args, vmap_method="sequential")
