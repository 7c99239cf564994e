"""Runs an interpreted Pallas kernel on the CPU as a pure function, like the compiled one.

The TPU and GPU interpreters work by side effects on one global chip. `jax.checkpoint` and meshes
of several devices refuse side effects, and the TPU's cannot run the grid that `jax.vmap` makes.
So the kernel runs as a program of its own, inside a callback, one call at a time.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxlib import xla_client

from pallas_kernels.core import varying

# One core, because the interpreter compiles afresh on every call with more. The tests also use two.
TPU_INTERPRETER = pltpu.InterpretParams(detect_races=True, uninitialized_memory="nan")

_SIMULATED_CHIP = threading.Lock()


def tpu_call(kernel: Callable[..., None], *, interpret: bool, **options: Any) -> Callable[..., Any]:
    """`pl.pallas_call` for a TPU, or for its interpreter."""
    call = pl.pallas_call(kernel, interpret=TPU_INTERPRETER if interpret else False, **options)

    def run(*args: Any) -> Any:
        with varying.unchecked():
            return call(*args)

    return without_effects(run) if interpret else run


def without_effects(call: Callable[..., Any]) -> Callable[..., Any]:
    """Hides the side effects of `call`, which takes and returns trees of arrays."""
    program = jax.jit(call)

    def run(*args: Any) -> Any:
        with _SIMULATED_CHIP:
            args = jax.device_put(jax.tree.map(np.asarray, args), _private_cpu())
            return jax.tree.map(np.asarray, program(*args))

    def pure(*args: Any) -> Any:
        return jax.pure_callback(run, program.eval_shape(*args), *args, vmap_method="sequential")

    return pure


@functools.cache
def _private_cpu() -> Any:
    """A device with threads of its own.

    XLA runs callbacks on a pool with one thread per core. Independent callbacks can occupy all of
    it, and a program that one of them started on the same pool would then wait for ever.
    """
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()[0]
