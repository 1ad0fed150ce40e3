"""Which tokens make up a delta's text. The parser drops markup and layout, so they are found again by their text."""

from collections.abc import Callable, Iterable, Sequence

from raysponse.core.job import Logprobs, Piece
from raysponse.service.output.events import TokenLogprob

FLOOR = -9999.0  # JSON has no infinity.


class LogprobAligner:
    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = token_bytes
        self._pieces: list[Piece] = []

    def add(self, pieces: Iterable[Piece]) -> None:
        self._pieces += pieces

    def take(self, text: str) -> tuple[TokenLogprob, ...]:
        """The tokens of `text`. Those before it are forgotten, and none is given twice."""
        start = "".join(piece.text for piece in self._pieces).find(text)
        if start < 0:
            return ()
        end = start + len(text)
        tokens = []
        offset = 0
        used = 0
        for piece in self._pieces:
            if offset >= end:
                break
            offset += len(piece.text)
            used += 1
            is_inside = offset > start or (offset == start and not piece.text)
            if is_inside and piece.logprobs and piece.token is not None:
                tokens.append(self._scored(piece.token, piece.logprobs))
        surplus = offset - end
        self._pieces[:used] = [Piece(self._pieces[used - 1].text[-surplus:])] if surplus else []
        return tuple(tokens)

    def of_prompt(self, prompt: Sequence[int], logprobs: Sequence[Logprobs]) -> tuple[TokenLogprob, ...]:
        first = TokenLogprob(self._token_bytes(prompt[0]), None)
        return first, *map(self._scored, prompt[1:], logprobs)

    def _scored(self, token: int, logprobs: Logprobs) -> TokenLogprob:
        top = tuple(TokenLogprob(self._token_bytes(other), max(logprob, FLOOR)) for other, logprob in logprobs.top)
        return TokenLogprob(self._token_bytes(token), max(logprobs.own, FLOOR), top)
