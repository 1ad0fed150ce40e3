"""SIGTERM drains. Of the two applications, one waits two seconds for its replies and one far longer."""

import httpx
import pytest
import yaml

from raysponse.deployments.cli.serve_file import IMPORT_PATH
from support.cluster import SMALL_MODEL, served
from support.nodes import lives
from support.scripted import wait_until
from support.wire import read_events

DRAIN_S = {"hasty": 2, "patient": 300}


@pytest.fixture
def server(tmp_path):
    applications = []
    for name, drain_s in DRAIN_S.items():
        args = {"models": [{"model": SMALL_MODEL, "threads": 1}], "drain_s": drain_s}
        applications.append({"name": name, "route_prefix": f"/{name}", "import_path": IMPORT_PATH, "args": args})
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"applications": applications}))
    with served(tmp_path, "--config", "config.yaml") as running:
        yield running


def test_sigterm_lets_replies_finish_ends_the_rest_and_yields_to_a_second_signal(server):
    def body(tokens):
        return {"input": "Hi", "ignore_eos": True, "max_output_tokens": tokens, "stream": True}

    def stream(app, tokens):
        with httpx.stream("POST", f"{server.url}/{app}/v1/responses", json=body(tokens), timeout=120) as reply:
            yield from read_events(reply)

    def is_refusing():
        return httpx.post(f"{server.url}/patient/v1/responses", json=body(1), timeout=120).status_code == 503

    endless = stream("patient", 8000)
    too_long = stream("hasty", 8000)
    short = stream("patient", 100)
    for events in (endless, too_long, short):
        next(events)
    pids = [process.pid for process in server.descendants()]

    server.process.terminate()
    wait_until(is_refusing)
    assert [event["type"] for event in too_long][-2:] == ["error", "response.failed"]
    assert list(short)[-1]["response"]["usage"]["output_tokens"] == 100
    assert server.process.poll() is None

    assert server.interrupt() == 0
    assert list(filter(lives, pids)) == []
