"""What a client asks for, whichever protocol it spoke."""

import time
from dataclasses import dataclass, field

from raysponse.core.request.items import Item
from raysponse.core.request.mcp import McpServer
from raysponse.core.request.settings import Settings
from raysponse.core.request.tools import InputFormat, Namespace, Tool, ToolChoice
from raysponse.core.wire import JsonDict


@dataclass(frozen=True)
class Turn:
    model: str | None
    items: list[Item]
    settings: Settings  # Only the fields that the request set count.
    instructions: str | None = None
    raw_prompt: str | list[int] | None = None  # In place of items: no template, and no parsing.
    tools: list[Tool] = field(default_factory=list)
    servers: list[McpServer] = field(default_factory=list)
    remote_tools: list[Namespace] = field(default_factory=list)  # Theirs, once they are listed.
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = None
    schema: JsonDict | None = None  # The answer's. It replaces the settings' grammar and json_schema.
    schema_param: str = "text.format.schema"  # Where the client wrote it.
    schema_is_strict: bool = True  # Otherwise what can't be enforced is reported, and not refused.
    schema_description: str | None = None
    pattern: InputFormat | None = None  # A regex or a Lark grammar for the answer. `schema_param` says where it stood.
    repeats_prefill: bool = True  # Whether the answer begins with the prefill, or only continues it.
    logprobs: bool = False
    scores_prompt: bool = False
    summary: str | None = None
    encrypts_reasoning: bool = False
    truncates: bool = False
    compact_threshold: int | None = None  # In tokens of the prompt.
    only_compacts: bool = False
    tenant: str = ""
    cache_key: str | None = None
    arrived: float = field(default_factory=time.monotonic, compare=False)
    store: bool = False
    background: bool = False
    previous_response_id: str | None = None
    conversation_id: str | None = None
    conversation_end: int | None = None  # How far the conversation had come when it was loaded.
    history: list[Item] | None = None  # What either of those stands for, once it is loaded.
    ignored: frozenset[str] = frozenset()
    echo: JsonDict = field(default_factory=dict)  # Fields that the response only repeats.

    @property
    def all_items(self) -> list[Item]:
        return [*(self.history or []), *self.items]
