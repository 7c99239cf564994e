"""Under Explicit mesh axes, mixers and models give one device's numbers with no wrapper."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import based_jax
from based_jax import mixers
from pallas_kernels.errors import UserError
from pallas_kernels.taylor.api import TAYLOR
from tests.kernels.backends import assert_close, normal, options, random_segments
from tests.mixers import by_hand, users
from tests.mixers.users import WIDTH, build
from tests.model.small import CONFIG, small_model

pytestmark = pytest.mark.sharded

TAYLOR_CONFIG = mixers.TaylorConfig(heads=2, feature_dim=4, decay=True)
GATED = users.GatedRecurrenceConfig(channels=8)
CONFIGS = [
    TAYLOR_CONFIG,
    mixers.WindowConfig(heads=2, window=4),
    mixers.AttentionConfig(heads=4, kv_heads=2),
    mixers.SparseConfig(heads=2, block=2, selected=2),
    mixers.JoinedConfig(heads=4, kv_heads=2, window=2, sinks=1, feature_dim=2),
    mixers.Mamba2Config(heads=2, state_dim=4),
    mixers.GatedConvConfig(),
    mixers.SmallConvConfig(),
    mixers.LinearConfig(heads=2),
    mixers.ScalarDecayConfig(heads=2, taps=2),
    mixers.GatedDeltaNetConfig(heads=2, taps=2),
    mixers.GatedTaylorConfig(heads=2, feature_dim=2),
    mixers.GLAConfig(heads=2, gate_rank=2),
    mixers.LogLinearConfig(heads=2, taps=2, levels=4),
    mixers.MambaConfig(state_dim=2),
    mixers.H3Config(state_dim=4),
    mixers.HyenaConfig(filter_length=8, filter_width=4),
    GATED,
]
IDS = random_segments(0, 4, 8)


def mesh(*types):
    return jax.set_mesh(jax.make_mesh((4, 2), ("rows", "columns"), types or None))


def split(module, **names):
    """Puts each weight on the mesh by its logical axes."""
    graph, state = nnx.split(module)

    def place(weight):
        spec = P(*(names.get(axis) for axis in weight.get_metadata().get("axes", ())))
        return weight.replace(jax.device_put(weight.get_value(), spec))

    return nnx.merge(graph, jax.tree.map(place, state, is_leaf=lambda x: isinstance(x, nnx.Param)))


def both_passes(mixer, x, state, ids):
    def loss(mixer, x):
        y, new = mixer(x, state, segment_ids=ids)
        return jnp.sin(y).sum(), (y, new)

    return jax.grad(loss, (0, 1), has_aux=True)(mixer, x)


def rows_of(x):
    return jax.typeof(x).sharding.spec[0]


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: type(config).__name__)
def test_every_mixer_with_split_weights_a_state_and_documents(config):
    mixer, (x,) = build(config), normal(0, (4, 8, WIDTH))
    want = jax.jit(both_passes)(mixer, x, mixer.init_state(4, 8), IDS)
    with mesh():
        mixer = split(mixer, embed="rows", heads="columns", hidden="columns")
        inputs = jax.device_put((x, mixer.init_state(4, 8), IDS), P("rows"))
        _, out = got = jax.jit(both_passes)(mixer, *inputs)
    assert {rows_of(leaf) for leaf in jax.tree.leaves(out)} == {"rows"}
    assert_close(got, want, 1e-4)


def test_eagerly_it_gives_the_same_and_still_raises():
    mixer, (x,) = build(GATED), normal(0, (4, 8, WIDTH))
    want, model = jax.jit(lambda x: mixer(x)[0])(x), small_model()
    with mesh():
        y, _ = mixer(jax.device_put(x, P("rows")))
        with pytest.raises(UserError, match="99"):
            model(jax.device_put(np.full((4, 2), 99), P("rows")))
    assert rows_of(y) == "rows"
    assert_close(y, want, 1e-4)


@pytest.mark.parametrize(
    "spec, types",
    [(P("rows", "columns"), ()), (P("rows"), (AxisType.Explicit, AxisType.Auto))],
    ids=["time too", "mixed axes"],
)
def test_a_model_and_its_gradient(spec, types):
    configs = {"taylor": TAYLOR_CONFIG, "mine": GATED, "mean": by_hand.MeanConfig()}
    model = small_model(
        dataclasses.replace(CONFIG, layers=tuple(configs), mixers=configs, learned_positions=8)
    )
    tokens = np.random.default_rng(0).integers(0, 40, IDS.shape)

    @jax.jit
    def run(model, tokens, ids):
        def loss(model):
            logits, _ = model(tokens, segment_ids=ids)
            return (jax.nn.logsumexp(logits, -1) * (ids > 0)).sum(), logits * (ids > 0)[..., None]

        return jax.grad(loss, has_aux=True)(model)

    want = run(model, tokens, IDS)
    with mesh(*types):
        got = run(split(model, embed="rows"), *jax.device_put((tokens, IDS), spec))
    assert rows_of(got[1]) == "rows"
    assert_close(got, want, 1e-4)


def test_the_state_can_be_a_loops_carry():
    mixer, (x,) = build(TAYLOR_CONFIG), normal(0, (3, 4, 1, WIDTH))

    @jax.jit
    def decode(x):
        return jax.lax.scan(lambda state, x: mixer(x, state)[::-1], mixer.init_state(4), x)[1]

    want = decode(x)
    with mesh():
        assert_close(decode(jax.device_put(x, P(None, "rows"))), want, 1e-4)


def test_a_variable_that_the_mixer_sets_is_kept():
    class Counting(users.GatedRecurrence):
        def mix(self, x, memory, documents):
            self.total[...] += x.sum()
            return x, memory

    with mesh():
        mixer = Counting(WIDTH, GATED, rngs=nnx.Rngs(0))
        mixer.total = nnx.BatchStat(jnp.zeros(()))
        nnx.jit(lambda m, x: m(x))(mixer, jax.device_put(np.ones((4, 1, WIDTH)), P("rows")))
    assert mixer.total[...] == 4 * WIDTH


@pytest.mark.parametrize(
    "rows, heads, rules, shard",
    [
        ("rows", None, {}, (2, 16, 2, 16)),
        ("rows", "columns", {}, (2, 16, 1, 16)),
        ("rows", None, {"heads": "columns"}, (2, 16, 1, 16)),
        (("rows", "columns"), "columns", {}, (1, 16, 2, 16)),
        (None, None, {}, (8, 16, 2, 16)),
    ],
)
def test_a_fused_kernel_runs_on_each_shard(rows, heads, rules, shard, monkeypatch):
    config = mixers.TaylorConfig(heads=2, **options(TAYLOR, "tpu"))
    seen = []

    def attend(q, k, v, moments, *_, **__):
        seen.append((q.shape, jax.sharding.get_abstract_mesh().manual_axes))
        return v, moments

    monkeypatch.setattr(TAYLOR.load("tpu"), "attend", attend)

    def run(mixer, x):
        with based_jax.axis_rules(**rules) if rules else contextlib.nullcontext():
            return mixer(x)[0]

    with mesh():
        mixer = split(mixers.TaylorAttention(32, config, rngs=nnx.Rngs(0)), heads=heads)
        jax.eval_shape(run, mixer, jax.device_put(np.ones((8, 16, 32)), P(rows)))
    assert seen == [(shard, ("rows", "columns"))]
