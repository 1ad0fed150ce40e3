"""GET /v1/usage: the caller's requests and tokens, by day and model."""

from datetime import date

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from raysponse.api.transport.http import json_reply, read_query, service_of, tenant_of
from raysponse.core.errors import ApiError
from raysponse.core.tenants import tenant_name

router = APIRouter()


class UsageQuery(BaseModel):
    start: date = date.min
    end: date = date.max


@router.get("/v1/usage")
async def list_usage(request: Request) -> Response:
    query, headers = read_query(UsageQuery, request)
    if query.end < query.start:
        raise ApiError("end: It is before `start`.", "end", "invalid_value")
    tenant = tenant_of(request)
    rows = await service_of(request).meter.usage(tenant, query.start, query.end)
    return json_reply({"object": "list", "tenant": tenant_name(tenant), "data": rows}, headers=headers)
