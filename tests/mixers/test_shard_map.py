"""Inside `jax.shard_map` with its default checks, everything gives one device's numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_kernels
from based_jax import mixers
from based_jax.mixers.base import mixer_for
from pallas_kernels.tools.targets import absent_devices
from tests.kernels.backends import assert_close, normal
from tests.mixers.test_explicit_mesh import CONFIGS, IDS
from tests.mixers.users import WIDTH, build

ROWS = P("rows")
# The others are made of the same loops and operations.
DISTINCT = [
    config
    for config in CONFIGS
    if mixer_for(config).kind not in ("attention", "joined", "scalar_decay", "mamba2", "conv")
]
OPERATIONS = {
    "linear": lambda q, k, v, **how: pallas_kernels.linear_attention(q, k / 4, v, **how),
    "taylor": pallas_kernels.taylor_attention,
    "window": lambda q, k, v, **how: pallas_kernels.window_attention(q, k, v, window=4, **how),
}


def mesh():
    """Nothing varies over its second axis, so no result may."""
    return Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("rows", "spare"))


def with_gradients(function):
    return jax.jit(jax.value_and_grad(lambda *args: jnp.square(function(*args)).sum(), (0, 1)))


@pytest.mark.sharded
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_on_keys_that_the_devices_share(name):
    def attend(q, k):
        k = jnp.broadcast_to(k, q.shape)
        return OPERATIONS[name](q, k, k)[0]

    q, k = normal(0, (2, 70, 2, 16), (1, 70, 2, 16))
    split = jax.shard_map(attend, mesh=mesh(), in_specs=(ROWS, P()), out_specs=ROWS)
    assert_close(with_gradients(split)(q, k), with_gradients(attend)(q, k), 1e-5)
    if name == "window":
        assert_close(split(q, k), attend(q, k), 1e-5)


@pytest.mark.sharded
@pytest.mark.parametrize("config", DISTINCT, ids=lambda config: type(config).__name__)
def test_a_mixer_whose_weights_the_devices_share(config):
    def mix(mixer, x, ids):
        first, state = mixer(x, mixer.init_state(len(x), 16), segment_ids=ids)
        return first + mixer(x[:, :1], state)[0] + mixer(x)[0]

    inputs = build(config), normal(0, (4, 8, WIDTH))[0], IDS
    split = jax.shard_map(mix, mesh=mesh(), in_specs=(P(), ROWS, ROWS), out_specs=ROWS)
    assert_close(with_gradients(split)(*inputs), with_gradients(mix)(*inputs), 1e-4)


def lowered_step(config, mesh, platform):
    def loss(mixer, x):
        return jax.lax.psum(
            mixer(x)[0].sum() + mixer(x[:, :1], mixer.init_state(2))[0].sum(), "rows"
        )

    def placed(x, spec):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    make = mixer_for(config)
    mixer = nnx.eval_shape(lambda: make(256, config, dtype="bfloat16", rngs=nnx.Rngs(0)))
    x = placed(jax.ShapeDtypeStruct((4, 256, 256), jnp.bfloat16), ROWS)
    split = jax.shard_map(loss, mesh=mesh, in_specs=(P(), ROWS), out_specs=P())
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(jax.grad(split)).trace(jax.tree.map(lambda w: placed(w, P()), mixer), x)
        return traced.lower(lowering_platforms=(platform,)).as_text()


def fused(backend):
    return [
        mixers.TaylorConfig(heads=4, implementation=backend),
        mixers.WindowConfig(heads=2, implementation=backend),
        mixers.GatedDeltaNetConfig(heads=2, implementation=backend),
        mixers.MambaConfig(implementation=backend),
    ]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(jax, "Inline"), reason="the fused kernels need a newer JAX")
@pytest.mark.parametrize("config", fused("tpu"), ids=lambda config: type(config).__name__)
def test_the_tpus_kernels_lower(config):
    chip = jax.sharding.AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")
    mesh = AbstractMesh((2,), ("rows",), abstract_device=chip)
    assert "tpu_custom_call" in lowered_step(config, mesh, "tpu")


@pytest.mark.compilers
@pytest.mark.parametrize("config", [*fused("triton"), fused("hopper")[0]], ids=repr)
def test_the_gpus_kernels_lower(config):
    mesh = Mesh(absent_devices("h100:2"), ("rows",))
    text = lowered_step(config, mesh, "cuda")
    assert ("mosaic_gpu" if config.implementation == "hopper" else "triton") in text
