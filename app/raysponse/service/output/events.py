"""What a reply emits, in no protocol's spelling.

A reply is `Started`, then its items, then `Finished`. Items never overlap: each is `ItemAdded`, any `ItemDelta`s, and
`ItemDone`. A `KeepAlive` may come at any time between the first event and the last.
"""

from dataclasses import astuple, dataclass, field
from typing import Literal

from raysponse.core.errors import ApiError
from raysponse.core.wire import JsonDict

Status = Literal["in_progress", "completed", "incomplete"]
Interruption = Literal["cancelled", "steered"]
FinishReason = Literal["stop", "length", "cancelled", "steered", "error"]


@dataclass(frozen=True)
class TokenLogprob:
    data: bytes
    logprob: float | None  # A prompt's first token has none.
    top: tuple["TokenLogprob", ...] = ()

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


@dataclass(frozen=True)
class MessageItem:
    id: str
    status: Status = "in_progress"
    text: str = ""
    logprobs: tuple[TokenLogprob, ...] = ()
    annotations: tuple[JsonDict, ...] = ()  # They are known only when it is done.


@dataclass(frozen=True)
class ReasoningItem:
    id: str
    status: Status = "in_progress"
    text: str = ""
    has_summary: bool = False  # The summary is the same text: some clients display or replay nothing else.
    encrypted: str | None = None


@dataclass(frozen=True)
class CallItem:
    """A call that the client runs."""

    id: str
    kind: Literal["function", "custom", "tool_search", "builtin"]
    call_id: str
    name: str
    namespace: str | None = None
    status: Status = "in_progress"
    text: str = ""  # A custom tool's input, or else the arguments as JSON.
    fields: JsonDict = field(default_factory=dict)  # A built-in tool's own form of the arguments.


@dataclass(frozen=True)
class ServerItem:
    """Something that the server did itself. Whoever did it decides its fields, and the steps to announce with it."""

    id: str
    type: str
    fields: JsonDict
    steps: tuple[tuple[str, JsonDict], ...] = ()
    awaits_client: bool = False
    unlisted_results: list[JsonDict] | None = None  # A search's, for later turns, where its fields don't list them.


OutputItem = MessageItem | ReasoningItem | CallItem | ServerItem


@dataclass
class Usage:
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(sum, zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class CacheDiagnosis:
    """Whether a prompt found that of an earlier response in the prefix cache. Only a miss has the other fields."""

    type: Literal["cache_hit", "cache_miss", "comparison_response_not_found", "unavailable"]
    reason: str | None = None
    cache_missed_tokens: int | None = None
    comparison_reusable_tokens: int | None = None


@dataclass(frozen=True)
class Outcome:
    """How a reply ended, and all that it holds."""

    finish: FinishReason
    output: list[OutputItem]
    usage: Usage
    stop_string: str | None = None  # The one that ended it.
    error: ApiError | None = None
    cache_diagnosis: CacheDiagnosis | None = None


@dataclass(frozen=True)
class Started:
    id: str
    created_at: int
    request: JsonDict = field(default_factory=dict)  # What a response repeats of it, with the values that applied.


@dataclass(frozen=True)
class KeepAlive:
    """Clients drop a stream that stays silent."""


@dataclass(frozen=True)
class PromptScored:
    """Comes before the first item, for a turn that asks for it."""

    tokens: tuple[TokenLogprob, ...]


@dataclass(frozen=True)
class ItemAdded:
    item: OutputItem


@dataclass(frozen=True)
class ItemDelta:
    item: MessageItem | ReasoningItem | CallItem  # As it was added.
    text: str
    logprobs: tuple[TokenLogprob, ...] = ()


@dataclass(frozen=True)
class ItemDone:
    item: OutputItem


@dataclass(frozen=True)
class Finished:
    outcome: Outcome
    at: int


Event = Started | KeepAlive | PromptScored | ItemAdded | ItemDelta | ItemDone | Finished
