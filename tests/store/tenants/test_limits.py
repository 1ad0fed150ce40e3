"""Usage and rate limits, through two ingresses."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import openai
import pytest

from raysponse.core.tenants import tenant_id
from raysponse.service.models.embedder import Encoder
from raysponse.service.retrieval import indexer
from raysponse.service.tenants import sync
from raysponse.store.tenants import limits
from support.documents import upload
from support.scripted import wait_until

HI = [{"role": "user", "content": "Hi"}]


def tenant(shared, name, *limit):
    """Its key's header. Both ingresses know its limit when this returns."""
    operator, *servers = shared
    key = operator("keys", "add", name)
    if limit:
        operator("tenants", "limit", name, *limit)
    for server in servers:
        server.say("Hello.")
        assert server.call(server.service.meter.limiter.sync.catch_up())
    return {"authorization": f"Bearer {key}"}


def ask(server, key, path="/responses", **fields):
    return server.http.post(path, json=fields or {"input": "Hi", "store": False}, headers=key)


def test_usage_is_what_the_clients_were_told(shared, caplog):
    operator, one, other = shared
    key = tenant(shared, "counted")
    with caplog.at_level("INFO", "raysponse"):
        first = ask(one, key, model="capable", input="x" * 99).json()["usage"]
        keyed = [ask(one, key | {"idempotency-key": "k"}, model="capable", input="x" * 99) for _ in range(2)]
        chat = ask(other, key, "/chat/completions", model="plain", messages=HI, n=3).json()["usage"]
        text = ask(other, key, "/completions", model="plain", prompt=["a", "b"], n=2).json()["usage"]
        assert ask(one, key, input="Hi", temperature=-1).status_code == 400
        wait_until(lambda: "400" in caplog.text)
    lines = [record.getMessage() for record in caplog.records if record.name == "raysponse"]
    assert {line.split()[-1] for line in lines} == {"tenant=counted"}
    second = keyed[0].json()["usage"]
    today = datetime.now(UTC).date().isoformat()
    row = {"tenant": "counted", "day": today, "requests": 2, "cached_tokens": 0, "reasoning_tokens": 0}
    capable = {name: first[name] + second[name] for name in ("input_tokens", "output_tokens")}
    capable["cached_tokens"] = second["input_tokens_details"]["cached_tokens"]
    plain = {
        "input_tokens": chat["prompt_tokens"] + text["prompt_tokens"],
        "output_tokens": chat["completion_tokens"] + text["completion_tokens"],
    }
    expected = [row | {"model": "capable"} | capable, row | {"model": "plain"} | plain]
    wait_until(lambda: operator.rows("usage", "counted") == expected)
    assert one.http.get("/usage", headers=key).json() == {"object": "list", "tenant": "counted", "data": expected}
    assert one.http.get(f"/usage?start={today}&end={today}", headers=key).json()["data"] == expected
    assert one.http.get("/usage?end=2020-01-01", headers=key).json()["data"] == []
    assert one.http.get("/usage?start=yesterday", headers=key).json()["error"]["param"] == "start"
    assert one.http.get("/usage", headers=tenant(shared, "idle")).json()["data"] == []


def test_a_limit_on_requests_holds_across_ingresses(shared, monkeypatch):
    monkeypatch.setattr(sync, "PATIENCE_S", 30)  # On a busy machine the store would count as away.
    _, one, other = shared
    key = tenant(shared, "bursting", "--requests", "4")
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(ask, [one, other] * 6, [key] * 12))
    admitted = sum(reply.status_code == 200 for reply in replies)
    assert admitted in (4, 5)  # An ingress may be one request ahead of what the other knows.
    refused = ask(one, key)
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    assert refused.headers["x-ratelimit-limit-requests"] == "4"
    assert refused.headers["x-ratelimit-remaining-requests"] == "0"
    assert 1 < int(refused.headers["retry-after"]) <= 30
    assert "x-ratelimit-limit-tokens" not in refused.headers
    assert one.http.get("/usage", headers=key).json()["data"] and ask(one, tenant(shared, "bystander")).is_success


def test_a_request_counts_once_in_any_protocol(shared):
    _, one, _ = shared
    key = tenant(shared, "polyglot", "--requests", "3")
    replies = [
        ask(one, key, "/chat/completions", messages=HI, n=4, stream=True),
        ask(one, key, "/completions", prompt=["a", "b"]),
    ]
    assert [reply.headers["x-ratelimit-remaining-requests"] for reply in replies] == ["2", "1"]
    with one.sdk.with_options(api_key=key["authorization"].split()[1]).responses.connect() as socket:
        socket.response.create(input="Hi")
        assert any(event.type == "response.completed" for event in socket)
        socket.response.create(input="Hi")
        assert socket.recv().error.code == "rate_limit_exceeded"


def test_tokens_count_in_and_out_and_a_prompt_past_the_limit_is_not_to_be_retried(shared):
    _, one, other = shared
    key = tenant(shared, "wordy", "--tokens", "300")
    too_large = ask(one, key, input="x" * 400)
    assert (too_large.status_code, too_large.headers["x-should-retry"]) == (429, "false")
    assert too_large.headers["x-ratelimit-remaining-tokens"] == "300"
    one.say("x" * 400)
    spent = ask(one, key)
    assert (spent.status_code, spent.headers["x-ratelimit-remaining-tokens"]) == (200, "0")
    assert spent.headers["x-ratelimit-reset-tokens"].startswith("1m")
    wait_until(lambda: other.http.get("/models", headers=key).headers["x-ratelimit-remaining-tokens"] == "0")
    with pytest.raises(openai.RateLimitError, match="300 tokens a minute"):
        other.sdk.responses.create(input="Hi", extra_headers={"Authorization": key["authorization"]})


def test_the_sdk_waits_as_long_as_it_is_told(shared):
    _, one, _ = shared
    key = tenant(shared, "retrying", "--tokens", "3600")
    sdk = one.sdk.with_options(api_key=key["authorization"].split()[1], max_retries=1)
    first = sdk.responses.with_raw_response.create(input="x" * 3520, max_output_tokens=1)
    second = sdk.responses.with_raw_response.create(input="x" * 80, max_output_tokens=1)
    assert (first.retries_taken, second.retries_taken, second.status_code) == (0, 1, 200)


def test_the_limit_of_every_tenant_yields_to_a_tenants_own(alone):
    def limit():
        assert server.call(server.service.meter.limiter.sync.catch_up())
        return server.post().headers.get("x-ratelimit-limit-requests")

    seen = []
    with alone() as (operator, server):
        for arguments in (["*", "--requests", "9"], ["default", "--requests", "7"], ["default", "--unlimited"]):
            operator("tenants", "limit", *arguments)
            seen.append(limit())
        for name in ("default", "*"):
            operator("tenants", "limit", name, "--reset")
            seen.append(limit())
    assert seen == ["9", "7", None, "9", None]


def test_a_limit_for_a_misspelt_tenant_gets_a_warning(shared):
    operator = shared[0]
    operator("keys", "add", "research")
    results = [operator.run("tenants", "limit", name, "--reset") for name in ("research", "reserch")]
    assert [(one.exit_code, "there is no tenant" in one.stderr) for one in results] == [(0, False), (0, True)]


def test_requests_well_within_a_limit_wait_for_no_write(alone, monkeypatch):
    with alone() as (operator, server):
        server.create()
        operator("tenants", "limit", "default", "--requests", "6000", "--tokens", "6000000")
        monkeypatch.setattr(sync, "PERIOD_S", 600)
        assert server.call(server.service.meter.limiter.sync.catch_up())
        writes = []
        monkeypatch.setattr(limits, "draw", writes.append)
        assert [server.post(store=False).status_code for _ in range(20)] == [200] * 20
        assert writes == []


def test_embeddings_and_reranking_count_as_usage_and_against_limits(shared):
    _, one, _ = shared
    key = tenant(shared, "embedding", "--tokens", "20")
    assert ask(one, key, "/embeddings", input="one two three").status_code == 200
    assert ask(one, key, "/rerank", query="one", documents=["two three"]).status_code == 200
    assert ask(one, key, "/embeddings", input="one " * 18).status_code == 429
    rows = one.http.get("/usage", headers=key).json()["data"]
    assert sorted((row["requests"], row["input_tokens"]) for row in rows) == [(1, 5), (1, 6)]


def test_a_search_counts_against_the_limit_on_requests(shared):
    _, one, _ = shared
    key = tenant(shared, "searching", "--requests", "1")
    store = ask(one, key, "/vector_stores", name="town").json()["id"]
    statuses = [ask(one, key, f"/vector_stores/{store}/search", query="bread").status_code for _ in range(2)]
    assert statuses == [200, 429]


def test_one_tenants_slow_files_leave_indexers_for_another(shared, monkeypatch):
    operator, one, _ = shared
    busy, waiting = (one.sdk.with_options(api_key=operator("keys", "add", name)) for name in ("busy", "waiting"))
    began, is_released = [], threading.Event()
    embed = Encoder.embed

    async def embed_later(self, texts, tenant, role):
        if tenant == tenant_id("busy"):
            began.append(texts)
            while not is_released.is_set():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        return await embed(self, texts, tenant, role)

    monkeypatch.setattr(Encoder, "embed", embed_later)
    try:
        slow = busy.vector_stores.create(file_ids=[upload(busy, "a.txt", "Slow.") for _ in range(2 * indexer.WORKERS)])
        wait_until(lambda: len(began) >= indexer.WORKERS_PER_TENANT)
        quick = waiting.vector_stores.create(file_ids=[upload(waiting, "b.txt", "Quick.")])
        wait_until(lambda: waiting.vector_stores.retrieve(quick.id).file_counts.completed == 1)
        busy.vector_stores.delete(slow.id)
    finally:
        is_released.set()
