"""How close a prediction is to the best of some right answers."""

import collections
import re
import string
from collections.abc import Sequence

_PUNCTUATION = str.maketrans("", "", string.punctuation)


def contains(prediction: str, answers: Sequence[str]) -> float:
    return float(any(answer.lower() in prediction.lower() for answer in answers))


def exact_match(prediction: str, answers: Sequence[str]) -> float:
    return float(_words(prediction) in map(_words, answers))


def token_f1(prediction: str, answers: Sequence[str]) -> float:
    """SQuAD's: over words, without case, punctuation or articles."""
    said = collections.Counter(_words(prediction))

    def f1(wanted: collections.Counter) -> float:
        size = said.total() + wanted.total()
        return 2 * (said & wanted).total() / size if size else 1.0

    return max(f1(collections.Counter(_words(answer))) for answer in answers)


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split()
