"""`based sweep`."""

from typing import Any

from absl import flags

from based_jax.cli.programs import options
from pallas_kernels.errors import UserError


def define_flags(values: flags.FlagValues) -> None:
    text = "A preset's name or a YAML file; repeat it to compare several."
    flags.DEFINE_multi_string("config", None, text, values, required=True)
    flags.DEFINE_multi_string("set", [], "Overrides for every run.", values)
    text = "A key and its values, as in model.width=32,64; several give every combination."
    flags.DEFINE_multi_string("vary", [], text, values)
    flags.DEFINE_list("rates", [], "Learning rates to choose among, on validation data.", values)
    flags.DEFINE_list("seeds", ["0"], "The first tries every rate; the rest the best.", values)
    text = "Tries every rate in place of the first of --seeds, and is not reported."
    flags.DEFINE_integer("tuning_seed", None, text, flag_values=values)
    text = "Widens the rates, stops poor ones, and trains until level; train.steps is the cap."
    flags.DEFINE_bool("fair", False, text, values)
    text = "Sizes each model to each of these budgets of {}; `first` is the first model's own."
    flags.DEFINE_list("state_bytes", [], text.format("state"), values)
    flags.DEFINE_list("parameters", [], text.format("parameters"), values)
    text = "Keys to turn for --{}, as in {}, in the models that have them."
    flags.DEFINE_list("state_key", [], text.format("state_bytes", "mine.key_dim"), values)
    flags.DEFINE_list("parameters_key", [], text.format("parameters", "mlp_width"), values)
    flags.DEFINE_list("tokens", [], "Budgets of training tokens, which set train.steps.", values)
    flags.DEFINE_list("flops", [], "Budgets of training FLOPs, which set train.steps.", values)
    flags.DEFINE_list(
        "longer", [], "Also scores inputs this many times as long, as in 2,4.", values
    )
    text = "The sweep's folder. The same command resumes it."
    flags.DEFINE_string("workdir", None, text, values, required=True)
    options.define_data(values, test=True)
    options.define_shares(values)


def run(values: flags.FlagValues) -> dict[str, Any]:
    from based_jax.sweeps.api import sweep

    passed = "state_key parameters_key data eval_data test_data format index count together fair"
    given: Any = {name: getattr(values, name) for name in passed.split()} | {
        "vary": _axes(values.vary),
        "overrides": values.set,
        "rates": options.numbers(values, "rates", float),
        "seeds": options.numbers(values, "seeds", int),
        "tuning_seed": values.tuning_seed,
        "state_bytes": options.numbers(values, "state_bytes", _budget),
        "parameters": options.numbers(values, "parameters", _budget),
        "tokens": options.numbers(values, "tokens", _budget),
        "flops": options.numbers(values, "flops", _budget),
        "longer": options.numbers(values, "longer", int),
    }
    options.connect_hosts(values)
    return sweep(values.config, values.workdir, **given)


def _axes(axes: list[str]) -> dict[str, list[Any]]:
    from based_jax.config.yaml_text import parse_yaml

    choices = {}
    for axis in axes:
        key, _, text = axis.partition("=")
        options = parse_yaml(f"[{text}]", f"--vary={key}")
        if not options or key in choices:
            raise UserError(f"--vary looks like model.width=32,64, once for a key; not {axis!r}")
        choices[key] = options
    return choices


def _budget(text: str) -> float | str:
    return text if text == "first" else float(text)
