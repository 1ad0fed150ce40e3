"""`raysponse serve` as a user runs it: its own process, its own Ray, a real port."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import psutil
import yaml

from raysponse.deployments.cli.serve_file import IMPORT_PATH
from support.scripted import wait_until

RAYSPONSE = str(Path(sys.executable).with_name("raysponse"))
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE_S = 300  # Only a failure takes this long, however busy the machine is.


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def environment(folder):
    return os.environ | {"XDG_STATE_HOME": str(folder / "state"), "XDG_DATA_HOME": str(folder / "data")}


def write_config(folder, **args):
    application = {"name": "raysponse", "import_path": IMPORT_PATH, "args": args}
    (folder / "config.yaml").write_text(yaml.safe_dump({"applications": [application]}))
    return "config.yaml"


class Server:
    def __init__(self, folder, *arguments):
        port = free_port()
        self.log = folder / "server.log"
        self.url = f"http://127.0.0.1:{port}"
        self.sdk = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)
        with self.log.open("w") as log:
            command = [RAYSPONSE, "serve", *arguments, "--port", str(port)]
            self.process = subprocess.Popen(
                command, cwd=folder, env=environment(folder), stdout=log, stderr=log, start_new_session=True
            )

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def replicas(self, deployment):
        found = []
        for process in self.descendants():
            with suppress(psutil.Error):
                if f"ServeReplica:raysponse:{deployment}" in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def interrupt(self):
        """Ctrl-C, which a terminal sends to the whole group."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(PATIENCE_S)


@contextmanager
def served(folder, *arguments):
    server = Server(folder, *arguments)
    try:
        wait_until(lambda: "API:" in server.log.read_text() or server.process.poll() is not None, timeout_s=500)
        assert server.process.poll() is None, server.log.read_text()
        yield server
    finally:
        server.interrupt()
