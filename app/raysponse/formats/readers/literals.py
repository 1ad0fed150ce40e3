"""Reads arguments written as source code: (port="Brest") or {port:<|"|>Brest<|"|>}."""

import re
from io import StringIO
from typing import NamedTuple

from raysponse.core.deltas import Append, Close, Delta
from raysponse.formats.readers.lexer import Lexeme
from raysponse.formats.readers.literal_string import read_part
from raysponse.formats.readers.literal_structure import LiteralStructure
from raysponse.formats.readers.reader import Reader, skip
from raysponse.formats.spelling.json_text import escape
from raysponse.formats.spelling.notations import Literals

_WORD = re.compile(r"""[^{}\[\](),:="']+""")
# Malformed arguments are delivered as written, but what has left as JSON can't be taken back. So this much waits.
_HELD_CHARACTERS = 80


class _Held(NamedTuple):
    written: str
    json: str


class LiteralArguments(Reader):
    """Turns literals into JSON as they arrive. From the first fault on, the text passes through as written."""

    def __init__(self, notation: Literals) -> None:
        self._notation = notation
        self._structure: LiteralStructure | None = LiteralStructure(notation.assign)  # None once malformed.
        self._depth = 0  # In the outermost kind of bracket.
        self._quote = ""
        self._raw = False
        self._word = StringIO()
        self._unread = ""  # The start of an escape, or of three quotes.
        self._held: _Held | None = _Held("", "")

    def read(self, lexeme: Lexeme, out: list[Delta]) -> str | None:
        if self._quote and self._quote == self._notation.quote:
            if lexeme.is_marker(self._quote):
                self._quote = ""
            self._emit(lexeme.text, escape(lexeme.text) if self._quote else '"', out)
            return None
        if lexeme.kind == "marker":
            self._read_text("", out, last=self._quote == "")
        if lexeme.kind != "marker" or self._quote:
            return self._read_text(lexeme.text, out, last=False)
        if lexeme.text != self._notation.quote:
            self.end(out, cut=False)
            return lexeme.text
        self._end_word(out)
        self._open_string(lexeme.text, "", out)
        return None

    def end(self, out: list[Delta], *, cut: bool) -> None:
        absent = self._held == _Held("", "") and not cut
        self._give_up(out)
        out += [Append("{}" if absent else self._word.getvalue() + self._unread), Close(absent)]

    def _read_text(self, text: str, out: list[Delta], *, last: bool) -> str | None:
        text = self._unread + text
        self._unread = ""
        at = 0
        while at < len(text):
            if self._quote:
                end = self._read_string(text, at, out)
            elif _WORD.match(text[at]):
                end = skip(_WORD, text, at)
                self._word.write(text[at:end])
            elif text[at] in "\"'":
                end = self._read_quote(text, at, out, last=last)
            else:
                self._read_sign(text[at], out)
                end = at + 1
                if self._depth == 0:
                    self._flush(out)
                    out.append(Close(True))
                    return text[end:]
            if end == at:
                self._unread = text[at:]
                break
            at = end
        return None

    def _read_string(self, text: str, at: int, out: list[Delta]) -> int:
        end, part = read_part(text, at, self._quote, raw=self._raw)
        if part is None:
            self._quote = ""
        self._emit(text[at:end], '"' if part is None else part, out)
        return end

    def _read_quote(self, text: str, at: int, out: list[Delta], *, last: bool) -> int:
        triple = text[at] * 3
        ahead = text[at : at + 3]
        if len(ahead) < 3 and triple.startswith(ahead) and not last:
            return at
        prefix = self._word.getvalue()
        self._word = StringIO()
        if prefix.strip().lower() not in ("", "r", "u"):
            self._emit(prefix + text[at], None, out)  # An apostrophe, which must not hide the end of the call.
            return at + 1
        self._open_string(triple if ahead == triple else text[at], prefix, out)
        return at + len(self._quote)

    def _open_string(self, quote: str, prefix: str, out: list[Delta]) -> None:
        self._quote = quote
        self._raw = prefix.strip().lower() == "r"
        self._emit(prefix + quote, self._structure.item('"') if self._structure else None, out)

    def _read_sign(self, sign: str, out: list[Delta]) -> None:
        self._end_word(out)
        if sign == self._notation.brackets.open:
            self._depth += 1
        elif sign == self._notation.brackets.close:
            self._depth -= 1
        self._emit(sign, self._structure.sign(sign) if self._structure else None, out)

    def _end_word(self, out: list[Delta]) -> None:
        word = self._word.getvalue()
        if word:
            self._word = StringIO()
            self._emit(word, self._structure.word(word.strip()) if self._structure else None, out)

    def _emit(self, written: str, json: str | None, out: list[Delta]) -> None:
        if json is None or self._structure is None:
            self._give_up(out)
            out.append(Append(written))
        elif self._held is None:
            out.append(Append(json))
        else:
            self._held = _Held(self._held.written + written, self._held.json + json)
            if len(self._held.written) > _HELD_CHARACTERS:
                self._flush(out)

    def _flush(self, out: list[Delta]) -> None:
        if self._held:
            out.append(Append(self._held.json))
        self._held = None

    def _give_up(self, out: list[Delta]) -> None:
        if self._held:
            out.append(Append(self._held.written))
        self._held = None
        self._structure = None
