"""Arguments written as JSON after the name. They pass through as they are."""

from io import StringIO
from typing import Literal

from raysponse.core.deltas import Append, Close, Delta
from raysponse.formats.readers.json_value import JsonValue
from raysponse.formats.readers.lexer import Lexeme
from raysponse.formats.readers.reader import SPACE, skip
from raysponse.formats.spelling.json_text import INVALID, as_object, load

_FENCE = "```json"
_MORE_JSON = '{}[],:"'


class JsonArguments:
    def __init__(self, *, fenced: bool, has_closer: bool) -> None:
        self._fenced = fenced
        self._has_closer = has_closer  # JSON that goes on up to it, such as one brace too many, is malformed.
        self._place: Literal["start", "streamed", "held", "after", "excess"] = "start"
        self._fence = ""  # As much as was read of the latest one.
        self._value = JsonValue()
        self._held = StringIO()  # Arguments that may need decoding.

    def read(self, lexeme: Lexeme, out: list[Delta]) -> str | None:
        text, at = lexeme.text, 0
        if (lexeme.kind == "marker" and not self._value.quoted) or (lexeme.kind == "stub" and self._place == "after"):
            self.end(out, cut=False)
            return text
        while at < len(text):
            if self._place == "start":
                at = self._read_start(text, at)
            elif self._place != "after":
                at = self._read_value(text, at, out)
            elif (end := skip(SPACE, text, at)) == len(text):
                self._held.write(text[at:])
                return None
            elif self._fenced and text[end] == "`" and len(self._fence) < 3:
                self._fence, at = self._fence + "`", end + 1
            elif text[end] in _MORE_JSON and not self._fence and self._value.depth == 0:
                out.append(Append(self._held.getvalue() + text[at : end + 1]))
                self._place, self._value, at = "excess", self._endless(), end + 1
                self._value.quoted = text[end] == '"'
            else:
                self.end(out, cut=False)
                return text[end:]
            if self._place == "after" and not self._has_closer:
                self.end(out, cut=False)
                return text[at:]
        return None

    def end(self, out: list[Delta], *, cut: bool) -> None:
        closed = self._place == "excess" or (self._place == "after" and self._value.depth == 0)
        if self._place in ("start", "held"):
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
            self._place, self._value = "streamed", JsonValue.starting_with(first)
            self._value.fenced = self._fenced
        else:
            self._place, self._value = "held", self._endless()
        return at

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
        self._place, self._held = "after", StringIO()
        return end

    def _endless(self) -> JsonValue:
        return JsonValue(brackets="", fenced=self._fenced)
