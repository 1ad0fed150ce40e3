"""The parsing of a reply that continues a prefill without repeating it."""

import copy
from collections.abc import Sequence
from os.path import commonprefix

from raysponse.core.deltas import Append, Close, Delta, Open
from raysponse.core.job import Finish, Piece
from raysponse.formats.parser.format import State

PLAIN_TEXT = "\uf8ff"  # A character for private use, which continues no marker.


class Continuation:
    """A state that leaves the prefill out of its deltas, also the end of it that the parser holds back at first.

    A call that the prefill began is given whole, since a part of its arguments is of no use.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._held = ""
        self._in_call = False

    @property
    def reasoning_tokens(self) -> int:
        return self._state.reasoning_tokens

    @property
    def extracts(self) -> bool:
        return self._state.extracts

    def begin(self, prefill: str) -> list[Delta]:
        """Reads the prefill. A copy of the state, given some plain text, then shows what is held back."""
        deltas = [delta for delta in self._state.feed([Piece(prefill)], None) if not self._is_text(delta)]
        rest = copy.deepcopy(self._state).feed([Piece(PLAIN_TEXT)], "length")
        self._held = "".join(delta.text for delta in rest if isinstance(delta, Append)).rpartition(PLAIN_TEXT)[0]
        return deltas

    def feed(self, pieces: Sequence[Piece], finish: Finish | None) -> list[Delta]:
        deltas: list[Delta] = []
        for delta in self._state.feed(pieces, finish):
            if isinstance(delta, Close):
                self._held = ""  # It was markup or layout.
            if not (self._is_text(delta) and isinstance(delta, Append)):
                deltas.append(delta)
                continue
            repeated = len(commonprefix([self._held, delta.text]))  # noqa: RUF071 - They are no paths.
            text = delta.text[repeated:]
            self._held = "" if text else self._held[repeated:]
            if text:
                deltas.append(Append(text))
        return deltas

    def _is_text(self, delta: Delta) -> bool:
        """Whether it adds to a message or to reasoning. It must see every delta, in order."""
        if isinstance(delta, Open):
            self._in_call = delta.kind == "call"
        return isinstance(delta, Append) and not self._in_call
