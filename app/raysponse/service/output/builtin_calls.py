"""The model's call of a built-in tool's function, as that tool's own item."""

from dataclasses import replace

from jsonschema import Draft202012Validator
from pydantic_core import from_json

from raysponse.core.request.builtin_tools import BuiltinTool, LocalShell
from raysponse.service.output.events import CallItem


def as_builtin(call: CallItem, tool: BuiltinTool, id: str) -> CallItem | None:
    """None for a call that is cut short or malformed. A client would run a tool's item, whatever its status."""
    try:
        arguments = from_json(call.text)
    except ValueError:
        return None
    if call.status != "completed" or not Draft202012Validator(tool.parameters).is_valid(arguments):
        return None
    fields = tool.item_fields(arguments)
    if fields is None:
        return None
    call_id = id if isinstance(tool, LocalShell) else call.call_id  # Its output has one field, for either.
    return replace(call, id=id, kind="builtin", call_id=call_id, fields=fields)
