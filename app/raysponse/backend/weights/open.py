"""Opens a model's weights, whatever their format."""

import math
from collections import Counter
from functools import cache

from transformers import PreTrainedModel

from raysponse.backend.weights.checkpoint import Checkpoint
from raysponse.backend.weights.files import FileTensor, file_tensors
from raysponse.backend.weights.lora import LoraCheckpoint
from raysponse.backend.weights.quantized.detect import is_spare, quantized_format
from raysponse.backend.weights.safetensors_checkpoint import SafetensorsCheckpoint
from raysponse.backend.weights.weight import Weight
from raysponse.core.errors import StartupError
from raysponse.core.source.model_source import SHARD_INDEX, SINGLE_WEIGHT_FILE, ModelSource

_FLOAT_NAMES = {"BF16": "bfloat16", "F16": "float16"}


def open_checkpoint(source: ModelSource, model: PreTrainedModel) -> Checkpoint:
    """Refuses weights that aren't exactly those of `model`, which may be on the meta device. It reads only headers."""
    base = _open_base(source, model)
    checkpoint: Checkpoint = LoraCheckpoint(base, source.adapter, model) if source.adapter else base
    checkpoint.expert = cache(checkpoint.expert)  # type: ignore[method-assign]  # So that an expert is packed once.
    return checkpoint


def _open_base(source: ModelSource, model: PreTrainedModel) -> Checkpoint:
    if not source.gguf:
        return _open_safetensors(source, model)
    from raysponse.backend.weights.gguf.checkpoint import GgufCheckpoint  # Only a GGUF needs the gguf package.

    return GgufCheckpoint(source.gguf, model)


def _open_safetensors(source: ModelSource, model: PreTrainedModel) -> Checkpoint:
    if not any((source.folder / name).exists() for name in (SINGLE_WEIGHT_FILE, SHARD_INDEX)):
        raise StartupError(f"{source.folder} has neither {SINGLE_WEIGHT_FILE} nor {SHARD_INDEX}.")
    tensors = file_tensors(sorted(set(source.tensor_files.values())))
    quantized = quantized_format(source)
    decoded = quantized.decode(tensors) if quantized else {}
    for name in sorted(decoded.keys() & tensors.keys()):
        raise StartupError(f"The weights in {source.folder} hold {name} both quantized and as it is.")
    weights = decoded | {name: Weight.plain(tensor) for name, tensor in tensors.items()}
    description = quantized.name if quantized and decoded else _commonest_float(tensors)

    def can_do_without(name: str) -> bool:
        return quantized is not None and name in tensors and is_spare(tensors[name])

    return SafetensorsCheckpoint(source.folder, weights, model, description, can_do_without)


def _commonest_float(tensors: dict[str, FileTensor]) -> str:
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype] += math.prod(tensor.shape)
    return _FLOAT_NAMES.get(max(sizes, key=sizes.__getitem__, default=""), "float32")
