"""A server with a key and two ingress replicas, which the last test kills."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import psutil
import pytest
from websockets.exceptions import InvalidStatus

from support.cluster import SMALL_MODEL, served, write_config
from support.nodes import lives
from support.scripted import scripted_server, wait_until

KEY = "a-very-secret-key"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("durable")
    config = write_config(folder, models=[{"model": SMALL_MODEL}], ingress={"autoscaling": {"min_replicas": 2}})
    with served(folder, "--config", config, "--api-key", KEY, "--store", "sqlite:///kept.db") as running:
        running.sdk.api_key = KEY
        yield running


def test_a_chain_goes_on_through_either_ingress(server):
    previous = None
    sizes = []
    for _ in range(6):
        reply = server.sdk.responses.create(input="Hi", previous_response_id=previous, max_output_tokens=2)
        previous = reply.id
        sizes.append(reply.usage.input_tokens)
    assert (len(server.replicas("ingress")), sorted(set(sizes))) == (2, sizes)


def test_a_websocket_needs_the_key_too(server):
    with pytest.raises(InvalidStatus, match="401"), server.sdk.with_options(api_key="wrong").responses.connect():
        pass


def test_the_key_is_in_no_command_line_or_log(server):
    lines = [" ".join(one.cmdline()) for one in (psutil.Process(server.process.pid), *server.descendants())]
    assert [text for text in (*lines, server.log.read_text()) if KEY in text] == []


def test_sigkill_of_the_launcher_leaves_no_process_and_loses_no_answered_response(server, tmp_path):
    answered = []

    def ask_until_it_dies():
        with suppress(openai.APIError):
            for _ in range(500):
                answered.append(server.sdk.responses.create(input="Hi", max_output_tokens=1))

    with ThreadPoolExecutor(8) as pool:
        for _ in range(8):
            pool.submit(ask_until_it_dies)
        wait_until(lambda: len(answered) >= 60)
        pids = [process.pid for process in server.descendants()]
        server.process.kill()
        wait_until(lambda: not any(map(lives, pids)), timeout_s=10)
    with scripted_server(tmp_path, f"sqlite:///{server.log.with_name('kept.db')}", [KEY]) as successor:
        successor.sdk.api_key = KEY
        assert [successor.sdk.responses.retrieve(one.id) for one in answered] == answered
