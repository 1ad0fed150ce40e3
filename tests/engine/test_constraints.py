"""The engine over a runner that draws its favourite token if the mask allows, and else the lowest that it does."""

import asyncio
import threading
from concurrent.futures import CancelledError
from dataclasses import replace

import pytest

from raysponse.core.errors import ApiError
from raysponse.core.job import Budget, ConstraintSpec, Job, Sampling
from raysponse.engine import constraints
from raysponse.engine.constraints import ConstraintFactory, Grammar, GrammarPool, Lane, MaskDeadline
from raysponse.engine.engine import Engine
from raysponse.engine.interface import Capacity, Sampled
from support.checkpoints import byte_tokenizer
from support.runner import FakeRunner
from support.scripted import wait_until

TOKENIZER = byte_tokenizer()
END = TOKENIZER.token_to_id("<|im_end|>")
FAVOURITE = TOKENIZER.token_to_id("z")
UNRULY = 1  # The seed of a job whose masks are not obeyed.
AMBIGUOUS = "start: y\ny: y y y | y y | /./"


class Runner(FakeRunner):
    vocabulary_size = TOKENIZER.get_vocab_size()
    capacity = Capacity(block_size=4, block_count=64, step_tokens=16, context_tokens=64)

    def run(self, spans):
        return [Sampled(self.draw(span)) for span in spans if span.samples]

    def draw(self, span):
        if span.mask is None or span.job.seed == UNRULY:
            return FAVOURITE
        bits = int.from_bytes(span.mask, "little") & ~(span.job.ignore_eos << END)
        return FAVOURITE if bits >> FAVOURITE & 1 else (bits & -bits).bit_length() - 1


def job(grammar=None, budget=None, **fields):
    return Job([0], 6, end_tokens=frozenset({END}), constraints=ConstraintSpec(grammar, budget), **fields)


def run(*jobs):
    async def one(engine, job):
        chunks = []
        try:
            async for chunk in engine.generate(job):
                chunks.append(chunk)
        except ApiError as error:
            assert error.status == 400
            return error.code, bool(chunks)
        return "".join(piece.text for chunk in chunks[1:] for piece in chunk.pieces), chunks[-1].finish

    async def together():
        engine = Engine(Runner(), TOKENIZER, 8)
        try:
            return await asyncio.gather(*(one(engine, job) for job in jobs))
        finally:
            engine.close()

    return asyncio.run(together())


@pytest.mark.parametrize("ignore_eos", [False, True])
@pytest.mark.parametrize(("grammar", "text"), [('start: "a" /z{1,2}/', "azz"), ('start: ""', "")])
def test_a_finished_grammar_ends_the_reply(grammar, text, ignore_eos):
    assert run(job(grammar, ignore_eos=ignore_eos)) == [(text, "stop")]


@pytest.mark.parametrize(
    ("prefill", "result"), [("aé", ("c", "stop")), ("aéc", ("", "stop")), ("b", ("invalid_value", False))]
)
def test_a_grammar_goes_on_from_a_prefill(prefill, result):
    assert run(replace(job(), constraints=ConstraintSpec('start: "aéc"', prefill=prefill))) == [result]


def test_a_failure_is_its_own_sequences_alone():
    jobs = job("start: missing"), job('start: "ab"', seed=UNRULY), job('start: "ab"'), job()
    assert run(*jobs) == [("grammar_failed", False), ("grammar_failed", True), ("ab", "stop"), ("zzzzzz", "length")]


def test_the_engine_writes_the_closer_at_the_budget():
    budget = Budget(2, ("<think>",), ("</think>",), ("</think>:",), {}, is_open=True)
    assert run(job(budget=budget)) == [("zz</think>:zz", "length")]


@pytest.mark.parametrize("token", [-1, Runner.vocabulary_size, 2**70])
def test_a_token_that_the_model_lacks_is_refused_before_any_step(token):
    jobs = [
        replace(job(), prompt=[0, token]),
        job(resumed=(token,)),
        job(stop_tokens=frozenset({token})),
        job(sampling=Sampling(logit_bias=((token, 1.0),))),
    ]
    assert run(*jobs, job()) == [("invalid_value", False)] * 4 + [("zzzzzz", "length")]


@pytest.mark.parametrize("resumed", [(), (FAVOURITE,) * 3])
def test_a_slow_grammar_gives_the_same_output(monkeypatch, resumed):
    jobs = [job(AMBIGUOUS, resumed=resumed), job('start: /z{4}/ "a"', resumed=resumed), job()]
    quick = run(*jobs)
    monkeypatch.setattr(constraints, "SLOW_MASK_S", -1)
    assert run(*jobs) == quick


def test_others_finish_while_a_mask_is_late_and_its_work_ends_with_its_client(monkeypatch):
    consume = Grammar.consume
    is_late = threading.Event()
    may_go_on = threading.Event()
    late_threads = []

    def stalled(grammar, token):
        if token == FAVOURITE:
            late_threads.append(threading.current_thread().name)
            is_late.set()
            may_go_on.wait(30)
        consume(grammar, token)

    async def scene():
        engine = Engine(Runner(), TOKENIZER, 8)
        late = [engine.generate(job(AMBIGUOUS, tenant="slow")) for _ in range(3)]
        for stream in late:
            await anext(stream)
        await asyncio.to_thread(is_late.wait, 30)
        finishes = []
        for other in job(tenant="slow"), job('start: "abc"', tenant="other"):
            finishes.append([chunk async for chunk in engine.generate(other)][-1].finish)
        for stream in late:
            await stream.aclose()
        await asyncio.to_thread(wait_until, lambda: not engine.scheduler.sequences)
        may_go_on.set()
        engine.close()
        return finishes, engine.stats.cache_use

    monkeypatch.setattr(Grammar, "consume", stalled)
    assert asyncio.run(scene()) == (["length", "stop"], 0)
    assert len(late_threads) == 1


def test_work_waits_only_for_that_of_its_own_tenant_and_lane():
    pool = GrammarPool()
    may_go_on = threading.Event()
    stuck = [pool.submit("a", lane, may_go_on.wait) for lane in (Lane.COMPILE, Lane.SLOW) for _ in range(50)]
    others = [pool.submit("a", Lane.QUICK, int), *(pool.submit("b", lane, int) for lane in Lane)]
    try:
        assert [future.result(30) for future in others] == [0] * 4
        assert not any(future.done() for future in stuck)
    finally:
        may_go_on.set()
        pool.close()


@pytest.mark.parametrize("deadline", [MaskDeadline(0.005, 0.005), MaskDeadline(0.02, 0)])
def test_an_ambiguous_grammar_fails_at_its_deadline(deadline):
    constraint = ConstraintFactory(TOKENIZER, deadline).start(job('start: y\ny: y y y | y y | "z"'))
    with pytest.raises(ApiError, match="takes too long") as failure:
        for _ in range(1000):
            constraint.add(FAVOURITE)
    assert (failure.value.status, failure.value.code) == (400, "grammar_failed")


def test_a_replay_ends_when_its_client_has_left():
    has_left = threading.Event()
    has_left.set()
    with pytest.raises(CancelledError):
        ConstraintFactory(TOKENIZER).start(job(AMBIGUOUS, resumed=(FAVOURITE,) * 10_000), has_left)
