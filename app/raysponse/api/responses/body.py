"""The body of POST /v1/responses, and the Turn that it asks for."""

import sys
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from raysponse.core.request.answer_format import TextOptions
from raysponse.core.request.attachment import locate
from raysponse.core.request.body import DialogueBody, refuse_unless_neutral
from raysponse.core.request.items import ITEM_TAGS, PART_TAGS, BuiltinCall, BuiltinResult, CompactionTrigger, Item
from raysponse.core.request.mcp import McpServer, ToolOrServer
from raysponse.core.request.search import SEARCH_INCLUDES, Search
from raysponse.core.request.turn import Turn
from raysponse.core.wire import JsonDict, Name, Wire, refuse

# Ignoring one of these would answer another question than the one asked. Each has the values that ask for nothing.
REFUSED = {
    "prompt": (False,),
    "multi_agent": (False,),
    "n": (1,),
    "best_of": (1,),
    "add_special_tokens": (False,),
    "web_search_options": (),
    "functions": ([],),
    "messages": ([],),
    "previous_input_messages": ([],),
}
LOGPROBS = "message.output_text.logprobs"
ENCRYPTED = "reasoning.encrypted_content"
BARE_PART_TYPES = PART_TAGS.keys() - ITEM_TAGS.keys()


def _as_items(value: Any) -> Any:
    """A string, or a run of bare content parts, is a user message."""

    def is_part(entry: Any) -> bool:
        return isinstance(entry, dict) and str(entry.get("type")) in BARE_PART_TYPES

    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    if not isinstance(value, list):
        return value
    items: list[Any] = []
    for are_parts, run in groupby(value, is_part):
        entries = list(run)
        items += [{"role": "user", "content": entries}] if are_parts else entries
    return items


def _link_builtin_results(items: list[Item]) -> list[Item]:
    """A local shell's result has only an id, which may be its call's `id` in place of the `call_id`."""
    calls = [item for item in items if isinstance(item, BuiltinCall)]
    call_ids = {call.id: call.call_id for call in calls} | {call.call_id: call.call_id for call in calls}
    for item in items:
        if isinstance(item, BuiltinResult):
            item.call_id = call_ids.get(item.call_id, item.call_id)
    return items


class ContextManagement(Wire):
    type: Literal["compaction"]
    compact_threshold: PositiveInt = sys.maxsize  # The model's context then decides.


class PromptCacheOptions(Wire):
    """`mode` and `ttl` are reported as ignored: every prefix is kept, for as long as there is room."""

    prewarm: bool = False
    comparison_response_id: Name | None = None


class ResponsesBody(DialogueBody):
    input: Annotated[
        list[Item], AfterValidator(_link_builtin_results), BeforeValidator(_as_items), BeforeValidator(locate)
    ] = []
    instructions: str | None = None
    stream: bool = False
    tools: list[ToolOrServer] = []
    max_tool_calls: NonNegativeInt | None = None
    text: TextOptions = TextOptions()
    include: Annotated[list[Name], Field(max_length=64)] = []
    metadata: dict[str, str] = {}
    store: bool = True
    background: bool = False
    previous_response_id: Name | None = None
    conversation: Name | None = None
    safety_identifier: Name | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: list[ContextManagement] = []
    prompt_cache_options: PromptCacheOptions = PromptCacheOptions()

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        refuse_unless_neutral(data, REFUSED)
        if isinstance(data.get("conversation"), dict):
            data["conversation"] = data["conversation"].get("id", {})
        if data.get("conversation") and data.get("previous_response_id"):
            refuse("conversation", "It can't be combined with previous_response_id.")
        if data.get("background") is True and data.get("store") is False:
            refuse("background", "It needs store to be true.")
        return super().normalize(data)

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        yield from (f"include.{name}" for name in self.include if name not in (LOGPROBS, ENCRYPTED, *SEARCH_INCLUDES))

    def turn(self, tenant: str) -> Turn:
        items: list[Item] = [item for item in self.input if not isinstance(item, CompactionTrigger)]
        if any(isinstance(item, CompactionTrigger) for item in self.input[:-1]):
            refuse("input", "A compaction_trigger must be the last item.")
        turn = Turn(
            model=self.model,
            items=items,
            settings=self,
            instructions=self.instructions,
            tools=[tool for tool in self.tools if not isinstance(tool, McpServer | Search)],
            servers=[tool for tool in self.tools if isinstance(tool, McpServer)],
            searches=[tool for tool in self.tools if isinstance(tool, Search)],
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            max_tool_calls=self.max_tool_calls,
            logprobs=LOGPROBS in self.include,
            summary=None if self.reasoning.summary == "none" else self.reasoning.summary,
            encrypts_reasoning=ENCRYPTED in self.include,
            includes=SEARCH_INCLUDES.intersection(self.include),
            truncates=self.truncation == "auto",
            compact_threshold=min((entry.compact_threshold for entry in self.context_management), default=None),
            only_compacts=len(items) < len(self.input),
            only_warms_up=self.prompt_cache_options.prewarm,
            awaits_warm_up=self.prompt_cache_options.prewarm,
            tenant=tenant,
            cache_key=self.prompt_cache_key,
            compared_response_id=self.prompt_cache_options.comparison_response_id,
            store=self.store,
            background=self.background,
            previous_response_id=self.previous_response_id,
            conversation_id=self.conversation,
            ignored=frozenset(self.ignored()),
            echo={
                "metadata": self.metadata,
                "prompt_cache_key": self.prompt_cache_key,
                "text": {"format": self.text.format.echo()},
                "safety_identifier": self.safety_identifier,
            },
            **self.answer_fields(self.text.format.answer_fields()),
        )
        return self.continued(turn)
