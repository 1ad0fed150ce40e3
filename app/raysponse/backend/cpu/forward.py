"""The fused CPU path's forward pass, which is one call into our kernels."""

import copy
import ctypes
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from raysponse.backend.cpu.program.arena import Arena, padded
from raysponse.backend.cpu.program.builder import ProgramBuilder
from raysponse.backend.cpu.program.decoder import Decoder
from raysponse.backend.cpu.program.packing import Packer
from raysponse.backend.cpu.program.parts import Weights
from raysponse.backend.cpu.program.processor import best_instruction_set
from raysponse.backend.cpu.program.structs import WEIGHT_BITS, Format
from raysponse.backend.model.forward import Carried, Unsupported, plan_capacity
from raysponse.backend.model.hf_model import context_tokens
from raysponse.backend.model.pages import Storage
from raysponse.backend.model.trial import TRIAL_STEP_TOKENS
from raysponse.backend.weights.checkpoint import Checkpoint
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import StartupError
from raysponse.engine.interface import Capacity, PageKind, Span

DEFAULT_STEP_TOKENS = 512
# About how many tokens a step computes in the time of one, by a weight's bits. Measured with AVX2.
FREE_ROWS = {4: 2, 5: 2, 6: 2, 8: 4, 16: 7, 32: 7}
EXPERTS_FREE_ROWS = 2  # Each further token reads further experts.

Embeddings = tuple[Sequence[int], torch.Tensor]
"""Rows of a step, counted across its spans, and the inputs that replace their tokens' embeddings."""


class Costs(NamedTuple):
    """What a model's program reads and keeps."""

    pass_bytes: int  # About how much one token reads of the weights.
    token_bytes: int  # In the cache.
    state_bytes: int  # For each sequence, if it has recurrent layers.
    has_experts: bool

    @classmethod
    def of(cls, builder: ProgramBuilder, side: int) -> "Costs":
        sizes = builder.sizes
        token_bytes = max(1, 2 * sizes.block_stride // side)
        return cls(builder.pass_bytes, token_bytes, 4 * sizes.state_stride, sizes.slots > sizes.rows)

    def cache_bytes(self, capacity: Capacity) -> int:
        """Once it is full. Until then, the system counts the rest as free."""
        return capacity.block_count * capacity.block_size * self.token_bytes + capacity.state_count * self.state_bytes


def foreseen_costs(model: PreTrainedModel) -> Costs:
    """As if its weights had 16 bits. It reads none."""
    instruction_set = best_instruction_set()
    builder = ProgramBuilder(Arena(), instruction_set, rows=1)
    Decoder(model, Weights(), builder).write()
    builder.finish(has_fixed_cache=True)
    return Costs.of(builder, instruction_set.side)


def unsupported_reason(model: PreTrainedModel, options: EngineOptions) -> str | None:
    """Why the kernels can't run this model here, as a phrase for the log. It reads no weights."""
    if options.dtype not in ("auto", "bfloat16"):
        return f"dtype is {options.dtype}"
    try:
        foreseen_costs(model)
    except Unsupported as error:
        return str(error)
    except StartupError:
        raise
    except Exception as error:  # A variant of an architecture may lack any module or setting.
        return f"writing its program failed with {error!r}"
    return None


class FusedForward:
    """A Forward for a model on the meta device that has no `unsupported_reason`. One thread calls it at a time."""

    media = None

    def __init__(
        self,
        model: PreTrainedModel,
        checkpoint: Checkpoint,
        packer: Packer,
        options: EngineOptions,
        capacity: Capacity | None = None,
    ) -> None:
        """`capacity` is for a draft model, which needs the same blocks as the model that it drafts for."""
        from raysponse.backend.cpu import _kernels  # Not every install has them.

        instruction_set = packer.instruction_set
        rows = max(options.step_tokens or DEFAULT_STEP_TOKENS, TRIAL_STEP_TOKENS)
        builder = ProgramBuilder(packer.arena, instruction_set, rows)
        Decoder(model, Weights(packer, checkpoint), builder).write()
        self.packer = packer
        self._program = builder.finish(has_fixed_cache=packer.commonest_format is not Format.BFLOAT16)
        self._sizes = builder.sizes
        self.vocabulary_size = model.get_output_embeddings().out_features
        self.description = f"{instruction_set.name}, {packer.description}"
        self.costs = Costs.of(builder, instruction_set.side)

        self.capacity = capacity or self._plan_capacity(context_tokens(model.config), options)
        self._sizes.block_count = self.capacity.block_count
        self._sizes.state_count = self.capacity.state_count
        self._run = _kernels.run
        self._model = _kernels.create(instruction_set.name, ctypes.addressof(self._sizes), options.threads or 1)

    @property
    def is_recurrent(self) -> bool:
        return bool(self._sizes.state_stride)

    def with_weights(self, model: PreTrainedModel, checkpoint: Checkpoint, packer: Packer) -> "FusedForward":
        """The same model packed otherwise, which shares this one's cache and threads."""
        builder = ProgramBuilder(packer.arena, packer.instruction_set, self._sizes.rows)
        Decoder(model, Weights(packer, checkpoint), builder).write()
        twin = copy.copy(self)
        twin.packer = packer
        twin._program = builder.finish(self._sizes.has_fixed_cache)
        twin.costs = Costs.of(builder, packer.instruction_set.side)
        return twin

    def logits(
        self, spans: Sequence[Span], carried: Carried | None = None, embeddings: Embeddings | None = None
    ) -> torch.Tensor:
        bounds = array("i")
        tokens = array("i")
        blocks = array("i")
        row_count = 0
        for span in spans:
            last_block = (span.end - 1) // self.capacity.block_size
            logit_count = span.logit_count
            bounds.extend((span.start, span.end, logit_count, span.state))
            tokens.extend(span.tokens[span.start : span.end])
            blocks.extend(span.blocks[: last_block + 1])
            row_count += logit_count
        logits = torch.empty(row_count, padded(self.vocabulary_size), dtype=torch.float32)
        step = (self._model, self._program, bounds, tokens, blocks, logits.data_ptr())
        if embeddings:
            table = embeddings[1].float().contiguous()
            for index, row in enumerate(embeddings[0]):
                tokens[row] = -1 - index
            self._run(*step, table.data_ptr(), len(table))
        else:
            self._run(*step)
        return logits if logits.shape[1] == self.vocabulary_size else logits[:, : self.vocabulary_size].contiguous()

    def storage(self) -> Storage:
        from raysponse.backend.cpu import _kernels

        blocks, states = _kernels.cache_addresses(self._model)
        sizes = self._sizes
        storage = {}
        if sizes.block_stride:
            storage[PageKind.BLOCK] = [self._view(blocks, sizes.block_count, 2 * sizes.block_stride)]
        if sizes.state_stride:
            storage[PageKind.STATE] = [self._view(states, sizes.state_count, 4 * sizes.state_stride)]
        return storage

    def release(self, key: int) -> None:
        """Nothing is kept outside the pages."""

    def _view(self, address: int, count: int, page_bytes: int) -> torch.Tensor:
        memory = (ctypes.c_char * (count * page_bytes)).from_address(address)
        vars(memory)["owner"] = self._model  # So that the memory lasts as long as the tensor.
        return torch.frombuffer(memory, dtype=torch.uint8).view(count, page_bytes)

    def _plan_capacity(self, context: int, options: EngineOptions) -> Capacity:
        side = self.packer.instruction_set.side
        costs = self.costs
        capacity = plan_capacity(torch.device("cpu"), costs.token_bytes, side, context, options, costs.state_bytes)
        if not capacity.free_rows:
            return capacity
        bits = WEIGHT_BITS[self.packer.commonest_format]
        return replace(capacity, free_rows=EXPERTS_FREE_ROWS if costs.has_experts else FREE_ROWS[bits])
