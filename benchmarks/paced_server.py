"""Runs paced.py's application on a Ray of its own."""

import multiprocessing
import os
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import psutil
from client import Json
from rich.console import Console

from raysponse.deployments.cli.ray_environment import local_ray_environment

IMPORT_PATH = "paced:build"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # For its tokenizer and template.


@contextmanager
def paced_server(models: list[Json], deployments: Sequence[Json] = ()) -> Iterator[tuple[str, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    application = {"import_path": IMPORT_PATH, "args": {"models": models}, "deployments": list(deployments)}
    document = {"http_options": {"host": "127.0.0.1", "port": port}, "applications": [application]}
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=(document, folder))
        process.start()
        try:
            while not _is_up(url):
                if not process.is_alive():
                    raise SystemExit("The server did not start.")
                time.sleep(1)
            time.sleep(10)  # Replicas may still be loading.
            yield url, psutil.Process(process.pid)
        finally:
            process.terminate()
            process.join()


def _serve(document: Json, folder: str) -> None:
    os.environ["RAYSPONSE_DATA_DIR"] = folder
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    os.environ.update(local_ray_environment())
    from raysponse.deployments.cli import serve_file
    from raysponse.deployments.cli.launcher import launch

    serve_file.IMPORT_PATH = IMPORT_PATH  # The launcher then takes this application for its own.
    launch(document, Console(stderr=True))


def _is_up(url: str) -> bool:
    try:
        urlopen(f"{url}/health").close()
    except OSError:
        return False
    return True
