"""One model's compiler from an OutputSpec to the constraints that its engine enforces."""

import asyncio
import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

from cachetools import LRUCache
from llguidance import LLTokenizer

from raysponse.core.errors import ApiError
from raysponse.core.job import Budget, ConstraintSpec
from raysponse.core.request.output_spec import Callee, OutputSpec
from raysponse.core.source.model_source import ModelSource
from raysponse.core.tasks import detach
from raysponse.formats.spelling.family import Family
from raysponse.prompt.grammars import workers
from raysponse.prompt.grammars.loosen import KeyOrderCheck
from raysponse.prompt.grammars.replies import Start, call_channel, start_after
from raysponse.prompt.grammars.writer import (
    ANSWER,
    WHOLE,
    Refusal,
    Vocabulary,
    WriteGrammar,
    Written,
    is_bound,
    needs_grammar,
    unbound,
)

CACHE_BYTES = 32 << 20
MAX_SPEC_CHARACTERS = 4 << 20
TOOL_SCHEMA_PARAM = "tools.parameters"

Outcome = Written | Refusal


@dataclass(frozen=True)
class Compiled:
    constraints: ConstraintSpec
    unenforced: frozenset[str] = frozenset()  # Paths of what a loose schema asks for in vain, to report as ignored.
    strict_tools: frozenset[str] = frozenset()  # Those whose arguments keep to their whole schema.


@dataclass
class _Flight:
    """A compilation in progress, which equal requests share."""

    task: asyncio.Task[Outcome]
    waiters: int = 0


class Grammars:
    """Compiles in worker processes, and caches the outcomes. Tenants share neither a compilation nor its result."""

    def __init__(self, source: ModelSource, family: Family, end_tokens: Collection[int]) -> None:
        self._file = source.folder / "tokenizer.json"
        self._family = family
        self._end_tokens = end_tokens
        self._cache: LRUCache[bytes, Outcome] = LRUCache(CACHE_BYTES, getsizeof=_size)
        self._flights: dict[bytes, _Flight] = {}

    def token_bytes(self, token: int) -> bytes:
        return self._table.decode_bytes([token]) if token < self._table.vocab_size else b""

    async def compile(
        self, spec: OutputSpec, prompt_end: str, thinking: bool | None, budget: int | None, tenant: str = ""
    ) -> Compiled:
        """Raises an ApiError that names the field if something that must be enforced can't be."""
        if spec.max_calls == 0 and spec.callees:
            spec = replace(spec, callees=(), is_subset=True, max_calls=None)
        if spec.must_call and not (spec.callees and self._family.calls):
            raise ApiError("tool_choice requires a call, but no tool can be called.", "tool_choice")
        start = start_after(prompt_end, self._family, thinking)
        chosen = replace(spec, callees=self._choose_bindings(spec))
        written = await self._write_what_can_be(chosen, start, tenant)

        unenforced = {f"{spec.schema_param}.{keyword}" for keyword in written.dropped_from_answer}
        for asked, attempted in zip(spec.callees, chosen.callees, strict=True):
            if asked.strict is None and is_bound(attempted):
                dropped = written.dropped_from_tools.get(asked.name)
                if dropped is None:
                    unenforced.add(TOOL_SCHEMA_PARAM)
                else:
                    unenforced.update(f"{TOOL_SCHEMA_PARAM}.{keyword}" for keyword in dropped)
        strict_tools = frozenset(name for name, dropped in written.dropped_from_tools.items() if not dropped)
        constraints = ConstraintSpec(written.grammar, self._budget(budget, start, bool(spec.callees)))
        return Compiled(constraints, frozenset(unenforced), strict_tools)

    def _choose_bindings(self, spec: OutputSpec) -> tuple[Callee, ...]:
        """Leaves `strict` None on the tools to bind as far as can be, and unbinds those best left alone."""
        order = KeyOrderCheck()
        callees = []
        for callee in spec.callees:
            if callee.strict or callee.input_format:
                callees.append(callee)
            elif spec.must_call:  # Frameworks force a call to get structured output, and often leave `strict` out.
                callees.append(replace(callee, strict=None))
            elif callee.strict is None and self._family.calls and order.is_worth_binding(callee.parameters):
                callees.append(callee)
            else:
                callees.append(unbound(callee))
        return tuple(callees)

    async def _write_what_can_be(self, spec: OutputSpec, start: Start, tenant: str) -> Written:
        """A tool that isn't strict never fails a request. The first to break a worker is unbound, and then all are."""
        is_first_failure = True
        while needs_grammar(spec):
            outcome = await self._write_once(spec, start, tenant)
            if isinstance(outcome, Written):
                return outcome
            optional = {callee.name for callee in spec.callees if callee.strict is None and not callee.input_format}
            if not (outcome.stage in optional or (outcome.stage == WHOLE and optional)):
                raise _refusal_error(spec, outcome)
            given_up = {outcome.stage} if is_first_failure and outcome.stage in optional else optional
            callees = tuple(unbound(callee) if callee.name in given_up else callee for callee in spec.callees)
            spec = replace(spec, callees=callees)
            is_first_failure = False
        return Written(None, frozenset(), {})

    async def _write_once(self, spec: OutputSpec, start: Start, tenant: str) -> Outcome:
        """The cached outcome, or that of a compilation which lasts as long as somebody waits for it."""
        try:
            description = repr((tenant, start, spec))
        except RecursionError:
            return Refusal(WHOLE, "it is nested too deeply")
        if len(description) > MAX_SPEC_CHARACTERS:
            return Refusal(WHOLE, f"a request's schemas and grammars may hold {MAX_SPEC_CHARACTERS >> 20} MiB in all")
        key = hashlib.sha256(description.encode()).digest()
        if key in self._cache:
            return self._cache[key]
        if key not in self._flights:
            self._flights[key] = _Flight(detach(self._write_and_cache(key, spec, start, tenant)))
        flight = self._flights[key]
        flight.waiters += 1
        try:
            return await asyncio.shield(flight.task)
        finally:
            flight.waiters -= 1
            if not flight.waiters:
                del self._flights[key]
                flight.task.cancel()

    async def _write_and_cache(self, key: bytes, spec: OutputSpec, start: Start, tenant: str) -> Outcome:
        vocabulary = await asyncio.to_thread(lambda: self._vocabulary)
        try:
            result = await workers.run(WriteGrammar(vocabulary, self._family, spec, start), tenant)
        except RecursionError:
            result = Refusal(WHOLE, "it is nested too deeply")
        outcome = Refusal(result.stage, result.reason) if isinstance(result, workers.Crash) else result
        self._cache[key] = outcome
        return outcome

    @cached_property
    def _added(self) -> dict[str, int]:
        return {token["content"]: token["id"] for token in json.loads(self._file.read_bytes())["added_tokens"]}

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        end_tokens = sorted(set(self._end_tokens) & set(self._added.values()))
        return Vocabulary(self._file, tuple(self._added.items()), tuple(end_tokens))

    @cached_property
    def _table(self) -> LLTokenizer:
        return self._vocabulary.load()

    def _budget(self, tokens: int | None, start: Start, may_call: bool) -> Budget | None:
        """Even with no limit the engine needs one, to keep stop strings from firing inside reasoning."""
        reasoning = self._family.reasoning
        if not reasoning:
            return None
        frame = reasoning.channels
        if start in (Start.NO_THINKING, Start.IN_MESSAGE) and not frame:
            tokens = None
        endings = [reasoning.forced_close]
        if frame and may_call:
            endings.append(reasoning.close + frame.start + frame.role + frame.channel + call_channel(self._family))
        return Budget(
            tokens=tokens,
            openers=reasoning.openers,
            closers=reasoning.closers,
            endings=tuple(endings),
            marker_tokens={marker: self._added[marker] for marker in reasoning.markers if marker in self._added},
            is_open=start is Start.THINKING,
            reopens=bool(frame),
        )


def _size(outcome: Outcome) -> int:
    """About how many bytes a cache entry holds."""
    overhead = 1024
    if isinstance(outcome, Refusal):
        return overhead
    return overhead + len(outcome.grammar or "") + 256 * len(outcome.dropped_from_tools)


def _refusal_error(spec: OutputSpec, refusal: Refusal) -> ApiError:
    if refusal.stage not in (ANSWER, WHOLE):
        param = "tools"
        subject = f"The tool {refusal.stage}"
    elif spec.schema is not None:
        param = spec.schema_param
        subject = f"The schema in {param}"
    elif spec.pattern is not None:
        param = spec.schema_param
        subject = f"The grammar in {param}"
    else:
        param = "tools" if spec.gbnf is None else "grammar"
        subject = f"The grammar in {param}"
    is_strict_schema = spec.schema is not None and refusal.stage == ANSWER and spec.schema_is_strict
    hint = " With `strict: false`, the rest of it would be." if is_strict_schema and "support" in refusal.reason else ""
    return ApiError(f"{subject} can't be enforced: {refusal.reason}.{hint}", param)
