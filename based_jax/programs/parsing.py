"""A program's arguments, in each of absl's usual forms, and its help."""

import io
import re
import shlex
from collections.abc import Iterator, Sequence

from absl import flags

HELP = ("--help", "-h", "-?", "--helpshort")
MOST_NESTED = 20
# `absl.app` would define these, but it parses the flags of every module that has been imported.
_SWITCHES = {
    "help": "Prints the program's own flags, and exits.",
    "helpshort": "The same as --help.",
    "helpfull": "Prints every flag with its type, and exits.",
    "helpxml": "Prints every flag as XML, and exits.",
    "only_check_args": "Checks the flags, and exits.",
}
_READ_BY_ABSL = {
    "flagfile": "Inserts the flags in this file, which has one on each line.",
    "undefok": "Names, with commas between, of flags to ignore if the program lacks them.",
}


def parse(
    values: flags.FlagValues, args: Sequence[str], program: str, summary: str, operand: str | None
) -> str | None:
    """Fills `values`, or raises `flags.Error`. If there is nothing to run, gives what to print."""
    own = [values[name] for name in values]
    for name, text in _SWITCHES.items():
        flags.DEFINE_bool(name, False, text, flag_values=values)
    # Help is given whatever else is wrong.
    asked = {"help" if arg in HELP else arg[2:] for arg in args if arg in (*HELP, "--helpfull")}
    try:
        args = list(_one_override_a_flag(_with_files(args, values), values))
        _take_operands(values, values([program, *args])[1:], operand)
        error = None
    except flags.Error as raised:
        error = raised
    except ValueError as raised:  # As absl's own for --nojson=1 is.
        error = flags.Error(str(raised))
    asked |= {name for name in _SWITCHES if values[name].value}

    several = operand and isinstance(values[operand], flags.MultiFlag)
    usage = f"{program} {operand.upper()}{' ...' if several else ''}" if operand else program
    if asked & {"help", "helpshort", "helpfull"}:
        full = "helpfull" in asked
        lines = [_entry(flag, full) for flag in own]
        if full:
            lines += ["", "Every program also takes:"]
            lines += [_wrapped(f"--{name}: {text}") for name, text in _READ_BY_ABSL.items()]
            lines += [_entry(values[name], False) for name in _SWITCHES]
        else:
            lines += ["", "See --helpfull for types, --flagfile and --undefok."]
        return "\n".join([f"usage: {usage} [flags]", "", summary, "", *lines, ""])
    if "helpxml" in asked:
        values.write_help_in_xml_format(xml := io.StringIO())
        return xml.getvalue()
    if error:
        raise error
    return "" if "only_check_args" in asked else None


def _entry(flag: flags.Flag, with_type: bool) -> str:
    default = f" Default: {flag.default}." if flag.default else ""
    kind = f" ({flag.flag_type()})" * (with_type and not flag.boolean)
    text = flag.help.split(";\n")[0]
    return _wrapped(f"--{'[no]' * (flag.boolean and with_type)}{flag.name}: {text}{default}{kind}")


def _wrapped(text: str) -> str:
    return flags.text_wrap(text, 100, indent=" " * 6, firstline_indent="  ")


def _take_operands(values: flags.FlagValues, extra: list[str], operand: str | None) -> None:
    if operand:
        flag = values[operand]
        while extra and (flag.value is None or isinstance(flag, flags.MultiFlag)):
            flag.parse(extra.pop(0))
        if flag.value is None:
            raise flags.Error(f"give a {operand}")
    if extra:
        raise flags.Error(f"unexpected argument {extra[0]!r}")


def _with_files(args: Sequence[str], values: flags.FlagValues, depth: int = 0) -> Iterator[str]:
    """Reads flag files before absl would, so that a line may be `--set a=1 b=2`."""
    rest = iter(args)
    for arg in rest:
        if arg == "--":
            yield from (arg, *rest)
        elif not re.fullmatch(r"--?flagfile(=.*)?", arg, re.DOTALL):
            yield arg
        elif depth == MOST_NESTED:
            raise flags.Error("the flag files include each other; break the circle")
        else:
            directive = [arg] if "=" in arg else [arg, *filter(None, [next(rest, None)])]
            yield from _with_files(_words_in(directive, values), values, depth + 1)


def _words_in(directive: list[str], values: flags.FlagValues) -> list[str]:
    try:
        # absl keeps a byte-order mark, and so does not see a comment behind one.
        lines = [
            re.sub(r"^\ufeff\s*((#|//).*)?", "", x) for x in values.read_flags_from_files(directive)
        ]
        # `--flag=value` is one argument to the end of its line, as absl has it.
        split = (shlex.split(x) if re.match(r"--?\w+\s", x) else [x] for x in lines if x)
        return [word for words in split for word in words]
    except flags.CantOpenFlagFileError as error:
        cause = error.__context__
        told = f"{cause.filename}: {cause.strerror}" if isinstance(cause, OSError) else error
        raise flags.Error(f"cannot read the flag file {told}") from None
    except ValueError as error:  # It is not text, or a quote is left open.
        raise flags.Error(f"cannot read {'='.join(directive)}: {error}") from None


def _one_override_a_flag(args: Iterator[str], values: flags.FlagValues) -> Iterator[str]:
    """absl takes one value a flag, so `--set a=1 b=2` becomes `--set a=1 --set=b=2`."""
    setting = is_value = False
    for arg in args:
        name = arg.lstrip("-") if arg.startswith("-") and not is_value else ""
        yield f"--set={arg}" if setting and "=" in arg and not (name or is_value) else arg
        setting |= name.partition("=")[0] == "set"
        is_value = name in values and not values[name].boolean
