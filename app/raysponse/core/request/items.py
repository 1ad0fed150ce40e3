"""The items of a conversation, in the shape of the Responses API."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, Tag, TypeAdapter, ValidationError, model_validator

from raysponse.core.request.answer_format import TextOptions
from raysponse.core.request.attachment import SPELLINGS, Attachment, file_id_of
from raysponse.core.request.builtin_tools import BUILTIN_TOOLS
from raysponse.core.request.mcp import ListedTool
from raysponse.core.request.tools import Tool, ToolUpdate
from raysponse.core.wire import CallId, JsonDict, Name, Wire, by_type

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Text(Wire):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"] = "input_text"
    text: str


class Refusal(Wire):
    type: Literal["refusal"]
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


def _as_parts(value: Any) -> Any:
    return [Text(text=value)] if isinstance(value, str) else value


TEXT_TAGS = {
    **dict.fromkeys(("input_text", "output_text", "text", "reasoning_text", "summary_text"), "Text"),
    "refusal": "Refusal",
}
TextPart = Annotated[Annotated[Text, Tag("Text")] | Annotated[Refusal, Tag("Refusal")], by_type("a part", TEXT_TAGS)]
Content = Annotated[list[TextPart], BeforeValidator(_as_parts)]


class Thinking(Wire):
    """Reasoning within an assistant's message, where other providers put it."""

    type: Literal["thinking", "reasoning"]
    thinking: Content = []

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        for name in ("reasoning", "text"):
            if name in data and "thinking" not in data:
                data["thinking"] = data.pop(name)
        return data

    @property
    def text(self) -> str:
        return text_of(self.thinking)


class Unreadable(Wire):
    """A part whose contents only another provider has or can decrypt. It is reported, and a file leaves a note."""

    type: Name
    param: str = Field("input", exclude=True)  # Where the client wrote it.

    @property
    def is_file(self) -> bool:
        return self.type in SPELLINGS

    @property
    def text(self) -> str:
        if self.type in ENCRYPTED_PART_TYPES:
            return ""
        return f"[{SPELLINGS.get(self.type, 'video')}, not available]"

    def ignored(self) -> Iterator[str]:
        yield "file_id" if self.is_file else self.type


ENCRYPTED_PART_TYPES = ("redacted_thinking", "encrypted_content")
PART_TAGS = {
    **TEXT_TAGS,
    **dict.fromkeys(SPELLINGS, "Attachment"),
    **dict.fromkeys(("thinking", "reasoning"), "Thinking"),
    **dict.fromkeys(("input_video_reference", *ENCRYPTED_PART_TYPES), "Unreadable"),
}
Part = Annotated[
    Annotated[Text, Tag("Text")]
    | Annotated[Refusal, Tag("Refusal")]
    | Annotated[Attachment, Tag("Attachment")]
    | Annotated[Thinking, Tag("Thinking")]
    | Annotated[Unreadable, Tag("Unreadable")],
    by_type("a part", PART_TAGS, special=lambda part: "Unreadable" if file_id_of(part) else None),
]
MixedContent = Annotated[list[Part], BeforeValidator(_as_parts)]


def is_medium(part: Part) -> bool:
    return isinstance(part, Attachment) and part.kind is not None


def text_of(content: Iterable[Part]) -> str:
    return "\n".join(part.text for part in content)


def _as_json_text(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value


Arguments = Annotated[str, BeforeValidator(_as_json_text)]  # JSON text, which many clients replay as an object.


class BaseItem(Wire):
    id: Name | None = None
    status: Name | None = None


class Message(BaseItem):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    name: Name | None = None  # The speaker's.
    content: MixedContent


class AgentMessage(BaseItem):
    """What one agent of a team wrote to another."""

    type: Literal["agent_message"]
    author: Name | None = None
    recipient: Name | None = None
    content: MixedContent


class TimeReminder(BaseItem):
    type: Literal["current_time_reminder"]
    current_time: Name


class ReasoningUpdate(Wire):
    effort: Effort | None = None


class ConfigurationUpdate(BaseItem):
    """A change of effort, format or tools, which holds until a later one."""

    type: Literal["configuration_update"]
    reasoning: ReasoningUpdate | None = None
    text: TextOptions | None = None
    tools: ToolUpdate | None = None


class Reasoning(BaseItem):
    type: Literal["reasoning"] = "reasoning"
    content: Content = []
    summary: Content = []
    encrypted_content: str | None = None

    @property
    def text(self) -> str:
        return text_of(self.content) or text_of(self.summary)


class Call(BaseItem):
    type: Literal["function_call"] = "function_call"
    call_id: CallId
    name: Name
    namespace: Name | None = None
    arguments: Arguments = "{}"


class CustomCall(BaseItem):
    type: Literal["custom_tool_call"] = "custom_tool_call"
    call_id: CallId
    name: Name
    namespace: Name | None = None
    input: str = ""


class Result(BaseItem):
    type: Literal["function_call_output", "custom_tool_call_output"] = "function_call_output"
    call_id: CallId = ""  # None is needed with a name: a tool may speak without having been called.
    name: Name | None = None
    namespace: Name | None = None
    output: MixedContent

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if "call_id" not in self.model_fields_set and not self.name:
            raise ValueError("It needs a call_id or a name")
        return self


# For each call of a tool that the API itself defines, the fields that are its arguments.
BUILTIN_ARGUMENTS = {
    "shell_call": ("action",),
    "local_shell_call": ("action",),
    "apply_patch_call": ("operation",),
    "computer_call": ("action", "actions"),
    "clock_call": (),
    "program": ("code",),
    "video_metadata_call": ("video_id", "file_id"),
    "video_read_call": ("video_id", "file_id", "start_seconds", "end_seconds", "modalities", "frames"),
}


class BuiltinCall(BaseItem):
    """A past call of such a tool. The model sees it as a function's."""

    type: Name
    call_id: CallId

    @property
    def name(self) -> str:
        return self.type.removesuffix("_call")

    @property
    def arguments(self) -> JsonDict:
        fields = self.model_extra or {}
        tool = BUILTIN_TOOLS.get(self.name)
        as_written = tool.arguments_of(fields) if tool else None
        return as_written or {name: fields[name] for name in BUILTIN_ARGUMENTS[self.type] if name in fields}

    def ignored(self) -> Iterator[str]:
        yield from (name for name in super().ignored() if name not in (*BUILTIN_ARGUMENTS[self.type], "environment"))


PARTS = TypeAdapter(list[Part])


class ImageResult(BaseItem):
    """A tool's result that may have images. Each turn decides anew which of them the model is shown."""

    _shown: tuple[Attachment, ...] = ()

    @property
    def shown(self) -> tuple[Attachment, ...]:
        return self._shown

    def show(self, images: Iterable[Attachment]) -> None:
        self._shown = tuple(images)

    def image_parts(self) -> list[Part]:
        """As they came: they have passed no limit."""
        raise NotImplementedError


class BuiltinResult(ImageResult):
    type: Name
    call_id: CallId
    output: Any = None
    result: Any = None  # A program's.

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        if data["type"] == "local_shell_call_output" and "id" in data:
            data.setdefault("call_id", data["id"])
        return data

    @property
    def holds_media(self) -> bool:
        return self.type in ("computer_call_output", "video_read_call_output") and isinstance(self.output, dict)

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        if self.holds_media and self.type != "computer_call_output":
            yield f"{self.type}.output"

    def image_parts(self) -> list[Part]:
        if not (self.holds_media and self.type == "computer_call_output"):
            return []
        sources = [name for name in ("image_url", "file_id") if isinstance(self.output.get(name), str)]
        return PARTS.validate_python([{"type": "input_image", name: self.output[name]} for name in sources[:1]])


class SearchCall(BaseItem):
    type: Literal["tool_search_call"]
    call_id: CallId = ""  # A search that another provider ran itself has none.
    execution: Name = "client"
    arguments: Any = {}


class SearchResult(BaseItem):
    type: Literal["tool_search_output"]
    call_id: CallId = ""
    execution: Name = "client"
    tools: list[Tool]


class AddedTools(BaseItem):
    type: Literal["additional_tools"]
    role: Name = "developer"
    tools: list[Tool]


class McpListing(BaseItem):
    type: Literal["mcp_list_tools"] = "mcp_list_tools"
    server_label: Name
    tools: list[ListedTool]
    error: str | None = None


class McpApprovalRequest(BaseItem):
    type: Literal["mcp_approval_request"]
    id: Name
    server_label: Name
    name: Name
    arguments: Arguments = "{}"


class McpApproval(BaseItem):
    type: Literal["mcp_approval_response"]
    approval_request_id: Name
    approve: bool
    reason: str | None = None


class McpCall(ImageResult):
    type: Literal["mcp_call"]
    server_label: Name
    name: Name
    arguments: Arguments = "{}"
    approval_request_id: Name | None = None
    output: str | None = None
    error: JsonDict | str | None = None
    images: list[str] | None = None  # As data URLs. The API has no field for them, so this one is ours.

    def image_parts(self) -> list[Part]:
        return PARTS.validate_python([{"type": "input_image", "image_url": url} for url in self.images or ()])


SEARCH_CALL_TYPES = ("file_search_call", "web_search_call")


class ServerSearch(BaseItem):
    """A search of files or of the web whose item says what it found. Any other is a `HostedCall`."""

    type: Literal["file_search_call", "web_search_call"]
    queries: Any = None
    action: Any = None
    results: list[JsonDict] | None = None
    unlisted_results: list[JsonDict] | None = None  # In the store, where the client didn't ask to see them.
    error: str | None = None

    @classmethod
    def fits(cls, item: JsonDict) -> bool:
        if item.get("type") not in SEARCH_CALL_TYPES:
            return False
        try:
            search = cls.model_validate(item)
        except ValidationError:
            return False
        return search.results is not None or search.unlisted_results is not None or bool(search.error)

    @property
    def name(self) -> str:
        return self.type.removesuffix("_call")

    @property
    def query(self) -> str:
        action = self.action if isinstance(self.action, dict) else {}
        queries = self.queries or action.get("queries") or action.get("query") or ""
        return "\n".join(map(str, queries)) if isinstance(queries, list) else str(queries)

    @property
    def found(self) -> list[JsonDict]:
        return self.results or self.unlisted_results or []


class Reference(BaseItem):
    type: Literal["item_reference"] = "item_reference"
    id: Name


class Compaction(BaseItem):
    type: Literal["compaction"] = "compaction"
    encrypted_content: str


class CompactionTrigger(BaseItem):
    type: Literal["compaction_trigger"]


class HostedCall(BaseItem):
    """What another provider did by itself earlier in this conversation. It is ignored and reported."""

    type: Name

    def ignored(self) -> Iterator[str]:
        yield self.type


HOSTED_TYPES = (
    *SEARCH_CALL_TYPES,
    "code_interpreter_call",
    "image_generation_call",
    "reasoning_deadline",
)
ITEM_TAGS = {
    "message": "Message",
    "agent_message": "AgentMessage",
    "current_time_reminder": "TimeReminder",
    "configuration_update": "ConfigurationUpdate",
    "reasoning": "Reasoning",
    "function_call": "Call",
    "function_call_output": "Result",
    "custom_tool_call": "CustomCall",
    "custom_tool_call_output": "Result",
    "tool_search_call": "SearchCall",
    "tool_search_output": "SearchResult",
    "additional_tools": "AddedTools",
    "mcp_list_tools": "McpListing",
    "mcp_approval_request": "McpApprovalRequest",
    "mcp_approval_response": "McpApproval",
    "mcp_call": "McpCall",
    "item_reference": "Reference",
    "compaction": "Compaction",
    "compaction_trigger": "CompactionTrigger",
    **dict.fromkeys(BUILTIN_ARGUMENTS, "BuiltinCall"),
    **{f"{call}_output": "BuiltinResult" for call in BUILTIN_ARGUMENTS},
    **dict.fromkeys(HOSTED_TYPES, "HostedCall"),
}


def _special_tag(item: JsonDict) -> str | None:
    if ServerSearch.fits(item):
        return "ServerSearch"
    keys = [key for key, value in item.items() if value is not None]
    return "Reference" if keys == ["id"] else None


Item = Annotated[
    Annotated[Message, Tag("Message")]
    | Annotated[AgentMessage, Tag("AgentMessage")]
    | Annotated[TimeReminder, Tag("TimeReminder")]
    | Annotated[ConfigurationUpdate, Tag("ConfigurationUpdate")]
    | Annotated[Reasoning, Tag("Reasoning")]
    | Annotated[Call, Tag("Call")]
    | Annotated[CustomCall, Tag("CustomCall")]
    | Annotated[Result, Tag("Result")]
    | Annotated[BuiltinCall, Tag("BuiltinCall")]
    | Annotated[BuiltinResult, Tag("BuiltinResult")]
    | Annotated[SearchCall, Tag("SearchCall")]
    | Annotated[SearchResult, Tag("SearchResult")]
    | Annotated[AddedTools, Tag("AddedTools")]
    | Annotated[McpListing, Tag("McpListing")]
    | Annotated[McpApprovalRequest, Tag("McpApprovalRequest")]
    | Annotated[McpApproval, Tag("McpApproval")]
    | Annotated[McpCall, Tag("McpCall")]
    | Annotated[ServerSearch, Tag("ServerSearch")]
    | Annotated[Reference, Tag("Reference")]
    | Annotated[Compaction, Tag("Compaction")]
    | Annotated[CompactionTrigger, Tag("CompactionTrigger")]
    | Annotated[HostedCall, Tag("HostedCall")],
    by_type("an item", ITEM_TAGS, default="message", special=_special_tag),
]


def attachments_of(items: Iterable[Item]) -> list[Attachment]:
    return [part for item in items for part in _parts_of(item) if isinstance(part, Attachment)]


def with_attachments(items: Iterable[Item], change: Callable[[Attachment], list[Part]]) -> list[Item]:
    """The items, with each attachment replaced by the parts that `change` gives for it."""

    def changed(item: Item) -> Item:
        parts: list[Part] = []
        for part in _parts_of(item):
            parts += change(part) if isinstance(part, Attachment) else [part]
        field = "output" if isinstance(item, Result) else "content"
        return item.model_copy(update={field: parts})

    return [changed(item) if attachments_of([item]) else item for item in items]


def _parts_of(item: Item) -> list[Part]:
    if isinstance(item, Message | AgentMessage):
        return item.content
    return item.output if isinstance(item, Result) else []
