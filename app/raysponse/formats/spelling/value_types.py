"""The types that a tool's schema allows for each value, which is all that the parser keeps of it."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import unquote

Types = Mapping[str | None, frozenset[str]]  # By parameter. None stands for all that are not named.

STRING = frozenset({"string"})
ANY = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})

_BRANCHES = ("anyOf", "oneOf", "allOf")
_TYPING = {"type", "enum", "const", "$ref", *_BRANCHES}


class TypeNode(NamedTuple):
    """One value's types. Its members and items are indexes into the graph, since a schema may contain itself."""

    allowed: frozenset[str]
    members: Mapping[str | None, int]
    items: int | None


class Signature(NamedTuple):
    """What the parser knows of a tool's parameters."""

    parameters: Types
    graph: tuple[TypeNode, ...] = ()


Tools = Mapping[str, Signature]

UNTYPED = TypeNode(ANY, {}, None)


def parameter_types(schema: Mapping[str, Any]) -> Types:
    """The types that each parameter allows."""
    types: dict[str | None, frozenset[str]] = {}
    for key, member in _members(schema, schema):
        types[key] = _shared(_allowed(member, schema) | types.get(key, frozenset()))
    return types


def type_graph(root: Mapping[str, Any]) -> tuple[TypeNode, ...]:
    """The types at every depth, for notations whose nested values are raw too. The first node is the root's."""
    schemas: list[object] = [root]
    indexes = {id(root): 0}

    def index_of(schema: object) -> int:
        if id(schema) not in indexes:
            indexes[id(schema)] = len(schemas)
            schemas.append(schema)
        return indexes[id(schema)]

    nodes = []
    for schema in schemas:  # The list grows as its members are found.
        members = {key: index_of(member) for key, member in _members(schema, root)}
        items = [index_of(part["items"]) for part in _parts(schema, root) if "items" in part]
        nodes.append(TypeNode(_shared(_allowed(schema, root)), members, items[0] if items else None))
    return tuple(nodes)


def _members(schema: object, root: Mapping[str, Any]) -> Iterator[tuple[str | None, object]]:
    for part in _parts(schema, root):
        properties = part.get("properties")
        if isinstance(properties, Mapping):
            yield from properties.items()
        others = part.get("additionalProperties")
        if isinstance(others, Mapping):
            yield None, others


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
        names.update(*map(types_of, values))
    return frozenset(names) or ANY


def _parts(schema: object, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The schema, and all that it branches or refers to."""
    waiting = [schema]
    seen = set()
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


def types_of(value: object) -> set[str]:
    """The JSON Schema types that a value has."""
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
