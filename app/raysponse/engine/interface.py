"""What the engine asks of whatever holds the weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from raysponse.core.job import Job, Logprobs, Medium


@dataclass(frozen=True, slots=True)
class Capacity:
    block_size: int
    block_count: int
    step_tokens: int
    context_tokens: int
    shares_blocks: bool = True  # False where state lives outside the blocks, which then only ration memory.
    free_rows: int = 0  # About how many tokens a step computes in the time of one. At 0, no span holds guesses.
    overlaps_steps: bool = False  # Whether the runner is an AheadRunner, and gains by it.
    # How many sequences may hold a recurrent state at once, or 0 for a model that has none. A state stands for a whole
    # sequence and can't be wound back, so such a model shares no blocks and has no free rows.
    state_count: int = 0


@dataclass(eq=False, slots=True)
class Placed:
    """A medium, which fills `tokens[start:end]` of its sequence."""

    medium: Medium
    start: int
    end: int
    is_batched: bool  # Else its sequence runs apart: nothing is in its blocks, and it gets one token a step.
    encoded: object = None  # The runner's own.


@dataclass(frozen=True, slots=True)
class Span:
    """Compute `tokens[start:end]` of one sequence, whose first `start` positions are in the cache already.

    Position p lives in block `blocks[p // block_tokens]`. Blocks before `start` may be shared, so they are only read.
    """

    key: int  # Names the sequence until it is released.
    job: Job
    tokens: Sequence[int]  # The prompt, and the output so far.
    start: int
    end: int
    blocks: Sequence[int]
    mask: bytes | None = None  # Token t may be drawn if bit t % 8 of byte t // 8 is set. Those past its end may not.
    mu: float | None = None
    guessed: int = 0  # How many of the last tokens are guesses, which this step checks.
    guess_masks: Sequence[bytes | None] = ()  # The mask that follows each guess.
    media: Sequence[Placed] = ()
    scored: int = 0  # How many positions score the prompt token after them. They are the last, but for one that draws.

    @property
    def samples(self) -> bool:
        return self.end == len(self.tokens)

    @property
    def logit_count(self) -> int:
        """How many of its last positions need logits."""
        return self.scored + (1 + self.guessed if self.samples else 0)

    def draws(self) -> list["Span"]:
        """For each row of its logits, the span that would have drawn from it without guesses."""
        if not self.guessed:
            return [self] if self.samples else []
        masks = enumerate([self.mask, *(self.guess_masks or [None] * self.guessed)], self.end - self.guessed)
        return [replace(self, end=end, mask=mask, guessed=0, guess_masks=()) for end, mask in masks]


@dataclass(frozen=True, slots=True)
class Sampled:
    token: int
    logprobs: Logprobs | None = None
    mu: float | None = None


class MediaStep(Protocol):
    """Called off the engine's thread. What is wrong with a medium is raised as an ApiError."""

    @property
    def is_batched(self) -> bool: ...

    def recall(self, tenant: str, medium: Medium) -> tuple[list[int] | None, object]:
        """Its tokens and its encoding, each None unless it is at hand."""

    def expand(self, tenant: str, medium: Medium) -> list[int]:
        """The tokens that replace its placeholder."""

    def encode(self, tenant: str, media: Sequence[Placed]) -> None:
        """Fills in `encoded`. Unless it is batched, these are all of one sequence's media."""


class Runner(Protocol):
    """One whose model takes media also has `media`, a MediaStep."""

    @property
    def capacity(self) -> Capacity: ...

    def run(self, spans: Sequence[Span]) -> list[Sampled]:
        """One forward pass. Returns a token for each of each span's `draws`: without guesses, one if it samples."""

    def release(self, key: int) -> None:
        """The sequence ended or was preempted: forget whatever is kept for it outside the blocks."""


class Pending(Protocol):
    def result(self) -> list[Sampled]:
        """Waits for this step, and not for one that was started after it."""


class AheadRunner(Runner, Protocol):
    """Its steps run by themselves, in the order that they were started."""

    def start(self, spans: Sequence[Span], after: Pending | None = None) -> Pending:
        """As `run`. With `after`, each span has one token, a stand-in for what that step draws for the same key."""


@dataclass(frozen=True, slots=True, kw_only=True)
class StatefulCapacity(Capacity):
    """A state stands for a whole sequence and can't be wound back, so no prefix is shared and no token guessed."""

    shares_blocks: bool = False


@dataclass(frozen=True, slots=True)
class EngineStats:
    """How busy an engine is."""

    running: int
    waiting: int
    cache_use: float  # The share of blocks that sequences hold.
    backlog_steps: float  # The forward passes that prompts still need.
    preemptions: int  # Since it started.
