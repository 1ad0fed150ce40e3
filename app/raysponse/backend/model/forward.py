"""The forward pass that every path implements, and the sizing of its cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch

from raysponse.backend.model.pages import Storage
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import StartupError
from raysponse.engine.interface import Capacity, MediaStep, Span

GIB = 1 << 30
CPU_FREE_ROWS = 6  # Measured with AVX2.
CUDA_FREE_ROWS = 64  # A cautious estimate.
STATES_PER_SEQUENCE = 4  # Its own, and snapshots of prefixes.


Carried = tuple[list[int], torch.Tensor]
"""One-token spans by index, and the tokens that replace theirs: an earlier step's draws, still on the device."""


class Unsupported(Exception):
    """A model can't take a forward path. The message completes "not on the ... path: "."""


class Window(NamedTuple):
    """The layers of a model that could cache only their last positions."""

    tokens: int
    token_bytes: int  # Their part of what a token takes.


class Forward(Protocol):
    """A model's forward pass over a batch of spans, with the cache that it keeps between steps."""

    @property
    def capacity(self) -> Capacity: ...

    @property
    def media(self) -> MediaStep | None:
        """What encodes images, audio and video, for a model that takes them."""

    def logits(self, spans: Sequence[Span], carried: Carried | None = None) -> torch.Tensor:
        """Float32 logits for the last `logit_count` positions of each span. The caller may overwrite them.

        `carried` is given only if the capacity has `overlaps_steps`.
        """

    def storage(self) -> Storage:
        """The cache's tensors. It is empty if the cache is not made of pages."""

    def release(self, key: int) -> None:
        """Forgets whatever is kept for a sequence outside its blocks."""


def free_memory(device: torch.device) -> int:
    """The bytes that a device has free."""
    if device.type == "cuda":
        torch.cuda.empty_cache()  # Or what torch holds for reuse would count as taken.
        return torch.cuda.mem_get_info(device)[0]
    from raysponse.core.free_memory import free_host_memory  # Here, since the CUDA path does without psutil.

    return free_host_memory()


def gpu_margin(share_bytes: int) -> int:
    """What activations and CUDA itself need of a replica's share of a GPU."""
    return max(share_bytes // 10, GIB)


def plan_capacity(
    device: torch.device,
    token_bytes: int,
    block_size: int,
    context_tokens: int,
    options: EngineOptions,
    state_bytes: int = 0,
    free_bytes: int | None = None,
    window: Window | None = None,
) -> Capacity:
    """Sizes the cache. Call it once the weights are loaded, since it looks at what memory is left.

    `state_bytes` is what each sequence keeps outside the blocks. Those states get up to half of the cache.
    `free_bytes` is for a forecast, which has loaded nothing.
    """
    is_cuda = device.type == "cuda"
    context_tokens = min(context_tokens, options.context_tokens or context_tokens)
    if free_bytes is None:
        free_bytes = free_memory(device)
    max_states = STATES_PER_SEQUENCE * options.max_sequences
    if options.cache_gib:
        cache_bytes = int(options.cache_gib * GIB)
    elif is_cuda:
        share_bytes = int(torch.cuda.mem_get_info(device)[1] * options.gpu_share)
        left_bytes = min(free_bytes, share_bytes - torch.cuda.memory_reserved(device))
        cache_bytes = left_bytes - gpu_margin(share_bytes)
    else:
        context_bytes = (context_tokens + block_size) * token_bytes
        all_states_bytes = min(max_states * state_bytes, max(context_bytes, 2 * state_bytes))
        cache_bytes = min(max(2 * GIB, context_bytes + all_states_bytes), free_bytes // 2)

    state_count = min(max_states, max(2, cache_bytes // 2 // state_bytes)) if state_bytes else 0
    blocks_bytes = cache_bytes - state_count * state_bytes
    block_count = blocks_bytes // (token_bytes * block_size)
    if cache_bytes > free_bytes or block_count < 2:
        raise StartupError(
            f"There is too little memory for the KV cache: cache_gib is {options.cache_gib or 'not set'}, "
            f"and {free_bytes / GIB:.1f} GiB is free after loading the weights."
        )
    capacity = Capacity(
        block_size=block_size,
        block_count=block_count,
        step_tokens=options.step_tokens or (8192 if is_cuda else 512),
        context_tokens=context_tokens,
    )
    if window and window.tokens < context_tokens:
        capacity = _with_window_blocks(capacity, window, token_bytes, blocks_bytes, options.max_sequences)
    capacity = replace(capacity, context_tokens=min(context_tokens, capacity.block_count * block_size))
    if state_count:
        return replace(capacity, state_count=state_count, overlaps_steps=is_cuda)
    return replace(capacity, free_rows=CUDA_FREE_ROWS if is_cuda else CPU_FREE_ROWS, overlaps_steps=is_cuda)


def _with_window_blocks(
    capacity: Capacity, window: Window, token_bytes: int, blocks_bytes: int, max_sequences: int
) -> Capacity:
    """Gives sliding layers fewer blocks than the others, which get the memory that this saves.

    They get a window for each sequence, within limits. At least half of an even share, since a prefix is reused only
    while its window is cached. At most three quarters, or little is saved. A full context comes before either.
    """
    size = capacity.block_size
    even_count = capacity.block_count
    least = (window.tokens + 2 * capacity.step_tokens) // size + 3  # One sequence, with two steps underway.
    if least >= even_count:
        return capacity
    window_block_bytes = window.token_bytes * size
    block_bytes = token_bytes * size - window_block_bytes
    for_batch = least + max_sequences * (window.tokens // size + 2)
    share = min(max(for_batch, even_count // 2), even_count * 3 // 4)
    context_bytes = (capacity.context_tokens // size + 1) * block_bytes
    count = max(least, min(share, (blocks_bytes - context_bytes) // window_block_bytes))
    block_count = (blocks_bytes - count * window_block_bytes) // block_bytes
    return replace(capacity, block_count=block_count, window_tokens=window.tokens, window_block_count=count)
