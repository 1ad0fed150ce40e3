"""Our side of vLLM, with a small stand-in for it: random logits, its sampler and grammars, and our processor."""

import asyncio
import json
import re
from dataclasses import replace

import pytest
import torch
from llguidance import LLMatcher, LLTokenizer, grammar_from

from raysponse.backend.sampling.sampler import sample
from raysponse.backend.vllm.arguments import FIXED, engine_arguments
from raysponse.backend.vllm.engine import VllmEngine
from raysponse.backend.vllm.request import VllmToken, job_in, logprobs_of, own_sampler_parameters, text_prompt
from raysponse.backend.vllm.rows import Row, Slots, decide
from raysponse.backend.vllm.sampling import only, sampler_parameters
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import ApiError, ReplicaLost
from raysponse.core.job import Budget, ConstraintSpec, Job, Logprobs, Medium, Piece, Sampling
from raysponse.engine.constraints import ConstraintFactory
from raysponse.engine.engine import Engine
from raysponse.engine.interface import Capacity, Sampled
from support.checkpoints import byte_tokenizer
from support.runner import FakeRunner

TOKENIZER = byte_tokenizer()
END = TOKENIZER.token_to_id("<|im_end|>")
# As in vLLM, it knows one end token, which need not be the one that ends a turn.
TABLE = LLTokenizer(TOKENIZER.to_str(), eos_token=TOKENIZER.token_to_id("<|im_start|>"))
JOB = Job([5, 6, 7], 24, seed=2**70, end_tokens=frozenset({END}))
GREEDY = replace(JOB, sampling=Sampling(temperature=0))
LARK = 'start: "[" /[a-z]{12}/ "]"'
GUIDED = replace(JOB, constraints=ConstraintSpec(json.dumps({"grammars": [{"lark_grammar": LARK}]})))
BUDGET = Budget(5, ("<t>",), ("</t>",), ("</t>\n",), {}, is_open=True)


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

    def __init__(self, lasts=64, has_own_sampler=False, keys_noise_on_position=True):
        self.lasts = lasts
        self.has_own_sampler = has_own_sampler
        self.keys_noise_on_position = keys_noise_on_position
        self.requests = []

    async def prompt_with_images(self, job):
        return text_prompt(replace(job, prompt=[job.prompt[0]] * 10 + job.prompt[1:]))

    async def tokens(self, job, prompt, parameters):
        self.requests.append(parameters)
        draw = self.our_draws if self.has_own_sampler else self.its_draws
        output = []
        draws = draw(prompt["prompt_token_ids"], output, parameters)
        self.running += 1
        try:
            while len(output) < min(self.lasts, parameters["max_tokens"]):
                output.append(next(draws))
                yield VllmToken(Sampled(output[-1]), 2, [])
                await asyncio.sleep(0)
            await asyncio.sleep(60 if self.lasts == 1 else 0)
        finally:
            self.running -= 1

    def our_draws(self, prompt, output, parameters):
        while True:
            if len(output) in (0, 7):  # As after a preemption.
                row = Row(job_in(parameters["extra_args"], prompt), output, ConstraintFactory(TOKENIZER))
            yield int(decide(logits_after(prompt + output), {0: row}).argmax())

    def its_draws(self, prompt, output, parameters):
        grammar = parameters.get("structured_outputs")
        matcher = grammar and LLMatcher(TABLE, grammar_from("grammar", grammar["grammar"]))
        while True:
            (logits,) = logits_after(prompt + output)
            for token, bias in (parameters["logit_bias"] or {}).items():
                logits[token] += bias
            allowed = parameters.get("allowed_token_ids") or list(range(len(logits)))
            if matcher:
                allowed = [token for token, is_allowed in enumerate(matcher.compute_logit_bias()) if is_allowed]
            position = len(output) + len(prompt) * self.keys_noise_on_position
            noise = torch.rand(len(logits), generator=torch.Generator().manual_seed(parameters["seed"] + position))
            logits -= parameters["temperature"] * noise.log().neg().log()
            token = allowed[logits[allowed].argmax()]
            yield token
            if matcher:
                matcher.consume_token(token)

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


def run_on(client, job):
    return run(job, lambda: VllmEngine(client, TOKENIZER))


def run_natively(job):
    return run(job, lambda: Engine(Runner(), TOKENIZER, 4, speculate=False))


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
def test_with_our_sampler_the_output_is_the_native_engines(job):
    assert run_on(Client(has_own_sampler=True), job) == run_natively(job)


@pytest.mark.parametrize(
    ("job", "requests"),
    [
        (GREEDY, 1),
        (replace(GREEDY, constraints=GUIDED.constraints), 1),
        (replace(GREEDY, sampling=Sampling(temperature=0, logit_bias=((END, 100),)), ignore_eos=True), 1),
        (replace(GREEDY, constraints=ConstraintSpec(LARK, prefill="[ab")), None),
        (replace(GREEDY, constraints=ConstraintSpec(budget=BUDGET)), 11),
        (replace(GREEDY, constraints=ConstraintSpec('start: /[a-z]*/ "</t>\\n" /[0-9]{3}/', BUDGET)), None),
    ],
)
def test_with_its_sampler_greedy_output_is_the_native_engines(job, requests):
    client = Client()
    assert run_on(client, job) == run_natively(job)
    assert len(client.requests) == requests or requests is None
    assert not any("extra_args" in request for request in client.requests)


def test_any_end_token_can_follow_a_grammar_that_could_go_on():
    job = replace(JOB, sampling=Sampling(logit_bias=((END, 100),)), constraints=ConstraintSpec("start: /a+/"))
    client = Client()
    assert run_on(client, job) == ([Piece("a", TOKENIZER.token_to_id("a")), Piece("", END)], "stop")
    assert len(client.requests) == 1


def test_a_mask_of_many_tokens_becomes_a_grammar(monkeypatch):
    monkeypatch.setattr("raysponse.backend.vllm.sampling.MAX_LISTED_TOKENS", 2)
    tokens = [3, 4, 5, 90, 200, 201, END]
    matcher = LLMatcher(TABLE, grammar_from("grammar", only(tokens)["structured_outputs"]["grammar"]))
    assert [token for token, is_allowed in enumerate(matcher.compute_logit_bias()) if is_allowed] == tokens


def test_settings_take_vllms_names_and_those_left_out_of_samplers_are_off():
    sampling = Sampling(0.7, 40, 0.9, 0.05, repeat_penalty=1.1, order=("penalties", "temperature", "top_k", "top_p"))
    assert sampler_parameters(replace(JOB, sampling=sampling)) == {
        "temperature": 0.7,
        "top_k": 40,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "logit_bias": None,
    }


def test_the_second_runners_slots_draw_what_the_native_engine_does():
    job = replace(GUIDED, sampling=Sampling(repeat_penalty=2))
    extra_args = own_sampler_parameters(job)["extra_args"]
    slots = Slots(ConstraintFactory(TOKENIZER))
    slots.add(0, None)
    tokens = list(job.prompt)
    for step in range(14):
        table = torch.tensor([tokens, tokens])
        if step in (0, 7):  # It enters, and comes back after a preemption, each time with its prompt in two chunks.
            slots.add(1, extra_args)
            prefilled = [0, len(tokens)]
            assert slots.rows([1], [2], prefilled, table, [tokens[1]]) == {}
        rows = slots.rows([1, 0], [len(tokens)] * 2, prefilled, table, [tokens[-1]] * 2)
        assert list(rows) == [0]
        tokens.append(int(decide(logits_after(tokens), rows).argmax()))
    assert tokens[3:] == [piece.token for piece in run_natively(job)[0]]


def test_an_end_token_that_the_client_stops_at_is_not_banned():
    job = replace(JOB, sampling=Sampling(logit_bias=((END, 100),)), ignore_eos=True, stop_tokens=frozenset({END}))
    assert run(job) == ([Piece("", END)], "stop")


@pytest.mark.parametrize("has_own_sampler", [False, True])
@pytest.mark.parametrize("cut", [1, 5, 13])
def test_a_resumed_job_goes_on_inside_its_grammar(has_own_sampler, cut):
    client = Client(has_own_sampler=has_own_sampler)
    pieces, finish = run_on(client, GUIDED)
    resumed = replace(GUIDED, resumed=tuple(piece.token for piece in pieces[:cut]))
    assert run_on(client, resumed) == (pieces[cut:], finish)


def test_where_noise_starts_again_with_each_request_no_two_share_a_seed():
    client = Client(keys_noise_on_position=False)
    pieces, finish = run_on(client, replace(GUIDED, resumed=tuple(TOKENIZER.encode("[ab").ids)))
    assert re.fullmatch(r"[a-z]{10}\]", "".join(piece.text for piece in pieces)) and finish == "stop"
    assert len({request["seed"] for request in client.requests}) == len(client.requests) > 2


def test_an_images_tokens_count_as_the_prompts():
    async def accept():
        engine = VllmEngine(Client(), TOKENIZER)
        accepted, *_ = [message async for message in engine.generate(replace(JOB, media=(Medium("image", b"", 0),)))]
        return accepted.prompt_tokens

    assert asyncio.run(accept()) == 12


@pytest.mark.parametrize(
    ("job", "param"),
    [
        (replace(JOB, sampling=Sampling(mirostat_mode=1)), "mirostat_mode"),
        (replace(JOB, sampling=Sampling(dry_multiplier=1)), "dry_multiplier"),
        (replace(JOB, sampling=Sampling(xtc_probability=0.5)), "xtc_probability"),
        (replace(JOB, sampling=Sampling(typical_p=0.5)), "typical_p"),
        (replace(JOB, sampling=Sampling(top_nsigma=1)), "top_nsigma"),
        (replace(JOB, sampling=Sampling(dynatemp_range=1)), "dynatemp_range"),
        (replace(JOB, sampling=Sampling(temperature=3)), "temperature"),
        (replace(JOB, sampling=Sampling(repeat_penalty=2, repeat_last_n=8)), "repeat_last_n"),
        (replace(JOB, sampling=Sampling(top_k=3, top_p=0.5, order=("top_p", "top_k"))), "samplers"),
        (replace(JOB, prompt=[5, TOKENIZER.get_vocab_size()]), "input"),
        (replace(JOB, media=(Medium("audio", b"", 0),)), "input"),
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
    assert len({text_prompt(replace(JOB, tenant=tenant))["cache_salt"] for tenant in ("", "a", "a", "b")}) == 3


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
        "limit_mm_per_prompt": {"audio": 0, "video": 0},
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
