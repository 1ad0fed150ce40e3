"""History as the model sees it, in which every tool is a function."""

import json
from collections.abc import Iterable, Iterator

from raysponse.core.request.items import (
    AddedTools,
    AgentMessage,
    BuiltinCall,
    BuiltinResult,
    Call,
    ConfigurationUpdate,
    CustomCall,
    HostedCall,
    Item,
    McpApproval,
    McpApprovalRequest,
    McpCall,
    McpListing,
    Message,
    Part,
    Reasoning,
    Result,
    SearchCall,
    SearchResult,
    ServerSearch,
    Text,
    Thinking,
    TimeReminder,
)
from raysponse.core.wire import JsonDict
from raysponse.service.planning.toolbox import SEARCH, entries_of, flat_name


def as_function_items(items: Iterable[Item]) -> Iterator[Item]:
    """Items of every kind as messages, reasoning, and the calls and results of functions."""
    for item in items:
        match item:
            case Message(role="assistant"):
                yield from _with_thinking_apart(item)
            case AgentMessage():
                sender = f" from {item.author}" if item.author else ""
                recipient = f" to {item.recipient}" if item.recipient else ""
                yield Message(role="user", content=[Text(text=f"[message{sender}{recipient}]"), *item.content])
            case TimeReminder():
                yield Message(role="user", content=[Text(text=f"[current time: {item.current_time}]")])
            case Result(call_id="", name=str(name)):  # No template has a place for a result without a call.
                heading = Text(text=f"[output of the tool {flat_name(item.namespace, name)}]")
                yield Message(role="user", content=[heading, *item.output])
            case BuiltinCall():
                yield _call(item.call_id, item.name, item.arguments)
            case BuiltinResult() if item.shown:
                yield Result(call_id=item.call_id, output=[*item.shown])
            case BuiltinResult():
                yield _result(item.call_id, _builtin_output(item))
            case Call():
                yield item.model_copy(update={"name": flat_name(item.namespace, item.name)})
            case CustomCall():
                yield _call(item.call_id, flat_name(item.namespace, item.name), {"input": item.input})
            case SearchCall():
                yield _call(item.call_id, SEARCH, item.arguments)
            case SearchResult():
                names = ", ".join(entry.name for entry in entries_of(item.tools))
                note = f"These tools can now be called: {names}" if names else "No tool was found."
                yield _result(item.call_id, note)
            case McpApprovalRequest():
                yield _call(item.id, flat_name(item.server_label, item.name), item.arguments)
            case McpApproval(approve=False):
                yield _result(item.approval_request_id, f"The user declined this call. {item.reason or ''}".strip())
            case McpCall():
                call_id = item.approval_request_id or item.id or "mcp"
                if not item.approval_request_id:
                    yield _call(call_id, flat_name(item.server_label, item.name), item.arguments)
                if item.status != "incomplete":  # One that was never made has no result, and keeps its approval.
                    failure = item.error and f"The call failed: {json.dumps(item.error)}"
                    yield Result(call_id=call_id, output=[Text(text=failure or item.output or ""), *_images(item)])
            case ServerSearch():
                yield _call(item.id or item.name, item.name, {"query": item.query})
                yield _result(item.id or item.name, _search_output(item))
            case AddedTools() | ConfigurationUpdate() | HostedCall() | McpListing() | McpApproval():
                pass
            case _:
                yield item


def _with_thinking_apart(message: Message) -> Iterator[Item]:
    thoughts = [Text(text=part.text) for part in message.content if isinstance(part, Thinking)]
    if not thoughts:
        yield message
        return
    yield Reasoning(content=[*thoughts])
    rest = [part for part in message.content if not isinstance(part, Thinking)]
    yield message.model_copy(update={"content": rest})


def _images(call: McpCall) -> list[Part]:
    are_hidden = len(call.shown) < len(call.images or ())
    return [*call.shown, Text(text="[images, not shown]")] if are_hidden else [*call.shown]


def _search_output(search: ServerSearch) -> str:
    if search.error:
        return f"The search failed. {search.error}"
    return "\n\n".join(map(_passage, search.found)) or "Nothing was found."


def _passage(result: JsonDict) -> str:
    heading = result.get("filename") or result.get("url") or "result"
    lines = [f"[{heading}]", *(result.get(name) for name in ("title", "snippet", "caption", "text"))]
    return "\n".join(str(line) for line in lines if line)


def _builtin_output(result: BuiltinResult) -> str:
    if result.holds_media:
        return "[media, not shown]"
    output = result.result if result.output is None else result.output
    lines = ["The call failed."] if result.status == "failed" else []
    for value in output if isinstance(output, list) else [output]:
        if result.type == "shell_call_output" and isinstance(value, dict):
            lines += [_as_text(value[name]) for name in ("stdout", "stderr") if value.get(name)]
            lines += _outcome(value.get("outcome"))
        elif value:
            lines.append(_as_text(value))
    return "\n".join(lines) or result.status or ""


def _outcome(outcome: object) -> list[str]:
    match outcome:
        case {"type": "timeout"}:
            return ["[timed out]"]
        case {"exit_code": code}:
            return [f"[exit code {code}]"]
    return []


def _result(call_id: str, text: str) -> Result:
    return Result(call_id=call_id, output=[Text(text=text)])


def _call(call_id: str, name: str, arguments: object) -> Call:
    return Call(call_id=call_id, name=name, arguments=_as_text(arguments))


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
