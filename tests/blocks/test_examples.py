"""Four architectures of a user's own, each in a short file outside the checkout."""

import pathlib
import re

import jax
import numpy as np
import pytest

import based_jax
from based_jax.model.weights import weights_of
from tests.cli.commands import based, write_text
from tests.kernels.backends import exhaustive_but

HERE = pathlib.Path(__file__).parent
MANUAL = (HERE.parents[1] / "docs" / "own-block.md").read_text()
SOURCES = dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", MANUAL, re.DOTALL))
SOURCES |= {name: (HERE / f"{name}.py").read_text() for name in ("value_residual", "fast_weights")}
EXAMPLES = {
    "shared_cache": ["model.block=shared_cache:SharedCache", "model.layers=none,none"],
    "value_residual": ["model.block=value_residual:ValueResidual", "model.layers=none,none"],
    "experts": ["model.mlp=experts:Experts", "model.layers=[conv]"],
    "fast_weights": ["model.mixers.ttt.kind=fast_weights:FastWeights", "model.layers=[ttt]"],
}


@pytest.fixture(scope="module", autouse=True)
def outside(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    for name in EXAMPLES:
        (folder / f"{name}.py").write_text(SOURCES[name])
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_is_short_and_can_be_described(name):
    assert len(SOURCES[name].splitlines()) <= 40
    assert based("describe", "--config=tiny", "--set", *EXAMPLES[name])["state_bytes"] > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", EXAMPLES)
def test_it_passes_based_check(name):
    report = based("check", "--config=tiny", "--set", *EXAMPLES[name])
    assert report["ok"] and "skipped" not in report["model"][0].values()


@pytest.mark.sharded
@pytest.mark.parametrize("name", exhaustive_but(["experts"], EXAMPLES))
def test_it_trains_resumes_is_saved_and_decodes_as_it_scores(name, tmp_path):
    settings = ["model.width=32", "data.length=16", "data.isolate_documents=true"]
    settings += ["train.steps=6", "train.log_every=1", "train.remat=full", "train.microbatches=2"]
    mesh = "mesh={data: 2, fsdp: 2, tensor: 2}"
    config = based_jax.load_config("tiny", [*EXAMPLES[name], *settings, mesh])
    text, losses = write_text(tmp_path), []

    def record(step, model, metrics):
        losses.append(metrics["loss"])

    def interrupt(step, model, metrics):
        if step == 3:
            raise StopIteration

    whole = based_jax.train(config, tmp_path / "whole", data=text, callbacks=[record]).model
    assert losses[-1] < losses[0]
    cut = based_jax.train(config, tmp_path / "cut", data=text, callbacks=[interrupt])
    assert not cut.metrics["finished"]
    resumed = based_jax.train(config, tmp_path / "cut", data=text).model
    based_jax.save(resumed, tmp_path / "export")
    model = based_jax.load(tmp_path / "export")
    np.testing.assert_equal(*(jax.device_get(weights_of(m)) for m in (model, whole)))

    prompt = list(b"the quick brown fox " * 13)[:254]  # Its cache then has to grow.
    written = based_jax.Context(model).feed(prompt).generate_ids(max_new_tokens=6)
    assert based_jax.generate(model, [prompt, prompt[:3]], max_new_tokens=6)[0] == written
    tokens = np.array([prompt + written])
    logits = jax.jit(lambda model: model(tokens)[0])(model)
    assert logits[0, -7:-1].argmax(-1).tolist() == written
