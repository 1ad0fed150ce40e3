"""DRY's sequence breakers, from text to every way that tokens can spell them."""

from collections import defaultdict
from functools import cached_property, lru_cache
from pathlib import Path

from tokenizers import Tokenizer

CHARACTERS = 40  # llama.cpp cuts a breaker here too.


class Breakers:
    def __init__(self, tokenizer_file: Path) -> None:
        self._file = tokenizer_file
        self._cached = lru_cache(maxsize=32)(self._spell)

    def tokens(self, texts: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
        """For `Sampling.dry_breakers`. New texts take a pass over the vocabulary, so call this off the event loop."""
        return self._cached(texts)

    def _spell(self, texts: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
        heads: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for text in {text[:CHARACTERS] for text in texts if text}:
            tails = {text[:cut]: self._encode(text[cut:]) for cut in range(1, len(text))}
            starts = tuple(tails)
            for token, word in self._words.items():
                if text in word:
                    heads[()].add(token)
                elif word.endswith(starts):
                    for start in filter(word.endswith, starts):
                        heads[tails[start]].add(token)
            if whole := self._encode(text):  # A token that holds part of a character has no text to match.
                heads[whole[1:]].add(whole[0])
        return tuple((len(tail), *tail, *sorted(heads[tail])) for tail in sorted(heads))

    def _encode(self, text: str) -> tuple[int, ...]:
        """As in the middle of a text: at the start, SentencePiece would add a space."""
        lead, led, alone = (self._ids(each) for each in ("\n", "\n" + text, text))
        return led[len(lead) :] if led[: len(lead)] == lead else alone

    def _ids(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False).ids)

    @cached_property
    def _words(self) -> dict[int, str]:
        """Each token is decoded after another, or SentencePiece would drop its leading space."""
        lead, tokens = self._ids("a"), list(self._tokenizer.get_vocab().values())
        skipped = len(self._tokenizer.decode(lead))
        words = self._tokenizer.decode_batch([[*lead, token] for token in tokens], skip_special_tokens=False)
        return {token: word[skipped:] for token, word in zip(tokens, words, strict=True)}

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_file(str(self._file))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
