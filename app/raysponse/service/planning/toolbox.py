"""A turn's tools as the model sees them: plain functions with flat names."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from raysponse.core.errors import ApiError
from raysponse.core.request.items import AddedTools, Item, SearchResult
from raysponse.core.request.output_spec import Callee, OutputSpec
from raysponse.core.request.tools import Choice, Chosen, Custom, Function, Namespace, Tool, ToolSearch, WebSearch
from raysponse.core.request.turn import Turn

SEARCH = "tool_search"
MAX_TOOLS = 2048
INPUT_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}
QUERY_SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


@dataclass(frozen=True)
class Entry:
    tool: Function | Custom | ToolSearch
    namespace: Namespace | None = None

    @property
    def own_name(self) -> str:
        return SEARCH if isinstance(self.tool, ToolSearch) else self.tool.name

    @property
    def namespace_name(self) -> str | None:
        return self.namespace.name if self.namespace else None

    @property
    def name(self) -> str:
        return flat_name(self.namespace_name, self.own_name)

    def callee(self) -> Callee:
        if isinstance(self.tool, Custom):
            return Callee(self.name, INPUT_SCHEMA, strict=True, input_format=self.tool.format)
        if isinstance(self.tool, ToolSearch):
            return Callee(self.name, self.tool.parameters or QUERY_SCHEMA)
        return Callee(self.name, self.tool.parameters or {}, bool(self.tool.strict))

    def function(self) -> Function:
        notes = [self.namespace.description if self.namespace else None, self.tool.description]
        if isinstance(self.tool, Custom) and (format := self.tool.format) and format.definition:
            notes.append(f"The input must match this {format.syntax} grammar:\n{format.definition}")
        description = "\n".join(filter(None, notes))
        return Function.model_construct(name=self.name, description=description, parameters=self.callee().parameters)


class Toolbox:
    def __init__(self, tools: Iterable[Tool], items: Iterable[Item] = ()) -> None:
        declared: dict[str, Entry] = {}
        for entry in entries_of(tools):
            if declared.setdefault(entry.name, entry) != entry:
                raise ApiError(f"tools: Two different tools are named {entry.name!r}.", "tools", "invalid_value")
        found: dict[str, Entry] = {}
        for item in items:
            if isinstance(item, AddedTools | SearchResult):
                (found if isinstance(item, SearchResult) else declared).update(
                    {e.name: e for e in entries_of(item.tools)}
                )
        can_search = any(isinstance(entry.tool, ToolSearch) for entry in declared.values())
        self.entries = declared | found
        if len(self.entries) > MAX_TOOLS:
            message = f"tools: There are {len(self.entries)} in all, and the limit is {MAX_TOOLS}."
            raise ApiError(message, "tools", "limit_exceeded")
        self._shown = [
            entry
            for name, entry in self.entries.items()
            if name in found or not (can_search and getattr(entry.tool, "defer_loading", False))
        ]

    def offer(self, turn: Turn) -> tuple[list[Function], OutputSpec]:
        """What the prompt shows and what may be called. A narrower choice keeps the prompt, and so its cache."""
        choice = turn.tool_choice
        mode, allowed = choice, self._shown
        if isinstance(choice, Choice):
            is_list = choice.type == "allowed_tools"
            mode = (choice.mode or "auto") if is_list else "required"
            allowed = [entry for one in (choice.tools or [] if is_list else [choice]) for entry in self._find(one)]
        if mode == "required" and (not allowed or turn.max_tool_calls == 0):
            raise ApiError(
                "tool_choice: A call is required, but no tool can be called.", "tool_choice", "invalid_value"
            )
        if mode == "none" or not allowed or turn.max_tool_calls == 0:
            return [], OutputSpec()
        shown = {entry.name: entry for entry in [*self._shown, *allowed]}
        callees = {entry.name: entry.callee() for entry in allowed}
        is_single = not turn.parallel_tool_calls or (isinstance(choice, Choice) and choice.type != "allowed_tools")
        shape = OutputSpec(
            callees=tuple(callees.values()),
            is_subset=len(callees) < len(shown),
            must_call=mode == "required",
            max_calls=1 if is_single else turn.max_tool_calls,
        )
        return [entry.function() for entry in shown.values()], shape

    def _find(self, chosen: Chosen) -> list[Entry]:
        entries = self.entries.values()
        if chosen.type == "namespace":
            found = [entry for entry in entries if entry.namespace_name == chosen.name]
        elif chosen.type == "mcp":
            found = [
                e for e in entries if e.namespace_name == chosen.server_label and chosen.name in (None, e.own_name)
            ]
        else:
            named = [e for e in entries if e.tool.type == chosen.type and e.own_name == (chosen.name or SEARCH)]
            exact = [entry for entry in named if entry.namespace_name == chosen.namespace]
            found = exact or (named if len(named) == 1 and not chosen.namespace else [])
        if not found:
            wanted = f"{chosen.type} {chosen.name or ''}".strip()[:200]
            raise ApiError(f"tool_choice: {wanted!r} is not a tool that can be called.", "tool_choice", "invalid_value")
        return found


def entries_of(tools: Iterable[Tool]) -> Iterator[Entry]:
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from (Entry(member, tool) for member in tool.tools)
        elif not isinstance(tool, WebSearch):
            yield Entry(tool)
