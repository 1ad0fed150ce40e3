"""Helpers that take a tidy, valid schema apart, for the notations of arguments that llguidance doesn't know."""

import json
from collections.abc import Iterator

from raysponse.core.wire import JsonDict
from raysponse.prompt.grammars.rules import ANY_TEXT, Unenforceable, literal, regex
from raysponse.prompt.grammars.tidy import follow_pointer

_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "additionalItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"},
    "boolean": set[str](),
    "null": set[str](),
}
_KEYWORDS["integer"] = _KEYWORDS["number"]
_BINDING = {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}.union(*_KEYWORDS.values())
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}

Schema = JsonDict | bool


def branches(schema: Schema, root: JsonDict) -> Iterator[JsonDict]:
    """Alternatives that each have one type, and either a `const` or that type's keywords."""
    if schema is False:
        return
    own = {} if schema is True else {key: value for key, value in schema.items() if key in _BINDING}
    if "$ref" in own:
        only(own, "$ref")
        yield from branches(follow_pointer(own["$ref"], root), root)
    elif "anyOf" in own or "oneOf" in own:  # llguidance takes oneOf only where its options are disjoint.
        keyword = "anyOf" if "anyOf" in own else "oneOf"
        only(own, keyword)
        for option in own[keyword]:
            yield from branches(option, root)
    elif "allOf" in own:
        only(own, *(["allOf"] if len(own["allOf"]) == 1 else []))
        yield from branches(own["allOf"][0], root)
    else:
        yield from _typed(own)


def members(branch: JsonDict) -> list[tuple[str, Schema, bool]]:
    """An object's named members, and whether each is required."""
    only(branch, "type", "properties", "required", "additionalProperties")
    required = branch.get("required", [])
    named = branch.get("properties", {})
    named = named | {key: branch.get("additionalProperties", True) for key in required if key not in named}
    return [(key, schema, key in required) for key, schema in named.items() if schema is not False]


def raw_string(branch: JsonDict) -> str:
    """A terminal for a string that stands without quotes or escapes."""
    if "const" in branch:
        return literal(branch["const"])
    only(branch, "type", "minLength", "maxLength", "pattern")
    parts = []
    if branch.keys() & {"minLength", "maxLength"}:
        parts.append(f"/(?s:.{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}})/")
    pattern = branch.get("pattern")
    if pattern:
        before = "" if "^" in pattern.replace("[^", "") else ANY_TEXT
        after = "" if "$" in pattern else ANY_TEXT
        parts.append(f"({before} {regex(pattern)} {after})")
    return f"({' & '.join(parts)})" if parts else ANY_TEXT


def standalone(part: JsonDict, root: JsonDict) -> JsonDict:
    """A part of `root` that keeps its references."""
    if '"$ref": "#' not in json.dumps(part):
        return part
    moved = json.dumps({"allOf": [part], "$defs": {"root": root}}).replace('"$ref": "#', '"$ref": "#/$defs/root')
    return dict(json.loads(moved))


def only(schema: JsonDict, *keywords: str) -> None:
    """Refuses a schema that has any other keyword."""
    others = sorted(schema.keys() - set(keywords))
    if others:
        raise Unenforceable(f"this model doesn't write arguments as JSON, and its notation can't keep {others[0]} here")


def _typed(own: JsonDict) -> Iterator[JsonDict]:
    stated = own.get("type", list(_KEYWORDS))
    kinds = [stated] if isinstance(stated, str) else stated
    if not own.keys() & {"const", "enum"}:
        for kind in kinds:
            yield {"type": kind} | {key: own[key] for key in own if key in _KEYWORDS[kind]}
        return
    only(own, "type", "const" if "const" in own else "enum")
    for value in [own["const"]] if "const" in own else own["enum"]:
        kind = _TYPES.get(type(value), "null")
        if kind in kinds or (kind == "integer" and "number" in kinds):
            yield {"type": kind, "const": value}
