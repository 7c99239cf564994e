"""`based ladder`."""

from typing import Any

from absl import flags

from based_jax.cli.programs import options


def define_flags(values: flags.FlagValues) -> None:
    options.define_config(values)
    flags.DEFINE_list("widths", None, "The widths to train; at least four.", values, required=True)
    text = "Widths to predict; if unset, that which takes four times the largest's compute."
    flags.DEFINE_list("predict", [], text, values)
    flags.DEFINE_bool(
        "verify", False, "Also trains those, without showing them to the fit.", values
    )
    flags.DEFINE_float("tokens_per_parameter", 20, "Sets each model's steps.", flag_values=values)
    flags.DEFINE_list("rates", [], "Rates to choose among, on the narrowest model.", values)
    text = "The ladder's folder. The same command resumes it."
    flags.DEFINE_string("workdir", None, text, values, required=True)
    options.define_data(values, test=True)
    options.define_hosts(values)
    options.define_preemption(values)


def run(values: flags.FlagValues) -> dict[str, Any]:
    from based_jax.sweeps.ladder import ladder

    options.connect_hosts(values)
    return ladder(
        options.with_data(values, options.read_config(values)),
        values.workdir,
        widths=options.numbers(values, "widths", int),
        predict=options.numbers(values, "predict", int),
        verify=values.verify,
        tokens_per_parameter=values.tokens_per_parameter,
        rates=options.numbers(values, "rates", float),
    )
