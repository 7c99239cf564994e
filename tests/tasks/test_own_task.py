"""A task of the user's own."""

import dataclasses

import numpy as np
import pytest

import based_jax
from based_jax.data.task_data import TaskData
from based_jax.tasks import Examples, Task


@dataclasses.dataclass(frozen=True)
class Echo(Task):
    """Each odd token is its own label, so the number of labels varies."""

    length: int = 6
    vocab_size: int = 8
    fault: str = ""

    def sample(self, count, seed):
        rng = np.random.default_rng(None if self.fault == "seed" else seed)
        tokens = rng.integers(self.vocab_size, size=(count, self.length))
        tokens[:, 0] = 1
        labels = np.where(tokens % 2, self.solve(tokens), -1 if self.fault == "label" else -100)
        return Examples(tokens[:, self.fault == "shape" :], labels)

    def solve(self, tokens):
        return tokens


def config_of(*settings):
    small = ["model.layers=[none]", "model.vocab_size=8", "examples.test_count=32"]
    return based_jax.load_config("tiny", [f"task={__name__}:Echo", *small, *settings])


@pytest.mark.parametrize(
    "fault, words",
    [("seed", "same seed"), ("label", "the label -1, but"), ("shape", r"of shape \(16, 6\)")],
)
def test_a_faulty_task_is_refused(fault, words):
    with pytest.raises(based_jax.UserError, match=words):
        TaskData(config_of("task.length=6", f"task.fault={fault}"))


@pytest.mark.slow
def test_it_is_swept_and_scored_and_an_edit_is_noticed(tmp_path, monkeypatch):
    vary = {"task.length": [4, 6]}
    points = based_jax.sweep(config_of("train.steps=20"), tmp_path / "sweep", vary=vary)["points"]
    assert [point["test_accuracy"] for point in points] == [1, 1]
    based_jax.train(config_of("train.steps=20"), tmp_path / "run")
    assert based_jax.evaluate(tmp_path / "run")["accuracy"] == 1
    monkeypatch.setattr(Echo, "solve", lambda self, tokens: tokens // 2)
    with pytest.raises(based_jax.UserError, match="its task .* had other contents"):
        based_jax.train(config_of("train.steps=30"), tmp_path / "run")
