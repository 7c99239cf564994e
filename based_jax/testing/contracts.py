"""The contracts, each as the cases that it is held to."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from based_jax.testing import causality, gradients
from based_jax.testing.cases import NO_ID, Case, Fault, Raised
from based_jax.testing.rig import ROWS, TOLERANCE, Rig, during, first_difference
from based_jax.testing.state import check_kept, check_state
from based_jax.testing.subject import Subject, normal

PEEK_TOLERANCE, BFLOAT16_TOLERANCE = 1e-5, 5e-2
# Calls around a small window, and around a chunk. With ids, each size costs another program.
SMALL_CALLS, LARGE_CALLS, CALLS_WITH_IDS = (1, 7, 9, 7, 9, 7), (127, 129, 129), (9, 1)


def check_outputs(rig: Rig) -> None:
    for length in rig.short, rig.length:
        finite = np.isfinite(rig.run(rig.plain(length), rig.x)[0]).all(axis=(0, 2))
        if not finite.all():
            where = f"{rig.plain(length)}, the output at position {finite.argmin()}"
            raise Fault(f"{where} is not finite, even with the initial weights")


def check_rows(rig: Rig) -> None:
    for case in _ways_to_call(rig):
        if found := _leak(rig, case):
            shorter = (case.without(length, len(case.ids)) for length in (1, 2, 4, 16))
            raise Fault(next(filter(None, (_leak(rig, other) for other in shorter)), found))


def _leak(rig: Rig, case: Case) -> str | None:
    with contextlib.suppress(Raised):  # Left to the contract that such a call is for.
        return next(_leaks(rig, case), None)
    return None


def _leaks(rig: Rig, case: Case) -> Iterator[str]:
    def rows(x: np.ndarray, first: Case = case, second: Case = case) -> np.ndarray:
        return rig.run(first, x, second, exact=True)[0]

    if not np.isfinite(rows(rig.x)).all():
        return
    fresh, real = 1.5 * normal(1, *rig.x.shape[1:]) + 0.5, np.array(case.ids)[:, None] != 0
    changes = [
        (0, "row 1 holds other tokens", lambda: rows(np.stack([rig.x[0], fresh]))[0]),
        (1, "row 0 holds other tokens", lambda: rows(np.stack([fresh, rig.x[1]]))[1]),
    ]
    if case.ids[0] != NO_ID:
        other = case._replace(ids=tuple(_packed(len(case.ids), 2, padded=True)))
        changes += [
            (0, "row 1 has other ids", lambda: rows(rig.x, case, other)[0]),
            (1, "row 0 has other ids", lambda: rows(rig.x, other, case)[1]),
        ]
    changes.append((0, "the rows change places", lambda: rows(rig.x[::-1])[1]))
    for row, change, outputs in changes:

        def before(x: np.ndarray, row: int = row) -> np.ndarray:
            return (rows(x)[row] * real)[None]

        if found := first_difference((outputs() * real)[None], before, rig.x):
            where = f"{case}, row {row}'s output at position {found[0]}"
            yield f"{where} {found[1]} what it was, once {change}"


def check_causality(rig: Rig) -> None:
    work = causality.work_of(rig.call.trace(rig.arrays, rig.x, None, None).jaxpr.jaxpr)
    affordable = int(max(causality.LEAST_CUTS, causality.WORK / 20 / work))
    for case in [rig.plain(rig.short), *_ways_to_call(rig)]:
        length = len(case.ids)
        cuts = causality.cuts_by_promise(length)[: affordable * rig.length // length]
        with contextlib.suppress(Raised):  # Left to the contract that such a call is for.
            if case == rig.plain(rig.length):
                cuts = [*_suspect_cuts(rig), *cuts]
            elif length > rig.short or case.cuts is not None:
                cuts = cuts[: causality.LEAST_CUTS]
            if peek := _peek(rig, case, cuts):
                raise Fault(_shortest_peek(rig, case, peek))
    if rig.subject.has_modes:
        training = Subject(rig.subject.config, rig.subject.width, training=True)
        with during("in its training mode"):
            if found_in_training := causality.search(training, rig.short):
                raise Fault(f"in its training mode, {found_in_training}")
    if "rows" in rig.broken:
        return
    short, long = rig.plain(rig.short), rig.plain(rig.length)
    got = rig.run(long, rig.x)[0][:, : rig.short]
    if found := first_difference(got, lambda x: rig.run(short, x)[0], rig.x):
        raise Fault(
            f"{long}, the output at position {found[0]} {found[1]} that {short}, "
            "so it depends on how many tokens follow"
        )


def _peek(rig: Rig, case: Case, cuts: Any) -> causality.Peek | None:
    real, x = np.array(case.ids)[:, None] != 0, rig.x[:, : len(case.ids)]

    def outputs(x: np.ndarray) -> np.ndarray:
        return rig.run(case, x, exact=True)[0][0] * real

    return causality.find_peek(outputs, x, cuts, PEEK_TOLERANCE)


def _shortest_peek(rig: Rig, case: Case, peek: causality.Peek) -> str:
    shorter = case.without(peek.token + 1, len(case.ids))
    with contextlib.suppress(Raised):
        if again := _peek(rig, shorter, [peek.position + 1]):
            return f"{shorter}, {again}"
    return f"{case}, {peek}"


def _suspect_cuts(rig: Rig) -> list[int]:
    """Fed token by token a mixer cannot see ahead, so a peek shows as the first difference."""
    with contextlib.suppress(Raised):
        if "state" not in rig.broken:
            got = rig.run(rig.plain(rig.length, 1), rig.x)[0]
            found = first_difference(got, lambda x: rig.run(rig.plain(rig.length), x)[0], rig.x)
            if found and found[0] + 1 < rig.length:
                return [found[0] + 1]
    return []


def check_pieces(rig: Rig) -> None:
    for sizes in SMALL_CALLS, (1,), LARGE_CALLS:
        rig.hold_to_one_pass(rig.plain(rig.length, *sizes), "that of one pass")

    def decode(arrays: Any, row: jax.Array) -> jax.Array:
        return rig.traced({"": row[None]}, arrays, None, rig.short)[0]

    where = f"in {rig.short} tokens, one at a time under jax.lax.scan and jax.vmap"
    with during(where):
        got = np.asarray(jax.jit(jax.vmap(decode, (None, 0)))(rig.arrays, rig.x[:, : rig.short]))
    if found := first_difference(got, lambda x: rig.run(rig.plain(rig.short), x)[0], rig.x):
        raise Fault(f"{where}, the output at position {found[0]} {found[1]} that of one pass")


def check_documents(rig: Rig) -> None:
    returning = np.repeat([1, 2, 1, 7, 3, 100_000, 1], [9, 1, 5, 4, 1, 11, 9])[: rig.length]
    # Documents that end just before the edge of a chunk, on it, and just after.
    at_edges = 1 + np.searchsorted([16, 63, 64, 128, 129, 256], range(rig.length), "right") % 2
    layouts = [returning, at_edges, _packed(rig.length, 0), np.ones(rig.length)]
    cases = [Case.of(ids) for ids in layouts]
    if not rig.broken & {"state", "pieces"}:
        cases += [Case.of(ids, CALLS_WITH_IDS) for ids in layouts[:3]]
        for calls in (2, NO_ID, 2), (2, NO_ID, 1), (NO_ID, 2, NO_ID):
            cases.append(Case.of(np.repeat(calls, 9)[: rig.length], [9]))
    for case in cases:
        rig.hold_to_one_pass(case, "that of its document alone")


def check_gradients(rig: Rig) -> None:
    cases = [rig.plain(rig.length)]
    if "documents" not in rig.broken:
        cases.append(Case.of(np.repeat([1, 2, 1], [3, 4, rig.length])[: rig.length]))
        if not rig.broken & {"state", "pieces"}:
            cases.append(Case.of(np.repeat([1, 2], [3, 24])[: rig.length], [9]))
    gradients.check_gradients(rig, cases)


def check_padding(rig: Rig) -> None:
    # Large values make a slight leak plain, where the mixer can take them at all.
    loudness = 100 if np.isfinite(rig.run(rig.plain(rig.short), 100 * rig.x)[0]).all() else 1
    gaps = np.repeat([0, 1, 0, 1, 0, 1, 0, 1, 0], [2, 3, 1, 3, 11, 5, 1, 12, 2])[: rig.length]
    layouts = [gaps, np.sign(_packed(rig.length, 1, padded=True))]
    carries = not rig.broken & {"state", "pieces", "documents"}
    if "documents" not in rig.broken:
        between = np.repeat([1, 2, 0, 1, 0, 1, 2, 0], [9, 1, 10, 5, 1, 3, 9, 2])[: rig.length]
        layouts += [between, _packed(rig.length, 1, padded=True)]
    for sizes in [None, CALLS_WITH_IDS] if carries else [None]:
        for ids in layouts:
            rig.hold_to_one_pass(Case.of(ids, sizes), "that without the padding", loudness)
    if carries:
        _check_padded_state(rig, loudness)
    _check_padded_loss(rig)
    if rig.broken & {"gradients", "documents"}:
        return
    # These share the programs of the gradients' contract. Without that, one must do.
    skipped = "gradients" in rig.skipped
    with contextlib.suppress(*[Raised] * skipped):
        if carries:
            _check_padded_gradients(rig, Case.of(gaps[:27], [9]), loudness)
        if not (carries and skipped):
            _check_padded_gradients(rig, Case.of(layouts[1]), loudness)


def _spread(rig: Rig, case: Case, values: np.ndarray, loudness: float) -> np.ndarray:
    """The first `values` at the real tokens of `case`, with noise at its padding."""
    real, spread = np.flatnonzero(case.ids), loudness * normal(4, *values.shape)
    spread[:, real] = values[:, : len(real)]
    return spread


def _check_padded_state(rig: Rig, loudness: float) -> None:
    real, gaps = (1,) * 9, (0, 1, 1, 0, 0, 1, 0, 1, 0)
    for case, reference in [
        (Case((1, 0), (1,)), Case((1,), ())),
        (Case((*real, *(0,) * 9), (9,)), Case(real, ())),
        (Case((0,), ()), None),
        (Case((*real, *gaps), (9,)), Case((*real, *sorted(gaps)[::-1]), (9,))),
    ]:
        got = rig.run(case, _spread(rig, case, rig.x, loudness))[1]
        want = rig.run(reference, rig.x)[1] if reference else rig.init_state(rig.arrays)
        for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
            if not (error := _relative_error(a, b)) < TOLERANCE:
                name = f"state{jax.tree_util.keystr(path)}"
                raise Fault(f"{case}, the padding changes {name} by {error:.2g} of its size")


def _check_padded_loss(rig: Rig) -> None:
    case, loss = Case((1,) * 9 + (0,) * 9), jax.jit(rig.subject.sown_loss)
    x, ids = rig.x[:, :18], np.array([case.ids] * ROWS, np.int32)
    with during(case):
        if loss.eval_shape(rig.arrays, x, ids) is None:
            return
        error = _relative_error(loss(rig.arrays, x, ids), loss(rig.arrays, x[:, :9], ids[:, :9]))
    if not error < TOLERANCE:
        raise Fault(
            f"{case}, the padding changes the loss that it sows by {error:.2g} of its size; "
            "average with `nn.token_mean`"
        )


def _check_padded_gradients(rig: Rig, case: Case, loudness: float) -> None:
    def fault(case: Case) -> str | None:
        real, length = np.flatnonzero(case.ids), len(case.ids)
        cotangent = normal(2, ROWS, length, rig.subject.width)
        cotangent[:, len(real) :] = 0
        x = _spread(rig, case, rig.x, loudness)
        got = rig.gradients(case, x, _spread(rig, case, cotangent, 0))
        want = rig.gradients(case._replace(ids=(1,) * length), rig.x, cotangent)
        if np.delete(got[""], real, axis=1).any():
            position = next(i for i in range(length) if i not in real and got[""][:, i].any())
            return f"the padding at position {position} gets a gradient other than 0"
        got[""], want[""] = got[""][:, real], want[""][:, : len(real)]
        # A gradient that cancels to nothing, as that of a key's bias does, is all rounding.
        floor = 1e-2 * max(abs(gradient).max(initial=0) for gradient in want.values())
        for name in want:
            if not (error := _relative_error(got[name], want[name], floor)) < TOLERANCE:
                what = f"the weight {name}" if name else "the input"
                return f"the padding changes the gradient of {what} by {error:.2g} of its size"
        return None

    if found := fault(case):
        for start in (1, 0), (0, 1), (1, 0, 1):
            rest = len(case.ids) - len(start)
            if smaller := fault(simple := case._replace(ids=(*start, *(1,) * rest))):
                raise Fault(f"{simple}, {smaller}")
        raise Fault(f"{case}, {found}")


def bfloat16_errors(rig: Rig) -> list[float]:
    """At each position, how far two calls in bfloat16 are from one pass in float32."""
    case = rig.plain(rig.short, rig.short // 2)
    with during(f"{case}, in bfloat16"):
        subject = Subject(rig.subject.config, rig.subject.width, "bfloat16")
        call = jax.jit(subject.call)
        check_kept(subject, call, rig.plain(rig.short // 2, rig.short // 2), rig.length)
        arrays = {name: rig.arrays[name].astype(s.dtype) for name, s in subject.shapes.items()}
        state, outputs = (
            jax.jit(lambda a: subject.mixer(a).init_state(ROWS, rig.length))(arrays),
            [],
        )
        for piece in case.pieces:
            y, state = call(arrays, rig.x[:, piece], state, None)
            outputs.append(np.asarray(y).astype(np.float64))
    want = rig.run(rig.plain(len(case.ids)), rig.x)[0]
    errors = abs(np.concatenate(outputs, axis=1) - want).max(axis=(0, 2)) / (abs(want).max() or 1)
    # Rounding may rightly turn a close choice, so single positions may be far off.
    if not (error := np.median(errors)) < BFLOAT16_TOLERANCE:
        raise Fault(f"{case}, bfloat16 differs from float32 by {error:.2g} of the largest output")
    return errors.tolist()


def _ways_to_call(rig: Rig) -> list[Case]:
    """With and without ids, and with and without a state: each may take a path of its own."""
    cases = [rig.plain(rig.length), Case.of(np.ones(rig.length)), Case.of(_packed(rig.short, 0))]
    if "state" not in rig.broken:
        cases += [rig.plain(rig.short, 9, 1, 7), Case.of(_packed(rig.short, 0), CALLS_WITH_IDS)]
        cases.append(rig.plain(rig.length, *LARGE_CALLS))
    return cases


def _packed(length: int, seed: int, padded: bool = False) -> np.ndarray:
    """Ids of about six documents; if `padded`, after a run of padding and with more strewn in."""
    rng = np.random.default_rng(seed)
    ids = 1 + np.cumsum(rng.random(length) < 5 / length) % 2
    if padded:
        ids *= (rng.random(length) > 0.1) & (np.arange(length) >= length // 5)
    return ids


def _relative_error(got: Any, want: Any, floor: float = 0) -> float:
    if jax.dtypes.issubdtype(got.dtype, jax.dtypes.prng_key):
        got, want = jax.random.key_data(got), jax.random.key_data(want)
    got, want = (np.asarray(x).astype(np.complex128) for x in (got, want))
    differs = got != want  # A running maximum may start at -inf.
    scale = max(abs(want[np.isfinite(want)]).max(initial=0), floor)
    return float(abs(got[differs] - want[differs]).max(initial=0) / (scale if scale > 1e-12 else 1))


class Contract(NamedTuple):
    check: Callable[[Rig], Any]
    needs: tuple[str, ...] = ("outputs",)
    """Contracts whose fault would break this one too, so that it would take the blame."""


_SOUND = ("outputs", "rows", "causality")
CONTRACTS = {
    "outputs": Contract(check_outputs, ()),
    "state": Contract(check_state),
    "rows": Contract(check_rows),
    "causality": Contract(check_causality),
    "pieces": Contract(check_pieces, (*_SOUND, "state")),
    "documents": Contract(check_documents, _SOUND),
    "gradients": Contract(check_gradients, _SOUND),
    "padding": Contract(check_padding, _SOUND),
    "precision": Contract(bfloat16_errors, (*_SOUND, "state", "pieces")),
}
