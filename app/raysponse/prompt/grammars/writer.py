"""The task that a worker runs: write a reply's grammar, and try it as a model replica will use it."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from raysponse.core.request.output_spec import Callee, OutputSpec
from raysponse.core.wire import JsonDict
from raysponse.formats.spelling.family import Family
from raysponse.prompt.grammars.calls import call_body, parameters
from raysponse.prompt.grammars.inputs import InputGrammar
from raysponse.prompt.grammars.loosen import loosen
from raysponse.prompt.grammars.replies import Start, answer, answer_grammar, reply
from raysponse.prompt.grammars.rules import Rules, Spelling, Unenforceable, explain

MAX_GRAMMAR_BYTES = 2 << 20  # A grammar travels with each job, and replicas cache it.
CACHED_VOCABULARIES = 4
TRIAL_BYTES = 256
TRIAL_LIMIT_S = 2.0

# The stages of the task. Any other stage is a tool's name, which holds no space.
ANSWER = "the answer"
WHOLE = "the whole reply"


@dataclass(frozen=True)
class Vocabulary:
    """Where a worker finds a model's tokens."""

    file: Path
    added: tuple[tuple[str, int], ...]
    end_tokens: tuple[int, ...]

    def load(self) -> LLTokenizer:
        return LLTokenizer(self.file.read_text("utf-8"), eos_token=list(self.end_tokens) or None, slices=[])


@dataclass(frozen=True)
class Written:
    """A grammar that has passed its trial, and what it leaves out."""

    grammar: str | None
    dropped_from_answer: frozenset[str]
    dropped_from_tools: dict[str, frozenset[str]]  # Keywords, for each tool that is bound.


@dataclass(frozen=True)
class Refusal:
    stage: str
    reason: str  # A clause.


@dataclass(frozen=True)
class WriteGrammar:
    """Each part is tried alone before the whole, so that a refusal or a crash can name it."""

    vocabulary: Vocabulary
    family: Family
    spec: OutputSpec
    start: Start

    def load(self) -> None:
        _table(self.vocabulary)

    def run(self, report: Callable[[str], None]) -> Written | Refusal:
        spelling = Spelling(_table(self.vocabulary), dict(self.vocabulary.added), self.family.markers)
        writer = _Writer(spelling, self.family, report)
        try:
            return writer.write(self.spec, self.start)
        except RecursionError:
            return Refusal(writer.stage, "it is nested too deeply")
        except ValueError as error:
            return Refusal(writer.stage, str(error).rstrip(".")[:500])


def is_bound(callee: Callee) -> bool:
    """Whether a grammar is to hold the tool's arguments to more than being an object."""
    has_grammar = callee.input_format is not None and callee.input_format.type == "grammar"
    return callee.strict is not False or has_grammar


def needs_grammar(spec: OutputSpec) -> bool:
    limits_calls = spec.is_subset or (bool(spec.callees) and spec.max_calls is not None)
    return spec.is_fixed or limits_calls or any(map(is_bound, spec.callees))


def unbound(callee: Callee) -> Callee:
    """The same tool, taking any object."""
    return callee if callee.input_format else Callee(callee.name, {})


@lru_cache(maxsize=CACHED_VOCABULARIES)
def _table(vocabulary: Vocabulary) -> LLTokenizer:
    return vocabulary.load()


class _Writer:
    def __init__(self, spelling: Spelling, family: Family, report: Callable[[str], None]) -> None:
        self._spelling = spelling
        self._family = family
        self._report = report
        self.stage = WHOLE

    def write(self, spec: OutputSpec, start: Start) -> Written:
        callees = []
        dropped_from_tools: dict[str, frozenset[str]] = {}
        for callee in spec.callees:
            if is_bound(callee):
                self._begin(callee.name)
                callee, dropped = self._bind(callee)
                if is_bound(callee):
                    dropped_from_tools[callee.name] = dropped
            callees.append(callee)
        spec = replace(spec, callees=tuple(callees))

        self._begin(ANSWER)
        dropped_from_answer: frozenset[str] = frozenset()
        if spec.schema is not None and not spec.schema_is_strict:
            schema, dropped_from_answer = loosen(spec.schema, self._try_json)
            spec = replace(spec, schema=schema)
        self._try_answer(spec)

        self._begin(WHOLE)
        grammar = None
        if needs_grammar(spec):
            rules = Rules(self._spelling)
            grammar = rules.finish(reply(rules, self._family, spec, start))
            self._start_matcher(grammar)
        return Written(grammar, dropped_from_answer, dropped_from_tools)

    def _begin(self, stage: str) -> None:
        self.stage = stage
        self._report(stage)

    def _bind(self, callee: Callee) -> tuple[Callee, frozenset[str]]:
        """The tool as the grammar will hold it, and the keywords that this leaves out."""
        if callee.strict is not None or callee.input_format:
            self._try_call(callee)
            return callee, frozenset()

        def try_arguments(schema: JsonDict) -> None:
            self._try_call(Callee(callee.name, schema, strict=True))

        try:
            schema, dropped = loosen(callee.parameters, try_arguments)
        except (ValueError, RecursionError):
            return unbound(callee), frozenset()
        return Callee(callee.name, schema, strict=True), dropped

    def _try_json(self, schema: JsonDict) -> None:
        rules = Rules(self._spelling)
        rules.finish(rules.json(schema))

    def _try_call(self, callee: Callee) -> None:
        self._try_json(parameters(callee))
        if self._family.calls:
            rules = Rules(self._spelling)
            rules.finish(call_body(rules, self._family.calls, callee))
        if callee.input_format and callee.input_format.type == "grammar":
            self._try_ambiguity(InputGrammar(callee.input_format))

    def _try_answer(self, spec: OutputSpec) -> None:
        rules = Rules(self._spelling)
        alone = answer(rules, spec)
        if alone:
            self._start_matcher(rules.finish(alone))
        grammar = answer_grammar(spec)
        if grammar:
            self._try_ambiguity(grammar)

    def _start_matcher(self, grammar: str) -> LLMatcher:
        if len(grammar) > MAX_GRAMMAR_BYTES:
            raise Unenforceable(f"its grammar is larger than {MAX_GRAMMAR_BYTES >> 20} MiB")
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._spelling.table, grammar, log_level=0, limits=limits).deep_copy()
        matcher.compute_bitmask()
        if matcher.is_error():
            raise Unenforceable(explain(matcher.get_error().partition("\n")[0]))
        return matcher

    def _try_ambiguity(self, grammar: InputGrammar) -> None:
        """Writes a short random text. An ambiguous grammar's first mask is quick, and each later one is slower."""
        if grammar.is_regular:
            return
        rules = Rules(self._spelling)
        matcher = self._start_matcher(rules.finish(grammar.write(rules, in_json=False)))
        ends = self._spelling.table.eos_tokens
        chance = random.Random(0)
        deadline = time.process_time() + TRIAL_LIMIT_S
        written = 0
        while written < TRIAL_BYTES:
            allowed = bytearray(matcher.compute_logit_bias())
            if time.process_time() > deadline:
                raise Unenforceable("it is too ambiguous to follow at the speed of a reply")
            for end in ends:
                allowed[end] = 0
            choices = [token for token, is_allowed in enumerate(allowed) if is_allowed]
            if not choices:
                return
            token = chance.choice(choices)
            matcher.consume_token(token)
            written += len(self._spelling.table.decode_bytes([token])) or 1
