"""`make soak`: mixed requests on three nodes and PostgreSQL, beside an abusive tenant and then under failures."""

import json
import os
import random
import signal
import socket
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count, islice

import httpx
import psutil
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from store.databases import postgres_cluster
from support.nodes import lives, ray_nodes
from support.reciter import REQUESTS, gist
from support.scripted import wait_until
from support.wire import TIDE, final_of, read_events

CLIENTS = 32
SEEDS = 3
FAILURES = ("parser", "model-main", "ingress", "parser", "model-main", "store") * 4
REQUESTS_PER_FAILURE = 80
REPLICAS = {"ingress": 2, "parser": 2, "model-main": 2}
OUTAGE_S = 5
RETRY_S = 120
TIMED_CLIENTS = 4
TIMED_REQUESTS = 400
STALLED_UPLOADS = 200
ABUSIVE = {"authorization": "Bearer abusive"}
MAX_SLOWDOWN = 2
MAX_INGRESS_MB = 400


def config(nodes, version):
    two = {"autoscaling": {"min_replicas": 2, "max_replicas": 2}}
    model = {"model": str(nodes.model), "name": "main", "ray_actor_options": {"num_gpus": 0.25}}
    model["stuck_after_s"] = 300 + version  # Only a change to its own entry restarts a model.
    return {"models": [model | two], "parser": two, "ingress": two, "retention_days": version}


def ask_with_key(nodes, request, key):
    """As a client that retries: it must get the whole stream, of which all that it saw before is the start."""
    seen = []
    deadline = time.monotonic() + RETRY_S
    while True:
        events = []
        with (
            suppress(httpx.TransportError),
            nodes.http.stream("POST", "/responses", json=request | {"stream": True}, headers=key) as reply,
        ):
            if reply.status_code < 500:
                for event in read_events(reply):
                    events.append(event)
        assert events[: len(seen)] == seen[: len(events)], "A retry contradicts what was streamed."
        seen = max(seen, events, key=len)
        if events and events[-1]["type"] in ("response.completed", "response.incomplete", "response.failed"):
            return final_of(events)
        assert time.monotonic() < deadline, "No retry got the end."
        time.sleep(0.5)


def stored(nodes, id):
    deadline = time.monotonic() + RETRY_S
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            reply = nodes.http.get(f"/responses/{id}")
            if reply.status_code < 500:
                return reply.raise_for_status().json()
        time.sleep(0.5)
    raise TimeoutError


def ask(nodes, number, expected, ingress_kills):
    dice = random.Random(number)
    kind = dice.choice(sorted(REQUESTS))
    seed = dice.randrange(SEEDS)
    request = REQUESTS[kind] | {"seed": seed}
    way = dice.choices(["disconnect", "plain", "stream", "keyed", "background"], [1, 2, 3, 2, 2])[0]
    began = time.monotonic()
    try:
        if way == "disconnect":
            events = nodes.events(**request)
            list(islice(events, dice.randrange(1, 8)))
            events.close()
            return "disconnected"
        if way == "plain":
            response = nodes.http.post("/responses", json=request).raise_for_status().json()
        elif way == "stream":
            response = final_of(list(nodes.events(**request)))
        else:
            key = {"Idempotency-Key": str(number)}
            response = ask_with_key(nodes, request | {"background": way == "background"}, key)
        copy = stored(nodes, response["id"])
    except Exception as error:
        if way not in ("keyed", "background") and ingress_kills and ingress_kills[-1] > began - 2:
            return "cut with their ingress"  # Without a key, nothing can tell a retry from a new request.
        print(f"Request {number}, {way}: {error!r}"[:500])
        return "lost"
    return "right" if gist(response) == gist(copy) == expected[kind, seed] else "corrupt"


def ingress_mb(nodes):
    return round(max(psutil.Process(pid).memory_full_info().uss for pid in nodes.pids("ingress")) / 1e6)


def under_failures(nodes, postgres, expected):
    """Returns whether all went well."""
    outcomes = Counter()
    ingress_kills = []
    numbers = count()
    done = threading.Event()

    def client():
        while not done.is_set():
            outcome = ask(nodes, next(numbers), expected, ingress_kills)
            outcomes[outcome] += 1

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client) for _ in range(CLIENTS)]
        try:
            old = set().union(*map(nodes.pids, REPLICAS))
            nodes.deploy(config(nodes, 2), [])
            wait_until(lambda: not any(map(lives, old)), 300, 0.5)
            for victim in FAILURES:
                nodes.wait_for(REPLICAS)
                enough = outcomes.total() + REQUESTS_PER_FAILURE
                wait_until(lambda enough=enough: outcomes.total() >= enough, 300, 0.1)
                if victim == "store":
                    postgres.stop()
                    time.sleep(OUTAGE_S)
                    postgres.start()
                    continue
                if victim == "ingress":
                    ingress_kills.append(time.monotonic())
                os.kill(random.choice(sorted(nodes.pids(victim))), signal.SIGKILL)
                time.sleep(1)
        finally:
            done.set()
        [one.result() for one in clients]
    nodes.wait_for(REPLICAS)
    time.sleep(5)
    held = [stats["cache_use"] for stats in nodes.ask_each("model-main", "record_autoscaling_stats")]
    print(f"Under one update and {dict(Counter(FAILURES))} failures: {dict(outcomes)}")
    print(f"The share of blocks still held, by replica: {held}")
    return not (outcomes["lost"] or outcomes["corrupt"] or any(held))


def abusive_bodies(http):
    """Requests that cost their sender little. Each grammar is new, so that no cache helps."""
    megabyte = "The tide turns at noon. " * 43_690
    items = [{"role": "user", "content": megabyte}] * 10
    conversation = http.post("/conversations", json={"items": items}).json()["id"]
    item = http.get(f"/conversations/{conversation}/items?limit=1").json()["data"][0]["id"]
    chained = "\n".join(f'r{number} ::= "a" r{number + 1}' for number in range(4000))
    references = {f"d{number}": {"$ref": f"#/$defs/d{number + 1}"} for number in range(2000)}
    schema = {"$ref": "#/$defs/d0", "$defs": references | {"d2000": {"type": "string"}}}
    letters = http.post("/conversations", json={}).json()["id"]
    for _ in range(3):
        http.post(f"/conversations/{letters}/items", json={"items": [{"role": "user", "content": "a"}] * 20_000})
    return [
        lambda n: {"grammar": f'root ::= r0\n{chained}\nr4000 ::= "{n}"'},
        lambda n: {"grammar": f'root ::= y "{n}"\ny ::= y y y | y y | .', "input": "SAY " + "y" * 900},
        lambda n: {"text": {"format": {"type": "json_schema", "strict": True, "schema": schema | {"title": str(n)}}}},
        lambda n: {"input": [{"type": "item_reference", "id": item}] * 600},
        lambda n: {"conversation": conversation},
        lambda n: {"tools": [TIDE | {"description": megabyte * 3}]},
        lambda n: {"conversation": letters},
        lambda n: {"conversation": conversation, "truncation": "auto", "background": True},
    ]


def start_and_delete_runs(http, number):
    for _ in range(10):
        made = http.post("/responses", json={"input": f"SAY {number}", "background": True}).json()
        for id in (made.get("id"), "none"):
            http.delete(f"/responses/{id}")


def stall_uploads(url, held):
    head = f"POST /v1/responses HTTP/1.1\r\nhost: {url.host}\r\nauthorization: {ABUSIVE['authorization']}\r\n"
    for _ in range(STALLED_UPLOADS):
        upload = held.enter_context(socket.create_connection((url.host, url.port)))
        upload.sendall(f"{head}content-type: application/json\r\ncontent-length: 1000\r\n\r\n{{".encode())


def send_without_reading(url, done):
    frame = json.dumps({"type": "response.create", "input": "SAY a", "metadata": {"note": "x" * 50_000}})
    address = str(url.copy_with(scheme="ws").join("responses"))
    with (
        suppress(WebSocketException, OSError),  # The server may close it.
        connect(address, additional_headers=ABUSIVE, max_queue=1, ping_interval=None, close_timeout=1) as deaf,
    ):
        while not done.wait(0.2):
            deaf.send(frame)


def abuse(nodes, done):
    url = nodes.http.base_url
    with httpx.Client(base_url=url, headers=ABUSIVE, timeout=120) as http, ExitStack() as held:

        def post(body, number):
            http.post("/responses", content=json.dumps({"input": "SAY a", **body(number)}))

        def repeat(act):
            for number in count():
                if done.wait(1):
                    return
                act(number)

        acts = [*(partial(post, body) for body in abusive_bodies(http)), partial(start_and_delete_runs, http)]
        stall_uploads(url, held)
        with ThreadPoolExecutor(len(acts) + 1) as pool:
            deaf = pool.submit(send_without_reading, url, done)
            list(pool.map(repeat, acts))
            deaf.result()


def first_token_p99_ms(nodes):
    def first_token_ms(number):
        began = time.monotonic()
        events = nodes.events(input=f"SAY {number} is the number.")
        next(event for event in events if "delta" in event)
        took = time.monotonic() - began
        list(events)
        return took * 1000

    with ThreadPoolExecutor(TIMED_CLIENTS) as pool:
        return statistics.quantiles(pool.map(first_token_ms, range(TIMED_REQUESTS)), n=100)[-1]


def beside_an_abuser(nodes):
    """Returns whether all went well."""
    alone = first_token_p99_ms(nodes)
    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        abuser = pool.submit(abuse, nodes, done)
        try:
            time.sleep(10)  # It stores its histories first.
            beside = first_token_p99_ms(nodes)
        finally:
            done.set()
        abuser.result()
    memory = ingress_mb(nodes)
    print(f"99th percentile to the first token: {alone:.0f} ms alone, {beside:.0f} ms beside an abusive tenant")
    print(f"The larger ingress then had {memory} MB")
    return beside <= alone * MAX_SLOWDOWN and memory <= MAX_INGRESS_MB


def main():
    with postgres_cluster() as postgres:
        secrets = {
            "RAYSPONSE_STORE": f"{postgres.url}/postgres",
            "RAYSPONSE_API_KEY": "honest=honest,abusive=abusive",
            "RAYSPONSE_ENCRYPTION_KEY": "a-key-for-the-soak-test",
        }
        with ray_nodes(worker_count=2, head_variables=secrets) as nodes, ThreadPoolExecutor(CLIENTS) as pool:
            nodes.http.headers["authorization"] = "Bearer honest"
            nodes.deploy(config(nodes, 1), [])
            nodes.wait_for(REPLICAS)
            wait_until(nodes.is_serving)
            cases = [(kind, seed) for kind in REQUESTS for seed in range(SEEDS)]
            replies = pool.map(lambda case: final_of(list(nodes.events(**REQUESTS[case[0]], seed=case[1]))), cases)
            expected = dict(zip(cases, map(gist, replies), strict=True))
            results = [beside_an_abuser(nodes), under_failures(nodes, postgres, expected)]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
