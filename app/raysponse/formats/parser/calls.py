"""Finds tool calls in a model's answer."""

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


class CallScanner:
    """Reads the markup around and between calls, and gives each call to a reader.

    Markup is held until a whole name follows it, since anything short of that is text. Each `_read_` method returns
    the end of the lexeme that it left unread.
    """

    def __init__(self, syntax: CallSyntax, tools: Tools) -> None:
        self._syntax = syntax
        self._form = syntax  # That of the latest block: the syntax or its `also`.
        self._tools = tools
        self._place: Literal["text", "opened", "between"] = "text" if syntax.is_marked else "opened"
        self._reader: Reader | None = None
        self._held: StringIO | None = None if syntax.is_marked else StringIO()
        self._gap = StringIO()  # Whitespace after a call, which may indent the text that follows.
        self._in_section = False  # Or in the wrapper.
        self._in_list = False
        self._closers_due: list[str] = []  # Of what real calls opened. Any other closer is text.

    def read(self, lexeme: Lexeme, out: list[Found]) -> None:
        while lexeme.text:
            if self._reader:
                rest = self._read_call(self._reader, lexeme, out)
            elif self._place == "text":
                rest = self._read_text(lexeme, out)
            elif self._place == "opened":
                rest = self._read_opened(lexeme, out)
            else:
                rest = self._read_between(lexeme, out)
            if not rest:
                return
            lexeme = lexeme.remainder(rest)

    def end(self, out: list[Found], *, cut: bool) -> None:
        while self._reader:
            deltas: list[Delta] = []
            self._reader.end(deltas, cut=cut)
            self._forward(deltas, out)
            self._leave_call(self._reader, out)
        self._release(out)

    def _read_text(self, lexeme: Lexeme, out: list[Found]) -> str:
        if not self._take_marker(lexeme):
            out.append(lexeme.text)
        return ""

    def _take_marker(self, lexeme: Lexeme) -> bool:
        return lexeme.kind == "marker" and (self._open(lexeme.text) or self._close(lexeme.text))

    def _open(self, marker: str) -> bool:
        if marker not in self._syntax.openers:
            return False
        form = self._form
        self._hold(marker)
        self._in_list = form.listed and marker.endswith("[")
        if self._in_list:
            self._begin_call(opens_block=True)
        elif marker == form.call.open and not form.also:
            self._begin_call()
        else:
            self._place = "opened"
        return True

    def _close(self, marker: str) -> bool:
        if marker not in self._closers_due:
            return False
        del self._closers_due[: self._closers_due.index(marker) + 1]
        if marker != self._form.call.close:
            self._closers_due = []
        self._in_section &= bool(self._closers_due)
        return True

    def _read_opened(self, lexeme: Lexeme, out: list[Found]) -> str:
        """Reads between a block's opener and its first call."""
        assert self._held
        rest = lexeme.text.lstrip() if lexeme.kind == "text" else lexeme.text
        self._held.write(lexeme.text.removesuffix(rest))
        if not rest:
            return ""
        is_bracket = lexeme.kind != "marker" and rest[0] == "["
        also = self._syntax.also
        form = also if also and also.listed == is_bracket else self._syntax
        self._form = form
        if not form.is_marked and lexeme.is_marker(form.outer.open):
            self._held.write(rest)
            return ""

        if form.listed:
            opener = "["
            fits = is_bracket
        else:
            opener = form.call.open if form.outer.open else ""
            fits = not opener or lexeme.is_marker(opener)
        if not fits:
            self._release(out)
            return rest
        self._held.write(opener)
        self._in_list = form.listed
        self._begin_call(opens_block=True)
        return rest[len(opener) :]

    def _read_between(self, lexeme: Lexeme, out: list[Found]) -> str:
        """Reads after a call, until some text comes."""
        rest = lexeme.text.lstrip()
        self._gap.write(lexeme.text.removesuffix(rest))
        if not rest:
            return ""
        gap = self._gap.getvalue()
        self._gap = StringIO()
        form = self._form
        if lexeme.kind == "stub" and any(closer.startswith(rest) for closer in self._closers_due):
            return ""
        if lexeme.kind == "marker":
            if self._take_marker(lexeme) or (not form.is_marked and rest == form.outer.open):
                return ""
        elif self._in_list and rest[0] == "]":
            self._in_list = False
            return rest[1:]
        elif self._may_call_without_opener():
            if rest[0] == form.separator.strip():
                return rest[1:]
            self._hold(gap)
            self._begin_call()
            return rest
        self._place = "text"
        out.append(gap)
        return rest

    def _may_call_without_opener(self) -> bool:
        form = self._form
        if form.listed or form.call.open:
            return self._in_list
        return self._in_section or not form.is_marked

    def _begin_call(self, *, opens_block: bool = False) -> None:
        form = self._form
        self._in_section |= opens_block and form.is_marked and bool(form.outer.close)
        lacks_outer_opener = bool(form.call.open and form.outer.open) and not (self._in_section or opens_block)
        declared_only = not form.is_marked or (lacks_outer_opener and bool(form.outer.close))
        if isinstance(form.arguments, JsonObject):
            self._reader = JsonObjectReader(form.arguments, self._tools, declared_only=declared_only)
        else:
            self._reader = NamedReader(form, self._tools, declared_only=declared_only)

    def _read_call(self, reader: Reader, lexeme: Lexeme, out: list[Found]) -> str:
        deltas: list[Delta] = []
        rest = reader.read(lexeme, deltas)
        self._forward(deltas, out)
        if self._held:
            self._held.write(lexeme.text.removesuffix(rest or ""))
        if rest is not None:
            self._leave_call(reader, out)
        return rest or ""

    def _leave_call(self, reader: Reader, out: list[Found]) -> None:
        self._reader = None
        self._place = "between"
        self._release(out)
        for lexeme in reader.lookahead():
            self.read(lexeme, out)

    def _forward(self, deltas: list[Delta], out: list[Found]) -> None:
        if self._held and deltas and isinstance(deltas[0], Open):
            self._held = None
            self._closers_due = list(self._form.closers)
        out += deltas

    def _hold(self, text: str) -> None:
        self._held = StringIO()
        self._held.write(text)

    def _release(self, out: list[Found]) -> None:
        """No name came, so what was held is text."""
        if self._held:
            out.append(self._held.getvalue())
            self._held = None
            self._place = "text"
            self._in_section &= bool(self._closers_due)
