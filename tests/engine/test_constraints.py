"""The engine over a runner that draws its favourite token if the mask allows, and else the lowest that it does."""

import asyncio

import pytest

from raysponse.core.errors import ApiError
from raysponse.core.job import Budget, ConstraintSpec, Job
from raysponse.engine.engine import Engine
from raysponse.engine.interface import Capacity, Sampled
from support.checkpoints import byte_tokenizer

TOKENIZER = byte_tokenizer()
END, FAVOURITE, UNRULY = TOKENIZER.token_to_id("<|im_end|>"), TOKENIZER.token_to_id("z"), 1


class Runner:
    capacity = Capacity(block_size=4, block_count=64, step_tokens=16, context_tokens=64)

    def run(self, spans):
        return [Sampled(self.draw(span)) for span in spans if span.samples]

    def draw(self, span):
        if span.mask is None or span.job.seed == UNRULY:
            return FAVOURITE
        bits = int.from_bytes(span.mask, "little") & ~(span.job.ignore_eos << END)
        return FAVOURITE if bits >> FAVOURITE & 1 else (bits & -bits).bit_length() - 1

    def release(self, key):
        pass


def job(grammar=None, budget=None, **fields):
    return Job([0], 6, end_tokens=frozenset({END}), constraints=ConstraintSpec(grammar, budget), **fields)


def run(*jobs):
    async def one(engine, job):
        chunks = []
        try:
            async for chunk in engine.generate(job):
                chunks.append(chunk)
        except ApiError as error:
            return error.code, bool(chunks)
        return "".join(piece.text for chunk in chunks for piece in chunk.pieces), chunks[-1].finish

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


def test_a_failure_is_its_own_sequences_alone():
    jobs = job("start: missing"), job('start: "ab"', seed=UNRULY), job('start: "ab"'), job()
    assert run(*jobs) == [("grammar_failed", False), ("grammar_failed", True), ("ab", "stop"), ("zzzzzz", "length")]


def test_the_engine_writes_the_closer_at_the_budget():
    budget = Budget(2, ("<think>",), ("</think>",), ("</think>:",), {}, is_open=True)
    assert run(job(budget=budget)) == [("zz</think>:zz", "length")]
