"""The way into the parser: a model's `Format` starts each reply's `State`, from its family or a plugin's class."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from raysponse.core.deltas import Append, Close, Delta, Open
from raysponse.core.job import Finish, Piece
from raysponse.formats.parser.state import Schemas, start
from raysponse.formats.spelling.family import Family


class Parser(Protocol):
    """A plugin's parser. It is made for each reply from the tools' schemas, and pickled between any two calls."""

    def feed(self, text: str, finish: Finish | None) -> list[Delta]:
        """Reads more of the answer. The last call has `finish`, and must close the open item."""


class State(Protocol):
    """What the ingress keeps of a reply's parsing."""

    @property
    def reasoning_tokens(self) -> int: ...

    @property
    def extracts(self) -> bool: ...

    def feed(self, pieces: Sequence[Piece], finish: Finish | None) -> list[Delta]: ...


@dataclass(frozen=True)
class Format:
    """How a model's output is read: by its family, or by a class for all that follows the family's reasoning."""

    family: Family
    custom: Callable[[Schemas], Parser] | None = None

    def start(
        self, tools: Schemas, prompt_end: str, marker_tokens: Mapping[str, int], *, verbatim: bool = False
    ) -> State:
        """A new reply's state. With `verbatim`, a grammar decides the answer, so none of its whitespace is layout."""
        if self.custom is None:
            return start(self.family, tools, prompt_end, marker_tokens, verbatim=verbatim)
        reasoning = start(replace(self.family, calls=None), {}, prompt_end, marker_tokens, verbatim=verbatim)
        return CustomState(reasoning, self.custom(tools))


class CustomState:
    """The parsing of one reply, whose reasoning the family reads and whose answer a plugin's parser reads."""

    extracts = True

    def __init__(self, reasoning: State, answer: Parser) -> None:
        self._reasoning = reasoning
        self._answer = answer
        self._in_answer = False

    @property
    def reasoning_tokens(self) -> int:
        return self._reasoning.reasoning_tokens

    def feed(self, pieces: Sequence[Piece], finish: Finish | None) -> list[Delta]:
        deltas: list[Delta] = []
        text = ""
        for delta in self._reasoning.feed(pieces, finish):
            match delta:
                case Open(kind="message"):
                    self._in_answer = True
                case Append() if self._in_answer:
                    text += delta.text
                case Close() if self._in_answer:
                    pass
                case _:
                    deltas.append(delta)
        if text or finish:
            deltas += self._answer.feed(text, finish)
        return deltas
