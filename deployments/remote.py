"""Calls from the ingress to the other stages, with Ray's failures in the service's terms."""

import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any

from grpc.aio import AioRpcError  # type: ignore[import-untyped]
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError

from raysponse.core.errors import ApiError, ReplicaLost, overloaded, unavailable
from raysponse.core.job import Job, ReplicaMessage
from raysponse.service.models.parser_client import Parsed, Work


def reason(status_message: str) -> str:
    if ours := re.findall(r"StartupError: (.+)", status_message):
        return str(ours[-1])
    lines = status_message.strip().splitlines()
    return lines[-1] if lines else "See the logs in the Ray dashboard."


Handle = Any  # Ray types a handle's methods as unions that no call narrows.


async def generate(handle: Handle, job: Job) -> AsyncGenerator[ReplicaMessage, None]:
    stream = handle.remote(job)
    try:
        with _translated(handle):
            async for message in stream:
                yield message
        raise ReplicaLost  # Its reader stops at the finish.
    finally:
        stream.cancel()  # Only an HTTP disconnect does this by itself.


async def parse(handle: Handle, batch: list[Work]) -> list[Parsed | ApiError]:
    response = handle.remote(batch)
    try:
        with _translated(handle):
            return list(await response)
    except BaseException:
        response.cancel()
        raise


@contextmanager
def _translated(handle: Handle) -> Iterator[None]:
    try:
        yield
    except (RayActorError, AioRpcError):
        raise ReplicaLost from None
    except BackPressureError:
        raise overloaded() from None
    except DeploymentUnavailableError:
        application = serve.status().applications[serve.get_replica_context().app_name]
        cause = reason(application.deployments[handle.deployment_name].message)
        raise unavailable(f"The deployment {handle.deployment_name} could not start. {cause}") from None
