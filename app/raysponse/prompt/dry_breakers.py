"""The DRY sampler's sequence breakers, from text to every way that tokens can spell them."""

from collections import defaultdict
from functools import cached_property, lru_cache
from pathlib import Path

from tokenizers import Tokenizer

MAX_CHARACTERS = 40  # llama.cpp cuts a breaker here too.


class Breakers:
    """Finds the token sequences that spell breakers in one model's vocabulary, which it loads on first use."""

    def __init__(self, tokenizer_file: Path) -> None:
        self._file = tokenizer_file
        self._cached_spellings = lru_cache(maxsize=32)(self._spellings)

    def tokens(self, texts: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
        """The value of `Sampling.dry_breakers`. New texts take a pass over the vocabulary, so keep it off the loop.

        Each row holds the length of a tail, the tail's tokens, and every token that is a breaker when that follows.
        """
        return self._cached_spellings(texts)

    def _spellings(self, texts: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
        heads: dict[tuple[int, ...], set[int]] = defaultdict(set)  # By the tail that follows them.
        for text in {text[:MAX_CHARACTERS] for text in texts if text}:
            tails = {text[:cut]: self._encode_inside(text[cut:]) for cut in range(1, len(text))}
            starts = tuple(tails)
            for token, token_text in self._token_texts.items():
                if text in token_text:
                    heads[()].add(token)
                elif token_text.endswith(starts):
                    for start in filter(token_text.endswith, starts):
                        heads[tails[start]].add(token)
            whole = self._encode_inside(text)
            if whole:  # A token that holds part of a character has no text to match.
                heads[whole[1:]].add(whole[0])
        return tuple((len(tail), *tail, *sorted(heads[tail])) for tail in sorted(heads))

    def _encode_inside(self, text: str) -> tuple[int, ...]:
        """The tokens as in the middle of a text. At the start, SentencePiece would add a space."""
        lead = self._encode("\n")
        with_lead = self._encode("\n" + text)
        if with_lead[: len(lead)] == lead:
            return with_lead[len(lead) :]
        return self._encode(text)

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False).ids)

    @cached_property
    def _token_texts(self) -> dict[int, str]:
        """Each token's text. It is decoded after another token, or SentencePiece would drop its leading space."""
        lead = self._encode("a")
        lead_length = len(self._tokenizer.decode(lead))
        tokens = list(self._tokenizer.get_vocab().values())
        texts = self._tokenizer.decode_batch([[*lead, token] for token in tokens], skip_special_tokens=False)
        return {token: text[lead_length:] for token, text in zip(tokens, texts, strict=True)}

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_file(str(self._file))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
