"""Opens a model's weights, whatever their format."""

import math
from collections import Counter

from transformers import PreTrainedModel

from raysponse.backend.weights.checkpoint import Checkpoint
from raysponse.backend.weights.files import FileTensor, file_tensors
from raysponse.backend.weights.gguf.checkpoint import GgufCheckpoint
from raysponse.backend.weights.safetensors_checkpoint import SafetensorsCheckpoint
from raysponse.backend.weights.weight import Weight
from raysponse.core.errors import StartupError
from raysponse.core.model_source import SHARD_INDEX, SINGLE_WEIGHT_FILE, ModelSource

_FLOAT_NAMES = {"BF16": "bfloat16", "F16": "float16"}


def open_checkpoint(source: ModelSource, model: PreTrainedModel) -> Checkpoint:
    """Refuses weights that aren't exactly those of `model`, which may be on the meta device. It reads only headers."""
    if source.gguf:
        return GgufCheckpoint(source.gguf, model)
    return _open_safetensors(source, model)


def _open_safetensors(source: ModelSource, model: PreTrainedModel) -> Checkpoint:
    if not any((source.folder / name).exists() for name in (SINGLE_WEIGHT_FILE, SHARD_INDEX)):
        raise StartupError(f"{source.folder} has neither {SINGLE_WEIGHT_FILE} nor {SHARD_INDEX}.")
    tensors = file_tensors(sorted({stored.file for stored in source.tensors.values()}))
    weights = {name: Weight.plain(tensor) for name, tensor in tensors.items()}
    return SafetensorsCheckpoint(source.folder, weights, model, _commonest_float(tensors))


def _commonest_float(tensors: dict[str, FileTensor]) -> str:
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype] += math.prod(tensor.shape)
    return _FLOAT_NAMES.get(max(sizes, key=sizes.__getitem__, default=""), "float32")
