"""The service: what a protocol's routes can ask for."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import aclosing
from functools import partial
from typing import TypeVar

from raysponse.core.errors import ApiError, stopping, unavailable
from raysponse.core.job import Accepted, Job
from raysponse.core.limits import MAX_TOKENS_TO_COUNT
from raysponse.core.request.items import Item
from raysponse.core.request.turn import LoadedTurn, Turn
from raysponse.core.tasks import detach
from raysponse.media.limits import MediaLimits
from raysponse.service.batches.batches import Batches
from raysponse.service.models.embedder import Encoders, ServedEncoder
from raysponse.service.models.failover import FailoverStream
from raysponse.service.models.parser_client import ParseBatch, ParserClient
from raysponse.service.models.served_model import REPLICA_WAIT_S, ModelChanged, ServedModel, find_by_alias
from raysponse.service.models.status import PendingModel
from raysponse.service.output.events import Usage
from raysponse.service.planning.attachments import Attachments
from raysponse.service.planning.plan import Plan, Planner
from raysponse.service.planning.rendering import Rendered
from raysponse.service.planning.size import check_size
from raysponse.service.reply.answer import MAX_REPLANS, Pipeline
from raysponse.service.reply.loader import Loader
from raysponse.service.reply.monitor import Monitor
from raysponse.service.reply.reply import Reply, ReplyContext
from raysponse.service.retrieval.files import Files
from raysponse.service.retrieval.vector_stores import VectorStores
from raysponse.service.runs.runs import RunHandle, Runs
from raysponse.service.state.conversation_lease import ConversationLeases
from raysponse.service.state.journal import Journal
from raysponse.service.state.persistence import ItemStore
from raysponse.service.tenant_store import TenantStore
from raysponse.service.tenants.keyring import Keyring
from raysponse.service.tenants.meter import Meter
from raysponse.service.tools.mcp_client import McpClient
from raysponse.service.tools.search_tools import SearchTools
from raysponse.service.tools.searxng import Searxng
from raysponse.store.database import Database
from raysponse.store.encryption import Cipher
from raysponse.store.runs import Idempotency

__all__ = ["Idempotency", "Service"]

T = TypeVar("T")

HEALTH_S = 5.0
HEALTH_TENANT = "health check"  # No key's tenant has a space in its name.
LAST_EVENTS_S = 1.0
DRAIN_CHECK_S = 0.05


class Service:
    def __init__(
        self,
        models: Sequence[ServedModel | PendingModel],
        parse: ParseBatch,
        cipher: Cipher,
        database: Database,
        monitor: Monitor | None = None,
        replica_wait_s: float = REPLICA_WAIT_S,
        media_limits: MediaLimits | None = None,
        mcp: McpClient | None = None,
        encoders: Sequence[ServedEncoder] = (),
        files: Files | None = None,
        searxng: Searxng | None = None,
    ) -> None:
        monitor = monitor or Monitor()
        self.models = {model.name: model for model in models if isinstance(model, ServedModel)}
        self.pending = {model.name: model for model in models if isinstance(model, PendingModel)}
        self._first_name = models[0].name if models else None
        self.database = database
        self.keyring = Keyring(database)
        self.meter = Meter(database, monitor.rate_limited)
        self._monitor = monitor
        self.files = files or Files(database)
        self._planner = Planner(cipher)
        self.encoders = Encoders(encoders, self._planner.pool, self._encoded, partial(monitor.failed_over, "model"))
        item_store = ItemStore(database, self._planner.pool)
        self.vector_stores = VectorStores(database, self.files, self.encoders)
        attachments = Attachments(media_limits or MediaLimits(), self.files)
        searches = SearchTools(self.vector_stores.searcher, searxng)
        self.loader = Loader(item_store, self._planner, attachments, mcp or McpClient(), searches)
        parser = ParserClient(parse, replica_wait_s, partial(monitor.failed_over, "parser"))
        pipeline = Pipeline(self._planner, parser, cipher, monitor)
        self.replies = ReplyContext(database, self.loader, ConversationLeases(database), pipeline, self.meter)
        self.runs = Runs(self.replies, self.model, self.models.keys())
        self.batches = Batches(database, self.files, self._planner.pool)
        self._is_draining = False
        self._chores: list[asyncio.Task[None]] = []

    def start(self) -> None:
        """Begins background work, such as taking over the runs of dead ingresses. Call it once, on the event loop."""
        self.keyring.sync.start()
        self.meter.start()
        self.runs.start_taking_over()
        self.batches.start()
        self._chores = [detach(self.files.keep_purging()), detach(self.vector_stores.run())]

    def add_model(self, model: ServedModel) -> None:
        """Serves a model that was pending, or puts one in the place of another of its name."""
        self.pending.pop(model.name, None)
        self.models[model.name] = model

    def model(self, name: str | None) -> ServedModel:
        model = self.find_model(name)
        if isinstance(model, PendingModel):
            message = f"The model {model.name!r} can't be served now. {model.status.error}"
            raise unavailable(message, should_retry=model.status.state != "failed")
        return model

    def find_model(self, name: str | None) -> ServedModel | PendingModel:
        """A request that names no model gets the first."""
        if name in self.encoders.served:
            route = "/v1/embeddings" if self.encoders.served[name].task == "embed" else "/v1/rerank"
            raise ApiError(f"The model {name!r} generates no text. Call it at {route}.", "model", "invalid_value")
        if self._first_name is None:
            raise ApiError("This server has no model that generates text.", "model", "model_not_found", 404)
        name = self._first_name if name is None else name
        known: dict[str, ServedModel | PendingModel] = {**self.models, **self.pending}
        model = known.get(name) or find_by_alias(name, known.values())
        if not model:
            message = f"The model {name[:200]!r} is not served here. These are: {', '.join(known)}."
            raise ApiError(message, "model", "model_not_found", 404)
        return model

    def store(self, tenant: str, includes: Collection[str] = ()) -> TenantStore:
        loader = self.loader
        return TenantStore(self.database, self.runs, loader.attachments, loader.item_store, tenant, includes)

    def open(self, turn: Turn, start_within_s: float = math.inf, history: list[Item] | None = None) -> Reply:
        """A reply that lives as long as its request. `history` is for a caller that remembers the previous response."""
        self._check_admitting()
        return Reply(self.replies, turn, self.model(turn.model), start_within_s=start_within_s, history=history)

    async def run(self, turn: Turn, claim: Idempotency | None) -> RunHandle:
        """Starts a reply that outlives its request."""
        self._check_admitting()
        return await self.runs.start(turn, claim)

    async def explain(self, turn: Turn) -> Plan:
        model = await self._current(turn)
        return await self._planner.plan(await self._load(turn, model), model)

    async def render(self, turn: Turn) -> Rendered:
        """Also input that is too long to answer."""
        model = await self._current(turn)
        return await self._planner.render(await self._load(turn, model), model)

    async def count_tokens(self, turn: Turn) -> tuple[int, Rendered]:
        """Only a replica knows the tokens of media, so for those one is asked."""
        rendered = await self.render(turn)
        for _ in range(MAX_REPLANS):
            if not rendered.prompt.media:
                return len(rendered.prompt.tokens), rendered
            try:
                return await self._count_on_replica(rendered), rendered
            except ModelChanged as change:
                rendered = await self._planner.render(rendered.loaded, change.model)
        raise unavailable("The model's replicas are being replaced.")

    async def tokenize(self, model: ServedModel, tenant: str, text: str, add_special_tokens: bool) -> list[int]:
        def tokenize() -> list[int]:
            check_size(text, model, max(MAX_TOKENS_TO_COUNT, model.context_tokens))
            return model.prompter.tokenize(text, add_special_tokens)

        return await self.off_loop(tenant, tokenize)

    async def detokenize(self, model: ServedModel, tenant: str, tokens: list[int]) -> str:
        return await self.off_loop(tenant, model.prompter.detokenize, tokens, "tokens")

    async def off_loop(self, tenant: str, work: Callable[..., T], *arguments: object) -> T:
        """Runs work whose cost a client decides on a thread, within its tenant's share."""
        return await self._planner.pool.run(tenant, work, *arguments)

    async def health_problem(self) -> str | None:
        """Why no reply can be made now, or None if one can."""
        if self._is_draining:
            return "The server is stopping."
        if not await self.database.is_reachable():
            return "The store can't be reached."
        try:
            await asyncio.wait_for(self.off_loop(HEALTH_TENANT, time.monotonic), HEALTH_S)
        except TimeoutError:
            return "The ingress is too busy to plan a request."
        needed = self.models if self._first_name else self.encoders.served  # An embedder alone makes no reply.
        if not any([await model.probe() for model in needed.values()]):
            return "No model has the replicas that it needs."
        return None

    async def readiness_problem(self) -> str | None:
        """As `health_problem`, but for every model."""
        problem = await self.health_problem()
        if problem:
            return problem
        models: list[ServedModel | ServedEncoder] = [*self.models.values(), *self.encoders.served.values()]
        can_answer = await asyncio.gather(*(model.probe() for model in models))
        lacking = len(self.pending) + can_answer.count(False)
        if lacking:
            return f"{lacking} of {len(self.pending) + len(can_answer)} models can't answer: GET /v1/models says why."
        return None

    async def drain(self, timeout_s: float) -> None:
        """Stops admitting, and lets replies finish. Of those left after `timeout_s`, runs go back to the store."""
        self._is_draining = True
        for chore in self._chores:
            chore.cancel()
        batches_left = asyncio.ensure_future(self.batches.hand_back())
        runs_drained = asyncio.ensure_future(self.runs.drain(timeout_s))
        await self._wait_until_idle(timeout_s)
        for reply in self.replies.open_replies:
            if not reply.is_run:
                reply.abort(stopping())
        self.runs.feeds.fail_all(stopping())  # First, since handing runs back waits for the store.
        await asyncio.gather(runs_drained, batches_left)
        await self._wait_until_idle(LAST_EVENTS_S)
        await self.meter.flush()

    async def hand_over(self) -> None:
        """For an ingress that is replaced, once its requests are over. What outlives a request goes to the others."""
        await self.batches.hand_back()
        await self.runs.drain()
        await self.meter.flush()

    def _encoded(self, model: str, tenant: str, tokens: int, seconds: float) -> None:
        self.meter.record(tenant, model, Usage(input_tokens=tokens))
        self._monitor.encoded(model, tenant, tokens, seconds)

    async def _wait_until_idle(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline and (self.replies.open_replies or self.runs.feeds.has_followers):  # noqa: ASYNC110
            await asyncio.sleep(DRAIN_CHECK_S)

    def _check_admitting(self) -> None:
        if self._is_draining:
            raise stopping()

    async def _current(self, turn: Turn) -> ServedModel:
        """The turn's model, with the context that its replicas have now. No job will be sent, to find that out."""
        model = self.model(turn.model)
        await model.probe()
        return model

    async def _count_on_replica(self, rendered: Rendered) -> int:
        """The job is dropped as soon as a replica has taken it."""
        model = rendered.model
        job = Job(
            prompt=rendered.prompt.tokens,
            max_tokens=1,
            tenant=rendered.turn.tenant,
            media=rendered.prompt.media,
            adapter=model.adapter,
            fingerprint=model.fingerprint,
            context_tokens=model.context_tokens,
        )
        on_failover = partial(self._monitor.failed_over, "model", model.name)
        async with aclosing(FailoverStream(model, job, on_failover, may_refuse=lambda: True).messages()) as messages:
            accepted = await anext(messages)
        assert isinstance(accepted, Accepted)
        return accepted.prompt_tokens

    async def _load(self, turn: Turn, model: ServedModel) -> LoadedTurn:
        loaded, _ = await self.loader.configure(await self.loader.load(turn, model), model, Journal())
        return loaded
