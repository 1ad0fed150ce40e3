"""A served model, as the ingress knows it."""

import asyncio
import copy
import glob
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from fnmatch import fnmatchcase
from functools import partial
from typing import Protocol, TypeVar

from raysponse.core.job import Job, ReplicaMessage
from raysponse.core.source.model_source import ModelSource
from raysponse.core.wire import JsonDict
from raysponse.formats.parser.format import Format
from raysponse.formats.registry import REGISTRY
from raysponse.media.limits import MediaLimits
from raysponse.prompt.grammars.compiler import Grammars
from raysponse.prompt.prompter import Prompt, Prompter
from raysponse.service.defaults.resolve import Defaults
from raysponse.service.models.status import READY

Generate = Callable[[Job], AsyncGenerator[ReplicaMessage, None]]
Probe = Callable[[], Awaitable[bool]]

REPLICA_WAIT_S = 600.0
MEDIA_TOKENS = 1280


async def _always_available() -> bool:
    return True


class ServedModel:
    """All that turns a request into this model's job, and the way to its replicas."""

    def __init__(
        self,
        name: str,
        source: ModelSource,
        generate: Generate,
        *,
        fingerprint: str = "",
        context_tokens: int | None = None,
        reasoning_parser: str | None = None,
        tool_parser: str | None = None,
        defaults: JsonDict | None = None,
        allow_request_templates: bool = False,
        replica_wait_s: float = REPLICA_WAIT_S,
        media_tokens: int = MEDIA_TOKENS,
        max_media: int = MediaLimits.max_count,
    ) -> None:
        self.name = name
        self.adapter = ""  # The LoRA adapter that is served under this name, if any.
        self.aliases: list[str] = []  # More names, in which * matches any text.
        self.created = int(time.time())
        self.fingerprint = fingerprint
        self.max_context_tokens = min(source.context_tokens, context_tokens or source.context_tokens)
        self.context_tokens = self.max_context_tokens  # Its replicas' caches may allow less.
        self.expected_context_tokens: int | None = None  # An estimate of that, until a replica has said.
        self.media_tokens = media_tokens
        self.max_media = max_media

        self.generate = generate
        self.probe: Probe = _always_available  # Says whether it can answer, and updates its status and context.
        self.status = READY
        self.replica_wait_s = replica_wait_s
        self.quarantine = asyncio.Lock()

        self.prompter = Prompter(source, partial(REGISTRY.choose, reasoning_parser, tool_parser))
        family = self.prompter.family
        self.format = Format(family, REGISTRY.named(reasoning_parser, tool_parser).custom)
        self.grammars = Grammars(source, family, self.prompter.end_tokens)
        self.defaults_from = partial(
            Defaults,
            source,
            family.name,
            allow_request_templates=allow_request_templates,
            reasons=bool(family.reasoning),
        )
        self.defaults = self.defaults_from(defaults)

    @property
    def listed_context_tokens(self) -> int:
        """What clients are told. No request is refused on an estimate."""
        return min(self.context_tokens, self.expected_context_tokens or self.context_tokens)

    def with_adapter(self, name: str) -> "ServedModel":
        adapted = copy.copy(self)
        adapted.name = name
        adapted.adapter = name
        return adapted

    def estimate_tokens(self, prompt: Prompt) -> int:
        """Its length, with a guess for media: only a replica knows theirs."""
        return len(prompt.tokens) + len(prompt.media) * self.media_tokens


class Aliased(Protocol):
    aliases: list[str]


A = TypeVar("A", bound=Aliased)


def find_by_alias(name: str, models: Iterable[A]) -> A | None:
    """The model whose alias matches most closely."""
    found = [(alias, model) for model in models for alias in model.aliases if _matches(name, alias)]
    if not found:
        return None
    _, model = max(found, key=lambda pair: (pair[0] == name, len(pair[0].replace("*", ""))))
    return model


def _matches(name: str, alias: str) -> bool:
    return fnmatchcase(name, "*".join(map(glob.escape, alias.split("*"))))


class ModelChanged(Exception):
    """The replicas have other files or a shorter context than a job was planned for. Plan it again, for `model`."""

    def __init__(self, model: ServedModel) -> None:
        self.model = model


class NoMatchingReplica(Exception):
    """A replica has a model that this ingress can't plan for. The job waits for another."""
