"""Whether the model is writing a tool call, which no stop string may cut."""

import re
from collections.abc import Sequence

from raysponse.core.job import CallMarkup
from raysponse.engine.reasoning import TOKEN_TAG, WINDOW


class CallTracker:
    """Follows the output outside the reasoning, into and out of calls."""

    def __init__(self, markup: CallMarkup) -> None:
        self._marker_tokens = frozenset(markup.marker_tokens.values())
        self._openers = [_tagged(marker, markup) for marker in markup.openers]
        self._closers = [_tagged(marker, markup) for marker in markup.closers]
        self._unmarked = re.compile(markup.unmarked, re.DOTALL) if markup.unmarked else None
        self._seen = ""  # Since the latest marker: the start, which `unmarked` needs, and the end.
        self._after_call = False
        self.in_call = markup.is_open
        self.text_length = 0  # How many of the output's last characters are neither a call nor the layout after one.

    @property
    def undecided_length(self) -> int:
        """How many of the output's last characters may be the start of an opener."""
        if self.in_call:
            return 0
        begun = (opener[:length] for opener in self._openers for length in range(1, len(opener)))
        return max((len(start) for start in begun if self._seen.endswith(start)), default=0)

    def add(self, token: int, text: str) -> None:
        self._seen += TOKEN_TAG + text if token in self._marker_tokens else text
        if not self.in_call and (self._skip_past(self._openers) or self._has_unmarked_call()):
            self.in_call = True
            self.text_length = 0
        if self.in_call and self._skip_past(self._closers):
            self.in_call = False
            self._after_call = True
            text = self._seen.replace(TOKEN_TAG, "")
        if not self.in_call:
            is_layout = self._after_call and not self.text_length
            self.text_length += len(text.lstrip() if is_layout else text)
        self._seen = self._seen[:WINDOW] + self._seen[WINDOW:][-WINDOW:]

    def forget(self) -> None:
        """What it has seen so far was no answer, but the start of reasoning."""
        self._seen = ""
        self.in_call = False

    def _has_unmarked_call(self) -> bool:
        return bool(self._unmarked and self._unmarked.search(self._seen))

    def _skip_past(self, markers: Sequence[str]) -> bool:
        """Whether one of the markers has been written. If so, only what follows it is kept."""
        for marker in markers:
            if marker in self._seen:
                self._seen = self._seen.partition(marker)[2]
                return True
        return False


def _tagged(marker: str, markup: CallMarkup) -> str:
    return TOKEN_TAG + marker if marker in markup.marker_tokens else marker
