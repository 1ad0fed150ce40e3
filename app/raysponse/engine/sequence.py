"""A job inside the scheduler: its output, its status, and its place in the cache."""

from dataclasses import replace
from enum import Enum, auto

from tokenizers import Tokenizer

from raysponse.core.job import Chunk, Job
from raysponse.engine.cache.placement import Placement
from raysponse.engine.constraints import Constraint
from raysponse.engine.interface import Capacity, ExtendedTokens, PlacedMedium, Sampled, Span
from raysponse.engine.output import OutputState
from raysponse.engine.speculation import NgramProposer


class Status(Enum):
    WAITING = auto()  # It has never been in a step.
    RUNNING = auto()  # It holds blocks, and a recurrent state if the model has them.
    PREEMPTED = auto()  # It lost them, and will be computed again.
    FINISHED = auto()


RUNNING = Status.RUNNING  # Looking a member up is slow, and a step does so for every sequence.


class Sequence:
    """Joins a job's output to its placement, and turns the two into spans for the runner."""

    def __init__(
        self,
        key: int,
        job: Job,
        tokenizer: Tokenizer,
        capacity: Capacity,
        constraint: Constraint | None = None,
        media: tuple[PlacedMedium, ...] = (),
    ) -> None:
        self.key = key
        self.status = Status.WAITING
        self.output = OutputState(job, tokenizer, capacity.context_tokens, constraint)
        self.job = self.output.job
        self.tokens = self.output.tokens
        self.proposer: NgramProposer | None = None
        self._media = media
        self.placement = Placement(job, self.tokens, capacity.block_size, media)
        self.is_unbatched = not self.placement.is_shared
        self.in_flight: Span | None = None  # Its span in the last step that was started, until that is committed.
        self.holds_logits = False  # Its last token is computed, but its mask came too late to draw with.

    @property
    def is_decoding(self) -> bool:
        """Whether all that it needs next is one draw."""
        computed = self.in_flight.end if self.in_flight else self.placement.computed
        return self.status is RUNNING and computed >= len(self.tokens) - 1

    @property
    def first_logit_position(self) -> int:
        """The first position whose logits are still needed. The cache can stand in only for those before it."""
        return len(self.tokens) - 1 - self.output.unscored

    @property
    def may_draft(self) -> bool:
        grammar = self.output.grammar
        return bool(self.proposer) and not (self.holds_logits or (grammar and grammar.was_just_slow))

    def start_proposing(self) -> None:
        # Each of Mirostat's draws needs the outcome of the one before.
        if self.output.room > 1 and not (self.proposer or self.job.sampling.mirostat_mode or self.is_unbatched):
            self.proposer = NgramProposer(self.tokens, self.output.max_length)

    @property
    def next_position(self) -> int:
        """The first that no step has computed, or is computing."""
        return self.in_flight.end if self.in_flight else self.placement.computed

    def span(self, end: int) -> Span:
        """Its positions from the next one up to `end`."""
        output = self.output
        placement = self.placement
        scored = max(0, min(end, len(self.tokens) - 1) - self.first_logit_position) if output.unscored else 0
        return Span(
            self.key,
            self.job,
            self.tokens,
            self.next_position,
            end,
            placement.block_table,
            output.mask,
            output.mu,
            media=self._media,
            scored=scored,
            state=placement.state,
            window_blocks=placement.window_table,
        )

    def draft_span(self, draft: list[int], masks: list[bytes | None]) -> Span:
        """Its last token, and those draft tokens that have a mask."""
        tokens = ExtendedTokens(self.tokens, draft[: len(masks)])
        return replace(self.span(len(tokens)), tokens=tokens, draft_count=len(masks), draft_masks=masks)

    def carried_span(self) -> Span:
        """A stand-in for the token that the running step draws."""
        end = len(self.tokens) + 1
        placement = self.placement
        span = Span(self.key, self.job, ExtendedTokens(self.tokens, [0]), end - 1, end, placement.block_table)
        span.is_carried = True
        span.state = placement.state
        span.window_blocks = placement.window_table
        return span

    def complete(self, span: Span) -> None:
        """Puts what the step before has decided in place of a carried span's stand-ins."""
        span.tokens = self.tokens
        span.mask = self.output.mask
        span.mu = self.output.mu

    def accept(self, span: Span, drawn: list[Sampled]) -> Chunk:
        """Takes the first draw, and each later one that rests on the right token and the right mask.

        It leaves the placement alone, so it can run on another thread while the scheduler preempts the sequence.
        """
        chunk = self._append(drawn[0])
        if not span.draft_count:
            return chunk
        for sampled, mask in zip(drawn[1:], span.draft_masks, strict=True):
            was_draft_right = span.tokens[len(self.tokens) - 1] == self.tokens[-1]
            if chunk.finish or not was_draft_right or mask != self.output.mask:
                break
            chunk.absorb(self._append(sampled))
        return chunk

    def _append(self, sampled: Sampled) -> Chunk:
        chunk = self.output.append(sampled)
        proposer = self.proposer  # The engine's thread may drop it meanwhile.
        if proposer:
            proposer.advance()
        return chunk
