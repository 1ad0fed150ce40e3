"""Plans one reply, and records what each plan rests on: another ingress may have other defaults and another context."""

import asyncio
import copy
import time
from collections.abc import Callable

from pydantic import TypeAdapter

from raysponse.core.errors import ApiError
from raysponse.core.request.turn import LoadedTurn
from raysponse.service.defaults.resolve import Resolved
from raysponse.service.models.failover import BUSY_RETRY_S
from raysponse.service.models.served_model import ModelChanged, ServedModel
from raysponse.service.planning.plan import Plan, Planner
from raysponse.service.state.journal import Journal

RESOLVED = TypeAdapter(Resolved)


def replay_model_change(journal: Journal, model: ServedModel) -> None:
    """Where an earlier owner had to plan again, so does this one."""
    if journal.next_kind == "plan":
        raise ModelChanged(model)


class JournaledPlanner:
    def __init__(self, planner: Planner, journal: Journal, may_wait: Callable[[], bool]) -> None:
        """`may_wait` says whether to wait out a busy server, as accepted work does."""
        self._planner = planner
        self._journal = journal
        self._may_wait = may_wait
        self._resolved: dict[str, Resolved] = {}  # By the model's fingerprint, since they hold its tokens.

    async def plan(self, loaded: LoadedTurn, model: ServedModel, *, may_compact: bool = True) -> Plan:
        compacts = None if may_compact else False
        recorded = self._journal.replay("plan")
        if recorded and recorded["resolved"]:
            self._resolved[recorded["fingerprint"]] = RESOLVED.validate_python(recorded["resolved"])
        if recorded and recorded["fingerprint"] == model.fingerprint:
            model = copy.copy(model)
            model.context_tokens = recorded["context_tokens"]
            compacts = recorded["compacts"]
        plan = await self._plan(loaded, model, compacts)
        if self._journal.is_durable and not recorded:
            self._record(plan)
        self._resolved[model.fingerprint] = plan.resolved
        return plan

    async def _plan(self, loaded: LoadedTurn, model: ServedModel, compacts: bool | None) -> Plan:
        deadline = time.monotonic() + model.replica_wait_s
        while True:
            try:
                return await self._planner.plan(loaded, model, self._resolved.get(model.fingerprint), compacts)
            except ApiError as error:
                if error.status not in (429, 503) or not self._may_wait() or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(BUSY_RETRY_S)

    def _record(self, plan: Plan) -> None:
        is_known = plan.job.fingerprint in self._resolved
        basis = {
            "fingerprint": plan.job.fingerprint,
            "context_tokens": plan.job.context_tokens,
            "compacts": bool(plan.compaction),
            "resolved": None if is_known else RESOLVED.dump_python(plan.resolved, mode="json", by_alias=True),
        }
        self._journal.record("plan", basis)
