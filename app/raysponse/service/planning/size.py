"""Sizes in tokens, estimated from a sample. Tokenizing takes about 100 bytes of memory for each byte of text."""

import hashlib
import random
import secrets
from collections.abc import Sequence

from raysponse.core.errors import context_exceeded
from raysponse.core.limits import MAX_CHARACTERS_PER_TOKEN
from raysponse.core.request.items import Call, Item, Message, Reasoning, Result, attachments_of, is_medium, text_of
from raysponse.service.models.served_model import ServedModel

SAMPLES = 64
SAMPLE_CHARACTERS = 256
SHORT_CHARACTERS = 4 * SAMPLES * SAMPLE_CHARACTERS  # Shorter text is quick to count exactly.
SECRET = secrets.token_bytes()


def estimate_tokens(text: str, model: ServedModel, key: bytes = SECRET) -> int:
    """The text and `key` choose the sample, so under a secret key its writer can't tell where we will look."""
    if len(text) < SHORT_CHARACTERS:
        return len(model.prompter.tokenize(text, False))
    dice = random.Random(hashlib.blake2b(text.encode(), key=key).digest())
    starts = (dice.randrange(len(text) - SAMPLE_CHARACTERS) for _ in range(SAMPLES))
    sample = "".join(text[start : start + SAMPLE_CHARACTERS] for start in starts)
    estimate = len(model.prompter.tokenize(sample, False)) * len(text) // len(sample)
    return max(estimate, len(text) // MAX_CHARACTERS_PER_TOKEN)


def check_size(text: str, model: ServedModel, max_tokens: int) -> None:
    """Refuses text that is too long to be worth tokenizing."""
    if len(text) < SHORT_CHARACTERS:
        return
    tokens = estimate_tokens(text, model)
    if tokens > max_tokens:
        raise context_exceeded(tokens, model.context_tokens, is_estimate=True)


def size_of(items: Sequence[Item], model: ServedModel) -> int:
    """In tokens, roughly: no template is applied."""
    media_tokens = sum(map(is_medium, attachments_of(items))) * model.media_tokens
    return estimate_tokens(transcript_of(items), model) + media_tokens


def transcript_of(items: Sequence[Item]) -> str:
    return "\n".join(map(line_of, items))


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
