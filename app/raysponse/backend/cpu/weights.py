"""Packs a checkpoint into the layout that native/model.h describes. The tuples here mirror its structs."""

import mmap
from contextlib import suppress
from typing import NamedTuple

import torch
from torch.nn.functional import pad
from transformers import PretrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from raysponse.backend.cpu.checkpoint import SafetensorsReader
from raysponse.backend.cpu.packing import WeightFormat, pack, packed_bytes
from raysponse.backend.cpu.support import head_size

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


class Arena:
    """Memory in huge pages, which spare the processor a page walk every 4 KB. Only what is written is resident."""

    def __init__(self) -> None:
        self._slabs: list[mmap.mmap] = []
        self._used = 0

    def keep(self, tensor: torch.Tensor) -> int:
        """The address of a contiguous copy."""
        return self.reserve(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor).data_ptr()

    def reserve(self, size: int) -> torch.Tensor:
        if not self._slabs or self._used + size > len(self._slabs[-1]):
            self._slabs.append(mmap.mmap(-1, max(SLAB_BYTES, size), flags=mmap.MAP_PRIVATE))
            self._used = 0
            with suppress(AttributeError, OSError):  # Not every kernel has them.
                self._slabs[-1].madvise(mmap.MADV_HUGEPAGE)
        room = torch.frombuffer(self._slabs[-1], dtype=torch.uint8, count=size, offset=self._used)
        self._used += size + -size % CACHE_LINE_BYTES
        return room


class Weights:
    """Owns the memory behind its addresses."""

    def __init__(
        self, checkpoint: SafetensorsReader, config: PretrainedConfig, side: int, format: WeightFormat
    ) -> None:
        self._checkpoint, self._config, self._side, self._arena = checkpoint, config, side, Arena()
        self._format = format
        table = (config.vocab_size, config.hidden_size)
        self.embedding = self.unembedding = self._pack(checkpoint.read("model.embed_tokens.weight", *table))
        if not self._ties_embeddings(table):
            self.unembedding = self._pack(checkpoint.read("lm_head.weight", *table))
        self.layers = [self._layer(index) for index in range(config.num_hidden_layers)]
        self.final_norm = self._norm("model.norm", config.hidden_size)
        frequencies, self.rope_scale = _rope(config)
        self.rope_frequencies = self._arena.keep(frequencies.float())

    def _ties_embeddings(self, table: tuple[int, int]) -> bool:
        """As in transformers, a stored head that differs overrules the config."""
        read = self._checkpoint.read
        return bool(self._config.tie_word_embeddings) and (
            "lm_head.weight" not in self._checkpoint
            or torch.equal(read("lm_head.weight", *table), read("model.embed_tokens.weight", *table))
        )

    def _layer(self, index: int) -> Layer:
        config, layer = self._config, f"model.layers.{index}"
        width, inner, head = config.hidden_size, config.intermediate_size, head_size(config)
        queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
        q, k, v = (
            self._linear(f"{layer}.self_attn.{name}_proj", outputs, width)
            for name, outputs in (("q", queries), ("k", keys), ("v", keys))
        )
        gate, up = (self._linear(f"{layer}.mlp.{name}_proj", inner, width) for name in ("gate", "up"))
        norms_heads = config.model_type == "qwen3"
        return Layer(
            attention_norm=self._norm(f"{layer}.input_layernorm", width),
            qkv=self._pack(*map(torch.cat, zip(q, k, v, strict=True))),
            query_norm=self._norm(f"{layer}.self_attn.q_norm", head) if norms_heads else ABSENT,
            key_norm=self._norm(f"{layer}.self_attn.k_norm", head) if norms_heads else ABSENT,
            rotates=config.model_type != "smollm3" or bool(config.no_rope_layers[index]),
            window=_window(config, index) or 0,
            attention_out=self._pack(*self._linear(f"{layer}.self_attn.o_proj", width, queries)),
            mlp_norm=self._norm(f"{layer}.post_attention_layernorm", width),
            gate_up=self._pack(*map(self._interleave, gate, up)),
            down=self._pack(*self._linear(f"{layer}.mlp.down_proj", width, inner)),
        )

    def _linear(self, name: str, outputs: int, inputs: int) -> tuple[torch.Tensor, torch.Tensor]:
        has_bias = f"{name}.bias" in self._checkpoint
        bias = self._checkpoint.read(f"{name}.bias", outputs) if has_bias else torch.zeros(outputs)
        return self._checkpoint.read(f"{name}.weight", outputs, inputs), bias

    def _norm(self, name: str, size: int) -> int:
        return self._arena.keep(self._padded(self._checkpoint.read(f"{name}.weight", size).float()))

    def _interleave(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        """Each panel gets half its columns from either, so that SwiGLU is applied as a tile is finished."""
        halves = [self._padded(tensor).unflatten(0, (-1, self._side // 2)) for tensor in (gate, up)]
        return torch.stack(halves, dim=1).flatten(0, 2)

    def _pack(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Matrix:
        weight = self._padded(weight)
        outputs, inputs = weight.shape
        packed = self._arena.reserve(packed_bytes(weight, self._format))
        pack(weight, self._side, self._format, packed)
        bias_address = self._arena.keep(self._padded(bias.float())) if bias is not None and bias.any() else ABSENT
        return Matrix(packed.data_ptr(), bias_address, inputs, outputs, self._format)

    def _padded(self, tensor: torch.Tensor) -> torch.Tensor:
        """Zeros fill the last brick in each dimension."""
        margins = [margin for size in reversed(tensor.shape) for margin in (0, -size % self._side)]
        return pad(tensor, margins) if any(margins) else tensor


def _window(config: PretrainedConfig, layer: int) -> int | None:
    if config.model_type == "llama":
        return None
    slides = config.model_type == "mistral" or config.layer_types[layer] == "sliding_attention"
    return config.sliding_window if slides else None


def _rope(config: PretrainedConfig) -> tuple[torch.Tensor, float]:
    """The angle by which each pair turns per position, and the factor on its cosine and sine."""
    rope, size = config.rope_parameters, head_size(config)
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size), 1.0
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
