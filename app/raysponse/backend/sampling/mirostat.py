"""Mirostat (Basu et al., 2021) steers the surprise of each token, in bits, to a target. Its state is `mu`."""

import math
from collections.abc import Sequence

import torch

from raysponse.backend.sampling.candidates import Candidates, Filter, bounded
from raysponse.engine.interface import Span

_FITTED = 100  # How many of the best tokens give the estimate of Zipf's exponent.
_NATS_A_BIT = math.log(2)


def _top_k_by_zipf(candidates: Candidates, spans: Sequence[Span]) -> Candidates:
    logits = candidates.logits
    width = logits.shape[1]
    exponent = _zipf_exponent(logits.topk(min(_FITTED, width)).values.double())
    excess = exponent - 1
    scale = (excess / -torch.expm1(-excess * math.log(width))).where(excess != 0, 1 / math.log(width))
    mus = candidates.per_row([_mu(span) for span in spans])
    k = ((scale.log() + mus * _NATS_A_BIT) / exponent).exp().nan_to_num(width).clamp(1, width).long()
    best = logits.topk(int(k.max()) if logits.is_cpu else width).values  # Reading k would wait for a GPU.
    return candidates.without(logits < best.gather(1, k - 1))


def _zipf_exponent(best: torch.Tensor) -> torch.Tensor:
    """Least squares, of the drops between neighbouring logits on those between the logarithms of their ranks."""
    drops = -best.diff()
    ranks = torch.arange(1, best.shape[1] + 1, dtype=best.dtype, device=best.device)
    steps = ranks.log().diff() * drops.isfinite()
    return (steps * drops.nan_to_num(0, 0)).sum(1, keepdim=True) / steps.square().sum(1, keepdim=True)


def _no_more_surprising_than_mu(candidates: Candidates, spans: Sequence[Span]) -> Candidates:
    logprobs = candidates.logits.log_softmax(1)
    floors = candidates.per_row([-_mu(span) * _NATS_A_BIT for span in spans])
    return candidates.without(logprobs < floors.minimum(logprobs.amax(1, keepdim=True)))


MODES: dict[int, Filter] = {1: _top_k_by_zipf, 2: _no_more_surprising_than_mu}


def surprise(candidates: Candidates, drawn: torch.Tensor) -> torch.Tensor:
    """Each drawn token's surprise among those that Mirostat left. It drops no column, so a token is its own."""
    return candidates.logits.log_softmax(1).gather(1, drawn[:, None])[:, 0] / -_NATS_A_BIT


def next_mu(span: Span, bits: float) -> float:
    sampling = span.job.sampling
    error = bits - bounded(sampling.mirostat_entropy)
    return bounded(_mu(span) - bounded(sampling.mirostat_learning_rate) * error)


def _mu(span: Span) -> float:
    return bounded(2 * span.job.sampling.mirostat_entropy) if span.mu is None else span.mu
