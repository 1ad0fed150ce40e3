"""Reads arguments written as raw text between tags: <parameter=port>Brest</parameter>."""

import re
from collections.abc import Sequence
from functools import lru_cache
from io import StringIO
from typing import Literal

from raysponse.core.deltas import Append, Close, Delta
from raysponse.formats.readers.lexer import Lexeme
from raysponse.formats.readers.raw_value import RawValue
from raysponse.formats.readers.reader import LONGEST_WORD, NAME, SPACE, Reader, skip
from raysponse.formats.spelling.json_text import dump
from raysponse.formats.spelling.markers import tags
from raysponse.formats.spelling.notations import JSON_TYPES, Tagged
from raysponse.formats.spelling.syntax import CallSyntax
from raysponse.formats.spelling.value_types import ANY, STRING, Tools

_NULL = re.compile(r"null\s*")

_Place = Literal[
    "between",  # No value is open.
    "key",  # After a key's opener, up to the value.
    "value",
    "closed",  # After a value's closer, which is data unless a key or the call's end follows.
    "unwrapped",  # After that and the section's closer. Only the end of the output can tell.
    "maybe_key",  # In what may be a declared key, if the model left out a marker before it.
    "maybe_end",  # After the call's closer inside a value, if the model left out the value's.
    "malformed",
]


class TaggedArguments(Reader):
    """Reads one call's keys and raw values.

    A raw value has no escapes, so a marker in it is data unless what follows shows otherwise. Text that may not
    belong to the value waits in `_tail`. Each `_read_` method returns the end of the lexeme that must be read again.
    """

    def __init__(self, syntax: CallSyntax, notation: Tagged, tools: Tools, name: str) -> None:
        self._syntax = syntax
        self._notation = notation
        self._tools = tools
        self._types = tools[name].parameters if name in tools else {}
        self._given: set[str] = set()
        self._place: _Place = "between"
        self._value: RawValue | None = None
        self._tail = StringIO()
        self._tag = ""  # The key so far, with what follows it up to the value.
        self._expected_tags: list[str] = []
        self._ahead: list[Lexeme] = []
        self._next_call: str | None = None  # The start of a call that opens in `_ahead`.
        self._is_done = False

    def read(self, lexeme: Lexeme, out: list[Delta]) -> str | None:
        while True:
            if self._place in ("value", "closed", "unwrapped"):
                rest = self._read_value(lexeme, out)
            elif self._place == "maybe_key":
                rest = self._read_maybe_key(lexeme, out)
            elif self._place == "maybe_end":
                rest = self._read_maybe_end(lexeme, out)
            else:
                rest = self._read_markup(lexeme, out)
            if self._is_done:
                return rest
            if not rest:
                return None
            lexeme = lexeme.remainder(rest)

    def end(self, out: list[Delta], *, cut: bool) -> None:
        if self._place == "maybe_end" and (not cut or self._only_closers_ahead()):
            self._close_value(out)
            self._finish(out, closed=True)
            return
        if self._place == "maybe_end":
            self._keep_ahead(out)
        if self._place == "maybe_key":
            self._give_up_maybe_key(out, at_end=not cut)
        if self._place in ("closed", "unwrapped"):
            self._close_value(out)
        if self._value:
            self._keep_tail(out)
            out += [Append(self._value.break_off()), Close(False)]
        elif self._place == "between" and cut:
            out.append(Close(False))
        else:
            self._finish(out, closed=False)

    def lookahead(self) -> Sequence[Lexeme]:
        return self._ahead

    def _read_markup(self, lexeme: Lexeme, out: list[Delta]) -> str:
        if self._is_foreign(lexeme):
            self._finish(out, closed=lexeme.text == self._syntax.call.close)
            return lexeme.text
        if self._place == "key":
            return self._read_key(lexeme, out)
        if self._place == "malformed":
            out.append(Append(lexeme.text))
        elif lexeme.is_marker(self._notation.key.open):
            self._place = "key"
        elif not self._is_layout(lexeme):
            self._expect_key()
            return lexeme.text.lstrip()
        return ""

    def _read_key(self, lexeme: Lexeme, out: list[Delta]) -> str:
        self._tag += lexeme.text
        match = _tag_pattern(self._notation).match(self._tag, 0, LONGEST_WORD)
        if match and (match["open"] is not None or match["key"].strip() in self._types):
            rest = self._tag[match.end() :]
            if match["open"] is None:
                rest = rest.removeprefix(self._syntax.layout)
            self._begin_value(match["key"].strip(), match["open"], out)
            if len(rest) > len(lexeme.text):
                self._add(rest.removesuffix(lexeme.text), out)
                return lexeme.text
            return rest
        if len(self._tag) >= LONGEST_WORD:
            self._give_up_key(out)
        return ""

    def _begin_value(self, key: str, opener: str | None, out: list[Delta]) -> None:
        allowed: frozenset[str] | None = self._types.get(key) or self._types.get(None, ANY)
        if self._notation.json_open and opener not in (None, ">"):
            allowed = STRING if opener == self._notation.value.open else None
        out.append(Append(f"{', ' if self._given else '{'}{dump(key)}: "))
        self._given.add(key)
        self._value = RawValue(allowed, self._notation.padding)
        self._place = "value"
        self._tag = ""

    def _read_value(self, lexeme: Lexeme, out: list[Delta]) -> str:
        key_open = self._notation.key.open
        if self._place != "value":
            return self._read_after_closer(lexeme, out)
        if lexeme.is_marker(self._notation.value.close):
            self._keep_tail(out)
            self._tail.write(lexeme.text)
            self._place = "closed"
        elif lexeme.is_marker(key_open) and (self._tail.tell() or not self._syntax.layout):
            self._expect_key(key_open)
            return lexeme.text
        elif lexeme.is_marker(self._syntax.call.close) and self._types:
            self._place = "maybe_end"
            self._ahead = [lexeme]
            self._next_call = None
        else:
            self._add_text(lexeme.text, out)
        return ""

    def _add_text(self, text: str, out: list[Delta]) -> None:
        """Holds back the start of a new line, since a tag may follow on it."""
        before, newline, last_line = text.rpartition("\n")
        is_blank = not last_line.strip(" \t")
        if is_blank and not newline and self._tail.tell():
            self._tail.write(text)
            return
        self._keep_tail(out)
        if is_blank and newline:
            self._add(before, out)
            self._tail.write(newline + last_line)
        else:
            self._add(text, out)

    def _read_after_closer(self, lexeme: Lexeme, out: list[Delta]) -> str:
        if self._place == "closed" and lexeme.is_marker(self._notation.key.open, self._syntax.call.close):
            self._close_value(out)
            return lexeme.text
        if lexeme.is_marker(self._syntax.outer.close):
            self._place = "unwrapped"
        elif not self._is_layout(lexeme):
            rest = lexeme.text.lstrip()
            self._tail.write(lexeme.text.removesuffix(rest))
            self._expect_key()
            return rest
        self._tail.write(lexeme.text)
        return ""

    def _expect_key(self, opener: str = "") -> None:
        """Begins to look for a declared key that has no value yet."""
        ending = self._notation.key.close
        if opener and not self._tail.tell():  # In the midst of a line, a key alone proves too little.
            ending += "".join(tags(self._notation.value.open))
        keys = [key for key in self._types if key and key not in self._given]
        self._expected_tags = [] if self._place == "unwrapped" else [opener + key + ending for key in keys]
        self._place = "maybe_key"

    def _read_maybe_key(self, lexeme: Lexeme, out: list[Delta]) -> str:
        at = 0
        for sign in lexeme.text if lexeme.kind == "text" else [lexeme.text]:
            tag = self._tag + sign
            if tag in self._expected_tags:
                self._close_value(out)
                self._place = "key"
                self._tag = ""
                self._read_key(Lexeme(tag.removeprefix(self._notation.key.open)), out)
                return lexeme.text[at + len(sign) :]
            if not self._may_go_on(tag):
                is_whole_sign = not self._tag and lexeme.is_marker(self._notation.key.open) and self._value is not None
                self._tag += sign if is_whole_sign else ""
                self._give_up_maybe_key(out, at_end=self._is_foreign(lexeme))
                return "" if is_whole_sign else lexeme.text[at:]
            self._tag = tag
            at += len(sign)
        return ""

    def _may_go_on(self, tag: str) -> bool:
        may_be_null = not self._given and len(tag) < LONGEST_WORD and ("null".startswith(tag) or _NULL.fullmatch(tag))
        return bool(may_be_null) or any(expected.startswith(tag) for expected in self._expected_tags)

    def _give_up_maybe_key(self, out: list[Delta], *, at_end: bool) -> None:
        if self._value:
            self._keep_tail(out)
            self._add(self._tag, out)
            self._place = "value"
        elif at_end and _NULL.fullmatch(self._tag):
            self._place = "between"  # A null in place of the arguments means that there are none.
        else:
            out.append(Append(self._tag))
            self._place = "malformed"
        self._tag = ""

    def _read_maybe_end(self, lexeme: Lexeme, out: list[Delta]) -> str:
        """The call did end, if a declared tool's key comes before any closer that this value could own."""
        if lexeme.is_marker(self._notation.value.close):
            self._keep_ahead(out)
            return lexeme.text
        self._ahead.append(lexeme)
        if lexeme.is_marker(self._notation.key.open) and self._next_call is not None:
            name = self._next_call.lstrip()
            if name[: skip(NAME, name, 0)] in self._tools:
                self._close_value(out)
                self._finish(out, closed=True)
        elif lexeme.is_marker(self._syntax.call.open):
            self._next_call = ""
        elif self._next_call is not None:
            self._next_call = (self._next_call + lexeme.text)[:LONGEST_WORD]
        return ""

    def _only_closers_ahead(self) -> bool:
        return all(lexeme.is_marker(*self._syntax.closers) or SPACE.fullmatch(lexeme.text) for lexeme in self._ahead)

    def _keep_ahead(self, out: list[Delta]) -> None:
        self._keep_tail(out)
        self._add("".join(lexeme.text for lexeme in self._ahead), out)
        self._ahead = []
        self._place = "value"

    def _keep_tail(self, out: list[Delta]) -> None:
        if self._tail.tell():
            self._add(self._tail.getvalue(), out)
            self._tail = StringIO()

    def _add(self, text: str, out: list[Delta]) -> None:
        assert self._value
        out.append(Append(self._value.add(text)))

    def _close_value(self, out: list[Delta]) -> None:
        if self._value:
            if self._tail.getvalue().startswith("\n"):  # The line break before a missing closer is the padding.
                self._add(self._notation.padding, out)
            out.append(Append(self._value.close()))
        self._value = None
        self._tail = StringIO()
        self._place = "between"

    def _give_up_key(self, out: list[Delta]) -> None:
        out.append(Append(self._notation.key.open + self._tag))
        self._place = "malformed"
        self._tag = ""

    def _finish(self, out: list[Delta], *, closed: bool) -> None:
        if self._place == "key":
            self._give_up_key(out)
        if self._place == "between":
            out.append(Append("}" if self._given else "{}"))
        out.append(Close(closed and self._place == "between"))
        self._is_done = True

    def _is_foreign(self, lexeme: Lexeme) -> bool:
        return lexeme.kind == "marker" and lexeme.text not in self._notation.markers

    def _is_layout(self, lexeme: Lexeme) -> bool:
        if lexeme.kind == "stub":
            return any(marker.startswith(lexeme.text) for marker in (self._notation.key.open, self._syntax.call.close))
        return lexeme.text.isspace()


@lru_cache(maxsize=64)
def _tag_pattern(notation: Tagged) -> re.Pattern[str]:
    """Matches from a key up to its value. The group `open` is None where the value's opener is left out."""
    openers = [notation.value.open]
    if notation.json_open:
        openers += [notation.json_opener(kind) for kind in JSON_TYPES]
        openers.append(">")  # A tag that states no type leaves it to the schema.
    gap = r"\s*?" if notation.value.open else ""
    opened = f"{gap}(?P<open>{'|'.join(map(re.escape, openers))})"
    # An opener that is a marker arrives whole. Any other begins with a space or a bracket.
    unopened = r"(?=\s*\S)" if tags(notation.value.open) else r"(?=[^\s>])"
    return re.compile(rf"(?>(?P<key>.*?){re.escape(notation.key.close)})(?:{opened}|{unopened})", re.DOTALL)
