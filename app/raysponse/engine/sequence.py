"""A job while it runs: its tokens, its place in the cache, and when it ends."""

import os
from collections import abc
from dataclasses import replace
from typing import overload

from tokenizers import Tokenizer

from raysponse.core.errors import context_exceeded
from raysponse.core.job import Chunk, Job, Piece
from raysponse.engine.blocks import chain, chain_root
from raysponse.engine.constraints import Constraint
from raysponse.engine.detokenizer import Detokenizer
from raysponse.engine.interface import Capacity, Placed, Sampled, Span
from raysponse.engine.speculation import NgramProposer


class Continued(abc.Sequence[int]):
    """`known` as it is now, and then `extra`. Nothing is copied, since `known` may be long."""

    def __init__(self, known: list[int], extra: list[int]) -> None:
        self._known, self._count, self._extra = known, len(known), extra

    def __len__(self) -> int:
        return self._count + len(self._extra)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        places, count = range(len(self))[index], self._count
        if isinstance(places, int):
            return self._known[places] if places < count else self._extra[places - count]
        if places.step != 1:
            return [self[place] for place in places]
        start, stop = places.start, places.stop
        return self._known[start : min(stop, count)] + self._extra[max(start - count, 0) : max(stop - count, 0)]


class Sequence:
    def __init__(
        self,
        key: int,
        job: Job,
        tokenizer: Tokenizer,
        capacity: Capacity,
        guide: Constraint | None = None,
        media: tuple[Placed, ...] = (),
    ) -> None:
        self.tokens = [*job.prompt, *job.resumed]
        if len(self.tokens) >= capacity.context_tokens:
            raise context_exceeded(len(self.tokens), capacity.context_tokens)
        if guide and guide.is_finished:
            job = replace(job, ignore_eos=False)  # The grammar admits an end token and nothing else.
        self.key, self.job, self._guide = key, job, guide
        self._media, self._runs_apart = media, not all(one.is_batched for one in media)
        # One that runs apart leaves its blocks empty, so no other may find them.
        self._root = os.urandom(32) if self._runs_apart else chain_root(job.tenant)
        self.computed = 0  # Positions whose keys and values are in `blocks`.
        self.blocks: list[int] = []
        self.cached_tokens: int | None = None  # Set at the first admission: a later one finds its own work.
        self.mu = job.mu
        self.guesser: NgramProposer | None = None
        self._block_size = capacity.block_size
        self._names: list[bytes] = []
        self._limit = min(len(job.prompt) + job.max_tokens, capacity.context_tokens)
        self._output = Detokenizer(tokenizer, job.prompt, job.stop, job.resumed)

    @property
    def is_decoding(self) -> bool:
        return bool(self.blocks) and self.computed == len(self.tokens) - 1

    @property
    def mask(self) -> bytes | None:
        return self._guide.mask if self._guide else None

    @property
    def room(self) -> int:
        """How many more tokens it may write."""
        return self._limit - len(self.tokens)

    @property
    def needs_last_token(self) -> bool:
        """Whether its next draw can't be set up until the host has seen the token before."""
        sampling = self.job.sampling
        penalties = sampling.repeat_penalty - 1, sampling.presence_penalty, sampling.frequency_penalty
        return self._runs_apart or bool(
            self._guide or sampling.mirostat_mode or sampling.dry_multiplier or any(penalties)
        )

    def start_guessing(self) -> None:
        # Each of Mirostat's draws needs the outcome of the one before.
        if not (self.job.sampling.mirostat_mode or self._runs_apart):
            self.guesser = NgramProposer(self.tokens, self._limit)

    def span(self, start: int, end: int) -> Span:
        return Span(self.key, self.job, self.tokens, start, end, self.blocks, self.mask, self.mu, media=self._media)

    def guessing_span(self, count: int) -> Span:
        """Its last token, and up to `count` guesses."""
        guesses = self.guesser.guess(count) if self.guesser else []
        masks = self._guide.foresee(guesses) if self._guide else [None] * len(guesses)
        tokens = Continued(self.tokens, guesses[: len(masks)])
        span = self.span(self.computed, len(tokens))
        return replace(span, tokens=tokens, guessed=len(masks), guess_masks=masks)

    def span_ahead(self) -> Span:
        """A stand-in for the token that the running step draws."""
        tokens = Continued(self.tokens, [0])
        return Span(self.key, self.job, tokens, len(self.tokens), len(tokens), self.blocks)

    def block_names(self, start: int, end: int) -> list[bytes]:
        """The names of the blocks that become full between these two positions."""
        size = self._block_size
        for index in range(len(self._names), end // size):
            parent = self._names[-1] if self._names else self._root
            media = b"".join(
                one.start.to_bytes(4) + one.medium.digest for one in self._media if one.start // size == index
            )
            self._names.append(chain(parent, self.tokens[index * size : (index + 1) * size], media))
        return self._names[start // size : end // size]

    def accept(self, span: Span, drawn: list[Sampled]) -> Chunk:
        """Takes the first draw, and each later one that rests on the right token and the right mask."""
        chunk = self.extend(drawn[0])
        for sampled, mask in zip(drawn[1:], span.guess_masks, strict=True):
            if chunk.finish or span.tokens[len(self.tokens) - 1] != self.tokens[-1] or mask != self.mask:
                break
            self.computed += 1
            chunk.absorb(self.extend(sampled))
        return chunk

    def extend(self, sampled: Sampled) -> Chunk:
        self.tokens.append(sampled.token)
        if self.guesser:
            self.guesser.advance()
        self.mu = sampled.mu
        chunk = Chunk(cached_tokens=self.cached_tokens or 0)
        if sampled.token in self.job.end_tokens:
            chunk.pieces, chunk.finish = [*self._output.flush(), Piece("", sampled.token)], "stop"
            return chunk
        chunk.pieces = self._output.add(sampled)
        if self._guide:
            self._guide.add(sampled.token)
        if self._output.stopped or (self._guide and self._guide.is_finished):
            chunk.pieces += self._output.flush()
            chunk.finish = "stop"
        elif len(self.tokens) >= self._limit:
            chunk.pieces += self._output.flush()
            chunk.finish = "length"
        return chunk
