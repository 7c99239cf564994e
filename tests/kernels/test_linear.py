"""Every rule of `linear_attention`, on every back end that takes it, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import choose_linear, init_linear_state, linear_attention
from pallas_kernels.core.comparison import random_like
from pallas_kernels.errors import UserError
from pallas_kernels.linear.api import LINEAR, LinearState
from pallas_kernels.linear.chunk import invert_by_doubling
from tests.kernels.backends import (
    assert_close,
    assert_within_tolerance,
    both_passes,
    case,
    exhaustive,
    options,
    random_segments,
    recurrence_errors,
)

PORTABLE = [case("reference", "float32"), case("xla", "float32"), case("xla", "bfloat16")]
FUSED = [
    case("tpu", "float32"),
    case("tpu", "bfloat16"),
    case("triton", "float32"),
    case("triton", "float16"),
]
LENGTH = 203


def recurrence(inputs, ids):
    """The definition, which knows nothing of chunks or of moving padding. It follows id 1."""

    def token(carried, item):
        (memory, last), (x, current) = carried, item
        x |= {name: x[name].repeat(x["v"].shape[1] // x["q"].shape[1], 1) for name in "qk"}
        new = jnp.where((current == last)[:, None, None, None], memory, 0)
        if "log_decay" in x:
            new = jnp.exp(x["log_decay"]).reshape(*new.shape[:2], -1, 1) * new
        u = x["v"]
        if "strength" in x:
            u = x["strength"][..., None] * (u - jnp.einsum("bhkv,bhk->bhv", new, x["k"]))
        new = new + jnp.einsum("bhk,bhv->bhkv", x["k"], u)
        real = (current != 0)[:, None, None]
        y = jnp.einsum("bhkv,bhk->bhv", new, x["q"]) * real
        return (jnp.where(real[..., None], new, memory), jnp.where(current, current, last)), y

    tokens = {name: x.swapaxes(0, 1) for name, x in inputs.items() if name != "memory"}
    first = inputs["memory"], jnp.ones(len(ids), ids.dtype)
    (memory, _), y = jax.lax.scan(token, first, (tokens, ids.T))
    return {"out": y.swapaxes(0, 1), "memory": memory}


def in_pieces(inputs, ids, cuts=(), **keywords):
    state, outs = LinearState(inputs["memory"], jnp.ones(len(ids), jnp.int32)), []
    for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
        piece = {name: x[:, start:stop] for name, x in inputs.items() if name != "memory"}
        out, state = linear_attention(
            **piece, state=state, segment_ids=ids[:, start:stop], **keywords
        )
        outs.append(out)
    return {"out": jnp.concatenate(outs, axis=1), "memory": state.memory}


def errors(inputs, ids, **keywords):
    results = {"out": inputs["v"], "memory": inputs["memory"]}
    return recurrence_errors(in_pieces, recurrence, inputs, ids, results, **keywords)


def assert_right(inputs, ids, **keywords):
    assert_within_tolerance(errors(inputs, ids, **keywords), inputs["v"].dtype)


def sample(dtype, gate, delta, *, batch=1, length=LENGTH, heads=1, dims=(64, 24), kind="plain"):
    rng = np.random.default_rng(0)
    tokens = batch, length, heads
    q, k, v = (rng.standard_normal((*tokens, n)) for n in (dims[0], *dims))
    shape = tokens if gate == "head" else q.shape
    log_decay, strength = -0.1 * rng.random(shape), rng.random(tokens)
    if kind.startswith("alike"):
        k, log_decay = k[:, :1] + 0.01 * k, log_decay / 1000
        strength = {"alike": 1 - 0.05 * strength, "alike, any strength": strength}[kind]
    elif kind == "every decay":
        log_decay = -(10 ** rng.uniform(-6, 4, shape)) * (rng.random(shape) < 0.9)
    elif kind == "weak after strong":
        log_decay[:, np.arange(length) % 64 < 24] = -87.3
    elif kind != "plain":
        log_decay = float(kind) * (1 - log_decay)
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    inputs = {name: jnp.asarray(x, dtype) for name, x in {"q": q, "k": k, "v": v}.items()}
    rest = {"memory": rng.standard_normal((batch, heads, *dims))}
    rest |= {"log_decay": log_decay} if gate else {}
    rest |= {"strength": strength} if delta else {}
    return inputs | jax.tree.map(jnp.float32, rest)


def rules(gates):
    return pytest.mark.parametrize("gate, delta", [(g, d) for g in gates for d in (False, True)])


def portable(gates, *quick):
    """Every rule on every portable back end. Those that are not `quick` are exhaustive."""
    cases = [(*b.values, g, delta) for b in PORTABLE for g in gates for delta in (False, True)]
    marked = [one if one in quick else exhaustive(*one) for one in cases]
    return pytest.mark.parametrize("name, dtype, gate, delta", marked)


@portable(
    [None, "head", "channel"],
    ("reference", "float32", "channel", True),
    ("xla", "float32", None, False),
    ("xla", "float32", "head", True),
    ("xla", "float32", "channel", False),
    ("xla", "bfloat16", "head", False),
)
def test_documents_padding_and_cuts(name, dtype, gate, delta):
    inputs = sample(dtype, gate, delta, batch=3, heads=2, dims=(12, 7))
    assert_right(inputs, random_segments(0, 3, LENGTH), cuts=(45, 46), implementation=name)


RULES_AND_WIDTHS = [
    (None, False, (64, 65)),
    (None, True, (128, 16)),
    ("head", True, (64, 130)),
    ("head", False, (128, 64)),
]


# Each rule meets each back end in one type. The hard cases below run both.
@pytest.mark.parametrize(
    "name, dtype, gate, delta, dims",
    [
        pytest.param(*backend.values, *rule, marks=backend.marks)
        for index, backend in enumerate(FUSED)
        for rule in RULES_AND_WIDTHS[index % 2 :: 2]
    ],
)
def test_documents_padding_and_cuts_when_fused(name, dtype, gate, delta, dims):
    inputs = sample(dtype, gate, delta, batch=2, length=151, heads=2, dims=dims)
    assert_right(inputs, random_segments(0, 2, 151), cuts=(150,), **options(LINEAR, name))


HARD = ["alike", "alike, any strength", "every decay", "weak after strong", "0", "-10", "-10000"]


@pytest.mark.parametrize("kind", HARD)
@portable(
    ["head", "channel"],
    ("xla", "float32", "head", False),
    ("xla", "bfloat16", "head", True),
    ("xla", "float32", "channel", True),
)
def test_near_identical_keys_and_extreme_decays(name, dtype, gate, delta, kind):
    inputs = sample(dtype, gate, delta, kind=kind)
    assert_right(inputs, np.ones((1, LENGTH), np.int32), implementation=name)


@pytest.mark.parametrize("kind", HARD)
@rules(["head"])
@pytest.mark.parametrize("name, dtype", [case(*fused.values, "exhaustive") for fused in FUSED])
def test_the_same_when_fused(name, dtype, gate, delta, kind):
    inputs = sample(dtype, gate, delta, kind=kind)
    assert_right(inputs, np.ones((1, LENGTH), np.int32), **options(LINEAR, name))


@pytest.mark.triton
@pytest.mark.parametrize("kind", ["alike", exhaustive("every decay")])
def test_tritons_form_for_bfloat16_with_float16_in_its_place(kind, monkeypatch):
    """Its interpreter cannot multiply bfloat16, for which alone it splits operands in two."""
    keywords, backend = options(LINEAR, "triton"), LINEAR.load("triton")
    monkeypatch.setattr(backend, "attend", functools.partial(backend.attend, operand="fp16"))
    inputs, ids = sample("float16", "head", True, kind=kind), np.ones((1, LENGTH), np.int32)
    # Without the low halves, near-identical keys are over 2e-3 wrong.
    assert max(errors(inputs, ids, cuts=(70,), **keywords).values()) < 2e-3


@pytest.mark.parametrize("size", [1, 37, 64])
def test_doubling_inverts_what_a_power_series_could_not(size):
    """It is what `xla` runs off the CPU. The powers of this matrix pass 1e17."""
    lower = np.tril(np.ones((1, size, size), np.float32), -1)
    got = jax.jit(functools.partial(invert_by_doubling, lambda _, a, b: a @ b))(lower)
    np.testing.assert_array_equal(got[0], np.eye(size) - np.eye(size, k=-1))


@pytest.mark.parametrize("gate", ["head", exhaustive("channel")])
def test_nothing_at_padding_counts_and_minus_infinity_forgets(gate):
    inputs = sample("float32", gate, True, length=9, dims=(4, 3))
    ids = np.array([[1, 0, 1, 1, 0, 1, 1, 1, 0]], np.int32)
    spoilt = {
        n: x if n == "memory" else x.at[:, ids[0] == 0].set(np.nan) for n, x in inputs.items()
    }
    spoilt["log_decay"] = spoilt["log_decay"].at[:, 5].set(-np.inf)
    cotangents = random_like({"out": inputs["v"], "memory": inputs["memory"]})
    want = both_passes(in_pieces)(inputs, ids * (1 + (np.arange(9) >= 5)), cotangents)
    assert_close(both_passes(in_pieces)(spoilt, ids, cotangents), want, 1e-5)


def test_no_state_in_gives_none_out():
    inputs = sample("float32", "head", True, length=5)
    del inputs["memory"]
    attend = jax.jit(linear_attention)
    out, state = attend(**inputs)
    assert state is None
    assert_close(out, attend(**inputs, state=init_linear_state(1, 1, 64, 24))[0], 1e-6)


@pytest.mark.parametrize("name, dtype", [case("tpu", "float32"), case("triton", "float32")])
def test_vmap_and_checkpoint(name, dtype):
    inputs = sample(dtype, "head", True, batch=2, length=9)
    ids = np.ones((1, 9), np.int32)

    def gradients(**keywords):
        one = jax.checkpoint(lambda x: in_pieces(x, ids, **keywords)["out"].sum())
        return jax.jit(jax.vmap(jax.grad(one)))(jax.tree.map(lambda x: x[:, None], inputs))

    assert_close(gradients(**options(LINEAR, name)), gradients(implementation="reference"), 1e-4)


@pytest.mark.parametrize("gate", ["head", exhaustive("channel")])
def test_forward_mode_and_second_derivatives_on_xla(gate):
    inputs, ids = sample("float32", gate, True, length=70, dims=(3, 2)), random_segments(0, 1, 70)
    tangents = random_like(inputs)

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(implementation):
        def loss(x):
            return jnp.sin(in_pieces(x, ids, implementation=implementation)["out"]).sum()

        return jax.jvp(jax.value_and_grad(loss), (inputs,), (tangents,))[1]

    assert_close(derivatives("xla"), derivatives("reference"), 1e-4)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"log_decay": np.zeros((1, 5))}, r"log_decay must be \(1, 5, 1\) for a gate on each head"),
        ({"log_decay": np.full((1, 5, 1), 0.9)}, "must be at most 0"),
        ({"strength": 1.0}, r"strength must be \[batch, time, heads\]"),
        ({"state": init_linear_state(1, 1, 24, 64)}, r"\(1, 1, 64, 24\); got \(1, 1, 24, 64\)"),
        ({"state": np.zeros((1, 1, 64, 24))}, "must come from init_linear_state"),
        ({"k": np.zeros((1, 5, 2, 64), np.float32)}, "q and k must be"),
        ({"v": np.zeros((1, 5, 1, 24), np.float16)}, "share one type"),
        ({"segment_ids": np.ones((1, 4), int)}, "segment_ids must be"),
        ({"implementation": "hopper"}, "implementation must be one of"),
    ],
)
def test_bad_arguments_are_named(change, message):
    inputs = sample("float32", None, False, length=5)
    del inputs["memory"]
    with pytest.raises(UserError, match=message):
        linear_attention(**inputs | change)


@pytest.mark.parametrize("name, dtype", [case("tpu", "float32"), case("triton", "float32")])
def test_a_named_back_end_refuses_what_it_cannot_run(name, dtype):
    q, wide = (jax.ShapeDtypeStruct((1, 5, 1, n), dtype) for n in (64, 136))
    with pytest.raises(UserError, match=f"{name} back end .* not for each channel"):
        choose_linear(q, q, log_decay=q, **options(LINEAR, name))
    with pytest.raises(UserError, match=f"{name} back end .* width at most 128"):
        choose_linear(wide, q, **options(LINEAR, name))


@pytest.mark.parametrize("name, dtype", [*PORTABLE[:2], FUSED[0], FUSED[2]])
@pytest.mark.parametrize("gate, delta", [("head", True), exhaustive("head", False)])
def test_neighbouring_heads_may_share_their_queries_and_keys(name, dtype, gate, delta):
    inputs = sample(dtype, gate, delta, batch=2, length=70, heads=4)
    inputs |= {name: inputs[name][:, :, :2] for name in "qk"}
    assert_right(inputs, random_segments(0, 2, 70), cuts=(69,), **options(LINEAR, name))


def test_shared_keys_take_a_gate_on_each_channel_and_must_divide_the_heads():
    inputs = sample("float32", "channel", True, length=20, heads=4, dims=(8, 4))
    ids = np.ones((1, 20), np.int32)
    assert_right(inputs | {name: inputs[name][:, :, :1] for name in "qk"}, ids)
    with pytest.raises(UserError, match="the 3 heads of q and k must divide the 4 of v"):
        in_pieces(inputs | {name: inputs[name][:, :, :3] for name in "qk"}, ids)
