"""The usual chain of samplers in one call to C. On a CPU, torch's thirty small operations cost a tenth of a token."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

import torch

from raysponse.backend.sampling import filters
from raysponse.backend.sampling.candidates import TINY, Filter, bounded
from raysponse.backend.sampling.draw import noise_key
from raysponse.engine.interface import Span

MAX_TOP_K = 256
USUAL_CHAIN = (filters.top_k, filters.top_p, filters.min_p, filters.temperature)

_KERNELS = "raysponse.backend.cpu._kernels"
_kernels = import_module(_KERNELS) if find_spec(_KERNELS) else None  # Not every install has them.


def can_draw(logits: torch.Tensor, steps: Sequence[Filter], top_k: int) -> bool:
    if not (_kernels and logits.is_cpu and logits.dtype == torch.float32 and logits.stride(1) == 1):
        return False
    is_usual = list(steps) == [step for step in USUAL_CHAIN if step in steps]
    return steps == (filters.greedy,) or (is_usual and filters.top_k in steps and top_k <= MAX_TOP_K)


def draw(logits: torch.Tensor, row: int, steps: Sequence[Filter], span: Span) -> int:
    assert _kernels
    sampling = span.job.sampling
    token: int = _kernels.draw(
        logits.data_ptr() + 4 * row * logits.stride(0),
        logits.shape[1],
        sampling.top_k if filters.top_k in steps else 1,
        sampling.top_p if filters.top_p in steps else 1,
        sampling.min_p if filters.min_p in steps else 0,
        max(bounded(sampling.temperature), TINY) if filters.temperature in steps else 1,
        noise_key(span),
    )
    return token
