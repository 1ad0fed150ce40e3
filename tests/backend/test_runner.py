"""A real forward pass and sampler under the scheduler: draft tokens, overlapped steps and prompts' logprobs."""

import random
from dataclasses import replace

import pytest
import torch

from backend.tiny_models import VOCABULARY, tiny_model
from raysponse.backend.paged.forward import paged_forward
from raysponse.backend.runner import ModelRunner
from raysponse.backend.safe import safe_forward
from raysponse.core.engine_options import EngineOptions
from raysponse.core.job import Job, Sampling
from raysponse.engine import scheduler as scheduling
from raysponse.engine.engine import Stepper
from raysponse.engine.scheduler import Scheduler
from raysponse.engine.sequence import Sequence
from support.checkpoints import byte_tokenizer

FEW = tuple((token, 9.0) for token in (5, 6, 7))  # So that the output repeats itself, and drafts are often right.
SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(temperature=0.8, top_k=40, top_p=0.95, logit_bias=FEW),
    Sampling(xtc_probability=0.5, logit_bias=FEW),
    Sampling(repeat_penalty=1.1, frequency_penalty=0.1, repeat_last_n=5, logit_bias=FEW),
    Sampling(dry_multiplier=0.1, logit_bias=FEW),
    Sampling(mirostat_mode=2, logit_bias=FEW),
]


def generate(**capabilities):
    """Tokens and logprobs, the number of steps, and how many ran ahead. The cache is too small for all at once."""
    forward = paged_forward(tiny_model("llama"), EngineOptions(cache_gib=0.01))
    block_count = 160 // forward.capacity.block_size
    forward.capacity = replace(forward.capacity, **{"block_count": block_count, "free_rows": 0} | capabilities)
    runner = ModelRunner(forward, 1)
    logits = forward.logits
    carries = []
    forward.logits = lambda spans, carried: carries.append(bool(carried)) or logits(spans, carried)
    scheduler, pieces = Scheduler(runner, 3), [[] for _ in SAMPLINGS]
    for key, sampling in enumerate(SAMPLINGS):
        job = Job([5, 6, 7, 9 + key] * 3, 40 + 9 * key, sampling, seed=key, top_logprobs=2)
        scheduler.add(Sequence(key, job, byte_tokenizer(), runner.capacity))
    stepper = Stepper(runner, scheduler)
    while scheduler.sequences:
        for key, chunk in stepper.step().items():
            pieces[key] += chunk.pieces
    tokens = [[piece.token for piece in own] for own in pieces]
    return tokens, [piece.logprobs.own for own in pieces for piece in own], len(carries), sum(carries)


@pytest.mark.parametrize("capabilities", [{"free_rows": 64}, {"overlaps_steps": True}])
def test_output_is_the_same(capabilities):
    tokens, logprobs, plain_steps, _ = generate()
    *output, steps, ahead = generate(**capabilities)
    assert output == [tokens, pytest.approx(logprobs, abs=1e-4)]
    assert ahead > 20 if "overlaps_steps" in capabilities else steps < plain_steps - 10


@pytest.mark.parametrize(
    ("path", "model_type", "capabilities"),
    [
        (paged_forward, "llama", {}),
        (paged_forward, "llama", {"overlaps_steps": True}),
        (paged_forward, "llama", {"step_tokens": 5}),
        (safe_forward, "llama", {}),
        (safe_forward, "mamba", {}),
    ],
)
def test_a_prompts_logprobs_are_the_models_own(path, model_type, capabilities, monkeypatch):
    monkeypatch.setattr(scheduling, "MAX_SCORED_POSITIONS", 11)
    model = tiny_model(model_type)
    forward = path(model, EngineOptions(cache_gib=0.01))
    sizes = {"block_size": 16, "block_count": 6, "context_tokens": 96, "step_tokens": 24}
    forward.capacity = replace(forward.capacity, **sizes | capabilities)
    runner = ModelRunner(forward, 1)
    text = random.Random(0).choices(range(VOCABULARY), k=96)
    # The first is not scored. It leaves a prefix in the cache, and preempts the others as it grows.
    shapes = [(31, 40), (40, 0), (60, 3), (96, 0), (1, 0), (2, 5), (33, 20)]
    scheduler = Scheduler(runner, 8)
    for key, (length, max_tokens) in enumerate(shapes):
        job = Job(text[:length], max_tokens, top_logprobs=2, scores_prompt=bool(key))
        scheduler.add(Sequence(key, job, byte_tokenizer(), runner.capacity))
    stepper = Stepper(runner, scheduler)
    chunks = [[] for _ in shapes]
    while scheduler.sequences:
        for key, chunk in stepper.step().items():
            chunks[key].append(chunk)

    with torch.inference_mode():
        own = model(input_ids=torch.tensor([text]), use_cache=False).logits[0, :-1].log_softmax(1)
    top = own.topk(2)
    values = torch.cat([own[range(95), text[1:], None], top.values], 1)
    assert runner.vocabulary_size == VOCABULARY
    assert chunks[0][0].prompt_logprobs == ()
    for (length, max_tokens), (first, *later) in zip(shapes[1:], chunks[1:], strict=True):
        scores = first.prompt_logprobs
        assert [[token for token, _ in score.top] for score in scores] == top.indices[: length - 1].tolist()
        flat = [value for score in scores for value in (score.own, *dict(score.top).values())]
        assert flat == pytest.approx(values[: length - 1].flatten().tolist(), abs=1e-3)
        assert not any(chunk.prompt_logprobs for chunk in later)
        assert sum(len(chunk.pieces) for chunk in (first, *later)) == max_tokens
        assert [first, *later][-1].finish == "length"
