"""Plans a turn's job. This runs before any header is sent, so bad input is a real 400."""

import hashlib
from dataclasses import dataclass, replace

from raysponse.core.errors import ApiError, context_exceeded
from raysponse.core.job import CallMarkup, ConstraintSpec, Job
from raysponse.core.request.turn import LoadedTurn
from raysponse.core.tasks import FairPool
from raysponse.core.wire import unsupported
from raysponse.formats.parser.format import State
from raysponse.formats.parser.raw import RawState
from raysponse.prompt.grammars.compiler import Compiled
from raysponse.prompt.grammars.rules import without_layout
from raysponse.service.defaults.resolve import Resolved
from raysponse.service.models.served_model import ServedModel
from raysponse.service.planning.call_markup import call_markup
from raysponse.service.planning.compaction import PendingCompaction, context_of, divide
from raysponse.service.planning.pruning import prune
from raysponse.service.planning.rendering import Rendered, render
from raysponse.service.planning.summary import Summary
from raysponse.store.encryption import Cipher

THREADS = 12
THREADS_PER_TENANT = 3
RANDOM_SEEDS = (None, -1, 2**32 - 1)  # llama.cpp's seeds are unsigned.


@dataclass(frozen=True)
class Plan(Rendered):
    """A turn that can be answered, with its job."""

    job: Job
    compiled: Compiled
    compaction: PendingCompaction | None = None  # It comes first, so the job only shows that the turn will fit.

    @property
    def ignored(self) -> list[str]:
        return sorted({*super().ignored, *self.compiled.unenforced})

    def start_parser(self) -> State:
        if not self.is_parsed:
            return RawState()
        schemas = {callee.name: callee.parameters for callee in self.spec.callees}
        marker_tokens = self.model.prompter.marker_tokens
        return self.model.format.start(schemas, self.prompt.end, marker_tokens, verbatim=self.spec.is_fixed)


class Planner:
    """Plans on threads, so that a long prompt stalls no stream."""

    def __init__(self, cipher: Cipher) -> None:
        self._cipher = cipher
        self.pool = FairPool("planner", THREADS, THREADS_PER_TENANT)

    async def render(self, loaded: LoadedTurn, model: ServedModel) -> Rendered:
        """Only the prompt, which may be too long to answer."""
        return await self.pool.run(loaded.turn.tenant, render, loaded, model, self._cipher, True)

    async def prune(self, loaded: LoadedTurn, model: ServedModel) -> LoadedTurn:
        return await self.pool.run(loaded.turn.tenant, prune, loaded, model, self._cipher)

    async def plan(
        self, loaded: LoadedTurn, model: ServedModel, resolved: Resolved | None = None, compacts: bool | None = None
    ) -> Plan:
        """`resolved` and `compacts` are worked out here, unless they have been decided before."""
        rendered, compaction = await self.pool.run(loaded.turn.tenant, self._render, loaded, model, resolved, compacts)
        return await self._plan(rendered, compaction)

    async def plan_summary(self, summary: Summary) -> Plan:
        """For the next part of its transcript."""
        return await self._plan(await self.pool.run(summary.tenant, summary.render_next, self._cipher))

    def _render(
        self, loaded: LoadedTurn, model: ServedModel, resolved: Resolved | None, compacts: bool | None
    ) -> tuple[Rendered, PendingCompaction | None]:
        turn = loaded.turn
        if turn.only_compacts and not loaded.all_items:
            raise ApiError("input: There is nothing to compact.", "input", "invalid_value")
        if compacts is None:
            compacts = turn.only_compacts or self._is_past_threshold(loaded, model, resolved)
        if compacts:
            context = context_of(loaded.all_items, self._cipher, turn.tenant)
            compaction = divide(context, model, turn.compact_threshold)
            if turn.only_compacts or compaction.transcript:
                without_summary = compaction.item("", self._cipher, turn.tenant)
                compacted = replace(loaded, items=[*loaded.items, without_summary])
                return render(compacted, model, self._cipher, resolved=resolved), compaction
        return render(loaded, model, self._cipher, resolved=resolved), None

    def _is_past_threshold(self, loaded: LoadedTurn, model: ServedModel, resolved: Resolved | None) -> bool:
        if not loaded.turn.compact_threshold:
            return False
        whole = replace(loaded, turn=replace(loaded.turn, truncates=False))
        try:
            prompt = render(whole, model, self._cipher, resolved=resolved).prompt
        except ApiError as error:
            if error.code != "context_length_exceeded":
                raise
            return True
        return model.estimate_tokens(prompt) > min(loaded.turn.compact_threshold, model.context_tokens * 3 // 4)

    async def _plan(self, rendered: Rendered, compaction: PendingCompaction | None = None) -> Plan:
        _check_room(rendered)
        resolved = rendered.resolved
        compiled = await rendered.model.grammars.compile(
            rendered.spec, rendered.prompt.end, resolved.thinking, resolved.budget, rendered.turn.tenant
        )
        compiled = replace(compiled, constraints=_with_prefill(rendered, compiled.constraints))
        return Plan(
            **vars(rendered), job=_job(rendered, compiled.constraints), compiled=compiled, compaction=compaction
        )


def _check_room(rendered: Rendered) -> None:
    model = rendered.model
    prompt = rendered.prompt
    least_output = 0 if rendered.turn.only_scores else 1
    if len(prompt.tokens) + least_output > model.context_tokens:
        raise context_exceeded(len(prompt.tokens), model.context_tokens)
    if len(prompt.media) > model.max_media:
        message = f"input: With its history it has {len(prompt.media)} media, and the limit is {model.max_media}."
        raise ApiError(message, "input", "limit_exceeded")


def _with_prefill(rendered: Rendered, constraints: ConstraintSpec) -> ConstraintSpec:
    """A schema or a grammar is for the whole answer, of which a prefill is the start."""
    prefill = rendered.prompt.prefill
    has_markup = any(marker in prefill for marker in rendered.model.format.family.markers)
    if prefill and (rendered.spec.must_call or (constraints.grammar and has_markup)):
        param = "prefill_assistant" if rendered.turn.repeats_prefill else "continue_final_message"
        raise ApiError(f"{param}: It can't be the start of a constrained call.", param, "invalid_value")
    if not rendered.spec.is_fixed:
        return constraints
    return replace(constraints, prefill=prefill if rendered.spec.schema is None else without_layout(prefill))


def _call_markup(rendered: Rendered) -> CallMarkup | None:
    prompter = rendered.model.prompter
    names = [callee.name for callee in rendered.spec.callees]
    if not (names and prompter.family.calls and rendered.is_parsed):
        return None
    return call_markup(prompter.family.calls, names, prompter.marker_tokens, rendered.prompt.prefill)


def _hidden_tokens(rendered: Rendered) -> frozenset[int]:
    """The special tokens, less those that a parser needs."""
    model = rendered.model
    special = model.prompter.special_token_ids
    if not rendered.is_parsed:
        return frozenset(special.values())
    if model.format.custom:
        unsupported("skip_special_tokens", "This model's parser may need them.")
    markup = "\n".join(model.prompter.family.markers)
    return frozenset(token for text, token in special.items() if text not in markup)


def _job(rendered: Rendered, constraints: ConstraintSpec) -> Job:
    turn = rendered.turn
    model = rendered.model
    settings = rendered.resolved.settings
    room = model.context_tokens - len(rendered.prompt.tokens)
    seed = rendered.loaded.seed if settings.seed in RANDOM_SEEDS else settings.seed
    assert seed is not None
    may_stop = not rendered.spec.is_fixed  # A stop would break a schema or a grammar.
    cache_key = turn.cache_key or turn.conversation_id
    return Job(
        prompt=rendered.prompt.tokens,
        max_tokens=0 if turn.only_scores else min(settings.max_output_tokens or room, room),
        sampling=rendered.resolved.sampling,
        seed=seed + turn.choice,
        end_tokens=rendered.prompt.end_tokens,
        ignore_eos=settings.ignore_eos,
        stop=tuple(settings.stop) if may_stop else (),
        stop_tokens=frozenset(settings.stop_token_ids if may_stop else ()),
        is_parsed=rendered.is_parsed,
        calls=_call_markup(rendered) if may_stop and (settings.stop or settings.stop_token_ids) else None,
        hidden_tokens=_hidden_tokens(rendered) if settings.skip_special_tokens else frozenset(),
        tenant=turn.tenant,
        constraints=constraints,
        top_logprobs=settings.top_logprobs if turn.logprobs or settings.top_logprobs else None,
        scores_prompt=turn.scores_prompt or turn.only_scores,
        media=rendered.prompt.media,
        adapter=model.adapter,
        is_batch=turn.is_batch,
        is_stored=turn.store,
        cache_key=hashlib.blake2b(cache_key.encode(), digest_size=16).hexdigest() if cache_key else "",
        fingerprint=model.fingerprint,
        context_tokens=model.context_tokens,
    )
