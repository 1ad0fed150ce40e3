"""The real vLLM, where it is installed, on a small model with random weights."""

import asyncio
import re
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from transformers import PreTrainedTokenizerFast

from backend.tiny_models import tiny_model
from raysponse.backend.vllm.arguments import ENVIRONMENT, engine_arguments, own_sampler_setup
from raysponse.backend.vllm.engine import VllmEngine
from raysponse.core.engine_options import EngineOptions
from raysponse.core.job import Budget, ConstraintSpec, Job, Sampling
from raysponse.deployments.config.vllm import has_first_runner
from support.checkpoints import byte_tokenizer

pytestmark = pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed")

CONTEXT_TOKENS = 256
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def run_on_vllm(folder, tokenizer, jobs, further):
    """Each job's chunks, merged."""
    from raysponse.backend.vllm.client import Client

    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = EngineOptions(device, "float32", context_tokens=CONTEXT_TOKENS, cache_gib=0.05, step_tokens=64)
    arguments = engine_arguments(folder, options, [], 1, {"enforce_eager": True} | further)

    async def read(engine, job):
        _, first, *later = [message async for message in engine.generate(job)]
        for chunk in later:
            first.absorb(chunk)
        return first

    async def run():
        engine = VllmEngine(Client(arguments, {}, device), tokenizer)
        try:
            return await asyncio.gather(*(read(engine, job) for job in jobs))
        finally:
            engine.close()

    return asyncio.run(run())


@pytest.mark.parametrize("sampler", ["vllm", "vllm with drafts", "raysponse"])
def test_vllm_gives_the_models_own_tokens_and_logprobs_and_obeys_constraints(sampler, tmp_path, monkeypatch):
    further, variables = own_sampler_setup(has_first_runner()) if sampler == "raysponse" else ({}, {})
    if sampler == "vllm with drafts":
        further = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}}
    for name, value in (ENVIRONMENT | LOOPBACK | variables).items():
        monkeypatch.setenv(name, value)
    tokenizer = byte_tokenizer()
    model = tiny_model("llama", vocab_size=tokenizer.get_vocab_size(), head_dim=32)
    model.save_pretrained(tmp_path)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_start|>").save_pretrained(tmp_path)
    monkeypatch.setattr("raysponse.backend.vllm.sampling.MAX_LISTED_TOKENS", 12)  # Letters go as a grammar.
    ends = frozenset({tokenizer.token_to_id("<|im_end|>")})
    guided = Job([5, 6], 30, constraints=ConstraintSpec('start: /[a-z]{5}/ "=" /[0-9]{3}/'), end_tokens=ends)
    budget = Budget(6, ("<t>",), ("</t>",), ("</t>",), {}, is_open=True)
    text = tokenizer.encode("The tide turns at noon. " * 20).ids[:CONTEXT_TOKENS]
    greedy = Job(text[:150], 6, Sampling(temperature=0), top_logprobs=2)
    jobs = [
        greedy,
        replace(greedy, scores_prompt=True),
        replace(greedy, scores_prompt=True, max_tokens=0),
        replace(greedy, scores_prompt=True, max_tokens=0, prompt=text),
        guided,
        replace(guided, resumed=tuple(tokenizer.encode("ab").ids)),
        replace(guided, constraints=ConstraintSpec('start: /[a-z]*/ "</t>" /[0-9]{3}/', budget)),
    ]

    plain, scored, only_scored, full, *constrained = run_on_vllm(tmp_path, tokenizer, jobs, further)

    with torch.inference_mode():
        own = model(input_ids=torch.tensor([text])).logits[0, :-1].log_softmax(1)
        written = model.generate(torch.tensor([greedy.prompt]), max_new_tokens=6, do_sample=False, eos_token_id=None)
    assert [piece.token for piece in plain.pieces] == written[0, 150:].tolist()
    assert [piece.token for piece in scored.pieces] == written[0, 150:].tolist()
    for chunk, count in (scored, 149), (only_scored, 149), (full, 255):
        expected = own[range(count), text[1 : count + 1]].tolist()
        assert [score.own for score in chunk.prompt_logprobs] == pytest.approx(expected, abs=0.01)
        assert [score.top[0][0] for score in chunk.prompt_logprobs] == own[:count].argmax(1).tolist()
    assert [(chunk.pieces, chunk.finish) for chunk in (only_scored, full)] == [([], "length")] * 2
    patterns = ["[a-z]{5}=[0-9]{3}", "[a-z]{3}=[0-9]{3}", "[a-z]{,6}</t>[0-9]{3}"]
    for pattern, chunk in zip(patterns, constrained, strict=True):
        assert re.fullmatch(pattern, "".join(piece.text for piece in chunk.pieces))
