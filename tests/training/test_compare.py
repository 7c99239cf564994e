"""`based compare`: its models, its verdicts and its page."""

import html.parser
import json
import pathlib
import shlex

import numpy as np
import pytest
from etils import epath

import based_jax
from based_jax import UserError, mixers, sweeps
from based_jax.comparison import api, contenders, page, suite, tables, verdicts
from based_jax.comparison.contenders import Part
from based_jax.comparison.jobs import Job
from based_jax.config.loading import to_fields
from based_jax.data.task_data import TaskData
from based_jax.model.weights import Blueprint
from pallas_kernels.core.verdicts import source_digest
from tests.blocks import parts
from tests.cli.commands import based, mistake
from tests.mixers import users

FRAME = based_jax.load_config("compare")
PUBLISHED = pathlib.Path(__file__).parents[2] / "docs" / "results"


def sizes(config):
    blueprint = Blueprint(config.model)
    return blueprint.parameters, sum(blueprint.state_bytes(64))


@pytest.mark.parametrize("name", ["gated_deltanet", "mamba2"])
def test_a_baseline_has_baseds_state_and_parameters(name):
    one = contenders.baseline(name, FRAME)
    assert sizes(one.config) == pytest.approx(sizes(FRAME), rel=0.05)
    smaller, larger = (sizes(config)[1] for config in one.other_states)
    assert smaller < 0.7 * sizes(FRAME)[1] < 0.4 * larger


def test_of_two_keys_that_set_the_state_one_that_was_not_chosen_is_turned():
    one = contenders.contender(Part("mixer", users.GatedRecurrence, {"channels": 16}), None, FRAME)
    assert sizes(one.config) == pytest.approx(sizes(FRAME), rel=0.05)
    assert one.config.model.mixers["mixer"].channels == 16


def test_a_state_that_is_a_vector_gets_no_more_parameters_and_keeps_its_mlp():
    one = contenders.contender(Part.of("mixer", users.GatedRecurrence), None, FRAME)
    parameters, state = sizes(one.config)
    assert parameters == pytest.approx(sizes(FRAME)[0], rel=0.01) and state < sizes(FRAME)[1]
    assert one.config.model.mlp_width == pytest.approx(2 * FRAME.model.width, abs=2)
    assert "through channels" in one.note and "1.6 times the parameters" in one.note


@pytest.mark.parametrize(
    "given", ["window {window: 2}", mixers.WindowConfig(window=2), "attention"]
)
def test_a_state_that_was_chosen_or_that_grows_is_left_alone(given):
    one = contenders.contender(Part.of("mixer", given), None, FRAME)
    mixer = one.config.model.mixers["mixer"]
    assert (
        (getattr(mixer, "window", 2), mixer.heads) == (2, 4) and one.note and not one.other_states
    )
    assert sizes(one.config)[0] == pytest.approx(sizes(FRAME)[0], rel=0.01)


@pytest.mark.parametrize("name", [name for name in suite.ABILITIES if name != suite.TEXT])
def test_each_task_can_be_drawn_stretched_and_sent_to_a_worker(name):
    config = suite.config_for(name, suite.ABILITIES[name], FRAME, ["train.min_steps=7"])
    assert TaskData(config).longest_test < config.task.stretched(4).length
    job = Job("a", "b", config, [config], [0.1], [0], [])
    assert Job.of(json.loads(json.dumps(job.fields()))) == job and config.train.min_steps == 7


def scores(*values, capped=False, metric="test_accuracy"):
    return {"metric": metric, "by_factor": {"1": list(values)}, "capped": capped}


@pytest.mark.parametrize(
    "mine, theirs, word",
    [
        (scores(1, 1, 0.99), scores(0.5, 0.55, 0.6), "better"),
        (scores(0.5, 0.5, 0.5), scores(1, 1, 1), "worse"),
        (scores(2.0, 2.01, 2.02, metric="test_bits_per_byte"), scores(2.2, 2.21, 2.2), "better"),
        (scores(1, 1, 1), scores(0.3, 0.9, 0.4), "undecided"),
        (scores(1, 1, 1), scores(0.99, 0.99, 0.99), "undecided"),
        (scores(1, 1, 1), scores(0.5, 0.5, 0.5, capped=True), "undecided"),
        (scores(1), scores(0.5, 0.5, 0.5), "undecided"),
        (scores(2, 2, np.inf, metric="test_bits_per_byte"), scores(3, 3, 3), "undecided"),
    ],
)
def test_verdicts(mine, theirs, word):
    assert verdicts.verdict(mine, theirs, 1)[0] == word


def test_equal_models_are_seldom_told_apart():
    draws = np.random.default_rng(0).normal(0.7, 0.1, (400, 2, 3)).tolist()
    words = [verdicts.verdict(scores(*mine), scores(*theirs), 1)[0] for mine, theirs in draws]
    assert 0.92 < words.count("undecided") / len(words) < 0.99


class Parsed(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_names_stay_text():
    results = json.loads((PUBLISHED / "comparison.json").read_text())
    name = '<script>a</script> "$x_1$" | 100% \\input{y}'
    results["models"][0]["name"] = results["command"] = results["tasks"][0]["title"] = name
    results["tasks"] = results["tasks"][:1]
    parsed = Parsed(page.html(results))
    assert name in parsed.text and "script" not in parsed.tags
    assert parsed.addresses and all(address.startswith("data:") for address in parsed.addresses)
    cells = tables.cells(results)
    assert r"\<script\>a\</script\>" in tables.markdown(cells) and r" \| " in tables.markdown(cells)
    assert r"\$x\_1\$" in tables.latex(cells) and r"\% \textbackslash{}input\{y\}" in tables.latex(
        cells
    )


def test_the_published_scores_follow_from_the_published_rows():
    rows = sweeps.read_rows(epath.Path(PUBLISHED / "comparison.jsonl.gz"))
    results = json.loads((PUBLISHED / "comparison.json").read_text())
    for task in results["tasks"]:
        config = suite.config_for(task["name"], suite.ABILITIES[task["name"]], FRAME, [])
        for model, published in zip(results["models"], task["scores"], strict=True):
            wanted = to_fields(config.task)
            own = [
                r
                for r in rows
                if (r["point"]["model"], r["config"]["task"]) == (model["name"], wanted)
            ]
            assert json.loads(json.dumps(verdicts.scores(own))) == published


@pytest.mark.parametrize(
    "flags, words",
    [
        ([], "needs a mixer or a block"),
        (["--mixer=gal"], "unknown mixer 'gal'"),
        (["--mixer=gla {tap: 2}"], "did you mean the mixer's taps"),
        (["--mixer=gla", "--tasks=party"], "unknown task 'party'"),
        (["--mixer=gla", "--seeds=1,1"], "seeds are the same"),
        (["--mixer=gla", "--baselines=absent.jsonl"], "no rows at"),
    ],
)
def test_a_mistake_is_refused_and_leaves_nothing(flags, words, tmp_path):
    assert words in mistake("compare", *flags, f"--workdir={tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()


def test_layers_of_one_name_get_their_own_pages():
    layers = ["one:Mine", "two:Mine", "one:Mine {shift: 1}", "one:Mine {shift: -1}"]
    assert len({api._page_stem("Mine", layer) for layer in layers}) == len(layers)


def test_kept_baselines_end_with_the_code_that_made_them(tmp_path, monkeypatch):
    module = tmp_path / "based_jax" / "comparison" / "api.py"
    module.parent.mkdir(parents=True)
    monkeypatch.setattr(api, "__file__", str(module))
    places = []
    for code in "decay = 1", "decay = 2", "decay = 1":
        module.parent.with_name("mixer.py").write_text(code)
        source_digest.cache_clear()
        places.append(api._kept_baselines("mqar"))
    assert places[0] == places[2] != places[1]


BRIEF = ["model.layers=none,window", "model.per_layer={}", "model.width=8", "optimizer.kind=adamw"]
BRIEF += [
    "train.steps=4",
    "train.eval_every=2",
    "train.stop_accuracy=0.01",
    "examples.test_count=8",
]
BRIEF += ["task.length=4"]
QUICK_CHECK = ["rows", "pieces", "documents", "gradients", "padding"]


@pytest.mark.slow
def test_a_block_that_sees_ahead_is_refused(tmp_path):
    with pytest.raises(UserError, match="breaks the causality contract"):
        options = {"against": [], "tasks": "parity", "overrides": BRIEF, "skip": QUICK_CHECK}
        based_jax.compare("none", tmp_path, block=parts.SeesAhead, **options)


@pytest.mark.slow
def test_a_second_idea_costs_only_its_own_runs(tmp_path):
    flags = ["--against=none", "--tasks=parity", "--seeds=0,1", "--rates=0.01,0.02,0.04"]
    flags += [f"--skip={','.join(QUICK_CHECK)},causality", *(f"--set={change}" for change in BRIEF)]
    first = based(
        "compare", "--mixer=small_conv", *flags, "--workers=1", f"--workdir={tmp_path / 'a'}"
    )
    assert [line["length"] for line in first["verdicts"]] == ["1×", "4×"]
    command = json.loads((tmp_path / "a" / "small-conv.json").read_text())["command"]
    assert command in Parsed(pathlib.Path(first["page"]).read_text()).text
    assert based(*shlex.split(command)[1:], "--workers=0") == first

    second = "--mixer=small_conv {taps: 2}", "--first_look", "--workers=0"
    based("compare", *second, *flags, f"--workdir={tmp_path / 'b'}")
    rows = [json.loads(path.read_text()) for path in (tmp_path / "b" / "parity" / "rows").iterdir()]
    trained = [row for row in rows if (tmp_path / "b" / "parity" / "runs" / row["run"]).exists()]
    assert {row["config"]["model"]["mixers"]["mixer"]["kind"] for row in trained} == {"small_conv"}
    assert {row["seed"] for row in trained} == {0} and len(rows) > len(trained)
