"""Mixers without golden vectors, against float64 statements that take one token at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from based_jax import mixers
from based_jax.mixers.taylor import log_decay
from based_jax.model.weights import weights_of
from tests.kernels.backends import assert_close, exhaustive, in_float64, normal, with_gradients
from tests.mixers.test_contracts import CONFIGS, WIDTH, build, call, inputs

LENGTH = 70  # Two chunks.


def heads_of(x, config):
    return x.reshape(len(x), config.heads, -1)


def linear(w, x, config):
    q, k, v = (heads_of(x @ w[f"{n}.kernel"], config) for n in ("query", "key", "value"))

    def features(a, t):
        if config.feature_map == "pos_elu":
            return jnp.where(a > 0, a + 1, jnp.exp(a))
        angle = jnp.pi * (t + 1) / (2 * config.cosformer_length)
        return jnp.concatenate([(a > 0) * a * jnp.sin(angle), (a > 0) * a * jnp.cos(angle)], -1)

    def token(carry, inputs):
        q, k, v, t = inputs
        q, k = features(q, t), features(k, t)
        s, z = carry[0] + k[..., None] * v[:, None], carry[1] + k
        return (s, z), (q[..., None] * s).sum(1) / ((q * z).sum(1, keepdims=True) + 1e-12)

    z = 0 * features(k[0], 0)
    y = jax.lax.scan(token, (z[..., None] * v[0][:, None], z), (q, k, v, jnp.arange(len(x))))[1]
    return y.reshape(len(x), -1) @ w["out.kernel"]


def gated_taylor(w, x, config):
    q, k, v = (heads_of(x @ w[f"{n}.kernel"], config) for n in ("query", "key", "value"))
    kept = jnp.cumprod(jax.nn.sigmoid(x @ w["forget.kernel"] + w["forget_bias"]), axis=0).T
    s = jnp.einsum("ihd,jhd->hij", q, k) / np.sqrt(config.feature_dim)
    weights = jnp.tril((1 + s + s**2 / 2) * kept[:, :, None] / kept[:, None])
    y = jnp.einsum("hij,jhv->ihv", weights / weights.sum(-1, keepdims=True), v)
    return y.reshape(len(x), -1) @ w["out.kernel"]


def filtered(w, x, config):
    for index, name in enumerate(("query", "key", "value")):
        u, taps = x @ w[f"{name}.kernel"], w[f"convs.{index}.kernel"][::-1]
        mixed = sum(tap * jnp.pad(u, ((lag, 0), (0, 0)))[: len(x)] for lag, tap in enumerate(taps))
        yield heads_of(jax.nn.silu(mixed), config)


def gated_output(w, x, y):
    y = y / jnp.sqrt((y**2).mean(-1, keepdims=True) + 1e-5) * w["norm.gain"]
    return (y.reshape(len(x), -1) * jax.nn.silu(x @ w["gate.kernel"])) @ w["out.kernel"]


def gla(w, x, config):
    q, k, v = filtered(w, x, config)
    logits = x @ w["forget_down.kernel"] @ w["forget_up.kernel"] + w["forget_up.bias"]

    def token(s, inputs):
        q, k, v, decay = inputs
        s = decay[..., None] * s + outer(k, v)
        return s, jnp.einsum("hk,hkv->hv", q, s) / np.sqrt(k.shape[-1])

    decay = heads_of(jax.nn.sigmoid(logits) ** (1 / 16), config)
    return gated_output(w, x, jax.lax.scan(token, 0 * outer(k[0], v[0]), (q, k, v, decay))[1])


def gated_block(rule):
    def mixer(w, x, config):
        q, k, v = filtered(w, x, config)
        step = jax.nn.softplus(x @ w["step.kernel"] + w["step_bias"])
        y = rule(w, x, q, k, v, step, jnp.exp(-step * jnp.exp(w["log_rate"])))
        return gated_output(w, x, y)

    return mixer


def outer(k, v):
    return k[..., :, None] * v[..., None, :]


@gated_block
def scalar_decay(w, x, q, k, v, step, decay):
    def token(s, inputs):
        q, k, v, step, decay = inputs
        s = decay[:, None, None] * s + step[:, None, None] * outer(k, v)
        return s, jnp.einsum("hk,hkv->hv", q, s)

    return jax.lax.scan(token, 0 * outer(k[0], v[0]), (q, k, v, step, decay))[1]


@gated_block
def gated_deltanet(w, x, q, k, v, step, decay):
    q, k = unit(q), unit(k)

    def token(s, inputs):
        q, k, v, beta, decay = inputs
        erase = jnp.eye(k.shape[-1]) - beta[:, None, None] * outer(k, k)
        s = decay[:, None, None] * erase @ s + beta[:, None, None] * outer(k, v)
        return s, jnp.einsum("hk,hkv->hv", q, s) / np.sqrt(k.shape[-1])

    beta = jax.nn.sigmoid(x @ w["strength.kernel"])
    return jax.lax.scan(token, 0 * outer(k[0], v[0]), (q, k, v, beta, decay))[1]


@gated_block
def log_linear(w, x, q, k, v, step, decay):
    """A binary counter: token t carries the levels up to its lowest set bit into the next."""
    weights = jax.nn.softplus(x @ w["level_weights.kernel"] + w["level_weights.bias"])
    weights = weights.reshape(*step.shape, -1)
    levels = np.arange(weights.shape[-1])[:, None, None, None]

    def token(s, inputs):
        q, k, v, step, decay, weights, target = inputs
        s = decay[:, None, None] * s
        s = s * (levels >= target) + (levels == target) * (s * (levels < target)).sum(0)
        s = s.at[0].set(step[:, None, None] * outer(k, v))
        return s, jnp.einsum("hl,hk,lhkv->hv", weights, q, s)

    targets = np.minimum([max(1, (t & -t).bit_length()) for t in range(len(x))], len(levels) - 1)
    empty = 0 * levels * outer(k[0], v[0])
    return jax.lax.scan(token, empty, (q, k, v, step, decay, weights, targets))[1]


def sparse(w, x, config):
    length, block, dim = len(x), config.block, WIDTH // config.heads
    q, k, v = ((x @ w[f"{n}.kernel"]).reshape(length, -1, dim) for n in ("query", "key", "value"))
    turn = np.exp(1j * np.arange(length)[:, None, None] * 1e4 ** (-np.arange(0, dim, 2) / dim))
    q, k = ((a[..., : dim // 2] + 1j * a[..., dim // 2 :]) * turn for a in (q, k))
    k, v = (a.repeat(config.heads // config.kv_heads, axis=1) for a in (k, v))
    block_of = np.arange(length) // block

    def token(t, q):
        scores = (q.conj() * k).real.sum(-1)
        by_block = jax.ops.segment_sum(scores, block_of, -(-length // block)) / block
        by_block = jnp.where(jnp.arange(len(by_block))[:, None] < t // block, by_block, -jnp.inf)
        selected = (by_block[None] > by_block[:, None]).sum(1) < config.selected
        seen = (selected[block_of] | (block_of == t // block)[:, None]) & (np.arange(length) <= t)[
            :, None
        ]
        return jnp.einsum("jh,jhd->hd", jax.nn.softmax(scores / np.sqrt(dim), 0, seen), v)

    return jax.vmap(token)(jnp.arange(length), q).reshape(length, -1) @ w["out.kernel"]


def unit(a):
    return a / jnp.sqrt((a**2).sum(-1, keepdims=True) + 1e-6)


def delta_steps(q, k, v, beta, decay):
    """k, v and beta have an axis of steps after the heads', and decay one of key channels."""

    def token(s, inputs):
        q, k, v, beta, decay = inputs
        s = decay[..., None] * s
        for i in range(k.shape[1]):
            erase = jnp.eye(k.shape[-1]) - beta[:, i, None, None] * outer(k[:, i], k[:, i])
            s = erase @ s + beta[:, i, None, None] * outer(k[:, i], v[:, i])
        return s, jnp.einsum("hk,hkv->hv", q, s) / np.sqrt(k.shape[-1])

    return jax.lax.scan(token, 0 * outer(k[0, :, 0], v[0, :, 0]), (q, k, v, beta, decay))[1]


def delta_product(w, x, config, rule=delta_steps):
    steps = getattr(config, "steps", 1)
    q, k, v = (a.reshape(len(x), -1) for a in filtered(w, x, config))
    q, k = (a.reshape(len(x), config.key_heads, -1, config.key_dim) for a in (q, k))
    q, k = (unit(a).repeat(config.heads // config.key_heads, axis=1) for a in (q, k))
    v = v.reshape(len(x), config.heads, steps, -1)
    step = jax.nn.softplus(x @ w["step.kernel"] + w["step_bias"])
    beta = 2 * jax.nn.sigmoid(heads_of(x @ w["strength.kernel"], config))
    decay = jnp.exp(-step * jnp.exp(w["log_rate"]))[..., None]
    return gated_output(w, x, rule(q[:, :, 0], k, v, beta, decay))


def kimi_delta(w, x, config, rule=delta_steps):
    q, k, v = filtered(w, x, config)
    step = jax.nn.softplus(x @ w["step_down.kernel"] @ w["step_up.kernel"] + w["step_bias"])
    decay = jnp.exp(-jnp.exp(w["log_rate"])[:, None] * heads_of(step, config))
    beta = 2 * jax.nn.sigmoid(x @ w["strength.kernel"])
    y = rule(unit(q), unit(k)[:, :, None], v[:, :, None], beta[..., None], decay)
    y = y / jnp.sqrt((y**2).mean(-1, keepdims=True) + 1e-5) * w["norm.gain"]
    gate = x @ w["gate_down.kernel"] @ w["gate_up.kernel"] + w["gate_up.bias"]
    return (y.reshape(len(x), -1) * jax.nn.sigmoid(gate)) @ w["out.kernel"]


def squared_weights(q, k, v):
    weights = jnp.tril(jnp.einsum("ihd,jhd->hij", q, k) ** 2 / q.shape[-1])
    return jnp.einsum("hij,jhv->ihv", weights / (weights.sum(-1, keepdims=True) + 1e-6), v)


def rebased(w, x, config, rule=squared_weights):
    q, k, v = (heads_of(x @ w[f"{n}.kernel"], config) for n in ("query", "key", "value"))

    def norm(a, name):
        a = (a - a.mean(-1, keepdims=True)) / jnp.sqrt(a.var(-1, keepdims=True) + 1e-5)
        return a * w[f"{name}.gain"] + w[f"{name}.bias"]

    y = rule(norm(q, "query_norm"), norm(k, "key_norm"), v)
    return y.reshape(len(x), -1) @ w["out.kernel"]


def softmax_attention(q, k, v, window):
    length, dim = len(q), q.shape[-1]
    turn = np.exp(1j * np.arange(length)[:, None, None] * 1e4 ** (-np.arange(0, dim, 2) / dim))
    q, k = ((a[..., : dim // 2] + 1j * a[..., dim // 2 :]) * turn for a in (q, k))
    k, v = (a.repeat(q.shape[1] // a.shape[1], axis=1) for a in (k, v))
    scores = jnp.einsum("ihd,jhd->hij", q.conj(), k).real / np.sqrt(dim)
    lag = np.subtract.outer(range(length), range(length))
    weights = jax.nn.softmax(scores, where=(lag >= 0) & (lag < window))
    return jnp.einsum("hij,jhd->ihd", weights, v).reshape(length, -1)


def canon_attention(w, x, config):
    def canon(index, name):
        u, taps = x @ w[f"{name}.kernel"], w[f"convs.{index}.kernel"][::-1]
        u += sum(tap * jnp.pad(u, ((lag, 0), (0, 0)))[: len(x)] for lag, tap in enumerate(taps))
        return u.reshape(len(x), -1, WIDTH // config.heads)

    qkv = map(canon, range(3), ("query", "key", "value"))
    return softmax_attention(*qkv, len(x)) @ w["out.kernel"]


def parallel(w, x, config):
    near, far = (
        {key.removeprefix(f"branches.{name}."): x for key, x in w.items()}
        for name in ("near", "far")
    )
    q, k, v = (x @ near[f"{name}.kernel"] for name in ("query", "key", "value"))
    q, k = (
        a / jnp.sqrt((a**2).mean(-1, keepdims=True) + 1e-5) * near[f"{name}_norm.gain"]
        for a, name in ((q, "query"), (k, "key"))
    )
    y = softmax_attention(*(heads_of(a, config.mixers["near"]) for a in (q, k, v)), 4)
    return 2 * y @ near["out.kernel"] + linear(far, 0.5 * x, config.mixers["far"])


DEFINITIONS = {
    "negative_eigenvalues": delta_product,
    "delta_product": delta_product,
    "kimi_delta": kimi_delta,
    "rebased": rebased,
    "canon_attention": canon_attention,
    "parallel": parallel,
    "linear": linear,
    "cosformer": linear,
    "scalar_decay": scalar_decay,
    "gated_deltanet": gated_deltanet,
    "gated_taylor": gated_taylor,
    "gla": gla,
    "log_linear": log_linear,
    "sparse": sparse,
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_outputs_and_gradients(name):
    mixer = build(name)
    x, cotangent = normal(0, (1, LENGTH, WIDTH), (1, LENGTH, WIDTH))
    y, (d_mixer, dx) = jax.jit(
        lambda *arrays: with_gradients(lambda m, x: m(x)[0], arrays, cotangent)
    )(mixer, x)

    def definition(weights, x):
        return DEFINITIONS[name](weights, x[0], CONFIGS[name])[None]

    want = in_float64(definition, (weights_of(mixer), x), cotangent)
    assert_close((y, (weights_of(d_mixer), dx)), want, 1e-4)


@pytest.mark.parametrize("name", ["attention", "sparse", "log_linear", "hyena"])
def test_a_growing_state_never_overflows_silently(name):
    state = jax.jit(lambda mixer: mixer.init_state(2, 8))(build(name))
    y, _ = call(build(name), inputs(length=9), state)
    assert np.isnan(y).any(axis=(0, 2)).tolist() == [False] * 8 + [True]


@pytest.mark.parametrize(
    "name", ["log_linear", "sparse", exhaustive("mamba"), exhaustive("gated_deltanet")]
)
@pytest.mark.slow
def test_training_memory_is_sub_quadratic(name):
    def temporaries(length):
        gradient = jax.jit(jax.grad(lambda mixer, x: mixer(x)[0].sum()))
        x = jax.ShapeDtypeStruct((1, length, WIDTH), "float32")
        return gradient.lower(build(name), x).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(16_384) < 10 * temporaries(2_048)


def test_mamba_never_holds_every_tokens_state():
    from flax import nnx

    from based_jax.mixers import Mamba, MambaConfig

    mixer = nnx.eval_shape(lambda: Mamba(WIDTH, MambaConfig(state_dim=128), rngs=nnx.Rngs(0)))
    x = jax.ShapeDtypeStruct((1, 8192, WIDTH), "float32")
    compiled = jax.jit(jax.grad(lambda mixer, x: mixer(x)[0].sum())).lower(mixer, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.5 * 4 * 8192 * 2 * WIDTH * 128


def test_mamba2_holds_its_step_between_its_limits():
    mixer = mixers.Mamba2(
        8, mixers.Mamba2Config(heads=2, state_dim=4, min_step=0.5, max_step=0.5), rngs=nnx.Rngs(0)
    )

    @jax.jit
    def outputs(mixer, bias):
        mixer.step_bias.set_value(jnp.full(2, bias))
        return mixer(np.linspace(-30, 30, 40, dtype=np.float32).reshape(1, 5, 8))[0]

    np.testing.assert_array_equal(outputs(mixer, -20.0), outputs(mixer, 20.0))


@pytest.mark.parametrize(
    "heads, half_lives", [(1, [1003]), (2, [5, 181_704]), (4, [5, 177, 5678, 181_704])]
)
def test_any_number_of_decaying_heads_has_a_long_memory(heads, half_lives):
    rates = log_decay(mixers.TaylorConfig(heads=heads, decay=True))
    np.testing.assert_allclose(np.log(0.5) / rates, half_lives, rtol=0.04)
