"""Each kind of output item: its shape, and the events between `output_item.added` and `output_item.done`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from pydantic_core import from_json

from raysponse.core.deltas import Open
from raysponse.core.ids import new_id
from raysponse.core.request.tools import Custom, ToolSearch
from raysponse.core.wire import JsonDict
from raysponse.service.output.custom_input import CustomInput
from raysponse.service.output.logprob_alignment import LogprobLedger
from raysponse.service.planning.toolbox import Toolbox


@dataclass(frozen=True)
class Writers:
    """What one response's items depend on."""

    toolbox: Toolbox
    ledger: LogprobLedger | None = None
    summarizes: bool = False
    seal: Callable[[str], str] | None = None

    def open(self, opening: Open) -> "ItemWriter":
        if opening.kind != "call":
            return MessageWriter(self) if opening.kind == "message" else ReasoningWriter(self)
        if not (entry := self.toolbox.entries.get(opening.name)):
            return FunctionWriter(self, opening.name, None)
        kind = {Custom: CustomWriter, ToolSearch: SearchWriter}.get(type(entry.tool), FunctionWriter)
        return kind(self, entry.own_name, entry.namespace_name)


class ItemWriter(ABC):
    """Its events lack the `response.` of their type, and their place: the draft adds both."""

    item_type: str
    id_prefix: str

    def __init__(self, writers: Writers) -> None:
        self.id, self._writers = new_id(self.id_prefix), writers
        self._texts: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def item(self, status: str) -> JsonDict:
        return {"type": self.item_type, "id": self.id, "status": status, **self._fields(status != "in_progress")}

    def open(self) -> list[JsonDict]:
        return []

    def append(self, text: str) -> list[JsonDict]:
        self._texts.append(text)
        ledger = self._writers.ledger
        return self._appended(text, ledger.take(text) if ledger else [])

    @abstractmethod
    def close(self) -> list[JsonDict]: ...

    @abstractmethod
    def _appended(self, text: str, logprobs: list[JsonDict]) -> list[JsonDict]: ...

    @abstractmethod
    def _fields(self, is_done: bool) -> JsonDict: ...


def _content(kind: str, **fields: object) -> JsonDict:
    return {"type": kind, "content_index": 0, **fields}


def _summary(kind: str, **fields: object) -> JsonDict:
    return {"type": f"reasoning_summary_{kind}", "summary_index": 0, **fields}


class MessageWriter(ItemWriter):
    item_type, id_prefix = "message", "msg"

    def __init__(self, writers: Writers) -> None:
        super().__init__(writers)
        self._logprobs: list[JsonDict] = []

    def open(self) -> list[JsonDict]:
        return [_content("content_part.added", part=self._part())]

    def close(self) -> list[JsonDict]:
        done = _content("output_text.done", text=self.text, logprobs=self._logprobs)
        return [done, _content("content_part.done", part=self._part())]

    def _appended(self, text: str, logprobs: list[JsonDict]) -> list[JsonDict]:
        self._logprobs += logprobs
        return [_content("output_text.delta", delta=text, logprobs=logprobs)]

    def _fields(self, is_done: bool) -> JsonDict:
        return {"role": "assistant", "content": [self._part()] if is_done else []}

    def _part(self) -> JsonDict:
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": list(self._logprobs)}


class ReasoningWriter(ItemWriter):
    """The summary is the same text: some clients display or replay nothing else."""

    item_type, id_prefix = "reasoning", "rs"

    def open(self) -> list[JsonDict]:
        added = _content("content_part.added", part=self._part("reasoning_text"))
        return [added, *self._if_summary(_summary("part.added", part=self._part("summary_text")))]

    def close(self) -> list[JsonDict]:
        return [
            _content("reasoning_text.done", text=self.text),
            _content("content_part.done", part=self._part("reasoning_text")),
            *self._if_summary(_summary("text.done", text=self.text)),
            *self._if_summary(_summary("part.done", part=self._part("summary_text"))),
        ]

    def _appended(self, text: str, logprobs: list[JsonDict]) -> list[JsonDict]:
        return [_content("reasoning_text.delta", delta=text), *self._if_summary(_summary("text.delta", delta=text))]

    def _fields(self, is_done: bool) -> JsonDict:
        if not is_done:
            return {"summary": [], "content": []}
        fields: JsonDict = {
            "summary": self._if_summary(self._part("summary_text")),
            "content": [self._part("reasoning_text")],
        }
        return fields | {"encrypted_content": seal(self.text)} if (seal := self._writers.seal) else fields

    def _part(self, kind: str) -> JsonDict:
        return {"type": kind, "text": self.text}

    def _if_summary(self, value: JsonDict) -> list[JsonDict]:
        return [value] if self._writers.summarizes else []


class CallWriter(ItemWriter):
    def __init__(self, writers: Writers, name: str, namespace: str | None) -> None:
        super().__init__(writers)
        self._call = {"call_id": new_id("call"), "name": name} | ({"namespace": namespace} if namespace else {})


class FunctionWriter(CallWriter):
    item_type, id_prefix = "function_call", "fc"

    def close(self) -> list[JsonDict]:
        return [{"type": "function_call_arguments.done", "name": self._call["name"], "arguments": self.text}]

    def _appended(self, text: str, logprobs: list[JsonDict]) -> list[JsonDict]:
        return [{"type": "function_call_arguments.delta", "delta": text}]

    def _fields(self, is_done: bool) -> JsonDict:
        return self._call | {"arguments": self.text}


class CustomWriter(CallWriter):
    item_type, id_prefix = "custom_tool_call", "ctc"

    def __init__(self, writers: Writers, name: str, namespace: str | None) -> None:
        super().__init__(writers, name, namespace)
        self._input = CustomInput()

    def append(self, text: str, last: bool = False) -> list[JsonDict]:
        decoded = self._input.feed(text, last=last)
        return super().append(decoded) if decoded else []

    def close(self) -> list[JsonDict]:
        return [*self.append("", last=True), {"type": "custom_tool_call_input.done", "input": self.text}]

    def _appended(self, text: str, logprobs: list[JsonDict]) -> list[JsonDict]:
        return [{"type": "custom_tool_call_input.delta", "delta": text}]

    def _fields(self, is_done: bool) -> JsonDict:
        return self._call | {"input": self.text}


class SearchWriter(CallWriter):
    """Its arguments are an object, so they have no deltas."""

    item_type, id_prefix = "tool_search_call", "tsc"

    def close(self) -> list[JsonDict]:
        return []

    def _appended(self, text: str, logprobs: list[JsonDict]) -> list[JsonDict]:
        return []

    def _fields(self, is_done: bool) -> JsonDict:
        try:
            arguments = from_json(self.text or "{}")
        except ValueError:
            arguments = self.text
        return {"call_id": self._call["call_id"], "execution": "client", "arguments": arguments}
