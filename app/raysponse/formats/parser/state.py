"""The one driver for every family: pieces of output in, deltas out, and a small state that can be pickled between.

pieces ── Lexer ──> text and markers ── Phases, or Messages for Harmony ──> Items ──> deltas
                                          └── Calls ── a Reader for each; in a Draft, if inside reasoning
"""

from collections.abc import Mapping, Sequence
from typing import Any

from raysponse.core.deltas import Delta
from raysponse.core.job import Finish, Piece
from raysponse.formats.parser.delta_writer import DeltaWriter
from raysponse.formats.parser.harmony import Messages
from raysponse.formats.parser.phases import Phases
from raysponse.formats.readers.lexer import Lexer
from raysponse.formats.spelling.family import Family
from raysponse.formats.spelling.notations import Tagged
from raysponse.formats.spelling.value_types import parameter_types


class ParserState:
    def __init__(
        self,
        family: Family,
        schemas: Mapping[str, Mapping[str, Any]],
        prompt_end: str,
        marker_tokens: Mapping[str, int],
    ) -> None:
        reasoning, calls = family.reasoning, family.calls if schemas else None
        is_typed = calls is not None and isinstance(calls.arguments, Tagged)
        tools = {name: parameter_types(schema) if is_typed else {} for name, schema in schemas.items() if calls}
        self._items = DeltaWriter()
        self._output: Phases | Messages
        if frame := (reasoning and reasoning.channels) or (family.calls and family.calls.channels):
            self._lexer = Lexer(frame.markers, marker_tokens)
            self._output = Messages(frame, tools, prompt_end, self._items)
        else:
            markers = tuple(marker for syntax in (reasoning, calls) if syntax for marker in syntax.markers)
            self._lexer = Lexer(markers, marker_tokens)
            self._output = Phases(reasoning, calls, tools, prompt_end, self._items)

    @property
    def reasoning_tokens(self) -> int:
        return self._output.reasoning_tokens

    @property
    def extracts(self) -> bool:
        """Whether the rest of the output can be anything but message text."""
        return self._output.extracts

    def feed(self, pieces: Sequence[Piece], finish: Finish | None) -> list[Delta]:
        for piece in pieces:
            for lexeme in self._lexer.split(piece):
                self._output.read(lexeme)
        if finish:
            self._output.read(self._lexer.end())
            self._output.end(cut=finish == "length")
            self._items.close(complete=finish != "length")
        return self._items.take()


def start(
    family: Family, tools: Mapping[str, Mapping[str, Any]], prompt_end: str, marker_tokens: Mapping[str, int] = {}
) -> ParserState:
    """`tools` maps names to parameter schemas; with none, call markup is text.

    `marker_tokens` has the markers that are one token. In pieces with ids, those count only when they come as it.
    """
    return ParserState(family, tools, prompt_end, marker_tokens)


def advance(
    state: ParserState, pieces: Sequence[Piece], finish: Finish | None = None
) -> tuple[ParserState, list[Delta]]:
    """Changes `state` in place, and returns it for the caller who sent a copy to another process."""
    return state, state.feed(pieces, finish)
