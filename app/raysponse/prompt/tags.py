"""Numbered tags that go through a template with our text, to show where it lands and whether it does."""

import re
from collections.abc import Mapping

from raysponse.prompt.tokenizer import FILLER

EDGE = FILLER * 2  # Shielding splits every filler that a client types, so no client can write a tag.
TAG = re.compile(rf"{EDGE}(\d+){EDGE}")


def tag(number: int) -> str:
    return f"{EDGE}{number}{EDGE}"


def untag(prompt: str, preambles: Mapping[int, str], opener: str) -> tuple[str, set[int]]:
    """The prompt with no tags, and their numbers. A preamble goes before the last opener ahead of its tag."""
    *parts, last = TAG.split(prompt)
    pieces: list[str] = []
    found: set[int] = set()
    for text, number in zip(parts[::2], map(int, parts[1::2]), strict=True):
        if number in preambles and number not in found:
            before, marker, after = text.rpartition(opener)
            preamble, inner = untag(preambles[number], {}, opener)
            text = before + preamble + marker + after
            found |= inner
        pieces.append(text)
        found.add(number)
    return "".join([*pieces, last]), found
