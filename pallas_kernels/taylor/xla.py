"""Chunked Taylor attention in plain XLA, for any device, shape and type.

Inside a chunk the weights come straight from q·k. Earlier chunks are read from the memory, a
[value_dim + 1, features] matrix whose last row is the denominator: values carry an extra 1.
The backward pass is one reversed scan over the memory that entered each chunk, and makes the
features again. Those memories are not saved, but rebuilt by a scan before it: they would double
what every layer keeps.

Chunks are [batch, heads, dim, time]. With time last, a feature is the product of two whole
rows, which vectorises. Matmuls and the saved output are float32 for inputs of any type; see
`features.py` for why.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.core.decay import Running
from pallas_kernels.core.derivatives import with_backward
from pallas_kernels.core.gradients import sealed
from pallas_kernels.core.layout import materialised, pad_time, scan_in_pairs
from pallas_kernels.core.precision import einsum_for
from pallas_kernels.core.segments import PADDING
from pallas_kernels.taylor.features import (
    Moments,
    coefficients,
    factors,
    feature_count,
    monomials,
    taylor,
)
from pallas_kernels.taylor.forgetting import Decays, average_with_own, gate_gradient, own_cotangent
from pallas_kernels.taylor.gates import make_gates

CHUNK = 64
# With no state to return, one chunk this long costs less than two and their features.
LONE_CHUNK = 256
TILES = [{"chunk": size} for size in (32, 64, 128, 256)]


def unsupported(q: jax.Array, v: jax.Array, gated: bool = False) -> str | None:
    """Takes every shape and type."""
    return None


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    moments: Moments | None,
    documents: jax.Array | None,
    log_decay: jax.Array | None,
    gate: jax.Array | None = None,
    *,
    interpret: bool = False,
    chunk: int = CHUNK,
) -> tuple[jax.Array, Moments | None]:
    """See `reference.attend`."""
    batch, length, heads, dim = q.shape
    unmarked = documents is None
    if documents is None:
        documents = jnp.zeros((1, length), jnp.int32)

    if moments is not None:
        memory = jnp.concatenate([moments.numerator.mT, moments.denominator[:, :, None]], axis=2)
    elif length > max(chunk, LONE_CHUNK):
        memory = jnp.zeros((batch, heads, v.shape[-1] + 1, feature_count(dim)), jnp.float32)
    else:
        memory, chunk = None, length
    count = -(-length // chunk)
    chunk = -(-length // count)
    pad = functools.partial(pad_time, after=count * chunk - length)
    documents = pad(documents, fill=PADDING).reshape(-1, count, chunk).swapaxes(0, 1)
    leaving = lax.cummax(jnp.maximum(documents.max(axis=-1), 0))
    entering = jnp.concatenate([jnp.zeros_like(leaving[:1]), leaving[:-1]])
    # Padding of our own, at the very end, can reach only a state that is returned.
    plain = unmarked and (moments is None or count * chunk == length)
    held = None if plain else (entering, leaving)
    if gate is not None:
        gate = pad(gate).reshape(batch, count, chunk, heads, 1).transpose(1, 0, 3, 4, 2)
    chunks = _Chunk(chunk * jnp.arange(count), documents, held, gate)
    out, memory = _scan((pad(q), pad(k), pad(v)), memory, chunks, log_decay)
    out = out[:, :length].astype(v.dtype)
    return out, None if moments is None else Moments(memory[:, :, :-1].mT, memory[:, :, -1])


class _Chunk(NamedTuple):
    """One chunk's place. It is cut out inside the scan, so no whole array is ever transposed."""

    start: jax.Array
    documents: jax.Array
    # The memory's document before this chunk and after it; None if there is only ever one.
    held: tuple[jax.Array, jax.Array] | None
    gate: jax.Array | None  # [batch, heads, 1, chunk].

    def read(self, x: jax.Array) -> jax.Array:
        """From [batch, time, heads, dim] to [batch, heads, dim, chunk]."""
        x = lax.dynamic_slice_in_dim(x, self.start, self.documents.shape[-1], axis=1)
        # In two moves: a single one strides by whole pages, and thrashes a CPU's cache.
        return materialised(x.swapaxes(1, 2)).mT

    def write(self, into: jax.Array, x: jax.Array) -> jax.Array:
        # Fused into the transposition, whatever makes `x` would not vectorise.
        x = materialised(materialised(x).mT.astype(into.dtype)).swapaxes(1, 2)
        return lax.dynamic_update_slice_in_dim(into, x, self.start, axis=1)


class _Terms:
    """What the scans need from one chunk. XLA drops whatever a scan leaves unused."""

    def __init__(self, qkv: tuple, chunk: _Chunk, log_decay: jax.Array | None) -> None:
        self.einsum = einsum_for(jnp.float32)
        self.q, self.k, self.v = (chunk.read(x).astype(jnp.float32) for x in qkv)
        self.values = jnp.concatenate([self.v, jnp.ones_like(self.v[:, :, :1])], axis=2)
        self.scale = self.q.shape[2] ** -0.5
        self.coefficients = coefficients(self.q.shape[2])
        documents = chunk.documents[:, None, None, :]
        if chunk.held is None:
            documents = jnp.zeros_like(documents)
        entering, leaving = (x[:, None, None, None] for x in chunk.held) if chunk.held else (0, 0)
        time = jnp.arange(documents.shape[-1])
        distance = time - time[:, None]  # [key, query]
        count = (documents != PADDING).sum(axis=-1, keepdims=True)

        def decay(steps: jax.Array) -> jax.Array:
            assert log_decay is not None
            return jnp.exp(log_decay[:, None, None] * jnp.maximum(steps, 0))

        def gate(passes: Any, steps: jax.Array) -> Any:
            passes = 1.0 if chunk.held is None else materialised(passes.astype(jnp.float32))
            if log_decay is None:
                return passes
            is_numerator = jnp.arange(self.values.shape[2])[:, None] < self.v.shape[2]
            return passes * jnp.where(is_numerator, decay(steps), 1)

        self.read = gate(documents == entering, time + 1)
        self.write = gate(documents == leaving, count - 1 - time)
        self.keep = gate(entering == leaving, count)
        self.decay = None if log_decay is None else decay(distance)
        # Stored as numbers: XLA would turn a fused mask into a select, which is slow on a CPU.
        visible = (distance >= 0) & (documents == documents.mT)
        self.visible = materialised(visible.astype(jnp.float32))
        if chunk.gate is not None:
            self._forget(Decays.of(chunk.gate), distance)
        self.scores = self.einsum("bhdj,bhdi->bhji", self.k * self.scale, self.q)
        self.weights = self.visible * taylor(self.scores)

    def _forget(self, decays: Decays, distance: jax.Array) -> None:
        self.read, self.write = self.read * decays.read, self.write * decays.write
        self.keep *= decays.keep
        between = decays.running.since(Running(*(x.mT for x in decays.running)))
        self.visible = materialised(self.visible * jnp.exp(jnp.where(distance > 0, between, 0)))

    def query_features(self) -> jax.Array:
        return monomials(self.q, axis=2) * self.coefficients[:, None]

    def remember(self, memory: jax.Array) -> jax.Array:
        added = self.einsum("bhvj,bhfj->bhvf", self.values * self.write, monomials(self.k, axis=2))
        return self.keep * memory + added


def _scan_forward(
    qkv: tuple, memory: jax.Array | None, chunks: _Chunk, log_decay: jax.Array | None
) -> tuple:
    def step(carry: tuple, chunk: _Chunk) -> tuple:
        memory, out = carry
        t = _Terms(qkv, chunk, log_decay)
        if t.decay is None:
            sums = t.einsum("bhvj,bhji->bhvi", t.values, t.weights)
        else:
            numerator = t.einsum("bhvj,bhji->bhvi", t.v, t.weights * t.decay)
            sums = jnp.concatenate([numerator, t.weights.sum(axis=2, keepdims=True)], axis=2)
        if memory is not None:
            sums += t.read * t.einsum("bhvf,bhfi->bhvi", memory, t.query_features())
            memory = t.remember(memory)
        reciprocal = 1 / sums[:, :, -1:]
        piece = sums[:, :, :-1] * reciprocal
        return (memory, chunk.write(out, piece)), reciprocal

    (final, out), reciprocals = scan_in_pairs(
        step, (memory, jnp.zeros_like(qkv[2], jnp.float32)), chunks
    )
    return (out, final), (qkv, memory, chunks, log_decay, out, reciprocals)


def _scan_backward(saved: tuple, cotangents: tuple) -> tuple:
    qkv, memory, chunks, log_decay, out, reciprocals = saved
    d_out, d_memory = cotangents
    d_denominator = -(d_out * out).sum(axis=-1, keepdims=True)

    def rebuild(memory: jax.Array, chunk: _Chunk) -> tuple:
        return _Terms(qkv, chunk, log_decay).remember(memory), memory

    def step(carry: tuple, inputs: tuple) -> tuple:
        (d_memory, gradients), (chunk, reciprocal, memory) = carry, inputs
        t, gated = _Terms(qkv, chunk, log_decay), chunk.gate is not None
        d_sums = jnp.concatenate([chunk.read(d_out), chunk.read(d_denominator)], 2) * reciprocal
        if t.decay is None:
            d_weights = t.einsum("bhvj,bhvi->bhji", t.values, d_sums)
        else:
            d_weights = t.einsum("bhvj,bhvi->bhji", t.v, d_sums[:, :, :-1])
            d_weights = d_weights * t.decay + d_sums[:, :, -1:]
        dq, dk, dv = map(jnp.zeros_like, (t.q, t.k, t.values))
        from_memory = writing = carried = jnp.zeros_like(reciprocal)
        if memory is not None:
            d_reads = t.einsum("bhvf,bhvi->bhfi", memory, d_sums * t.read)
            d_writes = t.einsum("bhvf,bhvj->bhfj", d_memory, t.values * t.write)
            if gated:
                from_memory = _sum_rows(d_reads * t.query_features())
                writing = _sum_rows(d_writes * monomials(t.k, axis=2))
                carried = t.keep * (memory * d_memory).sum(axis=(2, 3), keepdims=True)
            dq = _features_pullback(t.q, d_reads, t.coefficients)
            dk = _features_pullback(t.k, d_writes, np.ones_like(t.coefficients))
            dv = t.write * t.einsum("bhvf,bhfj->bhvj", d_memory, monomials(t.k, axis=2))
            read = t.einsum("bhvi,bhfi->bhvf", d_sums * t.read, t.query_features())
            d_memory = t.keep * d_memory + read
        d_gate = None
        if gated:
            d_weights, reading = _flows_within(t, d_weights, from_memory, reciprocal)
            d_gate = gate_gradient(reading, writing, carried)
        d_scores = t.visible * d_weights * (1 + t.scores) * t.scale
        dq += t.einsum("bhdj,bhji->bhdi", t.k, d_scores)
        dk += t.einsum("bhdi,bhji->bhdj", t.q, d_scores)
        dv += t.einsum("bhvi,bhji->bhvj", d_sums, t.weights * (1 if t.decay is None else t.decay))
        return (d_memory, tuple(map(chunk.write, gradients, (dq, dk, dv[:, :, :-1])))), d_gate

    memories = None if memory is None else scan_in_pairs(rebuild, memory, chunks)[1]
    first = d_memory, tuple(map(jnp.zeros_like, qkv))
    (d_memory, gradients), d_gate = scan_in_pairs(
        step, first, (chunks, reciprocals, memories), reverse=True
    )
    return gradients, d_memory, chunks._make((None, None, None, d_gate)), None


def _flows_within(
    t: _Terms, d_weights: jax.Array, from_memory: jax.Array, reciprocal: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`d_weights` with `own_cotangent` on its diagonal, and the `reading` of `gate_gradient`."""
    size = d_weights.shape[-1]
    flows = t.weights * d_weights * np.tri(size, k=-1, dtype=np.float32).T
    inflow = _sum_rows(flows) + from_memory
    own = own_cotangent(d_weights, inflow, taylor(_sum_rows(t.q * t.k) * t.scale), reciprocal)
    return jnp.where(np.eye(size, dtype=bool), own, d_weights), inflow - _sum_rows(flows.mT)


def _sum_rows(x: jax.Array) -> jax.Array:
    return x.sum(axis=2, keepdims=True)


_scan = with_backward(sealed(_scan_forward), _scan_backward, lambda saved: saved[:4])


def _features_pullback(x: jax.Array, d_features: jax.Array, weights: np.ndarray) -> jax.Array:
    """The gradient of x through weights ⊙ monomials(x), by gathers: autodiff would scatter."""
    dim = x.shape[2]
    left, right = factors(dim)
    feature_of = np.zeros((dim + 2, dim + 2), np.int32)
    feature_of[left, right] = feature_of[right, left] = np.arange(len(left))

    def slope(j: int) -> jax.Array:
        """Row i comes from the feature x[i]·x[j], where x[dim] is 1."""
        index = feature_of[j, :dim]
        weight = weights[index] * np.float32(1 + (np.arange(dim) == j))  # A square counts twice.
        return d_features.at[:, :, index].get(mode="promise_in_bounds") * weight[:, None]

    return slope(dim) + sum(slope(j) * x[:, :, j : j + 1] for j in range(dim))


def decode(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    moments: Moments,
    documents: jax.Array,
    log_decay: jax.Array | None,
    gate: jax.Array | None = None,
    interpret: bool = False,
) -> tuple[jax.Array, Moments]:
    """One token: the plain recurrence, which leaves the state in its own layout."""
    dtype = v.dtype
    q, k, v = (x[:, 0].astype(jnp.float32) for x in (q, k, v))
    real, decay, keep = (x[..., None] for x in make_gates(documents, log_decay, q.shape[:2], gate))
    queries, keys = monomials(q) * coefficients(q.shape[-1]), monomials(k) * real
    numerator = decay[..., None] * moments.numerator + keys[..., None] * v[:, :, None]
    denominator = keep * moments.denominator + keys
    if gate is None:
        total = jnp.where(real, (queries * denominator).sum(axis=-1, keepdims=True), 1)
        out = (queries[..., None] * numerator).sum(axis=2) / total
    else:
        queries *= keep
        earlier = (queries[..., None] * moments.numerator).sum(axis=2)
        out = average_with_own(q, k, v, earlier, (queries * moments.denominator).sum(axis=-1))
    return out[:, None].astype(dtype), Moments(numerator, denominator)
