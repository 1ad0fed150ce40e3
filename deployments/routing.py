"""Serve's router for a model: a job goes where its prefix is cached, unless that replica is overloaded."""

from typing import Any

from cachetools import TTLCache
from ray.serve.request_router import FIFOMixin, PendingRequest, ReplicaID, RequestRouter, RunningReplica

from raysponse.engine.admission import OVERDRAFT

from .affinity import Affinity


class CacheRouter(FIFOMixin, RequestRouter):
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
        self._in_flight[id(pending_request)] = ranked[0].replica_id
        return [[replica] for replica in ranked]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._in_flight.pop(id(pending_request), None)
        self._affinity.remember(pending_request.args[0], replica_id.unique_id)

    def _get_pending_request_matching_metadata(self, request_metadata: Any = None) -> PendingRequest | None:
        """Ray's own would go by arrival, or by an id that the choices of one chat request share."""
        waiting = (one for one in self._pending_requests_to_fulfill if not one.future.done())
        return next((one for one in waiting if one.metadata is request_metadata), None)
