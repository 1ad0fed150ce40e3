"""Finds calls in text. It knows what stands around and between them, and gives each call to a reader."""

from io import StringIO
from typing import Literal

from raysponse.core.deltas import Delta, Open
from raysponse.formats.readers.json_object import JsonObjectReader
from raysponse.formats.readers.lexer import Lexeme
from raysponse.formats.readers.named import NamedReader
from raysponse.formats.readers.reader import Reader
from raysponse.formats.spelling.notations import JsonObject
from raysponse.formats.spelling.syntax import CallSyntax
from raysponse.formats.spelling.value_types import Tools

Found = Delta | str  # Part of a call, or text that belongs to none.


class Calls:
    def __init__(self, syntax: CallSyntax, tools: Tools) -> None:
        self._syntax = syntax
        self._form = syntax  # That of the latest block.
        self._tools = tools
        self._place: Literal["text", "opened", "between"] = "text" if syntax.is_marked else "opened"
        self._reader: Reader | None = None
        self._unnamed: StringIO | None = None if syntax.is_marked else StringIO()  # Text, unless a name comes.
        self._wrapped = False  # Whether the section or the wrapper is open.
        self._in_list = False
        self._owed: list[str] = []  # Closers of what real calls opened. Any other closer is text.

    def read(self, lexeme: Lexeme, out: list[Found]) -> None:
        while lexeme.text:
            if self._reader:
                rest = self._read_call(self._reader, lexeme, out)
            elif self._place == "text":
                rest = self._read_text(lexeme, out)
            elif self._place == "opened":
                rest = self._read_opened(lexeme, out)
            else:
                rest = self._read_between(lexeme)
            if not rest:
                return
            lexeme = lexeme.remainder(rest)

    def end(self, out: list[Found], *, cut: bool) -> None:
        if self._reader:
            deltas: list[Delta] = []
            self._reader.end(deltas, cut=cut)
            self._note(deltas, out)
        self._release(out)

    def _read_text(self, lexeme: Lexeme, out: list[Found]) -> str:
        if not (lexeme.kind == "marker" and (self._open(lexeme.text) or self._close(lexeme.text))):
            out.append(lexeme.text)
        return ""

    def _open(self, marker: str) -> bool:
        form = self._form
        next_call = self._wrapped and marker == form.call.open
        if not next_call and marker not in self._syntax.openers:
            return False
        self._unnamed = StringIO()
        self._unnamed.write(marker)
        if next_call or (marker == form.call.open and not form.also):
            self._begin_call()
        else:
            self._place, self._in_list = "opened", False
        return True

    def _close(self, marker: str) -> bool:
        if marker not in self._owed:
            return False
        del self._owed[: self._owed.index(marker) + 1]
        self._wrapped &= bool(self._owed)
        return True

    def _read_opened(self, lexeme: Lexeme, out: list[Found]) -> str:
        """Before a block's first call."""
        assert self._unnamed
        rest = lexeme.text.lstrip() if lexeme.kind == "text" else lexeme.text
        self._unnamed.write(lexeme.text[: len(lexeme.text) - len(rest)])
        if not rest:
            return ""
        bracket = lexeme.kind != "marker" and rest[0] == "["
        also = self._syntax.also
        form = self._form = also if also and also.listed == bracket else self._syntax
        if not form.is_marked and lexeme.is_marker(form.outer.open):
            self._unnamed.write(rest)
            return ""
        if form.listed and not bracket:
            self._release(out)
            return rest
        taken = "[" if form.listed else form.call.open if form.outer.open else ""
        if taken and not form.listed and not lexeme.is_marker(taken):
            self._release(out)
            return rest
        self._unnamed.write(taken)
        self._in_list = form.listed
        self._begin_call(opens_block=True)
        return rest[len(taken) :]

    def _read_between(self, lexeme: Lexeme) -> str:
        """After a call, until some text comes."""
        form, rest = self._form, lexeme.text.lstrip()
        if not rest or (lexeme.kind == "stub" and any(closer.startswith(rest) for closer in self._owed)):
            return ""
        if lexeme.kind == "marker":
            if self._open(rest) or self._close(rest) or (not form.is_marked and rest == form.outer.open):
                return ""
        elif self._in_list and rest[0] == "]":
            self._in_list = False
            return rest[1:]
        elif self._in_list or not (form.is_marked or form.listed):
            if rest[0] == form.separator.strip():
                return rest[1:]
            self._unnamed = StringIO()
            self._begin_call()
            return rest
        self._place = "text"
        return rest

    def _begin_call(self, *, opens_block: bool = False) -> None:
        form = self._form
        self._wrapped |= opens_block and form.is_marked and bool(form.outer.close)
        declared_only = not form.is_marked or bool(form.wrapper and not self._wrapped)
        if isinstance(form.arguments, JsonObject):
            self._reader = JsonObjectReader(form.arguments, self._tools if declared_only else None)
        else:
            self._reader = NamedReader(form, self._tools, declared_only=declared_only)

    def _read_call(self, reader: Reader, lexeme: Lexeme, out: list[Found]) -> str:
        deltas: list[Delta] = []
        rest = reader.read(lexeme, deltas)
        self._note(deltas, out)
        if self._unnamed:
            self._unnamed.write(lexeme.text.removesuffix(rest or ""))
        if rest is not None:
            self._reader, self._place = None, "between"
            self._release(out)
        return rest or ""

    def _note(self, deltas: list[Delta], out: list[Found]) -> None:
        if self._unnamed and deltas and isinstance(deltas[0], Open):
            self._unnamed = None
            self._owed = [closer for closer in (self._form.call.close, self._form.outer.close) if closer]
        out += deltas

    def _release(self, out: list[Found]) -> None:
        if self._unnamed:
            out.append(self._unnamed.getvalue())
            self._unnamed, self._place = None, "text"
            self._wrapped &= bool(self._owed)
