"""No schema or grammar can crash or stall the process that asks for it, or hold up another tenant."""

import asyncio
import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from raysponse.core.errors import ApiError
from raysponse.core.request.output_spec import Callee, OutputSpec
from raysponse.core.request.tools import InputFormat
from raysponse.prompt.grammars import workers
from support.grammars import BY_NAME, Model
from support.greedy_task import GreedyTask

SMALL = {"type": "object", "properties": {"a": {"type": "integer"}}}


def chained_references(count):
    links = {f"n{n}": {"type": "array", "items": {"$ref": f"#/$defs/n{n + 1}"}} for n in range(count)}
    return {"type": "object", "properties": {"a": {"$ref": "#/$defs/n0"}}, "$defs": links | {f"n{count}": {}}}


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def pattern(definition, syntax="regex"):
    return OutputSpec(pattern=InputFormat(type="grammar", syntax=syntax, definition=definition), schema_param="shape")


SLOW = pattern("a?b?" * 40_000)
TERMINALS = "start: T0\n" + "".join(f'T{n}: T{n + 1} "a"?\n' for n in range(5000)) + 'T5000: "a"'
RULES = "root ::= r0\n" + "".join(f'r{n} ::= r{n + 1} "a"?\n' for n in range(5000)) + 'r5000 ::= "a"'


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path, BY_NAME["hermes"])


def live_workers(parent=None):
    found = set()
    for child in psutil.Process(parent).children():
        try:
            if any(workers.__name__ in word for word in child.cmdline()):
                found.add(child)
        except psutil.NoSuchProcess:
            continue
    return found


def stop_idle_workers():
    for worker in live_workers():
        worker.kill()
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)


async def until_workers(count):
    async with asyncio.timeout(20):
        while len(live_workers()) != count:  # noqa: ASYNC110
            await asyncio.sleep(0.02)


@pytest.mark.parametrize(
    ("spec", "param", "why"),
    [
        (OutputSpec(schema=chained_references(2000)), "json_schema", "too deeply"),
        (OutputSpec((Callee("deep", chained_references(2000), strict=True),)), "tools", "tool deep"),
        (OutputSpec(schema=nested(400)), "json_schema", "recursion limit"),
        (OutputSpec(schema=nested(5000)), "json_schema", "too deeply"),
        (OutputSpec(schema={"const": "a" * (5 << 20)}), "json_schema", "4 MiB"),
        (pattern(TERMINALS, "lark"), "shape", "more than 64 deep"),
        (OutputSpec(gbnf="root ::= y\ny ::= y y y y y | y y y y | y y y | y y | ."), "grammar", "ambiguous"),
        (OutputSpec(gbnf=RULES), "grammar", "too deeply"),
        (SLOW, "shape", "4 seconds|too large"),
    ],
    ids=["references", "tool", "nested", "very nested", "large", "terminals", "ambiguous", "rules", "slow"],
)
def test_a_costly_grammar_is_refused_by_name(model, spec, param, why):
    with pytest.raises(ApiError, match=why) as refusal:
        model.compile(spec)
    assert (refusal.value.status, refusal.value.param) == (400, param)


def test_a_tool_that_omits_strict_runs_unbound_if_it_crashes_a_worker(model):
    compiled = model.compile(OutputSpec((Callee("deep", chained_references(2000), None), Callee("ok", SMALL, None))))
    assert (compiled.strict_tools, compiled.unenforced) == ({"ok"}, {"tools.parameters"})


def test_a_worker_has_a_cap_on_memory():
    assert asyncio.run(workers.run(GreedyTask(1 << 20), "")) == 1 << 20
    assert asyncio.run(workers.run(GreedyTask(1 << 30), "")).stage == "allocating"


def test_equal_requests_share_a_worker_and_then_need_none(model):
    async def scenario():
        spec = OutputSpec(schema=SMALL)
        leaving, *staying = (asyncio.create_task(model.grammars.compile(spec, "", False, None)) for _ in range(4))
        await until_workers(1)
        leaving.cancel()
        first, *others = await asyncio.gather(*staying)
        assert others == [first, first]
        assert len(live_workers()) == 1
        stop_idle_workers()
        assert await model.grammars.compile(spec, "", False, None) == first
        optional = {"properties": {"a": {}, "b": {}}}
        free = await model.grammars.compile(OutputSpec((Callee("a", optional, None),)), "", False, None)
        assert free.constraints.grammar is None
        assert not live_workers()

    stop_idle_workers()
    asyncio.run(scenario())


def test_slow_grammars_keep_to_their_tenants_share_and_die_with_their_requests(model):
    async def scenario():
        specs = [pattern(SLOW.pattern.definition + str(n)) for n in range(12)]
        slow = [asyncio.create_task(model.grammars.compile(spec, "", False, None, "greedy")) for spec in specs]
        await until_workers(2)
        other = await model.grammars.compile(OutputSpec(schema=SMALL), "", False, None, "other")
        assert other.constraints.grammar
        assert sum(task.done() for task in slow) <= 2
        for task in slow:
            task.cancel()
        await asyncio.gather(*slow, return_exceptions=True)
        await until_workers(1)

    stop_idle_workers()
    asyncio.run(scenario())


def test_a_worker_ends_when_its_parent_is_killed():
    program = (
        "import asyncio; from raysponse.prompt.grammars import workers; from support.greedy_task import GreedyTask;"
        "print(asyncio.run(workers.run(GreedyTask(1), '')), flush=True); input()"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], env=environment, **pipes) as parent:
        assert parent.stdout.readline() == b"1\n"
        (worker,) = live_workers(parent.pid)
        parent.kill()

    async def until_gone():
        async with asyncio.timeout(20):
            while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:  # noqa: ASYNC110
                await asyncio.sleep(0.02)

    with suppress(psutil.NoSuchProcess):
        asyncio.run(until_gone())
