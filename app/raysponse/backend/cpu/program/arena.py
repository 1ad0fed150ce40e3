"""The memory behind a model's packed weights and programs."""

import ctypes
import mmap
from contextlib import suppress

import torch
from torch.nn.functional import pad

from raysponse.backend.weights.matrix import BLOCK

SLAB_BYTES = 256 << 20
CACHE_LINE_BYTES = 64


class Arena:
    """Memory in huge pages, which spare the processor a page walk every 4 KB. Only what is written is resident."""

    def __init__(self) -> None:
        self.slabs: list[mmap.mmap] = []
        self._used = 0

    def reserve(self, size: int) -> torch.Tensor:
        """That many bytes, all zero."""
        if not self.slabs or self._used + size > len(self.slabs[-1]):
            self.slabs.append(mmap.mmap(-1, max(SLAB_BYTES, size), flags=mmap.MAP_PRIVATE))
            self._used = 0
            with suppress(AttributeError, OSError):  # Not every kernel has them.
                self.slabs[-1].madvise(mmap.MADV_HUGEPAGE)
        reserved = torch.frombuffer(self.slabs[-1], dtype=torch.uint8, count=size, offset=self._used)
        self._used += size + -size % CACHE_LINE_BYTES
        return reserved

    def keep(self, tensor: torch.Tensor) -> int:
        """The address of a contiguous copy."""
        copy = self.reserve(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
        copy.copy_(tensor)
        return copy.data_ptr()

    def keep_floats(self, tensor: torch.Tensor) -> int:
        """The address of a copy in float32, padded to whole blocks."""
        return self.keep(pad(tensor.float().flatten(), (0, -tensor.numel() % BLOCK)))

    def keep_structs(self, *structs: ctypes.Structure) -> int:
        """The address of an array of copies."""
        return self.keep(torch.frombuffer(bytearray().join(map(bytes, structs)), dtype=torch.uint8))


def padded(count: int) -> int:
    return count + -count % BLOCK
