"""An ingress replica: the API, with Ray handles behind it."""

import asyncio
import gc
import socket
from functools import partial

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.context import _get_global_client

from raysponse.api.app import create_app
from raysponse.api.transport.origins import BrowserPolicy
from raysponse.core.errors import ApiError, StartupError, TransientStartupError
from raysponse.core.logs import log_failure, logger
from raysponse.core.tasks import detach
from raysponse.core.wire import JsonDict
from raysponse.formats.registry import REGISTRY
from raysponse.media.limits import MediaLimits
from raysponse.service.retrieval.files import Files
from raysponse.service.service import Service
from raysponse.service.state.retention import keep_house
from raysponse.service.tools.mcp_client import McpClient
from raysponse.service.tools.searxng import Searxng
from raysponse.store import apps
from raysponse.store.database import App, Database
from raysponse.store.encryption import Cipher
from raysponse.store.migrate import migrate_with_keys

from . import remote
from .config.installation import Installation, is_loopback
from .config.schema import AppConfig, ModelConfig, UserConfig
from .config.validation import validated
from .encoder import served_encoder
from .lifecycle.retries import through_outages
from .metrics import MetricsMonitor
from .remote import Handle
from .replica import show_logs
from .served_models import ServedModels

INGRESS = "ingress"  # The deployment's name.


@serve.ingress()
class IngressReplica:
    """Opens the store, and serves the API over handles to the models and the parser."""

    _service: Service | None = None

    async def __init__(  # type: ignore[misc]
        self,
        config: AppConfig,
        installation: Installation,
        models: list[Handle],
        encoders: list[tuple[ModelConfig, Handle]],
        parser: Handle,
    ) -> None:
        show_logs()
        host = listening_host()
        installation.check_exposure(host)
        installation.check_replica()
        for warning in installation.warnings(host):
            logger.warning(warning)

        REGISTRY.load(config.plugins, installation.plugins)
        cipher = Cipher(installation.encryption_keys)
        database = await through_outages(_open_store)(config, installation, cipher)
        files = Files(database, config.file_store)
        if config.file_store:
            await files.check()
        self._models = ServedModels(config, models)
        self._service = Service(
            self._models.all,
            partial(remote.parse, parser.options(method_name="parse")),
            cipher,
            database,
            MetricsMonitor(),
            config.replica_wait_s,
            MediaLimits(**config.media.model_dump()),
            McpClient(config.mcp_servers, config.mcp_timeout_s),
            encoders=[served_encoder(model, config, handle) for model, handle in encoders],
            files=files,
            searxng=Searxng(str(config.searxng_url)) if config.searxng_url else None,
        )
        browsers = _browser_policy(config, host)
        self._app = create_app(self._service, installation.tenants, browsers, installation.needs_key(host))
        self._service.start()
        detach(self._models.fetch_pending(self._service.add_model))
        detach(
            keep_house(
                database,
                installation.audience(config),
                config.retention_days,
                config.retention_scope,
                _other_apps_may_start,
            )
        )
        gc.freeze()  # A full collection of all that is loaded would stall every stream for 50 ms.

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def reconfigure(self, user_config: JsonDict | None) -> None:
        try:
            self._models.set_defaults(validated(UserConfig, user_config or {}))
        except StartupError as error:  # Raising would have Serve stop every ingress replica.
            logger.error("The new user_config was not applied. %s", error)

    async def drain(self, timeout_s: float) -> None:
        """Stop admitting, and end every reply within about this time. The launcher calls it before it stops Ray."""
        assert self._service
        await self._service.drain(timeout_s)

    async def __del__(self) -> None:
        if self._service:  # Serve has drained the requests, and doesn't know of background runs.
            await self._service.hand_over()


def listening_host() -> str | None:
    """The address of Serve's proxies, which a later config can't change. None while Serve isn't running."""
    client = _get_global_client(raise_if_no_controller_running=False) if ray.is_initialized() else None
    host: str | None = client.http_config.host if client else None
    return host


async def _open_store(config: AppConfig, installation: Installation, cipher: Cipher) -> Database:
    app = App(serve.get_replica_context().app_name, ray.get_runtime_context().get_session_name(), installation.id)
    database = Database(installation.store, app)
    await migrate_with_keys(database, cipher, installation.lost_key_ids, installation.audience(config))
    try:
        await database.write(apps.register, app, config.retention_days, cipher.key_ids[0])
    except ApiError as error:
        raise TransientStartupError(error.message) from None
    return database


def _browser_policy(config: AppConfig, host: str | None) -> BrowserPolicy:
    own_names = [name.lower() for name in (host, socket.gethostname()) if name]
    return BrowserPolicy(config.allowed_origins, [*config.allowed_hosts, *own_names], not is_loopback(host))


async def _other_apps_may_start() -> bool:
    """Whether the cluster has an application whose ingress, if it has one, has yet to open its store."""
    try:
        status = await asyncio.to_thread(serve.status)
    except Exception as error:
        log_failure("Serve's status could not be read", error)
        return True
    for application in status.applications.values():
        ingress = application.deployments.get(INGRESS)
        if not application.deployments or (ingress and "RUNNING" not in ingress.replica_states):
            return True
    return False
