"""Recall and perplexity against state, for a pretrained Transformer with fewer full layers.

Each row belongs to a part. `default` has the default recipe, `curve` untrained windows, `cause`
untrained joined layers, `equal state` three layers beside each other, and `choice` those three on
other needles. Each finished row is kept, so a cut run goes on.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from absl import flags
from etils import epath
from flax import nnx

import based_jax
from based_jax import LanguageModel, mixers, plots
from based_jax.data import open_source
from experiments import program
from experiments.fitting import nearest
from experiments.program import Flags, Row


class Scale(NamedTuple):
    """Changes to the recipe, the counts of full layers, and the sizes of what is measured.

    The layers at equal state have `fewer` further changes, and keep `compared` full layers.
    """

    recipe: list[str]
    counts: list[int]
    table_documents: int
    curve_documents: int
    tokens: int
    fewer: list[str]
    compared: list[int]
    length: int = 2048
    state_length: int = 8192
    window: int = 256
    feature_dim: int = 8


_SMOKE = ["length=32", "feature_dim=2", "fit_tokens=32", "distill_tokens=32"]
_PAPER = ["batch_size=16", "fit_tokens=4000000", "distill_tokens=16000000"]
_SIXTH = ["fit_tokens=4096", "distill_tokens=8192"]
SCALES = {
    "smoke": Scale(_SMOKE, [1], 1, 1, 64, [], [1], 512, 64, window=4, feature_dim=1),
    "laptop": Scale([], [6, 15, 8, 3, 0], 25, 10, 8192, _SIXTH, [6, 3, 0]),
    "paper": Scale(_PAPER, [6, 15, 8, 3, 0], 200, 200, 262_144, [], [6, 3, 0]),
}
SINKS = 4
# Whatever is chosen, is chosen on needles of another seed than those that are reported.
REPORTED, CHOOSING = 0, 1
Make = Callable[[], LanguageModel]


def define_flags(values: Flags) -> None:
    program.define_text(values)
    flags.DEFINE_string("other_data", None, "Text of another domain.", values, required=True)
    flags.DEFINE_string("checkpoint", "HuggingFaceTB/SmolLM2-135M", "The teacher.", values)


def layers_of(model: LanguageModel, kind: type) -> list[int]:
    config = model.config
    return [i for i, name in enumerate(config.layer_names) if type(config.mixers[name]) is kind]


def layer(kind: str, window: int) -> Row:
    return {"kind": kind, "window": window, "sinks": SINKS, "dropout": 0.0}


def replaced(
    model: LanguageModel, kept: list[int], new: Row, old: type = mixers.AttentionConfig
) -> LanguageModel:
    layers = {index: new for index in layers_of(model, old) if index not in kept}
    with warnings.catch_warnings(action="ignore"):  # Of the weights that are drawn or dropped.
        return based_jax.replace_mixers(model, layers, rngs=nnx.Rngs(0))


def untrained(teacher: LanguageModel, kept: list[int], window: int) -> dict[str, Make]:
    layers = {
        "window": layer("window", window),
        "joined, with the mean": layer("joined", window) | {"subtract_mean": False},
        "joined": layer("joined", window),
    }
    return {name: functools.partial(replaced, teacher, kept, new) for name, new in layers.items()}


class Study:
    def __init__(self, values: Flags, workdir: epath.Path) -> None:
        self.values = values
        self.workdir = workdir
        self.scale = SCALES[values.scale]
        self.teacher = based_jax.load(values.checkpoint)
        self.tokenizer = based_jax.load_tokenizer(values.checkpoint)
        self.full = layers_of(self.teacher, mixers.AttentionConfig)
        texts = values.data, values.eval_data, values.other_data
        self.inputs = [open_source([path], self.tokenizer).fingerprint() for path in texts]
        self.inputs += [values.checkpoint, repr(self.scale)]
        self.window = layer("window", self.scale.window)

    @functools.cached_property
    def first(self) -> Row:
        """The default's report, which has the order of the layers and the speed of decoding."""
        timed = f"report.state_length={self.scale.state_length}"
        return self.remembered("first", lambda: self.linearized("window", None, timed)[1])

    def kept(self, count: int) -> list[int]:
        return sorted(self.first["order"][:count])

    def default(self) -> Iterator[Row]:
        kept = self.kept(self.scale.counts[0])
        texts = {"perplexity": self.values.eval_data, "other_perplexity": self.values.other_data}
        documents = self.scale.table_documents
        row = functools.partial(self.row, "default", texts=texts, documents=documents)
        joined = functools.cache(lambda: self.linearized("joined", kept, "layer=joined")[0])

        def cut() -> LanguageModel:
            """The same weights, without the linear part."""
            return replaced(joined(), kept, self.window, mixers.JoinedConfig)

        yield row("teacher", self.full, lambda: self.teacher)
        yield row("teacher, tuned", self.full, self.tuned, documents=0)
        yield row("window", kept, lambda: self.linearized("window", None)[0])
        yield row("joined", kept, joined)
        yield row("joined, cut", kept, cut, texts=None)

    def curve(self) -> Iterator[Row]:
        def row(name: str, kept: list[int]) -> Row:
            make = functools.partial(replaced, self.teacher, kept, self.window)
            return self.row("curve", name, kept, make)

        for count in self.scale.counts:
            yield row("window, untrained", self.kept(count))
        for count in filter(None, self.scale.counts):
            places = (np.arange(count) + 0.5) * len(self.full) / count
            yield row("window, untrained, evenly spaced", [self.full[int(p)] for p in places])

    def cause(self) -> Iterator[Row]:
        kept = self.kept(self.scale.counts[0])
        for name, make in untrained(self.teacher, kept, self.scale.window).items():
            yield self.row("cause", name, kept, make, texts={}, seed=CHOOSING)

    def equal_state(self, count: int) -> Iterator[Row]:
        """At the state that Gated DeltaNet has with the teacher's heads."""
        kept = self.kept(count)
        target = self.layer_bytes({"kind": "gated_deltanet"})
        taylor = {"feature_dim": self.scale.feature_dim}
        window = nearest(lambda keys: self.layer_bytes(layer("window", keys)), target)
        near = nearest(lambda keys: self.layer_bytes(layer("joined", keys) | taylor), target)
        changes = {
            "window": [f"window={window}"],
            "joined": [f"window={near}", f"feature_dim={self.scale.feature_dim}"],
            "gated_deltanet": [],
        }
        for name, own in changes.items():
            settings = *self.scale.fewer, f"layer={name}", *own
            trained = functools.partial(self.linearized, f"{name}-{count}", kept, *settings)
            make = functools.cache(lambda trained=trained: trained()[0])
            yield self.row("equal state", name, kept, make)
            if count == self.scale.compared[0]:
                yield self.row("choice", name, kept, make, texts={}, seed=CHOOSING)

    def layer_bytes(self, new: Row) -> int:
        """Up to a constant: the state of the teacher with this in its first full layer."""
        return self.state_bytes(replaced(self.teacher, self.full[1:], new))

    def state_bytes(self, model: LanguageModel) -> int:
        config = based_jax.Config(model=model.config)
        return based_jax.describe(config, length=self.scale.state_length)["state_bytes"]

    def linearized(
        self, folder: str, kept: list[int] | None, *changes: str
    ) -> tuple[LanguageModel, Row]:
        """Its report is left out, since the rows have those figures."""
        settings = [*self.scale.recipe, f"window={self.scale.window}", f"keep={kept or []}"]
        settings += ["report.tokens=0", "report.documents=0", "report.state_length=0"]
        outcome = based_jax.linearize(
            self.values.checkpoint,
            self.workdir / folder,
            full_layers=self.scale.counts[0] if kept is None else len(kept),
            data=self.values.data,
            overrides=[*settings, f"report.length={self.scale.length}", *changes],
        )
        return program.finished(outcome)

    def tuned(self) -> LanguageModel:
        """The teacher, with the students' adapters and batches, on the text's own labels."""
        config = based_jax.load_config(self.workdir / "window" / "distill" / "config.yaml")
        outcome = based_jax.train(config, self.workdir / "tuned", model=self.teacher)
        return program.finished(outcome)[0]

    def row(
        self,
        part: str,
        name: str,
        kept: list[int],
        make: Make,
        texts: dict[str, str] | None = None,
        documents: int | None = None,
        seed: int = REPORTED,
    ) -> Row:
        texts = {"perplexity": self.values.eval_data} if texts is None else texts
        documents = self.scale.curve_documents if documents is None else documents

        def measure() -> Row:
            model = make()
            row: Row = {"state_bytes": self.state_bytes(model), "layers": kept}
            row |= {key: self.perplexity(model, text) for key, text in texts.items()}
            return row | (self.recall(model, documents, seed) if documents else {})

        labels = {"part": part, "model": name, "full": len(kept)}
        return labels | self.remembered(f"{part} {name} {len(kept)}", measure)

    def remembered(self, name: str, measure: Callable[[], Any]) -> Any:
        file = "-".join(name.replace(",", "").split())
        return program.remembered(self.workdir / "scores" / f"{file}.json", self.inputs, measure)

    def perplexity(self, model: LanguageModel, text: str) -> float:
        scale = self.scale
        return based_jax.evaluate(
            model, self.tokenizer, text, length=scale.length, max_tokens=scale.tokens, batch_size=2
        )["perplexity"]

    def recall(self, model: LanguageModel, documents: int, seed: int) -> Row:
        result = based_jax.evaluate(
            model,
            self.tokenizer,
            needle=True,
            needle_kinds=["multi"],
            needle_lengths=[self.scale.length],
            needle_documents=documents,
            batch_size=min(5, documents),
            seed=seed,
        )
        (scores,) = result["needle"]
        return {
            "recall": scores["accuracy"],
            "recall_low": scores["low"],
            "recall_high": scores["high"],
            "recall_by_depth": [cell["accuracy"] for cell in result["needle_by_depth"]],
            "questions": scores["questions"],
        }


def run(values: Flags, workdir: epath.Path) -> Row:
    study = Study(values, workdir)
    rows = [*study.default(), *study.curve(), *study.cause()]
    for count in study.scale.compared:
        rows += study.equal_state(count)
    decoding = {row["model"]: row["tokens_per_second"] for row in study.first["report"]}
    draw(rows, plot := workdir / "linearizing.png")
    return {"rows": rows, "tokens_per_second": decoding, "plot": str(plot)}


def draw(rows: list[Row], path: epath.Path) -> None:
    rows = [row for row in rows if row["part"] in ("default", "curve")]
    rows = [row for row in rows if row["model"] != "joined, cut"]
    with plots.panels(path, 2) as (recall, perplexity):
        for index, name in enumerate(dict.fromkeys(row["model"] for row in rows)):
            points = [row for row in rows if row["model"] == name]
            look: Row = {"color": f"C{index}", "marker": "*XsD.."[index], "markersize": 8}
            if "untrained" in name:  # A curve, which ends at the teacher.
                points = sorted([*points, rows[0]], key=lambda row: row["state_bytes"])
            else:
                look |= {"linestyle": "", "zorder": 3}
            size = [row["state_bytes"] / 1e6 for row in points]
            perplexity.plot(size, [row["perplexity"] for row in points], label=name, **look)
            if "recall" in points[0]:
                keys = "recall", "recall_low", "recall_high"
                share, *ends = 100 * np.array([[row[key] for row in points] for key in keys])
                recall.errorbar(size, share, abs(ends - share), elinewidth=0.7, **look)
        counts = {str(row["full"]): row["state_bytes"] / 1e6 for row in rows}
        for axes, label in (recall, "multi-key recall, %"), (perplexity, "perplexity"):
            axes.set(xlabel="state, MB", ylabel=label)
            plots.log_axis(axes, "x")
            top = axes.secondary_xaxis("top", xlabel="full layers")
            top.set_xticks(list(counts.values()), list(counts))
            top.minorticks_off()


if __name__ == "__main__":
    raise SystemExit(program.main("linearizing", __doc__, run, define_flags))
