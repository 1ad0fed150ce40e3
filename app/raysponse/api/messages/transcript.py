"""Turns a request's messages into items. Agents replay their history for ever, so a fault in it is repaired."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence

from pydantic import TypeAdapter

from raysponse.api.messages.blocks import (
    AnyMessage,
    AssistantMessage,
    Base64Source,
    CompactionBlock,
    ContentSource,
    DocumentBlock,
    FileSource,
    ImageBlock,
    SearchResultBlock,
    SystemMessage,
    TextBlock,
    TextSource,
    ThinkingBlock,
    ToolChangeBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
    UrlSource,
    UserMessage,
)
from raysponse.api.messages.tools import ShownTools
from raysponse.core.request.items import (
    Call,
    Effort,
    Item,
    Message,
    Part,
    Reasoning,
    Result,
    Text,
    attachments_of,
    with_attachments,
)
from raysponse.core.wire import Wire
from raysponse.service.planning.compaction import SUMMARY_NOTE
from raysponse.service.planning.tool_images import count_dropped

# Claude Code's first line differs from request to request, and would defeat the prefix cache.
ATTRIBUTION_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
UNSEEN_IMAGE = "[image, not shown: this model can't see images]"
OLD_IMAGE = "[image, no longer shown]"
UNKNOWN_CALL = "[output of a tool]"
FAILED_CALL = "The call failed."

PART: TypeAdapter[Part] = TypeAdapter(Part)


class Transcript:
    """Reads a conversation into `items`, and notes what it changes: the tools, the effort and the answer's start."""

    def __init__(self, tools: ShownTools, sees_images: bool, max_attachments: int) -> None:
        self.items: list[Item] = []
        self.prefill = ""
        self.effort: Effort | None = None
        self.ignored: set[str] = set()
        self._tools = tools
        self._sees_images = sees_images
        self._max_attachments = max_attachments
        self._call_ids: set[str] = set()
        self._system_count = 0  # Of the first items, those that the `system` field gave.

    def read(self, system: Sequence[TextBlock], messages: Sequence[AnyMessage]) -> None:
        self._add_system(system)
        self._system_count = len(self.items)
        last_user = max((index for index, one in enumerate(messages) if isinstance(one, UserMessage)), default=-1)
        for index, message in enumerate(messages):
            if isinstance(message, UserMessage):
                self._read_user(message, f"messages[{index}]", is_question=index == last_user)
            elif isinstance(message, SystemMessage):
                self._read_system(message, is_cleared=message.clear_at != "never" and index < last_user)
            elif index == len(messages) - 1 and _is_prefill(message):
                self._read_prefill(message)
            else:
                self._read_assistant(message)
        self._drop_old_images(f"messages[{last_user}].")

    def _drop_old_images(self, question_path: str) -> None:
        """An agent that has taken too many screenshots would otherwise be refused from then on."""
        attachments = attachments_of(self.items)
        paths = [part.param for part in attachments if part.kind == "image"]
        room = self._max_attachments - (len(attachments) - len(paths))
        old = {path for path in paths[: count_dropped(len(paths), room)] if not path.startswith(question_path)}
        if old:
            self.ignored.add("messages.content.image")
            self.items = with_attachments(
                self.items, lambda part: [Text(text=OLD_IMAGE) if part.param in old else part]
            )

    def _read_system(self, message: SystemMessage, is_cleared: bool) -> None:
        """It stays in its place. Joined to the first system message, it would change the prompt from there on."""
        self.effort = message.output_config.effort or self.effort
        self._change_tools(block for block in message.content if isinstance(block, ToolChangeBlock))
        if not is_cleared:
            self._add_system([block for block in message.content if isinstance(block, TextBlock)])

    def _add_system(self, blocks: Sequence[TextBlock]) -> None:
        texts = (ATTRIBUTION_LINE.sub("", block.text) for block in blocks)
        parts: list[Part] = [Text(text=text) for text in texts if text]
        if parts:
            self.items.append(Message(role="system", content=parts))

    def _read_user(self, message: UserMessage, path: str, is_question: bool) -> None:
        parts: list[Part] = []
        for index, block in enumerate(message.content):
            place = f"{path}.content[{index}]"
            if isinstance(block, ToolResultBlock):
                self.items.append(self._result(block, place))
            elif isinstance(block, CompactionBlock):
                self._compact(block)
            else:
                parts += self._parts(block, place, is_question)
        if parts:
            self.items.append(Message(role="user", content=parts))

    def _result(self, result: ToolResultBlock, path: str) -> Item:
        parts: list[Part] = [Text(text=FAILED_CALL)] if result.is_error or result.status == "failed" else []
        for index, block in enumerate(result.content):
            parts += self._parts(block, f"{path}.content[{index}]", is_question=False)
        if result.tool_use_id not in self._call_ids:
            return Message(role="user", content=[Text(text=UNKNOWN_CALL), *parts])
        return Result(call_id=result.tool_use_id, output=parts)

    def _read_assistant(self, message: AssistantMessage) -> None:
        for block in message.content:
            match block:
                case TextBlock():
                    self.items.append(Message(role="assistant", content=[Text(text=block.text)]))
                case ThinkingBlock():  # The text counts if there is one. A signature that isn't ours holds nothing.
                    content = [Text(text=block.thinking)] if block.thinking else []
                    self.items.append(Reasoning(content=[*content], encrypted_content=block.signature or None))
                case ToolUseBlock():
                    self._call_ids.add(block.id)
                    arguments = json.dumps(block.input, ensure_ascii=False)
                    self.items.append(Call(call_id=block.id, name=block.name, arguments=arguments))
                case CompactionBlock():
                    self._compact(block)

    def _read_prefill(self, message: AssistantMessage) -> None:
        self.prefill = "".join(block.text for block in message.content if isinstance(block, TextBlock))
        if any(isinstance(block, ThinkingBlock) for block in message.content):
            self.ignored.add("messages.content.thinking")

    def _compact(self, block: CompactionBlock) -> None:
        self._change_tools(block.tool_changes)
        if block.content:  # It is null where the compaction failed.
            del self.items[self._system_count :]
            self._call_ids.clear()
            self.items.append(Message(role="user", content=[Text(text=SUMMARY_NOTE + block.content)]))

    def _change_tools(self, changes: Iterable[ToolChangeBlock]) -> None:
        for change in changes:
            if change.tool.definition:
                self._tools.define(change.tool.definition)
            elif change.tool.type != "tool_reference":
                continue
            elif change.type == "tool_addition":
                self._tools.reveal(change.tool.name)
            else:
                self._tools.hide(change.tool.name)

    def _parts(self, block: Wire, path: str, is_question: bool) -> Iterator[Part]:
        match block:
            case TextBlock():
                yield Text(text=block.text)
            case ImageBlock() if self._sees_images or is_question:  # A question about an unseen image is refused.
                yield _attachment("input_image", block.source, path)
            case ImageBlock():
                self.ignored.add("messages.content.image")
                yield Text(text=UNSEEN_IMAGE)
            case DocumentBlock():
                yield from self._document(block, path, is_question)
            case SearchResultBlock():
                yield Text(text=f"[search result: {block.title}, from {block.source}]")
                yield from (Text(text=passage.text) for passage in block.content)
            case ToolReferenceBlock():
                self._tools.reveal(block.tool_name)
                yield Text(text=f"The tool {block.tool_name} can now be called.")

    def _document(self, document: DocumentBlock, path: str, is_question: bool) -> Iterator[Part]:
        yield Text(text=f"[document: {document.title}]" if document.title else "[document]")
        if document.context:
            yield Text(text=f"[context: {document.context}]")
        source = document.source
        if isinstance(source, TextSource):
            yield Text(text=source.data)
        elif isinstance(source, ContentSource):
            for index, block in enumerate(source.content):
                yield from self._parts(block, f"{path}.source.content[{index}]", is_question)
        else:
            yield _attachment("input_file", source, path)


def _is_prefill(last: AssistantMessage) -> bool:
    return not any(isinstance(block, ToolUseBlock | CompactionBlock) for block in last.content)


def _attachment(kind: str, source: Base64Source | UrlSource | FileSource, path: str) -> Part:
    match source:
        case Base64Source():
            fields = {"source": f"data:{source.media_type};base64,{source.data}"}
        case UrlSource():
            fields = {"source": source.url}
        case FileSource():
            fields = {"file_id": source.file_id}
    return PART.validate_python({"type": kind, "param": path, **fields})
