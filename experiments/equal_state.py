"""Update rules at the same measured state, precision, local mixer and depth."""

import collections

import numpy as np
from absl import flags
from etils import epath

from based_jax.sweeps.plots import MARKERS, draw_bars, draw_curves
from based_jax.sweeps.rows import Row, chosen, spread
from based_jax.sweeps.runner import Sweep
from based_jax.system import plotting
from experiments import recall, sweep_program, update_rules

FEWER_RULES = {
    "smoke": ["Taylor", "log-linear"],
    "brief": ["Taylor", "plain linear", "scalar decay", "Gated DeltaNet", "log-linear"],
}
FEWEST_QUERIES = 100
ERRORS = {"interference": "interference", "misalignment": "misalignment", "other_errors": "other"}


def plan(values: flags.FlagValues) -> Sweep:
    scale = values.scale
    names = FEWER_RULES.get(scale, update_rules.RULES)
    dims = update_rules.TAYLOR_DIMS[scale]
    return recall.sweep(scale, [update_rules.matched(scale, n, d) for d in dims for n in names])


@plotting.styled()
def draw(rows: list[Row], workdir: epath.Path) -> None:
    figure, (frontier, errors, reach) = plotting.new_figure(3)
    if len(chosen(rows)) > len(set(map(recall.model_name, rows))):
        draw_curves(frontier, rows, recall.model_name, lambda row: row["state_bytes"])
        frontier.set(xlabel="measured state (bytes)", ylabel="test accuracy", ylim=(0, 1.03))
    else:
        draw_bars(frontier, rows, recall.model_name)
        frontier.set(xlabel="test accuracy", xlim=(0, 1.05))
    frontier.set(title=recall.describe_sets(rows[0]))
    if frontier.get_legend_handles_labels()[0]:
        frontier.legend()

    by_state = sorted(chosen(rows), key=lambda seeds: seeds[0]["state_bytes"])
    largest = {recall.model_name(seeds[0]): seeds for seeds in by_state}
    largest = {name: largest[name] for name in dict.fromkeys(map(recall.model_name, rows))}
    title = f"Largest state, {recall.describe_sets(rows[0], slice(-1, None))}"
    left = np.zeros(len(largest))
    for (key, label), shade in zip(ERRORS.items(), ("0.25", "0.55", "0.8"), strict=True):
        shares = [spread(s, lambda row: recall.hardest(row)[key])[0] for s in largest.values()]  # noqa: B023
        errors.barh(list(largest), shares, left=left, label=label, color=shade)
        left += shares
    errors.set(xlabel="share of queries answered wrongly", title=title, xlim=(0, 1))
    errors.invert_yaxis()
    errors.legend()

    for index, (name, seeds) in enumerate(largest.items()):
        asked, right = collections.Counter[int](), collections.Counter[int]()
        for row in (row for row in seeds if row["test"]):
            for distance, queries, answered in recall.hardest(row)["by_distance"]:
                asked[distance] += queries
                right[distance] += answered
        shown = sorted(distance for distance in asked if asked[distance] >= FEWEST_QUERIES)
        ranges, scores = (
            [f"{d} to {2 * d - 1}" for d in shown],
            [right[d] / asked[d] for d in shown],
        )
        reach.plot(ranges, scores, marker=MARKERS[index], label=name)
    reach.set(
        xlabel="tokens from value to query", ylabel="test accuracy", title=title, ylim=(0, 1.03)
    )
    reach.legend(loc="upper left", bbox_to_anchor=(1, 1))
    plotting.save_figure(figure, workdir / "equal_state.png")


if __name__ == "__main__":
    raise SystemExit(sweep_program.main("equal_state", __doc__, plan, draw, brief=True))
