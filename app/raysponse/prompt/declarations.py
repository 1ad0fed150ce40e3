"""Tools as a template can list them. Some restate a schema in their own notation, and lose parts of it or raise."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from raysponse.core.request.tools import Function
from raysponse.core.wire import JsonDict
from raysponse.prompt.exchanges import join

SCALAR_TYPES = ("string", "number", "integer", "boolean")
WORD = re.compile(r"\w+")
ESCAPE = re.compile(r"\\[nrt]")


def declare(function: Function) -> JsonDict:
    parameters = function.parameters or {"type": "object", "properties": {}}
    return _declaration(function.name, function.description or "", parameters)


def fit(tool: JsonDict, listing: Callable[[JsonDict], str]) -> JsonDict:
    """`listing` gives the prompt for one tool, or nothing if the template raises."""
    name, description, schema = tool["function"].values()
    prompt = listing(tool)
    shown = {*WORD.findall(prompt), *WORD.findall(ESCAPE.sub(" ", prompt))}
    if prompt and shown.issuperset(WORD.findall(" ".join(_texts(schema)))):
        return tool
    description = join([description, f"Parameters, as JSON Schema: {json.dumps(schema, ensure_ascii=False)}"], " ")
    return _declaration(name, description, schema if prompt else _flattened(schema))


def _declaration(name: str, description: str, parameters: JsonDict) -> JsonDict:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _texts(schema: Any) -> Iterator[str]:
    """What a caller must be told: names, descriptions and allowed values."""
    if isinstance(schema, list):
        yield from (word for inner in schema for word in _texts(inner))
    elif isinstance(schema, dict):
        for key, inner in schema.items():
            if key in ("description", "const") and isinstance(inner, str):
                yield inner
            elif key in ("properties", "enum") and isinstance(inner, dict | list):
                yield from (word for word in inner if isinstance(word, str))
            yield from _texts(inner)


def _flattened(schema: JsonDict) -> JsonDict:
    properties = schema.get("properties")
    flat = {}
    for name, inner in properties.items() if isinstance(properties, dict) else ():
        kind = inner.get("type") if isinstance(inner, dict) else None
        if kind in SCALAR_TYPES:  # The others are in the description alone, rather than under a wrong type.
            flat[name] = {"type": kind, "description": ""}
    required = schema.get("required")
    names = [name for name in flat if isinstance(required, list) and name in required]
    return {"type": "object", "properties": flat, "required": names}
