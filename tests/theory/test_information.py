import itertools
import math

import pytest

from based_jax.tasks import MQAR
from based_jax.theory.information import best_accuracy


def test_the_ends_of_the_bound():
    assert best_accuracy(MQAR(64, 4, 1), 0) == pytest.approx(1 / 32, abs=1e-6)
    entropy = math.log2(32 * 31 * 30 * 29)
    assert best_accuracy(MQAR(64, 16, 4), entropy - 0.5) < 1
    assert best_accuracy(MQAR(64, 16, 4), entropy + 1e-9) == 1


@pytest.mark.parametrize("bits", [0, 1, 2])
def test_no_code_beats_it(bits):
    tables = list(itertools.permutations(range(3), 2))
    best = max(
        sum(max(sum(map(int.__eq__, table, guess)) for guess in guesses) for table in tables)
        for guesses in itertools.combinations(itertools.product(range(3), repeat=2), 2**bits)
    )
    assert best / 12 <= best_accuracy(MQAR(6, 8, 2), bits) < 1
