"""One value between tags. It leaves as JSON: at once if it must be a string, or else when it has ended."""

from io import StringIO

from raysponse.formats.spelling.json_text import INVALID, dump, escape, load
from raysponse.formats.spelling.value_types import must_be_string, typed

_TELLING_CHARACTERS = 64  # A value that may still be JSON after these is held to its end.


class RawValue:
    def __init__(self, allowed: frozenset[str] | None, padding: str) -> None:
        """With `allowed` None, the model has said that the value is JSON."""
        self._allowed = allowed
        self._padding = padding
        self._begun = False
        self._last = ""  # Padding, unless more follows.
        self._held: StringIO | None = StringIO()

    def add(self, text: str) -> str:
        if not self._begun:
            text, self._begun = text.removeprefix(self._padding), bool(text)
        text = self._last + text
        body = text.removesuffix(self._padding)
        self._last = text[len(body) :]
        if self._held is None:
            return escape(body)
        telling = self._held.tell() < _TELLING_CHARACTERS
        self._held.write(body)
        if telling and self._allowed and must_be_string(start := self._held.getvalue(), self._allowed):
            self._held = None
            return '"' + escape(start)
        return ""

    def close(self) -> str:
        if self._held is None:
            return '"'
        text = self._held.getvalue()
        if self._allowed:
            return typed(text, self._allowed)
        return dump(text) if load(text) is INVALID else text.strip()

    def break_off(self) -> str:
        """A value with no end stays a string with no end: nothing is repaired."""
        return "" if self._held is None else '"' + escape(self._held.getvalue())
