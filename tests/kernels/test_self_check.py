"""The self-check must find faults planted in a back end, and pass honest kernels."""

import itertools
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.core import comparison, dispatch
from pallas_kernels.core.candidates import Candidate
from pallas_kernels.linear import reference as linear_reference
from pallas_kernels.linear.api import LINEAR, LinearCase
from pallas_kernels.selective import reference as selective_reference
from pallas_kernels.selective.api import SELECTIVE, SelectiveCase
from pallas_kernels.taylor import xla as taylor_xla
from pallas_kernels.taylor.api import TAYLOR, TaylorCase
from pallas_kernels.tools.subjects import CHECKED, SUBJECTS, Size
from pallas_kernels.window import xla as window_xla
from pallas_kernels.window.api import WINDOW, WindowCase
from tests.kernels.backends import exhaustive, simulated, simulated_cases

# A fault is planted in a call as long as one that trains a model.
LENGTH = CHECKED.length
SIZE = {"batch": 8, "length": LENGTH, "dtype": "bfloat16"}
PLAIN = TaylorCase(**SIZE, heads=2, dim=4, value_dim=8)
FULL = PLAIN.replace(state=True, documents=True, decayed=True)


@pytest.fixture
def plant(monkeypatch):
    """Puts functions in the place of an operation's TPU back end."""
    monkeypatch.setattr(dispatch, "OLDEST_JAX_FOR_FUSED", ())

    def install(operation, **functions):
        backend = types.SimpleNamespace(unsupported=lambda *_: None, **functions)
        monkeypatch.setitem(sys.modules, f"{operation.package}.tpu", backend)

    return install


def errors_of(operation, case, gradients=True, candidate="tpu", interpret=True):
    candidate = Candidate(candidate) if isinstance(candidate, str) else candidate
    problem = operation.load("self_check")
    return comparison.measure_errors(problem, candidate, case, gradients, interpret=interpret)


def failures(operation, case, gradients=True):
    errors = errors_of(operation, case, gradients)
    return {name for name, error in errors.items() if not error < comparison.TOLERANCE[case.dtype]}


def scale_gradient(x, factor, start=0):
    """Returns `x`, whose gradient is multiplied by `factor` from token `start` on."""
    factors = np.where(np.arange(x.shape[1]) >= start, factor, 1)[:, None, None].astype(x.dtype)
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, gradient: (gradient * factors,))
    return identity(x)


def wrong_without_gradients(x):
    tainted = jax.custom_vjp(lambda x: x.at[-1, -1].multiply(0.5))
    tainted.defvjp(lambda x: (x, None), lambda _, gradient: (gradient,))
    return tainted(x)


def test_a_zero_dk_and_a_wrong_inference_kernel_are_each_named(plant):
    def attend(q, k, v, *rest, **_):
        out, moments = taylor_xla.attend(q, scale_gradient(k, 0), v, *rest)
        return wrong_without_gradients(out), moments

    plant(TAYLOR, attend=attend)
    assert failures(TAYLOR, PLAIN) == {"the gradient of k through out"}
    assert failures(TAYLOR, PLAIN, gradients=False) == {"out"}
    assert failures(TAYLOR, FULL.replace(length=1, batch=4), gradients=False) == {"out"}


@pytest.mark.slow
def test_late_negated_gradients_and_a_state_without_gradient_are_each_named(plant):
    def attend(q, k, v, moments, *rest, **_):
        if moments is None:
            k, v = (scale_gradient(x, -1, start=1024) for x in (k, v))
        else:
            moments = moments._replace(denominator=jax.lax.stop_gradient(moments.denominator))
        return taylor_xla.attend(q, k, v, moments, *rest)

    plant(TAYLOR, attend=attend)
    assert failures(TAYLOR, PLAIN) == {f"the gradient of {x} through out" for x in "kv"}
    assert failures(TAYLOR, FULL) == {
        "the gradient of denominator through out",
        "the gradient of denominator through denominator",
    }


def test_missed_resets_are_found(plant):
    def attend(q, k, v, moments, documents, log_decay, **_):
        # Decoding misses every reset, and a longer call only the one at a chunk's edge.
        documents = jnp.minimum(documents, int(q.shape[1] > 1))
        return taylor_xla.attend(q, k, v, moments, documents, log_decay)

    plant(TAYLOR, attend=attend)
    assert {"out", "numerator"} <= failures(TAYLOR, FULL.replace(batch=1), gradients=False)
    assert "denominator" in failures(TAYLOR, FULL.replace(length=1), gradients=False)


@pytest.mark.slow
def test_a_state_rounded_to_bfloat16_is_found(plant):
    def attend(q, k, v, moments, *rest, **_):
        rounded = jax.tree.map(lambda x: jax.lax.reduce_precision(x, 8, 7), moments)
        return taylor_xla.attend(q, k, v, rounded, *rest)

    plant(TAYLOR, attend=attend)
    assert "the gradient of q through out" in failures(TAYLOR, FULL.replace(dim=16))


def test_a_windows_late_gradient_and_missed_reset_are_found(plant):
    def attend(q, k, v, documents, window, **_):
        if documents is None:
            k = scale_gradient(k, 0.9, start=LENGTH - 10)
        else:
            documents = jnp.minimum(documents, 0)
        return window_xla.attend(q, k, v, documents, window)

    plant(WINDOW, attend=attend)
    case = WindowCase(**SIZE, heads=2, kv_heads=1, dim=8, value_dim=8, window=64)
    assert failures(WINDOW, case) == {"the gradient of k through out"}
    assert failures(WINDOW, case.replace(plain=False, slots=64), gradients=False) == {"out"}


@pytest.mark.slow
def test_a_forget_gate_without_gradient_is_named(plant):
    def attend(*inputs, **options):
        *rest, gate = inputs
        return taylor_xla.attend(*rest, jax.lax.stop_gradient(gate))

    plant(TAYLOR, attend=attend)
    assert failures(TAYLOR, PLAIN.replace(gated=True)) == {"the gradient of log_decay through out"}


@pytest.mark.slow
def test_late_gradients_of_the_scalars_and_a_decode_that_never_forgets_are_named(plant):
    def attend(q, k, v, memory, *scalars, **_):
        gate, strength = (scale_gradient(x[..., None], 0.9, LENGTH - 20)[..., 0] for x in scalars)
        return linear_reference.attend(q, k, v, memory, gate, strength)

    def decode(q, k, v, memory, gate, strength, **_):
        return linear_reference.attend(q, k, v, memory, 0 * gate, strength)

    plant(LINEAR, attend=attend, decode=decode)
    case = LinearCase(**SIZE, heads=2, key_dim=4, value_dim=8, delta=True)
    assert failures(LINEAR, case) == {
        f"the gradient of {scalar} through {result}"
        for scalar in ("log_decay", "strength")
        for result in ("out", "memory")
    }
    assert failures(LINEAR, case.replace(length=1), gradients=False) == {"out", "memory"}


def test_one_block_of_a_scan_that_misses_resets_is_found(plant):
    def scan(tokens, a, states, **_):
        right, last = selective_reference.scan(tokens, a, states)
        wrong, _ = selective_reference.scan(tokens._replace(forget=0 * tokens.forget), a, states)
        return right.at[..., -32:].set(wrong[..., -32:]), last

    plant(SELECTIVE, scan=scan)
    case = SelectiveCase(**SIZE, channels=768, state_dim=2)
    assert failures(SELECTIVE, case, gradients=False) == {"out"}


def test_a_fault_in_the_calls_own_tiles_is_found(plant):
    def attend(q, k, v, *rest, interpret, block=1):
        out, moments = taylor_xla.attend(q, k, v, *rest)
        return out.at[:, -1].multiply(block == 1 or q.shape[1:3] != (LENGTH, 2)), moments

    plant(TAYLOR, attend=attend)
    assert errors_of(TAYLOR, PLAIN, False)["out"] < 5e-3
    assert errors_of(TAYLOR, PLAIN, False, Candidate("tpu", (("block", 2),)))["out"] > 0.1


@pytest.mark.parametrize("shape", [(2, 100, 2, 4), (2, 100, 2)])
@pytest.mark.parametrize("factor", [0, 1.5, np.nan])
def test_large_values_do_not_hide_one_wrong_small_token(shape, factor):
    want = np.ones(shape, np.float32)
    want[:, :16] = 30 if len(shape) == 4 else 3
    want[:, :, 0] *= 1e6
    got = want.copy()
    got[1, 70, 1] *= factor
    wrong = float(comparison.local_error(got, want))
    errors = {"right": 1e-3, "wrong": wrong, "also right": 2e-3}
    assert comparison.describe_failure(errors, "bfloat16").endswith("in wrong")


DELTA_RULE = LinearCase(**SIZE, heads=4, key_dim=64, value_dim=64, delta=True)


@pytest.mark.exhaustive
def test_what_a_gates_own_scale_forgives_is_rounding(rounded_matmuls, monkeypatch):
    """Judged a stretch at a time, XLA itself fails with a TPU's matmuls, but not in float32."""
    assert max(errors_of(LINEAR, DELTA_RULE, candidate="xla").values()) < 2e-2

    least_energy = comparison.least_energy
    monkeypatch.setattr(comparison, "least_energy", lambda x, by_head: least_energy(x, False))
    comparison._local_errors.clear_cache()
    try:
        name, error = comparison.worst(errors_of(LINEAR, DELTA_RULE, candidate="xla"))
        wide = errors_of(LINEAR, DELTA_RULE.replace(dtype="float32"), candidate="reference")
    finally:
        comparison._local_errors.clear_cache()
    assert "log_decay" in name and error > 2e-2
    assert wide[name] < 1e-4


@pytest.mark.parametrize(
    "batch, length, heads", [exhaustive(1, 130, 128), (3, 64, 16), exhaustive(1, 2048, 32)]
)
@pytest.mark.slow
def test_no_head_of_many_fails_by_chance(batch, length, heads, rounded_matmuls):
    case = DELTA_RULE.replace(batch=batch, length=length, heads=heads, key_dim=16, value_dim=16)
    assert max(errors_of(LINEAR, case, candidate="xla").values()) < 2e-2


def test_a_call_that_fits_full_attentions_state_by_its_padding_passes():
    sizes = {"heads": 1, "kv_heads": 1, "dim": 8, "value_dim": 8, "slots": 8}
    case = WindowCase(batch=2, length=32, dtype="bfloat16", **sizes, window=None, plain=False)
    assert errors_of(WINDOW, case, False, "xla")["out"] < 2e-2


LONGEST = {("taylor", "hopper"), ("gated taylor", "a100"), ("selective scan", "h100")}


def honest_cases():
    """CI has each operation's fullest call in bfloat16. The rest are exhaustive."""
    compiled = [pytest.mark.compilers, pytest.mark.triton]
    backends = {
        "tpu": [pytest.mark.slow],
        "hopper": [pytest.mark.slow],
        "a100": compiled,
        "h100": compiled,
    }
    for label, dtype, name in itertools.product(SUBJECTS, ("bfloat16", "float32"), backends):
        if name == "hopper" and (label, dtype) != ("taylor", "bfloat16"):
            continue
        # One row has every kind of token. Four heads fill a TPU's blocks where those span heads.
        spanned = label in ("linear", "delta rule", "selective scan") and name == "tpu"
        heads = 4 if spanned else 1 if name == "hopper" or label == "selective scan" else 2
        operation, cases, _ = SUBJECTS[label](Size(1, LENGTH, heads), 64, dtype)
        fullest = [case for case in cases if not case.decodes][-1]
        for index, case in enumerate(cases):
            usual = dtype == "bfloat16" and (case is fullest or case.decodes)
            # The two GPUs run the same Triton kernels, so they take turns.
            usual &= name != ("a100", "h100")[list(SUBJECTS).index(label) % 2]
            # These take minutes, and each operation's own suite holds them to float64.
            usual &= case.decodes or (label, name) not in LONGEST
            marks = backends[name] + ([] if usual else [pytest.mark.exhaustive])
            case = case.replace(batch=3) if case.decodes else case
            yield pytest.param(
                operation, name, case, marks=marks, id=f"{label}-{name}-{dtype}-{index}"
            )


@pytest.mark.parametrize("operation, name, case", list(honest_cases()))
def test_honest_kernels_pass(operation, name, case):
    """With `-rP`, pytest prints each margin."""
    with simulated(operation, name) as keywords:
        candidate, interpret = keywords["implementation"], keywords.get("interpret", False)
        errors = errors_of(operation, case, not case.decodes, candidate, interpret)
    print("worst error: {1:.1e} in {0}".format(*comparison.worst(errors)))
    assert comparison.describe_failure(errors, case.dtype) is None


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", simulated_cases("tpu", "h100"))
@pytest.mark.parametrize("label", ["taylor", "window with state", "delta rule"])
def test_the_other_tiles_that_auto_times_pass(label, name):
    operation, cases, _ = SUBJECTS[label](Size(1, 600, 2), 64, "bfloat16")
    case = [case for case in cases if not case.decodes][-1]
    with simulated(operation, name) as keywords:
        _, *others = operation.candidates(keywords["implementation"], case.replace(batch=8))
        assert others
        for candidate in others:
            errors = errors_of(operation, case, True, candidate, keywords.get("interpret", False))
            assert comparison.describe_failure(errors, case.dtype) is None, candidate
