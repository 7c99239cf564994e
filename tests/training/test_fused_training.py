"""A model trains and samples through the fused kernels as it does through XLA."""

import pytest

import based_jax
from benchmarks.kernel_report import training
from tests.cli.commands import based, write_text
from tests.kernels.backends import exhaustive, simulated_cases


@pytest.mark.parametrize("backend", [exhaustive("tpu"), *simulated_cases("h100")])
def test_losses_and_samples_are_xlas(backend, tmp_path):
    paths = [f"data.{split}={write_text(tmp_path)}" for split in ("train", "eval")]
    small = ["model.width=64", "data.length=130", "train.batch_size=1", "train.eval_tokens=130"]
    layers = ["model.layers=taylor,window,gated_deltanet", "train.steps=3"]
    layers += [f"model.mixers.{name}.heads=1" for name in ("taylor", "window", "gated_deltanet")]
    config = based_jax.load_config("tiny", [*training.SETTINGS, *paths, *small, *layers])
    losses, eval_loss, sample = training.train_and_sample(config, backend)
    want_losses, want_eval_loss, want_sample = training.train_and_sample(config, "xla")
    assert losses[-1] < losses[0] - 0.1
    assert [*losses, eval_loss] == pytest.approx([*want_losses, want_eval_loss], abs=2e-3)
    assert sample[:4] == want_sample[:4]


@pytest.mark.slow
def test_train_and_generate_name_their_kernels(tmp_path, capfd):
    run, text = tmp_path / "run", write_text(tmp_path)
    settings = ["model.layers=taylor,window", "model.width=16", "data.length=18", "train.steps=2"]
    settings += ["model.mixers.window.implementation=reference", "train.eval_tokens=32"]
    based(
        "train",
        "--config=tiny",
        f"--data={text}",
        f"--eval_data={text}",
        f"--workdir={run}",
        "--set",
        *settings,
    )
    assert capfd.readouterr().err.count("Kernels: taylor on xla, window on reference.") == 1
    assert not (run / "kernels.json").exists()
    based("generate", f"--checkpoint={run}", "--prompt=a", "--max_new_tokens=2")
    assert "Kernels: taylor on xla, window on xla." in capfd.readouterr().err
