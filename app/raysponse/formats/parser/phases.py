"""Output that passes through three phases, never backwards: its start, reasoning, and the answer."""

from raysponse.formats.parser.calls import Calls, Found
from raysponse.formats.parser.calls_in_reasoning import TentativeCalls
from raysponse.formats.parser.delta_writer import DeltaWriter
from raysponse.formats.readers.lexer import Lexeme
from raysponse.formats.spelling.syntax import CallSyntax, ReasoningSyntax
from raysponse.formats.spelling.value_types import Tools


class Phases:
    def __init__(
        self,
        reasoning: ReasoningSyntax | None,
        calls: CallSyntax | None,
        tools: Tools,
        prompt_end: str,
        items: DeltaWriter,
    ) -> None:
        self.reasoning_tokens = 0
        self._tools = tools
        self._items = items
        self._reasoning = reasoning  # None once the answer has begun.
        self._at_start = True
        self._prompt_opened = reasoning is not None and reasoning.is_open_after(prompt_end)
        self._answer = reasoning.answer if reasoning else None  # None once its markers can no longer come.
        self._answer_opened = False
        self._syntax = calls
        self._call_markers = calls.markers if calls else ()
        self._calls = Calls(calls, tools) if calls else None
        self._draft: TentativeCalls | None = None

    @property
    def extracts(self) -> bool:
        return any((self._calls, self._reasoning, self._answer))

    def read(self, lexeme: Lexeme) -> None:
        if self._draft:
            if self._draft.accept(lexeme):
                return
            self._release(self._draft)
        if self._reasoning is None:
            self._read_answer(lexeme)
        elif self._at_start:
            self._read_start(lexeme, self._reasoning)
        else:
            self._read_reasoning(lexeme, self._reasoning)

    def end(self, *, cut: bool) -> None:
        if self._draft and self._draft.is_real_at_end(cut=cut):
            self.reasoning_tokens += self._draft.closer_tokens
            for call, arguments in self._draft.calls:
                self._items.open(call)
                self._items.append(arguments.getvalue())
                self._items.close()
            self._draft = None
        elif self._draft:
            self._release(self._draft)
        if self._calls:
            found: list[Found] = []
            self._calls.end(found, cut=cut)
            self._items.deliver(found, cut=cut)

    def _read_start(self, lexeme: Lexeme, reasoning: ReasoningSyntax) -> None:
        if lexeme.is_marker(*reasoning.openers):
            self._at_start = False
            self.reasoning_tokens += lexeme.tokens
        elif lexeme.text.strip():
            self._at_start = False
            self._reasoning = reasoning if self._prompt_opened else None
            self.read(lexeme)
        elif self._prompt_opened:
            self.reasoning_tokens += lexeme.tokens

    def _read_reasoning(self, lexeme: Lexeme, reasoning: ReasoningSyntax) -> None:
        if lexeme.kind == "marker" and self._syntax and lexeme.text in self._syntax.openers:
            self._draft = TentativeCalls(self._syntax, self._tools, reasoning.closers, lexeme)
            return
        self.reasoning_tokens += lexeme.tokens
        if lexeme.is_marker(*reasoning.closers):
            self._items.close()
            self._reasoning = None
        else:
            self._items.write("reasoning", lexeme.text)

    def _release(self, draft: TentativeCalls) -> None:
        self._draft = None
        for lexeme in draft.as_reasoning():
            self.read(lexeme)

    def _read_answer(self, lexeme: Lexeme) -> None:
        if self._drops_answer_marker(lexeme):
            return
        if self._calls is None:
            self._items.write("message", lexeme.text)
            return
        if lexeme.kind == "marker" and lexeme.text not in self._call_markers:
            lexeme = Lexeme(lexeme.text)
        found: list[Found] = []
        self._calls.read(lexeme, found)
        self._items.deliver(found, cut=False)

    def _drops_answer_marker(self, lexeme: Lexeme) -> bool:
        if self._answer is None:
            return False
        if self._answer_opened:
            if lexeme.is_marker(self._answer.close) and not self._items.in_call:
                self._answer = None
            return self._answer is None
        self._answer_opened = lexeme.is_marker(self._answer.open)
        if not self._answer_opened and lexeme.text.strip():
            self._answer = None
        return self._answer_opened
