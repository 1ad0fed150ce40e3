"""The CUDA path's parts in plain torch, so that all the logic around them runs on a CPU."""

from functools import partial

import torch

from raysponse.backend.cuda.experts import float_experts
from raysponse.backend.cuda.products import Products
from raysponse.backend.cuda.weights import join_weights
from raysponse.backend.paged.attention import TorchAttention
from raysponse.backend.paged.fusion import FusedLayers
from raysponse.backend.paged.graphs.replay import Graphing
from raysponse.backend.paged.kernels import Kernels
from raysponse.core.job import Job
from raysponse.engine.interface import Span


def plain_call(work):
    return work


def tiled_attention(decodes, prompts, tables):
    blocks = tables.numpy()
    tiles = [tile for tile in torch.cat([decodes, prompts]).tolist() if tile[2]]
    rows = [row + place for row, start, end, _ in tiles for place in range(end - start)]
    spans = [Span(row, Job([], 1), [], start, end, blocks[table:]) for row, start, end, table in tiles]
    attention = TorchAttention(spans, tables.device)

    def attend(layer, query, keys, values):
        output = torch.zeros_like(query)
        output[rows] = attention(layer, query[rows], keys, values)
        return output

    return attend


def rms_norm(states, weight, epsilon, offset):
    return torch.nn.functional.rms_norm(states, weight.shape, weight + offset, epsilon)


def add_rms_norm(residual, branch, factor, *settings):
    sums = residual + factor * branch
    return sums, rms_norm(sums, *settings)


def swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


def rotate(query, key, cos, sin):
    signs = torch.tensor([-1, 1]).repeat_interleave(cos.shape[-1] // 2)
    return tuple(each * cos + each.roll(len(signs) // 2, -1) * signs * sin for each in (query, key))


def recur(states, groups, query, key, value, log_decay, rate):
    query, key = (each.float().repeat_interleave(value.shape[1] // key.shape[1], 1) for each in (query, key))
    if rate is not None:
        query, key = (each * (each.square().sum(2, keepdim=True) + 1e-6).rsqrt() for each in (query, key))
        query = query / key.shape[2] ** 0.5
    output = torch.empty_like(value)
    for rows, slots in groups:
        for spans_rows, slot in zip(rows.tolist(), slots.tolist(), strict=True):
            state = states[slot]
            for row in spans_rows:
                state *= log_decay[row, :, None, None].exp()
                new = value[row, :, None]
                if rate is not None:
                    new = (new - key[row, :, None] @ state) * rate[row, :, None, None]
                state += key[row, :, :, None] * new
                output[row] = (query[row, :, None] @ state)[:, 0]
    return output


def expand(matrix, dtype):
    return matrix.floats(dtype)[0]


def multiply(matrix, inputs, routing):
    weights = matrix.floats(inputs.dtype)
    if not routing:
        return inputs @ weights[0].T
    experts = torch.empty_like(routing.order)
    experts[routing.order] = torch.arange(matrix.count).repeat_interleave(routing.bounds.diff())
    return (weights[experts] @ inputs.repeat_interleave(len(experts) // len(inputs), 0)[..., None])[..., 0]


def products(dtype):
    return Products(dtype, multiply, expand, most_rows=8)


STAND_INS = Kernels(
    fused=FusedLayers(rms_norm, swiglu, rotate, add_rms_norm, join_weights, partial(float_experts, products), recur),
    graphing=Graphing(plain_call, tiled_attention, mixed_sizes=(32, 128)),
)
