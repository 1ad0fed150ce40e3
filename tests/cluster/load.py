"""Clients that keep asking each worker for streams and background replies, and note what became of each."""

import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle

import httpx

from cluster.hosts import ADDRESSES
from cluster.recipe import WORKERS
from support.reciter import REQUESTS, gist
from support.scripted import wait_until
from support.wire import final_of, read_events

SILENCE_S = 60  # Keep-alive events come far more often.
BACKGROUND_S = 180
CLIENTS = 2  # Of each way to ask, at each worker.


@dataclass
class Call:
    way: str
    worker: str
    began: float
    ended: float | None = None
    fault: str | None = None


class Api:
    def __init__(self, key):
        headers = {"authorization": f"Bearer {key}"}
        self._http = httpx.Client(headers=headers, timeout=httpx.Timeout(SILENCE_S, connect=3), trust_env=False)

    def stream(self, worker, kind):
        request = REQUESTS[kind] | {"seed": 1, "stream": True}
        with self._http.stream("POST", _url(worker), json=request) as reply:
            return final_of(list(read_events(reply)))

    def background(self, worker, kind):
        """As an SDK behind a load balancer: what gets no answer is sent again, to the next worker."""
        workers = cycle(sorted(WORKERS, key=lambda name: name != worker))
        deadline = time.monotonic() + BACKGROUND_S

        def answer(method, path="", **options):
            nonlocal worker
            while True:
                assert time.monotonic() < deadline, "The background reply never ended."
                with suppress(httpx.TransportError):
                    reply = self._http.request(method, _url(worker) + path, timeout=5, **options)
                    if reply.status_code < 500:
                        return reply.raise_for_status().json()
                worker = next(workers)
                time.sleep(0.5)

        request = REQUESTS[kind] | {"seed": 1, "background": True}
        response = answer("POST", json=request, headers={"Idempotency-Key": uuid.uuid4().hex})
        while response["status"] in ("queued", "in_progress"):
            time.sleep(0.5)
            response = answer("GET", f"/{response['id']}")
        return response


class Load:
    """Runs while its `with` block does, and then waits for the calls that are under way."""

    def __init__(self, api, expected):
        self.calls = []
        self._api = api
        self._expected = expected
        self._done = threading.Event()
        self._pool = ThreadPoolExecutor(2 * CLIENTS * len(WORKERS))

    def __enter__(self):
        clients = [(way, worker) for way in ("stream", "background") for worker in WORKERS] * CLIENTS
        self._clients = [self._pool.submit(self._ask, *client, number) for number, client in enumerate(clients)]
        time.sleep(1.5)  # Each is then within its first reply.
        return self

    def __exit__(self, *_):
        self._done.set()
        self._pool.shutdown()
        for client in self._clients:
            client.result()
        self._print_summary()

    def wait_for_replies(self, worker):
        """Until all that is under way at a worker has ended, and it has answered a new call of each way."""
        now = time.monotonic()

        def has_answered():
            calls = [call for call in self.calls if call.worker == worker]
            new_ways = {call.way for call in calls if call.began > now and call.ended}
            return len(new_ways) == 2 and all(call.ended for call in calls if call.began <= now)

        wait_until(has_answered, BACKGROUND_S, pause_s=0.2)

    def faults(self, lost_worker=None):
        """Only streams that went to a lost worker may break."""
        return [call for call in self.calls if call.fault and (call.way, call.worker) != ("stream", lost_worker)]

    def slowest_s(self, way, worker):
        calls = [call for call in self.calls if (call.way, call.worker) == (way, worker) and not call.fault]
        return max((call.ended - call.began for call in calls if call.ended), default=0)

    def _ask(self, way, worker, number):
        kinds = list(REQUESTS)
        last_fault = None
        while not self._done.is_set():
            number += 1
            kind = kinds[number % len(kinds)]
            call = Call(way, worker, time.monotonic())
            self.calls.append(call)
            try:
                response = getattr(self._api, way)(worker, kind)
                assert gist(response) == self._expected[kind], (response["status"], response["error"])
            except Exception as error:
                call.fault = repr(error)[:300]
            call.ended = time.monotonic()
            if call.fault not in (None, last_fault):
                print(f"{time.strftime('%X')} {way} at {worker}, after {call.ended - call.began:.0f} s: {call.fault}")
            last_fault = call.fault
            if call.fault:
                time.sleep(5)

    def _print_summary(self):
        for way, worker in sorted({(call.way, call.worker) for call in self.calls}):
            calls = [call for call in self.calls if (call.way, call.worker) == (way, worker)]
            right = sum(not call.fault for call in calls)
            print(
                f"{way} at {worker}: {right} of {len(calls)} right, the slowest in {self.slowest_s(way, worker):.0f} s"
            )


def _url(worker):
    return f"http://{ADDRESSES[worker]}:8000/v1/responses"
