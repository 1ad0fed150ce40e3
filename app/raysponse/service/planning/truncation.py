"""Where a history may be cut, and which cut makes it fit."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import pairwise

from raysponse.core.request.items import Call, Item, Message, Reasoning, Result, attachments_of, is_medium, text_of
from raysponse.prompt.prompter import Prompt
from raysponse.service.models.served_model import ServedModel

STRIDES = 4  # In a context.


def is_system(item: Item) -> bool:
    return isinstance(item, Message) and item.role in ("system", "developer")


def is_user(item: Item) -> bool:
    return isinstance(item, Message) and item.role == "user"


def line_of(item: Item) -> str:
    """An item as an entry in a transcript."""
    match item:
        case Message():
            return f"[{item.role}] {text_of(item.content)}"
        case Call():
            return f"[call {item.call_id}] {item.name} {item.arguments}"
        case Result():
            return f"[result {item.call_id}] {text_of(item.output)}"
    assert isinstance(item, Reasoning)
    return f"[thought] {item.text}"


def size_of(items: Sequence[Item], model: ServedModel) -> int:
    """In tokens, roughly: no template is applied."""
    media_tokens = sum(map(is_medium, attachments_of(items))) * model.media_tokens
    return len(model.prompter.raw("\n".join(map(line_of, items))).tokens) + media_tokens if items else 0


def cuts_of(items: Sequence[Item]) -> list[int]:
    """0, and where a user's message or a reply to results starts, with no call before it and its result after it."""
    calls: dict[str, int] = {}
    answered_at: dict[int, int] = {}
    for index, item in enumerate(items):
        if isinstance(item, Call):
            calls[item.call_id] = index
        elif isinstance(item, Result) and item.call_id in calls:
            answered_at[calls[item.call_id]] = index
    cuts, reach = [0], 0
    for index, (before, item) in enumerate(pairwise(items), 1):
        reach = max(reach, answered_at.get(index - 1, 0))
        if reach < index and (is_user(item) or (isinstance(before, Result) and not is_system(item))):
            cuts.append(index)
    return cuts


def truncate(
    items: list[Item], render: Callable[[list[Item]], Prompt], model: ServedModel, max_output_tokens: int | None
) -> Prompt:
    """The longest prompt that leaves room to answer or, if none does, the shortest."""
    context = model.context_tokens
    limit = context - min(max_output_tokens or context // 8, context // 2)

    def fits(prompt: Prompt) -> bool:
        return model.estimate_tokens(prompt) <= limit and len(prompt.media) <= model.max_media

    if fits(whole := render(items)):
        return whole
    prompt_at = cache(lambda cut: render(_after(items, cut)))
    cuts = list(_stable_cuts(items, model))
    return prompt_at(cuts[bisect_left(cuts[:-1], True, key=lambda cut: fits(prompt_at(cut)))])


def _stable_cuts(items: list[Item], model: ServedModel) -> Iterator[int]:
    """A stride apart, counted from the start, so that later turns choose the same one and find their prefix cached."""
    cuts, passed = cuts_of(items), 0
    for start, cut in pairwise(cuts[:-1]):
        passed += size_of([item for item in items[start:cut] if not is_system(item)], model)
        if passed >= model.context_tokens // STRIDES:
            passed = 0
            yield cut
    yield cuts[-1]


def _after(items: list[Item], cut: int) -> list[Item]:
    """A cut within a run of calls spares the user's message that began it."""
    task = next((index for index in range(cut, -1, -1) if is_user(items[index])), None)
    return [item for index, item in enumerate(items) if index >= cut or index == task or is_system(item)]
