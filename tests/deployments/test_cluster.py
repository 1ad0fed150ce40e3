"""Failures, updates and scaling on three nodes, of which only the head has the secrets.

The tests share one cluster. It starts with a second application, which the first update removes.
"""

import json
import os
import re
import signal
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.resources import files
from threading import Event

import httpx
import pytest

from raysponse.core.errors import StartupError
from raysponse.deployments.config.installation import Installation
from raysponse.deployments.config.nodes import check_agreement
from raysponse.deployments.config.schema import AppConfig
from support.checkpoints import CAPABLE, MARKERS, SPECIAL, byte_tokenizer, write_checkpoint
from support.cluster import PATIENCE_S
from support.nodes import lives, ray_nodes
from support.reciter import CRASH, HANG_ONCE, LONG, REQUESTS, gist
from support.scripted import wait_until
from support.wire import TIDE, final_of, outline, read_events

pytestmark = pytest.mark.ray

AT_REST = {"ingress": 1, "parser": 1, "model-main": 2, "model-sleepy": 0}
QUICK = {"upscale_delay_s": 0, "downscale_delay_s": 1, "look_back_period_s": 2, "metrics_interval_s": 1}


def args(nodes):
    model = {"model": str(nodes.model), "stuck_after_s": 3, "ray_actor_options": {"num_gpus": 0.25}}
    sleepy = {"max_sequences": 8, "max_waiting": 0, "autoscaling": QUICK | {"min_replicas": 0, "max_replicas": 2}}
    return {
        "models": [
            model | {"name": "main", "autoscaling": {"min_replicas": 2, "max_replicas": 2}},
            model | {"name": "sleepy"} | sleepy,
        ],
    }


def stages(**changes):
    """Both always have an `autoscaling_config`, since adding one would have Serve restart them."""
    alone = {"autoscaling_config": QUICK | {"max_replicas": 1}}
    return [{"name": name} | alone | changes.get(name, {}) for name in ("ingress", "parser")]


def brief_application(nodes):
    """It shares the store, forgets at once, and is built on a worker."""
    models = [{"model": str(nodes.model), "name": "main", "device": "cpu"}]
    on_worker = {"name": "parser", "ray_actor_options": {"num_cpus": 0, "label_selector": {"role": "worker"}}}
    args = {"models": models, "retention_days": 1e-5}
    return {"name": "brief", "route_prefix": "/brief", "args": args, "deployments": [on_worker]}


def at_brief(nodes, path):
    return nodes.http.base_url.copy_with(path=f"/brief{path}")


def wait_until_running(nodes, name):
    wait_until(lambda: nodes.application(name)["status"] in ("RUNNING", "DEPLOY_FAILED"), PATIENCE_S, 0.25)
    assert nodes.application(name)["status"] == "RUNNING", nodes.application(name)["message"]


@pytest.fixture(scope="module")
def heads_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("head")


@pytest.fixture(scope="module")
def cluster(heads_folder):
    secrets = {"RAYSPONSE_API_KEY": "team=the-heads-key", "RAYSPONSE_DATA_DIR": str(heads_folder)}
    with ray_nodes(worker_count=2, head_variables=secrets, tracing=True) as nodes:
        nodes.http.headers["authorization"] = "Bearer the-heads-key"
        nodes.deploy_all([{"args": args(nodes), "deployments": stages()}, brief_application(nodes)])
        wait_until_running(nodes, "default")
        wait_until_running(nodes, "brief")
        wait_until(nodes.is_serving, PATIENCE_S)
        # Stored now, so that other tests run while the newer waits for a sweep.
        nodes.older = nodes.http.post("/responses", json={"input": "SAY Hi"}).json()["id"]
        nodes.newer_of_brief = nodes.http.post(at_brief(nodes, "/v1/responses"), json={"input": "SAY Hi"}).json()["id"]
        nodes.undisturbed = [gist(reply) for reply in stream_all(nodes, lambda: None)]
        yield nodes


@pytest.fixture
def nodes(cluster):
    cluster.wait_for(AT_REST)
    return cluster


def stream_all(nodes, disturb):
    """Every kind of request, disturbed once all are inside their first item."""

    def finish(stream):
        return final_of([*stream[0], *stream[1]])

    def begin(request):
        events, seen = nodes.events(**request, prompt_cache_key="together"), []
        while not seen or "delta" not in seen[-1]:
            seen.append(next(events))
        return seen, events

    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        streams = list(pool.map(begin, REQUESTS.values()))
        disturb()
        return list(pool.map(finish, streams))


def survive(nodes, disturb):
    assert [gist(reply) for reply in stream_all(nodes, disturb)] == nodes.undisturbed


def kill(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)


@contextmanager
def under_load(nodes, streams, **request):
    done = Event()
    replies = []

    def ask():
        while not done.is_set():
            replies.append(final_of(list(nodes.events(**request))))

    with ThreadPoolExecutor(streams) as pool:
        askers = [pool.submit(ask) for _ in range(streams)]
        try:
            yield replies
        finally:
            done.set()
        [asker.result() for asker in askers]
    assert {reply["status"] for reply in replies} == {"completed"}


def test_the_heads_secrets_hold_wherever_the_build_runs(nodes, heads_folder):
    models = at_brief(nodes, "/v1/models")
    assert (httpx.get(models).status_code, nodes.http.get(models).status_code) == (401, 200)
    assert httpx.get(at_brief(nodes, "/ready")).status_code == 200
    for name in ("store.db", "encryption.key"):
        assert ((heads_folder / name).exists(), (nodes.folder / name).exists()) == (True, False)


def test_a_trace_crosses_all_three_stages(nodes):
    stages = defaultdict(set)
    for file in nodes.folder.glob("ray/session_latest/logs/serve/spans/replica_*"):
        for trace in re.findall(r'"trace_id": "(\w+)"', file.read_text()):
            stages[trace].add(re.search("ingress|parser|model", file.name)[0])
    assert {"ingress", "parser", "model"} in stages.values()


def test_streams_outlive_the_only_parser_and_every_model_replica(nodes):
    pids = nodes.pids("parser") | nodes.pids("model-main")
    survive(nodes, lambda: kill(*pids))


def test_a_stuck_engine_loses_its_streams_and_is_replaced(nodes):
    before = nodes.pids("model-main")
    reply = nodes.http.post("/responses", json={"input": f"SAY one{HANG_ONCE}two"}).json()
    assert reply["output"][0]["content"][0]["text"] == f"one{HANG_ONCE}two"
    wait_until(lambda: len(before & nodes.pids("model-main")) == 1, PATIENCE_S, 0.25)


def test_a_request_that_crashes_replicas_fails_alone(nodes):
    def crash():
        reply = nodes.http.post("/responses", json={"input": f"SAY {CRASH}"})
        assert (reply.status_code, reply.json()["error"]["message"][:10]) == (500, "3 replicas")

    survive(nodes, crash)


def test_the_dashboard_names_only_metrics_that_exist(nodes):
    call = '<tool_call>{"name": "tide", "arguments": {"port": 1,,}}</tool_call>'
    malformed = {"input": f"SAY {call}", "tools": [TIDE | {"strict": False}]}
    nodes.http.post("/responses", json=malformed).raise_for_status()
    dashboard = json.loads(files("raysponse.configs").joinpath("grafana.json").read_text())
    queries = " ".join(target["expr"] for panel in dashboard["panels"] for target in panel["targets"])
    named = set(re.findall(r"\bray_\w+", queries))

    def exported():
        token = {"authorization": f"Bearer {(nodes.folder / 'home/.ray/auth_token').read_text().strip()}"}
        pages = (httpx.get(url, headers=token).text for url in nodes.metrics_urls())
        return set(re.findall(r"^ray_\w+", "\n".join(pages), re.M))

    with ThreadPoolExecutor(24) as pool:  # More than the cache holds, so that some are preempted.
        crowd = [{"input": f"{n} {'x' * 3300} SAY {LONG}", "prompt_cache_key": str(n)} for n in range(24)]
        assert {
            reply.status_code for reply in pool.map(lambda one: nodes.http.post("/responses", json=one), crowd)
        } == {200}
    with suppress(AssertionError):
        wait_until(lambda: named <= exported(), PATIENCE_S, 1)
    assert named - exported() == set()


def test_one_apps_retention_spares_the_others_responses(nodes):
    wait_until(lambda: nodes.http.get(f"/responses/{nodes.newer_of_brief}").status_code == 404, PATIENCE_S, 0.25)
    assert nodes.http.get(f"/responses/{nodes.older}").status_code == 200


def test_defaults_change_with_no_restart(nodes):
    def temperature():
        return nodes.http.post("/responses/explain", json={"input": "Hi"}).json()["settings"]["temperature"]

    before = nodes.pids("ingress")
    nodes.deploy(args(nodes), stages(ingress={"user_config": {"defaults": {"main": {"temperature": 0.25}}}}))
    wait_until(lambda: temperature() == {"value": 0.25, "source": "deployment"}, PATIENCE_S, 0.25)
    assert nodes.pids("ingress") == before


def test_a_model_wakes_grows_alone_refuses_a_flood_and_sleeps_again(nodes):
    def state():
        return nodes.http.get("/models/sleepy").json()["status"]["state"]

    assert state() == "asleep"
    with under_load(nodes, 5, model="sleepy", input=f"SAY {LONG}"):
        nodes.wait_for(AT_REST | {"model-sleepy": 2})
        wait_until(lambda: state() == "ready", PATIENCE_S, 0.25)
    with ThreadPoolExecutor(24) as pool:
        request = {"model": "sleepy", "input": f"SAY {LONG}", "stream": True}
        replies = list(pool.map(lambda _: nodes.http.post("/responses", json=request), range(24)))
    assert {(reply.status_code, reply.headers.get("retry-after")) for reply in replies} == {(200, None), (429, "1")}
    nodes.wait_for(AT_REST)


@pytest.mark.parametrize(("stage", "target"), [("ingress", 2), ("parser", 0.01)])
def test_a_stage_grows_alone_and_shrinks_under_running_streams(nodes, stage, target):
    def scale(**autoscaling):
        nodes.deploy(args(nodes), stages(**{stage: {"autoscaling_config": QUICK | autoscaling}}))

    scale(max_replicas=2, target_ongoing_requests=target)
    with under_load(nodes, 6, **REQUESTS["reasoning"]):
        nodes.wait_for(AT_REST | {stage: 2})
        scale(max_replicas=1)
        nodes.wait_for(AT_REST)


def test_a_rolling_update_to_another_model_gives_no_error_and_no_wrong_answer(nodes):
    """The new model has other token ids, and states a longer context than a replica's cache holds."""
    before = set().union(*map(nodes.pids, AT_REST))
    tokenizer = byte_tokenizer(special=SPECIAL[::-1], markers=MARKERS[::-1])
    nodes.model = write_checkpoint(nodes.folder / "successor", CAPABLE, 100_000, tokenizer).folder
    (nodes.model / "model.safetensors").touch()
    with under_load(nodes, 2, **REQUESTS["call"]) as replies:
        nodes.deploy(args(nodes), stages())
        wait_until(lambda: not any(map(lives, before)), PATIENCE_S, 0.25)
        nodes.wait_for(AT_REST)
    expected = nodes.undisturbed[list(REQUESTS).index("call")]
    assert [gist(reply) for reply in replies] == [expected] * len(replies)

    history = [{"role": "user", "content": "x" * 5000}, {"role": "user", "content": "SAY Cut."}]
    reply = nodes.http.post("/responses", json={"input": history, "truncation": "auto"})
    assert outline(reply.json()) == [("message", "Cut.")]
    contexts = {card["id"]: card["max_model_len"] for card in nodes.http.get("/models").json()["data"]}
    assert (contexts, nodes.replicas("model-sleepy")) == ({"main": 4096, "sleepy": 100_000}, [])


def test_a_run_outlives_its_ingress(nodes):
    body = REQUESTS["reasoning"] | {"stream": True, "seed": 1}
    seen = []
    with (
        suppress(httpx.TransportError),
        nodes.http.stream("POST", "/responses", json=body, headers={"Idempotency-Key": "a"}) as reply,
    ):
        for event in read_events(reply):
            seen.append(event)
            if len(seen) == 6:
                kill(*nodes.pids("ingress"))
    wait_until(nodes.is_serving, PATIENCE_S, 0.25)
    retried = list(read_events(nodes.http.post("/responses", json=body, headers={"Idempotency-Key": "a"})))
    assert (retried[: len(seen)], len(retried) > len(seen)) == (seen, True)
    assert gist(final_of(retried)) == nodes.undisturbed[list(REQUESTS).index("reasoning")]


def test_streams_outlive_their_node(nodes):
    where = {replica["pid"]: replica["node_id"] for replica in nodes.replicas("model-main")}
    survive(nodes, lambda: nodes.kill_node(where[nodes.last_to_prefill()]))
    nodes.wait_for(AT_REST)
    assert [stats["cache_use"] for stats in nodes.ask_each("model-main", "record_autoscaling_stats")] == [0, 0]


def test_a_worker_that_disagrees_with_the_head_stops_the_start(nodes):
    nodes.add_worker({"RAYSPONSE_API_KEY": "team=another-key"})
    with pytest.raises(StartupError, match="RAYSPONSE_API_KEY differs between the head node and the node"):
        nodes.call(Installation.of, AppConfig(models=[{"model": "any"}]))
    with pytest.raises(StartupError, match="but not on a head without keys"):
        nodes.call(check_agreement, {}, "a head without keys")
