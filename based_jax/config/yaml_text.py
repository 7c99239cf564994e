"""YAML as config files need it: plain numbers, no repeated keys, bounded size, one-line errors."""

import re
from typing import Any

import yaml

from pallas_kernels.errors import UserError

MAX_BYTES = 1 << 20
MAX_NESTING = 16
MAX_VALUES = 20_000

# PyYAML's own rules read 1e-3 as text, 010 as 8, 1:30 as 90, `no` as false and 2024-01-01 as a day.
_DIGITS, _EXPONENT = r"[0-9]+(?:_[0-9]+)*", r"[eE][-+]?[0-9]+"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "merge": r"<<",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": rf"[-+]?(?:0|(?!0){_DIGITS})",
    "float": rf"[-+]?(?:(?:{_DIGITS}\.[0-9]*|\.[0-9]+)(?:{_EXPONENT})?|{_DIGITS}{_EXPONENT}|\.inf)"
    r"|\.nan",
}


class _Dumper(yaml.SafeDumper):
    """Quotes the text that either set of rules would read as something else."""


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict = {}

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _tag, _pattern in _SCALARS.items():
    for _class in _Loader, _Dumper:
        _class.add_implicit_resolver(
            f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None
        )


def to_yaml(fields: dict[str, Any]) -> str:
    return yaml.dump(fields, Dumper=_Dumper, sort_keys=False, default_flow_style=None)


def parse_yaml(text: str | bytes, source: object) -> Any:
    """Parses `text`; bytes may be UTF-8, or UTF-16 with a byte-order mark."""
    if len(text) > MAX_BYTES:
        raise UserError(f"{source} is over {MAX_BYTES:,} bytes; is it really a config?")
    try:
        _check_size(text, source)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{source}{line}: {error.problem}; mend the YAML") from None
    except yaml.YAMLError as error:
        raise UserError(f"{source} is not YAML text: {str(error).splitlines()[0]}") from None
    except UserError:
        raise
    except (ValueError, LookupError, AttributeError):  # From a tag such as !!int, or 5,000 digits.
        raise UserError(f"{source} holds a value that is not of its type; mend the YAML") from None


def _check_size(text: str | bytes, source: object) -> None:
    """Counts values with aliases expanded, before anything is built."""
    sizes: dict[str | None, int] = {}
    open_nodes: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            sizes[anchor] = count - before
        elif isinstance(event, yaml.AliasEvent) and event.anchor in dict(open_nodes):
            raise UserError(f"{source}: *{event.anchor} lies inside itself; mend the YAML")
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_nodes) > MAX_NESTING or count > MAX_VALUES:
            raise UserError(
                f"{source} is past the limit of {MAX_NESTING} levels or {MAX_VALUES:,} values"
            )
