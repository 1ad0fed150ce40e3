"""The `Runner`, which holds the weights, and the types that pass between it and the engine."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Protocol, overload

import numpy as np
from numpy.typing import NDArray

from raysponse.core.job import Job, Logprobs, Medium


@dataclass(frozen=True, slots=True)
class Capacity:
    """The sizes of a runner's cache and steps, and what the scheduler may do with them."""

    block_size: int
    block_count: int
    step_tokens: int
    context_tokens: int
    shares_blocks: bool = True  # False where state lives outside the blocks, which then only ration memory.
    free_rows: int = 0  # About how many tokens a step computes in the time of one. At 0, nothing is drafted.
    overlaps_steps: bool = False  # Whether a step is worth starting before the one before it has ended.
    # How many recurrent states there is room for, or 0 for a model that has none. A running sequence holds one, and
    # the rest keep snapshots of prefixes. A state can't be wound back, so such a model has no free rows.
    state_count: int = 0
    # Layers that see only the last `window_tokens` positions have blocks of their own, which are freed as they pass.
    window_tokens: int = 0
    window_block_count: int = 0


class PageKind(Enum):
    """What a cache is made of. A page is one of these, across all the layers that keep such."""

    BLOCK = "block"
    WINDOW_BLOCK = "window block"
    STATE = "state"


PageContent = NDArray[np.uint8]


class Pages(Protocol):
    """The memory of a runner's pages of one kind, by index. Each call takes effect after the steps started so far."""

    @property
    def page_bytes(self) -> int: ...

    def copy(self, source: int, target: int) -> None: ...

    def read(self, indices: Sequence[int]) -> Callable[[], list[PageContent]]:
        """Begins a copy to the host. Any thread may call the result, which waits for it."""

    def write(self, indices: Sequence[int], contents: Sequence[PageContent]) -> None: ...


@dataclass(eq=False, slots=True)
class PlacedMedium:
    """A medium, which fills `tokens[start:end]` of its sequence."""

    medium: Medium
    start: int
    end: int
    is_batched: bool  # Else its sequence runs alone: nothing is in its blocks, and it gets one token a step.
    encoded: object = None  # The runner's own.


@dataclass(slots=True)
class Span:
    """Compute `tokens[start:end]` of one sequence, whose first `start` positions are in the cache already.

    Position p lives in block `blocks[p // block_size]`. Blocks before `start` may be shared, so they are only read.
    """

    key: int  # Names the sequence until it is released.
    job: Job
    tokens: Sequence[int]  # The prompt, and the output so far.
    start: int
    end: int
    blocks: Sequence[int]
    mask: bytes | None = None  # Token t may be drawn if bit t % 8 of byte t // 8 is set. Those past its end may not.
    mu: float | None = None
    draft_count: int = 0  # How many of the last tokens are draft tokens, which this step verifies.
    draft_masks: Sequence[bytes | None] = ()  # The mask that follows each draft token.
    media: Sequence[PlacedMedium] = ()
    scored: int = 0  # How many positions score the prompt token after them. They are the last, but for one that draws.
    is_carried: bool = False  # Its one token is a stand-in, as are its mask and `mu`, until it is time to draw.
    state: int = 0  # The slot of its recurrent state. A span that starts at 0 clears it first.
    window_blocks: Sequence[int] = ()  # As `blocks`. Those that the window has passed may be another's by now.

    @property
    def samples(self) -> bool:
        """Whether it reaches the end of its sequence, and so draws a token."""
        return self.end == len(self.tokens)

    @property
    def logit_count(self) -> int:
        """How many of its last positions need logits."""
        if self.is_carried:
            return 1
        return self.scored + (1 + self.draft_count if self.samples else 0)

    def draws(self) -> list["Span"]:
        """For each position that draws a token, the span that would have drawn it without draft tokens."""
        if self.is_carried:
            return [self]
        if not self.draft_count:
            return [self] if self.samples else []
        masks = [self.mask, *(self.draft_masks or [None] * self.draft_count)]
        ends = enumerate(masks, self.end - self.draft_count)
        return [replace(self, end=end, mask=mask, draft_count=0, draft_masks=()) for end, mask in ends]


class ExtendedTokens(Sequence[int]):
    """A view of `known` as it is now, followed by `extra`. Nothing is copied, since `known` may be long."""

    __slots__ = ("_extra", "_known", "_known_count")

    def __init__(self, known: Sequence[int], extra: list[int]) -> None:
        self._known = known
        self._known_count = len(known)
        self._extra = extra

    def __len__(self) -> int:
        return self._known_count + len(self._extra)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        count = self._known_count
        if index == slice(count, count + len(self._extra)):  # What a forward pass asks for.
            return self._extra.copy()
        positions = range(len(self))[index]
        if isinstance(positions, int):
            return self._known[positions] if positions < count else self._extra[positions - count]
        if positions.step != 1:
            return [self[position] for position in positions]
        known = self._known[positions.start : min(positions.stop, count)]
        extra = self._extra[max(positions.start - count, 0) : max(positions.stop - count, 0)]
        return [*known, *extra]


@dataclass(slots=True)
class Sampled:
    """A token that was drawn, or one of the prompt that was scored."""

    token: int
    logprobs: Logprobs | None = None
    mu: float | None = None


class MediaStep(Protocol):
    """A model's processor and encoder. It is called off the engine's thread, and raises ApiError for a bad medium."""

    @property
    def is_batched(self) -> bool: ...

    def recall(self, tenant: str, medium: Medium) -> tuple[list[int] | None, object]:
        """Its tokens and its encoding, each None unless it is at hand."""

    def expand(self, tenant: str, medium: Medium) -> list[int]:
        """The tokens that replace its placeholder."""

    def encode(self, tenant: str, media: Sequence[PlacedMedium]) -> None:
        """Fills in `encoded`. Unless it is batched, these are all of one sequence's media."""


class Pending(Protocol):
    """A step whose forward pass has been started."""

    def draw(self, late: Collection[int] = ()) -> None:
        """Begins to sample. Call it once, when the carried spans have been completed.

        The keys in `late` have no mask yet, so their draws mean nothing. Their logits are kept for a later span, which
        has no tokens to compute.
        """

    def result(self) -> list[Sampled]:
        """Waits for this step, and not for one that was started after it.

        Each span has `logit_count` entries: the prompt tokens that it scores, and then one for each of its `draws`.
        """


class Drafter(Protocol):
    """A cheaper model that guesses what a runner will draw. It draws with the same noise, so they often agree."""

    def cost(self, spans: Sequence[Span], count: int) -> float:
        """The time to draft that many tokens for each span, in passes of the runner's model over one token."""

    def draft(self, spans: Sequence[Span], count: int) -> list[list[int]]:
        """That many tokens to follow each span, which has one token and the blocks for `count` more."""


class Runner(Protocol):
    """A model and its sampler. Steps run in the order that they were started."""

    @property
    def capacity(self) -> Capacity: ...

    @property
    def vocabulary_size(self) -> int:
        """The model reads the token ids below this."""

    @property
    def media(self) -> MediaStep | None:
        """None for a model that takes text only."""

    @property
    def drafter(self) -> Drafter | None: ...

    @property
    def pages(self) -> Mapping[PageKind, Pages]:
        """Empty if the cache is not made of pages."""

    def start(self, spans: Sequence[Span], after: Pending | None = None) -> Pending:
        """Begins one forward pass.

        `after` is given only with `overlaps_steps`, and its draws have begun. A span that `is_carried` then computes
        the token that that step draws for the same key.
        """

    def release(self, key: int) -> None:
        """The sequence ended or was preempted: forget whatever is kept for it outside the blocks."""


@dataclass(frozen=True, slots=True)
class EngineStats:
    """How busy an engine is."""

    running: int
    waiting: int
    cache_use: float  # The share of blocks that sequences hold.
    backlog_steps: float  # The forward passes that prompts still need.
    preemptions: int  # Since it started.
