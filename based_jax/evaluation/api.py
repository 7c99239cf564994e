"""`evaluate`: perplexity, accuracy, recall and lm-eval's tasks, in one call."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import Mesh

from based_jax.checkpoints.loading import Stored, load_stored, load_tokenizer
from based_jax.data.batches import HeldOut, Sequences
from based_jax.data.labelled import class_scores, read_examples
from based_jax.data.sources import open_source
from based_jax.data.training_data import open_data
from based_jax.evaluation import recall, results
from based_jax.evaluation.accuracy import predict
from based_jax.evaluation.breakdown import pooled, tally
from based_jax.evaluation.harness.suites import Suite
from based_jax.evaluation.held_out import held_out_scores
from based_jax.evaluation.recall_slice import RecallSlice
from based_jax.evaluation.results import Result
from based_jax.evaluation.text_model import TextModel
from based_jax.inference.not_finite import not_finite
from based_jax.system import hosts, memory, storage
from pallas_kernels.errors import UserError

PAPER_THRESHOLD = 1250
SLICE_KEYS = ("slice", "train_data", "slice_threshold")
DATA_KEYS = ("data", "max_tokens", "text_field", "format", *SLICE_KEYS)
# Each of these does nothing without one of those that it maps to.
NEEDS = {"task_data": ["tasks"], "shots": ["tasks"], "limit": ["tasks", "recall"]}
NEEDS |= {"prompt_field": ["recall"], "answer_field": ["recall"]}


@dataclasses.dataclass
class Request:
    """What to measure. Each field is the flag of `based eval` with that name."""

    data: Sequence[str] = ()
    train_data: Sequence[str] = ()
    task_data: Mapping[str, str] = dataclasses.field(default_factory=dict)
    tasks: Sequence[str] = ()
    shots: Sequence[int] = ()
    format: Any = None
    slice: bool = False
    recall: str | None = None
    text_field: str | None = None
    prompt_field: str | None = None
    answer_field: str | None = None
    output: str | None = None
    dtype: Any = None
    length: int | None = None
    batch_size: int = 8
    max_tokens: int | None = None
    limit: int | None = None
    slice_threshold: int | None = None

    def given(self, *keys: str) -> str | None:
        """The first of these that is set."""
        return next((k for k in keys if getattr(self, k) or type(getattr(self, k)) is int), None)


def evaluate(source: str, *, mesh: Mesh, **options: Any) -> Result:
    asked = Request(**options)
    for key, needed in NEEDS.items():
        if asked.given(key) and not asked.given(*needed):
            raise UserError(f"--{key} does nothing without --{' or --'.join(needed)}; drop it")
    fields = asked.prompt_field, asked.answer_field
    questions = asked.recall and recall.read_questions(storage.resolve(asked.recall), *fields)
    local = {name: storage.resolve(path) for name, path in asked.task_data.items()}
    suite = Suite(asked.tasks, local, asked.shots) if asked.tasks else None
    stored = load_stored(source, dtype=asked.dtype, mesh=mesh)
    length = asked.length or stored.data.length
    model = TextModel(stored.model, load_tokenizer(source), mesh, length, asked.batch_size)
    scores_data = not (questions or suite) or asked.given(*DATA_KEYS)
    if output := asked.output:
        classifies = scores_data and stored.data.classes and asked.data
        kinds = {"predictions": questions, "samples": suite, "classes": classifies}
        hosts.on_first(lambda: results.claim(output, [f"{k}.jsonl" for k in kinds if kinds[k]]))

    result, predictions = _on_data(asked, stored, model) if scores_data else ({}, {})
    if not math.isfinite(result.get("loss", 0)):
        raise not_finite(stored.model.config)
    if questions:
        scores, predictions["predictions"] = recall.recall(model, questions[: asked.limit])
        result |= scores
    if suite:
        scores, predictions["samples"] = suite.run(model, asked.limit)
        result |= scores
    if output:
        result["output"] = output
        hosts.on_first(lambda: results.save(output, {"checkpoint": source} | result, predictions))
    return result


def _on_data(asked: Request, stored: Stored, model: TextModel) -> tuple[Result, dict[str, list]]:
    # Rows are padded to the length, and a layer holds at least four arrays of the width.
    row_bytes = 4 * model.length * 4 * model.model.config.width / model.mesh.size
    memory.check_fits(row_bytes, f"a row of {model.length:,} tokens", "lower --length")
    field = asked.text_field or stored.data.text_field
    named = asked.format or ("auto" if asked.data else stored.data.format)
    data = dataclasses.replace(stored.data, length=model.length, text_field=field, format=named)
    if not (data.classes or (stored.run and stored.run.task and not asked.data)):
        return _perplexity(asked, stored, model, data), {}
    unused = ["max_tokens", *SLICE_KEYS] + ["length", "text_field", "format"] * (not asked.data)
    if key := asked.given(*unused):
        raise UserError(f"--{key} does nothing to this model's accuracy; drop it")
    if not asked.data:
        if stored.run is None:
            raise UserError("only a run has held-out data of its own; give --data")
        own = open_data(stored.run)
        split = "test" if "test" in own.checksums else "validation"
        return held_out_scores(model.model, own, split, model.mesh, stored.run.train), {}
    examples, truncated = read_examples(data, model.tokenizer, asked.data, "test")
    ids, losses = predict(model.model, examples, model.mesh, model.batch_size)
    names = dict(enumerate(data.classes, model.tokenizer.vocab_size))
    columns = zip(*(x[:, 0].tolist() for x in (examples.answers, ids, losses)), strict=True)
    rows = [{"label": names[a], "prediction": names.get(b), "loss": x} for a, b, x in columns]
    return class_scores(examples, ids, losses, int(truncated.sum())), {"classes": rows}


def _perplexity(asked: Request, stored: Stored, model: TextModel, data: Any) -> Result:
    paths, tokenizer = asked.data or data.eval, model.tokenizer
    if not paths and (data.train or stored.run is None):
        raise UserError("this checkpoint has no held-out data of its own; give --data")
    # A limit on the sources end to end would leave the later ones unread.
    groups = [[path] for path in paths] if asked.max_tokens and len(paths) > 1 else [paths]
    # A model that expects a start token gets it from `tally`.
    opener = tokenizer.eos_id if tokenizer.special.opening else tokenizer.special.prefix_id
    parts, training = [], None
    for group in groups:
        source = open_source(
            group, tokenizer, text_field=data.text_field, format=data.format, held_out=True
        )
        sequences = Sequences(source, data, model.model.config.vocab_size, tokenizer.unscored_id)
        parts.append(HeldOut(sequences, opener, asked.max_tokens))
    if asked.given(*SLICE_KEYS):
        if not (asked.train_data or stored.run):
            raise UserError("the slice needs the text that the model learned; give --train_data")
        own = data if asked.train_data else stored.data
        training = open_source(
            asked.train_data or data.train, tokenizer, text_field=own.text_field, format=own.format
        )
    threshold = PAPER_THRESHOLD if asked.slice_threshold is None else asked.slice_threshold
    tallies, sizes = [], (model.mesh, model.batch_size)
    for rows in parts:
        members = None if training is None else RecallSlice(rows, training, threshold)
        tallies.append(tally(model.model, rows, tokenizer, *sizes, members, hosts.is_first()))
    scores = pooled(tallies)
    if len(tallies) > 1:
        scores["sets"] = [
            {"data": path} | {key: x for key, x in pooled([part]).items() if key != "by_position"}
            for path, part in zip(paths, tallies, strict=True)
        ]
    return scores | ({"training_length": stored.data.length} if stored.run else {})
