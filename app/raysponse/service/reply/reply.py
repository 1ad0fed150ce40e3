"""The owner of a reply: it holds the conversation's lease, starts the response, and saves it."""

import math
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from raysponse.core.errors import ApiError, server_error
from raysponse.core.ids import new_id
from raysponse.core.job import Chunk
from raysponse.core.logs import log_failure
from raysponse.core.request.items import Item
from raysponse.core.request.turn import LoadedTurn, Turn
from raysponse.core.tasks import keep_alive
from raysponse.service.models.served_model import ServedModel
from raysponse.service.output.echo import echo
from raysponse.service.output.encoding import encode_history, encode_response
from raysponse.service.output.events import Event, Finished, Interruption, KeepAlive, Started
from raysponse.service.planning.plan import Plan
from raysponse.service.reply.answer import Answer, EventBatches, Pipeline
from raysponse.service.reply.cancellation import Cancellation
from raysponse.service.reply.journaled_planner import JournaledPlanner
from raysponse.service.reply.loader import Loader
from raysponse.service.reply.monitor import Report
from raysponse.service.state.conversation_lease import ConversationLeases
from raysponse.service.state.journal import Journal
from raysponse.service.state.persistence import TurnWriter
from raysponse.service.tenants.charge import Charge
from raysponse.service.tenants.meter import Meter
from raysponse.store.database import Database

STREAM_START_S = 2.0  # Clients don't wait long for a stream's headers.
MANY_ITEMS = 100  # Fewer are not worth a thread.


@dataclass
class ReplyContext:
    """What the replies of one ingress share."""

    database: Database
    loader: Loader
    leases: ConversationLeases
    pipeline: Pipeline
    meter: Meter
    silence_s: float = 15.0  # The longest that a stream goes without an event.
    open_replies: set["Reply"] = field(default_factory=set)


@dataclass(frozen=True)
class Resumed:
    """How a reply began under an earlier owner."""

    loaded: LoadedTurn
    started: Started


class Reply:
    """One response, in any protocol.

        async with service.open(turn) as reply:
            async for events in reply:
                ...

    Entering plans the turn. That, and the first batch of events, may raise an ApiError. Any later failure is in the
    last event, before which the response is saved. Leaving stops the model and releases the lease.
    """

    def __init__(
        self,
        context: ReplyContext,
        turn: Turn,
        model: ServedModel,
        *,
        id: str | None = None,
        start_within_s: float = math.inf,
        history: list[Item] | None = None,
        journal: Journal | None = None,
        resumed: Resumed | None = None,
    ) -> None:
        """`start_within_s` after it is planned, the response starts even if no replica has taken its job."""
        self.id = id or new_id("resp")
        self.turn = turn
        self._context = context
        self._model = model
        self._start_wait_s = start_within_s
        self._history = history
        self._journal = journal or Journal()
        self._resumed = resumed
        self._report = Report(self.id, model.name, turn.tenant, turn.arrived, self.is_run)
        self.charge = Charge(context.meter, turn, model.name)
        self._started: Started | None = None
        self._cancellation: Cancellation[Interruption] = Cancellation()
        self._abort: Cancellation[ApiError] = Cancellation()
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        try:
            self._context.open_replies.add(self)
            self._stack.callback(self._context.open_replies.discard, self)
            await self._abort.wait_for(self._prepare)
            if self._abort.reason:
                raise self._abort.reason
        except BaseException:
            await self._stack.aclose()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            await self._stack.aclose()
        finally:
            if self._started:
                self._report.usage = self._answer.usage
                self.charge.settle(self._report.usage)
                self._context.pipeline.monitor.ended(self._report)
            else:
                self.charge.refund()

    def __aiter__(self) -> AsyncIterator[list[Event]]:
        """Batches of events, none empty."""
        batches = self._batches()
        self._stack.push_async_callback(batches.aclose)  # A client that leaves must free its place in the batch.
        return batches

    @property
    def plan(self) -> Plan:
        return self._answer.plan

    async def result(self) -> tuple[Started, Finished]:
        """For a client that doesn't stream. It raises the error of a reply that fails."""
        async for events in self:
            finished = events[-1]
        assert self._started and isinstance(finished, Finished)
        if finished.outcome.error:
            raise finished.outcome.error
        return self._started, finished

    def interrupt(self, reason: Interruption) -> None:
        """Ends the reply where it stands, as the length limit would."""
        self._cancellation.cancel(reason)

    @property
    def is_run(self) -> bool:
        return self._journal.is_durable

    def abort(self, error: ApiError) -> None:
        """Ends the reply with an error."""
        self._abort.cancel(error)

    async def warm_cache(self) -> None:
        """Has the model read the prompt. It may be called after the reply has been left."""
        try:
            async with aclosing(self.plan.model.generate(replace(self.plan.job, max_tokens=1))) as messages:
                async for message in messages:
                    if isinstance(message, Chunk):
                        return
        except Exception as error:  # The next turn can do without the cache.
            log_failure("A warm-up failed", error)

    async def _prepare(self) -> None:
        context = self._context
        turn = self.turn
        if not self._resumed:
            await self.charge.admit_request()
        if turn.conversation_id:
            lease = context.leases.hold(turn.tenant, turn.conversation_id, self.id, is_held=bool(self._resumed))
            await self._stack.enter_async_context(lease)
        loaded = self._resumed.loaded if self._resumed else await context.loader.load(turn, self._model, self._history)
        self.loaded, tools = await context.loader.configure(loaded, self._model, self._journal)
        planner = JournaledPlanner(context.pipeline.planner, self._journal, self._may_wait)
        plan = await planner.plan(self.loaded, self._model)
        if len(self.loaded.items) < MANY_ITEMS:
            self.writer = TurnWriter(self.loaded)
        else:
            self.writer = await context.pipeline.planner.pool.run(turn.tenant, TurnWriter, self.loaded)
        self._answer = Answer(
            context.pipeline,
            planner,
            plan,
            self.loaded,
            tools,
            self._journal,
            self._report,
            self._cancellation,
            self._may_refuse,
        )
        if not self._resumed:
            await self.charge.admit_prompt(len(plan.prompt.tokens))

    def _may_refuse(self) -> bool:
        return not (self._started or self._resumed)

    def _may_wait(self) -> bool:
        return not (self._may_refuse() or self._cancellation.reason)

    async def _batches(self) -> EventBatches:
        first_silence_s = 0 if self._resumed else self._start_wait_s
        with_heartbeats = keep_alive(self._work(), self._heartbeat, self._context.silence_s, first_silence_s)
        async with aclosing(with_heartbeats):
            async for events in with_heartbeats:
                if not self._started:
                    self._started = self._start()
                    yield [self._started]
                if events:
                    yield events

    def _heartbeat(self) -> list[Event]:
        return [KeepAlive()] if self._started else []

    def _start(self) -> Started:
        return self._resumed.started if self._resumed else Started(self.id, int(time.time()), echo(self.plan))

    async def _work(self) -> EventBatches:
        error = None
        try:
            async with aclosing(self._answer.events()) as batches:
                while True:
                    is_replayed = self._journal.is_replaying
                    events = await self._abort.wait_for(partial(anext, batches, None))
                    if events is None:
                        break
                    self.charge.advance(self._answer.usage, is_replayed=is_replayed)
                    yield events
            error = self._abort.reason
        except ApiError as failure:
            error = failure
        except Exception as failure:
            log_failure("A reply failed", failure)
            error = server_error()
        if error and self._may_refuse():
            raise error
        if error:  # If this ingress dies now, the next must fail at the same place.
            error = ApiError(*self._journal.remember("failure", error.args))
        yield self._answer.close_item()
        yield [await self._finish(error)]

    async def _finish(self, error: ApiError | None) -> Finished:
        """Saves the response. The client may continue from it as soon as it has the last event, through any ingress."""
        finished = Finished(self._answer.outcome(error), int(time.time()))
        try:
            await self._save(finished)
        except ApiError as failure:
            finished = Finished(self._answer.outcome(failure), finished.at)
            if failure.status != 503:  # The store works, but the conversation has gone, say.
                with suppress(ApiError):
                    await self._save(finished)
        self._report.outcome = finished.outcome
        return finished

    async def _save(self, finished: Finished) -> None:
        assert self._started
        write = None
        if self.writer.has_work:
            response = encode_response(self._started, finished) | {"output": encode_history(finished.outcome.output)}
            outline = self._answer.prompt_outline() if self.turn.store else None
            write = partial(self.writer.finish, response=response, outline=outline, is_created=self._journal.is_durable)
        await self._journal.commit(self._context.database, finished, write)
