"""The fields of a response that repeat its request, with the values that applied."""

from raysponse.core.request.tools import Choice, Function, HostedTool, Tool
from raysponse.core.wire import JsonDict
from raysponse.service.planning.plan import Plan

UNSET: JsonDict = {
    "metadata": {},
    "prompt_cache_key": None,
    "safety_identifier": None,
    "service_tier": "default",
    "text": {"format": {"type": "text"}},
}
SETTINGS = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "top_logprobs", "max_output_tokens")


def echo(plan: Plan) -> JsonDict:
    turn = plan.turn
    settings = plan.resolved.settings
    applied = {
        "model": plan.model.name,
        "instructions": turn.instructions,
        "tools": [_tool(tool, plan) for tool in turn.tools if not isinstance(tool, HostedTool)]
        + [tool.wire() for tool in (*turn.searches, *turn.servers)],
        "tool_choice": _choice(turn.tool_choice) if isinstance(turn.tool_choice, Choice) else turn.tool_choice,
        "truncation": "auto" if turn.truncates else "disabled",
        "store": turn.store,
        "background": turn.background,
        "previous_response_id": turn.previous_response_id,
        "conversation": {"id": turn.conversation_id} if turn.conversation_id else None,
        "parallel_tool_calls": turn.parallel_tool_calls,
        "max_tool_calls": turn.max_tool_calls,
        "reasoning": {"effort": settings.reasoning_effort, "summary": turn.summary},
        **{name: getattr(settings, name) for name in SETTINGS},
    }
    return UNSET | applied | turn.echo


def _tool(tool: Tool, plan: Plan) -> JsonDict:
    if not isinstance(tool, Function):
        return tool.wire()
    return {"description": None, "parameters": None, "strict": tool.name in plan.compiled.strict_tools} | tool.wire()


def _choice(choice: Choice) -> JsonDict:
    return ({"mode": "auto"} if choice.type == "allowed_tools" else {}) | choice.wire()
