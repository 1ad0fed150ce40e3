"""What a browser gets: the playground, the API's page, and the files that they load."""

from fastapi import APIRouter, Request, Response
from pydantic import Field
from starlette.staticfiles import StaticFiles

from raysponse.api.playground.markdown_process import MarkdownProcess
from raysponse.api.transport.body_limits import read_body
from raysponse.api.transport.http import json_reply, tenant_of
from raysponse.core.wire import Wire

MAX_MARKDOWN_CHARACTERS = 200_000
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; media-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
HEADERS = {
    "content-security-policy": POLICY,
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",  # Looking up a link's host would tell it whatever the model put into its name.
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",  # The browser asks whether its copy is current, so an upgrade shows at once.
}

router = APIRouter(include_in_schema=False)
_FILES = StaticFiles(packages=[("raysponse.api.playground", "static"), ("fastapi_offline", "static")])  # Swagger UI.
_MARKDOWN = MarkdownProcess()


class MarkdownBody(Wire):
    text: str = Field(max_length=MAX_MARKDOWN_CHARACTERS)


@router.get("/")
async def playground(request: Request) -> Response:
    return await static_file(request, "index.html")


@router.get("/docs")
async def api_page(request: Request) -> Response:
    return await static_file(request, "docs.html")


@router.get("/static/{name}")
async def static_file(request: Request, name: str) -> Response:
    reply = await _FILES.get_response(name, request.scope)
    reply.headers.update(HEADERS)
    return reply


@router.post("/playground/markdown")
async def render_markdown(request: Request) -> Response:
    body = await read_body(MarkdownBody, request)
    return json_reply({"html": await _MARKDOWN.render(tenant_of(request), body.text)})
