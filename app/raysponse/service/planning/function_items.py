"""History as the model sees it, in which every tool is a function."""

import json
from collections.abc import Iterable, Iterator

from raysponse.core.request.items import (
    AddedTools,
    Call,
    CustomCall,
    HostedCall,
    Item,
    McpApproval,
    McpApprovalRequest,
    McpCall,
    McpListing,
    Result,
    SearchCall,
    SearchResult,
    Text,
)
from raysponse.service.planning.toolbox import SEARCH, entries_of, flat_name


def as_function_items(items: Iterable[Item]) -> Iterator[Item]:
    """Past calls and results of every kind, as those of the functions that the model saw."""
    for item in items:
        match item:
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
                    yield _result(call_id, failure or item.output or "")
            case AddedTools() | HostedCall() | McpListing() | McpApproval():
                pass
            case _:
                yield item


def _result(call_id: str, text: str) -> Result:
    return Result(call_id=call_id, output=[Text(text=text)])


def _call(call_id: str, name: str, arguments: object) -> Call:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return Call(call_id=call_id, name=name, arguments=text)
