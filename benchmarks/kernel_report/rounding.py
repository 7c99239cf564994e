"""What bfloat16 costs Taylor attention, with and without `precise`, against float64."""

import argparse
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags

import based_jax
from based_jax.mixers import taylor
from based_jax.programs.running import run_program
from pallas_kernels import taylor_attention
from pallas_kernels.errors import UserError

SIZES = 1, 2, 4


def define_flags(values: flags.FlagValues) -> None:
    text = "A model whose q, k and v to use. Without one, keys are made to share a mean."
    flags.DEFINE_string("checkpoint", None, text, values)
    flags.DEFINE_integer("length", 256, "The number of tokens.", 2, flag_values=values)
    names = ["tpu", "hopper", "xla"]
    flags.DEFINE_multi_enum("backend", names, names, "What to run, interpreted on a CPU.", values)


def run(values: flags.FlagValues) -> dict[str, Any]:
    if values.checkpoint:
        layers = trained(values.checkpoint, values.length)
    else:
        layers = [constructed(values.length)]
    return {
        "rows": [
            {"layer": layer} | row
            for layer, qkv in enumerate(layers)
            for row in measure([x.astype(jnp.bfloat16) for x in qkv], values.backend)
        ]
    }


def constructed(length: int) -> list[np.ndarray]:
    """A head for each of `SIZES`, whose keys share a mean at right angles to its queries."""
    rng = np.random.default_rng(0)
    mean, size = rng.standard_normal(16), np.array(SIZES)[:, None]
    q, noise, v = rng.standard_normal((3, 1, length, len(SIZES), 16))
    q -= (q @ mean)[..., None] * mean / (mean @ mean)
    return [size * q, size * mean + noise / 10, v + 1]


def trained(checkpoint: str, length: int) -> list[list[np.ndarray]]:
    """Each Taylor layer's q, k and v, as the model reads the source of `argparse`."""
    tokens = based_jax.load_tokenizer(checkpoint).encode(inspect.getsource(argparse))[:length]
    layers: list[list[np.ndarray]] = []

    def record(*qkv: jax.Array, **options: Any) -> Any:
        jax.debug.callback(lambda *x: layers.append(list(map(np.array, x))), *qkv, ordered=True)
        return taylor_attention(*qkv, **options)

    with mock.patch.object(taylor, "taylor_attention", record):
        jax.jit(lambda model: model(jnp.array(tokens, jnp.int32)[None]))(based_jax.load(checkpoint))
        jax.effects_barrier()
    if not layers:
        raise UserError(f"{checkpoint} has no Taylor layer")
    return layers


def measure(qkv: list[np.ndarray], backends: list[str]) -> list[dict[str, Any]]:
    """Each head's relative errors, by norm, over the second half of the tokens."""
    cotangent = np.random.default_rng(1).standard_normal(qkv[2].shape).astype(jnp.bfloat16)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        want = _both_passes(_formula, *(x.astype(np.float64) for x in (*qkv, cotangent)))
    q, k = (x[0].astype(np.float64) for x in qkv[:2])
    sizes = {"q_size": q, "k_size": k, "k_mean_size": k.mean(axis=0, keepdims=True)}
    rows = []
    for backend in backends:
        for precise in (False, True):
            options: dict[str, Any] = {"implementation": backend, "precise": precise}
            attend = functools.partial(_attend, interpret=jax.default_backend() == "cpu", **options)
            got = _both_passes(attend, *qkv, cotangent)
            for head in range(q.shape[1]):
                late = np.s_[0, len(q) // 2 :, head]
                row = {"head": head, "backend": backend, "precise": precise}
                row |= {name: _rms(x[:, head]) for name, x in sizes.items()}
                rows.append(
                    row | {n: _rms((got[n] - x)[late]) / _rms(x[late]) for n, x in want.items()}
                )
    return rows


def _formula(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    s = jnp.einsum("bihd,bjhd->bhij", q, k) / q.shape[-1] ** 0.5
    weights = jnp.tril(1 + s + s * s / 2)
    return jnp.einsum("bhij,bjhv->bihv", weights / weights.sum(axis=3, keepdims=True), v)


def _attend(*qkv: jax.Array, **options: Any) -> jax.Array:
    return taylor_attention(*qkv, **options)[0]


def _both_passes(attend: Callable[..., jax.Array], *arrays: np.ndarray) -> dict[str, np.ndarray]:
    def program(*arrays: jax.Array) -> tuple:
        out, pullback = jax.vjp(attend, *arrays[:3])
        return out, *pullback(arrays[3])

    results = (np.asarray(x).astype(np.float64) for x in jax.jit(program)(*arrays))
    return dict(zip(("out", "dq", "dk", "dv"), results, strict=True))


def _rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(x))))


if __name__ == "__main__":
    program = "python -m benchmarks.kernel_report.rounding"
    raise SystemExit(run_program(program, __doc__, define_flags, run, sys.argv[1:]))
