"""Which part of a reply the model is writing: its reasoning, its answer, or the framing around them."""

import re
from collections.abc import Sequence
from enum import Enum, auto

from tokenizers import Tokenizer

from raysponse.core.job import Budget

TOKEN_TAG = "\ud800"  # Precedes a marker that came as its own token. No text holds a surrogate, so none can spell it.
WINDOW = 256  # The characters that are kept for finding markers.

# What a header may hold before its first marker: a role or a recipient. Any other text is an answer without a header.
_HEADER_START = re.compile(r"\S{0,64}|\S{1,16}=\S{1,128}\s{0,4}")


class Phase(Enum):
    START = auto()  # So far the output is whitespace, or the beginning of an opener.
    REASONING = auto()
    HEADER = auto()  # Between two of Harmony's messages.
    LAYOUT = auto()  # The answer comes next, after any whitespace and any marker of its own.
    ANSWER = auto()


class ReasoningTracker:
    """Follows the output through its phases, as the parser will.

    The reasoning budget needs to know when the model is reasoning, and stop strings when it is answering.
    """

    def __init__(self, budget: Budget, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._markers = {token: marker for marker, token in budget.marker_tokens.items()}
        self._reopens = budget.reopens
        self._openers = tuple(map(self._tagged, budget.openers))
        self._closers = tuple(map(self._tagged, budget.closers))
        self._header_end = self._tagged(_header_end(budget))
        self._answer_opener = self._tagged(_answer_opener(budget))
        self._seen = ""  # The latest text of this phase.
        self._closes_by_marker = all(closer.startswith(TOKEN_TAG) for closer in self._closers)
        self._awaits_marker = False  # Until one comes, tokens need only be counted.
        self.phase = Phase.REASONING if budget.is_open else Phase.START
        self.reasoning_tokens = 0  # With those that completed the opener and the closer.
        self.answer_length = 0  # How many of the output's last characters are the answer.
        if self._header_end and not budget.is_open:
            self._read_prompt(prompt, tokenizer)

    @property
    def undecided_length(self) -> int:
        """How many of the output's last characters may yet prove to be either a marker or the answer."""
        return _length(self._seen) if self.phase in (Phase.START, Phase.LAYOUT) else 0

    def add(self, token: int, text: str) -> None:
        is_marker = token in self._markers
        if self._awaits_marker and not is_marker:
            self.reasoning_tokens += 1
            return
        self._seen += self._tagged(text) if is_marker else text
        if is_marker and self._header_end and self._markers[token] not in self._header_end:
            self._begin_header(text)
        # One token may pass through several phases.
        if self.phase is Phase.ANSWER:
            self._read_answer(text)
        if self.phase is Phase.START:
            self._read_start()
        if self.phase is Phase.HEADER:
            self._read_header()
        if self.phase is Phase.REASONING:
            self._read_reasoning()
        if self.phase is Phase.LAYOUT:
            self._read_layout()
        self._seen = self._seen[-WINDOW:]
        self._awaits_marker = self.phase is Phase.REASONING and self._closes_by_marker and TOKEN_TAG not in self._seen

    def _read_prompt(self, prompt: Sequence[int], tokenizer: Tokenizer) -> None:
        """The prompt may end inside a header, or inside the body after it."""
        index = next((index for index in reversed(range(len(prompt))) if prompt[index] in self._markers), None)
        if index is None:
            return
        tail = self._tagged(tokenizer.decode(list(prompt[index : index + WINDOW]), skip_special_tokens=False))
        if tail.startswith(self._header_end):
            self.phase = Phase.LAYOUT if tail == self._header_end else Phase.ANSWER
        elif any(opener.startswith(tail) for opener in self._openers):
            self._enter(Phase.HEADER, tail)

    def _begin_header(self, text: str) -> None:
        if self.phase in (Phase.START, Phase.LAYOUT, Phase.ANSWER):
            self._enter(Phase.HEADER, self._tagged(text))

    def _read_start(self) -> None:
        seen = self._seen.lstrip()
        self._seen = seen
        if seen.startswith(self._openers):
            self._enter_after(Phase.REASONING, self._openers)
        elif self._header_end and self._header_end in seen:
            self.phase = Phase.HEADER
        elif not self._may_become_marker(seen):
            self.phase = Phase.LAYOUT

    def _may_become_marker(self, seen: str) -> bool:
        if self._header_end and _HEADER_START.fullmatch(seen):
            return True
        return any(opener.startswith(seen) for opener in self._openers)

    def _read_header(self) -> None:
        if self._header_end in self._seen:
            header = "".join(self._seen.split())
            is_reasoning = any(opener in header for opener in self._openers)
            self._enter_after(Phase.REASONING if is_reasoning else Phase.LAYOUT, [self._header_end])

    def _read_reasoning(self) -> None:
        self.reasoning_tokens += 1
        self._enter_after(Phase.HEADER if self._header_end else Phase.LAYOUT, self._closers)

    def _read_layout(self) -> None:
        seen = self._seen.lstrip()
        if self._answer_opener and seen.startswith(self._answer_opener):
            seen = seen.removeprefix(self._answer_opener).lstrip()
            self._answer_opener = ""
        self._seen = seen
        if not self._answer_opener.startswith(seen):
            self.phase = Phase.ANSWER
            self.answer_length = _length(seen)

    def _read_answer(self, text: str) -> None:
        self.answer_length += len(text)
        if self._header_end:
            self._enter_after(Phase.HEADER, self._closers)
        elif self._reopens:
            self._enter_after(Phase.REASONING, self._openers)

    def _enter_after(self, phase: Phase, markers: Sequence[str]) -> None:
        """Turns to `phase` if one of the markers has been written."""
        for marker in markers:
            if marker in self._seen:
                self._enter(phase, self._seen.partition(marker)[2])
                return

    def _enter(self, phase: Phase, seen: str) -> None:
        self.phase = phase
        self._seen = seen
        self.answer_length = 0

    def _tagged(self, text: str) -> str:
        for marker in self._markers.values():
            text = text.replace(marker, TOKEN_TAG + marker)
        return text


def _header_end(budget: Budget) -> str:
    """The marker that ends a header, where messages have them: both the opener and the way to the answer end in it."""
    if not budget.reopens or not _after_closer(budget):
        return ""
    suffix = budget.openers[0]
    while not budget.endings[0].endswith(suffix):
        suffix = suffix[1:]
    return suffix


def _answer_opener(budget: Budget) -> str:
    """The marker before the answer, in a family that has one."""
    return "" if budget.reopens else _after_closer(budget).strip()


def _after_closer(budget: Budget) -> str:
    return budget.endings[0].removeprefix(budget.closers[0]) if budget.endings else ""


def _length(tagged: str) -> int:
    return len(tagged) - tagged.count(TOKEN_TAG)
