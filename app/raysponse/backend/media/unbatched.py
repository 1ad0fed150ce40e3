"""For models whose positions or attention depend on media: such a sequence runs alone, in the model's own forward."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import transformers

from raysponse.backend.media.encoder import ModelMedia
from raysponse.backend.media.processor import Inputs, Processed, joined, on_device
from raysponse.backend.model.forward import Carried, Forward
from raysponse.backend.model.pages import Storage
from raysponse.engine.interface import Capacity, Span


@dataclass(slots=True)
class _State:
    """One sequence's own cache, and the logits after it."""

    cache: Any
    length: int
    position: int  # The next token's. With M-RoPE, an image takes fewer positions than tokens.
    logits: torch.Tensor


class UnbatchedMediaForward:
    """A Forward that runs each sequence with media by itself. Those without stay on the inner path."""

    def __init__(self, inner: Forward, model: transformers.PreTrainedModel, media: ModelMedia) -> None:
        self._inner = inner
        self._model = model
        self.media = media
        arguments = inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"
        self._settings = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in arguments else {})
        self._vocabulary_size = model.config.get_text_config(decoder=True).vocab_size
        self._states: dict[int, _State] = {}

    @property
    def capacity(self) -> Capacity:
        return self._inner.capacity

    def logits(self, spans: Sequence[Span], carried: Carried | None = None) -> torch.Tensor:
        text = [span for span in spans if not span.media]
        if len(text) == len(spans):
            return self._inner.logits(spans, carried)
        shared = iter(self._inner.logits(text).split([span.logit_count for span in text]) if text else ())
        rows = []
        for span in spans:
            if not span.media:
                rows.append(next(shared))
            elif span.samples:
                rows.append(self._advance(span))
        return torch.cat(rows) if rows else torch.empty(0, self._vocabulary_size, device=self._model.device)

    def storage(self) -> Storage:
        return self._inner.storage()

    def release(self, key: int) -> None:
        self._states.pop(key, None)
        self._inner.release(key)

    def _advance(self, span: Span) -> torch.Tensor:
        state = self._states.pop(span.key, None) or self._read_whole(span)
        for token in span.tokens[state.length : span.end]:  # Singly: some recurrent layers take no more.
            inputs = {"input_ids": torch.tensor([[token]]), "position_ids": torch.tensor([[state.position]])}
            state = self._run(inputs, state.cache, state.length + 1, state.position + 1)
        self._states[span.key] = state
        return state.logits.to(torch.float32, copy=True)

    def _read_whole(self, span: Span) -> _State:
        """Reads the prompt in one pass, with any output from before a preemption or a failover."""
        if any(placed.encoded is None for placed in span.media):
            self.media.encode(span.job.tenant, span.media)
        prompt = list(span.tokens[: span.end])
        parts = []
        for placed in span.media:
            start = placed.start
            for part in cast(list[Processed], placed.encoded):
                parts.append((start, part))
                start += len(part.tokens)
        inputs = {"input_ids": torch.tensor([prompt]), **joined(parts, len(prompt))}
        seen: Inputs = {}
        with self.media.decoder.calling(seen.update), self.media.features_given(span.job.tenant, span.media):
            state = self._run(inputs, None, len(prompt), len(prompt))
        positions = seen.get("position_ids")
        if positions is not None:
            state.position = int(positions.flatten()[-1]) + 1
        return state

    def _run(self, inputs: Inputs, cache: Any, length: int, position: int) -> _State:
        output = self._model(**on_device(inputs, self._model), **{self._cache_argument: cache}, **self._settings)
        return _State(output[self._cache_argument], length, position, output.logits[0, -1:].clone())
