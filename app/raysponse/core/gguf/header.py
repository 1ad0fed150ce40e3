"""A GGUF file's header: its metadata and its table of tensors.

The `gguf` package's reader makes arrays for each token, which takes many seconds for a large vocabulary, and it can
only read a whole file on this machine.
"""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from raysponse.core.errors import StartupError

MAGIC = b"GGUF"
VERSIONS = (2, 3)
READ_BYTES = 4 << 20
_NUMBERS = {
    GGUFValueType.UINT8: "<u1",
    GGUFValueType.INT8: "<i1",
    GGUFValueType.UINT16: "<u2",
    GGUFValueType.INT16: "<i2",
    GGUFValueType.UINT32: "<u4",
    GGUFValueType.INT32: "<i4",
    GGUFValueType.UINT64: "<u8",
    GGUFValueType.INT64: "<i8",
    GGUFValueType.FLOAT32: "<f4",
    GGUFValueType.FLOAT64: "<f8",
    GGUFValueType.BOOL: "?",
}


@dataclass(frozen=True, slots=True)
class GgufTensor:
    """Where a tensor lies, and how it is stored."""

    name: str
    file: Path
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # Outermost first, as torch has it.
    offset: int  # From the start of the file.

    def bytes_for(self, weights: int) -> int:
        block_weights, block_bytes = GGML_QUANT_SIZES[self.type]
        return weights // block_weights * block_bytes

    @property
    def byte_count(self) -> int:
        return self.bytes_for(math.prod(self.shape))


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[GgufTensor]


def read_header(stream: BinaryIO, file: Path) -> Header:
    """Also checks that the file is as long as its header says. `file` is where the stream's bytes are or will be."""
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    reader = _Reader(stream, size)
    try:
        header = _parse(reader, file)
        if any(tensor.offset + tensor.byte_count > size for tensor in header.tensors):
            raise EOFError
    except EOFError:
        raise StartupError(f"{file} is truncated, so download it again.") from None
    except (ArithmeticError, RecursionError, TypeError, ValueError) as error:
        raise StartupError(f"{file} is damaged, so download it again ({error}).") from None
    return header


def _parse(reader: "_Reader", file: Path) -> Header:
    if reader.take(len(MAGIC)) != MAGIC:
        raise StartupError(f"{file} is not a GGUF file. For safetensors, name the folder.")
    if reader.uint32() not in VERSIONS:
        raise StartupError(f"{file} is not a little-endian GGUF file of version 2 or 3.")
    tensor_count = reader.uint64()
    metadata = {}
    for _ in range(reader.uint64()):
        key = reader.string()
        metadata[key] = reader.value()

    entries = []
    for _ in range(tensor_count):
        name = reader.string()
        shape = tuple(reversed(reader.values(GGUFValueType.UINT64, reader.uint32())))
        kind = reader.uint32()
        if kind not in GGML_QUANT_SIZES:
            raise StartupError(f"{file} stores {name} in the type {kind}, which the gguf package doesn't know.")
        stored = GGMLQuantizationType(kind)
        if not shape or not all(shape) or shape[-1] % GGML_QUANT_SIZES[stored][0]:
            raise ValueError(f"{name} can't have the shape {shape}")
        entries.append((name, stored, shape, reader.uint64()))

    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    start = reader.position + -reader.position % alignment
    tensors = [GgufTensor(name, file, stored, shape, start + offset) for name, stored, shape, offset in entries]
    return Header(metadata, tensors)


class _Reader:
    """Reads GGUF's values from the start of a stream, which it fetches in large pieces."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream = stream
        self._size = size
        self._data = bytearray()
        self.position = 0

    def take(self, count: int) -> bytearray:
        start = self.position
        self.position += count
        if self.position > len(self._data):
            if self.position <= self._size:
                self._data += self._stream.read(self.position - len(self._data) + READ_BYTES)
            if self.position > len(self._data):
                raise EOFError
        return self._data[start : self.position]

    def uint32(self) -> int:
        return int.from_bytes(self.take(4), "little")

    def uint64(self) -> int:
        return int.from_bytes(self.take(8), "little")

    def string(self) -> str:
        return self.take(self.uint64()).decode(errors="replace")

    def value(self) -> Any:
        kind = GGUFValueType(self.uint32())
        (value,) = self.values(kind, 1)
        if kind == GGUFValueType.FLOAT32:
            return float(str(np.float32(value)))  # What was meant: 0.6, and not 0.6000000238.
        return value

    def values(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        if kind == GGUFValueType.ARRAY:
            return [self.values(GGUFValueType(self.uint32()), self.uint64()) for _ in range(count)]
        dtype = np.dtype(_NUMBERS[kind])
        return list(np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist())
