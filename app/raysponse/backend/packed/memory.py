"""The memory that a model's weights take on the CPU kernels."""

import math

import torch
from transformers import PreTrainedModel

from raysponse.backend.cpu.program.packing import HEAD_BITS, Packer
from raysponse.backend.cpu.program.processor import best_instruction_set
from raysponse.backend.packed.model import unpacked_bytes
from raysponse.backend.weights.checkpoint import Checkpoint
from raysponse.backend.weights.experts import ExpertLayout
from raysponse.backend.weights.modules import matrix_modules
from raysponse.backend.weights.quantized.detect import quantized_format
from raysponse.core.engine_options import EngineOptions
from raysponse.core.source.model_source import ModelSource

BITS_WITH_SCALES = {4: 4.4, 6: 6.6, 8: 8.1, 16: 16, 32: 32}  # Typically. The size of a group varies.
_MOST_BITS = {None: 32, "int8": 8, "int4": 4}


def weight_bytes(
    source: ModelSource, model: PreTrainedModel, checkpoint: Checkpoint | None, options: EngineOptions
) -> int:
    """A model that isn't downloaded has no checkpoint, and is judged by its description."""
    if checkpoint:
        matrix_bytes = Packer(best_instruction_set(), options).estimate_bytes(model, checkpoint)
    elif source.gguf:
        matrix_bytes = _from_gguf_header(source, options)
    else:
        matrix_bytes = _from_config(source, model, options)
    return matrix_bytes + unpacked_bytes(model)


def _from_gguf_header(source: ModelSource, options: EngineOptions) -> int:
    from raysponse.backend.weights.gguf.blocks import is_kept  # Only a GGUF needs the gguf package.

    assert source.gguf
    most_bits = BITS_WITH_SCALES[_MOST_BITS[options.quantize]]
    total = 0.0
    for tensor in source.gguf.tensors.values():
        count = math.prod(tensor.shape)
        stored_bits = 8 * tensor.byte_count if is_kept(tensor.type) else BITS_WITH_SCALES[8] * count
        total += min(stored_bits, most_bits * count)
    return int(total / 8)


def _from_config(source: ModelSource, model: PreTrainedModel, options: EngineOptions) -> int:
    quantized = quantized_format(source)
    config = source.config
    stated_dtype = config.get("dtype") or config.get("torch_dtype")
    float_bits = 32 if stated_dtype == "float32" and options.dtype == "auto" else 16
    most_bits = _MOST_BITS[options.quantize]
    held: dict[torch.Tensor, int] = {}  # By weight, so that tied ones count once.
    for module in matrix_modules(model).values():
        if isinstance(module, torch.nn.Embedding) or module is model.get_output_embeddings():
            bits = min(float_bits, max(most_bits, HEAD_BITS))
        elif quantized and (ExpertLayout.of(module) or not quantized.is_for_experts):
            bits = min(quantized.held_bits, most_bits)
        else:
            bits = min(float_bits, most_bits)
        held |= dict.fromkeys(module.parameters(), bits)
    return int(sum(weight.numel() * BITS_WITH_SCALES[bits] for weight, bits in held.items()) / 8)
