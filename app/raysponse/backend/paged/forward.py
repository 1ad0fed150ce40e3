"""The paged path: a transformers model, run on one flat batch, with our attention in place of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from raysponse.backend.model.forward import Carried, Unsupported, plan_capacity
from raysponse.backend.model.hf_model import context_tokens
from raysponse.backend.model.pages import Storage
from raysponse.backend.model.trial import TOLERANCE, Trial
from raysponse.backend.paged.attention import (
    BLOCK_SIZE,
    Attend,
    Attention,
    Layer,
    Store,
    TorchAttention,
    slots,
    store,
    upload,
)
from raysponse.backend.paged.fusion import FusedLayers, fuse_layers
from raysponse.backend.paged.graphs import DecodeGraphs, Graphing, replay_disagreement
from raysponse.backend.paged.mla import keep_latents, with_latents
from raysponse.backend.paged.overrides import copy_with_attention
from raysponse.backend.paged.probe import Layout, probe
from raysponse.backend.paged.recurrent import StatePool
from raysponse.backend.paged.step import LayerCache, StateGroup, Step
from raysponse.core.engine_options import EngineOptions
from raysponse.core.logs import logger
from raysponse.engine.interface import PageKind, Span

_ATTENTION_NAME = "raysponse_paged"  # It has no mask function, so transformers builds no masks.


@dataclass(frozen=True, slots=True)
class Kernels:
    """What the paged path computes with. The defaults are plain torch, and run on any device."""

    attention: type[Attention] = TorchAttention
    store: Store = store
    fused: FusedLayers | None = None
    graphing: Graphing | None = None
    cache_dtype: torch.dtype | None = None  # By default, the model's.


TORCH_KERNELS = Kernels()


@torch.inference_mode()
def paged_forward(
    model: transformers.PreTrainedModel,
    options: EngineOptions,
    kernels: Kernels = TORCH_KERNELS,
    tolerance: float | None = None,
) -> PagedForward:
    """A PagedForward that has given the model's own logits in a trial. Otherwise it raises Unsupported.

    `tolerance` is the trial's, for a model that rounds more coarsely than its dtype says.
    """
    tolerance = tolerance or TOLERANCE[model.dtype]
    layout = probe(model)
    if any(layer.is_latent for layer in layout.layers):  # A latent is too wide for Triton's tiles.
        kernels = replace(kernels, attention=TorchAttention, graphing=None)
    if layout.states:  # A graph's buffers don't say whose state a row has.
        kernels = replace(kernels, graphing=None)

    trial = Trial(model)
    forward = PagedForward(model, layout, kernels, options)
    reason = trial.disagreement(forward, tolerance)
    if reason and forward.fused_layers:
        logger.warning(f"This model's layers run unfused: fused, {reason}.")
        forward.unfuse()
        reason = trial.disagreement(forward, tolerance)
    if reason:
        raise Unsupported(reason)

    if kernels.graphing:
        reason = forward.capture(kernels.graphing, options.max_sequences)
        if reason:
            logger.warning(f"This model decodes without CUDA graphs: {reason}.")
    return forward


class PagedForward:
    """A Forward that runs its own copy of the model's modules, into which our layers are installed at load."""

    media = None

    def __init__(
        self, model: transformers.PreTrainedModel, layout: Layout, kernels: Kernels, options: EngineOptions
    ) -> None:
        self._original = model
        self._kernels = kernels
        self._device = model.device
        self._head_size = layout.layers[0].head_size
        self._cache_dtype = kernels.cache_dtype or model.dtype
        token_bytes = sum(2 * each.kv_heads * each.head_size for each in layout.layers) * self._cache_dtype.itemsize
        state_bytes = sum(spec.nbytes for specs in layout.states.values() for spec in specs.values())
        context = context_tokens(model.config)
        self.capacity = plan_capacity(self._device, token_bytes, BLOCK_SIZE, context, options, state_bytes)

        self._states = StatePool(layout.states, self.capacity.state_count, self._device)
        self._caches_by_name = {
            name: [self._allocate_cache(layer) for layer in visits] for name, visits in layout.attention.items()
        }
        self.graphs: DecodeGraphs | None = None
        self._install(kernels.fused)

    def unfuse(self) -> None:
        """Goes back to transformers' own norms, MLPs and rotary embedding."""
        self._install(None)

    def capture(self, graphing: Graphing, max_sequences: int) -> str | None:
        """Turns graphs on for decodes, or says why not."""
        try:
            graphs = DecodeGraphs(self._run_decodes, graphing, self.capacity, max_sequences, self._device)
            reason = replay_disagreement(graphs, self.logits, self._model.dtype)
        except Exception as error:
            return f"a capture failed with {error!r}"
        self.graphs = None if reason else graphs
        return reason

    @torch.inference_mode()
    def logits(self, spans: Sequence[Span], carried: Carried | None = None) -> torch.Tensor:
        row_ends = np.cumsum([span.end - span.start for span in spans])
        carried_rows = None
        if carried:
            indices, drawn = carried
            carried_rows = (upload(row_ends[indices] - 1, self._device), drawn)
        if self.graphs and self.graphs.fits(spans):
            return self.graphs.logits(spans, carried_rows)

        batch = upload(_flat_batch(spans), self._device)
        if carried_rows:
            rows, drawn = carried_rows
            batch[0].index_copy_(0, rows, drawn.long())
        wanted = [np.arange(end - span.logit_count, end) for span, end in zip(spans, row_ends, strict=True)]
        logit_rows = upload(np.concatenate(wanted), self._device)
        attend = self._kernels.attention(spans, self._device)
        return self._run(batch, attend, self._states.begin_step(spans), logit_rows).float()

    def storage(self) -> Storage:
        caches = [cache.keys_and_values for visits in self._caches_by_name.values() for cache in visits]
        blocks = [cache.unflatten(1, (-1, BLOCK_SIZE)).transpose(0, 1) for cache in caches]
        states = self._states.tensors
        return {PageKind.BLOCK: blocks} | ({PageKind.STATE: states} if states else {})

    def release(self, key: int) -> None:
        """Nothing is kept outside the pages."""

    def _allocate_cache(self, layer: Layer) -> LayerCache:
        slot_count = (self.capacity.block_count + 1) * BLOCK_SIZE  # The graphs' padding writes to the last block.
        shape = (2, slot_count, layer.kv_heads, layer.head_size)
        return LayerCache(layer, torch.empty(shape, dtype=self._cache_dtype, device=self._device))

    def _install(self, fused: FusedLayers | None) -> None:
        """Makes the copy of the model that steps run."""
        model = copy_with_attention(self._original, _ATTENTION_NAME)
        self.fused_layers = fuse_layers(model, fused, self._head_size) if fused else {}
        keep_latents(model)
        self._states.install(model)
        self._model = model
        self._caches: dict[object, list[LayerCache]] = {
            model.get_submodule(name): caches for name, caches in self._caches_by_name.items()
        }

    def _run_decodes(self, batch: torch.Tensor, attend: Attend) -> torch.Tensor:
        return self._run(batch, attend, state_groups=[], logit_rows=0)

    def _run(
        self, batch: torch.Tensor, attend: Attend, state_groups: list[StateGroup], logit_rows: torch.Tensor | int
    ) -> torch.Tensor:
        """One pass of the model. `batch` is [tokens, positions, slots], and `logit_rows` of 0 means all."""
        step = Step(self._caches, batch[2], self._kernels.store, attend, state_groups)
        output = self._model(
            input_ids=batch[:1], position_ids=batch[1:2], logits_to_keep=logit_rows, use_cache=False, paged_step=step
        )
        logits: torch.Tensor = output.logits[0]
        return logits


def _flat_batch(spans: Sequence[Span]) -> NDArray[np.int64]:
    """The spans' tokens, positions and cache slots, end to end, as three rows."""
    tokens = [token for span in spans for token in span.tokens[span.start : span.end]]
    positions = [np.arange(span.start, span.end) for span in spans]
    cache_slots = [slots(span, own) for span, own in zip(spans, positions, strict=True)]
    return np.array([tokens, np.concatenate(positions), np.concatenate(cache_slots)])


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    paged_step: Step,
    **probed: object,
) -> tuple[torch.Tensor, None]:
    """What each attention layer calls: it stores the step's keys and values, and then attends to the cache."""
    layer, cache = paged_step.cache_of(module)
    dtype = value.dtype
    query, key, value = (states[0].transpose(0, 1).to(cache.dtype) for states in (query, key, value))
    paged_step.store(cache, paged_step.slots, key, value)
    return paged_step.attend(layer, query, cache[0], cache[1])[None].to(dtype), None


transformers.AttentionInterface.register(_ATTENTION_NAME, with_latents(_attend))
