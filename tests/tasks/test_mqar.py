import collections
import itertools
import pathlib
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from based_jax.tasks import MQAR, Examples
from based_jax.tasks.base import distinct

AUTHORS = np.load(pathlib.Path(__file__).parent.parent / "golden" / "mqar_sample.npz")


def slots_by_key(examples, pairs):
    """[count, pairs]: the slot in which each key, in order, is asked."""
    values = examples.tokens[:, 1 : 2 * pairs : 2]
    return ((examples.labels[:, None] == values[..., None]).argmax(-1) - 2 * pairs) // 2


def rank_correlation(slots):
    return np.mean([stats.spearmanr(row, range(len(row)))[0] for row in slots])


def test_statistics_match_the_authors_long_run():
    slots = slots_by_key(MQAR(length=64, pairs=4).sample(40_000, 0), 4)
    assert slots.mean() == pytest.approx(7.12, abs=0.06)
    assert (slots == 0).any(axis=1).mean() == pytest.approx(0.722, abs=0.008)
    slots = slots_by_key(MQAR(length=256, pairs=64).sample(1000, 0), 64)
    assert (np.sort(slots) == np.arange(64)).all()
    assert rank_correlation(slots) == pytest.approx(0.533, abs=0.01)


@pytest.mark.parametrize("length, pairs", [(64, 4), (256, 64)])
def test_the_authors_sample_could_be_ours(length, pairs):
    task = MQAR(length=length, pairs=pairs)
    theirs = Examples(*(AUTHORS[f"{name}_{length}_{pairs}"] for name in ("inputs", "labels")))
    ours = task.sample(2000, 1)
    for part in (
        lambda e: slots_by_key(e, pairs)[:, 0],
        lambda e: slots_by_key(e, pairs)[:, -1],
        lambda e: e.tokens[:, : 2 * pairs : 2],
        lambda e: e.tokens[:, 1 : 2 * pairs : 2],
        lambda e: e.tokens[:, 2 * pairs + 1 :: 2],
    ):
        assert stats.ks_2samp(part(theirs).ravel(), part(ours).ravel()).pvalue > 0.005
    assert (task.solve(theirs.tokens) == theirs.labels)[theirs.labels >= 0].all()


@pytest.mark.parametrize("seed", range(20))
def test_the_solver_is_exact_and_only_the_authors_filler_collides(seed):
    rng = np.random.default_rng(seed)
    pairs = int(rng.integers(1, 9))
    sizes = 2 * pairs + int(rng.integers(2, 200)), 4 * pairs + 2 * int(rng.integers(9)), pairs
    task, clean = MQAR(*sizes), MQAR(*sizes, filler="collision_free")
    tokens, labels = task.sample(300, seed)
    assert ((labels >= 0).sum(axis=1) == pairs).all()
    assert (task.solve(tokens) == labels)[labels >= 0].all()
    assert (task.solve(tokens) != labels).any()
    tokens, labels = clean.sample(300, seed)
    assert (clean.solve(tokens) == labels).all()
    assert tokens.min() >= 0 and tokens.max() < clean.vocab_size


def test_keys_fill_the_lower_half_less_zero_and_values_the_upper():
    tokens = MQAR(vocab_size=12, length=8, pairs=2).sample(200, 0).tokens
    assert set(tokens[:, 0:4:2].flat) == {1, 2, 3, 4, 5}
    assert set(tokens[:, 1:4:2].flat) == {6, 7, 8, 9, 10, 11}


def test_a_seed_fixes_everything():
    first, again, other = (np.stack(MQAR().sample(5, seed)) for seed in (3, 3, 4))
    assert (first == again).all() and (first != other).any()


@pytest.mark.parametrize("below", [4, 16])
def test_distinct_draws_are_uniform(below):
    counts = collections.Counter(map(tuple, distinct(np.random.default_rng(0), 20_000, 2, below)))
    assert set(counts) == set(itertools.permutations(range(below), 2))
    assert stats.chisquare(list(counts.values())).pvalue > 0.005


def test_errors_are_told_apart():
    tokens = np.array([[1, 11, 2, 12, 3, 13, 4, 14, 1, 0, 2, 0, 3, 0, 4, 0]] * 2)
    task = MQAR(20, 16, 4)
    predictions = np.array([[11, 13, 11, 19], [13, 2, 13, 1]])
    assert task.score(Examples(tokens, task.solve(tokens)), predictions) == {
        "accuracy": 2 / 8,
        "misalignment": 2 / 8,
        "interference": 2 / 8,
        "other_errors": 2 / 8,
        "by_distance": [[4, 8, 2]],
    }


@pytest.mark.parametrize(
    "settings", [{"pairs": 17}, {"length": 65}, {"vocab_size": 9}, {"filler": "x"}, {"pairs": 0}]
)
def test_impossible_settings_are_refused(settings):
    with pytest.raises(ValueError, match="must be"):
        MQAR(**settings)


def test_it_imports_alone():
    check = "import sys, based_jax.tasks; assert not {'jax', 'flax', 'yaml'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
