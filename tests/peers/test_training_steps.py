"""The benchmark of whole steps gives both libraries the same work."""

import pytest

from tests.experiments.test_smoke import smoke

pytestmark = pytest.mark.peers


def test_both_libraries_start_from_one_loss(tmp_path):
    (row,) = smoke("training_steps", tmp_path, "--family=mamba2", package="benchmarks")["rows"]
    assert row["first_loss"] == pytest.approx(row["their_first_loss"], rel=1e-5)
