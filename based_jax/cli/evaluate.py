"""`based eval`."""

import dataclasses
import json
import time
from typing import TYPE_CHECKING, Any

from absl import flags

from based_jax.cli import common
from based_jax.cli.tables import readable
from pallas_kernels.errors import UserError

if TYPE_CHECKING:
    from based_jax.evaluation.text_model import TextModel
    from based_jax.loading import Stored

FORMAT, FORMAT_VERSION = "based-jax evaluation", 1
Result = dict[str, Any]


def define_flags(values: flags.FlagValues) -> None:
    common.define_checkpoint(values)
    for name, text in (
        ("data", "Text to score. With no other work given, the run's own held-out data."),
        ("train_data", "Text in which to count bigrams, for perplexity on the recall slice."),
        ("task_data", "A task's or a group's local data, as NAME=PATH."),
    ):
        flags.DEFINE_multi_string(name, [], text, values)
    flags.DEFINE_bool("slice", False, "Scores the recall slice, by the run's own data.", values)
    text = "lm-eval's tasks, or the groups paper_zero_shot, paper_recall and superglue."
    flags.DEFINE_list("tasks", [], text, values)
    flags.DEFINE_multi_integer(
        "shots", [], "Examples before each task's prompt.", 0, flag_values=values
    )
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
        ("max_tokens", None, 1, "Scores only the first this many tokens of text."),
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

    mesh, predicts = common.read_mesh(values), values.tasks or values.recall
    output = values.output or (predicts and time.strftime("evals/%Y-%m-%d-%H%M%S"))
    if output and (storage.resolve(output) / "results.json").exists():
        raise UserError(f"{output} already holds results; give a new --output")
    fields = values.prompt_field, values.answer_field
    questions = values.recall and recall.read_questions(storage.resolve(values.recall), *fields)
    suite = (values.tasks or values.task_data) and Suite(
        values.tasks, _task_data(values), values.shots
    )
    stored = load_stored(values.checkpoint, dtype=values.dtype, mesh=mesh)
    length = values.length or stored.data.length
    model = TextModel(
        stored.model, load_tokenizer(values.checkpoint), mesh, length, values.batch_size
    )

    result = _held_out(values, stored, model) if values.data or not predicts else {}
    predictions = {}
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


def _held_out(values: flags.FlagValues, stored: "Stored", model: "TextModel") -> Result:
    from based_jax import hosts
    from based_jax.data.batches import HeldOut, Sequences
    from based_jax.data.labelled import read_examples
    from based_jax.data.sources import open_source
    from based_jax.data.training_data import open_data
    from based_jax.evaluation import accuracy, breakdown, held_out, recall_slice

    config, tokenizer, sizes = stored.run, model.tokenizer, (model.mesh, model.batch_size)
    if config and config.data.classes and values.data:
        examples, truncated = read_examples(config, tokenizer, values.data, "test")
        return accuracy.classify(model.model, examples, *sizes) | {"truncated": truncated}
    if config and (config.task or config.data.classes) and not values.data:
        own = model.model, open_data(config)
        test = held_out.held_out_scores(*own, "test", model.mesh, config.train)
        return test or held_out.held_out_scores(*own, "validation", model.mesh, config.train)

    data = dataclasses.replace(stored.data, length=model.length)
    paths, field = values.data or data.eval, values.text_field or data.text_field
    if data.train and not paths:
        raise UserError("the run was trained with no held-out data; give --data")
    source = open_source(paths, tokenizer, text_field=field, held_out=True)
    sequences = Sequences(source, data, model.model.config.vocab_size, tokenizer.unscored_id)
    rows, members = HeldOut(sequences, tokenizer.eos_id, values.max_tokens), None
    if values.slice or values.train_data or values["slice_threshold"].present:
        if not (values.train_data or config):
            raise UserError("the slice needs the text that the model learned; give --train_data")
        training = open_source(values.train_data or data.train, tokenizer, text_field=field)
        members = recall_slice.RecallSlice(rows, training, values.slice_threshold)
    scores = breakdown.breakdown(
        model.model, rows, tokenizer, *sizes, members, progress=hosts.is_first()
    )
    return scores | ({"training_length": stored.data.length} if config else {})


def _task_data(values: flags.FlagValues) -> dict[str, Any]:
    from based_jax import storage

    for entry in (entry for entry in values.task_data if "=" not in entry):
        raise UserError(f"--task_data looks like piqa=valid.jsonl, not {entry!r}")
    pairs = (entry.split("=", 1) for entry in values.task_data)
    return {name: storage.resolve(path) for name, path in pairs}


def _save(output: str, result: Result, predictions: dict[str, list]) -> None:
    from based_jax import storage

    folder = storage.resolve(output)
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in predictions.items():
        lines = (json.dumps(storage.finite(row), default=str) + "\n" for row in rows)
        storage.write_atomically(folder / f"{name}.jsonl", "".join(lines))
    storage.write_atomically(folder / "results.txt", readable(result) + "\n")
    storage.write_manifest(folder / "results.json", FORMAT, FORMAT_VERSION, result)
