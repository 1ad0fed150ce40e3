"""Which tokens make up a delta's text. The parser drops markup and layout, so they are found again by their text."""

from collections.abc import Callable, Iterable

from raysponse.core.job import Piece
from raysponse.core.wire import JsonDict

FLOOR = -9999.0  # JSON has no infinity.


class LogprobLedger:
    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = token_bytes
        self._pieces: list[Piece] = []

    def add(self, pieces: Iterable[Piece]) -> None:
        self._pieces += pieces

    def take(self, text: str) -> list[JsonDict]:
        """The entries for `text`. Tokens before it are forgotten, and none is given twice."""
        start = "".join(piece.text for piece in self._pieces).find(text)
        if start < 0:
            return []
        entries, at, used = [], 0, 0
        for piece in self._pieces:
            if at >= start + len(text):
                break
            at, used = at + len(piece.text), used + 1
            if piece.logprobs and piece.token is not None and (at > start or (at == start and not piece.text)):
                top = [self._entry(*alternative) for alternative in piece.logprobs.top]
                entries.append(self._entry(piece.token, piece.logprobs.own) | {"top_logprobs": top})
        surplus = at - start - len(text)
        self._pieces[:used] = [Piece(self._pieces[used - 1].text[-surplus:])] if surplus else []
        return entries

    def _entry(self, token: int, logprob: float) -> JsonDict:
        data = self._token_bytes(token)
        return {"token": data.decode(errors="replace"), "bytes": list(data), "logprob": max(logprob, FLOOR)}
