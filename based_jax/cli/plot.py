"""`based plot`."""

from typing import Any

from absl import flags

OPERAND = "path"


def define_flags(values: flags.FlagValues) -> None:
    text = "A run's folder, a sweep's folder or its rows.jsonl; give several to overlay them."
    flags.DEFINE_multi_string("path", None, text, values)
    flags.DEFINE_string("output", "plot.png", "The PNG file to write.", values)
    text = "A run's metric, such as tokens; or a sweep's config key, state or parameters."
    flags.DEFINE_string("x", None, text, values)
    text = "Metrics or scores, a panel for each; if unset, the main one and any diagnostics."
    flags.DEFINE_list("y", [], text, values)
    flags.DEFINE_list("by", [], "The keys that tell a sweep's lines apart.", values)
    text = "Which axes are logarithmic; `auto` chooses for a sweep's sizes."
    flags.DEFINE_enum("log", "auto", ["auto", "none", "x", "y", "xy"], text, values)
    flags.DEFINE_string("title", None, "Text for the top of the plot.", values)


def run(values: flags.FlagValues) -> dict[str, Any]:
    from based_jax.plots.comparing import plot

    given = {name: getattr(values, name) for name in ("x", "y", "by", "log", "title")}
    return plot(values.path, values.output, **given)
