"""Reading a config from a mapping, a YAML file or the name of a bundled one."""

import os
import re
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import yaml

from ocljax.core.errors import InputError, unknown
from ocljax.data.given import described, source_name

ConfigSource: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

_PACKAGE = Path(__file__).parents[1]
_REINTERPRETED = ("bool", "float", "int", "timestamp")
_DEEPEST = 50
_MOST_REPEATED = 1_000_000


class _LimitError(Exception):
    """The YAML is too deep, too repetitive or circular. `args` are the message and its position."""


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars: `1e-3` is a number, while `no`, `010` and `12:30` stay as written."""

    yaml_implicit_resolvers: ClassVar[Any] = {  # type: ignore[misc]
        first: [rule for rule in rules if not rule[0].endswith(_REINTERPRETED)]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._depth = self._repeated = 0
        # Each finished node's size in characters and its depth, with aliases expanded.
        self._extent: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        is_alias, mark = self.check_event(yaml.AliasEvent), self.peek_event().start_mark
        if self._depth > _DEEPEST:
            raise _LimitError(f"it is nested deeper than the limit of {_DEEPEST} levels", mark)
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._extent[node] = self._measured(node)
        elif node not in self._extent:
            raise _LimitError("an alias stands inside what it names, which is circular", mark)
        size, levels = self._extent[node]
        self._repeated += is_alias * size
        if self._repeated > _MOST_REPEATED:
            problem = f"its aliases repeat more than the limit of {_MOST_REPEATED:,} characters"
            raise _LimitError(problem, mark)
        if self._depth + levels > _DEEPEST:
            raise _LimitError(f"it is nested deeper than the limit of {_DEEPEST} levels", mark)
        return node

    def _measured(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return 1 + len(node.value), 0
        items = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        sizes, levels = zip((1, 0), *(self._extent[item] for item in items), strict=True)
        return sum(sizes), 1 + max(levels)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"'{key.value}' is given twice", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf)|\.nan",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except _LimitError as error:
        problem, mark = error.args
        raise InputError(
            f"{origin} is refused on line {mark.line + 1}: {problem}. Write its values out plainly."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin} is not valid YAML{line}: {error.problem}.") from None
    except yaml.YAMLError:
        raise InputError(f"{origin} is not a text file. A config is YAML, in UTF-8.") from None


def bundled_configs() -> dict[str, Path]:
    # The configs are inside the package in a wheel, and beside it in a checkout.
    folder = (
        _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    )
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_config(source: ConfigSource) -> dict[str, Any]:
    """Read a config without validating it. A file's relative paths are resolved from its folder."""
    if isinstance(source, Mapping):
        return dict(source)
    if not isinstance(source, str | os.PathLike):
        mend = " Data goes in {'data': {'source': ...}}." if source_name(source) else ""
        raise InputError(
            f"A config is a dict, a path or a bundled name, not {described(source)}.{mend}"
        )
    path, bundled = Path(source).expanduser(), bundled_configs()
    if not path.is_file():
        if str(source) in bundled:
            return _read_file(bundled[str(source)])
        if path.suffix or len(path.parts) > 1:
            raise InputError(
                f"There is no config file {path}. Give a YAML file's path, or one of: "
                f"{', '.join(bundled)}."
            )
        raise unknown("config", source, bundled)
    return _anchored("", _read_file(path), path.absolute().parent)


def _read_file(path: Path) -> dict[str, Any]:
    try:
        raw = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    if not isinstance(raw, dict):
        raise InputError(
            f"{path} is not a config. A config is a YAML mapping with a data section, such as "
            "data: {path: rides.csv, target: demand}."
        )
    return raw


def _anchored(key: str, value: Any, folder: Path) -> Any:
    """`value`, found under the dotted `key`, with its paths joined to the config's folder."""
    if isinstance(value, dict):
        return {name: _anchored(f"{key}.{name}", item, folder) for name, item in value.items()}
    if isinstance(value, list):
        return [_anchored(key, item, folder) for item in value]
    if not isinstance(value, str) or "://" in value:
        return value
    if key.endswith(("data.path", "data.labels")):
        return str(folder / Path(value).expanduser())
    if key.endswith(("model.weights", "model.tokenizer")) and (folder / value).exists():
        return str(folder / value)
    module, _, factory = value.rpartition(":")
    if module and re.search(r"\.(method|model|optimizer|loss|metric)(\.|$)|\.data\.source$", key):
        is_file = module.endswith(".py")
        file = folder / (module if is_file else module.replace(".", "/") + ".py")
        if file.is_file() and (is_file or folder != Path.cwd()):
            return f"{file}:{factory}"
    return value
