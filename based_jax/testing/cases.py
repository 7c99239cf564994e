"""A way to feed a sequence to a mixer: how to say it, and how to make a failing one smaller."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

NO_ID = -1
MOST_ATTEMPTS = 400


class Fault(Exception):
    """What a check found, as a clause that gives the case."""


class Raised(Fault):
    """The mixer raised an exception, which is this one's cause."""

    def __init__(self, where: object, error: Exception) -> None:
        first_line = [*str(error).strip().splitlines(), ""][0][:300].rstrip(".")
        layer = "".join(
            f" {n}" for n in getattr(error, "__notes__", ()) if n.startswith("in layer")
        )
        super().__init__(f"{where}, it raised {type(error).__name__}{layer}: {first_line}")


class Case(NamedTuple):
    """Tokens, and the calls that they are divided among.

    Attributes:
        ids: each token's segment id, or `NO_ID` throughout a call that is given none.
        cuts: where one call ends and the next begins; None for one pass with no state.
    """

    ids: tuple[int, ...]
    cuts: tuple[int, ...] | None = None

    @classmethod
    def of(cls, ids: Sequence[int] | np.ndarray, sizes: Sequence[int] | None = None) -> "Case":
        """With `sizes`, as many calls of those sizes, repeated, as `ids` has tokens for."""
        if sizes is None:
            return cls(tuple(map(int, ids)))
        ends = itertools.accumulate(itertools.cycle(sizes))
        *cuts, end = list(itertools.takewhile(lambda end: end <= len(ids), ends)) or [len(ids)]
        return cls(tuple(map(int, ids[:end])), tuple(cuts))

    @property
    def pieces(self) -> list[slice]:
        edges = (0, *(self.cuts or ()), len(self.ids))
        return list(itertools.starmap(slice, itertools.pairwise(edges)))

    @property
    def documents(self) -> list[list[int]]:
        """The positions of each document's tokens."""
        documents: list[list[int]] = [[]]
        current = None
        for position, segment in enumerate(self.ids):
            if segment > 0:
                if current not in (None, segment):
                    documents.append([])
                current = segment
            if segment != 0:
                documents[-1].append(position)
        return [document for document in documents if document]

    def without(self, start: int, stop: int) -> "Case":
        ids = self.ids[:start] + self.ids[stop:]
        if self.cuts is None:
            return Case(ids)
        cuts = {cut if cut <= start else max(start, cut - (stop - start)) for cut in self.cuts}
        return Case(ids, tuple(sorted(cuts - {0, len(ids)})))

    def __str__(self) -> str:
        text = f"in {len(self.ids)} token{'s' * (len(self.ids) > 1)}"
        if set(self.ids) != {NO_ID}:
            calls = [self.ids[piece] for piece in self.pieces]
            told = ("none" if ids[0] == NO_ID else f"[{_runs(ids)}]" for ids in calls)
            text += f" with segment ids {_few(list(told), ' then ')}"
        if self.cuts is None:
            return text
        if not self.cuts:
            return f"{text}, from an empty state"
        return f"{text}, cut at {_few(list(map(str, self.cuts)), ', ')}"


def shrink(case: Case, fails_at: Callable[[Case], int | None]) -> Case:
    """Drops tokens and cuts while `fails_at` still gives the position of a wrong output."""
    tried, position = {case}, fails_at(case)
    while position is not None:
        options, position = _smaller(case, position), None
        for option in options:
            if option.ids and option not in tried and len(tried) < MOST_ATTEMPTS:
                tried.add(option)
                if (position := fails_at(option)) is not None:
                    case = option
                    break
    return case


def _smaller(case: Case, position: int) -> Iterator[Case]:
    length = len(case.ids)
    yield case.without(position + 1, length)
    if case.cuts is not None:
        if NO_ID not in case.ids or set(case.ids) == {NO_ID}:
            yield Case(case.ids)
        # These come early since they leave calls of sizes that are already compiled.
        for piece in case.pieces[:-1][:8]:
            yield case.without(piece.start, piece.stop)
    for piece in case.pieces[:8]:
        yield case.without(piece.start + 1, piece.stop)
        yield case.without(piece.start, piece.stop - 1)
    for size in (1 << power for power in reversed(range(length.bit_length()))):
        starts = range(0, length, size)
        for start in dict.fromkeys([*starts[:8], *starts[-4:]]):
            yield case.without(start, min(start + size, length))
    for cut in (case.cuts or ())[:8]:
        if (case.ids[cut - 1] == NO_ID) == (case.ids[cut] == NO_ID):
            yield Case(case.ids, tuple(other for other in case.cuts or () if other != cut))


def _runs(ids: Sequence[int]) -> str:
    runs = [(str(segment), len(list(run))) for segment, run in itertools.groupby(ids)]
    return _few([f"{n} of {s}" if n > 4 else ", ".join([s] * n) for s, n in runs], ", ")


def _few(items: list[str], between: str) -> str:
    return between.join(items if len(items) <= 8 else [*items[:5], "...", *items[-2:]])
