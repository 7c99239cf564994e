"""Update rules at the same measured state, parameters, output norm and gate."""

import collections
import dataclasses
import statistics

import numpy as np
from etils import epath
from matplotlib.axes import Axes

from based_jax import plots, sweeps
from experiments import fitting, program, recall
from experiments.gated_output import gated
from experiments.program import Flags, Row

FEWEST_QUERIES = 100
ERRORS = {"interference": "0.25", "misalignment": "0.55", "other_errors": "0.8"}


def plan(values: Flags, workdir: epath.Path) -> sweeps.Sweep:
    scale = values.scale
    names = ["Taylor", "log-linear"] if scale == "smoke" else recall.RULES
    points = []
    # At `laptop` scale, the larger states solve the task with most rules.
    for dim in recall.RULE_TAYLOR_DIMS[scale][: 1 if scale == "laptop" else None]:
        points += alike([recall.matched(scale, name, dim) for name in names])
    return recall.sweep(scale, points)


def alike(points: list[sweeps.Point]) -> list[sweeps.Point]:
    """All with the same output norm and gate, and with an MLP that evens their parameters."""
    models = []
    for point in points:
        layers = {name: gated(layer) for name, layer in point.config.model.mixers.items()}
        mlp: Row = {"mlp": "relu2", "mlp_width": point.config.model.width // 2}
        models.append(dataclasses.replace(point.config.model, mixers=layers, **mlp))
    largest = max(models, key=fitting.parameters)
    evened = (fitting.matched(model, largest, "mlp_width") for model in models)
    return [
        point._replace(config=dataclasses.replace(point.config, model=model))
        for point, model in zip(points, evened, strict=True)
    ]


def draw(rows: list[Row], workdir: epath.Path) -> None:
    results = sweeps.results(rows)
    # Each rule's sizes come in rising order.
    largest = {result.labels["model"]: result for result in results}
    sets = recall.test_sets(rows[0])
    with plots.panels(workdir / "equal_state.png", 3) as (frontier, errors, reach):
        if len(results) > len(largest):
            plots.draw_curves(frontier, rows, recall.model_name, lambda row: row["state_bytes"])
            frontier.set(xlabel="measured state (bytes)", ylim=(0, 1.03))
        else:
            plots.draw_bars(frontier, largest)
            frontier.set(xlim=(0, 1.05))
        frontier.set_title(recall.described(sets))
        _draw_errors(errors, largest)
        _draw_reach(reach, largest)
        which = "Largest state, " * (len(results) > len(largest))
        for axes in errors, reach:
            axes.set_title(f"{which}{recall.described(sets[-1:])}")


def _draw_errors(axes: Axes, results: dict[str, sweeps.Result]) -> None:
    """A seed that diverged answers nothing, which is one of the other errors."""

    def share(row: Row, error: str) -> float:
        return row["test"]["sets"][-1][error] if row["test"] else float(error == "other_errors")

    left = np.zeros(len(results))
    for error, shade in ERRORS.items():
        shares = [statistics.fmean(share(row, error) for row in r.rows) for r in results.values()]
        axes.barh(list(results), shares, left=left, label=error.replace("_", " "), color=shade)
        left += shares
    axes.set(xlabel="share of queries answered wrongly", xlim=(0, 1))
    axes.invert_yaxis()
    axes.legend()


def _draw_reach(axes: Axes, results: dict[str, sweeps.Result]) -> None:
    for marker, (name, result) in zip("osD^vP*", results.items(), strict=False):
        finished = [row for row in result.rows if row["test"]]
        asked = collections.Counter[int]()
        right = collections.Counter[int]()
        for row in finished:
            for distance, queries, answered in row["test"]["sets"][-1]["by_distance"]:
                asked[distance] += queries
                right[distance] += answered
        shown = sorted(distance for distance in asked if asked[distance] >= FEWEST_QUERIES)
        # The seeds that diverged count as answering nothing.
        scores = [right[d] / asked[d] * len(finished) / len(result.rows) for d in shown]
        axes.plot([f"{d} to {2 * d - 1}" for d in shown], scores, marker=marker, label=name)
    axes.set(xlabel="tokens from value to query", ylabel="test accuracy", ylim=(0, 1.03))


if __name__ == "__main__":
    raise SystemExit(program.sweep_main("equal_state", __doc__, plan, draw))
