"""A served model, as the ingress knows it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from functools import partial

from raysponse.core.job import Job, ReplicaMessage
from raysponse.core.model_source import ModelSource
from raysponse.core.wire import JsonDict
from raysponse.formats.parser.custom import Format
from raysponse.formats.registry import REGISTRY
from raysponse.media.limits import MediaLimits
from raysponse.prompt.grammars.compiler import Grammars
from raysponse.prompt.prompter import Prompt, Prompter
from raysponse.service.defaults.resolve import Defaults

Generate = Callable[[Job], AsyncGenerator[ReplicaMessage, None]]
REPLICA_WAIT_S = 600.0
MEDIA_TOKENS = 1280


class ServedModel:
    def __init__(
        self,
        name: str,
        checkpoint: ModelSource,
        generate: Generate,
        *,
        context_tokens: int | None = None,
        reasoning_parser: str | None = None,
        tool_parser: str | None = None,
        defaults: JsonDict | None = None,
        allow_request_templates: bool = False,
        replica_wait_s: float = REPLICA_WAIT_S,
        media_tokens: int = MEDIA_TOKENS,
        max_media: int = MediaLimits.max_count,
    ) -> None:
        self.name, self.generate, self.created = name, generate, int(time.time())
        self.replica_wait_s, self.probation = replica_wait_s, asyncio.Lock()
        self.media_tokens, self.max_media = media_tokens, max_media
        self.context_tokens = min(checkpoint.context_tokens, context_tokens or checkpoint.context_tokens)
        self.prompter = Prompter(checkpoint, partial(REGISTRY.choose, reasoning_parser, tool_parser))
        family = self.prompter.family
        self.format = Format(family, REGISTRY.named(reasoning_parser, tool_parser).custom)
        self.grammars = Grammars(checkpoint, family, self.prompter.end_tokens)
        self.defaults_from = partial(
            Defaults,
            checkpoint,
            family.name,
            allow_request_templates=allow_request_templates,
            reasons=bool(family.reasoning),
        )
        self.defaults = self.defaults_from(defaults)

    def estimate_tokens(self, prompt: Prompt) -> int:
        """Its length in tokens, with a guess for media: only a replica knows theirs."""
        return len(prompt.tokens) + len(prompt.media) * self.media_tokens
