"""Short convolutions and the gated delta rule on a flat batch, with a state for each sequence.

They take the place of the two functions through which transformers' hybrid layers look back. The rest of such a layer
treats each token alone, so it runs on the flat batch as it is.
"""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from raysponse.backend.paged.attention import upload
from raysponse.backend.paged.fusion import Swap
from raysponse.engine.interface import Span

CONVOLUTION, DELTA_RULE = "causal_conv1d_forward", "torch_chunk_gated_delta_rule"
_NORM_EPSILON = 1e-6


class State(NamedTuple):
    """What one call keeps of one sequence."""

    function: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def recurrent_sources(model: torch.nn.Module) -> list[dict[str, Any]]:
    """The namespaces in which the model's layers look those functions up."""
    sources = (vars(sys.modules[name]) for name in {type(module).__module__ for module in model.modules()})
    return [source for source in sources if CONVOLUTION in source]


def recurrent_swaps(
    sources: list[dict[str, Any]], convolve: Callable[..., Tensor], delta_rule: Callable[..., tuple[Tensor, None]]
) -> list[Swap]:
    """`delta_rule` is first given transformers' own."""
    swaps = [Swap("convolutions", source, CONVOLUTION, convolve) for source in sources]
    for source in sources:
        if own := source.get(DELTA_RULE):
            swaps.append(Swap("delta rules", source, DELTA_RULE, partial(delta_rule, own)))
    return swaps


class _Group(NamedTuple):
    """Spans of one length, which advance together. All of a step's decodes are one."""

    rows: Tensor  # [sequence, token], in the flat batch.
    slots: Tensor  # [sequence]


class StatePool:
    """A sequence holds a slot from its first span until it is released."""

    def __init__(self, model: transformers.PreTrainedModel, states: list[State], slot_count: int) -> None:
        self._sources, self._device = recurrent_sources(model), model.device
        self._states = [torch.empty(slot_count, *each.shape, dtype=each.dtype, device=self._device) for each in states]
        self._free = list(reversed(range(slot_count)))
        self._slots: dict[int, int] = {}

    def swaps_for(self, spans: Sequence[Span]) -> list[Swap]:
        """Under these, one pass of the model advances the spans' states."""
        alike: dict[int, list[tuple[int, int]]] = defaultdict(list)
        row = 0
        for span in spans:
            if span.key not in self._slots:
                self._slots[span.key] = self._free.pop()
            alike[span.end - span.start].append((row, self._slots[span.key]))
            row += span.end - span.start
        if fresh := [self._slots[span.key] for span in spans if not span.start]:
            slots = upload(np.array(fresh), self._device)
            for state in self._states:
                state.index_fill_(0, slots, 0)
        groups = [self._group(members, length) for length, members in alike.items()]
        states = iter(self._states)  # In the order of the calls, as the survey saw them.
        return recurrent_swaps(self._sources, partial(_convolve, groups, states), partial(_delta_rule, groups, states))

    def release(self, key: int) -> None:
        if key in self._slots:
            self._free.append(self._slots.pop(key))

    def _group(self, members: list[tuple[int, int]], length: int) -> _Group:
        first_rows, slots = np.array(members).T.copy()
        return _Group(upload(first_rows[:, None] + np.arange(length), self._device), upload(slots, self._device))


def _convolve(
    groups: list[_Group],
    states: Iterator[Tensor],
    convolution: torch.nn.Conv1d,
    inputs: Tensor,
    cache: None,
    layer_index: int,
    activation: str | None = None,
    **surveyed: object,
) -> Tensor:
    """`inputs` and the result are [1, channel, token]. A state is the last few inputs."""
    state, tokens = next(states), inputs[0].T
    taps = convolution.weight[:, 0].T.float().contiguous()
    output = tokens.new_empty(tokens.shape)
    for rows, slots in groups:
        length = rows.shape[1]
        seen = torch.cat([state[slots], tokens[rows]], 1)
        state[slots] = seen[:, length:]
        total = seen[:, :length] * taps[0]
        for offset in range(1, len(taps)):
            total.addcmul_(seen[:, offset : offset + length], taps[offset])
        output[rows] = (total if convolution.bias is None else total + convolution.bias).to(output.dtype)
    return (transformers.activations.ACT2FN[activation](output) if activation else output).T[None]


def _delta_rule(
    groups: list[_Group],
    states: Iterator[Tensor],
    own: Callable[..., tuple[Tensor, Tensor]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    **surveyed: object,
) -> tuple[Tensor, None]:
    """The tensors are [1, token, head, ...]. A state is a matrix for each head."""
    state, output = next(states), value.new_empty(value.shape)
    for rows, slots in groups:
        inputs, held = [each[0, rows] for each in (query, key, value, g, beta)], state.index_select(0, slots)
        if rows.shape[1] == 1:
            mixed = _advance(held, *(each[:, 0].float() for each in inputs))[:, None]
        else:
            mixed, held = own(*inputs, initial_state=held, output_final_state=True, use_qk_l2norm_in_kernel=True)
        output[0, rows] = mixed.to(output.dtype)
        state.index_copy_(0, slots, held)
    return output, None


def _advance(state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor) -> Tensor:
    """One token for each sequence. States are large, so they are read once for key and query, and changed in place."""
    pair = torch.stack([key, query], 2).repeat_interleave(value.shape[1] // key.shape[1], 1)
    pair *= (pair.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()
    key, query = pair.unbind(2)
    recalled, answer = (pair @ state.mul_(log_decay.exp()[..., None, None])).unbind(2)
    correction = (value - recalled) * rate[..., None]
    state.addcmul_(key[..., None], correction[:, :, None])
    return (answer + (query * key).sum(-1, keepdim=True) * correction) / math.sqrt(key.shape[-1])
