"""`based plot` draws the numbers that were stored, and replaces only its own plots."""

import json
import math
import pathlib
import shutil

import matplotlib
import pytest
from etils import epath
from matplotlib.figure import Figure

from based_jax.sweeps import rows as sweep_rows
from based_jax.sweeps.plots import draw_sweep
from based_jax.system import plotting, storage
from tests.cli.commands import based, metrics, mistake

FIRST_RELEASE = pathlib.Path(__file__).parents[1] / "formats" / "v1"


@pytest.fixture
def drawn(monkeypatch, tmp_path):
    """Runs the command, and gives the first panel and each line's points by its name."""

    def draw(*args):
        figures = []
        monkeypatch.setattr(plotting, "save_figure", lambda figure, _: figures.append(figure))
        based("plot", *args, f"--output={tmp_path}/plot.png")
        axes, legend = figures[0].axes[0], figures[0].legends[0]
        lines = [container[0] for container in axes.containers] or axes.lines
        points = [list(zip(*line.get_data(), strict=True)) for line in lines]
        return axes, dict(zip((t.get_text() for t in legend.get_texts()), points, strict=True))

    return draw


@pytest.fixture
def sweep(tmp_path):
    """Two mixers at two widths and two rates, of which the higher is better and has two seeds."""
    first = json.loads((FIRST_RELEASE / "sweep/rows.jsonl").read_text().splitlines()[0])
    rows = []
    for mixer, worth in ("taylor", 1), ("absent:Mixer", 2):
        for width in 16, 8:
            for rate, seed in (0.25, 0), (0.5, 0), (0.5, 1):
                score = {"accuracy": worth * width * rate / 64 + seed / 4, "loss": 1.0}
                model = {"width": width, "layers": [mixer], "mixers": {mixer: {"dim": width // 2}}}
                rows.append(
                    first
                    | {"point": {"model.layers.0": mixer, "model.width": width}, "seed": seed}
                    | {"learning_rate": rate, "validation": score, "test": score}
                    | {"state_bytes": 100 * width + worth, "config": {"model": model}}
                )
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path


def test_runs_are_overlaid_under_their_own_names(drawn, tmp_path):
    odd = tmp_path / "_$a^$\x1b"
    odd.mkdir()
    (odd / "metrics.jsonl").write_text('{"step": 1, "tokens": 5, "loss": 2}\n{"step": 2}\n{"st')
    axes, lines = drawn(FIRST_RELEASE / "run", odd, "--x=tokens")
    stored = [(row["tokens"], row["loss"]) for row in metrics(FIRST_RELEASE / "run")]
    assert lines == {"run": stored, " _$a^$\\x1b": [(5, 2)]}
    axes.figure.savefig(tmp_path / "drawn.png")  # As a formula, the name would raise.


def test_a_sweep_is_drawn_against_state_or_any_key(drawn, sweep):
    assert drawn(sweep)[1] == {
        "taylor": [(801, 0.1875), (1601, 0.25)],
        "absent:Mixer": [(802, 0.25), (1602, 0.375)],
    }
    assert drawn(sweep / "rows.jsonl", "--x=width")[1]["taylor"] == [(8, 0.1875), (16, 0.25)]
    assert drawn(sweep, "--x=taylor.dim")[1] == {"taylor": [(4, 0.1875), (8, 0.25)]}
    by_mixer = drawn(sweep, "--x=model.layers.0")[1]
    assert by_mixer["width=8"] == [("taylor", 0.1875), ("absent:Mixer", 0.25)]
    by_rate = drawn(sweep, "--x=learning_rate", "--y=validation_accuracy")[1]
    assert by_rate["taylor, width=16"] == [(0.25, 0.0625), (0.5, 0.25)]


def test_sweeps_of_the_first_release_are_read(drawn, tmp_path):
    shutil.copytree(FIRST_RELEASE / "sweep/rows", tmp_path / "cut/rows")
    rows = map(json.loads, (FIRST_RELEASE / "sweep/rows.jsonl").read_text().splitlines())
    stored = [(row["parameters"], row["test"]["loss"]) for row in rows]
    lines = drawn(FIRST_RELEASE / "sweep", tmp_path / "cut", "--x=parameters", "--y=test.loss")[1]
    assert lines == {"sweep": stored, "cut": stored}


def test_only_our_own_plot_is_replaced(sweep):
    for _ in range(2):
        based("plot", sweep, f"--output={sweep}/new/ours.png")
    Figure().savefig(theirs := sweep / "theirs.png")  # Beside rows of the first release.
    before = theirs.read_bytes()
    assert "is not our plot" in mistake("plot", sweep, f"--output={theirs}")
    assert theirs.read_bytes() == before


@pytest.mark.parametrize(
    "args, message",
    [
        ([], "give a path"),
        (["nowhere"], "there is no"),
        (["store"], "neither metrics.jsonl nor rows.jsonl"),
        (["run", "sweep"], "one at a time"),
        (["run", "--y=los"], "use one of loss, step, "),
        (["run", "--by=seed"], "each run is one line"),
        (["run", "--y=failures", "--log=y"], "no positive number"),
        (["run", "--output=plot.pdf"], "does not end in .png"),
        (["sweep", "--x=girth"], "model.width, state_bytes, parameters"),
        (["sweep", "--y=score"], "test_accuracy, "),
    ],
)
def test_mistakes(args, message, tmp_path):
    args = [arg if arg.startswith("-") else FIRST_RELEASE / arg for arg in args]
    assert message in mistake("plot", f"--output={tmp_path}/plot.png", *args)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["run/metrics.jsonl", "sweep/rows.jsonl"])
def test_rows_that_an_editor_saved_draw_as_before(name, drawn, tmp_path):
    folder = shutil.copytree(FIRST_RELEASE / name.split("/")[0], tmp_path / name.split("/")[0])
    want, file = drawn(folder)[1], tmp_path / name
    file.write_text(file.read_text().strip(), encoding="utf-8-sig", newline="\r\n")
    assert drawn(folder)[1] == want


def test_a_perplexity_that_overflowed_is_infinite(tmp_path):
    rows = sweep_rows.read_rows(FIRST_RELEASE / "sweep/rows.jsonl")
    rows[0]["test"] = {"loss": 800.0, "perplexity": None}
    assert sweep_rows.summary(rows)[0]["test_perplexity"] == math.inf
    draw_sweep(rows, epath.Path(tmp_path))
    assert (tmp_path / "sweep.png").exists()


def test_no_number_in_a_stored_row_breaks_json():
    row = {"curve": [(1, math.nan)], "sets": [{"loss": math.inf}]}
    assert json.dumps(storage.finite(row)) == '{"curve": [[1, null]], "sets": [{"loss": null}]}'


def test_our_style_is_on_our_plots_and_not_on_the_users(drawn):
    with matplotlib.rc_context({"text.parse_math": True, "axes.grid": False}):
        axes, _ = drawn(FIRST_RELEASE / "run")
        assert not axes.xaxis.label.get_parse_math()
        assert matplotlib.rcParams["text.parse_math"] and not matplotlib.rcParams["axes.grid"]
