"""The tasks that separate architectures, each against a plain statement of its answer."""

import itertools
import random
import re

import numpy as np
import pytest

from based_jax import UserError, tasks
from based_jax.tasks import haystacks

TASKS = [
    tasks.Parity(),
    tasks.Words(),
    tasks.Words(symbols=5, length=9),
    tasks.Copying(),
    tasks.SelectiveCopying(),
    tasks.NoisyRecall(),
    tasks.FuzzyRecall(),
    tasks.ReassignedRecall(),
    tasks.FuzzyRecall(writes=2, pairs=3, key_tokens=3, length=33),  # With no room for noise.
    tasks.Hops(steps=2, repeats=2),
    tasks.MQAR(vocab_size=64, pairs=8),
]


@pytest.mark.parametrize("factor", [1, 4])
@pytest.mark.parametrize("task", TASKS, ids=repr)
def test_the_solver_is_exact_and_no_shortcut_is(task, factor):
    longer = task.stretched(factor)
    tokens, labels = longer.sample(50, (1, 2))
    assert tokens.shape == (50, longer.length) and longer.length > 0.7 * factor * task.length
    assert tokens.min() >= 0 and max(tokens.max(), labels.max()) < task.vocab_size
    assert (longer.solve(tokens) == labels)[labels != -100].all()
    assert (tokens == longer.sample(50, (1, 2)).tokens).all()
    assert (tokens != longer.sample(50, (1, 3)).tokens).any()
    assert 0 < longer.best_shortcut(200)[1] < 0.85


@pytest.mark.parametrize("symbols", [2, 3, 5])
def test_a_word_is_the_product_of_its_matrices(symbols):
    matrices = np.eye(symbols, dtype=int)[list(itertools.permutations(range(symbols)))].mT
    for word, labels in zip(*tasks.Words(symbols, 12).sample(5, 0), strict=True):
        products = itertools.accumulate(matrices[word], lambda so_far, new: new @ so_far)
        assert (matrices[labels] == list(products)).all()


def test_small_cases_by_hand():
    assert tasks.Parity(length=4).solve(np.array([[1, 0, 1, 1]])).tolist() == [[1, 1, 0, 1]]
    assert tasks.Copying(length=4).solve(np.array([[7, 3, 0, 7]])).tolist() == [[-100, -100, 7, 3]]
    selective = tasks.SelectiveCopying(length=6, copied=2)
    assert selective.solve(np.array([[1, 9, 1, 4, 0, 0]]))[0, -2:].tolist() == [9, 4]
    rewritten = tasks.ReassignedRecall(alphabet=2, length=7, pairs=1, writes=2)
    assert rewritten.solve(np.array([[1, 2, 5, 1, 3, 4, 1]]))[0, -1] == 3


@pytest.mark.parametrize(
    "task, name, accuracy",
    [
        (tasks.Words(length=32), "track the sign alone", (2 + 30 / 3) / 32),
        (tasks.Parity(length=8), "multiply the last two tokens", (2 + 6 / 2) / 8),
        (tasks.MQAR(vocab_size=64, pairs=8), "the example's first value", 1 / 8),
        (tasks.ReassignedRecall(), "any of the key's values", 1 / 3 + 2 / 3 / 16),
    ],
)
def test_a_shortcut_scores_what_counting_says(task, name, accuracy):
    assert task.best_shortcut() == (name, pytest.approx(accuracy, abs=0.015))


@pytest.mark.parametrize(
    "make",
    [
        lambda: tasks.Words(symbols=9),
        lambda: tasks.Copying(length=7),
        lambda: tasks.SelectiveCopying(length=8, copied=5),
        lambda: tasks.FuzzyRecall(alphabet=2),
        lambda: tasks.NoisyRecall(length=17),
        lambda: tasks.TwoSum().stretched(2),
    ],
)
def test_an_impossible_size_is_refused(make):
    with pytest.raises(UserError):
        make()


@pytest.mark.parametrize("seed", range(20))
def test_the_harder_needles_can_be_answered_from_the_text(seed):
    def made(kind):
        text, needles = kind(random.Random(seed), 300, [1, 3, 5, 7], lambda x: len(x.split()))
        assert max(len((text + n.question + n.answer).split()) for n in needles) <= 300
        return text, needles

    text, needles = made(haystacks.many_values)
    assert re.findall(r" \d+", text) == [needle.answer for needle in needles]
    assert needles[2].question.endswith(f"are{needles[0].answer},{needles[1].answer},")
    text, needles = made(haystacks.variables)
    known = {}
    for name, source in re.findall(r"Let (\w+) equal (\w+)", text):
        known[name] = source if source.isdigit() else known[source]
    assert all(f" {known[n.question.split()[3]]}" == n.answer for n in needles)
    assert not any(f"{n.question.split()[3]} equal{n.answer}" in text for n in needles)
