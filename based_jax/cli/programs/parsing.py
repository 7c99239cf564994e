"""A program's arguments, in each of absl's usual forms, and its help."""

import io
import re
import shlex
from collections.abc import Iterator, Sequence

from absl import flags

HELP = ("--help", "-h", "-?", "--helpshort")
MOST_NESTED = 8
# Those of `absl.app` print the flags of every imported module, and then exit with status 1.
_SWITCHES = {
    "help": "Prints the program's own flags, and exits.",
    "helpshort": "The same as --help.",
    "helpfull": "Prints every flag, and exits.",
    "helpxml": "Prints every flag as XML, and exits.",
    "only_check_args": "Checks the flags, and exits.",
}


def parse(
    values: flags.FlagValues, args: Sequence[str], program: str, summary: str, operand: str | None
) -> str | None:
    """Fills `values`, or raises `flags.Error`. If there is nothing to run, gives what to print."""
    shown = flags.FlagValues()  # In a copy, absl does not group them by the defining module.
    shown.append_flag_values(values)
    for name, text in _SWITCHES.items():
        flags.DEFINE_bool(name, False, text, flag_values=values)
    try:
        words = list(_one_override_a_flag(_with_files(list(args), values), values))
        _take_operands(values, values([program, *words])[1:], operand)
        error = None
    except (flags.Error, ValueError) as raised:  # absl's own for --nojson=1 is a ValueError.
        missing = re.findall(r"--(\w+) must have a value other than None", str(raised))
        error = flags.Error(f"give --{' and --'.join(missing)}" if missing else str(raised))

    # Help is given whatever else is wrong.
    full = "--helpfull" in args or bool(values["helpfull"].value)
    if full or set(HELP) & set(args) or values["help"].value or values["helpshort"].value:
        if operand:
            several = isinstance(values[operand], flags.MultiFlag)
            program += f" {operand.upper()} ..." if several else f" {operand.upper()}"
        for name in _SWITCHES if full else ["helpfull"]:
            shown[name] = values[name]
        listed = shown.get_help(include_special_flags=full)
        return f"usage: {program} [flags]\n\n{summary}\n\n{listed}\n"
    if values["helpxml"].value:
        values.write_help_in_xml_format(xml := io.StringIO())
        return xml.getvalue()
    if error:
        raise error
    return "" if values["only_check_args"].value else None


def _take_operands(values: flags.FlagValues, extra: list[str], operand: str | None) -> None:
    if operand:
        flag = values[operand]
        while extra and (flag.value is None or isinstance(flag, flags.MultiFlag)):
            flag.parse(extra.pop(0))
        if flag.value is None:
            raise flags.Error(f"give a {operand}")
    if extra:
        raise flags.Error(f"unexpected argument {extra[0]!r}")


def _with_files(args: list[str], values: flags.FlagValues) -> list[str]:
    """absl reads the flag files, and we split their lines, so that one may be `--set a=1 b=2`."""
    for _ in range(MOST_NESTED):
        try:
            lines = values.read_flags_from_files(args)
            if lines == args:
                return args
            args = [word for line in lines for word in ([line] if line in args else _words(line))]
        except ValueError as error:  # It is not text, or a quote is left open.
            raise flags.Error(f"cannot read a flag file: {error}") from None
    raise flags.Error("the flag files include each other; break the circle")


def _words(line: str) -> list[str]:
    # absl keeps a byte-order mark, and so does not see a comment behind one.
    line = re.sub(r"^\ufeff\s*((#|//).*)?", "", line)
    # `--flag=value` is one argument to the end of its line, as absl has it.
    return shlex.split(line) if re.match(r"$|--?\w+\s", line) else [line]


def _one_override_a_flag(args: list[str], values: flags.FlagValues) -> Iterator[str]:
    """absl takes one value a flag, so `--set a=1 b=2` becomes `--set a=1 --set=b=2`."""
    setting = is_value = False
    for arg in args:
        name = arg.lstrip("-") if arg.startswith("-") and not is_value else ""
        yield f"--set={arg}" if setting and "=" in arg and not (name or is_value) else arg
        setting |= name.partition("=")[0] == "set"
        is_value = name in values and not values[name].boolean
