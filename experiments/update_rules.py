"""Recurrent mixers, each sized to the state of a Taylor mixer.

Each is one head after the same small convolution, and has no convolution of its own.
"""

import functools
from collections.abc import Callable
from typing import Any

from based_jax import mixers
from based_jax.data.task_data import TaskData
from based_jax.model.weights import Blueprint
from based_jax.sweeps.runner import Point
from experiments import recall
from experiments.fitting import nearest

RULES: dict[str, Callable[[int], Any]] = {
    "Taylor": lambda dim: mixers.TaylorConfig(1, dim),
    "gated Taylor": lambda dim: mixers.GatedTaylorConfig(1, dim),
    "Gated DeltaNet": lambda dim: mixers.GatedDeltaNetConfig(1, dim, taps=1),
    "GLA": lambda dim: mixers.GLAConfig(1, dim),
    "scalar decay": lambda dim: mixers.ScalarDecayConfig(1, dim, taps=1),
    "plain linear": lambda dim: mixers.LinearConfig(1, "pos_elu", dim),
    "log-linear": lambda dim: mixers.LogLinearConfig(1, dim, taps=1),
}
WIDTH = {"smoke": 32, "brief": 32, "laptop": 32, "paper": 64}
TAYLOR_DIMS = {"smoke": [4], "brief": [4, 6, 8], "laptop": [8], "paper": [8, 16, 24]}


def gated(scale: str) -> list[str]:
    """The rules that join the paper's own figures."""
    return [] if scale in ("smoke", "brief") else ["gated Taylor", "Gated DeltaNet", "GLA"]


def matched(scale: str, name: str, taylor_dim: int) -> Point:
    """The rule at the key width whose state comes closest to that of Taylor at this d'."""
    if name.endswith("Taylor"):
        return _point(scale, name, taylor_dim)
    budget = _state_bytes(scale, "Taylor", taylor_dim)
    return _point(scale, name, nearest(functools.partial(_state_bytes, scale, name), budget))


def _point(scale: str, name: str, dim: int) -> Point:
    return recall.point(scale, name, WIDTH[scale], dim, [recall.CONV, RULES[name](dim)])


@functools.cache
def _state_bytes(scale: str, name: str, dim: int) -> int:
    longest = TaskData(recall.base(scale)).longest_test
    return sum(Blueprint(_point(scale, name, dim).config.model).state_bytes(longest))
