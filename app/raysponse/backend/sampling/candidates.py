"""What every sampler takes and gives. Each row keeps at least one finite logit, and none is NaN or +inf."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from raysponse.backend.model.staging import to_device
from raysponse.engine.interface import Span

HUGE = 1e30  # Outweighs any logit, and leaves float32 room for sums.
TINY = 1e-20  # The least divisor.


class Candidates(NamedTuple):
    """The tokens that each row may still draw. One that is ruled out but still listed has a logit of -inf."""

    logits: torch.Tensor
    tokens: torch.Tensor
    is_whole: bool = False  # Column t holds token t.

    @property
    def is_live(self) -> torch.Tensor:
        return self.logits > -torch.inf

    def select(self, columns: torch.Tensor) -> "Candidates":
        return Candidates(self.logits.gather(1, columns), self.tokens.gather(1, columns))

    def without(self, mask: torch.Tensor) -> "Candidates":
        return self._replace(logits=self.logits.masked_fill(mask, -torch.inf))

    def per_row(self, values: list[float]) -> torch.Tensor:
        return beside(self.logits, [bounded(value) for value in values], torch.float32)[:, None]


Filter = Callable[[Candidates, Sequence[Span]], Candidates]


def bounded(value: float) -> float:
    return max(-HUGE, min(value, HUGE))


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the host that is not waited for. From a GPU it is valid only once the work so far is done."""
    return tensor.to("cpu", non_blocking=True)


def beside(other: torch.Tensor, values: Sequence[float], dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """A tensor on the other's device, without waiting for it."""
    return to_device(torch.tensor(values, dtype=dtype), other.device)
