"""One model's way from a reply's shape to what its engine enforces."""

import asyncio
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from llguidance import LLTokenizer

from raysponse.core.errors import ApiError
from raysponse.core.job import Budget, ConstraintSpec
from raysponse.core.model_source import ModelSource
from raysponse.core.request.output_spec import Callee, OutputSpec
from raysponse.formats.spelling.family import Family
from raysponse.prompt.grammars.calls import call_body, parameters
from raysponse.prompt.grammars.replies import Start, answer, call_channel, reply, start_after
from raysponse.prompt.grammars.rules import Rules, Spelling

CACHED_GRAMMARS = 64


@dataclass(frozen=True)
class _Order:
    """A shape that can be a cache's key."""

    written: str
    start: Start
    shape: OutputSpec = field(compare=False)


@dataclass(frozen=True)
class Compiled:
    constraints: ConstraintSpec
    unenforced: frozenset[str] = frozenset()  # Paths of what a loose schema asks for in vain, to report as ignored.
    strict_tools: frozenset[str] = frozenset()  # Those whose arguments keep to their whole schema.


class Grammars:
    def __init__(self, checkpoint: ModelSource, family: Family, end_tokens: Collection[int]) -> None:
        self._file, self._family, self._end_tokens = checkpoint.folder / "tokenizer.json", family, end_tokens
        self._grammar = lru_cache(maxsize=CACHED_GRAMMARS)(self._write)

    def token_bytes(self, token: int) -> bytes:
        table = self._spelling.table
        return table.decode_bytes([token]) if token < table.vocab_size else b""

    async def compile(
        self, spec: OutputSpec, prompt_end: str, thinking: bool | None, budget: int | None, tenant: str = ""
    ) -> Compiled:
        return Compiled(await asyncio.to_thread(self.control, spec, prompt_end, thinking, budget))

    def control(self, shape: OutputSpec, prompt_end: str, thinking: bool | None, budget: int | None) -> ConstraintSpec:
        if shape.max_calls == 0 and shape.callees:
            shape = replace(shape, callees=(), is_subset=True, max_calls=None)
        if shape.must_call and not (shape.callees and self._family.calls):
            raise ApiError("tool_choice requires a call, but no tool can be called.", "tool_choice")
        if shape.must_call and not all(callee.strict for callee in shape.callees):
            with suppress(ApiError):  # Frameworks force a call to get structured output, and often leave `strict` out.
                strict = tuple(replace(callee, strict=True) for callee in shape.callees)
                return self.control(replace(shape, callees=strict), prompt_end, thinking, budget)
        start = start_after(prompt_end, self._family, thinking)
        grammar = self._grammar(_Order(repr(shape), start, shape)) if _binds(shape) else None
        return ConstraintSpec(grammar, None if budget is None else self._budget(budget, start, bool(shape.callees)))

    @cached_property
    def _added(self) -> dict[str, int]:
        return {token["content"]: token["id"] for token in json.loads(self._file.read_bytes())["added_tokens"]}

    @cached_property
    def _spelling(self) -> Spelling:
        ends = sorted(set(self._end_tokens) & set(self._added.values()))
        table = LLTokenizer(self._file.read_text("utf-8"), eos_token=ends or None, slices=[])
        return Spelling(table, self._added, self._family.markers)

    def _budget(self, tokens: int, start: Start, may_call: bool) -> Budget | None:
        reasoning = self._family.reasoning
        if not reasoning or (start in (Start.NO_THINKING, Start.IN_MESSAGE) and not reasoning.channels):
            return None
        endings = [reasoning.forced_close]
        if (frame := reasoning.channels) and may_call:
            endings.append(reasoning.close + frame.start + frame.role + frame.channel + call_channel(self._family))
        marker_tokens = {marker: self._added[marker] for marker in reasoning.markers if marker in self._added}
        is_open = start is Start.THINKING
        return Budget(tokens, reasoning.openers, reasoning.closers, tuple(endings), marker_tokens, is_open, bool(frame))

    def _write(self, order: _Order) -> str:
        """Each part is tried alone first, so that a refusal can name it."""
        shape = order.shape
        param = shape.schema_param if shape.schema is not None else "grammar" if shape.gbnf is not None else "tools"
        for callee in filter(_is_bound, shape.callees):
            with _refusing(f"The tool {callee.name}", "tools"):
                self._try(callee)
        with _refusing(f"The {'schema' if shape.schema is not None else 'grammar'} in {param}", param):
            rules = Rules(self._spelling)
            if alone := answer(rules, shape):
                rules.finish(alone)
            rules = Rules(self._spelling)
            return rules.finish(reply(rules, self._family, shape, order.start))

    def _try(self, callee: Callee) -> None:
        rules = Rules(self._spelling)
        rules.finish(rules.json(parameters(callee)))
        if self._family.calls:
            rules.finish(call_body(rules, self._family.calls, callee))


def _is_bound(callee: Callee) -> bool:
    return bool(callee.strict) or bool(callee.input_format and callee.input_format.type == "grammar")


def _binds(shape: OutputSpec) -> bool:
    limits_calls = shape.must_call or shape.is_subset or (bool(shape.callees) and shape.max_calls is not None)
    return limits_calls or shape.schema is not None or shape.gbnf is not None or any(map(_is_bound, shape.callees))


@contextmanager
def _refusing(what: str, param: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ApiError(f"{what} can't be enforced: it is nested too deeply.", param) from None
    except ValueError as error:
        raise ApiError(f"{what} can't be enforced: {str(error).rstrip('.')}.", param) from None
