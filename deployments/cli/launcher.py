"""Runs a Serve config on a Ray of its own, and leaves no process behind."""

import asyncio
import logging
import math
import signal
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType

import psutil
import ray
from ray import serve
from ray.serve._private.api import serve_start  # What `serve run` calls; no public function takes a whole config.
from ray.serve._private.constants import SERVE_DEFAULT_APP_NAME
from ray.serve.config import gRPCOptions
from ray.serve.schema import DeploymentStatusOverview, ServeDeploySchema
from rich.console import Console

from raysponse.core.errors import StartupError
from raysponse.core.progress import PROGRESS
from raysponse.core.source.model_source import ModelSource
from raysponse.core.wire import JsonDict

from ..config.schema import AppConfig, ModelConfig
from ..config.tasks import with_task
from ..config.vllm import check_source
from ..ingress import INGRESS
from ..lifecycle.reports import timings
from ..lifecycle.retries import through_outages
from ..remote import reason
from .preflight import check_address, check_installation, check_memory, check_vllm, checked_apps
from .serve_file import our_applications
from .watchdog import start_watchdog

DASHBOARD_PORT = 8265
OBJECT_STORE_BYTES = 256 << 20  # Jobs and chunks travel by gRPC. Ray's default would claim a third of the memory.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
OUTAGE_S = 60  # How long a start waits for the store, the hub or a bucket.
SAME_SIGNAL_S = 0.05
SIGNAL_CHECK_S = 0.2
LAST_EVENTS_S = 0.3  # For them to pass through the proxy.
DRAIN_MARGIN_S = 3  # Beyond `drain_s`, a replica that has not answered is given up.


def launch(document: JsonDict, console: Console) -> None:
    """Serve until a stop signal comes."""
    PROGRESS.begin("checking the config and the store", began_at=psutil.Process().create_time())
    apps = _apps_by_name(document)
    config = ServeDeploySchema.model_validate(document)
    host = config.http_options.host
    port = config.http_options.port
    for name, app in apps.items():
        through_outages(check_installation, console.print, OUTAGE_S)(name, app, host)
    check_address(host, port)
    PROGRESS.begin("fetching files")
    _fetch_models([model for app in apps.values() for model in app.models], console)
    watchdog = start_watchdog()
    try:
        dashboard = _start(config, console)
        PROGRESS.begin("starting replicas")
        _wait_until_running(config, console)
        console.print(f"Started in {timings(PROGRESS.finish())}.")
        console.print(f"Dashboard: http://{dashboard}  (its token is in {Path.home() / '.ray' / 'auth_token'})")
        url_host = f"[{host}]" if ":" in host else host
        console.print(f"API:       http://{url_host}:{port}/v1")
        with suppress(KeyboardInterrupt):
            while True:
                time.sleep(SIGNAL_CHECK_S)  # Not `pause`, which misses a signal that one of Ray's threads gets.
        console.print("Stopping, once running replies have ended. A second signal stops at once.")
        _drain(apps, console)
    except KeyboardInterrupt:
        console.print("Stopping")
    finally:
        _stop()
        watchdog.wait()


def _apps_by_name(document: JsonDict) -> dict[str, AppConfig]:
    apps = checked_apps(document)
    names = [application.get("name", SERVE_DEFAULT_APP_NAME) for application in our_applications(document)]
    return dict(zip(names, apps, strict=True))


def _fetch_models(models: list[ModelConfig], console: Console) -> None:
    warm = []
    for model in models:
        check_vllm(model)
        console.print(f"Fetching {model.model}")
        fetch = through_outages(ModelSource.fetch, console.print, OUTAGE_S)
        source = fetch(model.model, model.revision, weights=model.warm_replicas > 0)
        check_source(model, source)
        detected = with_task(model, source)
        if model.warm_replicas:
            warm.append((detected, source))
    check_memory(warm)


def _start(config: ServeDeploySchema, console: Console) -> str:
    console.print("Starting Ray")
    PROGRESS.begin("starting Ray")
    interrupt = _Interrupt()
    _on_stop_signals(interrupt)
    context = ray.init(
        namespace="serve",
        dashboard_port=_dashboard_port(),
        object_store_memory=OBJECT_STORE_BYTES,
        logging_level=logging.ERROR,
    )
    _on_stop_signals(interrupt)  # Ray has put its own in place.
    PROGRESS.begin("starting Serve")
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
            deployments = {}
            for app in applications:
                deployments.update(app.deployments)
            failures = [one.message for one in deployments.values() if _has_failed(one)]
            failures += [app.message for app in applications if app.status == "DEPLOY_FAILED"]
            if failures:
                raise StartupError(reason(failures[0]))  # A deployment's message says more than its application's.
            for name, deployment in deployments.items():
                line = f"{name}: {_state_of(deployment)}"
                if line not in shown:
                    console.print(line)
                    shown.add(line)
            if sum(app.status == "RUNNING" for app in applications) == len(config.applications):
                return
            time.sleep(0.2)


def _state_of(deployment: DeploymentStatusOverview) -> str:
    if deployment.status != "HEALTHY":
        return "loading"
    return "ready" if deployment.replica_states else "asleep until its first request"


def _has_failed(deployment: DeploymentStatusOverview) -> bool:
    """Serve would try a replica that has refused to start twice more."""
    return deployment.status == "DEPLOY_FAILED" or "StartupError: " in deployment.message


def _drain(apps: dict[str, AppConfig], console: Console) -> None:
    """Have every ingress replica end its replies. Ray's processes block SIGINT, so they outlive a terminal's Ctrl-C."""

    async def drain(name: str, timeout_s: float) -> None:
        try:
            if serve.status().applications[name].deployments[INGRESS].replica_states:
                await serve.get_deployment_handle(INGRESS, name).broadcast("drain", timeout_s).results_async()
        except Exception as error:
            console.print(f"The application {name} could not be drained ({type(error).__name__}).")

    async def drain_all() -> None:
        await asyncio.gather(*(drain(name, app.drain_s) for name, app in apps.items()))
        await asyncio.sleep(LAST_EVENTS_S)

    # On a thread, so that neither a stuck replica nor Ray's own code can hold up a second signal.
    thread = threading.Thread(target=asyncio.run, args=[drain_all()], daemon=True)
    thread.start()
    thread.join(max(app.drain_s for app in apps.values()) + DRAIN_MARGIN_S)


def _stop() -> None:
    _on_stop_signals(signal.SIG_IGN)  # A further signal must not cut the clean-up short.
    descendants = psutil.Process().children(recursive=True)
    ray.shutdown()
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(descendants, timeout=5)


class _Interrupt:
    """A signal handler that raises KeyboardInterrupt.

    Two signals in one instant count as one, since a wrapper may pass on a Ctrl-C that the terminal also sent us.
    """

    def __init__(self) -> None:
        self._last_at = -math.inf

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if time.monotonic() - self._last_at > SAME_SIGNAL_S:
            self._last_at = time.monotonic()
            raise KeyboardInterrupt


def _on_stop_signals(handler: "signal._HANDLER") -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, handler)
