"""A reply's events as the Messages API's stream, and its outcome as one message."""

from collections.abc import Iterable, Iterator

from pydantic_core import from_json, to_json

from raysponse.api.messages.body import MessagesBody
from raysponse.api.messages.web_search import search_blocks
from raysponse.api.transport.protocols import Protocol
from raysponse.core.errors import ApiError
from raysponse.core.wire import JsonDict
from raysponse.service.output.events import (
    CallItem,
    Event,
    Finished,
    ItemAdded,
    ItemDelta,
    ItemDone,
    KeepAlive,
    MessageItem,
    Outcome,
    ReasoningItem,
    ServerItem,
    Started,
    Usage,
)
from raysponse.service.reply.reply import Reply


class MessageEncoder:
    def __init__(self, body: MessagesBody, reply: Reply) -> None:
        self._body = body
        self._reply = reply
        self._only_warms_up = body.max_output_tokens == 0
        self._shows_thinking = not (body.thinking and body.thinking.display == "omitted")
        self._index = -1

    def whole(self, outcome: Outcome) -> JsonDict:
        content = [] if self._only_warms_up else list(self._blocks(outcome))
        return self._message(content) | self._stop(outcome) | {"usage": self._usage(outcome.usage)}

    def events(self, events: Iterable[Event], protocol: Protocol) -> Iterator[JsonDict]:
        for event in events:
            match event:
                case Started():
                    yield self._start()
                case KeepAlive():
                    yield {"type": "ping"}
                case Finished(Outcome(error=ApiError() as error)):
                    yield protocol.envelope(error)
                case Finished(outcome):
                    yield {"type": "message_delta", "delta": self._stop(outcome), "usage": self._usage(outcome.usage)}
                    yield {"type": "message_stop"}
                case _ if not self._only_warms_up:
                    yield from self._block_events(event)

    def _start(self) -> JsonDict:
        """What the cache holds is known only later, so the last event's counts replace these."""
        plan = self._reply.plan
        usage = self._usage(Usage(input_tokens=plan.model.estimate_tokens(plan.prompt)))
        message = self._message([]) | {"stop_reason": None, "stop_sequence": None, "usage": usage}
        return {"type": "message_start", "message": message}

    def _block_events(self, event: Event) -> Iterator[JsonDict]:
        match event:
            case ItemAdded(MessageItem() | ReasoningItem() | CallItem() as item):
                self._index += 1
                yield {"type": "content_block_start", "index": self._index, "content_block": self._block(item)}
            case ItemDelta(MessageItem(), text):
                yield self._delta("text_delta", text=text)
            case ItemDelta(ReasoningItem(), text):
                yield self._delta("thinking_delta", thinking=text if self._shows_thinking else "")
            case ItemDelta(CallItem()):
                # The SDK raises on a malformed call, so arguments wait until they are whole. This shows progress.
                yield self._delta("input_json_delta", partial_json="")
            case ItemDone(MessageItem() | ReasoningItem() | CallItem() as item):
                if isinstance(item, ReasoningItem):
                    yield self._delta("signature_delta", signature=item.encrypted or "")
                elif isinstance(item, CallItem):
                    yield self._delta("input_json_delta", partial_json=to_json(_input_of(item)).decode())
                yield {"type": "content_block_stop", "index": self._index}
            case ItemDone(ServerItem() as item):
                for block in search_blocks(item):
                    yield from self._search_events(block)

    def _search_events(self, block: JsonDict) -> Iterator[JsonDict]:
        """Clients read a call's input from its deltas, and results from the block's start."""
        self._index += 1
        is_call = "input" in block
        start = block | {"input": {}} if is_call else block
        yield {"type": "content_block_start", "index": self._index, "content_block": start}
        if is_call:
            yield self._delta("input_json_delta", partial_json=to_json(block["input"]).decode())
        yield {"type": "content_block_stop", "index": self._index}

    def _delta(self, kind: str, **fields: str) -> JsonDict:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, **fields}}

    def _message(self, content: list[JsonDict]) -> JsonDict:
        return {
            "id": self._reply.id.replace("resp_", "msg_", 1),
            "type": "message",
            "role": "assistant",
            "model": self._body.model or self._reply.plan.model.name,
            "content": content,
        }

    def _blocks(self, outcome: Outcome) -> Iterator[JsonDict]:
        for item in outcome.output:
            if isinstance(item, ServerItem):  # Web search is this API's only server tool.
                yield from search_blocks(item)
            else:
                yield self._block(item)

    def _block(self, item: MessageItem | ReasoningItem | CallItem) -> JsonDict:
        if isinstance(item, MessageItem):
            return {"type": "text", "text": item.text}
        if isinstance(item, ReasoningItem):
            text = item.text if self._shows_thinking else ""
            return {"type": "thinking", "thinking": text, "signature": item.encrypted or ""}
        call_id = item.call_id.replace("call_", "toolu_", 1)
        return {"type": "tool_use", "id": call_id, "name": item.name, "input": _input_of(item)}

    def _stop(self, outcome: Outcome) -> JsonDict:
        reason = self._stop_reason(outcome)
        return {"stop_reason": reason, "stop_sequence": outcome.stop_string if reason == "stop_sequence" else None}

    def _stop_reason(self, outcome: Outcome) -> str:
        if self._only_warms_up:
            return "max_tokens"
        if outcome.finish != "stop":
            is_at_limit = outcome.usage.output_tokens >= self._body.max_output_tokens
            return "max_tokens" if is_at_limit else "model_context_window_exceeded"
        if any(isinstance(item, CallItem) for item in outcome.output):
            return "tool_use"
        return "stop_sequence" if outcome.stop_string else "end_turn"

    def _usage(self, usage: Usage) -> JsonDict:
        if self._only_warms_up:
            usage = Usage(usage.input_tokens, usage.cached_tokens)
        return {
            "input_tokens": usage.input_tokens - usage.cached_tokens,  # Clients add the three counts up.
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _input_of(call: CallItem) -> JsonDict:
    """Always an object. A call that was cut short has an empty one, so that no client runs half of a command."""
    if call.status != "completed":
        return {}
    try:
        value = from_json(call.text or "{}", allow_inf_nan=False)
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"INVALID_JSON": call.text}  # The model should see its own mistake.
