"""What can be found wrong before Ray starts, each in one sentence."""

import asyncio
import shutil
import socket
from dataclasses import replace

from ray.serve.schema import ServeDeploySchema

from raysponse.core.errors import StartupError
from raysponse.core.free_memory import free_host_memory
from raysponse.core.source.model_source import ModelSource
from raysponse.core.wire import JsonDict
from raysponse.service.defaults.resolve import check_defaults
from raysponse.store.database import App, Database
from raysponse.store.encryption import Cipher
from raysponse.store.migrate import migrate_with_keys

from ..config.installation import Installation
from ..config.lora import Adapter
from ..config.nodes import read_here
from ..config.schema import AppConfig, ModelConfig, UserConfig
from ..config.validation import validated
from ..config.vllm import check_installed
from .serve_file import IMPORT_PATH, our_applications

GIB = 1 << 30
RAY_BYTES = 3 * GIB // 2
REPLICA_BYTES = GIB // 2
LEAST_SHARES = {None: 1, "int8": 0.5, "int4": 0.28}  # Of a file of 16 bits, in memory.


def checked_apps(document: JsonDict) -> list[AppConfig]:
    """The `args` of each of our applications in a config, once all of it has been validated."""
    validated(ServeDeploySchema, document)
    apps = []
    for application in our_applications(document):
        app = validated(AppConfig, application["args"])
        app.check()
        for deployment in application.get("deployments", []):
            if deployment.get("user_config"):
                for defaults in validated(UserConfig, deployment["user_config"]).defaults_for(app):
                    check_defaults(defaults)
        apps.append(app)
    if not apps:
        raise StartupError(f"The config has no application with `args` and `import_path: {IMPORT_PATH}`.")
    return apps


def check_address(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        cause = str(error.strerror).split(" (")[0].lower()
        raise StartupError(
            f"Can't listen on port {port} of {host} ({cause}); choose another --port or --host."
        ) from None


def check_installation(name: str, app: AppConfig, host: str) -> None:
    """The keys and the store. No encryption key is made yet, so that a lost one is never replaced."""
    installation = Installation.from_settings(app, read_here(makes_key=False))
    installation.check_exposure(host)
    asyncio.run(_check_store(name, app, installation))


async def _check_store(name: str, app: AppConfig, installation: Installation) -> None:
    database = Database(installation.store, App(name, installation_id=installation.id))
    try:
        cipher = Cipher(installation.encryption_keys)
        await migrate_with_keys(database, cipher, installation.lost_key_ids, installation.audience(app))
    finally:
        await database.engine.dispose()


def check_vllm(model: ModelConfig) -> None:
    if model.engine == "vllm":
        check_installed()
    for source in model.adapters.values():
        Adapter.fetch(source)


def host_bytes(*replicas: tuple[int, int]) -> int:
    """What Ray and some replicas need before their caches, from each model's count and the size of its weights."""
    return RAY_BYTES + sum(count * (weight_bytes + REPLICA_BYTES) for count, weight_bytes in replicas)


def check_memory(models: list[tuple[ModelConfig, ModelSource]]) -> None:
    """Stop the start if the replicas on the CPU don't fit. One on a GPU checks for itself.

    The true sizes take seconds to find, so a model whose files look small enough is left to its replica's check.
    """
    has_gpu = shutil.which("nvidia-smi") is not None
    on_cpu = [(model, files) for model, files in models if model.device == "cpu" or not has_gpu]
    counts = [model.warm_replicas for model, _ in on_cpu]
    guesses = [int(files.weight_bytes * LEAST_SHARES[model.quantize]) for model, files in on_cpu]
    free = free_host_memory()
    if not on_cpu or host_bytes(*zip(counts, guesses, strict=True)) <= free:
        return
    sizes, int4_sizes = zip(*(_weight_bytes(model, files) for model, files in on_cpu), strict=True)
    needed = host_bytes(*zip(counts, sizes, strict=True))
    if needed > free:
        names = ", ".join(f"{model.warm_replicas} of {model.served_name}" for model, _ in on_cpu)
        fits_in_int4 = host_bytes(*zip(counts, int4_sizes, strict=True)) <= free
        advice = "; they would fit with --quantize int4" if fits_in_int4 else ""
        raise StartupError(
            f"The replicas ({names}) need {needed / GIB:.1f} GiB of memory, and {free / GIB:.1f} is free{advice}."
        )


def _weight_bytes(model: ModelConfig, files: ModelSource) -> tuple[int, int]:
    """As configured, and with `quantize: int4`."""
    if model.engine == "vllm" or model.is_encoder:
        return files.weight_bytes, files.weight_bytes
    from raysponse.backend.forecast import forecast  # It loads torch.

    found = forecast(files, replace(model.engine_options, device="cpu"))
    return found.weight_bytes, found.int4_bytes
