"""Time against size, one panel for each benchmark that varied a size."""

import collections

from etils import epath
from matplotlib import ticker

from based_jax.system import plotting
from benchmarks.throughput.timing import Row


@plotting.styled()
def draw(rows: list[Row], workdir: epath.Path) -> list[str]:
    """Writes kernels.png and models.png, and returns the paths of those that have a panel."""
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row["benchmark"], row["operation"], row["phase"]].append(row)
    paths = []
    for benchmark in ("kernels", "models"):
        panels = {key[1:]: group for key, group in groups.items() if key[0] == benchmark}
        if not panels:
            continue
        figure, grid = plotting.new_figure(len(panels), columns=3 if benchmark == "kernels" else 2)
        for axes, ((operation, phase), group) in zip(grid, panels.items(), strict=True):
            size = "batch" if phase == "decode" else "length"
            for name in dict.fromkeys(row["name"] for row in group):
                points = sorted((r[size], 1e3 * r["steady_s"]) for r in group if r["name"] == name)
                axes.plot(*zip(*points, strict=True), "o-", label=name)
            first = [row for row in group if row["name"] == group[0]["name"]]
            floor = sorted((row[size], 1e3 * row["floor_s"]) for row in first)
            axes.plot(
                *zip(*floor, strict=True), "_:", color="0.4", label=f"floor ({first[0]['name']})"
            )
            unit = "ms a step" if phase == "decode" else "ms"
            axes.set(
                xscale="log", yscale="log", xlabel=size, ylabel=unit, title=f"{operation}: {phase}"
            )
            sizes = sorted({row[size] for row in group})
            axes.set_xticks(sizes, [f"{n:,}" for n in sizes])
            axes.xaxis.set_minor_locator(ticker.NullLocator())
            plotting.plain_log_labels(axes.yaxis)
            axes.legend()
        paths.append(str(workdir / f"{benchmark}.png"))
        plotting.save_figure(figure, paths[-1])
    return paths
