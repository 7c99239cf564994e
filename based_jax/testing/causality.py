"""Looks for an output that depends on a later token, by changing the tokens after a cut."""

import bisect
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from based_jax.testing.cases import Raised
from based_jax.testing.subject import (
    Subject,
    name_of,
    normal,
    on_one_device,
    small_subject,
    tame_level,
)

SHORT, LEAST_CUTS = 256, 8
# Array elements to compute in one search. Counting them, and not seconds, makes all hosts agree.
WORK = 1e9
Outputs = Callable[[np.ndarray], np.ndarray]


class Peek(NamedTuple):
    position: int
    token: int
    change: float

    def __str__(self) -> str:
        size = f"by {self.change:.2g} of the largest output"
        return (
            f"the output at position {self.position} "
            f"{f'changes {size}' if math.isfinite(self.change) else 'is no longer finite'} "
            f"when the later token at position {self.token} is changed"
        )


def find_peek(
    outputs: Outputs, x: np.ndarray, cuts: Iterable[int], tolerance: float
) -> Peek | None:
    """Changes the first row of `x` from each cut on. `outputs` gives that row's, [time, ...]."""
    before = outputs(x)
    # Larger and off centre, so that a maximum or a mean over time moves too.
    other = 1.5 * normal(1, *x.shape[1:]) + 0.5

    def changes(start: int, stop: int | None = None) -> np.ndarray:
        changed = x.copy()
        changed[0, start:stop] = other[start:stop]
        after = outputs(changed)
        finite = np.isfinite(before), np.isfinite(after)
        scale = abs(before[finite[0]]).max(initial=1e-30)
        # An FFT spreads the rounding of its largest output over all of them.
        scale = np.clip(abs(after[finite[1]]).max(initial=0), scale, 10 * scale)
        with np.errstate(invalid="ignore"):
            change = np.where(finite[0] & finite[1], abs(after - before) / scale, 0)
        return np.where(finite[0] == finite[1], change, np.inf)[:start].reshape(start, -1).max(1)

    def fails(cut: int) -> bool:
        return bool(changes(cut).max() > tolerance)

    if (cut := next(filter(fails, cuts), None)) is None:
        return None
    # What is seen across one edge of a chunk is seen across the first, which divides it.
    earlier = (n for n in range(1, cut) if n <= 32 or cut % n == 0)
    cut = next(filter(fails, earlier), cut)
    position = int((changes(cut) > tolerance).argmax())
    tokens = range(position + 1, len(before))

    def change(token: int) -> float:
        return changes(position + 1, token + 1)[position]

    token = tokens[bisect.bisect(tokens[:-1], False, key=lambda t: bool(change(t) > tolerance))]
    return Peek(position, token, change(token))


@functools.cache
def cuts_by_promise(length: int) -> Sequence[int]:
    """Every cut, led by a few that between them lie on the edge of a chunk of any likely size."""
    leading = [1, 1 << (length - 1).bit_length() - 1, length - 1]
    cuts, sizes = np.arange(1, length), np.arange(2, min(length, 257))
    on_edge = cuts[:, None] % sizes == 0
    worth = 1 / sizes * np.where(sizes % 8, 1, 8)
    while worth.any():
        best = (on_edge @ worth).argmax()
        leading.append(int(cuts[best]))
        worth = np.where(on_edge[best], 0, worth)
    return list(dict.fromkeys([*leading, *range(1, length)]))


def work_of(jaxpr: Any) -> float:
    """About how many array elements a traced function computes."""
    total = 0.0
    for equation in jaxpr.eqns:
        size = sum(getattr(out.aval, "size", 0) for out in equation.outvars)
        if equation.primitive.name == "dot_general":
            axes = equation.params["dimension_numbers"][0][0]
            size *= 1 + math.prod(equation.invars[0].aval.shape[axis] for axis in axes) / 32
        inner = sum(map(work_of, jaxprs_in_params(equation.params)))
        repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
        total += 100 + size + repeats * inner
    return total


def causality_fault(config: Any, width: int, length: int) -> str | None:
    """None if the mixer or model is causal as training calls it, or else a sentence with the case.

    It tries a narrow copy on one device of this host: at every cut of a short sequence, and at the
    likeliest of one of `length` tokens, or of as many as it can afford. A mixer that it cannot
    run gets a sentence too.
    """
    name, length, raised = name_of(config), max(length, 2), []
    lengths = sorted({min(length, SHORT), length})
    with on_one_device():
        for tokens in lengths:
            try:
                subject = small_subject(config, tokens, width, training=True)
                if found := search(subject, tokens):
                    return f"{name} is not causal: {found}."
            except Exception as error:
                raised.append(Raised(f"in {tokens} tokens", error))
    if len(raised) == len(lengths):
        return f"{name} could not be checked for causality: {raised[-1]}."
    return None


def search(subject: Subject, length: int) -> str | None:
    noise = subject.noise()

    # The weights are drawn in here too, so that there is one program to compile.
    @jax.jit
    def both(seed: Any, noise: Any, level: Any, x: jax.Array, ids: jax.Array) -> jax.Array:
        arrays = subject.arrays(seed, noise, level)
        outputs = [subject.call(arrays, x)[0][0]]
        with contextlib.suppress(Exception):  # One that refuses ids can train without them.
            outputs.append(subject.call(arrays, x, None, ids)[0][0])
        return jax.numpy.stack(outputs)

    while True:
        x, ids = normal(0, 1, length, subject.width), np.ones((1, length), np.int32)
        work = work_of(both.trace(0, noise, np.ones(2, np.float32), x, ids).jaxpr.jaxpr)
        if LEAST_CUTS * work <= WORK or length <= 2 * SHORT:
            break
        length = max(2 * SHORT, length >> max(1, int(math.log(LEAST_CUTS * work / WORK, 4))))
    level = tame_level(lambda level, x: both(0, noise, level, x, ids), x)

    def outputs(x: np.ndarray) -> np.ndarray:
        return np.asarray(both(0, noise, level, x, ids), np.float32).swapaxes(0, 1)

    cuts = cuts_by_promise(length)[: int(np.clip(WORK / work, LEAST_CUTS, SHORT))]
    # Wider than `check_mixer`'s tolerance, since rounding must never stop a run.
    if peek := find_peek(outputs, x, cuts, 1e-4):
        return f"in {length} tokens, {peek}"
    # Packed documents take paths of their own, such as a mask that shows a whole document.
    ids[:] = 1 + np.arange(length) // 11 % 2
    if peek := find_peek(outputs, x, cuts[:LEAST_CUTS], 1e-4):
        return f"in {length} tokens, packed as documents of 11, {peek}"
    return None
