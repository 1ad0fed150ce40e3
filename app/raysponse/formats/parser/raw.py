"""Output that is not parsed: every character, whitespace and markup too, in one message."""

from collections.abc import Sequence

from raysponse.core.deltas import Append, Close, Delta, Open
from raysponse.core.job import Finish, Piece


class RawState:
    reasoning_tokens = 0
    extracts = False

    def __init__(self) -> None:
        self._is_open = False

    def feed(self, pieces: Sequence[Piece], finish: Finish | None) -> list[Delta]:
        deltas: list[Delta] = []
        if text := "".join(piece.text for piece in pieces):
            deltas += [Append(text)] if self._is_open else [Open("message"), Append(text)]
            self._is_open = True
        return [*deltas, Close(complete=finish == "stop")] if finish and self._is_open else deltas
