"""A real model from the hub, beside the library that it was published for."""

import jax
import numpy as np
import pytest

import based_jax

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "The capital of France is Paris. In 1889, the city opened a tower, which"


@pytest.mark.slow
def test_logits_and_greedy_text():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ours, tokenizer = based_jax.load(MODEL), based_jax.load_tokenizer(MODEL)
    ids = tokenizer.encode_prompt(PROMPT)
    assert ids == their_tokenizer.encode(PROMPT)

    with torch.no_grad():
        want = theirs(torch.tensor([ids])).logits.numpy()
        text = theirs.generate(torch.tensor([ids]), max_new_tokens=32, do_sample=False)[
            0, len(ids) :
        ]
    error = abs(jax.jit(lambda model: model(np.array([ids]))[0])(ours) - want).max()
    print(f"largest difference in logits: {error:.1e}")
    assert error < 1e-3
    assert based_jax.generate(ours, [ids], max_new_tokens=32) == [text.tolist()]
