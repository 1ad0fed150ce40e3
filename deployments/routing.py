"""Serve's routers: how an ingress chooses among the replicas of a model or of the parser."""

import random
from typing import Any

from cachetools import TTLCache
from ray.serve.request_router import FIFOMixin, PendingRequest, ReplicaID, RequestRouter, RunningReplica

from raysponse.engine.admission import OVERDRAFT

from .affinity import Affinity

TRUST_S = 8  # Less than the silence after which work is sent again, so that it never returns to the same replica.
SHUN_S = 5


class WaryRouter(FIFOMixin, RequestRouter):
    """Passes over a replica whose machine has vanished, of which Ray itself learns only after a minute.

    Serve sends without a probe while it has a recent length of the replica's queue. But its own sends and cancels
    keep that length recent, so it would never probe a replica that it keeps sending to.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._heard: TTLCache[ReplicaID, bool] = TTLCache(4096, TRUST_S, self._get_curr_time_s)
        self._silent: TTLCache[ReplicaID, bool] = TTLCache(4096, SHUN_S, self._get_curr_time_s)

    def is_silent(self, replica: RunningReplica) -> bool:
        """Whether it has just failed a probe."""
        return replica.replica_id in self._silent

    def on_new_queue_len_info(self, replica_id: ReplicaID, num_ongoing_requests: int) -> None:
        super().on_new_queue_len_info(replica_id, num_ongoing_requests)
        self._hear(replica_id)

    def _hear(self, replica_id: ReplicaID) -> None:
        self._heard[replica_id] = True
        self._silent.pop(replica_id, None)

    async def _select_from_candidate_replicas(
        self, candidates: list[RunningReplica], backoff_index: int
    ) -> RunningReplica | None:
        for replica in candidates:
            if replica.replica_id not in self._heard:
                self.on_replica_actor_unavailable(replica.replica_id)  # Serve then probes it first.
        return await super()._select_from_candidate_replicas(candidates, backoff_index)

    async def _probe_queue_lens(
        self, replicas: list[RunningReplica], backoff_index: int
    ) -> list[tuple[RunningReplica, int | None]]:
        answers = await super()._probe_queue_lens(replicas, backoff_index)
        for replica, length in answers:
            if length is None:
                self._silent[replica.replica_id] = True
            else:
                self._hear(replica.replica_id)
        return answers


class LoadRouter(WaryRouter):
    """A call goes to the less busy of two replicas."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request:
            pending_request.routing_context.should_backoff = True
        answering = [replica for replica in candidate_replicas if not self.is_silent(replica)] or candidate_replicas
        return [random.sample(answering, min(2, len(answering)))]


class CacheRouter(WaryRouter):
    """A job goes where its prefix is cached, unless that replica is overloaded."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._affinity = Affinity()
        # Ray counts a request only once it is sent, so a whole burst would see one idle replica.
        self._in_flight: TTLCache[int, ReplicaID] = TTLCache(4096, ttl=1)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if not (pending_request and candidate_replicas):
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        self._in_flight.pop(id(pending_request), None)
        job = pending_request.args[0]
        # During an update, a job goes to the replicas that it was planned for, while there are any.
        matching = [one for one in candidate_replicas if one.replica_metadata.get("fingerprint") == job.fingerprint]
        replicas = {replica.replica_id.unique_id: replica for replica in matching or candidate_replicas}
        loads = {name: self._replica_queue_len_cache.get(one.replica_id) or 0 for name, one in replicas.items()}
        for replica_id in self._in_flight.values():
            if replica_id.unique_id in loads:
                loads[replica_id.unique_id] += 1
        full = candidate_replicas[0].max_ongoing_requests // OVERDRAFT
        ranked = [replicas[name] for name in self._affinity.rank(job, loads, full)]
        ranked.sort(key=self.is_silent)
        self._in_flight[id(pending_request)] = ranked[0].replica_id
        return [[replica] for replica in ranked]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._in_flight.pop(id(pending_request), None)
        self._affinity.remember(pending_request.args[0], replica_id.unique_id)

    def _get_pending_request_matching_metadata(self, request_metadata: Any = None) -> PendingRequest | None:
        """Ray's own would go by arrival, or by an id that the choices of one chat request share."""
        waiting = (one for one in self._pending_requests_to_fulfill if not one.future.done())
        return next((one for one in waiting if one.metadata is request_metadata), None)
