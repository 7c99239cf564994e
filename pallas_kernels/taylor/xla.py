"""Chunked Taylor attention in plain XLA, for any device, shape and type.

Inside a chunk the weights come straight from q·k. Earlier chunks are read from the memory, a
[value_dim + 1, features] matrix whose last row is the denominator: values carry an extra 1.
The backward pass is two more scans, one that rebuilds the memory for dq and a reversed one for
dk and dv, so neither features nor per-chunk memories are ever stored.

Chunks are [batch, heads, dim, time]. With time last, a feature is the product of two whole
rows, which vectorises.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.precision import einsum_for
from pallas_kernels.segments import PADDING
from pallas_kernels.taylor.features import Moments, coefficients, factors, feature_count, monomials

CHUNK = 128
# With no state to return, one chunk this long costs less than two and their features.
LONE_CHUNK = 256


def unsupported(q: jax.Array, v: jax.Array) -> str | None:
    """Takes every shape and type."""
    return None


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    moments: Moments | None,
    documents: jax.Array | None,
    log_decay: jax.Array | None,
    *,
    interpret: bool = False,
    chunk: int = CHUNK,
) -> tuple[jax.Array, Moments | None]:
    """See `reference.attend`."""
    batch, length, heads, dim = q.shape
    if documents is None:
        documents = jnp.zeros((1, length), jnp.int32)
    if moments is not None and length == 1:
        return _decode(q, k, v, moments, documents, log_decay)

    if moments is not None:
        memory = jnp.concatenate([moments.numerator.mT, moments.denominator[:, :, None]], axis=2)
    elif length > max(chunk, LONE_CHUNK):
        memory = jnp.zeros((batch, heads, v.shape[-1] + 1, feature_count(dim)), jnp.float32)
    else:
        memory, chunk = None, length
    count = -(-length // chunk)
    chunk = -(-length // count)

    def split(x: jax.Array, fill: int = 0) -> jax.Array:
        widths = [(0, 0), (0, count * chunk - length)] + [(0, 0)] * (x.ndim - 2)
        x = jnp.pad(x, widths, constant_values=fill).reshape(len(x), count, chunk, *x.shape[2:])
        return jnp.moveaxis(x, (1, 2), (0, -1))

    documents = split(documents, PADDING)
    leaving = lax.cummax(jnp.maximum(documents.max(axis=-1), 0))
    entering = jnp.concatenate([jnp.zeros_like(leaving[:1]), leaving[:-1]])
    chunks = _Chunk(split(q), split(k), split(v), documents, entering, leaving)
    out, memory = _scan(chunks, memory, log_decay)
    out = jnp.moveaxis(out, (0, -1), (1, 2)).reshape(batch, -1, *v.shape[2:])[:, :length]
    return out, None if moments is None else Moments(memory[:, :, :-1].mT, memory[:, :, -1])


class _Chunk(NamedTuple):
    q: jax.Array
    k: jax.Array
    v: jax.Array
    documents: jax.Array
    entering: jax.Array  # The document that the memory holds before this chunk,
    leaving: jax.Array  # and the one that it holds afterwards.


class _Terms:
    """What the three scans need from one chunk. XLA drops whatever a scan leaves unused."""

    def __init__(self, chunk: _Chunk, log_decay: jax.Array | None) -> None:
        self.einsum = einsum_for(chunk.v.dtype)
        self.q, self.k, self.v = (x.astype(jnp.float32) for x in chunk[:3])
        self.scale = self.q.shape[2] ** -0.5
        self.coefficients = coefficients(self.q.shape[2])
        self.values = jnp.concatenate([self.v, jnp.ones_like(self.v[:, :, :1])], axis=2)
        documents = chunk.documents[:, None, None, :]
        entering, leaving = (x[:, None, None, None] for x in (chunk.entering, chunk.leaving))
        time = jnp.arange(documents.shape[-1])
        distance = time - time[:, None]  # [key, query]
        count = (documents != PADDING).sum(axis=-1, keepdims=True)

        def decay(steps: jax.Array) -> jax.Array:
            assert log_decay is not None
            return jnp.exp(log_decay[:, None, None] * jnp.maximum(steps, 0))

        def gate(passes: jax.Array, steps: jax.Array) -> jax.Array:
            if log_decay is None:
                return passes.astype(jnp.float32)
            is_numerator = jnp.arange(self.values.shape[2])[:, None] < self.v.shape[2]
            return passes * jnp.where(is_numerator, decay(steps), 1)

        self.read = gate(documents == entering, time + 1)
        self.write = gate(documents == leaving, count - 1 - time)
        self.keep = gate(entering == leaving, count)
        self.decay = None if log_decay is None else decay(distance)
        self.visible = (distance >= 0) & (documents == documents.mT)
        self.scores = self.einsum("bhdj,bhdi->bhji", self.k * self.scale, self.q)
        self.weights = jnp.where(self.visible, 1 + self.scores * (1 + 0.5 * self.scores), 0)

    def remember(self, memory: jax.Array) -> jax.Array:
        added = self.einsum("bhvj,bhfj->bhvf", self.values * self.write, _features(self.k))
        return self.keep * memory + added


@jax.custom_vjp
def _scan(
    chunks: _Chunk, memory: jax.Array | None, log_decay: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    return _scan_forward(chunks, memory, log_decay)[0]


def _scan_forward(chunks: _Chunk, memory: jax.Array | None, log_decay: jax.Array | None) -> tuple:
    def step(memory: jax.Array | None, chunk: _Chunk) -> tuple:
        t = _Terms(chunk, log_decay)
        if t.decay is None:
            sums = t.einsum("bhvj,bhji->bhvi", t.values, t.weights)
        else:
            numerator = t.einsum("bhvj,bhji->bhvi", t.v, t.weights * t.decay)
            sums = jnp.concatenate([numerator, t.weights.sum(axis=2, keepdims=True)], axis=2)
        if memory is not None:
            sums += t.read * t.einsum("bhvf,bhfi->bhvi", memory * t.coefficients, _features(t.q))
            memory = t.remember(memory)
        reciprocal = 1 / sums[:, :, -1:]
        return memory, ((sums[:, :, :-1] * reciprocal).astype(chunk.v.dtype), reciprocal)

    final, (out, reciprocal) = lax.scan(step, memory, chunks)
    return (out, final), (chunks, memory, log_decay, out, reciprocal)


def _scan_backward(saved: tuple, cotangents: tuple) -> tuple:
    chunks, memory, log_decay, out, reciprocal = saved
    d_out, d_memory = cotangents
    d_out = d_out.astype(jnp.float32)
    d_denominator = -(d_out * out).sum(axis=3, keepdims=True)
    d_sums = jnp.concatenate([d_out, d_denominator], axis=3) * reciprocal

    def forward_step(memory: jax.Array, inputs: tuple) -> tuple:
        chunk, d_sums = inputs
        t = _Terms(chunk, log_decay)
        d_features = t.einsum("bhvf,bhvi->bhfi", memory * t.coefficients, d_sums * t.read)
        return t.remember(memory), _features_pullback(t.q, d_features)

    def reverse_step(d_memory: jax.Array | None, inputs: tuple) -> tuple:
        chunk, d_sums, dq_from_memory = inputs
        t = _Terms(chunk, log_decay)
        d_numerator = d_sums[:, :, :-1]
        decay = 1 if t.decay is None else t.decay
        d_weights = t.einsum("bhvj,bhvi->bhji", t.v, d_numerator) * decay + d_sums[:, :, -1:]
        d_scores = jnp.where(t.visible, d_weights * (1 + t.scores), 0)
        dq = t.einsum("bhdj,bhji->bhdi", t.k * t.scale, d_scores)
        dk = t.einsum("bhdi,bhji->bhdj", t.q * t.scale, d_scores)
        dv = t.einsum("bhvi,bhji->bhvj", d_numerator, t.weights * decay)
        if d_memory is not None:
            d_features = t.einsum("bhvf,bhvj->bhfj", d_memory, t.values * t.write)
            dq += dq_from_memory
            dk += _features_pullback(t.k, d_features)
            dv += (t.write * t.einsum("bhvf,bhfj->bhvj", d_memory, _features(t.k)))[:, :, :-1]
            read = t.einsum("bhvi,bhfi->bhvf", d_sums * t.read, _features(t.q))
            d_memory = t.keep * d_memory + read * t.coefficients
        return d_memory, tuple(x.astype(chunk.v.dtype) for x in (dq, dk, dv))

    dq = None if memory is None else lax.scan(forward_step, memory, (chunks, d_sums))[1]
    d_memory, (dq, dk, dv) = lax.scan(reverse_step, d_memory, (chunks, d_sums, dq), reverse=True)
    return _Chunk(dq, dk, dv, None, None, None), d_memory, None  # type: ignore[arg-type]


_scan.defvjp(_scan_forward, _scan_backward)


def _features(x: jax.Array) -> jax.Array:
    return monomials(x, axis=2)


def _features_pullback(x: jax.Array, d_features: jax.Array) -> jax.Array:
    """dx[i] = Σ_j d_features[x[i]·x[j]] · x[j], by gathers: autodiff would scatter."""
    dim = x.shape[2]
    feature_of = _feature_table(dim)

    def rows(j: int) -> jax.Array:
        return d_features.at[:, :, feature_of[:dim, j]].get(mode="promise_in_bounds")

    # A square holds its coordinate twice; the sum below counts it once.
    dx = d_features[:, :, :dim] + d_features[:, :, dim : 2 * dim] * x
    return dx + sum(rows(j) * x[:, :, j : j + 1] for j in range(dim))


@functools.cache
def _feature_table(dim: int) -> np.ndarray:
    left, right = factors(dim)
    table = np.zeros((dim + 2, dim + 2), np.int32)
    table[left, right] = table[right, left] = np.arange(len(left))
    return table


def _decode(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    moments: Moments,
    documents: jax.Array,
    log_decay: jax.Array | None,
) -> tuple[jax.Array, Moments]:
    """One token: the plain recurrence, which leaves the state in its own layout."""
    dtype = v.dtype
    q, k, v = (x[:, 0].astype(jnp.float32) for x in (q, k, v))
    real, keep = (documents != PADDING)[..., None], (documents <= 0)[..., None]
    decay = 1 if log_decay is None else jnp.exp(log_decay[:, None] * real)
    queries, keys = monomials(q) * coefficients(q.shape[-1]), monomials(k) * real
    numerator = (keep * decay)[..., None] * moments.numerator + keys[..., None] * v[:, :, None]
    denominator = keep * moments.denominator + keys
    total = jnp.where(real, (queries * denominator).sum(axis=-1, keepdims=True), 1)
    out = jnp.einsum("bhf,bhfv->bhv", queries, numerator, precision="highest") / total
    return out[:, None].astype(dtype), Moments(numerator, denominator)
