"""What applies to the whole vocabulary before any filter: bias, the ban on end tokens, and grammar masks. In place."""

from collections.abc import Sequence
from functools import cache

import torch

from raysponse.backend.model.staging import to_device
from raysponse.backend.sampling.candidates import beside, bounded
from raysponse.engine.interface import Span


def add_bias(logits: torch.Tensor, spans: Sequence[Span]) -> None:
    entries = [(row, token, bias) for row, span in enumerate(spans) for token, bias in _finite_bias(span)]
    _add(logits, entries)


def ban_end_tokens(logits: torch.Tensor, spans: Sequence[Span]) -> None:
    """Applies `ignore_eos` to the rows without a mask. In the others the ban is part of the mask."""
    rows = [row for row, span in enumerate(spans) if span.job.ignore_eos and span.mask is None]
    _add(logits, [(row, token, -torch.inf) for row in rows for token in _banned(spans[row])])


def apply_masks(logits: torch.Tensor, spans: Sequence[Span]) -> None:
    width = logits.shape[1]
    masks = {row: _allowed(span, span.mask, width) for row, span in enumerate(spans) if span.mask is not None}
    if masks:
        packed = torch.frombuffer(bytearray().join(masks.values()), dtype=torch.uint8)
        addends = _addends(logits.device).index_select(0, to_device(packed, logits.device).int())
        logits.index_add_(0, beside(logits, list(masks)), addends.view(len(masks), -1)[:, :width])


def _finite_bias(span: Span) -> list[tuple[int, float]]:
    """Its bias, kept finite so that a biased token can still be drawn where a mask allows no other."""
    return [(token, bounded(bias)) for token, bias in span.job.sampling.logit_bias]


def _banned(span: Span) -> frozenset[int]:
    """The tokens that `ignore_eos` rules out. One that the client asked to stop at stays possible."""
    return span.job.end_tokens - span.job.stop_tokens


def _add(logits: torch.Tensor, entries: list[tuple[int, int, float]]) -> None:
    width = logits.shape[1]
    known = [(row * width + token, amount) for row, token, amount in entries if 0 <= token < width]
    if known:
        places, amounts = zip(*known, strict=True)
        logits.put_(beside(logits, places), beside(logits, amounts, logits.dtype), accumulate=True)


def _allowed(span: Span, mask: bytes, width: int) -> bytes:
    """A row's mask at the logits' width.

    It is never empty: the mask overrules `ignore_eos`, and one that allows no token ends the output.
    """
    everything = (1 << width) - 1
    allowed = int.from_bytes(mask, "little") & everything
    if span.job.ignore_eos:
        allowed = allowed & ~_bits(_banned(span), width) or allowed
    allowed = allowed or _bits(span.job.end_tokens, width) or everything
    return allowed.to_bytes((width + 7) // 8, "little")


def _bits(tokens: frozenset[int], width: int) -> int:
    return sum(1 << token for token in tokens if 0 <= token < width)


@cache
def _addends(device: torch.device) -> torch.Tensor:
    """What each byte of a mask adds to its eight logits. A look-up and a sum cost less than unpacking and filling."""
    addends = [[0 if byte >> bit & 1 else -torch.inf for bit in range(8)] for byte in range(256)]
    return to_device(torch.tensor(addends), device)
