"""Finds the whole number whose measure comes nearest to a target, where some are not allowed."""

import itertools
from collections.abc import Callable, Iterable

MOST_SIZE, MOST_REFUSALS, MOST_FLAT_DOUBLINGS = 1 << 16, 300, 3


def nearest_size(measure: Callable[[int], int | None], target: int, start: int) -> int | None:
    """The smallest of the nearest sizes that it meets, or None if it meets no allowed one.

    `measure` gives None for a size that is not allowed. It may rise or fall with the size, along
    any curve, and may level off.
    """
    gaps: dict[int, int | None] = {}

    def first_allowed(*ranges: Iterable[int]) -> tuple[int, int] | None:
        """A size, and how far its measure is above the target."""
        for size in itertools.islice(itertools.chain(*ranges), MOST_REFUSALS):
            if size not in gaps:
                gaps[size] = None if (value := measure(size)) is None else value - target
            if (gap := gaps[size]) is not None:
                return size, gap
        return None

    def doubled(size: int) -> tuple[int, int] | None:
        return first_allowed(range(min(2 * size, MOST_SIZE), size, -1), range(2 * size, MOST_SIZE))

    def halved(size: int) -> tuple[int, int] | None:
        return first_allowed(range(max(1, size // 2), size), range(size // 2, 0, -1))

    def close_in(low: tuple[int, int], high: tuple[int, int]) -> None:
        for turn in itertools.count():
            # A straight line finds most in one guess, and halving bounds the guesses for the rest.
            share = 0.5 if turn % 3 == 2 else low[1] / (low[1] - high[1])
            guess = low[0] + round(share * (high[0] - low[0]))
            between = sorted(range(low[0] + 1, high[0]), key=lambda size: abs(size - guess))
            if (found := first_allowed(between)) is None or found[1] == 0:
                return
            low, high = (found, high) if found[1] * low[1] > 0 else (low, found)

    first = first_allowed(sorted(range(1, start + MOST_REFUSALS), key=lambda n: abs(n - start)))
    if first is None:
        return None
    for move in doubled, halved:
        last, flat = first, 0
        while last[1] and flat < MOST_FLAT_DOUBLINGS + (move is halved) * 16:
            if (found := move(last[0])) is None:
                break
            if found[1] * last[1] < 0:
                close_in(*sorted([last, found]))
                return _best(gaps)
            if abs(found[1]) > abs(last[1]):
                break
            last, flat = found, flat + 1 if found[1] == last[1] else 0
    return _best(gaps)


def _best(gaps: dict[int, int | None]) -> int:
    return min((abs(gap), size) for size, gap in gaps.items() if gap is not None)[1]
