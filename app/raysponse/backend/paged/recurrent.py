"""Short convolutions, the gated delta rule and Mamba-2's scan on a flat batch, with a state for each sequence.

They take the place of the functions through which transformers' hybrid layers look back. The rest of such a layer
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
from torch.nn import functional
from transformers.activations import ACT2FN

from raysponse.backend.paged.attention import upload
from raysponse.backend.paged.overrides import called_function, override_functions
from raysponse.backend.paged.step import Recur, StateGroup, Step
from raysponse.engine.interface import Span

CONVOLUTION = "causal_conv1d_forward"
DELTA_RULE = "torch_chunk_gated_delta_rule"
SCAN = "mamba2_scan_forward"
NORM_EPSILON = 1e-6
_SCAN_TOKENS = 64  # Scanned at a time. The work within them grows with the square of their number.


class StateSpec(NamedTuple):
    """What one function of one layer keeps of one sequence."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


StateSpecs = dict[str, dict[str, StateSpec]]  # By the layer's module name, and then by function.


class StatePool:
    """The recurrent states of all layers. The scheduler says which slot is a sequence's."""

    def __init__(self, specs: StateSpecs, slot_count: int, device: torch.device) -> None:
        self._device = device
        self._states = {
            layer: {
                function: torch.empty(slot_count, *spec.shape, dtype=spec.dtype, device=device)
                for function, spec in by_function.items()
            }
            for layer, by_function in specs.items()
        }

    @property
    def tensors(self) -> list[Tensor]:
        return [state for states in self._states.values() for state in states.values()]

    def install(self, model: torch.nn.Module, kernel: Recur | None) -> None:
        """Changes a model in place, so that each recurrent layer reads and writes its own states here."""
        for layer, states in self._states.items():
            module = model.get_submodule(layer)
            functions: dict[str, Callable[..., Any]] = {}
            if CONVOLUTION in states:
                functions[CONVOLUTION] = partial(_convolve, states[CONVOLUTION])
            if DELTA_RULE in states:
                own = called_function(module, DELTA_RULE)
                functions[DELTA_RULE] = partial(_delta_rule, states[DELTA_RULE], kernel, own)
            if SCAN in states:
                functions[SCAN] = partial(_scan, states[SCAN], kernel)
            override_functions(module, functions)

    def begin_step(self, spans: Sequence[Span]) -> list[StateGroup]:
        """Clears the slots of new sequences, and groups the spans by length. With no recurrent layer, it is idle."""
        if not self._states:
            return []
        by_length: dict[int, list[tuple[int, int]]] = defaultdict(list)
        row = 0
        for span in spans:
            length = span.end - span.start
            by_length[length].append((row, span.state))
            row += length
        fresh = [span.state for span in spans if span.start == 0]
        if fresh:
            self._clear(upload(np.array(fresh), self._device))
        return [self._group(members, length) for length, members in by_length.items()]

    def _clear(self, slots: Tensor) -> None:
        for state in self.tensors:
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
    kernel: Recur | None,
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

    Without a kernel, prompts go through `own`, which is transformers' function.
    """
    if kernel:
        return kernel(state, paged_step.state_groups, query[0], key[0], value[0], g[0], beta[0])[None], None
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
    pair *= (pair.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()
    key, query = pair.unbind(2)
    state.mul_(log_decay.exp()[..., None, None])
    recalled, answer = (pair @ state).unbind(2)
    correction = (value - recalled) * rate[..., None]
    state.addcmul_(key[..., None], correction[:, :, None])
    overlap = (query * key).sum(-1, keepdim=True)
    return (answer + overlap * correction) / math.sqrt(key.shape[-1])


def _scan(
    state: Tensor,
    kernel: Recur | None,
    mixer: Any,
    inputs: Tensor,
    keys: Tensor,
    queries: Tensor,
    time_steps: Tensor,
    cache: None,
    *,
    paged_step: Step,
    **probed: object,
) -> Tensor:
    """Mamba-2's scan, whose state is [sequence, group, head, value, key]. The other tensors are [1, token, ...].

    `keys` and `queries` are the paper's B and C, which the heads of a group share.
    """
    _, groups, heads, _, _ = state.shape
    time_steps = functional.softplus(time_steps[0].float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
    log_decay = (time_steps * -mixer.A_log.float().exp()).unflatten(1, (groups, heads))
    inputs = inputs[0].float().unflatten(1, (groups, heads, -1))
    values = inputs * time_steps.view(-1, groups, heads, 1)
    keys = keys[0].float().unflatten(1, (groups, -1))
    queries = queries[0].float().unflatten(1, (groups, -1))
    output: Tensor = inputs * mixer.D.view(groups, heads, 1)
    if kernel:
        by_head = (queries, keys, values.flatten(1, 2), log_decay.flatten(1))
        mixed = kernel(state.flatten(1, 2).mT, paged_step.state_groups, *by_head, None)
        return (output.flatten(1) + mixed.flatten(1))[None]
    for rows, slots in paged_step.state_groups:
        held = state.index_select(0, slots)
        for chunk in rows.split(_SCAN_TOKENS, 1):
            advance = _decode_scan if chunk.shape[1] == 1 else _scan_chunk
            output[chunk] += advance(held, queries[chunk], keys[chunk], values[chunk], log_decay[chunk])
        state.index_copy_(0, slots, held)
    return output.flatten(1)[None]


def _decode_scan(state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor) -> Tensor:
    """`_scan_chunk` for one token of each sequence, in fewer operations."""
    state.mul_(log_decay[:, 0, :, :, None, None].exp())
    state.addcmul_(values[:, 0, ..., None], keys[:, 0, :, None, None])
    return (state.flatten(2, 3) @ queries[:, 0, ..., None]).view(values.shape)


def _scan_chunk(state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor) -> Tensor:
    """Several tokens, as attention among themselves and to the state, which is then changed in place.

    The letters are sequence, group, head, value and key, with t for the token that reads and u for the one it reads.
    """
    decayed = log_decay.cumsum(1).permute(0, 2, 3, 1)  # [s, g, h, t], since the chunk began.
    between = (decayed[..., :, None] - decayed[..., None, :]).clamp(max=0).exp().tril()
    scores = torch.einsum("stgk,sugk->sgtu", queries, keys)[:, :, None] * between
    output = torch.einsum("sghtu,sughv->stghv", scores, values)
    remaining = decayed.exp()
    output += torch.einsum("stgk,sghvk->stghv", queries, state) * remaining.permute(0, 3, 1, 2)[..., None]
    lasting_values = values * between[..., -1, :].permute(0, 3, 1, 2)[..., None]
    state.mul_(remaining[..., -1, None, None])
    state += torch.einsum("sughv,sugk->sghvk", lasting_values, keys)
    return output
