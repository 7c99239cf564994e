"""`linearize`: from a Transformer to a hybrid with a small state."""

import contextlib
import dataclasses
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.sharding import Mesh

from based_jax import tokenizers
from based_jax.config.loading import Paths, as_paths, replacements, with_settings
from based_jax.config.schema import DataConfig
from based_jax.data.listing import stdlib_files
from based_jax.data.selection import Selection
from based_jax.data.sources import open_files
from based_jax.data.splits import Split
from based_jax.data.token_files import TokenSource
from based_jax.linearization import ranking, report
from based_jax.linearization.folder import Folder
from based_jax.linearization.recipe import Recipe
from based_jax.linearization.stages import stages
from based_jax.model.hybrids import replaced, replaced_config
from based_jax.model.language_model import LanguageModel
from based_jax.model.weights import Blueprint, weights_of
from based_jax.runs import probes
from based_jax.runs.checksums import fingerprint
from based_jax.runs.identity import Contents, Work, with_stored_defaults
from based_jax.runs.run_folder import RunFolder
from based_jax.system import hosts, hub_data, runtime, terminal
from based_jax.system.mesh import BatchLayout, make_mesh
from based_jax.training.loop import Outcome, train
from based_jax.training.step import Trainer
from based_jax.weights import export, loading
from based_jax.weights.formats import catalogue
from based_jax.weights.loading import ComputeType, Source
from based_jax.weights.origin import Origin, origin_of
from pallas_kernels.errors import UserError

FEWEST_BATCHES = 4


def linearize(
    model: LanguageModel | Source,
    workdir: str | os.PathLike,
    *,
    full_layers: int,
    data: Paths = (),
    eval_data: Paths = (),
    tokenizer: tokenizers.Tokenizer | Source | None = None,
    dtype: ComputeType | None = None,
    overrides: Sequence[str] = (),
) -> Outcome:
    """Keeps the most needed layers of full attention, replaces the rest, and trains on `data`.

    `workdir` becomes an ordinary checkpoint, and the same call resumes it. Every host must call it.

    Args:
        model: the teacher, in memory or as whatever `load` takes. It is not changed.
        data: text to train on. With none, the layers are chosen and replaced, and not trained.
        eval_data: text for the report's perplexity; by default, Python's standard library.
        dtype: the type to compute in, for a teacher that is read here.
        overrides: changes to the recipe, such as `window=128` or `mesh.fsdp=4`.
    """
    runtime.keep_freed_memory()
    recipe = with_settings(Recipe, {"full_layers": full_layers}, overrides)
    with jax.set_mesh(None), jax.enable_x64(False), contextlib.ExitStack() as stack:
        folder = Folder(workdir)
        if record := folder.record():
            recipe = with_stored_defaults(recipe, [record])
        recipe = recipe.with_batch(record.values.get("batch_size") if record else None)
        teacher = _Teacher(model, tokenizer, dtype, folder.notes.get("teacher_step"))
        earlier = folder.notes.get("hub_paths", ())
        paths = hosts.from_first(
            lambda: [hub_data.pinned(as_paths(x), earlier) for x in (data, eval_data)]
        )
        work = _Work(recipe, teacher, *paths)
        hosts.on_first(lambda: stack.enter_context(folder.lock()))
        folder.begin(Work(recipe, work.contents()), work.tokenizer, work.origin.step)
        if on_hub := list(filter(hub_data.is_on_hub, itertools.chain(*paths))):
            folder.note(hub_paths=on_hub)
        if work.no_export and hosts.is_first():
            terminal.warn(work.no_export)
        kept = work.choose(folder)
        if not hosts.from_first(lambda: (folder.path / "config.json").exists()):
            student, stopped = work.trained(folder, kept)
            if stopped:
                return Outcome(student, {"workdir": str(folder.path), "finished": False, **stopped})
            reading = Origin(
                data=DataConfig(length=recipe.report.length, special_tokens=recipe.special_tokens)
            )
            export.export(student, work.tokenizer, reading, folder.path, work.said)
        student = loading.load(folder.path, mesh=work.mesh)
        return Outcome(student, work.report(folder, student, kept))


class _Teacher(NamedTuple):
    """`step` is that of a run which may have trained on since the work began."""

    model: LanguageModel | Source
    tokenizer: tokenizers.Tokenizer | Source | None
    dtype: ComputeType | None
    step: int | None


class _Work:
    """Making one checks all that can be wrong, before anything is written or trained."""

    def __init__(
        self, recipe: Recipe, teacher: _Teacher, data: Sequence[str], held_out: Sequence[str]
    ) -> None:
        self.recipe = recipe
        self.data = tuple(data)
        self.mesh = make_mesh(recipe.mesh)
        model = teacher.model
        if isinstance(model, str | os.PathLike):
            self.full = recipe.candidates(loading.model_config(model, check_head=False))
            origin = Origin(tokenizer=os.fspath(model))
        else:
            self.full = recipe.candidates(Blueprint.of(model).config)
            origin = origin_of(model)
        self.tokenizer = loading.tokenizer_for(origin, teacher.tokenizer)
        self.batch_size = recipe.batch_size or 1
        self.reading = DataConfig(
            train=self.data,
            eval=tuple(held_out),
            length=recipe.length,
            seed=recipe.seed,
            special_tokens=recipe.special_tokens,
            strict=recipe.strict_data,
        )
        selection = Selection(self.reading)
        self.text = hosts.together(lambda: self._read(selection, data, "train"))
        if data and len(self.text) <= (least := FEWEST_BATCHES * self.batch_size * recipe.length):
            raise UserError(
                f"the data has {len(self.text):,} tokens, and {FEWEST_BATCHES} batches need over "
                f"{least:,}; give more, lower length, or leave --data out to train nothing"
            )
        self.held_out = list(hosts.together(lambda: selection.paths("validation"))) or [
            os.fspath(max(stdlib_files(held_out=True), key=os.path.getsize))
        ]
        self.caveats = hosts.together(selection.caveats)["validation"] if data else {}
        hosts.together(lambda: self._read(selection, self.held_out, "test"))
        report.check(recipe.report, self.tokenizer)
        if isinstance(model, str | os.PathLike):
            step = teacher.step if RunFolder(model).steps() else None
            model = loading.load(model, dtype=teacher.dtype, mesh=self.mesh, step=step)
        self.origin = origin_of(model)
        self.teacher = _placed(model, self.mesh)
        self.said = hosts.together(lambda: loading.said_of(self.origin))
        self.no_export = self._why_no_export()
        tokenizers.check_fits(self.tokenizer, self.teacher.config.vocab_size)
        for config, objective in self._stages(self.full[recipe.full_layers :], "").values():
            Trainer(config, self.mesh, objective=objective)

    def contents(self) -> Contents:
        return {
            "teacher": fingerprint({"": weights_of(self.teacher)}),
            **hosts.from_first(lambda: probes.of_input_model(self.teacher.config, "teacher")),
            "teacher's dtype": self.teacher.config.dtype,
            "tokenizer": tokenizers.fingerprint(self.tokenizer),
            "data": self.text.fingerprint() if self.data else "",
        }

    def choose(self, folder: Folder) -> list[int]:
        recipe = self.recipe
        if recipe.keep or recipe.full_layers in (0, len(self.full)):
            return sorted(recipe.keep or self.full[: recipe.full_layers])
        rounds = [dict(pairs) for pairs in folder.notes.get("rounds", [])]
        rows = BatchLayout.holding(2, self.mesh).batch_size
        tokens = ranking.probes(recipe, self.tokenizer, self.text, rows)
        with _timed(folder, "choose"):
            for harms in ranking.further_rounds(
                self.teacher, self.full, rounds, recipe, tokens, self.mesh
            ):
                rounds.append(harms)
                folder.note(
                    rounds=[list(harms.items()) for harms in rounds], order=ranking.order(rounds)
                )
        return sorted(ranking.order(rounds)[: recipe.full_layers])

    def trained(self, folder: Folder, kept: list[int]) -> tuple[LanguageModel, dict[str, Any]]:
        """The student, and where it stopped if a signal came."""
        layers = [index for index in self.full if index not in kept]
        new = replacements(self.teacher.config, layers, self.recipe.new_layer)
        student = _placed(replaced(self.teacher, new, nnx.Rngs(0))[0], self.mesh)
        for name, (config, objective) in self._stages(
            layers, str(folder.path / tokenizers.FILE_NAME)
        ).items():
            with _timed(folder, name):
                student, metrics = train(
                    config, folder.path / name, model=student, objective=objective
                )
            if not metrics["finished"]:
                return student, {"stage": name, "step": metrics["step"]}
        return student, {}

    def report(self, folder: Folder, student: LanguageModel, kept: list[int]) -> dict[str, Any]:
        models, sizes = {"before": self.teacher, "after": student}, self.recipe.report
        rates = report.decoding_rates(list(models.values()), sizes)
        rows = [
            {
                "model": name,
                **report.scores(model, self.tokenizer, self.held_out, sizes),
                "tokens_per_second": rate,
            }
            for (name, model), rate in zip(models.items(), rates, strict=True)
        ]
        result = {
            "workdir": str(folder.path),
            "finished": True,
            "full_layers": kept,
            "order": folder.notes.get("order"),
        }
        result |= {f"{name}_seconds": x for name, x in folder.notes.get("seconds", {}).items()}
        result |= {f"teacher_{key}": value for key, value in self.origin.progress.items()}
        result |= {"scored_on": self.held_out, **self.caveats, "report": rows}
        if self.no_export:
            result["export"] = self.no_export
        folder.note(report=result)
        return result

    def _read(self, selection: Selection, paths: Sequence[str], split: Split) -> TokenSource:
        files = selection.files(paths, split)
        return open_files(files, self.tokenizer, self.reading, held_out=split != "train")

    def _why_no_export(self) -> str | None:
        """For a teacher that `transformers` can load, where it could not load the student."""

        def can_express(layer: dict[str, Any] | None) -> bool:
            config, layers = self.teacher.config, self.full[self.recipe.full_layers :]
            student = replaced_config(config, replacements(config, layers, layer) if layer else {})
            try:
                catalogue.express(student, "transformers", self.tokenizer)
            except UserError:
                return False
            return True

        if can_express(self.recipe.new_layer) or not can_express(None):
            return None
        said = "no family of transformers can express the result, so it exports only in our format"
        if can_express(self.recipe.new_window | {"sinks": 0}):
            return f"{said}; for one that can, set layer=window and sinks=0"
        return said

    def _stages(self, layers: list[int], tokenizer: str) -> dict[str, Any]:
        recipe, teacher = self.recipe, self.teacher
        new = replacements(teacher.config, layers, recipe.new_layer)
        student = replaced_config(teacher.config, new)
        data = dataclasses.replace(self.reading, eval=(), tokenizer=tokenizer)
        source = weights_of(teacher), Blueprint(teacher.config)
        return stages(
            recipe,
            student,
            source,
            layers if self.data else [],
            data,
            self.batch_size,
            len(self.text),
        )


def _placed(model: LanguageModel, mesh: Mesh) -> LanguageModel:
    blueprint = Blueprint(model.config)
    return blueprint.build(blueprint.placed(weights_of(model), mesh))


@contextlib.contextmanager
def _timed(folder: Folder, name: str) -> Iterator[None]:
    """Adds to the stage's time, over all processes that ended by themselves."""
    start, seconds = time.monotonic(), folder.notes.get("seconds", {})
    yield
    folder.note(seconds=seconds | {name: round(seconds.get(name, 0) + time.monotonic() - start)})
