"""The items of a conversation, in the shape of the Responses API."""

from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Tag

from raysponse.core.request.attachment import SPELLINGS, Attachment
from raysponse.core.request.mcp import ListedTool
from raysponse.core.request.tools import Tool
from raysponse.core.wire import JsonDict, Wire, by_type


class Text(Wire):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"] = "input_text"
    text: str


class Refusal(Wire):
    type: Literal["refusal"]
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


TEXT_TAGS = {
    **dict.fromkeys(("input_text", "output_text", "text", "reasoning_text", "summary_text"), "Text"),
    "refusal": "Refusal",
}
PART_TAGS = TEXT_TAGS | dict.fromkeys(SPELLINGS, "Attachment")
TextPart = Annotated[Annotated[Text, Tag("Text")] | Annotated[Refusal, Tag("Refusal")], by_type("a part", TEXT_TAGS)]
Part = Annotated[
    Annotated[Text, Tag("Text")] | Annotated[Refusal, Tag("Refusal")] | Annotated[Attachment, Tag("Attachment")],
    by_type("a part", PART_TAGS),
]
STRING_AS_TEXT = BeforeValidator(lambda value: [Text(text=value)] if isinstance(value, str) else value)
Content = Annotated[list[TextPart], STRING_AS_TEXT]
MixedContent = Annotated[list[Part], STRING_AS_TEXT]


def is_medium(part: Part) -> bool:
    return isinstance(part, Attachment) and part.kind is not None


def text_of(content: Iterable[Part]) -> str:
    return "\n".join(part.text for part in content)


class BaseItem(Wire):
    id: str | None = None
    status: str | None = None


class Message(BaseItem):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    name: str | None = None  # The speaker's.
    content: MixedContent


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
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"


class CustomCall(BaseItem):
    type: Literal["custom_tool_call"] = "custom_tool_call"
    call_id: str
    name: str
    namespace: str | None = None
    input: str = ""


class Result(BaseItem):
    type: Literal["function_call_output", "custom_tool_call_output"] = "function_call_output"
    call_id: str
    output: MixedContent


class SearchCall(BaseItem):
    type: Literal["tool_search_call"]
    call_id: str = ""  # A search that another provider ran itself has none.
    execution: str = "client"
    arguments: Any = {}


class SearchResult(BaseItem):
    type: Literal["tool_search_output"]
    call_id: str = ""
    execution: str = "client"
    tools: list[Tool]


class AddedTools(BaseItem):
    type: Literal["additional_tools"]
    role: str = "developer"
    tools: list[Tool]


class McpListing(BaseItem):
    type: Literal["mcp_list_tools"] = "mcp_list_tools"
    server_label: str
    tools: list[ListedTool]
    error: str | None = None


class McpApprovalRequest(BaseItem):
    type: Literal["mcp_approval_request"]
    id: str
    server_label: str
    name: str
    arguments: str = "{}"


class McpApproval(BaseItem):
    type: Literal["mcp_approval_response"]
    approval_request_id: str
    approve: bool
    reason: str | None = None


class McpCall(BaseItem):
    type: Literal["mcp_call"]
    server_label: str
    name: str
    arguments: str = "{}"
    approval_request_id: str | None = None
    output: str | None = None
    error: JsonDict | str | None = None


class Reference(BaseItem):
    type: Literal["item_reference"] = "item_reference"
    id: str


class Compaction(BaseItem):
    type: Literal["compaction"] = "compaction"
    encrypted_content: str


class CompactionTrigger(BaseItem):
    type: Literal["compaction_trigger"]


class HostedCall(BaseItem):
    """What another provider's own tools did earlier in this conversation."""

    type: str

    def ignored(self) -> Iterator[str]:
        yield self.type


HOSTED_TYPES = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call")
ITEM_TAGS = {
    "message": "Message",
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
    **dict.fromkeys(HOSTED_TYPES, "HostedCall"),
}
Item = Annotated[
    Annotated[Message, Tag("Message")]
    | Annotated[Reasoning, Tag("Reasoning")]
    | Annotated[Call, Tag("Call")]
    | Annotated[CustomCall, Tag("CustomCall")]
    | Annotated[Result, Tag("Result")]
    | Annotated[SearchCall, Tag("SearchCall")]
    | Annotated[SearchResult, Tag("SearchResult")]
    | Annotated[AddedTools, Tag("AddedTools")]
    | Annotated[McpListing, Tag("McpListing")]
    | Annotated[McpApprovalRequest, Tag("McpApprovalRequest")]
    | Annotated[McpApproval, Tag("McpApproval")]
    | Annotated[McpCall, Tag("McpCall")]
    | Annotated[Reference, Tag("Reference")]
    | Annotated[Compaction, Tag("Compaction")]
    | Annotated[CompactionTrigger, Tag("CompactionTrigger")]
    | Annotated[HostedCall, Tag("HostedCall")],
    by_type("an item", ITEM_TAGS, default="message"),
]


def attachments_of(items: Iterable[Item]) -> list[Attachment]:
    return [part for item in items for part in _parts_of(item) if isinstance(part, Attachment)]


def with_attachments(items: Iterable[Item], change: Callable[[Attachment], list[Part]]) -> list[Item]:
    def changed(item: Item) -> Item:
        parts = [new for part in _parts_of(item) for new in (change(part) if isinstance(part, Attachment) else [part])]
        return item.model_copy(update={"content" if isinstance(item, Message) else "output": parts})

    return [changed(item) if attachments_of([item]) else item for item in items]


def _parts_of(item: Item) -> list[Part]:
    return item.content if isinstance(item, Message) else item.output if isinstance(item, Result) else []
