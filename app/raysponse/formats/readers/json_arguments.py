"""Reads arguments written as JSON after the name."""

from io import StringIO
from typing import Literal

from raysponse.core.deltas import Append, Close, Delta
from raysponse.formats.readers.json_value import JsonValue
from raysponse.formats.readers.lexer import Lexeme
from raysponse.formats.readers.reader import SPACE, Reader, skip
from raysponse.formats.spelling.json_text import INVALID, as_object, load

_FENCE = "```json"
_MORE_JSON = '{}[],:"'


class JsonArguments(Reader):
    """Passes an object through as it arrives. Any other value is held, since it may need decoding."""

    def __init__(self, *, fenced: bool, has_closer: bool) -> None:
        self._fenced = fenced
        self._has_closer = has_closer  # JSON that goes on up to it, such as one brace too many, is malformed.
        self._place: Literal["start", "streamed", "null", "held", "after", "excess"] = "start"
        self._fence = ""  # As much as was read of the latest one.
        self._value = JsonValue()
        self._held = StringIO()  # Arguments that may need decoding.

    def read(self, lexeme: Lexeme, out: list[Delta]) -> str | None:
        text = lexeme.text
        if (lexeme.kind == "marker" and not self._value.quoted) or (lexeme.kind == "stub" and self._place == "after"):
            self.end(out, cut=False)
            return text
        at = 0
        while at < len(text):
            if self._place == "start":
                at = self._read_start(text, at)
            elif self._place == "null":
                at = self._read_null(text, at, out)
            elif self._place != "after":
                at = self._read_value(text, at, out)
            else:
                end = skip(SPACE, text, at)
                self._held.write(text[at:end])
                if end < len(text) and not self._read_after(text[end], out):
                    self.end(out, cut=False)
                    return text[end:]
                at = end + 1
            if self._place == "after" and not self._has_closer:
                self.end(out, cut=False)
                return text[at:]
        return None

    def end(self, out: list[Delta], *, cut: bool) -> None:
        closed = self._place == "excess" or (self._place == "after" and self._value.depth == 0)
        if self._place in ("start", "null", "held"):
            held = self._held.getvalue()
            closed = load(held) is not INVALID or not (cut or held)
            out.append(Append(held if cut and not closed else as_object(held)))
        out.append(Close(closed))

    def _read_start(self, text: str, at: int) -> int:
        first = text[at]
        if self._fenced and (self._fence or first == "`") and _FENCE.startswith(self._fence + first):
            self._fence += first
            return at + 1
        if first.isspace():
            return at + 1
        self._fence = ""
        if first in "{[":
            self._place = "streamed"
            self._value = JsonValue.starting_with(first)
            self._value.fenced = self._fenced
        else:
            self._place = "held" if self._has_closer else "null"
            self._value = self._endless()
        return at

    def _read_null(self, text: str, at: int, out: list[Delta]) -> int:
        """With no closer to wait for, a null ends the arguments at the whitespace after it."""
        held = self._held.getvalue()
        if "null".startswith(held + text[at]):
            self._held.write(text[at])
            return at + 1
        if held == "null" and text[at].isspace():
            out.append(Append("{}"))
            self._place = "after"
        else:
            self._place = "held"
        return at

    def _read_after(self, sign: str, out: list[Delta]) -> bool:
        """Whether a character after the value still belongs to the arguments."""
        if self._fenced and sign == "`" and len(self._fence) < 3:
            self._fence += sign
            return True
        if sign not in _MORE_JSON or self._fence or self._value.depth:
            return False
        out.append(Append(self._held.getvalue() + sign))
        self._place = "excess"
        self._value = self._endless()
        self._value.quoted = sign == '"'
        return True

    def _read_value(self, text: str, at: int, out: list[Delta]) -> int:
        end = self._value.find_end(text, at)
        if self._place != "held":
            out.append(Append(text[at:end]))
        else:
            self._held.write(text[at:end])
        if end is None:
            return len(text)
        if self._place == "held":
            out.append(Append(as_object(self._held.getvalue())))
        self._place = "after"
        self._held = StringIO()
        return end

    def _endless(self) -> JsonValue:
        return JsonValue(brackets="", fenced=self._fenced)
