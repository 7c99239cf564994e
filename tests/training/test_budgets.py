"""Sweeps at equal state or parameters, and sweeping and describing from Python."""

import json

import jax
import pytest

from based_jax import load_config
from based_jax.description.api import describe
from based_jax.runs import probes
from based_jax.runs.identity import probes_agree
from based_jax.sweeps import budgets
from based_jax.sweeps.api import sweep
from based_jax.sweeps.runner import Point
from based_jax.sweeps.search import nearest_size
from tests.cli.commands import based, mistake

TOY = "model.mixers.toy.kind=tests.mixers.broken:Toy"
CURVES = {
    "quadratic": lambda n: 3 * n * n + 50,
    "multiples of 12": lambda n: None if n % 12 else n * n,
    "divisors of 24": lambda n: None if 24 % n else 100 * n,
    "falling": lambda n: 10_000 // n if n <= 90 else None,
    "levelling off": lambda n: 40 * min(n, 50),
}


@pytest.mark.parametrize("name", CURVES)
def test_the_search_agrees_with_trying_every_size(name):
    curve = CURVES[name]
    values = [value for size in range(1, 400) if (value := curve(size)) is not None]
    for start in 1, 7, 24, 64:
        for target in 1, 130, 777, 1999, 2500, 9000:
            found = curve(nearest_size(curve, target, start))
            assert abs(found - target) == min(abs(value - target) for value in values)


def fit(what, budget, *changes, keys=(), preset="mqar"):
    point = Point({"config": preset}, load_config(preset, changes))
    return budgets.sized([point], what, [budget], keys)[0]


@pytest.mark.parametrize(
    "kind, key",
    [("linear", "feature_dim"), ("gated_deltanet", "key_dim"), ("h3", "state_dim")],
)
def test_a_built_in_mixer_has_a_key_to_turn(kind, key):
    layers = f"model.layers=small_conv,{kind}"
    wanted = load_config("mqar", [layers, f"model.mixers.{kind}.{key}=10"])
    point = fit("state_bytes", describe(wanted)["state_bytes"] + 1, layers)
    assert point.config == wanted


def test_state_is_that_of_the_longest_test():
    changes = "model.layers=attention", "examples.test=[{length: 64}]"
    point = fit("state_bytes", 2 * 64 * 24 * 4, *changes, keys=["width"])  # Keys and values.
    assert point.config.model.width == 24 and point.budgets["state_bytes"]["close"]


def test_the_mlp_takes_up_what_the_width_cannot():
    point = fit("parameters", 30_000, "model.layers=taylor", preset="tiny")
    assert describe(point.config)["parameters"] == point.budgets["parameters"]["measured"]
    assert point.budgets["parameters"]["measured"] == pytest.approx(30_000, rel=0.01)


def test_a_miss_is_told():
    (miss,) = budgets.misses([fit("state_bytes", 100, "model.layers=attention")])
    assert "cannot meet state_bytes=100" in miss and "kv_heads=1" in miss


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--state_bytes=lots"], "takes numbers"),
        (["--parameters=0"], "1 or more"),
        (["--state_key=heads"], "needs a budget"),
        (["--state_bytes=99", "--state_key=dim"], "among model.mixers.taylor.heads"),
        (["--parameters=99", "--vary=model.width=8,16"], "both varied and sized"),
        (["--parameters=99", "--state_bytes=99"], "give --parameters_key"),
    ],
)
def test_mistakes(flags, message, tmp_path):
    assert message in mistake("sweep", "--config=mqar", f"--workdir={tmp_path}", *flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_users_mixer_joins_taylor_at_equal_state(tmp_path):
    small = [TOY, "model.layers=[taylor]", "train.steps=1", "examples.test_count=64"]
    flags = ["--vary=model.layers.0=taylor,toy", "--state_bytes=first", f"--workdir={tmp_path}"]
    printed = based("sweep", "--config=mqar", "--set", *small, *flags)
    text = (tmp_path / "rows.jsonl").read_text()
    taylor, toy = map(json.loads, text.splitlines())
    assert taylor["config"]["model"]["mixers"]["taylor"]["feature_dim"] == 8
    budget = taylor["state_bytes"]
    assert toy["state_bytes"] == toy["point"]["state_budget"] == budget
    # It carries `size` floats and two integers.
    turned = {"key": "model.mixers.toy.size", "size": budget // 4 - 2}
    assert toy["budgets"] == {
        "state_bytes": {"budget": budget, **turned, "measured": budget, "close": True}
    }

    vary = {"model.layers.0": ["taylor", "toy"]}
    config = load_config("mqar", small)
    assert sweep(config, tmp_path, vary=vary, state_bytes=budget, state_key="toy.size") == printed
    assert (tmp_path / "rows.jsonl").read_text() == text


def test_describe_gives_what_the_command_prints_and_keeps_the_platform(monkeypatch):
    printed = based("describe", "--config=mqar", "--set=model.width=8", "--length=99")
    monkeypatch.setattr(jax.config, "update", None)
    given = describe(load_config("mqar"), overrides=["model.width=8"], length=99)
    assert json.loads(json.dumps(given)) == printed


CELL = """
import dataclasses, based_jax
SCALE, UNUSED = {}, {}
def helper(x):
    return SCALE * x  # {}
@dataclasses.dataclass(frozen=True)
class CellConfig:
    size: int = 1
class Cell(based_jax.Mixer, config=CellConfig):
    def __call__(self, x, state=None, *, segment_ids=None):
        return helper(x), state
"""


def test_an_edit_in_a_notebook_is_seen_and_only_if_the_mixer_uses_it():
    def fingerprint(*blanks):
        source, name = CELL.format(*blanks), f"<cell {blanks}>"
        exec(compile(source, name, "exec"), {"__name__": "__main__"})
        model = load_config("mqar", ["model.layers=['__main__:Cell']"]).model
        return probes.of_layers(model, 8)["mixer __main__:Cell"]

    first = fingerprint(1, 1, "a")
    assert probes_agree(first, fingerprint(1, 2, "b"))
    assert not probes_agree(first, fingerprint(2, 1, "a"))
