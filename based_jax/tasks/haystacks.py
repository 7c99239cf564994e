"""Seeded English documents in which a few numbers are hidden."""

import random
from collections.abc import Callable
from typing import NamedTuple

from pallas_kernels.errors import UserError

DEPTHS = 8
_NAMES = (
    *("amber", "anchor", "apple", "badger", "basket", "bridge", "candle", "castle", "cherry"),
    *("copper", "coral", "dragon", "eagle", "falcon", "forest", "garden", "harbor", "island"),
    *("jasmine", "lantern", "lemon", "marble", "meadow", "olive", "otter", "pepper", "pirate"),
    *("rabbit", "river", "saddle", "silver", "spider", "thunder", "tiger", "tulip", "velvet"),
)
_WHO = [
    "The baker",
    "A farmer",
    "My aunt",
    "The doctor",
    "An old sailor",
    "Our neighbour",
    "The mayor",
]
_DID = [
    "walked to",
    "talked about",
    "painted",
    "cleaned",
    "looked at",
    "waited near",
    "wrote about",
]
_WHAT = ["the market", "the school", "a small house", "the station", "the old mill", "a quiet road"]
_WHEN = ["in the morning", "after lunch", "last week", "before dark", "on Sunday", "in the rain"]


class Needle(NamedTuple):
    """It lies in the `depth`-th of `DEPTHS` equal parts of its document."""

    question: str
    answer: str
    depth: int


def haystack(
    rng: random.Random, length: int, depths: list[int], tokens_in: Callable[[str], int]
) -> tuple[str, list[Needle]]:
    """A document with a needle at each of `depths`, which leaves room in `length` to ask of one."""
    names, numbers = (
        rng.sample(_NAMES, len(depths)),
        rng.sample(range(10_000, 100_000), len(depths)),
    )
    needles = [
        Needle(f" The secret number for {name} is", f" {number}", depth)
        for name, number, depth in zip(names, numbers, depths, strict=True)
    ]
    facts = [f"{needle.question}{needle.answer}." for needle in needles]
    opening, closing = "Remember the secret numbers.", "\nAs was said above:"
    room = length - sum(map(tokens_in, [opening, closing, *facts])) - max(map(tokens_in, facts)) - 2
    if room < 0:
        raise UserError(
            f"{len(depths)} needles do not fit in {length} tokens; use {length - room + 32}"
        )
    sentences = []
    while (room := room - tokens_in(sentence := _sentence(rng))) >= 0:
        sentences.append(sentence)
    places = [int((needle.depth + rng.random()) / DEPTHS * len(sentences)) for needle in needles]
    for place, _, fact in sorted(zip(places, depths, facts, strict=True), reverse=True):
        sentences.insert(place, fact)
    return "".join([opening, *sentences, closing]), needles


def repeated_list(rng: random.Random, entries: int) -> str:
    """Names with codes, and then the same in another order: recall of a kind unlike the needles."""
    names = dict.fromkeys(f"{rng.choice(_NAMES)} {rng.choice(_NAMES)}" for _ in range(entries))
    lines = [f"{name} = {rng.randrange(1000, 10_000)}\n" for name in names]
    return "".join([*lines, "\n", *rng.sample(lines, len(lines))])


def _sentence(rng: random.Random) -> str:
    return f" {' '.join(map(rng.choice, (_WHO, _DID, _WHAT, _WHEN)))}."
