"""The samplers that look back at the prompt and the output. Only the tokens that they find are touched."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

import torch

from raysponse.backend.sampling.candidates import HUGE, TINY, Candidates, beside, bounded
from raysponse.engine.interface import Span

Breakers = tuple[tuple[int, ...], ...]  # Laid out as `Sampling.dry_breakers`.


def continuations(tokens: Sequence[int], allowed_length: int, breakers: Breakers) -> dict[int, int]:
    """For each token that once followed the text's ending, the longest such ending, if it reaches `allowed_length`."""
    if len(tokens) <= allowed_length:
        return {}
    backwards = tokens[::-1]
    matches = _matches(backwards)
    limit = _since_breaker(tokens, breakers, max([allowed_length, *matches.values()]))
    if limit < allowed_length:
        return {}
    longest = dict.fromkeys(tokens[1:], 0) if allowed_length == 0 else {}
    for shift, length in matches.items():
        if length >= allowed_length and length > longest.get(backwards[shift - 1], 0):
            longest[backwards[shift - 1]] = length
    alone = [entry for entry in breakers if entry[0] == 0]
    return {
        token: min(length, limit)
        for token, length in longest.items()
        if not any(_has_head(entry, token) for entry in alone)
    }


def _matches(tokens: Sequence[int]) -> dict[int, int]:
    """The Z algorithm: for each shift, how far the shifted tokens agree with the unshifted ones, if at all."""
    lengths: dict[int, int] = {}
    first = tokens[0]
    count = len(tokens)
    # The match that reaches furthest so far.
    left = 0
    right = 0
    for shift in [shift for shift, token in enumerate(tokens) if token == first][1:]:
        length = min(lengths[shift - left], right - shift) if shift < right else 0
        while shift + length < count and tokens[length] == tokens[shift + length]:
            length += 1
        lengths[shift] = length
        if shift + length > right:
            left = shift
            right = shift + length
    return lengths


def _since_breaker(tokens: Sequence[int], breakers: Breakers, most: int) -> int:
    """How many tokens follow the last breaker, up to `most`."""
    by_tail = {entry[1 : 1 + entry[0]]: entry for entry in breakers}
    sizes = sorted({len(tail) for tail in by_tail})
    for since in range(most if breakers else 0):
        end = len(tokens) - since
        for size in sizes:
            entry = by_tail.get(tuple(tokens[end - size : end])) if size < end else None
            if entry and _has_head(entry, tokens[end - size - 1]):
                return since
    return most


def _has_head(entry: tuple[int, ...], token: int) -> bool:
    place = bisect_left(entry, token, 1 + entry[0])
    return place < len(entry) and entry[place] == token


def penalties(candidates: Candidates, spans: Sequence[Span]) -> Candidates:
    ratios = [max(span.job.sampling.repeat_penalty, TINY) for span in spans]
    return _penalized(candidates, [_count_costs(span) for span in spans], ratios)


def dry(candidates: Candidates, spans: Sequence[Span]) -> Candidates:
    return _penalized(candidates, [_repeat_costs(span) for span in spans], [1.0] * len(spans))


def _count_costs(span: Span) -> dict[int, float]:
    sampling = span.job.sampling
    counts = Counter(_window(span, sampling.repeat_last_n))
    return {token: count * sampling.frequency_penalty + sampling.presence_penalty for token, count in counts.items()}


def _repeat_costs(span: Span) -> dict[int, float]:
    sampling = span.job.sampling
    allowed = max(sampling.dry_allowed_length, 0)
    lengths = continuations(_window(span, sampling.dry_penalty_last_n), allowed, sampling.dry_breakers)
    growth = math.log(bounded(sampling.dry_base))
    most = math.log(HUGE)
    return {
        token: bounded(bounded(sampling.dry_multiplier) * math.exp(min(growth * (length - allowed), most)))
        for token, length in lengths.items()
    }


def _window(span: Span, last_n: int) -> Sequence[int]:
    return span.tokens[0 if last_n < 0 else max(0, span.end - last_n) : span.end]


def _penalized(candidates: Candidates, costs: list[dict[int, float]], ratios: list[float]) -> Candidates:
    """Each token in a row's `costs` is made less likely by the row's ratio, and then loses its cost."""
    logits = candidates.logits
    if candidates.is_whole:  # A prompt can hold ids that the model reads but never writes, as an image's.
        width = logits.shape[1]
        costs = [{token: cost for token, cost in own.items() if token < width} for own in costs]
    if not any(costs):
        return candidates
    rows = beside(logits, [row for row, own in enumerate(costs) for _ in own])
    tokens = beside(logits, [token for own in costs for token in own])
    amounts = beside(logits, [amount for own in costs for amount in own.values()], logits.dtype)
    row_ratios = candidates.per_row(ratios)
    if candidates.is_whole:
        logits[rows, tokens] = _lowered(logits[rows, tokens], row_ratios[rows, 0], amounts)
        return candidates
    keys, order = (rows << 32 | tokens).sort()
    wanted = torch.arange(len(costs), device=logits.device)[:, None] << 32 | candidates.tokens
    places = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
    lowered = _lowered(logits, row_ratios, amounts[order[places]])
    return candidates._replace(logits=lowered.where(keys[places] == wanted, logits))


def _lowered(logits: torch.Tensor, ratios: torch.Tensor, amounts: torch.Tensor) -> torch.Tensor:
    lowered = torch.where(logits > 0, logits / ratios, logits * ratios) - amounts
    return lowered.clamp_(-HUGE, HUGE).where(logits > -torch.inf, logits)
