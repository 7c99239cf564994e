"""YAML as config files need it: no repeated keys, bounded size, one-line errors."""

from typing import Any

import yaml

from pallas_kernels.errors import UserError

MAX_BYTES = 1 << 20
MAX_NESTING = 16
MAX_VALUES = 20_000


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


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
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_nodes) > MAX_NESTING or count > MAX_VALUES:
            raise UserError(
                f"{source} is past the limit of {MAX_NESTING} levels or {MAX_VALUES:,} values"
            )
