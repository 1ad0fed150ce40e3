"""A response from its first event to its last: any compaction, then the model's turns, with MCP calls between them."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from functools import partial

from raysponse.core.errors import ApiError, server_error
from raysponse.core.logs import log_failure
from raysponse.core.tasks import keep_alive
from raysponse.core.wire import JsonDict
from raysponse.service.generation import Chunks, Cutter, Generation
from raysponse.service.models.failover import FailoverStream
from raysponse.service.models.parser_client import ParserClient
from raysponse.service.monitor import Monitor, Report
from raysponse.service.output.builder import Cut, Event, ResponseBuilder
from raysponse.service.output.echo import echo
from raysponse.service.output.logprob_alignment import LogprobLedger
from raysponse.service.output.reasoning_format import ReasoningFormat
from raysponse.service.output.writers import Writers
from raysponse.service.planning.compaction import Compacting
from raysponse.service.planning.plan import Plan, plan_onward
from raysponse.service.planning.summary import Summary
from raysponse.service.state.encryption import Cipher
from raysponse.service.tools.mcp_calls import McpCalls

Bursts = AsyncGenerator[list[Event], None]


class Reply:
    def __init__(self, plan: Plan, parser: ParserClient, cipher: Cipher, monitor: Monitor, silence_s: float) -> None:
        turn, model = plan.turn, plan.model
        self._plan, self._parser, self._cutter = plan, parser, Cutter()
        self._cipher, self._monitor, self._silence_s = cipher, monitor, silence_s
        self._ledger = None if plan.job.top_logprobs is None else LogprobLedger(model.grammars.token_bytes)
        seal = partial(cipher.seal, purpose="reasoning", tenant=turn.tenant) if turn.encrypts_reasoning else None
        self.draft = ResponseBuilder(echo(plan), Writers(plan.toolbox, self._ledger, bool(turn.summary), seal))
        self._mcp = McpCalls(plan.mcp, self.draft, turn.max_tool_calls) if plan.mcp else None
        self._report = Report(model.name, self.draft, turn.arrived)
        self._tokens_left = plan.resolved.settings.max_output_tokens
        # Where a summary or an approved call must come first, the plan only showed that the turn can be answered.
        self._first = None if plan.compacting or (plan.mcp and plan.mcp.approved) else self._begin(plan, self._ledger)

    async def events(self, *, streams: bool) -> Bursts:
        """In bursts, as they arise. It may raise before the first; if it `streams`, that waits for no cold start."""
        try:
            # A client that leaves must free its batch slot, so everything on the way is closed.
            async with AsyncExitStack() as stack:
                chunks = None
                if self._first:
                    chunks = await stack.enter_async_context(self._send(self._plan, streams=streams, admitted=False))
                    self._first.count_input(await anext(chunks))
                stack.callback(self._monitor.ended, self._report)
                yield self.draft.begin()
                bursts = keep_alive(self._or_failure(self._work(chunks)), self.draft.still_working, self._silence_s)
                async for events in await stack.enter_async_context(aclosing(bursts)):
                    yield events
        finally:
            if self._plan.hold:
                self._plan.hold.release()

    def cut(self, reason: Cut) -> None:
        self._cutter.cut(reason)

    async def _or_failure(self, work: Bursts) -> Bursts:
        try:
            async with aclosing(work):
                async for events in work:
                    if events:
                        yield events
        except ApiError as error:
            yield self.draft.fail(error)
        except Exception as error:
            log_failure("A reply failed", error)
            yield self.draft.fail(server_error())

    async def _work(self, chunks: Chunks | None) -> Bursts:
        mcp, generation = self._mcp, self._first
        if self._plan.compacting:
            yield await self._compact(self._plan.compacting)
            if self._cutter.reason or self._plan.turn.only_compacts:
                yield self.draft.end("length" if self._cutter.reason else "stop", self._cutter.reason)
                return
        yield mcp.listings() if mcp else []
        while True:
            while mcp and mcp.held:
                async for events in mcp.make_next(is_cut=bool(self._cutter.reason)):
                    yield events
            if generation and generation.finish:
                if generation.finish == "length" or not mcp or not mcp.take_news():
                    yield self.draft.end(generation.finish, self._cutter.reason)
                    return
                generation = chunks = None
            if not generation:
                if not (plan := await self._plan_onward()):
                    yield self.draft.end("length")
                    return
                generation = self._begin(plan, self._ledger)
            async with aclosing(chunks) if chunks else self._send(generation.plan) as arriving:
                async for events in self._write(generation, arriving):
                    yield events

    async def _write(self, generation: Generation, chunks: Chunks) -> Bursts:
        plan = generation.plan
        format = ReasoningFormat(plan.resolved.settings.reasoning_format, plan.model.format.family.reasoning)
        async for deltas in generation.deltas(chunks):
            if generation.usage.output_tokens:
                self._report.note_tokens()
            shown = format.apply(deltas, is_last=bool(generation.finish))
            yield self.draft.apply(self._mcp.hold(shown, plan.shape) if self._mcp else shown)
        if self._tokens_left:
            self._tokens_left -= generation.usage.output_tokens

    async def _compact(self, compacting: Compacting) -> list[Event]:
        summary = Summary(self._plan, compacting, self._cipher)
        while summary.unread:
            generation = self._begin(await asyncio.to_thread(summary.read_on))
            async with self._send(generation.plan) as chunks:
                summary.text = await generation.text(chunks)
            if self._cutter.reason:
                return []
            if not summary.text:
                raise server_error("The model wrote no summary, so nothing was compacted.")
        return self.draft.compacted(compacting.item(summary.text, self._cipher, self._plan.turn.tenant))

    async def _plan_onward(self) -> Plan | None:
        """None where there is no room. An error would have clients retry, and make the calls again."""
        if self._tokens_left == 0:
            return None
        turn = self._mcp.going_on(self._plan.turn) if self._mcp else self._plan.turn
        try:
            plan = await asyncio.to_thread(plan_onward, turn, self.draft.output, self._plan.model, self._cipher)
        except ApiError as error:
            if self._mcp and error.code == "context_length_exceeded":
                return None
            raise
        max_tokens = min(plan.job.max_tokens, self._tokens_left or plan.job.max_tokens)
        return replace(plan, job=replace(plan.job, max_tokens=max_tokens))

    def _begin(self, plan: Plan, ledger: LogprobLedger | None = None) -> Generation:
        generation = Generation(plan, self._parser, self._cutter, ledger)
        self.draft.usages.append(generation.usage)
        return generation

    def _send(self, plan: Plan, *, streams: bool = True, admitted: bool = True) -> aclosing[Chunks]:
        on_failover = partial(self._monitor.failed_over, "model", plan.model.name)
        return aclosing(FailoverStream(plan.model, plan.job, on_failover, streams=streams, admitted=admitted).chunks())


async def final(bursts: Bursts) -> JsonDict:
    async with aclosing(bursts):
        async for events in bursts:
            last = events[-1]
    response: JsonDict = last["response"]
    if response["error"]:
        has_acted = any(item["type"] == "mcp_call" for item in response["output"])
        message = response["error"]["message"]
        raise ApiError(message, code="server_error", status=424 if has_acted else 500)  # SDKs retry a 500.
    return response
