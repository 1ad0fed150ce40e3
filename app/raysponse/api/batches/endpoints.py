"""Answers a batch's line as its route would answer the same body."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any

from fastapi import Response
from pydantic_core import from_json

from raysponse.api.completions.chat import complete_chat
from raysponse.api.completions.chat_body import ChatBody
from raysponse.api.completions.text import complete_text
from raysponse.api.completions.text_body import CompletionsBody
from raysponse.api.responses.body import ResponsesBody
from raysponse.api.retrieval.embeddings import EmbeddingsBody, create_embeddings
from raysponse.api.transport import body_limits
from raysponse.api.transport.http import ignored_header
from raysponse.core.wire import JsonDict, W, read
from raysponse.service.batches.endpoints import LineReply, LineRequest
from raysponse.service.output.encoding import encode_response
from raysponse.service.output.events import Usage
from raysponse.service.service import Idempotency, Service

IGNORED_HEADER = "x-raysponse-ignored"
DELIVERY_FIELDS = ("stream", "background")  # A line's answer is always whole, and in the output file.


class BatchEndpoints:
    def __init__(self, service: Service) -> None:
        self._service = service

    def parse(self, line: bytes) -> Any:
        body_limits.check_length(len(line))
        return body_limits.parse(line, "line")

    async def answer(self, request: LineRequest) -> LineReply:
        routes: dict[str, Callable[[LineRequest], Awaitable[LineReply]]] = {
            "/v1/responses": self._respond,
            "/v1/chat/completions": self._complete_chat,
            "/v1/completions": self._complete_text,
            "/v1/embeddings": self._embed,
        }
        return await routes[request.endpoint](request)

    async def _respond(self, request: LineRequest) -> LineReply:
        """One that stores something or calls tools is a run, so that it does so once however often it is asked for."""
        body, dropped = await self._read(ResponsesBody, request)
        turn = replace(body.turn(request.tenant), is_batch=True)
        if turn.store or turn.conversation_id or turn.servers:
            run = await self._service.run(turn, Idempotency(request.key, request.key))
            response = await self._service.runs.result(turn.tenant, run.id)
            ignored = run.ignored
        else:
            async with self._service.open(turn) as reply:
                response = encode_response(*await reply.result())
            ignored = reply.plan.ignored
        return LineReply(response, _usage(response, "input", "output"), _names([*dropped, *ignored]))

    async def _complete_chat(self, request: LineRequest) -> LineReply:
        body, dropped = await self._read(ChatBody, request)
        return _line_reply(await complete_chat(self._service, body, request.tenant, is_batch=True), dropped)

    async def _complete_text(self, request: LineRequest) -> LineReply:
        body, dropped = await self._read(CompletionsBody, request)
        return _line_reply(await complete_text(self._service, body, request.tenant, is_batch=True), dropped)

    async def _embed(self, request: LineRequest) -> LineReply:
        body, dropped = await self._read(EmbeddingsBody, request)
        reply = await create_embeddings(self._service, body, request.tenant, is_batch=True)
        return LineReply(reply, _usage(reply, "prompt", "completion"), _names([*dropped, *body.ignored()]))

    async def _read(self, shape: type[W], request: LineRequest) -> tuple[W, list[str]]:
        """The body, and the names of the fields that a batch drops."""

        def read_line() -> tuple[W, list[str]]:
            data = body_limits.parse(request.body)
            dropped = [name for name in DELIVERY_FIELDS if data.pop(name, None)]
            return read(shape, data), dropped

        return await self._service.off_loop(request.tenant, read_line)


def _line_reply(response: Response, dropped: list[str]) -> LineReply:
    body = from_json(bytes(response.body))
    ignored = ", ".join(filter(None, [_names(dropped), response.headers.get(IGNORED_HEADER)]))
    return LineReply(body, _usage(body, "prompt", "completion"), ignored)


def _usage(body: JsonDict, input_name: str, output_name: str) -> Usage:
    usage = body["usage"] or {}
    return Usage(
        input_tokens=usage.get(f"{input_name}_tokens", 0),
        cached_tokens=usage.get(f"{input_name}_tokens_details", {}).get("cached_tokens", 0),
        output_tokens=usage.get(f"{output_name}_tokens", 0),
        reasoning_tokens=usage.get(f"{output_name}_tokens_details", {}).get("reasoning_tokens", 0),
    )


def _names(ignored: Iterable[str]) -> str:
    return ignored_header(ignored)[IGNORED_HEADER]
