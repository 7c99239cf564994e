import itertools

import numpy as np
import pytest

from based_jax.tasks import Composition, Evaluation, PermutationComposition, TwoSum


def chain(task, row):
    """i_0 … i_L, by the definition, reading the prompt from w outwards."""
    prompt, backwards = list(row[: task.prompt_length]), task.order == "paper"
    take = prompt.pop if backwards else lambda: prompt.pop(0)
    w, values, size = take(), [take()], task.size
    for radix in [1, *itertools.islice(itertools.cycle(task.branches), task.steps - 1)]:
        table = [take() for _ in range(size * radix)][:: -1 if backwards else 1]
        assert max(table) < len(table)
        values.append(table[w % radix * size + values[-1]])
        w, size = w // radix, size * radix
    assert not prompt and w == 0
    return values


@pytest.mark.parametrize("supervision", ["final", "intermediate", "chain"])
@pytest.mark.parametrize("order", ["paper", "reversed"])
@pytest.mark.parametrize("steps", [1, 2, 4])
def test_composition_follows_its_definition(steps, order, supervision):
    task = Composition(steps, 3, (2, 3), order, supervision)
    examples = task.sample(50, 0)
    want = np.array([chain(task, row) for row in examples.tokens])
    kept = {"final": 1, "intermediate": steps, "chain": steps + 1}[supervision]
    np.testing.assert_array_equal(examples.answers, want[:, -kept:])
    assert (examples.positions[:, -1] == task.length - 1).all()
    if supervision == "chain":
        np.testing.assert_array_equal(examples.tokens[:, -steps:], want[:, :-1])


@pytest.mark.parametrize("supervision", ["intermediate", "chain"])
@pytest.mark.parametrize("order", ["paper", "reversed"])
def test_no_label_needs_a_later_token(order, supervision):
    task = Composition(3, 3, (2,), order, supervision)
    first, second = task.sample(40, 0), task.sample(40, 1)
    for at in first.positions[0]:
        spliced = np.concatenate([first.tokens[:, : at + 1], second.tokens[:, at + 1 :]], axis=1)
        np.testing.assert_array_equal(task.solve(spliced)[:, at], first.labels[:, at])


@pytest.mark.parametrize("supervision, accuracy", [("chain", 0.75), ("intermediate", 1)])
def test_a_chain_counts_only_if_it_is_wholly_right(supervision, accuracy):
    task = Composition(supervision=supervision)
    examples = task.sample(4, 0)
    predictions = examples.answers.copy()
    predictions[0, 0] += 1
    assert task.score(examples, predictions)["accuracy"] == accuracy


def test_the_table_tasks_follow_their_definitions():
    for row, answers in zip(*(e := Evaluation(7, 3).sample(50, 0))[:1], e.answers, strict=True):
        assert answers.tolist() == [row[x] for x in row[7:]]
    examples = PermutationComposition(6).sample(50, 0)
    for row, answers in zip(examples.tokens, examples.answers, strict=True):
        assert sorted(row[:6]) == sorted(row[6:]) == list(range(6))
        assert answers.tolist() == [row[t] for t in row[6:]]
    for task, modulus in (TwoSum(5, queries=4), 25), (TwoSum(5, 6, 4), 6):
        examples = task.sample(1000, 0)
        for row, answers in zip(examples.tokens, examples.answers, strict=True):
            sums = [[(x - modulus + y) % modulus for y in row[:5]] for x in row[5:]]
            assert answers.tolist() == [0 in line for line in sums]
        assert examples.answers.mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("task", [Composition(), Evaluation(), PermutationComposition(), TwoSum()])
def test_a_seed_fixes_examples_that_fit_the_stated_sizes(task):
    first, again, other = (np.stack(task.sample(9, seed)) for seed in (3, 3, 4))
    assert (first == again).all() and (first != other).any()
    assert first.shape == (2, 9, task.length) and first.max() < task.vocab_size


@pytest.mark.parametrize(
    "make",
    [
        lambda: Composition(steps=40),
        lambda: Composition(branches=()),
        lambda: Composition(order="random"),
        lambda: TwoSum(8, 8),
        lambda: Evaluation(1),
    ],
)
def test_impossible_settings_are_refused(make):
    with pytest.raises(ValueError, match="must be|past the limit"):
        make()
