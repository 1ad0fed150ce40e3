"""How every replica's process is set up."""

import logging

from raysponse.core.logs import logger

ENVIRONMENT = {
    "GOMP_SPINCOUNT": "10000",  # torch's threads would spin so long that a load on busy cores takes twice the time.
    # Together these halve what Ray spends on a streamed chunk.
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(256 << 20),
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_worker_niceness": "0",  # At Ray's 15, its own daemons and any other program would come first.
    "TOKENIZERS_PARALLELISM": "false",
}


def show_logs() -> None:
    """Send our log where Serve sends its own: to the replica's file, the dashboard and the terminal."""
    serve_logger = logging.getLogger("ray.serve")
    logger.handlers = serve_logger.handlers
    logger.propagate = False
    logger.setLevel(serve_logger.level)
