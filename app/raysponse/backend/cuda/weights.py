"""Quantized matrices in the place of a model's weights, so that they stay packed on a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raysponse.backend.cuda.matrix import DeviceMatrix, join
from raysponse.backend.cuda.products import Products
from raysponse.backend.weights.stand_in import StandInWeight


class DeviceWeight(StandInWeight):
    """A quantized matrix whose products go to a GPU's kernels."""

    def __init__(self, matrix: DeviceMatrix, products: Products) -> None:
        self.matrix = matrix
        self.products = products
        self.dtype = products.dtype
        self.device = matrix.codes.device
        self.shape = torch.Size((matrix.outputs, matrix.inputs))

    def linear(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        outputs = self.products.linear(self.matrix, inputs.reshape(-1, self.shape[1]))
        outputs = outputs.view(*inputs.shape[:-1], self.shape[0])
        return outputs if bias is None else outputs.add_(bias)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.matrix.select(tokens.flatten()).floats(self.dtype).view(*tokens.shape, self.shape[1])

    def _unpack(self) -> Tensor:
        return self.matrix.floats(self.dtype)[0]


def join_weights(weights: Sequence[Any]) -> Any:
    """One weight with the outputs of several, which become views of it. None if their formats differ."""
    torch.cuda.empty_cache()  # What the last join freed is in pieces too small for this one, and would pile up.
    sizes = [weight.shape[0] for weight in weights]
    if all(type(weight) is nn.Parameter for weight in weights) and len({weight.dtype for weight in weights}) == 1:
        with torch.inference_mode(weights[0].is_inference()):  # A parameter's data must stay of its kind.
            whole = torch.cat([weight.data for weight in weights])
            for weight, part in zip(weights, whole.split(sizes), strict=True):
                weight.data = part
        return whole
    if all(isinstance(each, DeviceWeight) for each in weights) and len({each.matrix.format for each in weights}) == 1:
        joined = join([weight.matrix for weight in weights])
        start = 0
        for weight, size in zip(weights, sizes, strict=True):
            weight.matrix = joined.select(slice(start, start + size))
            start += size
        return DeviceWeight(joined, weights[0].products)
    return None
