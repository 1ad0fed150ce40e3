"""Runs a Serve config on a Ray of its own, and leaves no process behind."""

import logging
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import ray
from ray import serve
from ray.serve._private.api import serve_start  # What `serve run` calls; no public function takes a whole config.
from ray.serve.config import gRPCOptions
from ray.serve.schema import ServeDeploySchema
from rich.console import Console

from raysponse.core.errors import StartupError
from raysponse.core.model_source import ModelSource
from raysponse.core.wire import JsonDict

from ..config.installation import Installation
from ..config.schema import AppConfig
from ..remote import reason
from .preflight import check_address, check_memory, check_store, check_vllm

DASHBOARD_PORT = 8265
OBJECT_STORE_BYTES = 256 << 20  # Jobs and chunks travel by gRPC. Ray's default would claim a third of the memory.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def launch(document: JsonDict, apps: Sequence[AppConfig], console: Console) -> None:
    config, models = ServeDeploySchema.model_validate(document), []
    for app in apps:
        check_store(Installation.of(app).store)
        models += app.models
    host, port = config.http_options.host, config.http_options.port
    check_address(host, port)
    fetched = []
    for model in models:
        check_vllm(model)
        console.print(f"Fetching {model.model}")
        fetched.append((model, ModelSource.fetch(model.model, model.revision, weights=model.warm_replicas > 0)))
    check_memory([(model, files) for model, files in fetched if model.warm_replicas])
    try:
        dashboard = _start(config, console)
        _wait_until_running(config, console)
        console.print(f"Dashboard: http://{dashboard}  (its token is in {Path.home() / '.ray' / 'auth_token'})")
        console.print(f"API:       http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        while True:
            signal.pause()
    except KeyboardInterrupt:
        console.print("Stopping")
    finally:
        _stop()


def _start(config: ServeDeploySchema, console: Console) -> str:
    console.print("Starting Ray")
    _on_stop_signals(signal.default_int_handler)
    context = ray.init(
        namespace="serve",
        dashboard_port=_dashboard_port(),
        object_store_memory=OBJECT_STORE_BYTES,
        logging_level=logging.ERROR,
    )
    _on_stop_signals(signal.default_int_handler)  # Ray has put its own in place.
    client = serve_start(
        http_options=config.http_options.model_dump(),
        proxy_location=config.proxy_location,
        grpc_options=gRPCOptions(**config.grpc_options.model_dump()),
        global_logging_config=config.logging_config or {"log_level": "WARNING", "enable_access_log": False},
        global_tracing_config=config.tracing_config,
        controller_options=config.controller_options,
    )
    client.deploy_apps(config)
    return str(context.dashboard_url)


def _dashboard_port() -> int:
    with suppress(OSError), socket.create_server(("127.0.0.1", DASHBOARD_PORT)):
        return DASHBOARD_PORT
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return int(spare.getsockname()[1])


def _wait_until_running(config: ServeDeploySchema, console: Console) -> None:
    shown: set[str] = set()
    with console.status("Loading"):
        while True:
            applications = serve.status().applications.values()
            deployments = {name: one for app in applications for name, one in app.deployments.items()}
            failures = [one.message for one in deployments.values() if one.status == "DEPLOY_FAILED"]
            if failures := failures or [app.message for app in applications if app.status == "DEPLOY_FAILED"]:
                raise StartupError(reason(failures[0]))
            lines = [
                f"{name}: {'ready' if one.status == 'HEALTHY' else 'loading'}" for name, one in deployments.items()
            ]
            for line in lines:
                if line not in shown:
                    console.print(line)
            shown.update(lines)
            if sum(app.status == "RUNNING" for app in applications) == len(config.applications):
                return
            time.sleep(0.5)


def _stop() -> None:
    _on_stop_signals(signal.SIG_IGN)  # An impatient second Ctrl-C must not cut the clean-up short.
    descendants = psutil.Process().children(recursive=True)
    ray.shutdown()
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(descendants, timeout=5)


def _on_stop_signals(handler: "signal._HANDLER") -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, handler)
