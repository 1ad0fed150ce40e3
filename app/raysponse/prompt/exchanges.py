"""Items as turns, in which each call has its result beside it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from raysponse.core.errors import ApiError
from raysponse.core.request.items import Call, Item, Message, Part, Reasoning, Result, text_of


@dataclass
class Said:
    role: str
    text: str


@dataclass
class CallAndResult:
    call: Call
    number: int  # Through the whole conversation, so a later turn leaves it as it is.
    results: list[str] = field(default_factory=list)


@dataclass
class AssistantTurn:
    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    exchanges: list[CallAndResult] = field(default_factory=list)


@dataclass
class LateResult:
    """It came after the model had replied again, where no template has a place for it."""

    name: str
    text: str


PastTurn = Said | AssistantTurn | LateResult


def turns_of(items: Sequence[Item], read: Callable[[Sequence[Part]], str]) -> list[PastTurn]:
    """Calls and results of other kinds come here already restated as a function's.

    `read` gives the text of what may hold media: results, and messages other than the assistant's.
    """
    turns: list[PastTurn] = []
    names: dict[str, str] = {}
    awaited: dict[str, list[CallAndResult]] = {}  # The calls of the latest reply.
    reply, replying, calls = AssistantTurn(), False, 0
    for item in items:
        if isinstance(item, Result):
            replying = False
            if same_id := awaited.get(item.call_id):
                (same_id.pop(0) if len(same_id) > 1 else same_id[0]).results.append(read(item.output))
            else:
                turns.append(LateResult(_name_of(item, names), read(item.output)))
        elif isinstance(item, Message) and item.role != "assistant":
            replying = False
            turns.append(Said("system" if item.role == "developer" else item.role, read(item.content)))
        elif isinstance(item, Message | Reasoning | Call) and not _is_blank(item):
            if not replying:
                reply, replying, awaited = AssistantTurn(), True, {}
                turns.append(reply)
            if isinstance(item, Call):
                reply.exchanges.append(CallAndResult(item, calls))
                awaited.setdefault(item.call_id, []).append(reply.exchanges[-1])
                names[item.call_id] = item.name
                calls += 1
            elif isinstance(item, Reasoning):
                reply.thoughts.append(item.text.strip())
            else:
                reply.texts.append(text_of(item.content))
    return turns


def join(texts: Iterable[str], gap: str = "\n\n") -> str:
    return gap.join(filter(None, texts))


def _is_blank(item: Message | Reasoning | Call) -> bool:
    if isinstance(item, Call):
        return False
    return not (item.text if isinstance(item, Reasoning) else text_of(item.content)).strip()


def _name_of(result: Result, names: dict[str, str]) -> str:
    if result.call_id not in names:
        raise ApiError(f"No call before this result has the call_id {result.call_id!r}.", "input", "invalid_value")
    return names[result.call_id]
