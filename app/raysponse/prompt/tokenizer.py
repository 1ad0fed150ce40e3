"""Text to tokens, where a control token that a client typed stays text.

Client text is shielded before it meets the template: a filler goes into each control token, so that the tokenizer
doesn't recognize it. The tokenizer's own normalizer then removes the filler, and the rest is tokenized as ever.
"""

import re
import threading
from array import array
from collections.abc import Collection
from typing import Any

from cachetools import LRUCache
from tokenizers import AddedToken, Tokenizer, normalizers

CACHED_TOKENS = 4 << 20  # About 32 MB, with their text.
ENTRY_TOKENS = 32  # What an entry costs by itself.


class SegmentEncoder:
    def __init__(self, tokenizer: Tokenizer, controls: Collection[AddedToken]) -> None:
        added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        borders = [re.escape(token.content) for token in controls if _always_cuts(token, added)]
        # A segment starts with its control token, since some tokenizers treat the very start of a text differently.
        self._before_border = re.compile(f"(?={'|'.join(borders)})" if borders else "(?!)")
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._known: LRUCache[str, array[int]] = LRUCache(CACHED_TOKENS, lambda tokens: len(tokens) + ENTRY_TOKENS)

    def encode(self, text: str) -> list[int]:
        segments = self._before_border.split(text)
        with self._lock:
            found = {segment: self._known[segment] for segment in segments if segment in self._known}
        missing = list(set(segments) - found.keys())
        encodings = self._tokenizer.encode_batch_fast(missing, add_special_tokens=False)  # This form frees the GIL.
        new = {segment: array("I", encoding.ids) for segment, encoding in zip(missing, encodings, strict=True)}
        with self._lock:
            self._known.update((segment, tokens) for segment, tokens in new.items() if len(tokens) < CACHED_TOKENS // 2)
        found |= new
        whole = array("I")
        for segment in segments:
            whole += found[segment]
        return whole.tolist()


def _always_cuts(token: AddedToken, added: Collection[str]) -> bool:
    """Not if it takes the spaces before it, or if another added token could run into it."""
    starts = tuple(token.content[:length] for length in range(1, len(token.content)))
    overlaps = any(token.content in other[1:] or other.endswith(starts) for other in added)
    return not (token.lstrip or token.single_word or overlaps)


FILLER = "Qx7ShieldZv"  # Letters and digits pass unchanged through a template's tojson, repr and escaping.
CONTROL_STARTS = "<[]｜"

# Templates act on these, and delete them, wherever they stand in a system message. Only a whole word means the switch.
SWITCH_IN_A_WORD = r"(?<=\S)/(?=(?:no_)?think)|/(?=(?:no_)?think\S)|/(?=system_override)"


class PromptTokenizer:
    def __init__(self, tokenizer: Tokenizer, template: str, markers: Collection[str]) -> None:
        """Takes the tokenizer over. A control token is special, or is written by the template or in a marker."""
        written = "\n".join([template, *markers])
        added = tokenizer.get_added_tokens_decoder().values()
        controls = [
            one for one in added if one.special or (one.content[0] in CONTROL_STARTS and one.content in written)
        ]
        tokenizer.add_tokens([_matched_before_normalizing(token) for token in controls if token.normalized])
        rest = [tokenizer.normalizer] if tokenizer.normalizer is not None else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(FILLER, ""), *rest])
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self._segments = SegmentEncoder(tokenizer, [token for token in controls if token.content in written])
        self.controls = frozenset(tokenizer.token_to_id(token.content) for token in controls)
        self.size: int = tokenizer.get_vocab_size()
        # Templates cut messages at some markers, whether or not those are tokens.
        tags = [marker for marker in markers if marker.startswith("<")]
        first_characters = _first_characters({FILLER, *tags, *(token.content for token in controls)})
        self._before_filler = re.compile("|".join([*first_characters, SWITCH_IN_A_WORD]))

    def escape(self, value: Any) -> Any:
        """Shield a string, or every string in a JSON value."""
        if isinstance(value, str):
            return self._before_filler.sub(rf"\g<0>{FILLER}", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(inner) for key, inner in value.items()}
        return [self.escape(inner) for inner in value] if isinstance(value, list) else value

    def encode(self, shielded: str, add_special_tokens: bool = False) -> list[int]:
        if not add_special_tokens:
            return self._segments.encode(shielded)
        (encoding,) = self._tokenizer.encode_batch_fast([shielded])  # The batch form frees the GIL.
        return list(encoding.ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def token_text(self, token: int) -> str:
        """Decoded after another token, or SentencePiece would drop its leading space."""
        lead = self.encode("a")
        return self.decode([*lead, token]).removeprefix(self.decode(lead))


def escape_filler(text: str) -> str:
    """For text whose control tokens count: only the filler itself needs protecting."""
    return text.replace(FILLER, FILLER[0] + FILLER + FILLER[1:])


def unescape(text: str) -> str:
    return text.replace(FILLER, "")


def _matched_before_normalizing(token: AddedToken) -> AddedToken:
    return AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, special=token.special, normalized=False)


def _first_characters(words: Collection[str]) -> list[str]:
    """Patterns for the first character of each word wherever the word stands, in overlaps too."""
    tails: dict[str, list[str]] = {}
    for word in words:
        if len(word) > 1:
            tails.setdefault(word[0], []).append(re.escape(word[1:]))
    return [f"{re.escape(head)}(?={'|'.join(rest)})" for head, rest in tails.items()]
