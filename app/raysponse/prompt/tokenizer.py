"""Text to tokens, where a control token that a client typed stays text.

Client text is escaped before it meets the template: a filler goes into each control token, so that the tokenizer
doesn't recognize it. The tokenizer's own normalizer then removes the filler, and the rest is tokenized as usual.
"""

import json
import re
import threading
from array import array
from collections.abc import Collection
from typing import Any

from cachetools import LRUCache
from tokenizers import AddedToken, Tokenizer, normalizers

FILLER = "Qx7EscapeZv"  # Letters and digits pass unchanged through a template's tojson, repr and escaping.
TAG_EDGE = FILLER * 2  # Around our own tags in a prompt. Escaping splits any filler, so no client can write one.
CONTROL_STARTS = "<[]｜"

# Templates act on these, and delete them, wherever they stand in a system message. Only a whole word means the switch.
SWITCH_IN_A_WORD = r"(?<=\S)/(?=(?:no_)?think)|/(?=(?:no_)?think\S)|/(?=system_override)"

CACHED_TOKENS = 4 << 20  # About 32 MB, with their text.
ENTRY_TOKENS = 32  # What a cache entry costs by itself.


class PromptTokenizer:
    """A model's tokenizer, changed so that text can be escaped. It takes over the tokenizer that it is given.

    A control token is an added token that is special, or that the template or one of the markers spells.
    Added tokens past the end of the model's embedding are removed, so that their text is ordinary text.
    """

    def __init__(
        self, tokenizer: Tokenizer, template: str, markers: Collection[str], embedding_size: int | None = None
    ) -> None:
        self.size: int = tokenizer.get_vocab_size()
        if embedding_size:
            self.size = min(self.size, embedding_size)
        self.past_embedding = {
            token.content: token_id
            for token_id, token in tokenizer.get_added_tokens_decoder().items()
            if token_id >= self.size
        }
        if self.past_embedding:
            tokenizer = _without_added_tokens(tokenizer, self.past_embedding)

        spelled = "\n".join([template, *markers])
        added = tokenizer.get_added_tokens_decoder()
        controls = {token_id: token for token_id, token in added.items() if _is_control(token, spelled)}
        self.controls = {token_id: token.content for token_id, token in controls.items()}
        self.special_ids = {token.content: token_id for token_id, token in added.items() if token.special}

        _drop_filler_when_normalizing(tokenizer, controls.values())
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self._segments = SegmentEncoder(tokenizer, [token for token in controls.values() if token.content in spelled])

        # Templates cut messages at some markers, whether or not those are tokens.
        tags = [marker for marker in markers if marker.startswith("<")]
        first_characters = _first_character_patterns({FILLER, *tags, *self.controls.values()})
        self._before_filler = re.compile("|".join([*first_characters, SWITCH_IN_A_WORD]))

    def escape(self, value: Any) -> Any:
        """Escapes a string, or every string in a JSON value."""
        if isinstance(value, str):
            return self._before_filler.sub(rf"\g<0>{FILLER}", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.escape(inner) for inner in value]
        return value

    def encode(self, escaped: str, add_special_tokens: bool = False) -> list[int]:
        if not add_special_tokens:
            return self._segments.encode(escaped)
        (encoding,) = self._tokenizer.encode_batch_fast([escaped])  # The batch form frees the GIL.
        return list(encoding.ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def token_text(self, token: int) -> str:
        """One token's text. It is decoded after another token, or SentencePiece would drop its leading space."""
        lead = self.encode("a")
        return self.decode([*lead, token]).removeprefix(self.decode(lead))


class SegmentEncoder:
    """Tokenizes a prompt in segments cut at control tokens, and caches them, so a new turn costs only its own text."""

    def __init__(self, tokenizer: Tokenizer, controls: Collection[AddedToken]) -> None:
        added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        borders = [re.escape(token.content) for token in controls if _always_cuts(token, added)]
        # A segment starts with its control token, since some tokenizers treat the very start of a text differently.
        self._before_border = re.compile(f"(?={'|'.join(borders)})" if borders else "(?!)")
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._cache: LRUCache[str, array[int]] = LRUCache(CACHED_TOKENS, lambda tokens: len(tokens) + ENTRY_TOKENS)

    def encode(self, text: str) -> list[int]:
        segments = self._before_border.split(text)
        with self._lock:
            found = {segment: self._cache[segment] for segment in segments if segment in self._cache}
        missing = list(set(segments) - found.keys())
        encodings = self._tokenizer.encode_batch_fast(missing, add_special_tokens=False)  # This form frees the GIL.
        new = {segment: array("I", encoding.ids) for segment, encoding in zip(missing, encodings, strict=True)}
        with self._lock:
            self._cache.update((segment, tokens) for segment, tokens in new.items() if len(tokens) < CACHED_TOKENS // 2)
        found |= new
        whole = array("I")
        for segment in segments:
            whole += found[segment]
        return whole.tolist()


def escape_filler(text: str) -> str:
    """Escapes only the filler itself, for text whose control tokens count."""
    return text.replace(FILLER, FILLER[0] + FILLER + FILLER[1:])


def unescape(text: str) -> str:
    return text.replace(FILLER, "")


def _is_control(token: AddedToken, spelled: str) -> bool:
    return bool(token.special or (token.content[0] in CONTROL_STARTS and token.content in spelled))


def _without_added_tokens(tokenizer: Tokenizer, contents: Collection[str]) -> Tokenizer:
    """A copy that lacks these added tokens. The library can't remove one in place."""
    description = json.loads(tokenizer.to_str())
    description["added_tokens"] = [token for token in description["added_tokens"] if token["content"] not in contents]
    return Tokenizer.from_str(json.dumps(description))


def _drop_filler_when_normalizing(tokenizer: Tokenizer, controls: Collection[AddedToken]) -> None:
    # A control token that was matched after normalizing would be whole again by then.
    matched_first = [
        AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, special=token.special, normalized=False)
        for token in controls
        if token.normalized
    ]
    tokenizer.add_tokens(matched_first)
    own_steps = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(FILLER, ""), *own_steps])


def _always_cuts(token: AddedToken, added: Collection[str]) -> bool:
    """Whether a text can be cut before this token: not if it takes spaces, or another token could run into it."""
    starts = tuple(token.content[:length] for length in range(1, len(token.content)))
    overlaps = any(token.content in other[1:] or other.endswith(starts) for other in added)
    return not (token.lstrip or token.single_word or overlaps)


def _first_character_patterns(words: Collection[str]) -> list[str]:
    """Patterns that match the first character of each word wherever the word stands, in overlaps too."""
    tails: dict[str, list[str]] = {}
    for word in words:
        if len(word) > 1:
            tails.setdefault(word[0], []).append(re.escape(word[1:]))
    return [f"{re.escape(head)}(?={'|'.join(rest)})" for head, rest in tails.items()]
