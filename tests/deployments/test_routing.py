"""Our routers inside Serve's own routing loop, over stand-ins for replicas."""

import asyncio
import uuid
from types import SimpleNamespace

import pytest
from ray.serve._private.common import DeploymentHandleSource, DeploymentID, RequestMetadata
from ray.serve.request_router import PendingRequest, ReplicaID

from raysponse.deployments.routing import SHUN_S, CacheRouter, LoadRouter
from raysponse.service.models import failover, parser_client

DEPLOYMENT = DeploymentID("any")
JOB = SimpleNamespace(fingerprint="", cache_key="a key", tenant="", adapter="", prompt=[1], media=())
SILENCE_S = int(min(failover.SILENCE_S, parser_client.SILENCE_S))


class Replica:
    max_ongoing_requests = 100
    replica_metadata = {}

    def __init__(self, name):
        self.replica_id = ReplicaID(name, DEPLOYMENT)
        self.has_vanished = False
        self.missed_probes = 0

    async def get_queue_len(self, *, deadline_s):
        if self.has_vanished:
            self.missed_probes += 1
            await asyncio.Future()
        return 0


class Ingress:
    def __init__(self, router_class, replicas):
        self.now = 0
        self._router = router_class(
            DEPLOYMENT,
            DeploymentHandleSource.REPLICA,
            use_replica_queue_len_cache=True,
            get_curr_time_s=lambda: self.now,
        )
        self._router.queue_len_response_deadline_s = 0.05
        self._router.max_queue_len_response_deadline_s = 0.05
        self._router.update_replicas(replicas)

    async def send(self):
        """Makes the calls that Serve makes for one request, which ends or is cancelled at once."""
        id = uuid.uuid4().hex
        replica = await self._router._choose_replica_for_request(PendingRequest([JOB], {}, RequestMetadata(id, id)))
        self._router.on_send_request(replica.replica_id)
        if not replica.has_vanished:
            self._router.on_new_queue_len_info(replica.replica_id, 1)
        self._router.decrement_queue_len_cache(replica.replica_id)
        return replica

    async def send_for(self, seconds):
        chosen = set()
        for _ in range(seconds):
            self.now += 1
            chosen |= {await self.send() for _ in range(8)}
        return chosen


@pytest.mark.parametrize("router_class", [CacheRouter, LoadRouter])
def test_work_that_is_sent_again_avoids_a_vanished_replica_until_it_answers(router_class):
    async def run():
        replicas = {Replica("one"), Replica("other")}
        ingress = Ingress(router_class, list(replicas))
        favourite = await ingress.send()
        favourite.has_vanished = True
        await ingress.send_for(SILENCE_S - 1)
        assert await ingress.send_for(SILENCE_S) == replicas - {favourite}

        await asyncio.sleep(0.1)  # Its last probes fail.
        missed = favourite.missed_probes
        await ingress.send()
        assert favourite.missed_probes == missed

        favourite.has_vanished = False
        await ingress.send_for(SHUN_S)
        assert favourite in await ingress.send_for(5)

    asyncio.run(run())
