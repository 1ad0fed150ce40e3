"""Calls from the ingress to the other stages, with Ray's failures in the service's terms."""

import asyncio
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any

from grpc.aio import AioRpcError  # type: ignore[import-untyped]
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError

from raysponse.core.encoding import EncodeJob
from raysponse.core.errors import ApiError, ReplicaLost, overloaded, unavailable
from raysponse.core.job import Job, ModelInfo
from raysponse.service.models.parser_client import Parsed, Work

Handle = Any  # Ray types a handle's methods as unions that no call narrows.

PLAIN_PICKLE = {"request_serialization": "pickle", "response_serialization": "pickle"}  # Cheaper than cloudpickle.
DESCRIBE_S = 3.0


def reason(status_message: str) -> str:
    """The cause of a failed start, out of the tracebacks that Serve reports it in."""
    ours = re.findall(r"StartupError: (.+)", status_message)
    if ours:
        return str(ours[-1])
    lines = status_message.strip().splitlines()
    return lines[-1] if lines else "See the logs in the Ray dashboard."


def for_jobs(handle: Handle) -> Handle:
    return handle.options(method_name="generate", stream=True, **PLAIN_PICKLE)


async def generate(handle: Handle, job: Job | EncodeJob) -> AsyncGenerator[Any, None]:
    """The messages with which a replica answers the job."""
    stream = handle.remote(job)
    try:
        with _translated(handle):
            async for message in stream:
                yield message
        raise ReplicaLost  # Its reader stops at the finish.
    finally:
        stream.cancel()  # Only an HTTP disconnect does this by itself.


async def describe(handle: Handle) -> list[ModelInfo]:
    """What each running replica has loaded. A broadcast passes the queue, and starts no replica."""
    try:
        async with asyncio.timeout(DESCRIBE_S):
            replies = await handle.broadcast("describe").results_async(return_exceptions=True)
    except (DeploymentUnavailableError, TimeoutError):
        return []
    return [reply for reply in replies if isinstance(reply, ModelInfo)]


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
        raise unavailable(
            f"The deployment {handle.deployment_name} could not start. {cause}", should_retry=False
        ) from None
