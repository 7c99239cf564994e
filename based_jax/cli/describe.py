"""`based describe`."""

from typing import Any

from absl import flags

from based_jax.programs import options


def define_flags(values: flags.FlagValues) -> None:
    options.define_config(values)
    flags.DEFINE_integer(
        "length", None, "Tokens in the state; data.length if unset.", 1, flag_values=values
    )
    text = "L, for the hierarchy theorem; one more than the full layers if unset."
    flags.DEFINE_integer("composition_steps", None, text, 2, flag_values=values)
    text = "Compiles the training step for absent devices, such as h100:8, and estimates its time."
    flags.DEFINE_string("target", None, text, values)


def run(values: flags.FlagValues) -> dict[str, Any]:
    import jax

    from based_jax.model.weights import Blueprint
    from based_jax.theory.limits import bounds

    # Describing needs no accelerator, and must not take one from a run or wait for a pod.
    jax.config.update("jax_platforms", "cpu")
    config = options.read_config(values)
    length = values.length or config.length
    blueprint, names = Blueprint(config.model), config.model.layer_names
    state_bytes = blueprint.state_bytes(length)
    mixers = [
        {
            "name": name,
            "layers": names.count(name),
            "state_bytes_per_layer": state_bytes[index],
            "paper_formula_entries": blueprint.model.blocks[index].mixer.paper_state_entries(
                length
            ),
        }
        for index, name in enumerate(names)
        if name not in names[:index]
    ]
    description = {
        "parameters": blueprint.parameters,
        "state_bytes": sum(state_bytes),
        "length": length,
        "layers": list(names),
        "mixers": mixers,
        "bounds": [
            {"name": name, **bound._asdict()}
            for name, bound in bounds(config.model, length, values.composition_steps).items()
        ],
    }
    if values.target is None:
        return description
    from based_jax.training.rehearsal import rehearse

    return description | rehearse(config, values.target)
