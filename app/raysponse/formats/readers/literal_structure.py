"""Checks the order of a literal's words and signs, and writes each as JSON."""

import math
import re
from typing import Literal

from raysponse.formats.spelling.json_text import INVALID, dump, load

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_FLOAT = re.compile(r"[-+]?[\d_]*(\.[\d_]*([eE][-+]?\d+)?|[eE][-+]?\d+)")


class LiteralStructure:
    """The open brackets of a literal. Each method returns JSON, or None if what it was given can't stand here."""

    def __init__(self, assign: str) -> None:
        self._assign = assign
        self._open: list[str] = []
        self._expects: Literal["key", "assign", "value", "comma"] = "value"
        self._comma = ""  # Held back, since a last one is allowed here and not in JSON.

    def word(self, word: str) -> str | None:
        if not word:
            return ""
        scalar = dump(word) if self._expects == "key" else _scalar(word)
        return None if scalar is None else self.item(scalar)

    def item(self, start: str) -> str | None:
        if self._expects not in ("key", "value"):
            return None
        self._expects = "assign" if self._expects == "key" else "comma"
        comma = self._comma
        self._comma = ""
        return comma + start

    def sign(self, sign: str) -> str | None:
        if sign in _CLOSERS:
            if self._expects != "value":
                return None
            self._open.append(sign)
            written = self.item("{" if self._in_object else "[")
            self._expects = self._first
            return written
        if sign == "," and self._expects == "comma":
            self._expects = self._first
            self._comma = ", "
            return ""
        if self._expects == "assign" and sign == (self._assign if len(self._open) == 1 else ":"):
            self._expects = "value"
            return ": "
        if sign == _CLOSERS[self._open[-1]] and self._expects in ("comma", self._first):
            written = "}" if self._in_object else "]"
            self._open.pop()
            self._expects = "comma"
            self._comma = ""
            return written
        return None

    @property
    def _in_object(self) -> bool:
        return len(self._open) == 1 or self._open[-1] == "{"

    @property
    def _first(self) -> Literal["key", "value"]:
        return "key" if self._in_object else "value"


def _scalar(word: str) -> str | None:
    word = _CONSTANTS.get(word, word)
    if load(word) is not INVALID:
        return word
    try:
        number = float(word) if _FLOAT.fullmatch(word) else int(word, 0)
        return dump(number) if math.isfinite(number) else None
    except (ValueError, OverflowError):
        return None
