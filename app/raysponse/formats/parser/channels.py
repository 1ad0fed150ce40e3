"""Parses output that is a run of messages, each with a header that says what it is (Harmony, Muse)."""

import re
from io import StringIO
from typing import Literal

from raysponse.core.deltas import Delta, Open
from raysponse.formats.parser.calls import CallScanner, Found
from raysponse.formats.parser.delta_writer import DeltaWriter
from raysponse.formats.readers.json_arguments import JsonArguments
from raysponse.formats.readers.lexer import Lexeme
from raysponse.formats.readers.reader import LONGEST_WORD, is_callable
from raysponse.formats.spelling.syntax import CallSyntax, Channels
from raysponse.formats.spelling.value_types import Tools


class ChannelParser:
    """Reads each message by its header. Headers are never text.

    Where the call syntax has a section, calls stand in a message's body with markup of their own. Otherwise the
    header names the tool, and the body is its JSON arguments.
    """

    extracts = True

    def __init__(
        self, channels: Channels, calls: CallSyntax | None, tools: Tools, prompt_end: str, writer: DeltaWriter
    ) -> None:
        self.reasoning_tokens = 0
        self._channels = channels
        self._body_syntax = calls if calls and calls.section else None
        self._tools = tools
        self._writer = writer
        self._kind: Literal["header", "reasoning", "message"] = "header"
        self._arguments: JsonArguments | None = None
        self._scanner: CallScanner | None = None
        self._after_call_closer = False
        self._header = StringIO()
        self._header_tokens = 0
        self._may_be_answer = True  # The header has no marker yet, so it may be an answer that has no header.
        self._resume(prompt_end)

    def read(self, lexeme: Lexeme) -> None:
        if self._arguments:
            deltas: list[Delta] = []
            rest = self._arguments.read(lexeme, deltas)
            self._writer.deliver(deltas, cut=False)
            if rest is None:
                return
            self._arguments = None
            if lexeme.kind == "stub":
                return
            lexeme = lexeme.remainder(rest)

        is_data = self._writer.in_call and not self._after_call_closer
        if self._kind != "header" and not is_data and lexeme.is_marker(self._channels.start, self._channels.channel):
            self._end_message()  # The model left out the end.
        if self._kind == "header":
            self._read_header(lexeme)
            return
        if self._kind == "reasoning":
            self.reasoning_tokens += lexeme.tokens
        if lexeme.is_marker(*self._channels.ends) and not is_data:
            self._end_message()
        else:
            self._read_body(lexeme)

    def end(self, *, cut: bool) -> None:
        if self._kind == "header":
            self._end_in_header(cut=cut)
        self._end_body(cut=cut)

    def _resume(self, prompt_end: str) -> None:
        """Reads the start of the first message, if the prompt holds it."""
        channels = self._channels
        boundary = "|".join(map(re.escape, (channels.start, *channels.ends)))
        last_message = re.split(boundary, prompt_end)[-1]
        header, has_body, _ = last_message.partition(channels.message)
        if channels.channel in header:
            self._header.write(header)
            self._may_be_answer = False
            if has_body:
                self._begin_body()

    def _read_header(self, lexeme: Lexeme) -> None:
        self._header_tokens += lexeme.tokens
        is_cut_marker = lexeme.kind == "stub" and len(lexeme.text) > 1 and not self._header.tell()
        if lexeme.is_marker(self._channels.message):
            self._header.write(lexeme.text)
            self._begin_body()
        elif lexeme.is_marker(*self._channels.ends):
            self._header.write(" ")
            self._end_in_header(cut=False)
            self._end_message()
        elif lexeme.is_marker(*self._channels.markers) or is_cut_marker:
            self._may_be_answer = False
            self._header.write(lexeme.text)
        elif lexeme.kind == "marker":  # Call markup, with the header's end left out.
            self._end_in_header(cut=False)
            self._read_body(lexeme)
        else:
            self._read_header_text(lexeme.text)

    def _read_header_text(self, text: str) -> None:
        if not self._header.tell():
            body = text.lstrip()
            self._writer.write("message", text.removesuffix(body))  # It may indent an answer that has no header.
            text = body
        self._header.write(text)
        if not self._may_be_answer:
            return
        role = self._channels.role
        address = self._channels.address
        header = self._header.getvalue()
        after_role = header[:LONGEST_WORD].removeprefix(role).lstrip()
        is_short = len(header) < LONGEST_WORD
        if after_role.startswith(address) or not (after_role or is_short):
            self._may_be_answer = False
        elif not (role.startswith(header) or (address.startswith(after_role) and is_short)):
            self._begin_headerless_answer()

    def _end_in_header(self, *, cut: bool) -> None:
        """Ends a header that has no body. A tool's whole name still makes a call."""
        if self._may_be_answer:
            self._begin_headerless_answer()
        else:
            self._header.write("" if cut else " ")
            self._begin_body()

    def _begin_headerless_answer(self) -> None:
        self._begin_message()
        self._read_body(Lexeme(self._take_header()))

    def _begin_body(self) -> None:
        tokens = self._header_tokens
        header = self._take_header()
        tool = self._addressed_tool(header)
        channel = re.search(rf"{re.escape(self._channels.channel.strip())}\s*([\w.-]+)", header)
        self._writer.close()
        self._begin_message()
        if tool:
            self._writer.open(Open("call", tool))
            self._arguments = JsonArguments(fenced=False, has_closer=True)
        elif channel and channel[1] == self._channels.reasoning:
            self._kind = "reasoning"
            self._scanner = None
            self.reasoning_tokens += tokens

    def _begin_message(self) -> None:
        self._kind = "message"
        if self._body_syntax:
            self._scanner = CallScanner(self._body_syntax, self._tools)

    def _addressed_tool(self, header: str) -> str | None:
        """The tool that a header calls. A declared one needs no namespace."""
        if self._body_syntax or not self._tools:
            return None
        named = re.search(rf"{re.escape(self._channels.recipient)}([\w.-]+)[\s<]", header)
        if named:
            return named[1] if is_callable(named[1], None) else None
        bare = re.search(rf"{re.escape(self._channels.address)}([\w.-]+)[\s<]", header)
        return bare[1] if bare and bare[1] in self._tools else None

    def _read_body(self, lexeme: Lexeme) -> None:
        if not (self._scanner and self._body_syntax):
            self._writer.write("reasoning" if self._kind == "reasoning" else "message", lexeme.text)
            return
        if lexeme.text.strip():
            self._after_call_closer = lexeme.is_marker(*self._body_syntax.closers)
        found: list[Found] = []
        self._scanner.read(lexeme, found)
        self._writer.deliver(found, cut=False)

    def _end_body(self, *, cut: bool) -> None:
        deltas: list[Delta] = []
        if self._arguments:
            self._arguments.end(deltas, cut=cut)
        found: list[Found] = list(deltas)
        if self._scanner:
            self._scanner.end(found, cut=cut)
        self._writer.deliver(found, cut=cut)
        self._arguments = None
        self._scanner = None

    def _take_header(self) -> str:
        header = self._header.getvalue()
        self._header = StringIO()
        self._header_tokens = 0
        return header

    def _end_message(self) -> None:
        self._end_body(cut=False)
        self._writer.close()
        self._kind = "header"
        self._may_be_answer = True
        self._after_call_closer = False
