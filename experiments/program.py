"""What the experiments share: their flags, and where their results go."""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from absl import flags
from etils import epath

from based_jax.data import own_files
from based_jax.programs.running import run_program
from based_jax.system import storage
from pallas_kernels.errors import UserError

if TYPE_CHECKING:
    from based_jax.training.loop import Outcome

FORMAT, FORMAT_VERSION = "based-jax results", 1
SCALES = "smoke", "laptop", "paper"
Result = dict[str, Any]


def define_text(values: flags.FlagValues) -> None:
    flags.DEFINE_string("data", None, "Text to train on.", values, required=True)
    flags.DEFINE_string("eval_data", None, "Held-out text.", values, required=True)


def write_input(path: epath.Path, text: str) -> None:
    """Writes a file that an experiment makes for itself, and replaces no other."""
    if not path.exists() or own_files.declares(path.parent / "results.json", "results"):
        storage.write_atomically(path, text)
    elif path.read_bytes() != text.encode():
        raise UserError(f"{path} is already there with other contents; use another --workdir")


def finished(outcome: "Outcome") -> "Outcome":
    """Stops the experiment if a signal cut this training short, since its scores would mislead."""
    if not outcome.metrics["finished"]:
        raise KeyboardInterrupt
    return outcome


def main(
    name: str,
    summary: str | None,
    run: Callable[[flags.FlagValues, epath.Path], Result],
    define_flags: Callable[[flags.FlagValues], None] = lambda values: None,
    args: list[str] | None = None,
    package: str = "experiments",
    scales: Sequence[str] = SCALES,
) -> int:
    """Calls `run(flags, workdir)`, prints its result, and stores it as results.json."""

    def define(values: flags.FlagValues) -> None:
        flags.DEFINE_enum("scale", "laptop", list(scales), "How much to run.", values)
        flags.DEFINE_string("workdir", None, "Where results go.", values, required=True)
        define_flags(values)

    def run_and_store(values: flags.FlagValues) -> Result:
        workdir = storage.resolve(values.workdir)
        own_files.check_replaceable(workdir / "results.json", "results")
        own_files.check_plot_replaceable(workdir / f"{name}.png")
        workdir.mkdir(parents=True, exist_ok=True)
        result = run(values, workdir)
        result = {"scale": values.scale, **result}
        storage.write_manifest(workdir / "results.json", FORMAT, FORMAT_VERSION, result)
        return result

    program = f"python -m {package}.{name}"
    args = sys.argv[1:] if args is None else args
    return run_program(program, summary or "", define, run_and_store, args)
