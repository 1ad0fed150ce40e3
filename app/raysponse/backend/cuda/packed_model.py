"""Builds transformers' model on a GPU around a checkpoint's quantized matrices, which are never all floats."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from raysponse.backend.cuda.experts import RoutedExperts
from raysponse.backend.cuda.matrix import DeviceMatrix, pack
from raysponse.backend.cuda.products import Products
from raysponse.backend.cuda.weights import DeviceWeight
from raysponse.backend.weights.checkpoint import Checkpoint
from raysponse.backend.weights.experts import DOWN, ExpertLayout
from raysponse.backend.weights.fill import fill_model
from raysponse.backend.weights.matrix import StoredMatrix
from raysponse.backend.weights.modules import matrix_modules

Formats = dict[str, DeviceMatrix]  # By parameter. Each is a matrix's first output, which shows the format of all.


class PackingPlan:
    """Which of a model's modules stay packed. It reads only the first output of each matrix."""

    def __init__(self, empty: PreTrainedModel, checkpoint: Checkpoint) -> None:
        """`empty` is on the meta device."""
        self._empty = empty
        self._checkpoint = checkpoint
        found = {name: self._formats(name, module) for name, module in matrix_modules(empty).items()}
        self.modules = {name: formats for name, formats in found.items() if formats}

    def weight_bytes(self, dtype: torch.dtype) -> int:
        sizes = {weight: weight.numel() * dtype.itemsize for weight in self._empty.parameters()}
        for name, formats in self.modules.items():
            for parameter, first in formats.items():
                weight = self._empty.get_parameter(f"{name}.{parameter}")
                sizes[weight] = weight.numel() // first.inputs * sum(each.nbytes for each in first.tensors.values())
        return sum(sizes.values())

    def build(self, products: Products, device: torch.device) -> PreTrainedModel:
        """`empty` must have been built in the products' dtype."""
        checkpoint = self._checkpoint
        model: PreTrainedModel = copy.deepcopy(self._empty)
        fill_model(model, checkpoint, device, skipped=self.modules)
        weights: dict[StoredMatrix, DeviceWeight] = {}  # Tied names share a matrix.
        for name, formats in self.modules.items():
            module: Any = model.get_submodule(name)
            layout = ExpertLayout.of(module)
            for parameter in formats:
                delattr(module, parameter)
            if layout:
                up, down = (self._stack(name, layout, *each, device) for each in formats.items())
                module.forward = RoutedExperts(module, layout, up, down, products)
            else:
                stored = checkpoint.matrix(f"{name}.weight")
                if stored not in weights:
                    matrix = formats["weight"].empty(1, stored.outputs, device)
                    matrix.fill(stored)
                    weights[stored] = DeviceWeight(matrix, products)
                module.weight = weights[stored]
            for own, bias in list(module.named_parameters(recurse=False)):
                values = checkpoint.tensor(f"{name}.{own}").to(device, bias.dtype)
                setattr(module, own, nn.Parameter(values, requires_grad=False))
        # transformers takes a model's type and device from its first parameter.
        placement = torch.empty(0, dtype=products.dtype, device=device)
        model.register_parameter("placement", nn.Parameter(placement, requires_grad=False))
        return model

    def _formats(self, name: str, module: nn.Module) -> Formats:
        """Empty unless every matrix can be packed, and those in one parameter alike."""
        layout = ExpertLayout.of(module)
        if layout:
            experts = [self._checkpoint.expert(name, index) for index in range(layout.count)]
            matrices = {
                parameter: [getattr(expert, role) for expert in experts for role in layout.roles_in(parameter)]
                for parameter in (layout.parameter("up"), DOWN)
            }
        else:
            matrices = {"weight": [self._checkpoint.matrix(f"{name}.weight")]}
        formats = {}
        for parameter, parts in matrices.items():
            firsts = (pack(part.read(0, 1)) for part in parts)
            first = next(firsts)
            if not first or not all(each and each.format == first.format for each in firsts):
                return {}
            formats[parameter] = first
        return formats

    def _stack(
        self, name: str, layout: ExpertLayout, parameter: str, first: DeviceMatrix, device: torch.device
    ) -> DeviceMatrix:
        roles = layout.roles_in(parameter)
        outputs = getattr(self._checkpoint.expert(name, 0), roles[0]).outputs
        stack = first.empty(layout.count, len(roles) * outputs, device)
        for index in range(layout.count):
            expert = self._checkpoint.expert(name, index)
            for place, role in enumerate(roles):
                in_turn = slice(place * outputs, (place + 1) * outputs)
                rows = slice(place, None, len(roles)) if layout.is_interleaved else in_turn
                stack.select(rows, slice(index, index + 1)).fill(getattr(expert, role))
        return stack
