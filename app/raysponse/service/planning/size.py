"""Input far past the context is refused on a sample of it, since tokenizing it all could take a minute."""

from collections.abc import Iterator

from raysponse.core.errors import ApiError
from raysponse.core.request.items import Call, Compaction, Message, Reasoning, Result
from raysponse.core.request.tools import Function
from raysponse.core.request.turn import Turn
from raysponse.service.models.served_model import ServedModel
from raysponse.service.planning.function_items import as_function_items
from raysponse.service.planning.truncation import is_user, line_of

SAMPLES, SAMPLE_CHARACTERS = 64, 256
# In contexts. The estimate is rough, so what lies below these is counted exactly.
TO_ANSWER, TO_SHORTEN = 2, 32


def check_size(turn: Turn, model: ServedModel, *, only_counts: bool = False) -> None:
    tokens = len(turn.raw_prompt) if isinstance(turn.raw_prompt, list) else _estimate("\n".join(_texts(turn)), model)
    is_shortened = only_counts or turn.truncates or turn.only_compacts or turn.compact_threshold
    is_shortened = is_shortened or any(isinstance(item, Compaction) for item in turn.items)
    if tokens > model.context_tokens * (TO_SHORTEN if is_shortened else TO_ANSWER):
        message = f"The input is about {tokens} tokens, far more than the context of {model.context_tokens}."
        raise ApiError(message, "input", "context_length_exceeded")


def _texts(turn: Turn) -> Iterator[str]:
    yield turn.raw_prompt if isinstance(turn.raw_prompt, str) else turn.instructions or ""
    if turn.tool_choice != "none":
        shown = (tool for tool in turn.tools if isinstance(tool, Function) and not tool.defer_loading)
        yield from (tool.model_dump_json(exclude_none=True) for tool in shown)
    is_current = True
    for item in reversed(list(as_function_items(turn.items))):
        if isinstance(item, Message | Call | Result):
            yield line_of(item)
            is_current = is_current and not is_user(item)
        elif isinstance(item, Reasoning) and is_current:  # A template may drop that of earlier turns.
            yield item.text


def _estimate(text: str, model: ServedModel) -> int:
    """Or 0, for text that is quick to count."""
    if len(text) < 4 * SAMPLES * SAMPLE_CHARACTERS:
        return 0
    sample = "".join(text[start : start + SAMPLE_CHARACTERS] for start in range(0, len(text), len(text) // SAMPLES))
    return len(model.prompter.raw(sample).tokens) * len(text) // len(sample)
