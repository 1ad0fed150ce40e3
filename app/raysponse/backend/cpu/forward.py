"""The fused CPU path's forward pass, which is one call into our kernels."""

from array import array
from collections.abc import Sequence

import torch
from transformers import PreTrainedConfig

from raysponse.backend.cpu.packing import WeightFormat, choose_format
from raysponse.backend.cpu.reference import streaming_model
from raysponse.backend.cpu.support import head_size, usable_instruction_sets
from raysponse.backend.cpu.weights import Weights
from raysponse.backend.model.forward import Carried, Unsupported, plan_capacity
from raysponse.backend.model.hf_model import context_tokens
from raysponse.backend.model.trial import TRIAL_STEP_TOKENS, Trial
from raysponse.core.engine_options import EngineOptions
from raysponse.core.model_source import ModelSource
from raysponse.engine.interface import Span


class FusedForward:
    """A Forward for a model that has no `unsupported_reason`. One thread calls it at a time."""

    media = None

    def __init__(self, source: ModelSource, config: PreTrainedConfig, options: EngineOptions) -> None:
        from raysponse.backend.cpu import _kernels  # Not every install has them.

        instruction_set, side = next(iter(usable_instruction_sets().items()))
        weight_format = choose_format(instruction_set, options)
        self.description = f"{instruction_set}, {weight_format.name.lower()} weights"
        self._weights = Weights(source, config, side, weight_format)
        scale_bytes = 0 if weight_format is WeightFormat.BFLOAT16 else 4
        head_bytes = 2 * head_size(config) + scale_bytes
        token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * head_bytes
        self.capacity = plan_capacity(torch.device("cpu"), token_bytes, side, context_tokens(config), options)
        self._vocabulary_size = config.vocab_size
        self._forward = _kernels.forward
        self._model = _kernels.create(
            instruction_set=instruction_set,
            threads=options.threads or 1,
            width=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=head_size(config),
            norm_epsilon=config.rms_norm_eps,
            rope_frequencies=self._weights.rope_frequencies,
            rope_scale=self._weights.rope_scale,
            embedding=self._weights.embedding,
            layers=self._weights.layers,
            final_norm=self._weights.final_norm,
            unembedding=self._weights.unembedding,
            block_count=self.capacity.block_count,
            step_tokens=max(self.capacity.step_tokens, TRIAL_STEP_TOKENS),
        )

    def logits(self, spans: Sequence[Span], carried: Carried | None = None) -> torch.Tensor:
        bounds = array("i")
        tokens = array("i")
        blocks = array("i")
        row_count = 0
        for span in spans:
            last_block = (span.end - 1) // self.capacity.block_size
            bounds.extend((span.start, span.end, span.logit_count))
            tokens.extend(span.tokens[span.start : span.end])
            blocks.extend(span.blocks[: last_block + 1])
            row_count += span.logit_count
        logits = torch.empty(row_count, self._weights.unembedding.outputs, dtype=torch.float32)
        self._forward(self._model, bounds, tokens, blocks, logits.data_ptr())
        return logits[:, : self._vocabulary_size].contiguous()

    def release(self, key: int) -> None:
        """Does nothing, since all of a sequence's state is in its blocks."""


def fused_forward(source: ModelSource, config: PreTrainedConfig, options: EngineOptions) -> FusedForward:
    """A FusedForward that has given transformers' logits in a trial. Otherwise it raises Unsupported."""
    trial = Trial(streaming_model(source, config), torch.device("cpu"))  # First, so that it adds nothing to the peak.
    forward = FusedForward(source, config, options)
    reason = trial.disagreement(forward, torch.int8 if options.quantize else torch.bfloat16)
    if reason:
        raise Unsupported(reason)
    return forward
