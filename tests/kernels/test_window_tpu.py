"""What is special to window attention on TPUs. `test_window.py` holds it to the definition."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.core.dispatch import OLDEST_JAX_FOR_FUSED

if jax.__version_info__ < OLDEST_JAX_FOR_FUSED:
    pytest.skip("fused kernels need a newer JAX", allow_module_level=True)

from pallas_kernels import init_window_state, window_attention
from pallas_kernels.tools.targets import compile_for
from pallas_kernels.window import reference, tpu
from pallas_kernels.window.ring import Ring
from pallas_kernels.window.tpu import single
from pallas_kernels.window.tpu.band import Band
from tests.kernels.backends import TOLERANCE, assert_close, normal, worst_error

TARGETS = ["v5e:2x2", "v5p:2x2x1", "v6e:2x2"]


@pytest.mark.parametrize("history", [0, 3, 4, 13])
@pytest.mark.parametrize("window", [1, 2, 4, 5, 6, 11, None])
def test_the_tables_name_exactly_the_blocks_of_the_band(history, window):
    band = Band.plan(18, history + 18, window, block=4)
    distance = history + np.arange(4 * band.query_blocks)[:, None] - np.arange(4 * band.key_blocks)
    visible = (distance >= 0) & (distance < (window or history + 18))
    want = np.argwhere(visible.reshape(-1, 4, band.key_blocks, 4).any(axis=(1, 3))).tolist()

    rows, columns = band.keys_of_queries(), band.queries_of_keys()
    by_query = [[i, rows.data_next[0, i, j]] for _, i, j in np.argwhere(rows.block_mask)]
    by_key = [[columns.data_next[0, i, j], j] for _, i, j in np.argwhere(columns.block_mask)]
    assert by_query == sorted(by_key) == want
    assert 0 <= rows.data_next.min() <= rows.data_next.max() < band.key_blocks
    assert 0 <= columns.data_next.min() <= columns.data_next.max() < band.query_blocks


def test_history_and_documents_cross_blocks_inside_checkpoint_and_shard_map():
    arrays = normal(0, (1, 200, 2, 70), (1, 390, 1, 70), (1, 390, 1, 24))
    documents = np.repeat([0, 1], [300, 90])[None]
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("rows",))

    def run(attend):
        layer = jax.checkpoint(lambda *qkv: attend(*qkv, documents, 40))
        rows = jax.P("rows")
        return jax.shard_map(layer, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)

    fused = functools.partial(tpu.attend, interpret=True, block=128)
    assert worst_error(run(fused), run(reference.attend), *arrays) < TOLERANCE["float32"]


@pytest.mark.parametrize("dtype, stored", [("float32", "float32"), ("bfloat16", "float16")])
def test_decode_ignores_empty_slots_in_every_block(monkeypatch, dtype, stored):
    monkeypatch.setattr(single, "ENTRIES_PER_BLOCK", 128)
    length = jnp.array([0, 64, 65, 400])
    (q,) = normal(0, (4, 1, 4, 70), dtype=dtype)
    ring = Ring(*normal(1, (4, 2, 150, 70), (4, 2, 150, 24), dtype=stored), length)
    held = (np.arange(150) < np.maximum(length, 1)[:, None])[:, None, :, None]
    poisoned = Ring(*(jnp.where(held, x, jnp.nan) for x in ring[:2]), length)
    got = jax.jit(functools.partial(tpu.decode, interpret=True))(q, poisoned)
    assert_close(got, jax.jit(reference.decode)(q, ring), TOLERANCE[dtype])


@pytest.mark.parametrize(
    "dim, dtype, reason", [(64, "float16", "bfloat16 or float32"), (257, "float32", "at most 256")]
)
def test_unsupported_says_why(dim, dtype, reason):
    x = jax.ShapeDtypeStruct((1, 1, 1, dim), dtype)
    assert reason in tpu.unsupported(x, x, x, True)


def both_passes(length, window, dim, dtype):
    """The function and its arguments, with history, documents and grouped heads."""

    def run(q, k, v, documents):
        out, pullback = jax.vjp(lambda *qkv: tpu.attend(*qkv, documents, window), q, k, v)
        return out, pullback(out)

    shapes = (2, length, 2, dim), (2, 64 + length, 1, dim), (2, 64 + length, 1, dim)
    documents = jax.ShapeDtypeStruct((2, 64 + length), "int32")
    return run, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes), documents


@pytest.mark.parametrize("dtype, default", [("float32", "default"), ("bfloat16", "highest")])
def test_the_type_alone_decides_the_precision(dtype, default):
    """A CPU is exact either way, so only the program can show this."""
    run, *args = both_passes(128, 64, 64, dtype)
    with jax.default_matmul_precision(default):
        program = str(jax.make_jaxpr(run)(*args))
    exact = program.count("precision=(Precision.HIGHEST")
    assert exact == (program.count("dot_general") if dtype == "float32" else 0)


@pytest.mark.compilers
@pytest.mark.libtpu
@pytest.mark.parametrize(
    "target, length, window, dim, dtype",
    [
        ("v5e:2x2", 300, 64, 70, "bfloat16"),
        ("v5p:2x2x1", 131_072, 64, 64, "bfloat16"),
        ("v6e:2x2", 131_072, None, 112, "bfloat16"),
        ("v5e:2x2", 1024, None, tpu.MAX_WIDTH, "float32"),  # The most VMEM.
    ],
)
def test_compiles(target, length, window, dim, dtype):
    program = compile_for(target, *both_passes(length, window, dim, dtype))
    assert program.as_text().count('custom_call_target="tpu_custom_call"') == 3


@pytest.mark.compilers
@pytest.mark.libtpu
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kv_heads, slots, dim", [(16, 64, 64), (4, 2000, 70)])
def test_a_decoding_loop_does_not_copy_the_ring(target, kv_heads, slots, dim):
    def step(state, token):
        return window_attention(*token, window=slots, state=state)[::-1]

    state = jax.eval_shape(
        lambda: init_window_state(8, kv_heads, dim, window=slots, dtype="bfloat16")
    )
    q, k = (jax.ShapeDtypeStruct((3, 8, 1, n, dim), "bfloat16") for n in (16, kv_heads))
    text = compile_for(target, functools.partial(jax.lax.scan, step), state, (q, k, k)).as_text()
    loop = text.partition("\nENTRY")[0]
    assert "window_decode" in loop
    for shape in re.findall(r"= bf16\[([\d,]+)\]\S* (?:copy|transpose|reshape)\(", loop):
        assert math.prod(map(int, shape.split(","))) < state.ring.keys.size
