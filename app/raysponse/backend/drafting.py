"""Draft tokens from a cheaper model on the fused CPU path: a 4-bit copy of the served one, or a smaller relative."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from raysponse.backend.cpu.forward import Costs, FusedForward, foreseen_costs, unsupported_reason
from raysponse.backend.cpu.program.packing import Packer
from raysponse.backend.cpu.program.structs import WEIGHT_BITS
from raysponse.backend.model.forward import GIB, free_memory
from raysponse.backend.model.hf_model import empty_model, read_config
from raysponse.backend.model.progress import log_phase
from raysponse.backend.model.rope import pin_longrope
from raysponse.backend.sampling.sampler import sample
from raysponse.backend.weights.checkpoint import Checkpoint
from raysponse.backend.weights.open import open_checkpoint
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import StartupError
from raysponse.core.source.model_source import ModelSource
from raysponse.engine.interface import ExtendedTokens, PageKind, Span

CPU = torch.device("cpu")
# A pass is bound by the bytes that it reads, so other work is counted in those too.
DRAW_BYTES = 20 << 20
FURTHER_ROW_SHARE = 0.25
# By default a copy is made only of a model that is this large, and if it takes this share of what the cache leaves.
LEAST_PASS_BYTES = 200 << 20
MOST_MEMORY_SHARE = 0.2


class ModelDrafter:
    """A Drafter. A copy writes to the model's own cache, at positions that the next step computes again."""

    def __init__(self, target: FusedForward, draft: FusedForward, description: str, *, has_own_cache: bool) -> None:
        self.description = description
        self._target = target
        self._draft = draft
        self._has_own_cache = has_own_cache

    def cost(self, spans: Sequence[Span], count: int) -> float:
        cached = sum(span.end for span in spans)
        weights = self._draft.costs.pass_bytes * (1 + FURTHER_ROW_SHARE * (len(spans) - 1))
        own = weights + cached * self._draft.costs.token_bytes + len(spans) * DRAW_BYTES
        target = self._target.costs.pass_bytes + cached * self._target.costs.token_bytes + DRAW_BYTES
        return (count + self._has_own_cache) * own / target

    @torch.inference_mode()
    def draft(self, spans: Sequence[Span], count: int) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in spans]
        for _ in range(count):
            ahead = [_after(span, draft) for span, draft in zip(spans, drafts, strict=True)]
            logits = self._draft.logits(self._readable(ahead))
            for draft, drawn in zip(drafts, sample(self._as_targets(logits), ahead), strict=True):
                draft.append(drawn.token)
        return drafts

    def follow(self, spans: Sequence[Span]) -> None:
        """Keeps a separate model's cache in step with the target's, block for block."""
        if self._has_own_cache:
            unsampled = [replace(span, tokens=ExtendedTokens(span.tokens, [0]), scored=0) for span in spans]
            self._draft.logits(self._readable(unsampled))

    def own_blocks(self) -> list[torch.Tensor]:
        """A separate model's cache, which moves with the target's."""
        return self._draft.storage()[PageKind.BLOCK] if self._has_own_cache else []

    def _readable(self, spans: list[Span]) -> list[Span]:
        """Relatives pad their vocabularies to different sizes."""
        size = self._draft.vocabulary_size
        if size >= self._target.vocabulary_size:
            return spans
        return [
            replace(span, tokens=[token if token < size else 0 for token in span.tokens])
            if max(span.tokens[span.start : span.end]) >= size
            else span
            for span in spans
        ]

    def _as_targets(self, logits: torch.Tensor) -> torch.Tensor:
        margin = self._target.vocabulary_size - logits.shape[1]
        return torch.nn.functional.pad(logits, (0, margin), value=-torch.inf) if margin else logits


def _after(span: Span, draft: list[int]) -> Span:
    """The span of the draft's last token. Only the first draw has its mask; the scheduler checks the others."""
    if not draft:
        return span
    end = span.end + len(draft)
    return replace(span, tokens=ExtendedTokens(span.tokens, list(draft)), start=end - 1, end=end, mask=None)


def check_no_drafter(options: EngineOptions, not_fused: str) -> None:
    if options.speculate and options.draft not in ("auto", "none"):
        raise StartupError(f"draft is {options.draft}, which needs the fused CPU path, but {not_fused}.")


def load_drafter(
    target: FusedForward, source: ModelSource, model: PreTrainedModel, checkpoint: Checkpoint, options: EngineOptions
) -> ModelDrafter | None:
    if not options.speculate or options.draft == "none":
        return None
    if target.is_recurrent:
        if options.draft != "auto":
            raise StartupError(f"draft is {options.draft}, but a model with recurrent layers can't verify drafts.")
        return None
    if options.draft not in ("auto", "self"):
        return _load_draft_model(target, source, options)
    packer = Packer(target.packer.instruction_set, replace(options, quantize="int4"), original=target.packer)
    needed = packer.estimate_bytes(model, checkpoint)
    cache_bytes = target.costs.cache_bytes(target.capacity)
    is_wide = WEIGHT_BITS[target.packer.commonest_format] >= 16
    if options.draft == "auto" and not (is_wide and copy_pays(target.costs, needed, free_memory(CPU) - cache_bytes)):
        return None
    _check_draft_fits(needed + cache_bytes, options)
    log_phase(source, "making a 4-bit copy to draft with")
    copy = target.with_weights(model, checkpoint, packer)
    return ModelDrafter(target, copy, "a 4-bit copy of itself", has_own_cache=False)


def copy_pays(costs: Costs, copy_bytes: int, spare_bytes: int) -> bool:
    """Whether a model of 16 bits or more gets a copy by default."""
    is_large = costs.pass_bytes >= LEAST_PASS_BYTES
    return is_large and not costs.has_experts and copy_bytes < MOST_MEMORY_SHARE * spare_bytes


def _check_draft_fits(needed: int, options: EngineOptions) -> None:
    free = free_memory(CPU)
    if needed > free:
        raise StartupError(
            f"draft is {options.draft}, which with the KV cache needs {needed / GIB:.1f} GiB of memory, "
            f"and only {free / GIB:.1f} GiB is free: lower cache_gib, or set draft to none."
        )


def _load_draft_model(target: FusedForward, target_source: ModelSource, options: EngineOptions) -> ModelDrafter:
    """It needs no trial, since a wrong draft only costs time."""
    source = ModelSource.fetch(options.draft, weights=True)
    if not _spell_alike(source, target_source):
        raise StartupError(f"The draft model {options.draft} has another vocabulary than the model.")
    config = read_config(source)
    pin_longrope(config, options)
    model = empty_model(source, config)
    reason = unsupported_reason(model, options)
    if reason:
        raise StartupError(f"The draft model {options.draft} needs the fused CPU path, but {reason}.")
    checkpoint = open_checkpoint(source, model)
    packer = Packer(target.packer.instruction_set, replace(options, quantize=options.quantize or "int8"))
    cache_bytes = sum(costs.cache_bytes(target.capacity) for costs in (target.costs, foreseen_costs(model)))
    _check_draft_fits(packer.estimate_bytes(model, checkpoint) + cache_bytes, options)
    draft = FusedForward(model, checkpoint, packer, options, target.capacity)
    if draft.is_recurrent:
        raise StartupError(f"The draft model {options.draft} has recurrent layers, which can't take a draft back.")
    return ModelDrafter(target, draft, options.draft, has_own_cache=True)


def _spell_alike(one: ModelSource, other: ModelSource) -> bool:
    """Whether their tokens have the same ids, but for the few control tokens in which relatives differ."""
    ours = one.load_tokenizer().get_vocab()
    theirs = other.load_tokenizer().get_vocab()
    return len(ours.items() & theirs.items()) >= 0.98 * max(len(ours), len(theirs))
