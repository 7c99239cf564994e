"""Compares a mixer's gradients with finite differences, which no custom rule takes part in.

In float32, and around a kink or a discrete choice, a difference can be far from the derivative. So
one counts against a gradient only where those from the left, from the right and at twice the step
agree with each other much better than with it.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from based_jax.testing.cases import NO_ID, Case, Fault
from based_jax.testing.rig import ROWS, Rig
from based_jax.testing.subject import Arrays, normal

STEPS = tuple(2.0**-power for power in (8, 10, 6, 9, 7, 11, 12, 5, 13))
TOLERANCE, ROUNDING, COTANGENTS, DIRECTIONS = 3e-3, 2e-7, 3, 3


def check_gradients(rig: Rig, cases: list[Case]) -> None:
    for case in cases:
        length = len(case.ids)
        # Later outputs against earlier tokens alone: a fault that far back would drown otherwise.
        edge = case.cuts[-1] if case.cuts else 1 << (length - 1).bit_length() - 1
        for start in 0, edge:
            if found := _Comparison(rig, case, start, length).fault():
                raise Fault(_shrunk(rig, case, found))
        # A discrete choice spoils most differences of a long sequence, and few of a short one.
        if length > rig.short and (found := _Comparison(rig, case, 0, 12).fault()):
            raise Fault(_shrunk(rig, case, found))


def _shrunk(rig: Rig, case: Case, found: str) -> str:
    length, powers = len(case.ids), [1 << power for power in range(len(case.ids).bit_length())]
    spans = [(0, n) for n in (1, 2, 3, 4)] + [(n, n + 1) for n in powers[2:]]
    spans += [(0, n + 1) for n in powers[3:]] + [(cut, cut + 1) for cut in case.cuts or ()]
    for span in sorted({span for span in spans if span[1] < length}, key=lambda span: span[::-1]):
        if smaller := _Comparison(rig, case, *span).fault():
            return smaller
    return found


class _Comparison:
    """The gradients of the outputs from `start` to `stop`; if it is not 0, of earlier tokens."""

    def __init__(self, rig: Rig, case: Case, start: int, stop: int) -> None:
        self.rig, self.case, self.start, self.stop = rig, case, start, stop
        self.x = rig.x[:, : len(case.ids)]
        self.cotangents = normal(2, COTANGENTS, *self.x.shape)
        self.cotangents[:, :, :start] = self.cotangents[:, :, stop:] = 0
        self.gradients = [rig.gradients(case, self.x, c) for c in self.cotangents]
        self.y = rig.run(case, self.x)[0][:, start:stop]

    def fault(self) -> str | None:
        for name in ["", *([] if self.start else self.rig.subject.weights)]:
            what = f"the weight {name}" if name else "the input"
            if self.start:
                what += f" before position {self.start}, from the outputs after it,"
            where = f"{self.case.without(self.stop, len(self.case.ids))}, the gradient of {what}"
            if not all(np.isfinite(gradients[name]).all() for gradients in self.gradients):
                return f"{where} is not finite"
            errors = list(self._errors(name))
            if 2 * len(errors) > DIRECTIONS and not self._is_held_constant(name):
                return f"{where} differs from finite differences by {max(errors):.2g} of its size"
        return None

    def _errors(self, name: str) -> Iterator[float]:
        """One for each direction that is clearly wrong, until one is clearly right."""
        for seed in range(DIRECTIONS):
            direction = normal(3 + seed, *self.gradients[0][name].shape)
            if name:
                size = np.sqrt(np.mean(abs(np.asarray(self.rig.arrays[name])) ** 2))
                direction *= np.clip(np.float32(size), 0.05, 1)
            else:
                direction[:, self.start or self.stop :] = 0
            error = self._error(name, direction)
            if error == 0:
                return
            if error is not None:
                yield error

    def _error(self, name: str, direction: np.ndarray) -> float | None:
        """0 if the gradient is right along `direction`, and None if there is no telling."""

        @functools.cache
        def moved(step: float) -> np.ndarray:
            x, arrays = self.x, self.rig.arrays
            if name:
                old = arrays[name]
                new = (np.asarray(old) + step * direction).astype(old.dtype)
                # Placed as the old one is, or the call would be compiled again.
                arrays = arrays | {name: jax.device_put(new, old.sharding)}
            else:
                x = x + step * direction
            return self.rig.run(self.case, x, arrays=arrays)[0][:, self.start : self.stop] - self.y

        claimed = np.array([(gradients[name] * direction).sum() for gradients in self.gradients])
        cotangents = self.cotangents[:, :, self.start : self.stop].reshape(COTANGENTS, -1)
        norm, verdicts = np.linalg.norm, []
        for step in STEPS:
            central = (moved(step) - moved(-step)) / (2 * step)
            # A product with a standard normal cotangent is as large as the vector is long.
            error = _rms(cotangents @ central.ravel() - claimed)
            size = max(float(norm(central)), _rms(claimed))
            if error <= TOLERANCE * size:
                return 0
            right, left = ((4 * moved(h) - moved(2 * h)) / (2 * h) for h in (step, -step))
            wider = (moved(2 * step) - moved(-2 * step)) / (4 * step)
            doubt = norm(right - left) + norm(central - wider) + ROUNDING * norm(self.y) / step
            if np.isfinite(doubt):
                verdicts.append((doubt, error, size))
        doubt, error, size = min(verdicts, default=(0, 0, 0))
        return error / size if error > TOLERANCE * size + 3 * doubt else None

    def _is_held_constant(self, name: str) -> bool:
        """Whether a weight is read only through `stop_gradient`, unlike one that a rule zeroes."""
        if not name or any(gradients[name].any() for gradients in self.gradients):
            return False
        reached = []

        @jax.custom_jvp
        def watched(y: jax.Array) -> jax.Array:
            return y

        @functools.partial(watched.defjvp, symbolic_zeros=True)
        def _(primals: Any, tangents: Any) -> Any:
            reached.append(not isinstance(tangents[0], jax.custom_derivatives.SymbolicZero))
            return primals[0], tangents[0]

        case, rig = self.case, self.rig
        ids = None if case.ids[0] == NO_ID else np.array([case.ids] * ROWS, np.int32)
        calls = None if case.cuts is None else len(case.pieces)

        def total(weight: Arrays, x: jax.Array, ids: Any) -> jax.Array:
            return watched(rig.traced(weight | {"": x}, rig.arrays, ids, calls)).sum()

        jax.eval_shape(jax.grad(total), {name: rig.arrays[name]}, self.x, ids)
        return not any(reached)


def _rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.mean(x**2)))
