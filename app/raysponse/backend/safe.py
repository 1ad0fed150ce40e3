"""The safe path: the model's own attention and cache, one sequence at a time within each step."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import transformers

from raysponse.backend.model.forward import Carried, plan_capacity
from raysponse.backend.model.hf_model import context_tokens
from raysponse.backend.model.pages import Storage
from raysponse.backend.model.staging import to_device
from raysponse.backend.model.trial import TOLERANCE, Trial
from raysponse.core.engine_options import EngineOptions
from raysponse.engine.interface import Capacity, Span

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")  # It varies with the model and the release.


@torch.inference_mode()
def safe_forward(
    model: transformers.PreTrainedModel, options: EngineOptions, tolerance: float | None = None
) -> SafeForward:
    """A SafeForward that uses the model's cache, unless a trial shows that it must not.

    `tolerance` is the trial's, for a model that rounds more coarsely than its dtype says.
    """
    trial = Trial(model)
    arguments = inspect.signature(model.forward).parameters
    cache_argument = next((name for name in _CACHE_ARGUMENTS if name in arguments), None)
    forward = SafeForward(model, cache_argument, options)
    # A few models keep state in their layers, where sequences would mix.
    if trial.disagreement(forward, tolerance or TOLERANCE[model.dtype]):
        return SafeForward(model, None, options)
    return forward


class _Cached(NamedTuple):
    cache: Any  # The model's own, or None.
    length: int


_NOTHING_CACHED = _Cached(None, 0)


class SafeForward:
    """A Forward that keeps one of transformers' caches for each sequence. With no `cache_argument`, it keeps none."""

    media = None

    def __init__(self, model: transformers.PreTrainedModel, cache_argument: str | None, options: EngineOptions) -> None:
        config = model.config.get_text_config(decoder=True)
        self._model = model
        self._cache_argument = cache_argument
        self._arguments = inspect.signature(model.forward).parameters
        self._sequences: dict[int, _Cached] = {}
        self._vocabulary_size = config.vocab_size
        _, two_token_cache = self._extend(_NOTHING_CACHED, range(2), 1)
        _, three_token_cache = self._extend(_NOTHING_CACHED, range(3), 1)
        # Some recurrent layers start afresh when given several tokens, so these get a prompt whole, as in `generate`.
        self._takes_chunks = _holds_only_keys_and_values(two_token_cache)
        self.description = "one sequence at a time" + ("" if cache_argument else ", recomputed for every token")
        self.capacity = self._plan_capacity(_tensor_bytes(two_token_cache), _tensor_bytes(three_token_cache), options)

    def logits(self, spans: Sequence[Span], carried: Carried | None = None) -> torch.Tensor:
        rows = []
        for span in spans:
            if span.logit_count:
                rows.append(self._advance(span))
            elif self._takes_chunks:
                self._advance(span)
        if not rows:
            return torch.empty(0, self._vocabulary_size, device=self._model.device)
        return torch.cat(rows).float()

    def storage(self) -> Storage:
        return {}

    def release(self, key: int) -> None:
        self._sequences.pop(key, None)

    def _advance(self, span: Span) -> torch.Tensor:
        """Brings a sequence's cache to the span's end, and returns at least one row of logits."""
        logit_count = max(1, span.logit_count)
        cached = self._sequences.pop(span.key, _NOTHING_CACHED)
        if not self._can_extend(cached.length, span.end, logit_count):
            cached = _NOTHING_CACHED
        logits, cache = self._extend(cached, span.tokens[cached.length : span.end], logit_count)
        if cache is not None:
            self._sequences[span.key] = _Cached(cache, span.end)
        return logits

    def _can_extend(self, start: int, end: int, logit_count: int) -> bool:
        if end - start < logit_count:  # A cache can't be wound back.
            return False
        return self._takes_chunks or end - start == 1

    def _extend(self, cached: _Cached, tokens: Sequence[int], logit_count: int) -> tuple[torch.Tensor, Any]:
        """Runs the model, and returns the last tokens' logits and the new cache."""
        device = self._model.device
        inputs = {"input_ids": to_device(torch.tensor([tokens]), device), "use_cache": False}
        if self._cache_argument:
            inputs |= {self._cache_argument: cached.cache, "use_cache": True}
        if "logits_to_keep" in self._arguments:
            inputs["logits_to_keep"] = logit_count
        if cached.length and "position_ids" in self._arguments:  # Some models don't count what is in their cache.
            inputs["position_ids"] = torch.arange(cached.length, cached.length + len(tokens), device=device)[None]
        output = self._model(**inputs)
        return output.logits[0, -logit_count:], output.get(self._cache_argument)

    def _plan_capacity(self, two_tokens_bytes: int, three_tokens_bytes: int, options: EngineOptions) -> Capacity:
        """Blocks only count memory here. One covers a sequence's recurrent state, so that short ones count too."""
        token_bytes = max(three_tokens_bytes - two_tokens_bytes, two_tokens_bytes // 1024, 1024)
        block_size = max(16, two_tokens_bytes // token_bytes)
        context = context_tokens(self._model.config)
        capacity = plan_capacity(self._model.device, token_bytes, block_size, context, options)
        return replace(capacity, shares_blocks=False, free_rows=0, overlaps_steps=False)


def _holds_only_keys_and_values(cache: object) -> bool:
    plain = (transformers.DynamicLayer, transformers.cache_utils.DynamicSlidingWindowLayer)
    return type(cache) is transformers.DynamicCache and all(type(layer) in plain for layer in cache.layers)


def _tensor_bytes(part: object) -> int:
    """The size of the tensors in a cache, whatever its layout."""
    match part:
        case torch.Tensor():
            return part.nbytes
        case list() | tuple():
            return sum(map(_tensor_bytes, part))
        case dict():
            return sum(map(_tensor_bytes, part.values()))
        case _:
            return _tensor_bytes(vars(part)) if hasattr(part, "__dict__") and not callable(part) else 0
