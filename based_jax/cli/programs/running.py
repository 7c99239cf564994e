"""A program with absl flags: its help, its printed result, and a mistake as one line."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from absl import flags

from based_jax.cli.programs import output, parsing
from based_jax.system import preemption, terminal
from based_jax.system.tables import readable
from pallas_kernels.errors import DeviceLost, UserError

MISTAKE = 2


def run_program(
    program: str,
    summary: str,
    define_flags: Callable[[flags.FlagValues], None],
    run: Callable[[flags.FlagValues], dict[str, Any]],
    args: Sequence[str],
    operand: str | None = None,
) -> int:
    """Parses `args`, runs, and prints the result. A user's mistake is one line and status 2.

    `operand` is a flag whose value, or values, may be given without its name.
    """
    values = flags.FlagValues()
    define_flags(values)
    flags.DEFINE_bool("json", False, "Print the result as one JSON object.", flag_values=values)
    try:
        text = parsing.parse(values, args, program, summary, operand)
    except flags.Error as error:
        return fail(program, f"{str(error).rstrip('.')}; see {program} --help")
    if text is not None:
        print(text, end="")
        return 0

    # Of several hosts none may die alone, however early the signal. One alone has nothing to lose.
    joins = "preempted_status" in values and "cluster" in values
    several = joins and (values.cluster or values.coordinator)
    with preemption.listening() if several else contextlib.nullcontext():
        return _run(program, run, values)


def _run(
    program: str, run: Callable[[flags.FlagValues], dict[str, Any]], values: flags.FlagValues
) -> int:
    import jax

    from based_jax.system import cluster, hosts, runtime, storage

    runtime.configure()
    stops = preemption.stops()
    try:
        with output.reserved(), terminal.warnings_as_lines(), jax.enable_x64(False):
            result = run(values)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if (message := _as_mistake(error)) is None:
            raise
        status = fail(program, message)
        stuck = jax.distributed.is_initialized() or isinstance(error, DeviceLost)
        return cluster.abandon(status) if stuck else status
    if hosts.is_first():
        text = json.dumps(storage.finite(result)) if values.json else readable(result)
        # A model's text is left as it is for a file or a pipe.
        is_raw = "text" in result and not sys.stdout.isatty()
        try:
            print(text if is_raw else terminal.printable(text), flush=True)
        except BrokenPipeError:  # As behind `head`. Python would flush again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if preemption.stops() > stops and "preempted_status" in values:
        return values.preempted_status
    return int(hosts.is_first() and result.get("ok") is False)


def _as_mistake(error: Exception) -> str | None:
    """What to tell the user, unless the fault is ours and deserves its traceback."""
    from based_jax.system import storage

    if isinstance(error, FileExistsError | NotADirectoryError) and error.filename:
        return f"cannot make the folder {error.filename}: a file is in the way"
    if isinstance(error, (UserError, *storage.failures())):
        return str(error) or repr(error)
    if isinstance(error, MemoryError) or re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)):
        return (
            f"out of memory ({str(error)[:120]}); use a smaller batch, length or model, "
            "or in training raise train.microbatches"
        )
    return None


def fail(program: str, message: str) -> int:
    print(f"{program}: {terminal.printable(' '.join(message.split()))}", file=sys.stderr)
    return MISTAKE
