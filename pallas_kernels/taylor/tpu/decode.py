"""One token: features, update, read and normalisation, in one pass over the state, in place.

XLA does not store the numerator row by row. It puts on the 128 lanes whichever axis pads least:
values, features or the batch. A kernel that asked for another order would have the state copied
on the way in and out, so this one follows XLA's, and the transposes around it move nothing.

The kernel names its axes: s is a sequence, f a feature, c a column of values, and x anything else.
It is elementwise but for the features, whose factors are picked by one-hot products.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.core.interpreter import tpu_call
from pallas_kernels.taylor.features import Moments, coefficients, factors, feature_count
from pallas_kernels.taylor.gates import Gates, make_gates

LANES = 128
# Either way a block is about 1.5 MB: long copies, of which four fit in VMEM with room to spare.
SEQUENCES_PER_BLOCK = 16
COLUMNS_PER_BLOCK = 16
"""Values are cut only when a block has a sequence on every lane."""
MOST_FEATURES = 160
"""With more, a block has half the sequences or columns: a register's rows, and so the fewest."""


def stored_order(batch: int, value_dim: int, dim: int = 16) -> str:
    """The numerator's axes as XLA stores them, with the lanes last."""
    on_lanes = {"sfc": value_dim, "scf": feature_count(dim), "fcs": batch}
    return min(on_lanes, key=lambda order: -on_lanes[order] % LANES / on_lanes[order])


def decode(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    moments: Moments,
    documents: jax.Array,
    log_decay: jax.Array | None,
    gate: jax.Array | None = None,
    *,
    interpret: bool,
) -> tuple[jax.Array, Moments]:
    """Computes `xla.decode`."""
    batch, _, heads, value_dim = v.shape
    dim = q.shape[-1]
    order = stored_order(batch, value_dim, dim)
    shrink = 1 if feature_count(dim) <= MOST_FEATURES else 2
    batch_last = order[-1] == "s"
    if batch_last:
        groups, sequences = heads, batch
        block = {"s": min(batch, LANES), "c": COLUMNS_PER_BLOCK // shrink}
    else:
        groups, sequences = 1, batch * heads
        block = {"s": min(sequences, SEQUENCES_PER_BLOCK // shrink), "c": value_dim}

    def stored(x: jax.Array) -> jax.Array:
        """From [batch, heads, ...] to [groups, the axes in their stored order]."""
        if batch_last:
            return jnp.moveaxis(x, 0, -1)
        x = x.reshape(1, sequences, *x.shape[2:])
        return x.mT if x.ndim == 4 and order == "scf" else x

    def restored(x: jax.Array) -> jax.Array:
        if batch_last:
            return jnp.moveaxis(x, -1, 0)
        x = x.mT if x.ndim == 4 and order == "scf" else x
        return x.reshape(batch, heads, *x.shape[2:])

    def spec(axes: str, x: jax.Array) -> Any:
        shape = (block.get(axis, size) for axis, size in zip(axes, x.shape[1:], strict=True))
        return pl.BlockSpec(
            (None, *shape), lambda g, s, c: (g, *({"s": s, "c": c}.get(axis, 0) for axis in axes))
        )

    gates = Gates(*(x[..., None] for x in make_gates(documents, log_decay, (batch, heads), gate)))
    # With this entry after it, every feature is a product of two. A padding key is then all zero.
    q, k = (jnp.concatenate([x[:, 0].astype(jnp.float32), gates.real], axis=2) for x in (q, k))
    moments, tokens, v_stored = jax.tree.map(
        stored, (moments, (q, k, gates), v[:, 0].astype(jnp.float32))
    )
    selectors = _selectors(dim).mT if batch_last else _selectors(dim)
    state_specs = Moments(
        spec(order, moments.numerator), spec(_with_sequences("f", order), moments.denominator)
    )
    value_spec = spec(_with_sequences("c", order), v_stored)
    # The interpreter fails to trim an aliased output whose last block overhangs.
    in_place = not (interpret and sequences % block["s"])
    call = tpu_call(
        functools.partial(_kernel, order),
        out_shape=jax.eval_shape(lambda *x: x, moments, v_stored),
        grid=(groups, pl.cdiv(sequences, block["s"]), value_dim // block["c"]),
        in_specs=(
            state_specs,
            jax.tree.map(functools.partial(spec, _with_sequences("x", order)), tokens),
            value_spec,
            pl.BlockSpec(selectors.shape, lambda g, s, c: (0, 0, 0)),
        ),
        out_specs=(state_specs, value_spec),
        input_output_aliases={0: 0, 1: 1} if in_place else {},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name="taylor_decode",
    )
    results = call(moments, tokens, v_stored, selectors)
    moments, out = jax.tree.map(restored, results)
    return out[:, None].astype(v.dtype), moments


def _kernel(order: str, old: Any, tokens: Any, v: Any, selectors: Any, new: Any, out: Any) -> None:
    q, k, gates = jax.tree.map(lambda ref: ref[...], tokens)
    batch_last = order[-1] == "s"

    def pick(x: jax.Array, selector: int) -> jax.Array:
        pair = (selectors[selector], x) if batch_last else (x, selectors[selector])
        return jnp.dot(*pair, precision=lax.Precision.HIGHEST)

    def spread(x: jax.Array, over: str) -> jax.Array:
        return jnp.expand_dims(x, order.index(over))

    queries, keys = pick(q, 0) * pick(q, 2), pick(k, 1) * pick(k, 2)
    denominator = gates.denominator * old.denominator[...] + keys
    numerator = spread(gates.numerator, "c") * old.numerator[...]
    numerator += spread(keys, "c") * spread(v[...], "f")
    new.denominator[...] = denominator
    new.numerator[...] = numerator

    total = (queries * denominator).sum(axis=0 if batch_last else 1, keepdims=True)
    read = (spread(queries, "c") * numerator).sum(axis=order.index("f"))
    out[...] = read / jnp.where(gates.real > 0, total, 1)


def _with_sequences(axis: str, order: str) -> str:
    """The axes of a matrix that has its sequences on the same side as the state."""
    return axis + "s" if order[-1] == "s" else "s" + axis


def _selectors(dim: int) -> np.ndarray:
    """[3, dim + 1, features]: picks left factors with coefficients, left ones, and right ones."""
    left, right = (np.eye(dim + 1, dim + 2, dtype=np.float32)[:, i] for i in factors(dim))
    return np.stack([left * coefficients(dim), left, right])
