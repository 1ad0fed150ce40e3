"""The samplers that narrow or reshape a distribution. Each takes candidates in any order, so they chain freely."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from raysponse.backend.sampling.candidates import TINY, Candidates
from raysponse.engine.interface import Span

_GROUP = 32  # Tokens that share a maximum in top_k's first pass.
_LEAST = np.finfo(np.float32).min
_FEW = 256  # So many candidates cost less to sort than to thin out first.


def greedy(candidates: Candidates, spans: Sequence[Span]) -> Candidates:
    if candidates.logits.is_cpu:  # NumPy's argmax uses vector instructions, and torch's doesn't.
        return candidates.select(torch.from_numpy(candidates.logits.numpy().argmax(1, keepdims=True)))
    return candidates.select(candidates.logits.argmax(1, keepdim=True))


def top_k(candidates: Candidates, spans: Sequence[Span]) -> Candidates:
    """Keeps the k best. All rows have one k: cutting a larger selection could break ties unlike another batch."""
    k = spans[0].job.sampling.top_k
    width = candidates.logits.shape[1]
    if k >= width:
        return candidates
    if candidates.logits.is_cpu and 2 * k * _GROUP <= width:
        columns = np.array([_best(row, k) for row in candidates.logits.numpy()])
        return candidates.select(torch.from_numpy(columns))
    return candidates.select(candidates.logits.topk(k).indices)


def _best(logits: NDArray[np.float32], k: int) -> NDArray[np.intp]:
    """The columns of the k best.

    The k-th best of the groups' maxima is a floor that few tokens pass. Maxima cost far less than a selection.
    """
    maxima = logits[: len(logits) // _GROUP * _GROUP].reshape(_GROUP, -1).max(0)
    maxima.partition(-k)
    columns = (logits >= max(maxima[-k], _LEAST)).nonzero()[0]
    if len(columns) < k:  # A mask left fewer.
        columns = np.concatenate([columns, (logits < _LEAST).nonzero()[0][:k]])
    return columns[(-logits[columns]).argsort(kind="stable")[:k]]


def top_p(candidates: Candidates, spans: Sequence[Span]) -> Candidates:
    mass = candidates.per_row([span.job.sampling.top_p for span in spans])
    shares = candidates.logits.softmax(1)
    if shares.is_cpu and shares.shape[1] > _FEW:
        # Sorting a vocabulary is slow here. Tokens under this share can't add up to 1 - p, so they are outside anyway.
        is_possible = shares >= (1 - mass) / (2 * shares.shape[1])
        columns = is_possible.any(0).nonzero().T.expand(len(spans), -1)
        candidates = candidates.select(columns)
        shares = shares.gather(1, columns)
    shares, order = shares.sort(descending=True, stable=True)
    is_outside = shares.cumsum(1) - shares >= mass
    is_outside[:, 0] = False
    return candidates.select(order).without(is_outside)


def min_p(candidates: Candidates, spans: Sequence[Span]) -> Candidates:
    ratios = candidates.per_row([span.job.sampling.min_p for span in spans])
    return candidates.without(candidates.logits < candidates.logits.amax(1, keepdim=True) + ratios.log())


def top_n_sigma(candidates: Candidates, spans: Sequence[Span]) -> Candidates:
    sigmas = candidates.per_row([span.job.sampling.top_nsigma for span in spans])
    logits = candidates.logits.double()  # The square of a heavy penalty overflows float32.
    gaps = logits.amax(1, keepdim=True) - logits
    count = candidates.is_live.sum(1, keepdim=True)
    live_gaps = gaps.nan_to_num(posinf=0)
    variance = live_gaps.square().sum(1, keepdim=True) / count - (live_gaps.sum(1, keepdim=True) / count).square()
    return candidates.without(gaps > sigmas * variance.sqrt())


def typical_p(candidates: Candidates, spans: Sequence[Span]) -> Candidates:
    mass = candidates.per_row([span.job.sampling.typical_p for span in spans])
    surprises = -candidates.logits.log_softmax(1)
    shares = candidates.logits.softmax(1)
    order = (surprises - _entropy(shares)).abs().argsort(stable=True)
    shares = shares.gather(1, order)
    return candidates.select(order).without(shares.cumsum(1) - shares > mass)


def xtc(candidates: Candidates, spans: Sequence[Span]) -> Candidates:
    """Of the tokens that reach the threshold, only the least likely stays. `chain` has tossed the coin."""
    thresholds = candidates.per_row([span.job.sampling.xtc_threshold for span in spans])
    is_top = (candidates.logits.softmax(1) >= thresholds) & candidates.is_live
    least = candidates.logits.where(is_top, torch.inf).argmin(1, keepdim=True)
    return candidates.without(is_top.scatter_(1, least, False))


def temperature(candidates: Candidates, spans: Sequence[Span]) -> Candidates:
    return _divided(candidates, candidates.per_row([span.job.sampling.temperature for span in spans]))


def dynamic_temperature(candidates: Candidates, spans: Sequence[Span]) -> Candidates:
    """A temperature that is higher where the model is less sure."""
    settings = [span.job.sampling for span in spans]
    low = candidates.per_row([max(0, each.temperature - each.dynatemp_range) for each in settings])
    high = candidates.per_row([each.temperature + each.dynatemp_range for each in settings])
    exponents = candidates.per_row([each.dynatemp_exponent for each in settings])
    most_entropy = candidates.is_live.sum(1, keepdim=True).clamp(min=2).log()
    doubt = (_entropy(candidates.logits.softmax(1)) / most_entropy).clamp(0, 1)
    return _divided(candidates, low + (high - low) * doubt**exponents)


def _divided(candidates: Candidates, divisors: torch.Tensor) -> Candidates:
    # The floor and the shift keep the best logit finite at a tiny temperature.
    shifted = candidates.logits - candidates.logits.amax(1, keepdim=True)
    return candidates._replace(logits=shifted.div_(divisors.clamp(min=TINY)))


def _entropy(shares: torch.Tensor) -> torch.Tensor:
    return -shares.xlogy(shares).sum(1, keepdim=True)
