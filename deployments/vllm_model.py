"""A model replica whose engine is vLLM."""

import asyncio
import os
from dataclasses import replace

from raysponse.backend.vllm.arguments import ENVIRONMENT, engine_arguments, own_sampler_setup
from raysponse.backend.vllm.engine import VllmEngine
from raysponse.core.engine_options import EngineOptions
from raysponse.core.logs import logger
from raysponse.core.source.model_source import ModelSource

from .config.lora import Adapter
from .config.schema import ModelConfig
from .config.vllm import check_installed, check_source, has_first_runner
from .model import ModelReplica


class VllmReplica(ModelReplica):
    """Starts vLLM with the model's adapters, in place of the native engine."""

    _vllm: VllmEngine | None = None

    async def start(self, config: ModelConfig, source: ModelSource, options: EngineOptions) -> VllmEngine:
        check_installed()
        check_source(config, source)
        further = config.vllm_args
        if config.sampler == "raysponse":
            sampler_arguments, variables = own_sampler_setup(has_first_runner())
            further = further | sampler_arguments
            os.environ.update(variables)
        os.environ.update(ENVIRONMENT)
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        from raysponse.backend.vllm.client import Client  # vLLM reads some variables when it is imported.

        adapters = {name: await asyncio.to_thread(Adapter.fetch, origin) for name, origin in config.adapters.items()}
        self._revisions |= {name: self._revisions[""] + adapter.fingerprint for name, adapter in adapters.items()}
        context_tokens = min(source.context_tokens, options.context_tokens or source.context_tokens)
        options = replace(options, context_tokens=context_tokens)
        ranks = [adapter.rank for adapter in adapters.values()]
        arguments = engine_arguments(source.folder, options, ranks, config.tensor_parallel, further)
        folders = {name: adapter.folder for name, adapter in adapters.items()}
        client = await asyncio.to_thread(Client, arguments, folders, options.device)
        await client.load_adapters()
        logger.info("%s runs on vLLM, with %s sampler.", config.served_name, "our" if client.has_own_sampler else "its")
        self._vllm = VllmEngine(client, source.load_tokenizer())
        return self._vllm

    def __del__(self) -> None:
        if self._vllm:
            self._vllm.close()
