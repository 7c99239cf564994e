"""A plain gated recurrence, with a switch for each way to break it and each harmless oddity."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

import based_jax


@dataclasses.dataclass(frozen=True)
class ToyConfig:
    quirk: str = ""
    size: int = 8


def with_backward(change):
    """The identity, with a hand-written gradient."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (change(g),))
    return identity


@jax.custom_jvp
def careless_tanh(x):
    return jnp.tanh(x)


careless_tanh.defjvp(lambda x, dx: (jnp.tanh(*x), (1 - 0.9 * jnp.tanh(*x) ** 2) * dx[0]))


def ahead(u, distance):
    return jnp.pad(u, ((0, 0), (0, distance), (0, 0)))[:, distance:]


class Toy(based_jax.Mixer, config=ToyConfig):
    def __init__(self, width, config, *, dtype=jnp.float32, output_std=0.02, rngs):
        self.quirk, self.size = config.quirk, config.size
        self.into = nnx.Param(0.02 * jax.random.normal(rngs.params(), (width, config.size)))
        self.out = nnx.Param(output_std * jax.random.normal(rngs.params(), (config.size, width)))
        self.decay = nnx.Param(jnp.full(config.size, 0.9))  # Past 1, it overflows.
        self.gate = nnx.Param(jnp.zeros(config.size))
        if config.quirk == "holds other variables":
            self.order = nnx.Variable(jnp.arange(config.size)[::-1])
            self.one, self.calls = nnx.Variable(jnp.ones(())), nnx.BatchStat(jnp.zeros((), int))
            self.key = nnx.Variable(rngs.params())

    def init_state(self, batch_size, max_length=None):
        rows = 1 if self.quirk == "has a state without rows" else batch_size
        counter = jnp.zeros((batch_size, 1), jnp.int32)
        return {"sum": jnp.zeros((rows, self.size)), "segment": counter, "count": counter}

    def features(self, x, ids):
        u, time = x @ self.into[...], jnp.arange(x.shape[1])[:, None]
        match self.quirk:
            case "peeks ahead":
                return u + ahead(u, 1)
            case "peeks faintly, behind a gate of zero":
                return u + 0.01 * self.gate[...] * ahead(u, 1)
            case "peeks 100 ahead":
                return u + ahead(u, 100)
            case "peeks across a chunk's edge":
                return u + (time % 48 == 47) * ahead(u, 1)
            case "peeks at one position":
                return u + (time == 202) * ahead(u, 1)
            case "peeks only with ids" if ids is not None:
                return u + ahead(u, 1)
            case "peeks only past 4096" if x.shape[1] > 4096:
                return u + (time % 1024 == 1023) * ahead(u, 1)
            case "refuses long sequences" | "refuses all" if len(time) > 256 or "all" in self.quirk:
                raise ValueError("too long")
            case "divides by a maximum over time":
                return u / abs(u).max(axis=1, keepdims=True)
            case "divides by the length":
                return u / x.shape[1] ** 0.5
            case "leaks across rows":
                return u + 0.01 * u.mean(axis=0)
            case "shifts across the rows' ends":
                before = jnp.pad(u[:-1, -1:], ((1, 0), (0, 0), (0, 0)))
                return u + (time == 0) * before
            case "has a wrong custom gradient":
                return with_backward(lambda g: 2 * g)(u)
            case "has a slightly wrong custom_jvp":
                return careless_tanh(u)
            case "zeroes a weight's gradient":
                return u + with_backward(jnp.zeros_like)(self.gate[...])
            case "has a wrong gradient past 256":
                return with_backward(lambda g: g * (time < 256))(u)
            case "has a gradient of NaN in padding" if ids is not None:
                return jnp.where(ids[..., None] != 0, u / (ids[..., None] != 0), 0)
            case "holds other variables":
                self.calls[...] += 1
                assert jax.random.key_data(self.key[...]).dtype == jnp.uint32
                return jnp.where(self.one[...] == 1, u[..., self.order[...]], jnp.nan)
            case "has kinks, choices and a constant" | "has kinks, and a wrong gradient":
                u = with_backward(lambda g: g * (1.2 if "wrong" in self.quirk else 1))(u)
                u = jax.nn.relu(u + jax.lax.stop_gradient(self.gate[...])) - abs(u) / 2
                return jnp.where(u >= jax.lax.top_k(u, 3)[0][..., -1:], u, 0)
        return u

    def __call__(self, x, state=None, *, segment_ids=None):
        quirk, u = self.quirk, self.features(x, segment_ids)
        ids = jnp.full(x.shape[:2], -1) if segment_ids is None else segment_ids
        if quirk == "raises when it decodes" and x.shape[1] == 1:
            raise NotImplementedError("one token at a time is still to do")
        if quirk == "gives every row the first one's ids":
            ids = jnp.broadcast_to(ids[:1], ids.shape)
        if quirk == "ignores ids":
            ids = jnp.full_like(ids, -1)

        def token(old, inputs):
            u, new = inputs
            real, named = (new != 0) | (quirk == "counts padding"), new > 0
            fresh = named & (old["segment"] != 0) & (new != old["segment"])
            if quirk == "leaks across documents":
                fresh &= False
            if quirk == "starts afresh only at a higher id":
                fresh &= new > old["segment"]
            total = jnp.where(fresh, 0, old["sum"])
            idle = self.decay[...] * total if quirk == "decays through padding" else total
            total = jnp.where(real, self.decay[...] * total + u, idle)
            segment = jnp.where(named, new, old["segment"])
            count = old["count"] + (real | (quirk == "counts padding in its state alone"))
            return {"sum": total, "segment": segment, "count": count}, total

        first = state or self.init_state(len(x))
        first = first | {"sum": jnp.broadcast_to(first["sum"], (len(x), self.size))}
        if quirk == "drops state at a cut" or (quirk == "drops state for long" and u.shape[1] > 64):
            first = self.init_state(len(x))
        if quirk == "forgets its document at a cut" or (
            quirk == "forgets its document without ids" and segment_ids is None
        ):
            first = first | {"segment": 0 * first["segment"]}
        if quirk == "stops the gradient at a cut":
            first = jax.lax.stop_gradient(first)
        last, sums = jax.lax.scan(token, first, (u.swapaxes(0, 1), ids.T[..., None]))
        if quirk == "changes its state's type":
            last["sum"] = last["sum"].astype(jnp.bfloat16)
        keep = state is not None or quirk == "always returns a state"
        return sums.swapaxes(0, 1) @ self.out[...], last if keep else None
