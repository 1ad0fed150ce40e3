"""A real forward pass and sampler give the same output with guesses, and when run ahead."""

from dataclasses import replace

import pytest

from backend.tiny_models import tiny_model
from raysponse.backend.paged.forward import paged_forward
from raysponse.backend.runner import ModelRunner
from raysponse.core.engine_options import EngineOptions
from raysponse.core.job import Job, Sampling
from raysponse.engine.engine import Stepper
from raysponse.engine.scheduler import Scheduler
from raysponse.engine.sequence import Sequence
from support.checkpoints import byte_tokenizer

FEW = tuple((token, 9.0) for token in (5, 6, 7))  # So that the output repeats itself, and guesses are often right.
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
    logits, carries = forward.logits, []
    forward.logits = lambda spans, *carried: carries.append(len(carried)) or logits(spans, *carried)
    runner = ModelRunner(forward, 1)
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
