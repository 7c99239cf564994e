import json

import pytest

import based_jax
from pallas_kernels.errors import UserError

TEXT = "naïve 🙂 <|endoftext|>\r\n\tx"


def byte_pair_file(path):
    """A tokenizer in GPT-2's form, with two merges."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    words = [*map(chr, printable), *map(chr, range(256, 324)), "th", "the", "<|endoftext|>"]
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    end = {"id": 258, "content": words[-1], "special": True, "normalized": False}
    vocabulary = {word: index for index, word in enumerate(words)}
    definition = {
        "version": "1.0",
        "added_tokens": [end | dict.fromkeys(["single_word", "lstrip", "rstrip"], False)],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": ["t h", "th e"]},
    }
    path.write_text(json.dumps(definition))
    return path


@pytest.mark.parametrize("kind", ["bytes", "file"])
def test_text_round_trips_even_if_it_spells_a_special_token(kind, tmp_path):
    source = kind if kind == "bytes" else byte_pair_file(tmp_path / "tokenizer.json")
    tokenizer = based_jax.load_tokenizer(source)
    ids = tokenizer.encode(TEXT)
    assert tokenizer.eos_id not in ids
    assert tokenizer.encode_batch([TEXT, ""])[0].tolist() == ids
    assert tokenizer.decode([*ids, tokenizer.eos_id]) == TEXT


@pytest.mark.slow
def test_gpt2_gives_its_published_ids():
    try:
        tokenizer = based_jax.load_tokenizer("gpt2")
    except UserError as error:
        pytest.skip(str(error))
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (50257, 50256)
    assert tokenizer.encode("Hello world") == [15496, 995]
