"""Calls written inside reasoning. They are real if they are complete, declared, and the last thing in the output."""

from io import StringIO

from raysponse.core.deltas import Append, Open
from raysponse.formats.parser.calls import CallScanner, Found
from raysponse.formats.readers.lexer import Lexeme
from raysponse.formats.spelling.notations import Elements, Tagged
from raysponse.formats.spelling.syntax import CallSyntax
from raysponse.formats.spelling.value_types import Tools


class TentativeCalls:
    """Call markup inside reasoning, held in both readings until one of them is ruled out."""

    def __init__(self, syntax: CallSyntax, tools: Tools, reasoning_closers: tuple[str, ...], opener: Lexeme) -> None:
        self._scanner = CallScanner(syntax, tools)
        self._raw_value_openers = syntax.openers if isinstance(syntax.arguments, Tagged | Elements) else ()
        self._tools = tools
        self._reasoning_closers = reasoning_closers
        self._complete = False
        self._closer: Lexeme | None = None
        self.calls: list[tuple[Open, StringIO]] = []
        self._text = StringIO()
        self._tokens = 0
        self._from_closer: list[Lexeme] = []
        self.accept(opener)

    @property
    def closer_tokens(self) -> int:
        return self._closer.tokens if self._closer else 0

    def accept(self, lexeme: Lexeme) -> bool:
        """Takes the lexeme. Returns False, and leaves it unread, if it shows that the calls are only reasoning."""
        if not self._fits(lexeme):
            return False
        # Even a closer inside a string ends the reasoning, if the string turns out not to be in a real call.
        if self._from_closer or lexeme.is_marker(*self._reasoning_closers):
            self._from_closer.append(lexeme)
        else:
            self._text.write(lexeme.text)
            self._tokens += lexeme.tokens
        return True

    def is_real_at_end(self, *, cut: bool) -> bool:
        found: list[Found] = []
        self._scanner.end(found, cut=cut)
        # A reader that looked ahead for a value's end gives back the reasoning's closer only now.
        closers = [part for part in found if part in self._reasoning_closers]
        if closers:
            found.remove(closers[0])
        return self._collect(found) and self._complete

    def as_reasoning(self) -> list[Lexeme]:
        """What was held, with its call markup as plain text so that it is not read a second time."""
        return [Lexeme(self._text.getvalue(), "text", self._tokens), *self._from_closer]

    def _fits(self, lexeme: Lexeme) -> bool:
        if self._closer:
            return not lexeme.text.strip()
        if self._from_closer and lexeme.is_marker(*self._raw_value_openers):
            return False  # The model abandoned a value and ended its reasoning. This call is a new one.
        found: list[Found] = []
        self._scanner.read(lexeme, found)
        if lexeme.is_marker(*self._reasoning_closers) and found[-1:] == [lexeme.text]:
            self._closer = lexeme
            return self._collect(found[:-1]) and self._complete
        return self._collect(found)

    def _collect(self, found: list[Found]) -> bool:
        """Keeps the parts of calls. Returns False if there is anything but declared, complete calls."""
        for part in found:
            if isinstance(part, str):
                if part.strip():
                    return False
            elif isinstance(part, Open):
                if part.name not in self._tools:
                    return False
                self.calls.append((part, StringIO()))
                self._complete = False
            elif isinstance(part, Append):
                self.calls[-1][1].write(part.text)
            elif part.complete:
                self._complete = True
            else:
                return False
        return True
