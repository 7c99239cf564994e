"""The kit keeps the contracts for a mixer that knows nothing of them."""

import dataclasses
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import based_jax
from based_jax import nn
from based_jax.data.batches import Batch
from based_jax.model.weights import weights_of
from based_jax.system.mesh import BatchLayout
from pallas_kernels.core.segments import Arranged
from pallas_kernels.errors import UserError
from tests.kernels.backends import assert_close, in_pieces, normal, random_segments
from tests.mixers import by_hand, users
from tests.mixers.users import WIDTH, GatedRecurrenceConfig, PeakConfig, build
from tests.model.small import CONFIG, small_model
from tests.training.test_sharded import make_trainer

GATED = GatedRecurrenceConfig(channels=8, taps=3)
call = jax.jit(
    lambda mixer, x, state=None, segment_ids=None: mixer(x, state, segment_ids=segment_ids)
)


def gated_by_loop(w, x):
    def sigmoid(a):
        return 1 / (1 + np.exp(-a))

    u, h = np.pad(x @ w["value"]["kernel"], ((2, 0), (0, 0))), 0
    for t, token in enumerate(x):
        keep = sigmoid(token @ w["forget"]["kernel"] + w["forget"]["bias"])
        h = keep * h + (1 - keep) * (w["conv"]["kernel"] * u[t : t + 3]).sum(0)
        gate = token @ w["gate"]["kernel"]
        yield (h * gate * sigmoid(gate)) @ w["out"]["kernel"]


def peak_by_loop(w, x):
    peak = -np.inf
    for t, u in enumerate((x @ w["value"]["kernel"]).reshape(-1, 2, 8)):
        z = (u[:, :4] + 1j * u[:, 4:]) * np.exp(1j * t * 1e4 ** (-np.arange(4) / 4))
        u = w["scale"] * np.hstack([z.real, z.imag]) / np.linalg.norm(z, axis=-1, keepdims=True)
        y = (peak := np.maximum(peak, u)) + u
        y = w["norm"]["gain"] * y / np.sqrt((y * y).mean(-1, keepdims=True) + 1e-5)
        yield y.ravel() @ w["out"]["kernel"]


def mean_by_loop(w, x):
    return (x[: t + 1].mean(0) @ w["out"]["kernel"] for t in range(len(x)))


LOOPS = {GATED: gated_by_loop, PeakConfig(): peak_by_loop, by_hand.MeanConfig(): mean_by_loop}


def test_the_manuals_mixer_is_short_and_knows_no_padding():
    assert len(users.SOURCE.splitlines()) < 40
    assert not any(word in users.SOURCE for word in ("segment", "pad", "shard", "where"))


@pytest.mark.parametrize("config", LOOPS, ids=["gated", "peak", "by hand"])
@pytest.mark.parametrize("documents", [False, True])
def test_each_document_is_what_a_plain_loop_gives(config, documents):
    # Each piece is two chunks, and the second has a spare token.
    mixer, (x,) = build(config), normal(0, (3, 3 * 67, WIDTH))
    ids = random_segments(0, 3, 3 * 67) if documents else np.ones((3, 3 * 67), np.int32)
    if documents:
        ids[2] = np.repeat([1, 0, 2], 67)  # A call of padding alone, and a document at a cut.
    weights, want = jax.device_get(nnx.to_pure_dict(nnx.state(mixer))), np.zeros(x.shape)
    for row in range(3):
        real = np.flatnonzero(ids[row])
        for part in np.split(real, 1 + np.flatnonzero(np.diff(ids[row, real]))):
            want[row, part] = list(LOOPS[config](weights, np.asarray(x, float)[row, part]))
    run, given = functools.partial(call, mixer), ids if documents else None
    pieces, _ = in_pieces(run, [x], [67, 134], mixer.init_state(3), given)
    for y in pieces, run(x, None, given)[0]:
        assert_close(np.where(ids[..., None], y, 0), want, 1e-4)


def test_padding_puts_no_nan_into_a_gradient():
    mixer, (x,) = build(PeakConfig()), normal(0, (2, 6, WIDTH))
    gradient = jax.jit(jax.grad(lambda m, x, ids: jnp.sin(m(x, segment_ids=ids)[0]).sum()))
    padded = gradient(mixer, x, np.array([[0, 1, 1, 0, 1, 0], [0] * 6]))
    assert_close(padded, gradient(mixer, x[:1, [1, 2, 4]], None), 1e-4)


def test_sums_are_float32():
    ones = jnp.ones((1, 512), jnp.bfloat16)
    y, _ = nn.scan_tokens(lambda h, x: (h + x, x + 2**-10), jnp.zeros(1), (ones,), None)
    assert (y == 1 + 2**-10).all()
    mixer = build(GATED, "bfloat16")
    y, state = jax.eval_shape(call, mixer, jnp.ones((1, 3, WIDTH)), mixer.init_state(1))
    assert (y.dtype, state.memory[1].dtype) == (jnp.bfloat16, jnp.float32)


def test_the_backward_pass_keeps_no_memory_for_each_token():
    def loss(x):
        def step(memory, x):
            memory = jnp.tanh(memory + x[:, None])
            return memory, memory.sum(axis=1)

        return nn.scan_tokens(step, jnp.zeros((1, 64, 8)), (x,), jnp.zeros((1, 4096), int))[0].sum()

    compiled = jax.jit(jax.grad(loss)).lower(jnp.ones((1, 4096, 8))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 64 * 8 * 4 / 4


def test_generation_is_the_greedy_choice_of_one_pass():
    mixers = {"gated": GATED, "peak": PeakConfig(), "mean": by_hand.MeanConfig()}
    model = small_model(dataclasses.replace(CONFIG, layers=tuple(mixers), mixers=mixers))
    new = based_jax.generate(model, [[1, 2, 3], [4]], max_new_tokens=6)
    rows = np.array([[1, 2, 3, *new[0]], [4, *new[1], 0, 0]])
    best = jax.jit(lambda model: model(rows)[0].argmax(-1))(model)
    assert [best[0, 2:8].tolist(), best[1, :6].tolist()] == new


def test_only_a_call_of_the_users_own_is_given_plain_ids(monkeypatch):
    seen = []

    @dataclasses.dataclass(frozen=True)
    class OwnConfig(GatedRecurrenceConfig): ...

    class Own(users.GatedRecurrence, config=OwnConfig):
        def __call__(self, x, state=None, *, segment_ids=None):
            return super().__call__(x, state, segment_ids=1 * segment_ids)

    monkeypatch.setattr(
        "pallas_kernels.core.segments.check_segment_ids",
        lambda ids, _: seen.append(isinstance(ids, Arranged)),
    )
    mixers = {"gated": GATED, "own": OwnConfig()}
    model = small_model(dataclasses.replace(CONFIG, layers=tuple(mixers), mixers=mixers))
    jax.eval_shape(lambda: model([[1, 2]], segment_ids=[[0, 1]]))
    assert seen == [True, False]


X, H = jnp.zeros((2, 3, 5)), jnp.zeros((2, 5))
PARTS = nn.Parts(4, jnp.float32, 0.02, nnx.Rngs(0))


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda: nn.scan_tokens(lambda h, x: h, H, (X,), None), r"must return \(memory, y\)"),
        (lambda: nn.scan_tokens(lambda h, x: (h[:, 1:], x), H, (X,), None), r"shaped \[2, 5\]"),
        (lambda: nn.scan_tokens(max, H, X, None), "inputs must be a tuple"),
        (lambda: nn.scan_tokens(max, H, (X, X[:, 1:]), None), "share"),
        (lambda: nn.scan_tokens(max, H[0], (X,), None), "lead with the batch"),
        (lambda: PARTS.project(4, "hiden"), "one of batch, .*hidden"),
        (lambda: PARTS.project(0), "at least 1"),
        (lambda: PARTS.conv(4, 0), "at least 1"),
        (lambda: nn.split_heads(X, 2), "2 heads do not divide 5"),
        (lambda: nn.rotate(X[:, :, None], X[..., 0]), "in pairs"),
    ],
)
def test_a_misused_part_says_so_in_one_line(mistake, message):
    with pytest.raises(UserError, match=message) as error:
        mistake()
    assert "\n" not in str(error.value)


def test_an_output_without_a_memory_is_not_taken_for_both(monkeypatch):
    mixer = build(GATED)
    monkeypatch.setattr(type(mixer), "mix", lambda self, x, memory, documents: x)
    with pytest.raises(UserError, match="must return `output, memory`"):
        mixer(jnp.ones((2, 3, WIDTH)))


def test_the_table_of_axes_needs_no_flax():
    code = "import sys, based_jax.nn.axes; assert 'flax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.sharded
def test_it_trains_and_generates_on_our_mesh_but_refuses_to_split_time():
    shape = dataclasses.replace(CONFIG, layers=("mine",), mixers={"mine": GATED})
    model, prompts = small_model(shape), [[1, 2, 3], [4], [5], [6, 7]]
    batch = Batch(*np.random.default_rng(0).integers(0, 40, (2, 8, 8)), random_segments(0, 8, 8))

    def results(**axes):
        trainer = make_trainer(axes, shape, length=8)
        with jax.set_mesh(trainer.mesh):
            weights = jax.device_put(jax.device_get(weights_of(model)), trainer.shardings.weights)
            placed = BatchLayout(trainer.mesh, 8).place(batch)
            gradient = jax.device_get(jax.jit(trainer.loss_and_gradient)(weights, placed))
        new = based_jax.generate(trainer.blueprint.build(weights), prompts, max_new_tokens=3)
        kernel = weights["blocks.0.mixer.value.kernel"]
        return gradient, new, kernel.sharding.shard_shape(kernel.shape)

    alone, spread = results(), results(data=2, fsdp=2, tensor=2)
    assert_close(spread[0], alone[0], 1e-4)
    assert spread[1:] == (alone[1], (8, 4))
    with pytest.raises(UserError, match="needs the whole sequence"):
        make_trainer({"sequence": 2}, shape)
