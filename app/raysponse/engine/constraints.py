"""Which tokens a sequence may draw next. All state follows from the output, so replaying that rebuilds it."""

from collections.abc import Iterable
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from raysponse.core.errors import ApiError
from raysponse.core.job import Budget, Job

REAL = "\ud800"  # Tags a marker that came as its own token. No text holds a surrogate, so none can spell this.
CHARACTER_GRACE_TOKENS = 3  # The most that it takes to finish a character.


class ReasoningWatch:
    """As in the parser, the prompt's end or the output's start opens reasoning, and one closer ends it."""

    def __init__(self, budget: Budget, tokenizer: Tokenizer) -> None:
        self._budget, self._tokenizer = budget, tokenizer
        self._openers, self._closers = (tuple(map(self._tagged, texts)) for texts in (budget.openers, budget.closers))
        self._stream = DecodeStream(skip_special_tokens=False)
        self._keep = max(map(len, (*self._openers, *self._closers)))
        self._seen = ""
        self._is_inside, self._is_over, self._in_character = budget.is_open, False, False
        self.count = 0  # Tokens since the opener, with the one that completed it.

    @property
    def is_spent(self) -> bool:
        grace = CHARACTER_GRACE_TOKENS if self._in_character else 0
        limit = self._budget.tokens
        return self._is_inside and limit is not None and self.count >= limit + grace

    def add(self, token: int) -> None:
        if self._is_over:
            return
        text = self._stream.step(self._tokenizer, token) or ""
        self._in_character = not text
        self._seen += self._tagged(text) if token in self._budget.marker_tokens.values() else text
        if not self._is_inside:
            self._seek_opener()
        if self._is_inside:
            self.count += 1
            if any(closer in self._seen for closer in self._closers):
                self._is_inside, self._is_over, self._seen = False, not self._budget.reopens, ""
        self._seen = self._seen[-self._keep :]

    def _seek_opener(self) -> None:
        if self._budget.reopens:
            self._is_inside = any(opener in self._seen for opener in self._openers)
        else:
            self._seen = self._seen.lstrip()
            self._is_inside = self._seen.startswith(self._openers)
            self._is_over = not (self._is_inside or any(opener.startswith(self._seen) for opener in self._openers))
        if self._is_inside:
            self._seen = ""

    def _tagged(self, text: str) -> str:
        for marker in self._budget.marker_tokens:
            text = text.replace(marker, REAL + marker)
        return text


CACHED_GRAMMARS = 64


class Constraint:
    """`add` raises ApiError if the grammar can't go on."""

    def __init__(self, job: Job, tokenizer: Tokenizer, matcher: LLMatcher | None) -> None:
        budget = job.constraints.budget
        self._matcher = matcher
        self._watch = ReasoningWatch(budget, tokenizer) if budget else None
        endings = budget.endings if budget else ()
        self._endings = [tokenizer.encode(ending, add_special_tokens=False).ids for ending in endings]
        self._due: list[list[int]] = []  # What is left of each ending, once the budget has run out.
        self._end_bits = _bits(job.end_tokens)
        self._mask_bytes = tokenizer.get_vocab_size() // 8 + 1 if budget else 0
        self.mask = self._next_mask()

    @property
    def is_finished(self) -> bool:
        """Whether the grammar is satisfied and leaves nothing more to write."""
        if not (self.mask and self._matcher and self._matcher.is_accepting()):
            return False
        return not int.from_bytes(self.mask, "little") & ~self._end_bits

    def add(self, token: int) -> None:
        if self._matcher:
            self._matcher.consume_token(token)
        if self._watch:
            self._watch.add(token)
        self._due = [ending[1:] for ending in self._due if ending[0] == token and ending[1:]]
        self.mask = self._next_mask()

    def foresee(self, guesses: list[int]) -> list[bytes | None]:
        """The grammar's mask after each guess, as far as it admits them. A budget that runs out may overrule these."""
        if self._due:
            return []
        if not self._matcher:
            return [None] * len(guesses)
        masks: list[bytes | None] = []
        matcher = self._matcher.deep_copy()  # Some grammars can't roll back, and a guess must not fail the real one.
        for token in guesses[: matcher.validate_tokens(guesses)]:
            matcher.consume_token(token)
            masks.append(matcher.compute_bitmask())
        return masks

    def _next_mask(self) -> bytes | None:
        if not self._due and self._watch and self._watch.is_spent:
            self._due = list(filter(self._admits, self._endings))
        if self._due:
            return _bits(ending[0] for ending in self._due).to_bytes(self._mask_bytes, "little")
        if not self._matcher:
            return None
        mask = self._matcher.compute_bitmask()
        _check(self._matcher)
        return mask

    def _admits(self, tokens: list[int]) -> bool:
        return not self._matcher or self._matcher.validate_tokens(tokens) == len(tokens)


class ConstraintFactory:
    """Makes a model's guides. With a grammar that is slow, and belongs on a thread of its own."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._table = lru_cache(maxsize=2)(self._build_table)
        self._matcher = lru_cache(maxsize=CACHED_GRAMMARS)(self._compile)

    def start(self, job: Job) -> Constraint | None:
        grammar = job.constraints.grammar
        matcher = self._matcher(grammar, job.end_tokens).deep_copy() if grammar else None
        if not (matcher or job.constraints.budget):
            return None
        guide = Constraint(job, self._tokenizer, matcher)
        for token in job.resumed:
            guide.add(token)
        return guide

    def _build_table(self, end_tokens: frozenset[int]) -> LLTokenizer:
        known = sorted(token for token in end_tokens if self._tokenizer.id_to_token(token) is not None)
        return LLTokenizer(self._tokenizer.to_str(), eos_token=known or None)

    def _compile(self, grammar: str, end_tokens: frozenset[int]) -> LLMatcher:
        matcher = LLMatcher(self._table(end_tokens), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        _check(matcher)
        return matcher


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        reason = matcher.get_error().partition("\n")[0]
        raise ApiError(f"The output's schema or grammar can't be enforced: {reason}", code="grammar_failed")


def _bits(tokens: Iterable[int]) -> int:
    return sum(1 << token for token in set(tokens))
