"""A job file's YAML as plain values, with its parameters substituted and the line of each value."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from dask_distinf.errors import JobError, format_names
from dask_distinf.storage.redaction import SECRET_NAME

MAX_BYTES = 2**20
MAX_DEPTH = 20
MAX_VALUES = 200_000
MAX_CHARACTERS = 2**24  # Once aliases and parameters are filled in.
_MAX_KEY_LENGTH = 1000
_MAX_NUMBER_LENGTH = 100

type KeyPath = tuple[str | int, ...]  # The keys and list indices that lead to a value.

_PARAMETER = re.compile(r"\$\$(?=\{)|\$\{(\w+)(?::-((?:(?!\$\{)[^}])*+))?\}")


@dataclass
class SourceMap:
    """The line number of each value in the job file `origin`, for error messages."""

    origin: str = "the job"
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def make_error(self, path: KeyPath, message: str) -> JobError:
        """Return an error with `message`, and with the line of `path` or of its nearest ancestor."""
        known_path = next((path[:end] for end in range(len(path), 0, -1) if path[:end] in self.lines), ())
        line = f", line {self.lines[known_path]}" if known_path else ""
        key = f" ({'.'.join(map(str, path))})" if path else ""
        return JobError(f"{self.origin}{line}{key}: {message}")


class _Converter:
    """Converts nodes to values. Only options get YAML's types, so `site: 001` and a column `no` stay text."""

    def __init__(self, yaml: YAML, source_map: SourceMap, parameters: Mapping[str, object]) -> None:
        self.yaml = yaml
        self.source_map = source_map
        self.parameters = parameters
        self.used_parameters: set[str] = set()
        self.value_count = 0
        self.character_count = 0

    def convert(self, node: Node, path: KeyPath) -> Any:
        self.value_count += 1
        if len(path) > MAX_DEPTH or self.value_count > MAX_VALUES:
            raise self.source_map.make_error(
                path[:3], f"A job may have {MAX_VALUES:,} values, nested {MAX_DEPTH} deep."
            )
        self.source_map.lines.setdefault(path, node.start_mark.line + 1)
        if isinstance(node, MappingNode):
            return self._convert_mapping(node, path)
        if isinstance(node, SequenceNode):
            return [self.convert(item, (*path, i)) for i, item in enumerate(node.value)]
        self._count_text(node.value, path)
        kind = str(node.tag).rpartition(":")[2]
        if kind == "null" or (kind in ("int", "float", "bool") and self._is_typed(path)):
            return None if kind == "null" else self._construct_scalar(node, path)
        return _PARAMETER.sub(lambda match: self._count_text(self._resolve_parameter(match, path), path), node.value)

    def _count_text(self, text: str, path: KeyPath) -> str:
        self.character_count += len(text)
        if self.character_count > MAX_CHARACTERS:
            raise self.source_map.make_error(
                path[:3], f"A job may have {MAX_CHARACTERS:,} characters once it is filled in."
            )
        return text

    def _construct_scalar(self, node: Node, path: KeyPath) -> Any:
        if len(node.value) <= _MAX_NUMBER_LENGTH:
            with suppress(ValueError, LookupError):  # As for `!!int ten` or `!!bool maybe`.
                return self.yaml.constructor.construct_object(node)
        raise self.source_map.make_error(path, "This is not a valid number or boolean.")

    @staticmethod
    def _is_typed(path: KeyPath) -> bool:
        is_storage_option = path[:1] == ("storage_options",) and not SECRET_NAME.search(str(path[-1]))
        return is_storage_option or path[2:3] == ("options",)

    def _convert_mapping(self, node: MappingNode, path: KeyPath) -> dict[str, Any]:
        explicit: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key.value, str):
                raise self.source_map.make_error(
                    path, "A key must be a name. Put ${...} in quotes inside [...] or {...}."
                )
            if len(key.value) > _MAX_KEY_LENGTH:
                raise self.source_map.make_error(path, f"A key may have {_MAX_KEY_LENGTH:,} characters.")
            self.source_map.lines[*path, self._count_text(key.value, path)] = key.start_mark.line + 1
            if key.value == "<<" and isinstance(value, MappingNode):
                merged |= self.convert(value, path)
            elif key.value in explicit:
                raise self.source_map.make_error((*path, key.value), "This key is given twice.")
            else:
                explicit[key.value] = self.convert(value, (*path, key.value))
        return merged | explicit

    def _resolve_parameter(self, match: re.Match[str], path: KeyPath) -> str:
        name, default = match.groups()
        if name is None:
            return "$"
        self.used_parameters.add(name)
        value = self.parameters.get(name, os.environ.get(name, default))
        if value is None:
            raise self.source_map.make_error(
                path, f"${{{name}}} has no value. Pass --set {name}=..., or export {name}."
            )
        return str(value)


def read_document(data: bytes, origin: str, parameters: Mapping[str, object]) -> tuple[Any, SourceMap]:
    """Parse a job file. `${NAME}` and `${NAME:-default}` come from `parameters`, and else from the environment."""
    source_map = SourceMap(origin)
    yaml = YAML(typ="safe", pure=True)
    converter = _Converter(yaml, source_map, parameters)
    try:
        root = yaml.compose(data)
        document = None if root is None else converter.convert(root, ())
    except RecursionError:
        raise source_map.make_error((), f"A job may be nested {MAX_DEPTH} deep.") from None
    except (YAMLError, ValueError, AssertionError) as error:  # The parser asserts that it knows a %YAML version.
        raise error if isinstance(error, JobError) else _make_syntax_error(error, origin, data) from None
    if unused := parameters.keys() - converter.used_parameters:
        available = (
            f"It has {format_names(sorted(converter.used_parameters))}."
            if converter.used_parameters
            else "It has none."
        )
        raise source_map.make_error((), f"The job has no parameter {format_names(sorted(unused))}. {available}")
    return document, source_map


def _make_syntax_error(error: Exception, origin: str, data: bytes) -> JobError:
    """Return the parser's message without its excerpt of the file, which may hold a credential."""
    mark = getattr(error, "problem_mark", None)
    problem = getattr(error, "problem", None)
    if mark is None:
        return JobError(f"{origin} is not YAML text ({getattr(error, 'reason', 'bad value')}). Save it as UTF-8.")
    advice = "YAML allows no tabs here; use spaces." if "\\t" in str(problem) else ""
    if (offset := data.find("\N{NO-BREAK SPACE}".encode())) >= 0:
        advice = f"Line {len(data[: offset + 1].splitlines())} has a no-break space; type a plain one."
    if "'`'" in str(problem):
        advice = "Remove the Markdown fence, or put the value in quotes."
    if "'>'" in str(problem):
        advice = 'Put the operator in quotes: ">=".'
    if "'{'" in str(problem):
        advice = 'Inside [...] or {...}, put a parameter in quotes: "${NAME}".'
    return JobError(f"{origin}, line {mark.line + 1}, column {mark.column + 1}: {problem}. {advice}".strip())
