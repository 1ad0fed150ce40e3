"""Replicas that are lost at a chosen token, under the real engine. tests/deployments has it with real processes."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest

from raysponse.core.errors import ReplicaLost, overloaded
from raysponse.core.job import Chunk, Piece
from raysponse.formats.parser.state import start
from raysponse.formats.spelling.builtin_families import HERMES
from raysponse.service.models import failover
from raysponse.service.models.parser_client import ParserClient, parse_batch
from support.reciter import LONG, RAISE, REQUESTS, Reciter, gist
from support.scripted import scripted_server
from support.wire import final_of, outline


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("failover"), runner=Reciter()) as running:
        yield running


@pytest.fixture
def replace_replicas(server, monkeypatch):
    model = server.service.model("capable")
    monkeypatch.setattr(model, "replica_wait_s", 5)
    return lambda generate: monkeypatch.setattr(model, "generate", generate)


def ending_after(server, tokens, end):
    """Each replica delivers this many tokens, and then does as `end` does."""

    async def generate(job):
        left = tokens
        async with aclosing(server.engine.generate(job)) as chunks:
            async for chunk in chunks:
                if not isinstance(chunk, Chunk):
                    yield chunk
                    continue
                if len(chunk.pieces) > left:
                    yield Chunk(chunk.pieces[:left])
                    await end()
                left -= len(chunk.pieces)
                yield chunk

    return generate


async def die():
    raise ReplicaLost


@pytest.mark.parametrize("tokens", [32, 33, 37, 41])
@pytest.mark.parametrize("kind", sorted(REQUESTS.keys() - {"stop"}))
def test_a_reply_is_the_same_wherever_its_replicas_die(server, replace_replicas, kind, tokens):
    undisturbed = server.create(**REQUESTS[kind], seed=1)
    replace_replicas(ending_after(server, tokens, die))
    assert gist(final_of(server.stream(**REQUESTS[kind], seed=1))) == gist(undisturbed)


def test_a_replica_that_falls_silent_is_left(server, replace_replicas, monkeypatch):
    monkeypatch.setattr(failover, "SILENCE_S", 0.5)
    replace_replicas(ending_after(server, 40, asyncio.Event().wait))
    assert outline(server.create(input="SAY " + "x" * 60)) == [("message", "x" * 60)]


def test_with_no_replica_a_stream_is_admitted_kept_alive_and_then_fails(server, replace_replicas, monkeypatch):
    async def nobody(job):
        yield await asyncio.Future()

    replace_replicas(nobody)
    monkeypatch.setattr("raysponse.api.responses.routes.STREAM_START_S", 0.05)
    monkeypatch.setattr(server.service.replies, "silence_s", 0.05)
    monkeypatch.setattr(server.service.model("capable"), "replica_wait_s", 0.6)
    kinds = [event["type"] for event in server.stream()]
    assert kinds[:3] == ["response.created", *["response.in_progress"] * 2]
    assert kinds[-2:] == ["error", "response.failed"]
    assert server.post().status_code == 503


def test_a_full_queue_is_a_429_before_the_stream_starts(server, replace_replicas):
    async def full(job):
        raise overloaded()
        yield

    replace_replicas(full)
    reply = server.post(stream=True)
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")


def test_an_error_in_one_sequence_spares_its_batch(server, monkeypatch):
    monkeypatch.setattr(server.runner, "pause_s", 0.002)
    texts = [LONG.replace("?", "a").strip(), f"{'x' * 100}{RAISE}", "y" * 300]
    with ThreadPoolExecutor(3) as pool:
        first, faulty, last = pool.map(lambda text: server.post(input=f"SAY {text}"), texts)
    assert faulty.status_code == 500
    assert [outline(first.json()), outline(last.json())] == [[("message", texts[0])], [("message", texts[2])]]


def test_streams_leave_an_engine_whose_every_step_fails(server, monkeypatch):
    run, failures, has_failed = server.runner.run, iter(range(4)), []

    def broken_for_a_while(spans):
        if (len(spans) == 3 or has_failed) and next(failures, None) is not None:
            has_failed.append(True)
            raise RuntimeError
        return run(spans)

    monkeypatch.setattr(server.runner, "pause_s", 0.002)
    monkeypatch.setattr(server.runner, "run", broken_for_a_while)
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda _: outline(server.create(input="SAY " + "z" * 300)), range(3)))
    assert (replies, list(failures)) == ([[("message", "z" * 300)]] * 3, [])


@pytest.mark.parametrize("fault", [ReplicaLost, RuntimeError])
def test_a_reply_that_breaks_parsers_fails_alone(fault):
    async def remote(batch):
        await asyncio.sleep(0)
        if any(pieces[0].text == "bad" for _, pieces, _ in batch):
            raise fault
        return await parse_batch(batch)

    async def parse_together():
        client = ParserClient(remote, 5, lambda: None)
        replies = (client.advance(start(HERMES, {"tide": {}}, ""), [Piece(text)], "stop") for text in ("ok", "bad"))
        return await asyncio.gather(*replies, return_exceptions=True)

    (_, deltas), error = asyncio.run(parse_together())
    assert (deltas[1].text, error.status) == ("ok", 503)


def test_a_reader_that_stalls_holds_no_place_in_the_batch(server):
    with server.http.stream("POST", "/responses", json={"input": "SAY " + "x" * 1500, "stream": True}):
        assert outline(server.create(input="SAY " + "y" * 1600)) == [("message", "y" * 1600)]
        assert server.engine.stats.cache_use == 0


def test_a_request_leaves_one_log_line_with_its_id_and_none_of_its_text(server, caplog):
    caplog.set_level("INFO", "raysponse")
    response = server.create(input="SAY secret")
    server.http.get("/responses/secret")
    server.http.get("/models")  # By its reply, the others have been logged.
    lines = [record.getMessage() for record in caplog.records if record.name == "raysponse"]
    assert [line.split()[:2] for line in lines[:2]] == [[response["id"], "completed"], ["GET", "/v1/responses/{id}"]]
    assert "secret" not in "".join(lines)
