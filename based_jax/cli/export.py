"""`based export`."""

import re
from typing import Any

from absl import flags

from based_jax.cli.programs import options
from pallas_kernels.errors import UserError


def define_flags(values: flags.FlagValues) -> None:
    options.define_checkpoint(values)
    flags.DEFINE_string("output", None, "A new folder.", values, required=True)
    text = "Who is to load it: this project, the transformers library, or the BASED authors' code."
    flags.DEFINE_enum("format", "ours", ["ours", "transformers", "authors"], text, values)
    text = "Gives some layers another mixer, as in 2,5,8=taylor or '1,4=window {window: 128}'."
    flags.DEFINE_multi_string("replace", [], text, values)
    flags.DEFINE_integer("seed", 0, "Fixes the weights that --replace draws.", 0, 2**32 - 1, values)


def run(values: flags.FlagValues) -> dict[str, Any]:
    from flax import nnx

    from based_jax import load, replace_mixers, save
    from based_jax.model.weights import Blueprint
    from based_jax.weights.origin import origin_of

    model = load(values.checkpoint, dtype=values.dtype, mesh=options.read_mesh(values))
    new = {i: mixer for text in values.replace for i, mixer in _parse(text, model.config).items()}
    if new:
        model = replace_mixers(model, new, rngs=nnx.Rngs(values.seed))
    save(model, values.output, format=values.format)
    origin = origin_of(model)
    blueprint = Blueprint(model.config)
    return {
        "output": values.output,
        "parameters": blueprint.parameters,
        "state_bytes": sum(blueprint.state_bytes(origin.data.length)),
        "length": origin.data.length,
        "layers": list(model.config.layer_names),
        **origin.progress,
    }


def _parse(text: str, config: Any) -> dict[int, Any]:
    from based_jax.config.loading import replacements
    from based_jax.config.yaml_text import parse_yaml

    match = re.fullmatch(r"(\d+(?:,\d+)*)=([\w.:/-]+) *(\{.*\})?", text)
    if match is None:
        raise UserError(
            f"--replace looks like 2,5=taylor or '1=window {{window: 128}}', not {text!r}"
        )
    settings = parse_yaml(match[3] or "{}", "--replace")
    return replacements(config, [*map(int, match[1].split(","))], settings | {"kind": match[2]})
