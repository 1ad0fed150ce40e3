"""The parser for every family: pieces of output in, deltas out, and a small state that can be pickled between.

pieces -> Lexer -> PhaseParser or ChannelParser -> DeltaWriter -> deltas
                     `- CallScanner -> a Reader for each call
"""

from collections.abc import Mapping, Sequence
from typing import Any

from raysponse.core.deltas import Delta
from raysponse.core.job import Finish, Piece
from raysponse.formats.parser.channels import ChannelParser
from raysponse.formats.parser.delta_writer import DeltaWriter
from raysponse.formats.parser.phases import PhaseParser
from raysponse.formats.readers.lexer import Lexer
from raysponse.formats.spelling.family import Family
from raysponse.formats.spelling.notations import Elements, JsonObject, Notation, Tagged
from raysponse.formats.spelling.value_types import Signature, parameter_types, type_graph

Schemas = Mapping[str, Mapping[str, Any]]  # Each tool's parameters, by the tool's name.


class ParserState:
    """The parsing of one reply."""

    def __init__(
        self, family: Family, schemas: Schemas, prompt_end: str, marker_tokens: Mapping[str, int], *, verbatim: bool
    ) -> None:
        calls = family.calls if schemas else None
        tools = {name: _signature(schema, calls.arguments) for name, schema in schemas.items() if calls}
        self._writer = DeltaWriter(verbatim=verbatim)
        self._parser: PhaseParser | ChannelParser
        if family.channels:
            markers = family.channels.markers + (calls.markers if calls and calls.section else ())
            self._parser = ChannelParser(family.channels, calls, tools, prompt_end, self._writer)
        else:
            markers = tuple(marker for syntax in (family.reasoning, calls) if syntax for marker in syntax.markers)
            self._parser = PhaseParser(family.reasoning, calls, tools, prompt_end, self._writer)
        self._lexer = Lexer(markers, marker_tokens)

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens

    @property
    def extracts(self) -> bool:
        """Whether the rest of the output can be anything but message text."""
        return self._parser.extracts

    def feed(self, pieces: Sequence[Piece], finish: Finish | None) -> list[Delta]:
        for piece in pieces:
            for lexeme in self._lexer.split(piece):
                self._parser.read(lexeme)
        if finish:
            cut = finish == "length"
            self._parser.read(self._lexer.end())
            self._parser.end(cut=cut)
            self._writer.finish(complete=not cut)
        return self._writer.take()


def start(
    family: Family, tools: Schemas, prompt_end: str, marker_tokens: Mapping[str, int] = {}, *, verbatim: bool = False
) -> ParserState:
    """A new reply's state. With no tools, call markup is text. With `verbatim`, the answer is not trimmed.

    `marker_tokens` has the markers that are one token. In pieces with ids, those count only when they come as it.
    """
    return ParserState(family, tools, prompt_end, marker_tokens, verbatim=verbatim)


def advance(
    state: ParserState, pieces: Sequence[Piece], finish: Finish | None = None
) -> tuple[ParserState, list[Delta]]:
    """Feeds `state` in place, and returns it for the caller who sent a copy to another process."""
    return state, state.feed(pieces, finish)


def _signature(schema: Mapping[str, Any], notation: Notation) -> Signature:
    """Only what the notation's reader needs, since the state travels with every call to the parser."""
    if isinstance(notation, Elements):
        return Signature({}, type_graph(schema))
    if isinstance(notation, Tagged | JsonObject):
        return Signature(parameter_types(schema))
    return Signature({})
