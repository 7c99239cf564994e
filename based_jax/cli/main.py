"""The `based` command. Each subcommand is a module with `define_flags` and `run`."""

import difflib
import importlib
import importlib.metadata
import sys
from collections.abc import Sequence

from based_jax.cli.programs.parsing import HELP
from based_jax.cli.programs.running import fail, run_program

COMMANDS = {
    "train": ("train", "Train a model, or resume a run."),
    "sweep": ("sweep", "Compare configs, choosing each one's learning rate."),
    "compare": ("compare", "Judge a new layer beside the baselines, on one page."),
    "ladder": ("ladder", "Train several widths, and predict the loss of a larger one."),
    "plot": ("plot", "Overlay runs, or draw a sweep against a key, state or parameters."),
    "eval": ("evaluate", "Measure perplexity, recall, or accuracy on tasks."),
    "generate": ("generate", "Continue a prompt."),
    "prepare": ("prepare", "Tokenise a corpus into a token store."),
    "export": ("export", "Write safetensors, with some layers replaced if you like."),
    "linearize": ("linearize", "Turn a Transformer into a hybrid with a small state."),
    "verify": ("verify", "Check a token store or a run against its checksums."),
    "describe": ("describe", "Count a config's parameters and state."),
    "check": ("check", "Hold a config's mixers and its whole model to the contracts."),
    "doctor": ("doctor", "List the devices, and check each kernel on them."),
}


def main(argv: Sequence[str] | None = None) -> int:
    name, *args = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in (*HELP, "--helpfull", "help"):
        lines = (f"  {name:10}{summary}" for name, (_, summary) in COMMANDS.items())
        print("usage: based COMMAND [flags]\n", *lines, "\nSee based COMMAND --help.", sep="\n")
        return 0
    if name == "--version":
        print("based-jax", importlib.metadata.version("based-jax"))
        return 0
    if name not in COMMANDS:
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        fix = f"did you mean {close[0]}?" if close else f"use one of {', '.join(COMMANDS)}"
        return fail("based", f"unknown command {name!r}; {fix}")
    module, summary = COMMANDS[name]
    command = importlib.import_module(f"based_jax.cli.{module}")
    operand = getattr(command, "OPERAND", None)
    return run_program(f"based {name}", summary, command.define_flags, command.run, args, operand)
