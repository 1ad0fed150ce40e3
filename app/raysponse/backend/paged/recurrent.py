"""Short convolutions and the gated delta rule on a flat batch, with a state for each sequence.

They take the place of the two functions through which transformers' hybrid layers look back. The rest of such a layer
treats each token alone, so it runs on the flat batch as it is.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.activations import ACT2FN

from raysponse.backend.paged.attention import upload
from raysponse.backend.paged.overrides import called_function, override_functions
from raysponse.backend.paged.step import StateGroup, Step
from raysponse.engine.interface import Span

CONVOLUTION = "causal_conv1d_forward"
DELTA_RULE = "torch_chunk_gated_delta_rule"
_NORM_EPSILON = 1e-6


class StateSpec(NamedTuple):
    """What one function of one layer keeps of one sequence."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


StateSpecs = dict[str, dict[str, StateSpec]]  # By the layer's module name, and then by function.


class StatePool:
    """The recurrent states of all layers. A sequence holds a slot in each from its first span until it is released."""

    def __init__(self, specs: StateSpecs, slot_count: int, device: torch.device) -> None:
        self._device = device
        self._states = {
            layer: {
                function: torch.empty(slot_count, *spec.shape, dtype=spec.dtype, device=device)
                for function, spec in by_function.items()
            }
            for layer, by_function in specs.items()
        }
        self._free_slots = list(reversed(range(slot_count)))
        self._slots: dict[int, int] = {}

    def install(self, model: torch.nn.Module) -> None:
        """Changes a model in place, so that each recurrent layer reads and writes its own states here."""
        for layer, states in self._states.items():
            module = model.get_submodule(layer)
            functions: dict[str, Callable[..., Any]] = {}
            if CONVOLUTION in states:
                functions[CONVOLUTION] = partial(_convolve, states[CONVOLUTION])
            if DELTA_RULE in states:
                functions[DELTA_RULE] = partial(_delta_rule, states[DELTA_RULE], called_function(module, DELTA_RULE))
            override_functions(module, functions)

    def begin_step(self, spans: Sequence[Span]) -> list[StateGroup]:
        """Gives new sequences a cleared slot, and groups the spans by length. With no recurrent layer, it is idle."""
        if not self._states:
            return []
        by_length: dict[int, list[tuple[int, int]]] = defaultdict(list)
        row = 0
        for span in spans:
            if span.key not in self._slots:
                self._slots[span.key] = self._free_slots.pop()
            length = span.end - span.start
            by_length[length].append((row, self._slots[span.key]))
            row += length
        fresh = [self._slots[span.key] for span in spans if span.start == 0]
        if fresh:
            self._clear(upload(np.array(fresh), self._device))
        return [self._group(members, length) for length, members in by_length.items()]

    def release(self, key: int) -> None:
        if key in self._slots:
            self._free_slots.append(self._slots.pop(key))

    def _clear(self, slots: Tensor) -> None:
        for states in self._states.values():
            for state in states.values():
                state.index_fill_(0, slots, 0)

    def _group(self, members: list[tuple[int, int]], length: int) -> StateGroup:
        first_rows, slots = np.array(members).T.copy()
        rows = first_rows[:, None] + np.arange(length)
        return StateGroup(upload(rows, self._device), upload(slots, self._device))


def _convolve(
    state: Tensor,
    convolution: torch.nn.Conv1d,
    inputs: Tensor,
    cache: None,
    layer_index: int,
    activation: str | None = None,
    *,
    paged_step: Step,
    **probed: object,
) -> Tensor:
    """A causal convolution, whose state is the last few inputs. `inputs` and the result are [1, channel, token]."""
    tokens = inputs[0].T
    taps = convolution.weight[:, 0].T.float().contiguous()
    output = tokens.new_empty(tokens.shape)
    for rows, slots in paged_step.state_groups:
        length = rows.shape[1]
        seen = torch.cat([state[slots], tokens[rows]], 1)
        state[slots] = seen[:, length:]
        total = seen[:, :length] * taps[0]
        for offset in range(1, len(taps)):
            total.addcmul_(seen[:, offset : offset + length], taps[offset])
        if convolution.bias is not None:
            total += convolution.bias
        output[rows] = total.to(output.dtype)
    if activation:
        output = ACT2FN[activation](output)
    return output.T[None]


def _delta_rule(
    state: Tensor,
    own: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    paged_step: Step,
    **probed: object,
) -> tuple[Tensor, None]:
    """The gated delta rule, whose state is a matrix for each head. The other tensors are [1, token, head, ...].

    Prompts go through `own`, which is transformers' function.
    """
    output = value.new_empty(value.shape)
    for rows, slots in paged_step.state_groups:
        inputs = [tensor[0, rows] for tensor in (query, key, value, g, beta)]
        held = state.index_select(0, slots)
        if rows.shape[1] == 1:
            one_token = [tensor[:, 0].float() for tensor in inputs]
            mixed = _decode_delta_rule(held, *one_token)[:, None]
        else:
            mixed, held = own(*inputs, initial_state=held, output_final_state=True, use_qk_l2norm_in_kernel=True)
        output[0, rows] = mixed.to(output.dtype)
        state.index_copy_(0, slots, held)
    return output, None


def _decode_delta_rule(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor
) -> Tensor:
    """One token for each sequence. States are large, so they are read once for key and query, and changed in place."""
    pair = torch.stack([key, query], 2).repeat_interleave(value.shape[1] // key.shape[1], 1)
    pair *= (pair.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()
    key, query = pair.unbind(2)
    state.mul_(log_decay.exp()[..., None, None])
    recalled, answer = (pair @ state).unbind(2)
    correction = (value - recalled) * rate[..., None]
    state.addcmul_(key[..., None], correction[:, :, None])
    overlap = (query * key).sum(-1, keepdim=True)
    return (answer + overlap * correction) / math.sqrt(key.shape[-1])
