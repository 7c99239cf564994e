"""`based compare`."""

from typing import Any

from absl import flags

from based_jax.cli.programs import options


def define_flags(values: flags.FlagValues) -> None:
    text = "The layer to judge: a kind or module:Class, with any settings as in 'gla {taps: 4}'."
    flags.DEFINE_string("mixer", None, text, values)
    flags.DEFINE_string("block", None, "A block to judge, around --mixer or attention.", values)
    text = "`based` or mixers; if unset, BASED, Gated DeltaNet, Mamba-2 and attention."
    flags.DEFINE_multi_string("against", [], text, values)
    text = "Tasks, `all` or module:Class; if unset, mqar, parity, s3, copying, hops and text."
    flags.DEFINE_list("tasks", [], text, values)
    flags.DEFINE_list("seeds", [], "The first chooses each rate; 0, 1 and 2 if unset.", values)
    flags.DEFINE_list("baseline_seeds", [], "Those of the other models, if they differ.", values)
    flags.DEFINE_list("rates", [], "Where the search for each learning rate starts.", values)
    flags.DEFINE_bool("first_look", False, "Gives the layer one short run on each task.", values)
    flags.DEFINE_string("config", "compare", "The model that sets the frame and budgets.", values)
    flags.DEFINE_multi_string("set", [], "Overrides for every run.", values)
    flags.DEFINE_multi_string("data", [], "Text; Python's standard library if unset.", values)
    flags.DEFINE_multi_string("eval_data", [], "Held-out text.", values)
    flags.DEFINE_multi_string("test_data", [], "Text to report on; it chooses nothing.", values)
    flags.DEFINE_multi_string("baselines", [], "Rows of another comparison, to reuse.", values)
    flags.DEFINE_list("skip", [], "Contracts to leave out, such as gradients.", values)
    text = "Processes that train at once; one for each GPU or core if unset, or 0 for none."
    flags.DEFINE_integer("workers", None, text, 0, flag_values=values)
    text = "The comparison's folder. The same command resumes it."
    flags.DEFINE_string("workdir", None, text, values, required=True)
    options.define_preemption(values)


def run(values: flags.FlagValues) -> dict[str, Any]:
    from based_jax.comparison.api import compare

    lists = {
        "against": [one for text in values.against for one in _apart(text)],
        "tasks": values.tasks,
        "seeds": options.numbers(values, "seeds", int),
        "baseline_seeds": options.numbers(values, "baseline_seeds", int),
        "rates": options.numbers(values, "rates", float),
    }
    passed = "block first_look config data eval_data test_data baselines skip workers"
    given: Any = {name: getattr(values, name) for name in passed.split()}
    given |= {name: value for name, value in lists.items() if value}
    return compare(values.mixer, values.workdir, overrides=values.set, **given)


def _apart(text: str) -> list[str]:
    """A mixer with settings needs a flag of its own, since they have commas too."""
    return [text] if "{" in text else [name.strip() for name in text.split(",")]
