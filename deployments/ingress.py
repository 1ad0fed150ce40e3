"""An ingress replica: the API, with Ray handles behind it."""

import gc
from functools import partial

from fastapi import FastAPI
from ray import serve
from ray.serve.context import _get_global_client

from raysponse.api.app import create_app
from raysponse.core.errors import StartupError
from raysponse.core.logs import logger
from raysponse.core.tasks import detach
from raysponse.core.wire import JsonDict
from raysponse.formats.registry import REGISTRY
from raysponse.media.limits import MediaLimits
from raysponse.service.service import Service
from raysponse.service.state.encryption import Cipher
from raysponse.service.state.retention import keep_sweeping
from raysponse.service.tools.mcp_client import McpClient
from raysponse.store.database import Database
from raysponse.store.migrate import migrate

from . import remote
from .config.installation import Installation
from .config.schema import AppConfig, UserConfig
from .config.validation import validated
from .metrics import MetricsMonitor
from .remote import Handle
from .replica import show_logs
from .served_models import ServedModels


@serve.ingress()
class IngressReplica:
    _service: Service | None = None

    async def __init__(  # type: ignore[misc]
        self, config: AppConfig, installation: Installation, models: list[Handle], parser: Handle
    ) -> None:
        show_logs()
        REGISTRY.load(config.plugins, installation.plugins)
        await migrate(database := Database(installation.store))
        detach(keep_sweeping(database, config.retention_days))
        self._config = config
        self._models = ServedModels(config, models)
        parse = partial(remote.parse, parser.options(method_name="parse"))
        cipher = Cipher(installation.encryption_keys)
        served = self._models.all
        limits = MediaLimits(**config.media.model_dump())
        mcp = McpClient(config.mcp_servers, config.mcp_timeout_s)
        self._service = Service(served, parse, cipher, database, MetricsMonitor(), config.replica_wait_s, limits, mcp)
        self._app = create_app(self._service, installation.tenants)
        client = _get_global_client()
        assert client
        for warning in installation.warnings(str(client.http_config.host)):
            logger.warning(warning)
        gc.freeze()  # A full collection of all that is loaded would stall every stream for 50 ms.

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def reconfigure(self, user_config: JsonDict | None) -> None:
        try:
            wanted = validated(UserConfig, user_config or {}).defaults_for(self._config)
            self._models.set_defaults(wanted)
        except StartupError as error:  # Raising would have Serve stop every ingress replica.
            logger.error("The new user_config was not applied. %s", error)

    async def __del__(self) -> None:
        if self._service:  # Serve has drained the requests, and doesn't know of background runs.
            await self._service.runs.drain()
