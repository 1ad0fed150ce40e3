"""Arguments written as raw text between tags: <parameter=port>Brest</parameter>."""

import re
from functools import lru_cache
from io import StringIO
from typing import Literal

from raysponse.core.deltas import Append, Close, Delta
from raysponse.formats.readers.lexer import Lexeme
from raysponse.formats.readers.raw_value import RawValue
from raysponse.formats.readers.reader import LONGEST_WORD
from raysponse.formats.spelling.json_text import dump
from raysponse.formats.spelling.notations import Tagged
from raysponse.formats.spelling.value_types import ANY, STRING, Types


class TaggedArguments:
    def __init__(self, notation: Tagged, closer: str, outer_closer: str, types: Types) -> None:
        self._notation = notation
        self._closer = closer
        self._outer_closer = outer_closer
        self._types = types
        self._place: Literal["start", "key", "value", "closing", "unwrapped", "malformed"] = "start"
        self._sign = "{"  # Comes before the next member.
        self._tag = ""  # From the key up to the value.
        self._value = RawValue(STRING, "")
        self._closing = StringIO()  # The value's closer and what follows it, which is data unless the value has ended.

    def read(self, lexeme: Lexeme, out: list[Delta]) -> str | None:
        if self._place in ("value", "closing", "unwrapped"):
            if self._place != "closing" or not lexeme.is_marker(self._notation.key.open, self._closer):
                self._read_value(lexeme, out)
                return None
            out.append(Append(self._value.close()))
            self._place = "start"
        if lexeme.kind == "marker" and lexeme.text not in self._notation.markers:
            self._finish(out, closed=lexeme.text == self._closer)
            return lexeme.text
        if self._place == "key":
            self._read_key(lexeme.text, out)
        elif self._place == "start" and lexeme.is_marker(self._notation.key.open):
            self._place, self._tag = "key", ""
        elif self._place == "malformed" or not self._is_layout(lexeme):
            self._place = "malformed"
            out.append(Append(lexeme.text))
        return None

    def end(self, out: list[Delta], *, cut: bool) -> None:
        if self._place in ("closing", "unwrapped"):
            out.append(Append(self._value.close()))
            self._place = "start"
        if self._place == "value":
            out += [Append(self._value.break_off()), Close(False)]
        elif self._place == "start" and cut:
            out.append(Close(False))
        else:
            self._finish(out, closed=False)

    def _finish(self, out: list[Delta], *, closed: bool) -> None:
        if self._place == "key":
            self._give_up_key(out)
        if self._place == "start":
            out.append(Append("{}" if self._sign == "{" else "}"))
        out.append(Close(closed and self._place == "start"))

    def _is_layout(self, lexeme: Lexeme) -> bool:
        if lexeme.kind == "stub":
            return any(marker.startswith(lexeme.text) for marker in (self._notation.key.open, self._closer))
        return lexeme.text.isspace()

    def _read_key(self, text: str, out: list[Delta]) -> None:
        self._tag += text
        match = _tag_pattern(self._notation).match(self._tag, 0, LONGEST_WORD)
        if match is None:
            if len(self._tag) >= LONGEST_WORD:
                self._give_up_key(out)
            return
        key = match["key"].strip()
        allowed: frozenset[str] | None = self._types.get(key) or self._types.get(None, ANY)
        if self._notation.json_open and match["open"] != ">":
            allowed = None if match["open"] == self._notation.json_open else STRING
        self._place, self._value = "value", RawValue(allowed, self._notation.padding)
        out.append(Append(f"{self._sign}{dump(key)}: {self._value.add(self._tag[match.end() :])}"))
        self._sign, self._tag = ", ", ""

    def _give_up_key(self, out: list[Delta]) -> None:
        out.append(Append(self._notation.key.open + self._tag))
        self._place, self._tag = "malformed", ""

    def _read_value(self, lexeme: Lexeme, out: list[Delta]) -> None:
        if self._place != "value":
            if lexeme.is_marker(self._outer_closer):
                self._place = "unwrapped"  # With the call's own closer missing, only the end of the output can tell.
            if self._is_layout(lexeme) or lexeme.is_marker(self._outer_closer):
                self._closing.write(lexeme.text)
                return
            out.append(Append(self._value.add(self._closing.getvalue())))
        if lexeme.is_marker(self._notation.value.close):
            self._place, self._closing = "closing", StringIO()
            self._closing.write(lexeme.text)
        else:
            self._place = "value"
            out.append(Append(self._value.add(lexeme.text)))


@lru_cache(maxsize=64)
def _tag_pattern(notation: Tagged) -> re.Pattern[str]:
    openers = [notation.value.open]
    if notation.json_open:
        openers += [notation.json_open, ">"]  # A tag that states no type leaves it to the schema.
    gap = r"\s*?" if notation.value.open else ""
    close, either = re.escape(notation.key.close), "|".join(map(re.escape, openers))
    return re.compile(rf"(?>(?P<key>.*?){close}){gap}(?P<open>{either})", re.DOTALL)
