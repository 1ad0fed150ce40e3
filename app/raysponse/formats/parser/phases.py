"""Parses output that may begin with reasoning, and goes on with an answer and calls."""

from raysponse.formats.parser.calls import CallScanner, Found
from raysponse.formats.parser.calls_in_reasoning import TentativeCalls
from raysponse.formats.parser.delta_writer import DeltaWriter
from raysponse.formats.parser.unopened_section import UnopenedSection
from raysponse.formats.readers.lexer import Lexeme
from raysponse.formats.spelling.syntax import CallSyntax, ReasoningSyntax
from raysponse.formats.spelling.value_types import Tools


class PhaseParser:
    """Passes through three phases, never backwards: the start, reasoning, and the answer."""

    def __init__(
        self,
        reasoning: ReasoningSyntax | None,
        calls: CallSyntax | None,
        tools: Tools,
        prompt_end: str,
        writer: DeltaWriter,
    ) -> None:
        self.reasoning_tokens = 0
        self._tools = tools
        self._writer = writer
        self._reasoning = reasoning  # None once the answer has begun.
        self._at_start = True
        self._prompt_opened = reasoning is not None and reasoning.is_open_after(prompt_end)
        self._answer = reasoning.answer if reasoning else None  # None once its markers can no longer come.
        self._answer_opened = self._answer is not None and prompt_end.rstrip().endswith(self._answer.open)
        self._dropped = reasoning.dropped if reasoning else ()
        self._call_syntax = calls
        self._call_markers = calls.markers if calls else ()
        self._scanner = CallScanner(calls, tools) if calls else None
        self._tentative: TentativeCalls | None = None
        self._unopened = UnopenedSection(calls, tools) if calls and calls.has_bare_calls else None

    @property
    def extracts(self) -> bool:
        return any((self._scanner, self._reasoning, self._answer, self._dropped))

    def read(self, lexeme: Lexeme) -> None:
        if self._tentative and self._tentative.accept(lexeme):
            return
        if self._tentative:
            self._release(self._tentative)
            self.read(lexeme)
        elif self._reasoning is None:
            self._read_answer(lexeme)
        elif self._at_start:
            self._read_start(lexeme, self._reasoning)
        else:
            self._read_reasoning(lexeme, self._reasoning)

    def end(self, *, cut: bool) -> None:
        if self._tentative and self._tentative.is_real_at_end(cut=cut):
            self.reasoning_tokens += self._tentative.closer_tokens
            for call, arguments in self._tentative.calls:
                self._writer.open(call)
                self._writer.append(arguments.getvalue())
                self._writer.close()
            self._tentative = None
        elif self._tentative:
            self._release(self._tentative)
        if self._unopened:
            self._scan(self._unopened.held)
        if self._scanner:
            found: list[Found] = []
            self._scanner.end(found, cut=cut)
            self._deliver(found, cut=cut)

    def _read_start(self, lexeme: Lexeme, reasoning: ReasoningSyntax) -> None:
        if lexeme.is_marker(*reasoning.openers):
            self._at_start = False
            self.reasoning_tokens += lexeme.tokens
            self._writer.close()
        elif lexeme.text.strip():
            self._at_start = False
            skips_reasoning = reasoning.lone_closer and lexeme.is_marker(*reasoning.closers)
            if not (self._prompt_opened or skips_reasoning):
                self._reasoning = None
            self.read(lexeme)
        elif self._prompt_opened:
            self._read_reasoning(lexeme, reasoning)
        else:
            self._writer.write("message", lexeme.text)

    def _read_reasoning(self, lexeme: Lexeme, reasoning: ReasoningSyntax) -> None:
        if lexeme.kind == "marker" and self._call_syntax and lexeme.text in self._call_syntax.openers:
            self._tentative = TentativeCalls(self._call_syntax, self._tools, reasoning.closers, lexeme)
            return
        self.reasoning_tokens += lexeme.tokens
        if lexeme.is_marker(*reasoning.closers):
            self._writer.begin_answer()
            self._reasoning = None
        else:
            self._writer.write("reasoning", lexeme.text)

    def _release(self, tentative: TentativeCalls) -> None:
        self._tentative = None
        for lexeme in tentative.as_reasoning():
            self.read(lexeme)

    def _read_answer(self, lexeme: Lexeme) -> None:
        if self._take_answer_marker(lexeme):
            return
        if lexeme.kind == "marker" and lexeme.text not in self._call_markers:
            lexeme = Lexeme(lexeme.text)
        ready = self._unopened.read(lexeme) if self._unopened else [lexeme]
        if ready:
            self._scan(ready)

    def _scan(self, lexemes: list[Lexeme]) -> None:
        self._unopened = None
        found: list[Found] = []
        for lexeme in lexemes:
            if self._scanner:
                self._scanner.read(lexeme, found)
            else:
                found.append(lexeme.text)
        self._deliver(found, cut=False)

    def _deliver(self, found: list[Found], *, cut: bool) -> None:
        self._writer.deliver((part for part in found if part not in self._dropped), cut=cut)

    def _take_answer_marker(self, lexeme: Lexeme) -> bool:
        """Whether the lexeme is one of the two markers around the answer, in its place."""
        if self._answer is None:
            return False
        if self._answer_opened:
            if lexeme.is_marker(self._answer.close) and not self._writer.in_call:
                self._answer = None
            return self._answer is None
        if lexeme.is_marker(self._answer.open):
            self._answer_opened = True
            self._scan(self._unopened.held if self._unopened else [])
            self._writer.begin_answer()
        elif lexeme.text.strip():
            self._answer = None
        return self._answer_opened
