"""Reads a call written as one JSON object: {"name": "tide", "arguments": {"port": "Brest"}}."""

import re
from io import StringIO
from typing import Literal

from raysponse.core.deltas import Append, Close, Delta, Open
from raysponse.formats.readers.json_value import JsonValue
from raysponse.formats.readers.lexer import Lexeme
from raysponse.formats.readers.reader import LONGEST_WORD, NAME, SPACE, Reader, is_callable, skip
from raysponse.formats.spelling.json_text import INVALID, as_object, load
from raysponse.formats.spelling.notations import JsonObject
from raysponse.formats.spelling.value_types import Tools

_WORD = {"key": re.compile(r'[^"{}:]*'), "name": NAME}
_ENVELOPE_KEYS = ("id", "tool_call_id", "type")  # These describe the call, unless the tool has such a parameter.

_Place = Literal["start", "member", "key", "colon", "value", "name", "arguments", "other", "comma", "tail"]


class JsonObjectReader(Reader):
    """Walks the members of the outer object. The arguments pass through as they are written."""

    def __init__(self, notation: JsonObject, tools: Tools, *, declared_only: bool) -> None:
        """With `declared_only` no marker came first, so a call needs a declared name and an arguments key."""
        self._notation = notation
        self._tools = tools
        self._declared_only = declared_only
        self._name = ""
        self._place: _Place = "start"
        self._call: Literal["unnamed", "open", "closed"] = "unnamed"
        self._word = ""  # The latest key, or the name.
        self._value = JsonValue()
        self._arguments: Literal["unseen", "held", "streamed"] = "unseen"
        self._held = StringIO()  # Arguments that come before the name, or that may need decoding.
        self._other_members: list[tuple[str, StringIO]] = []  # They may be arguments written beside the name.

    def read(self, lexeme: Lexeme, out: list[Delta]) -> str | None:
        text = lexeme.text
        if lexeme.kind == "marker" and not self._value.quoted:
            self.end(out, cut=False)
            return text
        if lexeme.kind == "stub" and self._call == "closed" and self._place != "other":
            return text

        at = 0
        while at < len(text):
            if self._place in ("arguments", "other"):
                at = self._read_value(text, at, out)
                continue
            read = self._read_word if self._place in _WORD else self._read_sign
            at, fits = read(text, at, out)
            if fits:
                continue
            if self._call != "open":
                return text[at:]
            # The name stands, so the client gets the rest as malformed arguments and can answer with an error.
            self._place = "arguments"
            self._arguments = "held"
            self._value = JsonValue(stops="}")
        return None

    def end(self, out: list[Delta], *, cut: bool) -> None:
        if self._call == "open":
            closed = load(self._held.getvalue()) is not INVALID
            self._close(out, closed=closed, as_written=cut and not closed)

    def _read_sign(self, text: str, at: int, out: list[Delta]) -> tuple[int, bool]:
        """Returns where to go on, and whether the next character fits the syntax. One that doesn't stays unread."""
        at = skip(SPACE, text, at)
        match self._place, text[at : at + 1]:
            case _, "":
                return at, True
            case "start", "{":
                self._place = "member"
            case "member", '"':
                self._place = "key" if self._notation.name_key or self._name else "name"
                self._word = ""
            case "colon", ":":
                self._place = "value"
            case "comma", ",":
                self._place = "member"
            case "value", first if self._word == self._notation.name_key and not self._name:
                if first != '"':
                    return at, False
                self._place = "name"
                self._word = ""
            case "value", first:
                self._begin_value(first, out)
                return at, True
            case _, "}" if self._call != "unnamed":  # In the tail too: models often write one brace too many.
                self._close(out)
                self._place = "tail"
            case _:
                return at, False
        return at + 1, True

    def _read_word(self, text: str, at: int, out: list[Delta]) -> tuple[int, bool]:
        end = min(skip(_WORD[self._place], text, at), at + LONGEST_WORD - len(self._word))
        self._word += text[at:end]
        if end == len(text):
            return end, True
        if text[end] != '"' or not self._word:
            return end, False
        if self._place == "key":
            self._place = "colon"
            return end + 1, True
        if not is_callable(self._word, self._tools if self._declared_only else None):
            return end, False
        self._place = "comma" if self._notation.name_key else "colon"
        self._name = self._word
        if not self._declared_only or self._arguments == "held":
            self._open(out)
        if self._arguments == "held":
            self._close(out)
        return end + 1, True

    def _open(self, out: list[Delta]) -> None:
        if self._name and self._call == "unnamed":
            out.append(Open("call", self._name))
            self._call = "open"

    def _begin_value(self, first: str, out: list[Delta]) -> None:
        self._value = JsonValue.starting_with(first)
        holds_arguments = self._word in self._notation.argument_keys or not self._notation.name_key
        if holds_arguments and self._arguments == "unseen" and self._call != "closed":
            self._open(out)
            self._place = "arguments"
            self._arguments = "streamed" if self._call == "open" and first in "{[" else "held"
        else:
            self._place = "other"
            self._other_members.append((self._word, StringIO()))

    def _read_value(self, text: str, at: int, out: list[Delta]) -> int:
        end = self._value.find_end(text, at)
        if self._place == "other":
            _, value = self._other_members[-1]
            value.write(text[at:end])
        elif self._arguments == "streamed":
            out.append(Append(text[at:end]))
        else:
            self._held.write(text[at:end])
        if end is None:
            return len(text)
        if self._place == "arguments":
            if self._value.stops and text[end] == "," and load(self._held.getvalue().strip() or "{}") is INVALID:
                self._value.stops = "}"  # This comma is part of something that is not JSON.
                return end
            self._close(out)
        self._place = "comma"
        return end

    def _close(self, out: list[Delta], *, closed: bool = True, as_written: bool = False) -> None:
        if self._call != "open":
            return
        held = self._held.getvalue()
        if self._arguments == "unseen" and not as_written:
            out.append(Append(self._arguments_beside_name()))
        elif self._arguments != "streamed":
            out.append(Append(held if as_written else as_object(held)))
        out.append(Close(closed))
        self._call = "closed"
        self._held = StringIO()

    def _arguments_beside_name(self) -> str:
        """The object's other members, if the tool declares any of them."""
        declared = self._tools[self._name].parameters if self._name in self._tools else {}
        if not any(key in declared for key, _ in self._other_members):
            return "{}"
        members = [
            f'"{key}": {value.getvalue().strip()}'
            for key, value in self._other_members
            if key in declared or key not in _ENVELOPE_KEYS
        ]
        return "{" + ", ".join(members) + "}"
