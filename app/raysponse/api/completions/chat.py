"""POST /v1/chat/completions: a reply's events as deltas, or its items as one message."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from fastapi import APIRouter, Request, Response

from raysponse.api.completions.chat_body import ChatBody
from raysponse.api.completions.choices import ChoiceEncoder, ObjectNames, answer
from raysponse.api.transport.body_limits import read_body
from raysponse.api.transport.http import service_of, tenant_of
from raysponse.core.wire import JsonDict
from raysponse.service.output.encoding import encode_logprobs
from raysponse.service.output.events import (
    CallItem,
    Event,
    Finished,
    ItemAdded,
    ItemDelta,
    MessageItem,
    Outcome,
    ReasoningItem,
    Started,
    TokenLogprob,
)
from raysponse.service.service import Service

NAMES = ObjectNames(id_prefix="chatcmpl", whole="chat.completion", chunk="chat.completion.chunk")
GAP = "\n\n"  # Between two items that share a field.

router = APIRouter()


@router.post("/v1/chat/completions")
async def create_chat_completion(request: Request) -> Response:
    return await complete_chat(service_of(request), await read_body(ChatBody, request), tenant_of(request))


async def complete_chat(service: Service, body: ChatBody, tenant: str, *, is_batch: bool = False) -> Response:
    turn = replace(body.turn(), tenant=tenant, is_batch=is_batch)

    def encoder_for(_: object) -> ChatEncoder:
        return ChatEncoder(turn.logprobs, body.uses_legacy_functions)

    return await answer(service, body, [turn], encoder_for, NAMES)


class ChatEncoder(ChoiceEncoder):
    def __init__(self, has_logprobs: bool, is_legacy: bool) -> None:
        """A client that `is_legacy` expects one `function_call` in place of `tool_calls`."""
        self._has_logprobs = has_logprobs
        self._is_legacy = is_legacy
        self._added: Counter[type] = Counter()

    def chunks(self, event: Event) -> Iterator[JsonDict]:
        match event:
            case Started():
                yield _chunk({"role": "assistant", "content": ""})
            case ItemAdded(item):
                self._added[type(item)] += 1
                if isinstance(item, CallItem):
                    yield self._call_chunk(_call(item))
                elif self._added[type(item)] > 1:
                    yield _chunk({"content" if isinstance(item, MessageItem) else "reasoning_content": GAP})
            case ItemDelta(MessageItem()):
                yield _chunk({"content": event.text}) | {"logprobs": self._logprobs(event.logprobs)}
            case ItemDelta(ReasoningItem()):
                yield _chunk({"reasoning_content": event.text})
            case ItemDelta(CallItem(kind="custom")):
                yield self._call_chunk({"custom": {"input": event.text}})
            case ItemDelta(CallItem()):
                yield self._call_chunk({"function": {"arguments": event.text}})
            case Finished(outcome):
                yield _chunk({}) | {"finish_reason": self._finish_reason(outcome)}

    def whole(self, outcome: Outcome) -> JsonDict:
        texts = [item for item in outcome.output if isinstance(item, MessageItem)]
        thoughts = [item for item in outcome.output if isinstance(item, ReasoningItem)]
        calls = [_call(item) for item in outcome.output if isinstance(item, CallItem)]
        content = GAP.join(item.text for item in texts)
        message: JsonDict = {
            "role": "assistant",
            "content": None if calls and not content else content,
            "refusal": None,
        }
        if thoughts:
            message["reasoning_content"] = GAP.join(item.text for item in thoughts)
        if calls:
            message |= {"function_call": calls[0]["function"]} if self._is_legacy else {"tool_calls": calls}
        logprobs = self._logprobs(token for item in texts for token in item.logprobs)
        return {"message": message, "logprobs": logprobs, "finish_reason": self._finish_reason(outcome)}

    def _call_chunk(self, call: JsonDict) -> JsonDict:
        if self._is_legacy:
            return _chunk({"function_call": call["function"]})
        return _chunk({"tool_calls": [{"index": self._added[CallItem] - 1, **call}]})

    def _logprobs(self, tokens: Iterable[TokenLogprob]) -> JsonDict | None:
        return {"content": encode_logprobs(tokens), "refusal": None} if self._has_logprobs else None

    def _finish_reason(self, outcome: Outcome) -> str:
        if outcome.finish != "stop":
            return "length"
        if not self._added[CallItem]:
            return "stop"
        return "function_call" if self._is_legacy else "tool_calls"


def _chunk(delta: JsonDict) -> JsonDict:
    return {"delta": delta, "logprobs": None, "finish_reason": None}


def _call(item: CallItem) -> JsonDict:
    if item.kind == "custom":
        return {"id": item.call_id, "type": "custom", "custom": {"name": item.name, "input": item.text}}
    return {"id": item.call_id, "type": "function", "function": {"name": item.name, "arguments": item.text}}
