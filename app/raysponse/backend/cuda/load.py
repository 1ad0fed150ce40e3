"""Loads a quantized checkpoint for a GPU with its matrices still packed, and foresees what any model's weights take."""

import gc
import math

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from raysponse.backend.cuda.packed_model import PackingPlan
from raysponse.backend.cuda.products import Products
from raysponse.backend.model.checks import check_fit
from raysponse.backend.model.hf_model import empty_model
from raysponse.backend.model.progress import log_phase
from raysponse.backend.weights.checkpoint import Checkpoint
from raysponse.backend.weights.open import open_checkpoint
from raysponse.backend.weights.quantized.detect import quantized_format
from raysponse.core.errors import StartupError
from raysponse.core.logs import logger
from raysponse.core.source.model_source import ModelSource
from raysponse.core.source.room import stored_bytes

_SCALES_GROWTH = 1.1  # A GPU holds more scales than a checkpoint does, and wider ones.


def load_packed(
    source: ModelSource, config: PreTrainedConfig, device: torch.device, products: Products
) -> PreTrainedModel | None:
    """None if the model is to be loaded as floats."""
    if not (source.gguf or quantized_format(source)):
        return None
    empty = empty_model(source, config, products.dtype)
    plan = PackingPlan(empty, open_checkpoint(source, empty))
    if not plan.modules:
        return None
    check_fit(plan.weight_bytes(products.dtype), device)
    log_phase(source, "reading its weights, which stay packed")
    try:
        return _built_and_tried(plan, products, device)
    except torch.OutOfMemoryError as error:
        raise StartupError("The model's weights don't fit in the GPU's free memory.") from error
    except StartupError:
        raise
    except Exception as error:  # A model may fail in any way once its weights aren't tensors.
        logger.warning(f"This model's weights are expanded to floats: packed, it failed with {error!r}.")
    gc.collect()
    return None


def gpu_weight_bytes(
    source: ModelSource, empty: PreTrainedModel, checkpoint: Checkpoint | None, dtype: torch.dtype
) -> int:
    """A model that isn't downloaded has no checkpoint, and is judged by its description."""
    as_floats = empty.num_parameters() * dtype.itemsize
    if not (source.gguf or quantized_format(source)):
        return as_floats
    if checkpoint:
        return PackingPlan(empty, checkpoint).weight_bytes(dtype)
    if source.gguf:
        return _from_gguf_header(source, dtype)
    return int(stored_bytes(source) * _SCALES_GROWTH) or as_floats


def _built_and_tried(plan: PackingPlan, products: Products, device: torch.device) -> PreTrainedModel:
    model = plan.build(products, device)
    with torch.inference_mode():
        model(input_ids=torch.arange(2, device=device)[None], use_cache=False)
    return model


def _from_gguf_header(source: ModelSource, dtype: torch.dtype) -> int:
    from raysponse.backend.weights.gguf.blocks import is_kept  # Only a GGUF needs the gguf package.

    assert source.gguf
    total = 0
    for tensor in source.gguf.tensors.values():
        count = math.prod(tensor.shape)
        stored_bits = 8 * tensor.byte_count / count
        is_packed = is_kept(tensor.type) and stored_bits < 16
        total += count * ((5 if stored_bits <= 5 else 9) if is_packed else 8 * dtype.itemsize)
    return total // 8
