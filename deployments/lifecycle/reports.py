"""How a model's start is going. No handle reaches a replica in its constructor, so it writes to Ray's own store."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict

import psutil
import ray
from ray import serve
from ray.exceptions import RayError
from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put
from ray.serve.context import _get_global_client
from ray.serve.schema import DeploymentDetails, ReplicaDetails

from raysponse.core.logs import logger
from raysponse.core.progress import PROGRESS
from raysponse.service.models.status import ASLEEP, READY, ModelStatus

from ..remote import reason

NAMESPACE = "raysponse-starts"
REPORT_PERIOD_S = 0.5
LINGER_S = 30  # Serve calls a replica starting for a while after its constructor has ended.
CONTROLLER_S = 3.0
UNPLACED = ModelStatus("starting", "waiting for a node with room")


class StartReport:
    """Publishes this process's progress."""

    def __init__(self) -> None:
        self._key = serve.get_replica_context().replica_id.unique_id
        self._outage: tuple[str, str] | None = None  # A phase, and what it waits for.
        self._is_over = threading.Event()

    def note_outage(self, message: str) -> None:
        logger.warning(message)
        self._outage = PROGRESS.phase, message
        PROGRESS.begin(PROGRESS.phase)

    def publish_until_over(self) -> None:
        with suppress(RayError):  # A start goes on without the head node.
            while not self._is_over.wait(REPORT_PERIOD_S):
                _internal_kv_put(self._key, json.dumps(asdict(self._status())), namespace=NAMESPACE)
            time.sleep(LINGER_S)
            _internal_kv_del(self._key, namespace=NAMESPACE)

    def end(self) -> None:
        self._is_over.set()

    def _status(self) -> ModelStatus:
        phase, message = self._outage or ("", None)
        is_waiting = phase == PROGRESS.phase and not PROGRESS.share
        return ModelStatus("starting", PROGRESS.phase, PROGRESS.share, message if is_waiting else None)


@contextmanager
def reported_start(model: str) -> Iterator[StartReport]:
    """Around a replica's constructor. It logs the time of each phase at the end."""
    PROGRESS.begin("starting its process", began_at=psutil.Process().create_time())
    report = StartReport()
    threading.Thread(target=report.publish_until_over, daemon=True).start()
    try:
        yield report
    finally:
        report.end()
    logger.info("A replica of %s started in %s.", model, timings(PROGRESS.finish()))


def timings(seconds: dict[str, float]) -> str:
    phases = ", ".join(f"{spent:.1f} s {phase}" for phase, spent in seconds.items())
    return f"{sum(seconds.values()):.1f} s: {phases}"


def deployment_status(application: str, deployment: str) -> ModelStatus | None:
    """None while Serve can't say, as during the build of a new config. It blocks."""
    client = _get_global_client()
    assert client
    try:
        asked = client._controller.get_deployment_details.remote(application, deployment)
        details: DeploymentDetails = ray.get(asked, timeout=CONTROLLER_S)
        return _status_of(details)
    except RayError:
        return None


def _status_of(details: DeploymentDetails) -> ModelStatus:
    states = {replica.state for replica in details.replicas}
    if states & {"RUNNING", "UPDATING", "PENDING_MIGRATION"}:
        return READY
    has_failed = "failed to start" in details.message
    starting = [replica for replica in details.replicas if replica.state in ("STARTING", "RECOVERING")]
    if starting:
        first = min(starting, key=lambda replica: (replica.pid is None, replica.start_time_s))
        return _reported_by(first)
    if has_failed or details.status == "DEPLOY_FAILED":
        return ModelStatus("failed", error=reason(details.message))
    return UNPLACED if details.target_num_replicas else ASLEEP


def _reported_by(replica: ReplicaDetails) -> ModelStatus:
    published = _internal_kv_get(replica.replica_id, namespace=NAMESPACE)
    if published:
        return ModelStatus(**json.loads(published))
    return ModelStatus("starting", "starting its process") if replica.pid else UNPLACED
