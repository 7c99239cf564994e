"""`pallas_kernels.linear_attention` as a part of a mixer, on any mesh."""

import math
from typing import Any

import jax
from jax.sharding import PartitionSpec

from based_jax.nn.axes import on_each_device, partition, shard_count
from pallas_kernels.core.layout import repeat_heads
from pallas_kernels.core.segments import zero_padding
from pallas_kernels.linear import api
from pallas_kernels.linear.sequence import attend_across


def linear_recurrence(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    memory: jax.Array,
    documents: jax.Array | None,
    *,
    log_decay: jax.Array | None = None,
    strength: jax.Array | None = None,
    implementation: str = "auto",
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """`linear_attention` inside `RecurrentMixer.mix`: the output, and the next memory.

    Each device runs its own rows, heads and stretch of time. `q` and `k` take the type of `v`.

    Args:
        memory: [batch, heads, key_dim, value_dim], in float32.
        documents: as `mix` was given it.
    """
    q, k = q.astype(v.dtype), k.astype(v.dtype)
    api.check(q, k, v, memory, log_decay, strength)
    gate = api.make_gate(v, log_decay, documents)
    q, k, v, strength = jax.tree.map(lambda x: zero_padding(x, documents), (q, k, v, strength))
    tokens = partition(v.shape, ("batch", "time", "heads"))
    # Each device needs the queries and keys that its heads share.
    key_heads = math.lcm(q.shape[2], shard_count(v.shape[2:3], ["heads"]))
    q, k = repeat_heads(q, key_heads), repeat_heads(k, key_heads)
    rows, time, heads = tokens
    stretches = shard_count(q.shape[1:2], ["time"])

    def run(*inputs: Any) -> tuple[jax.Array, jax.Array]:
        q, _, v, _, gate, strength = inputs
        case = api.LinearCase.of(q, v, gate, strength)
        attend = api.LINEAR.bind(api.run, implementation, interpret, case)
        return attend_across(time, attend, *inputs) if stretches > 1 else attend(*inputs)

    held = PartitionSpec(rows, heads)
    specs = (tokens, tokens, tokens, held, tokens, tokens), (tokens, held)
    return on_each_device(run, *specs)(q, k, v, memory, gate, strength)
