"""Rewrites a JSON schema, as generators such as pydantic and Zod emit it, into the dialect that llguidance takes.

The result has no annotations, and its references all have the form `#/$defs/NAME`.
"""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import Any
from urllib.parse import unquote

from raysponse.core.wire import JsonDict
from raysponse.prompt.grammars.patterns import from_ecmascript, without_assertions
from raysponse.prompt.grammars.rules import Unenforceable

KNOWN_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")

# Keywords whose values hold schemas: by name, in a list, or just one.
SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
SCHEMA_LISTS = ("prefixItems", "anyOf", "oneOf", "allOf")
SCHEMA_VALUES = ("items", "additionalProperties")

UNSUPPORTED = {
    "$dynamicRef",
    "$recursiveRef",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "if",
    "not",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
    "uniqueItems",
}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_KEPT = {
    *("$ref", "type", "enum", "const", "required", "pattern", "format", "multipleOf", "properties"),
    *("patternProperties", *SCHEMA_LISTS, *SCHEMA_VALUES, *_BOUNDS, *_COUNTS, *UNSUPPORTED),
}
# Values with which a keyword forbids nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "propertyNames": (True, {}, {"type": "string"}),
    "uniqueItems": (False,),
    "unevaluatedItems": (True, {}),
    "unevaluatedProperties": (True, {}),
    "dependencies": ({},),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "required": (True, False),  # Draft 3 put it on the property.
    "not": (False,),
}
_LARGEST_BOUND = 2**63 - 1024  # llguidance reads a bound as a double, and then as a 64-bit integer.
_LARGEST_EXACT = 2**53
_ENDLESS = 2**31  # No reply has this many characters, items or keys.

Schema = JsonDict | bool


def tidy(schema: JsonDict, dropped: set[str] | None = None) -> JsonDict:
    """A schema whose values are all valid under the given one. Raises Unenforceable if that is malformed.

    Given a set, it errs the other way where it can't be exact, and adds the keywords that it weakened to the set.
    """
    return _Tidier(schema, dropped).run()


def subschemas(schema: JsonDict) -> Iterator[JsonDict]:
    """The schemas directly inside this one, which may be malformed."""
    for keyword, value in schema.items():
        if keyword in SCHEMA_MAPS and isinstance(value, dict):
            inner = list(value.values())
        elif keyword in SCHEMA_LISTS or keyword in SCHEMA_VALUES:
            inner = value if isinstance(value, list) else [value]
        else:
            continue
        yield from (one for one in inner if isinstance(one, dict))


def follow_pointer(reference: str, root: JsonDict) -> Any:
    """What a reference such as `#/$defs/Row` points to."""
    target: Any = root
    try:
        if reference.partition("/")[0] != "#":
            raise LookupError
        for step in unquote(reference).split("/")[1:]:
            key = int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")
            target = target[key]
    except (LookupError, TypeError, ValueError):
        raise Unenforceable(f"the reference {reference} is not a path in the schema") from None
    return target


class _Tidier:
    def __init__(self, root: JsonDict, dropped: set[str] | None) -> None:
        self._root = root
        self._dropped = dropped
        self._names: dict[tuple[int, str | None], str] = {}
        self._pending: list[tuple[str, Any]] = []
        self._identified: dict[str, JsonDict] = {}  # By `$id`, or by `#` and the anchor.
        self._bases: dict[int, JsonDict] = {}  # For each schema, the one that its `#` stands for.
        self._index(root, root)

    def run(self) -> JsonDict:
        result = self._tidy(self._root)
        if isinstance(result, bool):
            raise Unenforceable("it admits no value")
        definitions = {}
        while self._pending:
            name, target = self._pending.pop()
            definitions[name] = self._tidy(target)
        return result | {"$defs": definitions} if definitions else result

    def _index(self, schema: JsonDict, base: JsonDict) -> None:
        identifier = schema.get("$id")
        if isinstance(identifier, str):
            self._identified[identifier.removesuffix("#")] = schema
            if not identifier.startswith("#"):
                base = schema
        if "$anchor" in schema:
            self._identified[f"#{schema['$anchor']}"] = schema
        self._bases[id(schema)] = base
        for inner in subschemas(schema):
            self._index(inner, base)

    def _target(self, schema: JsonDict) -> Any:
        """What the schema's `$ref` refers to, or None if that is in another document."""
        reference = schema["$ref"]
        if not isinstance(reference, str):
            raise Unenforceable("$ref must be a string")
        if reference in self._identified:
            return self._identified[reference]
        document, _, pointer = reference.partition("#")
        if document:
            matches = (one for name, one in self._identified.items() if f"/{name}".endswith(f"/{document}"))
            base = next(matches, None)
            return None if base is None else follow_pointer(f"#{pointer}", base)
        try:
            return follow_pointer(reference, self._bases.get(id(schema), self._root))
        except Unenforceable:  # Generators often give a part an `$id`, and still point from the root.
            return follow_pointer(reference, self._root)

    def _resolved(self, schema: Any) -> JsonDict:
        """The schema at the end of a chain of references. It may allow more than the chain's start does."""
        seen = set()
        while isinstance(schema, dict) and "$ref" in schema and id(schema) not in seen:
            seen.add(id(schema))
            schema = self._target(schema)
        return schema if isinstance(schema, dict) else {}

    def _define(self, target: Any, tag: str | None = None) -> str:
        """A reference to the target's tidy form, in which the property `tag` is required."""
        key = (id(target), tag)
        if key not in self._names:
            self._names[key] = f"d{len(self._names)}"
            if tag is not None:
                target = target | {"required": [*_required(target), tag]}
            self._pending.append((self._names[key], target))
        return f"#/$defs/{self._names[key]}"

    def _weaken(self, keyword: str) -> bool:
        """Notes that the keyword is not enforced in full, if that is allowed."""
        if self._dropped is None:
            return False
        self._dropped.add(keyword)
        return True

    def _tidy(self, schema: Any) -> Schema:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise Unenforceable("a schema must be an object or a boolean")
        if schema.get("not") in (True, {}):
            return False
        result: JsonDict = {}
        for keyword, value in self._modernized(schema).items():
            if keyword not in _KEPT or value in _NEUTRAL.get(keyword, ()):
                continue
            _check_form(keyword, value)
            if keyword == "$ref":
                result |= self._reference(schema)
            elif keyword == "oneOf" and "anyOf" not in schema:
                result |= self._one_of(value, schema.get("discriminator"))
            else:
                result |= self._keyword(keyword, value)
        if result.keys() == {"allOf"} and len(result["allOf"]) == 1:
            only: Schema = result["allOf"][0]
            return {} if only is True else only
        return result

    def _modernized(self, schema: JsonDict) -> JsonDict:
        """The same schema, with what can be said in supported keywords of draft 2020-12 said in those."""
        schema = dict(schema)
        if isinstance(schema.get("items"), list):
            schema["prefixItems"] = schema["items"]
            schema["items"] = schema.get("additionalItems", True)
        for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(schema.get(exclusive), bool):
                is_exclusive = schema.pop(exclusive)
                if is_exclusive and inclusive in schema:
                    schema[exclusive] = schema.pop(inclusive)
        if not schema.keys() & {"then", "else"}:
            schema.pop("if", None)
        if "propertyNames" in schema and not schema.keys() & {"properties", "patternProperties"}:
            names = self._resolved(schema["propertyNames"])
            keywords = (names.keys() & _KEPT) - {"type"}
            values = schema.get("additionalProperties", True)
            closed = {"propertyNames": True, "additionalProperties": False}
            if keywords == {"enum"} and _is_list_of(names["enum"], str):
                schema |= {"properties": dict.fromkeys(names["enum"], values)} | closed
            elif keywords == {"pattern"} and isinstance(names["pattern"], str):
                schema |= {"patternProperties": {names["pattern"]: values}} | closed
        return schema

    def _reference(self, schema: JsonDict) -> JsonDict:
        target = self._target(schema)
        if target is not None:
            return {"$ref": self._define(target)}
        if self._weaken("$ref"):
            return {}
        raise Unenforceable(f"the reference {schema['$ref']} is to another document")

    def _keyword(self, keyword: str, value: Any) -> JsonDict:
        if keyword == "properties":
            return {keyword: {name: self._tidy(inner) for name, inner in value.items()}}
        if keyword == "patternProperties":
            return {keyword: {from_ecmascript(pattern): self._tidy(inner) for pattern, inner in value.items()}}
        if keyword in SCHEMA_LISTS:
            return {keyword: [self._tidy(inner) for inner in value]}
        if keyword in SCHEMA_VALUES:
            return {keyword: self._tidy(value)}
        if keyword in _BOUNDS:
            if abs(value) > 2**63 and self._weaken(keyword):
                return {}
            return {keyword: _representable(value, is_lower="inimum" in keyword)}
        if keyword in _COUNTS:
            return {} if keyword.startswith("max") and value >= _ENDLESS else {keyword: int(value)}
        if keyword == "format" and value not in KNOWN_FORMATS:
            return {}  # JSON Schema makes an unknown one a mere note.
        if keyword == "pattern":
            pattern = from_ecmascript(value)
            plain = without_assertions(pattern)
            return {keyword: plain if plain != pattern and self._weaken(keyword) else pattern}
        if keyword in ("const", "enum") and any(map(_is_inexact, value if keyword == "enum" else [value])):
            if self._weaken(keyword):
                return {}
            raise Unenforceable(f"{keyword} holds an integer that a double can't represent")
        if keyword in UNSUPPORTED:
            if self._weaken(keyword):
                return {}
            raise Unenforceable(f"{keyword} is not supported")
        return {keyword: value}

    def _one_of(self, options: list[Any], discriminator: Any) -> JsonDict:
        """Options that can't overlap are an `anyOf`. llguidance sees that only where no `$ref` is in the way."""
        targets = [self._resolved(option) for option in options]
        tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        if all(self._are_disjoint(first, second) for first, second in combinations(targets, 2)):
            return self._keyword("anyOf", options)
        if isinstance(tag, str):
            # A discriminator's property must be present, even where it has a default: pydantic reads it first.
            is_plain = all(
                option is target or (isinstance(option, dict) and option.keys() & _KEPT == {"$ref"})
                for option, target in zip(options, targets, strict=True)
            )
            if is_plain and all(self._differ_in(tag, first, second) for first, second in combinations(targets, 2)):
                return {"anyOf": [{"$ref": self._define(target, tag)} for target in targets]}
        return self._keyword("anyOf" if self._weaken("oneOf") else "oneOf", options)

    def _are_disjoint(self, first: JsonDict, second: JsonDict) -> bool:
        shared_types = _types(first) & _types(second)
        if not shared_types or _have_different_values(first, second):
            return True
        required = {*_required(first), *_required(second)}
        return shared_types == {"object"} and any(
            _rules_out(first, name) or _rules_out(second, name) or self._differ_in(name, first, second)
            for name in required
        )

    def _differ_in(self, name: str, first: JsonDict, second: JsonDict) -> bool:
        """Whether both name this property, and no value of it is valid under both."""
        values = []
        for schema in (first, second):
            properties = schema.get("properties")
            if not isinstance(properties, dict) or name not in properties:
                return False
            values.append(self._resolved(properties[name]))
        return not _types(values[0]) & _types(values[1]) or _have_different_values(values[0], values[1])


def _rules_out(schema: JsonDict, name: str) -> bool:
    """Whether no object with this property is valid."""
    properties = schema.get("properties", {})
    is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    return is_closed and isinstance(properties, dict) and name not in properties


def _check_form(keyword: str, value: Any) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf
    if keyword == "type":
        names = value if isinstance(value, list) else [value]
        for name in names:
            if name not in TYPES:
                raise Unenforceable(f"{str(name)[:40]} is not a type")
    elif keyword in SCHEMA_MAPS and not isinstance(value, dict):
        raise Unenforceable(f"{keyword} must be an object")
    elif keyword in (*SCHEMA_LISTS, "enum") and not isinstance(value, list):
        raise Unenforceable(f"{keyword} must be an array")
    elif keyword == "required" and not _is_list_of(value, str):
        raise Unenforceable("required must be an array of strings")
    elif keyword in ("pattern", "format") and not isinstance(value, str):
        raise Unenforceable(f"{keyword} must be a string")
    elif keyword in (*_BOUNDS, "multipleOf") and not is_number:
        raise Unenforceable(f"{keyword} must be a number")
    elif keyword in _COUNTS and not (is_number and value >= 0 and value == int(value)):
        raise Unenforceable(f"{keyword} must be a whole number that isn't negative")


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _required(schema: JsonDict) -> list[str]:
    names = schema.get("required")
    return names if names and _is_list_of(names, str) else []


def _types(schema: JsonDict) -> set[str]:
    stated = schema.get("type", list(TYPES))
    names = stated if isinstance(stated, list) else [stated]
    return {"number" if name == "integer" else str(name) for name in names}


def _have_different_values(first: JsonDict, second: JsonDict) -> bool:
    ours = [first["const"]] if "const" in first else first.get("enum")
    theirs = [second["const"]] if "const" in second else second.get("enum")
    return isinstance(ours, list) and isinstance(theirs, list) and not any(value in theirs for value in ours)


def _is_inexact(value: object) -> bool:
    return isinstance(value, int) and abs(value) > _LARGEST_EXACT and (abs(value) >= 2**63 or float(value) != value)


def _representable(bound: float, *, is_lower: bool) -> float:
    """The nearest bound that llguidance reads exactly, and that admits nothing more."""
    if abs(bound) <= _LARGEST_EXACT:
        return bound
    if not is_lower:
        return -_representable(-bound, is_lower=True)
    if bound < -_LARGEST_BOUND:
        return -_LARGEST_BOUND
    if bound > _LARGEST_BOUND:
        raise Unenforceable("it admits only numbers beyond 64 bits")
    rounded = float(bound)
    if rounded < bound:
        rounded = math.nextafter(rounded, math.inf)
    return int(rounded)
