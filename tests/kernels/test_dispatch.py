"""How `auto` chooses, with stand-ins for devices and self-checks."""

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import choose_taylor, taylor_attention
from pallas_kernels.core import dispatch
from pallas_kernels.taylor import api, self_check

pytestmark = pytest.mark.skipif(
    jax.__version_info__ < dispatch.OLDEST_JAX_FOR_FUSED or jax.default_backend() != "cpu",
    reason="needs the fused kernels, and no real accelerator",
)
Q, V = (jax.ShapeDtypeStruct((1, 8, 2, n), jnp.bfloat16) for n in (16, 64))


def compiling_for(kind, platform):
    device = jax.sharding.AbstractDevice(kind, 1, platform)
    mesh = jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


@pytest.fixture
def tpu_present(monkeypatch):
    monkeypatch.setattr(dispatch, "target_chip", lambda: dispatch.Chip("tpu", "TPU v5 lite", True))
    api.TAYLOR.verdicts.clear()
    yield
    api.TAYLOR.verdicts.clear()


@pytest.mark.parametrize(
    "kind, platform, want",
    [
        ("cpu", "cpu", "xla"),
        ("TPU v5 lite", "tpu", "tpu"),
        ("NVIDIA H100 80GB HBM3", "gpu", "hopper"),
    ],
)
def test_auto_follows_the_platform_being_compiled_for(kind, platform, want):
    with compiling_for(kind, platform):
        assert choose_taylor(Q, V).implementation == want


def test_auto_says_why_it_fell_back():
    with compiling_for("TPU v5 lite", "tpu"):
        choice = choose_taylor(Q.update(shape=(1, 8, 2, 5)), V)
    assert choice.implementation == "xla"
    assert choice.reason.startswith("not tpu:")


def test_a_named_kernel_without_its_device_raises():
    with pytest.raises(ValueError, match="set interpret"):
        choose_taylor(Q, V, implementation="tpu")


def test_a_kernel_that_fails_its_check_warns_once_and_xla_runs(tpu_present):
    # There is no TPU behind the stand-in, so the real self-check really fails.
    q, v = jnp.ones(Q.shape, Q.dtype), jnp.ones(V.shape, V.dtype)
    with pytest.warns(UserWarning, match="failed its self-check") as warned:
        out, _ = jax.jit(taylor_attention)(q, q, v)
        choice = choose_taylor(Q, V)
    assert len(warned) == 1
    assert choice.implementation == "xla"
    assert (out == 1).all()


def test_the_check_runs_once_and_outside_the_trace(tpu_present, monkeypatch):
    checked = []
    monkeypatch.setattr(
        self_check, "find_failure", lambda *_: checked.append(float(jnp.ones(2).sum()))
    )
    choices = []
    for _ in range(2):
        jax.make_jaxpr(lambda: choices.append(choose_taylor(Q, V).implementation))()
    assert (checked, choices) == ([2.0], ["tpu", "tpu"])


def test_the_precise_kernel_has_a_verdict_of_its_own(tpu_present, monkeypatch):
    monkeypatch.setattr(self_check, "find_failure", lambda *case: "wrong" if case[-2] else None)
    assert choose_taylor(Q, V).implementation == "tpu"
    with pytest.warns(UserWarning, match="failed its self-check"):
        assert choose_taylor(Q, V, precise=True).implementation == "xla"


def test_auto_says_once_that_a_feature_width_is_not_fused(monkeypatch, recwarn):
    monkeypatch.setattr(dispatch, "target_chip", lambda: dispatch.Chip("tpu", "TPU v5 lite", False))
    api.TAYLOR.warned.clear()
    names = [choose_taylor(Q.update(shape=(1, 8, 2, n)), V)[0] for n in (8, 24, 32, 48, 48)]
    assert names == ["tpu", "tpu", "tpu", "xla", "xla"]
    (warning,) = recwarn
    assert "width 8, 16, 24 or 32" in str(warning.message)
