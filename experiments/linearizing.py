"""Recall and perplexity against state, for a pretrained Transformer with fewer full layers.

The table compares trained hybrids with their teacher. The curve is of untrained ones, with the
layers chosen by measurement or evenly spaced. Each finished row is kept, so a cut run goes on.
"""

import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from absl import flags
from etils import epath
from flax import nnx

import based_jax
from based_jax.config.loading import with_settings
from based_jax.linearization import report
from based_jax.linearization.recipe import Recipe, ReportConfig
from based_jax.model.hybrids import replaced
from based_jax.system import plotting, storage
from experiments import program

Row = dict[str, Any]
_SMOKE = ["window=4", "length=16", "feature_dim=2", "fit_tokens=32", "distill_tokens=32"]
_SMOKE += ["report.length=512", "report.tokens=64", "report.state_length=64"]
_PAPER = ["batch_size=16", "fit_tokens=4000000", "distill_tokens=16000000", "report.tokens=262144"]
# The recipe, the documents for recall in the table and on the curve, and the counts of full layers.
SCALES = {
    "smoke": (_SMOKE, 1, 1, [1]),
    "laptop": ([], 25, 10, [6, 15, 8, 3, 0]),
    "paper": (_PAPER, 200, 200, [6, 15, 8, 3, 0]),
}
_NO_REPORT = ["report.tokens=0", "report.documents=0", "report.batch_size=0"]


def define_flags(values: flags.FlagValues) -> None:
    program.define_text(values)
    flags.DEFINE_string("other_data", None, "Text of another domain.", values, required=True)
    flags.DEFINE_string("checkpoint", "HuggingFaceTB/SmolLM2-135M", "The teacher.", values)


class Study:
    def __init__(self, values: flags.FlagValues, workdir: epath.Path) -> None:
        self.values, self.workdir = values, workdir
        self.settings, table, curve, self.counts = SCALES[values.scale]
        self.recipe = with_settings(Recipe, {"full_layers": self.counts[0]}, self.settings)
        self.table, self.curve = (
            dataclasses.replace(self.recipe.report, documents=n) for n in (table, curve)
        )
        self.teacher = based_jax.load(values.checkpoint)
        self.tokenizer = based_jax.load_tokenizer(values.checkpoint)
        self.full = self.recipe.candidates(self.teacher.config)

    def rows(self) -> Iterator[Row]:
        joined, notes = self.linearized("joined")
        kept = notes["full_layers"]
        window, control = self.linearized("window", f"keep={kept}")
        yield self.row("teacher", self.full, self.table, lambda: self.teacher)
        for name, model, times in ("joined", joined, notes), ("window", window, control):
            seconds = sum(x for key, x in times.items() if key.endswith("_seconds"))
            yield self.row(f"{name}, trained", kept, self.table, lambda m=model: m) | {
                "seconds": seconds
            }
        yield self.row(
            "teacher, tuned", self.full, dataclasses.replace(self.table, documents=0), self.tuned
        )
        for count in self.counts:
            yield self.untrained("window, untrained", sorted(notes["order"][:count]))
        for count in filter(None, self.counts):
            places = (np.arange(count) + 0.5) * len(self.full) / count
            yield self.untrained(
                "window, untrained, evenly spaced", [self.full[int(p)] for p in places]
            )

    def linearized(self, layer: str, *more: str) -> Any:
        settings = [*self.settings, *_NO_REPORT, f"layer={layer}", *more]
        given: Any = {
            "full_layers": self.counts[0],
            "data": self.values.data,
            "overrides": settings,
        }
        outcome = based_jax.linearize(self.values.checkpoint, self.workdir / layer, **given)
        return program.finished(outcome)

    def tuned(self) -> based_jax.LanguageModel:
        """The teacher, with the students' adapters, rate and batches, on the text's own labels."""
        config = based_jax.load_config(self.workdir / "window" / "distill" / "config.yaml")
        outcome = based_jax.train(config, self.workdir / "tuned", model=self.teacher)
        return program.finished(outcome).model

    def untrained(self, name: str, kept: list[int]) -> Row:
        window = dataclasses.replace(self.recipe, layer="window").new_layer
        new = {index: window for index in self.full if index not in kept}
        return self.row(name, kept, self.curve, lambda: replaced(self.teacher, new, nnx.Rngs(0))[0])

    def row(self, name: str, kept: list[int], sizes: ReportConfig, make: Callable[..., Any]) -> Row:
        def measure() -> Row:
            model, values = make(), self.values
            figures = report.scores(model, self.tokenizer, [values.eval_data], sizes)
            if sizes is not self.curve:
                other = report.scores(
                    model,
                    self.tokenizer,
                    [values.other_data],
                    dataclasses.replace(sizes, documents=0),
                )
                figures["other_perplexity"] = other["perplexity"]
            return {
                "model": name,
                "full": len(kept),
                **figures,
                "questions": 8 * sizes.documents,
                "layers": kept,
            }

        return self.remembered(f"{name}, {len(kept)}", measure)

    def rates(self) -> Row:
        models = {"teacher": self.teacher} | {
            n: based_jax.load(self.workdir / n) for n in ("joined", "window")
        }
        return dict(
            zip(models, report.decoding_rates(list(models.values()), self.table), strict=True)
        )

    def remembered(self, name: str, measure: Callable[[], Row]) -> Row:
        path = self.workdir / "scores" / f"{name.replace(', ', '-').replace(' ', '_')}.json"
        inputs = [self.values.eval_data, self.values.other_data]
        if not path.exists() or storage.read_json(path)["inputs"] != inputs:
            path.parent.mkdir(exist_ok=True)
            storage.write_atomically(path, json.dumps({"inputs": inputs, "row": measure()}))
        return storage.read_json(path)["row"]


def run(values: flags.FlagValues, workdir: epath.Path) -> dict[str, Any]:
    study = Study(values, workdir)
    rows = list(study.rows())
    draw(rows, plot := workdir / "linearizing.png")
    rates = study.remembered("rates", study.rates)
    return {
        "rows": rows,
        "decoding": [{"model": n, "tokens_per_second": x} for n, x in rates.items()],
        "plot": str(plot),
    }


@plotting.styled()
def draw(rows: list[Row], path: epath.Path) -> None:
    figure, (recall, perplexity) = plotting.new_figure(2)
    teacher, handles = rows[0], {}
    for index, name in enumerate(dict.fromkeys(row["model"] for row in rows)):
        is_curve = "untrained" in name
        points = [row for row in rows if row["model"] == name] + [teacher] * is_curve
        points.sort(key=lambda row: row["state_bytes"])
        size = [row["state_bytes"] / 1e6 for row in points]
        style = {
            "color": f"C{index}",
            "marker": "*DsX.."[index],
            "markersize": 8,
            "zorder": 3 - is_curve,
        }
        (handles[name],) = perplexity.plot(
            size, [row["perplexity"] for row in points], linestyle="-" if is_curve else "", **style
        )
        if "recall" in points[0]:
            share, low, high = (
                100 * np.array([row[f"recall{end}"] for row in points])
                for end in ("", "_low", "_high")
            )
            recall.errorbar(
                size, share, abs(np.array([low, high]) - share), elinewidth=0.7, **style
            )
    counts = {row["full"]: row["state_bytes"] / 1e6 for row in rows}
    for axes, label in (recall, "multi-key recall, %"), (perplexity, "perplexity"):
        axes.set(xscale="log", xlabel="state, MB", ylabel=label)
        plotting.plain_log_labels(axes.xaxis)
        top = axes.secondary_xaxis("top", xlabel="full layers")
        top.set_xticks(list(counts.values()), list(map(str, counts)))
        top.minorticks_off()
    plotting.legend_beside(figure, handles)
    plotting.save_figure(figure, path)


if __name__ == "__main__":
    raise SystemExit(program.main("linearizing", __doc__, run, define_flags))
