"""The paged path: a transformers model, run on one flat batch, with our attention in place of its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import transformers

from raysponse.backend.cuda.graphs import DecodeGraphs, Graphing
from raysponse.backend.cuda.replay_check import replay_disagreement
from raysponse.backend.model.forward import Carried, plan_capacity
from raysponse.backend.model.hf_model import context_tokens
from raysponse.backend.model.selfcheck import disagreement
from raysponse.backend.paged.attention import BLOCK_TOKENS, Attend, Layer, TorchAttention, slots, upload
from raysponse.backend.paged.fusion import Swap, find_swaps, swapped
from raysponse.backend.paged.kernels import Kernels, kernels_for
from raysponse.backend.paged.mla import latent_swaps, with_latents
from raysponse.backend.paged.probe import Survey, Unsupported, attention_named, survey
from raysponse.backend.paged.recurrent import StatePool
from raysponse.core.engine_options import EngineOptions
from raysponse.core.logs import logger
from raysponse.engine.interface import Span, StatefulCapacity

_NAME = "raysponse_paged"  # It has no mask function, so transformers builds no masks.


@torch.inference_mode()
def paged_forward(
    model: transformers.PreTrainedModel, options: EngineOptions, kernels: Kernels | None = None
) -> PagedForward:
    """Raises Unsupported unless we know all that the model asks of attention, and a trial gives its own logits."""
    found, kernels = survey(model), kernels or kernels_for(model.device)
    if any(layer.is_latent for layer in found.layers):  # A latent is too wide for the Triton kernel's tiles.
        kernels = replace(kernels, attention=TorchAttention, graphing=None)
    if found.states:  # A graph's buffers don't say whose state a row has.
        kernels = replace(kernels, graphing=None)
    forward = PagedForward(model, found, kernels, options)
    if kernels.fused:
        forward.swaps = find_swaps(model, kernels.fused, found.layers[0].head_size)
    reason = disagreement(forward, model)
    if reason and forward.swaps:
        logger.warning(f"This model's layers run unfused: fused, {reason}.")
        forward.swaps = []
        reason = disagreement(forward, model)
    if reason:
        raise Unsupported(reason)
    if kernels.graphing and (reason := forward.capture(kernels.graphing, options.max_sequences)):
        logger.warning(f"This model decodes without CUDA graphs: {reason}.")
    return forward


class PagedForward:
    media = None

    def __init__(
        self, model: transformers.PreTrainedModel, found: Survey, kernels: Kernels, options: EngineOptions
    ) -> None:
        transformers.AttentionInterface.register(_NAME, with_latents(_attend))
        layers, states = found
        self._model, self._kernels, self._device = model, kernels, model.device
        token_bytes = sum(2 * layer.kv_heads * layer.head_size for layer in layers) * model.dtype.itemsize
        context, state_bytes = context_tokens(model.config), sum(state.nbytes for state in states)
        self.capacity = plan_capacity(self._device, token_bytes, BLOCK_TOKENS, context, options, state_bytes)
        self._states = (
            StatePool(model, states, self.capacity.state_count) if isinstance(self.capacity, StatefulCapacity) else None
        )
        self._latent_swaps = latent_swaps(model)
        slot_count = (self.capacity.block_count + 1) * BLOCK_TOKENS  # The graphs' padding writes to the last block.
        self._caches = [
            (layer, torch.empty(2, slot_count, layer.kv_heads, layer.head_size, dtype=model.dtype, device=self._device))
            for layer in layers
        ]
        self.swaps: list[Swap] = []
        self.graphs: DecodeGraphs | None = None

    def capture(self, graphing: Graphing, max_sequences: int) -> str | None:
        """Turns graphs on for decodes, or says why not."""
        try:
            graphs = DecodeGraphs(self._run, graphing, self.capacity, max_sequences, self._device)
            reason = replay_disagreement(graphs, self.logits, self._model.dtype)
        except Exception as error:
            return f"a capture failed with {error!r}"
        self.graphs = None if reason else graphs
        return reason

    @torch.inference_mode()
    def logits(self, spans: Sequence[Span], carried: Carried | None = None) -> torch.Tensor:
        """`carried` names one-token spans by index, and holds their real tokens, which may not be drawn yet."""
        ends = np.cumsum([span.end - span.start for span in spans])
        carried_rows = (upload(ends[carried[0]] - 1, self._device), carried[1]) if carried else None
        if self.graphs and self.graphs.fits(spans):
            return self.graphs.logits(spans, carried_rows)
        positions = [np.arange(span.start, span.end) for span in spans]
        columns = [
            [token for span in spans for token in span.tokens[span.start : span.end]],
            np.concatenate(positions),
            np.concatenate([slots(span, own) for span, own in zip(spans, positions, strict=True)]),
        ]
        kept = np.concatenate([np.arange(end - span.logit_count, end) for span, end in zip(spans, ends, strict=True)])
        batch = upload(np.array(columns), self._device)
        if carried_rows:
            batch[0].index_copy_(0, carried_rows[0], carried_rows[1].long())
        with swapped(self._states.swaps_for(spans) if self._states else []):
            return self._run(batch, self._kernels.attention(spans, self._device), upload(kept, self._device)).float()

    def release(self, key: int) -> None:
        if self._states:
            self._states.release(key)

    def _run(self, batch: torch.Tensor, attention: Attend, kept: torch.Tensor | int = 0) -> torch.Tensor:
        """`batch` is [tokens, positions, slots]. `kept` picks the rows that get logits, and 0 is all."""
        step = _Step(batch[2], self._kernels, attention, iter(self._caches))
        with attention_named(_NAME, self._model), swapped(self._latent_swaps + self.swaps):
            output = self._model(
                input_ids=batch[:1], position_ids=batch[1:2], logits_to_keep=kept, use_cache=False, paged_step=step
            )
        logits: torch.Tensor = output.logits[0]
        return logits


@dataclass(frozen=True, slots=True)
class _Step:
    slots: torch.Tensor
    kernels: Kernels
    attention: Attend
    caches: Iterator[tuple[Layer, torch.Tensor]]  # In the order of the calls, as the survey saw them.


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    paged_step: _Step,
    **surveyed: object,
) -> tuple[torch.Tensor, None]:
    layer, cache = next(paged_step.caches)
    query, key, value = (states[0].transpose(0, 1).to(cache.dtype) for states in (query, key, value))
    paged_step.kernels.store(cache, paged_step.slots, key, value)
    return paged_step.attention(layer, query, cache[0], cache[1])[None], None
