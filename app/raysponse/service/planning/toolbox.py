"""A turn's tools as the model sees them: plain functions with flat names."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NoReturn

from raysponse.core.request.builtin_tools import BUILTIN_TOOLS, BuiltinTool
from raysponse.core.request.items import AddedTools, Item, SearchResult
from raysponse.core.request.output_spec import Callee, OutputSpec
from raysponse.core.request.search import SEARCH_NAMES, WEB_SEARCH_TYPES
from raysponse.core.request.tools import (
    HOSTED_TOOL_TYPES,
    Choice,
    Chosen,
    Custom,
    Function,
    HostedTool,
    InputFormat,
    Namespace,
    Tool,
    ToolSearch,
)
from raysponse.core.request.turn import Turn
from raysponse.core.wire import refuse

SEARCH = "tool_search"
MAX_TOOLS = 2048
INPUT_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}
QUERY_SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
ADVICE = {
    "mcp": " Give a server_url.",
    **dict.fromkeys(WEB_SEARCH_TYPES, " It needs searxng_url in the server's config, and external_web_access."),
}


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


@dataclass(frozen=True)
class Entry:
    """One tool that can be called, with its namespace."""

    tool: Function | Custom | ToolSearch | BuiltinTool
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

    @property
    def is_deferred(self) -> bool:
        return isinstance(self.tool, Function | Custom) and bool(self.tool.defer_loading)

    def callee(self) -> Callee:
        if isinstance(self.tool, Custom):
            return Callee(self.name, INPUT_SCHEMA, strict=True, input_format=self.tool.format)
        if isinstance(self.tool, ToolSearch):
            return Callee(self.name, self.tool.parameters or QUERY_SCHEMA)
        if isinstance(self.tool, BuiltinTool):
            grammar = self.tool.grammar
            format = InputFormat(type="grammar", syntax="lark", definition=grammar) if grammar else None
            return Callee(self.name, self.tool.parameters, strict=True, input_format=format)
        return Callee(self.name, self.tool.parameters or {}, self.tool.strict)

    def function(self) -> Function:
        notes = [self.namespace.description if self.namespace else None, self.tool.description]
        format = self.tool.format if isinstance(self.tool, Custom) else None
        if format and format.definition:
            notes.append(f"The input must match this {format.syntax} grammar:\n{format.definition}")
        description = "\n".join(filter(None, notes))
        return Function.model_construct(name=self.name, description=description, parameters=self.callee().parameters)


class Toolbox:
    """The tools that a request declares, and those that its items add."""

    def __init__(self, tools: Iterable[Tool], items: Iterable[Item] = ()) -> None:
        self._added_hosted: list[HostedTool] = []
        declared: dict[str, Entry] = {}
        for entry in entries_of(tools):
            known = declared.setdefault(entry.name, entry)
            is_respelled = isinstance(entry.tool, BuiltinTool) and type(known.tool) is type(entry.tool)
            if known != entry and not is_respelled:
                refuse("tools", f"Two different tools are named {entry.name!r}.")
        found: dict[str, Entry] = {}
        for item in items:
            if isinstance(item, AddedTools | SearchResult):
                self._added_hosted += [tool for tool in item.tools if isinstance(tool, HostedTool)]
            if isinstance(item, AddedTools):
                declared |= {entry.name: entry for entry in entries_of(item.tools)}
            elif isinstance(item, SearchResult):
                found |= {entry.name: entry for entry in entries_of(item.tools)}
        self.entries = declared | found
        if len(self.entries) > MAX_TOOLS:
            refuse("tools", f"There are {len(self.entries)} in all, and the limit is {MAX_TOOLS}.", "limit_exceeded")
        can_search = any(isinstance(entry.tool, ToolSearch) for entry in declared.values())
        self._shown = [
            entry for name, entry in self.entries.items() if name in found or not (can_search and entry.is_deferred)
        ]

    def offer(self, turn: Turn) -> tuple[list[Function], OutputSpec]:
        """What the prompt shows and what may be called. A narrower choice keeps the prompt, and so its cache."""
        mode, allowed = self._allowed(turn)
        can_call = bool(allowed) and turn.max_tool_calls != 0
        if mode == "required" and not can_call:
            refuse("tool_choice", "A call is required, but no tool can be called.")
        if mode == "none" or not can_call:
            return [], OutputSpec()
        shown = {entry.name: entry for entry in [*self._shown, *allowed]}
        callees = {entry.name: entry.callee() for entry in allowed}
        is_forced = isinstance(turn.tool_choice, Choice) and turn.tool_choice.type != "allowed_tools"
        spec = OutputSpec(
            callees=tuple(callees.values()),
            is_subset=len(callees) < len(shown),
            must_call=mode == "required",
            max_calls=1 if is_forced or not turn.parallel_tool_calls else turn.max_tool_calls,
        )
        return [entry.function() for entry in shown.values()], spec

    def _allowed(self, turn: Turn) -> tuple[str, list[Entry]]:
        """The mode of the turn's choice, and the tools that it leaves.

        Where only hosted tools are left, the turn is refused: the model would invent what they were to find.
        """
        choice = turn.tool_choice
        hosted = [tool for tool in turn.tools if isinstance(tool, HostedTool)] + self._added_hosted
        if not isinstance(choice, Choice):
            expects_tools = choice != "none" and not turn.only_compacts
            if hosted and expects_tools and not (self.entries or turn.servers):
                _refuse_hosted("tools", hosted[0].type)
            return choice, self._shown
        is_list = choice.type == "allowed_tools"
        mode = (choice.mode or "auto") if is_list else "required"
        chosen = (choice.tools or []) if is_list else [choice]
        hosted_keys = {(tool.type, tool.server_label) for tool in hosted}
        searches = {SEARCH_NAMES[search.type] for search in turn.searches}
        hosted_types = [kind for kind in HOSTED_TOOL_TYPES if SEARCH_NAMES.get(kind) not in searches]
        runnable = {
            (one.type, one.name, one.namespace, one.server_label): one
            for one in chosen
            if one.type not in hosted_types and (one.type, one.server_label) not in hosted_keys
        }
        if chosen and not runnable and mode != "none":
            _refuse_hosted("tool_choice", chosen[0].type)
        return mode, [entry for one in runnable.values() for entry in self._find(one)]

    def _find(self, chosen: Chosen) -> list[Entry]:
        entries = self.entries.values()
        if chosen.type == "namespace":
            found = [entry for entry in entries if entry.namespace_name == chosen.name]
        elif chosen.type == "mcp":
            of_server = [entry for entry in entries if entry.namespace_name == chosen.server_label]
            found = [entry for entry in of_server if chosen.name in (None, entry.own_name)]
        elif chosen.type in SEARCH_NAMES:
            found = [self.entries[SEARCH_NAMES[chosen.type]]]
        elif chosen.type in BUILTIN_TOOLS:
            found = [entry for entry in entries if isinstance(entry.tool, BUILTIN_TOOLS[chosen.type])]
        else:
            name = chosen.name or SEARCH
            named = [entry for entry in entries if entry.tool.type == chosen.type and entry.own_name == name]
            found = [entry for entry in named if entry.namespace_name == chosen.namespace]
            if not found and len(named) == 1 and not chosen.namespace:
                found = named
        if not found:
            wanted = f"{chosen.type} {chosen.name or ''}".strip()[:200]
            refuse("tool_choice", f"{wanted!r} is not a tool that can be called.")
        return found


def _refuse_hosted(param: str, kind: str) -> NoReturn:
    reason = f"This server can't run the tool {kind}, and the request leaves no other to call.{ADVICE.get(kind, '')}"
    refuse(param, reason, "unsupported_parameter")


def entries_of(tools: Iterable[Tool]) -> Iterator[Entry]:
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from (Entry(member, tool) for member in tool.tools)
        elif not isinstance(tool, HostedTool):
            yield Entry(tool)
