"""The whole application around a model that costs nothing, and speaks at a steady pace."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ray import serve
from tokenizers import Tokenizer

from raysponse.core.engine_options import EngineOptions
from raysponse.core.source.model_source import ModelSource
from raysponse.deployments.config.schema import AppConfig
from raysponse.deployments.graph import assemble
from raysponse.deployments.model import ModelReplica
from raysponse.engine.interface import Capacity, Runner, Sampled, Span

TOKENS_PER_S = 40


@dataclass
class DoneStep:
    sampled: list[Sampled]

    def draw(self, late: Collection[int] = ()) -> None:
        pass

    def result(self) -> list[Sampled]:
        return self.sampled


class PacedRunner:
    media = None
    drafter = None
    pages = {}
    capacity = Capacity(block_size=32, block_count=1 << 15, step_tokens=8192, context_tokens=8192)

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._words = [Sampled(token) for token in tokenizer.encode(" the tide turns at noon").ids]
        self._due = 0.0
        self.vocabulary_size = tokenizer.get_vocab_size()

    def start(self, spans: Sequence[Span], after: DoneStep | None = None) -> DoneStep:
        if any(span.end > len(span.job.prompt) for span in spans):  # A prompt alone takes no time.
            self._due = max(self._due + 1 / TOKENS_PER_S, time.monotonic())
            time.sleep(max(0, self._due - time.monotonic()))
        return DoneStep([self._words[span.end % len(self._words)] for span in spans if span.samples])

    def release(self, key: int) -> None:
        pass


class PacedReplica(ModelReplica):
    def load(self, source: ModelSource, options: EngineOptions) -> Runner:
        return PacedRunner(source.load_tokenizer())


def build(args: dict[str, object]) -> serve.Application:
    return assemble(AppConfig.model_validate(args), PacedReplica)
