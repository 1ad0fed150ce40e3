"""The Checkpoint for safetensors files. Opening one reads only headers, and each refusal is one sentence.

transformers skips tensors that it doesn't expect and casts the rest, so unchecked, a checkpoint in an unknown format
would load without its scales and write garbage.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import dot_natural_key
from transformers.pytorch_utils import Conv1D

from raysponse.backend.weights.checkpoint import Expert
from raysponse.backend.weights.files import FLOATS
from raysponse.backend.weights.matrix import StoredMatrix, as_floats
from raysponse.backend.weights.names import Converted, ModelNames, OneExpert, Place
from raysponse.backend.weights.quantized.format import refusal
from raysponse.backend.weights.weight import Weight, read_into, read_whole
from raysponse.core.errors import StartupError


class SafetensorsCheckpoint:
    """Decoded weights under the model's names. It refuses them unless they are the model's, by name, type and shape."""

    def __init__(
        self,
        folder: Path,
        weights: dict[str, Weight],
        model: PreTrainedModel,
        description: str,
        is_spare: Callable[[str], bool],
    ) -> None:
        """`is_spare` tells whether the format can do without a tensor that the model has no place for."""
        self.description = description
        self._folder = folder
        self._is_spare = is_spare
        self._model = model
        self._names = ModelNames(model)
        self._ties = dict(model.all_tied_weights_keys)
        self._renamed: dict[str, Weight] = {}
        self._experts: dict[str, dict[OneExpert, Weight]] = defaultdict(dict)
        self._converted: dict[str, list[tuple[Converted, Weight]]] = defaultdict(list)
        self._matrices: dict[str, StoredMatrix] = {}
        # What can't be read by rows is expanded whole, and kept for the reads that follow.
        self._convert = lru_cache(1)(_convert)
        self._transpose = lru_cache(2)(_transpose)
        for stored in sorted(weights, key=dot_natural_key):
            self._add(stored, weights[stored])
        self._check_whole()

    def tensor(self, name: str) -> torch.Tensor:
        name = self._stored_twin(name)
        if name in self._renamed:
            return self._renamed[name].whole()
        if name in self._experts:
            return self._stack_experts(name)
        if name not in self._converted:
            raise KeyError(name)
        tensor = self._convert(tuple(self._converted[name]), self._model)[name]
        self._check_shape(name, tuple(tensor.shape), self._names.state[name])
        return tensor

    def matrix(self, name: str) -> StoredMatrix:
        if name not in self._matrices:
            self._matrices[name] = self._shared_matrix(name)
        return self._matrices[name]

    def expert(self, module: str, index: int) -> Expert:
        layout = self._names.experts[module]
        matrices = {role: self._expert_matrix(module, role, index) for role in layout.roles}
        return Expert(matrices.get("gate"), matrices["up"], matrices["down"])

    def _add(self, stored: str, weight: Weight) -> None:
        place = self._names.place_of(stored)
        if place is None:
            if self._names.is_unused(stored) or self._is_spare(stored):
                return
            raise StartupError(
                f"The weights in {self._folder} hold {stored}, which the native engine wouldn't apply, so "
                f"config.json describes another model, or they are in a format that only `engine: vllm` may run."
            )
        self._check_dtype(stored, weight, place)
        target = self._names.state[place.name]
        if isinstance(place, Converted):
            for name in place.names:
                self._converted[name].append((place, weight))
        elif isinstance(place, OneExpert):
            layout = self._names.experts[place.name.rpartition(".")[0]]
            if place.expert >= layout.count:
                raise StartupError(f"{self._folder} holds {stored}, and config.json implies {layout.count} experts.")
            self._check_shape(stored, weight.shape, layout.view(target, place.role, 0))
            self._experts[place.name][place] = weight
        else:
            self._check_shape(stored, weight.shape, target)
            self._renamed.setdefault(place.name, weight)

    def _check_dtype(self, stored: str, weight: Weight, place: Place) -> None:
        if self._names.state[place.name].is_floating_point() and weight.plain_dtype not in (None, *FLOATS):
            raise refusal(self._folder, f"{stored} is {weight.plain_dtype}, with no scales that its config explains")
        module = self._model.get_submodule(place.name.rpartition(".")[0])
        if weight.plain_dtype is None and isinstance(module, Conv1D):  # Quantizers differ on which way it lies.
            raise refusal(self._folder, f"{stored} belongs to a Conv1D")

    def _check_shape(self, stored: str, shape: tuple[int, ...], target: torch.Tensor) -> None:
        if shape != target.shape:
            raise StartupError(f"{stored} in {self._folder} is {shape}, and config.json implies {tuple(target.shape)}.")

    def _check_whole(self) -> None:
        state = self._names.state
        for name in sorted(self._experts.keys() & (self._renamed.keys() | self._converted.keys())):
            raise StartupError(f"The weights in {self._folder} hold {name} both stacked and expert by expert.")
        for name, experts in self._experts.items():
            if sum(math.prod(weight.shape) for weight in experts.values()) < state[name].numel():
                raise StartupError(f"The weights in {self._folder} lack part of {name}.")
        for name, parts in self._converted.items():
            size = sum(math.prod(weight.shape) for _, weight in parts)
            if size < sum(state[each].numel() for each in parts[0][0].names if each in state):
                raise StartupError(f"The weights in {self._folder} lack part of {name}.")
        for name in sorted(state):
            if not self._is_stored(self._stored_twin(name)) and not self._names.is_optional(name):
                raise StartupError(f"The weights in {self._folder} lack {name}.")

    def _is_stored(self, name: str) -> bool:
        return name in self._renamed or name in self._experts or name in self._converted

    def _stored_twin(self, name: str) -> str:
        """The name itself if it is stored. Of tied names, all but any one may be left out."""
        if self._is_stored(name):
            return name
        original = self._ties.get(name, name)
        twins = [original, *(tied for tied, source in self._ties.items() if source == original)]
        return next((twin for twin in twins if self._is_stored(twin)), name)

    def _shared_matrix(self, name: str) -> StoredMatrix:
        """As in transformers, a stored head that differs from the embedding overrules a config that ties them."""
        twin = self._stored_twin(name)
        if twin != name:
            return self.matrix(twin)
        own = self._own_matrix(name)
        original = self._stored_twin(self._ties.get(name, name))
        if original != name and _are_equal(own, self.matrix(original)):
            return self.matrix(original)
        return own

    def _own_matrix(self, name: str) -> StoredMatrix:
        if name in self._renamed:
            return self._renamed[name].rows
        if name not in self._converted:
            raise KeyError(name)
        outputs, inputs = self._names.state[name].shape
        return StoredMatrix(outputs, inputs, lambda start, end: self.tensor(name)[start:end])

    def _expert_matrix(self, module: str, role: str, index: int) -> StoredMatrix:
        layout = self._names.experts[module]
        name = f"{module}.{layout.parameter(role)}"
        if name in self._experts:
            return self._experts[name][OneExpert(name, role, index)].rows
        if name not in self._renamed:
            outputs, inputs = layout.view(self._names.state[name], role, index).shape
            return StoredMatrix(outputs, inputs, lambda a, b: layout.view(self.tensor(name), role, index)[a:b].clone())
        weight = self._renamed[name]
        height = weight.rows.outputs // layout.count
        stored = weight.rows.part(index * height, height)
        if weight.is_transposed == layout.is_transposed:
            return layout.part(stored, role)
        transposed = StoredMatrix(stored.inputs, height, lambda a, b: self._transpose(weight, index)[a:b].contiguous())
        return layout.part(transposed, role)

    def _stack_experts(self, name: str) -> torch.Tensor:
        layout = self._names.experts[name.rpartition(".")[0]]
        experts = self._experts[name]
        is_bfloat16 = all(weight.plain_dtype == "BF16" for weight in experts.values())
        dtype = torch.bfloat16 if is_bfloat16 else torch.float32
        stacked = torch.empty_like(self._names.state[name], dtype=dtype, device="cpu")
        for place, weight in experts.items():
            read_into(layout.view(stacked, place.role, place.expert), weight.rows)
        return stacked


def _convert(parts: tuple[tuple[Converted, Weight], ...], model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Runs transformers' own converter, and gives every tensor that it makes."""
    first = parts[0][0]
    converter = copy.deepcopy(first.converter)
    for place, weight in parts:
        converter.add_tensor(first.name, first.name, place.pattern, weight.whole)  # type: ignore[arg-type]
    made = converter.convert(first.name, model=model, config=model.config)
    return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}


def _transpose(stacked: Weight, index: int) -> torch.Tensor:
    height = stacked.rows.outputs // stacked.shape[0]
    return read_whole(stacked.rows.part(index * height, height)).T


def _are_equal(first: StoredMatrix, second: StoredMatrix) -> bool:
    pairs = zip(first.chunks(), second.chunks(), strict=True)
    return all(torch.equal(as_floats(ours), as_floats(theirs)) for ours, theirs in pairs)
