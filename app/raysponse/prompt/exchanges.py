"""Groups a conversation's items into turns, in which each call has its result beside it."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from raysponse.core.errors import ApiError
from raysponse.core.request.items import Call, Item, Message, Part, Reasoning, Result, text_of


@dataclass
class ClientMessage:
    """A system or user message."""

    role: str
    text: str
    name: str | None


@dataclass
class CallAndResult:
    call: Call
    number: int  # Counted through the whole conversation, so a later turn leaves it as it is.
    results: list[str] = field(default_factory=list)


@dataclass
class AssistantTurn:
    """All that the model wrote in one reply."""

    name: str | None = None
    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    exchanges: list[CallAndResult] = field(default_factory=list)


@dataclass
class LateResult:
    """A result that came after the model had replied again, where no template has a place for it."""

    name: str
    text: str


PastTurn = ClientMessage | AssistantTurn | LateResult
ContentReader = Callable[[Sequence[Part]], str]


def group_turns(items: Sequence[Item], read: ContentReader) -> list[PastTurn]:
    """The turns of a conversation. Calls and results of other kinds must already be restated as a function's.

    `read` gives the text of what may hold media: results, and messages other than the assistant's.
    """
    grouper = _TurnGrouper(read)
    for item in items:
        if isinstance(item, Result):
            grouper.add_result(item)
        elif isinstance(item, Message) and item.role != "assistant":
            grouper.add_client_message(item)
        elif isinstance(item, Message):
            grouper.add_answer(item)
        elif isinstance(item, Reasoning):
            grouper.add_reasoning(item)
        elif isinstance(item, Call):
            grouper.add_call(item)
    return grouper.turns


def join(texts: Iterable[str], separator: str = "\n\n") -> str:
    """Joins the texts that aren't empty."""
    return separator.join(filter(None, texts))


class _TurnGrouper:
    def __init__(self, read: ContentReader) -> None:
        self.turns: list[PastTurn] = []
        self._read = read
        self._reply: AssistantTurn | None = None  # The reply that further output joins.
        self._latest_calls: dict[str, deque[CallAndResult]] = {}  # Those of the latest reply, by id.
        self._tool_names: dict[str, str] = {}  # Of every call so far, by id.
        self._call_count = 0

    def add_client_message(self, message: Message) -> None:
        self._reply = None
        role = "system" if message.role == "developer" else message.role
        self.turns.append(ClientMessage(role, self._read(message.content), message.name))

    def add_answer(self, message: Message) -> None:
        text = text_of(message.content)
        if not text.strip():
            return
        if self._reply and self._reply.texts and self._reply.name != message.name:
            self._reply = None
        reply = self._open_reply()
        reply.name = message.name
        reply.texts.append(text)

    def add_reasoning(self, reasoning: Reasoning) -> None:
        thought = reasoning.text.strip()
        if thought:
            self._open_reply().thoughts.append(thought)

    def add_call(self, call: Call) -> None:
        exchange = CallAndResult(call, self._call_count)
        self._call_count += 1
        self._open_reply().exchanges.append(exchange)
        self._latest_calls.setdefault(call.call_id, deque()).append(exchange)
        self._tool_names[call.call_id] = call.name

    def add_result(self, result: Result) -> None:
        self._reply = None
        call_id = result.call_id or ""
        if call_id not in self._tool_names:
            raise ApiError(f"No call before this result has the call_id {call_id!r}.", "input", "invalid_value")
        text = self._read(result.output)
        same_id = self._latest_calls.get(call_id)
        if not same_id:
            self.turns.append(LateResult(self._tool_names[call_id], text))
            return
        # Calls that share an id take its results in order, and the last takes all that remain.
        exchange = same_id.popleft() if len(same_id) > 1 else same_id[0]
        exchange.results.append(text)

    def _open_reply(self) -> AssistantTurn:
        if self._reply is None:
            self._reply = AssistantTurn()
            self._latest_calls = {}
            self.turns.append(self._reply)
        return self._reply
