"""Whether a model thinks, and for how long. Each layer is a dict of the settings that it gives."""

from collections.abc import Iterator

from raysponse.core.wire import JsonDict

EFFORT = "reasoning_effort"
BUDGET = "reasoning_budget_tokens"
VARIABLES = "chat_template_kwargs"
SWITCHES = ("enable_thinking", "thinking")  # Templates' names for it.
EFFORT_BUDGETS = {"none": 0, "minimal": 1024, "low": 1024, "medium": 4096, "high": 8192, "xhigh": 8192, "max": 8192}
AS_VARIABLES = {EFFORT: ("reasoning_effort",), BUDGET: ("reasoning_budget", "thinking_budget")}


def settle(request: JsonDict, deployment: JsonDict, enabled: bool | None) -> bool | None:
    """Whether the model thinks. None leaves it to the model."""
    asked = list(_choices(request))
    if asked:
        return all(asked)
    if enabled is not None:
        return enabled
    if not all(_choices(deployment)):
        return False
    return True if _switches(deployment) else None  # A deployment's budget is a cap, and asks for nothing.


def aligned(layer: JsonDict, thinking: bool | None) -> JsonDict:
    """The layer with a budget for its effort, and without what contradicts the settled choice."""
    layer = dict(layer)
    if EFFORT in layer:
        layer.setdefault(BUDGET, EFFORT_BUDGETS[layer[EFFORT]])
    if thinking is None:
        return layer
    for name, off in ((EFFORT, "none"), (BUDGET, 0)):
        if name in layer and (layer[name] != off) != thinking:
            del layer[name]
    switches = _switches(layer)
    if switches:
        layer[VARIABLES] = layer[VARIABLES] | dict.fromkeys(switches, thinking)
    return layer


def _choices(layer: JsonDict) -> Iterator[bool]:
    """For each setting of the layer that bears on thinking, whether it asks for it."""
    if EFFORT in layer:
        yield layer[EFFORT] != "none"
    if BUDGET in layer:
        yield layer[BUDGET] != 0
    yield from _switches(layer).values()


def _switches(layer: JsonDict) -> dict[str, bool]:
    variables = layer.get(VARIABLES, {})
    return {name: variables[name] for name in SWITCHES if isinstance(variables.get(name), bool)}
