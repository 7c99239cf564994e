"""The chunked recurrence that linear attention's kin share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from based_jax.nn.recurrence import Chunk, scan_chunks
from pallas_kernels.core.precision import einsum_for
from pallas_kernels.core.segments import PADDING


class Gates(NamedTuple):
    """How much survives each way through a chunk: the decay, and 0 across documents.

    Attributes:
        within: [batch, heads, query, key].
        read: [batch, query, heads, 1]. From the memory to a query.
        write: [batch, key, heads, 1]. From a key to the next memory.
        keep: [batch, heads, 1, 1]. From one memory to the next.
    """

    within: jax.Array
    read: jax.Array
    write: jax.Array
    keep: jax.Array

    @classmethod
    def of(cls, chunk: Chunk, log_decay: jax.Array | None) -> "Gates":
        """`log_decay` [batch, chunk, heads] is what each token applies before it writes."""
        documents, entering, leaving = (x[..., None] for x in chunk)
        real = documents != PADDING
        steps = real * (jnp.float32(0) if log_decay is None else log_decay)
        total, visible = jnp.cumsum(steps, axis=1), jnp.tril(documents == documents.mT)[:, None]
        # Each span is summed alone. As a difference of totals, it would drown in the rounding of
        # any strong decay before it.
        up_to = jnp.tri(steps.shape[1], dtype=jnp.float32)
        between = jnp.matmul(steps.mT[:, :, None] * up_to, jnp.tril(up_to, -1), precision="highest")
        return cls(
            jnp.exp(jnp.where(visible, between, -jnp.inf)),
            ((documents == entering) * jnp.exp(total))[..., None],
            ((documents == leaving) * jnp.exp(between[:, :, -1].mT))[..., None],
            ((entering == leaving) * jnp.exp(total[:, -1:])).mT[..., None],
        )


def linear_recurrence(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    memory: jax.Array,
    documents: jax.Array | None,
    *,
    log_decay: jax.Array | None = None,
    strength: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """S_t = a_t S_{t-1} + k_t u_tᵀ and y_t = S_tᵀ q_t, in float32, with ln a = `log_decay`.

    What is written is u = v; or with `strength` β, the delta rule's u = β (v - a S_{t-1}ᵀ k).
    Arrays are [batch, time, heads, ...], and `memory` is [batch, heads, key_dim, value_dim].
    """
    einsum = einsum_for(v.dtype)

    def step(memory: jax.Array, chunk: Chunk, *inputs: Any) -> tuple[jax.Array, jax.Array]:
        q, k, u, log_decay, strength = jax.tree.map(jnp.float32, inputs)
        gates = Gates.of(chunk, log_decay)
        if strength is not None:
            u = strength[..., None] * (u - gates.read * einsum("bihk,bhkv->bihv", k, memory))
            # Each write also corrects for the chunk's earlier ones: a triangular system.
            overlap = strength.mT[..., None] * gates.within * einsum("bihk,bjhk->bhij", k, k)
            u = _solve_unit_lower(overlap, u.swapaxes(1, 2)).swapaxes(1, 2)
        weights = gates.within * einsum("bihk,bjhk->bhij", q, k)
        y = einsum("bhij,bjhv->bihv", weights, u) + gates.read * einsum(
            "bihk,bhkv->bihv", q, memory
        )
        return gates.keep * memory + einsum("bjhk,bjhv->bhkv", k * gates.write, u), y

    return scan_chunks(step, memory, (q, k, v, log_decay, strength), documents)


def _solve_unit_lower(matrix: jax.Array, b: jax.Array) -> jax.Array:
    if matrix.shape[-1] == 1:
        return b
    return jax.scipy.linalg.solve_triangular(matrix, b, lower=True, unit_diagonal=True)
