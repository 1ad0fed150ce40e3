"""Speculative decoding: draft tokens from a sequence's own text or from a drafter, and how many are worth it."""

import heapq
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from raysponse.engine.interface import Drafter, Span

SHORT_NGRAM = 2
LONG_NGRAM = 6
MAX_DRAFT_TOKENS = 15
ROW_OVERHEAD = 0.15  # Even a free row is sampled and attends. In rows of arithmetic.
OVERLAP_GAIN = 0.2  # What starting a step early is taken to be worth. A step with draft tokens forgoes it.
MAX_DRAFTER_TOKENS = 6
LEAST_DRAFTER_GAIN = 0.08  # Its costs are estimates.

_FIRST_AGREEMENT = 0.85
_AGREEMENT_RATE = 0.02
_FORGETTING_RATE = 0.002  # For each step in which a drafter is not worth it, so that it is tried again in time.
_HASH_FACTOR = 0x9E3779B1
_HASH_MASK = 2**32 - 1

# The longer the ending that matched, the likelier its continuation. Each sequence learns its own odds from these.
_FIRST_ODDS = (0.25, 0.4, 0.55, 0.75, 0.9, 0.96)
_GRADES = (0, 0, 0, 1, 2, 2, 3, 3, 3, 3, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 5)  # For each length, its place in the odds.
_LONGEST = len(_GRADES) - 1
_LEARNING_RATES = (0.1, 0.1, 0.1, 0.1, 0.05, 0.03)


class NgramProposer:
    """Proposes the tokens that followed the text's present ending when it last occurred.

    It reads `tokens` as they grow. A token costs the same whatever the length of the text before it.
    """

    def __init__(self, tokens: list[int], limit: int) -> None:
        self._tokens = tokens
        bits = (8 * min(limit, len(tokens) + 4096)).bit_length()
        self._shift = 32 - bits
        self._ends = array("i", bytes(4 << bits))  # By an n-gram's hash, where it last ended. Look-ups check it.
        self._odds = list(_FIRST_ODDS)
        # The `_matched` tokens before `_source` equal the last ones.
        self._source = 0
        self._matched = 0
        self._index_prompt()
        self._look_up()

    def advance(self) -> None:
        """Call it after each new token. It learns whether or not a draft was verified, so trying costs nothing."""
        if self._matched:
            is_right = self._tokens[self._source] == self._tokens[-1]
            grade = _GRADES[self._matched]
            self._odds[grade] += _LEARNING_RATES[grade] * (is_right - self._odds[grade])
            self._source += 1
            self._matched = min(self._matched + 1, _LONGEST) if is_right else 0
        self._look_up()

    def chances(self) -> Iterator[float]:
        """For each further draft token, how likely it is that it and all before it are right."""
        chance = 1.0
        for ahead in range(MAX_DRAFT_TOKENS if self._matched else 0):
            chance *= self._odds[_GRADES[min(self._matched + ahead, _LONGEST)]]
            yield chance

    def propose(self, count: int) -> list[int]:
        following = self._tokens[self._source : self._source + count]
        return (following * count)[:count]  # A match that runs into the end is a loop.

    def _index_prompt(self) -> None:
        """Every n-gram but those at the very end, hashed as in `_look_up`."""
        tokens = np.array(self._tokens[:-1], np.uint32)
        ends = np.frombuffer(self._ends, np.int32)
        hashes = np.zeros(len(tokens) + 1, np.uint32)
        for length in range(1, min(LONG_NGRAM, len(tokens)) + 1):
            hashes = (hashes[1:] + tokens[: len(hashes) - 1] + 1) * np.uint32(_HASH_FACTOR)
            if length in (SHORT_NGRAM, LONG_NGRAM):
                ends[hashes >> self._shift] = np.arange(length, len(tokens) + 1)

    def _look_up(self) -> None:
        """Notes the present ending, and turns to an earlier one like it if that matches further back."""
        hashed = 0
        for length, token in enumerate(self._tokens[: -LONG_NGRAM - 1 : -1], 1):
            hashed = (hashed + token + 1) * _HASH_FACTOR & _HASH_MASK
            if length in (SHORT_NGRAM, LONG_NGRAM):
                slot = hashed >> self._shift
                source = self._ends[slot]
                self._ends[slot] = len(self._tokens)
                if self._matched < _LONGEST and 0 < source < len(self._tokens) and source != self._source:
                    self._consider(source)

    def _consider(self, source: int) -> None:
        tokens = self._tokens
        matched = 0
        while matched < min(source, _LONGEST) and tokens[source - 1 - matched] == tokens[-1 - matched]:
            matched += 1
        if matched >= SHORT_NGRAM and matched > self._matched:
            self._source = source
            self._matched = matched


class Allotment(NamedTuple):
    counts: Counter[int]  # Of draft tokens, by key.
    speedup: float = 1  # That they are expected to bring to the step.


class DrafterPolicy:
    """Decides how many tokens a drafter should guess, from how often it has been right."""

    def __init__(self, drafter: Drafter, free_rows: int) -> None:
        self.drafter = drafter
        self._free_rows = free_rows
        self._agreement = _FIRST_AGREEMENT

    def count_for(self, spans: list[Span], most: int, speedup_to_beat: float) -> int:
        """For each of a step's spans, all of which decode. It is 0 if no count is worth it."""
        rows = len(spans)
        one_pass = _cost(1, self._free_rows)
        best_count = 0
        best_speedup = speedup_to_beat + LEAST_DRAFTER_GAIN
        tokens = 1.0
        for count in range(1, min(most, MAX_DRAFTER_TOKENS) + 1):
            tokens += self._agreement**count
            cost = _cost(rows * (count + 1), self._free_rows) + one_pass * self.drafter.cost(spans, count)
            speedup = tokens * _cost(rows, self._free_rows) / cost
            if speedup > best_speedup:
                best_count = count
                best_speedup = speedup
        if not best_count:
            self._agreement += _FORGETTING_RATE * max(0, _FIRST_AGREEMENT - self._agreement)
        return best_count

    def learn(self, draft: list[int], drawn: list[int]) -> None:
        """Only the tokens up to the first wrong one say anything."""
        for guess, token in zip(draft, drawn, strict=False):
            self._agreement += _AGREEMENT_RATE * ((guess == token) - self._agreement)
            if guess != token:
                return


def allot_drafts(
    chances: Mapping[int, Iterator[float]], rows: int, max_rows: int, free_rows: int, least_gain: float = 0
) -> Allotment:
    """For each key, a number of draft tokens. The likeliest go first, while they raise the tokens a second.

    `rows` are in the step already, and each is worth a token. Drafts must add `least_gain` of that, or none run.
    """
    counts: Counter[int] = Counter()
    offers = []  # A heap, with the likeliest next draft token on top.
    for key, own in chances.items():
        chance = next(own, 0)
        if chance:
            offers.append((-chance, key))
    heapq.heapify(offers)
    tokens = float(rows)
    worthwhile = rows * (1 + least_gain)
    plain_speed = rows / _cost(rows, free_rows)
    while offers and rows < max_rows:
        negated_chance, key = offers[0]
        chance = -negated_chance
        if (tokens + chance) / _cost(rows + 1, free_rows) <= tokens / _cost(rows, free_rows):
            break
        tokens += chance
        rows += 1
        counts[key] += 1
        heapq.heapreplace(offers, (-next(chances[key], 0), key))
    if not counts or tokens < worthwhile:
        return Allotment(Counter())
    return Allotment(counts, tokens / _cost(rows, free_rows) / plain_speed)


def _cost(rows: int, free_rows: int) -> float:
    """Reading the weights takes as long as the arithmetic of `free_rows`, and the two overlap, though not fully."""
    return float((free_rows**2 + rows**2) ** 0.5) + ROW_OVERHEAD * rows
