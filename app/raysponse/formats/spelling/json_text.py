"""Strict JSON, for text that may be anything."""

import json

from pydantic_core import from_json

INVALID = object()

dump = json.JSONEncoder(ensure_ascii=False).encode


def load(text: str) -> object:
    """The value, or INVALID."""
    try:
        return from_json(text.encode(), allow_inf_nan=False)
    except ValueError:
        return INVALID


def escape(text: str) -> str:
    """The text as it stands inside a JSON string."""
    return dump(text)[1:-1]


def as_object(arguments: str) -> str:
    """No arguments become {}, and an object written inside a string is taken out of it. All else stays as it is."""
    value = load(arguments.strip() or "null")
    if value is None or (isinstance(value, str) and not value.strip()):
        return "{}"
    return value if isinstance(value, str) and isinstance(load(value), dict) else arguments
