"""Gives raw text its type. Of a tool's schema, only the types that each parameter allows are kept."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any
from urllib.parse import unquote

from raysponse.formats.spelling.json_text import INVALID, dump, load

Types = Mapping[str | None, frozenset[str]]  # By parameter. None stands for all that are not named.
Tools = Mapping[str, Types]

STRING = frozenset({"string"})
ANY = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})

_PYTHON = {"True": "true", "False": "false", "None": "null"}
_SCALAR_START = re.compile(r"\s*(?:[-\d][-+.\deE]*|[tfnTFN][a-z]{,4})?\s*")
_BRANCHES = ("anyOf", "oneOf", "allOf")
_TYPING = {"type", "enum", "const", "$ref", *_BRANCHES}


def parameter_types(schema: Mapping[str, Any]) -> Types:
    types: dict[str | None, frozenset[str]] = {}
    for part in _parts(schema, schema):
        properties = part.get("properties")
        members = dict(properties) if isinstance(properties, Mapping) else {}
        if isinstance(others := part.get("additionalProperties"), Mapping):
            members[None] = others
        for key, member in members.items():
            types[key] = _shared(_allowed(member, schema) | types.get(key, frozenset()))
    return types


def typed(text: str, allowed: frozenset[str]) -> str:
    """The value as JSON. Numbers keep their digits."""
    written = _PYTHON.get(text, text)
    value = load(written)
    if value is INVALID or isinstance(value, str) or not _types_of(value) & allowed:
        return dump(text)
    return written.strip()


def must_be_string(start: str, allowed: frozenset[str]) -> bool:
    """Whether a value that starts so is a string however it goes on."""
    if container := {"{": "object", "[": "array"}.get(start.lstrip()[:1]):
        return container not in allowed
    return allowed == STRING or not _SCALAR_START.fullmatch(start)


@cache
def _shared(types: frozenset[str]) -> frozenset[str]:
    """Equal sets are one object, which a pickle holds once."""
    return types


def _allowed(schema: object, root: Mapping[str, Any]) -> frozenset[str]:
    names: set[str] = set()
    for part in _parts(schema, root):
        if "type" in part:
            names.update(name for name in ANY if name == part["type"] or name in _listed(part["type"]))
            continue
        branches = _listed(part.get("anyOf")) + _listed(part.get("oneOf"))
        if any(one is True or (isinstance(one, Mapping) and not one.keys() & _TYPING) for one in branches):
            return ANY  # As pydantic writes Optional[Any].
        values = [part["const"]] if "const" in part else _listed(part.get("enum"))
        names.update(*map(_types_of, values))
    return frozenset(names) or ANY


def _parts(schema: object, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The schema, and all that it branches or refers to."""
    waiting, seen = [schema], set()
    while waiting:
        part = waiting.pop()
        if isinstance(part, Mapping) and id(part) not in seen:
            seen.add(id(part))
            yield part
            waiting += [branch for key in _BRANCHES for branch in _listed(part.get(key))]
            waiting.append(_resolve(part.get("$ref"), root))


def _resolve(reference: object, root: Mapping[str, Any]) -> object:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
    return target


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _types_of(value: object) -> set[str]:
    match value:
        case None:
            return {"null"}
        case bool():
            return {"boolean"}
        case int() | float():
            return {"number", "integer"} if value % 1 == 0 else {"number"}
        case str():
            return {"string"}
    return {"array"} if isinstance(value, list) else {"object"}
