"""Builds a reply's items from the parser's deltas."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from raysponse.core.deltas import Append, Close, Delta, Open
from raysponse.core.request.builtin_tools import BuiltinTool
from raysponse.core.request.tools import Custom, ToolSearch
from raysponse.core.wire import JsonDict
from raysponse.service.output.builtin_calls import as_builtin
from raysponse.service.output.custom_input import CustomInput
from raysponse.service.output.events import (
    CallItem,
    Event,
    ItemAdded,
    ItemDelta,
    ItemDone,
    MessageItem,
    OutputItem,
    ReasoningItem,
    ServerItem,
    TokenLogprob,
)
from raysponse.service.output.logprob_alignment import LogprobAligner
from raysponse.service.planning.toolbox import Toolbox


@dataclass
class _OpenItem:
    item: MessageItem | ReasoningItem | CallItem
    custom_input: CustomInput | None = None
    builtin: BuiltinTool | None = None  # Its item needs the arguments whole, and so has no events until it ends.
    texts: list[str] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)


class ResponseBuilder:
    """The output of one reply. Every item passes through it, so a stream always agrees with its end."""

    def __init__(
        self,
        response_id: str,
        toolbox: Toolbox,
        *,
        has_summaries: bool = False,
        encrypt: Callable[[str], str] | None = None,
        cite: Callable[[str], list[JsonDict]] | None = None,
    ) -> None:
        self.output: list[OutputItem] = []
        self._response_id = response_id
        self._toolbox = toolbox
        self._has_summaries = has_summaries
        self._encrypt = encrypt
        self._cite = cite
        self._open: _OpenItem | None = None

    def next_id(self, prefix: str) -> str:
        """An id for the next item. It follows from the item's place, so a run that is replayed gets the same."""
        place = f"{self._response_id} {len(self.output)} {prefix}"
        return f"{prefix}_{hashlib.blake2b(place.encode(), digest_size=16).hexdigest()}"

    def apply(self, deltas: Iterable[Delta], aligner: LogprobAligner | None = None) -> list[Event]:
        events: list[Event] = []
        for delta in deltas:
            match delta:
                case Open():
                    events += self._begin(delta)
                case Append():
                    events += self._append(delta.text, aligner)
                case Close():
                    events += self.close(is_complete=delta.complete)
        return events

    def close(self, *, is_complete: bool) -> list[Event]:
        """Ends the item that the model is writing, if there is one."""
        if not self._open:
            return []
        events = self._append("", is_last=True)
        status = "completed" if is_complete else "incomplete"
        item = replace(self._open.item, text="".join(self._open.texts), status=status)  # type: ignore[arg-type]
        if isinstance(item, MessageItem):
            item = replace(item, logprobs=tuple(self._open.logprobs))
        if isinstance(item, MessageItem) and self._cite:
            item = replace(item, annotations=tuple(self._cite(item.text)))
        if isinstance(item, ReasoningItem) and self._encrypt:
            item = replace(item, encrypted=self._encrypt(item.text))
        if isinstance(item, CallItem) and self._open.builtin:
            item, events = self._whole_call(item, self._open.builtin)
        self._open = None
        self.output.append(item)
        return [*events, ItemDone(item)]

    def add(self, item: ServerItem) -> ItemDone:
        self.output.append(item)
        return ItemDone(item)

    def _begin(self, opening: Open) -> list[Event]:
        if opening.kind == "message":
            self._open = _OpenItem(MessageItem(self.next_id("msg")))
        elif opening.kind == "reasoning":
            self._open = _OpenItem(ReasoningItem(self.next_id("rs"), has_summary=self._has_summaries))
        else:
            call = self._call(opening.name)
            self._open = _OpenItem(call, CustomInput() if call.kind == "custom" else None)
            entry = self._toolbox.entries.get(opening.name)
            if entry and isinstance(entry.tool, BuiltinTool):
                self._open.builtin = entry.tool
                return []
        return [ItemAdded(self._open.item)]

    def _whole_call(self, call: CallItem, tool: BuiltinTool) -> tuple[CallItem, list[Event]]:
        """The item, and the events before its last. What is no call of the tool stays a function's."""
        builtin = as_builtin(call, tool, self.next_id(tool.id_prefix))
        if builtin:
            return builtin, [ItemAdded(replace(builtin, status="in_progress"))]
        added = replace(call, status="in_progress", text="")
        return call, [ItemAdded(added), ItemDelta(added, call.text)]

    def _call(self, flat_name: str) -> CallItem:
        call_id = self.next_id("call")
        entry = self._toolbox.entries.get(flat_name)
        if not entry:
            return CallItem(self.next_id("fc"), "function", call_id, flat_name)
        if isinstance(entry.tool, Custom):
            return CallItem(self.next_id("ctc"), "custom", call_id, entry.own_name, entry.namespace_name)
        if isinstance(entry.tool, ToolSearch):
            return CallItem(self.next_id("tsc"), "tool_search", call_id, entry.own_name)
        return CallItem(self.next_id("fc"), "function", call_id, entry.own_name, entry.namespace_name)

    def _append(self, text: str, aligner: LogprobAligner | None = None, *, is_last: bool = False) -> list[Event]:
        assert self._open
        if self._open.custom_input:
            text = self._open.custom_input.feed(text, last=is_last)
        if not text:
            return []
        logprobs = aligner.take(text) if aligner else ()
        self._open.texts.append(text)
        self._open.logprobs += logprobs
        return [] if self._open.builtin else [ItemDelta(self._open.item, text, logprobs)]
