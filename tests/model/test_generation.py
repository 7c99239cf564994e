import dataclasses
import functools

import jax
import numpy as np
import pytest

from based_jax import generate
from based_jax.inference import decoding, generation
from based_jax.inference.decoding import decode
from based_jax.inference.sampling import Sampler
from pallas_kernels.errors import UserError
from tests.model.small import CONFIG, small_model

PROMPTS = [[5], [1, 2, 3, 4, 5, 6, 7, 8, 9], [7, 7, 30]]
whole_pass = jax.jit(lambda model, tokens: model(tokens)[0])


def greedy_without_state(model, prompt, count):
    tokens = np.zeros((1, 64), np.int32)
    tokens[0, : len(prompt)] = prompt
    for t in range(len(prompt), len(prompt) + count):
        tokens[0, t] = whole_pass(model, tokens)[0, t - 1].argmax()
    return tokens[0, len(prompt) : len(prompt) + count].tolist()


def test_a_ragged_batch_matches_whole_passes_over_each_prompt():
    want = [greedy_without_state(small_model(), prompt, 12) for prompt in PROMPTS]
    assert len(set(sum(want, []))) > 5
    assert generate(small_model(), PROMPTS, max_new_tokens=12) == want


def test_a_long_prompt_is_read_in_pieces(monkeypatch):
    monkeypatch.setattr(generation, "PREFILL_PIECE", 16)
    prompts = [list(range(37)), [3, 4]]
    want = [greedy_without_state(small_model(), prompt, 5) for prompt in prompts]
    assert generate(small_model(), prompts, max_new_tokens=5) == want


def test_other_lengths_in_a_bucket_compile_nothing():
    generate(small_model(), PROMPTS, max_new_tokens=12)
    compiled = decode._cache_size(), generation.prefill_piece._cache_size()
    generate(small_model(), [[1] * 13, [2], [3, 3]], max_new_tokens=7)
    assert compiled == (decode._cache_size(), generation.prefill_piece._cache_size())


def test_the_pieces_of_a_loaded_models_prompt_compile_once(monkeypatch):
    """Its weights lie on a mesh, even of one device, and so must its first state."""
    monkeypatch.setattr(generation, "PREFILL_PIECE", 16)
    whole = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], ("device",)), jax.P())
    before = generation.prefill_piece._cache_size()
    generation.prefill(jax.device_put(small_model(), whole), [np.ones(48, np.int32)], room=3)
    assert generation.prefill_piece._cache_size() == before + 1


def test_each_row_stops_at_its_own_stop_token():
    free = generate(small_model(), PROMPTS, max_new_tokens=12)
    stops = [free[0][4], free[1][0]]
    want = [row[: min(i for i, t in enumerate(row + stops) if t in stops)] for row in free]
    assert generate(small_model(), PROMPTS, max_new_tokens=12, stop_tokens=stops) == want


@pytest.mark.parametrize("count", [1, 9, 16])
def test_a_gpus_bursts_write_the_same_tokens(count, monkeypatch):
    free = generate(small_model(), PROMPTS, max_new_tokens=count)
    write = functools.partial(generate, max_new_tokens=count, stop_tokens=[free[0][count // 2]])
    want = write(small_model(), PROMPTS)
    monkeypatch.setattr(decoding, "_on_gpu", lambda: True)
    assert write(small_model(), PROMPTS) == want


def test_samples_follow_the_key():
    def sample(seed):
        key = jax.random.key(seed)
        return generate(small_model(), PROMPTS, max_new_tokens=12, temperature=2.0, key=key)

    assert sample(0) == sample(0) != sample(1)


def test_casting_for_inference_changes_neither_the_logits_nor_the_original():
    model = small_model(dataclasses.replace(CONFIG, dtype="bfloat16"))
    cast, tokens = generation.cast_for_inference(model), np.array([PROMPTS[1]])
    assert (cast.embedding.dtype, model.embedding.dtype) == ("bfloat16", "float32")
    np.testing.assert_array_equal(whole_pass(cast, tokens), whole_pass(model, tokens))


@pytest.mark.parametrize(
    "sampler, weights",
    [
        (Sampler(1.0), [2, 8, 1, 5]),
        (Sampler(0.5), [4, 64, 1, 25]),
        (Sampler(1.0, top_k=3), [2, 8, 0, 5]),
        (Sampler(1.0, top_p=0.6), [0, 8, 0, 5]),
        (Sampler(1.0, top_p=0.01), [0, 1, 0, 0]),
        (Sampler(1e-40), [0, 1, 0, 0]),
        (Sampler(1e-300, top_p=0.9), [0, 1, 0, 0]),
        (Sampler(1e300, top_k=2), [0, 1, 0, 1]),
        (Sampler(1.0, vocab_size=2), [2, 8, 0, 0]),
    ],
)
def test_sampled_frequencies(sampler, weights):
    logits = np.log(np.tile(np.float32([2, 8, 1, 5]), (20_000, 1)))
    counts = np.bincount(jax.jit(sampler)(logits, jax.random.key(0)), minlength=4)
    np.testing.assert_allclose(counts / 20_000, np.divide(weights, sum(weights)), atol=0.012)
    assert ((counts == 0) == (np.array(weights) == 0)).all()


@pytest.mark.parametrize(
    "prompts, options, message",
    [
        ([[]], {}, "at least one token"),
        ([1, 2], {}, "list of at least one"),
        ([[40]], {}, "outside the model's vocabulary"),
        ([[1]], {"temperature": 1.0}, "needs a key"),
        ([[1]], {"top_p": 0.0}, "top_p"),
    ],
)
def test_bad_arguments_are_named(prompts, options, message):
    with pytest.raises(UserError, match=message):
        generate(small_model(), prompts, max_new_tokens=1, **options)


def test_logits_that_are_not_numbers_are_an_error_unless_the_row_has_stopped():
    model = small_model(dataclasses.replace(CONFIG, learned_positions=8))
    prompts = [[5], [1, 2, 3, 4, 5, 6, 7]]
    _, last = generate(model, prompts, max_new_tokens=2)
    with pytest.raises(UserError, match=r"NaN.*learned_positions \(8\)"):
        generate(model, prompts, max_new_tokens=3)
    first, second = generate(model, prompts, max_new_tokens=6, stop_tokens=[last[0], 10**11])
    assert len(first) == 6 and not second


def test_a_count_may_be_a_numpy_integer():
    want = generate(small_model(), PROMPTS, max_new_tokens=3)
    assert generate(small_model(), PROMPTS, max_new_tokens=np.int64(3)) == want
