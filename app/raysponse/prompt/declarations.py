"""Tool declarations that a template can list. Some restate a schema in their own notation, and lose parts or raise."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from raysponse.core.request.tools import Function
from raysponse.core.wire import JsonDict
from raysponse.prompt.capabilities import as_json
from raysponse.prompt.exchanges import join

SCALAR_TYPES = ("string", "number", "integer", "boolean")
WORD = re.compile(r"\w+")
JSON_WHITESPACE = re.compile(r"\\[nrt]")


def declare(function: Function) -> JsonDict:
    """A function in the form that templates take."""
    parameters = function.parameters or {"type": "object", "properties": {}}
    return _declaration(function.name, function.description or "", parameters)


def fit_to_template(tool: JsonDict, render_tool: Callable[[JsonDict], str]) -> JsonDict:
    """The declaration, with its schema added to its description if the template would lose any of it.

    `render_tool` gives the prompt for one tool, or an empty string if the template raises.
    """
    function = tool["function"]
    schema = function["parameters"]
    prompt = render_tool(tool)
    shown_words = set(WORD.findall(prompt))
    shown_words.update(WORD.findall(JSON_WHITESPACE.sub(" ", prompt)))
    needed_words = WORD.findall(" ".join(_essential_texts(schema)))
    if prompt and shown_words.issuperset(needed_words):
        return tool
    description = join([function["description"], f"Parameters, as JSON Schema: {as_json(schema)}"], " ")
    return _declaration(function["name"], description, schema if prompt else _scalars_only(schema))


def _declaration(name: str, description: str, parameters: JsonDict) -> JsonDict:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _essential_texts(schema: Any) -> Iterator[str]:
    """What a caller must be told: names, descriptions and allowed values."""
    if isinstance(schema, list):
        for inner in schema:
            yield from _essential_texts(inner)
    elif isinstance(schema, dict):
        for key, inner in schema.items():
            if key in ("description", "const") and isinstance(inner, str):
                yield inner
            elif key in ("properties", "enum") and isinstance(inner, dict | list):
                yield from (word for word in inner if isinstance(word, str))
            yield from _essential_texts(inner)


def _scalars_only(schema: JsonDict) -> JsonDict:
    """A schema that any template can list. The other parameters are left out, rather than given a wrong type."""
    properties = schema.get("properties")
    if not isinstance(properties, dict):
        properties = {}
    required = schema.get("required")
    if not isinstance(required, list):
        required = []
    scalars = {
        name: {"type": inner["type"], "description": ""}
        for name, inner in properties.items()
        if isinstance(inner, dict) and inner.get("type") in SCALAR_TYPES
    }
    return {"type": "object", "properties": scalars, "required": [name for name in scalars if name in required]}
