"""Time `raysponse serve` from the command to its first token, and print the phases that it logs.

    python benchmarks/cold_start.py
    python benchmarks/cold_start.py --asleep --raysponse ../release/.venv/bin/raysponse

With --asleep the model has no replica at the start, and the time runs from the request that wakes it.
The weights must have been downloaded. They are read once beforehand, so that the disk decides nothing.
"""

import argparse
import json
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from huggingface_hub import snapshot_download

PHASES = re.compile(r"(?:A replica of \S+ started|Started) in .*")


def read_weights(model: str) -> None:
    patterns = ["*.safetensors"]
    folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=patterns, local_files_only=True)
    for file in Path(folder).glob(*patterns):
        with file.open("rb") as weights:
            while weights.read(1 << 24):
                pass


def write_config(folder: Path, model: str, is_asleep: bool) -> Path:
    entry = {"model": model, "autoscaling": {"min_replicas": 0 if is_asleep else 1}}
    args = {"models": [entry], "store": f"sqlite:///{folder}/store.db"}
    application = {"name": "raysponse", "import_path": "raysponse.deployments.graph:build", "args": args}
    (folder / "config.yaml").write_text(json.dumps({"applications": [application]}))
    return folder / "config.yaml"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def ask(port: int) -> None:
    body = json.dumps({"input": "Hi", "max_output_tokens": 1}).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/responses", body, {"content-type": "application/json"}
    )
    urllib.request.urlopen(request).close()


def main(arguments: argparse.Namespace, folder: Path) -> None:
    read_weights(arguments.model)
    config = write_config(folder, arguments.model, arguments.asleep)
    port = free_port()
    log = folder / "server.log"
    started = time.perf_counter()
    with log.open("w") as output:
        command = [arguments.raysponse, "serve", "--config", config, "--port", str(port)]
        server = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        while "API:" not in log.read_text():
            if server.poll() is not None:
                raise SystemExit(log.read_text())
            time.sleep(0.05)
        listening = time.perf_counter()
        ask(port)
        answered = time.perf_counter()
    finally:
        server.send_signal(signal.SIGINT)
        server.wait()
    print(*PHASES.findall(log.read_text()), sep="\n")
    print(f"From the command to the API: {listening - started:.1f} s")
    print(f"From the request to its token: {answered - listening:.1f} s")
    print(f"In all: {answered - started:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--raysponse", default=Path(sys.executable).with_name("raysponse"), help="the command to time")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--asleep", action="store_true", help="time the waking of a sleeping model")
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args(), Path(temporary))
