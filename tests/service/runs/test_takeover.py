"""Runs that change their ingress, and a server that stops. tests/deployments has it with real processes."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import openai
import pytest

from raysponse.service.runs import feed, runs, writer
from store.databases import sql
from support.reciter import LONG, REQUESTS, Reciter, gist
from support.scripted import scripted_server, wait_until
from support.wire import final_of, outline, read_events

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
    sql(str(server.service.database.url), "UPDATE runs SET epoch = epoch + 1, alive_until = 1 WHERE alive_until > 0")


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


def test_a_stopping_server_ends_its_streams_and_the_next_resumes_its_runs(tmp_path):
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
