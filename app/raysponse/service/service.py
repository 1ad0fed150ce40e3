"""The one path of every reply: Turn, Plan, chunks, deltas, events."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from raysponse.core.errors import ApiError
from raysponse.core.request.turn import Turn
from raysponse.media.limits import MediaLimits
from raysponse.service.background import Runs
from raysponse.service.models.parser_client import ParseBatch, ParserClient
from raysponse.service.models.served_model import REPLICA_WAIT_S, ServedModel
from raysponse.service.monitor import Monitor
from raysponse.service.output.builder import is_last
from raysponse.service.planning.attachments import Attachments
from raysponse.service.planning.plan import Plan, Rendered, plan_turn, render
from raysponse.service.planning.size import check_size
from raysponse.service.reply import Bursts, Reply
from raysponse.service.state.conversation_lease import ConversationLease
from raysponse.service.state.encryption import Cipher
from raysponse.service.state.persistence import TurnWriter, recall
from raysponse.service.tenant_store import TenantStore
from raysponse.service.tools.mcp_calls import with_mcp_tools
from raysponse.service.tools.mcp_client import McpClient
from raysponse.store.database import Database
from raysponse.store.runs import Idempotency


class Service:
    silence_s = 15.0  # The longest that a stream goes without an event.

    def __init__(
        self,
        models: Sequence[ServedModel],
        parse: ParseBatch,
        cipher: Cipher,
        database: Database,
        monitor: Monitor | None = None,
        replica_wait_s: float = REPLICA_WAIT_S,
        media_limits: MediaLimits | None = None,
        mcp: McpClient | None = None,
    ) -> None:
        self.database, self.runs = database, Runs(database)
        self.intake, self.mcp = Attachments(media_limits or MediaLimits()), mcp or McpClient()
        self.models = {model.name: model for model in models}
        self._cipher, self._monitor = cipher, monitor or Monitor()
        self._parser = ParserClient(parse, replica_wait_s, partial(self._monitor.failed_over, "parser"))

    def model(self, name: str | None) -> ServedModel:
        """A request that names no model gets the first."""
        if name is None:
            return next(iter(self.models.values()))
        if name not in self.models:
            message = f"The model {name[:200]!r} is not served here. These are: {', '.join(self.models)}."
            raise ApiError(message, "model", "model_not_found", 404)
        return self.models[name]

    def archive(self, tenant: str) -> TenantStore:
        return TenantStore(self.database, self.runs, self.intake, tenant)

    async def prepare(self, turn: Turn, *, to_answer: bool = True) -> Plan:
        """A plan `to_answer` may hold its conversation until its reply ends, so it must be passed on at once."""
        model, hold = self.model(turn.model), None
        turn = await self._admit(turn, model)
        if turn.conversation_id and to_answer:
            await (hold := ConversationLease(self.database, turn.tenant, turn.conversation_id)).take()
        try:
            recalled, mcp = await with_mcp_tools(await recall(self.database, turn), self.mcp)
            planned = await asyncio.to_thread(plan_turn, recalled, model, self._cipher)  # It must not stall others.
        except BaseException:
            if hold:
                hold.release()
            raise
        return replace(planned, hold=hold, mcp=mcp)

    async def prepare_once(self, turn: Turn, claim: Idempotency | None) -> Plan | str:
        """A plan, or the id of the run that has answered this request before."""
        if claim and (run := await self.runs.claimed(turn.tenant, claim)):
            return run
        try:
            return await self.prepare(turn)
        except ApiError:  # The first attempt may have been under way, and filled or held the conversation.
            if claim and (run := await self.runs.claimed(turn.tenant, claim)):
                return run
            raise

    async def count_tokens(self, turn: Turn) -> Rendered:
        """Also of input that is too long to answer."""
        turn = await self._admit(turn, model := self.model(turn.model))
        await asyncio.to_thread(check_size, turn, model, only_counts=True)
        turn, _ = await with_mcp_tools(await recall(self.database, turn), self.mcp)
        rendered = await asyncio.to_thread(render, turn, model, self._cipher)
        for medium in rendered.prompt.media:
            message = f"{medium.param}: The tokens of this {medium.kind} are known only from a response's usage."
            raise ApiError(message, medium.param, "unsupported_value")
        return rendered

    async def _admit(self, turn: Turn, model: ServedModel) -> Turn:
        return replace(turn, items=await self.intake.admit(turn.items, turn.tenant, model.prompter.media_kinds))

    def reply(self, plan: Plan) -> Reply:
        try:
            return Reply(plan, self._parser, self._cipher, self._monitor, self.silence_s)
        except BaseException:  # A plugin's parser may fail to start.
            if plan.hold:
                plan.hold.release()
            raise

    async def respond(self, plan: Plan, reply: Reply | None = None, *, streams: bool = False) -> Bursts:
        """Pass your own `reply` to the plan, to be able to cut it."""
        reply = reply or self.reply(plan)
        async with aclosing(reply.events(streams=streams)) as bursts:
            async for events in bursts:
                if is_last(events[-1]) and (plan.turn.store or plan.hold):
                    try:  # The client may continue from it at once, through any replica.
                        await self.database.write(TurnWriter(plan.turn, plan.hold).end, events[-1]["response"])
                    except ApiError as error:
                        events[-1:] = reply.draft.fail_instead(error)
                yield events

    async def run(self, plan: Plan, claim: Idempotency | None) -> str:
        """Answer whether or not the client stays, and return the id of the run to follow."""
        return await self.runs.start(plan.turn.tenant, self.reply(plan), TurnWriter(plan.turn, plan.hold), claim)
