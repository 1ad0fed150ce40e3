"""The real API, service and engine on a real socket, over a model that says what a test tells it to."""

import asyncio
import pickle
import socket
import threading
import time
from contextlib import contextmanager

import httpx
import openai
import uvicorn

from raysponse.api.app import create_app
from raysponse.api.transport.auth import tenants_by_digest
from raysponse.engine.engine import Engine
from raysponse.service.models.parser_client import parse_batch
from raysponse.service.models.served_model import ServedModel
from raysponse.service.service import Service
from raysponse.store.database import Database
from raysponse.store.encryption import Cipher
from raysponse.store.migrate import migrate
from raysponse.store.url import parse_url
from support.checkpoints import CAPABLE, PLAIN, write_checkpoint
from support.encoders import default_encoders
from support.runner import ScriptedRunner
from support.wire import read_events

TEMPLATES = {"capable": CAPABLE, "plain": PLAIN}


async def parse_elsewhere(batch):
    return pickle.loads(pickle.dumps(await parse_batch(pickle.loads(pickle.dumps(batch)))))


class Scripted:
    def __init__(self, url, runner, engine, service, loop):
        self.service = service
        self.loop = loop
        self.runner, self.engine, self.say = runner, engine, runner.say
        self.http = httpx.Client(base_url=f"{url}/v1", timeout=30)
        self.sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)

    @property
    def prompt(self):
        return self.runner.tokenizer.decode(self.runner.job.prompt, skip_special_tokens=False)

    def call(self, coroutine):
        """Runs it on the server's event loop."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def post(self, path="/responses", **fields):
        return self.http.post(path, json={"model": "capable", "input": "Hi", **fields})

    def create(self, path="/responses", **fields):
        reply = self.post(path, **fields)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def stream(self, **fields):
        return list(read_events(self.post(stream=True, **fields)))


@contextmanager
def scripted_server(folder, store_url=None, keys=(), runner=None, encoders=None):
    """Unless `encoders` names others, it has the real embedder and reranker of `support.encoders`."""
    listener, runner, started = socket.create_server(("127.0.0.1", 0)), runner or ScriptedRunner(), {}
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each request waits 40 ms for an ACK.

    async def serve():
        engine = Engine(runner, runner.tokenizer, max_sequences=64)
        models = [
            ServedModel(name, write_checkpoint(folder / name, text), engine.generate)
            for name, text in TEMPLATES.items()
        ]
        await migrate(database := Database(parse_url(store_url or f"sqlite:///{folder}/store.db")))
        served_encoders = default_encoders() if encoders is None else encoders
        service = Service(models, parse_elsewhere, Cipher(["a key for tests"]), database, encoders=served_encoders)
        service.start()
        server = uvicorn.Server(uvicorn.Config(create_app(service, tenants_by_digest(keys)), log_config=None))
        started.update(loop=asyncio.get_running_loop(), server=server, engine=engine, service=service)
        await server.serve([listener])
        await service.drain(0)
        engine.close()
        await database.engine.dispose()

    thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
    thread.start()
    wait_until(lambda: started and started["server"].started)
    try:
        yield Scripted(
            f"http://127.0.0.1:{listener.getsockname()[1]}",
            runner,
            started["engine"],
            started["service"],
            started["loop"],
        )
    finally:
        started["server"].should_exit = True
        thread.join()


def wait_until(condition, timeout_s=30, pause_s=0.02):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(pause_s)
