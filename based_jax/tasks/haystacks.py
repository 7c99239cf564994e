"""Seeded English documents in which a few numbers are hidden."""

import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

from pallas_kernels.errors import UserError

DEPTHS = 8
# The names that a number passes through.
CHAIN = 3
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
    names, numbers = _drawn(rng, len(depths), len(depths))
    needles = [
        Needle(f" The secret number for {name} is", f" {number}", depth)
        for name, number, depth in zip(names, numbers, depths, strict=True)
    ]
    facts = [(needle.depth, f"{needle.question}{needle.answer}.") for needle in needles]
    return _hidden(rng, length, "Remember the secret numbers.", facts, needles, tokens_in), needles


def many_values(
    rng: random.Random, length: int, depths: list[int], tokens_in: Callable[[str], int]
) -> tuple[str, list[Needle]]:
    """One name has a number at each of `depths`. Each is asked for after those before it."""
    (name,), numbers = _drawn(rng, 1, len(depths))
    pairs = list(zip(sorted(depths), numbers, strict=True))
    facts = [(depth, f" One secret number for {name} is {number}.") for depth, number in pairs]
    asked, needles = f" In order, the secret numbers for {name} are", []
    for depth, number in pairs:
        needles.append(Needle(asked, f" {number}", depth))
        asked += f" {number},"
    return _hidden(rng, length, "Remember the secret numbers.", facts, needles, tokens_in), needles


def variables(
    rng: random.Random, length: int, depths: list[int], tokens_in: Callable[[str], int]
) -> tuple[str, list[Needle]]:
    """At each of `depths` a name gets a number. Later a second name takes it over, and a third."""
    names, numbers = _drawn(rng, CHAIN * len(depths), len(depths))
    facts, needles = [], []
    for index, (depth, number) in enumerate(zip(depths, numbers, strict=True)):
        chain = [number, *names[CHAIN * index : CHAIN * (index + 1)]]
        later = sorted(rng.randrange(depth, DEPTHS) for _ in range(CHAIN - 1))
        links = zip([depth, *later], itertools.pairwise(chain), strict=True)
        facts += [(place, f" Let {name} equal {source}.") for place, (source, name) in links]
        needles.append(Needle(f" The number that {chain[-1]} equals is", f" {number}", depth))
    return _hidden(rng, length, "Follow the variables.", facts, needles, tokens_in, True), needles


def _drawn(rng: random.Random, names: int, numbers: int) -> tuple[list[str], list[int]]:
    return rng.sample(_NAMES, names), rng.sample(range(10_000, 100_000), numbers)


def _hidden(
    rng: random.Random,
    length: int,
    opening: str,
    facts: list[tuple[int, str]],
    needles: list[Needle],
    tokens_in: Callable[[str], int],
    in_order: bool = False,
) -> str:
    """Each fact lies in its part of the document, and with `in_order`, after those before it."""
    closing, asked = "\nAs was said above:", (f"{n.question}{n.answer}." for n in needles)
    told = [opening, closing, *(fact for _, fact in facts)]
    room = length - sum(map(tokens_in, told)) - max(map(tokens_in, asked)) - 2
    if room < 0:
        raise UserError(
            f"{len(needles)} needles do not fit in {length} tokens; use {length - room + 32}"
        )
    sentences = []
    while (room := room - tokens_in(sentence := _sentence(rng))) >= 0:
        sentences.append(sentence)
    places = [int((depth + rng.random()) / DEPTHS * len(sentences)) for depth, _ in facts]
    if in_order:
        places, facts = sorted(places), sorted(facts, key=lambda fact: fact[0])
    for place, _, fact in sorted(
        ((p, i, fact) for i, (p, (_, fact)) in enumerate(zip(places, facts, strict=True))),
        reverse=True,
    ):
        sentences.insert(place, fact)
    return "".join([opening, *sentences, closing])


def repeated_list(rng: random.Random, entries: int) -> str:
    """Names with codes, and then the same in another order: recall of a kind unlike the needles."""
    names = dict.fromkeys(f"{rng.choice(_NAMES)} {rng.choice(_NAMES)}" for _ in range(entries))
    lines = [f"{name} = {rng.randrange(1000, 10_000)}\n" for name in names]
    return "".join([*lines, "\n", *rng.sample(lines, len(lines))])


def _sentence(rng: random.Random) -> str:
    return f" {' '.join(map(rng.choice, (_WHO, _DID, _WHAT, _WHEN)))}."
