import math
from fractions import Fraction

import pytest

import based_jax
from based_jax import theory
from based_jax.theory import information
from tests.cli.commands import based


def test_the_decks_figures():
    two, three, four = map(theory.HierarchyTheorem, (2, 3, 4))
    assert [t.recurrent_layers for t in (two, three, four)] == [4096, 134_217_728, 2**48]
    assert [t.exponent for t in (two, three, four)] == [
        Fraction(1, n) for n in (1024, 16384, 262144)
    ]
    assert round(two.threshold(2**20), 4) == 1.0136
    assert two.is_vacuous(2**1024 - 1) and not two.is_vacuous(2**1024)
    assert two.threshold(2**10240) == 1024 and two.log2_least_length(1024) == 10240


@pytest.mark.parametrize("steps", [2, 3])
def test_the_hard_instance_in_whole_numbers(steps):
    k, got = (6 * steps) ** 8 * 8 ** (2 * steps**2), theory.HierarchyTheorem(steps).hard_instance(6)
    assert got["m"] == pytest.approx(math.log2(k ** (1 + sum(8**r for r in range(steps)))))
    assert got["n_1"] == pytest.approx(math.log2(k ** (4 * 8 ** (steps - 2))))


@pytest.mark.parametrize("bits", [0, 1, 8, 24, 64, 1000, 20_000])
def test_the_largest_tables_in_whole_numbers(bits):
    counts = {
        "recall": lambda n: 2**n,
        "evaluation": lambda n: n**n,
        "permutation": math.factorial,
        "two_sum": lambda n: math.comb(n * n, n - 1) if n else 1,
    }
    for task, count in counts.items():
        n = information.largest_table(task, bits)
        assert count(n) <= 2**bits < count(n + 1)


def test_counts_stay_accurate_when_they_are_huge():
    assert information.log2_subsets(10**14, 9) == pytest.approx(math.log2(math.comb(10**14, 9)))
    want = math.log2(sum(math.comb(4096, j) for j in range(1, 65)))
    assert information.log2_value_sets(4096, 64) == pytest.approx(want)


def test_describe_flags_a_vacuous_threshold():
    result = based("describe", "--config=based_360m", f"--length={2**20}")
    bounds = {row["name"]: row for row in result["bounds"]}
    assert bounds["token_bits"]["value"] == 16 * 64 * 16
    assert bounds["linear_state_bits"]["value"] == 16 * 64 * 65 * 16
    assert bounds["state_bits"]["value"] == 8 * result["state_bytes"]
    assert bounds["base_conv_depth"]["value"] == math.ceil(math.log2(2 * 16 + 1))
    assert round(bounds["theorem_threshold"]["value"], 4) == 1.0136
    assert "vacuous" in bounds["theorem_threshold"]["meaning"]


@pytest.mark.parametrize("length, said", [(8, "can read all"), (4096, "is not ruled out")])
def test_the_sparse_bound_keeps_to_its_range(length, said):
    model = based_jax.load_config(
        "lookup", ["model.layers=sparse", "model.mixers.sparse.selected=2"]
    ).model
    assert said in theory.bounds(model, length)["sparse_summary_bits"].meaning


def test_the_theorem_says_nothing_of_enough_full_layers():
    bounds = theory.bounds(based_jax.load_config("composition").model, 32, steps=2)
    assert bounds["full_attention_rounds"].value == 3
    assert bounds["theorem_threshold"].meaning.startswith("says nothing")
