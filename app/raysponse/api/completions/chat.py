"""POST /v1/chat/completions: a reply's events as deltas, or its items as one message."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from fastapi import APIRouter, Request, Response

from raysponse.api.completions.chat_body import ChatBody
from raysponse.api.completions.choices import LAST_EVENTS, Choice, Names, answer, finish_reason, parts_of
from raysponse.api.transport.body_limits import read_body
from raysponse.api.transport.http import service_of, tenant_of
from raysponse.core.wire import JsonDict
from raysponse.service.output.builder import Event

NAMES = Names(id_prefix="chatcmpl", whole="chat.completion", chunk="chat.completion.chunk")
TEXT_FIELDS = {"message": "content", "reasoning": "reasoning_content"}
CALL_FIELDS = {"function_call": ("function", "arguments"), "custom_tool_call": ("custom", "input")}
GAP = "\n\n"  # Between two items that share a field.

router = APIRouter()


@router.post("/v1/chat/completions")
async def create_chat_completion(request: Request) -> Response:
    service, body = service_of(request), await read_body(ChatBody, request)
    turn = replace(body.turn(), tenant=tenant_of(request))
    with body.own_errors():
        plans = await body.plans(service, [turn])
        return await answer(service, body, plans, [ChatChoice(turn.logprobs) for _ in plans], NAMES)


class ChatChoice(Choice):
    def __init__(self, has_logprobs: bool) -> None:
        self._has_logprobs = has_logprobs
        self._opened: Counter[str] = Counter()

    def pieces(self, event: Event) -> Iterator[JsonDict]:
        match event["type"].removeprefix("response."):
            case "created":
                yield _piece({"role": "assistant", "content": ""})
            case "output_item.added":
                yield from self._open(event["item"])
            case "output_text.delta":
                yield _piece({"content": event["delta"]}) | {"logprobs": self._logprobs([event])}
            case "reasoning_text.delta":
                yield _piece({"reasoning_content": event["delta"]})
            case "function_call_arguments.delta":
                yield self._call_piece({"function": {"arguments": event["delta"]}})
            case "custom_tool_call_input.delta":
                yield self._call_piece({"custom": {"input": event["delta"]}})
            case _ if event["type"] in LAST_EVENTS:
                yield _piece({}) | {"finish_reason": finish_reason(event["response"])}

    def whole(self, response: JsonDict) -> JsonDict:
        texts, thoughts = parts_of(response, "message"), parts_of(response, "reasoning")
        calls = [_call(item) for item in response["output"] if item["type"] in CALL_FIELDS]
        content = GAP.join(part["text"] for part in texts)
        message: JsonDict = {
            "role": "assistant",
            "content": None if calls and not content else content,
            "refusal": None,
        }
        if thoughts:
            message["reasoning_content"] = GAP.join(part["text"] for part in thoughts)
        if calls:
            message["tool_calls"] = calls
        return {"message": message, "logprobs": self._logprobs(texts), "finish_reason": finish_reason(response)}

    def _open(self, item: JsonDict) -> Iterator[JsonDict]:
        field = TEXT_FIELDS.get(item["type"], "tool_calls")
        self._opened[field] += 1
        if field == "tool_calls":
            yield self._call_piece(_call(item))
        elif self._opened[field] > 1:
            yield _piece({field: GAP})

    def _call_piece(self, fields: JsonDict) -> JsonDict:
        return _piece({"tool_calls": [{"index": self._opened["tool_calls"] - 1, **fields}]})

    def _logprobs(self, parts: list[JsonDict]) -> JsonDict | None:
        if not self._has_logprobs:
            return None
        return {"content": [entry for part in parts for entry in part["logprobs"]], "refusal": None}


def _piece(delta: JsonDict) -> JsonDict:
    return {"delta": delta, "logprobs": None, "finish_reason": None}


def _call(item: JsonDict) -> JsonDict:
    kind, field = CALL_FIELDS[item["type"]]
    return {"id": item["call_id"], "type": kind, kind: {"name": item["name"], field: item[field]}}
