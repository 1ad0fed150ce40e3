"""The safe path: the model's own attention and cache, one sequence at a time within each step."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers

from raysponse.backend.model.forward import Carried, plan_capacity
from raysponse.backend.model.hf_model import context_tokens
from raysponse.backend.model.selfcheck import disagreement
from raysponse.backend.paged.probe import rope_settings
from raysponse.core.engine_options import EngineOptions
from raysponse.engine.interface import Capacity, Span

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")  # It varies with the model and the release.


@torch.inference_mode()
def safe_forward(model: transformers.PreTrainedModel, options: EngineOptions) -> SafeForward:
    arguments = inspect.signature(model.forward).parameters
    forward = SafeForward(model, next((name for name in _CACHE_ARGUMENTS if name in arguments), None), options)
    # A few models keep state in their layers, where sequences would mix.
    return SafeForward(model, None, options) if disagreement(forward, model) else forward


class SafeForward:
    media = None

    def __init__(self, model: transformers.PreTrainedModel, cache_argument: str | None, options: EngineOptions) -> None:
        config = model.config.get_text_config(decoder=True)
        self._model, self._cache_argument = model, cache_argument
        self._arguments = inspect.signature(model.forward).parameters
        self._caches: dict[int, tuple[Any, int]] = {}  # Each with the number of tokens in it.
        self._vocabulary_size = config.vocab_size
        short, long = (self._extend(None, range(length), 0)[1] for length in (2, 3))
        # Some recurrent layers start afresh when given several tokens, so these get a prompt whole, as in `generate`.
        self._takes_chunks = _holds_only_keys_and_values(short)
        # LongRoPE turns to other frequencies past this length, for the earlier positions too.
        self._turning_points = [
            rope["original_max_position_embeddings"]
            for rope in rope_settings(config)
            if rope["rope_type"] == "longrope"
        ]
        self.description = "one sequence at a time" + ("" if cache_argument else ", recomputed for every token")
        self.capacity = self._ration(_tensor_bytes(short), _tensor_bytes(long), options)

    def logits(self, spans: Sequence[Span], carried: Carried | None = None) -> torch.Tensor:
        rows = []
        for span in spans:
            if span.samples:
                rows.append(self._advance(span))
            elif self._takes_chunks:
                self._advance(span)
        return torch.stack(rows).float() if rows else torch.empty(0, self._vocabulary_size, device=self._model.device)

    def release(self, key: int) -> None:
        self._caches.pop(key, None)

    def _advance(self, span: Span) -> torch.Tensor:
        cache, start = self._caches.pop(span.key, (None, 0))
        if any(start <= length < span.end for length in self._turning_points):
            cache, start = None, 0
        logits, cache = self._extend(cache, span.tokens[start : span.end], start)
        if cache is not None:
            self._caches[span.key] = cache, span.end
        return logits

    def _extend(self, cache: Any, tokens: Sequence[int], start: int) -> tuple[torch.Tensor, Any]:
        device = self._model.device
        inputs = {"input_ids": torch.tensor([tokens]).to(device, non_blocking=True), "use_cache": False}
        if self._cache_argument:
            inputs |= {self._cache_argument: cache, "use_cache": True}
        if "logits_to_keep" in self._arguments:
            inputs["logits_to_keep"] = 1
        if start and "position_ids" in self._arguments:  # Some models don't count what is in their cache.
            inputs["position_ids"] = torch.arange(start, start + len(tokens), device=device)[None]
        output = self._model(**inputs)
        return output.logits[0, -1], output.get(self._cache_argument)

    def _ration(self, two_tokens_bytes: int, three_tokens_bytes: int, options: EngineOptions) -> Capacity:
        """Blocks only count memory here. One covers a sequence's recurrent state, so that short ones count too."""
        token_bytes = max(three_tokens_bytes - two_tokens_bytes, two_tokens_bytes // 1024, 1024)
        block_size = max(16, two_tokens_bytes // token_bytes)
        context = context_tokens(self._model.config)
        capacity = plan_capacity(self._model.device, token_bytes, block_size, context, options)
        return replace(capacity, shares_blocks=False, free_rows=0, overlaps_steps=False)


def _holds_only_keys_and_values(cache: object) -> bool:
    plain = transformers.DynamicLayer, transformers.cache_utils.DynamicSlidingWindowLayer
    return type(cache) is transformers.DynamicCache and all(type(layer) in plain for layer in cache.layers)


def _tensor_bytes(part: object) -> int:
    """Of a cache, whatever its layout."""
    match part:
        case torch.Tensor():
            return part.nbytes
        case list() | tuple():
            return sum(map(_tensor_bytes, part))
        case dict():
            return sum(map(_tensor_bytes, part.values()))
        case _:
            return _tensor_bytes(vars(part)) if hasattr(part, "__dict__") and not callable(part) else 0
