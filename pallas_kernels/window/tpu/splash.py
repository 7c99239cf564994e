"""Splash attention, held to the contract of `reference.attend`.

It takes one row of whole blocks, with heads first and queries already scaled, and multiplies at
whatever precision is the default while it is traced.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash

from pallas_kernels.core import varying
from pallas_kernels.core.interpreter import TPU_INTERPRETER, without_effects
from pallas_kernels.core.layout import pad_time
from pallas_kernels.window.ring import EMPTY
from pallas_kernels.window.tpu.band import Band


def attend_in_band(
    band: Band,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    documents: jax.Array | None,
    *,
    interpret: bool,
) -> jax.Array:
    """Takes and returns arrays as `reference.attend` does."""
    length = q.shape[1]

    def pad(x: jax.Array, blocks: int, fill: int = 0) -> jax.Array:
        return pad_time(x, blocks * band.block - x.shape[1], fill)

    q = (q.astype(jnp.float32) * q.shape[-1] ** -0.5).astype(q.dtype)
    q = pad(q, band.query_blocks).swapaxes(1, 2)
    k, v = (pad(x, band.key_blocks).swapaxes(1, 2) for x in (k, v))
    ids = None
    if documents is not None:
        documents = pad(documents, band.key_blocks, EMPTY)
        ids = splash.SegmentIds(documents[:, band.history :][:, : q.shape[2]], documents)
    out = jax.vmap(functools.partial(_attend_row, band, interpret))(q, k, v, ids)
    return out.swapaxes(1, 2)[:, :length]


def _splash(band: Band, interpret: bool, *inputs: Any) -> Any:
    sides = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    sizes: dict[str, Any] = {f"block_{side}": band.block for side in sides}
    by_query = band.keys_of_queries()
    kernel = splash.SplashAttentionKernel(
        by_query,
        by_query,
        band.queries_of_keys(),
        block_sizes=splash.BlockSizes(**sizes),
        is_mqa=False,
        save_residuals=False,
        mask_value=splash.DEFAULT_MASK_VALUE,
        attn_logits_soft_cap=None,
        residual_checkpoint_name=None,
        mask_function=band.visible,
        interpret=TPU_INTERPRETER if interpret else False,
    )
    with _precision_for(inputs[0]), varying.unchecked():
        return kernel(*inputs)


def _precision_for(x: jax.Array) -> Any:
    """Left to itself, a TPU rounds float32 operands to bfloat16."""
    return jax.default_matmul_precision("highest" if x.dtype == jnp.float32 else "default")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend_row(band: Band, interpret: bool, *inputs: Any) -> jax.Array:
    """Has a gradient of its own, so that the backward pass too is exact and free of effects."""
    run = functools.partial(_splash, band, interpret)
    return (without_effects(run) if interpret else run)(*inputs)


def _attend_and_save(band: Band, interpret: bool, *inputs: Any) -> tuple[jax.Array, Any]:
    if interpret:  # Only arrays can leave the interpreter's callback, so its pullback is remade.
        return _attend_row(band, interpret, *inputs), inputs
    return _linearize(band, interpret, *inputs)


def _pull_back(band: Band, interpret: bool, saved: Any, d_out: jax.Array) -> tuple:
    def run(saved: Any, d_out: jax.Array) -> tuple:
        pullback = _linearize(band, interpret, *saved)[1] if interpret else saved
        with _precision_for(d_out), varying.unchecked():
            return pullback(d_out)

    return *(without_effects(run) if interpret else run)(saved, d_out), None


def _linearize(band: Band, interpret: bool, *inputs: Any) -> tuple[jax.Array, Any]:
    *qkv, ids = inputs
    return jax.vjp(lambda *qkv: _splash(band, interpret, *qkv, ids), *qkv)


_attend_row.defvjp(_attend_and_save, _pull_back)
