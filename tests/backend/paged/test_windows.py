"""Sliding layers cache only their window, in blocks of their own, and the logits stay the model's."""

import random
from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from backend.gpu_stand_ins import STAND_INS
from backend.tiny_models import VOCABULARY, tiny_model
from raysponse.backend.model.forward import GIB, Window, plan_capacity
from raysponse.backend.paged.forward import paged_forward
from raysponse.backend.paged.kernels import TORCH_KERNELS
from raysponse.backend.runner import ModelRunner
from raysponse.core.engine_options import EngineOptions
from raysponse.core.job import Job, Sampling
from raysponse.engine.cache.tiers import Tiers
from raysponse.engine.engine import Stepper
from raysponse.engine.interface import PageKind
from raysponse.engine.scheduler import Scheduler
from raysponse.engine.sequence import Sequence

TOKENIZER = Tokenizer(WordLevel({f"t{token}": token for token in range(VOCABULARY)}, "t0"))
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 21, "head_dim": 8}
BLOCK_BYTES = 16 * 2 * 2 * 8 * 4  # Of one layer.
OPTIONS = EngineOptions(cache_gib=26 * BLOCK_BYTES / GIB, context_tokens=256, step_tokens=24, max_sequences=2)
PROMPT = random.Random(0).choices(range(3, VOCABULARY), k=200)


def ask(model, runner, scheduler, *prompts):
    """Checks the logprobs of all that each prompt writes against the model's own. Returns how much was cached."""
    chunks = [[] for _ in prompts]
    for key, prompt in enumerate(prompts):
        job = Job(prompt, 18, Sampling(temperature=0), top_logprobs=5)
        scheduler.add(Sequence(key, job, TOKENIZER, runner.capacity))
    stepper = Stepper(runner, scheduler)
    while scheduler.sequences:
        for key, chunk in stepper.step().items():
            chunks[key].append(chunk)
    for prompt, own_chunks in zip(prompts, chunks, strict=True):
        pieces = [piece for chunk in own_chunks for piece in chunk.pieces]
        tokens = torch.tensor([prompt + [piece.token for piece in pieces]])
        with torch.inference_mode():
            rows = model(input_ids=tokens, use_cache=False).logits[0, len(prompt) - 1 : -1].log_softmax(1)
        assert len(pieces) == 18
        for piece, row in zip(pieces, rows, strict=True):
            top = dict(piece.logprobs.top)
            assert top == pytest.approx({token: row[token].item() for token in top}, abs=1e-3)
    return [own_chunks[0].cached_tokens for own_chunks in chunks]


@pytest.mark.parametrize(
    ("model_type", "settings", "kernels"),
    [
        ("gemma3_text", MIXED, TORCH_KERNELS),
        ("gpt_oss", MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2}, STAND_INS),
        ("mistral", {"sliding_window": 21}, STAND_INS),  # Every layer slides.
    ],
)
def test_logits_are_the_model_s_past_the_window_and_after_reuse(model_type, settings, kernels):
    model = tiny_model(model_type, **settings)
    forward = paged_forward(model, OPTIONS, kernels)
    capacity = forward.capacity
    assert (capacity.block_count, capacity.window_block_count, capacity.context_tokens) == (17, 9, 256)
    assert [len(pages) for [pages] in forward.storage().values()] == [17 + 1, 9 + 1]
    assert not kernels.graphing or not forward.graphs.failures

    forward.capacity = replace(capacity, overlaps_steps=bool(kernels.graphing))
    runner = ModelRunner(forward, 1)
    assert set(runner.pages) == {PageKind.BLOCK, PageKind.WINDOW_BLOCK}
    scheduler = Scheduler(runner, 2, tiers=Tiers(runner.pages, 1 << 20, None))
    assert ask(model, runner, scheduler, PROMPT, [5, 6]) == [0, 0]
    assert ask(model, runner, scheduler, [*PROMPT, 7, 8]) == [192]
    assert ask(model, runner, scheduler, PROMPT[:70]) == [64]  # Its window has to come back from the host.


@pytest.mark.parametrize(
    ("window", "context", "cache_tokens", "expected"),
    [
        (128, 4096, 1 << 20, (3_670_016, 524_288)),  # Half, for prefixes.
        (4096, 8192, 1 << 20, (2_359_296, 786_432)),  # Three quarters, for a full batch.
        (128, 1 << 20, 1 << 16, (387_216, 1200)),  # The least, for the longest context.
        (4096, 4096, 1 << 16, (65_536, 0)),  # Nothing ever leaves the window.
        (4096, 8192, 4096, (4096, 0)),
    ],
)
def test_the_memory_that_windows_save_goes_to_the_other_layers(window, context, cache_tokens, expected):
    options = EngineOptions(cache_gib=6 * cache_tokens / GIB)  # Five of six layers slide, and each takes a byte.
    capacity = plan_capacity(torch.device("cpu"), 6, 16, context, options, window=Window(window, 5))
    assert (16 * capacity.block_count, 16 * capacity.window_block_count) == expected
