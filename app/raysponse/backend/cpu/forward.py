"""The forward pass of a Llama-like model as one call into our kernels."""

from array import array
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import PretrainedConfig

from raysponse.backend.cpu.checkpoint import SafetensorsReader
from raysponse.backend.cpu.packing import WeightFormat, choose_format
from raysponse.backend.cpu.support import head_size, unsupported_reason, usable_instruction_sets
from raysponse.backend.cpu.weights import Weights
from raysponse.backend.model.forward import Carried, plan_capacity
from raysponse.core.engine_options import EngineOptions
from raysponse.engine.interface import Span

__all__ = ["FusedForward", "unsupported_reason"]


class FusedForward:
    """For a model that has no `obstacle`. One thread calls it at a time."""

    media = None

    def __init__(self, folder: Path, config: PretrainedConfig, options: EngineOptions) -> None:
        from raysponse.backend.cpu import _kernels  # Not every install has them.

        instruction_set, side = next(iter(usable_instruction_sets().items()))
        format = choose_format(instruction_set, options)
        self.description = f"fused CPU kernels ({instruction_set}, {format.name.lower()} weights)"
        self._weights = weights = Weights(SafetensorsReader(folder), config, side, format)
        head_bytes = 2 * head_size(config) + (0 if format is WeightFormat.BFLOAT16 else 4)  # Integers have a scale.
        token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * head_bytes
        self.capacity = plan_capacity(torch.device("cpu"), token_bytes, side, config.max_position_embeddings, options)
        self._vocabulary = config.vocab_size
        self._forward = _kernels.forward
        self._model = _kernels.create(
            instruction_set=instruction_set,
            threads=options.threads or 1,
            width=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=head_size(config),
            norm_epsilon=config.rms_norm_eps,
            rope_frequencies=weights.rope_frequencies,
            rope_scale=weights.rope_scale,
            embedding=weights.embedding,
            layers=weights.layers,
            final_norm=weights.final_norm,
            unembedding=weights.unembedding,
            block_count=self.capacity.block_count,
            step_tokens=self.capacity.step_tokens,
        )

    def logits(self, spans: Sequence[Span], carried: Carried | None = None) -> torch.Tensor:
        bounds, tokens, blocks = array("i"), array("i"), array("i")
        for span in spans:
            bounds.extend((span.start, span.end, span.logit_count))
            tokens.extend(span.tokens[span.start : span.end])
            blocks.extend(span.blocks[: -(-span.end // self.capacity.block_size)])
        logits = torch.empty(sum(bounds[2::3]), self._weights.unembedding.outputs, dtype=torch.float32)
        self._forward(self._model, bounds, tokens, blocks, logits.data_ptr())
        return logits[:, : self._vocabulary].contiguous()

    def release(self, key: int) -> None:
        """All of a sequence's state is in its blocks."""
