"""What the kernel suites share: how to run a back end here, and how to compare."""

import contextlib
import functools
import os

import jax
import numpy as np
import pytest

from benchmarks.kernel_report.simulation import simulating
from pallas_kernels.core.chips import target_chip
from pallas_kernels.core.comparison import random_like
from pallas_kernels.core.dispatch import OLDEST_JAX_FOR_FUSED
from pallas_kernels.core.gpus import GPUS
from pallas_kernels.core.precision import relative_error

TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 2e-2}
# The Mosaic GPU interpreter takes wgmma operands from registers only from JAX 0.12.
OLDEST_INTERPRETER = {"hopper": (0, 12)}


# Triton's compiled IR runs in 16 bits, as its interpreter would. The reference computes in float32.
COVERED_ELSEWHERE = {("triton", "float16"), ("reference", "float16"), ("reference", "bfloat16")}


def case(name, dtype, tier="slow"):
    """A suite's parameters. Interpreting a fused kernel is slow, so that case goes to `tier`."""
    marks = [pytest.mark.triton] if name == "triton" else []  # An optional install.
    if os.environ["JAX_PLATFORMS"] == "cpu":
        if (name, dtype) in COVERED_ELSEWHERE:
            marks.append(pytest.mark.exhaustive)
        elif name in ("tpu", "hopper", "triton"):
            marks.append(getattr(pytest.mark, tier))
    return pytest.param(name, dtype, marks=marks)


def exhaustive(*parameters):
    """One more combination of what other cases cover apart, or one too long for `.ci/run`."""
    return pytest.param(*parameters, marks=pytest.mark.exhaustive)


def exhaustive_but(usual, names):
    """All of `names`, of which `.ci/run` has only the `usual` ones."""
    return [name if name in usual else exhaustive(name) for name in names]


def backend_cases(types, tier="slow"):
    """Runs a test on each back end in `types`, in each of its types."""
    cases = [case(name, dtype, tier) for name, dtypes in types.items() for dtype in dtypes]
    return pytest.mark.parametrize("name, dtype", cases)


def on_tpu(*parameters):
    """A case that goes through the TPU compiler."""
    return pytest.param(*parameters, marks=pytest.mark.libtpu)


def options(operation, name):
    """Keywords that run a back end: on its own hardware if present, else interpreted."""
    if name not in operation.fused:
        return {"implementation": name}
    if jax.__version_info__ < OLDEST_JAX_FOR_FUSED:
        pytest.skip("fused kernels need a newer JAX")
    if name == "triton":
        pytest.importorskip("jax_triton", exc_type=ImportError)
    family = target_chip().family
    if family in operation.fused[name]:
        return {"implementation": name}
    if family != "cpu" or jax.__version_info__ < OLDEST_INTERPRETER.get(name, ()):
        pytest.skip(f"{name} cannot be interpreted here")
    return {"implementation": name, "interpret": True}


def simulated_cases(*names):
    """Back ends for `simulated`. A GPU's name stands for Triton's IR, compiled for that GPU."""
    slow = [pytest.mark.slow]
    marks = {"xla": [], "tpu": slow, "hopper": slow}
    compiled = [pytest.mark.compilers, pytest.mark.triton]
    return [pytest.param(name, marks=marks.get(name, compiled)) for name in names]


@contextlib.contextmanager
def simulated(operation, name):
    """Yields the `options` of one of `simulated_cases`."""
    with simulating(name) as keywords:
        yield keywords if name in GPUS else options(operation, name)


def assert_close(got, want, tolerance):
    for index, (a, b) in enumerate(zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)):
        a, b = np.asarray(a).astype(np.float64), np.asarray(b).astype(np.float64)
        assert a.shape == b.shape
        scale = np.abs(b).max()
        # Where the true value is zero, as dq is with one key, the error is absolute.
        error = np.abs(a - b).max() / (scale if scale > 1e-12 else 1)
        assert error < tolerance, f"leaf {index}: relative error {error:.2e}"


def normal(seed, *shapes, dtype="float32"):
    rng = np.random.default_rng(seed)
    return [jax.numpy.asarray(rng.standard_normal(shape), dtype) for shape in shapes]


def visibility(segment_ids):
    """By plain loops: which keys each query may see, and how many real tokens back they are."""
    batch, length = segment_ids.shape
    visible = np.zeros((batch, length, length), bool)
    distance = np.zeros((batch, length, length))
    for b in range(batch):
        document = []
        for i in np.flatnonzero(segment_ids[b]):
            if document and segment_ids[b, document[-1]] != segment_ids[b, i]:
                document = []
            document.append(i)
            visible[b, i, document] = True
            distance[b, i, document] = np.arange(len(document))[::-1]
    return visible, distance


def random_segments(seed, batch, length):
    """Row 0 has long documents and stray padding; later rows have left padding and short ones."""
    rng = np.random.default_rng(seed)
    ids = np.zeros((batch, length), np.int32)
    for b in range(batch):
        changes = rng.random(length) < (1.5 if b == 0 else 5) / length
        ids[b] = (1 + np.cumsum(changes) % 2) * (rng.random(length) > 0.1)
        ids[b, : b * length // (2 * batch + 1)] = 0
    return ids


def in_pieces(attend, arrays, cuts, state, segment_ids=None):
    """Feeds `arrays` to `attend` in pieces, carrying the state."""
    outs = []
    for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
        ids = None if segment_ids is None else segment_ids[:, start:stop]
        out, state = attend(*(x[:, start:stop] for x in arrays), state=state, segment_ids=ids)
        outs.append(out)
    return jax.numpy.concatenate(outs, axis=1), state


def with_gradients(function, arrays, cotangent):
    out, pullback = jax.vjp(function, *arrays)
    return out, pullback(cotangent.astype(out.dtype))


def in_float64(function, arrays, cotangent):
    """The outputs and gradients of `function`, in float64 on the CPU."""
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        arrays, cotangent = jax.tree.map(lambda x: np.asarray(x).astype(float), (arrays, cotangent))
        result = jax.jit(lambda *args: with_gradients(function, *args))(arrays, cotangent)
        assert result[0].dtype == np.float64
        return jax.tree.map(np.asarray, result)


def worst_error(candidate, trusted, *args):
    """The largest error of any output or gradient, relative to the largest value of each."""
    cotangents = random_like(jax.eval_shape(trusted, *args), seed=1)

    def run(function):
        def both_passes(args, cotangents):
            out, pullback = jax.vjp(function, *args)
            return out, pullback(cotangents)

        return jax.tree.leaves(jax.jit(both_passes)(args, cotangents))

    return np.max(list(map(relative_error, run(candidate), run(trusted))))


@functools.cache
def both_passes(function, **keywords):
    """For a function from a dict of arrays and segment ids to a dict of results."""

    def run(inputs, ids, cotangents):
        results, pullback = jax.vjp(lambda x: function(x, ids, **keywords), inputs)
        (gradients,) = pullback(cotangents)
        return results | {f"d_{name}": x for name, x in gradients.items()}

    return jax.jit(run)


def recurrence_errors(ours, recurrence, inputs, ids, results, **keywords):
    """Of each result and each gradient apart, against float64, as a share of its largest value."""
    cotangents = random_like(results, seed=1)
    got = both_passes(ours, **keywords)(inputs, ids, cotangents)
    assert all(got[name].dtype == x.dtype for name, x in results.items())
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        inputs, cotangents = jax.tree.map(lambda x: np.asarray(x, float), (inputs, cotangents))
        want = jax.tree.map(np.asarray, both_passes(recurrence)(inputs, ids, cotangents))
    assert want["out"].dtype == np.float64
    return {
        # Below float32's least number, zero is the right answer.
        name: np.abs(np.asarray(got[name], float) - x).max() / max(np.abs(x).max(), 1e-30)
        for name, x in want.items()
    }


def assert_within_tolerance(errors, dtype):
    assert not {name: e for name, e in errors.items() if not e < TOLERANCE[np.dtype(dtype).name]}
