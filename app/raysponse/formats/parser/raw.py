"""Output that is not parsed: every character, whitespace and markup too, in one message."""

from collections.abc import Sequence

from raysponse.core.deltas import Append, Close, Delta, Open
from raysponse.core.job import Finish, Piece


class RawState:
    """The state of a reply that is passed on as it is."""

    reasoning_tokens = 0
    extracts = False

    def __init__(self) -> None:
        self._is_open = False

    def feed(self, pieces: Sequence[Piece], finish: Finish | None) -> list[Delta]:
        deltas: list[Delta] = []
        text = "".join(piece.text for piece in pieces)
        if text and not self._is_open:
            deltas.append(Open("message"))
            self._is_open = True
        if text:
            deltas.append(Append(text))
        if finish and self._is_open:
            deltas.append(Close(complete=finish == "stop"))
        return deltas
