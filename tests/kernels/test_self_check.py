"""The self-check must find faults planted in a back end, and pass honest kernels."""

import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.core import comparison, dispatch
from pallas_kernels.linear import reference as linear_reference
from pallas_kernels.linear import self_check as linear_check
from pallas_kernels.linear.api import LINEAR
from pallas_kernels.selective import reference as selective_reference
from pallas_kernels.selective import self_check as selective_check
from pallas_kernels.selective.api import SELECTIVE
from pallas_kernels.taylor import reference as taylor_reference
from pallas_kernels.taylor import self_check as taylor_check
from pallas_kernels.taylor.api import TAYLOR
from pallas_kernels.window import reference as window_reference
from pallas_kernels.window import self_check as window_check
from pallas_kernels.window.api import WINDOW
from tests.kernels.backends import options

LENGTH = 150


@pytest.fixture
def plant(monkeypatch):
    """Puts functions in the place of an operation's TPU back end."""
    monkeypatch.setattr(dispatch, "OLDEST_JAX_FOR_FUSED", ())

    def install(operation, **functions):
        backend = types.SimpleNamespace(unsupported=lambda *_: None, **functions)
        monkeypatch.setitem(sys.modules, f"{operation.package}.tpu", backend)

    return install


def failures(errors):
    return {name for name, error in errors.items() if not error < comparison.TOLERANCE["bfloat16"]}


def taylor_failures(precise=False, gated=False):
    case = 4, 8, "bfloat16", precise, gated
    return failures(
        taylor_check.measure_errors("tpu", "reference", *case, interpret=True, length=LENGTH)
    )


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
    def attend(q, k, v, moments, *rest, **_):
        k = scale_gradient(k, 0) if moments is None else k
        out, moments = taylor_reference.attend(q, k, v, moments, *rest)
        return wrong_without_gradients(out), moments

    plant(TAYLOR, attend=attend)
    assert taylor_failures() == {
        "the gradient of k through out, in a plain call",
        *(
            f"out without gradients, in {call}"
            for call in ("a plain call", "a call with state", "decoding")
        ),
    }


def test_late_negated_gradients_and_a_state_without_gradient_are_each_named(plant):
    def attend(q, k, v, moments, *rest, **_):
        if moments is None:
            k, v = (scale_gradient(x, -1, start=64) for x in (k, v))
        else:
            moments = moments._replace(denominator=jax.lax.stop_gradient(moments.denominator))
        return taylor_reference.attend(q, k, v, moments, *rest)

    plant(TAYLOR, attend=attend)
    assert taylor_failures() == {
        "the gradient of k through out, in a plain call",
        "the gradient of v through out, in a plain call",
        "the gradient of denominator through out, in a call with state",
        "the gradient of denominator through the new denominator, in a call with state",
    }


def test_missed_resets_are_found(plant):
    def attend(q, k, v, moments, documents, log_decay, **_):
        if documents is not None:
            # Decoding misses every reset, and a longer call only the one at a chunk's edge.
            documents = jnp.minimum(documents, int(q.shape[1] > 1))
        return taylor_reference.attend(q, k, v, moments, documents, log_decay)

    plant(TAYLOR, attend=attend)
    found = taylor_failures()
    assert {"out, in a call with state", "the new numerator, in a call with state"} <= found
    assert "the new denominator without gradients, in decoding" in found
    assert not any("plain" in name for name in found)


def test_a_rounded_state_passes_as_a_default_kernel_but_not_as_a_precise_one(plant):
    def attend(q, k, v, moments, *rest, **_):
        rounded = jax.tree.map(lambda x: jax.lax.reduce_precision(x, 8, 7), moments)
        return taylor_reference.attend(q, k, v, rounded, *rest)

    plant(TAYLOR, attend=attend)
    assert not taylor_failures()
    assert "out, in a call with state" in taylor_failures(precise=True)


def test_a_windows_late_gradient_and_missed_reset_are_found(plant):
    def attend(q, k, v, documents, window, **_):
        if documents is None:
            k = scale_gradient(k, 0.9, start=LENGTH - 10)
        else:
            documents = jnp.minimum(documents, 0)
        return window_reference.attend(q, k, v, documents, window)

    def found(plain):
        case = 8, 8, "bfloat16", plain
        return failures(
            window_check.measure_errors("tpu", "reference", *case, interpret=True, length=LENGTH)
        )

    plant(WINDOW, attend=attend, decode=window_reference.decode)
    assert found(plain=True) == {
        f"the gradient of k through out, in {call}" for call in ("full attention", "a window")
    }
    assert "out, in a call with state" in found(plain=False)


def test_a_forget_gate_without_gradient_is_named(plant):
    def attend(*inputs, **options):
        *rest, gate = inputs
        return taylor_reference.attend(*rest, jax.lax.stop_gradient(gate))

    plant(TAYLOR, attend=attend)
    found = taylor_failures(gated=True)
    assert found and all(name.startswith("the gradient of log_decay") for name in found)


def test_a_wrong_gradient_of_the_strength_and_a_decode_that_never_forgets_are_named(plant):
    def attend(q, k, v, memory, gate, strength, **_):
        strength = scale_gradient(strength[..., None], 0.9, start=LENGTH - 20)[..., 0]
        return linear_reference.attend(q, k, v, memory, gate, strength)

    def decode(q, k, v, memory, gate, strength, **_):
        return linear_reference.attend(q, k, v, memory, 0 * gate, strength)

    plant(LINEAR, attend=attend, decode=decode)
    case = 4, 8, "bfloat16", True
    errors = linear_check.measure_errors("tpu", "reference", *case, interpret=True, length=LENGTH)
    assert failures(errors) == {
        name
        for result in ("out", "the new memory")
        for name in (
            f"the gradient of strength through {result}, in a call with state",
            f"{result} without gradients, in decoding",
        )
    }


def test_one_block_of_a_scan_that_misses_resets_is_found(plant):
    def scan(tokens, a, states, **_):
        right, last = selective_reference.scan(tokens, a, states)
        wrong, _ = selective_reference.scan(tokens._replace(forget=0 * tokens.forget), a, states)
        return right.at[..., -32:].set(wrong[..., -32:]), last

    plant(SELECTIVE, scan=scan)
    case = 2, "bfloat16"
    errors = selective_check.measure_errors("tpu", "reference", *case, interpret=True, length=140)
    assert "out, in a call with state" in failures(errors)
    assert not any("plain" in name for name in failures(errors))


@pytest.mark.parametrize("factor", [0, 1.2, np.nan])
def test_large_values_do_not_hide_one_wrong_small_token(factor):
    want = np.ones((2, 100, 2, 4))
    want[:, :16] = 30
    want[:, :, 0] *= 1e6
    got = want.copy()
    got[1, 70, 1] *= factor
    errors = {"right": 1e-3, "wrong": comparison.local_error(got, want), "also right": 2e-3}
    assert comparison.describe_failure(errors, "bfloat16").endswith("in wrong")


@pytest.mark.slow
@pytest.mark.parametrize(
    "operation, name, case",
    [
        pytest.param(TAYLOR, "tpu", (16, 16, "bfloat16", False), id="taylor-tpu"),
        pytest.param(TAYLOR, "hopper", (16, 16, "bfloat16", False), id="taylor-hopper"),
        pytest.param(TAYLOR, "tpu", (16, 16, "bfloat16", False, True), id="gated-taylor-tpu"),
        pytest.param(WINDOW, "tpu", (16, 16, "bfloat16", False), id="window-tpu"),
        pytest.param(LINEAR, "tpu", (64, 64, "bfloat16", True), id="delta-rule-tpu"),
        pytest.param(SELECTIVE, "tpu", (8, "bfloat16"), id="selective-tpu"),
    ],
)
def test_honest_kernels_pass_with_a_margin(operation, name, case):
    interpret = options(operation, name).get("interpret", False)
    errors = operation.load("self_check").measure_errors(
        name, "xla", *case, interpret=interpret, length=LENGTH
    )
    assert comparison.worst(errors)[1] < comparison.TOLERANCE["bfloat16"] / 2
