"""Needles lie where they are said to, and are marked as greedy decoding would answer."""

import json
import random

import jax
import numpy as np
import pytest

import based_jax
from based_jax.evaluation import needle
from based_jax.inference.scoring import Score, score_continuations
from based_jax.system.mesh import MeshConfig, make_mesh
from based_jax.tasks.haystacks import DEPTHS, haystack
from tests.cli.commands import based, mistake
from tests.pretrained.test_special_tokens import CHAIN


@pytest.mark.parametrize("seed", range(5))
def test_a_document_fills_its_length_with_each_needle_at_its_depth(seed):
    text, needles = haystack(random.Random(seed), 8000, list(range(DEPTHS)), len)
    for question, answer, depth in needles:
        assert 7900 < len(text + question + answer) <= 8000
        assert text.count(question) == text.count(answer) == 1
        assert -0.15 < text.index(question + answer) / len(text) * DEPTHS - depth < 1.15


def test_the_greedy_tail_in_both_ways_of_scoring():
    model, mesh = based_jax.load(CHAIN), make_mesh(MeshConfig(), jax.devices()[:1])
    endings = [[301, 290, 294, 298], [290, 294, 290], [294, 298]]
    for context in [290], [301] * 40 + [290]:
        scores = score_continuations(model, [(context, ending) for ending in endings], mesh, 2)
        assert [(s.greedy, s.greedy_tail) for s in scores] == [(False, 2), (False, 0), (True, 2)]


def test_a_reader_of_the_last_quarter_scores_only_there(tmp_path, monkeypatch):
    tokenizer = based_jax.load_tokenizer(CHAIN)

    def score(model, pairs, mesh, batch_size):
        for document, ending in pairs:
            text, asked = map(tokenizer.decode, (document, ending))
            assert len(document) + len(ending) <= 4000
            yield Score(0.0, False, 6 if asked.strip() in text[-len(text) // 4 :] else 5)

    monkeypatch.setattr(needle, "score_continuations", score)
    flags = "--needle", "--needle_lengths=4000", "--needle_documents=16", "--output", tmp_path
    result = based("eval", "--checkpoint", CHAIN, *flags)
    assert [(row["kind"], row["questions"]) for row in result["needle"]] == [
        ("single", 16),
        ("multi", 128),
    ]
    for cell in result["needle_by_depth"]:
        assert cell["accuracy"] == (cell["depth"] > 0.75) or 0.6 < cell["depth"] < 0.85
    assert len((tmp_path / "needles.jsonl").read_text().splitlines()) == 144
    assert json.loads((tmp_path / "results.json").read_text())["plot"] == str(
        tmp_path / "needle.png"
    )


def test_intervals_are_wilsons_and_widen_when_a_documents_answers_agree():
    assert needle.interval([[True]] * 81 + [[False]] * 182) == pytest.approx(
        (0.2553, 0.3662), abs=1e-4
    )
    alike = needle.interval([[True] * 8] * 5 + [[False] * 8] * 5)
    assert alike == pytest.approx(needle.interval([[True]] * 5 + [[False]] * 5))
    assert np.diff(needle.interval([[True, False] * 4] * 10)) < np.diff(alike) / 2


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--needle", "--needle_lengths=40"], "do not fit in 40 tokens"),
        (["--needle", "--needle_lengths=1k"], "looks like"),
        (["--needle", "--needle_lengths=1000000000"], "lower --needle_lengths"),
        (["--needle", "--needle_kinds=both"], "single, multi, values and variables"),
        (["--seed=1"], "nothing without --needle"),
    ],
)
def test_mistakes(flags, message, tmp_path):
    assert message in mistake("eval", "--checkpoint", CHAIN, "--output", tmp_path, *flags)
