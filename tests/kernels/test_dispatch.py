"""How `auto` chooses, with stand-ins for devices, back ends and the clock."""

import errno
import functools
import os
import signal
import sys
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from based_jax.system import preemption
from pallas_kernels import (
    choose_linear,
    choose_taylor,
    choose_window,
    errors,
    init_window_state,
    taylor_attention,
    window_attention,
)
from pallas_kernels.core import (
    chips,
    comparison,
    dispatch,
    settings,
    timing,
    trials,
    tuning,
    verdicts,
)
from pallas_kernels.core.candidates import Candidate
from pallas_kernels.core.gradients import with_gradient_of
from pallas_kernels.errors import DeviceLost, UserError
from pallas_kernels.taylor import self_check
from pallas_kernels.taylor.api import TaylorCase
from pallas_kernels.window.api import WINDOW
from tests.kernels import stand_ins
from tests.kernels.backends import exhaustive

pytestmark = pytest.mark.skipif(
    jax.__version_info__ < dispatch.OLDEST_JAX_FOR_FUSED or jax.default_backend() != "cpu",
    reason="needs the fused kernels, and no real accelerator",
)
Q, V = (jax.ShapeDtypeStruct((1, 8, 2, n), jnp.bfloat16) for n in (16, 64))
X = np.random.default_rng(0).standard_normal((1, 16, 1, 2), np.float32)
MEASURE_SECONDS, MEASURE_ERRORS = timing.measure_seconds, comparison.measure_errors


def compiling_for(kind, platform):
    device = jax.sharding.AbstractDevice(kind, 1, platform)
    mesh = jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


def restart():
    """Forgets what only the process knows."""
    tuning.fastest_right.cache_clear()
    errors.warn_once.cache_clear()
    settings._decisions.clear()


@pytest.fixture(autouse=True)
def fresh_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    restart()
    yield
    restart()


@pytest.fixture
def device(monkeypatch):
    """Installs back ends that take the given seconds, and lists the trials. XLA takes one."""
    tried, times = [], {"xla": 1.0}

    def seconds(problem, candidate, case, gradients):
        tried.append(("time", str(candidate), gradients))
        jax.eval_shape(lambda: problem.call(case, *problem.draw(case), implementation=candidate))
        return times.get(str(candidate), 5.0)

    def check(problem, candidate, case, gradients):
        tried.append(("check", str(candidate), gradients))
        return MEASURE_ERRORS(problem, candidate, case, gradients)

    def install(**seconds):
        times.update(seconds)
        names = [name for name in seconds if " " not in name]
        stand_ins.install({name: name for name in names}, monkeypatch.setitem)
        return tried

    monkeypatch.setattr(timing, "measure_seconds", seconds)
    monkeypatch.setattr(comparison, "measure_errors", check)
    return install


def chosen(x=X, **options):
    return choose_taylor(x, x, **options).implementation


@pytest.mark.parametrize(
    "kind, platform, want",
    [
        ("cpu", "cpu", "xla"),
        ("TPU v5 lite", "tpu", "tpu"),
        ("NVIDIA H100 80GB HBM3", "gpu", "hopper"),
    ],
)
def test_nothing_is_measured_on_a_cpu_or_for_an_absent_chip(kind, platform, want, device, tmp_path):
    tried = device()
    with compiling_for(kind, platform):
        assert choose_taylor(Q, V).implementation == want
    assert not tried and not list(tmp_path.iterdir())


def test_a_named_kernel_without_its_device_raises():
    with pytest.raises(ValueError, match="set interpret"):
        choose_taylor(Q, V, implementation="tpu")


@pytest.mark.parametrize("kind, version", [("Tesla T4", "7.5"), ("AMD Instinct MI300X", "gfx942")])
def test_a_gpu_before_ampere_is_refused(kind, version, monkeypatch):
    gpu = types.SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=version)
    monkeypatch.setattr(jax, "local_devices", lambda **_: [gpu])
    assert choose_window(V, V, V).implementation == "xla"
    with pytest.raises(UserError, match=f"from Ampere on, and this is {kind}"):
        choose_window(V, V, V, implementation="cudnn")
    gpu.compute_capability = "8.6"
    assert choose_window(V, V, V, implementation="cudnn").implementation == "cudnn"


def test_the_fastest_that_is_right_is_taken(device):
    tried = device(slow=2.0, wrong=0.1, raising=0.2, honest=0.5, rounding=0.6)
    with pytest.warns(UserWarning) as warned:
        choice = choose_taylor(X, X)
    assert choice.implementation == "honest"
    assert "honest took 500 ms" in choice.reason and "not wrong: it failed its" in choice.reason
    assert [name for trial, name, _ in tried if trial == "check"] == ["wrong", "honest"]
    raising, wrong = (str(warning.message) for warning in warned)
    assert "the compiler refuses it" in raising and "self-check" in wrong


def test_xla_is_taken_when_it_is_faster_and_nothing_is_said(device, recwarn):
    tried = device(honest=1.01)
    assert chosen() == "xla"
    assert not recwarn and {trial for trial, *_ in tried} == {"time"}


def test_a_real_kernel_with_no_device_behind_it_fails_and_xla_runs(monkeypatch):
    monkeypatch.setattr(chips, "chip_of", lambda _: chips.Chip("tpu", "TPU v5 lite", True))
    q, v = jnp.ones(Q.shape, Q.dtype), jnp.ones(V.shape, V.dtype)
    with pytest.warns(UserWarning, match="without tpu: its trial raised") as warned:
        out, _ = jax.jit(lambda *x: taylor_attention(*x))(q, q, v)
    assert len(warned) == 1 and (out == 1).all()


def test_other_tiles_are_timed_checked_and_run_on_a_large_call(device, monkeypatch, recwarn):
    tried = device(honest=0.9, **{"honest block=2": 0.5})
    backend = sys.modules["pallas_kernels.taylor.honest"]
    backend.TILES, attend, blocks = [{"block": 0}, {"block": 2}], backend.attend, []
    assert "block" not in choose_taylor(X, X).reason

    monkeypatch.setattr(dispatch, "FEWEST_TOKENS_TO_TUNE", 32)
    x = np.concatenate([X, X])
    assert chosen(x) == "honest" and tried[-1] == ("check", "honest block=2", False)
    backend.attend = lambda *args, **kw: blocks.append(kw.get("block")) or attend(*args, **kw)
    taylor_attention(x, x, x)
    assert blocks == [2] and not recwarn


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_gradients_are_tried_only_when_they_are_taken(wrap, device):
    tried = device(backwards=0.5)

    def loss(x, implementation="auto"):
        return jnp.sin(taylor_attention(x, x, x, implementation=implementation)[0]).sum()

    with settings.record_uses() as uses:
        wrap(lambda x: loss(x))(X)
    assert str(uses) == "taylor on backwards" and not any(gradients for *_, gradients in tried)

    with settings.record_uses() as uses, pytest.warns(UserWarning, match="the gradient of"):
        got = jax.grad(wrap(lambda x: loss(x)))(X)
    assert str(uses) == "taylor on xla"
    np.testing.assert_allclose(got, jax.grad(loss)(X, "xla"), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("seconds", [0.5, exhaustive(2.0)])
@pytest.mark.slow
def test_a_gradient_passes_through_vmap_remat_and_a_state(seconds, device, monkeypatch):
    """`rounding` has a `custom_vjp`, as a real kernel does, and the window's state has integers."""
    device(rounding=seconds)

    def attend(q, k, v, documents, window, **_):
        plain = functools.partial(WINDOW.load("xla").attend, window=window)
        return with_gradient_of(plain, plain)(q, k, v, documents)

    backend = types.SimpleNamespace(unsupported=lambda *_: None, attend=attend)
    monkeypatch.setitem(sys.modules, "pallas_kernels.window.rounding", backend)
    monkeypatch.setitem(WINDOW.fused, "rounding", ("cpu",))

    def loss(x, name):
        keywords = {"implementation": name, "segment_ids": 1 + np.arange(16)[None] // 9}
        y, _ = taylor_attention(x, x, x, **keywords)
        state = init_window_state(1, 1, 2, window=4)
        y, state = window_attention(y, x, x, window=4, state=state, **keywords)
        return jnp.sin(y).sum() + state.ring.keys.sum() * state.ring.length[0]

    def gradient(name):
        each = jax.vmap(jax.checkpoint(lambda x: loss(x, name)))
        return jax.jit(jax.grad(lambda xs: each(xs).sum()))(np.stack([X, -X]))

    with settings.record_uses() as uses:
        got = gradient("auto")
    assert uses.backends() == ["rounding" if seconds < 1 else "xla"]
    np.testing.assert_allclose(got, gradient("xla"), rtol=1e-4, atol=1e-5)


def test_forward_mode_works_where_xla_is_taken(device):
    device(honest=2.0)
    got, want = (
        jax.jvp(lambda x, name=name: taylor_attention(x, x, x, implementation=name)[0], (X,), (X,))
        for name in ("auto", "xla")
    )
    np.testing.assert_allclose(got, want, rtol=1e-5)


def test_a_second_start_runs_no_trial_unless_something_has_changed(device, monkeypatch, tmp_path):
    tried = device(honest=0.5)
    assert chosen() == "honest"
    first = list(tried)

    def trials_of_a_new_start(x=X):
        restart()
        tried.clear()
        assert chosen(x) == "honest"
        return tried

    assert trials_of_a_new_start() == []
    assert trials_of_a_new_start(X[:, :13]) == [("check", "honest", False)]
    for path in tmp_path.rglob("*.json"):
        path.write_text(path.read_text()[:20])
    assert trials_of_a_new_start() == first
    monkeypatch.setattr(verdicts, "_setting", lambda: "another")
    assert trials_of_a_new_start() == first


def test_verdicts_are_kept_by_device_versions_and_source(monkeypatch, tmp_path):
    setting, seen = verdicts._setting.__wrapped__, set()
    gpu = types.SimpleNamespace(device_kind="A", client=types.SimpleNamespace(platform_version="1"))
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    monkeypatch.setattr(verdicts, "__file__", str(tmp_path / "core" / "verdicts.py"))
    monkeypatch.setattr(verdicts, "source_digest", verdicts.source_digest.__wrapped__)
    monkeypatch.syspath_prepend(tmp_path)
    (package := tmp_path / "nvidia_cudnn_cu99-1.dist-info").mkdir()
    changes = [
        lambda: (package / "METADATA").write_text("Name: nvidia-cudnn-cu99\nVersion: 1\n"),
        lambda: (package / "METADATA").write_text("Name: nvidia-cudnn-cu99\nVersion: 2\n"),
        lambda: setattr(gpu, "device_kind", "B"),
        lambda: setattr(gpu.client, "platform_version", "2"),
        lambda: (tmp_path / "kernel.py").write_text("x = 1"),
        lambda: (tmp_path / "kernel.py").write_text("x = 2"),
    ]
    for change in changes:
        change()
        seen |= {setting(), setting()}
    assert len(seen) == len(changes)


def test_a_cache_that_cannot_be_written_costs_only_time(device, monkeypatch, tmp_path):
    device(honest=0.5)
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="cannot keep verdicts") as warned:
        assert chosen() == "honest"
    assert len(warned) == 1


def failing_once(monkeypatch, action):
    """The stand-in's first timing does `action`."""
    seconds, actions = timing.measure_seconds, [action]

    def measure(problem, candidate, *rest):
        if candidate.backend == "honest" and actions:
            actions.pop()()
        return seconds(problem, candidate, *rest)

    monkeypatch.setattr(timing, "measure_seconds", measure)


def raises(message):
    def action():
        raise RuntimeError(message)

    return action


@pytest.mark.filterwarnings("ignore:taylor goes on")
@pytest.mark.parametrize(
    "message, then",
    [
        ("RESOURCE_EXHAUSTED: Out of memory", "honest"),
        ("CUDA_ERROR_OUT_OF_MEMORY", "honest"),
        ("no such opcode", "xla"),
    ],
)
def test_only_a_full_memory_is_tried_again(message, then, device, monkeypatch):
    device(honest=0.5)
    failing_once(monkeypatch, raises(message))
    assert chosen() == "xla"
    restart()
    assert chosen() == then
    assert chosen(X[:, :13]) == "honest"


def test_a_fault_that_spoils_the_device_ends_the_process_once(device, monkeypatch, tmp_path):
    device(honest=0.5)
    failing_once(monkeypatch, raises("an illegal memory access"))
    with monkeypatch.context() as dead, pytest.raises(DeviceLost, match="illegal memory access"):
        dead.setattr(jax, "block_until_ready", lambda _: raises("the context is dead")())
        chosen()
    restart()
    with pytest.warns(UserWarning, match="hung or crashed; delete") as warned:
        assert chosen(np.concatenate([X, X])) == "xla"
    (mark,) = tmp_path.rglob("*.unfinished")
    assert str(mark) in str(warned[0].message)
    mark.unlink()
    restart()
    assert chosen() == "honest"


def test_another_process_in_its_trial_has_not_crashed():
    with verdicts.on_trial("kernel"):
        assert verdicts.unfinished_trial("kernel") is None
    with pytest.raises(KeyboardInterrupt), verdicts.on_trial("kernel"):
        raise KeyboardInterrupt
    assert verdicts.unfinished_trial("kernel") and not verdicts.unfinished_trial("another")


def test_without_a_lock_that_reaches_it_only_a_silent_mark_is_a_crash(monkeypatch):
    with pytest.raises(DeviceLost), verdicts.on_trial("kernel"):
        raise DeviceLost
    mark = verdicts.unfinished_trial("kernel")

    def no_locks(file, shared):
        raise OSError(errno.ENOSYS, "no locks")

    for change in (verdicts, "_lock", no_locks), (verdicts, "_host", lambda: "another"):
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(*change)
            os.utime(mark)
            assert verdicts.unfinished_trial("kernel") is None
            os.utime(mark, (0, 0))
            assert verdicts.unfinished_trial("kernel") == mark


def test_a_running_trial_renews_its_mark(monkeypatch, tmp_path):
    monkeypatch.setattr(verdicts, "HEARTBEAT_SECONDS", 0.01)
    with verdicts.on_trial("kernel"):
        (mark,) = tmp_path.rglob("*.unfinished")
        os.utime(mark, (0, mark.stat().st_mtime))
        for _ in range(6000):
            if mark.stat().st_atime == 0:
                threading.Event().wait(0.01)
        assert mark.stat().st_atime > 0


def test_a_trial_after_sigterm_is_not_blamed_for_the_kill(tmp_path):
    with preemption.listening():
        signal.raise_signal(signal.SIGTERM)
        with verdicts.on_trial("kernel"):
            assert not list(tmp_path.rglob("*.unfinished"))
    with verdicts.on_trial("kernel"):
        assert list(tmp_path.rglob("*.unfinished"))


def test_a_crash_at_one_shape_leaves_those_that_have_passed(device):
    device(honest=0.5)
    assert chosen() == "honest"
    with pytest.raises(DeviceLost), verdicts.on_trial("taylor-honest"):
        raise DeviceLost
    restart()
    assert chosen() == "honest"
    with pytest.warns(UserWarning, match="hung or crashed"):
        assert chosen(X[:, :13]) == "xla"


def test_ctrl_c_in_a_trial_that_then_ends_bars_nothing(device, monkeypatch):
    device(honest=0.5)
    heard = threading.Event()
    monkeypatch.setattr(trials, "print", lambda text, **_: "Ctrl" in text and heard.set(), False)

    def interrupt():
        threading.Event().wait(0.5)
        os.kill(os.getpid(), signal.SIGINT)
        heard.wait(60)

    failing_once(monkeypatch, interrupt)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        chosen()
    signal.signal(signal.SIGINT, handler)
    assert chosen() == "honest"


def test_recorded_choices_stand_while_they_are_right(device, monkeypatch):
    tried = device(honest=0.5, rounding=0.9, wrong=2.0)
    with settings.following({}) as record:
        assert chosen() == "honest"
    (call,) = record
    attend = jax.jit(lambda x: taylor_attention(x, x, x)[0])
    fastest = attend(X)
    tried.clear()
    with settings.following({call: "rounding"}):
        assert not np.array_equal(attend(X), fastest)
    assert tried == [("check", "rounding", False)]
    with settings.following({call: "xla"}):
        assert chosen() == "xla"
    for gone in "wrong", "honest block=7":
        with settings.following({call: gone}) as record, pytest.warns(UserWarning) as warned:
            assert chosen() == "honest"
        assert dict(record) == {call: "honest"} and "rounding will differ" in str(warned[1].message)
    monkeypatch.setenv("PALLAS_KERNELS", "xla")
    for before, after in ({}, "xla"), ({call: "rounding"}, "rounding"):
        restart()
        with settings.following(before) as record, pytest.warns(UserWarning):
            assert chosen() == "xla"
        assert dict(record) == {call: after}


def test_a_probe_and_the_variable_turn_every_fused_kernel_off(device, monkeypatch):
    tried = device(honest=0.5)
    with settings.probing():
        assert chosen() == "xla"
    monkeypatch.setenv("PALLAS_KERNELS", "xla")
    with pytest.warns(UserWarning, match="PALLAS_KERNELS is xla") as warned:
        assert chosen() == choose_linear(X, X).implementation == "xla"
    assert not tried and len(warned) == 1
    assert chosen(implementation="honest") == "honest"
    monkeypatch.setenv("PALLAS_KERNELS", "off")
    with pytest.raises(UserError, match="PALLAS_KERNELS is 'off'; set it to one of auto, xla"):
        chosen()


def test_auto_says_once_what_a_setting_costs(recwarn):
    with compiling_for("TPU v5 lite", "tpu"):
        choices = [choose_taylor(Q.update(shape=(1, 8, 2, n)), V) for n in (8, 12, 32, 48, 48)]
    assert [name for name, _ in choices] == ["tpu", "tpu", "tpu", "xla", "xla"]
    assert choices[-1].reason.startswith("not tpu:")
    (warning,) = recwarn
    assert "width at most 32" in str(warning.message)


@pytest.mark.parametrize("lacking", ["the `triton` extra", "Python 3.12"])
def test_auto_says_once_what_a_missing_package_costs(lacking, monkeypatch, recwarn):
    for operation in "linear", "window":
        monkeypatch.setitem(sys.modules, f"pallas_kernels.{operation}.triton", None)
    if lacking == "Python 3.12":
        monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with compiling_for("NVIDIA A100-SXM4-80GB", "gpu"):
        assert choose_linear(V, V).implementation == choose_linear(Q, V).implementation == "xla"
    (warning,) = recwarn
    assert lacking in str(warning.message)


@pytest.mark.parametrize("length, gradients", [(16, False), (16, True), (1, False)])
def test_the_clock_waits_for_the_kernel(length, gradients, monkeypatch):
    """A clock that only the kernel moves, by a second for each call."""
    now = [0.0]
    monkeypatch.setitem(stand_ins.ON_THE_DEVICE, "slow", lambda: now.append(now[-1] + 1))
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: now[-1]))
    stand_ins.install({"slow": "slow"}, monkeypatch.setitem)
    sizes = {"batch": 1, "length": length, "heads": 1, "dim": 2, "value_dim": 2}
    case = TaylorCase(**sizes, dtype="float32", state=True)
    assert MEASURE_SECONDS(self_check, Candidate("slow"), case, gradients) == 1
