"""Starts runs, takes over those whose ingress has died, and hands its own back when it stops."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError, server_error, stopping
from raysponse.core.ids import new_id
from raysponse.core.limits import MAX_UNFINISHED_RUNS
from raysponse.core.logs import log_failure
from raysponse.core.request.turn import Turn
from raysponse.core.tasks import detach
from raysponse.core.wire import JsonDict
from raysponse.service.models.served_model import ServedModel
from raysponse.service.output.events import Started
from raysponse.service.reply.reply import STREAM_START_S, Reply, ReplyContext, Resumed
from raysponse.service.runs.feed import PURPOSE, Feeds, failure_events, unseal
from raysponse.service.runs.run import RunLog
from raysponse.service.runs.stored_request import dump_request, is_history_held, load_request
from raysponse.service.runs.writer import ALIVE_S, LogWriter, OwnedRun
from raysponse.service.tools.server_tool import CALL_ITEM_TYPES
from raysponse.store import responses, runs
from raysponse.store.runs import FIRST_EPOCH, Idempotency, Owner, StoredRequest, TakenRun

TAKEOVER_PERIOD_S = 1.0
GRACE_S = 3.0  # After an outage every run has lapsed, so its owner gets this long to show that it lives.
MAX_EPOCH = 16  # A run may itself be what kills its ingresses.
ROLLING_DRAIN_S = 300.0
HAND_BACK_S = 1.0


@dataclass(frozen=True)
class RunHandle:
    id: str
    ignored: list[str]
    first_response: JsonDict | None = None  # None where the run answers an earlier request with the same key.


class Runs:
    def __init__(
        self, context: ReplyContext, find_model: Callable[[str | None], ServedModel], model_names: Collection[str]
    ) -> None:
        self._context = context
        self._database = context.database
        self._cipher = context.pipeline.cipher
        self._find_model = find_model
        self._model_names = model_names
        self._writer = LogWriter(self._database)
        self.feeds = Feeds(self._database, self._cipher, self._writer.wake)
        self._tasks: dict[str, asyncio.Task[None]] = {}  # By the run's id.
        self._unfinished: Counter[str] = Counter()  # By tenant.
        self._taking_over: asyncio.Task[None] | None = None

    async def start(self, turn: Turn, claim: Idempotency | None) -> RunHandle:
        """Answers the turn whether or not its client stays, unless a run with its key exists."""
        earlier = await self._earlier_run(turn, claim)
        if earlier:
            return earlier
        try:
            return await self._start(turn, claim)
        except ApiError:  # The first attempt may have been under way, and taken the key or filled the conversation.
            earlier = await self._earlier_run(turn, claim)
            if earlier:
                return earlier
            raise

    async def result(self, tenant: str, id: str) -> JsonDict:
        """The finished response. It raises the error of one that failed."""
        with self.feeds.follow(tenant, id) as feed:
            response = await feed.end()
        if feed.failure:
            raise feed.failure
        return response

    async def cancel(self, tenant: str, id: str) -> None:
        """Returns when the run is over."""
        if await self._database.write(runs.request_cancel, tenant, id):
            self._writer.wake()
            with self.feeds.follow(tenant, id) as feed:
                await feed.end()

    def start_taking_over(self) -> None:
        self._taking_over = detach(self._keep_taking_over())

    async def drain(self, timeout_s: float = ROLLING_DRAIN_S) -> None:
        """Lets this ingress's runs finish, and leaves those that don't to the next."""
        if self._taking_over:
            self._taking_over.cancel()
        deadline = time.monotonic() + timeout_s
        while self._tasks and time.monotonic() < deadline:
            await asyncio.wait(self._tasks.values(), timeout=deadline - time.monotonic())
        unfinished = list(self._tasks.values())
        owners = [run.log.owner for run in self._writer.owned.values()]
        for reply in self._context.open_replies:
            if reply.is_run:
                reply.charge.waive()
        for task in unfinished:
            task.cancel()
        if unfinished:
            await asyncio.wait(unfinished)
        if owners:
            with suppress(ApiError, TimeoutError):  # They lapse by themselves, a little later.
                await asyncio.wait_for(self._database.write(runs.renew, owners, 0), HAND_BACK_S)

    async def _earlier_run(self, turn: Turn, claim: Idempotency | None) -> RunHandle | None:
        if not claim:
            return None
        found = await self._database.read(runs.claimed, turn.tenant, claim.key)
        if not found:
            return None
        id, request_digest = found
        if request_digest != claim.request_digest:
            message = "This Idempotency-Key was used with another request body."
            raise ApiError(message, "Idempotency-Key", "idempotency_key_reused", 422)
        return RunHandle(id, sorted(turn.ignored))

    async def _start(self, turn: Turn, claim: Idempotency | None) -> RunHandle:
        model = self._find_model(turn.model)
        if self._unfinished[turn.tenant] >= MAX_UNFINISHED_RUNS:
            message = f"{MAX_UNFINISHED_RUNS} of your background or keyed responses are unfinished. Try again shortly."
            raise ApiError(message, code="rate_limit_exceeded", status=429)
        id = new_id("resp")
        log = self._new_log(turn.tenant, Owner(id, FIRST_EPOCH))
        log.is_private = not turn.store
        reply = Reply(self._context, turn, model, id=id, start_within_s=STREAM_START_S, journal=log)
        begun: asyncio.Future[RunHandle] = asyncio.Future()

        async def own() -> None:
            try:
                async with reply:
                    async for events in reply:
                        log.append(events)
                        if isinstance(events[0], Started):
                            handle = await self._store(reply, log, events[0], claim)
                            if not begun.cancelled():
                                begun.set_result(handle)
            except Exception as error:
                if not begun.done():
                    begun.set_exception(error)
            finally:
                if not begun.done():
                    begun.set_exception(stopping())

        self._spawn(log, own)
        return await begun

    async def _store(self, reply: Reply, log: RunLog, started: Started, claim: Idempotency | None) -> RunHandle:
        tenant = reply.turn.tenant
        first = list(log.unlogged)

        def sealed_request() -> str:
            as_asked = replace(reply.loaded, turn=reply.turn)
            return self._cipher.seal(dump_request(as_asked, reply.writer.input, started), PURPOSE, tenant)

        sealed = await self._context.pipeline.planner.pool.run(tenant, sealed_request)
        request = StoredRequest(sealed, self._database.app.name, reply.plan.model.name, self._cipher.key_ids[0])

        async def begin(db: AsyncConnection) -> None:
            if not await runs.begin(db, tenant, reply.id, request, ALIVE_S, claim):
                raise ApiError(
                    "A request with this Idempotency-Key has just failed.", "Idempotency-Key", "conflict", 409
                )
            await reply.writer.create(db, first[-1].event["response"])
            await runs.log(db, [one.row for one in first])

        await self._database.write(begin)
        log.mark_logged(len(first))
        self._keep_alive(log, partial(reply.interrupt, "cancelled"))
        return RunHandle(reply.id, reply.plan.ignored, first[0].event["response"])

    async def _keep_taking_over(self) -> None:
        while True:
            with suppress(ApiError):  # It has been logged.
                await self._take_over_lapsed()
            await asyncio.sleep(TAKEOVER_PERIOD_S)

    async def _take_over_lapsed(self) -> None:
        ours = self._database.app.name, list(self._model_names), self._cipher.key_ids
        if not await self._database.read(runs.lapsed, *ours):
            return
        lapsed = await self._database.write(runs.lapsed, *ours)  # As a write, to show that their owners could write.
        await asyncio.sleep(GRACE_S)
        for id, lapsed_at in lapsed.items():
            if id not in self._tasks:
                with suppress(ApiError):  # It has been logged, and must not hold up the other runs.
                    await self._take_over(id, lapsed_at)

    async def _take_over(self, id: str, lapsed_at: float) -> None:
        taken = await self._database.write(runs.take_over, id, lapsed_at, ALIVE_S)
        if taken:
            log = self._new_log(taken.tenant, taken.owner)
            self._spawn(log, partial(self._resume, taken, log))
            self._keep_alive(log, lambda: None)  # There is no reply to cancel yet. Each heartbeat asks again.

    async def _resume(self, taken: TakenRun, log: RunLog) -> None:
        error = server_error("The server that ran this response was lost.")
        log.is_private = isinstance(taken.events[0].body, str)
        try:
            resumed = await self._context.pipeline.planner.pool.run(taken.tenant, self._read_request, taken)
            if resumed:
                await self._replay(taken, resumed, log)
                error = log.failure or error
        except ApiError as failure:
            error = failure
        if not log.feed.is_over:
            await self._fail(taken.tenant, log, error)

    def _read_request(self, taken: TakenRun) -> Resumed | None:
        if not taken.request or taken.owner.epoch > MAX_EPOCH or taken.app_name != self._database.app.name:
            return None
        text = self._cipher.open(taken.request, PURPOSE, taken.tenant)
        return load_request(text) if text else None

    async def _replay(self, taken: TakenRun, resumed: Resumed, log: RunLog) -> None:
        turn = resumed.loaded.turn
        events = [unseal(event.body, self._cipher, turn.tenant) for event in taken.events]
        journals = [unseal(event.journal, self._cipher, turn.tenant) for event in taken.events if event.journal]
        log.resume(events, journals)
        model = self._find_model(turn.model)
        if is_history_held(turn):
            loaded = await self._context.loader.reload_history(resumed.loaded, model, taken.owner.run_id)
            resumed = replace(resumed, loaded=loaded)
        reply = Reply(self._context, turn, model, id=taken.owner.run_id, journal=log, resumed=resumed)
        self._context.pipeline.monitor.failed_over("ingress", model.name)
        self._keep_alive(log, partial(reply.interrupt, "cancelled"))
        if taken.cancel_requested:
            reply.interrupt("cancelled")
        async with reply:
            async for batch in reply:
                log.append(batch)

    async def _fail(self, tenant: str, log: RunLog, error: ApiError) -> None:
        """Ends a run that can't be resumed, with the items that it has logged."""
        log.is_closing = True
        await log.idle.wait()

        async def fail(db: AsyncConnection) -> None:
            logged = await runs.logged_events(db, log.owner.run_id)
            try:
                events = [unseal(event.body, self._cipher, tenant) for event in logged]
            except ApiError:  # Nobody can read it any more.
                events = []
            if not events:
                await runs.remove(db, tenant, log.owner.run_id)
                return
            has_called = _has_called_tools(events)  # A retry would make the calls again.
            status = 424 if has_called else error.status
            failure = ApiError(error.message, error.param, error.code, status, should_retry=not has_called)
            last = failure_events(events, error)
            rows = [log.row_for(event).row for event in last]
            if await runs.finish(db, log.owner, rows, failure):
                await responses.complete(db, tenant, last[-1]["response"])

        await self._database.write(fail)

    def _new_log(self, tenant: str, owner: Owner) -> RunLog:
        return RunLog(owner, self.feeds.own(tenant, owner.run_id), self._cipher, self._writer.wake)

    def _keep_alive(self, log: RunLog, cancel: Callable[[], None]) -> None:
        task = self._tasks[log.owner.run_id]

        def drop() -> None:
            self._writer.remove(log.owner.run_id)
            task.cancel()

        self._writer.add(OwnedRun(log, cancel, drop))

    def _spawn(self, log: RunLog, work: Callable[[], Awaitable[None]]) -> None:
        id = log.owner.run_id

        async def run() -> None:
            try:
                await work()
            except ApiError:
                pass  # The store has logged it, and the run will lapse.
            except Exception as error:
                log_failure("A run failed", error)

        def forget(_: object) -> None:
            del self._tasks[id]
            self._unfinished -= Counter([log.feed.tenant])
            self._writer.remove(id)
            self.feeds.disown(log.feed)

        self._unfinished[log.feed.tenant] += 1
        self._tasks[id] = detach(run())
        self._tasks[id].add_done_callback(forget)


def _has_called_tools(events: list[JsonDict]) -> bool:
    added = (event["item"] for event in events if event["type"] == "response.output_item.added")
    return any(item["type"] in CALL_ITEM_TYPES for item in added)
