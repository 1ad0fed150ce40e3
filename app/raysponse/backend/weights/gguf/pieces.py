"""Rows of a GGUF file's tensors, picked, joined and reordered into the matrices that transformers' model has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from raysponse.backend.weights.gguf.blocks import FLOAT_TYPES, Bytes, as_q8_0, unpack
from raysponse.backend.weights.matrix import BLOCK, Quantized, Rows, StoredMatrix, as_floats
from raysponse.core.errors import StartupError
from raysponse.core.gguf.header import GgufTensor
from raysponse.core.progress import PROGRESS

Order = NDArray[np.int64]


@dataclass(frozen=True)
class Piece:
    """Some rows of a tensor, in any order. A vector is a matrix with one input."""

    tensor: GgufTensor
    inputs: int
    rows: range | Order

    def select(self, rows: slice | Order) -> "Piece":
        return replace(self, rows=self.rows[rows] if isinstance(rows, slice) else np.asarray(self.rows)[rows])

    def read(self) -> Bytes:
        """The rows' bytes. They are copied and not mapped, so nothing stays resident once they are dropped."""
        rows = self.rows
        first = rows.start if isinstance(rows, range) else int(rows.min())
        end = rows.stop if isinstance(rows, range) else int(rows.max()) + 1
        row_bytes = self.tensor.bytes_for(self.inputs)
        data = np.empty((end - first, row_bytes), np.uint8)
        with self.tensor.file.open("rb") as stream:
            stream.seek(self.tensor.offset + first * row_bytes)
            if stream.readinto(data.data) != data.size:
                raise StartupError(f"{self.tensor.file} is truncated, so download it again.")
        PROGRESS.advance(data.size)
        return data if isinstance(rows, range) else data[rows - first]


def joined(pieces: Sequence[Piece]) -> StoredMatrix:
    """The matrix whose outputs are those of the pieces, one after another."""
    types = {piece.tensor.type for piece in pieces}

    def read(start: int, end: int) -> Rows:
        wanted = []
        for piece in pieces:
            wanted.append(piece.select(slice(max(start, 0), max(end, 0))))
            start -= len(piece.rows)
            end -= len(piece.rows)
        parts = [(piece.read(), piece.tensor.type) for piece in wanted if len(piece.rows)]
        if len(types) == 1:
            data, stored = parts[0]
            return unpack(data if len(parts) == 1 else np.concatenate([data for data, _ in parts]), stored)
        # Pieces of different types need one that holds them all.
        if types & FLOAT_TYPES.keys():
            return torch.cat([as_floats(unpack(*part)) for part in parts])
        return unpack(np.concatenate([as_q8_0(*part) for part in parts]), Type.Q8_0)

    return StoredMatrix(sum(len(piece.rows) for piece in pieces), pieces[0].inputs, read)


def with_inputs_reordered(matrix: StoredMatrix, heads: Order) -> StoredMatrix:
    """The matrix whose inputs, cut into equal heads, come in this order."""
    order = torch.from_numpy(heads)
    head_size = matrix.inputs // len(heads)

    def reordered(values: torch.Tensor) -> torch.Tensor:
        return values.reshape(len(values), len(order), -1)[:, order].flatten(1)

    def read(start: int, end: int) -> Rows:
        rows = matrix.read(start, end)
        if not isinstance(rows, Quantized):
            return reordered(rows)
        if head_size % BLOCK:
            return reordered(rows.floats())
        group = math.gcd(rows.group, head_size)  # A group must not span two heads.
        tensors = {name: value for name, value in vars(rows).items() if isinstance(value, torch.Tensor)}
        for name in tensors.keys() & {"scales", "offsets"}:
            tensors[name] = tensors[name].repeat_interleave(rows.group // group, dim=1)
        moved = {name: reordered(value) for name, value in tensors.items()}
        return replace(rows, group=group, **moved)  # type: ignore[arg-type]

    return replace(matrix, read=read)
