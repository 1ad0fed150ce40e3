"""The probes. They need no key, so their reasons name no model."""

from fastapi import APIRouter, Request, Response

from raysponse.api.transport.http import json_reply, service_of

router = APIRouter()


@router.get("/live")
async def live() -> Response:
    """200 while the ingress runs. A restart would mend nothing that the other probes wait for."""
    return _verdict(None)


@router.get("/health")
async def health(request: Request) -> Response:
    """200 while a reply can be made, and otherwise 503 with the reason."""
    return _verdict(await service_of(request).health_problem())


@router.get("/ready")
async def ready(request: Request) -> Response:
    """200 once every model can answer or is allowed to sleep, and otherwise 503 with the reason."""
    return _verdict(await service_of(request).readiness_problem())


def _verdict(problem: str | None) -> Response:
    if problem:
        return json_reply({"status": "unavailable", "reason": problem}, 503)
    return json_reply({"status": "ok"})
