"""Runs that change their ingress, and a server that stops. tests/deployments has it with real processes."""

import asyncio
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice

import openai
import pytest

from raysponse.core.errors import overloaded, unavailable
from raysponse.service.models.served_model import ModelChanged
from raysponse.service.planning import summary
from raysponse.service.runs import feed, runs, writer
from store.databases import sql
from support.reciter import LONG, REQUESTS, Reciter, gist
from support.scripted import scripted_server, wait_until
from support.wire import TIDE, final_of, outline, read_events

RICH = REQUESTS["reasoning"] | {
    "include": ["reasoning.encrypted_content"],
    "reasoning": {"summary": "auto"},
    "store": False,
    "dry": {"multiplier": 0.5},
    "logit_bias": {"5": 1},
}


@pytest.fixture(autouse=True)
def quick_takeover(monkeypatch):
    monkeypatch.setattr(runs, "GRACE_S", 0)
    monkeypatch.setattr(runs, "TAKEOVER_PERIOD_S", 0.02)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("takeover"), runner=Reciter(pause_s=0.001)) as running:
        yield running


def jobs_sent(server, monkeypatch):
    jobs = []
    monkeypatch.setattr(
        server.service.model("capable"), "generate", lambda job: jobs.append(job) or server.engine.generate(job)
    )
    return jobs


def lose_owner(server):
    lapse = f"UPDATE runs SET epoch = epoch + 1, alive_until = {time.time() - 1} WHERE alive_until > 0"
    sql(str(server.service.database.url), lapse)


def keyed(server, key, body):
    return server.http.stream("POST", "/responses", json={**body, "stream": True}, headers={"Idempotency-Key": key})


@pytest.mark.parametrize("kind", [*REQUESTS, "rich"])
def test_a_run_is_the_same_however_often_it_changes_owner(server, kind):
    body = REQUESTS.get(kind, RICH) | {"seed": 1}
    undisturbed = server.create(**body)
    seen = []
    with keyed(server, kind, body) as reply:
        for event in read_events(reply):
            seen.append(event)
            if len(seen) in (2, 5, 7):
                lose_owner(server)
    resumed = final_of(seen)
    for item in (*resumed["output"], *undisturbed["output"]):
        item.pop("encrypted_content", None)
    assert gist(resumed) == gist(undisturbed)


def test_a_retry_after_a_lost_connection_gets_the_whole_stream_under_its_first_seed_and_defaults(server, monkeypatch):
    body = {"input": f"SAY {LONG}"}
    jobs = jobs_sent(server, monkeypatch)
    with keyed(server, "retried", body) as reply:
        first = list(islice(read_events(reply), 6))
    model = server.service.model("capable")
    monkeypatch.setattr(model, "defaults", model.defaults_from({"system_prompt": "Changed.", "seed": 5}))
    lose_owner(server)
    with keyed(server, "retried", body) as reply:
        again = list(read_events(reply))
    monkeypatch.undo()
    assert again[:6] == first
    assert jobs[1].prompt == jobs[0].prompt and jobs[1].resumed
    assert gist(final_of(again)) == gist(server.create(**body, seed=jobs[0].seed))


def taken_over(server, key, body, change):
    """The response of a run that loses its owner within its text, just after `change`."""
    seen = []
    pause_s = server.runner.pause_s
    server.runner.pause_s = 0.02
    with keyed(server, key, body) as reply:
        for event in read_events(reply):
            seen.append(event)
            if len(seen) == 12:
                change()
                lose_owner(server)
                server.runner.pause_s = pause_s
    assert sql(str(server.service.database.url), f"SELECT epoch FROM runs WHERE idempotency_key = '{key}'") == [(3,)]
    done = [event["item"] for event in seen if event["type"] == "response.output_item.done"]
    assert done == seen[-1]["response"]["output"]
    return seen[-1]["response"]


@pytest.mark.parametrize("defaults", [{"reasoning_format": "none"}, {"system_prompt": "Too long. " * 500}], ids=min)
def test_a_new_owners_defaults_change_nothing(server, monkeypatch, defaults):
    body = REQUESTS["reasoning"] | {"seed": 1}
    model = server.service.model("capable")
    undisturbed = server.create(**body)
    change = partial(monkeypatch.setattr, model, "defaults", model.defaults_from(defaults))
    assert gist(taken_over(server, min(defaults), body, change)) == gist(undisturbed)


def test_a_run_that_compacted_for_a_short_context_resumes_where_that_is_not_known(server, monkeypatch):
    async def generate(job):
        if job.context_tokens > 2000:
            model.context_tokens = 2000
            await asyncio.sleep(0.05)  # So that the run starts under its first plan.
            raise ModelChanged(model)
        async for message in server.engine.generate(job):
            yield message

    def forget():
        model.context_tokens = model.max_context_tokens

    model = server.service.model("capable")
    monkeypatch.setattr(model, "context_tokens", model.max_context_tokens)
    monkeypatch.setattr(model, "generate", generate)
    monkeypatch.setattr("raysponse.service.runs.runs.STREAM_START_S", 0)
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Calm. " * 250}]
    body = {
        "input": [*history, {"role": "user", "content": f"SAY {LONG}"}],
        "context_management": [{"type": "compaction", "compact_threshold": 3000}],
        "seed": 1,
    }
    monkeypatch.setattr(summary, "ASK", "{part} SAY Calm.")
    undisturbed = server.create(**body)
    forget()
    resumed = taken_over(server, "short", body, forget)
    for response in (resumed, undisturbed):
        assert response["output"][0].pop("encrypted_content")
    assert gist(resumed) == gist(undisturbed)


def test_a_run_resumes_from_a_history_that_was_deleted_meanwhile(server, monkeypatch):
    async def once_resumed(job):
        jobs.append(job)
        await asyncio.sleep(30 if len(jobs) == 1 else 0)  # So that no job is in its journal.
        async for message in server.engine.generate(job):
            yield message

    parent = server.create(input="SAY First.")["id"]
    jobs = []
    monkeypatch.setattr(server.service.model("capable"), "generate", once_resumed)
    monkeypatch.setattr("raysponse.service.runs.runs.STREAM_START_S", 0)
    id = server.create(input="SAY Second.", previous_response_id=parent, background=True)["id"]
    server.sdk.responses.delete(parent)
    lose_owner(server)
    events = list(read_events(server.http.get(f"/responses/{id}?stream=true")))
    assert (outline(final_of(events)), jobs[1]) == ([("message", "Second.")], jobs[0])


def test_a_resume_waits_out_a_busy_server_and_keeps_its_run(server, monkeypatch):
    async def compile_when_free(*arguments):
        if refusals:
            raise refusals.pop()
        return await compile(*arguments)

    refusals = []
    grammars = server.service.model("capable").grammars
    compile = grammars.compile
    monkeypatch.setattr(grammars, "compile", compile_when_free)
    body = REQUESTS["schema"] | {"seed": 1}
    resumed = taken_over(server, "busy", body, lambda: refusals.extend([overloaded(), unavailable("Busy.")]))
    assert gist(resumed) == gist(server.create(**body))


@pytest.mark.parametrize("column", ["model", "key_id"])
def test_a_run_that_needs_another_model_or_key_is_left_to_another_app(server, column):
    url = str(server.service.database.url)
    foreign, own = (server.create(input="SAY " + "x" * 600, background=True)["id"] for _ in range(2))
    sql(url, f"UPDATE runs SET {column} = 'other' WHERE id = '{foreign}'")
    lose_owner(server)
    server.http.get(f"/responses/{own}?stream=true")
    assert sql(url, f"SELECT epoch, alive_until > 0 FROM runs WHERE id = '{foreign}'") == [(2, True)]
    server.sdk.responses.delete(foreign)


def test_a_tenant_has_only_so_many_unfinished_runs(server, monkeypatch):
    monkeypatch.setattr(runs, "MAX_UNFINISHED_RUNS", 1)
    id = server.create(input="SAY " + "x" * 1500, background=True)["id"]
    assert server.post(background=True).status_code == 429
    server.sdk.responses.cancel(id)
    wait_until(lambda: server.post(input="SAY a", background=True).status_code == 200)


def test_slow_planning_gets_no_request_past_a_full_queue(server, monkeypatch):
    async def full(job):
        await asyncio.sleep(0.01)
        raise overloaded()
        yield

    async def compile_slowly(*arguments):
        await asyncio.sleep(0.3)
        return await compile(*arguments)

    model = server.service.model("capable")
    compile = model.grammars.compile
    monkeypatch.setattr(model.grammars, "compile", compile_slowly)
    monkeypatch.setattr(model, "generate", full)
    monkeypatch.setattr("raysponse.service.runs.runs.STREAM_START_S", 0.25)
    monkeypatch.setattr("raysponse.api.responses.routes.STREAM_START_S", 0.25)
    assert [server.post(**{way: True}).status_code for way in ("background", "stream")] == [429, 429]


def test_a_log_holds_the_request_once_and_is_replayed_in_batches(server, monkeypatch):
    async def batch_sizes():
        with server.service.runs.feeds.follow("", id) as followed:
            return [len(batch) async for batch in followed.stream(-1)]

    monkeypatch.setattr(server.service.replies, "silence_s", 0.01)
    monkeypatch.setattr(server.runner, "pause_s", 0.03)
    events = server.stream(input="SAY Hello.", background=True, tools=[TIDE])
    id = final_of(events)["id"]
    assert [event["type"] for event in events].count("response.in_progress") > 2
    assert list(read_events(server.http.get(f"/responses/{id}?stream=true"))) == events
    log = sql(str(server.service.database.url), f"SELECT body FROM events WHERE run_id = '{id}'")
    assert str(log).count(TIDE["description"]) == 1
    assert len(server.call(batch_sizes())) == sum("response" in event for event in events)


def test_a_run_that_fails_elsewhere_keeps_its_status(server, monkeypatch):
    async def refuse(job):
        await asyncio.sleep(0.05)
        raise unavailable("Gone.", should_retry=False)
        yield

    monkeypatch.setattr(server.service.model("capable"), "generate", refuse)
    monkeypatch.setattr("raysponse.service.runs.runs.STREAM_START_S", 0)
    for _ in range(2):  # The second reads it from the store.
        reply = server.http.post("/responses", json={"input": "Hi"}, headers={"Idempotency-Key": "failed"})
        assert (reply.status_code, reply.headers["x-should-retry"]) == (503, "false")


def test_a_server_that_stops_while_its_store_is_locked_still_ends_its_streams(tmp_path):
    with scripted_server(tmp_path, runner=Reciter(pause_s=0.005)) as stopping:
        run = stopping.sdk.responses.create(input="SAY " + "x" * 1500, background=True, stream=True, timeout=5)
        next(run)
        with closing(sqlite3.connect(tmp_path / "store.db")) as rival:
            rival.execute("BEGIN IMMEDIATE")
            stopping.call(asyncio.wait_for(stopping.service.drain(0.1), 5))
            with pytest.raises(openai.APIError, match="stopping"):
                list(run)


def test_a_stopping_server_ends_its_streams_and_the_next_resumes_its_runs(tmp_path, caplog):
    caplog.set_level("INFO")
    text = "x" * 1500
    with scripted_server(tmp_path, runner=Reciter(pause_s=0.005)) as first, ThreadPoolExecutor(1) as pool:
        run = first.sdk.responses.create(input=f"SAY {text}", background=True, stream=True)
        id = next(run).response.id
        long = first.sdk.responses.create(input=f"SAY {text}", stream=True)
        short = first.sdk.responses.create(input="SAY Short.", stream=True)
        draining = pool.submit(first.call, first.service.drain(1.5))
        wait_until(lambda: first.http.get(first.http.base_url.join("/health")).status_code == 503)
        refused = first.post()
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert list(short)[-1].response.output_text == "Short."
        for stream in (long, run):
            with pytest.raises(openai.APIError, match="stopping"):
                list(stream)
        draining.result()
    assert f"{id} handed_over " in caplog.text
    with scripted_server(tmp_path, runner=Reciter()) as second:
        events = list(read_events(second.http.get(f"/responses/{id}?stream=true")))
        assert outline(final_of(events)) == [("message", text)]


def test_a_locked_store_loses_neither_a_run_nor_a_turn(server, monkeypatch):
    monkeypatch.setattr(writer, "ALIVE_S", 0.3)
    monkeypatch.setattr(runs, "GRACE_S", 1.5)
    text = "y" * 300
    conversation = server.sdk.conversations.create().id
    id = server.create(input=f"SAY {text}", background=True)["id"]
    turn = server.sdk.responses.create(input=f"SAY {text}", conversation=conversation, stream=True)
    with closing(sqlite3.connect(server.service.database.url.database)) as rival:
        rival.execute("BEGIN IMMEDIATE")
        time.sleep(1.5)
    assert list(turn)[-1].response.output_text == text
    events = list(read_events(server.http.get(f"/responses/{id}?stream=true")))
    assert outline(final_of(events)) == [("message", text)]
    assert sql(str(server.service.database.url), f"SELECT epoch FROM runs WHERE id = '{id}'") == [(1,)]


def test_followers_of_another_ingress_share_their_reads(server, tmp_path, monkeypatch):
    id = server.create(input="SAY " + "z" * 600, background=True)["id"]
    with scripted_server(tmp_path, str(server.service.database.url)) as other, ThreadPoolExecutor(30) as pool:
        reads = []
        progress = feed.runs.progress
        monkeypatch.setattr(feed.runs, "progress", lambda *arguments: reads.append(1) or progress(*arguments))
        began = time.monotonic()
        streams = pool.map(lambda _: list(read_events(other.http.get(f"/responses/{id}?stream=true"))), range(30))
        assert {outline(final_of(events))[0] for events in streams} == {("message", "z" * 600)}
        assert len(reads) <= (time.monotonic() - began) / feed.WATCH_PERIOD_S + 1
