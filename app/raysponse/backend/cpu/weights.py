"""Packs a checkpoint into the layout that native/model.h describes. The tuples here mirror its structs."""

import mmap
from contextlib import suppress
from typing import NamedTuple

import torch
from torch.nn.functional import pad
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from raysponse.backend.cpu.packing import WeightFormat, pack, packed_bytes
from raysponse.backend.cpu.support import head_size
from raysponse.backend.model.forward import Unsupported
from raysponse.backend.weights.quantized.detect import quantized_format
from raysponse.core.model_source import ModelSource

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
ABSENT = 0  # A null address.
SLAB_BYTES = 256 << 20
CACHE_LINE_BYTES = 64


class Matrix(NamedTuple):
    weights: int
    bias: int
    inputs: int
    outputs: int
    format: WeightFormat


class Layer(NamedTuple):
    attention_norm: int
    qkv: Matrix
    query_norm: int
    key_norm: int
    rotates: bool
    window: int
    attention_out: Matrix
    mlp_norm: int
    gate_up: Matrix
    down: Matrix


class _Linear(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor


class Arena:
    """Memory in huge pages, which spare the processor a page walk every 4 KB. Only what is written is resident."""

    def __init__(self) -> None:
        self._slabs: list[mmap.mmap] = []
        self._used = 0

    def keep(self, tensor: torch.Tensor) -> int:
        """The address of a contiguous copy."""
        copy = self.reserve(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
        copy.copy_(tensor)
        return copy.data_ptr()

    def reserve(self, size: int) -> torch.Tensor:
        if not self._slabs or self._used + size > len(self._slabs[-1]):
            self._slabs.append(mmap.mmap(-1, max(SLAB_BYTES, size), flags=mmap.MAP_PRIVATE))
            self._used = 0
            with suppress(AttributeError, OSError):  # Not every kernel has them.
                self._slabs[-1].madvise(mmap.MADV_HUGEPAGE)
        reserved = torch.frombuffer(self._slabs[-1], dtype=torch.uint8, count=size, offset=self._used)
        self._used += size + -size % CACHE_LINE_BYTES
        return reserved


class Weights:
    """A model's packed weights, as the addresses that the kernels take. It owns the memory behind them."""

    def __init__(self, source: ModelSource, config: PreTrainedConfig, side: int, weight_format: WeightFormat) -> None:
        self._source = source
        self._config = config
        self._side = side
        self._format = weight_format
        self._arena = Arena()
        self.embedding = self._pack(self._read(EMBEDDING, config.vocab_size, config.hidden_size))
        if self._ties_embeddings():
            self.unembedding = self.embedding
        else:
            self.unembedding = self._pack(self._read(HEAD, config.vocab_size, config.hidden_size))
        self.layers = [self._layer(index) for index in range(config.num_hidden_layers)]
        self.final_norm = self._norm("model.norm", config.hidden_size)
        frequencies, self.rope_scale = _rope(config)
        self.rope_frequencies = self._arena.keep(frequencies.float())

    def _ties_embeddings(self) -> bool:
        """Whether the head is the embedding. As in transformers, a stored head that differs overrules the config."""
        if not self._config.tie_word_embeddings:
            return False
        if HEAD not in self._source.tensors:
            return True
        return torch.equal(read_weight(self._source, HEAD), read_weight(self._source, EMBEDDING))

    def _layer(self, index: int) -> Layer:
        config = self._config
        prefix = f"model.layers.{index}"
        width = config.hidden_size
        head = head_size(config)
        query_width = config.num_attention_heads * head
        key_width = config.num_key_value_heads * head
        query = self._linear(f"{prefix}.self_attn.q_proj", query_width, width)
        key = self._linear(f"{prefix}.self_attn.k_proj", key_width, width)
        value = self._linear(f"{prefix}.self_attn.v_proj", key_width, width)
        gate = self._linear(f"{prefix}.mlp.gate_proj", config.intermediate_size, width)
        up = self._linear(f"{prefix}.mlp.up_proj", config.intermediate_size, width)
        norms_heads = config.model_type == "qwen3"
        return Layer(
            attention_norm=self._norm(f"{prefix}.input_layernorm", width),
            qkv=self._pack(
                torch.cat([query.weight, key.weight, value.weight]),
                torch.cat([query.bias, key.bias, value.bias]),
            ),
            query_norm=self._norm(f"{prefix}.self_attn.q_norm", head) if norms_heads else ABSENT,
            key_norm=self._norm(f"{prefix}.self_attn.k_norm", head) if norms_heads else ABSENT,
            rotates=config.model_type != "smollm3" or bool(config.no_rope_layers[index]),
            window=_window(config, index) or 0,
            attention_out=self._pack(*self._linear(f"{prefix}.self_attn.o_proj", width, query_width)),
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm", width),
            gate_up=self._pack(self._interleave(gate.weight, up.weight), self._interleave(gate.bias, up.bias)),
            down=self._pack(*self._linear(f"{prefix}.mlp.down_proj", width, config.intermediate_size)),
        )

    def _linear(self, name: str, outputs: int, inputs: int) -> _Linear:
        has_bias = _stored_name(self._source, f"{name}.bias") is not None
        bias = self._read(f"{name}.bias", outputs) if has_bias else torch.zeros(outputs)
        return _Linear(self._read(f"{name}.weight", outputs, inputs), bias)

    def _norm(self, name: str, size: int) -> int:
        return self._arena.keep(self._padded(self._read(f"{name}.weight", size).float()))

    def _read(self, name: str, *shape: int) -> torch.Tensor:
        """Checks the shape, since the kernels would read past a tensor that is too small."""
        tensor = read_weight(self._source, name)
        if tensor.shape != shape:
            raise Unsupported(f"{name} is {tuple(tensor.shape)}, where the kernels expect {shape}")
        return tensor

    def _interleave(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        """Gives each panel half its columns from either, so that SwiGLU is applied as a tile is finished."""
        halves = [self._padded(tensor).unflatten(0, (-1, self._side // 2)) for tensor in (gate, up)]
        return torch.stack(halves, dim=1).flatten(0, 2)

    def _pack(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Matrix:
        weight = self._padded(weight)
        outputs, inputs = weight.shape
        packed = self._arena.reserve(packed_bytes(weight, self._format))
        pack(weight, self._side, self._format, packed)
        bias_address = ABSENT
        if bias is not None and bias.any():
            bias_address = self._arena.keep(self._padded(bias.float()))
        return Matrix(packed.data_ptr(), bias_address, inputs, outputs, self._format)

    def _padded(self, tensor: torch.Tensor) -> torch.Tensor:
        """Fills the last brick in each dimension with zeros."""
        margins = [margin for size in reversed(tensor.shape) for margin in (0, -size % self._side)]
        return pad(tensor, margins) if any(margins) else tensor


def read_weight(source: ModelSource, name: str) -> torch.Tensor:
    """A tensor by the name that transformers' model has for it."""
    if source.adapter or quantized_format(source):
        raise Unsupported("the checkpoint is quantized or has an adapter")
    stored = _stored_name(source, name)
    if stored is None:
        raise Unsupported(f"the checkpoint has another name for {name}")
    tensor: torch.Tensor = source.read_tensor(stored)
    return tensor


def _stored_name(source: ModelSource, name: str) -> str | None:
    """A model that is saved without its head drops the prefix, and of two tied matrices either may be left out."""
    names = [name, HEAD, EMBEDDING] if name in (EMBEDDING, HEAD) else [name]
    candidates = [spelling for each in names for spelling in (each, each.removeprefix("model."))]
    return next((candidate for candidate in candidates if candidate in source.tensors), None)


def _window(config: PreTrainedConfig, layer: int) -> int | None:
    if config.model_type == "llama":
        return None
    slides = config.model_type == "mistral" or config.layer_types[layer] == "sliding_attention"
    return config.sliding_window if slides else None


def _rope(config: PreTrainedConfig) -> tuple[torch.Tensor, float]:
    """The angle by which each pair turns per position, and the factor on its cosine and sine."""
    rope = config.rope_parameters
    if rope["rope_type"] != "default":
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    size = head_size(config)
    exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
    return 1.0 / rope["rope_theta"] ** exponents, 1.0
