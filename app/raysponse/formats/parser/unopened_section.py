"""Finds a section of calls whose opener the model left out, where the calls have no marker of their own."""

from raysponse.core.deltas import Open
from raysponse.formats.parser.calls import CallScanner, Found
from raysponse.formats.readers.lexer import Lexeme
from raysponse.formats.spelling.syntax import CallSyntax
from raysponse.formats.spelling.value_types import Tools


class UnopenedSection:
    """Holds the start of an answer for as long as it reads as calls to declared tools.

    Only the section's closer shows that they are calls. Without it, the same text may be a plain answer.
    """

    def __init__(self, syntax: CallSyntax, tools: Tools) -> None:
        self._opener = Lexeme(syntax.outer.open, "marker")
        self._closer = syntax.outer.close
        self._tools = tools
        self._trial = CallScanner(syntax, tools)
        self._trial.read(self._opener, [])
        self._has_call = False
        self.held: list[Lexeme] = []

    def read(self, lexeme: Lexeme) -> list[Lexeme] | None:
        """None while it can't be told. Then all that was held, after the missing opener if it is a section."""
        self.held.append(lexeme)
        found: list[Found] = []
        self._trial.read(lexeme, found)
        for part in found:
            if isinstance(part, str) or (isinstance(part, Open) and part.name not in self._tools):
                return self.held
            self._has_call |= isinstance(part, Open)
        if self._has_call and lexeme.is_marker(self._closer):
            return [self._opener, *self.held]
        return None
