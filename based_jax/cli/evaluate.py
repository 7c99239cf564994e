"""`based eval`."""

import dataclasses
import json
import math
import os
import re
import time
from typing import TYPE_CHECKING, Any

from absl import flags

from based_jax.cli import common
from based_jax.cli.tables import readable
from pallas_kernels.errors import UserError

if TYPE_CHECKING:
    from based_jax.config.schema import DataConfig
    from based_jax.evaluation.text_model import TextModel
    from based_jax.loading import Stored

FORMAT, FORMAT_VERSION = "based-jax evaluation", 1
Result = dict[str, Any]
# What results.txt says while we work, above the names of the files that are ours to replace.
UNFINISHED = "Unfinished."
SLICE_FLAGS = ("slice", "train_data", "slice_threshold")
DATA_FLAGS = ("data", "max_tokens", "text_field", "format", *SLICE_FLAGS)
# Each of these flags does nothing without one of those that it maps to.
NEEDS = {
    "task_data": ["tasks"],
    "shots": ["tasks"],
    "prompt_field": ["recall"],
    "answer_field": ["recall"],
    "limit": ["tasks", "recall"],
}


def define_flags(values: flags.FlagValues) -> None:
    common.define_checkpoint(values)
    for name, text in (
        ("data", "Text to score. With no other work given, the run's own held-out data."),
        ("train_data", "Text in which to count bigrams, for perplexity on the recall slice."),
        ("task_data", "A task's or a group's local data, as NAME=PATH."),
    ):
        flags.DEFINE_multi_string(name, [], text, values)
    common.define_format(values)
    flags.DEFINE_bool("slice", False, "Scores the recall slice, by the run's own data.", values)
    text = "lm-eval's tasks, or the groups paper_zero_shot, paper_recall and superglue."
    flags.DEFINE_list("tasks", [], text, values)
    flags.DEFINE_list("shots", [], "How many examples precede a task's prompt, as in 0,5.", values)
    for name, text in (
        ("recall", "Prompts and answers to score: JSONL, CSV or a SQuAD file."),
        ("text_field", "The key or column that holds the text."),
        ("prompt_field", "That of --recall's prompt, if not `prompt` or `text`."),
        ("answer_field", "That of its answer, if not `answer`, `answers` or `value`."),
        ("output", "A new folder for the results; with predictions and none given, one in evals/."),
    ):
        flags.DEFINE_string(name, None, text, values)
    for name, default, least, text in (
        ("length", None, 1, "Tokens of context; the training length if unset."),
        ("batch_size", 8, 1, "Sequences scored at once."),
        ("max_tokens", None, 1, "Scores only the first this many tokens of each --data."),
        ("limit", None, 1, "Scores only the first this many examples of each task."),
        ("slice_threshold", 1250, 0, "The most times that a slice's bigram occurs in training."),
    ):
        flags.DEFINE_integer(name, default, text, least, flag_values=values)


def run(values: flags.FlagValues) -> Result:
    from based_jax import hosts, storage
    from based_jax.evaluation import recall
    from based_jax.evaluation.harness.suites import Suite
    from based_jax.evaluation.text_model import TextModel
    from based_jax.loading import load_stored, load_tokenizer
    from based_jax.model.not_finite import not_finite

    for flag, needed in NEEDS.items():
        if _given(values, flag) and not _given(values, *needed):
            raise UserError(f"--{flag} does nothing without --{' or --'.join(needed)}; drop it")
    mesh, fields = common.read_mesh(values), (values.prompt_field, values.answer_field)
    questions = values.recall and recall.read_questions(storage.resolve(values.recall), *fields)
    suite = values.tasks and Suite(values.tasks, _task_data(values), _shots(values))
    stored = load_stored(values.checkpoint, dtype=values.dtype, mesh=mesh)
    length = values.length or stored.data.length
    model = TextModel(
        stored.model, load_tokenizer(values.checkpoint), mesh, length, values.batch_size
    )

    predicts = questions or suite
    output = values.output or (
        predicts and f"evals/{time.strftime('%Y-%m-%d-%H%M%S')}-{os.getpid()}"
    )
    scores_data = not predicts or _given(values, *DATA_FLAGS)
    if output:
        classifies = scores_data and stored.data.classes and values.data
        kinds = {"predictions": questions, "samples": suite, "classes": classifies}
        hosts.on_first(lambda: _claim(output, [f"{k}.jsonl" for k in kinds if kinds[k]]))

    result: Result = {}
    predictions: dict[str, list] = {}
    if scores_data:
        _check_length(model)
        if stored.data.classes or (stored.run and stored.run.task and not values.data):
            result, predictions = _accuracy(values, stored, model)
        else:
            result = _perplexity(values, stored, model)
        if not math.isfinite(result.get("loss", 0)):
            raise not_finite(stored.model.config)
    if questions:
        scores, predictions["predictions"] = recall.recall(model, questions[: values.limit])
        result |= scores
    if suite:
        scores, predictions["samples"] = suite.run(model, values.limit)
        result |= scores
    if output:
        result["output"] = output
        hosts.on_first(
            lambda: _save(output, {"checkpoint": values.checkpoint} | result, predictions)
        )
    return result


def _given(values: flags.FlagValues, *names: str) -> str | None:
    """The first of these flags that is set."""
    return next(
        (name for name in names if values[name].present and values[name].value is not False), None
    )


def _check_length(model: "TextModel") -> None:
    """Rows are padded to the length, and a layer holds at least four arrays of the width."""
    from based_jax.memory import check_fits

    row_bytes = 4 * model.length * 4 * model.model.config.width
    check_fits(row_bytes / model.mesh.size, f"a row of {model.length:,} tokens", "lower --length")


def _accuracy(
    values: flags.FlagValues, stored: "Stored", model: "TextModel"
) -> tuple[Result, dict[str, list]]:
    """Of a classifier, or on a run's synthetic task."""
    from based_jax.data.labelled import read_examples
    from based_jax.data.training_data import open_data
    from based_jax.evaluation import accuracy, held_out

    unused = ["max_tokens", *SLICE_FLAGS] + (
        [] if values.data else ["length", "text_field", "format"]
    )
    if flag := _given(values, *unused):
        raise UserError(f"--{flag} does nothing to this model's accuracy; drop it")
    if not values.data:
        if stored.run is None:
            raise UserError("only a run has held-out data of its own; give --data")
        own, settings = (model.model, open_data(stored.run)), (model.mesh, stored.run.train)
        test = held_out.held_out_scores(*own, "test", *settings)
        return test or held_out.held_out_scores(*own, "validation", *settings), {}
    data = _data_config(values, stored, model)
    examples, truncated = read_examples(data, model.tokenizer, values.data, "test")
    ids, losses = accuracy.predict(model.model, examples, model.mesh, model.batch_size)
    names = dict(enumerate(data.classes, model.tokenizer.vocab_size))
    rows = [
        {"label": names[label], "prediction": names.get(predicted), "loss": loss}
        for label, predicted, loss in zip(
            *(x[:, 0].tolist() for x in (examples.answers, ids, losses)), strict=True
        )
    ]
    return accuracy.class_scores(examples, ids, losses, int(truncated.sum())), {"classes": rows}


def _perplexity(values: flags.FlagValues, stored: "Stored", model: "TextModel") -> Result:
    from based_jax import hosts
    from based_jax.data.batches import HeldOut, Sequences
    from based_jax.data.sources import open_source
    from based_jax.evaluation.breakdown import pooled, tally
    from based_jax.evaluation.recall_slice import RecallSlice

    data, tokenizer = _data_config(values, stored, model), model.tokenizer
    paths = values.data or data.eval
    if not paths and (data.train or stored.run is None):
        raise UserError("this checkpoint has no held-out data of its own; give --data")
    # A limit on the sources end to end would leave the later ones unread.
    groups = [[path] for path in paths] if values.max_tokens and len(paths) > 1 else [paths]
    # A model that expects a start token gets it from `tally`.
    opener = tokenizer.eos_id if tokenizer.special.opening else tokenizer.special.prefix_id
    parts, training = [], None
    for group in groups:
        source = open_source(
            group, tokenizer, text_field=data.text_field, format=data.format, held_out=True
        )
        sequences = Sequences(source, data, model.model.config.vocab_size, tokenizer.unscored_id)
        parts.append(HeldOut(sequences, opener, values.max_tokens))
    if _given(values, *SLICE_FLAGS):
        if not (values.train_data or stored.run):
            raise UserError("the slice needs the text that the model learned; give --train_data")
        own = data if values.train_data else stored.data
        training = open_source(
            values.train_data or data.train, tokenizer, text_field=own.text_field, format=own.format
        )
    tallies, sizes = [], (model.mesh, model.batch_size)
    for rows in parts:
        members = None if training is None else RecallSlice(rows, training, values.slice_threshold)
        tallies.append(tally(model.model, rows, tokenizer, *sizes, members, hosts.is_first()))
    scores = pooled(tallies)
    if len(tallies) > 1:
        scores["sets"] = [
            {"data": path} | {key: x for key, x in pooled([part]).items() if key != "by_position"}
            for path, part in zip(paths, tallies, strict=True)
        ]
    return scores | ({"training_length": stored.data.length} if stored.run else {})


def _data_config(values: flags.FlagValues, stored: "Stored", model: "TextModel") -> "DataConfig":
    field = values.text_field or stored.data.text_field
    named = values.format or ("auto" if values.data else stored.data.format)
    return dataclasses.replace(stored.data, length=model.length, text_field=field, format=named)


def _shots(values: flags.FlagValues) -> list[int]:
    if not all(count.isdecimal() for count in values.shots):
        raise UserError(f"--shots looks like 0,1,5, not {','.join(values.shots)!r}")
    return list(map(int, values.shots))


def _task_data(values: flags.FlagValues) -> dict[str, Any]:
    from based_jax import storage

    paths = {}
    for entry in values.task_data:
        name, _, path = entry.partition("=")
        if not path:
            raise UserError(f"--task_data looks like piqa=valid.jsonl, not {entry!r}")
        paths[name] = storage.resolve(path)
    return paths


def _claim(output: str, names: list[str]) -> None:
    """Before the work, so that none is lost to a folder that cannot be written."""
    from based_jax import storage

    folder = storage.resolve(output)
    if (folder / "results.json").exists():
        raise UserError(f"{output} already holds results; give a new --output")
    note = folder / "results.txt"
    lines = note.read_bytes().decode(errors="replace").splitlines() if note.exists() else []
    ours = ["results.txt", *lines[1:]] if lines[:1] == [UNFINISHED] else []
    ours = ours if all(re.fullmatch(r"\w+\.jsonl", line) for line in lines[1:]) else []
    for name in "results.txt", *names:
        if name not in ours and (folder / name).exists():
            raise UserError(f"{output} already holds {name}; give a new --output")
    folder.mkdir(parents=True, exist_ok=True)
    storage.write_atomically(note, "".join(f"{line}\n" for line in (UNFINISHED, *names)))


def _save(output: str, result: Result, predictions: dict[str, list]) -> None:
    from based_jax import storage

    folder = storage.resolve(output)
    for name, rows in predictions.items():
        lines = (json.dumps(storage.finite(row), default=str) + "\n" for row in rows)
        storage.write_atomically(folder / f"{name}.jsonl", "".join(lines))
    storage.write_manifest(folder / "results.json", FORMAT, FORMAT_VERSION, result)
    storage.write_atomically(folder / "results.txt", readable(result) + "\n")
