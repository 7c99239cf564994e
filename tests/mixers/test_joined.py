"""The joined layer against its formula in float64, and against the layer that it replaces."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import based_jax
from based_jax import mixers
from based_jax.model.weights import weights_of
from pallas_kernels.window.api import WINDOW
from tests.kernels.backends import (
    assert_close,
    exhaustive,
    in_float64,
    normal,
    options,
    with_gradients,
)
from tests.mixers.test_contracts import CONFIGS, WIDTH, build
from tests.pretrained.test_golden import call, golden

CONFIG, LENGTH = CONFIGS["joined"], 20


def definition(weights, x):
    """Every pair of tokens, one query head at a time."""
    q, k, v = (
        (x[0] @ weights[f"{n}.kernel"]).reshape(LENGTH, -1, 4) for n in ("query", "key", "value")
    )
    turn = np.exp(1j * np.arange(LENGTH)[:, None, None] * 10_000.0 ** -np.array([0, 0.5]))
    q, k = ((a[..., :2] + 1j * a[..., 2:]) * turn for a in (q, k))
    q, k = (jnp.concatenate([a.real, a.imag], -1) for a in (q, k))
    i, j = np.indices((LENGTH, LENGTH))
    left = (j <= i - CONFIG.window) & (j >= CONFIG.sinks)
    so_far = (j <= i) & (j >= CONFIG.sinks)
    heads = []
    for head in range(4):
        query, key = q[:, head], k[:, head // 2]
        mean, mean_then = (m @ key / np.maximum(m.sum(1, keepdims=True), 1) for m in (left, so_far))
        mapped = (key - mean_then) @ weights["key_map"][..., head // 2]
        s = query @ weights["query_map"][..., head] @ mapped.T / np.sqrt(CONFIG.feature_dim)
        level = jnp.exp((query * mean).sum(-1, keepdims=True) / 2 + weights["taylor_bias"][head])
        both = jnp.where(left, level * (1 + s + s * s / 2), (j <= i) * jnp.exp(query @ key.T / 2))
        weights_now = both / both.sum(-1, keepdims=True)
        if CONFIG.subtract_mean:  # The window's weights stand in for the far keys' even share.
            share = (weights_now * left).sum(-1, keepdims=True)
            even = left / np.maximum(left.sum(1, keepdims=True), 1)
            weights_now = jnp.where(left, weights_now - share * even, weights_now / (1 - share))
        heads.append(weights_now @ v[:, head // 2])
    return (jnp.concatenate(heads, -1) @ weights["out.kernel"])[None]


@pytest.mark.parametrize("name", ["xla", "mean", pytest.param("triton", marks=pytest.mark.triton)])
def test_outputs_and_gradients(name, monkeypatch):
    mixer, (x, cotangent) = nnx.clone(build("joined")), normal(0, *[(1, LENGTH, WIDTH)] * 2)
    if name == "mean":
        monkeypatch.setitem(globals(), "CONFIG", dataclasses.replace(CONFIG, subtract_mean=False))
        mixer.config = CONFIG
    if name == "triton":  # It fuses d' = 8, and the columns that are added here are zero.
        monkeypatch.setitem(globals(), "CONFIG", dataclasses.replace(CONFIG, feature_dim=8))
        mixer.config = dataclasses.replace(CONFIG, **options(WINDOW, name))
        for weight in mixer.query_map, mixer.key_map:
            weight.set_value(jnp.pad(weight[...], ((0, 0), (0, 5), (0, 0))))
    both = jax.jit(lambda *args: with_gradients(lambda m, x: m(x)[0], args, cotangent))
    y, (d_mixer, dx) = both(mixer, x)
    want = in_float64(definition, (weights_of(mixer), x), cotangent)
    assert_close((y, (weights_of(d_mixer), dx)), want, 1e-4)


@pytest.mark.parametrize("family", ["qwen3", exhaustive("qwen3_5")])
def test_untrained_it_is_the_teachers_layer_until_a_key_leaves(family):
    teacher, io = golden(f"transformers/{family}")
    last = {len(teacher.blocks) - 1: mixers.JoinedConfig(window=20)}
    student = based_jax.replace_mixers(teacher, last, rngs=nnx.Rngs(0))
    errors = abs(np.subtract(*(call(m, io["input_ids"], None)[0] for m in (student, teacher)))).max(
        axis=(0, 2)
    )
    assert errors[:24].max() < 2e-5 < 1e-3 < errors[24:].max()
    state = jax.eval_shape(lambda: student.blocks[-1].mixer.init_state(1))
    assert state.taylor.moments.numerator.shape[:2] == (1, 2)


def test_far_keys_that_all_weigh_alike_add_nothing_to_the_window():
    mixer, (x,) = nnx.clone(build("joined")), normal(0, (1, LENGTH, WIDTH))
    mixer.query_map[...] *= 0
    config = mixers.WindowConfig(heads=4, kv_heads=2, window=CONFIG.window, sinks=CONFIG.sinks)
    window = mixers.WindowAttention(WIDTH, config, rngs=nnx.Rngs(0))
    for name in "query", "key", "value", "out":
        setattr(window, name, getattr(mixer, name))
    assert_close(*(jax.jit(lambda m: m(x)[0])(m) for m in (mixer, window)), 1e-5)
