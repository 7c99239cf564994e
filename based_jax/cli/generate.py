"""`based generate`."""

from typing import Any

from absl import flags

from based_jax.programs import options
from pallas_kernels.errors import UserError


def define_flags(values: flags.FlagValues) -> None:
    options.define_checkpoint(values)
    flags.DEFINE_multi_string(
        "prompt", None, "Text to continue; repeat it for a batch.", values, required=True
    )
    flags.DEFINE_integer("max_new_tokens", 128, "The most tokens to add.", flag_values=values)
    flags.DEFINE_float("temperature", 0.0, "0 is greedy.", flag_values=values)
    flags.DEFINE_integer("top_k", None, "Samples from the k likeliest tokens.", flag_values=values)
    flags.DEFINE_float("top_p", None, "Samples from this much probability.", flag_values=values)
    flags.DEFINE_integer("seed", 0, "Fixes the samples.", 0, 2**32 - 1, values)
    flags.DEFINE_multi_integer(
        "stop_token", [], "An id to stop at, besides the model's end tokens.", flag_values=values
    )


def run(values: flags.FlagValues) -> dict[str, Any]:
    import jax

    from based_jax import generate, load, load_tokenizer
    from based_jax.data.partial_text import text_after

    model = load(values.checkpoint, dtype=values.dtype, mesh=options.read_mesh(values))
    tokenizer = load_tokenizer(values.checkpoint)
    prompts = [tokenizer.encode_prompt(prompt) for prompt in values.prompt]
    for token in values.stop_token:
        if not 0 <= token < (size := model.config.vocab_size):
            raise UserError(f"--stop_token={token} is not a token; give an id from 0 to {size - 1}")
    new_ids = generate(
        model,
        prompts,
        max_new_tokens=values.max_new_tokens,
        temperature=values.temperature,
        key=jax.random.key(values.seed),
        top_k=values.top_k,
        top_p=values.top_p,
        stop_tokens=[*tokenizer.special.end_ids, *values.stop_token],
        vocab_size=tokenizer.vocab_size,
    )
    samples = [
        {"prompt": prompt, "completion": text_after(tokenizer, before, ids), "ids": ids}
        for prompt, before, ids in zip(values.prompt, prompts, new_ids, strict=True)
    ]
    text = "\n\n".join(f"{sample['prompt']}{sample['completion']}" for sample in samples)
    return {"text": text, "samples": samples}
