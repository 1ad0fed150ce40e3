"""POST /v1/completions: text that continues a prompt, with no template and no parsing."""

from collections.abc import Iterator
from dataclasses import replace

from fastapi import APIRouter, Request, Response

from raysponse.api.completions.choices import LAST_EVENTS, Choice, Names, answer, finish_reason, parts_of
from raysponse.api.completions.text_body import CompletionsBody
from raysponse.api.transport.body_limits import read_body
from raysponse.api.transport.http import service_of, tenant_of
from raysponse.core.wire import JsonDict
from raysponse.service.output.builder import Event

NAMES = Names(id_prefix="cmpl", whole="text_completion", chunk="text_completion")

router = APIRouter()


@router.post("/v1/completions")
async def create_completion(request: Request) -> Response:
    service, body = service_of(request), await read_body(CompletionsBody, request)
    with body.own_errors():
        plans = await body.plans(service, [replace(turn, tenant=tenant_of(request)) for turn in body.turns()])
        choices = [TextChoice(plan.prompt.text if body.echo else "", plan.turn.logprobs) for plan in plans]
        return await answer(service, body, plans, choices, NAMES)


class TextChoice(Choice):
    def __init__(self, echo: str, has_logprobs: bool) -> None:
        self._echo, self._has_logprobs = echo, has_logprobs
        self._offset = 0

    def pieces(self, event: Event) -> Iterator[JsonDict]:
        if event["type"] == "response.created":
            yield {"text": self._echo, "logprobs": None, "finish_reason": None}
        elif event["type"] == "response.output_text.delta":
            yield {"text": event["delta"], "logprobs": self._logprobs([event]), "finish_reason": None}
        elif event["type"] in LAST_EVENTS:
            yield {"text": "", "logprobs": None, "finish_reason": finish_reason(event["response"])}

    def whole(self, response: JsonDict) -> JsonDict:
        parts = parts_of(response, "message")
        text = self._echo + "".join(part["text"] for part in parts)
        return {"text": text, "logprobs": self._logprobs(parts), "finish_reason": finish_reason(response)}

    def _logprobs(self, parts: list[JsonDict]) -> JsonDict | None:
        if not self._has_logprobs:
            return None
        entries, offsets = [entry for part in parts for entry in part["logprobs"]], []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(entry["token"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [_likeliest(entry) for entry in entries],
            "text_offset": offsets,
        }


def _likeliest(entry: JsonDict) -> dict[str, float]:
    """The chosen token is always among them. Of tokens with one spelling, the likeliest stands."""
    likeliest: dict[str, float] = {}
    for one in [*entry["top_logprobs"], entry]:
        likeliest.setdefault(one["token"], one["logprob"])
    return likeliest
