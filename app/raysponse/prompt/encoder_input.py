"""Texts to an encoder's rows, where a special token that a client typed stays text."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from tokenizers import Tokenizer

from raysponse.core.encoding import EncoderInfo, Role, Row
from raysponse.core.limits import MAX_CHARACTERS_PER_TOKEN
from raysponse.core.wire import refuse

BATCH_CHARACTERS = 1 << 18  # Tokenizing takes about 100 bytes of memory for each of them.


class Prompt(NamedTuple):
    """What stands before a text."""

    tokens: list[int]  # The tokenizer's own first ones, and the prompt up to its last special token.
    text: str  # The rest, which is tokenized together with the text.
    length: int  # Of both, in tokens.


class EncoderInput:
    """Puts the model's prompt and special tokens around texts."""

    def __init__(self, info: EncoderInfo) -> None:
        self.tokenizer = Tokenizer.from_str(info.tokenizer)
        self._context_tokens = info.context_tokens
        self._vocabulary_size = info.vocabulary_size
        self.first, self.last = self._frame("a")
        self._prompts = {role: self._split(prompt) for role, prompt in info.prompts.items()}
        if info.task == "rerank":
            self._pair_frame = self._frame("a", "b")
            types = self.tokenizer.encode("a", "b").type_ids
            after_query = len(self._pair_frame[0]) + len(self.tokenizer.encode("a", add_special_tokens=False))
            self._second_segment_offset = types.index(1) - after_query if 1 in types else None
        self.tokenizer.encode_special_tokens = True

    def room(self, role: Role | None) -> int:
        """How many tokens of a text fit."""
        return self._context_tokens - self._prompts[role or ""].length - len(self.last)

    def rows(self, texts: Sequence[str], role: Role | None, limit: int) -> Iterator[tuple[Row, bool]]:
        """Each text's row of at most `limit` tokens, and whether the text was cut for that."""
        prompt = self._prompts[role or ""]
        room = max(1, limit - len(prompt.tokens) - len(self.last))
        prompt_tokens = prompt.length if prompt.length > len(self.first) else 0
        for tokens in self._tokenize([prompt.text + text for text in texts], room):
            yield Row(prompt.tokens + tokens[:room] + self.last, prompt_tokens), len(tokens) > room

    def given(self, inputs: Sequence[list[int]], limit: int) -> Iterator[tuple[Row, bool]]:
        """As `rows`, for token ids. Those of another tokenizer would give a vector that means nothing."""
        for index, tokens in enumerate(inputs):
            end = len(tokens) - len(self.last)
            is_framed = tokens[: len(self.first)] == self.first and tokens[end:] == self.last
            if not (is_framed and min(tokens) >= 0 and max(tokens) < self._vocabulary_size):
                reason = (
                    "These are not the ids that this model's tokenizer gives, with its special tokens. Send text. "
                    "LangChain does so with check_embedding_ctx_length=False."
                )
                refuse(f"input[{index}]", reason)
            yield Row(tokens[: min(end, max(1, limit - len(self.last)))] + self.last), len(tokens) > limit

    def pairs(
        self, query: str, documents: Sequence[str], limit: int, document_limit: int | None = None
    ) -> Iterator[tuple[Row, bool]]:
        """As `rows`. The longer of the two texts is cut first. Cutting to `document_limit` is not reported."""
        first, middle, last = self._pair_frame
        prompt = self._prompts[""]
        first = first + prompt.tokens[len(self.first) :]
        room = max(2, limit - len(first) - len(middle) - len(last))
        [asked] = self._tokenize([prompt.text + query], room)
        for tokens in self._tokenize(documents, room):
            document = tokens[:document_limit]
            head = first + asked[: max(room - len(document), room // 2)]
            body = document[: room + len(first) - len(head)]
            offset = self._second_segment_offset
            row = Row(head + middle + body + last, second_segment=None if offset is None else len(head) + offset)
            yield row, len(asked) + len(document) > room

    def _tokenize(self, texts: Sequence[str], room: int) -> Iterator[list[int]]:
        """Of a text with more than `room` tokens, it may give only a start, which has more too."""
        reach = (room + 1) * MAX_CHARACTERS_PER_TOKEN
        count = max(1, BATCH_CHARACTERS // reach)
        for start in range(0, len(texts), count):
            batch = texts[start : start + count]
            encodings = self.tokenizer.encode_batch_fast([text[:reach] for text in batch], add_special_tokens=False)
            for text, encoding in zip(batch, encodings, strict=True):
                is_enough = len(text) <= reach or len(encoding) > 2 * room
                yield encoding.ids if is_enough else self._tokenize_sparse(text, room, reach)

    def _tokenize_sparse(self, text: str, room: int, reach: int) -> list[int]:
        """For a text with few tokens for its length, such as one that is mostly spaces."""
        while True:
            reach *= 4
            [encoding] = self.tokenizer.encode_batch_fast([text[:reach]], add_special_tokens=False)
            if len(text) <= reach or len(encoding) > 2 * room:
                return list(encoding.ids)

    def _frame(self, text: str, second: str | None = None) -> list[list[int]]:
        """The special tokens that the tokenizer puts before, between and after these texts."""
        encoding = self.tokenizer.encode(text, second)
        frame: list[list[int]] = [[]]
        for place, run in groupby(zip(encoding.sequence_ids, encoding.ids, strict=True), key=lambda pair: pair[0]):
            if place is None:
                frame[-1] = [token for _, token in run]
            else:
                frame.append([])
        return frame

    def _split(self, prompt: str) -> Prompt:
        special = {token for token, added in self.tokenizer.get_added_tokens_decoder().items() if added.special}
        encoding = self.tokenizer.encode(prompt, add_special_tokens=False)
        count = max((place + 1 for place, token in enumerate(encoding.ids) if token in special), default=0)
        rest = prompt[encoding.offsets[count - 1][1] :] if count else prompt
        return Prompt(self.first + encoding.ids[:count], rest, len(self.first) + len(encoding))
