"""The messages of a Messages request and their content blocks, as clients write them."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from raysponse.api.messages.tools import DeclaredTool
from raysponse.core.request.items import Effort
from raysponse.core.wire import CallId, JsonDict, Name, Wire, by_type


def _as_blocks(content: Any) -> Any:
    return [TextBlock(type="text", text=content)] if isinstance(content, str) else content


class TextBlock(Wire):
    type: Literal["text"]
    text: str


TextContent = Annotated[list[TextBlock], BeforeValidator(_as_blocks)]


class Base64Source(Wire):
    type: Literal["base64"]
    media_type: Annotated[str, Field(pattern=r"^[\w.+-]{1,64}/[\w.+-]{1,128}$")]
    data: str


class UrlSource(Wire):
    type: Literal["url"]
    url: str


class FileSource(Wire):
    type: Literal["file"]
    file_id: Name


class ImageBlock(Wire):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource | FileSource, Discriminator("type")]


class TextSource(Wire):
    type: Literal["text"]
    media_type: Name = "text/plain"
    data: str


class ContentSource(Wire):
    type: Literal["content"]
    content: Annotated[list[Annotated[TextBlock | ImageBlock, Discriminator("type")]], BeforeValidator(_as_blocks)]


class DocumentBlock(Wire):
    type: Literal["document"]
    source: Annotated[Base64Source | UrlSource | FileSource | TextSource | ContentSource, Discriminator("type")]
    title: str | None = None
    context: str | None = None


class SearchResultBlock(Wire):
    type: Literal["search_result"]
    source: str
    title: str
    content: TextContent


class ToolReferenceBlock(Wire):
    """Reveals a deferred tool."""

    type: Literal["tool_reference"]
    tool_name: Name


class ForeignBlock(Wire):
    """What Anthropic's servers did themselves, or only they can read. It is ignored and reported."""

    type: Name

    def ignored(self) -> Iterator[str]:
        yield self.type


FOREIGN_TYPES = (
    *("redacted_thinking", "container_upload", "fallback", "browser_state"),
    *("server_tool_use", "mcp_tool_use", "mcp_tool_listing", "mcp_tool_result", "advisor_tool_result"),
    *("web_search_tool_result", "web_fetch_tool_result", "tool_search_tool_result", "code_execution_tool_result"),
    *("bash_code_execution_tool_result", "text_editor_code_execution_tool_result"),
)


def _by_type(noun: str, tags: dict[str, str]) -> Discriminator:
    """An error lists only the types that are served."""
    return by_type(noun, tags, special=lambda block: "ForeignBlock" if block.get("type") in FOREIGN_TYPES else None)


PART_TAGS = {
    "text": "TextBlock",
    "image": "ImageBlock",
    "document": "DocumentBlock",
    "search_result": "SearchResultBlock",
}
PartBlock = (
    Annotated[TextBlock, Tag("TextBlock")]
    | Annotated[ImageBlock, Tag("ImageBlock")]
    | Annotated[DocumentBlock, Tag("DocumentBlock")]
    | Annotated[SearchResultBlock, Tag("SearchResultBlock")]
    | Annotated[ForeignBlock, Tag("ForeignBlock")]
)
ResultBlock = Annotated[
    PartBlock | Annotated[ToolReferenceBlock, Tag("ToolReferenceBlock")],
    _by_type("a block", PART_TAGS | {"tool_reference": "ToolReferenceBlock"}),
]


class ToolResultBlock(Wire):
    type: Literal["tool_result"]
    tool_use_id: CallId
    content: Annotated[list[ResultBlock], BeforeValidator(_as_blocks)] = []
    is_error: bool = False
    status: Literal["running", "completed", "failed"] | None = None


class ThinkingBlock(Wire):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Wire):
    type: Literal["tool_use"]
    id: CallId
    name: Name
    input: JsonDict = {}


class ChangedTool(Wire):
    """A tool by its name, or its definition."""

    type: Name
    name: Name = ""
    definition: DeclaredTool | None = None

    def ignored(self) -> Iterator[str]:
        yield from super().ignored() if self.type in ("tool_reference", "tool_definition") else [self.type]


class ToolChangeBlock(Wire):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


class CompactionBlock(Wire):
    """A summary that Anthropic's servers wrote, which stands for all that precedes it."""

    type: Literal["compaction"]
    content: str = ""
    tool_changes: list[ToolChangeBlock] = []


UserBlock = Annotated[
    PartBlock | Annotated[ToolResultBlock, Tag("ToolResultBlock")] | Annotated[CompactionBlock, Tag("CompactionBlock")],
    _by_type("a user's block", PART_TAGS | {"tool_result": "ToolResultBlock", "compaction": "CompactionBlock"}),
]
AssistantBlock = Annotated[
    Annotated[TextBlock, Tag("TextBlock")]
    | Annotated[ThinkingBlock, Tag("ThinkingBlock")]
    | Annotated[ToolUseBlock, Tag("ToolUseBlock")]
    | Annotated[CompactionBlock, Tag("CompactionBlock")]
    | Annotated[ForeignBlock, Tag("ForeignBlock")],
    _by_type(
        "an assistant's block",
        {"text": "TextBlock", "thinking": "ThinkingBlock", "tool_use": "ToolUseBlock", "compaction": "CompactionBlock"},
    ),
]
SystemBlock = Annotated[
    Annotated[TextBlock, Tag("TextBlock")] | Annotated[ToolChangeBlock, Tag("ToolChangeBlock")],
    by_type(
        "a system block", {"text": "TextBlock", "tool_addition": "ToolChangeBlock", "tool_removal": "ToolChangeBlock"}
    ),
]


class UserMessage(Wire):
    role: Literal["user"]
    content: Annotated[list[UserBlock], BeforeValidator(_as_blocks)]


class AssistantMessage(Wire):
    role: Literal["assistant"]
    content: Annotated[list[AssistantBlock], BeforeValidator(_as_blocks)]


class EffortConfig(Wire):
    effort: Effort | None = None


class SystemMessage(Wire):
    role: Literal["system"]
    content: Annotated[list[SystemBlock], BeforeValidator(_as_blocks)] = []
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: EffortConfig = EffortConfig()


AnyMessage = Annotated[UserMessage | AssistantMessage | SystemMessage, Discriminator("role")]
