import threading
from concurrent.futures import ThreadPoolExecutor

from raysponse.service import service
from raysponse.service.models.status import ModelStatus, PendingModel
from raysponse.service.planning.plan import THREADS
from store.databases import sql
from support.scripted import wait_until


def health(api):
    return api.http.get(api.http.base_url.join("/health"))


def probes(api):
    return [api.http.get(api.http.base_url.join(path)).status_code for path in ("/live", "/health", "/ready")]


def test_a_model_that_cannot_be_fetched_says_why_and_leaves_the_server_healthy_but_not_ready(api, monkeypatch):
    assert probes(api) == [200, 200, 200]
    late = PendingModel("late", ModelStatus("failed", error="It is gated."), aliases=["claude-*"])
    monkeypatch.setitem(api.service.pending, "late", late)
    assert probes(api) == [200, 200, 503]
    states = {card["id"]: card["status"]["state"] for card in api.http.get("/models").json()["data"]}
    assert states == dict.fromkeys(["capable", "plain", *api.service.encoders.served], "ready") | {"late": "failed"}
    assert api.sdk.models.retrieve("late").status == {
        "state": "failed",
        "phase": None,
        "progress": None,
        "error": "It is gated.",
    }
    refused = api.post(model="claude-opus")
    assert (refused.status_code, refused.json()["error"]["message"][-12:]) == (503, "It is gated.")
    assert api.post().status_code == 200


def test_a_store_that_does_not_answer_is_unhealthy(api):
    url = str(api.service.database.url)
    sql(url, "ALTER TABLE upgrades RENAME TO away")
    try:
        reply = health(api)
        assert probes(api) == [200, 503, 503]
    finally:
        sql(url, "ALTER TABLE away RENAME TO upgrades")
    assert reply.status_code == 503 and "The store can't be reached." in reply.text
    assert health(api).status_code == 200


def test_an_ingress_whose_threads_are_all_taken_is_unhealthy(api, monkeypatch):
    monkeypatch.setattr(service, "HEALTH_S", 0.1)
    taken = threading.Barrier(THREADS + 1)
    with ThreadPoolExecutor(THREADS) as pool:
        for tenant in range(THREADS):
            pool.submit(api.call, api.service.off_loop(str(tenant), taken.wait, 30))
        wait_until(lambda: taken.n_waiting == THREADS)
        reply = health(api)
        taken.wait()
    assert reply.status_code == 503 and "too busy" in reply.text
