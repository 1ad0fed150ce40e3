"""Our side of vLLM, with a small stand-in for its batch: random logits, our processor's rows, and the best token."""

import asyncio
from dataclasses import replace

import pytest
import torch

from raysponse.backend.sampling.sampler import sample
from raysponse.backend.vllm.arguments import FIXED, engine_arguments
from raysponse.backend.vllm.engine import VllmEngine
from raysponse.backend.vllm.request import VllmToken, job_in, logprobs_of, parameters_of, prompt_of
from raysponse.backend.vllm.rows import Row, decide
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import ApiError, ReplicaLost
from raysponse.core.job import ConstraintSpec, Job, Logprobs, Medium, Piece, Sampling
from raysponse.engine.constraints import ConstraintFactory
from raysponse.engine.engine import Engine
from raysponse.engine.interface import Capacity, Sampled
from support.checkpoints import byte_tokenizer
from support.runner import FakeRunner

TOKENIZER = byte_tokenizer()
END = TOKENIZER.token_to_id("<|im_end|>")
JOB = Job([5, 6, 7], 24, seed=2**70, end_tokens=frozenset({END}))
GUIDED = replace(JOB, constraints=ConstraintSpec('start: "[" /[a-z]{12}/ "]"'))


def logits_after(tokens):
    return torch.randn(1, TOKENIZER.get_vocab_size(), generator=torch.Generator().manual_seed(sum(tokens)))


class Runner(FakeRunner):
    capacity = Capacity(block_size=4, block_count=64, step_tokens=64, context_tokens=64)

    def run(self, spans):
        return [sample(logits_after(span.tokens), [span])[0] for span in spans if span.samples]


class Client:
    context_tokens = 64
    vocabulary_size = TOKENIZER.get_vocab_size()
    is_alive = True
    stepped_at = 0.0
    running = 0

    def __init__(self, lasts=64):
        self.lasts = lasts

    async def tokens(self, key, job, room):
        prompt, parameters, output = prompt_of(job)["prompt_token_ids"], parameters_of(job, room), []
        self.running += 1
        try:
            while len(output) < min(self.lasts, parameters["max_tokens"]):
                if len(output) in (0, 7):  # As after a preemption.
                    row = Row(job_in(parameters["extra_args"], prompt), output, ConstraintFactory(TOKENIZER))
                output.append(int(decide(logits_after(prompt + output), {0: row}).argmax()))
                yield VllmToken(Sampled(output[-1]), 2, [])
                await asyncio.sleep(0)
            await asyncio.sleep(60 if self.lasts == 1 else 0)
        finally:
            self.running -= 1

    def close(self):
        pass


def run(job, make=lambda: VllmEngine(Client(), TOKENIZER)):
    async def read():
        engine = make()
        try:
            chunks = [chunk async for chunk in engine.generate(job)]
        finally:
            engine.close()
        return [piece for chunk in chunks[1:] for piece in chunk.pieces], chunks[-1].finish

    return asyncio.run(read())


@pytest.mark.parametrize(
    "job",
    [
        JOB,
        GUIDED,
        replace(GUIDED, stop=tuple("aeiou")),
        replace(JOB, sampling=Sampling(logit_bias=((END, 100),))),
        replace(JOB, sampling=Sampling(logit_bias=((END, 100),)), ignore_eos=True),
        replace(JOB, sampling=Sampling(top_k=4, repeat_penalty=2, dry_multiplier=1, xtc_probability=0.5)),
        replace(JOB, sampling=Sampling(temperature=3, top_p=0.2, order=("temperature", "top_p"))),
        replace(JOB, sampling=Sampling(temperature=0, mirostat_mode=2)),
    ],
)
def test_the_output_is_the_native_engines(job):
    assert run(job) == run(job, lambda: Engine(Runner(), TOKENIZER, 4, speculate=False))


def test_an_end_token_that_the_client_stops_at_is_not_banned():
    job = replace(JOB, sampling=Sampling(logit_bias=((END, 100),)), ignore_eos=True, stop_tokens=frozenset({END}))
    assert run(job) == ([Piece("", END)], "stop")


def test_a_resumed_job_goes_on_inside_its_grammar():
    pieces, finish = run(GUIDED)
    assert run(replace(GUIDED, resumed=tuple(piece.token for piece in pieces[:5]))) == (pieces[5:], finish)


@pytest.mark.parametrize(
    ("job", "param"),
    [
        (replace(JOB, sampling=Sampling(mirostat_mode=1)), "mirostat_mode"),
        (replace(JOB, prompt=[5, TOKENIZER.get_vocab_size()]), "input"),
        (replace(JOB, media=(Medium("image", b"", 0),)), "input"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(job, param):
    with pytest.raises(ApiError) as refusal:
        run(job)
    assert (refusal.value.status, refusal.value.param) == (400, param)


def test_a_request_that_vllm_drops_moves_to_another_replica():
    with pytest.raises(ReplicaLost):
        run(JOB, lambda: VllmEngine(Client(lasts=3), TOKENIZER))


def test_a_stalled_request_is_unhealthy_until_its_reader_leaves_and_aborts_it():
    async def leave():
        engine = VllmEngine(client := Client(lasts=1), TOKENIZER)
        chunks = engine.generate(JOB)
        await anext(chunks)
        assert (await anext(chunks)).cached_tokens == 2
        assert (client.running, engine.is_healthy(60), engine.is_healthy(0)) == (1, True, False)
        await chunks.aclose()
        await asyncio.sleep(0.01)
        assert (client.running, engine.is_healthy(0)) == (0, True)

    asyncio.run(leave())


def test_each_tenant_has_a_salt_of_its_own():
    assert len({prompt_of(replace(JOB, tenant=tenant))["cache_salt"] for tenant in ("", "a", "a", "b")}) == 3


def test_the_drawn_token_is_among_the_top_logprobs_only_on_merit():
    assert logprobs_of(9, {9: -torch.inf, 1: -0.5, 2: -1.0}, 2) == Logprobs(-9999.0, ((1, -0.5), (2, -1.0)))


def test_the_config_becomes_engine_arguments(tmp_path):
    options = EngineOptions(device="cuda", context_tokens=4096, cache_gib=0.5, step_tokens=128)
    assert engine_arguments(tmp_path, options, [12], 8, {"quantization": "fp8"}) == {
        **FIXED,
        "model": str(tmp_path),
        "dtype": "auto",
        "max_model_len": 4096,
        "max_num_seqs": 128,
        "max_num_batched_tokens": 128,
        "kv_cache_memory_bytes": 2**29,
        "gpu_memory_utilization": 0.9,
        "tensor_parallel_size": 8,
        "distributed_executor_backend": "ray",
        "enable_lora": True,
        "max_lora_rank": 16,
        "max_loras": 1,
        "max_cpu_loras": 1,
        "quantization": "fp8",
    }


def test_on_a_cpu_one_adapter_slot_stays_empty_for_the_base_model(tmp_path):
    arguments = engine_arguments(tmp_path, EngineOptions(device="cpu"), [4, 4], 1, {"max_loras": 1})
    assert (arguments["max_loras"], arguments["max_cpu_loras"]) == (3, 3)
