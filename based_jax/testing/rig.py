"""Runs cases through a mixer. Compiling is the cost, so they share a few shapes."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import numpy as np

from based_jax.testing.cases import NO_ID, Case, Fault, Raised, shrink
from based_jax.testing.subject import Arrays, Subject, jittered, normal, tame_level

ROWS, SHORT, TOLERANCE = 2, 40, 1e-4
MOST_SHAPES_TO_SHRINK = 16


@contextlib.contextmanager
def during(case: object) -> Iterator[None]:
    """Reports the mixer's own exception with the case in which it arose."""
    try:
        yield
    except Fault:
        raise
    except Exception as error:
        raise Raised(case, error) from error


class Rig:
    """A mixer with its weights, inputs of `length` tokens, and its compiled calls."""

    def __init__(self, subject: Subject, length: int, skipped: Collection[str]) -> None:
        self.subject, self.length, self.short = subject, length, min(SHORT, length)
        self.x = normal(0, ROWS, length, subject.width)
        self.skipped = skipped
        self.broken: set[str] = set()
        """The contracts that have failed so far."""
        self.call = jax.jit(subject.call)
        self.init_state = jax.jit(lambda arrays: subject.mixer(arrays).init_state(ROWS, length))
        self._shapes: set[tuple] = set()
        self._pullback = jax.jit(self._pull_back, static_argnames="calls")
        build, noise = jax.jit(subject.arrays), subject.noise()
        with during(self.plain(length)):
            level = tame_level(
                lambda level, x: self.call(build(0, noise, level), x, None, None)[0], self.x
            )
            self.arrays = build(0, noise, level)

    def plain(self, length: int, *sizes: int) -> Case:
        return Case.of([NO_ID] * length, sizes or None)

    def run(
        self,
        case: Case,
        x: np.ndarray,
        other: Case | None = None,
        arrays: Arrays | None = None,
        exact: bool = False,
    ) -> tuple[np.ndarray, Any]:
        """The outputs and the last state. The second row has the ids of `other`, if given.

        Unless `exact`, one pass runs at one of two lengths: what follows cannot matter.
        """
        ids, arrays = np.array([case.ids, (other or case).ids], np.int32), arrays or self.arrays
        count = len(case.ids)
        if case.cuts is None:
            length = count if exact else self.short if count <= self.short else self.length
            with during(case):
                longer = np.pad(ids, ((0, 0), (0, length - count)), "edge")
                y, state = self._call(arrays, x[:, :length], None, longer)
            return y[:, :count], state
        with during(f"in init_state({ROWS}, {self.length})"):
            state, outputs = self.init_state(arrays), []
        for piece in case.pieces:
            try:
                y, state = self._call(arrays, x[:, piece], state, ids[:, piece])
            except Exception as error:
                raise Raised(case.without(piece.stop, count), error) from error
            outputs.append(y)
        return np.concatenate(outputs, axis=1), state

    def gradients(self, case: Case, x: np.ndarray, cotangent: np.ndarray) -> Arrays:
        """Of Σ y·cotangent, for each weight and, under "", for `x`. Calls must be of one size."""
        ids = None if case.ids[0] == NO_ID else np.array([case.ids] * ROWS, np.int32)
        calls = None if case.cuts is None else len(case.pieces)
        with during(f"under jax.grad, {case}"):
            found = self._pullback(self.arrays, x[:, : len(case.ids)], ids, cotangent, calls=calls)
            return {name: np.asarray(g).real.astype(np.float64) for name, g in found.items()}

    def alone(self, case: Case, x: np.ndarray) -> np.ndarray:
        """What `run` should give: each document in a plain pass of its own, and 0 for padding."""
        want = np.zeros((ROWS, len(case.ids), self.subject.width))
        for document in case.documents:
            own = self.x.copy()
            own[:, : len(document)] = x[:, document]
            want[:, document] = self.run(self.plain(len(document)), own)[0]
        return want

    def hold_to_one_pass(self, case: Case, reference: str, loudness: float = 1) -> None:
        """Raises unless each document comes out as it does alone. Padding is `loudness` large."""

        def mismatch(case: Case) -> tuple[int, str] | None:
            x, padding = self.x.copy(), np.flatnonzero(np.array(case.ids) == 0)
            x[:, padding] *= loudness
            got = self.run(case, x)[0]
            got[:, padding] = np.where(np.isfinite(got[:, padding]), 0, np.nan)
            return first_difference(got, lambda x: self.alone(case, x), x)

        def fails_at(case: Case) -> int | None:
            if len(self._shapes | self._shapes_of(case)) > most_shapes:
                return None
            with contextlib.suppress(Raised):
                if found := mismatch(case):
                    return found[0]
            return None

        if mismatch(case):
            most_shapes = len(self._shapes) + MOST_SHAPES_TO_SHRINK
            case = shrink(case, fails_at)
            position, error = mismatch(case) or (0, "differs")
            raise Fault(f"{case}, the output at position {position} {error} {reference}")

    def _shapes_of(self, case: Case) -> set[tuple]:
        pieces = [] if case.cuts is None else case.pieces
        return {(piece.stop - piece.start, case.ids[piece.start] == NO_ID) for piece in pieces}

    def _call(self, arrays: Arrays, x: np.ndarray, state: Any, ids: np.ndarray) -> tuple:
        if state is not None:
            self._shapes.add((x.shape[1], ids[0, 0] == NO_ID))
        y, state = self.call(arrays, x, state, None if ids[0, 0] == NO_ID else ids)
        if y.shape != x.shape:
            raise ValueError(f"an input of shape {x.shape} gave an output of shape {y.shape}")
        return np.array(y, np.float64), state

    def _pull_back(
        self, arrays: Arrays, x: jax.Array, ids: Any, cotangent: jax.Array, calls: int | None
    ) -> Arrays:
        inputs = {name: arrays[name] for name in self.subject.weights} | {"": x}
        return jax.grad(lambda inputs: (self.traced(inputs, arrays, ids, calls) * cotangent).sum())(
            inputs
        )

    def traced(self, inputs: Arrays, arrays: Arrays, ids: Any, calls: int | None) -> jax.Array:
        """The outputs for `inputs[""]`, in one pass or in equal calls, under a transformation."""
        x, arrays = inputs[""], arrays | inputs
        if calls is None:
            return self.subject.call(arrays, x, None, ids)[0]

        def step(state: Any, piece: Any) -> tuple:
            return self.subject.call(arrays, piece[0], state, piece[1])[::-1]

        pieces = jax.tree.map(
            lambda a: a.reshape(len(a), calls, -1, *a.shape[2:]).swapaxes(0, 1), (x, ids)
        )
        state = self.subject.mixer(arrays).init_state(len(x), self.length)
        return jax.lax.scan(step, state, pieces)[1].swapaxes(0, 1).reshape(x.shape)


def first_difference(
    got: np.ndarray, wanted: Callable[[np.ndarray], np.ndarray], x: np.ndarray
) -> tuple[int, str] | None:
    """The first position at which `got` is not `wanted(x)`, and the start of a clause on it."""
    want = wanted(x)
    scale = abs(want).max() or 1.0
    errors = abs(got - want).max(axis=(0, 2)) / scale
    wrong = ~(errors < TOLERANCE)
    if wrong.any():
        # Where rounding the input moves the output as far, as a small divisor does, that is why.
        moved = [abs(wanted(jittered(x, seed)) - want).max(axis=(0, 2)) for seed in range(3)]
        wrong &= ~(errors < 10 * np.max(moved, axis=0) / scale)
    if not wrong.any():
        return None
    position = int(wrong.argmax())
    if np.isfinite(errors[position]):
        return position, f"differs by {errors[position]:.2g} of the largest output from"
    return position, "is not finite, unlike"
