"""Plants faults, one at a time, in a copy of the tree, and shows that the quick tests catch each.

usage: python -m tests.planted_faults [WORD ...]

With words, it plants only the faults whose name or path has one of them.
"""

import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
from typing import NamedTuple

ROOT = pathlib.Path(__file__).parents[1]
TESTS_FAILED = 1


class Fault(NamedTuple):
    """`old` becomes `new` in `path`. The quick tests in `suspect` run first, and then all."""

    name: str
    path: str
    old: str
    new: str
    suspect: str


FAULTS = [
    Fault(
        "a ring keeps the last document's position",
        "pallas_kernels/window/ring.py",
        "position = jnp.where(documents[:, 0] > 0, 0, self.length)",
        "position = self.length",
        "kernels/test_window.py::test_a_new_document_forgets_the_ring_token_by_token",
    ),
    Fault(
        "padding decays a gated memory",
        "pallas_kernels/core/decay.py",
        "jnp.expand_dims(documents == PADDING, others), 0, log_decay)",
        "jnp.expand_dims(documents == PADDING, others), -0.01, log_decay)",
        "kernels/test_linear.py::test_documents_padding_and_cuts",
    ),
    Fault(
        "Taylor's squares lose their half",
        "pallas_kernels/taylor/features.py",
        "np.full(dim, scale**2 / 2)",
        "np.full(dim, scale**2)",
        "kernels/test_taylor.py::test_state_documents_padding_and_decay_together",
    ),
    Fault(
        "Gated DeltaNet's keys are not normalised",
        "based_jax/mixers/gated_deltanet.py",
        "-0.5, unit(k)",
        "-0.5, k",
        "mixers/test_definitions.py::test_outputs_and_gradients[gated_deltanet]",
    ),
    Fault(
        "Mamba forgets its convolution at a cut",
        "based_jax/mixers/mamba.py",
        "Memory(history, states)",
        "Memory(memory.history, states)",
        "mixers/test_contracts.py::test_each_document_comes_out_as_it_does_alone[mamba]",
    ),
    Fault(
        "a convolution's history crosses documents",
        "based_jax/nn/short_conv.py",
        "jnp.where(current, jnp.where(last < reach, old, new), 0)",
        "jnp.where(last < reach, old, new)",
        "mixers/test_contracts.py::test_each_document_comes_out_as_it_does_alone[conv]",
    ),
    Fault(
        "rotary angles lose precision far into a document",
        "based_jax/nn/rotary.py",
        "whole * np.float32(tick) + position * rest.astype(np.float32)",
        "position * frequencies.astype(np.float32)",
        "model/test_language_model.py::test_rotary_positions_are_as_exact_far_into_a_document",
    ),
    Fault(
        "ignored labels get a gradient",
        "based_jax/model/loss.py",
        "jnp.where(scored[:, None], errors, 0).astype(x.dtype)",
        "errors.astype(x.dtype)",
        "model/test_loss.py",
    ),
    Fault(
        "the mixer and the MLP share a dropout mask",
        "based_jax/blocks/call.py",
        "next(self._sites))",
        "0)",
        "model/test_language_model.py::test_the_mixer_and_the_mlp_are_dropped_apart",
    ),
    Fault(
        "top-p drops the token that crosses the threshold",
        "based_jax/inference/sampling.py",
        "jnp.cumsum(probabilities, axis=-1) - probabilities",
        "jnp.cumsum(probabilities, axis=-1)",
        "model/test_generation.py::test_sampled_frequencies",
    ),
    Fault(
        "collision-free filler can repeat a key",
        "based_jax/tasks/mqar.py",
        "tokens += tokens >= key[:, None]",
        "tokens += tokens > key[:, None]",
        "tasks/test_mqar.py",
    ),
    Fault(
        "the recall bound lets values repeat",
        "based_jax/theory/information.py",
        "log2_arrangements(task.value_count, task.pairs)",
        "task.pairs * math.log2(task.value_count)",
        "theory/test_information.py",
    ),
    Fault(
        "a resumed run may change its training settings",
        "based_jax/runs/run_folder.py",
        "changes = list(record.other_settings(work, Affects.TRAINING))",
        "changes = []",
        "training/test_faults.py::test_another_run_is_refused_by_name",
    ),
    Fault(
        "a lower limit deletes the checkpoints that were kept",
        "based_jax/runs/saver.py",
        "if step not in self._spared",
        "if step",
        "runs/test_identity.py::test_a_lower_limit_spares_the_checkpoints_that_were_kept",
    ),
    Fault(
        "a resumed run reads its batches from the start",
        "based_jax/training/progress.py",
        "range(self.step, self.config.train.steps)",
        "range(self.config.train.steps)",
        "test_formats.py::test_a_run_goes_on_as_it_would_have",
    ),
    Fault(
        "microbatches count equally, whatever their labels",
        "based_jax/training/step.py",
        "optax.tree.scale(labels, sums)",
        "optax.tree.scale(1 / count, sums)",
        "training/test_python.py::test_an_optimizer_and_an_objective_are_applied_as_they_are",
    ),
    Fault(
        "a sweep reuses a row of other data",
        "based_jax/sweeps/ledger.py",
        "edits = record.other_contents(work) + ",
        "edits = [] + ",
        "training/test_sweep_reruns.py::test_other_data_or_a_key_that_matters_is_another_run",
    ),
    Fault(
        "a damaged tensor loads",
        "based_jax/weights/tensors.py",
        "if self.checksums and self.checksums.get(name) != _checksum(tensor):",
        "if self.checksums and name not in self.checksums:",
        "runs/test_origin.py::test_a_damaged_export_is_refused",
    ),
    Fault(
        "jit hands back another model's tokenizer",
        "based_jax/weights/origin.py",
        "return self.tokenizer == other.tokenizer or self._meaning == other._meaning",
        "return True",
        "runs/test_origin.py::test_every_copy_keeps_its_own_tokenizer",
    ),
    Fault(
        "bits per byte are in nats",
        "based_jax/data/held_out.py",
        "total / math.log(2) / size",
        "total / size",
        "data/test_held_out.py",
    ),
    Fault(
        "a held-out file inside the training folder is let through",
        "based_jax/data/overlap.py",
        'not (is_same and split == "validation")',
        'split != "validation"',
        "data/test_splits.py::test_an_overlap_is_refused_in_every_kind_of_data",
    ),
    Fault(
        "the token that ends an answer is not scored",
        "based_jax/tokenizers/chat.py",
        "return place + 1",
        "return place",
        "data/test_conversations.py::test_a_template_may_rewrite_earlier_turns",
    ),
]


def run_tests(tree: pathlib.Path, *tests: str) -> subprocess.CompletedProcess:
    """Compiled programs are cached by their contents, so the copy can share the tree's."""
    cache = {"JAX_COMPILATION_CACHE_DIR": str(ROOT / ".pytest_cache" / "xla")}
    environment = cache | os.environ | {"PYTHONPATH": str(tree), "PYTHONDONTWRITEBYTECODE": "1"}
    environment["FAULT_IS_PLANTED"] = "1"
    command = [sys.executable, "-m", "pytest", "-xq", *(f"tests/{test}" for test in tests)]
    return subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)


def catching_test(tree: pathlib.Path, fault: Fault) -> str | None:
    file = tree / fault.path
    sound = file.read_text()
    if sound.count(fault.old) != 1:
        raise SystemExit(f"{fault.path} no longer has one `{fault.old}`; update the fault")
    file.write_text(sound.replace(fault.old, fault.new))
    try:
        for tests in fault.suspect, "":
            done = run_tests(tree, tests)
            if done.returncode == TESTS_FAILED:
                lines = done.stdout.splitlines()
                failure = next(x for x in lines if x.startswith(("FAILED ", "ERROR tests")))
                return failure.partition(" ")[2].partition(" - ")[0]
        return None
    finally:
        file.write_text(sound)


def main(words: list[str]) -> int:
    faults = [f for f in FAULTS if not words or any(w in f.name + f.path for w in words)]
    with tempfile.TemporaryDirectory() as folder:
        tree = pathlib.Path(folder)
        listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
            if (ROOT / name).is_file():
                (tree / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, tree / name)
        # A test that fails anyway would seem to catch everything.
        clean = run_tests(tree, *dict.fromkeys(fault.suspect for fault in faults))
        if clean.returncode:
            print(f"{clean.stdout}{clean.stderr}The tests fail with no fault planted.")
            return 2
        caught = 0
        for fault in faults:
            test = catching_test(tree, fault)
            print(f"{fault.name}: {test or 'MISSED'}", flush=True)
            caught += test is not None
    print(f"The quick tests caught {caught} of {len(faults)} faults.")
    return int(caught < len(faults))


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
