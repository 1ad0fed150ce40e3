"""Screenshots, and the images in MCP results. A model that sees is shown the latest, and any other gets a note."""

import math
from dataclasses import replace

from raysponse.core.errors import ApiError
from raysponse.core.request.builtin_tools import Computer
from raysponse.core.request.items import BuiltinResult, ImageResult, Result, attachments_of, is_medium
from raysponse.core.request.tools import HostedTool, Tool
from raysponse.core.request.turn import LoadedTurn
from raysponse.service.models.served_model import ServedModel
from raysponse.service.planning.attachments import Attachments

MAX_RESULTS = 8
MAX_CONTEXT_SHARE = 0.5


async def with_tool_images(loaded: LoadedTurn, model: ServedModel, attachments: Attachments) -> LoadedTurn:
    """Items keep their images as they came. Those that are to be shown pass the limits on attachments here."""
    if "image" not in model.prompter.media_kinds:
        return _without_sight(loaded)
    items = loaded.all_items
    places = [place for place, item in enumerate(items) if isinstance(item, ImageResult) and item.image_parts()]
    if not places:
        return loaded
    room = model.max_media - sum(map(is_medium, attachments_of(items)))
    room = min(room, max(1, int(model.context_tokens * MAX_CONTEXT_SHARE / model.media_tokens)))
    kept = places[count_dropped(len(places), min(room, MAX_RESULTS)) :]
    for place in reversed(places):
        result = items[place]
        assert isinstance(result, ImageResult)
        shown = result.model_copy()
        is_new = place >= len(loaded.history) and isinstance(result, BuiltinResult)
        try:
            parts = result.image_parts()[:room] if place in kept else []
            admitted = await attachments.admit([Result(call_id="", output=parts)], loaded.turn.tenant)
            shown.show(attachments_of(admitted))
            room -= len(parts)
        except ApiError as error:
            if is_new or error.status >= 500:  # Otherwise the client can't mend it.
                raise
        items[place] = shown
    return replace(loaded, history=items[: len(loaded.history)], items=items[len(loaded.history) :])


def count_dropped(count: int, limit: int) -> int:
    """How many of the oldest images go. They go several at a time, since each change to the history costs its cache."""
    if limit <= 0:
        return count
    step = (limit + 1) // 2
    excess = max(0, count - limit)
    return math.ceil(excess / step) * step


def _without_sight(loaded: LoadedTurn) -> LoadedTurn:
    """Such a model can't use a computer, so that tool is one that can't be run."""
    turn = loaded.turn
    ignored = {f"tools.{tool.type}" for tool in turn.tools if isinstance(tool, Computer)}
    if any(item.type == "computer_call_output" for item in loaded.items):
        ignored.add("input.computer_call_output.output")
    if not ignored:
        return loaded
    tools: list[Tool] = [HostedTool(type=tool.type) if isinstance(tool, Computer) else tool for tool in turn.tools]
    return replace(loaded, turn=replace(turn, tools=tools, ignored=turn.ignored | ignored))
