"""The tensors in safetensors files, read a few rows at a time so that no file stays in memory."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch

from raysponse.core.errors import StartupError
from raysponse.core.progress import PROGRESS

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
FLOATS = ("BF16", "F16", "F32", "F64")
_LENGTH_BYTES = 8
_RECENT_TENSORS = 8  # Enough for two matrices that are read in turns, such as a gate and an up projection.


@dataclass(frozen=True, eq=False)
class FileTensor:
    """One tensor in a file. Its rows run along its last dimension."""

    name: str
    dtype: str  # As safetensors names it: BF16, F8_E4M3, I32.
    shape: tuple[int, ...]
    file: Path
    offset: int
    _recent: Callable[["FileTensor"], torch.Tensor]

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    def rows(self, start: int, end: int) -> torch.Tensor:
        if self.dtype not in _DTYPES:
            raise StartupError(f"{self.name} in {self.file} is {self.dtype}, which the native engine can't read.")
        dtype = _DTYPES[self.dtype]
        row_bytes = self.width * dtype.itemsize
        data = torch.empty((end - start) * row_bytes, dtype=torch.uint8, device="cpu")
        try:
            with self.file.open("rb") as opened:
                opened.seek(self.offset + start * row_bytes)
                count = opened.readinto(data.numpy().data)
        except OSError as error:
            raise StartupError(f"{self.file} can't be read ({error}).") from None
        if count != len(data):
            raise StartupError(f"{self.file} is truncated or damaged, so download it again.")
        PROGRESS.advance(count)
        return data.view(dtype).view(end - start, self.width)

    def whole(self) -> torch.Tensor:
        return self.rows(0, self.row_count).view(self.shape)

    def cached(self) -> torch.Tensor:
        """All of it, kept while it is among the last few asked for. It is for tensors that are read by columns."""
        return self._recent(self)


def file_tensors(files: Iterable[Path]) -> dict[str, FileTensor]:
    """Every tensor by name, from headers that safetensors has validated. That library tells no offsets."""
    recent = lru_cache(_RECENT_TENSORS)(FileTensor.whole)
    tensors = {}
    for file in files:
        with file.open("rb") as opened:
            length = int.from_bytes(opened.read(_LENGTH_BYTES), "little")
            header = json.loads(opened.read(length))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            offset = _LENGTH_BYTES + length + entry["data_offsets"][0]
            tensors[name] = FileTensor(name, entry["dtype"], tuple(entry["shape"]), file, offset, recent)
    return tensors
