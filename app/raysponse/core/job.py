"""What travels between the ingress and a model replica. Plain dataclasses: the engine runs without pydantic."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from raysponse.core.errors import ApiError, ReplicaLost

ORDER = ("penalties", "dry", "top_n_sigma", "top_k", "typical_p", "top_p", "min_p", "xtc", "temperature")


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    top_nsigma: float = -1.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    # A breaker is spelled as a head token and a tail of further ones, often none. Thousands of heads share a tail, so
    # each entry is (len(tail), *tail, *heads), with the heads ascending.
    dry_breakers: tuple[tuple[int, ...], ...] = ()
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    mirostat_mode: int = 0
    mirostat_entropy: float = 5.0
    mirostat_learning_rate: float = 0.1
    order: tuple[str, ...] = ORDER
    logit_bias: tuple[tuple[int, float], ...] = ()


Kind = Literal["image", "audio", "video"]


@dataclass(frozen=True)
class Medium:
    kind: Kind
    data: bytes = field(repr=False)  # A file's bytes, which have passed the deployment's limits.
    position: int  # Of the one token that stands for it in the job's prompt. The model's replica expands that.
    param: str = "input"  # Where the client wrote it.

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.kind.encode() + self.data).digest()


@dataclass(frozen=True, slots=True)
class Budget:
    """A limit on reasoning, and the spelling that the engine needs to keep it."""

    tokens: int | None  # None sets no limit. The engine still follows the reasoning, where stop strings don't count.
    openers: tuple[str, ...]
    closers: tuple[str, ...]
    endings: tuple[str, ...]  # At the limit the model must write one of these, each of which begins with a closer.
    marker_tokens: dict[str, int]  # The markers, or parts of them, that are one token.
    is_open: bool = False  # The prompt has opened the reasoning.
    reopens: bool = False  # An opener counts anywhere, and not only at the output's start.


@dataclass(frozen=True, slots=True)
class CallMarkup:
    """The spelling that the engine needs to tell when the model is writing a call, where stop strings don't count."""

    openers: tuple[str, ...]
    closers: tuple[str, ...]  # With none, calls run to the output's end.
    marker_tokens: dict[str, int]  # The markers that are one token.
    unmarked: str = ""  # A regex that finds a call which has no opener.
    is_open: bool = False  # The prompt has opened a call.


@dataclass(frozen=True, slots=True)
class ConstraintSpec:
    grammar: str | None = None  # For llguidance. It spans the whole output, and leaves the reasoning's words free.
    budget: Budget | None = None
    prefill: str = ""  # The grammar's first text, which the prompt ends with and the output continues.


Finish = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Job:
    """One generation. It holds all that decides the output, so any replica of the model gives the same one."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    seed: int = 0
    end_tokens: frozenset[int] = frozenset()
    ignore_eos: bool = False  # Bans the end tokens.
    stop: tuple[str, ...] = ()
    stop_tokens: frozenset[int] = frozenset()  # Each ends the answer as a stop string does, and is not shown.
    is_parsed: bool = True  # If not, all of the output is the answer, and stops count in its reasoning too.
    calls: CallMarkup | None = None  # For a job that has stops and may call tools.
    hidden_tokens: frozenset[int] = frozenset()  # They count for stops, and leave with no text.
    tenant: str = ""  # Cached prefixes are shared within a tenant only.
    constraints: ConstraintSpec = ConstraintSpec()
    top_logprobs: int | None = None  # None asks for no logprobs at all.
    scores_prompt: bool = False  # Asks for the logprobs of the prompt's tokens too. `max_tokens` may then be 0.
    media: tuple[Medium, ...] = ()  # In the prompt's order.
    adapter: str = ""  # The name of a LoRA adapter of the model.
    is_batch: bool = False  # Nobody waits for it, so it runs on what the others leave.
    is_stored: bool = False  # Whether what is computed for it may be written to a disk.
    cache_key: str = ""  # Jobs that share one go to the same replica.
    # What it was planned for. A replica with other files, or a shorter context, doesn't run it.
    fingerprint: str = ""
    context_tokens: int = 0
    # Where another replica left off: the output so far, Mirostat's state, and the weights that wrote it.
    resumed: tuple[int, ...] = ()
    mu: float | None = None
    revision: str = ""


class Logprobs(NamedTuple):
    """The model's own, before any bias, mask or sampler."""

    own: float
    top: tuple[tuple[int, float], ...] = ()


class Piece(NamedTuple):
    """Output text, with the token that completed it where that is known."""

    text: str
    token: int | None = None
    logprobs: Logprobs | None = None
    mu: float | None = None  # Mirostat's after this token: the one state that tokens alone can't rebuild.


@dataclass(slots=True)
class Chunk:
    """One piece for each new token."""

    pieces: list[Piece] = field(default_factory=list)
    cached_tokens: int = 0
    finish: Finish | None = None
    prompt_logprobs: tuple[Logprobs, ...] = ()  # In a job's first chunk: one for each prompt token but the first.
    stop_string: str | None = None  # With a finish: the stop string that matched, if one did.

    def absorb(self, later: "Chunk") -> None:
        self.pieces += later.pieces
        self.cached_tokens = later.cached_tokens
        self.finish = later.finish
        self.stop_string = later.stop_string


@dataclass(frozen=True, slots=True)
class Accepted:
    """A replica has taken the job. This is its first message."""

    prompt_tokens: int  # Media make a prompt longer than the job's.
    revision: str = ""  # Of the weights.


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """The replica lives, and has nothing else to say."""


@dataclass(frozen=True, slots=True)
class Failed:
    """A job's last message. It is sent as a value because Ray logs what is raised, and an error may quote a request."""

    error: ApiError | ReplicaLost


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """What a replica has loaded. It answers with this, and nothing else, to a job that was planned for another."""

    fingerprint: str
    context_tokens: int  # What its cache allows, which may be less than the model's own.
    config: dict[str, Any]  # Its entry in the config, from which an ingress can load the same tokenizer.


ReplicaMessage = Accepted | Chunk | Heartbeat | Failed
