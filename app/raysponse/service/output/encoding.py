"""Events and items in the spelling of the Responses API.

Other protocols keep their encoders in `api`. This one is here because it is also the format of the store.
"""

from collections.abc import Iterable, Iterator
from dataclasses import asdict

from pydantic_core import from_json

from raysponse.core.errors import ApiError
from raysponse.core.wire import JsonDict, without_nulls
from raysponse.service.output.events import (
    CallItem,
    Event,
    Finished,
    ItemAdded,
    ItemDelta,
    ItemDone,
    KeepAlive,
    MessageItem,
    OutputItem,
    ReasoningItem,
    ServerItem,
    Started,
    TokenLogprob,
    Usage,
)

Step = tuple[str, JsonDict]  # An event inside an item: its type after `response.`, and its fields.

CONTENT = {"content_index": 0}
SUMMARY = {"summary_index": 0}
STATUSES = {
    "stop": "completed",
    "length": "incomplete",
    "steered": "incomplete",
    "cancelled": "cancelled",
    "error": "failed",
}
INCOMPLETE_REASONS = {"length": "max_output_tokens", "steered": "steered"}


class ResponseEncoder:
    """Turns one reply's events into numbered stream events."""

    def __init__(self) -> None:
        self.next_number = 0
        self._started = Started("", 0)
        self._output: list[JsonDict] = []

    def encode(self, events: Iterable[Event]) -> list[JsonDict]:
        return [encoded for event in events for encoded in self._encode(event)]

    def skip(self, event: Event) -> None:
        """Takes note of an event that was encoded before, by an earlier owner of the run."""
        number = self.next_number
        self.encode([event])
        self.next_number = number

    def _encode(self, event: Event) -> Iterator[JsonDict]:
        match event:
            case Started():
                self._started = event
                if event.request.get("background"):
                    yield self._event("created", response=self._unfinished("queued"))
                    yield self._event("queued", response=self._unfinished("queued"))
                else:
                    yield self._event("created", response=self._unfinished("in_progress"))
                yield self._event("in_progress", response=self._unfinished("in_progress"))
            case KeepAlive():  # Some clients don't count an SSE comment as a sign of life.
                yield self._event("in_progress", response=self._unfinished("in_progress"))
            case ItemAdded(item):
                yield self._event("output_item.added", output_index=len(self._output), item=encode_item(item))
                yield from self._inside(item, _opening_steps(item))
            case ItemDelta(item):
                yield from self._inside(item, _delta_steps(event))
            case ItemDone(item):
                yield from self._inside(item, _closing_steps(item))
                encoded = encode_item(item)
                yield self._event("output_item.done", output_index=len(self._output), item=encoded)
                self._output.append(encoded)
            case Finished(outcome):
                if outcome.error:
                    yield encode_error(outcome.error, self._number())
                response = encode_response(self._started, event)
                # No event type is named after the status `cancelled`.
                kind = "incomplete" if outcome.finish == "cancelled" else response["status"]
                yield self._event(kind, response=response)

    def _inside(self, item: OutputItem, steps: Iterable[Step]) -> Iterator[JsonDict]:
        for kind, fields in steps:
            yield self._event(kind, item_id=item.id, output_index=len(self._output), **fields)

    def _unfinished(self, status: str) -> JsonDict:
        return _response(self._started, status, list(self._output))

    def _event(self, kind: str, **fields: object) -> JsonDict:
        return {"type": f"response.{kind}", "sequence_number": self._number(), **fields}

    def _number(self) -> int:
        self.next_number += 1
        return self.next_number - 1


def encode_response(started: Started, finished: Finished) -> JsonDict:
    outcome = finished.outcome
    response = _response(started, STATUSES[outcome.finish], [encode_item(item) for item in outcome.output])
    response["usage"] = encode_usage(outcome.usage)
    if outcome.cache_diagnosis:
        response["prompt_cache_diagnostics"] = without_nulls(asdict(outcome.cache_diagnosis))
    if outcome.error:
        return as_failed(response, outcome.error)
    if outcome.finish == "stop":
        response["completed_at"] = finished.at
    if outcome.finish in INCOMPLETE_REASONS:
        response["incomplete_details"] = {"reason": INCOMPLETE_REASONS[outcome.finish]}
    return response


def as_failed(response: JsonDict, error: ApiError) -> JsonDict:
    if error.code == "context_length_exceeded":  # Codex compacts after this code, and after no other.
        code = error.code
    else:
        code = "invalid_prompt" if error.status == 400 else "server_error"
    return response | {"status": "failed", "error": {"code": code, "message": error.message}}


def encode_error(error: ApiError, sequence_number: int) -> JsonDict:
    """The SDK's types have the fields flat, but it raises only where they are also nested."""
    return error.wire() | {"type": "error", "sequence_number": sequence_number, "error": error.wire()}


def encode_usage(usage: Usage) -> JsonDict:
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }


def encode_logprobs(tokens: Iterable[TokenLogprob]) -> list[JsonDict]:
    return [_logprob(token) | {"top_logprobs": [_logprob(other) for other in token.top]} for token in tokens]


def encode_item(item: OutputItem) -> JsonDict:
    if isinstance(item, ServerItem):
        return {"type": item.type, "id": item.id, **item.fields}
    head = {"id": item.id, "status": item.status}
    is_done = item.status != "in_progress"
    match item:
        case MessageItem():
            content = [_text_part(item)] if is_done else []
            return {"type": "message", **head, "role": "assistant", "content": content}
        case ReasoningItem():
            summary = [_reasoning_part(item, "summary_text")] if is_done and item.has_summary else []
            content = [_reasoning_part(item, "reasoning_text")] if is_done else []
            encrypted = {"encrypted_content": item.encrypted} if item.encrypted else {}
            return {"type": "reasoning", **head, "summary": summary, "content": content, **encrypted}
        case CallItem(kind="builtin"):
            fields = item.fields
            if item.name == "shell" and not is_done:  # Events bring its commands.
                fields = fields | {"action": fields["action"] | {"commands": []}}
            return {"type": f"{item.name}_call", **head, "call_id": item.call_id, **fields}
        case CallItem(kind="tool_search"):
            call = {"call_id": item.call_id, "execution": "client", "arguments": _as_json(item.text)}
            return {"type": "tool_search_call", **head, **call}
        case CallItem():
            call = {"call_id": item.call_id, "name": item.name}
            if item.namespace:
                call["namespace"] = item.namespace
            if item.kind == "custom":
                return {"type": "custom_tool_call", **head, **call, "input": item.text}
            return {"type": "function_call", **head, **call, "arguments": item.text}


def encode_history(output: Iterable[OutputItem]) -> list[JsonDict]:
    """The items as later turns read them, with the search results that the client didn't ask to see."""

    def unlisted(item: OutputItem) -> JsonDict:
        results = item.unlisted_results if isinstance(item, ServerItem) else None
        return {} if results is None else {"unlisted_results": results}

    return [encode_item(item) | unlisted(item) for item in output]


def _response(started: Started, status: str, output: list[JsonDict]) -> JsonDict:
    head = {"id": started.id, "object": "response", "created_at": started.created_at}
    not_known_yet = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
    return {**head, **started.request, "status": status, "output": output, **not_known_yet}


def _opening_steps(item: OutputItem) -> Iterator[Step]:
    match item:
        case MessageItem():
            yield "content_part.added", {**CONTENT, "part": _text_part(item)}
        case ReasoningItem():
            yield "content_part.added", {**CONTENT, "part": _reasoning_part(item, "reasoning_text")}
            if item.has_summary:
                yield "reasoning_summary_part.added", {**SUMMARY, "part": _reasoning_part(item, "summary_text")}
        case ServerItem():
            yield from item.steps


def _delta_steps(delta: ItemDelta) -> Iterator[Step]:
    match delta.item:
        case MessageItem():
            yield "output_text.delta", {**CONTENT, "delta": delta.text, "logprobs": encode_logprobs(delta.logprobs)}
        case ReasoningItem():
            yield "reasoning_text.delta", {**CONTENT, "delta": delta.text}
            if delta.item.has_summary:
                yield "reasoning_summary_text.delta", {**SUMMARY, "delta": delta.text}
        case CallItem(kind="function"):
            yield "function_call_arguments.delta", {"delta": delta.text}
        case CallItem(kind="custom"):
            yield "custom_tool_call_input.delta", {"delta": delta.text}


def _closing_steps(item: OutputItem) -> Iterator[Step]:
    match item:
        case MessageItem():
            part = _text_part(item)
            for index, annotation in enumerate(item.annotations):
                yield "output_text.annotation.added", {**CONTENT, "annotation_index": index, "annotation": annotation}
            yield "output_text.done", {**CONTENT, "text": item.text, "logprobs": part["logprobs"]}
            yield "content_part.done", {**CONTENT, "part": part}
        case ReasoningItem():
            yield "reasoning_text.done", {**CONTENT, "text": item.text}
            yield "content_part.done", {**CONTENT, "part": _reasoning_part(item, "reasoning_text")}
            if item.has_summary:
                yield "reasoning_summary_text.done", {**SUMMARY, "text": item.text}
                yield "reasoning_summary_part.done", {**SUMMARY, "part": _reasoning_part(item, "summary_text")}
        case CallItem(kind="function"):
            yield "function_call_arguments.done", {"name": item.name, "arguments": item.text}
        case CallItem(kind="custom"):
            yield "custom_tool_call_input.done", {"input": item.text}
        case CallItem(kind="builtin", name="shell"):
            for index, command in enumerate(item.fields["action"]["commands"]):
                yield "shell_call_command.added", {"command_index": index, "command": ""}
                yield "shell_call_command.delta", {"command_index": index, "delta": command}
                yield "shell_call_command.done", {"command_index": index, "command": command}
        case ServerItem():
            yield from item.steps


def _text_part(item: MessageItem) -> JsonDict:
    logprobs = encode_logprobs(item.logprobs)
    return {"type": "output_text", "text": item.text, "annotations": list(item.annotations), "logprobs": logprobs}


def _reasoning_part(item: ReasoningItem, kind: str) -> JsonDict:
    return {"type": kind, "text": item.text}


def _logprob(token: TokenLogprob) -> JsonDict:
    return {"token": token.text, "bytes": list(token.data), "logprob": token.logprob}


def _as_json(arguments: str) -> object:
    try:
        return from_json(arguments or "{}")
    except ValueError:
        return arguments
