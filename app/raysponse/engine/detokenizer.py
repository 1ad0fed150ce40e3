"""One sequence's tokens as text, up to the first stop string or stop token in its answer."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from raysponse.core.job import Budget, CallMarkup, Piece
from raysponse.engine.calls import CallTracker
from raysponse.engine.interface import Sampled
from raysponse.engine.reasoning import Phase, ReasoningTracker

CONTEXT_TOKENS = 4  # Whether a token starts with a space can depend on those before it.
# These decoders spell a token alike wherever it stands, but at the start of the text or inside a character.
PLAIN_DECODERS = {"ByteLevel", "Metaspace", "Sequence", "Replace", "ByteFallback", "Fuse", "Strip"}
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class TokenTexts(dict[int, str]):
    """The text of each token that is whole characters, and "" for any other. It fills as tokens are looked up."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        description = tokenizer.decoder.__getstate__().decode() if tokenizer.decoder else '"type":"None"'
        self._is_plain = set(re.findall(r'"type":"(\w+)"', description)) <= PLAIN_DECODERS

    def __missing__(self, token: int) -> str:
        once, twice = (self._tokenizer.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        is_bytes = "\ufffd" in twice or BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or "")
        self[token] = twice.removeprefix(once) if self._is_plain and not is_bytes else ""
        return self[token]


_token_texts = lru_cache(maxsize=4)(TokenTexts)


class TextStream:
    """The text that each further token completes. Most are looked up, which is ten times as fast as decoding."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._texts = _token_texts(tokenizer)
        self._decoding: DecodeStream | None = DecodeStream(list(context), skip_special_tokens=False)
        self._last_whole = 0

    def step(self, token: int) -> str:
        text = self._texts[token]
        if text and self._decoding is None:
            self._last_whole = token
            return text
        decoding = self._decoding or DecodeStream([self._last_whole], skip_special_tokens=False)
        decoded = decoding.step(self._tokenizer, token) or ""
        self._decoding = None if text and decoded else decoding
        self._last_whole = token
        return decoded


class Detokenizer:
    """Turns tokens into pieces of text, and finds where the text stops.

    It holds back whole pieces while they may begin a stop string, so text never leaves without its token.
    `budget` spells the model's reasoning, and `calls` its calls. Without them, all of the output is the answer.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stop: Sequence[str],
        resumed: Sequence[int] = (),
        stop_tokens: Collection[int] = (),
        budget: Budget | None = None,
        calls: CallMarkup | None = None,
    ) -> None:
        self._stop = stop
        self._stop_tokens = stop_tokens
        self._can_stop = bool(stop or stop_tokens)
        self._reasoning = ReasoningTracker(budget, tokenizer, prompt) if budget and self._can_stop else None
        self._calls = CallTracker(calls) if calls and self._can_stop else None
        self._stream = TextStream(tokenizer, prompt[-CONTEXT_TOKENS:])
        self._held: list[Piece] = []
        self.stopped = False
        self.stop_string: str | None = None
        # The last may be part of a character. None of them begins a stop string, or it would have been held back.
        for token in resumed:
            self._decode(token)

    def add(self, sampled: Sampled) -> list[Piece]:
        """The pieces that can leave now."""
        if not self._can_stop:
            return [Piece(self._stream.step(sampled.token), sampled.token, sampled.logprobs, sampled.mu)]
        was_answering = self._reasoning is None or self._reasoning.phase is Phase.ANSWER
        was_answering &= not (self._calls and self._calls.in_call)
        piece = Piece(self._decode(sampled.token), sampled.token, sampled.logprobs, sampled.mu)
        self._held.append(piece)
        text = self._held_text()
        if was_answering and sampled.token in self._stop_tokens:
            self._stop_at(len(text) - len(piece.text), None)
            return self.flush()
        answer_start = max(self._after_reasoning(text), self._after_calls(text))
        decided = text[: max(0, len(text) - self._calls.undecided_length)] if self._calls else text
        self._find_stop(decided, answer_start)
        if self.stopped:
            return self.flush()
        safe = len(text) - self._reasoning.undecided_length if self._reasoning else len(text)
        safe = min(safe, len(decided))
        for stop in self._stop:
            safe = min(safe, _partial_start(decided, stop, answer_start))
        return self._release(safe)

    def flush(self) -> list[Piece]:
        """All that is held back, once the output has ended. What could have become a marker is the answer after all."""
        if not self.stopped:
            text = self._held_text()
            undecided = self._reasoning.undecided_length if self._reasoning else 0
            self._find_stop(text, max(self._after_reasoning(text) - undecided, self._after_calls(text)))
        pieces = self._held
        self._held = []
        return pieces

    def _decode(self, token: int) -> str:
        text = self._stream.step(token)
        was_reasoning = self._is_reasoning()
        if self._reasoning:
            self._reasoning.add(token, text)
        if self._calls and self._is_reasoning():
            self._calls.forget()
        elif self._calls:
            self._calls.add(token, text[self._after_reasoning(text) :] if was_reasoning else text)
        return text

    def _is_reasoning(self) -> bool:
        return self._reasoning is not None and self._reasoning.phase is Phase.REASONING

    def _after_reasoning(self, text: str) -> int:
        """Where the answer begins in the output's last `text`."""
        return max(0, len(text) - self._reasoning.answer_length) if self._reasoning else 0

    def _after_calls(self, text: str) -> int:
        return max(0, len(text) - self._calls.text_length) if self._calls else 0

    def _held_text(self) -> str:
        return "".join([piece.text for piece in self._held])

    def _find_stop(self, text: str, answer_start: int) -> None:
        """Stops at the earliest stop string or stop token in the answer, if there is one."""
        first = self._find_stop_token(answer_start) if self._stop_tokens else -1
        stop_string = None
        for stop in self._stop:
            position = text.find(stop, answer_start)
            if position >= 0 and (first < 0 or position < first):
                first = position
                stop_string = stop
        if first >= 0:
            self._stop_at(first, stop_string)

    def _find_stop_token(self, answer_start: int) -> int:
        """Where the first held one that reaches into the answer begins, or -1."""
        position = 0
        for piece in self._held:
            if piece.token in self._stop_tokens and position + len(piece.text) > answer_start:
                return position
            position += len(piece.text)
        return -1

    def _stop_at(self, position: int, stop_string: str | None) -> None:
        self.stopped = True
        self.stop_string = stop_string
        for index, piece in enumerate(self._held):
            self._held[index] = piece._replace(text=piece.text[:position])
            position = max(0, position - len(piece.text))

    def _release(self, characters: int) -> list[Piece]:
        """The whole pieces within the first so many characters."""
        released = []
        while self._held and len(self._held[0].text) <= characters:
            characters -= len(self._held[0].text)
            released.append(self._held.pop(0))
        return released


def _partial_start(text: str, stop: str, earliest: int) -> int:
    """Where the longest ending of the text that could grow into `stop` begins."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
