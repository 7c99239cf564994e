"""`based eval`."""

import os
import time
from typing import Any

from absl import flags

from based_jax.cli.programs import options
from pallas_kernels.errors import UserError


def define_flags(values: flags.FlagValues) -> None:
    options.define_checkpoint(values)
    for name, text in (
        ("data", "Text to score. With no other work given, the run's own held-out data."),
        ("train_data", "Text in which to count bigrams, for perplexity on the recall slice."),
        ("task_data", "A task's or a group's local data, as NAME=PATH."),
    ):
        flags.DEFINE_multi_string(name, [], text, values)
    options.define_format(values)
    options.define_special_tokens(values)
    flags.DEFINE_bool("slice", False, "Scores the recall slice, by the run's own data.", values)
    flags.DEFINE_bool("needle", False, "Scores retrieval, by length and depth.", values)
    text = "Its lengths in tokens; a quarter, a half and all of --length if unset."
    flags.DEFINE_list("needle_lengths", [], text, values)
    text = "Among `single`, `multi`, `values` and `variables`; the first two if unset."
    flags.DEFINE_list("needle_kinds", [], text, values)
    text = "lm-eval's tasks, or the groups paper_zero_shot, paper_recall and superglue."
    flags.DEFINE_list("tasks", [], text, values)
    flags.DEFINE_bool("chat", False, "Puts each task's prompts in the chat template.", values)
    flags.DEFINE_list("shots", [], "How many examples precede a task's prompt, as in 0,5.", values)
    for name, text in (
        ("recall", "Prompts and answers to score: JSONL, CSV or a SQuAD file."),
        ("text_field", "The key or column that holds the text."),
        ("prompt_field", "That of --recall's prompt; or that of --data's, to score completions."),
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
        ("needle_documents", None, 1, "The documents of each kind and length; 32 if unset."),
        ("seed", None, 0, "Fixes the needles and their documents; 0 if unset."),
    ):
        flags.DEFINE_integer(name, default, text, least, flag_values=values)


def run(values: flags.FlagValues) -> dict[str, Any]:
    from based_jax.evaluation.api import evaluate
    from based_jax.evaluation.request import Request

    mesh, keys = options.read_mesh(values), Request.__dataclass_fields__
    given: Any = {key: values[key].value for key in keys if values[key].present}
    if not all(count.isdecimal() for count in values.shots):
        raise UserError(f"--shots looks like 0,1,5, not {','.join(values.shots)!r}")
    if bad := [entry for entry in values.task_data if not entry.partition("=")[2]]:
        raise UserError(f"--task_data looks like piqa=valid.jsonl, not {bad[0]!r}")
    given["needle_lengths"] = [int(n) if n.isdecimal() else n for n in values.needle_lengths]
    given["shots"] = list(map(int, values.shots))
    given["task_data"] = dict(entry.split("=", 1) for entry in values.task_data)
    if not values.output and (values.recall or values.tasks or values.needle):
        given["output"] = f"evals/{time.strftime('%Y-%m-%d-%H%M%S')}-{os.getpid()}"
    return evaluate(values.checkpoint, mesh=mesh, **given)
