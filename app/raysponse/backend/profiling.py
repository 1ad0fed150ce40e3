"""Sizes a GPU's cache from the memory that the largest step really takes."""

import gc
import math
from collections.abc import Callable
from dataclasses import replace

import torch

from raysponse.backend.model.forward import GIB, Forward, free_memory
from raysponse.backend.runner import ModelRunner
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import StartupError
from raysponse.core.job import Job, Sampling
from raysponse.core.logs import logger
from raysponse.engine.interface import Capacity, Span
from raysponse.engine.scheduler import MAX_SCORED_POSITIONS

TRIAL_CACHE_SHARE = 1 / 4  # Of what the weights leave. The rest is for the step that is measured.
SLACK = 1.1  # Other mixes of sizes leave other gaps in torch's memory.
OUTSIDE_TORCH_BYTES = GIB // 2  # For kernels that CUDA loads on first use.
MEDIA_SHARE = 0.1  # Of the replica's memory, for encoders, which run beside the steps.
# With no top_k before them, these samplers work on the whole vocabulary, and two of them sort it.
_DEAREST = Sampling(top_p=0.9, typical_p=0.9, top_nsigma=3, min_p=0.01, repeat_penalty=1.1, dynatemp_range=0.5)
_MOST_LOGPROBS = 20


def with_measured_cache(
    build: Callable[[EngineOptions], Forward], device: torch.device, options: EngineOptions, takes_media: bool = False
) -> EngineOptions:
    """The options, with a `cache_gib` that leaves just enough for any step. The weights are on the device already.

    It builds a Forward with a small cache, graphs and all, runs the largest step on it, and frees it.
    """
    share_bytes = int(torch.cuda.mem_get_info(device)[1] * options.gpu_share)
    trial_bytes = max(1, int(_left_bytes(device, share_bytes) * TRIAL_CACHE_SHARE))
    try:
        working_bytes = _working_bytes(build, device, options, trial_bytes)
    except torch.OutOfMemoryError:
        raise _too_little("the largest step ran out of it") from None
    gc.collect()  # A model's modules refer to each other, and would keep the small cache alive.
    reserve_bytes = int(working_bytes * SLACK + takes_media * MEDIA_SHARE * share_bytes) + OUTSIDE_TORCH_BYTES
    cache_bytes = _left_bytes(device, share_bytes) - reserve_bytes
    if cache_bytes <= 0:
        raise _too_little(f"steps need {reserve_bytes / GIB:.1f} GiB, which leaves none for a cache")
    logger.info(f"Its steps need {reserve_bytes / GIB:.1f} GiB, which leaves {cache_bytes / GIB:.1f} for the cache.")
    return replace(options, cache_gib=cache_bytes / GIB)


def largest_step(capacity: Capacity, max_sequences: int, vocabulary_size: int) -> list[Span]:
    """As many tokens, sequences and scored positions as a step can hold, all drawing in the dearest way."""
    full_state_count = int(capacity.state_count / TRIAL_CACHE_SHARE)  # The real cache may run so many more at once.
    count = min(max_sequences, full_state_count or max_sequences, capacity.step_tokens)
    everything = bytes([255]) * (vocabulary_size // 8 + 1)
    tokens_left = capacity.step_tokens
    scores_left = MAX_SCORED_POSITIONS
    next_block = 0
    spans = []
    for key in range(count):
        length = min(capacity.context_tokens, tokens_left - (count - key - 1))
        tokens = [position % vocabulary_size for position in range(length)]
        scored = min(length - 1, scores_left)
        indices = range(next_block, next_block + math.ceil(length / capacity.block_size))
        blocks = [index % capacity.block_count for index in indices]  # In a small cache, sequences overlap.
        window_blocks = [index % max(1, capacity.window_block_count) for index in indices]
        job = Job(tokens, 1, _DEAREST, key, top_logprobs=_MOST_LOGPROBS, scores_prompt=bool(scored))
        span = Span(key, job, tokens, 0, length, blocks, everything)
        state = key % max(1, capacity.state_count)
        spans.append(replace(span, scored=scored, state=state, window_blocks=window_blocks))
        tokens_left -= length
        scores_left -= scored
        next_block = indices.stop
    return spans


def _working_bytes(
    build: Callable[[EngineOptions], Forward], device: torch.device, options: EngineOptions, cache_bytes: int
) -> int:
    """What a Forward holds beside its cache, such as graphs, and what the largest step adds at its peak."""
    before = _reserved_bytes(device)
    runner = ModelRunner(build(replace(options, cache_gib=cache_bytes / GIB)), torch.get_num_threads())
    idle = _reserved_bytes(device)
    torch.cuda.reset_peak_memory_stats(device)
    runner.run(largest_step(runner.capacity, options.max_sequences, runner.vocabulary_size))
    return max(0, idle - before - cache_bytes) + torch.cuda.max_memory_reserved(device) - idle


def _left_bytes(device: torch.device, share_bytes: int) -> int:
    return min(free_memory(device), share_bytes - _reserved_bytes(device))


def _reserved_bytes(device: torch.device) -> int:
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


def _too_little(cause: str) -> StartupError:
    return StartupError(
        f"The weights leave too little of the GPU's memory: {cause}. Set a lower step_tokens or max_sequences."
    )
