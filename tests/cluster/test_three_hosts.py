"""`make test-cluster`: the docs' cluster on three hosts, and what its clients see when machines fail."""

import json
import secrets
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from cluster.hosts import ADDRESSES, BRIDGE_IP, make_bridge
from cluster.load import Api, Load
from cluster.recipe import MODEL, WORKERS, Cluster
from store.databases import postgres_cluster
from store.pooler import listens, pgbouncer
from support.reciter import REQUESTS, gist
from support.scripted import wait_until

REDIS_PORT = 6379
NOTICED_S = 60  # Ray takes this long to learn that a machine has vanished, and no stream may wait for that.
HEADLESS_S = 70  # By default Ray's workers give up on a head after 60.


@pytest.fixture(scope="module")
def cluster(request):
    make_bridge()
    folder = Path(tempfile.mkdtemp(prefix="r"))  # Ray's sockets need a short path.
    password = secrets.token_hex()
    with ExitStack() as stack:
        postgres = stack.enter_context(postgres_cluster())
        url = stack.enter_context(pgbouncer(f"{postgres.url}/postgres", sessions=20, host=BRIDGE_IP))
        options = ["--bind", BRIDGE_IP, "--port", str(REDIS_PORT), "--requirepass", password, "--logfile", "redis.log"]
        redis = stack.enter_context(subprocess.Popen(["redis-server", *options], cwd=folder))
        stack.callback(redis.kill)
        wait_until(lambda: listens(BRIDGE_IP, REDIS_PORT))
        variables = {
            "DATABASE_URL": f"{url}?connect_timeout=10&application_name=raysponse",
            "REDIS_ADDRESS": f"{BRIDGE_IP}:{REDIS_PORT}",
            "REDIS_PASSWORD": password,
        }
        cluster = Cluster(folder, variables)
        stack.callback(cluster.stop)
        print(f"The hosts' disks, with Ray's logs, are in {folder}. They stay if a test fails.")
        cluster.start("head")
        for name in WORKERS:
            cluster.start(name)
        cluster.deploy()
        cluster.wait_until_whole()
        yield cluster
    if not request.session.testsfailed:
        shutil.rmtree(folder)


@pytest.fixture(scope="module")
def expected(cluster):
    api = Api(cluster.key)
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda kind: api.stream("one", kind), REQUESTS))
    assert {reply["status"] for reply in replies} == {"completed"}
    return dict(zip(REQUESTS, map(gist, replies), strict=True))


@pytest.fixture
def load(cluster, expected):
    return Load(Api(cluster.key), expected)


def status(name, port, path):
    return httpx.get(f"http://{ADDRESSES[name]}:{port}{path}", trust_env=False).status_code


def test_every_host_answers_the_docs_request_and_none_without_the_key(cluster):
    for name in ADDRESSES:
        output = cluster.follow(name, "Ask")
        response, _ = json.JSONDecoder().raw_decode(output, output.index("{"))  # After curl's progress meter.
        assert (response["status"], response["model"]) == ("completed", "main")
        assert status(name, 8000, "/v1/models") == 401


def test_metrics_need_no_token_and_running_code_does(cluster, expected):
    def scrape():
        return httpx.get(f"http://{ADDRESSES['one']}:8080/metrics", trust_env=False).raise_for_status().text

    wait_until(lambda: "ray_raysponse_replies_total" in scrape(), 60, pause_s=1)
    assert [status(name, 8080, "/metrics") for name in ADDRESSES] == [200] * 3
    jobs = "curl -s -o /dev/null -w '%{http_code}' http://127.0.0.1:8265/api/jobs/"
    assert cluster.hosts["head"].run(jobs) == "401"


def test_a_worker_is_killed(cluster, load):
    lost = cluster.replicas_on("one")
    with load:
        cluster.hosts["one"].kill()
        load.wait_for_replies("other")
        cluster.start("one")
        cluster.wait_until_whole(gone=lost)
    assert load.faults(lost_worker="one") == []


def test_a_worker_is_cut_off(cluster, load):
    lost = cluster.replicas_on("other")
    with load:
        cluster.hosts["other"].cut_off()
        load.wait_for_replies("one")
        slowest_s = load.slowest_s("stream", "one")  # Now, since a host that boots slows the others.
        wait_until(lambda: not lost & cluster.replicas_on("other"), 180, pause_s=2)
        cluster.hosts["other"].reconnect()  # Its ingress is alive, and still takes its runs for its own.
        load.wait_for_replies("one")
        cluster.start("other")
        cluster.wait_until_whole(gone=lost)
    assert load.faults(lost_worker="other") == []
    assert slowest_s < NOTICED_S


def test_the_head_is_killed(cluster, load):
    before = cluster.wait_until_whole()
    with load:
        cluster.hosts["head"].kill()
        time.sleep(HEADLESS_S)
        for worker in WORKERS:
            load.wait_for_replies(worker)
        cluster.start("head")
        after = cluster.wait_until_whole()
    assert load.faults() == []
    assert (after["ingress"], after[MODEL]) == (before["ingress"], before[MODEL])


def test_the_config_is_updated(cluster, load):
    before = cluster.wait_until_whole()
    with load:
        cluster.config["applications"][0]["args"]["retention_days"] = 30
        cluster.deploy()
        after = cluster.wait_until_whole(gone=before["ingress"])
    assert load.faults() == []
    assert after[MODEL] == before[MODEL]
