"""The contracts that every mixer keeps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from based_jax import mixers
from based_jax.mixers.base import mixer_for
from tests.kernels.backends import assert_close, in_pieces, normal, random_segments

WIDTH, LENGTH = 16, 40
CONFIGS = {
    "taylor": mixers.TaylorConfig(heads=2, feature_dim=4),
    "taylor_decay": mixers.TaylorConfig(heads=2, feature_dim=4, decay=True),
    "window": mixers.WindowConfig(heads=2, window=8),
    "attention": mixers.AttentionConfig(heads=4, kv_heads=2, rotary_fraction=0.5),
    "conv": mixers.GatedConvConfig(),
    "small_conv": mixers.SmallConvConfig(),
    "linear": mixers.LinearConfig(heads=2),
    "cosformer": mixers.LinearConfig(
        heads=1, feature_map="cosformer", feature_dim=32, cosformer_length=400
    ),
    "scalar_decay": mixers.ScalarDecayConfig(heads=2, key_dim=4, taps=2),
    "gated_deltanet": mixers.GatedDeltaNetConfig(heads=2, taps=2),
    "log_linear": mixers.LogLinearConfig(heads=2, key_dim=4, taps=2, levels=7),
    "sparse": mixers.SparseConfig(heads=2, kv_heads=1, block=4, selected=2),
    "mamba": mixers.MambaConfig(state_dim=4),
    "h3": mixers.H3Config(state_dim=4),
    "hyena": mixers.HyenaConfig(filter_length=50, filter_width=8),
}


@pytest.fixture(params=CONFIGS)
def name(request):
    return request.param


@functools.cache
def build(name, dtype="float32"):
    """A mixer with weights large enough for every path through it to matter."""
    config, rng = CONFIGS[name], np.random.default_rng(0)
    mixer = jax.jit(lambda: mixer_for(config)(WIDTH, config, dtype=dtype, rngs=nnx.Rngs(0)))()
    return jax.tree.map(
        lambda w: jnp.asarray(np.float32(np.asarray(w) + 0.25 * rng.standard_normal(w.shape))),
        mixer,
    )


@jax.jit
def call(mixer, x, state=None, segment_ids=None):
    return mixer(x, state=state, segment_ids=segment_ids)


def inputs(seed=0, length=LENGTH):
    return normal(seed, (2, length, WIDTH))[0]


def pieces(mixer, x, cuts, segment_ids=None):
    state = mixer.init_state(len(x), x.shape[1])
    return in_pieces(functools.partial(call, mixer), [x], cuts, state, segment_ids)


def alone(mixer, x):
    """One pass over a single short row; by causality, what follows it does not matter."""
    return call(mixer, inputs(9).at[0, : len(x)].set(x))[0][0, : len(x)]


def test_every_public_mixer_is_in_this_suite():
    public = {getattr(mixers, n) for n in mixers.__all__ if n.endswith("Config")}
    assert public == {type(config) for config in CONFIGS.values()}


def test_pieces_around_the_window_give_one_pass(name):
    mixer, x = build(name), inputs()
    whole, state = call(mixer, x)
    assert state is None
    assert_close(pieces(mixer, x, [1, 8, 17, 24, 33])[0], whole, 1e-4)


def test_pieces_around_a_chunk_give_one_pass(name):
    mixer, x = build(name), inputs(length=385)
    assert_close(pieces(mixer, x, [127, 256])[0], call(mixer, x)[0], 1e-4)


def test_token_by_token_under_scan_and_vmap(name):
    mixer, x = build(name), inputs()

    def decode(row):
        def step(state, token):
            y, state = mixer(token[None, None], state)
            return state, y[0, 0]

        return jax.lax.scan(step, mixer.init_state(1, LENGTH), row)[1]

    assert_close(jax.jit(jax.vmap(decode))(x), call(mixer, x)[0], 1e-4)


def test_causal(name):
    mixer, x = build(name), inputs()
    before, after = call(mixer, x)[0], call(mixer, x.at[:, 21:].set(inputs(1)[:, 21:]))[0]
    assert_close(after[:, :21], before[:, :21], 1e-5)
    assert abs(after[:, 21:] - before[:, 21:]).max() > 1e-2


def test_it_mixes(name):
    mixer, x = build(name), inputs()
    assert abs(call(mixer, x.at[:, 20].add(1))[0] - call(mixer, x)[0])[:, 21].max() > 1e-3


@pytest.mark.parametrize("cuts", [None, [9, 10, 19, 20, 29, 30, 39]], ids=["whole", "pieces"])
def test_each_document_is_as_if_alone_and_unpadded(name, cuts):
    mixer, x = build(name), inputs()
    ids = random_segments(0, 2, LENGTH)
    ids[0] = np.repeat([1, 2, 0, 1, 0, 1, 2, 0], [9, 1, 10, 5, 1, 3, 9, 2])
    y = call(mixer, x, None, ids)[0] if cuts is None else pieces(mixer, x, cuts, ids)[0]
    assert jnp.isfinite(y).all()
    for row in range(2):
        real = np.flatnonzero(ids[row])
        for document in np.split(real, 1 + np.flatnonzero(np.diff(ids[row, real]))):
            assert_close(y[row, document], alone(mixer, x[row, document]), 1e-4)


def test_without_ids_the_current_document_continues(name):
    mixer, x = build(name), inputs()
    _, state = call(mixer, x[:, :9], mixer.init_state(2, LENGTH), np.full((2, 9), 2, np.int32))
    _, state = call(mixer, x[:, 9:18], state)
    y, _ = call(mixer, x[:, 18:27], state, np.full((2, 9), 2, np.int32))
    assert_close(y, call(mixer, x)[0][:, 18:27], 1e-4)


def test_padding_changes_no_state_or_gradient(name):
    mixer, x = build(name), inputs(length=12)
    real = np.array([2, 3, 4, 6, 7, 10, 11, 12, 13, 14, 16, 17])
    padded = (100 * inputs(1, 20)).at[:, real].set(x)
    ids = np.zeros((2, 20), np.int32)
    ids[:, real] = 1

    @functools.partial(jax.grad, argnums=(0, 1), has_aux=True)
    def gradient(mixer, x, ids):
        y, state = mixer(x, mixer.init_state(2, 12), segment_ids=ids)
        return (jnp.sin(y) * ids[..., None]).sum(), state

    (want_weights, want_x), want_state = jax.jit(gradient)(mixer, x, ids[:, real])
    (weights, dx), state = jax.jit(gradient)(mixer, padded, ids)
    assert_close((weights, dx[:, real], state), (want_weights, want_x, want_state), 1e-4)
    assert not np.delete(dx, real, axis=1).any()


def test_bfloat16_stays_close_and_keeps_its_state_type(name):
    mixer, x = build(name, "bfloat16"), inputs()
    y, state = pieces(mixer, x, [20])
    assert y.dtype == jnp.bfloat16
    # Rounding may rightly turn a close choice among blocks, so sparse is held to its first three.
    stop = 3 * CONFIGS[name].block if name == "sparse" else None
    assert_close(y[:, :stop], call(build(name), x)[0][:, :stop], 5e-2)
    kinds = functools.partial(jax.tree.map, lambda a: (a.shape, a.dtype))
    assert kinds(state) == kinds(mixer.init_state(2, LENGTH))
