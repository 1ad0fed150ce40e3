"""The paged path: a transformers model, run on one flat batch, with our attention in place of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import transformers

from raysponse.backend.model.forward import Carried, Unsupported, plan_capacity
from raysponse.backend.model.hf_model import context_tokens
from raysponse.backend.model.pages import Storage
from raysponse.backend.model.trial import TOLERANCE, Trial
from raysponse.backend.paged.attention import BLOCK_SIZE, Attend, Layer, upload
from raysponse.backend.paged.batch import FlatBatch, pool_sizes
from raysponse.backend.paged.fusion import FusedLayers, fuse_layers
from raysponse.backend.paged.graphs.replay import Graphing, StepGraphs
from raysponse.backend.paged.graphs.trial import drop_wrong_graphs
from raysponse.backend.paged.kernels import TORCH_KERNELS, Kernels, with_working_attention
from raysponse.backend.paged.mla import keep_latents, with_latents
from raysponse.backend.paged.overrides import copy_with_attention
from raysponse.backend.paged.probe import Layout, probe
from raysponse.backend.paged.recurrent import StatePool
from raysponse.backend.paged.step import LayerCache, StateGroup, Step
from raysponse.core.engine_options import EngineOptions
from raysponse.core.logs import logger
from raysponse.engine.interface import PageKind, Span

_ATTENTION_NAME = "raysponse_paged"  # It has no mask function, so transformers builds no masks.


def with_cache_rounding(tolerance: float, options: EngineOptions) -> float:
    """A trial's tolerance, widened if the cache has 8 bits."""
    return max(tolerance, TOLERANCE[torch.bfloat16]) if options.cache_dtype == "int8" else tolerance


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
    tolerance = with_cache_rounding(tolerance or TOLERANCE[model.dtype], options)
    layout = probe(model)
    if options.cache_dtype == "int8":
        kernels = replace(kernels, cache_dtype=torch.int8)
    kernels = with_working_attention(kernels, layout.layers, model.dtype, model.device)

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
        reason = forward.capture(kernels.graphing, options.max_sequences, tolerance)
        if reason and forward.graphs:
            logger.warning(f"Some of this model's steps run without CUDA graphs: {reason}.")
        elif reason:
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
        self.capacity = plan_capacity(
            self._device,
            layout.token_bytes(self._cache_dtype),
            BLOCK_SIZE,
            context_tokens(model.config),
            options,
            layout.state_bytes,
            window=layout.window(self._cache_dtype),
        )
        self._pool_sizes = pool_sizes(self.capacity)

        self._states = StatePool(layout.states, self.capacity.state_count + 1, self._device)  # And padding's.
        sliding = layout.sliding if self.capacity.window_tokens else []
        self._caches_by_name = {
            name: [self._allocate_cache(layer, pool=int(name in sliding)) for layer in visits]
            for name, visits in layout.attention.items()
        }
        self.graphs: StepGraphs | None = None
        self._install(kernels.fused)

    def unfuse(self) -> None:
        """Goes back to transformers' own norms, MLPs and rotary embedding, and to recurrence in torch."""
        self._install(None)

    def capture(self, graphing: Graphing, max_sequences: int, tolerance: float) -> str | None:
        """Turns on each graph that gives the eager step's logits. If any doesn't, it says why."""
        try:
            graphs = StepGraphs(self._run, graphing, self.capacity, max_sequences, self._device)
            drop_wrong_graphs(graphs, self._eager_logits, self.capacity, tolerance)
        except Exception as error:
            return f"a capture failed with {error!r}"
        self.graphs = graphs if graphs.shapes else None
        return graphs.failures[min(graphs.failures)] if graphs.failures else None

    @torch.inference_mode()
    def logits(self, spans: Sequence[Span], carried: Carried | None = None) -> torch.Tensor:
        is_all_carried = carried is not None and len(carried[0]) == len(spans)
        batch = FlatBatch(spans, len(self._pool_sizes), is_all_carried=is_all_carried)
        carried_rows = None
        if carried:
            indices, drawn = carried
            carried_rows = (upload(batch.row_ends[indices] - 1, self._device), drawn)
        if self.graphs and (shape := self.graphs.shape_for(batch)):
            return self.graphs.logits(shape, batch, carried_rows)
        return self._eager_logits(batch, carried_rows)

    def storage(self) -> Storage:
        storage: Storage = {PageKind.BLOCK: [], PageKind.WINDOW_BLOCK: [], PageKind.STATE: self._states.tensors}
        for visits in self._caches_by_name.values():
            for _, cache, pool in visits:
                kind = PageKind.WINDOW_BLOCK if pool else PageKind.BLOCK
                storage[kind].append(cache.unflatten(1, (-1, BLOCK_SIZE)).transpose(0, 1))
        return {kind: tensors for kind, tensors in storage.items() if tensors}

    def release(self, key: int) -> None:
        if self.graphs:
            self.graphs.release(key)

    def _allocate_cache(self, layer: Layer, pool: int) -> LayerCache:
        slot_count = (self._pool_sizes[pool] + 1) * BLOCK_SIZE  # The graphs' padding writes to the last block.
        shape = (2, slot_count, *layer.slot_shape(self._cache_dtype))
        # An 8-bit slot has padding that nothing writes, and a folder's pages are named by a digest of a few slots.
        allocate = torch.zeros if self._cache_dtype == torch.int8 else torch.empty
        return LayerCache(layer, allocate(shape, dtype=self._cache_dtype, device=self._device), pool)

    def _install(self, fused: FusedLayers | None) -> None:
        """Makes the copy of the model that steps run."""
        model = copy_with_attention(self._original, _ATTENTION_NAME)
        self.fused_layers = fuse_layers(model, fused, self._head_size) if fused else {}
        keep_latents(model)
        self._states.install(model, fused.recur if fused else None)
        self._model = model
        self._caches: dict[object, list[LayerCache]] = {
            model.get_submodule(name): caches for name, caches in self._caches_by_name.items()
        }

    def _eager_logits(self, batch: FlatBatch, carried: tuple[torch.Tensor, torch.Tensor] | None = None) -> torch.Tensor:
        columns = upload(np.array([batch.tokens, batch.positions, *batch.slots]), self._device)
        if carried:
            rows, drawn = carried
            columns[0].index_copy_(0, rows, drawn.long())
        attends = [self._kernels.attention(batch.spans_in(pool), self._device) for pool in range(len(batch.slots))]
        logit_rows = upload(batch.logit_rows, self._device)
        return self._run(columns, attends, self._states.begin_step(batch.spans), logit_rows).float()

    def _run(
        self, batch: torch.Tensor, attends: list[Attend], state_groups: list[StateGroup], logit_rows: torch.Tensor | int
    ) -> torch.Tensor:
        """One pass of the model. `batch` is [tokens, positions, *slots], and `logit_rows` of 0 means all."""
        step = Step(self._caches, batch[2:].unbind(), self._kernels.store, attends, state_groups)
        output = self._model(
            input_ids=batch[:1], position_ids=batch[1:2], logits_to_keep=logit_rows, use_cache=False, paged_step=step
        )
        logits: torch.Tensor = output.logits[0]
        return logits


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
    layer, cache, pool = paged_step.cache_of(module)
    dtype = value.dtype
    computed_in = cache.dtype if cache.is_floating_point() else dtype
    query, key, value = (states[0].transpose(0, 1).to(computed_in) for states in (query, key, value))
    paged_step.store(cache, paged_step.slots[pool], key, value)
    return paged_step.attends[pool](layer, query, cache[0], cache[1])[None].to(dtype), None


transformers.AttentionInterface.register(_ATTENTION_NAME, with_latents(_attend))
