"""The smallest parts of a syntax."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Markers:
    """What opens and what closes a part of the output."""

    open: str
    close: str


def tags(*spellings: str) -> tuple[str, ...]:
    """The spellings that are markup anywhere. Punctuation such as `">` means something only in its place."""
    return tuple(spelling for spelling in spellings if len(spelling) > 1 and spelling[0] in "<[")
