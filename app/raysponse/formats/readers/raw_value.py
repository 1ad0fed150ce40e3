"""Gives a value that is written without quotes its type, and turns it into JSON."""

import ast
import re
import warnings
from io import StringIO

from raysponse.formats.spelling.json_text import INVALID, dump, escape, load
from raysponse.formats.spelling.value_types import ANY, STRING, types_of

_TELLING_CHARACTERS = 64  # A value that may still be no string after these is held to its end.
_CONTAINERS = {"{": "object", "[": "array", "(": "array"}
_SCALAR_START = re.compile(r"\s*(?:[-+.\d][-+.\w]*|[tfnTFN][a-z]{,4})?\s*")
# Python also reads "1, 2" and "1 # one" as literals, which no model means.
_PYTHON_LITERAL = re.compile(r"[-+]?\.?\d[-+.\w]*|True|False|None|\[.*\]|\{.*\}|\(.*,.*\)|\(\)", re.DOTALL)


class RawValue:
    """One raw value. It leaves as it arrives if it must be a string, and otherwise when it has ended."""

    def __init__(self, allowed: frozenset[str] | None, padding: str) -> None:
        """With `allowed` None, the model has said that the value is JSON."""
        self._allowed = allowed
        self._padding = padding
        self._has_text = False
        self._last = ""  # Padding, unless more follows.
        self._held: StringIO | None = StringIO()

    def add(self, text: str) -> str:
        """Takes more of the value, and returns the JSON that can leave now."""
        if text and not self._has_text:
            text = text.removeprefix(self._padding)
            self._has_text = True
        text = self._last + text
        body = text.removesuffix(self._padding)
        self._last = text[len(body) :]
        if self._held is None:
            return escape(body)
        is_early = self._held.tell() < _TELLING_CHARACTERS
        self._held.write(body)
        if not (is_early and self._allowed):
            return ""
        start = self._held.getvalue()
        if not _must_be_string(start, self._allowed):
            return ""
        self._held = None
        return '"' + escape(start)

    def close(self) -> str:
        """The rest of the JSON."""
        if self._held is None:
            return '"'
        text = self._held.getvalue()
        if self._allowed is None and load(text) is not INVALID:
            return text.strip()
        return _typed(text, self._allowed or ANY)

    def break_off(self) -> str:
        """The rest of a value that has no end. It stays a string with no end, since nothing is repaired."""
        return "" if self._held is None else '"' + escape(self._held.getvalue())


def _typed(text: str, allowed: frozenset[str]) -> str:
    """The value as JSON: a literal of an allowed type, or else a string. JSON's numbers keep their digits."""
    written = text.strip(" \t\r\n")
    value = load(written)
    if value is INVALID:
        written = _python_as_json(written)
        value = load(written)
    is_scalar_in_brackets = text.lstrip().startswith("(") and not isinstance(value, list)
    if value is INVALID or isinstance(value, str) or is_scalar_in_brackets or not types_of(value) & allowed:
        return dump(text)
    return written


def _python_as_json(text: str) -> str:
    """Empty unless the text is a Python literal that JSON can hold. Nothing is evaluated."""
    if not _PYTHON_LITERAL.fullmatch(text):
        return ""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes, and quotes them.
            return dump(ast.literal_eval(text))
    except (SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError):
        return ""


def _must_be_string(start: str, allowed: frozenset[str]) -> bool:
    """Whether a value that starts so is a string however it goes on."""
    container = _CONTAINERS.get(start.lstrip()[:1])
    if container:
        return container not in allowed
    return allowed == STRING or not _SCALAR_START.fullmatch(start)
