"""The work of a reply: compact; then generate, run the server's tools, and repeat."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, closing
from dataclasses import astuple, dataclass, replace
from functools import partial

from raysponse.core.errors import ApiError, server_error, unavailable
from raysponse.core.job import Accepted, Chunk, Finish, Job
from raysponse.core.request.turn import LoadedTurn
from raysponse.core.wire import JsonDict
from raysponse.service.models.failover import FailoverStream
from raysponse.service.models.parser_client import ParserClient
from raysponse.service.models.served_model import ModelChanged, ServedModel
from raysponse.service.output.builder import ResponseBuilder
from raysponse.service.output.encoding import encode_history
from raysponse.service.output.events import (
    CacheDiagnosis,
    Event,
    Interruption,
    ItemAdded,
    Outcome,
    PromptScored,
    ServerItem,
    Usage,
)
from raysponse.service.output.reasoning_format import ReasoningFormat
from raysponse.service.planning.compaction import PendingCompaction
from raysponse.service.planning.plan import Plan, Planner
from raysponse.service.planning.summary import Summary
from raysponse.service.reply.cache_diagnosis import diagnose, outline_of
from raysponse.service.reply.cancellation import Cancellation
from raysponse.service.reply.generation import Generation
from raysponse.service.reply.journaled_planner import JournaledPlanner, replay_model_change
from raysponse.service.reply.monitor import Monitor, Report
from raysponse.service.state.journal import Journal
from raysponse.service.state.stored_items import from_stored
from raysponse.service.tools.runner import ToolRunner
from raysponse.service.tools.search_tools import cite_results
from raysponse.service.tools.server_tool import ServerTool
from raysponse.store.encryption import Cipher

EventBatches = AsyncGenerator[list[Event], None]

MAX_REPLANS = 20
REPLAN_PAUSE_S = 0.1


@dataclass(frozen=True)
class Pipeline:
    """The parts of the service that every answer goes through."""

    planner: Planner
    parser: ParserClient
    cipher: Cipher
    monitor: Monitor


class Answer:
    """Writes a reply's items. It knows nothing of the store, or of whether a client is listening."""

    def __init__(
        self,
        pipeline: Pipeline,
        planner: JournaledPlanner,
        plan: Plan,
        loaded: LoadedTurn,
        tools: Sequence[ServerTool],
        journal: Journal,
        report: Report,
        cancellation: Cancellation[Interruption],
        may_refuse: Callable[[], bool],
    ) -> None:
        turn = loaded.turn
        self.plan = plan  # The latest. It changes after tool calls, and when the model's replicas do.
        self._cancellation = cancellation
        self._pipeline = pipeline
        self._planner = planner
        self._loaded = loaded
        self._journal = journal
        self._report = report
        self._may_refuse = may_refuse
        encrypt = self._encrypt_reasoning if turn.encrypts_reasoning else None
        cite = partial(cite_results, tools) if turn.searches else None
        self._builder = ResponseBuilder(
            report.id, plan.toolbox, has_summaries=bool(turn.summary), encrypt=encrypt, cite=cite
        )
        self._tools = ToolRunner(tools, self._builder, journal, turn.max_tool_calls)
        self._is_planned = not plan.compaction  # Whether `plan` is the one to send next.
        self._summary_usage = Usage()
        self._generations: list[Generation] = []
        self._finish: Finish = "stop"

    @property
    def usage(self) -> Usage:
        return sum((generation.usage for generation in self._generations), self._summary_usage)

    async def events(self) -> EventBatches:
        """In batches, which may be empty. The first comes once the turn can no longer be refused."""
        with closing(self._tools):
            for replans in range(MAX_REPLANS):
                try:
                    async with aclosing(self._work()) as batches:
                        async for events in batches:
                            yield events
                    return
                except ModelChanged as change:
                    await asyncio.sleep(replans * REPLAN_PAUSE_S)
                    await self._replan(change.model, may_compact=not self._builder.output)
        raise unavailable("The model's replicas are being replaced.")

    def close_item(self) -> list[Event]:
        """Ends the item that a failure cut short."""
        return self._builder.close(is_complete=False)

    def outcome(self, error: ApiError | None = None) -> Outcome:
        output = list(self._builder.output)
        if error:
            if self._tools.has_acted:  # A retry would make the calls again. SDKs retry any 500.
                error = ApiError(error.message, error.param, error.code, 424, should_retry=False)
            return Outcome("error", output, self.usage, error=error)
        diagnosis = self._diagnose_cache()
        if self._finish == "length":
            return Outcome(self._cancellation.reason or "length", output, self.usage, cache_diagnosis=diagnosis)
        stop_string = self._generations[-1].stop_string if self._generations else None
        return Outcome("stop", output, self.usage, stop_string, cache_diagnosis=diagnosis)

    def prompt_outline(self) -> JsonDict | None:
        """Of the first prompt that the model read, which is the one that the client's next prompt begins with."""
        if not self._generations:
            return None
        first = self._generations[0]
        return outline_of(first.plan, first.usage)

    def _diagnose_cache(self) -> CacheDiagnosis | None:
        if not self._loaded.turn.compared_response_id:
            return None
        if not self._generations:
            return CacheDiagnosis("unavailable")
        first = self._generations[0]
        return diagnose(first.plan, first.usage, self._loaded.compared_outline)

    async def _work(self) -> EventBatches:
        if self._loaded.turn.only_warms_up:
            if self._loaded.turn.awaits_warm_up:
                async with aclosing(self._warm_up()) as batches:
                    async for events in batches:
                        yield events
            return
        if self.plan.compaction:
            yield []
            yield await self._compact(self.plan.compaction)
            if self._loaded.turn.only_compacts or self._finish == "length":
                return
        if self._tools.pending:  # The client has approved these.
            yield self._tools.announcements()
            async for events in self._run_tools():
                yield events
        while await self._plan_next():
            async with aclosing(self._generate()) as batches:
                async for events in batches:
                    yield events
            has_calls = bool(self._tools.pending)
            async for events in self._run_tools():
                yield events
            if self._finish == "length" or not has_calls or self._tools.awaits_client:
                return
        self._finish = "length"

    async def _warm_up(self) -> EventBatches:
        """The model reads the prompt. The one token that it must then write is neither shown nor counted."""
        generation = self._generation(replace(self.plan, job=replace(self.plan.job, max_tokens=1)), Journal())
        self._generations = [generation]
        async with aclosing(generation.deltas()) as batches:
            async for _ in batches:
                generation.usage = Usage(generation.usage.input_tokens, generation.usage.cached_tokens)
                yield []

    async def _compact(self, compaction: PendingCompaction) -> list[Event]:
        """Its item appears only once it is whole, since a client may drop all that precedes it."""
        replay_model_change(self._journal, self.plan.model)
        recorded = self._journal.replay("compaction")
        if not recorded:
            summary = await self._summarize(compaction)
            if summary is None:
                self._finish = "length"
                return []
            sealed = compaction.item(summary, self._pipeline.cipher, self._loaded.turn.tenant).encrypted_content
            recorded = [sealed, astuple(self._summary_usage)]
            self._journal.record("compaction", recorded)
        self._summary_usage = Usage(*recorded[1])
        item = ServerItem(self._builder.next_id("cmp"), "compaction", {"encrypted_content": recorded[0]})
        return [ItemAdded(replace(item, steps=(("compaction.compacting", {}),))), self._builder.add(item)]

    async def _summarize(self, compaction: PendingCompaction) -> str | None:
        """None if the reply is cancelled first."""
        summary = Summary(compaction, self.plan.model, self._loaded.turn.tenant, self.plan.job.seed)
        while summary.unread:
            plan = await self._pipeline.planner.plan_summary(summary)
            generation = self._generation(plan, Journal())
            summary.text = await generation.text()
            self._summary_usage += generation.usage
            if self._cancellation.reason:
                return None
            if not summary.text:
                raise server_error("The model wrote no summary, so nothing was compacted.")
        return summary.text

    async def _plan_next(self) -> bool:
        """False where no room is left to go on."""
        written = sum(generation.usage.output_tokens for generation in self._generations)
        limit = self.plan.resolved.settings.max_output_tokens
        if limit and written >= limit:
            return False
        if not self._is_planned:
            try:
                await self._replan(self.plan.model)
            except ApiError as error:
                if self._tools.has_called and error.code == "context_length_exceeded":
                    return False  # An error would have clients retry, and make the calls again.
                raise
        if limit and self.plan.job.max_tokens > limit - written:
            self.plan = replace(self.plan, job=replace(self.plan.job, max_tokens=limit - written))
        return True

    async def _replan(self, model: ServedModel, *, may_compact: bool = False) -> None:
        """Plans for the model to go on after what the response holds so far."""
        output = from_stored(encode_history(self._builder.output))
        turn = self._tools.next_turn(self._loaded.turn)
        onward = replace(self._loaded, turn=turn, items=[*self._loaded.items, *output])
        self.plan = await self._planner.plan(onward, model, may_compact=may_compact)
        self._is_planned = not self.plan.compaction

    async def _generate(self) -> EventBatches:
        plan = self.plan
        generation = self._generation(plan, self._journal)
        self._generations.append(generation)
        reasoning = ReasoningFormat(plan.resolved.settings.reasoning_format, plan.model.format.family.reasoning)
        async with aclosing(generation.deltas()) as batches:
            async for deltas in batches:
                events = self._tools.announcements()
                if generation.prompt_logprobs:
                    events.append(PromptScored(generation.prompt_logprobs))
                    generation.prompt_logprobs = ()
                if generation.usage.output_tokens:
                    self._report.note_tokens()
                shown = reasoning.apply(deltas, is_last=bool(generation.finish))
                yield events + self._builder.apply(self._tools.intercept(shown, plan.spec), generation.aligner)
        assert generation.finish
        self._finish = generation.finish

    async def _run_tools(self) -> EventBatches:
        self._is_planned = False
        unless_cancelled = partial(self._cancellation.wait_for, despite="steered")  # Steering wants a call's result.
        async for events in self._tools.run_pending(lambda: bool(self._cancellation.reason), unless_cancelled):
            yield events

    def _generation(self, plan: Plan, journal: Journal) -> Generation:
        on_failover = partial(self._pipeline.monitor.failed_over, "model", plan.model.name)

        def send(job: Job) -> AsyncGenerator[Accepted | Chunk, None]:
            return FailoverStream(plan.model, job, on_failover, self._may_refuse).messages()

        return Generation(plan, send, self._pipeline.parser, self._cancellation, journal)

    def _encrypt_reasoning(self, text: str) -> str:
        sealed = self._pipeline.cipher.seal(text, "reasoning", self._loaded.turn.tenant)
        return self._journal.remember("reasoning", sealed)  # Each encryption differs.
