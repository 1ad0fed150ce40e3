"""Where a history may be cut, and which cut makes it fit."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import pairwise

from raysponse.core.errors import ApiError
from raysponse.core.request.items import Call, Item, Message, Result, attachments_of, is_medium
from raysponse.prompt.prompter import Prompt
from raysponse.service.models.served_model import ServedModel
from raysponse.service.planning.size import estimate_tokens, transcript_of

STRIDES = 4  # In a context.
OPENING_ITEMS = 4
OPENING_CHARACTERS = 4096


def is_system(item: Item) -> bool:
    return isinstance(item, Message) and item.role in ("system", "developer")


def is_user(item: Item) -> bool:
    return isinstance(item, Message) and item.role == "user"


def cuts_of(items: Sequence[Item]) -> list[int]:
    """0, and where a user's message or a reply to results starts, with no call before it and its result after it."""
    calls: dict[str, int] = {}
    answered_at: dict[int, int] = {}
    for index, item in enumerate(items):
        if isinstance(item, Call):
            calls[item.call_id] = index
        elif isinstance(item, Result) and item.call_id in calls:
            answered_at[calls[item.call_id]] = index
    cuts = [0]
    reach = 0  # The last result of any call so far.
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

    @cache
    def prompt_at(cut: int) -> Prompt:
        return render(_after(items, cut))

    def fits(cut: int) -> bool:
        try:
            prompt = prompt_at(cut)
        except ApiError as error:
            if error.code != "context_length_exceeded":
                raise
            return False
        return model.estimate_tokens(prompt) <= limit and len(prompt.media) <= model.max_media

    if fits(0):
        return prompt_at(0)
    cuts = list(_stable_cuts(items, model))
    return prompt_at(cuts[bisect_left(cuts[:-1], True, key=fits)])


def _stable_cuts(items: list[Item], model: ServedModel) -> Iterator[int]:
    """A stride apart, counted from the start, so that later turns choose the same one and find their prefix cached."""
    cuts = cuts_of(items)
    opening = transcript_of(items[:OPENING_ITEMS])[:OPENING_CHARACTERS]
    tokens_per_character = estimate_tokens(opening, model) / len(opening)  # Counting a long history would take long.
    passed = 0.0
    for start, cut in pairwise(cuts[:-1]):
        dropped = [item for item in items[start:cut] if not is_system(item)]
        passed += len(transcript_of(dropped)) * tokens_per_character
        passed += sum(map(is_medium, attachments_of(dropped))) * model.media_tokens
        if passed >= model.context_tokens // STRIDES:
            passed = 0
            yield cut
    yield cuts[-1]


def _after(items: list[Item], cut: int) -> list[Item]:
    """A cut within a run of calls spares the user's message that began it."""
    task = next((index for index in range(cut, -1, -1) if is_user(items[index])), None)
    return [item for index, item in enumerate(items) if index >= cut or index == task or is_system(item)]
