"""Servers whose models sleep, and their end. A model that no node has room for gives a reply that never ends."""

import httpx
import pytest

from support.cluster import PATIENCE_S, SMALL_MODEL, served, write_config
from support.nodes import lives
from support.scripted import wait_until
from support.wire import final_of, read_events

pytestmark = pytest.mark.ray

ASLEEP = {"model": SMALL_MODEL, "threads": 1, "draft": "none", "autoscaling": {"min_replicas": 0}}
HOMELESS = ASLEEP | {"name": "homeless", "ray_actor_options": {"resources": {"nowhere": 1}}}
PLUGIN = """
from raysponse.plugins import *

@parser_named("shout")
class Shout:
    def __init__(self, tools):
        self.text = ""

    def feed(self, text, finish):
        self.text += text.upper()
        return [Open("message"), Append(self.text), Close()] if finish else []
"""


def begun_stream(server, model, **fields):
    def events():
        body = {"model": model, "input": "What is the capital of France?", "stream": True, **fields}
        with httpx.stream("POST", f"{server.url}/v1/responses", json=body, timeout=PATIENCE_S) as reply:
            yield from read_events(reply)

    stream = events()
    return next(stream), stream


def test_sigterm_lets_a_model_wake_and_answer_through_its_plugin_and_yields_to_a_second_signal(tmp_path):
    (tmp_path / "shout.py").write_text(PLUGIN)
    models = [ASLEEP | {"name": "shout", "tool_parser": "shout"}, HOMELESS]
    config = write_config(tmp_path, models=models, plugins=["shout.py"], drain_s=2 * PATIENCE_S)
    with served(tmp_path, "--config", config) as server:
        _, endless = begun_stream(server, "homeless")
        first, short = begun_stream(server, "shout", temperature=0, max_output_tokens=6)
        server.process.terminate()
        wait_until(lambda: httpx.get(f"{server.url}/health", timeout=PATIENCE_S).status_code == 503, PATIENCE_S, 0.25)
        assert httpx.post(f"{server.url}/v1/responses", json={"input": "Hi"}, timeout=PATIENCE_S).status_code == 503
        assert final_of([first, *short])["output"][0]["content"][0]["text"] == "THE CAPITAL OF FRANCE IS PARIS"
        assert server.process.poll() is None

        pids = [process.pid for process in server.descendants()]
        assert (server.interrupt(), list(filter(lives, pids))) == (0, [])
        endless.close()


def test_ctrl_c_ends_the_replies_that_take_too_long_and_leaves_no_process(tmp_path):
    with served(tmp_path, "--config", write_config(tmp_path, models=[HOMELESS], drain_s=0.5)) as server:
        assert "model-homeless: asleep until its first request" in server.log.read_text()
        _, endless = begun_stream(server, "homeless")
        waiting = {"state": "starting", "phase": "waiting for a node with room", "progress": None, "error": None}
        wait_until(lambda: server.sdk.models.retrieve("homeless").status == waiting, PATIENCE_S, 0.25)

        pids = [process.pid for process in server.descendants()]
        assert (server.interrupt(), list(filter(lives, pids))) == (0, [])
        assert [event["type"] for event in endless][-2:] == ["error", "response.failed"]
