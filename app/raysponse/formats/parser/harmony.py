"""Output that is a run of messages, each with a header that says what it is. Headers are never text."""

import re
from collections.abc import Container
from io import StringIO
from typing import Literal

from raysponse.core.deltas import Delta, Open
from raysponse.formats.parser.delta_writer import DeltaWriter
from raysponse.formats.readers.json_arguments import JsonArguments
from raysponse.formats.readers.lexer import Lexeme
from raysponse.formats.readers.reader import LONGEST_WORD, is_callable
from raysponse.formats.spelling.syntax import Channels


class Messages:
    extracts = True

    def __init__(self, frame: Channels, tools: Container[str], prompt_end: str, items: DeltaWriter) -> None:
        self.reasoning_tokens = 0
        self._frame = frame
        self._tools = tools
        self._items = items
        self._kind: Literal["header", "reasoning", "message"] = "header"
        self._arguments: JsonArguments | None = None
        self._header = StringIO()
        self._header_tokens = 0
        self._bare = True  # The header has no marker yet, so it may be an answer that has none.
        self._resume(prompt_end)

    def read(self, lexeme: Lexeme) -> None:
        frame = self._frame
        if self._arguments:
            deltas: list[Delta] = []
            rest = self._arguments.read(lexeme, deltas)
            self._items.deliver(deltas, cut=False)
            if rest is None:
                return
            self._arguments = None
            if lexeme.kind == "stub":
                return
            lexeme = lexeme.remainder(rest)
        if self._kind != "header" and lexeme.is_marker(frame.start, frame.channel):
            self._end_message()  # The model left out the end.
        if self._kind == "header":
            self._read_header(lexeme)
            return
        if self._kind == "reasoning":
            self.reasoning_tokens += lexeme.tokens
        if lexeme.is_marker(*frame.ends):
            self._end_message()
        else:
            self._items.write(self._kind, lexeme.text)

    def end(self, *, cut: bool) -> None:
        if self._kind == "header":
            self._break_header(cut=cut)
        if self._arguments:
            deltas: list[Delta] = []
            self._arguments.end(deltas, cut=cut)
            self._items.deliver(deltas, cut=cut)

    def _resume(self, prompt: str) -> None:
        """The prompt may hold the start of the first message."""
        frame = self._frame
        last = re.split("|".join(map(re.escape, (frame.start, *frame.ends))), prompt)[-1]
        header, has_body, _ = last.partition(frame.message)
        if frame.channel in header:
            self._header.write(header)
            self._bare = False
            if has_body:
                self._begin_body()

    def _read_header(self, lexeme: Lexeme) -> None:
        self._header_tokens += lexeme.tokens
        if lexeme.is_marker(self._frame.message):
            self._header.write(lexeme.text)
            self._begin_body()
        elif lexeme.is_marker(*self._frame.ends):
            self._header.write(" ")
            self._break_header(cut=False)
            self.end(cut=False)
            self._end_message()
        elif lexeme.kind == "marker" or (lexeme.kind == "stub" and len(lexeme.text) > 1 and not self._header.tell()):
            self._bare = False
            self._header.write(lexeme.text)
        else:
            self._header.write(lexeme.text if self._header.tell() else lexeme.text.lstrip())
            if self._bare:
                self._check_bare()

    def _check_bare(self) -> None:
        role, recipient = self._frame.role, self._frame.recipient.partition("=")[0] + "="
        text = self._header.getvalue()
        start = text[:LONGEST_WORD].removeprefix(role).lstrip()
        if start.startswith(recipient) or (not start and len(text) >= LONGEST_WORD):
            self._bare = False
        elif not (role.startswith(text) or (recipient.startswith(start) and len(text) < LONGEST_WORD)):
            self._take_header()
            self._kind = "message"
            self._items.write("message", text)

    def _break_header(self, *, cut: bool) -> None:
        """It has no body. A tool's whole name still makes a call."""
        if self._bare:
            self._items.write("message", self._take_header())
        else:
            self._header.write("" if cut else " ")
            self._begin_body()

    def _begin_body(self) -> None:
        frame, tokens = self._frame, self._header_tokens
        header = self._take_header()
        call = re.search(rf"{re.escape(frame.recipient)}([\w.-]+)[\s<]", header)
        channel = re.search(rf"{re.escape(frame.channel)}\s*(\w+)", header)
        self._kind = "message"
        if call and self._tools and is_callable(call[1], None):
            self._items.open(Open("call", call[1]))
            self._arguments = JsonArguments(fenced=False, has_closer=True)
        elif channel and channel[1] == frame.reasoning:
            self._kind = "reasoning"
            self.reasoning_tokens += tokens

    def _take_header(self) -> str:
        header = self._header.getvalue()
        self._header, self._header_tokens = StringIO(), 0
        return header

    def _end_message(self) -> None:
        self._items.close()
        self._kind, self._arguments, self._bare = "header", None, True
