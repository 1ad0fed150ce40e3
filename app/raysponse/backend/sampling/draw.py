"""All of sampling's randomness, keyed on the seed and the position in the output."""

from collections.abc import Sequence
from hashlib import blake2b

import torch

from raysponse.backend.sampling.candidates import Candidates, beside
from raysponse.backend.sampling.filters import greedy
from raysponse.engine.interface import Span

_MIXING_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))  # As signed integers.


def draw(candidates: Candidates, spans: Sequence[Span]) -> torch.Tensor:
    """The Gumbel-max trick, with noise that belongs to the token and not to its rank.

    Batching changes the last bits of logits, and so the order of near ties. A draw along the cumulative sum would
    follow that order; this one changes only when the winner itself was nearly tied.
    """
    if candidates.tokens.shape[1] == 1:
        return candidates.tokens[:, 0]
    keys = beside(candidates.tokens, [noise_key(span) for span in spans])[:, None]
    waits = _uniform(keys, candidates.tokens).neg_().log1p_().neg_()
    return greedy(Candidates(candidates.logits - waits.log_(), candidates.tokens), spans).tokens[:, 0]


def chance(span: Span) -> float:
    """A random number from 0 up to 1, independent of the draw."""
    return noise_key(span, b"chance") % 2**53 / 2**53


def noise_key(span: Span, purpose: bytes = b"") -> int:
    position = span.end - len(span.job.prompt)
    digest = blake2b(b"%x %x" % (span.job.seed, position), digest_size=8, person=purpose).digest()
    return int.from_bytes(digest, signed=True)


def _uniform(keys: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Noise strictly between 0 and 1, from SplitMix64's integer arithmetic, which every device does alike."""
    bits = (tokens * (0x9E3779B97F4A7C15 - 2**64)).add_(keys)
    for shift, factor in _MIXING_ROUNDS:
        bits.bitwise_xor_(bits >> shift).mul_(factor)
    return bits.float().abs_().mul_(2.0**-63).clamp_(2.0**-63, 1 - 2.0**-24)
