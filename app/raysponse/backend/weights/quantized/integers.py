"""What the formats of small integers share: a weight is its group's scale times its code less its group's zero."""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import torch

from raysponse.backend.weights.files import FileTensor
from raysponse.backend.weights.matrix import BLOCK, Quantized, Rows, StoredMatrix
from raysponse.backend.weights.quantized.format import expect, misfit
from raysponse.backend.weights.weight import Weight

BITS = (4, 8)


class IntegerWeight(ABC):
    """Reads as `Quantized` if its groups are consecutive and of whole blocks, and otherwise as bfloat16."""

    def __init__(
        self, shape: tuple[int, ...], bits: int, group: int, group_count: int, group_index: FileTensor | None = None
    ) -> None:
        """`group_index` names each input's group, and overrules `group`."""
        if group_index:
            expect(group_index, ("I32", "I64"), shape[-1:])
        self.shape = shape
        self.bits = bits
        self._stated_group = group
        self._group_count = group_count
        self._group_index = group_index

    @abstractmethod
    def codes(self, start: int, end: int) -> torch.Tensor:
        """uint8 [outputs, inputs]"""

    @abstractmethod
    def scales(self, start: int, end: int) -> torch.Tensor:
        """float32 [outputs, groups]"""

    @abstractmethod
    def zeros(self, start: int, end: int) -> torch.Tensor:
        """[outputs, groups]"""

    def weight(self) -> Weight:
        return Weight(self.shape, StoredMatrix(math.prod(self.shape[:-1]), self.shape[-1], self._read))

    @cached_property
    def is_symmetric(self) -> bool:
        zeros = self.zeros(0, math.prod(self.shape[:-1]))
        return bool(zeros.eq(1 << self.bits - 1).all())

    def _read(self, start: int, end: int) -> Rows:
        codes = self.codes(start, end).contiguous()
        scales = self.scales(start, end).contiguous()
        if self._whole_group is None:
            groups = self._groups()
            values = codes.float().sub_(self.zeros(start, end)[:, groups])
            return values.mul_(scales[:, groups]).bfloat16()
        offsets = None if self.is_symmetric else -scales * self.zeros(start, end)
        return Quantized(codes, self.bits, self._whole_group, scales, offsets)

    @cached_property
    def _whole_group(self) -> int | None:
        """The group's size, if `Quantized` can hold it."""
        groups = self._groups()
        size = int(groups.eq(0).sum())
        if size == len(groups):
            size += -size % BLOCK
        if not size or size % BLOCK or math.ceil(len(groups) / size) != self._group_count:
            return None
        return size if torch.equal(groups, torch.arange(len(groups)) // size) else None

    def _groups(self) -> torch.Tensor:
        """Each input's group."""
        if not self._group_index:
            return torch.arange(self.shape[-1]) // self._stated_group
        groups = self._group_index.cached().long()
        if groups.min() < 0 or groups.max() >= self._group_count:
            raise misfit(self._group_index)
        return groups


def unpacked(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The fields of integers along the last dimension, lowest first, each in a byte."""
    data = words.flatten().contiguous().unsqueeze(1).view(torch.uint8).view(*words.shape[:-1], -1)
    if bits == 8:
        return data
    return torch.stack([data & 15, data >> 4], dim=-1).flatten(-2)
