"""One sequence's tokens as text, up to its first stop string."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from raysponse.core.job import Piece
from raysponse.engine.interface import Sampled

CONTEXT_TOKENS = 4  # Whether a token starts with a space can depend on those before it.


class Detokenizer:
    """Holds back whole pieces while they may begin a stop string, so text never leaves without its token."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str], resumed: Sequence[int] = ()
    ) -> None:
        self._tokenizer, self._stop = tokenizer, stop
        self._stream = DecodeStream(list(prompt[-CONTEXT_TOKENS:]), skip_special_tokens=False)
        for token in resumed:  # The last may be part of a character. None begins a stop string, or it had been held.
            self._stream.step(tokenizer, token)
        self._held: list[Piece] = []
        self.stopped = False

    def add(self, sampled: Sampled) -> list[Piece]:
        own_text = self._stream.step(self._tokenizer, sampled.token) or ""
        self._held.append(Piece(own_text, sampled.token, sampled.logprobs, sampled.mu))
        if not self._stop:
            return self.flush()
        text = "".join(piece.text for piece in self._held)
        if starts := [text.index(stop) for stop in self._stop if stop in text]:
            self.stopped = True
            self._cut(min(starts))
            return self.flush()
        return self._release(min((_partial_start(text, stop) for stop in self._stop), default=len(text)))

    def flush(self) -> list[Piece]:
        pieces, self._held = self._held, []
        return pieces

    def _cut(self, characters: int) -> None:
        for index, piece in enumerate(self._held):
            self._held[index] = piece._replace(text=piece.text[:characters])
            characters = max(0, characters - len(piece.text))

    def _release(self, characters: int) -> list[Piece]:
        released = []
        while self._held and (characters := characters - len(self._held[0].text)) >= 0:
            released.append(self._held.pop(0))
        return released


def _partial_start(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
