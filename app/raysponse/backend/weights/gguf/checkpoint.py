"""A GGUF file as a Checkpoint. It undoes what llama.cpp's converter did to transformers' parameters."""

import math
import re
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel

from raysponse.backend.weights.checkpoint import Expert
from raysponse.backend.weights.gguf.blocks import FLOAT_TYPES, can_unpack, is_kept
from raysponse.backend.weights.gguf.pieces import Order, Piece, joined, with_inputs_reordered
from raysponse.backend.weights.matrix import StoredMatrix, as_floats
from raysponse.core.errors import StartupError
from raysponse.core.gguf.architectures import ARCHITECTURES, NAMES
from raysponse.core.gguf.model import GgufModel
from raysponse.core.logs import logger

_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_EXPERTS = re.compile(r"(?:^|\.)experts\.(gate_up|up|down)_proj(_bias)?$")
# Tensors that the converter may make of several of a module's projections, one after another.
_FUSED = {
    "attn_qkv": ("q_proj", "k_proj", "v_proj"),
    "attn_qkv_gate": ("in_proj_qkv", "in_proj_z"),
    "ssm_beta_alpha": ("in_proj_b", "in_proj_a"),
}
# Linear attention's parameters that have a value head's outputs at their end, and whether it has one or a head's size.
_VALUE_OUTPUTS = {"in_proj_qkv": True, "in_proj_z": True, "conv1d": True}
_VALUE_OUTPUTS |= dict.fromkeys(("in_proj_a", "in_proj_b", "dt_bias", "A_log"), False)


class GgufCheckpoint:
    """Checks, from the headers alone, that the file's tensors are the model's by name and shape."""

    def __init__(self, gguf: GgufModel, model: PreTrainedModel) -> None:
        self._gguf = gguf
        self._architecture = ARCHITECTURES[gguf.architecture]
        self._names = NAMES | dict(self._architecture.names)
        self._config = model.config
        self._shapes = {name: tuple(value.shape) for name, value in model.state_dict().items()}
        self._ties = dict(model.all_tied_weights_keys)
        self._pieces = {name: self._find(name) for name in self._shapes if name not in self._ties}
        self._matrices: dict[str, StoredMatrix] = {}
        self._check_all_applied()
        self._check_types()

    @property
    def description(self) -> str:
        return f"GGUF {self._gguf.file_type}"

    def tensor(self, name: str) -> torch.Tensor:
        name = self._ties.get(name, name)
        if _EXPERTS.search(name):
            return self._stacked_experts(name)
        values = _whole(self.matrix(name)).reshape(self._shapes[name])
        if name.endswith(".A_log"):
            return values.float().neg().log()
        is_norm = name.endswith("norm.weight") and ".linear_attn." not in name
        return values.float() - 1 if is_norm and self._architecture.norms_plus_one else values

    def matrix(self, name: str) -> StoredMatrix:
        name = self._ties.get(name, name)
        if _EXPERTS.search(name):  # Their biases.
            return StoredMatrix.of(self._stacked_experts(name))
        if name not in self._matrices:
            matrix = joined(self._pieces[name])
            if self._architecture.tiles_value_heads and name.endswith("linear_attn.out_proj.weight"):
                matrix = with_inputs_reordered(matrix, self._value_heads())
            self._matrices[name] = matrix
        return self._matrices[name]

    def expert(self, module: str, index: int) -> Expert:
        down = self._of_expert(f"{module}.down_proj", index)[0]
        if f"{module}.up_proj" in self._pieces:
            return Expert(None, self._of_expert(f"{module}.up_proj", index)[0], down)
        gate, up = self._of_expert(f"{module}.gate_up_proj", index)
        return Expert(gate, up, down)

    def _of_expert(self, name: str, index: int) -> list[StoredMatrix]:
        """One expert's part of a parameter: a matrix, or two for gate and up."""
        matrices = []
        for piece in self._pieces[name]:
            count = len(piece.rows) // self._shapes[name][0]
            matrices.append(joined([piece]).part(index * count, count))
        if ".gate_up_proj" in name and len(matrices) == 1:
            half = matrices[0].outputs // 2
            return [matrices[0].part(0, half), matrices[0].part(half, half)]
        return matrices

    def _stacked_experts(self, name: str) -> torch.Tensor:
        shape = self._shapes[name]
        stacked = torch.empty(shape, dtype=_common_dtype(self._pieces[name]))
        for index in range(shape[0]):
            parts = [_whole(matrix).to(stacked.dtype) for matrix in self._of_expert(name, index)]
            if self._architecture.interleaves_experts:
                values = torch.stack(parts, dim=1).flatten(0, 1).T
            else:
                values = torch.cat(parts)
            stacked[index] = values.reshape(shape[1:])
        return stacked

    def _find(self, name: str) -> list[Piece]:
        """The rows that make one of the model's parameters."""
        layer = _LAYER.fullmatch(name)
        prefix = f"blk.{layer[1]}." if layer else ""
        own_name = layer[2] if layer else name
        experts = _EXPERTS.search(own_name)
        if experts:
            return self._find_experts(name, prefix, experts[1], ".bias" if experts[2] else ".weight")

        module, _, kind = own_name.rpartition(".")
        if own_name in self._names:
            stored = [prefix + self._names[own_name]]
        else:
            stored = [f"{prefix}{stem}.{kind}" for stem in self._names.get(module, module).split("+")]
        if stored[0] not in self._gguf.tensors:
            stored = [each.replace("_shexp", "") for each in stored]  # Without experts, the shared MLP is the MLP.
        outputs, *inputs = self._shapes[name]
        fused = None if stored[0] in self._gguf.tensors else self._part_of_fused(name, prefix)
        pieces = [fused] if fused else [self._piece(each, (outputs // len(stored), *inputs)) for each in stored]
        order = self._output_order(own_name, len(pieces[0].rows))
        return pieces if order is None else [pieces[0].select(order)]

    def _find_experts(self, name: str, prefix: str, projection: str, suffix: str) -> list[Piece]:
        count, *sizes = self._shapes[name]
        outputs, *inputs = reversed(sizes) if self._architecture.interleaves_experts else sizes
        stored = [f"{prefix}ffn_{projection}_exps{suffix}"]
        if stored[0] not in self._gguf.tensors:
            stored = [f"{prefix}ffn_{part}_exps{suffix}" for part in projection.split("_")]
        return [self._piece(each, (count, outputs // len(stored), *inputs), row_dimensions=2) for each in stored]

    def _part_of_fused(self, name: str, prefix: str) -> Piece | None:
        path, _, kind = name.rpartition(".")
        module, _, own = path.rpartition(".")
        outputs, *inputs = self._shapes[name]
        for stem, projections in _FUSED.items():
            stored = f"{prefix}{stem}.{kind}"
            if own in projections and stored in self._gguf.tensors:
                sizes = [self._shapes.get(f"{module}.{projection}.{kind}", (0,))[0] for projection in projections]
                first = sum(sizes[: projections.index(own)])
                return self._piece(stored, (sum(sizes), *inputs)).select(slice(first, first + outputs))
        return None

    def _piece(self, stored: str, shape: tuple[int, ...], row_dimensions: int = 1) -> Piece:
        """All rows of a tensor that must have this shape. The converter drops dimensions of 1, and groups norms."""
        tensor = self._gguf.tensors.get(stored)
        if tensor is None:
            raise self._refusal(f"it lacks {stored}")
        is_vector = len(shape) == row_dimensions
        fits = math.prod(tensor.shape) == math.prod(shape) if is_vector else _squeezed(tensor.shape) == _squeezed(shape)
        if not fits:
            raise self._refusal(f"its {stored} is {tensor.shape}, and its metadata implies {shape}")
        if is_vector and tensor.type not in FLOAT_TYPES:
            raise self._refusal(f"its vector {stored} is {tensor.type.name}")
        return Piece(tensor, math.prod(shape[row_dimensions:]), range(math.prod(shape[:row_dimensions])))

    def _output_order(self, name: str, outputs: int) -> Order | None:
        """Where the file has each of a parameter's outputs, if the converter has moved them."""
        module, _, rest = name.partition(".")
        part = rest.partition(".")[0]
        if self._architecture.rotates_neighbours and part in ("q_proj", "k_proj"):
            return np.arange(outputs).reshape(-1, self._config.head_dim // 2, 2).transpose(0, 2, 1).ravel()
        if self._architecture.tiles_value_heads and module == "linear_attn" and part in _VALUE_OUTPUTS:
            heads = self._value_heads()
            head_size = self._config.linear_value_head_dim if _VALUE_OUTPUTS[part] else 1
            order = np.arange(outputs)
            values = order[outputs - len(heads) * head_size :]
            values[:] = values.reshape(len(heads), head_size)[heads].ravel()
            return order
        return None

    def _value_heads(self) -> Order:
        """transformers has a key head's value heads side by side. The file has each key head's first, then its next."""
        return np.arange(self._config.linear_num_value_heads).reshape(-1, self._config.linear_num_key_heads).T.ravel()

    def _check_all_applied(self) -> None:
        applied = {piece.tensor.name for pieces in self._pieces.values() for piece in pieces}
        for stored in sorted(self._gguf.tensors.keys() - applied):
            if not self._is_unused(stored):
                raise self._refusal(f"its {stored} would go unapplied")

    def _is_unused(self, stored: str) -> bool:
        """Whether it serves multi-token prediction, or makes keys for a layer that uses an earlier layer's."""
        layer = re.match(r"blk\.(\d+)\.(\w+)", stored)
        if not layer:
            return False
        index = int(layer[1])
        if index >= self._config.num_hidden_layers:
            return index < self._gguf.block_count
        shares_keys = index >= self._config.num_hidden_layers - getattr(self._config, "num_kv_shared_layers", 0)
        return shares_keys and layer[2] in ("attn_k", "attn_v", "attn_k_norm")

    def _check_types(self) -> None:
        tensors = {piece.tensor for pieces in self._pieces.values() for piece in pieces}
        converted = Counter(tensor.type for tensor in tensors if not is_kept(tensor.type))
        for stored in converted:
            if not can_unpack(stored):
                name = min(tensor.name for tensor in tensors if tensor.type == stored)
                raise self._refusal(f"its {name} is {stored.name}, which can't be decoded")
        if converted:
            counts = ", ".join(f"{count} in {stored.name}" for stored, count in sorted(converted.items()))
            _log_conversion(self._gguf.files[0], counts)

    def _refusal(self, reason: str) -> StartupError:
        return StartupError(f"{self._gguf.files[0]} can't be served, since {reason}.")


@cache  # A load opens its checkpoint several times.
def _log_conversion(file: Path, counts: str) -> None:
    logger.warning(f"Tensors of {file.name} ({counts}) are converted to Q8_0 at load, and so take more memory.")


def _whole(matrix: StoredMatrix) -> torch.Tensor:
    """Floats stay in their type, and what is quantized becomes float32."""
    if isinstance(matrix.read(0, 1), torch.Tensor):
        rows = matrix.read(0, matrix.outputs)
        assert isinstance(rows, torch.Tensor)
        return rows
    whole = torch.empty(matrix.outputs, matrix.inputs)
    start = 0
    for rows in matrix.chunks():
        values = as_floats(rows)
        whole[start : start + len(values)] = values
        start += len(values)
    return whole


def _common_dtype(pieces: list[Piece]) -> torch.dtype:
    dtypes = {FLOAT_TYPES.get(piece.tensor.type, torch.float32) for piece in pieces}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
