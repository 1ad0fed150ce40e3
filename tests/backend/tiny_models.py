"""Small models with random weights, and an engine's worth of steps to drive them with."""

import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from raysponse.backend.cpu.program.processor import best_instruction_set
from raysponse.backend.model.forward import Unsupported
from raysponse.core.job import Job
from raysponse.engine.interface import Span

VOCABULARY = 97
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def _kernels_run_here():
    try:
        return bool(best_instruction_set())
    except Unsupported:
        return False


needs_kernels = pytest.mark.skipif(not _kernels_run_here(), reason="The CPU kernels don't run here.")


def tiny_model(model_type, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SHAPE | settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():  # As initialized, attention is almost uniform, and would hide mistakes.
        parameter.data += 0.15 * torch.randn_like(parameter)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # As initialized, a recurrent state fades within a token or two.
            parameter.data -= 5
    return model


@torch.inference_mode()
def own_logits(model, tokens):
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1]


@torch.inference_mode()
def drive(forward, prompt_lengths=(3, 21, 20, 70), chunk=13, steps=10):
    """Yields (tokens, logits). Prompts in chunks share steps with decodes, and two are preempted on the way."""
    rng = random.Random(0)
    jobs = [Job([rng.randrange(3, VOCABULARY) for _ in range(length)], steps) for length in prompt_lengths]
    tokens = [list(job.prompt) for job in jobs]
    computed = [0] * len(jobs)
    width = -(-(max(prompt_lengths) + steps) // forward.capacity.block_size)
    scattered = rng.sample(range(width * len(jobs)), width * len(jobs))
    blocks = [scattered[key :: len(jobs)] for key in range(len(jobs))]
    for step in range(steps):
        if step == 4:
            for key in 0, 1:
                forward.release(key)
                computed[key] = 0
            blocks[0], blocks[1] = blocks[1], blocks[0]
        ends = [min(start + chunk, len(own)) for start, own in zip(computed, tokens, strict=True)]
        spans = [
            Span(key, job, tokens[key], computed[key], ends[key], blocks[key], state=key)
            for key, job in enumerate(jobs)
        ]
        computed = ends
        for span, logits in zip([span for span in spans if span.samples], forward.logits(spans), strict=True):
            yield list(span.tokens), logits
            tokens[span.key].append(rng.randrange(3, VOCABULARY))
