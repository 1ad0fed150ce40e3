"""The CUDA path's parts in plain torch, so that all the logic around them runs on a CPU."""

import torch

from raysponse.backend.paged.attention import TorchAttention
from raysponse.backend.paged.forward import Kernels
from raysponse.backend.paged.fusion import FusedLayers
from raysponse.backend.paged.graphs import Graphing
from raysponse.core.job import Job
from raysponse.engine.interface import Span


def plain_call(work):
    return work


def decode_attention(tiles, tables):
    blocks = tables.tolist()
    spans = [Span(row, Job([], 1), [], start, end, blocks[table:]) for row, start, end, table in tiles.tolist()]
    return TorchAttention(spans, tiles.device)


def rms_norm(states, weight, epsilon, offset):
    return torch.nn.functional.rms_norm(states, weight.shape, weight + offset, epsilon)


def swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


def rotate(query, key, cos, sin):
    signs = torch.tensor([-1, 1]).repeat_interleave(cos.shape[-1] // 2)
    return tuple(each * cos + each.roll(len(signs) // 2, -1) * signs * sin for each in (query, key))


STAND_INS = Kernels(fused=FusedLayers(rms_norm, swiglu, rotate), graphing=Graphing(plain_call, decode_attention))
