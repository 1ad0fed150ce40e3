"""Schemas that aren't strict: how much of one a grammar enforces."""

from collections.abc import Callable
from functools import partial

from raysponse.core.wire import JsonDict
from raysponse.prompt.grammars.rules import Unenforceable
from raysponse.prompt.grammars.tidy import SCHEMA_LISTS, SCHEMA_MAPS, SCHEMA_VALUES, subschemas, tidy

MAX_CHECKED_KEYS = 50_000  # For all of a request's tools, since that check runs on the event loop.

# Where two keywords can't be enforced together, the earlier one stays. The rest come after these.
_PRIORITY = ("$ref", "const", "enum", "type", "properties", "required", "items", "additionalProperties")
_COMBINATORS = {"$ref", "anyOf", "oneOf", "allOf"}
# The second keyword covers what the first leaves over, so without the first it would forbid valid values.
_REMAINDERS = {"patternProperties": "additionalProperties", "prefixItems": "items"}

Check = Callable[[JsonDict], None]  # Raises Unenforceable.


def loosen(schema: JsonDict, check: Check) -> tuple[JsonDict, frozenset[str]]:
    """The schema without the keywords that `check` refuses, and their names. Raises if that doesn't help."""
    dropped: set[str] = set()
    loose = tidy(schema, dropped)
    for prune in (partial(_drop_refused, check=check, is_root=True), _drop_intersections):
        try:
            check(loose)
            return loose, frozenset(dropped)
        except Unenforceable:
            prune(loose, dropped)
    check(loose)
    return loose, frozenset(dropped)


def _drop_refused(schema: JsonDict, dropped: set[str], check: Check, is_root: bool) -> None:
    """Tries each subschema's own keywords, and drops those that fail."""
    keywords = [keyword for keyword in _PRIORITY if keyword in schema]
    keywords += [keyword for keyword in schema if keyword not in (*_PRIORITY, "$defs")]
    if not _passes(schema, keywords, check, is_root):
        kept: list[str] = []
        for keyword in keywords:
            if _passes(schema, [*kept, keyword], check, is_root):
                kept.append(keyword)
        for keyword in set(keywords) - set(kept):
            _drop(schema, keyword, dropped)
            _drop(schema, _REMAINDERS.get(keyword, keyword), dropped)
    for inner in subschemas(schema):
        _drop_refused(inner, dropped, check, is_root=False)


def _passes(schema: JsonDict, keywords: list[str], check: Check, is_root: bool) -> bool:
    """Whether these keywords can be enforced together, whatever the schemas inside them say."""
    shallow: JsonDict = {}
    for keyword in keywords:
        value = schema[keyword]
        if keyword == "$ref":
            value = "#/$defs/any"
        elif keyword in SCHEMA_MAPS:
            value = dict.fromkeys(value, True)
        elif keyword in SCHEMA_LISTS:
            value = [True] * len(value)
        elif keyword in SCHEMA_VALUES:
            value = value is not False
        shallow[keyword] = value
    if not is_root:
        shallow = {"type": "object", "properties": {"value": shallow}, "additionalProperties": False}
    try:
        check(shallow | {"$defs": {"any": {}}})
    except Unenforceable as refusal:
        return "Unsatisfiable" in str(refusal)  # A contradiction is enforced by allowing nothing.
    return True


def _drop_intersections(schema: JsonDict, dropped: set[str]) -> None:
    """Some schemas fail only once they are merged, as a recursive `$ref` does with keywords beside it."""
    _drop(schema, "allOf", dropped)
    if "$ref" in schema:
        for keyword in schema.keys() - {"$ref", "$defs"}:
            _drop(schema, keyword, dropped)
    elif schema.keys() - {"anyOf", "$defs"}:
        _drop(schema, "anyOf", dropped)
    for inner in subschemas(schema):
        _drop_intersections(inner, dropped)


def _drop(schema: JsonDict, keyword: str, dropped: set[str]) -> None:
    if keyword in schema:
        del schema[keyword]
        dropped.add(keyword)


class KeyOrderCheck:
    """Tells which of one request's tools can be bound when the client has not asked for it.

    A grammar takes an object's keys in the schema's order. A model that passes over an optional key, meaning to write
    it later, has lost it, and the call then does something else with no error. Such tools are better left unbound.
    """

    def __init__(self) -> None:
        self._keys_left = MAX_CHECKED_KEYS

    def is_worth_binding(self, parameters: JsonDict) -> bool:
        """Whether the schema forbids something, and no key can be lost to the order."""
        if not parameters.get("properties") and not parameters.keys() & {"additionalProperties", *_COMBINATORS}:
            return False
        pending = [parameters]
        while pending:
            schema = pending.pop()
            self._keys_left -= 1 + len(schema)
            if self._keys_left > 0:
                self._keys_left -= sum(len(value) for value in schema.values() if isinstance(value, dict | list))
            if self._keys_left <= 0 or _can_lose_key(schema):
                return False
            pending.extend(subschemas(schema))
        return True


def _can_lose_key(schema: JsonDict) -> bool:
    merged = schema.get("allOf")
    if isinstance(merged, list) and len(merged) > 1:
        return True
    names = schema.get("propertyNames")
    if isinstance(names, dict) and names.keys() & {"enum", "$ref"}:
        return True
    properties = schema.get("properties")
    if not properties or not isinstance(properties, dict):
        return False
    if schema.keys() & _COMBINATORS or schema.get("additionalProperties", False) is not False:
        return True
    required = schema.get("required")
    required_names = {name for name in required if isinstance(name, str)} if isinstance(required, list) else set()
    return not required_names.issuperset(list(properties)[:-1])  # Nothing comes after the last, so it may be optional.
